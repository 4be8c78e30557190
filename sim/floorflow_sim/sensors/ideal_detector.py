"""Detections simulated directly from tracks, with misses and position noise but no depth image."""

import numpy as np
import shapely

from floorflow_common.array_types import BoolArray, Float64Array
from floorflow_edge.sources.frame import DepthFrame
from floorflow_edge.vision.monitoring.visibility import compute_frustum_mask
from floorflow_hub.core.detections import Detections
from floorflow_hub.core.geometry import Pose, compute_visible_region, transform_to_camera
from floorflow_hub.core.observations import Observations
from floorflow_sim.rendering.ray_caster import CameraRig
from floorflow_sim.scenarios.social_force import (
    DETECTION_PROBABILITY,
    POSITION_STD_METERS,
    STEPS_PER_SECOND,
    SimulatedTracks,
)


def compute_rig_visible_region(rig: CameraRig) -> shapely.Geometry:
    """Return the region of the plan that the camera covers when nothing occludes it."""
    return compute_visible_region(compute_rig_visibility_mask(rig), get_rig_pose(rig))


def simulate_observations(
    tracks: SimulatedTracks,
    origin_timestamp: int,
    time_range: tuple[int, int],
    visible_region: shapely.Geometry,
) -> Observations:
    """Convert 1 Hz `tracks` to noisy observations that cover `time_range`, with a fixed seed.

    `time_range` and the tracks' times are in seconds from `origin_timestamp` (UTC).
    """
    rng = np.random.default_rng(0)
    is_detected = rng.random(len(tracks.times)) < DETECTION_PROBABILITY
    positions = tracks.positions[is_detected] + rng.normal(
        0, POSITION_STD_METERS, (is_detected.sum(), 2)
    )
    seconds = origin_timestamp + tracks.times[is_detected].astype(np.int64)
    return Observations(
        seconds, positions, origin_timestamp + np.array([time_range]), visible_region
    )


def convert_to_detections(observations: Observations) -> Detections:
    """Convert `observations` to 1 Hz detections, without those before the first observed range."""
    times = observations.seconds.astype(float)
    return Detections(times, times, observations.positions, 1.0)[
        times >= observations.observed_ranges[0, 0]
    ]


def simulate_frame_detections(
    rig: CameraRig, tracks: SimulatedTracks, times: Float64Array, rng: np.random.Generator
) -> list[Float64Array]:
    """Return the positions that the camera detects at each of `times`, in its floor frame.

    `tracks` must be sampled at 5 Hz, and are interpolated linearly. The position noise grows with
    the square of the distance, like a stereo camera's.
    """
    order = np.lexsort((tracks.times, tracks.track_ids))
    is_same_track = np.diff(tracks.track_ids[order]) == 0
    displacements = np.zeros_like(tracks.positions)
    displacements[order[:-1][is_same_track]] = np.diff(tracks.positions[order], axis=0)[
        is_same_track
    ]
    visible_region = compute_rig_visible_region(rig)
    shapely.prepare(visible_region)
    frames = []
    for time in times:
        sample_time = np.floor(time * STEPS_PER_SECOND) / STEPS_PER_SECOND
        rows = slice(*np.searchsorted(tracks.times, [sample_time - 0.01, sample_time + 0.01]))
        positions = (
            tracks.positions[rows] + displacements[rows] * (time - sample_time) * STEPS_PER_SECOND
        )
        is_detected = shapely.contains_xy(visible_region, positions) & (
            rng.random(len(positions)) < DETECTION_PROBABILITY
        )
        local_positions = transform_to_camera(positions[is_detected], get_rig_pose(rig))
        noise_std = POSITION_STD_METERS * (
            0.6 + (local_positions**2).sum(axis=1, keepdims=True) / 36
        )
        frames.append(local_positions + noise_std * rng.standard_normal(local_positions.shape))
    return frames


def get_rig_pose(rig: CameraRig) -> Pose:
    return Pose(rig.x, rig.y, rig.heading)


def compute_rig_visibility_mask(rig: CameraRig) -> BoolArray:
    """Return the visibility mask that the camera's node reports when nothing occludes it."""
    depth = np.zeros(rig.resolution[::-1], np.uint16)  # Only its shape is used.
    return compute_frustum_mask(DepthFrame("", 0, depth, 1, rig.intrinsics), rig.floor_plane)
