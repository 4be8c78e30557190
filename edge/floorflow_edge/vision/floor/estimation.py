"""Automatic estimation of the floor plane from depth frames.

The floor need not be the largest plane. It is the one that could be below an upright camera, has
few points beneath it (unlike a desk), and is parallel or perpendicular to the other planes (unlike
a slope through a crowd or a heap). Passers-by can occlude it in any one frame, so several seconds
of frames are used. A weak estimate, as when a node starts in a crowd, is repeated later.

Planes are vectors p with p @ point = 1, as in `plane_fitting`.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float64Array
from floorflow_common.errors import InputError
from floorflow_edge.failures import CameraError, FailureCategory
from floorflow_edge.settings import MAX_MOUNT_HEIGHT_METERS, MIN_MOUNT_HEIGHT_METERS, MountSettings
from floorflow_edge.sources.frame import DepthFrame

from .plane import TARGET_FOCAL_LENGTH_PIXELS, FloorPlane
from .plane_fitting import DepthSamples, extract_planes, normalize_vectors, sample_depth_frames

STARTUP_SECONDS = 4.0
MAX_STARTUP_FRAME_COUNT = 60

MAX_PLANE_COUNT = 9
MIN_INLIER_COUNT = 40
MAX_NOISE_STD = 0.04  # 1/m
MIN_FIT_SCORE = 0.004
# Fractions of all the samples:
MIN_PLANE_FRACTION = 0.008
MIN_WALL_FRACTION = 0.03
BELOW_FRACTION_SCALE = 0.05  # This much below a plane halves its score. A glossy floor has some.
OBLIQUE_FRACTION_SCALE = 0.15  # This much on oblique planes divides its score by e.
# The score is reduced if less of the support than this is locally planar. Reflections have none.
MIN_PLANAR_FRACTION = 0.3
ANGLE_TOLERANCE_RADIANS = np.radians(8)  # Poor calibration distorts right angles by half of this.

CONFIDENT_FIT_SCORE = 0.3  # A floor with this score is not re-estimated.
WINDOW_FRAME_COUNT = 12
MIN_WINDOW_SECONDS = 4.0
MAX_WINDOW_SECONDS = 600.0
# Hysteresis: a new floor must score this much better, and differ by this angle or this height.
MIN_SCORE_RATIO = 1.5
MIN_ANGLE_CHANGE_DEGREES = 1.5
MIN_HEIGHT_CHANGE_METERS = 0.08


class _ScenePlanes(NamedTuple):
    """A scene's depth samples, and the planes extracted from them."""

    samples: DepthSamples
    planes: Float64Array  # (planes, 3)
    support_fractions: Float64Array  # (planes,), as fractions of all the samples


class FloorReestimator:
    """Re-estimates `floor` while its score is low, over windows that double in duration."""

    def __init__(self, floor: FloorPlane) -> None:
        self.floor = floor
        self._best_score = floor.fit_score
        self._window_seconds = MIN_WINDOW_SECONDS
        self._frames: list[DepthFrame] = []

    def update_estimate(self, frame: DepthFrame) -> bool:
        """Add `frame` to the window if one is due. Return whether `floor` was replaced."""
        interval = self._window_seconds / WINDOW_FRAME_COUNT
        is_due = not self._frames or frame.time - self._frames[-1].time >= interval
        if is_due and self._best_score < CONFIDENT_FIT_SCORE:
            self._frames.append(_downsample_frame(frame))
        if len(self._frames) < WINDOW_FRAME_COUNT:
            return False
        frames, self._frames = self._frames, []
        self._window_seconds = min(2 * self._window_seconds, MAX_WINDOW_SECONDS)
        with suppress(InputError):
            estimate = estimate_floor_plane(frames)
            cosine = estimate.down_vector @ self.floor.down_vector
            if (
                cosine > np.cos(np.radians(MIN_ANGLE_CHANGE_DEGREES))
                and abs(estimate.camera_height - self.floor.camera_height)
                < MIN_HEIGHT_CHANGE_METERS
            ):
                self._best_score = max(self._best_score, estimate.fit_score)
            elif estimate.fit_score > MIN_SCORE_RATIO * self._best_score:
                self.floor = estimate
                self._best_score = estimate.fit_score
                return True
        return False


def read_startup_frames(
    frames: Iterator[DepthFrame],
    min_interval_seconds: float = 0,
    duration_seconds: float = STARTUP_SECONDS,
) -> list[DepthFrame]:
    """Consume `duration_seconds` of `frames`, stopping early at MAX_STARTUP_FRAME_COUNT.

    Frames within `min_interval_seconds` of the last kept frame are dropped, to save memory.
    """
    kept: list[DepthFrame] = []
    for frame in frames:
        if not (
            min_interval_seconds and kept and frame.time - kept[-1].time < min_interval_seconds
        ):
            kept.append(frame)
        if len(kept) == MAX_STARTUP_FRAME_COUNT or frame.time - kept[0].time >= duration_seconds:
            break
    return kept


def resolve_floor_plane(frames: list[DepthFrame], mount: MountSettings | None) -> FloorPlane:
    """Return the plane that `mount` specifies, or else estimate it from `frames`."""
    if mount:
        return FloorPlane.from_mount(mount.height, mount.tilt, mount.roll)
    return estimate_floor_plane(frames)


def estimate_floor_plane(frames: Sequence[DepthFrame]) -> FloorPlane:
    """Estimate the floor from `frames` of one static camera. Raise CameraError if there is none."""
    rng = np.random.default_rng(0)
    samples = sample_depth_frames(frames, rng)
    min_inlier_count = max(MIN_INLIER_COUNT, int(MIN_PLANE_FRACTION * len(samples)))
    extracted = list(islice(extract_planes(samples, min_inlier_count, rng), MAX_PLANE_COUNT))
    if extracted and samples.noise_std < MAX_NOISE_STD:
        scene = _ScenePlanes(samples, *map(np.array, zip(*extracted, strict=True)))
        candidates = [
            *scene.planes,
            *(_search_plane_height(down, samples) for down in _propose_down_vectors(scene)),
        ]
        scored = [_refine_and_score(plane, scene) for plane in candidates if _is_plausible(plane)]
        score, plane = max(scored, key=lambda pair: pair[0], default=(0, np.ones(3)))
        if score >= MIN_FIT_SCORE:
            return FloorPlane(normalize_vectors(plane), float(1 / np.linalg.norm(plane)), score)
    raise CameraError(
        f"no floor is in view; aim the camera down from {MIN_MOUNT_HEIGHT_METERS:g} to "
        f"{MAX_MOUNT_HEIGHT_METERS:g} m, upright, and check that depth is in millimetres, "
        "or give its height and tilt",
        FailureCategory.FLOOR,
    )


def _propose_down_vectors(scene: _ScenePlanes) -> list[Float64Array]:
    """Return plausible vertical directions: plane normals, and intersections of two planes.

    A desk or two walls thus reveal a floor that is visible only between legs and furniture.
    """
    normals = normalize_vectors(scene.planes)
    edges = [np.cross(first, second) for first, second in combinations(normals[:5], 2)]
    edges = [
        normalize_vectors(edge) * np.sign(edge[1] + edge[2])
        for edge in edges
        if np.linalg.norm(edge) > 0.6
    ]
    return [down for down in (*normals, *edges) if _is_plausible_orientation(down)]


def _search_plane_height(down_vector: Float64Array, samples: DepthSamples) -> Float64Array:
    """Return the best plane with the normal `down_vector`, by grid search over camera heights."""
    heights = np.geomspace(MIN_MOUNT_HEIGHT_METERS, MAX_MOUNT_HEIGHT_METERS, 100)
    planes = down_vector / heights[:, None]
    subset = samples[::4]
    return planes[
        (subset.compute_support(planes) * _compute_below_penalty(planes, subset)).argmax()
    ]


def _refine_and_score(candidate: Float64Array, scene: _ScenePlanes) -> tuple[float, Float64Array]:
    """Refine `candidate`, and return its score as a floor and the refined plane.

    The score is its support as a fraction of all the samples, with penalties for a rough surface,
    for samples below it, and for planes that are neither parallel nor perpendicular to it.
    """
    normals = normalize_vectors(scene.planes)
    walls = scene.planes[
        (abs(normals @ normalize_vectors(candidate)) < 0.4)
        & (scene.support_fractions > MIN_WALL_FRACTION)
    ]
    # Otherwise a cross-section through the bottom of the walls could pass for a floor.
    samples = scene.samples.exclude_inliers(walls)
    plane = samples.refine_plane(candidate)
    if not _is_plausible(plane):
        return 0, plane
    angles = np.arccos(abs(normals @ normalize_vectors(plane)).clip(0, 1))
    obliqueness = 1 - np.exp(
        -((np.minimum(angles, np.pi / 2 - angles) / ANGLE_TOLERANCE_RADIANS) ** 2) / 2
    )
    support = max(float(samples.compute_support(plane)), 1)
    planar_support = float(samples.compute_support(plane, unknown_slope_weight=0))
    smoothness = min(planar_support / support / MIN_PLANAR_FRACTION, 1)
    score = support / len(scene.samples) * smoothness * _compute_below_penalty(plane, scene.samples)
    oblique_penalty = np.exp(-(scene.support_fractions @ obliqueness) / OBLIQUE_FRACTION_SCALE)
    return float(score * oblique_penalty), plane


def _compute_below_penalty(
    planes: Float64Array, samples: DepthSamples
) -> Float64Array | np.float64:
    """Return a factor in (0, 1] per plane, which falls with the fraction of `samples` below it."""
    below_fractions = (samples.compute_residuals(planes) > 3).mean(axis=-1)
    return 1 / (1 + (below_fractions / BELOW_FRACTION_SCALE) ** 2)


def _is_plausible(plane: Float64Array) -> bool:
    """Return whether `plane`, as a floor, implies a supported mounting height and orientation."""
    return bool(
        MIN_MOUNT_HEIGHT_METERS < 1 / np.linalg.norm(plane) < MAX_MOUNT_HEIGHT_METERS
    ) and _is_plausible_orientation(normalize_vectors(plane))


def _is_plausible_orientation(down_vector: Float64Array) -> bool:
    """Return whether the camera would be upright and tilted down, or point nearly straight down."""
    x, y, z = down_vector
    is_upright = z > 0.12 and y > 1.2 * abs(x)
    # For a camera tilted 15 degrees down, a wall ahead has y = -0.26.
    is_overhead = z > 0.85 and y > -0.2
    return bool(is_upright or is_overhead)


def _downsample_frame(frame: DepthFrame) -> DepthFrame:
    """Return a copy of `frame`, subsampled to about TARGET_FOCAL_LENGTH_PIXELS."""
    stride = max(1, int(frame.intrinsics.fx / TARGET_FOCAL_LENGTH_PIXELS))
    intrinsics = frame.intrinsics.scale_for_stride(stride)
    return replace(frame, depth=frame.depth[::stride, ::stride].copy(), intrinsics=intrinsics)
