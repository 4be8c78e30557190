"""The format-independent view of a position file, and the parsing of its numeric columns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from floorflow_common.array_types import BoolArray, Float64Array
from floorflow_common.errors import InputError

from .columns import ColumnMapping

# Missing values as R, pandas, SQL and spreadsheets write them.
NULL_MARKERS = ["", "na", "nan", "n/a", "#n/a", "null", "none", "\\n", "-", "--", "<na>", "nat"]
NULL_MARKERS += ["#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]
LINES_PER_SHEET = 1 << 21  # A workbook's `line` is the row plus this times the sheet's index.


@dataclass(frozen=True)
class SourceTable:
    """A position file's metadata, and a reader of its rows.

    Each chunk has the column `line` and one column per role, as numbers or as text.
    """

    path: Path
    columns: ColumnMapping
    read_chunks: Callable[[], Iterator[pl.DataFrame]]
    fps: float | None = None  # As the file declares it.
    length_unit: str | None = None  # As the file declares it.
    location_label: str = "row"  # What the `line` column counts: "row" or "line".
    sheet_names: tuple[str, ...] = ()  # Of a workbook.
    # Returns all columns of a text file's first rows, shape (rows, columns). Text is NaN.
    read_head_values: Callable[[], Float64Array] = lambda: np.empty((0, 0))

    @property
    def formula_hint(self) -> str:
        """The end of an error about blank values, which in a workbook may be formulas."""
        hint = "; if they are formulas, save the workbook in a spreadsheet to store their results"
        return hint if self.sheet_names else ""

    def format_location(self, line_number: int) -> str:
        if not self.sheet_names:
            return f"{self.path}, {self.location_label} {line_number}"
        sheet_index, row_number = divmod(line_number, LINES_PER_SHEET)
        return f"{self.path}, sheet {self.sheet_names[sheet_index]!r}, row {row_number}"

    def build_error(self, line_number: int, message: str) -> InputError:
        return InputError(f"{self.format_location(line_number)}: {message}")

    def resolve_option[T](
        self, quantity: str, file_value: T | None, option_value: T | None, option_name: str
    ) -> T | None:
        """Return the file's value, or else the option's. Raise InputError if they conflict."""
        if file_value is not None and option_value is not None and file_value != option_value:
            raise InputError(
                f"{self.path} declares {quantity} {file_value}, but {option_name} is "
                f"{option_value}; omit {option_name}"
            )
        return option_value if file_value is None else file_value


def parse_floats(column: pl.Series) -> Float64Array:
    """Convert a numeric or text column to floats, with NaN for missing or invalid values.

    Text may use a decimal comma and full-width digits, and be negative as (3), 3- or with the
    Unicode minus sign.
    """
    if column.dtype.is_numeric():
        return column.cast(pl.Float64).to_numpy()
    text = column.cast(pl.String).str.strip_chars()
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if len(indices := (numbers.is_null() & text.is_not_null()).arg_true()):
        plain_text = (
            text[indices]
            .str.normalize("NFKC")
            .str.replace_many([",", "\N{MINUS SIGN}"], [".", "-"])
            .str.replace(r"^\(([\d.]+)\)$|^([\d.]+)-$", "-${1}${2}")
        )
        numbers.scatter(indices, plain_text.cast(pl.Float64, strict=False))
    return numbers.to_numpy()


def is_blank(column: pl.Series) -> BoolArray:
    """Return a mask of the values that are null, NaN or one of `NULL_MARKERS`."""
    if column.dtype.is_numeric():
        return np.isnan(parse_floats(column))
    text = column.cast(pl.String).str.strip_chars().str.to_lowercase()
    return text.is_in(NULL_MARKERS).fill_null(True).to_numpy()


def reject_thousands_separators(
    table: SourceTable, rows: pl.DataFrame, column_name: str, *, expects_large_values: bool
) -> None:
    """Raise InputError if values such as 1,234 or 1.234 could be fractions or thousands.

    They are ambiguous if all other values are integers of up to three digits, and either one of
    those has three digits or `expects_large_values` is set.
    """
    if (text := rows[column_name]).dtype != pl.String:
        return
    is_grouped = text.str.contains(r"^-?[1-9]\d{0,2}[.,]\d{3}$")
    if not is_grouped.any() or not (is_grouped | text.str.contains(r"^-?\d{0,3}$")).all():
        return
    if expects_large_values or text.str.contains(r"^-?\d{3}$").any():
        raise table.build_error(
            rows["line"].filter(is_grouped)[0],
            f"{column_name} is {text.filter(is_grouped)[0]!r}, a fraction or thousands; "
            "save it without thousands separators",
        )
