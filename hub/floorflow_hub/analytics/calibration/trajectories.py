"""One camera's tracks, resampled to a time grid that is common to all cameras."""

from dataclasses import dataclass

import numpy as np

from floorflow_common.array_types import (
    BoolArray,
    Complex128Array,
    Float64Array,
    Int64Array,
    IntArray,
)
from floorflow_hub.analytics.tracking.tracker import MultiObjectTracker
from floorflow_hub.core.detections import Detections

TICK_RATE_HZ = 4
DISPLACEMENT_WINDOW_SECONDS = 1.0
MAX_INTERPOLATION_GAP_SECONDS = 1.1
MIN_TRACK_DETECTION_COUNT = 3


@dataclass(frozen=True)
class CameraTrajectories:
    """One row for each track and tick, sorted by tick, and where and when the camera observed."""

    ticks: Int64Array  # The time multiplied by `TICK_RATE_HZ`.
    positions: Complex128Array  # x + iy in meters, in the camera's floor frame.
    displacements: Complex128Array  # Over the window centered on the tick, or 0 if unknown.
    track_ids: Float64Array
    visibility_mask: BoolArray  # The protocol's mask, unpacked.
    observed_times: Int64Array  # The frame times, rounded to whole seconds.

    @classmethod
    def from_frames(
        cls,
        frame_times: Float64Array,
        detection_counts: IntArray,
        positions: Float64Array,
        visibility_mask: BoolArray,
    ) -> CameraTrajectories:
        """Link detections into tracks, and resample those, since cameras are not synchronized.

        `positions`, shape (n, 2), has `detection_counts[i]` consecutive rows for frame i.
        """
        detections = Detections.from_frames(frame_times, detection_counts, positions)
        linked_ids = MultiObjectTracker().link_detections(detections)
        order = np.argsort(linked_ids, kind="stable")
        tracks = [np.empty((4, 0), complex)]
        for rows in np.split(order, np.flatnonzero(np.diff(linked_ids[order])) + 1):
            if len(rows) >= MIN_TRACK_DETECTION_COUNT:
                track_positions = positions[rows] @ np.array([1, 1j])
                tracks.append(_resample_track(detections.times[rows], track_positions, len(tracks)))
        ticks, resampled_positions, displacements, track_ids = np.hstack(tracks)
        trajectories = cls(
            ticks.real.astype(np.int64),
            resampled_positions,
            displacements,
            track_ids.real,
            visibility_mask,
            np.unique(np.rint(frame_times).astype(np.int64)),
        )
        return trajectories[np.argsort(trajectories.ticks, kind="stable")]

    def __getitem__(self, rows: Int64Array | BoolArray) -> CameraTrajectories:
        return CameraTrajectories(
            self.ticks[rows],
            self.positions[rows],
            self.displacements[rows],
            self.track_ids[rows],
            self.visibility_mask,
            self.observed_times,
        )

    def sample_rows(self, max_count: int, rng: np.random.Generator) -> CameraTrajectories:
        """Return up to `max_count` rows, sampled without replacement, in their original order."""
        return self[np.sort(rng.permutation(len(self.ticks))[:max_count])]

    def is_observed_at(self, ticks: Int64Array) -> BoolArray:
        """Return whether the camera has a frame in the whole second nearest to each tick."""
        return np.isin(np.rint(ticks / TICK_RATE_HZ), self.observed_times)


def _resample_track(
    times: Float64Array, positions: Complex128Array, track_id: int
) -> Complex128Array:
    """Interpolate one track linearly at the ticks, except within long gaps.

    Returns shape (4, n): the ticks, positions, displacements and `track_id`.
    """
    ticks = np.arange(np.ceil(times[0] * TICK_RATE_HZ), times[-1] * TICK_RATE_HZ)
    gap_indices = (np.searchsorted(times, ticks / TICK_RATE_HZ) - 1).clip(0, len(times) - 2)
    ticks = ticks[np.diff(times)[gap_indices] <= MAX_INTERPOLATION_GAP_SECONDS]
    earlier, current, later = (
        np.interp(ticks / TICK_RATE_HZ + offset, times, positions, np.nan, np.nan)
        for offset in (-DISPLACEMENT_WINDOW_SECONDS / 2, 0, DISPLACEMENT_WINDOW_SECONDS / 2)
    )
    return np.array(
        [ticks, current, np.nan_to_num(later - earlier), np.full(len(ticks), track_id)]
    )[:, ~np.isnan(current)]
