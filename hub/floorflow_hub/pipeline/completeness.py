"""Which figures lack frames that may still come, and when the live tracker can recover them."""

import math
from collections.abc import Collection

from floorflow_hub.core.clock import Clock
from floorflow_hub.storage.inbox import Inbox, round_to_second

from .live_tracker import MAX_FRAME_AGE_SECONDS, LiveTracker
from .period_scheduler import PeriodScheduler
from .settings_timeline import SettingsTimeline
from .snapshot import LateCamera

MIN_LATE_SECONDS = 10.0  # A camera that is behind by less is not reported as late.


class CompletenessChecker:
    """Compares what the cameras have delivered with what is stored and what is tracked live."""

    def __init__(
        self, inbox: Inbox, timeline: SettingsTimeline, scheduler: PeriodScheduler, clock: Clock
    ) -> None:
        self._state = inbox.revision_state
        self._timeline = timeline
        self._scheduler = scheduler
        self._clock = clock

    def list_late_cameras(self) -> list[LateCamera]:
        """Return the cameras without whose frames a period that has ended is provisional."""
        now = self._clock.get_utc_time()
        current = self._timeline.current
        layout = self._timeline.get_current_layout(round_to_second(now))
        expiry_time = now - 3600 * current.settings.keep.points_hours
        late_time = min(layout.start, now - MIN_LATE_SECONDS)
        late_cameras = []
        for group in layout.groups if self._state.head else ():
            if not (
                min(map(self._scheduler.get_watermark, group.camera_ids)) < late_time
                or self._scheduler.has_pending_revision(group.camera_ids)
            ):
                continue
            for camera in group.camera_ids:
                cursor = self._state.get_cursor(camera)
                since = self._scheduler.get_watermark(camera)
                if self._scheduler.has_pending_revision([camera]):
                    since = min(since, cursor.computed_until)
                if since == -math.inf and (
                    first_period := self._scheduler.find_next_period(cursor.final_until)
                ):
                    since = first_period.start
                since = max(since, cursor.final_until, expiry_time)
                if since < late_time:
                    tables = "line", "zone", "queue"
                    places = [name for t in tables for name in group.settings.get_entry_names(t)]
                    places += group.area_names
                    late_cameras.append(LateCamera(camera, since, list(dict.fromkeys(places))))
        return late_cameras

    def mark_unstored_cameras(self, tracker: LiveTracker) -> None:
        """Mark a new tracker as incomplete wherever its checkpoint does not reflect all frames."""
        for group in tracker.groups:
            if not self._is_stored_until(group.camera_ids, tracker.start_time):
                tracker.incomplete_cameras.update(group.camera_ids)

    def find_incomplete_lines(self, tracker: LiveTracker, unheard_cameras: set[str]) -> set[str]:
        """Return the lines whose stored and live counts together omit frames that exist."""
        return {
            line.name
            for group in tracker.groups
            if not tracker.has_caught_up
            or not tracker.incomplete_cameras.isdisjoint(group.camera_ids)
            or not unheard_cameras.isdisjoint(group.camera_ids)
            or self._scheduler.has_pending_revision(group.camera_ids)
            or self._has_backlog(tracker, group.camera_ids, until=self._state.head_start)
            for line in group.settings.line
        }

    def can_complete_tracker(self, tracker: LiveTracker) -> bool:
        """Return whether a new tracker would have all frames of a group that `tracker` lacks."""
        if not tracker.incomplete_cameras:
            return False
        layout = self._timeline.get_current_layout(round_to_second(self._clock.get_utc_time()))
        return any(
            not tracker.incomplete_cameras.isdisjoint(group.camera_ids)
            and not self._has_backlog(tracker, group.camera_ids, until=math.inf)
            and self._is_stored_until(group.camera_ids, layout.start)
            for group in tracker.groups
        )

    def _is_stored_until(self, camera_ids: Collection[str], end: int) -> bool:
        """Return whether stored rows reflect all the cameras' committed frames before `end`."""
        unstored = self._scheduler.find_next_period(self._state.head_start)
        return not (
            (unstored and unstored.start < end) or self._scheduler.has_pending_revision(camera_ids)
        )

    def _has_backlog(self, tracker: LiveTracker, camera_ids: Collection[str], until: float) -> bool:
        """Return whether a camera is delivering frames that `tracker` has passed, up to `until`."""
        return any(
            self._scheduler.is_awaiting_frames(
                [camera], min(tracker.last_received_times[camera] - MAX_FRAME_AGE_SECONDS, until)
            )
            for camera in camera_ids
            if self._scheduler.get_watermark(camera) <= until
            and camera in tracker.last_received_times
        )
