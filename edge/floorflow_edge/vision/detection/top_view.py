"""Orthographic projection of a depth frame onto a metric floor grid with height slices.

This grid is every model's input. docs/reference/detector.md specifies it for custom models.
"""

import numpy as np

from floorflow_common.array_types import Float32Array, Float64Array, UInt16Array
from floorflow_common.jit import jit_kernel
from floorflow_edge.failures import CameraError, FailureCategory
from floorflow_edge.sources.frame import DepthFrame
from floorflow_edge.vision.floor.plane import (
    HEAD_HEIGHT_METERS,
    MAX_RANGE_METERS,
    TARGET_FOCAL_LENGTH_PIXELS,
    FloorPlane,
)

CELL_METERS = 0.0625
BLOCK_SIDE_CELLS = 4  # The grid's sides are multiples of this.
MARGIN_METERS = 0.5  # Around the positions where a head can be visible, for the rest of the body.

# Slices are denser at head and shoulder height. The first one lies above the floor's noise.
LOWER_SLICE_STEP_METERS = 0.3
SLICE_BREAKPOINT_METERS = 0.85
UPPER_SLICE_STEP_METERS = 0.14
SLICE_HEIGHTS_METERS = np.r_[
    SLICE_BREAKPOINT_METERS - LOWER_SLICE_STEP_METERS,
    SLICE_BREAKPOINT_METERS + UPPER_SLICE_STEP_METERS * np.arange(11),
]
SLICE_COUNT = len(SLICE_HEIGHTS_METERS)
HEIGHT_CHANNEL, HEADROOM_CHANNEL, RAY_X_CHANNEL, RAY_Y_CHANNEL = range(SLICE_COUNT, SLICE_COUNT + 4)
CHANNEL_COUNT = RAY_Y_CHANNEL + 1
MAX_HEIGHT_METERS = 2.15  # HEIGHT_CHANNEL omits higher points, so a low ceiling hides no head.
SATURATION_AREA_SQUARE_METERS = 0.008  # The surface area at which a voxel's value reaches 1.


class TopViewProjector:
    """The grid for one camera's intrinsics and pose. It covers only the floor in view.

    `origin` is the (x, y) of the grid's corner, in meters in the camera's floor frame.
    """

    def __init__(self, frame: DepthFrame, floor: FloorPlane) -> None:
        self._floor = floor
        self._frame_format = frame.intrinsics, frame.depth.shape, frame.unit
        axis = np.arange(-MAX_RANGE_METERS, MAX_RANGE_METERS + 0.01, BLOCK_SIDE_CELLS * CELL_METERS)
        positions = np.stack(np.meshgrid(axis, axis), axis=-1)
        positions = positions[
            (floor.compute_headroom(frame, positions) > 1)
            & (np.hypot(*positions.T).T <= MAX_RANGE_METERS)
        ]
        if not len(positions):
            raise CameraError(
                "nobody's head would be in view; mount the camera higher", FailureCategory.FLOOR
            )
        self.origin = positions.min(axis=0) - MARGIN_METERS
        column_count, row_count = np.rint(
            (np.ptp(positions, axis=0) + 2 * MARGIN_METERS) / CELL_METERS
        ).astype(int)
        self._grid = np.zeros((CHANNEL_COUNT, row_count, column_count), np.float32)

        centers = self.convert_cells_to_meters(
            np.stack(np.meshgrid(range(column_count), range(row_count)), axis=-1) + 0.5
        )
        headroom = (floor.compute_headroom(frame, centers) / MAX_HEIGHT_METERS).clip(0, 1)
        distances = np.hypot(
            np.linalg.norm(centers, axis=-1), floor.camera_height - HEAD_HEIGHT_METERS
        )
        self._geometry_channels = np.array(
            [headroom, *np.moveaxis(centers, -1, 0) / distances], np.float32
        )

        fx, fy, _, _ = frame.intrinsics
        self._stride = max(1, round(min(fx, fy) / TARGET_FOCAL_LENGTH_PIXELS))
        # Maps (u, v, 1) * raw depth to an offset from the camera: x and y in cells, z in meters.
        self._pixel_to_grid = (
            floor.axes
            @ frame.intrinsics.inverse_matrix
            * frame.unit
            / [[CELL_METERS], [CELL_METERS], [1]]
        ).astype(np.float32)
        self._camera_position = np.array(
            [*(-self.origin / CELL_METERS), floor.camera_height], np.float32
        )
        self._area_scale = np.float32(
            (self._stride * frame.unit) ** 2 / (fx * fy) / SATURATION_AREA_SQUARE_METERS
        )

    def is_valid_for(self, frame: DepthFrame, floor: FloorPlane) -> bool:
        """Return whether this grid was built for this `floor` object and this format of frame."""
        frame_format = frame.intrinsics, frame.depth.shape, frame.unit
        return floor is self._floor and frame_format == self._frame_format

    def project_depth(self, depth: UInt16Array) -> Float32Array:
        """Return the top view, shape (CHANNEL_COUNT, y, x). The next call overwrites it."""
        grid = self._grid
        grid[:HEADROOM_CHANNEL] = 0
        _accumulate_points(
            depth, self._stride, self._pixel_to_grid, self._camera_position, self._area_scale, grid
        )
        # Every channel is zero in an empty cell, as it is in the padding outside the grid.
        np.multiply(self._geometry_channels, grid[HEIGHT_CHANNEL] > 0, out=grid[HEADROOM_CHANNEL:])
        return grid

    def convert_cells_to_meters(self, cells: Float64Array) -> Float64Array:
        """Convert (x, y) in cells from the grid's corner to meters in the camera's floor frame."""
        return self.origin + cells * CELL_METERS


@jit_kernel
def _accumulate_points(
    depth: UInt16Array,
    stride: int,
    pixel_to_grid: Float32Array,
    camera_position: Float32Array,
    area_scale: np.float32,
    grid: Float32Array,
) -> None:
    """Add every `stride`-th pixel of `depth` to the slice and height channels of `grid`.

    A pixel's surface area, `area_scale` * depth**2, is split linearly between the two nearest
    slices. Weighting by area makes the result independent of distance, and attenuates flying
    pixels.
    """
    _, row_count, column_count = grid.shape
    flat_grid = grid.reshape(-1)
    channel_size = np.uint32(row_count * column_count)
    one = np.float32(1)
    sample_count = (depth.shape[1] + stride - 1) // stride
    u_values = np.arange(0, depth.shape[1], stride).astype(np.float32)
    # A level is a fractional slice index plus 1, and a height is relative to MAX_HEIGHT_METERS.
    raw_depths, levels, heights = np.empty((3, sample_count), np.float32)
    cell_indices = np.empty(sample_count, np.int32)
    x_step, y_step, z_step = pixel_to_grid[0, 0], pixel_to_grid[1, 0], pixel_to_grid[2, 0]
    x_camera, y_camera, z_camera = camera_position[0], camera_position[1], camera_position[2]
    for row in range(0, depth.shape[0], stride):
        v = np.float32(row)
        x_row = pixel_to_grid[0, 1] * v + pixel_to_grid[0, 2]
        y_row = pixel_to_grid[1, 1] * v + pixel_to_grid[1, 2]
        z_row = pixel_to_grid[2, 1] * v + pixel_to_grid[2, 2]
        for i in range(sample_count):
            raw_depths[i] = depth[row, np.uint32(i * stride)]
        # This loop has no branch and no scatter, so it is vectorized.
        for i in range(sample_count):
            x = (x_step * u_values[i] + x_row) * raw_depths[i] + x_camera
            y = (y_step * u_values[i] + y_row) * raw_depths[i] + y_camera
            z = (z_step * u_values[i] + z_row) * raw_depths[i] + z_camera
            z_offset = z - np.float32(SLICE_BREAKPOINT_METERS)
            level = max(
                z_offset * np.float32(1 / LOWER_SLICE_STEP_METERS),
                z_offset * np.float32(1 / UPPER_SLICE_STEP_METERS),
            )
            levels[i] = level = level + np.float32(2)
            heights[i] = (
                z * np.float32(1 / MAX_HEIGHT_METERS)
                if z < np.float32(MAX_HEIGHT_METERS)
                else np.float32(0.01)  # Marks the cell as not empty.
            )
            is_valid = (
                (x >= 0) & (x < np.float32(column_count)) & (y >= 0) & (y < np.float32(row_count))
            )
            is_valid &= (raw_depths[i] > 0) & (level > 0) & (level < np.float32(SLICE_COUNT + 1))
            cell_indices[i] = np.int32(y) * np.int32(column_count) + np.int32(x) if is_valid else -1
        for i in range(sample_count):
            if cell_indices[i] < 0:
                continue
            cell_index = np.uint32(cell_indices[i])
            upper_slice = np.uint32(levels[i])
            area = area_scale * raw_depths[i] * raw_depths[i]
            upper_area = area * (levels[i] - np.float32(upper_slice))
            index = upper_slice * channel_size + cell_index
            if upper_slice < SLICE_COUNT:
                flat_grid[index] = min(flat_grid[index] + upper_area, one)
            if upper_slice > 0:
                flat_grid[index - channel_size] = min(
                    flat_grid[index - channel_size] + area - upper_area, one
                )
            index = np.uint32(HEIGHT_CHANNEL) * channel_size + cell_index
            flat_grid[index] = max(flat_grid[index], heights[i])
