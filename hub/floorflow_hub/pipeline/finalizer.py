"""Stores each period, revises it when late frames arrive, and deletes its frames once it is final.

floorflow.db is written before inbox.db, and writing it is idempotent, so a crash loses nothing.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
from sqlite_utils import Database

from floorflow_common.system import trim_heap
from floorflow_hub.analytics.behaviour.observer import TrackWindow
from floorflow_hub.analytics.calibration.drift import PoseDriftMonitor
from floorflow_hub.core.camera_frames import HALF_BIN_SECONDS
from floorflow_hub.core.clock import Clock
from floorflow_hub.core.concurrency import Steps
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage.counts import save_flow_metrics
from floorflow_hub.storage.gaps import ALL_CAMERAS, CameraGap, save_gaps
from floorflow_hub.storage.inbox import Inbox, round_to_second
from floorflow_hub.storage.periods import (
    DataOrigin,
    find_first_camera_period,
    find_last_camera_period_end,
    replace_period,
    save_periods,
)
from floorflow_hub.storage.revision_state import CameraCursor, Head
from floorflow_hub.storage.revisions import save_revisions

from .behaviour_training import SiteTrainer
from .camera_groups import CameraGroup, merge_group_tracks
from .group_results import (
    GroupCounts,
    GroupMaps,
    PartialResult,
    compute_group_counts,
    compute_group_maps,
    sum_area_parts,
)
from .period_scheduler import PeriodScheduler
from .revised_rows import describe_revised_area, describe_revised_metrics
from .settings_timeline import PeriodLayout, SettingsTimeline

log = logging.getLogger("floorflow.hub")


class _GroupResult(NamedTuple):
    """What was computed for one group in one period."""

    group: CameraGroup
    maps: GroupMaps
    counts: GroupCounts | None


class PeriodFinalizer:
    """Does the work that its scheduler finds, in short steps that the main loop drives."""

    def __init__(
        self,
        settings: SiteSettings,
        inbox: Inbox,
        database: Database,
        timeline: SettingsTimeline,
        scheduler: PeriodScheduler,
        origin: DataOrigin,
        clock: Clock,
    ) -> None:
        self._inbox = inbox
        self._state = inbox.revision_state
        self._database = database
        self._timeline = timeline
        self._scheduler = scheduler
        self._origin = origin
        self._clock = clock
        self.trainer = SiteTrainer(database, settings)
        self._trained_until = dict.fromkeys(settings.area_names, self._state.head_start)
        self.drift_monitor = PoseDriftMonitor()
        self.stored_period_count = 0  # Revisions included.
        self._current_task: Steps[None] | None = None

    def run_step(self) -> bool:
        """Run one step, and return whether there was any work. A task that raises is restarted."""
        task, self._current_task = self._current_task, None
        if not (task := task or self._find_task()):
            return False
        if next(task, self) is not self:  # `self` is the end-of-iteration sentinel.
            self._current_task = task
        else:
            trim_heap()  # Pattern analysis runs next, and needs the memory.
        return True

    def _find_task(self) -> Steps[None] | None:
        """Return the most urgent work: deleting positions, then new periods, then late frames."""
        if self._inbox.has_pending_deletion():
            return self._inbox.resume_deletion()
        self._reset_head_if_clock_stepped_back()
        if due := self._scheduler.find_period_to_close():
            return self._close_period(*due)
        if layout := self._scheduler.find_head_period():
            return self._store_period(layout, layout.camera_ids)
        if due := self._scheduler.find_frames_of_final_period():
            return self._merge_into_final_period(*due)
        if due := self._scheduler.find_revision():
            return self._store_period(*due)
        return None

    def _store_period(self, layout: PeriodLayout, camera_ids: Collection[str]) -> Steps[None]:
        """Compute and store the period for the groups of `camera_ids`, and then learn from it."""
        self._inbox.first_new_seconds.clear()
        is_at_head = layout.start >= self._state.head_start
        stored_results = {
            group_ids: msgspec.msgpack.decode(encoded, type=PartialResult)
            for group_ids, encoded in self._state.load_partial_results(layout.start).items()
        }
        results = []
        for group in layout.groups:
            if group.camera_ids[0] in camera_ids or group.camera_ids not in stored_results:
                maps = yield from compute_group_maps(self._inbox, layout, group, group.camera_ids)
                counts = yield from compute_group_counts(self._inbox, layout, group, maps)
                results.append(_GroupResult(group, maps, counts))
        head = self._state.head or Head(0, find_last_camera_period_end(self._database))
        is_protected = (
            layout.start < head.protected_until
            and not stored_results
            and layout.aligned_start
            == find_first_camera_period(
                self._database, layout.settings.period, layout.aligned_start
            )
        )
        gaps = self._inbox.load_gaps()
        with self._database.atomic():
            if is_protected:
                self._merge_maps(layout, [(r.group, r.maps.partial_result) for r in results])
            else:
                self._save_rows(layout, results, stored_results, is_revision=not is_at_head)
            save_gaps(self._database, [gap for _, gap in gaps])
        with self._inbox.update_revision_state() as state:
            for group, maps, counts in results:
                if not is_protected:
                    encoded = msgspec.msgpack.encode(maps.partial_result)
                    state.save_partial_result(group.camera_ids, layout.start, encoded)
                if counts:
                    state.save_checkpoint(group.camera_ids, layout.end, counts.checkpoint)
            if is_at_head:
                self._advance_head(head, layout)
            else:
                self._advance_cursors(camera_ids, layout.end)
            if gaps:
                self._inbox.delete_gaps(gaps[-1][0])
        self.stored_period_count += 1
        yield
        if not is_protected:
            yield from self._train_areas(layout, results)
        if is_at_head:
            yield from self._check_pose_drift(layout, results)

    def _save_rows(
        self,
        layout: PeriodLayout,
        results: Sequence[_GroupResult],
        stored_results: Mapping[tuple[str, ...], PartialResult],
        *,
        is_revision: bool,
    ) -> None:
        """Store the groups' counts and their areas' maps, and record what a revision changes."""
        length_seconds = layout.end - layout.start
        all_metrics = [result.counts.metrics for result in results if result.counts]
        save_flow_metrics(self._database, length_seconds, all_metrics, entities=layout.entities)
        revised_rows = []
        latest_results = dict(stored_results)
        for group, maps, counts in results:
            latest_results[group.camera_ids] = maps.partial_result
            if counts and is_revision:
                revised_rows += describe_revised_metrics(
                    counts.metrics,
                    length_seconds,
                    maps.partial_result,
                    stored_results.get(group.camera_ids),
                )
        group_results = [(group, latest_results[group.camera_ids]) for group in layout.groups]
        for area_name in dict.fromkeys(name for r in results for name in r.group.area_names):
            period = sum_area_parts(layout, area_name, group_results)
            if (
                period
                and replace_period(self._database, layout.settings, period, self._origin)
                and is_revision
            ):
                revised_rows.append(describe_revised_area(period))
        save_revisions(self._database, revised_rows, self._clock.get_utc_time())

    def _merge_maps(
        self, layout: PeriodLayout, results: Sequence[tuple[CameraGroup, PartialResult]]
    ) -> None:
        """Fill the cells that the period's stored maps lack. No count changes."""
        periods = [sum_area_parts(layout, name, results) for name in layout.settings.area_names]
        save_periods(self._database, layout.settings, filter(None, periods), self._origin)

    def _advance_head(self, head: Head, layout: PeriodLayout) -> None:
        """Move the head past the period, with the cursor of each camera that has no revision."""
        cursors = {c: self._state.get_cursor(c) for c in self._scheduler.list_camera_ids()}
        self._advance_cursors(
            [camera for camera in cursors if not self._scheduler.has_pending_revision([camera])],
            layout.end,
        )
        self._state.save_head(head._replace(start=layout.end))

    def _advance_cursors(self, camera_ids: Collection[str], end: int) -> None:
        """Mark the cameras as computed until `end`, or until a frame that arrived meanwhile."""
        self._state.save_cursors(
            {
                camera: self._state.get_cursor(camera)._replace(
                    computed_until=min(end, self._inbox.first_new_seconds.get(camera, end))
                )
                for camera in camera_ids
            }
        )

    def _close_period(self, layout: PeriodLayout, camera_ids: Collection[str]) -> Steps[None]:
        """Make the period final for these cameras, and delete what only its revision needed."""
        with self._inbox.update_revision_state() as state:
            state.save_cursors(
                {
                    camera: CameraCursor(max(cursor.final_until, layout.end), cursor.computed_until)
                    for camera in camera_ids
                    for cursor in [state.get_cursor(camera)]
                }
            )
            final_times = {
                camera: state.get_cursor(camera).final_until
                for camera in self._scheduler.list_camera_ids()
            }
            state.delete_final_state(final_times)
            self._inbox.schedule_deletion(
                self._inbox.make_frame_range(layout.start, layout.end, camera_ids)
            )
        self._timeline.delete_versions_before(min(final_times.values(), default=layout.end))
        yield from self._inbox.resume_deletion()

    def _merge_into_final_period(
        self, layout: PeriodLayout, camera_ids: Collection[str]
    ) -> Steps[None]:
        """Add frames that came after the allowed lateness to the maps, and record them as gaps."""
        self._inbox.first_new_seconds.clear()
        frame_range = self._inbox.make_frame_range(layout.start, layout.end, camera_ids)
        site = CameraGroup(tuple(layout.camera_ids), layout.settings, layout.settings.area_names)
        placed_ids = set(camera_ids).intersection(site.camera_ids)
        maps = yield from compute_group_maps(self._inbox, layout, site, placed_ids)
        for part in filter(None, maps.partial_result.area_parts):
            part.arrival_count = None
        gaps = [
            CameraGap(view.camera_id, frames.times[0], frames.times[-1], "late")
            for view, frames in maps.view_frames
            if frames
        ]
        with self._database.atomic():
            self._merge_maps(layout, [(site, maps.partial_result)])
            save_gaps(self._database, gaps)
        with self._inbox.update_revision_state():
            self._advance_cursors(camera_ids, layout.end)
            self._inbox.schedule_deletion(frame_range)
        self.stored_period_count += bool(gaps)
        yield from self._inbox.resume_deletion()

    def _reset_head_if_clock_stepped_back(self) -> None:
        """If the head is in the future and frames of the present exist, start again from those.

        The rows that are already stored are kept, even if their times recur.
        """
        head_start = self._state.head_start
        period_seconds = self._timeline.current.settings.period
        future_start = round_to_second(self._clock.get_utc_time()) + period_seconds
        if head_start <= future_start:
            return
        first_second = self._inbox.find_earliest_second()
        if first_second is None or first_second > future_start:
            return
        stored_start = find_first_camera_period(
            self._database, period_seconds, first_second // period_seconds * period_seconds
        )
        if stored_start is not None and stored_start < head_start:
            log.error(
                "the clock has stepped back; stored periods from %d to %d (Unix time) are kept",
                stored_start,
                head_start,
            )
            gap = CameraGap(ALL_CAMERAS, stored_start, head_start, "clock stepped back")
            with self._database.atomic():
                save_gaps(self._database, [gap])
        self._timeline.reset_versions()
        camera_ids = self._scheduler.list_camera_ids()
        with self._inbox.update_revision_state() as state:
            state.clear_progress()
            self._inbox.schedule_deletion(
                self._inbox.make_frame_range(future_start, head_start, camera_ids)
            )
        self._trained_until = dict.fromkeys(self._trained_until, 0)

    def _train_areas(self, layout: PeriodLayout, results: Sequence[_GroupResult]) -> Steps[None]:
        """Train the behaviour model of each area for which the period is the next in time.

        A model cannot be revised, so an area within one group waits for that group's backlog.
        """
        computed_ids = {result.group.camera_ids for result in results}
        counted_ids = {result.group.camera_ids for result in results if result.counts}
        area_names = []
        for area_name, trained_until in self._trained_until.items():
            group_ids = [g.camera_ids for g in layout.groups if area_name in g.area_names]
            if (
                layout.start >= trained_until
                and computed_ids.issuperset(group_ids)
                and counted_ids.intersection(group_ids)
                and not (len(group_ids) == 1 and self._has_backlog(group_ids[0], layout))
            ):
                area_names.append(area_name)
        self._trained_until |= dict.fromkeys(area_names, layout.end)
        for area_name in area_names:
            area_results = [result for result in results if area_name in result.group.area_names]
            if window := _build_track_window(layout, area_results):
                yield from self.trainer.train_on_period(window, [area_name])

    def _has_backlog(self, camera_ids: Collection[str], layout: PeriodLayout) -> bool:
        """Return whether the group is about to compute the period again."""
        return self._scheduler.is_awaiting_frames(camera_ids, layout.end) or any(
            self._state.get_cursor(camera).computed_until < layout.end for camera in camera_ids
        )

    def _check_pose_drift(
        self, layout: PeriodLayout, results: Sequence[_GroupResult]
    ) -> Steps[None]:
        """Compare overlapping cameras, unless the poses changed during the period."""
        projector = layout.projectors[-1]
        if any(other.poses != projector.poses for other in layout.projectors):
            return
        # Sorted so that each camera's view with the most frames overwrites its other views.
        entries = sorted(
            (entry for result in results for entry in result.maps.view_frames),
            key=lambda entry: len(entry.frames),
        )
        yield from self.drift_monitor.check_camera_pairs(
            {entry.view.camera_id: entry.build_trajectories for entry in entries},
            {entry.view.camera_id: projector.get_visible_region(entry.view) for entry in entries},
            projector.poses,
        )


def _build_track_window(
    layout: PeriodLayout, results: Sequence[_GroupResult]
) -> TrackWindow | None:
    """Return the tracks of those `results` whose frames are trackable, or None if none are."""
    tracks_by_group = {
        group.camera_ids: counts.tracks for group, _, counts in results if counts is not None
    }
    group_tracks = [tracks_by_group.get(group.camera_ids) for group in layout.groups]
    if all(tracks is None for tracks in group_tracks):
        return None
    return TrackWindow(
        merge_group_tracks(group_tracks),
        [
            source
            for result in results
            if not result.counts or result.counts.tracks is not None
            for source in result.maps.sources
        ],
        layout.start,
        layout.end - layout.start,
        layout.end - HALF_BIN_SECONDS,
    )
