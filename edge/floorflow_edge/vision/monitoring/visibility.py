"""A camera's visible floor region: where a standing adult's head is in view and not occluded."""

import numpy as np

from floorflow_common.array_types import BoolArray, Float64Array
from floorflow_common.protocol import VIEW_CELL_CENTERS, VIEW_CELL_METERS
from floorflow_edge.failures import CameraError, FailureCategory
from floorflow_edge.sources.frame import MIN_DEPTH_METERS, DepthFrame
from floorflow_edge.vision.floor.plane import HEAD_HEIGHT_METERS, MAX_RANGE_METERS, FloorPlane

from .background_model import BackgroundModel, is_near_any_person

SHOULDER_HEIGHT_METERS = 1.35
PERSON_HEIGHT_METERS = 1.7
OCCLUSION_MARGIN_METERS = 0.25  # A surface must be this much closer than a head to occlude it.
AVERAGING_OBSERVATION_COUNT = 30  # The time constant of the exponential moving average.
# Hysteresis thresholds on a cell's fraction of clear observations. They are low, so that a crowd
# does not hide the floor that it stands on, and far apart, so that the mask rarely changes.
HIDE_THRESHOLD = 0.1
SHOW_THRESHOLD = 0.4
MIN_CHANGE_SQUARE_METERS = 0.5


def compute_frustum_mask(frame: DepthFrame, floor: FloorPlane) -> BoolArray:
    """Return which of VIEW_CELL_CENTERS are in range, with head and shoulders inside the image."""
    mask = np.linalg.norm(VIEW_CELL_CENTERS, axis=-1) <= MAX_RANGE_METERS
    row_count, column_count = frame.depth.shape
    for height in (SHOULDER_HEIGHT_METERS, PERSON_HEIGHT_METERS):
        u, v, depth = _project_to_image(frame, floor, VIEW_CELL_CENTERS, height)
        mask &= (
            (depth > MIN_DEPTH_METERS) & (u >= 0) & (u < column_count) & (v >= 0) & (v < row_count)
        )
    return mask


class VisibilityMap:
    """Tracks how often the line of sight to a head is clear, for each cell in the frustum.

    `visibility_mask` has one element for each of VIEW_CELL_CENTERS.
    """

    def __init__(self, frame: DepthFrame, floor: FloorPlane) -> None:
        self._frustum_mask = compute_frustum_mask(frame, floor)
        if not self._frustum_mask.any():
            raise CameraError(
                "no standing person would be in view; mount the camera higher",
                FailureCategory.FLOOR,
            )
        self._positions = VIEW_CELL_CENTERS[self._frustum_mask]
        u, v, self._head_depths = _project_to_image(
            frame, floor, self._positions, HEAD_HEIGHT_METERS
        )
        self._head_pixels = v.astype(int), u.astype(int)
        self._clear_fractions = np.ones(len(u))
        self._observation_counts = np.zeros(len(u))
        self._is_visible = np.ones(len(u), bool)
        self.visibility_mask = np.zeros_like(self._frustum_mask)

    def add_observation(
        self, frame: DepthFrame, detections: Float64Array, background: BackgroundModel
    ) -> None:
        """Update each cell's moving average, except where the occluder is a detected person."""
        depths = frame.depth[self._head_pixels] * frame.unit
        is_occluded = (depths > 0) & (depths < self._head_depths - OCCLUSION_MARGIN_METERS)
        # A missing depth counts as free space, up to the largest depth that the camera measures.
        max_depth = np.quantile(frame.depth[::8, ::8], 0.998) * frame.unit
        rows, columns = (indices // background.stride for indices in self._head_pixels)
        is_unmeasurable = background.find_covered_pixels(frame)[rows, columns] | (
            self._head_depths > max_depth + OCCLUSION_MARGIN_METERS
        )
        surface_positions = self._positions * (depths / self._head_depths)[:, None]
        is_informative = ~(is_occluded & is_near_any_person(surface_positions, detections))
        self._observation_counts += is_informative
        is_clear = ~(is_occluded | is_unmeasurable)
        self._clear_fractions += (
            is_informative
            * (is_clear - self._clear_fractions)
            / self._observation_counts.clip(1, AVERAGING_OBSERVATION_COUNT)
        )

    def update_mask(self) -> None:
        """Replace `visibility_mask` if it is empty, or if over MIN_CHANGE_SQUARE_METERS changed."""
        self._is_visible = self._clear_fractions > np.where(
            self._is_visible & self.visibility_mask.any(), HIDE_THRESHOLD, SHOW_THRESHOLD
        )
        changed_area = (
            np.count_nonzero(self._is_visible != self.visibility_mask[self._frustum_mask])
            * VIEW_CELL_METERS**2
        )
        if changed_area > MIN_CHANGE_SQUARE_METERS or not self.visibility_mask.any():
            self.visibility_mask = np.zeros_like(self._frustum_mask)
            self.visibility_mask[self._frustum_mask] = self._is_visible


def _project_to_image(
    frame: DepthFrame, floor: FloorPlane, positions: Float64Array, height: float
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return (u, v, depth) of the points `height` meters above `positions`, shape (..., 2)."""
    fx, fy, cx, cy = frame.intrinsics
    points = positions @ floor.axes[:2] + (height - floor.camera_height) * floor.axes[2]
    depth = np.maximum(points[..., 2], 1e-6)
    return fx * points[..., 0] / depth + cx, fy * points[..., 1] / depth + cy, depth
