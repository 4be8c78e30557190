"""Processes frames in memory as they arrive, for provisional metrics and crowd alerts.

It works in one-second windows, so an alert does not wait for the end of a period. It writes nothing
to disk.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import msgspec
import numpy as np
import shapely

from floorflow_common import protocol
from floorflow_common.array_types import Float64Array
from floorflow_hub.analytics.behaviour.observer import BEHAVIOUR_SAMPLE_RATE_HZ, TrackWindow
from floorflow_hub.analytics.behaviour.training import OnlineTrainer
from floorflow_hub.analytics.counting.coverage import CoverageEstimator
from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.core.camera_frames import (
    HALF_BIN_SECONDS,
    MAX_FRAME_GAP_SECONDS,
    CameraFrames,
    CameraView,
    PackedFrames,
)
from floorflow_hub.core.detections import floor_to_tick
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.observations import Observations
from floorflow_hub.core.settings import MAX_VIEW_DISTANCE_METERS, SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY
from floorflow_hub.storage.inbox import Inbox, round_to_second

from .camera_groups import CameraGroup, merge_group_tracks
from .crowd_monitor import CrowdMonitor
from .group_results import compute_step_seconds, restore_counter
from .live_counter import LiveCounter
from .settings_timeline import SettingsTimeline
from .snapshot import AreaSnapshot, LineSnapshot, LiveSnapshot, QueueSnapshot, ZoneSnapshot

MAX_FRAME_AGE_SECONDS = 3.0  # A camera whose last frame is older is stale.
MIN_ADVANCE_SECONDS = 0.15  # Processing waits until this much new data is available.
AREA_SAMPLES_PER_SIDE = 48  # For an area's coverage.
NO_DETECTIONS = np.empty(0, int), np.empty((0, 2))  # Seconds and positions.


class LiveTracker:
    """Tracks and counts people up to the time that every delivering camera has reached."""

    def __init__(
        self,
        settings: SiteSettings,
        inbox: Inbox,
        timeline: SettingsTimeline,
        trainers: Mapping[str, OnlineTrainer],
        now: float,
    ) -> None:
        """Load the open period's frames from the inbox, so that a restart keeps its counts."""
        self._settings = settings
        self._inbox = inbox
        self._timeline = timeline
        self._crowd_monitor = CrowdMonitor(settings, trainers)
        layout = timeline.get_current_layout(round_to_second(now))
        self.start_time = layout.start
        self._step_seconds = compute_step_seconds(len(layout.camera_ids))
        self._counters = [
            LiveCounter(group, restore_counter(inbox, group, layout.start))
            for group in layout.groups
        ]
        self._group_indices = {
            camera: index
            for index, group in enumerate(layout.groups)
            for camera in group.camera_ids
        }
        line_indices = {line.name: index for index, line in enumerate(settings.line)}
        self._line_indices = [
            [line_indices[line.name] for line in group.settings.line] for group in layout.groups
        ]
        self._pending_frames = inbox.load_frames(
            inbox.make_frame_range(layout.start, layout.end + settings.period, layout.camera_ids)
        )
        self._received_batches: list[PackedFrames] = []  # Not yet merged into `_pending_frames`.
        self.last_received_times = {
            camera: progress.last_frame_time for camera, progress in inbox.camera_progress.items()
        }
        self._resume_times: dict[str, float] = {}  # Of the first frame after a camera's last gap.
        # The cameras that have frames which neither the checkpoint nor this tracker has counted.
        self.incomplete_cameras: set[str] = set()
        self.has_caught_up = False  # Whether it has ever processed all that it could.
        # By camera: the view id and the time of the last processed frame that had a view.
        self._last_views = {
            camera: (progress.view_id, -math.inf)
            for camera, progress in inbox.camera_progress.items()
            if progress.view_id
        }
        self._encoded_positions: msgspec.Raw | None = None  # Until more frames are processed.
        self._begin_second(layout.start)
        # By period start, shape (lines, 3): inward count, outward count and observed seconds.
        self.line_totals: dict[int, Float64Array] = {}
        outlines = _build_area_outlines(settings, timeline.current.poses)
        self._area_coverage_estimators = {
            name: CoverageEstimator([outline], AREA_SAMPLES_PER_SIDE)
            for name, outline in zip(settings.area_names, outlines, strict=True)
        }
        self._area_coverage: list[float] | None = None  # None until a whole second is processed.
        # A replacement, which receives the same frames until it has caught up.
        self.successor: LiveTracker | None = None

    @property
    def groups(self) -> list[CameraGroup]:
        return [counter.group for counter in self._counters]

    def add_frames(
        self,
        view: CameraView,
        view_id: int | None,
        frames: Sequence[protocol.DetectionFrame],
        clock_offset: float,
        now: float,
    ) -> None:
        """Buffer one camera's frames, skipping duplicates and those that come too late."""
        if self.successor:
            self.successor.add_frames(view, view_id, frames, clock_offset, now)
        camera = view.camera_id
        last_time = self.last_received_times.get(camera, -math.inf)
        if last_time >= now + MAX_FRAME_AGE_SECONDS:  # It came from a wrong clock.
            last_time = -math.inf
        first_time = frames[0].time + clock_offset
        if first_time - last_time > MAX_FRAME_GAP_SECONDS:
            self._resume_times[camera] = first_time
        # A node sends its newest frames ahead of a backlog, which then fills the gap too late.
        is_skipped = first_time < self._resume_times.get(camera, -math.inf)
        frames = _select_frames_after(frames, clock_offset, last_time)
        processed_time = self._processed_time if self._processed_time < now + 1 else -math.inf
        cutoff_time = max(processed_time, now - self._settings.period)
        timely_frames = _select_frames_after(frames, clock_offset, cutoff_time)
        if frames:
            self.last_received_times[camera] = frames[-1].time + clock_offset
        if view_id is None:
            return
        if is_skipped or len(timely_frames) < len(frames):
            self.incomplete_cameras.add(camera)
        if timely_frames:
            self._received_batches.append(
                PackedFrames.from_frames(view_id, timely_frames, clock_offset)
            )

    def process_frames(self, now: float) -> bool:
        """Process at most one step of the buffered frames, and return whether more are ready."""
        has_backlog = self._process_step(now)
        self.has_caught_up |= not has_backlog
        return has_backlog

    def get_ready_successor(self, now: float) -> LiveTracker | None:
        """Return `successor` if it can take over without a gap in the live metrics."""
        successor = self.successor
        if successor is None or not successor.has_caught_up:
            return None
        return successor if successor._is_fresh(now) or not self._list_fresh_times(now) else None

    def get_positions(self, now: float) -> Float64Array | None:
        """Return each person's latest position, shape (people, 2), or None if the data is stale.

        The rows are sorted by x, so that their order reveals no identities.
        """
        if not self._is_fresh(now):
            return None
        parts = [counter.find_latest_positions(self._processed_time) for counter in self._counters]
        positions = np.concatenate([np.empty((0, 2)), *parts])
        return positions.take(positions[:, 0].argsort(), axis=0)

    def encode_positions(self, now: float) -> msgspec.Raw | None:
        """Return `get_positions` as JSON, to the centimeter. All clients share one encoding."""
        if not self._is_fresh(now):
            self._encoded_positions = None
        elif self._encoded_positions is None and (positions := self.get_positions(now)) is not None:
            points = list(zip(*positions.round(2).T.tolist(), strict=True))
            self._encoded_positions = msgspec.Raw(msgspec.json.encode(points))
        return self._encoded_positions

    def build_snapshot(self, now: float) -> LiveSnapshot:
        """Return the current metrics. Those that are stale or have no coverage are None."""
        settings = self._settings
        is_fresh = self._is_fresh(now)
        snapshot = LiveSnapshot(
            round(self._processed_time, 2) if is_fresh else None,
            {line.name: LineSnapshot() for line in settings.line},
            {zone.name: ZoneSnapshot() for zone in settings.zone},
            {queue.name: QueueSnapshot() for queue in settings.queue},
            {name: AreaSnapshot() for name in settings.area_names},
            self._crowd_monitor.build_snapshots(self._second - 1 if is_fresh else None),
            [c for c in self._timeline.current.poses if is_fresh and self._is_camera_active(c)],
        )
        if not is_fresh:
            return snapshot
        period_totals = self._get_period_totals()
        people_counts = Counter[str]()
        for counter, line_indices in zip(self._counters, self._line_indices, strict=True):
            people_counts.update(counter.fill_snapshot(snapshot, period_totals[line_indices]))
        for name, coverage in zip(settings.area_names, self._area_coverage or (), strict=True):
            if coverage:
                snapshot.areas[name] = AreaSnapshot(coverage, people_counts[name])
        return snapshot

    def _list_fresh_times(self, now: float) -> list[float]:
        """Return the time of the last frame of each camera that is not stale."""
        times = self.last_received_times.values()
        return [time for time in times if abs(now - time) < MAX_FRAME_AGE_SECONDS]

    def _process_step(self, now: float) -> bool:
        """Implement `process_frames`. If every camera is stale, all their frames are processed."""
        if fresh_times := self._list_fresh_times(now):
            watermark = floor_to_tick(min(fresh_times))
            if watermark < self._processed_time - MAX_FRAME_AGE_SECONDS:  # The clock stepped back.
                self._counters = [LiveCounter(g, FlowCounter(g.settings)) for g in self.groups]
                self._area_coverage = None
                self._begin_second(round_to_second(watermark))
        else:
            past_times = (time for time in self.last_received_times.values() if time < now)
            watermark = floor_to_tick(max(past_times, default=0))
        if watermark < self._processed_time + MIN_ADVANCE_SECONDS:
            return False
        self._update_pending_frames(max(self._processed_time, now - 2 * self._settings.period))
        first_second = round_to_second(self._pending_frames.times.min(initial=watermark))
        if first_second > self._second + MAX_FRAME_AGE_SECONDS:  # Skip a gap in the frames.
            self._process_until(self._second + HALF_BIN_SECONDS)
            self._finalize_second(is_current=False)
            self._area_coverage = None
            self._begin_second(first_second)
        for _ in range(self._step_seconds):
            self._process_until(min(watermark, self._second + HALF_BIN_SECONDS))
            if self._processed_time >= watermark:
                return False
            self._finalize_second(is_current=now - self._processed_time < 2 * MAX_FRAME_AGE_SECONDS)
        return True

    def _is_fresh(self, now: float) -> bool:
        """Return whether a whole second has been processed, and processing is close to `now`."""
        return (
            abs(now - self._processed_time) < MAX_FRAME_AGE_SECONDS + 1
            and self._area_coverage is not None
        )

    def _is_camera_active(self, camera_id: str) -> bool:
        """Return whether the camera has a processed frame in the last MAX_FRAME_GAP_SECONDS."""
        _, last_time = self._last_views.get(camera_id, (0, -math.inf))
        return self._processed_time - last_time <= MAX_FRAME_GAP_SECONDS

    def _get_period_totals(self) -> Float64Array:
        """Return the current period's `line_totals`. Creating them deletes the stored periods'."""
        if self._period_start not in self.line_totals:
            first_start = max(self._inbox.revision_state.head_start, self._second - SECONDS_PER_DAY)
            self.line_totals = {
                start: totals
                for start, totals in self.line_totals.items()
                if first_start <= start < self._period_start
            }
            self.line_totals[self._period_start] = np.zeros((len(self._settings.line), 3))
        return self.line_totals[self._period_start]

    def _update_pending_frames(self, cutoff_time: float) -> None:
        """Merge the received batches into the pending frames; drop those up to `cutoff_time`."""
        if self._received_batches:
            self._pending_frames = CameraFrames.from_parts(
                [self._pending_frames, CameraFrames.from_packed_frames(self._received_batches)]
            )
            self._received_batches = []
        if (self._pending_frames.times <= cutoff_time).any():
            self._pending_frames = self._pending_frames[self._pending_frames.times > cutoff_time]

    def _begin_second(self, second: int) -> None:
        """Start the one-second window that is centered on `second`."""
        self._second = second
        self._processed_time = second - HALF_BIN_SECONDS
        layout = self._timeline.get_current_layout(second)
        self._period_start = layout.start
        self._projector = layout.get_projector(second)
        for counter in self._counters:
            counter.begin_second(second)

    def _process_until(self, end_time: float) -> None:
        """Project and track the pending frames up to `end_time`, within the current second."""
        views = self._inbox.views
        is_due = self._pending_frames.times <= end_time
        frames, self._pending_frames = self._pending_frames[is_due], self._pending_frames[~is_due]
        view_ids = frames.view_ids.tolist()
        last_times = dict(zip(view_ids, frames.times.tolist(), strict=True))
        group_indices = dict.fromkeys(last_times, -1)  # By view id.
        for view_id, time in last_times.items():
            if (view := views.get(view_id)) and view.camera_id in self._group_indices:
                group_indices[view_id] = self._group_indices[view.camera_id]
                self._last_views[view.camera_id] = view_id, time
        keys = np.array([group_indices[view_id] for view_id in view_ids], np.int64)
        order = np.argsort(keys, kind="stable")
        frames = frames[order]
        offsets = keys[order].searchsorted(np.arange(len(self._counters) + 1)).tolist()
        for counter, (start, end) in zip(self._counters, pairwise(offsets), strict=True):
            counter.track_frames(frames[start:end], views, self._projector, end_time)
        self._processed_time = end_time
        self._encoded_positions = None

    def _finalize_second(self, *, is_current: bool) -> None:
        """Update the coverage, waits and line totals, and begin the next second.

        The crowd monitor runs only if `is_current`, so that a backlog raises no alerts.
        """
        second = self._second
        period_totals = self._get_period_totals()
        area_sources: dict[str, list[Observations]] = defaultdict(list)
        for counter, line_indices in zip(self._counters, self._line_indices, strict=True):
            sources, totals = counter.finalize_second(self._build_sources(counter.group))
            period_totals[line_indices] += totals
            for area_name in counter.group.area_names:
                area_sources[area_name] += sources
        self._area_coverage = [
            estimator.compute_fractions(area_sources[name], second, 1)[0]
            for name, estimator in self._area_coverage_estimators.items()
        ]

        def build_area_window(area_name: str) -> TrackWindow:
            """Return this second's tracks of the groups that see the area."""
            tracks = [
                counter.downsample_tracks(1 / BEHAVIOUR_SAMPLE_RATE_HZ)
                if area_name in counter.group.area_names
                else None
                for counter in self._counters
            ]
            watermark = second + HALF_BIN_SECONDS
            return TrackWindow(
                merge_group_tracks(tracks), area_sources[area_name], second, 1, watermark
            )

        if is_current:
            self._crowd_monitor.process_window(build_area_window)
        self._begin_second(second + 1)

    def _build_sources(self, group: CameraGroup) -> list[Observations]:
        """Return each posed camera's visible region and activity this second, without positions."""
        this_second, no_ranges = np.array([[self._second, self._second + 1]]), np.empty((0, 2), int)
        return [
            Observations(
                *NO_DETECTIONS, this_second if self._is_camera_active(camera) else no_ranges, region
            )
            for camera in group.camera_ids
            if camera in self._projector.poses and camera in self._last_views
            if (view := self._inbox.views.get(self._last_views[camera][0]))
            if not (region := self._projector.get_visible_region(view)).is_empty
        ]


def _select_frames_after(
    frames: Sequence[protocol.DetectionFrame], clock_offset: float, utc_time: float
) -> Sequence[protocol.DetectionFrame]:
    """Return those of the time-ordered `frames` that were captured after `utc_time`."""
    if not frames or frames[0].time + clock_offset > utc_time:
        return frames
    return frames[bisect_right(frames, utc_time, key=lambda frame: frame.time + clock_offset) :]


def _build_area_outlines(settings: SiteSettings, poses: Mapping[str, Pose]) -> list[Float64Array]:
    """Return each area's vertices or, if none is defined, a box around every camera's range."""
    cameras = shapely.multipoints([pose[:2] for pose in poses.values()] or [(0, 0)])
    bounding_box = shapely.get_coordinates(cameras.buffer(MAX_VIEW_DISTANCE_METERS).envelope)
    return [np.array(area.outline) for area in settings.area] or [bounding_box]
