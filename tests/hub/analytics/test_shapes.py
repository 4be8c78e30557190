"""Shallow zones, queue exits, bystanders, coverage, edits of shapes, and too low frame rates."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.analytics.counting.window import CountingWindow, count_period_batch
from floorflow_hub.core.concurrency import run_to_completion
from floorflow_hub.core.detections import Detections
from floorflow_hub.core.observations import Observations, PeriodBatch
from floorflow_hub.core.settings import CountingLine, QueueRegion, Region, SiteSettings
from floorflow_hub.inputs.files.dataset import FileDataset
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_sim.evaluation.tracking import build_period_batch, compute_period_metrics
from floorflow_sim.evaluation.waits import measure_queue
from support.paths import build_trajectory, sample_detections

DOOR = CountingLine("door", ((0, 5), (0, -5)))
HALL = (0, -2), (10, -2), (10, 2), (0, 2)
QUEUE = QueueRegion("queue", HALL, ((10, -1), (10, 1)))


def build_box(left, bottom, right, top):
    """Return the outline of a rectangle."""
    return (left, bottom), (right, bottom), (right, top), (left, top)


def sum_visits(results, index=0):
    """Return a zone's number of visits and their total duration, over all the periods."""
    rows = [result.metrics.zones[index] for result in results]
    counts = [row.left + row.lost for row in rows]
    return sum(counts), sum(
        count * (row.dwell or 0) for count, row in zip(counts, rows, strict=True)
    )


@pytest.mark.parametrize(("fps", "has_ids"), [(1, True), (1, False), (10, False), (30, True)])
@pytest.mark.parametrize("depth_meters", [0.1, 0.3, 0.8, 3])
def test_shallow_zone_and_queue_count_every_pass(depth_meters, fps, has_ids):
    outline = build_box(0, -2, depth_meters, 2)
    settings = SiteSettings(
        zone=(Region("doorway", outline),), queue=(QueueRegion("gate", outline, outline[1:3]),)
    )
    walks = [build_trajectory((5.3 * i, -6, i % 3 - 1), (5.3 * i + 10, 7, 0)) for i in range(12)]
    (result,) = compute_period_metrics(sample_detections(walks, fps, include_ids=has_ids), settings)
    (zone,), (queue,) = result.metrics.zones, result.metrics.queues
    assert (zone.left, zone.lost, queue.served) == (12, 0, 12)
    assert (zone.dwell, queue.mean_wait) == pytest.approx([depth_meters / 1.3] * 2)


@given(st.integers(0, 10**6))
def test_time_inside_concave_zone_matches_shapely(seed):
    rng = np.random.default_rng(seed)
    star = rng.uniform(0.3, 3, 9) * np.exp(2j * np.pi * (np.arange(9) + rng.random(9) / 2) / 9)
    zone = Region("star", tuple(zip(star.real.tolist(), star.imag.tolist(), strict=True)))
    ends = np.c_[[-6, 6], rng.uniform(-2, 2, 2)]
    detections = sample_detections([np.c_[[0, 12], ends]], 0.5 + 0.5 * rng.integers(4))
    window = CountingWindow(FlowCounter(SiteSettings(zone=(zone,))), 0, 300)
    window.add_detections(detections, np.inf)
    path = shapely.LineString(ends)
    expected = 12 * zone.polygon.intersection(path).length / path.length
    assert window.presence.person_seconds[0] == pytest.approx(expected, abs=1e-6)


def test_zone_counts_one_visit_and_only_time_inside_for_person_who_sways_on_its_edge():
    sway = [(10 + t, 0.1 * (-1) ** t, 0) for t in range(21)]
    trajectory = build_trajectory(
        (0, 0.1, -1), (5, 1, 0), *sway, (31, 0.1, 0), (32, -0.1, 0), (36, -4, 0)
    )
    results = compute_period_metrics(
        sample_detections([trajectory], 10), SiteSettings(zone=(Region("hall", HALL),))
    )
    assert sum_visits(results) == pytest.approx((1, 10 + 10 + 1.5))


def test_zone_ignores_outlier_of_person_who_stands_beside_it():
    detections = sample_detections([build_trajectory((0, -0.3, 0), (20, -0.3, 0))], 10)
    detections.positions[100, 0] = 0.3
    settings = SiteSettings(zone=(Region("hall", HALL),))
    assert sum_visits(compute_period_metrics(detections, settings)) == (0, 0)


HERMES_OPTIONS = {"columns": "id,frame,x,y,z", "fps": 16, "unit": "cm"}


@pytest.mark.parametrize(
    ("file_name", "options", "axis"),
    [
        ("juelich_corner.txt", {}, 1),
        ("juelich_entrance.txt", {}, 1),
        ("juelich_two_way_cm.txt", {}, 0),
        ("hermes_free_flow.txt", HERMES_OPTIONS, 1),
        ("hermes_narrow_exit.txt", HERMES_OPTIONS, 1),
        ("ucy_zara01.txt", {"columns": "frame,id,x,y", "fps": 25}, 0),
        ("eth_hotel_obsmat.txt", {"columns": "frame,id,x,z,y", "fps": 25}, 1),
    ],
)
def test_zone_visits_and_dwell_match_pedpy_on_real_data(real_data, file_name, options, axis):
    """PedPy counts whole frames, so it is given each track interpolated to at least 75 Hz."""
    import pandas as pd
    import pedpy

    dataset = FileDataset(
        [real_data / "formats" / file_name], ParseOptions(**options), SiteSettings()
    )
    _, detections = dataset.load_time_range(-np.inf, np.inf)
    fps = np.ceil(75 * detections.interval_seconds) / detections.interval_seconds
    tracks = []
    for index, track_id in enumerate(np.unique(detections.track_ids)):
        track = detections[detections.track_ids == track_id]
        frames = np.arange(round(track.times[0] * fps), round(track.times[-1] * fps) + 1)
        x, y = (np.interp(frames / fps, track.times, values) for values in track.positions.T)
        tracks.append(pd.DataFrame({"id": index, "frame": frames, "x": x, "y": y}))
    table = pd.concat(tracks, ignore_index=True)
    start = np.median(detections.positions[:, axis]).round(2) + 0.003
    strips = [(start, start + 0.3), (start, start + 1), (start, start + 3), (-50, 50)]
    zones = tuple(
        Region(str(index), build_box(*((-50, a, 50, b) if axis else (a, -50, b, 50))))
        for index, (a, b) in enumerate(strips)
    )
    results = compute_period_metrics(detections, SiteSettings(zone=zones))
    trajectories = pedpy.TrajectoryData(table, fps)
    for index, zone in enumerate(zones):
        area = pedpy.MeasurementArea(zone.outline)
        density = pedpy.compute_classic_density(traj_data=trajectories, measurement_area=area)
        visitor_count = table[shapely.contains_xy(area.polygon, table.x, table.y)].id.nunique()
        expected_dwell = density["density"].sum() * area.area / fps / visitor_count
        visit_count, total_seconds = sum_visits(results, index)
        assert (visit_count, total_seconds / visit_count) == pytest.approx(
            (visitor_count, expected_dwell), rel=0.02
        )


def test_queue_serves_at_every_part_of_each_exit():
    queue = QueueRegion("desks", HALL, ((10, -1), (7, 2)), other_exits=(((2, -2), (4, -2)),))
    destinations = (13, 0), (12, 4), (8, 5), (3, -5), (7, -5)
    walks = [
        build_trajectory((20 * i, -2, 0), (20 * i + 8, min(x, 8), 0), (20 * i + 14, x, y))
        for i, (x, y) in enumerate(destinations)
    ]
    (result,) = compute_period_metrics(sample_detections(walks, 5), SiteSettings(queue=(queue,)))
    assert (result.metrics.queues[0].served, result.metrics.queues[0].left) == (4, 1)


@pytest.mark.parametrize(
    ("ends", "expected_meters"),
    [(((1, -2), (0, 1)), 4), (((10, -9), (10, 9)), 4), (((10.1, 1), (9.9, -1)), 2)],
    ids=["around the first corner", "overhanging", "imprecise"],
)
def test_exit_follows_outline(ends, expected_meters):
    exits = QueueRegion("queue", HALL, ends).trace_exits()
    assert exits.length == pytest.approx(expected_meters)
    assert shapely.LinearRing(HALL).covers(exits)


@pytest.mark.parametrize(
    ("ends", "cause"),
    [
        (((10, 0), (10, 0)), "a single point"),
        (((9, 0), (11, 0)), "a single point|within 0.2 m"),
        (((10, 0), (5, 1)), "within 0.2 m"),
        (((0, -2), (10, 2)), "either side"),
    ],
)
def test_exit_is_rejected_unless_it_selects_one_part_of_outline(ends, cause):
    with pytest.raises(ValueError, match=cause):
        QueueRegion("queue", HALL, ends)
    with pytest.raises(ValueError, match=cause):
        QueueRegion("queue", HALL, QUEUE.exit, other_exits=(ends,))


def build_steady_queue(end_time):
    """Return people who join every 8 s, and wait for 64 s in single file."""
    return [
        build_trajectory((t, -3, 0), (t + 3, 0, 0), (t + 67, 10, 0), (t + 70, 13, 0))
        for t in range(0, end_time - 70, 8)
    ]


@pytest.mark.parametrize("period", [1, 120], ids=["live", "stored"])
def test_bystanders_add_nothing_to_queue_length_or_waits(period):
    """They are hidden for 15 s every 100 s, and one of them finally leaves by the exit."""
    posts = [build_trajectory((0, x, 1.4), (1200, x, 1.4)) for x in (2, 5)]
    posts.append(build_trajectory((0, 8, -1.2), (1000, 8, -1.2), (1004, 12, -0.9)))
    settings = SiteSettings(period=period, queue=(QUEUE,))
    measurements = []
    for bystanders in ([], posts):
        detections = sample_detections(bystanders + build_steady_queue(1200), 5, 0.03)
        is_hidden = (detections.track_ids < len(bystanders)) & (
            abs(detections.times % 100 - 50) < 7.5
        )
        batch = build_period_batch(replace(detections[~is_hidden], track_ids=None), settings)
        rows, predictions = measure_queue(settings, batch)
        steady_rows = rows[240 // period : 960 // period]
        measurements.append(
            (
                np.mean([row.people for row in steady_rows]),
                np.mean(predictions[240:960]),
                sum(row.served for row in rows),
                max(row.mean_wait or 0 for row in rows),
            )
        )
    assert measurements[0][0] == pytest.approx(8, abs=0.1)
    assert measurements[1] == pytest.approx(measurements[0], rel=0.02)


def test_predicted_wait_is_unknown_after_evacuation():
    people = build_steady_queue(400)
    for index, person in enumerate(people):
        x = np.interp(300, person[:, 0], person[:, 1])
        if person[0, 0] < 300 < person[-1, 0]:
            people[index] = np.r_[person[person[:, 0] < 300], [(300, x, 0), (304, x, 6)]]
    people = [person for person in people if person[0, 0] < 300]
    passer_by = build_trajectory((590, 30, 0), (599, 40, 0))
    settings = SiteSettings(queue=(QUEUE,))
    batch = build_period_batch(sample_detections([*people, passer_by], 5), settings)
    rows, predictions = measure_queue(settings, batch)
    assert predictions[295] == pytest.approx(64, rel=0.15)
    assert np.isnan(predictions[360:]).all()
    assert rows[1].predicted_wait is None


@pytest.mark.parametrize(
    ("view_top", "has_known_view", "expected"),
    [(9, True, 1), (4.7, True, 1), (-3, True, 0.2), (-3, False, 1), (-6, False, 0)],
)
def test_coverage_is_fraction_of_whole_shape_in_view(view_top, has_known_view, expected):
    settings = SiteSettings(line=(DOOR,), zone=(Region("hall", build_box(-2, -5, 2, 5)),))
    view = shapely.box(-9, -9, 9, view_top)
    source = Observations(np.empty(0), np.empty((0, 2)), np.array([[0, 300]]), view, has_known_view)
    window = CountingWindow(FlowCounter(settings), 0, 300)
    window.add_detections(sample_detections([build_trajectory((0, 1, -4), (300, 1, -4))], 5), 300)
    result = run_to_completion(window.finalize([source]))
    assert result.coverage == pytest.approx([expected] * 2, abs=0.02)
    assert result.metrics.zones[0].people == pytest.approx(float(expected > 0), abs=0.01)


def test_open_waits_survive_edits_of_other_shapes():
    detections = sample_detections(build_steady_queue(240), 5, include_ids=False)
    before = SiteSettings(period=120, line=(DOOR,), queue=(QUEUE,))
    after = SiteSettings(period=120, zone=(Region("new", HALL),), queue=(QUEUE,))
    expected = compute_period_metrics(detections, before)[1].metrics.queues
    sources = build_period_batch(detections, before).sources
    counter = FlowCounter(before)
    batch = PeriodBatch(np.array([0]), sources, detections[detections.times < 120], 120)
    list(count_period_batch(counter, batch))
    batch = PeriodBatch(np.array([120]), sources, detections[detections.times >= 120])
    ((result, _),) = count_period_batch(FlowCounter(after, counter.encode_checkpoint()), batch)
    assert result.metrics.queues == expected
    assert result.metrics.zones[0].left == expected[0].served


@pytest.mark.parametrize("fps", [1, 2])
def test_people_standing_in_single_file_leave_nearby_line_countable(fps):
    xs = np.cumsum(np.random.default_rng(0).uniform(0.55, 0.95, 14)) - 5
    standing = [build_trajectory((0, x, -3), (290, x, -3)) for x in xs]
    walks = [build_trajectory((9 * i, -6, 2), (9 * i + 10, 6, 2)) for i in range(30)]
    detections = sample_detections(standing + walks, fps, 0.02, include_ids=False)
    (result,) = compute_period_metrics(detections, SiteSettings(line=(DOOR,)))
    assert (result.metrics.lines[0].coverage, result.metrics.lines[0].inward) == (1, 30)


def simulate_crowd(density, fps, is_regular):
    """Return 600 people without ids who walk toward +x in a corridor 4 m wide, at 1.3 m/s."""
    rng = np.random.default_rng(0)
    if is_regular:
        rank, lane = np.divmod(np.arange(600), 5)
        start_times, ys, speeds = rank * 5 / 4 / density / 1.3, 0.8 * lane, np.full(600, 1.3)
    else:
        start_times = rng.uniform(0, 600 / 4 / density / 1.3, 600)
        ys, speeds = rng.uniform(0, 4, 600), rng.normal(1.3, 0.1, 600)
    frame_times = np.arange(0, start_times.max() + 15, 1 / fps)
    xs = (frame_times[:, None] - start_times) * speeds - 5
    frames, people = np.nonzero(abs(xs) < 5)
    positions = np.c_[xs[frames, people], ys[people]] + rng.normal(0, 0.02, (len(frames), 2))
    return Detections(frame_times[frames], frame_times[frames], positions, 1 / fps)


@pytest.mark.parametrize("is_regular", [False, True])
@pytest.mark.parametrize("density", [0.3, 1, 2])
@pytest.mark.parametrize("fps", [1, 2, 3, 5])
def test_crowd_without_ids_is_counted_within_two_percent_or_unknown(fps, density, is_regular):
    settings = SiteSettings(
        period=600, line=(DOOR,), zone=(Region("hall", build_box(-2, -1, 2, 5)),)
    )
    (result,) = compute_period_metrics(simulate_crowd(density, fps, is_regular), settings)
    (line,), (zone,) = result.metrics.lines, result.metrics.zones
    assert zone.people == pytest.approx(4 / 1.3, rel=0.1)
    assert zone.left is None or zone.left == pytest.approx(600, rel=0.02)
    if line.coverage or fps == 5 or density < 1:
        assert line.coverage == 1
        assert (line.inward, line.outward) == pytest.approx((600, 0), abs=12)
    else:
        assert "5 frames a second" in result.unknown_reasons["line door"]
