"""Assignment of grid cells to the columns of the analysis, pooled into blocks on a large floor."""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from floorflow_common.array_types import BoolArray, Float32Array, Int64Array

from .grid import Grid

# Up to this grid size every observed cell gets a column, so that the columns seldom change.
MAX_SMALL_GRID_CELL_COUNT = 4096
# Cells are pooled if their number is over MAX_MATRIX_VALUE_COUNT / periods, clipped to this range.
MAX_MATRIX_VALUE_COUNT = 10_000_000
CELL_LIMIT_RANGE = 2048, 12_000
# Pooled maps are dense, and the solver's time for each grows faster than their length.
MAX_POOLED_COLUMN_COUNT = 1200


@dataclass(frozen=True, eq=False)
class CellPooling:
    """Maps cells to columns. A column is the sum of a square block of cells."""

    grid: Grid
    block_side: int  # In cells; 1 if nothing is pooled.
    cell_indices: Int64Array  # The cells of `grid` that belong to a column, in ascending order.
    column_indices: Int64Array  # The column of each of those.
    column_count: int

    @classmethod
    def from_masks(
        cls, grid: Grid, observed_mask: BoolArray, occupied_mask: BoolArray, period_count: int
    ) -> CellPooling:
        """Use single cells if `period_count` allows that, or else the smallest blocks that fit.

        The masks hold the cells that were ever observed and ever occupied. On a large grid, a
        block that was never occupied gets no column.
        """
        is_small = grid.cell_count <= MAX_SMALL_GRID_CELL_COUNT
        used_mask = observed_mask if is_small or not occupied_mask.any() else occupied_mask
        cell_limit = np.clip(MAX_MATRIX_VALUE_COUNT // period_count, *CELL_LIMIT_RANGE)
        rows, columns = np.divmod(np.arange(grid.cell_count), grid.column_count)
        used_count = int(used_mask.sum())
        column_limit = cell_limit if used_count <= cell_limit else MAX_POOLED_COLUMN_COUNT
        for block_side in count(math.ceil(math.sqrt(used_count / column_limit)) or 1):
            blocks = rows // block_side * grid.column_count + columns // block_side
            used_blocks = np.flatnonzero(np.bincount(blocks[used_mask]))
            if len(used_blocks) <= column_limit:
                break
        cell_indices = np.flatnonzero(observed_mask & np.isin(blocks, used_blocks))
        column_indices = np.searchsorted(used_blocks, blocks[cell_indices])
        return cls(grid, block_side, cell_indices, column_indices, len(used_blocks))

    def has_same_columns(self, other: CellPooling) -> bool:
        """Return whether every column of `other` has the same cells."""
        return (self.grid, self.block_side) == (other.grid, other.block_side) and np.array_equal(
            self.cell_indices, other.cell_indices
        )

    def compute_column_sums(self, values: Float32Array) -> Float32Array:
        """Sum `values`, which has one element for each of `cell_indices`, in each column."""
        if self.block_side == 1:
            return values
        return np.bincount(self.column_indices, values, self.column_count).astype(np.float32)

    def compute_column_minima(self, values: Float32Array) -> Float32Array:
        """Return the minimum of `values`, as for `compute_column_sums`, in each column."""
        minima = np.full(self.column_count, np.inf, np.float32)
        np.minimum.at(minima, self.column_indices, values)
        return minima
