"""The CSV files that accompany the report. docs/reference/formats.md describes their columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl
from sqlite_utils import Database

from floorflow_common.csv_escape import escape_csv_formula
from floorflow_hub.analytics.behaviour.origin_destination import RouteMetrics
from floorflow_hub.analytics.behaviour.timeline import CrowdMetrics
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.outputs.table_export import write_table
from floorflow_hub.storage.queries.definitions import TABLE_DEFINITIONS, TableName
from floorflow_hub.storage.queries.metric_table import MetricTable
from floorflow_hub.storage.queries.time_buckets import format_local_time

from .data import AreaReportData

LAYOUT_FILE_NAME = "layout.csv"
ROUTES_FILE_NAME = "routes.csv"
CROWD_FILE_NAME = "crowd.csv"
ALERTS_FILE_NAME = "alerts.csv"
BEHAVIOUR_FILE_NAMES = LAYOUT_FILE_NAME, ROUTES_FILE_NAME, CROWD_FILE_NAME, ALERTS_FILE_NAME
SCORES_FILE_NAME = "scores.json"
DAYS_FILE_NAME = "days.csv"
WAITS_FILE_NAME = "waits.csv"
WAIT_COLUMNS = (
    *("queue", "pattern", "periods", "people", "served", "hourly"),
    *("mean_wait", "median_wait", "p95_wait", "within_target", "at_least", "status", "idle"),
)
METRIC_TABLE_NAMES: tuple[TableName, ...] = "periods", "counts", "zones", "queues"


def write_behaviour_csvs(
    output_directory: Path, settings: SiteSettings, areas: Sequence[AreaReportData]
) -> None:
    """Write the BEHAVIOUR_FILE_NAMES, unless no area has a behaviour model."""
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in BEHAVIOUR_FILE_NAMES}
    has_valence = settings.behaviour.valence
    for area in areas:
        if not (area.behaviour and area.behaviour.model):
            continue
        area_column = {"area": escape_csv_formula(area.history.area_name)}
        layout = area.behaviour.model.layout
        rows[LAYOUT_FILE_NAME] += [
            area_column | {"kind": "entrance", "name": name, "x": x, "y": y}
            for name, (x, y) in zip(layout.entrance_names, layout.entrances.tolist(), strict=False)
        ] + [
            area_column | {"kind": "zone", "name": str(i), "x": x, "y": y}
            for i, (x, y) in enumerate(layout.zones.tolist())
        ]
        for route in area.behaviour.route_metrics.values():
            rows[ROUTES_FILE_NAME].append(area_column | _get_route_columns(route, has_valence))
        for dataset_name, timeline in area.behaviour.timelines.items():
            source_columns = area_column | {"tracks": dataset_name}
            for row in timeline.metrics:
                rows[CROWD_FILE_NAME].append(
                    {"start": row.start, "end": row.start + row.length}
                    | source_columns
                    | _get_crowd_columns(row, has_valence)
                )
            for anomaly in timeline.anomalies:
                rows[ALERTS_FILE_NAME].append(
                    {"start": anomaly.start, "end": anomaly.end}
                    | source_columns
                    | {"kind": anomaly.kind, "people": anomaly.people}
                )
    if not rows[LAYOUT_FILE_NAME]:
        return

    def write_rows(file_name: str, *conversions: pl.Expr) -> None:
        """Write one file's rows, after applying the column `conversions`."""
        pl.DataFrame(rows[file_name], infer_schema_length=None).with_columns(conversions).write_csv(
            output_directory / file_name, float_precision=2
        )

    local_times = format_local_time(pl.col("start", "end"), settings)
    write_rows(LAYOUT_FILE_NAME)
    write_rows(ROUTES_FILE_NAME)
    write_rows(CROWD_FILE_NAME, local_times)
    if rows[ALERTS_FILE_NAME]:
        write_rows(ALERTS_FILE_NAME, local_times)
    else:
        (output_directory / ALERTS_FILE_NAME).write_text("start,end,area,tracks,kind,people\n")


def _get_route_columns(route: RouteMetrics, has_valence: bool) -> dict[str, Any]:
    """Return the columns of routes.csv that follow `area`."""
    columns: dict[str, Any] = {
        "origin": route.origin,
        "destination": route.destination,
        "walkers": route.walkers,
        "seconds": route.seconds,
        "metres": route.metres,
        "delay": route.delay,
        "detour": route.detour,
    }
    if has_valence:
        columns["label"] = route.label
    return columns


def _get_crowd_columns(row: CrowdMetrics, has_valence: bool) -> dict[str, Any]:
    """Return the columns of crowd.csv that follow `tracks`."""
    columns: dict[str, Any] = {
        "coverage": row.coverage,
        "people": row.people,
        "state": row.state,
        "journeys": row.journeys,
        "delay": row.delay,
        "detour": row.detour,
    }
    if has_valence:
        columns |= {
            "valence": row.valence,
            "positive": row.positive,
            "normal": row.normal,
            "negative": row.negative,
        }
    return columns


def list_metric_file_names(settings: SiteSettings) -> list[str]:
    """Return the names of the files that `write_metric_csvs` can write for these settings."""
    file_names = [
        f"{name}.csv"
        for name in METRIC_TABLE_NAMES
        if settings.get_entry_names(TABLE_DEFINITIONS[name].entity_type)
    ]
    return [*file_names, DAYS_FILE_NAME, *([WAITS_FILE_NAME] if settings.queue else [])]


def write_metric_csvs(
    output_directory: Path,
    database: Database,
    settings: SiteSettings,
    areas: Sequence[AreaReportData],
) -> None:
    """Write each non-empty metric table over the areas' time range, the days and the waits.

    Small samples are not withheld, since the files are written for the owner of the positions.
    """
    start = min(int(area.history.start_times[0]) for area in areas)
    end = max(int(area.history.start_times[-1]) for area in areas) + settings.period
    for name in METRIC_TABLE_NAMES:
        if table := MetricTable.from_time_range(
            database, settings, name, (start, end), shows_small_samples=True
        ):
            excluded_columns = ("coverage",) if name == "counts" else ()
            write_table(table, output_directory / f"{name}.csv", excluded_columns=excluded_columns)
    pl.concat(
        area.metrics.days.with_columns(area=pl.lit(escape_csv_formula(area.history.area_name)))
        for area in areas
    ).sort("start", maintain_order=True).with_columns(
        format_local_time(pl.col("start", "end"), settings)
    ).write_csv(output_directory / DAYS_FILE_NAME, float_precision=4)
    wait_totals = [
        queue.totals.with_columns(queue=pl.lit(escape_csv_formula(name))).select(WAIT_COLUMNS)
        for area in areas
        for name, queue in area.metrics.queues.items()
        if len(queue.totals)
    ]
    if wait_totals:
        pl.concat(wait_totals).write_csv(output_directory / WAITS_FILE_NAME, float_precision=4)
