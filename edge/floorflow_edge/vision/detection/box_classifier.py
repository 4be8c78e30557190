"""The baseline detector: randomized trees classify boxes by height, ground area and volume.

It follows section III-A of "Understanding People Flow in Transportation Hubs", which measures one
box. Here area and volume are also measured in slabs relative to the box's top, and in a narrower
and a wider box, which distinguishes a head from the top of a wall.
"""

import numpy as np

from floorflow_common.array_types import Float32Array, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel

from .onnx_model import OnnxModel
from .top_view import (
    HEADROOM_CHANNEL,
    HEIGHT_CHANNEL,
    MAX_HEIGHT_METERS,
    RAY_X_CHANNEL,
    RAY_Y_CHANNEL,
    SLICE_BREAKPOINT_METERS,
    SLICE_COUNT,
    UPPER_SLICE_STEP_METERS,
    TopViewProjector,
)

BOX_STRIDE_CELLS = 2
HALF_WIDTHS_CELLS = (2, 5, 8)  # Concentric boxes of 0.3, 0.7 and 1.05 m.
SLAB_COUNT = 4  # Above the top, the head, the shoulders, and everything below.
MIN_PERSON_HEIGHT_METERS = 0.9
OCCUPANCY_THRESHOLD = 0.08  # A voxel with a higher value is occupied.
CROWN_TOLERANCE_METERS = 0.15  # The crown is the cells whose height is this close to the box's top.
FEATURE_COUNT = 4 + 2 * SLAB_COUNT * len(HALF_WIDTHS_CELLS)
_POPCOUNT_TABLE = np.bitwise_count(np.arange(1 << SLICE_COUNT))


def validate_model(model: OnnxModel) -> None:
    """Raise CameraError unless `model` maps (boxes, FEATURE_COUNT) to (boxes, 1)."""
    model.validate_shapes((5, FEATURE_COUNT), (5, 1))


def compute_votes(
    model: OnnxModel, projector: TopViewProjector, grid: Float32Array, min_score: float
) -> Float64Array:
    """Return rows of (x, y, score), in meters, for the boxes that score above `min_score`."""
    centers, features = extract_box_features(grid)
    scores = model.run_inference(features).ravel() if len(features) else np.empty(0)
    return np.c_[projector.convert_cells_to_meters(centers), scores][scores > min_score]


@jit_kernel
def extract_box_features(grid: Float32Array) -> tuple[Float64Array, Float32Array]:
    """Return the crown centers and the features of the boxes that are tall enough for a person.

    Centers are (x, y) in cells, shape (n, 2). Features have shape (n, FEATURE_COUNT): the height,
    the crown's cell count, the headroom above it, the sine of the viewing angle from the vertical,
    and then the area and the volume of each slab of each ring.
    """
    margin = HALF_WIDTHS_CELLS[-1]
    row_count, column_count = grid[HEIGHT_CHANNEL].shape
    # One bit per slice.
    voxels = np.zeros((row_count + 2 * margin, column_count + 2 * margin), np.int64)
    for level in range(SLICE_COUNT):
        voxels[margin:-margin, margin:-margin] |= (grid[level] > OCCUPANCY_THRESHOLD) << level
    max_box_count = row_count * column_count // BOX_STRIDE_CELLS**2
    centers = np.empty((max_box_count, 2))
    features = np.zeros((max_box_count, FEATURE_COUNT), np.float32)
    box_count = 0
    for row in range(0, row_count, BOX_STRIDE_CELLS):
        for column in range(0, column_count, BOX_STRIDE_CELLS):
            row_offset, column_offset = divmod(
                grid[
                    HEIGHT_CHANNEL, row : row + BOX_STRIDE_CELLS, column : column + BOX_STRIDE_CELLS
                ].argmax(),
                BOX_STRIDE_CELLS,
            )
            y, x = int(row + row_offset), int(column + column_offset)
            height = grid[HEIGHT_CHANNEL, y, x] * MAX_HEIGHT_METERS
            if height < MIN_PERSON_HEIGHT_METERS:
                continue
            box_features = features[box_count]
            centers[box_count, 0], centers[box_count, 1], box_features[1] = _measure_crown(
                grid[HEIGHT_CHANNEL], y, x
            )
            box_features[0] = height
            # An object at the image border may be cropped, and the angle decides the visible side.
            box_features[2] = grid[HEADROOM_CHANNEL, y, x] * MAX_HEIGHT_METERS - height
            box_features[3] = np.hypot(grid[RAY_X_CHANNEL, y, x], grid[RAY_Y_CHANNEL, y, x])
            box = voxels[y : y + 2 * margin + 1, x : x + 2 * margin + 1]
            _accumulate_slab_features(
                box,
                1 + round((height - SLICE_BREAKPOINT_METERS) / UPPER_SLICE_STEP_METERS),
                box_features[4:],
            )
            box_count += 1
    return centers[:box_count], features[:box_count]


@jit_kernel
def _measure_crown(heights: Float32Array, y: int, x: int) -> tuple[float, float, int]:
    """Return the centroid (x, y) and the count of the nearby cells about as high as cell (y, x)."""
    radius = HALF_WIDTHS_CELLS[0]
    cell_count = sum_x = sum_y = 0
    for row in range(max(y - radius, 0), min(y + radius + 1, heights.shape[0])):
        for column in range(max(x - radius, 0), min(x + radius + 1, heights.shape[1])):
            if (
                abs(heights[row, column] - heights[y, x])
                < CROWN_TOLERANCE_METERS / MAX_HEIGHT_METERS
            ):
                cell_count += 1
                sum_x += column
                sum_y += row
    return sum_x / cell_count + 0.5, sum_y / cell_count + 0.5, cell_count


@jit_kernel
def _accumulate_slab_features(box: Int64Array, top_level: int, sums: Float32Array) -> None:
    """Add the occupied area and volume, in cells and voxels, of each ring and slab to `sums`.

    `box` has one bit per slice, and `top_level` is the index of the slice nearest its top.
    """
    # The lowest bit of each of the upper three slabs.
    above_bit = 4 << top_level
    head_bit = 1 << top_level >> 1
    shoulder_bit = max(1 << top_level >> 3, 1)
    masks = ((1 << 16) - above_bit, above_bit - head_bit, head_bit - shoulder_bit, shoulder_bit - 1)
    center = HALF_WIDTHS_CELLS[-1]
    for y in range(len(box)):
        for x in range(len(box)):
            if box[y, x]:
                distance = max(abs(x - center), abs(y - center))
                ring = (distance > HALF_WIDTHS_CELLS[0]) + (distance > HALF_WIDTHS_CELLS[1])
                for slab in range(SLAB_COUNT):
                    volume = _POPCOUNT_TABLE[box[y, x] & masks[slab]]
                    sums[2 * (ring * SLAB_COUNT + slab)] += volume > 0
                    sums[2 * (ring * SLAB_COUNT + slab) + 1] += volume
