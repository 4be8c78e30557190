"""The settings and poses in force at each time, so that late frames are processed as timely ones.

An edit applies from the start of the period in which it is made, and a new pose from the second.
"""

import logging
from bisect import bisect_right
from functools import cache
from typing import NamedTuple

import msgspec
from sqlite_utils import Database

from floorflow_hub.core.entities import Entity
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.settings import HubSettings, SiteSettings
from floorflow_hub.storage.earlier_settings import translate_earlier_settings
from floorflow_hub.storage.entities import load_entities
from floorflow_hub.storage.inbox import Inbox, round_to_second

from .camera_groups import CameraGroup, find_camera_groups
from .projection import PlanProjector

log = logging.getLogger("floorflow.hub")


class SettingsVersion(msgspec.Struct, frozen=True):
    """The settings and poses that one edit left."""

    start: int  # Of the first period that uses `settings`.
    edit_time: int  # The first second that uses `poses`.
    settings: SiteSettings
    poses: dict[str, Pose]
    entities: list[Entity]  # Those of `settings` and `poses`, by which they follow a rename.


class PeriodLayout(NamedTuple):
    """One period's bounds, and everything but the frames that determines its results.

    The first period after a change of `settings.period` is short, so that the next is aligned.
    """

    start: int
    end: int
    settings: SiteSettings
    entities: list[Entity]
    groups: list[CameraGroup]
    projectors: list[PlanProjector]  # One for each set of poses in the period.
    pose_change_times: list[int]  # When each projector but the first begins.

    @property
    def aligned_start(self) -> int:
        """The start of the period's occupancy maps, which all have one length in a series."""
        return self.start // self.settings.period * self.settings.period

    @property
    def camera_ids(self) -> list[str]:
        """The cameras that had a pose at any time in the period."""
        return list(self.projectors[0].poses)

    def get_projector(self, second: int) -> PlanProjector:
        return self.projectors[bisect_right(self.pose_change_times, second)]


class SettingsTimeline:
    """The versions of the settings since the oldest period that can be revised."""

    def __init__(
        self,
        inbox: Inbox,
        database: Database,
        settings: SiteSettings,
        poses: dict[str, Pose],
        now: float,
    ) -> None:
        """Load the stored versions, and store another if `settings` or `poses` have changed."""
        self._inbox = inbox
        self._build_stages = cache(self._build_uncached_stages)
        settings = msgspec.structs.replace(
            settings.strip_feeds_and_alerts(), hub=HubSettings(), node=()
        )
        start = inbox.revision_state.head_start
        entities = [entity for entity in load_entities(database) if not entity.removed]
        self._versions = [
            SettingsVersion(
                version.start,
                version.edit_time,
                *translate_earlier_settings(
                    database, version.settings, version.poses, version.entities
                ),
            )
            for version in (self._load_versions() if inbox.camera_progress else [])
        ]
        if not self._versions:
            self._save_versions([SettingsVersion(start, start, settings, poses, entities)])
        elif (self.current.settings, self.current.poses) != (settings, poses):
            edit_time = max(round_to_second(now), start, self.current.edit_time)
            start = self._find_period_bounds(edit_time)[1]
            self._save_versions(
                [*self._versions, SettingsVersion(start, edit_time, settings, poses, entities)]
            )

    @property
    def current(self) -> SettingsVersion:
        return self._versions[-1]

    def get_layout(self, second: int) -> PeriodLayout:
        """Return the layout of the period that contains `second`."""
        index, start, end = self._find_period_bounds(second)
        first, last = (
            max(bisect_right(self._versions, time, key=lambda version: version.edit_time) - 1, 0)
            for time in (start, end - 1)
        )
        return PeriodLayout(
            start,
            end,
            self._versions[index].settings,
            self._versions[index].entities,
            *self._build_stages(index, first, last),
            [version.edit_time for version in self._versions[first + 1 : last + 1]],
        )

    def get_current_layout(self, second: int) -> PeriodLayout:
        """Like `get_layout`, but with the current settings even if the clock has stepped back."""
        if second >= self.current.start:
            return self.get_layout(second)
        _, start, end = self._find_period_bounds(second)
        index = len(self._versions) - 1
        stages = self._build_stages(index, index, index)
        return PeriodLayout(start, end, self.current.settings, self.current.entities, *stages, [])

    def list_camera_ids(self) -> set[str]:
        """Return the cameras that have a pose in any version."""
        return {camera_id for version in self._versions for camera_id in version.poses}

    def delete_versions_before(self, second: int) -> None:
        """Delete the versions that no period from `second` on uses. The current one is kept."""
        start = self._find_period_bounds(second)[1]
        count = bisect_right(self._versions, start, key=lambda version: version.edit_time) - 1
        if count > 0:
            self._save_versions(self._versions[count:])

    def reset_versions(self) -> None:
        """Make the current version apply to all times."""
        self._save_versions([msgspec.structs.replace(self.current, start=0, edit_time=0)])

    def _find_period_bounds(self, second: int) -> tuple[int, int, int]:
        """Return the version index, the start and the end of the period that contains `second`."""
        next_index = bisect_right(self._versions, second, key=lambda version: version.start)
        index = max(next_index - 1, 0)
        version = self._versions[index]
        start = second // version.settings.period * version.settings.period
        end = start + version.settings.period
        if next_index < len(self._versions):
            end = min(end, self._versions[next_index].start)
        return index, max(start, version.start) if next_index else start, end

    def _build_uncached_stages(
        self, index: int, first: int, last: int
    ) -> tuple[list[CameraGroup], list[PlanProjector]]:
        """Return the groups and projectors of version `index`, with the poses of `first` to `last`.

        A camera that is placed or removed during the period has its pose for all of it. The current
        masks apply as well, since a mask protects people whenever their frames were captured.
        """
        settings = self._versions[index].settings
        pose_sets = [version.poses for version in self._versions[first : last + 1]]
        earliest_poses = {c: pose for poses in reversed(pose_sets) for c, pose in poses.items()}
        masks = list(dict.fromkeys((*settings.mask, *self.current.settings.mask)))
        distinct_poses = dict.fromkeys(item for poses in pose_sets for item in poses.items())
        return (
            find_camera_groups(settings, list(distinct_poses)),
            [PlanProjector(masks, earliest_poses | poses) for poses in pose_sets],
        )

    def _load_versions(self) -> list[SettingsVersion]:
        """Return the stored versions, or none if this release cannot decode them."""
        encoded = self._inbox.revision_state.load_settings_versions()
        try:
            return msgspec.json.decode(encoded or b"[]", type=list[SettingsVersion])
        except msgspec.DecodeError as error:
            log.error("cannot decode the settings in inbox.db (%s); the current ones apply", error)
            return []

    def _save_versions(self, versions: list[SettingsVersion]) -> None:
        """Store and adopt `versions`. Skipping an unchanged row lets a hub start on a full disk."""
        encoded = msgspec.json.encode(versions)
        if encoded != self._inbox.revision_state.load_settings_versions():
            with self._inbox.update_revision_state() as state:
                state.save_settings_versions(encoded)
        # Decoded, so that the values have the same types as after a restart.
        self._versions = msgspec.json.decode(encoded, type=list[SettingsVersion])
        self._build_stages.cache_clear()
