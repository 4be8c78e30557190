"""A queue's waits by the category of the period, for the report's table and for waits.csv."""

import numpy as np
import polars as pl

from floorflow_hub.analytics.pattern_results import PatternResults, format_period_categories
from floorflow_hub.patterns.findings import STATUS_QUIET, STATUS_RARE, STATUS_REGULAR
from floorflow_hub.storage.queries.metric_table import MetricTable

STATUS_ALL = "all"
STATUS_UNJUDGED = "unjudged"
# A row under all three limits is idle: no queue formed, and the few people who left by the exit,
# such as a night cleaner, say nothing about the service.
MAX_IDLE_QUEUE_LENGTH = 2.0
MAX_IDLE_SERVED_PER_HOUR = 10.0
MAX_IDLE_SERVED_FRACTION = 0.1  # Of all the people served.
WAIT_METRIC_COLUMNS = "mean_wait", "median_wait", "p95_wait", "within_target"


def load_wait_totals(
    table: MetricTable, periods: pl.DataFrame, results: PatternResults
) -> pl.DataFrame:
    """Return a queue's total over its observed `periods`, then the rows that add up to it.

    There is one for each pattern and for rare, quiet and unjudged periods, if it has any. Adds the
    columns `status`, `pattern` (null for the total, 0 for no pattern), `periods` (their number),
    `hourly` (people served per observed hour) and `idle`. `within_target` becomes a fraction of
    `served`. An idle row has no waits, but its people count in the total.
    """
    observed_starts = periods.filter(pl.col("coverage") > 0)["start"].to_numpy()
    categories = format_period_categories(results.findings.status, results.findings.labels)
    keys_by_category = {f"c{p.number}": (STATUS_REGULAR, p.number) for p in results.patterns} | {
        status: (status, 0) for status in (STATUS_RARE, STATUS_QUIET)
    }
    starts_by_key = {
        key: np.intersect1d(observed_starts, results.start_times[categories == category])
        for category, key in keys_by_category.items()
    }
    starts_by_key[STATUS_UNJUDGED, 0] = np.setdiff1d(
        observed_starts, np.concatenate(list(starts_by_key.values()))
    )
    totals = pl.concat(
        table.load_total(starts.tolist()).with_columns(
            status=pl.lit(status), pattern=pl.lit(number, pl.Int64), periods=len(starts)
        )
        for (status, number), starts in [
            ((STATUS_ALL, None), observed_starts),
            *starts_by_key.items(),
        ]
    )
    served = pl.col("served")
    observed_seconds = pl.col("coverage") * (pl.col("end") - pl.col("start"))
    return (
        totals.filter(pl.col("periods") > 0)
        .with_columns(
            hourly=served * 3600 / observed_seconds,
            within_target=(pl.col("within_target") / served).fill_nan(None),
        )
        .with_columns(
            idle=(pl.col("people").fill_null(0) < MAX_IDLE_QUEUE_LENGTH)
            & (pl.col("hourly") < MAX_IDLE_SERVED_PER_HOUR)
            & served.is_between(0, MAX_IDLE_SERVED_FRACTION * served.first(), closed="none")
        )
        .with_columns(pl.when(~pl.col("idle")).then(column) for column in WAIT_METRIC_COLUMNS)
    )
