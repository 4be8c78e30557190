"""Tests of line, zone and queue metrics, computed from detections."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from floorflow_hub.analytics.counting.boundaries import (
    KIND_LINE,
    KIND_ZONE,
    Boundaries,
    compute_signed_distance,
)
from floorflow_hub.analytics.counting.coverage import CoverageEstimator
from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.analytics.counting.metrics import compute_wait_quantiles
from floorflow_hub.analytics.counting.region_metrics import is_lower_bound
from floorflow_hub.analytics.counting.window import CountingWindow, count_period_batch
from floorflow_hub.core.concurrency import run_to_completion
from floorflow_hub.core.observations import Observations, PeriodBatch
from floorflow_hub.core.settings import CountingLine, QueueRegion, Region, SiteSettings
from floorflow_sim.evaluation import tracking
from floorflow_sim.evaluation.tracking import build_period_batch, compute_period_metrics
from floorflow_sim.evaluation.waits import evaluate_waits, measure_queue
from support.paths import build_trajectory, sample_detections

DOOR = CountingLine("door", ((0, 1), (0, -1)))  # Inward is towards +x.
HALL = ((0, -2), (10, -2), (10, 2), (0, 2))
QUEUE = QueueRegion("queue", HALL, ((10, -1), (10, 1)), target_minutes=1)
SETTINGS = SiteSettings(period=60, line=(DOOR,), zone=(Region("hall", HALL),), queue=(QUEUE,))
parametrize_sources = pytest.mark.parametrize(
    ("fps", "has_ids"), [(1, True), (1, False), (10, False), (30, True), (30, False)]
)


def sum_columns(results, table, *columns):
    """Sum each of `columns` of the first entity in `table` over all the periods."""
    rows = [getattr(result.metrics, table)[0] for result in results]
    return tuple(sum(getattr(row, column) or 0 for row in rows) for column in columns)


def count_crossings(detections):
    """Return the total inward and outward crossings of DOOR."""
    return sum_columns(compute_period_metrics(detections, SETTINGS), "lines", "inward", "outward")


def build_source(end_time, left=-99, right=99):
    """Return a source that observes x in [left, right] from time 0 to `end_time`."""
    region = shapely.box(left, -99, right, 99)
    return Observations(np.empty(0), np.empty((0, 2)), np.array([[0, end_time]]), region)


def build_brief_visits(count):
    """Return the trajectories of people who each walk through the queue in 10 s."""
    return [build_trajectory((3 * i, -2, 0), (3 * i + 14, 12, 0)) for i in range(count)]


@given(st.integers(0, 10**6))
def test_signed_distance_matches_shapely(seed):
    rng = np.random.default_rng(seed)
    star = rng.uniform(0.5, 3, 7) * np.exp(2j * np.pi * (np.arange(7) + rng.random(7) / 2) / 7)
    polygon = shapely.Polygon(np.c_[star.real, star.imag])
    vertices = Boundaries.from_vertices(
        [polygon.exterior.coords[:-1], ((1, 1), (1, 5))], [KIND_ZONE, KIND_LINE]
    ).vertices
    for x, y in rng.uniform(-2, 2, (20, 2)):
        distance = polygon.boundary.distance(shapely.Point(x, y))
        expected = distance if shapely.contains_xy(polygon, x, y) else -distance
        assert compute_signed_distance(vertices, 0, 7, x, y) == pytest.approx(expected)
        assert compute_signed_distance(vertices, 7, 9, x, y) == pytest.approx(1 - x)


@parametrize_sources
@pytest.mark.parametrize(
    ("waypoints", "expected"),
    [
        ([(0, -4, 0), (7, 4, 0)], (1, 0)),
        ([(0, 4, 0.8), (7, -4, 0.8)], (0, 1)),
        ([(0, -4, 0), (4, 0, 0), (90, 0, 0), (94, 4, 0)], (1, 0)),
        ([(0, -4, 0), (5, 0, 0), (90, 0, 0), (95, -4, 0)], (0, 0)),
        ([(0, -4, 0), (6, 2, 0), (8, 2, 0), (14, -4, 0)], (1, 1)),
        ([(0, -4, 1.4), (7, 4, 1.4)], (0, 0)),
        ([(56, -4, 0), (63, 4, 0)], (1, 0)),
    ],
    ids=["in", "out", "pauses on it", "turns back", "returns", "past its end", "between periods"],
)
def test_line_counts_completed_crossings(waypoints, expected, fps, has_ids):
    detections = sample_detections(
        [build_trajectory(*waypoints)], fps, noise_std_meters=0.04, include_ids=has_ids
    )
    assert count_crossings(detections) == expected


@parametrize_sources
def test_line_ignores_single_frame_excursion(fps, has_ids):
    trajectory = build_trajectory((0, -0.1, 0), (20, -0.1, 0))
    detections = sample_detections([trajectory], fps, include_ids=has_ids)
    detections.positions[10 * fps, 0] = 0.3
    assert count_crossings(detections) == (0, 0)


def test_counter_ignores_transient_false_detection():
    trajectories = [
        build_trajectory((5, -0.1, 0), (5.1, 0.1, 0)),
        build_trajectory((0, 50, 0), (9, 50, 0)),
    ]
    detections = sample_detections(trajectories, 10, include_ids=False)
    results = compute_period_metrics(detections, SETTINGS)
    assert count_crossings(detections) == (0, 0)
    assert sum_columns(results, "zones", "people", "left", "lost") == (0, 0, 0)


@parametrize_sources
def test_zone_measures_people_density_speed_and_dwell(fps, has_ids):
    trajectories = [
        build_trajectory((0, -2, 0), (14, 12, 0)),
        build_trajectory((10, 4, 3), (14, 4, 1), (32, 4, 1), (36, 4, 3)),
    ]
    window = CountingWindow(FlowCounter(SETTINGS), 0, 60)
    window.add_detections(sample_detections(trajectories, fps, include_ids=has_ids), np.inf)
    (zone,) = run_to_completion(window.finalize([build_source(60)])).metrics.zones
    assert (zone.people, zone.density) == pytest.approx((32 / 60, 32 / 60 / 40), rel=0.01)
    assert (zone.peak, zone.left, zone.lost, zone.dwell) == (1, 2, 0, pytest.approx(16, abs=0.1))
    assert zone.speed == pytest.approx(12 / 32, abs=0.04)
    assert window.presence.people_counts[1, [1, 5, 20, 40]].tolist() == [0, 1, 1, 0]


@parametrize_sources
def test_departures_are_classified_and_lost_dwell_ends_at_last_detection(fps, has_ids):
    served = build_trajectory((0, -2, 0), (14, 12, 0))
    left = build_trajectory((20, -2, 0), (27, 5, 0), (32, 5, 4))
    lost = build_trajectory((40, -2, 0), (47, 5, 0), (55, 5, 0))
    bystander = build_trajectory((0, 50, 0), (200, 50, 0))
    detections = sample_detections([served, left, lost, bystander], fps, include_ids=has_ids)
    results = compute_period_metrics(detections, SETTINGS)
    assert sum_columns(results, "queues", "served", "left", "lost") == (1, 1, 1)
    assert results[0].metrics.queues[0].mean_wait == pytest.approx(10, abs=0.1)
    (zone,) = [result.metrics.zones[0] for result in results if result.metrics.zones[0].lost]
    assert zone.dwell == pytest.approx(13, abs=0.1)


@pytest.mark.parametrize("has_ids", [True, False])
def test_queue_measures_one_wait_for_stationary_person_with_occlusions(has_ids):
    trajectory = build_trajectory((0, -2, 0), (7, 5, 0), (1807, 5, 0), (1814, 12, 0))
    detections = sample_detections([trajectory], 5, 0.05, include_ids=has_ids)
    detections = detections[detections.times % 200 < 188]
    track_ids = (detections.times // 200).astype(int) if has_ids else None
    results = compute_period_metrics(replace(detections, track_ids=track_ids), SETTINGS)
    totals = sum_columns(results, "queues", "served", "lost", "mean_wait")
    assert totals == pytest.approx((1, 0, 1810), abs=1)
    assert min(result.metrics.queues[0].people for result in results[1:-1]) > 0.75


def test_wait_statistics_match_numpy_despite_id_switches_and_fragmentation():
    trajectories = [
        build_trajectory(
            (3 * i, -2, 0),
            (3 * i + 11 - 0.7 * i, 9 - 0.7 * i, 0),
            (70 + 8 * i, 9 - 0.7 * i, 0.01),
            (72 + 8.5 * i, 10, 0),
            (74 + 8.5 * i, 12, 0),
        )
        for i in range(10)
    ]
    waits = 70 + 5.5 * np.arange(10)
    detections = sample_detections(trajectories, 5)
    settings = SiteSettings(period=300, line=(DOOR,), queue=(QUEUE,))
    (clean,) = compute_period_metrics(detections, settings)[0].metrics.queues
    expected = waits.mean(), np.median(waits), np.quantile(waits, 0.95)
    assert (clean.mean_wait, clean.median_wait, clean.p95_wait) == pytest.approx(expected, abs=0.01)
    assert compute_wait_quantiles([clean.waits], [0.5])[0, 0] == pytest.approx(waits[4], rel=0.02)
    assert (clean.peak, clean.served, clean.within_target, clean.at_least) == (10, 10, 0, False)

    track_ids = np.where(detections.times > 40, detections.track_ids ^ 1, detections.track_ids)
    track_ids += 100 * (detections.times > 55)
    results = compute_period_metrics(
        replace(detections, track_ids=track_ids)[abs(detections.times - 55) > 2], settings
    )
    (queue,) = results[0].metrics.queues
    assert (queue.served, queue.lost, queue.mean_wait) == (10, 0, pytest.approx(clean.mean_wait))
    assert sum_columns(results, "lines", "inward", "outward") == (10, 0)


def build_slow_visits(start_x):
    """Return five trajectories that begin at `start_x` and pass the exit at queueing speed."""
    return [
        build_trajectory((4 * i, start_x, 0.1 * i), (4 * i + 100, start_x + 15, 0.1 * i))
        for i in range(5)
    ]


@pytest.mark.parametrize("start_x", [-3, 4], ids=["extends out of view", "present at the start"])
def test_wait_is_lower_bound_if_it_began_unobserved(start_x):
    detections = sample_detections(build_slow_visits(start_x), 5)
    (result,) = compute_period_metrics(detections, SiteSettings(period=300, queue=(QUEUE,)))
    (queue,) = result.metrics.queues
    assert (queue.served, queue.at_least) == (5, True)


@pytest.mark.parametrize(("observed_seconds", "expected"), [(60, False), (58, False), (56, True)])
def test_wait_is_lower_bound_if_coverage_is_low(observed_seconds, expected):
    detections = sample_detections(build_brief_visits(5), 5)
    batch = PeriodBatch(np.array([0]), [build_source(observed_seconds)], detections)
    (queue,), _ = measure_queue(SETTINGS, batch)
    assert (queue.served, queue.at_least) == (5, expected)


def test_lower_bound_is_the_same_for_live_and_final_windows():
    """The second period's only wait is uncensored, but most of the recent ones were censored."""
    late_visits = [
        build_trajectory((130, -2, 0), (144, 12, 0)),
        build_trajectory((150, -2, 0), (157, 5, 0), (239, 5, 0)),
    ]
    detections = sample_detections(build_slow_visits(-3) + late_visits, 5)
    settings = SiteSettings(period=120, queue=(QUEUE,))
    final = compute_period_metrics(detections, settings)[1].metrics.queues[0]
    counter = FlowCounter(SiteSettings(period=1, queue=(QUEUE,)))
    *_, (live, _) = count_period_batch(counter, build_period_batch(detections, counter.settings))
    is_live_lower_bound = is_lower_bound(
        counter.wait_estimators[0], live.coverage[0], is_occupied=True
    )
    assert (final.served, final.at_least, is_live_lower_bound) == (1, True, True)


@pytest.mark.parametrize(("served_count", "expected"), [(4, None), (5, pytest.approx(10, abs=1))])
def test_predicted_wait_needs_five_services(served_count, expected):
    detections = sample_detections(build_brief_visits(served_count), 5)
    (result,) = compute_period_metrics(detections, SETTINGS)
    assert result.metrics.queues[0].predicted_wait == expected


def test_predicted_wait_grows_during_stall_and_is_unknown_once_nobody_is_served():
    stalled = [build_trajectory((t, -2, 1), (t + 8, 29 - t, 1), (900, 29 - t, 1)) for t in (20, 22)]
    detections = sample_detections(build_brief_visits(5) + stalled, 5)
    _, predictions = measure_queue(SETTINGS, build_period_batch(detections, SETTINGS))
    assert np.isnan(predictions[5])
    assert predictions[25] == pytest.approx(10, abs=1)
    assert predictions[80] > 50
    assert np.isnan(predictions[85:]).all()


def test_coverage_is_zero_if_frame_rate_is_too_low_to_track():
    trajectory = build_trajectory((0, -20, 0), (40, 20, 0))
    detections = sample_detections([trajectory], 0.2, include_ids=False)
    (result,) = compute_period_metrics(detections, SETTINGS)
    assert (result.metrics.lines[0].coverage, result.metrics.zones[0].coverage) == (0, 0)
    assert result.arrival_counts == {}


def test_line_ignores_intermittent_track_beside_person():
    """Such a track is usually luggage."""
    detections = sample_detections(
        [build_trajectory((0, -4, 0), (7, 4, 0)), build_trajectory((0, -4, 0.6), (7, 4, 0.6))], 10
    )
    detections = detections[(detections.track_ids == 0) | (np.rint(10 * detections.times) % 3 == 0)]
    assert count_crossings(replace(detections, track_ids=None)) == (1, 0)


def test_window_rejects_calls_out_of_order():
    counter = FlowCounter(SETTINGS)
    detections = sample_detections(build_brief_visits(1), 5)
    superseded = CountingWindow(counter, 0, 60)
    window = CountingWindow(counter, 0, 60)
    with pytest.raises(RuntimeError, match="is closed"):
        superseded.add_detections(detections, 60)
    with pytest.raises(RuntimeError, match="add_detections"):
        run_to_completion(window.finalize([]))
    window.add_detections(detections, 60)
    run_to_completion(window.finalize([]))
    with pytest.raises(RuntimeError, match="is closed"):
        window.add_detections(detections, 60)
    with pytest.raises(RuntimeError, match="is closed"):
        run_to_completion(window.finalize([]))


def test_checkpoint_is_small_and_preserves_results():
    trajectories = [
        build_trajectory((5 * i, -2, 0), (5 * i + 9, 8, 1), (5 * i + 70, 12, 0)) for i in range(200)
    ]
    detections = sample_detections(trajectories, 5, 0.05, include_ids=False)
    expected_results = compute_period_metrics(detections, SETTINGS)
    sources = [build_source(1200)]
    checkpoint = None
    for start, expected in zip(range(0, 1200, 60), expected_results[:-1], strict=False):
        counter = FlowCounter(SETTINGS, checkpoint)
        rows = slice(*np.searchsorted(detections.times, [start, start + 60]))
        batch = PeriodBatch(np.array([start]), sources, detections[rows], start + 60)
        ((result, _),) = count_period_batch(counter, batch)
        assert result.metrics == expected.metrics
        checkpoint = counter.encode_checkpoint()
        assert len(checkpoint) < 15_000


@pytest.mark.parametrize(
    "change", [{"renamed": 1}, {"visits": {2: {"renamed": 1}}}, {"forecasts": {2: {"renamed": 1}}}]
)
def test_checkpoint_with_unknown_field_is_discarded_and_logged(change, caplog):
    empty = FlowCounter(SETTINGS).encode_checkpoint()
    checkpoint = msgspec.msgpack.decode(empty) | {"numbered": 7} | change
    assert FlowCounter(SETTINGS, msgspec.msgpack.encode(checkpoint)).encode_checkpoint() == empty
    assert "unknown field `renamed`" in caplog.text


def test_coverage_is_relative_to_part_visible_to_any_source():
    estimator = CoverageEstimator([((0, 0), (16, 0)), HALL, ((50, 0), (51, 0))])
    sources = [build_source(60, -1, 5), build_source(30, 4, 10)]
    assert estimator.compute_fractions(sources, 0, 60) == pytest.approx([0.75, 0.75, 0], abs=0.01)


def test_waits_are_accurate_at_checkpoint_with_staff_surges_and_track_breaks():
    evaluation = evaluate_waits(3, 4 * 3600, 11 * 3600)
    assert 0.7 < evaluation.track_breaks_per_minute < 1.2
    # Whole days score 93.5% (606 of 648 periods). These seven hours have only 84 periods, for a
    # standard error of 2.7 percentage points, and this seed scores 75 of them, which is 89.3%.
    assert evaluation.is_within_tolerance.mean() > 0.88
    assert evaluation.forecast_error_seconds < 0.75 * evaluation.last_person_error_seconds


@pytest.mark.parametrize("file_name", ["juelich_two_way_cm.txt", "hermes_narrow_exit.txt"])
def test_zone_density_matches_pedpy_on_real_data(real_data, file_name):
    import pandas as pd
    import pedpy

    detections = tracking.load_reference_tracks(real_data / "formats" / file_name)
    fps = tracking.REFERENCE_DATASETS[file_name].fps
    outline = ((-1, 0.5), (1.5, 0.5), (1.5, 3), (-1, 2))
    x, y = detections.positions.T
    frames = np.rint(detections.times * fps).astype(int)
    table = pd.DataFrame({"id": detections.track_ids, "frame": frames, "x": x, "y": y})
    reference = pedpy.compute_classic_density(
        traj_data=pedpy.TrajectoryData(table, fps), measurement_area=pedpy.MeasurementArea(outline)
    )
    expected = reference.groupby(reference["frame"] // (20 * fps))["density"].sum() / (20 * fps)
    settings = SiteSettings(period=20, zone=(Region("zone", outline),))
    degraded, _ = tracking.degrade_detections(detections, 0)
    for source, tolerance in ((detections, 0.01), (degraded, 0.02)):
        results = compute_period_metrics(source, settings)
        densities = [result.metrics.zones[0].density for result in results]
        assert max(densities) > 0.5
        assert densities == pytest.approx(expected.tolist(), rel=tolerance, abs=0.003)
