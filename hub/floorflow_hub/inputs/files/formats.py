"""Detects a position file's format from its content, and opens the non-CSV formats."""

import re
import sqlite3
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from floorflow_common.errors import InputError

from .columns import resolve_columns
from .csv_reader import open_text_table, read_file_head
from .decompression import open_decompressed, validate_row_count
from .json_reader import read_json_bytes, read_json_rows
from .options import ParseOptions
from .table import SourceTable

CHUNK_ROW_COUNT = 500_000
_TRAJNET_PATTERN = re.compile(rb'\{\s*"(scene|track)"\s*:\s*\{[^\n]*"p"\s*:')
# An object, or an array of objects or arrays. A CSV header may start with "[s]".
_JSON_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*(\{|\[\s*([\[\]{]|[-\d\"][^\n]*\]\s*($|\[)))")


def open_table(path: Path, options: ParseOptions) -> SourceTable:
    """Open a position file by its magic bytes, whatever its extension. The default is CSV."""
    table = _open_format(path, read_file_head(path), options)

    def read_chunks() -> Iterator[pl.DataFrame]:
        """Yield the table's chunks, up to the row limit."""
        row_count = 0
        for rows in table.read_chunks():
            row_count += len(rows)
            validate_row_count(path, row_count)
            yield rows

    return replace(table, read_chunks=read_chunks)


def _open_format(path: Path, head: bytes, options: ParseOptions) -> SourceTable:
    for is_match, open_format in (
        (head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")), _open_workbook),
        (head.startswith(b"PAR1"), _open_parquet),
        (head.startswith(b"\x89HDF"), _open_hdf5),
        (head.startswith(b"SQLite format 3"), _open_jupedsim),
        (_TRAJNET_PATTERN.match(head), _open_trajnet),
        (_JSON_PATTERN.match(head), _open_json),
    ):
        if is_match:
            with _convert_read_errors(path):
                return open_format(path, options)
    return open_text_table(path, head, options, lambda: open_decompressed(path))


def _open_workbook(path: Path, options: ParseOptions) -> SourceTable:
    from .workbook_reader import open_workbook  # Few files need its library.

    try:
        return open_workbook(path, options)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"not a valid workbook: {error}") from None


def _open_json(path: Path, options: ParseOptions) -> SourceTable:
    """Load a JSON or NDJSON file as one chunk. Top-level fields may give the rate and the unit."""
    rows, metadata = read_json_rows(path, options)
    table = _build_table(
        path, rows.columns, replace(options, columns=None), lambda names: [rows[names]]
    )
    fps = metadata.get("fps", metadata.get("framerate"))
    unit = metadata.get("unit", metadata.get("units"))
    return replace(
        table,
        fps=fps if isinstance(fps, int | float) else None,
        length_unit=unit.lower() if isinstance(unit, str) else None,
        location_label="record",
    )


def _open_parquet(path: Path, options: ParseOptions) -> SourceTable:
    """Open a Parquet file, reading only the columns that have a role."""
    rows = pl.scan_parquet(path, glob=False)
    validate_row_count(path, rows.select(pl.len()).collect().item())
    return _build_table(
        path,
        rows.collect_schema().names(),
        options,
        lambda names: rows.select(map(pl.selectors.by_name, names)).collect_batches(
            chunk_size=CHUNK_ROW_COUNT
        ),
    )


def _open_hdf5(path: Path, options: ParseOptions) -> SourceTable:
    """Open an HDF5 file in the format of Jülich's Pedestrian Dynamics Data Archive."""
    import h5py  # It is slow to import, and few files need it.

    def read_columns(names: list[str]) -> Iterator[pl.DataFrame]:
        """Yield the named fields of the `trajectory` dataset in chunks."""
        with h5py.File(path, locking=False) as file:
            rows = file["trajectory"].fields(names)
            for start in range(0, len(rows), CHUNK_ROW_COUNT):
                yield pl.from_numpy(rows[start : start + CHUNK_ROW_COUNT])

    with h5py.File(path, locking=False) as file:
        dataset = file.get("trajectory")
        if not (isinstance(dataset, h5py.Dataset) and dataset.dtype.names and dataset.ndim == 1):
            raise InputError(f"{path} has no table `trajectory`; give HDF5 as PeTrack writes it")
        validate_row_count(path, len(dataset))
        fps = dataset.attrs.get("fps")
        x_description = str(dataset.attrs.get("x", ""))
        unit = next((unit for unit in ("m", "cm", "mm") if f"[{unit}]" in x_description), None)
        table = _build_table(path, dataset.dtype.names, options, read_columns)
    return replace(table, fps=None if fps is None else float(np.ravel(fps)[0]), length_unit=unit)


def _open_jupedsim(path: Path, options: ParseOptions) -> SourceTable:
    """Open a JuPedSim SQLite trajectory file, read-only."""
    uri = f"{path.resolve().as_uri()}?mode=ro"
    row_dtype = np.dtype([("frame", "i8"), ("id", "i8"), ("pos_x", "f8"), ("pos_y", "f8")])

    def read_columns(names: list[str]) -> Iterator[pl.DataFrame]:
        """Yield the named columns of `trajectory_data` in chunks."""
        with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as database:
            cursor = database.execute("SELECT frame, id, pos_x, pos_y FROM trajectory_data")
            while len(rows := np.fromiter(islice(cursor, CHUNK_ROW_COUNT // 5), row_dtype)):
                yield pl.from_numpy(rows).select(names)

    with closing(sqlite3.connect(uri, uri=True)) as database:
        table_names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        if not {("trajectory_data",), ("metadata",)} <= set(table_names):
            raise InputError(f"{path} is a database, but not JuPedSim's; export its rows as CSV")
        fps_row = database.execute("SELECT value FROM metadata WHERE key = 'fps'").fetchone()
    table = _build_table(path, row_dtype.names or (), options, read_columns)
    return replace(table, fps=float(fps_row[0]) if fps_row else None, length_unit="m")


def _open_trajnet(path: Path, options: ParseOptions) -> SourceTable:
    """Load a TrajNet++ NDJSON file as one chunk, without its predicted tracks.

    A scene's `fps` counts samples, which may be several frames apart. The frame rate is that
    value times the most common frame step within a track.
    """
    track_dtype = pl.Struct(
        {
            "f": pl.Int64,
            "p": pl.Int64,
            "x": pl.Float64,
            "y": pl.Float64,
            "prediction_number": pl.Int64,
        }
    )
    records = pl.read_ndjson(
        read_json_bytes(path),
        schema={"track": track_dtype, "scene": pl.Struct({"fps": pl.Float64})},
    )
    rows = (
        records.with_row_index("line", 1)
        .filter(pl.col("track").is_not_null())
        .unnest("track")
        .filter(pl.col("prediction_number").is_null())
        .rename({"f": "time", "p": "id"})
    )
    if rows.is_empty():
        raise InputError(f"{path} is JSON, but has no TrajNet++ tracks; export its rows as CSV")
    sample_rates = records["scene"].struct.field("fps").drop_nulls().unique()
    frame_steps = rows.sort("time").select(pl.col("time").diff().over("id")).to_series()
    modal_steps = frame_steps.filter(frame_steps > 0).mode().sort()
    fps = sample_rates[0] * modal_steps[0] if len(sample_rates) == 1 and len(modal_steps) else None
    columns = resolve_columns(path, ("frame", "id", "x", "y"), replace(options, columns=None))
    chunk = rows.select("line", *columns.column_indices)
    return SourceTable(path, columns, lambda: iter([chunk]), fps, "m", "line")


def _build_table(
    path: Path,
    header: Sequence[str],
    options: ParseOptions,
    read_columns: Callable[[list[str]], Iterable[pl.DataFrame]],
) -> SourceTable:
    """Wrap a columnar reader. `read_columns` yields chunks of the named columns, in that order."""
    columns = resolve_columns(path, header, options)
    roles_by_name = {header[index]: role for role, index in columns.column_indices.items()}

    def read_chunks() -> Iterator[pl.DataFrame]:
        """Yield chunks with the columns named by role, and 1-based row numbers in `line`."""
        row_count = 0
        with _convert_read_errors(path):
            for rows in read_columns(list(roles_by_name)):
                if nested := [name for name, dtype in rows.schema.items() if dtype.is_nested()]:
                    raise InputError(f"{path} has several values in each {nested[0]}; flatten it")
                yield rows.rename(roles_by_name).with_row_index("line", row_count + 1)
                row_count += len(rows)

    return SourceTable(path, columns, read_chunks)


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that the format libraries raise for a bad file to InputError."""
    try:
        yield
    except InputError:
        raise
    except (
        pl.exceptions.PolarsError,
        sqlite3.Error,
        OSError,
        ValueError,
        TypeError,
        RecursionError,
    ) as error:
        cause = str(error).partition("\n")[0][:150]
        raise InputError(f"{path} cannot be read ({cause}); copy or export it again") from None
