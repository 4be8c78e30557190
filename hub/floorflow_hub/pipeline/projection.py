"""Projects camera frames onto the plan with one set of poses, for maps, tracks and calibration."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import shapely

from floorflow_common import protocol
from floorflow_hub.analytics.calibration.trajectories import CameraTrajectories
from floorflow_hub.core.arrays import factorize_keys, find_runs
from floorflow_hub.core.camera_frames import (
    HALF_BIN_SECONDS,
    MAX_FRAME_GAP_SECONDS,
    CameraFrames,
    CameraView,
)
from floorflow_hub.core.detections import (
    Detections,
    compute_tick_indices,
    find_first_frame_per_tick,
    find_group_offsets,
    fuse_detection_rows,
)
from floorflow_hub.core.geometry import Pose, compute_visible_region, transform_to_plan
from floorflow_hub.core.masks import ExclusionMasks
from floorflow_hub.core.observations import Observations, find_nearest_frames
from floorflow_hub.core.settings import Region


class ViewFrames(NamedTuple):
    """The frames that share one camera view, in capture order."""

    view: CameraView
    frames: CameraFrames

    def build_observations(self, pose: Pose, visible_region: shapely.Geometry) -> Observations:
        """Select the frame nearest each whole second, and transform it to plan coordinates."""
        times = self.frames.times
        seconds, rows = find_nearest_frames(
            times, np.diff(times) <= MAX_FRAME_GAP_SECONDS, HALF_BIN_SECONDS
        )
        frames = self.frames[rows]
        return Observations(
            np.repeat(seconds, frames.point_counts),
            transform_to_plan(frames.get_positions(), pose),
            find_runs(seconds, 1) + np.array([0, 1]),  # As half-open ranges.
            visible_region,
        )

    def build_trajectories(self) -> CameraTrajectories:
        """Track the first frame of each tick in camera coordinates, for calibration."""
        frames = self.frames[find_first_frame_per_tick(self.frames.times)]
        return CameraTrajectories.from_frames(
            frames.times,
            frames.point_counts,
            frames.get_positions(),
            protocol.unpack_visibility_mask(self.view.visibility_mask),
        )


class PlanProjector:
    """Applies the camera poses and the site's exclusion masks to frames and views."""

    def __init__(self, masks: Sequence[Region], poses: Mapping[str, Pose]) -> None:
        self.poses = poses
        self.masks = ExclusionMasks(masks)
        self._pose_indices = {camera_id: index for index, camera_id in enumerate(poses)}
        pose_table = np.reshape(list(poses.values()), (-1, 3))
        self._rotations = np.exp(1j * np.radians(pose_table[:, 2] - 90))
        self._translations = pose_table[:, :2] @ [1, 1j]
        # Equal views must give the same object, since `VisibilityCache` is keyed by identity.
        self.get_visible_region = lru_cache(4 * len(poses) + 16)(self._compute_visible_region)

    def project_detections(
        self, frames: CameraFrames, views: Mapping[int, CameraView], interval_seconds: float
    ) -> Detections:
        """Return the detections in plan coordinates, fused so that a person appears once per tick.

        Cameras without a pose are skipped. The masks are applied here too, because frames captured
        before a mask was set may contain masked positions.
        """
        view_indices, first_rows = factorize_keys(frames.view_ids)
        frame_views = [views[view_id] for view_id in frames.view_ids[first_rows].tolist()]
        # Order by camera id: view ids depend on the arrival order, which must not break ties.
        order = sorted(range(len(frame_views)), key=frame_views.__getitem__)
        source_indices = np.array(order, np.int64).argsort()[view_indices]
        pose_indices = [self._pose_indices.get(frame_views[i].camera_id, -1) for i in order]
        frame_poses = np.array(pose_indices, np.int64)[source_indices]
        rows = np.flatnonzero(frame_poses >= 0)
        # Keep each view's first frame in each tick.
        keys = compute_tick_indices(frames.times[rows]) * len(order) + source_indices[rows]
        key_order = keys.argsort(kind="stable")
        rows = rows[key_order[find_group_offsets(keys[key_order])[:-1]]]
        frames = frames[rows]
        point_frames = np.repeat(rows, frames.point_counts)
        point_sources, point_poses = source_indices[point_frames], frame_poses[point_frames]
        # `transform_to_plan` for all the cameras at once, with positions as complex numbers. The
        # two differ in the last bit, which decides the side of a position that is exactly on a cell
        # edge or boundary, so using either for both would change stored maps or counts.
        positions = (
            frames.get_positions().view(complex)[:, 0] * self._rotations[point_poses]
            + self._translations[point_poses]
        )
        times = np.repeat(frames.times, frames.point_counts)
        detections = fuse_detection_rows(
            times, positions[:, None].view(float), point_sources, interval_seconds
        )
        is_unmasked = self.masks.is_unmasked(detections.positions)
        return detections if is_unmasked.all() else detections[is_unmasked]

    def _compute_visible_region(self, view: CameraView) -> shapely.Geometry:
        """Return the part of the plan that is visible in `view` and not masked."""
        region = compute_visible_region(
            protocol.unpack_visibility_mask(view.visibility_mask), self.poses[view.camera_id]
        )
        return self.masks.subtract_from_region(region)
