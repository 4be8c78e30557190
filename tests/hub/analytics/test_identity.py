"""Counts and visits from sources whose ids are broken, reused, shared or missing."""

import numpy as np
import polars as pl
import pytest

from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.analytics.counting.window import count_period_batch
from floorflow_hub.core.settings import CountingLine, Region, SiteSettings
from floorflow_hub.inputs.files.dataset import FileDataset
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_sim.evaluation.corruption import generate_corrupted_walks, measure_walks
from support.paths import build_trajectory, sample_detections

ROOM = Region("room", ((-20, -20), (20, -20), (20, 20), (-20, 20)))
SETTINGS = SiteSettings(period=600, line=(CountingLine("door", ((0, 9), (0, -9))),), zone=(ROOM,))


def build_rows(trajectories, fps=5, noise_std_meters=0.0):
    """Return the rows along `trajectories`, with the true ids."""
    detections = sample_detections(trajectories, fps, noise_std_meters)
    x, y = detections.positions.T
    return pl.DataFrame({"time": detections.times, "id": detections.track_ids, "x": x, "y": y})


def count_files(directory, *tables):
    """Save each table. Return the door's counts, the room's row and the person-seconds."""
    paths = [directory / f"{index}.csv" for index in range(len(tables))]
    for table, path in zip(tables, paths, strict=True):
        table.write_csv(path)
    (batch,) = FileDataset(paths, ParseOptions(), SETTINGS).iter_period_batches()
    ((result, _),) = count_period_batch(FlowCounter(SETTINGS), batch)
    (line,), (zone,) = result.metrics.lines, result.metrics.zones
    return (line.inward, line.outward), zone, sum(len(source.seconds) for source in batch.sources)


def build_walks(start_times, direction=1):
    """Return walks of 6 s across the door, in lanes 1 m apart."""
    return [
        build_trajectory((t, -4 * direction, index % 3), (t + 6, 4 * direction, index % 3))
        for index, t in enumerate(start_times)
    ]


@pytest.mark.parametrize("headway_seconds", [0.4, 3], ids=["simultaneous", "one at a time"])
def test_shared_placeholder_id_is_not_one_person(tmp_path, headway_seconds):
    start_times = headway_seconds * np.arange(15)
    rows = build_rows(build_walks(start_times) + build_walks(start_times + 61.5, -1))
    age = pl.col("time") - pl.col("time").min().over("id")
    counts, zone, person_seconds = count_files(
        tmp_path, rows.with_columns(id=pl.when(age < 0.9).then(-1).otherwise("id"))
    )
    assert (counts, zone.left + zone.lost) == ((15, 15), 30)
    assert person_seconds == pytest.approx(count_files(tmp_path, rows)[2], rel=0.02)


@pytest.mark.parametrize("fps", [1, 5, 25])
def test_slot_numbers_are_not_people(tmp_path, fps):
    rows = build_rows(build_walks(2.5 * np.arange(20)), fps)
    counts, zone, _ = count_files(
        tmp_path, rows.with_columns(id=pl.int_range(pl.len()).over("time"))
    )
    assert (counts, zone.left + zone.lost) == ((20, 0), 20)


@pytest.mark.parametrize("pause_seconds", [0.2, 4, 14])
def test_reused_id_is_a_new_person(tmp_path, pause_seconds):
    rows = build_rows(build_walks((6 + pause_seconds) * np.arange(6)))
    counts, zone, _ = count_files(tmp_path, rows.with_columns(id=1))
    assert (counts, zone.left + zone.lost, zone.dwell) == ((6, 0), 6, pytest.approx(6))


def test_ids_that_restart_in_each_file_are_new_people(tmp_path):
    """The second file's person could have walked on from where the first one's was last seen."""
    first = build_rows([build_trajectory((0, -9, 0), (5, -3, 0))])
    second = build_rows([build_trajectory((10, 1, 2), (15, 7, 2))])
    counts, zone, _ = count_files(tmp_path, first, second)
    assert (counts, zone.left + zone.lost) == ((0, 0), 2)


def test_ids_that_continue_in_next_file_are_the_same_people(tmp_path):
    rows = build_rows([build_trajectory((0, -14, 0), (50, 16, 0))], fps=0.2)
    counts, zone, _ = count_files(tmp_path, rows.head(5), rows.tail(6))
    assert (counts, zone.left + zone.lost) == ((1, 0), 1)


def test_person_on_line_counts_once_while_id_changes(tmp_path):
    trajectory = build_trajectory((0, -4, 0), (4, 0, 0), (64, 0, 0), (68, 4, 0))
    rows = build_rows([trajectory], noise_std_meters=0.08).with_columns(id=pl.col("time") // 3)
    counts, zone, _ = count_files(tmp_path, rows)
    assert (counts, zone.left + zone.lost, zone.peak) == ((1, 0), 1, 1)


def test_distinct_ids_are_distinct_visits_where_one_begins_at_anothers_end(tmp_path):
    trajectories = [
        build_trajectory((13 * i, 10 * (i % 2), 5), (13 * i + 8, 10 * (1 - i % 2), 5))
        for i in range(20)
    ]
    _, zone, _ = count_files(tmp_path, build_rows(trajectories))
    assert (zone.left + zone.lost, zone.dwell, zone.peak) == (20, pytest.approx(8), 1)


def test_outlier_with_a_persons_id_is_no_crossing_and_no_visit(tmp_path):
    rows = build_rows([build_trajectory((0, -3, 0), (20, -3, 5))])
    rows[50, "x"] = 3.0
    counts, zone, _ = count_files(tmp_path, rows)
    assert (counts, zone.left + zone.lost) == ((0, 0), 1)


def test_corrupted_walks_are_counted_within_two_percent_or_unknown(tmp_path):
    seeds = range(96)
    unknown_count = 0
    for seed in seeds:
        walks = generate_corrupted_walks(seed)
        figures = measure_walks(walks, tmp_path / "walks.csv")
        known = {name: value for name, value in figures.items() if value is not None}
        expected = {name: walks.expected[name] for name in known}
        assert known == pytest.approx(expected, rel=0.02), walks.description
        unknown_count += known != figures
    assert unknown_count <= 0.05 * len(seeds)
