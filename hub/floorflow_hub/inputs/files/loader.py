"""Loads one position file as UTC seconds and meters. Ambiguous input raises InputError."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import shapely

from floorflow_common.array_types import Float64Array
from floorflow_common.errors import InputError
from floorflow_hub.core.arrays import factorize_keys
from floorflow_hub.core.concurrency import prefetch_items
from floorflow_hub.core.detections import MAX_TRACKABLE_INTERVAL_SECONDS, MISSING_ID
from floorflow_hub.core.timestamps import MAX_TIMESTAMP_SECONDS, MIN_TIMESTAMP_SECONDS

from .block_builder import METERS_PER_UNIT, BlockBuilder, SkippedRows
from .column_checks import validate_floor_axes
from .floored_times import recover_frames
from .formats import open_table
from .frame_names import resolve_frame_names
from .options import ParseOptions
from .outliers import remove_outliers
from .resampling import estimate_sample_interval
from .row_blocks import (
    AXIS_NAMES,
    MAX_COORDINATE_METERS,
    ExtremeValue,
    PositionRows,
    RowBlock,
    compute_chunk_boundaries,
    drop_duplicate_rows,
    slice_blocks,
)
from .table import LINES_PER_SHEET, SourceTable, is_blank
from .time_columns import create_time_parser
from .validation import has_unsynchronized_timestamps, validate_plausibility

__all__ = ["AXIS_NAMES", "MISSING_ID", "PositionFile", "load_position_file"]

_UNITS_BY_STEM = {"met": "m", "centimet": "cm", "millimet": "mm", "feet": "ft"}
MAX_VALID_COORDINATE_METERS = 1e7
SAMPLE_ROW_COUNT = 30_000  # For the sample interval and the plausibility checks.
MIN_SAMPLE_SECONDS = 5
EMPTY_REGION = shapely.Polygon()


@dataclass(frozen=True)
class PositionFile:
    """The validated rows of one file, held in memory."""

    table: SourceTable
    blocks: list[RowBlock]
    has_ids: bool
    sample_interval_seconds: float  # The median time between two detections of one person.
    notes: list[str]  # Summary lines on rows that were left out or changed.

    def __len__(self) -> int:
        return sum(len(block.times) for block in self.blocks)

    def slice_time_range(
        self, start_time: float = -np.inf, end_time: float = np.inf
    ) -> PositionRows:
        """Return the rows in [start_time, end_time), deduplicated if the file has no ids."""
        rows = slice_blocks(self.blocks, start_time, end_time, include_ids=self.has_ids)
        return rows if self.has_ids else drop_duplicate_rows(rows)

    @cached_property
    def bounds(self) -> Float64Array:
        """The minimum and maximum of time, x and y, shape (2, 3)."""
        block_bounds = np.array([block.bounds for block in self.blocks])
        return np.array([np.fmin.reduce(block_bounds[:, 0]), np.fmax.reduce(block_bounds[:, 1])])

    def find_extreme_value(self, axis: int, center: float) -> ExtremeValue | None:
        """Return the bound of `axis` that is farther from `center`; None if its line is unknown."""
        value = max(self.bounds[:, axis], key=lambda bound: abs(bound - center))
        extremes = (extreme for block in self.blocks for extreme in block.extremes[axis])
        return next((extreme for extreme in extremes if abs(extreme.value - value) < 1e-3), None)

    def format_summary(self, timezone: ZoneInfo) -> list[str]:
        """Return a line with the file's counts, rate and extent, and then the notes."""
        ids = pl.Series([MISSING_ID])
        # Deduplicate in groups to bound memory: a shuffled file has every id in every block.
        for start in range(0, len(self.blocks), 16):
            block_ids = (pl.Series(block.used_ids) for block in self.blocks[start : start + 16])
            ids = pl.concat([ids, *block_ids]).unique()
        people_text = f"people: {len(ids) - 1:,}" if self.has_ids else "no ids"
        _, width, depth = (self.bounds[1] - self.bounds[0]).tolist()
        time_range = " to ".join(
            f"{datetime.fromtimestamp(time, timezone):%F %T}" for time in self.bounds[:, 0].tolist()
        )
        return [
            f"{self.table.path}: rows: {len(self):,}, {people_text}, "
            f"{1 / self.sample_interval_seconds:.3g} Hz, {width:,.1f} by {depth:,.1f} m, "
            f"{time_range}",
            *self.notes,
        ]


def load_position_file(
    path: Path, options: ParseOptions, areas: shapely.Geometry = EMPTY_REGION
) -> PositionFile:
    """Read and validate a file, and remove its outliers. No position in `areas` is an outlier."""
    table = open_table(path, options)
    length_unit = _resolve_length_unit(table, options)
    chunks = prefetch_items(table.read_chunks())
    # The first rows with a position determine the time format.
    leading_chunks = []
    for rows in chunks:
        leading_chunks.append(rows)
        if len(first_rows := rows[np.flatnonzero(~is_blank(rows["x"]))[:2000]]):
            break
    else:
        if any(rows["time"].null_count() < len(rows) for rows in leading_chunks):
            raise InputError(f"{path} has no positions; every x is blank{table.formula_hint}")
        raise InputError(f"{path} has a header but no rows; export the positions again")
    table, convert_frame_names = resolve_frame_names(table, first_rows, options)
    time_parser = create_time_parser(table, options, convert_frame_names(first_rows))
    builder = BlockBuilder(table, time_parser, length_unit or "m")
    blocks = [
        block
        for rows in chain(leading_chunks, chunks)
        if (block := builder.build_block(convert_frame_names(rows)))
    ]
    builder.validate_incomplete_rows()
    time_parser.validate_repeated_hours()
    _validate_distinct_positions(table, blocks, builder.placeholders)
    _validate_sheet_times(table, blocks)
    notes = builder.format_notes()
    if outliers := remove_outliers(blocks, areas):
        count, axis, (value, line_number) = outliers
        value_text = f"{AXIS_NAMES[axis]} = {value:g} m" if axis else "its time"
        skipped = SkippedRows(count, line_number, f"{value_text} is far from all the rest")
        notes.append(skipped.format_note(table))
    sample = _sample_rows(blocks)
    if _are_ids_row_numbers(sample, options):
        blocks = [block.drop_ids() for block in blocks]
        sample = sample._replace(ids=None)
    if not table.columns.has_frame_numbers and (note := recover_frames(path, blocks, options.fps)):
        notes.append(note)
        sample = _sample_rows(blocks)
    has_ids = sample.ids is not None
    file = PositionFile(
        table, blocks, has_ids, estimate_sample_interval(sample, options.max_gap), notes
    )
    _validate_bounds(file)
    validate_floor_axes(table, file.bounds, METERS_PER_UNIT[length_unit or "m"])
    validate_plausibility(
        path,
        sample,
        has_length_unit=bool(length_unit),
        is_time_unit_ambiguous=time_parser.is_unit_ambiguous,
    )
    if not has_ids and has_unsynchronized_timestamps(sample, file.sample_interval_seconds):
        return _round_times_to_frames(file, options.fps)
    return file


def _sample_rows(blocks: list[RowBlock]) -> PositionRows:
    """Return consecutive rows from the middle of the file, with ids if any block has one."""
    boundaries = np.r_[compute_chunk_boundaries(blocks, SAMPLE_ROW_COUNT), np.inf]
    index = max(len(boundaries) // 2 - 1, 0)
    end_time = max(boundaries[index + 1], boundaries[index] + MIN_SAMPLE_SECONDS)
    has_ids = any(block.has_ids for block in blocks)
    return slice_blocks(blocks, boundaries[index], end_time, include_ids=has_ids)


def _round_times_to_frames(file: PositionFile, fps: float | None) -> PositionFile:
    """Round unsynchronized times to multiples of 1 / `fps`. Raise InputError if that is unknown."""
    if fps is None or file.table.columns.has_frame_numbers:
        raise InputError(
            f"in {file.table.path}, each person has separate timestamps and there are no ids; "
            "give ids, or give each person's sample rate with --fps"
        )
    blocks = [
        replace(block, times=np.floor(block.times * fps + 0.5) / fps) for block in file.blocks
    ]
    return replace(file, blocks=blocks, sample_interval_seconds=1 / fps)


def _resolve_length_unit(table: SourceTable, options: ParseOptions) -> str | None:
    """Return the unit of x and y, or None. --unit overrides only an unknown declared unit."""
    file_unit = table.columns.length_unit or table.length_unit
    if file_unit:
        file_unit = _UNITS_BY_STEM.get(re.sub("(re|er)s?$", "", file_unit), file_unit)
    if file_unit and file_unit not in METERS_PER_UNIT:
        if not options.unit:
            raise InputError(
                f"{table.path} has x and y in {file_unit[:20]!r}; convert them to metres, "
                "or give --unit if that is m, cm, mm or ft"
            )
        file_unit = None
    return table.resolve_option("length unit", file_unit, options.unit, "--unit")


def _validate_distinct_positions(
    table: SourceTable, blocks: list[RowBlock], placeholders: SkippedRows
) -> None:
    """Raise InputError if `blocks` have no position, or several people at only one point."""
    x_values, y_values = (
        {extreme.value for block in blocks for extreme in block.extremes[axis]} for axis in (1, 2)
    )
    if len(x_values) > 1 or len(y_values) > 1:
        return
    if x_values:
        block = next(block for block in blocks if block.extremes[1]).take_positioned_rows()
        if len(block.used_ids) == 1 and (block.has_ids or np.diff(block.times).all()):
            return  # One person who stands still.
        detail = f"x, y = {x_values.pop():g}, {y_values.pop():g} m"
    elif placeholders.row_count:
        detail = f"and {placeholders.first_reason}"
    else:
        raise InputError(f"{table.path} has no row with a time, x and y{table.formula_hint}")
    raise InputError(
        f"in {table.path}, every row is at the same point, {detail}; "
        f"give a file with positions on the floor, or check --columns{table.formula_hint}"
    )


def _validate_sheet_times(table: SourceTable, blocks: list[RowBlock]) -> None:
    """Raise InputError if two sheets overlap in time, as copies or separate runs would."""
    times_by_sheet: dict[str, list[float]] = {}
    for block in blocks if table.sheet_names else ():
        for time, line_number in block.extremes[0]:
            name = table.sheet_names[line_number // LINES_PER_SHEET]
            times_by_sheet.setdefault(name, []).append(time)
    ranges = sorted((min(times), max(times), name) for name, times in times_by_sheet.items())
    for (_, end_time, earlier_name), (start_time, _, later_name) in pairwise(ranges):
        if start_time < end_time:
            raise InputError(
                f"in {table.path}, the sheets {earlier_name!r} and {later_name!r} overlap in time; "
                "choose one with --sheet, or save each sensor's sheet as its own file"
            )


def _are_ids_row_numbers(sample: PositionRows, options: ParseOptions) -> bool:
    """Return whether every row has its own id, as a database's primary key does.

    At a slow sample rate, real ids may all be unique, so the result is then False.
    """
    if sample.ids is None:
        return False
    ids = sample.ids[sample.ids != MISSING_ID]
    return (
        100 <= len(ids) == len(factorize_keys(ids)[1])
        and estimate_sample_interval(sample._replace(ids=None), options.max_gap)
        <= MAX_TRACKABLE_INTERVAL_SECONDS
    )


def _validate_bounds(file: PositionFile) -> None:
    """Raise InputError if a time or a coordinate is outside the supported range.

    Only each block's extremes have line numbers, and they include the removed outliers. So the
    error names a line only if an unsupported extreme lies within the bounds of the remaining rows.
    """
    time_limits = MIN_TIMESTAMP_SECONDS, MAX_TIMESTAMP_SECONDS
    coordinate_limits = -MAX_VALID_COORDINATE_METERS, MAX_VALID_COORDINATE_METERS
    for axis, (low, high) in enumerate([time_limits, coordinate_limits, coordinate_limits]):
        minimum, maximum = file.bounds[:, axis]
        if not (minimum < low or maximum > high):
            continue
        clip_limit = MAX_COORDINATE_METERS if axis else np.inf  # `bounds` has clipped coordinates.
        candidates = [
            (value, file.table.format_location(line_number))
            for block in file.blocks
            for value, line_number in block.extremes[axis]
            if not low <= value <= high
            and minimum - 1e-3 <= np.clip(value, -clip_limit, clip_limit) <= maximum + 1e-3
        ] or [(minimum if minimum < low else maximum, str(file.table.path))]
        value, location = max(candidates, key=lambda candidate: abs(candidate[0]))
        message = (
            f"{AXIS_NAMES[axis]} is {value:g} m, over {high:g} m from the origin; check --unit"
            if axis
            else "the time is not between 1900 and 2200; check --time-unit and --start"
        )
        raise InputError(f"{location}: {message}")
