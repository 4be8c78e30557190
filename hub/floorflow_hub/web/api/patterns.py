"""Endpoints for an area's occupancy maps, recurring patterns and rare events, and for edits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
from fastapi import Depends, Query

from floorflow_common.errors import InputError
from floorflow_hub.analytics.pattern_results import RecurringPattern
from floorflow_hub.core.audit_details import COMMAND_OPERATION_IDS
from floorflow_hub.core.grid import GridMap
from floorflow_hub.core.timestamps import SECONDS_PER_DAY, parse_integer_timestamp
from floorflow_hub.outputs.graphics.calendar import (
    CalendarDay,
    PeriodRun,
    build_calendar,
    find_period_runs,
)
from floorflow_hub.outputs.graphics.floor_maps import compute_color_limit, render_png_uri
from floorflow_hub.storage.edits import EditRequest
from floorflow_hub.storage.map_history import load_mean_map, sample_period_starts
from floorflow_hub.storage.patterns import (
    RareEventRecord,
    load_history_patterns,
    load_period_categories,
    load_rare_events,
)
from floorflow_hub.storage.queries.area_history import find_series_for_range
from floorflow_hub.storage.queries.baseline_maps import load_baseline_starts
from floorflow_hub.storage.queries.map_disclosure import (
    WITHHELD_SUMMARY,
    find_withheld_event_ends,
    load_disclosed_pattern_map,
    select_map_periods,
)
from floorflow_hub.storage.series import Series, load_area_history

from .routing import (
    AreaParameter,
    Context,
    JsonBody,
    LimitParameter,
    create_api_router,
)

MAX_SAMPLED_MAP_COUNT = 24
MAX_CALENDAR_SECONDS = 370 * SECONDS_PER_DAY

router = create_api_router("patterns")
TimeParameter = Annotated[
    str, Query(description="ISO 8601 or UTC seconds.", examples=["2027-01-01"])
]


class MapImage(msgspec.Struct):
    """The fraction of the time for which each cell was occupied, as a PNG data URI.

    Grey cells are unknown. `bounds` is the minimum x and y, then the maximum x and y. `top` is
    the fraction that has the darkest colour.
    """

    image: str
    bounds: list[float]
    top: float

    @classmethod
    def from_grid_map(cls, grid_map: GridMap, color_limit: float | None = None) -> MapImage:
        """Render `grid_map`, by default with a color limit that is computed from its values."""
        color_limit = color_limit or compute_color_limit(grid_map.values)
        return cls(
            image=render_png_uri(grid_map, color_limit, is_transparent=True),
            bounds=grid_map.grid.bounds.tolist(),
            top=color_limit,
        )


class MapResponse(msgspec.Struct):
    """The observed mean map and, within a rare event, that of the most similar normal periods."""

    observed: MapImage | None = msgspec.field(name="seen")
    baseline: MapImage | None = msgspec.field(name="usual", default=None)
    withheld: bool = False  # `seen` rests on fewer than five people, so it needs live points.


class PatternResponse(msgspec.Struct):
    """A recurring configuration and its mean map."""

    number: int
    name: str | None
    map: MapImage
    withheld: bool = False  # The map is all grey, since it rests on fewer than five people.


async def _parse_time_range(
    context: Context, start: TimeParameter, end: TimeParameter
) -> tuple[int, int]:
    """Parse the query parameters `start` and `end` to UTC seconds."""
    timezone = context.settings.tzinfo
    return parse_integer_timestamp(start, timezone), parse_integer_timestamp(end, timezone)


TimeRange = Annotated[tuple[int, int], Depends(_parse_time_range)]


@contextmanager
def _open_history(context: Context, area_name: str | None) -> Iterator[list[Series]]:
    """Open all the series of a configured or removed area. None is the site's only area."""
    area_names = context.settings.area_names
    if area_name is None and len(area_names) > 1:
        raise InputError(f"give `area` as one of {', '.join(area_names[:20])}")
    with context.open_database() as database:
        yield load_area_history(database, context.settings, area_name)


def _load_period_runs(history: list[Series], start: int, end: int) -> list[PeriodRun]:
    """Return the runs of all the series in time order. Of two that overlap, the later is cut."""
    all_runs = []
    for series in history:
        period_starts, categories = load_period_categories(series, start, end)
        if len(period_starts):
            all_runs += find_period_runs(period_starts, series.period_seconds, categories)
    runs: list[PeriodRun] = []
    for run in sorted(all_runs, key=lambda run: run.start):
        if not runs or run.start >= runs[-1].end:
            runs.append(run)
        elif run.end > runs[-1].end:
            runs.append(replace(run, start=runs[-1].end))
    return runs


def _describe_pattern(
    context: Context, history: list[Series], pattern: RecurringPattern
) -> PatternResponse:
    """Return a pattern of `history`, with the map that the caller may see."""
    mean_map: GridMap | None = pattern.mean_map
    if not context.principal.points:
        series = next(
            s for s in history if s.select_rows("configurations", "1", "number = ?", pattern.number)
        )
        mean_map = load_disclosed_pattern_map(series, context.settings, pattern)
    image = (
        MapImage.from_grid_map(mean_map)
        if mean_map
        else MapImage.from_grid_map(
            GridMap(pattern.mean_map.grid, np.full_like(pattern.mean_map.values, np.nan)), 1
        )
    )
    return PatternResponse(pattern.number, pattern.name, image, withheld=mean_map is None)


@router.get("/calendar", operation_id="get_calendar")
def get_calendar(
    context: Context, time_range: TimeRange, area_name: AreaParameter = None
) -> list[CalendarDay]:
    """Get the category of each period, by day, for up to a year.

    For example, the kind `c2` is configuration 2. Periods without data are omitted.
    """
    start, end = time_range
    if end - start > MAX_CALENDAR_SECONDS:
        raise InputError("a calendar is of one year at most")
    with _open_history(context, area_name) as history:
        runs = _load_period_runs(history, start, end)
    return build_calendar(runs, context.settings.tzinfo) if runs else []


@router.get("/map", operation_id="get_map")
def get_map(
    context: Context, time_range: TimeRange, area_name: AreaParameter = None
) -> MapResponse:
    """Get the mean occupancy map of up to 24 evenly spaced periods in a time range.

    Maps from before and after a change of geometry are not averaged. The side that has more of the
    time range is shown. Periods of fewer than five people need the points permission.
    """
    with _open_history(context, area_name) as history:
        series = find_series_for_range(history, *time_range)
        observed_starts, baseline_starts = (
            starts
            if context.principal.points
            else select_map_periods(series, context.settings, starts)
            for starts in (
                sample_period_starts(series, *time_range, MAX_SAMPLED_MAP_COUNT),
                load_baseline_starts(series, *time_range),
            )
        )
        if observed_starts is None:
            return MapResponse(None, withheld=True)
        observed = load_mean_map(series, observed_starts)
        baseline = load_mean_map(series, baseline_starts) if baseline_starts else None
    if not (observed and baseline):
        return MapResponse(MapImage.from_grid_map(observed) if observed else None)
    color_limit = compute_color_limit(np.r_[observed.values, baseline.values])
    return MapResponse(
        MapImage.from_grid_map(observed, color_limit), MapImage.from_grid_map(baseline, color_limit)
    )


@router.get("/configurations", operation_id="list_configurations")
def list_patterns(context: Context, area_name: AreaParameter = None) -> list[PatternResponse]:
    """List every recurring configuration that has been found in an area, with its mean map."""
    with _open_history(context, area_name) as history:
        return [
            _describe_pattern(context, history, pattern)
            for pattern in load_history_patterns(history)
        ]


@router.get("/events", operation_id="list_events")
def list_rare_events(
    context: Context,
    time_range: TimeRange,
    area_name: AreaParameter = None,
    limit: LimitParameter = 200,
) -> list[RareEventRecord]:
    """List an area's rare events in a time range, newest first."""
    with _open_history(context, area_name) as history:
        events = load_rare_events(history, *time_range, limit)
        for series in history if events and not context.principal.points else ():
            withheld_ends = find_withheld_event_ends(
                series, context.settings, events[-1].start, events[0].start
            )
            for event in events:
                if event.end in withheld_ends:
                    event.summary = WITHHELD_SUMMARY
    return events


@router.post("/edits", operation_id=COMMAND_OPERATION_IDS["/edits"])
def submit_edit(context: Context, body: JsonBody[EditRequest]) -> None:
    """Apply one edit to the analysis.

    An edit names a configuration, annotates an event or marks it as expected, labels a route,
    relearns the routes, or rolls back the calibration.
    """
    context.controller.submit_edit(body)
