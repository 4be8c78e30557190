"""Placeholder and blank positions, imperfect ids, and columns that hold no positions."""

import numpy as np
import polars as pl
import pytest

from floorflow_common.errors import InputError
from floorflow_hub.core.detections import MISSING_ID
from support.position_files import (
    START_TIME,
    assert_same_rows,
    get_notes,
    load_content,
    simulate_walks,
)

OBSMAT_COLUMNS = "frame,id,x,z,y"


def pad_slots(walks, x, y):
    """Return 70 s of 5 Hz frames with four slots each, where empty slots hold `x` and `y`."""
    slots = pl.DataFrame({"frame": np.arange(1400) // 4, "id": np.arange(1400) % 4})
    walks = walks.select(
        "x", "y", id=pl.col("id") % 4, frame=((pl.col("time") - START_TIME) * 5).round().cast(int)
    )
    return slots.join(walks, ["frame", "id"], how="left", maintain_order="left").select(
        "id",
        time=START_TIME + pl.col("frame") / 5,
        x=pl.col("x").fill_null(x),
        y=pl.col("y").fill_null(y),
    )


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("point", [(0, 0), (-1, -1), (9999, 9999), (-999.9, -999.9), (0, -7.5)])
def test_loader_drops_and_reports_placeholders(tmp_path, point, has_ids):
    walks = simulate_walks(5)
    file = load_content(tmp_path, pad_slots(walks, *point).drop([] if has_ids else "id"))
    assert_same_rows(file, walks)
    assert f"= {point[0]}, {point[1]} is a placeholder" in get_notes(file)
    assert f"and {1400 - len(walks) - 1} more" in get_notes(file)
    assert file.bounds[:, 0].tolist() == pytest.approx([START_TIME, START_TIME + 69.8], abs=1e-3)


def test_loader_drops_placeholders_that_people_pass_closely_without_ids(tmp_path):
    walks = simulate_walks(5).with_columns(x=pl.col("x") * 0.3, y=pl.col("y") * 0.2)
    assert_same_rows(load_content(tmp_path, pad_slots(walks, 0, 0).drop("id")), walks)


def build_walk_through_origin(pause_row_count):
    x = np.r_[np.arange(-10, 0), np.zeros(pause_row_count), np.arange(1, 11)] / 4
    times = START_TIME + np.arange(len(x)) / 5
    return pl.DataFrame({"time": times, "id": np.zeros(len(x), int), "x": x, "y": x / 10})


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("pause_row_count", [1, 200])
def test_loader_keeps_person_who_walks_to_origin(tmp_path, pause_row_count, has_ids):
    rows = pl.concat([simulate_walks(5), build_walk_through_origin(pause_row_count)])
    file = load_content(tmp_path, rows.sort("time").drop([] if has_ids else "id"))
    assert_same_rows(file, rows)
    assert get_notes(file) == ""


def test_loader_keeps_track_through_placeholder_position(tmp_path):
    walk = build_walk_through_origin(1)
    assert_same_rows(load_content(tmp_path, pad_slots(walk, 0, 0)), walk)


def test_loader_keeps_person_who_stands_near_origin(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.01, (2, 300)).round(2)
    rows = pl.DataFrame({"time": START_TIME + np.arange(300) / 5, "x": noise[0], "y": noise[1]})
    assert_same_rows(load_content(tmp_path, rows), rows)
    assert_same_rows(load_content(tmp_path, rows.with_columns(id=1)), rows)


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("value", [-1, 0, 3.5])
def test_loader_rejects_everyone_at_one_point(tmp_path, value, has_ids):
    rows = simulate_walks(5).with_columns(x=value, y=value).drop([] if has_ids else "id")
    with pytest.raises(InputError, match="every row is at the same point"):
        load_content(tmp_path, rows)


@pytest.mark.parametrize("columns", [["x"], ["y"], ["time"], ["x", "y"]])
@pytest.mark.parametrize("text", ["", "NaN", "inf", "#DIV/0!"])
def test_loader_drops_and_reports_few_blank_values(tmp_path, columns, text):
    rows = simulate_walks(5)
    is_blanked = pl.int_range(pl.len()) % 100 == 3
    written = rows.with_columns(
        pl.when(is_blanked).then(pl.lit(text)).otherwise(pl.col(name).cast(str)).alias(name)
        for name in columns
    )
    file = load_content(tmp_path, written)
    assert_same_rows(file, rows.filter(~is_blanked))
    assert "line 5: left out" in get_notes(file)
    assert "and 5 more" in get_notes(file)


def test_loader_rejects_many_blank_values(tmp_path):
    rows = simulate_walks(5).with_columns(y=pl.when(pl.int_range(pl.len()) % 5 > 0).then("y"))
    with pytest.raises(InputError, match=r"line 2: y is blank, and too many rows .*\(120, over 5%"):
        load_content(tmp_path, rows)


@pytest.mark.parametrize(
    "ids",
    [
        pl.when(pl.col("time") > START_TIME + 20).then("id"),
        pl.lit(1),
        pl.int_range(pl.len()).shuffle(seed=0).over("time"),
    ],
    ids=["blank at first", "shared", "jumping"],
)
@pytest.mark.parametrize("unit", [None, "m"])
def test_loader_passes_imperfect_ids_through(tmp_path, ids, unit):
    rows = simulate_walks(5).with_columns(y=pl.col("y") * 40).with_columns(id=ids)
    file = load_content(tmp_path, rows, unit=unit)
    assert_same_rows(file, rows)
    assert file.slice_time_range().ids.tolist() == rows["id"].fill_null(MISSING_ID).to_list()


def build_obsmat(fps, frame_step):
    """Return an obsmat of four people at 1.4 m/s, with a row every `frame_step` frames."""
    rows = [
        (frame, person, 1.12 * frame / fps, 0, person + 0.84 * frame / fps, 1.12, 0, 0.84)
        for frame in range(0, 20 * frame_step, frame_step)
        for person in range(1, 5)
    ]
    return "".join("".join(f"   {value:.7e}" for value in row) + "\n" for row in rows)


@pytest.mark.parametrize(("fps", "frame_step", "wrong_fps"), [(15, 6, 25), (25, 10, 15)])
def test_loader_names_frame_rate_of_obsmat_velocities(tmp_path, fps, frame_step, wrong_fps):
    text = build_obsmat(fps, frame_step)
    for option in (None, wrong_fps):
        with pytest.raises(InputError, match=f"give --fps {fps}$"):
            load_content(tmp_path, text, columns=OBSMAT_COLUMNS, fps=option)
    file = load_content(tmp_path, text, columns=OBSMAT_COLUMNS, fps=fps)
    assert file.sample_interval_seconds == pytest.approx(0.4)


@pytest.mark.parametrize("columns", ["frame,id,x,y", "frame,id,x,y,z"])
def test_loader_rejects_zero_column_of_obsmat_as_y(tmp_path, columns):
    with pytest.raises(InputError, match=f"y is 0 in every row.*--columns {OBSMAT_COLUMNS}"):
        load_content(tmp_path, build_obsmat(25, 10), columns=columns, fps=25)


def test_loader_rejects_constant_y_only_if_z_spans_floor(tmp_path):
    rows = simulate_walks(5).with_columns(y=0, z="y")
    with pytest.raises(InputError, match="column 5 is the floor's second axis"):
        load_content(tmp_path, rows)
    assert_same_rows(load_content(tmp_path, rows.with_columns(z=1.6 + pl.col("z") / 10)), rows)
