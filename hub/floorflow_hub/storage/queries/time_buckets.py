"""Division of a time range into periods, or into local hours, days, weeks or months."""

from typing import Literal

import numpy as np
import polars as pl
from sqlite_utils import Database

from floorflow_common.array_types import Int64Array
from floorflow_common.errors import InputError
from floorflow_hub.core.settings import MAX_PERIOD_SECONDS, SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY
from floorflow_hub.storage.database import fetch_rows

TimeResolution = Literal["period", "hour", "day", "week", "month", "total"]

MAX_PERIOD_COUNT = 5_000_000  # At the resolution "period".
MAX_RANGE_SECONDS = 20 * 366 * SECONDS_PER_DAY  # At any other resolution.
QUARTER_HOUR_SECONDS = 900  # Every time zone's UTC offset is a multiple of this.
_POLARS_INTERVALS = {"day": "1d", "week": "1w", "month": "1mo"}
_NO_SPANS = np.empty((0, 2), np.int64)


def load_irregular_spans(
    database: Database, period_seconds: int, start: int, end: int
) -> Int64Array:
    """Return the stored periods near [start, end) whose length is not `period_seconds`.

    They are sorted, disjoint (start, end) rows. Stored periods that overlap, as they do where the
    length changed, are joined into one row.
    """

    def load_spans(operator: str, since: int, until: int) -> Int64Array:
        source = (
            "(SELECT DISTINCT start, start + period AS end FROM series CROSS JOIN periods"
            f" ON series = id WHERE period {operator} ? AND start > ? AND start < ?)"
        )
        parameters = period_seconds, since - 2 * MAX_PERIOD_SECONDS, until + 2 * MAX_PERIOD_SECONDS
        rows = fetch_rows(database, "start, end", source, parameters)
        return np.array(rows, np.int64).reshape(-1, 2)

    spans = load_spans("!=", start, end)
    if not len(spans):
        return spans
    spans = np.r_[spans, load_spans("=", int(spans.min()), int(spans.max()))]
    starts, ends = spans[spans[:, 0].argsort()].T
    ends = np.maximum.accumulate(ends)
    is_break = starts[1:] >= ends[:-1]
    return np.c_[starts[np.r_[True, is_break]], ends[np.r_[is_break, True]]]


def compute_bucket_edges(
    settings: SiteSettings,
    start: int,
    end: int,
    resolution: TimeResolution,
    irregular_spans: Int64Array = _NO_SPANS,
) -> Int64Array:
    """Return the edges, in Unix seconds, of the buckets that cover [start, end).

    Edges are multiples of the period or ends of `irregular_spans`, and never inside a span. So a
    stored period belongs wholly to the bucket where it starts.
    """
    period = settings.period
    if end <= start:
        raise InputError(f"end must be after start; got start {start} and end {end} (Unix time)")
    max_seconds = MAX_PERIOD_COUNT * period if resolution == "period" else MAX_RANGE_SECONDS
    if end - start > max_seconds:
        raise InputError(
            f"the time range is {(end - start) / SECONDS_PER_DAY:,.0f} days, and the limit at "
            f"resolution {resolution!r} is {max_seconds // SECONDS_PER_DAY:,}; use a later start"
        )
    span_edges = irregular_spans.ravel()
    start = -int(_round_up_to_edge(np.array([-start]), period, -span_edges[::-1])[0])  # Down.
    if resolution == "period":
        boundaries = np.r_[
            np.arange(start // period * period + period, end, period),
            span_edges[(span_edges > start) & (span_edges < end)],
        ]
    elif resolution == "total":
        boundaries = np.empty(0, int)
    else:
        boundaries = _find_local_boundaries(settings, start, end, resolution)
    return np.unique(_round_up_to_edge(np.r_[start, boundaries, end], period, span_edges))


def _round_up_to_edge(times: Int64Array, period: int, span_edges: Int64Array) -> Int64Array:
    """Round `times` up to the next of `span_edges`, or multiple of `period` outside the spans."""
    indices = np.searchsorted(span_edges, times)
    next_edges = np.r_[span_edges, np.iinfo(np.int64).max][indices]
    is_inside_span = indices % 2 == 1
    return np.where(
        is_inside_span, next_edges, np.minimum(next_edges, -(-times // period) * period)
    )


def convert_to_local_time(seconds: pl.Expr, settings: SiteSettings) -> pl.Expr:
    """Convert Unix seconds to datetimes in the site's time zone."""
    return (seconds * 1000).cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(settings.timezone)


def format_local_time(seconds: pl.Expr, settings: SiteSettings) -> pl.Expr:
    """Format Unix seconds as ISO 8601 local times with their UTC offset."""
    return convert_to_local_time(seconds, settings).dt.to_string("%Y-%m-%dT%H:%M:%S%:z")


def _find_local_boundaries(
    settings: SiteSettings, start: int, end: int, resolution: TimeResolution
) -> Int64Array:
    """Return the Unix times in (start, end) at which a local hour, day, week or month begins."""
    candidates = pl.DataFrame(
        {
            "time": np.arange(
                start // QUARTER_HOUR_SECONDS * QUARTER_HOUR_SECONDS, end, QUARTER_HOUR_SECONDS
            )
        }
    )
    wall_time = convert_to_local_time(pl.col("time"), settings).dt.replace_time_zone(None)
    if resolution == "hour":  # An hour repeated at the end of daylight saving is two buckets.
        is_boundary = wall_time.dt.minute() == 0
    else:
        bucket_start = wall_time.dt.truncate(_POLARS_INTERVALS[resolution]).cum_max()
        is_boundary = bucket_start.diff() > pl.duration(seconds=0)
    return candidates.filter(is_boundary & (pl.col("time") > start))["time"].to_numpy()
