"""The driver that runs a `FlowCounter` over one window, for live, final and recorded data."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np
import shapely

from floorflow_common.array_types import Int64Array
from floorflow_hub.analytics.tracking.identity import MAX_JITTER_RATIO
from floorflow_hub.core.concurrency import Steps, run_to_completion
from floorflow_hub.core.detections import Detections
from floorflow_hub.core.observations import Observations, PeriodBatch, is_observed_at

from .ambiguity import UNKNOWN_REASON
from .boundaries import KIND_ZONE
from .crossings import (
    EVENT_ENTERED,
    EVENT_EXITED,
    EVENT_FOUND,
    EVENT_LOST,
    LAST_SEEN_COLUMN,
    BoundaryEvent,
    PresenceTotals,
    compute_inside_mask,
    detect_crossings,
)
from .flow_counter import FlowCounter
from .metrics import FlowMetrics, LineMetrics
from .region_metrics import (
    RegionActivity,
    compute_queue_metrics,
    compute_zone_metrics,
    select_exit_departures,
)
from .visits import Departure

VIEW_EDGE_MARGIN_METERS = 0.4


class CountingResult(NamedTuple):
    """The metrics of one window."""

    metrics: FlowMetrics
    arrival_counts: dict[str, int]  # By area, where the people could be followed.
    coverage: list[float]  # Of each line, zone and queue; 0 if the detections are not trackable.
    # Why a shape's people could not be followed, by a description such as "line door".
    unknown_reasons: dict[str, str]


class CountingWindow:
    """Advances a counter through one range of whole seconds.

    Call `add_detections` one or more times, and then `finalize` once. Creating a window closes the
    counter's previous one. Any other order raises RuntimeError. Tracks end across a gap between
    windows.
    """

    def __init__(self, counter: FlowCounter, start_time: int, length_seconds: int) -> None:
        boundary_count = len(counter.boundaries.bounds)
        self._counter = counter
        self._start_time = start_time
        self._length_seconds = length_seconds
        self._watermark = float(start_time)
        self._last_detections: Detections | None = None
        self._events: list[list[BoundaryEvent]] = [[] for _ in range(boundary_count)]
        self.presence = PresenceTotals(
            np.zeros((boundary_count, length_seconds), np.int32), *np.zeros((3, boundary_count))
        )
        self._first_step_time = math.inf  # From when `presence.person_seconds` is accumulated.
        self._row_count = self._identified_count = 0
        counter.ambiguity_monitor.begin_window(length_seconds)
        counter.open_window_token = self._token = object()

    def add_detections(self, detections: Detections, watermark: float) -> Detections:
        """Track `detections`, accumulate their crossings, and return them with their track ids.

        No later call may have a detection before `watermark`, which is infinite for the last call.
        """
        self._require_open()
        self._last_detections = detections
        self._watermark = watermark
        links, tracks = self._counter.track_detections(detections, watermark)
        if len(detections) and not self._row_count:
            self._first_step_time = detections.times[0] - detections.interval_seconds
        self._row_count += len(detections)
        self._identified_count += int(np.count_nonzero(links.is_identified))
        detect_crossings(
            tracks,
            self._counter.boundaries,
            window_start=self._start_time,
            events=self._events,
            presence=self.presence,
        )
        self._counter.keep_live_tracks(tracks)
        return replace(detections, track_ids=links.track_ids)

    def count_crossings(self) -> Int64Array:
        """Return each line's inward and outward counts so far, shape (lines, 2)."""
        types_by_line = [
            [event.event_type for event in events]
            for events in self._events[: len(self._counter.settings.line)]
        ]
        return np.array(
            [[types.count(EVENT_ENTERED), types.count(EVENT_EXITED)] for types in types_by_line],
            int,
        ).reshape(-1, 2)

    def finalize(
        self, sources: Sequence[Observations], *, is_provisional: bool = False
    ) -> Steps[CountingResult]:
        """Close the window and compute its result, yielding after each region.

        Updates the counter's open visits and wait estimators. A provisional result has no zone
        metrics or arrival counts, since the live snapshot does not use them.
        """
        self._require_open()
        if (detections := self._last_detections) is None:
            raise RuntimeError(f"the window at {self._start_time} needs a call of add_detections")
        counter = self._counter
        counter.open_window_token = None
        settings = counter.settings
        estimator = counter.coverage_estimator
        observed_fractions = estimator.compute_fractions(
            sources if detections.is_trackable else [], self._start_time, self._length_seconds
        )
        is_unknown = counter.ambiguity_monitor.is_uncountable()
        # A zone's occupancy needs no identities, so it keeps its coverage.
        has_figures = (~is_unknown | (counter.boundaries.kinds == KIND_ZONE))[
            : counter.queue_indices.stop
        ]
        coverage = (
            observed_fractions * estimator.compute_visible_fractions(sources) * has_figures
        ).tolist()
        line_metrics = [
            LineMetrics(line.name, self._start_time, fraction, *counts)
            for line, fraction, counts in zip(
                settings.line, coverage, self.count_crossings().tolist(), strict=False
            )
        ]
        reasons = dict.fromkeys(compress(counter.shape_names, is_unknown), UNKNOWN_REASON)
        result = CountingResult(FlowMetrics(line_metrics, [], []), {}, coverage, reasons)

        def summarize_region(boundary: int, departures: list[Departure]) -> RegionActivity:
            """Return a region's activity."""
            presence = self._complete_presence(boundary, sources, detections)
            return RegionActivity(
                self._start_time,
                coverage[boundary],
                observed_fractions[boundary],
                departures,
                presence,
            )

        for boundary, queue, exits in zip(
            counter.queue_indices, settings.queue, counter.queue_exits, strict=True
        ):
            departures = self._update_visits(boundary, sources)
            depth_meters = counter.boundaries.depths[boundary]
            served = self._exclude_bystanders(
                boundary, select_exit_departures(departures, exits, depth_meters)
            )
            activity = summarize_region(boundary, departures)
            result.metrics.queues.append(
                compute_queue_metrics(
                    queue,
                    activity,
                    served,
                    self._events[boundary],
                    counter.wait_estimators[boundary],
                )
            )
            yield
        if is_provisional:
            return result
        for boundary, zone in enumerate(settings.zone, len(settings.line)):
            activity = summarize_region(boundary, self._update_visits(boundary, sources))
            result.metrics.zones.append(
                compute_zone_metrics(zone, activity, is_countable=not is_unknown[boundary])
            )
            yield
        for boundary, area_name in enumerate(settings.area_names, counter.queue_indices.stop):
            previous_count = counter.visit_trackers[boundary].arrival_count
            self._update_visits(boundary, sources)
            if detections.is_trackable and not is_unknown[boundary]:
                result.arrival_counts[area_name] = (
                    counter.visit_trackers[boundary].arrival_count - previous_count
                )
            yield
        return result

    def _require_open(self) -> None:
        """Raise RuntimeError if this window was finalized, or the counter has a newer one."""
        if self._counter.open_window_token is not self._token:
            raise RuntimeError(f"the window at {self._start_time} is closed")

    def _exclude_bystanders(self, boundary: int, exits: list[Departure]) -> list[Departure]:
        """Subtract a queue's bystanders from its presence, and return the services in `exits`."""
        counter = self._counter
        is_inside = compute_inside_mask(counter.crossing_states, boundary)
        states = counter.crossing_states[is_inside]
        served, rests = counter.bystander_filters[boundary].process_window(
            self._events[boundary], exits, states, self._watermark
        )
        counter.crossing_states[is_inside] = states
        people_counts, person_seconds, *_ = self.presence
        for start, end in np.subtract(rests, self._start_time).tolist():
            seconds = people_counts[
                boundary, max(math.floor(start) + 1, 0) : max(math.floor(end) + 1, 0)
            ]
            seconds -= seconds > 0
        rest_seconds = sum(max(end - max(start, self._first_step_time), 0) for start, end in rests)
        person_seconds[boundary] = max(person_seconds[boundary] - rest_seconds, 0)
        return served

    def _complete_presence(
        self, boundary: int, sources: Sequence[Observations], detections: Detections
    ) -> PresenceTotals:
        """Add the time that no step covers to a region's presence totals, and return its row."""
        if detections.interval_seconds > 1:
            self.presence.person_seconds[boundary] += _estimate_unsampled_seconds(
                self._events[boundary], sources, detections.interval_seconds
            )
        presence = PresenceTotals(*(totals[boundary] for totals in self.presence))
        # A live track stays at its last position for the rest of the window. One that has an id
        # outlives its person by many seconds, so it does so only if it has missed no frame.
        length = self._length_seconds
        occupants = self._counter.find_occupants(boundary)
        last_seen = self._counter.crossing_states[occupants, LAST_SEEN_COLUMN] - self._start_time
        if detections.track_ids is not None:
            last_seen = last_seen[
                last_seen >= length - MAX_JITTER_RATIO * detections.interval_seconds
            ]
        next_seconds = (np.floor(last_seen) + 1).clip(0, length).astype(int)
        presence.people_counts[:] += np.bincount(next_seconds, minlength=length + 1)[:-1].cumsum()
        return presence

    def _update_visits(self, boundary: int, sources: Sequence[Observations]) -> list[Departure]:
        """Pass a region's events to its visit tracker, and return the departures."""
        self._events[boundary].sort(key=operator.attrgetter("time"))
        return self._counter.visit_trackers[boundary].process_events(
            _reclassify_edge_events(self._events[boundary], self._counter.get_view_edge(sources)),
            self._watermark,
            self._counter.queue_regions[boundary],
            has_ids=2 * self._identified_count > self._row_count,
        )


def count_period_batch(
    counter: FlowCounter, batch: PeriodBatch
) -> Iterator[tuple[CountingResult, Detections]]:
    """Yield the result of each period of `batch`, and its detections with their track ids."""
    period_seconds = counter.settings.period
    for start_time, detections, watermark in batch.detections.split_by_period(
        batch.period_starts, period_seconds
    ):
        window = CountingWindow(counter, start_time, period_seconds)
        tracked = window.add_detections(detections, min(watermark, batch.next_period_start))
        yield run_to_completion(window.finalize(batch.sources)), tracked


def _estimate_unsampled_seconds(
    events: list[BoundaryEvent], sources: Sequence[Observations], interval_seconds: float
) -> float:
    """Return the person-seconds spent inside before first detections and after last ones.

    It counts only observed time, and only the excess over what sampling at 1 Hz misses.
    """
    margin = (interval_seconds - 1) / 2
    offsets = {EVENT_FOUND: -margin, EVENT_LOST: margin}
    times = np.array([e.time + offsets[e.event_type] for e in events if e.event_type in offsets])
    return margin * np.any([is_observed_at(source, times) for source in sources], axis=0).sum()


def _reclassify_edge_events(
    events: list[BoundaryEvent], view_edge: shapely.Geometry
) -> list[BoundaryEvent]:
    """Return `events` with FOUND and LOST near `view_edge` replaced by ENTERED and EXITED.

    A track that begins or ends there is a person arriving or leaving, not a track fragment.
    """
    new_types = {EVENT_FOUND: EVENT_ENTERED, EVENT_LOST: EVENT_EXITED}
    indices = [i for i, event in enumerate(events) if event.event_type in new_types]
    if not indices:
        return events
    points = shapely.points([(events[i].x, events[i].y) for i in indices])
    events = events.copy()
    for i in compress(indices, shapely.dwithin(view_edge, points, VIEW_EDGE_MARGIN_METERS)):
        events[i] = msgspec.structs.replace(events[i], event_type=new_types[events[i].event_type])
    return events
