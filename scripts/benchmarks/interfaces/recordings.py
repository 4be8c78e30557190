"""Simulated checkpoint tracks at 2.5 Hz, and writers for each file format that floorflow reads."""

import gzip
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import h5py
import polars as pl

from floorflow_hub.core.settings import CountingLine, QueueRegion, Region, SiteSettings
from floorflow_sim.scenarios.checkpoint import (
    EXIT_LINE,
    QUEUE_OUTLINE,
    SECONDS_PER_DAY,
    ZONE_OUTLINES,
    CheckpointScenario,
)

FPS = 2.5
MIN_ROWS_PER_DAY = 3_200_000
GZIP_CHUNK_ROW_COUNT = 1 << 20
START_TIMESTAMP = 1767225600  # 2026-01-01T00:00:00Z
_TIME_AS_DATETIME = pl.from_epoch((pl.col("time") * 1000).round().cast(pl.Int64), "ms")
ZONE_OUTLINE = ZONE_OUTLINES["south lanes"]
LINE_ZONE_SETTINGS = SiteSettings(
    line=(CountingLine("exit", EXIT_LINE),), zone=(Region("lanes", ZONE_OUTLINE),)
)
LINE_ZONE_QUEUE_SETTINGS = SiteSettings(
    line=LINE_ZONE_SETTINGS.line,
    zone=LINE_ZONE_SETTINGS.zone,
    queue=(QueueRegion("X-ray", QUEUE_OUTLINE, EXIT_LINE),),
)


def simulate_recording(row_count: int) -> pl.DataFrame:
    """Return `row_count` rows of (time, id, x, y) from START_TIMESTAMP, in seconds and meters."""
    day_count = row_count // MIN_ROWS_PER_DAY + 1
    scenario = CheckpointScenario(day_count)
    daily_rows = []
    for day in range(day_count):
        # `sample_rate_hz=2` gives a stride of 5 // 2 steps of the 5 Hz simulation, so 2.5 Hz.
        tracks = scenario.simulate_tracks(day * SECONDS_PER_DAY, (day + 1) * SECONDS_PER_DAY, 2)
        times = (tracks.times + START_TIMESTAMP).round(1)
        x, y = tracks.positions.round(3).T
        daily_rows.append(pl.DataFrame({"time": times, "id": tracks.track_ids, "x": x, "y": y}))
    assert sum(map(len, daily_rows)) >= row_count
    return pl.concat(daily_rows).head(row_count)


def _build_trajectory_table(rows: pl.DataFrame) -> pl.DataFrame:
    """Convert `rows` to (id, frame, x, y, z), sorted by id and frame number."""
    frame = ((pl.col("time") - START_TIMESTAMP) * FPS).round().cast(pl.Int64)
    return rows.select("id", frame.alias("frame"), "x", "y", z=1.75).sort("id", "frame")


def _write_spreadsheet_csv(rows: pl.DataFrame, path: Path) -> None:
    """Write CSV with a byte order mark, semicolons, decimal commas and month names."""
    rows.with_columns(time=_TIME_AS_DATETIME).write_csv(
        path, separator=";", decimal_comma=True, datetime_format="%d %b %Y %T%.3f", include_bom=True
    )


def _write_iso_csv(rows: pl.DataFrame, path: Path) -> None:
    """Write CSV with ISO 8601 times."""
    rows.with_columns(time=_TIME_AS_DATETIME).write_csv(path, datetime_format="%FT%T%.3f+00:00")


def _write_gzip_csv(rows: pl.DataFrame, path: Path) -> None:
    """Write gzipped CSV, in chunks to limit memory."""
    with gzip.open(path, "wb", compresslevel=1) as file:
        for offset in range(0, len(rows), GZIP_CHUNK_ROW_COUNT):
            chunk = rows.slice(offset, GZIP_CHUNK_ROW_COUNT)
            file.write(chunk.write_csv(include_header=offset == 0).encode())


def _write_petrack(rows: pl.DataFrame, path: Path) -> None:
    """Write PeTrack's text format."""
    with path.open("wb") as file:
        file.write(f"# framerate: {FPS} fps\n# id frame x/m y/m z/m\n".encode())
        _build_trajectory_table(rows).write_csv(file, separator=" ", include_header=False)


def _write_hdf5(rows: pl.DataFrame, path: Path) -> None:
    """Write the HDF5 format of the Pedestrian Dynamics Data Archive."""
    with h5py.File(path, "w") as file:
        file["trajectory"] = _build_trajectory_table(rows).to_numpy(structured=True)
        file["trajectory"].attrs["fps"] = FPS


def _write_jupedsim(rows: pl.DataFrame, path: Path) -> None:
    """Write JuPedSim's SQLite format, version 2."""
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE metadata (key, value)")
        database.execute("INSERT INTO metadata VALUES ('fps', ?), ('version', '2')", [str(FPS)])
        database.execute("CREATE TABLE trajectory_data (frame, id, pos_x, pos_y)")
        table = _build_trajectory_table(rows).sort("frame").select("frame", "id", "x", "y")
        database.executemany("INSERT INTO trajectory_data VALUES (?, ?, ?, ?)", table.iter_rows())


def _write_trajnet(rows: pl.DataFrame, path: Path) -> None:
    """Write TrajNet++'s newline-delimited JSON, as one scene."""
    with path.open("wb") as file:
        file.write(b'{"scene": {"id": 0, "fps": %g}}\n' % FPS)
        track = pl.struct(f="frame", p="id", x="x", y="y")
        _build_trajectory_table(rows).sort("frame").select(track=track).write_ndjson(file)


# The file name and writer of each format.
FORMAT_WRITERS: dict[str, tuple[str, Callable[[pl.DataFrame, Path], None]]] = {
    "CSV": ("a.csv", lambda rows, path: rows.write_csv(path)),
    "ISO 8601 times": ("a.csv", _write_iso_csv),
    "a spreadsheet's dates and decimal commas": ("a.csv", _write_spreadsheet_csv),
    "shuffled": ("a.csv", lambda rows, path: rows.sample(fraction=1, shuffle=True).write_csv(path)),
    "no ids": ("a.csv", lambda rows, path: rows.drop("id").write_csv(path)),
    "gzip": ("a.csv.gz", _write_gzip_csv),
    "Parquet": ("a.parquet", lambda rows, path: rows.write_parquet(path)),
    "PeTrack text": ("a.txt", _write_petrack),
    "HDF5": ("a.h5", _write_hdf5),
    "JuPedSim": ("a.sqlite", _write_jupedsim),
    "TrajNet++": ("a.ndjson", _write_trajnet),
}


def write_recording(rows: pl.DataFrame, format_name: str, directory: Path) -> Path:
    """Write `rows` to `directory` in a format of FORMAT_WRITERS, and return the file's path."""
    file_name, write_rows = FORMAT_WRITERS[format_name]
    path = directory / file_name
    path.unlink(missing_ok=True)
    write_rows(rows, path)
    return path
