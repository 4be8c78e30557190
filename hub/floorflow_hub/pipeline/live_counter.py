"""Counts one camera group's live frames in one-second windows."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from floorflow_common.array_types import Float64Array
from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.analytics.counting.metrics import MIN_SERVED_COUNT, QueueMetrics
from floorflow_hub.analytics.counting.region_metrics import is_lower_bound
from floorflow_hub.analytics.counting.window import CountingWindow
from floorflow_hub.core.arrays import factorize_keys
from floorflow_hub.core.camera_frames import CameraFrames, CameraView, estimate_frame_interval
from floorflow_hub.core.concurrency import run_to_completion
from floorflow_hub.core.detections import MAX_TRACKABLE_INTERVAL_SECONDS, TICK_SECONDS, Detections
from floorflow_hub.core.observations import Observations

from .camera_groups import CameraGroup
from .projection import PlanProjector
from .snapshot import LineSnapshot, LiveSnapshot, QueueSnapshot, ZoneSnapshot

RATE_WINDOW_SECONDS = 5  # The frame interval is estimated from the frames in this window.
POINT_TTL_SECONDS = 0.4  # How long a position is still shown after the next frame was due.
NO_POSITIONS_MM = np.empty((0, 2), np.int16)


class LiveCounter:
    """A group's tracks and counts. For each second, call `begin_second`, then the other methods."""

    def __init__(self, group: CameraGroup, counter: FlowCounter) -> None:
        self.group = group
        self._counter = counter
        self._recent_frames: deque[CameraFrames] = deque()
        self.interval_seconds = TICK_SECONDS
        # Of the last whole second. The coverage is of each line, zone and queue.
        self._coverage: list[float] | None = None
        self._queue_metrics: list[QueueMetrics] = []
        self._unknown_reasons: dict[str, str] = {}
        self._zone_areas = [zone.polygon.area for zone in group.settings.zone]
        # The tracked detections of the previous second and of the current one.
        self._previous_tracks: list[Detections] = []
        self._tracks: list[Detections] = []
        self._people_counts: list[int] | None = None  # Cached until the counter changes.

    def begin_second(self, second: int) -> None:
        """Start the one-second window that is centered on `second`."""
        self._second = second
        self._window = CountingWindow(self._counter, second, 1)
        self._previous_tracks, self._tracks = self._tracks, []

    def track_frames(
        self,
        frames: CameraFrames,
        views: Mapping[int, CameraView],
        projector: PlanProjector,
        end_time: float,
    ) -> None:
        """Project and track the group's `frames` up to `end_time`."""
        self._recent_frames.append(replace(frames, positions_mm=NO_POSITIONS_MM))
        if self._coverage is None:
            self._update_frame_interval()
        detections = projector.project_detections(frames, views, self.interval_seconds)
        self._tracks.append(self._window.add_detections(detections, end_time))
        self._people_counts = None

    def downsample_tracks(self, step_seconds: float) -> Detections:
        """Return the current second's tracks, with one detection in each `step_seconds`."""
        return Detections.from_parts(self._tracks).downsample_tracks(step_seconds)

    def find_latest_positions(self, end_time: float) -> Float64Array:
        """Return the latest position of each track that is current at `end_time`, shape (n, 2)."""
        cutoff_time = end_time - self.interval_seconds - POINT_TTL_SECONDS
        parts = [
            part
            for part in (*self._previous_tracks, *self._tracks)
            if len(part) and part.times[-1] + TICK_SECONDS > cutoff_time
        ]
        if not parts:
            return np.empty((0, 2))
        tracks = Detections.from_parts(parts)
        assert tracks.track_ids is not None
        newest_first = np.flatnonzero(tracks.times > cutoff_time)[::-1]
        _, first_indices = factorize_keys(tracks.track_ids[newest_first])
        return tracks.positions.take(newest_first[first_indices], axis=0)

    def finalize_second(
        self, sources: Sequence[Observations]
    ) -> tuple[Sequence[Observations], Float64Array]:
        """Close the window. Return `sources`, or none if they are untrackable, and the line totals.

        The totals have shape (lines, 3): inward count, outward count and observed seconds.
        """
        self._update_frame_interval()
        if self.interval_seconds > MAX_TRACKABLE_INTERVAL_SECONDS:
            sources = []
        result = run_to_completion(self._window.finalize(sources, is_provisional=True))
        self._people_counts = None
        self._coverage = result.coverage
        self._queue_metrics = result.metrics.queues
        self._unknown_reasons = result.unknown_reasons
        line_coverage = np.array(result.coverage[: len(self.group.settings.line)])[:, None]
        return sources, np.c_[self._window.count_crossings() * (line_coverage > 0), line_coverage]

    def fill_snapshot(
        self, snapshot: LiveSnapshot, period_totals: Float64Array
    ) -> Mapping[str, int]:
        """Set the group's observed lines, zones and queues, and return its people in each area.

        `period_totals` is the sum of `finalize_second`'s totals in the current period.
        """
        settings = self.group.settings
        if self._people_counts is None:
            self._people_counts = self._counter.count_people_inside().tolist()
        # The loops below share these iterators, so they must come last in each `zip`.
        coverages = iter(self._coverage or ())
        people_counts = iter(self._people_counts)
        crossings = period_totals[:, :2].astype(int) + self._window.count_crossings()
        for line, counts, coverage in zip(settings.line, crossings, coverages, strict=False):
            if coverage:
                snapshot.lines[line.name] = LineSnapshot(coverage, *counts.tolist())
            snapshot.lines[line.name].unknown_reason = self._unknown_reasons.get(
                f"line {line.name}"
            )
        for zone, area, count, coverage in zip(
            settings.zone, self._zone_areas, people_counts, coverages, strict=False
        ):
            if coverage:
                snapshot.zones[zone.name] = ZoneSnapshot(coverage, count, count / area)
        for queue, boundary, count, coverage in zip(
            self._queue_metrics, self._counter.queue_indices, people_counts, coverages, strict=False
        ):
            if coverage:
                estimator = self._counter.wait_estimators[boundary]
                is_stalled = queue.predicted_wait is None and count >= MIN_SERVED_COUNT
                snapshot.queues[queue.name] = QueueSnapshot(
                    coverage,
                    count,
                    queue.predicted_wait,
                    is_lower_bound(estimator, coverage, is_occupied=count > 0),
                    estimator.compute_stall_seconds(self._second) if is_stalled else None,
                )
            snapshot.queues[queue.name].unknown_reason = self._unknown_reasons.get(
                f"queue {queue.name}"
            )
        return dict(zip(self.group.area_names, people_counts, strict=False))

    def _update_frame_interval(self) -> None:
        """Estimate the frame interval from the last RATE_WINDOW_SECONDS of frames."""
        cutoff_time = self._second - RATE_WINDOW_SECONDS
        recent = self._recent_frames
        while len(recent) > 1 and recent[0].times.max(initial=0) < cutoff_time:
            recent.popleft()
        self.interval_seconds = estimate_frame_interval(recent) or self.interval_seconds
