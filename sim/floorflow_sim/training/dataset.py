"""Training data for the detector: sparse top views of rendered rooms, and batches of crops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float32Array, Int8Array, UInt8Array
from floorflow_common.jit import jit_kernel
from floorflow_edge.vision.detection.heatmap import HEATMAP_STRIDE
from floorflow_edge.vision.detection.top_view import (
    CELL_METERS,
    CHANNEL_COUNT,
    HEIGHT_CHANNEL,
    RAY_X_CHANNEL,
    TopViewProjector,
)
from floorflow_edge.vision.floor.plane import FloorPlane
from floorflow_sim.rendering.people import PersonModel
from floorflow_sim.rendering.placement import MAX_PEOPLE_PER_SQUARE_METER
from floorflow_sim.rendering.rooms import generate_room

QUANTIZATION_SCALE = 127  # Channels are stored as int8.
CROP_SIZE_CELLS = 48
# Distances from a head. The loss ignores the heatmap cells between the two.
MAX_POSITIVE_DISTANCE_METERS = 0.14
MIN_NEGATIVE_DISTANCE_METERS = 0.24
HIDDEN_HEAD_RADIUS_METERS = 0.4  # The loss ignores the heatmap this close to a hidden head.
MIN_VISIBLE_SQUARE_METERS = 0.03  # With a hidden head and less area, a person is unrecognizable.
CROWDED_ROOM_FRACTION = 0.07


class TrainingExample(NamedTuple):
    """One room's top view in sparse form, with its labels."""

    grid_shape: tuple[int, int]  # (rows, columns)
    cell_indices: UInt8Array  # (x, y) of each occupied cell
    cell_values: Int8Array  # (cell_count, CHANNEL_COUNT)
    head_labels: Float32Array  # Rows of (x, y, is_visible), with x and y in cells.

    def build_dense_grid(self) -> Float32Array:
        """Return the dequantized top view, shape (CHANNEL_COUNT, rows, columns)."""
        grid = np.zeros((CHANNEL_COUNT, *self.grid_shape), np.float32)
        grid[:, self.cell_indices[:, 1], self.cell_indices[:, 0]] = (
            self.cell_values.T / QUANTIZATION_SCALE
        )
        return grid


class TrainingBatch(NamedTuple):
    """Top-view crops, and their targets at the heatmap's resolution."""

    grids: Int8Array  # (crop_count, y, x, CHANNEL_COUNT)
    target_heatmaps: Float32Array  # (crop_count, y, x): 1 is positive, 0 negative and -1 ignored.
    target_offsets: Float32Array  # (crop_count, 2, y, x): meters to the nearest head, or NaN.


def generate_example(seed: int, person_models: Sequence[PersonModel]) -> TrainingExample:
    """Render the room for `seed`, and project it to a labeled top view."""
    rng = np.random.default_rng([seed, 1])
    density = (
        rng.uniform(0.5, MAX_PEOPLE_PER_SQUARE_METER)
        if rng.random() < CROWDED_ROOM_FRACTION
        else None
    )
    room = generate_room(seed, person_models, density=density, full_resolution=False)

    # Augment with the errors of a real node: in the depth scale and in the fitted floor plane.
    true_floor = room.rig.floor_plane
    depth_scale = rng.normal(1, 0.02)
    down_vector = true_floor.down_vector + rng.normal(0, rng.choice([0.004, 0.02]), 3)
    down_vector /= np.linalg.norm(down_vector)
    # The plane tilts about the point where the optical axis meets it, at most 4 m away.
    pivot = np.array([0, 0, min(true_floor.camera_height / true_floor.down_vector[2], 4)])
    height = (
        true_floor.camera_height
        + (down_vector - true_floor.down_vector) @ pivot
        + rng.normal(0, 0.03)
    )
    floor = FloorPlane(down_vector, depth_scale * height)
    head_positions = (
        depth_scale
        * (room.head_positions - [0, 0, true_floor.camera_height])
        @ true_floor.axes
        @ floor.axes[:2].T
    )

    projector = TopViewProjector(replace(room.frame, unit=depth_scale * room.frame.unit), floor)
    grid = projector.project_depth(room.frame.depth)
    y, x = np.nonzero(grid[HEIGHT_CHANNEL])
    head_cells = (head_positions - projector.origin) / CELL_METERS
    is_on_grid = ((head_cells > 2) & (head_cells < np.array(grid.shape[:0:-1]) - 2)).all(axis=1)
    labels = np.c_[head_cells, room.is_head_visible & is_on_grid]
    return TrainingExample(
        grid[0].shape,
        np.c_[x, y].astype(np.uint8),
        np.rint(grid[:, y, x].T * QUANTIZATION_SCALE).astype(np.int8, order="C"),
        labels[room.is_head_visible | (room.visible_areas > MIN_VISIBLE_SQUARE_METERS)].astype(
            np.float32
        ),
    )


def sample_batch(examples: Sequence[TrainingExample], rng: np.random.Generator) -> TrainingBatch:
    """Sample one crop per example, around a head or an occupied cell, and flip half of them."""
    heatmap_size = CROP_SIZE_CELLS // HEATMAP_STRIDE
    batch = TrainingBatch(
        np.zeros((len(examples), CROP_SIZE_CELLS, CROP_SIZE_CELLS, CHANNEL_COUNT), np.int8),
        np.zeros((len(examples), heatmap_size, heatmap_size), np.float32),
        np.full((len(examples), 2, heatmap_size, heatmap_size), np.nan, np.float32),
    )
    for example, grid, heatmap, offsets in zip(examples, *batch, strict=True):
        anchors = (
            example.head_labels
            if len(example.head_labels) and rng.random() < 0.4
            else example.cell_indices
        )
        corner = (
            anchors[rng.integers(len(anchors)), :2] - rng.uniform(0.2, 0.8, 2) * CROP_SIZE_CELLS
        )
        left, top = corner.astype(int).tolist()
        is_flipped = rng.random() < 0.5
        _fill_crop(example.cell_indices, example.cell_values, left, top, is_flipped, grid)
        _fill_targets(example.head_labels, left, top, is_flipped, heatmap, offsets)
    return batch


@jit_kernel
def _fill_crop(
    cell_indices: UInt8Array,
    cell_values: Int8Array,
    left: int,
    top: int,
    is_flipped: bool,
    grid: Int8Array,
) -> None:
    """Scatter the sparse cells inside the crop at (left, top) into the zeroed `grid`."""
    for i in range(len(cell_indices)):
        x, y = cell_indices[i, 0] - left, cell_indices[i, 1] - top
        if 0 <= x < CROP_SIZE_CELLS and 0 <= y < CROP_SIZE_CELLS:
            x = CROP_SIZE_CELLS - 1 - x if is_flipped else x
            for channel in range(CHANNEL_COUNT):
                grid[y, x, channel] = cell_values[i, channel]
            if is_flipped:
                grid[y, x, RAY_X_CHANNEL] *= -1


@jit_kernel
def _fill_targets(
    head_labels: Float32Array,
    left: int,
    top: int,
    is_flipped: bool,
    heatmap: Float32Array,
    offsets: Float32Array,
) -> None:
    """Write the targets of the crop at (left, top) into `heatmap` and `offsets`.

    A head within one heatmap cell of the crop's border is treated as hidden.
    """
    min_distances = np.full(heatmap.shape, np.inf)
    heatmap_cell_meters = HEATMAP_STRIDE * CELL_METERS
    size = len(heatmap)
    for head_x, head_y, is_visible in head_labels:
        x, y = (head_x - left) / HEATMAP_STRIDE, (head_y - top) / HEATMAP_STRIDE
        x = size - x if is_flipped else x
        is_positive = is_visible > 0 and min(x, y) > 1 and max(x, y) < size - 1
        for row in range(max(0, int(y) - 4), min(size, int(y) + 5)):
            for column in range(max(0, int(x) - 4), min(size, int(x) + 5)):
                dx = (x - column - 0.5) * heatmap_cell_meters
                dy = (y - row - 0.5) * heatmap_cell_meters
                distance = np.hypot(dx, dy)
                if is_positive and distance < MAX_POSITIVE_DISTANCE_METERS:
                    heatmap[row, column] = 1
                elif heatmap[row, column] == 0 and distance < (
                    MIN_NEGATIVE_DISTANCE_METERS if is_positive else HIDDEN_HEAD_RADIUS_METERS
                ):
                    heatmap[row, column] = -1
                # Hidden heads get offsets too, or their cells' votes would form a second person.
                if distance < min(
                    min_distances[row, column],
                    MIN_NEGATIVE_DISTANCE_METERS + 0.06
                    if is_positive
                    else HIDDEN_HEAD_RADIUS_METERS,
                ):
                    min_distances[row, column] = distance
                    offsets[0, row, column], offsets[1, row, column] = dx, dy
