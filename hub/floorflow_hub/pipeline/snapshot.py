"""The live metrics that the hub serves, and a cache of the stored values that complete them.

A value that cannot be known now is None, never stale.
"""

from collections.abc import Collection, Mapping

import msgspec
import numpy as np
from sqlite_utils import Database

from floorflow_common.array_types import Float64Array
from floorflow_hub.analytics.behaviour.snapshot import CrowdSnapshot
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import floor_to_local_midnight
from floorflow_hub.storage.counts import load_line_totals
from floorflow_hub.storage.patterns import load_latest_label, load_unexpected_events
from floorflow_hub.storage.periods import find_last_period_end
from floorflow_hub.storage.queries.map_disclosure import WITHHELD_SUMMARY, find_withheld_event_ends
from floorflow_hub.storage.queries.small_samples import MIN_SAMPLE_SIZE
from floorflow_hub.storage.series import Series

# A period or event counts as recent for this long after its end, or for three periods if longer.
RECENT_WINDOW_SECONDS = 1800
SHORT_QUEUE_WAIT_STEP_SECONDS = 60.0


class LineSnapshot(msgspec.Struct):
    """A line's crossings so far in this period, and since midnight at the site."""

    coverage: float = 0
    inward: int | None = None
    outward: int | None = None
    today_in: int | None = None
    today_out: int | None = None
    today_coverage: float = 0  # The observed fraction of the time since midnight.
    is_recounting: bool = False  # Today's counts are unknown until delivered frames are counted.
    unknown_reason: str | None = None  # Why it has no coverage, if it is in view.


class ZoneSnapshot(msgspec.Struct):
    """A zone's current number of people, and their density per square metre."""

    coverage: float = 0
    people: int | None = None
    density: float | None = None


class QueueSnapshot(msgspec.Struct):
    """A queue's current length, and the predicted wait in seconds for a person who joins now."""

    coverage: float = 0
    people: int | None = None
    predicted_wait: float | None = None
    at_least: bool = False  # Part of the queue is unobserved, so the values are lower bounds.
    # For how long it has served nobody, if it has five people or more and no predicted wait.
    stalled_seconds: float | None = None
    unknown_reason: str | None = None  # Why it has no coverage, if it is in view.


class PeriodLabel(msgspec.Struct):
    """An area's newest period that has been analysed."""

    start: int
    status: str
    pattern: int | None
    name: str | None


class AreaSnapshot(msgspec.Struct):
    """An area's current number of people, and the label of its newest analysed period."""

    coverage: float = 0
    people: int | None = None
    configuration: PeriodLabel | None = None


class LateCamera(msgspec.Struct):
    """A camera whose missing frames leave figures provisional. They are revised if those arrive."""

    name: str
    since: float  # Unix time. Periods that end later are provisional.
    places: list[str]  # The lines, zones, queues and areas that its frames may change.


class LiveSnapshot(msgspec.Struct):
    """The current metrics of every line, zone, queue and area, by name."""

    time: float | None  # Of the latest processed frames.
    lines: dict[str, LineSnapshot]
    zones: dict[str, ZoneSnapshot]
    queues: dict[str, QueueSnapshot]
    areas: dict[str, AreaSnapshot]
    crowds: dict[str, CrowdSnapshot]  # By area.
    watching: list[str]  # The cameras that these metrics come from.
    late_cameras: list[LateCamera] = []

    def get_occupancies(
        self,
    ) -> dict[str, Mapping[str, AreaSnapshot | ZoneSnapshot | QueueSnapshot]]:
        """Return the snapshots that have a count of people, by region type and then by name."""
        return {"area": self.areas, "zone": self.zones, "queue": self.queues}

    def round_short_queue_waits(self) -> LiveSnapshot:
        """Return a copy for readers without live points, and for the feeds.

        With under five people in a queue, the prediction is little more than the mean of the last
        three waits, so each change in it would give away one of them. It is rounded to a minute.
        """
        step = SHORT_QUEUE_WAIT_STEP_SECONDS
        queues = {
            name: msgspec.structs.replace(
                queue, predicted_wait=step * round(queue.predicted_wait / step)
            )
            for name, queue in self.queues.items()
            if queue.predicted_wait and (queue.people or 0) < MIN_SAMPLE_SIZE
        }
        return msgspec.structs.replace(self, queues=self.queues | queues)


class StoredMetricsCache:
    """Today's line totals and the recent labels and events, read from the database once.

    Create a new instance when the database changes.
    """

    def __init__(self, database: Database, settings: SiteSettings, now: float) -> None:
        self._period_seconds = settings.period
        self._recent_seconds = max(RECENT_WINDOW_SECONDS, 3 * settings.period)
        self.day_start = floor_to_local_midnight(now, settings.tzinfo)
        self._line_totals = np.reshape(
            [load_line_totals(database, line.name, self.day_start, now) for line in settings.line],
            (-1, 3),
        ).astype(float)
        self.finalized_until = 0
        self._latest_labels: dict[str, PeriodLabel] = {}  # By area.
        self._latest_events: dict[str, tuple[int, str]] = {}  # By area: end time and summary.
        for series in Series.list_active(database, settings):
            self._load_series(series, settings, now)

    def get_recent_rare_events(self, now: float) -> dict[str, str]:
        """Return the summary of each area's recent unexpected rare event, where it has one."""
        return {
            area_name: summary
            for area_name, (end_time, summary) in self._latest_events.items()
            if end_time > now - self._recent_seconds
        }

    def fill_snapshot(
        self,
        snapshot: LiveSnapshot,
        provisional_totals: Mapping[int, Float64Array],
        incomplete_lines: Collection[str],
        now: float,
    ) -> None:
        """Set today's line totals and the areas' labels in `snapshot`.

        `provisional_totals` is `LiveTracker.line_totals` for the periods that are not yet stored.
        The totals of `incomplete_lines` would be too low, so they stay unknown.
        """
        first_start = max(self.day_start, self.finalized_until)
        line_totals = self._line_totals + sum(
            totals for start, totals in provisional_totals.items() if start >= first_start
        )
        for (name, line), (inward, outward, observed_seconds) in zip(
            snapshot.lines.items(), line_totals.tolist(), strict=True
        ):
            line.is_recounting = name in incomplete_lines
            if observed_seconds and not line.is_recounting:
                line.today_in, line.today_out = int(inward), int(outward)
                line.today_coverage = round(
                    min(1, observed_seconds / max(now - self.day_start, 1)), 3
                )
        for area_name, label in self._latest_labels.items():
            if label.start + self._period_seconds > now - self._recent_seconds:
                snapshot.areas[area_name].configuration = label

    def _load_series(self, series: Series, settings: SiteSettings, now: float) -> None:
        """Load one area's last period, label and event.

        Rows that start after `now` were stored while the clock was ahead, and are ignored.
        """
        self.finalized_until = max(self.finalized_until, find_last_period_end(series, now))
        cutoff_time = now - self._recent_seconds - series.period_seconds
        if label := load_latest_label(series, cutoff_time, now):
            self._latest_labels[series.area_name] = PeriodLabel(*label)
        if events := load_unexpected_events(series, cutoff_time, now):
            end_time, summary = events[-1]
            # The summary becomes an alert's text, which every viewer and feed receives.
            if end_time in find_withheld_event_ends(series, settings, cutoff_time, now):
                summary = WITHHELD_SUMMARY
            self._latest_events[series.area_name] = end_time, summary
