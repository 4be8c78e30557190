"""The rule of `small_samples`, applied to an area's maps and to the sentences derived from them."""

import json
from collections.abc import Sequence

import numpy as np

from floorflow_common.array_types import Int64Array
from floorflow_hub.analytics.pattern_results import RecurringPattern
from floorflow_hub.core.grid import GridMap
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage.database import fetch_rows
from floorflow_hub.storage.map_history import load_mean_map
from floorflow_hub.storage.series import Series

from .definitions import AREA_SAMPLE
from .small_samples import MIN_SAMPLE_SIZE, load_small_periods

WITHHELD_SUMMARY = "Unusual use of the floor by fewer than five people; the details are withheld"
MAX_PATTERN_PERIOD_COUNT = 200  # For the map of a pattern that must be recomputed.


class MapDisclosure:
    """Selects which periods of one series and time range a reader without live points may see."""

    def __init__(self, series: Series, settings: SiteSettings, time_range: tuple[int, int]) -> None:
        self._series = series
        self._edges = np.array(time_range)
        self.small_periods = load_small_periods(
            series.database,
            settings,
            AREA_SAMPLE,
            "periods WHERE series = :name",
            series.id,
            time_range,
        )

    @classmethod
    def from_period_starts(
        cls, series: Series, settings: SiteSettings, starts: Sequence[int]
    ) -> MapDisclosure:
        """Create the disclosure for the time range that `starts` span."""
        return cls(series, settings, (min(starts, default=0), max(starts, default=0) + 1))

    def select_periods(self, starts: Sequence[int] | Int64Array) -> list[int] | None:
        """Return those of `starts` that may be averaged, or None if everyone is withheld."""
        withheld_starts = self.small_periods.find_withheld_starts(self._edges, starts)
        selected_starts = np.setdiff1d(np.array(starts, np.int64), withheld_starts).tolist()
        if len(withheld_starts) and not self._has_people(selected_starts):
            return None
        return selected_starts

    def is_summary_withheld(self, start: int, end: int, nearest_starts: Sequence[int]) -> bool:
        """Return whether a rare event's sentence, which has a place and a mean count, is withheld.

        The sentence of an event with nobody in it describes its nearest normal periods.
        """
        starts = range(start, end, self._series.period_seconds)
        return self.select_periods(starts if self._has_people(starts) else nearest_starts) is None

    def _has_people(self, starts: Sequence[int]) -> bool:
        """Return whether anyone was present in the periods at `starts`."""
        query = (
            "SELECT 1 FROM periods WHERE series = ? AND start IN (SELECT value FROM json_each(?))"
            f" AND {AREA_SAMPLE.size_sql} > 0 LIMIT 1"
        )
        parameters = [self._series.id, json.dumps(list(starts))]
        return self._series.database.execute(query, parameters).fetchone() is not None


def select_map_periods(
    series: Series, settings: SiteSettings, starts: Sequence[int]
) -> list[int] | None:
    """Return `MapDisclosure.select_periods` of those of `starts` that still have a map.

    A pool that has lost some of its maps to expiry is no longer whole, so it is withheld.
    """
    source = (
        "periods WHERE series = ? AND start IN (SELECT value FROM json_each(?))"
        " AND occupied IS NOT NULL"
    )
    rows = fetch_rows(series.database, "start", source, [series.id, json.dumps(starts)])
    starts = [start for (start,) in rows]
    return MapDisclosure.from_period_starts(series, settings, starts).select_periods(starts)


def load_disclosed_pattern_map(
    series: Series, settings: SiteSettings, pattern: RecurringPattern
) -> GridMap | None:
    """Return a pattern's map without small samples, or None if it has no other people.

    The stored mean is used only if none of the pattern's periods is small.
    """
    source = "labels JOIN periods USING (series, start) WHERE series = ? AND pattern = ?"
    parameters = [series.id, pattern.number]
    period_count, small_count = series.database.execute(
        f"SELECT count(*), total({AREA_SAMPLE.is_small_sql}) FROM {source}", parameters
    ).fetchone()
    if not period_count:  # Only the map itself shows how many people it rests on.
        is_crowded = np.nansum(pattern.mean_map.values) > MIN_SAMPLE_SIZE - 1
        return pattern.mean_map if is_crowded else None
    if not small_count:
        return pattern.mean_map
    rows = series.database.execute(
        f"SELECT start FROM {source} AND occupied IS NOT NULL"
        f" ORDER BY start DESC LIMIT {MAX_PATTERN_PERIOD_COUNT}",
        parameters,
    )
    starts = select_map_periods(series, settings, [start for (start,) in rows])
    return load_mean_map(series, starts) if starts else None


def find_withheld_event_ends(
    series: Series, settings: SiteSettings, since: float, until: float
) -> set[int]:
    """Return the ends of the events that overlap (since, until] and whose sentence is withheld."""
    rows = series.select_rows(
        "events", "start, end, nearest", "end > ? AND start <= ?", since, until
    )
    events = [(start, end, json.loads(nearest)) for start, end, nearest in rows]
    if not events:
        return set()
    times = [time for start, end, nearest in events for time in (start, end, *nearest)]
    disclosure = MapDisclosure.from_period_starts(series, settings, times)
    return {event[1] for event in events if disclosure.is_summary_withheld(*event)}
