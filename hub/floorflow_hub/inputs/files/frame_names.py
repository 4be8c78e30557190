"""Interprets a frame column that holds file names, as `floorflow-edge detect` writes it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from .options import ParseOptions
from .table import SourceTable, parse_floats
from .time_columns import find_epoch_unit

_DATETIME_PATTERN = (
    r"^(?:.*\D)??(20\d\d)[-_.]?(0[1-9]|1[0-2])[-_.]?([0-3]\d)[-_T ]{0,2}"
    r"([0-2]\d)[-_.:]?([0-5]\d)[-_.:]?([0-5]\d)(?:[-_.:,]?(\d{1,9}))?(Z|[-+]\d\d:?\d\d$)?.*$"
)
_NUMBER_PATTERN = r"\d+(?:\.\d+)?"


def resolve_frame_names(
    table: SourceTable, first_rows: pl.DataFrame, options: ParseOptions
) -> tuple[SourceTable, Callable[[pl.DataFrame], pl.DataFrame]]:
    """Return the table, and a function that replaces a chunk's frame names by their values.

    A name such as `depth_0012` gives a frame number. A date, a Unix time or a fraction gives a
    time, and the returned table then has no frame numbers.
    """
    if not table.columns.has_frame_numbers:
        return table, lambda rows: rows
    time_table = replace(table, columns=replace(table.columns, has_frame_numbers=False))
    names = first_rows["time"].cast(pl.String).drop_nulls()
    name = pl.col("time").cast(pl.String)
    value = pl.col("time")
    if len(names) and names.str.contains(_DATETIME_PATTERN).all():
        value = name.str.replace(_DATETIME_PATTERN, "${1}-${2}-${3}T${4}:${5}:${6}.${7}0${8}")
        return time_table, lambda rows: rows.with_columns(value)
    if len(names) and np.isnan(parse_floats(names)).all():
        value = _select_number(first_rows, name)
    numbers = parse_floats(first_rows.select(value).to_series())
    numbers = np.unique(numbers[np.isfinite(numbers)])
    if len(numbers) and find_epoch_unit(float(numbers[0])):
        # A sensor's frame counter may be as large as a Unix time.
        is_time = options.fps in (None, 1) or np.diff(numbers).min(initial=np.inf) != 1
    else:
        is_time = bool((numbers % 1).any() and np.diff(numbers, prepend=-np.inf).min() < 1)
    return time_table if is_time else table, lambda rows: rows.with_columns(value)


def _select_number(first_rows: pl.DataFrame, name: pl.Expr) -> pl.Expr:
    """Return an expression for the number in `name` that has the most distinct values."""
    # Unix seconds and their fraction may be separate numbers, as in 1772355600_100000.
    joined = name.str.replace(r"(^|\D)(1\d{9})[-_](\d{3}|\d{6}|\d{9})(\D|$)", "${1}${2}.${3}${4}")
    numbers = joined.str.extract_all(_NUMBER_PATTERN)
    count = first_rows.select(numbers.list.len().max()).item()
    candidates = [numbers.list.get(index, null_on_oob=True) for index in reversed(range(count))]
    best = max(
        candidates, key=lambda number: first_rows.select(number.n_unique()).item(), default=name
    )
    return pl.coalesce(best, name)
