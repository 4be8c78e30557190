"""A low-resolution depth model of the static scene, for detecting a rotated or covered camera.

The person detector does not use it. Like the frames, it is never written to disk.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from floorflow_common.array_types import BoolArray, Float64Array, FloatArray
from floorflow_common.jit import jit_kernel
from floorflow_edge.sources.frame import DepthFrame, compute_nonzero_quantile
from floorflow_edge.vision.floor.plane import FloorPlane
from floorflow_edge.vision.floor.plane_fitting import normalize_vectors

TARGET_WIDTH_PIXELS = 80
MAX_COVER_DEPTH_METERS = 0.5  # Anything closer is taken to cover the lens.
PERSON_RADIUS_METERS = 0.6
MIN_TOLERANCE = 0.004  # In 1/m; slightly above a RealSense's noise.
BACKGROUND_CHANGE_UPDATE_COUNT = 100  # A pixel is replaced once it differs for more updates.

MIN_ROTATION_DEGREES = 1.5
# A rotation must improve this many times as many pixels as it worsens, and this fraction net.
MIN_IMPROVEMENT_RATIO = 3.0
MIN_IMPROVED_FRACTION = 0.02
SEARCH_STEPS_DEGREES = (18, 12, 8, 5, 3, 3, 2, 1.2, 0.7, 0.4)
_SEARCH_AXES = np.array(
    [axis for axis in product((-1, 0, 1), repeat=3) if 0 < np.count_nonzero(axis) < 3]
)


class BackgroundModel:
    """The scene's inverse depth without people, at every `stride`-th pixel.

    It starts as the median of `observations`, which are startup frames with their detections.
    """

    def __init__(
        self, floor: FloorPlane, observations: Sequence[tuple[DepthFrame, Float64Array]]
    ) -> None:
        frame = observations[0][0]
        self._floor = floor
        self.stride = max(1, round(frame.depth.shape[1] / TARGET_WIDTH_PIXELS))
        self._intrinsics = frame.intrinsics.scale_for_stride(self.stride)
        v, u = np.indices(self._downsample_depth(frame).shape)
        self._rays = np.stack([u, v, np.ones_like(u)], axis=-1) @ self._intrinsics.inverse_matrix.T

        images = np.array([self.compute_inverse_depth(*pair) for pair in observations])
        self._background = compute_nonzero_quantile(images, 0.5)
        # Only these pixels can indicate a cover, since the others drop out intermittently anyway.
        self._is_reliable = (images > 0).mean(axis=0) > 0.7
        deviations = abs(images - self._background)[(images > 0) & self._is_reliable]
        self._tolerance = max(MIN_TOLERANCE, 2 * float(deviations.mean() if len(deviations) else 0))
        self._change_counts = np.zeros(u.shape, int)

    def compute_inverse_depth(self, frame: DepthFrame, detections: Float64Array) -> Float64Array:
        """Return downsampled inverse depth in 1/m, with 0 for people and for missing depth."""
        depth = self._downsample_depth(frame)
        positions = (self._rays * depth[..., None]) @ self._floor.axes[:2].T
        is_person = is_near_any_person(positions.reshape(-1, 2), detections).reshape(depth.shape)
        return np.divide(1, depth, out=np.zeros(depth.shape), where=(depth > 0) & ~is_person)

    def find_covered_pixels(self, frame: DepthFrame) -> BoolArray:
        """Return a downsampled mask of the reliable pixels whose depth is missing or very small."""
        return self._is_reliable & (self._downsample_depth(frame) < MAX_COVER_DEPTH_METERS)

    def compute_covered_fraction(self, frame: DepthFrame) -> float:
        """Return the fraction of the reliable pixels that are covered in `frame`."""
        return int(self.find_covered_pixels(frame).sum()) / max(1, int(self._is_reliable.sum()))

    def has_camera_rotated(self, inverse_depth: Float64Array) -> bool:
        """Return whether a rotation aligns `inverse_depth` with the background better than none.

        `inverse_depth` is a median of results of `compute_inverse_depth`. A knock rotates a camera
        about itself, so every surface keeps its distance and shifts in the image. People and moved
        furniture fit no rotation of the whole image.
        """
        is_valid = inverse_depth > 0
        points = self._rays[is_valid] / inverse_depth[is_valid][:, None]
        model = self._background, np.array(self._intrinsics), self._tolerance
        rotation = _search_rotation(points[::3].copy(), self._floor.axes, *model)
        angle_degrees = np.degrees(np.arccos(min((np.trace(rotation) - 1) / 2, 1)))
        changes = _score_points(points, rotation, *model) - _score_points(points, np.eye(3), *model)
        improved_count = np.count_nonzero(changes > 0.4)
        worsened_count = np.count_nonzero(changes < -0.4)
        is_significant = improved_count > max(
            MIN_IMPROVEMENT_RATIO * worsened_count,
            worsened_count + MIN_IMPROVED_FRACTION * inverse_depth.size,
        )
        return bool(is_significant and angle_degrees > MIN_ROTATION_DEGREES)

    def update_background(self, inverse_depth: Float64Array) -> None:
        """Fill in the pixels that were occluded, and adopt persistent changes to the scene."""
        is_different = abs(inverse_depth - self._background) > 2 * self._tolerance
        self._change_counts = np.where(
            inverse_depth > 0, (self._change_counts + 1) * is_different, self._change_counts
        )
        is_replaced = (inverse_depth > 0) & (
            (self._change_counts > BACKGROUND_CHANGE_UPDATE_COUNT) | (self._background == 0)
        )
        self._background[is_replaced] = inverse_depth[is_replaced]

    def _downsample_depth(self, frame: DepthFrame) -> FloatArray:
        """Return every `stride`-th pixel's depth in meters."""
        return frame.depth[:: self.stride, :: self.stride] * frame.unit


@jit_kernel
def is_near_any_person(positions: Float64Array, detections: Float64Array) -> BoolArray:
    """Return whether each (x, y) in `positions` is within PERSON_RADIUS_METERS of a detection."""
    is_near = np.zeros(len(positions), np.bool_)
    for detection in detections:
        for i in range(len(positions)):
            dx, dy = positions[i, 0] - detection[0], positions[i, 1] - detection[1]
            is_near[i] |= dx * dx + dy * dy < PERSON_RADIUS_METERS * PERSON_RADIUS_METERS
    return is_near


def _search_rotation(
    points: Float64Array,
    floor_axes: Float64Array,
    background: Float64Array,
    intrinsics: Float64Array,
    tolerance: float,
) -> Float64Array:
    """Return the rotation matrix that best aligns `points` with `background`.

    It is a greedy coarse-to-fine search about the floor's axes and their diagonals, since the
    score has too many local maxima for gradient ascent.
    """
    skews = np.cross(np.eye(3), normalize_vectors(_SEARCH_AXES @ floor_axes)[:, None])
    rotation = np.eye(3)
    for angle in np.radians(SEARCH_STEPS_DEGREES):
        # Rodrigues' formula, with one skew-symmetric matrix per axis.
        steps = np.eye(3) + np.sin(angle) * skews + (1 - np.cos(angle)) * skews @ skews
        trials = [rotation, *steps @ rotation]
        # A large step only gets near the optimum, so it is scored with a larger tolerance.
        step_tolerance = max(tolerance, 0.1 * angle)
        scores = np.array(
            [
                _score_points(points, trial, background, intrinsics, step_tolerance)
                for trial in trials
            ]
        )
        rotation = trials[np.nansum(scores - scores[0], axis=1).argmax()]
    return rotation


@jit_kernel
def _score_points(
    points: Float64Array,
    rotation: Float64Array,
    background: Float64Array,
    intrinsics: Float64Array,
    tolerance: float,
) -> Float64Array:
    """Return how well each rotated point matches `background`, or NaN where that is unknown.

    The score is 1 / (1 + (error / tolerance)**2), where the error is in inverse depth and
    `background` is interpolated bilinearly. `points` has shape (n, 3), in camera coordinates, and
    `intrinsics` is (fx, fy, cx, cy).
    """
    scores = np.zeros(len(points))
    r = rotation  # R in the pinhole projection K R (x, y, z).
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        inverse_z = 1 / (r[2, 0] * x + r[2, 1] * y + r[2, 2] * z)
        u = intrinsics[0] * (r[0, 0] * x + r[0, 1] * y + r[0, 2] * z) * inverse_z + intrinsics[2]
        v = intrinsics[1] * (r[1, 0] * x + r[1, 1] * y + r[1, 2] * z) * inverse_z + intrinsics[3]
        if not (
            inverse_z > 0 and 0 <= u < background.shape[1] - 1 and 0 <= v < background.shape[0] - 1
        ):
            scores[i] = np.nan
            continue
        column, row = int(u), int(v)
        top_left, top_right = background[row, column], background[row, column + 1]
        bottom_left, bottom_right = background[row + 1, column], background[row + 1, column + 1]
        if min(top_left, top_right, bottom_left, bottom_right) == 0:
            scores[i] = np.nan
            continue
        top = top_left + (u - column) * (top_right - top_left)
        bottom = bottom_left + (u - column) * (bottom_right - bottom_left)
        scores[i] = 1 / (1 + ((top + (v - row) * (bottom - top) - inverse_z) / tolerance) ** 2)
    return scores
