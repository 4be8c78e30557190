"""Builds small position files of simulated walks, and loads them."""

from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from floorflow_hub.inputs.files.loader import load_position_file
from floorflow_hub.inputs.files.options import ParseOptions

START_TIME = 1_772_355_600  # 2026-03-01 09:00 UTC


def simulate_walks(fps, *, person_count=12, headway_seconds=4.0, walk_seconds=10.0, seed=0):
    """Return time, id, x and y of people who walk along three lanes, in the order of recording."""
    rng = np.random.default_rng(seed)
    walks = []
    for person in range(person_count):
        start = (person + rng.uniform(0, 0.5)) * headway_seconds
        times = np.arange(np.ceil(start * fps), (start + walk_seconds) * fps) / fps
        noise = rng.normal(0, 0.02, (2, len(times)))
        x = (-1) ** person * (rng.uniform(1, 1.5) * (times - start) - 6) + noise[0]
        y = 1 + person % 3 + noise[1]
        walk = {"time": START_TIME + times, "id": person + 1, "x": x.round(3), "y": y.round(3)}
        walks.append(pl.DataFrame(walk).cast({"id": pl.Int64}))
    return pl.concat(walks).sort("time", "id")


def load_content(directory, content, name="a.csv", **options):
    """Write a data frame, text or bytes to a file, and load it with these `ParseOptions`."""
    if isinstance(content, pl.DataFrame):
        content = content.write_csv()
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_position_file(directory / name, ParseOptions(**options))


def get_positioned_rows(file):
    """Return the sorted (time, x, y) of the rows of `file` that have a position, shape (n, 3)."""
    rows = file.slice_time_range()
    return sort_rows(np.c_[rows.times, rows.positions][~np.isnan(rows.positions[:, 0])])


def sort_rows(rows):
    """Return (time, x, y) rows, of an array or a data frame, sorted by x, y and time."""
    if isinstance(rows, pl.DataFrame):
        rows = rows["time", "x", "y"].to_numpy()
    return rows[np.lexsort(rows[:, [0, 2, 1]].T)]


def assert_same_rows(file, expected_rows):
    """Assert that `file` has the positions of a data frame, at its times within 1 ms."""
    np.testing.assert_allclose(
        get_positioned_rows(file), sort_rows(expected_rows), rtol=0, atol=1e-3
    )


def get_notes(file):
    """Return the summary of `file` after its first line."""
    return "\n".join(file.format_summary(ZoneInfo("UTC"))[1:])
