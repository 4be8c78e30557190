"""The data of one area that the HTML report and the CSV files present."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl
import shapely

from floorflow_hub.analytics.behaviour.model import BehaviourModel
from floorflow_hub.analytics.behaviour.origin_destination import RouteMetrics, compute_route_metrics
from floorflow_hub.analytics.behaviour.snapshot import describe_learning_progress
from floorflow_hub.analytics.behaviour.timeline import CrowdTimeline
from floorflow_hub.analytics.occupancy import OccupancyHistory
from floorflow_hub.analytics.pattern_results import PatternResults
from floorflow_hub.core.settings import CountingLine, Region, SiteSettings
from floorflow_hub.patterns.irregularity import MIN_PERIOD_COUNT
from floorflow_hub.storage.behaviour import has_model, load_inference_model, load_timeline
from floorflow_hub.storage.queries.definitions import TableName
from floorflow_hub.storage.queries.map_disclosure import MapDisclosure
from floorflow_hub.storage.queries.metric_table import MetricTable
from floorflow_hub.storage.series import Series

from .wait_totals import load_wait_totals


@dataclass(frozen=True)
class AreaBehaviourData:
    """An area's behaviour model, route metrics and crowd timelines."""

    learning_progress: str | None  # The data that the model still needs, if any.
    model: BehaviourModel | None
    route_metrics: dict[int, RouteMetrics]  # By route index.
    timelines: dict[str, CrowdTimeline]  # "learned" is the training set, "tested" the test set.


def load_behaviour(series: Series, settings: SiteSettings, since: int) -> AreaBehaviourData | None:
    """Return the area's behaviour data, or None if none is stored, as after `analyze`."""
    if not has_model(series):
        return None
    endpoints, model, inference_model = load_inference_model(series, settings)
    timelines = {
        "learned": load_timeline(series, since - series.period_seconds),
        "tested": load_timeline(series, float("-inf"), is_test_set=True),
    }
    return AreaBehaviourData(
        describe_learning_progress(endpoints.journey_count, inference_model),
        model,
        compute_route_metrics(model, inference_model) if model and inference_model else {},
        {name: timeline for name, timeline in timelines.items() if timeline.metrics},
    )


class EntityMetrics(NamedTuple):
    """A line's or queue's rows of its `MetricTable`."""

    periods: pl.DataFrame  # One row for each period of the area's history.
    totals: pl.DataFrame  # One row for a line. For a queue, see `load_wait_totals`.


class AreaFlowMetrics(NamedTuple):
    """The metrics of an area's lines, zones and queues, by name, and its daily totals."""

    lines: dict[str, EntityMetrics]
    zones: dict[str, pl.DataFrame]  # Only the total.
    queues: dict[str, EntityMetrics]
    days: pl.DataFrame  # See `_load_daily_totals`.


class AreaReportData(NamedTuple):
    """An area's occupancy history with all the results derived for it."""

    history: OccupancyHistory
    results: PatternResults
    metrics: AreaFlowMetrics
    behaviour: AreaBehaviourData | None
    disclosure: MapDisclosure | None = None  # None if small samples are shown.

    def format_summary(self) -> list[str]:
        """Return the command's output: one line for the area, and one for each counting line."""
        results = self.results
        period_count = len(results.start_times)
        pattern_count = len(set(results.findings.labels.tolist()) - {0})
        outcome = (
            f"too few to compare (it takes {MIN_PERIOD_COUNT}; a shorter --period gives more)"
            if period_count < MIN_PERIOD_COUNT
            else f"configurations: {pattern_count}, rare events: {len(results.events)}"
        )
        return [f"{results.area_name}: periods watched: {period_count}, {outcome}"] + [
            f"{name}: in: {line.totals['in'].sum():,}, out: {line.totals['out'].sum():,}"
            for name, line in self.metrics.lines.items()
        ]


def load_report_data(
    series: Series,
    settings: SiteSettings,
    history: OccupancyHistory,
    results: PatternResults,
    *,
    shows_small_samples: bool = False,
) -> AreaReportData:
    """Load the area's flow metrics and behaviour data over the time range of `history`."""
    area_polygons = [area.polygon for area in settings.area]
    since = int(history.start_times[0])
    time_range = since, int(history.start_times[-1]) + settings.period

    def is_in_area(entity: CountingLine | Region) -> bool:
        """Return whether this area is the nearest to the centroid of the entity's vertices."""
        centroid = shapely.multipoints(entity.vertices).centroid
        area_index = shapely.distance(area_polygons, centroid).argmin() if area_polygons else 0
        return settings.area_names[area_index] == history.area_name

    def build_tables(
        table_name: TableName, entities: Sequence[CountingLine | Region]
    ) -> Iterator[tuple[str, MetricTable]]:
        """Yield the name and the per-period table of each of `entities` that is in this area."""
        for entity in filter(is_in_area, entities):
            table = MetricTable.from_time_range(
                series.database,
                settings,
                table_name,
                time_range,
                entity_name=entity.name,
                shows_small_samples=shows_small_samples,
            )
            yield entity.name, table

    is_in_history = pl.col("start").is_in(history.start_times)
    metrics = AreaFlowMetrics(
        {
            name: EntityMetrics(
                pl.concat(table.iter_pages()).filter(is_in_history), table.load_total()
            )
            for name, table in build_tables("counts", settings.line)
        },
        {name: table.load_total() for name, table in build_tables("zones", settings.zone)},
        {},
        _load_daily_totals(series, settings, time_range, shows_small_samples),
    )
    for name, table in build_tables("queues", settings.queue):
        periods = pl.concat(table.iter_pages())
        metrics.queues[name] = EntityMetrics(
            periods.filter(is_in_history), load_wait_totals(table, periods, results)
        )
    disclosure = None if shows_small_samples else MapDisclosure(series, settings, time_range)
    behaviour = load_behaviour(series, settings, since)
    return AreaReportData(history, results, metrics, behaviour, disclosure)


def _load_daily_totals(
    series: Series, settings: SiteSettings, time_range: tuple[int, int], shows_small_samples: bool
) -> pl.DataFrame:
    """Return the area's row of the table `areas` for each local day, with its observed `hours`."""
    table = MetricTable.from_time_range(
        series.database,
        settings,
        "areas",
        time_range,
        "day",
        series.area_name,
        shows_small_samples=shows_small_samples,
    )
    return pl.concat(table.iter_pages()).select(
        *("start", "end", "area", "people", "peak", "arrivals"),
        hours=pl.col("coverage") * (pl.col("end") - pl.col("start")) / 3600,
    )
