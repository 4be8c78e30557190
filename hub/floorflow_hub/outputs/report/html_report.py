"""report.html: the context for the Jinja templates, and their rendering.

The file is self-contained, so it opens offline and can be emailed.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_hub.analytics.behaviour import som
from floorflow_hub.analytics.behaviour.crowd_states import CrowdStateModel
from floorflow_hub.analytics.behaviour.timeline import CrowdTimeline
from floorflow_hub.analytics.behaviour.valence import VALENCES
from floorflow_hub.analytics.occupancy import OccupancyHistory
from floorflow_hub.analytics.pattern_results import (
    MIN_PEOPLE_CHANGE,
    DetectedRareEvent,
    RecurringPattern,
    format_period_categories,
)
from floorflow_hub.core.grid import GridMap
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.outputs.graphics import floor_maps
from floorflow_hub.outputs.graphics.calendar import build_calendar, find_period_runs
from floorflow_hub.outputs.graphics.charts import (
    CHART_HEIGHT_PIXELS,
    CHART_WIDTH_PIXELS,
    BarChart,
    TimeAxis,
)
from floorflow_hub.outputs.graphics.floor_maps import compute_route_segments, compute_zone_outlines
from floorflow_hub.patterns.irregularity import MIN_PERIOD_COUNT
from floorflow_hub.patterns.subspaces import (
    MAX_BASIS_MAP_COUNT,
    compute_basis,
    compute_nsi_matrix,
    subsample_evenly,
)
from floorflow_hub.storage.queries.map_disclosure import WITHHELD_SUMMARY, MapDisclosure
from floorflow_hub.storage.queries.small_samples import MIN_SAMPLE_SIZE

from .data import AreaBehaviourData, AreaReportData, EntityMetrics

REPORT_FILE_NAME = "report.html"
MAX_EVENT_COUNT = 30
MAX_ROUTE_COUNT = 8
MAX_STATE_COUNT = 8
MAX_ANOMALY_COUNT = 50
MIN_RATE_COVERAGE = 0.95
# The dashboard's colours of patterns 1 to 12, so that a pattern looks the same in both.
CATEGORY_COLORS = re.findall(
    r"--c\d+: (#\w+)", resources.read_text("floorflow_hub", "web/static/style.css")
)

type Context = dict[str, Any]  # Variables for one part of a template.
type ChartBuilder = Callable[[Float64Array], BarChart]


def write_report(
    path: Path,
    settings: SiteSettings,
    areas: Sequence[AreaReportData],
    failures: Mapping[str, str] | None = None,
) -> None:
    """Render a section for each area, and the cause for each area in `failures`, to `path`."""

    def format_local_time(timestamp: float, time_format: str = "%a %-d %b %Y, %H:%M") -> str:
        """Format a Unix time in the site's time zone."""
        return format(datetime.fromtimestamp(timestamp, settings.tzinfo), time_format)

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["local_time"] = format_local_time
    html = environment.get_template("page.html").render(
        settings=settings,
        areas=[_build_area_context(settings, area) for area in areas],
        failures=failures or {},
        color_ramp=floor_maps.COLOR_RAMP,
        category_colors=CATEGORY_COLORS,
        chart_width=CHART_WIDTH_PIXELS,
        chart_height=CHART_HEIGHT_PIXELS,
    )
    path.write_text(html, encoding="utf-8")


def _build_area_context(settings: SiteSettings, area: AreaReportData) -> Context:
    """Return the context of one area's section."""
    history, results, metrics, behaviour = area.history, area.results, area.metrics, area.behaviour
    disclosure = area.disclosure
    findings = results.findings
    start_times = history.start_times
    categories = format_period_categories(findings.status, findings.labels)  # Also CSS classes.
    pattern_rows = [
        (pattern, rows)
        for pattern in results.patterns
        if len(rows := np.flatnonzero(findings.labels == pattern.number))
    ]
    axis = TimeAxis(start_times, history.period_seconds, settings.tzinfo)
    events = sorted(results.events, key=lambda event: (event.is_expected, -event.irregularity))
    period_count = (start_times[-1] - start_times[0]) // history.period_seconds + 1
    status_counts = Counter(findings.status.tolist())
    status_counts["no-data"] += period_count - len(start_times)
    all_rows = np.arange(len(start_times))
    shown_rows = _select_rows(area, all_rows)
    is_small = np.isin(start_times, disclosure.small_periods.starts if disclosure else [])
    return {
        "withholds_small_samples": disclosure is not None,
        "history": history,
        "period_count": period_count,
        "status_counts": status_counts,
        "people": _compute_mean_people(history, shown_rows),
        "peak": None if np.isnan(history.peak_counts).any() else int(history.peak_counts.max()),
        "days": metrics.days.to_dicts(),
        "min_period_count": MIN_PERIOD_COUNT,
        "origin_runs": find_period_runs(start_times, history.period_seconds, history.origins),
        "overall_map": _build_map_context(
            results.overall_map
            if len(shown_rows) == len(all_rows)
            else _compute_mean_map(history, shown_rows),
            is_withheld=not len(shown_rows),
        ),
        "patterns": [_build_pattern_context(pattern, rows, area) for pattern, rows in pattern_rows],
        "nsi": compute_nsi_matrix(
            [_compute_pattern_basis(history, rows) for _, rows in pattern_rows]
        ),
        "calendar": build_calendar(
            find_period_runs(start_times, history.period_seconds, categories), settings.tzinfo
        ),
        "axis": axis,
        "threshold": findings.threshold,
        "irregularity_chart": axis.build_bar_chart(
            findings.irregularity, categories, findings.threshold or 0
        ),
        "people_chart": axis.build_bar_chart(
            np.where(is_small, np.nan, history.mean_people_counts), categories
        ),
        "arrivals_chart": (
            None
            if np.isnan(history.arrival_counts).all()
            else axis.build_bar_chart(history.arrival_counts, categories)
        ),
        "events": [_build_event_context(event, area) for event in events[:MAX_EVENT_COUNT]],
        "event_count": len(events),
        "behaviour": (
            _build_behaviour_context(settings, behaviour, history.grid.bounds, disclosure)
            if behaviour
            else None
        ),
        **_build_flow_context(
            settings, area, lambda values: axis.build_bar_chart(values, categories)
        ),
    }


def _select_rows(area: AreaReportData, rows: Int64Array) -> Int64Array:
    """Return those of the history's `rows` that the report may average; none if it is withheld."""
    if not area.disclosure:
        return rows
    start_times = area.history.start_times
    return np.searchsorted(start_times, area.disclosure.select_periods(start_times[rows]) or [])


def _compute_mean_people(history: OccupancyHistory, rows: Int64Array) -> float | None:
    """Return the mean number of people over the observed time of `rows`, if there are any."""
    if not len(rows):
        return None
    return float(np.average(history.mean_people_counts[rows], weights=history.coverage[rows]))


def _compute_mean_map(history: OccupancyHistory, rows: Int64Array) -> GridMap:
    """Return the mean occupancy of `rows`. Its cells are unknown if there are none."""
    return history.build_grid_map(history.compute_mean_occupancy(rows))


def _build_map_context(
    grid_map: GridMap, color_limit: float | None = None, *, is_withheld: bool
) -> Context:
    """Return a map's PNG data URI, colour limit and bounds. A withheld map has only its bounds."""
    if is_withheld:
        return {"uri": None, "color_limit": None, "bounds": grid_map.grid.bounds}
    color_limit = color_limit or floor_maps.compute_color_limit(grid_map.values)
    return {
        "uri": floor_maps.render_png_uri(grid_map, color_limit),
        "color_limit": color_limit,
        "bounds": grid_map.grid.bounds,
    }


def _build_pattern_context(
    pattern: RecurringPattern, rows: Int64Array, area: AreaReportData
) -> Context:
    """Return the card of a pattern, whose periods are `rows` of the area's history."""
    history = area.history
    shown_rows = _select_rows(area, rows)
    # The stored mean is of the periods at the last fit, which can split a pool of small samples.
    has_small_periods = area.disclosure and (
        np.isin(history.start_times[rows], area.disclosure.small_periods.starts).any()
    )
    mean_map = _compute_mean_map(history, shown_rows) if has_small_periods else pattern.mean_map
    # The count of a partly observed period gives no rate: nobody may have come in the rest of it.
    counts = history.arrival_counts[rows][history.coverage[rows] > MIN_RATE_COVERAGE]
    known_arrivals = counts[~np.isnan(counts)] * 3600 / history.period_seconds
    return {
        "number": pattern.number,
        "name": pattern.name,
        "color": CATEGORY_COLORS[(pattern.number - 1) % len(CATEGORY_COLORS)],
        "map": _build_map_context(mean_map, is_withheld=not len(shown_rows)),
        "period_count": len(rows),
        "people": _compute_mean_people(history, shown_rows),
        "hourly_arrivals": known_arrivals.mean() if len(known_arrivals) else None,
    }


def _compute_pattern_basis(history: OccupancyHistory, rows: Int64Array) -> Float64Array:
    """Return an orthonormal basis, shape (rank, cell_count), of a sample of the maps at `rows`."""
    sample = subsample_evenly(rows, MAX_BASIS_MAP_COUNT)
    return compute_basis(history.compute_period_maps(sample), np.arange(len(sample)))


def _build_event_context(event: DetectedRareEvent, area: AreaReportData) -> Context:
    """Return the card of a rare event: its map and the nearest normal periods', on one scale."""
    history = area.history
    rows = history.find_rows_between(event.start_time, event.end_time)
    shown_rows = _select_rows(area, rows)
    baseline_rows = _select_rows(
        area, np.searchsorted(history.start_times, event.nearest_start_times)
    )
    event_map, baseline_map = (_compute_mean_map(history, r) for r in (shown_rows, baseline_rows))
    color_limit = floor_maps.compute_color_limit(np.r_[event_map.values, baseline_map.values])
    is_withheld = area.disclosure and area.disclosure.is_summary_withheld(
        event.start_time, event.end_time, event.nearest_start_times
    )
    excess = event.excess_map
    return {
        "event": event,
        "summary": WITHHELD_SUMMARY if is_withheld else event.summary,
        "people": _compute_mean_people(history, shown_rows),
        "coverage": history.coverage[rows].mean(),
        "event_map": _build_map_context(event_map, color_limit, is_withheld=not len(shown_rows)),
        "baseline_map": _build_map_context(
            baseline_map, color_limit, is_withheld=not len(baseline_rows)
        ),
        "peak": (
            excess.grid.compute_cell_centers()[excess.values.argmax()]
            if excess.values.sum() >= MIN_PEOPLE_CHANGE and not is_withheld
            else None
        ),
    }


def _build_flow_context(
    settings: SiteSettings, area: AreaReportData, build_chart: ChartBuilder
) -> Context:
    """Return the context of the area's queues, lines and zones."""
    return {
        "queues": [
            {
                "settings": queue,
                "summaries": metrics.totals.to_dicts(),
                "wait_chart": build_chart(metrics.periods["mean_wait"].to_numpy() / 60),
                "length_chart": build_chart(metrics.periods["people"].to_numpy()),
            }
            for queue in settings.queue
            if (metrics := area.metrics.queues.get(queue.name))
        ],
        "lines": [
            _build_line_context(metrics, build_chart) for metrics in area.metrics.lines.values()
        ],
        "zones": [total.row(0, named=True) for total in area.metrics.zones.values()],
    }


def _build_line_context(metrics: EntityMetrics, build_chart: ChartBuilder) -> Context:
    """Return a line's totals and coverage, and a chart for each direction that has crossings."""
    total = metrics.totals.row(0, named=True)
    return total | {
        "coverage": metrics.periods["coverage"].mean(),  # Of the periods that the charts show.
        "charts": {
            direction.title(): build_chart(metrics.periods[direction].cast(float).to_numpy())
            for direction in ("in", "out")
            if total[direction]
        },
    }


def _build_behaviour_context(
    settings: SiteSettings,
    behaviour: AreaBehaviourData,
    bounds: Float64Array,
    disclosure: MapDisclosure | None,
) -> Context:
    """Return the context of behaviour.html (figures 3, 4 and 6 of the emotions paper).

    `bounds` is the map's (left, bottom, right, top) in plan coordinates.
    """
    model = behaviour.model
    if not model:
        return {"learning_progress": behaviour.learning_progress, "zone_paths": []}

    def transform_to_svg(positions: Float64Array) -> Float64Array:
        """Convert plan coordinates to metres right and down from the map's top left corner."""
        return ((positions - bounds[[0, 3]]) * [1, -1]).round(2)

    layout = model.layout
    state_model = model.state_model
    zone_centers = transform_to_svg(layout.zones)
    routes = [
        (route_index, route)
        for route_index, route in behaviour.route_metrics.items()
        if route.seconds is not None
    ]
    person_seconds = (
        state_model.dwell_seconds * state_model.nodes.sum(axis=1) if state_model else np.empty(0)
    )
    if state_model and disclosure:  # A state is a map of the people present.
        person_seconds *= state_model.nodes.sum(axis=1) > MIN_SAMPLE_SIZE - 1
    top_states = np.argsort(-person_seconds, kind="stable")[
        : min(MAX_STATE_COUNT, np.count_nonzero(person_seconds))
    ].tolist()
    return {
        "learning_progress": behaviour.learning_progress,
        "journey_count": model.journey_count,
        "zone_paths": [
            _format_svg_path(transform_to_svg(outline)) + "z"
            for outline in compute_zone_outlines(layout)
        ],
        "zone_centers": zone_centers.tolist(),
        "lattice_path": "".join(
            _format_svg_path(zone_centers[edge])
            for edge in som.build_lattice_edges(settings.behaviour.rows, settings.behaviour.columns)
        ),
        "entrances": list(
            zip(layout.entrance_names, transform_to_svg(layout.entrances).tolist(), strict=False)
        ),
        "entrance_names": layout.entrance_names,
        "journey_matrix": model.statistics.journey_counts.reshape(
            len(layout.entrance_names), -1
        ).astype(int),
        "route_count": len(routes),
        "routes": [
            (
                route,
                [
                    (_format_svg_path(transform_to_svg(endpoints)), fraction)
                    for endpoints, fraction in compute_route_segments(model, route_index)
                ],
            )
            for route_index, route in routes[:MAX_ROUTE_COUNT]
        ],
        "has_state_model": state_model is not None,
        "states": [_build_state_context(state_model, state) for state in top_states if state_model],
        "timelines": {
            name: _build_timeline_context(timeline, top_states, settings, disclosure)
            for name, timeline in behaviour.timelines.items()
        },
    }


def _format_svg_path(vertices: Float64Array) -> str:
    """Return the SVG path of an open polyline through `vertices`, shape (n, 2)."""
    return "M" + "L".join(f"{x:g} {y:g}" for x, y in vertices.tolist())


def _build_state_context(state_model: CrowdStateModel, state_index: int) -> Context:
    """Return the card of one crowd state. Displayed state numbers start at 1."""
    people_by_zone = state_model.nodes[state_index].clip(0)
    return {
        "number": state_index + 1,
        "people": people_by_zone.sum(),
        "zone_opacities": (people_by_zone / max(people_by_zone.max(), 1e-9)).round(2).tolist(),
        "time_fraction": state_model.dwell_seconds[state_index] / state_model.dwell_seconds.sum(),
        "transition": state_model.predict_transition(state_index),
    }


def _build_timeline_context(
    timeline: CrowdTimeline,
    top_states: list[int],
    settings: SiteSettings,
    disclosure: MapDisclosure | None,
) -> Context:
    """Return a timeline's charts and latest anomalies. Only `top_states` get their own colour."""
    rows = timeline.metrics
    delays = np.array([row.delay for row in rows], float)
    axis = TimeAxis(
        np.array([row.start for row in rows], np.int64),
        max(row.length for row in rows),
        settings.tzinfo,
    )
    css_class_by_state: dict[int | None, str] = {
        state + 1: f"s{rank}" for rank, state in enumerate(top_states)
    }
    valence_fractions = {
        "positive": np.array([row.positive for row in rows], float),
        "normal": np.array([row.normal for row in rows], float),
        "negative": np.array([row.negative for row in rows], float),
    }
    people_counts = np.array([row.people for row in rows], float)
    if disclosure:
        period_starts = [row.start for row in rows]
        people_counts[np.isin(period_starts, disclosure.small_periods.starts)] = np.nan
    majority_valences = [row.valence for row in rows if row.valence]
    return {
        "axis": axis,
        "people_chart": axis.build_bar_chart(
            people_counts,
            np.array([css_class_by_state.get(row.state, "other") for row in rows]),
        ),
        "delay_chart": (
            None
            if np.isnan(delays).all()
            else axis.build_bar_chart(delays.clip(0), np.full(len(rows), "other"))
        ),
        "valence_chart": (
            axis.build_stacked_chart(valence_fractions)
            if settings.behaviour.valence and majority_valences
            else None
        ),
        "majority_fractions": {
            valence: majority_valences.count(valence) / max(len(majority_valences), 1)
            for valence in VALENCES
        },
        "anomalies": timeline.anomalies[-MAX_ANOMALY_COUNT:],
        "anomaly_count": len(timeline.anomalies),
    }
