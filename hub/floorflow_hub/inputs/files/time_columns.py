"""Converts a time column to UTC seconds, from frame numbers, numeric times or dates.

An ambiguous day and month order, or an ambiguous daylight saving hour, is an error.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Literal, get_args
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from floorflow_common.array_types import Float64Array
from floorflow_common.errors import InputError
from floorflow_hub.core.timestamps import MAX_TIMESTAMP_SECONDS, SECONDS_PER_DAY, parse_timestamp

from .column_checks import estimate_obsmat_fps
from .options import MAX_FPS, MIN_FPS, DateOrder, ParseOptions, TimeUnit
from .table import SourceTable, parse_floats, reject_thousands_separators

# A Unix time in 1989. From then on, the magnitude of a Unix time determines its unit.
MIN_EPOCH_SECONDS = 6e8
UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60, "h": 1 / 3600}
_UNIT_ALIASES = {"sec": "s", "seconds": "s", "milliseconds": "ms", "µs": "us", "minutes": "min"}

_DATETIME_PATTERN = (
    r"^(?:[A-Z]{3,9},? )??"  # An optional day of the week.
    r"(?<date>(?:\d{1,4}|[A-Z]{3,9})[-./ ]+(?:\d{1,2}|[A-Z]{3,9})[-./, ]+\d{1,4})"
    r"[T ,_]+(?<clock>\d{1,2}(?::|[-.]\d\d[-.]\d\d).*)$"
)
_CLOCK_PATTERN = r"^\s*(\d+):([0-5]\d):([0-5]\d(?:[.,:]\d+)?)\s*$"
MAX_FPS_DEVIATION = 0.05  # Of --fps from the rate that a file's velocities imply.
_ISO_FORMATS = ("%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%d %H:%M:%S%.f", "%Y%m%dT%H%M%S%.f")
_CLOCK_FORMATS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p")
_CLOCK_REPLACEMENTS = {"UTC": "Z", "GMT": "Z", ",": ".", " ": "", "\u00a0": "", "\u202f": ""}
_DATE_FIELD_FORMATS = {"d": ["%d"], "m": ["%m", "%b", "%B"], "y": ["%Y", "%y"]}


class NumericTimeParser:
    """Parses frame numbers or numeric times, which count from `options.start`."""

    def __init__(self, table: SourceTable, options: ParseOptions, first_rows: pl.DataFrame) -> None:
        """Take the unit from the file, the options or the magnitude of the first times.

        If none determines it, assume seconds and set `is_unit_ambiguous`.
        """
        self._table = table
        self._start_time = _parse_start_option(options)
        self.is_unit_ambiguous = False
        if table.columns.has_frame_numbers:
            self._units_per_second = _resolve_frame_rate(table, options)
            self.error_hint = "give a frame number"
            return
        self.error_hint = "give every time as a number, or every one as 2026-03-01T09:00:00"
        header_unit = table.columns.time_unit or ""
        header_unit = _UNIT_ALIASES.get(header_unit, header_unit)
        unit = table.resolve_option(
            "time unit",
            header_unit if header_unit in UNITS_PER_SECOND else None,
            options.time_unit,
            "--time-unit",
        )
        if unit is None:
            times = parse_floats(first_rows["time"])
            _reject_serial_dates(table, first_rows, np.unique(times[np.isfinite(times)]), options)
            unit = find_epoch_unit(float(np.nanmedian(times)))
            self.is_unit_ambiguous = unit is None
        self._units_per_second = UNITS_PER_SECOND[unit or "s"]

    def parse_times(self, rows: pl.DataFrame) -> Float64Array:
        """Return each row's time in UTC seconds, or NaN if it is missing or invalid."""
        reject_thousands_separators(
            self._table, rows, "time", expects_large_values=self._table.columns.has_frame_numbers
        )
        return parse_floats(rows["time"]) / self._units_per_second + self._start_time

    def validate_repeated_hours(self) -> None:
        """Do nothing, since daylight saving time does not affect numeric times."""


class ClockTimeParser(NumericTimeParser):
    """Parses H:MM:SS without a date, which counts from `options.start`. Chunks must be in order."""

    def __init__(self, table: SourceTable, options: ParseOptions, first_rows: pl.DataFrame) -> None:
        if options.start is None:
            raise table.build_error(
                first_rows["line"][0],
                f"time is {str(first_rows['time'][0])!r}, without a date; give the date, or the "
                "time that it counts from, as --start 2026-03-01",
            )
        self.error_hint = "give every time as 09:00:00.250"
        self.is_unit_ambiguous = False
        self._start_time = _parse_start_option(options)
        self._last_seconds = np.empty(0)

    def parse_times(self, rows: pl.DataFrame) -> Float64Array:
        """Return each row's time in UTC seconds. A step back of over 20 hours passes midnight."""
        text = _normalize_fractions(rows["time"].cast(pl.String).str.strip_chars())
        fields = text.str.extract_groups(_CLOCK_PATTERN).struct.unnest()
        times = np.column_stack([parse_floats(field) for field in fields]) @ [3600.0, 60.0, 1.0]
        is_valid = np.isfinite(times)
        seconds = np.r_[self._last_seconds, times[is_valid]]
        seconds = np.unwrap(seconds, discont=20 * 3600, period=SECONDS_PER_DAY)
        times[is_valid] = seconds[len(self._last_seconds) :]
        self._last_seconds = seconds[-1:]
        return times + self._start_time


@dataclass
class _RepeatedHourState:
    """Progress through the local hour that occurs twice when daylight saving time ends."""

    first_line_number: int
    last_time: float  # UTC seconds, assuming the first occurrence.
    backward_step_count: int = 0


class DatetimeParser:
    """Parses dates with times of day. Chunks must be passed in file order."""

    is_unit_ambiguous = False
    error_hint = "write every time as 2026-03-01T09:00:00.250"

    def __init__(self, table: SourceTable, options: ParseOptions, first_rows: pl.DataFrame) -> None:
        """Determine the date order, which may require a scan of the whole file."""
        self._table = table
        self._repeated_hour_option = options.repeated_hour
        self._repeated_hours: dict[int, _RepeatedHourState] = {}  # By day number.
        self._timezone = "UTC" if table.columns.time_unit == "utc" else options.timezone
        self._date_order: DateOrder = options.date_order or "ymd"
        text = _extract_time_text(first_rows)
        # A leading four-digit year determines the order, which avoids the scan.
        if not (options.date_order or text.str.contains(r"^\s*\d{4}(\D|\d{4}T)").all()):
            orders = _find_possible_date_orders(self._iter_time_texts(first_rows))
            if len(orders) > 1:
                choices = " or ".join(f"--date-order {order}" for order in orders)
                raise table.build_error(
                    first_rows["line"][0],
                    f"time is {text[0]!r}, and the order of day and month is ambiguous in every "
                    f"date; give {choices}",
                )
            self._date_order = orders[0]

    def parse_times(self, rows: pl.DataFrame) -> Float64Array:
        """Return each row's time in UTC seconds, or NaN if it is missing or invalid."""
        if isinstance(dtype := rows["time"].dtype, pl.Datetime):
            microseconds = rows["time"].dt.epoch("us")
            if dtype.time_zone:
                return parse_floats(microseconds) / 1e6
            return self._resolve_local_times(microseconds, rows["line"])
        # All rows of a frame have the same time, so run-length encoding parses it only once.
        runs = _extract_time_text(rows).rle().struct.unnest()
        run_lengths = runs["len"].to_numpy()
        parsed = _parse_datetimes(runs["value"], self._date_order)
        times = parse_floats(parsed["utc"]) / 1e6
        if parsed["local"].null_count() < len(parsed):
            line_numbers = rows["line"].gather(np.cumsum(run_lengths) - run_lengths)
            times = np.where(
                np.isnan(times), self._resolve_local_times(parsed["local"], line_numbers), times
            )
        return np.repeat(times, run_lengths)

    def validate_repeated_hours(self) -> None:
        """Raise InputError unless the time stepped back exactly once in each repeated hour.

        Call this after the last chunk.
        """
        for state in self._repeated_hours.values():
            if state.backward_step_count != 1:
                raise self._table.build_error(
                    state.first_line_number,
                    f"a clock change in {self._timezone} repeats this time, and the row order "
                    "does not show which occurrence it is; write times with their offset, or give "
                    "--repeated-hour first or second",
                )

    def _iter_time_texts(self, first_rows: pl.DataFrame) -> Iterator[pl.Series]:
        """Yield the first time, and then lazily the time text of every chunk in the file."""
        yield _extract_time_text(first_rows.head(1))
        yield from map(_extract_time_text, self._table.read_chunks())

    def _resolve_local_times(
        self, local_microseconds: pl.Series, line_numbers: pl.Series
    ) -> Float64Array:
        """Convert local times to UTC seconds, resolving a repeated hour by option or row order.

        Raises InputError for a time that does not exist in the time zone.
        """
        times = _convert_local_to_utc(local_microseconds, self._timezone, "earliest")
        if (is_nonexistent := np.isnan(times) & local_microseconds.is_not_null().to_numpy()).any():
            raise self._table.build_error(
                line_numbers[int(is_nonexistent.argmax())],
                f"a clock change in {self._timezone} skips this time; check --timezone",
            )
        if self._repeated_hour_option == "first":
            return times
        late_times = _convert_local_to_utc(local_microseconds, self._timezone, "latest")
        if self._repeated_hour_option:
            return late_times
        ambiguous_indices = np.flatnonzero(late_times > times)
        # Days run from noon to noon, so that a repeated hour around midnight stays in one day.
        local_seconds = local_microseconds.gather(ambiguous_indices).to_numpy() / 1e6
        days = (local_seconds + SECONDS_PER_DAY / 2) // SECONDS_PER_DAY
        for day in np.unique(days).tolist():
            indices = ambiguous_indices[days == day]
            early, late = times[indices], late_times[indices]
            state = self._repeated_hours.setdefault(
                day, _RepeatedHourState(line_numbers[int(indices[0])], early[0])
            )
            # In a sorted file, the second occurrence starts where the time steps back. The step
            # must exceed a quarter of the clock change.
            is_backward_step = np.diff(early, prepend=state.last_time) < (early - late) / 4
            step_counts = state.backward_step_count + np.cumsum(is_backward_step)
            state.last_time = early[-1]
            state.backward_step_count = int(step_counts[-1])
            times[indices] = np.where(step_counts > 0, late, early)
        return times


def create_time_parser(
    table: SourceTable, options: ParseOptions, first_rows: pl.DataFrame
) -> NumericTimeParser | DatetimeParser:
    """Choose the parser from `first_rows`, the file's first rows that have a position."""
    if table.columns.has_frame_numbers or (
        np.isfinite(parse_floats(first_rows["time"])).mean() >= 0.5
    ):
        return NumericTimeParser(table, options, first_rows)
    if _extract_time_text(first_rows).str.contains(_CLOCK_PATTERN).all(ignore_nulls=False):
        return ClockTimeParser(table, options, first_rows)
    return DatetimeParser(table, options, first_rows)


def find_epoch_unit(value: float) -> TimeUnit | None:
    """Return the unit in which `value` is a Unix time from 1989 to 2200, or None."""
    units = (
        unit
        for unit in get_args(TimeUnit)
        if MIN_EPOCH_SECONDS < value / UNITS_PER_SECOND[unit] < MAX_TIMESTAMP_SECONDS
    )
    return next(units, None)


def _resolve_frame_rate(table: SourceTable, options: ParseOptions) -> float:
    """Return the frame rate from the file or --fps. A declared rate out of range is ignored."""
    file_fps = table.fps if table.fps and MIN_FPS <= table.fps <= MAX_FPS else None
    fps = table.resolve_option("frame rate", file_fps, options.fps, "--fps")
    implied_fps = estimate_obsmat_fps(table)
    if implied_fps and (fps is None or abs(fps / implied_fps - 1) > MAX_FPS_DEVIATION):
        raise InputError(
            f"the velocity columns of {table.path} imply {implied_fps:g} fps"
            f"{f', not {fps:g}' if fps else ''}; give --fps {implied_fps:g}"
        )
    if fps is None:
        raise InputError(f"{table.path} has frame numbers but no frame rate; give it with --fps")
    return fps


def _reject_serial_dates(
    table: SourceTable, first_rows: pl.DataFrame, unique_times: Float64Array, options: ParseOptions
) -> None:
    """Raise InputError if the sorted `unique_times` look like spreadsheet days since 1900.

    The signs are values from 1982 to 2064, and a median step under 0.0009 days (78 s).
    """
    is_in_range = len(unique_times) > 1 and 30_000 < unique_times[0] < unique_times[-1] < 60_000
    if options.start is None and is_in_range and np.median(np.diff(unique_times)) < 0.0009:
        raise table.build_error(
            first_rows["line"][0],
            f"time is {first_rows['time'][0]!r}, which looks like a spreadsheet's count of days; "
            "format it as 2026-03-01 09:00:00, or give --time-unit s if it is seconds",
        )


def _parse_start_option(options: ParseOptions) -> float:
    """Return --start in UTC seconds, or 0 if it is not given."""
    try:
        return parse_timestamp((options.start or "0").strip(), ZoneInfo(options.timezone))
    except InputError as error:
        raise InputError(f"--start {error}") from None


def _extract_time_text(rows: pl.DataFrame) -> pl.Series:
    """Return the time column as text, prefixing a bare time of day with any `date` column."""
    time = pl.col("time").cast(pl.String)
    if "date" in rows.columns:
        date = pl.col("date").cast(pl.String).str.strip_chars()
        date = date.str.replace(r"[T ]00:00:00(\.0+)?$", "")  # As a date cell is read.
        time = (
            pl.when(time.str.contains(r"^\s*\d{1,2}:"))
            .then(pl.concat_str(date, time, separator=" "))
            .otherwise(time)
        )
    return rows.select(time).to_series()


def _convert_local_to_utc(
    local_microseconds: pl.Series, timezone: str, ambiguous: Literal["earliest", "latest"]
) -> Float64Array:
    """Return UTC seconds, with NaN for null times and for times that `timezone` skips."""
    datetimes = local_microseconds.cast(pl.Datetime("us")).dt.replace_time_zone(
        timezone, ambiguous=ambiguous, non_existent="null"
    )
    return parse_floats(datetimes.dt.epoch("us")) / 1e6


def _parse_datetimes(text: pl.Series, date_order: DateOrder) -> pl.DataFrame:
    """Parse ISO 8601 or other datetimes to microseconds since the epoch.

    A time with a UTC offset is in the column `utc`, and one without is in `local`. Both are null
    for invalid text.
    """
    parsed = _parse_with_formats(text, _ISO_FORMATS)
    is_unparsed = parsed["utc"].is_null() & parsed["local"].is_null() & text.is_not_null()
    if len(indices := is_unparsed.arg_true()):
        parts = _split_date_and_clock(text[indices])
        iso_dates = {
            date: _parse_date(date, date_order) for date in parts["date"].drop_nulls().unique()
        }
        reparsed = _parse_with_formats(
            parts["date"].replace_strict(iso_dates, return_dtype=pl.String) + " " + parts["clock"],
            [f"%Y-%m-%d {clock_format}" for clock_format in _CLOCK_FORMATS],
        )
        parsed = pl.DataFrame([column.scatter(indices, reparsed[column.name]) for column in parsed])
    return parsed


def _find_possible_date_orders(texts: Iterable[pl.Series]) -> list[DateOrder]:
    """Return the date orders that fit every valid date, or only the first if they all agree.

    Stops consuming `texts` as soon as one order remains.
    """
    orders: list[DateOrder] = list(get_args(DateOrder))
    dates_by_order = {order: list[str | None]() for order in orders}
    for text in texts:
        dates = _split_date_and_clock(text.unique(maintain_order=True))["date"]
        for date in dates.unique(maintain_order=True):
            iso_dates = {order: _parse_date(date, order) if date else None for order in orders}
            # A date that fits no order excludes none. Its row is reported when it is parsed.
            orders = [order for order in orders if iso_dates[order]] or orders
            if len(orders) == 1:
                return orders
            for order in orders:
                dates_by_order[order].append(iso_dates[order])
    is_ambiguous = any(dates_by_order[order] != dates_by_order[orders[0]] for order in orders)
    return orders if is_ambiguous else orders[:1]


def _split_date_and_clock(text: pl.Series) -> pl.DataFrame:
    """Return the columns `date`, with spaces between its fields, and `clock`, without spaces."""
    parts = text.str.strip_chars().str.to_uppercase().str.extract_groups(_DATETIME_PATTERN)
    return parts.struct.unnest().with_columns(
        pl.col("date").str.replace_all("[-./, ]+", " "),
        _normalize_fractions(parts.struct["clock"].str.replace(r"^(\d+)[-.](\d\d)[-.]", "$1:$2:"))
        .str.replace_many(_CLOCK_REPLACEMENTS)
        .str.replace(r"Z([-+])", "$1"),
    )


def _normalize_fractions(clocks: pl.Series) -> pl.Series:
    """Rewrite milliseconds or microseconds after a colon, as in 09:15:04:200, as a fraction.

    They may lack leading zeros. If none has three digits, they may be frames, and stay invalid.
    """
    pattern = r"^(\d+:\d\d:\d\d):(\d+)(.*)$"
    parts = clocks.str.extract_groups(pattern).struct.unnest()
    width = parts.select(pl.col("2").str.len_bytes().max()).item()
    if (width or 0) < 3:
        return clocks
    fraction = pl.col("2").str.zfill(-(-width // 3) * 3)
    rewritten = parts.select(pl.concat_str("1", pl.lit("."), fraction, "3")).to_series()
    return rewritten.fill_null(clocks).alias(clocks.name)


def _parse_date(date: str, date_order: DateOrder) -> str | None:
    """Return `date` in ISO 8601, or None. A leading four-digit year overrides `date_order`."""
    fields = "ymd" if date[:4].isdigit() else date_order
    for formats in product(*(_DATE_FIELD_FORMATS[field] for field in fields)):
        with suppress(ValueError):
            return datetime.strptime(date, " ".join(formats)).date().isoformat()  # noqa: DTZ007
    return None


def _parse_with_formats(text: pl.Series, formats: Sequence[str]) -> pl.DataFrame:
    """Try each format with and without a UTC offset. Returns the columns of `_parse_datetimes`.

    A failed parse is slow, so formats that match the first value are tried first, and each
    format is applied only to the values that are still unparsed.
    """
    columns = {
        name: pl.repeat(None, len(text), dtype=pl.Int64, eager=True) for name in ("utc", "local")
    }
    unparsed_indices = text.is_not_null().arg_true()
    attempts = [
        (datetime_format + suffix, column_name)
        for datetime_format in formats
        for suffix, column_name in (("", "local"), ("%#z", "utc"))
    ]
    first_value = text[unparsed_indices[:1]]
    for datetime_format, column_name in sorted(
        attempts, key=lambda attempt: _parse_microseconds(first_value, attempt[0]).null_count()
    ):
        if len(unparsed_indices):
            microseconds = _parse_microseconds(text[unparsed_indices], datetime_format)
            columns[column_name].scatter(unparsed_indices, microseconds)
            unparsed_indices = unparsed_indices.filter(microseconds.is_null())
    return pl.DataFrame(columns)


def _parse_microseconds(text: pl.Series, datetime_format: str) -> pl.Series:
    """Return microseconds since the epoch, or null where `text` does not match the format."""
    datetimes = text.str.to_datetime(datetime_format, time_unit="us", strict=False, cache=False)
    # %Y also accepts a two-digit number, so a four-digit year is checked separately.
    return datetimes.dt.epoch("us").set(~text.str.contains(r"^\d{4}(-|\d{4}T)"), None)
