"""Detection of pose drift: overlapping cameras that no longer agree on people's positions."""

import logging
from collections.abc import Callable, Mapping

import numpy as np
import shapely

from floorflow_hub.core.concurrency import Steps
from floorflow_hub.core.geometry import Pose

from .pairwise_alignment import compute_overlap_mask, refine_alignment
from .pose_graph import MAX_RESIDUAL_METERS, convert_pose_to_transform
from .trajectories import CameraTrajectories

log = logging.getLogger("floorflow.drift")

MIN_OVERLAP_SAMPLE_COUNT = 200
MIN_INLIER_CELL_COUNT = 12  # Distinct grid cells that contain an inlier.
CELLS_PER_METER = 2
MIN_INLIER_FRACTION = 0.35  # Below this, the drift is too large to measure.
MAX_PAIRS_PER_PERIOD = 24
WARNING_FAILURE_COUNT = 2  # Consecutive failures, among the periods with enough data.


class PoseDriftMonitor:
    """Measures the drift of each pair of overlapping cameras, and logs when it persists."""

    def __init__(self) -> None:
        # The latest measurement for each pair. It is infinite if it was too large to measure.
        self.drift_meters: dict[tuple[str, str], float] = {}
        self._failure_counts: dict[tuple[str, str], int] = {}
        self._last_checked_pair = "", ""

    def check_camera_pairs(
        self,
        trajectory_builders: Mapping[str, Callable[[], CameraTrajectories]],
        visible_regions: Mapping[str, shapely.Geometry],
        poses: Mapping[str, Pose],
    ) -> Steps[None]:
        """Measure the drift of up to `MAX_PAIRS_PER_PERIOD` overlapping pairs, round-robin.

        Each mapping is keyed by camera name. Yields after building each camera's trajectories.
        """
        names = sorted(trajectory_builders)
        regions = [visible_regions[name] for name in names]
        overlaps = shapely.STRtree(regions).query(regions, "intersects").T.tolist() if names else []
        pairs = sorted((names[i], names[j]) for i, j in overlaps if i < j)
        pairs.sort(key=lambda pair: pair <= self._last_checked_pair)
        trajectories: dict[str, CameraTrajectories] = {}
        for source, target in pairs[:MAX_PAIRS_PER_PERIOD]:
            for name in {source, target} - trajectories.keys():
                trajectories[name] = trajectory_builders[name]()
                yield
            self._last_checked_pair = source, target
            transform = (
                convert_pose_to_transform(poses[target])
                .compute_inverse()
                .compose_transform(convert_pose_to_transform(poses[source]))
            )
            is_in_overlap = compute_overlap_mask(
                trajectories[source], trajectories[target], transform
            )
            if is_in_overlap.sum() < MIN_OVERLAP_SAMPLE_COUNT:
                continue
            alignment = refine_alignment(trajectories[source], trajectories[target], transform)
            inliers = alignment.source_positions
            if alignment.inlier_fraction < MIN_INLIER_FRACTION:
                self._record_drift((source, target), np.inf)
            elif len(np.unique(np.round(CELLS_PER_METER * inliers))) >= MIN_INLIER_CELL_COUNT:
                distances = abs(transform(inliers) - alignment.transform(inliers))
                self._record_drift((source, target), float(distances.mean()))

    def _record_drift(self, pair: tuple[str, str], drift_meters: float) -> None:
        """Store a measurement, and log when the pair starts or stops failing persistently."""
        previous_count = self._failure_counts.get(pair, 0)
        self.drift_meters[pair] = drift_meters
        self._failure_counts[pair] = previous_count + 1 if drift_meters > MAX_RESIDUAL_METERS else 0
        if self._failure_counts[pair] == WARNING_FAILURE_COUNT:
            amount = (
                "too much to measure" if np.isinf(drift_meters) else f"{100 * drift_meters:.0f} cm"
            )
            log.warning("cameras %s and %s disagree by %s; calibrate again", *pair, amount)
        elif previous_count >= WARNING_FAILURE_COUNT and not self._failure_counts[pair]:
            log.info("cameras %s and %s agree again", *pair)
