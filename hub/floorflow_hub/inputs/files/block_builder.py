"""Parses a file's chunks into row blocks, and counts the rows that have no usable position."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array, IntArray
from floorflow_hub.core.arrays import factorize_keys
from floorflow_hub.core.detections import MISSING_ID

from .placeholders import PlaceholderDetector
from .row_blocks import AXIS_NAMES, RowBlock
from .table import SourceTable, is_blank, parse_floats, reject_thousands_separators
from .time_columns import DatetimeParser, NumericTimeParser

METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048}
MAX_DENSE_ID_RANGE = 1 << 22  # Integer ids within this range are encoded without a lookup table.
MAX_INCOMPLETE_FRACTION = 0.05
MAX_INCOMPLETE_COUNT = 10  # Allowed in a small file, up to a quarter of its rows.


@dataclass
class SkippedRows:
    """How many rows were left out for one reason, and the first of them."""

    row_count: int = 0
    first_line_number: int = 0
    first_reason: str = ""

    def add_rows(self, rows: pl.DataFrame, indices: Int64Array, reason: str) -> None:
        """Count the rows at `indices`. `reason` describes the first of them."""
        if not self.row_count:
            self.first_line_number = rows["line"][int(indices[0])]
            self.first_reason = reason
        self.row_count += len(indices)

    def format_note(self, table: SourceTable) -> str:
        more_text = f", and {self.row_count - 1:,} more like it" if self.row_count > 1 else ""
        location = table.format_location(self.first_line_number)
        return f"{location}: left out, as {self.first_reason}{more_text}"


class BlockBuilder:
    """Parses the chunks of one file, in order.

    A row that has a time but no usable position is kept with a NaN position and `MISSING_ID`,
    because it shows that the floor was observed.
    """

    def __init__(
        self, table: SourceTable, time_parser: NumericTimeParser | DatetimeParser, unit: str
    ) -> None:
        self._table = table
        self._time_parser = time_parser
        self._unit = unit
        self._placeholder_detector = PlaceholderDetector(METERS_PER_UNIT[unit])
        self._row_count = 0
        self._incomplete = SkippedRows()
        self._empty = SkippedRows()
        self.placeholders = SkippedRows()

    def build_block(self, rows: pl.DataFrame) -> RowBlock | None:
        """Parse one chunk, and raise InputError at an invalid row. Returns None without data."""
        if rows.is_empty():
            return None
        for axis in "xy":
            reject_thousands_separators(
                self._table, rows, axis, expects_large_values=self._unit in ("cm", "mm")
            )
        times = self._time_parser.parse_times(rows)
        x, y = (parse_floats(rows[axis]) for axis in "xy")
        if not (is_complete := np.isfinite(times + x + y)).all():
            self._count_incomplete_rows(rows, np.flatnonzero(~is_complete), (times, x, y))
            if not (has_time := np.isfinite(times)).any():
                return None
            rows = rows.filter(has_time)
            times = times[has_time]
            x, y = (np.where(is_complete, values, np.nan)[has_time] for values in (x, y))
            is_complete = is_complete[has_time]
        self._row_count += len(rows)
        id_codes, id_table = _encode_ids(rows)
        has_ids = len(id_table) > 1 or id_table[0] != MISSING_ID
        is_placeholder = self._placeholder_detector.find_rows(
            times, x, y, id_codes if has_ids else None
        )
        if len(indices := np.flatnonzero(is_placeholder)):
            reason = f"x, y = {x[indices[0]]:g}, {y[indices[0]]:g} is a placeholder for nobody"
            self.placeholders.add_rows(rows, indices, reason)
            x, y = (np.where(is_placeholder, np.nan, values) for values in (x, y))
            is_complete &= ~is_placeholder
        if has_ids and not is_complete.all():
            id_codes, id_table = _clear_ids(id_codes, id_table, ~is_complete)
        if (scale := METERS_PER_UNIT[self._unit]) != 1:
            x, y = x * scale, y * scale
        return RowBlock.from_columns(rows["line"].to_numpy(), times, x, y, id_codes, id_table)

    def validate_incomplete_rows(self) -> None:
        """Raise InputError if too many rows lack one value. Call this after the last chunk."""
        count = self._incomplete.row_count
        small_file_limit = min(MAX_INCOMPLETE_COUNT, self._row_count // 4)
        if count > max(MAX_INCOMPLETE_FRACTION * self._row_count, small_file_limit):
            raise self._table.build_error(
                self._incomplete.first_line_number,
                f"{self._incomplete.first_reason}, and too many rows lack a time or a coordinate "
                f"({count:,}, over {MAX_INCOMPLETE_FRACTION:.0%}); fill them in or delete them"
                f"{self._table.formula_hint}",
            )

    def format_notes(self) -> list[str]:
        """Return a summary line for each reason for which rows were left out."""
        reasons = self._incomplete, self._empty, self.placeholders
        return [skipped.format_note(self._table) for skipped in reasons if skipped.row_count]

    def _count_incomplete_rows(
        self, rows: pl.DataFrame, indices: Int64Array, columns: tuple[Float64Array, ...]
    ) -> None:
        """Count the rows at `indices` by what they lack. Raise InputError for unreadable text."""
        values = np.array([column[indices] for column in columns])
        is_missing = np.array([is_blank(rows[role][indices]) for role in AXIS_NAMES])
        is_missing |= np.isinf(values)
        is_empty = is_missing[1] & is_missing[2]
        # A row with neither a position nor a time is a comment or a blank line.
        is_invalid = ~np.isfinite(values) & ~is_missing & ~is_empty
        if is_invalid.any():
            row, axis = np.argwhere(is_invalid.T)[0]
            hint = f"give a plain number of {self._unit}" if axis else self._time_parser.error_hint
            reason = self._describe_value(rows, int(indices[row]), axis)
            raise self._table.build_error(rows["line"][int(indices[row])], f"{reason}; {hint}")
        if not is_empty.all():
            row = is_empty.argmin()
            reason = self._describe_value(rows, int(indices[row]), is_missing[:, row].argmax())
            self._incomplete.add_rows(rows, indices[~is_empty], reason)
        if len(empty_indices := indices[is_empty & np.isfinite(values[0])]):
            self._empty.add_rows(rows, empty_indices, "x and y are blank (the time is observed)")

    def _describe_value(self, rows: pl.DataFrame, index: int, axis: int | np.integer) -> str:
        role = AXIS_NAMES[axis]
        name = "frame" if role == "time" and self._table.columns.has_frame_numbers else role
        value = rows[role][index]
        return f"{name} is {'blank' if value is None else repr(str(value)[:40])}"


def _clear_ids(
    id_codes: IntArray, id_table: Int64Array | range, is_cleared: BoolArray
) -> tuple[IntArray, Int64Array]:
    """Return the codes and the table after the rows in `is_cleared` get `MISSING_ID`."""
    if isinstance(id_table, range):
        id_table = np.arange(len(id_table)) + id_table.start
    return np.where(is_cleared, len(id_table), id_codes), np.r_[id_table, MISSING_ID]


def _encode_ids(rows: pl.DataFrame) -> tuple[IntArray, Int64Array | range]:
    """Dictionary-encode the `id` column as each row's code and a table of integer ids.

    An id maps to the same integer in every chunk and file: its value if it is an integer,
    `MISSING_ID` if it is blank or there is no such column, and otherwise its hash.
    """
    if "id" not in rows.columns:
        return np.zeros(len(rows), np.uint8), range(MISSING_ID, MISSING_ID + 1)
    column = rows["id"]
    if column.dtype == pl.Int64 and not column.null_count():
        values = column.to_numpy()
        min_id, max_id = int(values.min()), int(values.max())
        if max_id - min_id < MAX_DENSE_ID_RANGE:
            return values - min_id, range(min_id, max_id + 1)
    id_codes, first_indices = factorize_keys(column.hash().to_numpy().view(np.int64))
    labels = (
        column.gather(first_indices).cast(pl.String).str.strip_chars().str.replace(r"\.0+$", "")
    )
    integers = labels.cast(pl.Int64, strict=False)
    is_integer = (integers.cast(pl.String) == labels).fill_null(False)  # 007 and 7 are different.
    ids = np.where(is_integer, integers.fill_null(0), labels.hash().to_numpy().view(np.int64))
    return id_codes, np.where(is_blank(labels), MISSING_ID, ids)
