"""Recovery of frames whose timestamps were floored."""

from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

from floorflow_common.errors import InputError
from floorflow_hub.inputs.files import csv_reader
from floorflow_sim.evaluation.corruption import generate_corrupted_walks, measure_walks
from support.position_files import (
    START_TIME,
    assert_same_rows,
    get_notes,
    get_positioned_rows,
    load_content,
    simulate_walks,
    sort_rows,
)


def floor_times(rows, resolution=1):
    return rows.with_columns(
        time=START_TIME + (pl.col("time") - START_TIME + 1e-5) // resolution * resolution
    )


def measure_time_errors(file, expected_rows):
    """Return the absolute error in seconds of each row's recovered time."""
    return abs(get_positioned_rows(file)[:, 0] - sort_rows(expected_rows)[:, 0])


@pytest.mark.parametrize("has_fps_option", [False, True])
@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize(("fps", "resolution"), [(2, 1), (2.5, 1), (5, 1), (25, 1), (30, 0.1)])
def test_loader_recovers_frame_times(tmp_path, fps, resolution, has_ids, has_fps_option):
    rows = simulate_walks(fps).drop([] if has_ids else "id")
    file = load_content(
        tmp_path, floor_times(rows, resolution), fps=fps if has_fps_option else None
    )
    assert np.mean(measure_time_errors(file, rows) < 0.51 / fps) > 0.97
    assert 1 / file.sample_interval_seconds == pytest.approx(fps, rel=0.21 if fps % 1 else 0.01)
    assert f"floored to {resolution} s" in get_notes(file)


@pytest.mark.parametrize("order", ["by id", "reversed"])
def test_loader_recovers_frames_with_ids_in_other_row_orders(tmp_path, order):
    rows = simulate_walks(5)
    ordered = rows.sort("id", "time") if order == "by id" else rows.reverse()
    assert_same_rows(load_content(tmp_path, floor_times(ordered)), rows)


@pytest.mark.parametrize(
    "id_value", [pl.lit(7), pl.int_range(pl.len()), pl.when(pl.col("x") > -4).then("id")]
)
def test_loader_recovers_frames_from_positions_if_ids_are_unusable(tmp_path, id_value):
    rows = simulate_walks(5).with_columns(id=id_value)
    errors = measure_time_errors(load_content(tmp_path, floor_times(rows)), rows)
    assert np.mean(errors < 0.01) > 0.97


@pytest.mark.parametrize("exact_fps", [1, 4])
@pytest.mark.parametrize("floored_day", [0, 2])
def test_loader_recovers_only_floored_part_in_any_chunk(tmp_path, floored_day, exact_fps):
    days = [
        simulate_walks(2 if day == floored_day else exact_fps, seed=day)
        .drop("id")
        .with_columns(pl.col("time") + day * 86_400)
        for day in range(3)
    ]
    written = [floor_times(rows) if day == floored_day else rows for day, rows in enumerate(days)]
    with patch.multiple(csv_reader, HEAD_BYTES=1000, CHUNK_BYTES=3000):
        file = load_content(tmp_path, pl.concat(written))
    assert np.mean(measure_time_errors(file, pl.concat(days)) < 0.01) > 0.99
    assert f"the times of {len(days[floored_day])} rows" in get_notes(file)


def test_loader_recovers_frames_of_standing_people(tmp_path):
    rng = np.random.default_rng(0)
    positions = np.tile([[1, 1], [1.6, 1], [4, 2]], (120, 1)) + rng.normal(0, 0.03, (360, 2))
    times = START_TIME + np.arange(360) // 3 / 4
    rows = pl.DataFrame({"time": times, "x": positions[:, 0], "y": positions[:, 1]})
    rows = rows.with_columns(pl.col("x", "y").round(4))
    assert_same_rows(load_content(tmp_path, floor_times(rows)), rows)


@pytest.mark.parametrize("has_ids", [False, True])
def test_loader_needs_fps_for_whole_minutes_of_short_tracks(tmp_path, has_ids):
    rows = simulate_walks(2, person_count=150).drop([] if has_ids else "id")
    with pytest.raises(InputError, match=r"floored to 60 s.*--fps"):
        load_content(tmp_path, floor_times(rows, 60))
    errors = measure_time_errors(load_content(tmp_path, floor_times(rows, 60), fps=2), rows)
    assert np.median(errors) < 2


@pytest.mark.parametrize("has_ids", [False, True])
def test_loader_rejects_walks_that_share_one_timestamp(tmp_path, has_ids):
    rows = simulate_walks(5).drop([] if has_ids else "id")
    with pytest.raises(InputError, match="several frames share each timestamp"):
        load_content(tmp_path, floor_times(rows, 3600))


def test_loader_recovers_frames_of_broken_tracks(tmp_path):
    rows = simulate_walks(5).with_columns(id=pl.col("id") * 100 + pl.int_range(pl.len()) // 17)
    errors = measure_time_errors(load_content(tmp_path, floor_times(rows)), rows)
    assert np.mean(errors < 0.01) > 0.97


def test_loader_keeps_frame_sizes_where_people_turn(tmp_path):
    frames = np.arange(400) // 2
    x = abs((frames * 0.55 + np.arange(400) % 2 * 7) % 20 - 10).round(2)
    rows = pl.DataFrame({"time": START_TIME + frames / 2, "x": x, "y": 1.0 + np.arange(400) % 2})
    assert_same_rows(load_content(tmp_path, floor_times(rows)), rows)


def test_loader_rejects_fps_that_contradicts_floored_rows(tmp_path):
    with pytest.raises(InputError, match="show 5 frames a second, but --fps is 2"):
        load_content(tmp_path, floor_times(simulate_walks(5)), fps=2)


@pytest.mark.parametrize("has_ids", [False, True])
def test_loader_rejects_shuffled_floored_rows(tmp_path, has_ids):
    rows = simulate_walks(10).drop([] if has_ids else "id").sample(fraction=1, shuffle=True, seed=0)
    with pytest.raises(InputError, match="row order does not separate"):
        load_content(tmp_path, floor_times(rows))


@pytest.mark.parametrize("fps", [None, 2])
def test_loader_rejects_floored_rows_sorted_by_person_without_ids(tmp_path, fps):
    rows = simulate_walks(2).sort("id", "time").drop("id")
    with pytest.raises(InputError, match="floored to 1 s"):
        load_content(tmp_path, floor_times(rows), fps=fps)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("layout", ["abreast", "in line", "lattice", "dense"])
def test_loader_keeps_true_whole_second_times(tmp_path, layout, is_reversed):
    offsets = {
        "abreast": [[0, 0], [0, 0.55]],
        "in line": [[0, 0], [-0.9, 0]],
        "lattice": [[-0.7 * row, 0.7 * lane] for row in range(60) for lane in range(5)],
        "dense": np.random.default_rng(0).uniform([-40, 0], [0, 4], (400, 2)),
    }[layout]
    rows = pl.DataFrame(
        [
            (START_TIME + second, round(x + 1.3 * second + 0.013, 3), round(y + 1, 3))
            for second in range(40)
            for x, y in offsets[:: -1 if is_reversed else 1]
            if 0 <= x + 1.3 * second < 20
        ],
        ["time", "x", "y"],
        orient="row",
    )
    assert_same_rows(load_content(tmp_path, rows), rows)


def simulate_dense_crowd(fps):
    """Return 20 s of a crowd of 1.6 people per m2 that drifts and sways, in random row order."""
    rng = np.random.default_rng(0)
    starts = 0.79 * np.indices((50, 5)).reshape(2, -1).T + rng.uniform(-0.12, 0.12, (250, 2))
    frames = []
    for time in np.arange(20 * fps) / fps:
        positions = np.add(starts, [1.1 * time - 26, 0]) + rng.normal(0, 0.08, starts.shape)
        x, y = rng.permutation(positions[abs(positions[:, 0] - 4) < 4]).round(3).T
        frames.append(pl.DataFrame({"time": np.full(len(x), START_TIME + time), "x": x, "y": y}))
    return pl.concat(frames)


@pytest.mark.parametrize("fps", [1, 2, 3])
def test_loader_recovers_frames_of_dense_crowd_in_random_order(tmp_path, fps):
    rows = simulate_dense_crowd(fps)
    file = load_content(tmp_path, floor_times(rows))
    assert np.mean(measure_time_errors(file, rows) < 0.01) > 0.97
    assert 1 / file.sample_interval_seconds == pytest.approx(fps, rel=0.01)


@pytest.mark.parametrize("seed", [285, 309, 487, 508, 669, 822, 870, 900])
def test_counts_are_within_2_percent_for_floored_times_with_faulty_ids(tmp_path, seed):
    walks = generate_corrupted_walks(seed)
    assert measure_walks(walks, tmp_path / "a.csv") == pytest.approx(walks.expected, rel=0.02)
