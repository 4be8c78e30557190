"""Storage of the per-period metrics of lines, zones and queues."""

from collections.abc import Sequence

import msgspec
import numpy as np
from sqlite_utils import Database

from floorflow_hub.analytics.counting.metrics import (
    BoundaryMetrics,
    FlowMetrics,
    LineMetrics,
    QueueMetrics,
    ZoneMetrics,
)
from floorflow_hub.core.entities import Entity

from .entities import load_entities

TABLE_BY_METRIC_TYPE: dict[type[BoundaryMetrics], str] = {
    LineMetrics: "lines",
    ZoneMetrics: "zones",
    QueueMetrics: "queues",
}


def save_flow_metrics(
    database: Database,
    period_seconds: int,
    periods: Sequence[FlowMetrics],
    *,
    entities: Sequence[Entity] = (),
) -> None:
    """Upsert the metrics of `periods`. A line, zone or queue with zero coverage gets no row.

    `entities` are those of the settings that counted them, by default the last saved settings.
    """
    columns_by_entity = {
        (f"{entity.type}s", entity.name): _get_definition_columns(entity)
        for entity in entities or load_entities(database)
    }
    all_metrics = [
        row for period in periods for row in (*period.lines, *period.zones, *period.queues)
    ]
    for metric_type, table in TABLE_BY_METRIC_TYPE.items():
        observed = [row for row in all_metrics if type(row) is metric_type and row.coverage]
        rows = msgspec.to_builtins(observed, builtin_types=[bytes], enc_hook=np.generic.item)
        if rows:
            defaults = {"period": period_seconds, "version": 1}
            database.table(table).insert_all(
                (defaults | row | columns_by_entity.get((table, row["name"]), {}) for row in rows),
                replace=True,
            )


def _get_definition_columns(entity: Entity) -> dict[str, object]:
    """Return the columns that record the geometry, and the target, with which a row was counted."""
    target = {"target_minutes": entity.definition.target_minutes} if entity.type == "queue" else {}
    return {"version": entity.version, **target}


def load_line_totals(
    database: Database, name: str, since: int, until: float
) -> tuple[int, int, float]:
    """Return a line's inward count, outward count and observed seconds.

    The sums are over the periods that start in [since, until].
    """
    return database.execute(
        "SELECT coalesce(sum(inward), 0), coalesce(sum(outward), 0), total(coverage * period)"
        " FROM lines WHERE name = ? AND start BETWEEN ? AND ?",
        [name, since, until],
    ).fetchone()
