"""The default detector: a convolutional network predicts a heatmap of heads from the top view."""

import numpy as np

from floorflow_common.array_types import Float32Array, Float64Array
from floorflow_common.jit import jit_kernel

from .onnx_model import OnnxModel
from .top_view import (
    BLOCK_SIDE_CELLS,
    CELL_METERS,
    CHANNEL_COUNT,
    HEIGHT_CHANNEL,
    MAX_HEIGHT_METERS,
    TopViewProjector,
)

INPUT_TENSOR_NAME = "top_view"
OUTPUT_TENSOR_NAME = "heat_map"
HEATMAP_STRIDE = 2  # Top-view cells per heatmap cell, along each axis.
MIN_HEAD_HEIGHT_METERS = 0.7
CROP_MARGIN_CELLS = 2 * BLOCK_SIDE_CELLS


def validate_model(model: OnnxModel) -> None:
    """Raise CameraError unless `model` maps a top view to three channels at HEATMAP_STRIDE."""
    row_count, column_count = 8 * BLOCK_SIDE_CELLS, 11 * BLOCK_SIDE_CELLS
    model.validate_shapes(
        (1, CHANNEL_COUNT, row_count, column_count),
        (1, 3, row_count // HEATMAP_STRIDE, column_count // HEATMAP_STRIDE),
    )


def compute_votes(
    model: OnnxModel, projector: TopViewProjector, grid: Float32Array, min_score: float
) -> Float64Array:
    """Return rows of (x, y, score), in meters, for the heatmap cells above `min_score`."""
    top, bottom, left, right = _find_crop_bounds(grid[HEIGHT_CHANNEL])
    if top >= bottom:
        return np.empty((0, 3))
    if not model.is_on_cpu:
        # The other providers recompile the network for each input shape, so they get no crop.
        top = left = 0
        bottom, right = grid[HEIGHT_CHANNEL].shape
    heatmap = model.run_inference(np.ascontiguousarray(grid[None, :, top:bottom, left:right]))[0]
    return decode_heatmap(
        heatmap,
        projector.origin[0] + left * CELL_METERS,
        projector.origin[1] + top * CELL_METERS,
        min_score,
    )


@jit_kernel
def _find_crop_bounds(heights: Float32Array) -> tuple[int, int, int, int]:
    """Return the block-aligned (top, bottom, left, right) around all cells that could be a head.

    The bounds include CROP_MARGIN_CELLS. If there is no such cell, top >= bottom.
    """
    row_count, column_count = heights.shape
    top, bottom, left, right = row_count, 0, column_count, 0
    for y in range(row_count):
        for x in range(column_count):
            if heights[y, x] > MIN_HEAD_HEIGHT_METERS / MAX_HEIGHT_METERS:
                top = min(top, y - y % BLOCK_SIDE_CELLS - CROP_MARGIN_CELLS)
                bottom = y - y % BLOCK_SIDE_CELLS + BLOCK_SIDE_CELLS + CROP_MARGIN_CELLS
                left = min(left, x - x % BLOCK_SIDE_CELLS - CROP_MARGIN_CELLS)
                right = max(right, x - x % BLOCK_SIDE_CELLS + BLOCK_SIDE_CELLS + CROP_MARGIN_CELLS)
    return max(top, 0), min(bottom, row_count), max(left, 0), min(right, column_count)


@jit_kernel
def decode_heatmap(
    heatmap: Float32Array, origin_x: float, origin_y: float, min_score: float
) -> Float64Array:
    """Return rows of (x, y, score) for the cells of `heatmap` that score above `min_score`.

    `heatmap` has shape (3, rows, columns): the score, and the x and y offsets from the cell's
    center to the head. The offsets, the origin of its corner and the result are in meters.
    """
    votes = np.empty((heatmap[0].size, 3))
    vote_count = 0
    for row in range(heatmap.shape[1]):
        for column in range(heatmap.shape[2]):
            if heatmap[0, row, column] > min_score:
                votes[vote_count, 0] = (
                    origin_x
                    + (column + 0.5) * HEATMAP_STRIDE * CELL_METERS
                    + heatmap[1, row, column]
                )
                votes[vote_count, 1] = (
                    origin_y + (row + 0.5) * HEATMAP_STRIDE * CELL_METERS + heatmap[2, row, column]
                )
                votes[vote_count, 2] = heatmap[0, row, column]
                vote_count += 1
    return votes[:vote_count]
