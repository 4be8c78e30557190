"""Describes the rows that a revision has changed, for the table `revisions` and the feeds."""

from dataclasses import astuple
from itertools import zip_longest

from floorflow_hub.analytics.counting.metrics import (
    BoundaryMetrics,
    FlowMetrics,
    LineMetrics,
    QueueMetrics,
    ZoneMetrics,
)
from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.storage.revisions import RevisedRow, RowKind

from .group_results import PartialResult, compute_digest, list_metric_rows

# The kind of each type of row, and its fields that are plain counts.
COUNT_FIELDS_BY_TYPE: dict[type[BoundaryMetrics], tuple[RowKind, tuple[str, ...]]] = {
    LineMetrics: ("line", ("inward", "outward")),
    ZoneMetrics: ("zone", ("peak", "left", "lost")),
    QueueMetrics: ("queue", ("peak", "served", "left", "lost")),
}


def describe_revised_metrics(
    metrics: FlowMetrics, length_seconds: int, result: PartialResult, previous: PartialResult | None
) -> list[tuple[RevisedRow, bytes]]:
    """Return each row whose digest in `result` is not that in `previous`, with its digest."""
    revised_rows = []
    for row, digest, previous_digest in zip_longest(
        list_metric_rows(metrics), result.row_digests, previous.row_digests if previous else ()
    ):
        if row and digest != (previous_digest or b""):
            kind, fields = COUNT_FIELDS_BY_TYPE[type(row)]
            counts = {name: int(getattr(row, name)) if row.coverage else None for name in fields}
            revised = RevisedRow(kind, row.name, row.start, length_seconds, row.coverage, counts)
            revised_rows.append((revised, digest))
    return revised_rows


def describe_revised_area(period: Period) -> tuple[RevisedRow, bytes]:
    """Return the row of an area's revised period, with its digest."""
    arrival_count = None if period.arrival_count is None else int(period.arrival_count)
    row = RevisedRow(
        "area",
        period.area_name,
        period.start_time,
        period.length_seconds,
        period.coverage,
        {"peak": period.peak_count, "arrivals": arrival_count},
    )
    return row, compute_digest(astuple(period)[1:])
