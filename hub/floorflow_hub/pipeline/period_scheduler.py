"""Decides when a period is first stored, when it is revised, and when it becomes final.

Periods are first stored in time order, for the whole site, at the head. A camera's watermark is
the time of its last committed frame. A group revises its periods behind the head as late frames
arrive, and a period is final once all the group's watermarks have passed it, or it has expired.
"""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from floorflow_hub.core.camera_frames import HALF_BIN_SECONDS
from floorflow_hub.core.clock import Clock
from floorflow_hub.storage.inbox import Inbox
from floorflow_hub.storage.revision_state import CameraCursor

from .settings_timeline import PeriodLayout, SettingsTimeline

DELIVERY_TIMEOUT_SECONDS = 120.0  # A camera that has delivered nothing for this long is silent.
# How long the head waits for a delivering camera that another has overtaken: a third of a period,
# within these bounds.
MIN_HEAD_DELAY_SECONDS = 5.0
MAX_HEAD_DELAY_SECONDS = 30.0


class DuePeriod(NamedTuple):
    """A period, and the cameras for which an action on it is due. They are whole groups."""

    layout: PeriodLayout
    camera_ids: list[str]


class PeriodScheduler:
    """Finds the work that is due, from the inbox's watermarks and cursors. It writes nothing."""

    def __init__(
        self,
        inbox: Inbox,
        timeline: SettingsTimeline,
        clock: Clock,
        get_delivery_time: Callable[[str], float],
    ) -> None:
        """`get_delivery_time` returns the monotonic time at which a watermark last changed."""
        self._inbox = inbox
        self._state = inbox.revision_state
        self._timeline = timeline
        self._clock = clock
        self._get_delivery_time = get_delivery_time
        # Periods that end before `_overtaken_until` wait for no camera after `_head_deadline`.
        self._overtaken_until = -math.inf
        self._head_deadline = math.inf  # Monotonic.

    def list_camera_ids(self) -> set[str]:
        """Return every camera that has a pose in any version, or has ever delivered frames."""
        return self._timeline.list_camera_ids() | self._inbox.camera_progress.keys()

    def find_head_period(self) -> PeriodLayout | None:
        """Return the first period with frames that is not stored yet, if it is ready to be.

        It waits for no silent camera, and only briefly for one that is behind the others.
        """
        layout = self.find_next_period(self._state.head_start)
        now = self._clock.get_utc_time()
        if layout is None or now + MIN_HEAD_DELAY_SECONDS <= layout.end:
            return None
        newest_time = HALF_BIN_SECONDS + max(
            (progress.last_frame_time for progress in self._inbox.camera_progress.values()),
            default=-math.inf,
        )
        is_overtaken = min(newest_time, now + MIN_HEAD_DELAY_SECONDS) > layout.end
        if not (is_overtaken or now > layout.end):
            return None
        if not self.is_awaiting_frames(layout.camera_ids, layout.end):
            return layout
        if not is_overtaken or self._has_expired(layout):  # An expired period cannot be revised.
            return None
        monotonic_now = self._clock.get_monotonic_time()
        if not layout.end < self._overtaken_until <= newest_time:
            self._overtaken_until = newest_time
            self._head_deadline = monotonic_now + min(
                max(layout.settings.period / 3, MIN_HEAD_DELAY_SECONDS), MAX_HEAD_DELAY_SECONDS
            )
        return layout if monotonic_now >= self._head_deadline else None

    def find_revision(self) -> DuePeriod | None:
        """Return a stored period that has new frames, or that follows one that was revised.

        A group's revision does not overtake a backlog that is still arriving, so each period is
        computed once for each backlog. The group nearest the head goes first.
        """
        if not (cursors := self._get_cursors_unless_at_head()):
            return None
        times = {camera: cursor.computed_until for camera, cursor in cursors.items()}
        for layout, groups in self._find_pending_groups(times):
            camera_ids = [
                camera
                for group in groups
                if any(cursors[camera].final_until < layout.end for camera in group)
                and (self._has_expired(layout) or not self.is_awaiting_frames(group, layout.end))
                for camera in group
            ]
            if camera_ids:
                return DuePeriod(layout, camera_ids)
        return None

    def find_frames_of_final_period(self) -> DuePeriod | None:
        """Return a final period, and the cameras whose frames for it came too late to revise it."""
        for camera, cursor in self._state.cursors.items():
            if cursor.computed_until < cursor.final_until:
                layout = self.find_next_period(cursor.computed_until)
                if (
                    layout
                    and layout.end <= cursor.final_until
                    and not self.is_awaiting_frames([camera], layout.end)
                ):
                    return DuePeriod(layout, [camera])
        return None

    def find_period_to_close(self) -> DuePeriod | None:
        """Return a stored period that no more frames can revise for some groups.

        A period expires early if its frames would fill the disk, and so stop every group's storage.
        """
        if not (cursors := self._get_cursors_unless_at_head()):
            return None
        times = {camera: cursor.final_until for camera, cursor in cursors.items()}
        for layout, groups in self._find_pending_groups(times):
            has_expired = self._has_expired(layout) or self._is_inbox_filling_disk()
            camera_ids = [
                camera
                for group in groups
                if all(
                    cursors[camera].computed_until >= layout.end
                    and (has_expired or self.get_watermark(camera) > layout.end)
                    for camera in group
                )
                for camera in group
            ]
            if camera_ids:
                return DuePeriod(layout, camera_ids)
        return None

    def find_next_period(self, since: int) -> PeriodLayout | None:
        """Return the first period from `since` for which the inbox has frames or results."""
        second = self._inbox.find_next_second(since)
        return None if second is None else self._timeline.get_layout(second)

    def has_pending_revision(self, camera_ids: Collection[str]) -> bool:
        """Return whether stored rows do not yet reflect all of these cameras' frames."""
        head_start = self._state.head_start
        cursors = filter(None, map(self._state.cursors.get, camera_ids))
        cursor_time = min((cursor.computed_until for cursor in cursors), default=head_start)
        second = self._inbox.find_next_second(cursor_time) if cursor_time < head_start else None
        return second is not None and second < head_start

    def get_watermark(self, camera: str) -> float:
        """Return the time before which the camera has no more frames to count."""
        if camera not in self._timeline.current.poses:
            return math.inf
        progress = self._inbox.camera_progress.get(camera)
        return progress.last_frame_time + HALF_BIN_SECONDS if progress else -math.inf

    def is_awaiting_frames(self, camera_ids: Collection[str], end: float) -> bool:
        """Return whether any of the cameras is delivering, and has not yet passed `end`."""
        cutoff_time = self._clock.get_monotonic_time() - DELIVERY_TIMEOUT_SECONDS
        return any(
            self.get_watermark(camera) <= end and self._get_delivery_time(camera) > cutoff_time
            for camera in camera_ids
        )

    def _get_cursors_unless_at_head(self) -> dict[str, CameraCursor]:
        """Return every camera's cursor, or none if all are at the head, as they usually are."""
        if not self._state.has_cursor_behind_head():
            return {}
        return {camera: self._state.get_cursor(camera) for camera in self.list_camera_ids()}

    def _has_expired(self, layout: PeriodLayout) -> bool:
        """Return whether the period's first frames are older than `keep.points_hours`."""
        max_age_seconds = 3600 * self._timeline.current.settings.keep.points_hours
        return self._clock.get_utc_time() > layout.start + max_age_seconds

    def _is_inbox_filling_disk(self) -> bool:
        """Return whether less than `keep.free_mb` is free, and less than the inbox uses."""
        free_bytes = shutil.disk_usage(self._inbox.path.parent).free
        min_free_bytes = 1e6 * self._timeline.current.settings.keep.free_mb
        return free_bytes < min_free_bytes and free_bytes < self._inbox.measure_used_bytes()

    def _find_pending_groups(
        self, times: Mapping[str, int]
    ) -> Iterator[tuple[PeriodLayout, list[Collection[str]]]]:
        """Yield, newest first, each period behind the head that is next for some groups.

        `times` has each camera's position. A camera without a pose is a group by itself.
        """
        head_start = self._state.head_start
        layouts = {t: self.find_next_period(t) for t in set(times.values()) if t < head_start}
        cameras_by_start = defaultdict(set)
        for camera, time in times.items():
            if (layout := layouts.get(time)) and layout.start < head_start:
                cameras_by_start[layout.start].add(camera)
        earlier_cameras = set().union(*cameras_by_start.values())
        for start, cameras in sorted(cameras_by_start.items(), reverse=True):
            earlier_cameras -= cameras
            layout = self._timeline.get_layout(start)
            groups: list[Collection[str]] = [
                group.camera_ids
                for group in layout.groups
                if not cameras.isdisjoint(group.camera_ids)
                and earlier_cameras.isdisjoint(group.camera_ids)
            ]
            yield layout, groups + [[camera] for camera in cameras.difference(layout.camera_ids)]
