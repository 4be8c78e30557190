"""Rectangular grids of square cells on the plan, and maps of values on them.

Cell edges are multiples of the cell size from the plan's origin, so grids of one cell size align.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from floorflow_common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from floorflow_common.errors import InputError

from .geometry import is_inside_polygon

MAX_CELL_COUNT = 1_000_000


@dataclass(frozen=True)
class Grid:
    """A rectangle of cells, indexed in row-major order from the corner of minimum x and y."""

    cell_meters: float
    first_column: int
    first_row: int
    column_count: int
    row_count: int

    def __post_init__(self) -> None:
        if self.cell_count > MAX_CELL_COUNT:
            raise InputError(
                f"{self.column_count * self.cell_meters:,.0f} by "
                f"{self.row_count * self.cell_meters:,.0f} m is over {MAX_CELL_COUNT:,} cells of "
                f"{self.cell_meters:g} m; use larger cells or name smaller areas"
            )

    @classmethod
    def from_bounds(cls, bounds: Iterable[float], cell_meters: float) -> Grid:
        """Build the grid of cells with centers in (min x, min y, max x, max y), at least 1 by 1."""
        left, bottom, right, top = (round(edge / cell_meters) for edge in bounds)
        return cls(cell_meters, left, bottom, max(right - left, 1), max(top - bottom, 1))

    @property
    def cell_count(self) -> int:
        return self.column_count * self.row_count

    @property
    def bounds(self) -> Float64Array:
        """(min x, min y, max x, max y) in meters."""
        corner = np.array([self.first_column, self.first_row])
        return (
            np.r_[corner, corner + np.array([self.column_count, self.row_count])] * self.cell_meters
        )

    def compute_cell_centers(self) -> Float64Array:
        """Return the cell centers in meters, shape (cells, 2)."""
        row, column = np.divmod(np.arange(self.cell_count), self.column_count)
        centers = np.c_[column + self.first_column + 0.5, row + self.first_row + 0.5]
        return centers * self.cell_meters

    def compute_cell_mask(self, polygon: shapely.Geometry) -> BoolArray:
        """Return whether each cell's center is inside `polygon`."""
        return is_inside_polygon(polygon, self.compute_cell_centers())

    def compute_cell_indices(self, positions: Float64Array) -> Int64Array:
        """Return the cell index of each of `positions` (n, 2), or -1 outside the grid."""
        column = np.floor(positions[:, 0] / self.cell_meters) - self.first_column
        row = np.floor(positions[:, 1] / self.cell_meters) - self.first_row
        in_grid = (column >= 0) & (column < self.column_count) & (row >= 0) & (row < self.row_count)
        return np.where(in_grid, row * self.column_count + column, -1).astype(np.int64)

    def compute_union(self, other: Grid) -> Grid:
        """Return the smallest grid that contains this one and `other`."""
        bounds = np.array([self.bounds, other.bounds])
        return Grid.from_bounds(
            [*bounds[:, :2].min(axis=0), *bounds[:, 2:].max(axis=0)], self.cell_meters
        )

    def pad_values[T: np.generic](self, values: NDArray[T], subgrid: Grid) -> NDArray[T]:
        """Zero-pad the flat `values` of `subgrid` to this grid, which must contain it."""
        if subgrid == self:
            return values
        row, column = subgrid.first_row - self.first_row, subgrid.first_column - self.first_column
        padded = np.zeros((self.row_count, self.column_count), values.dtype)
        padded[row : row + subgrid.row_count, column : column + subgrid.column_count] = (
            values.reshape(subgrid.row_count, subgrid.column_count)
        )
        return padded.ravel()


@dataclass(frozen=True)
class GridMap:
    """One value for each cell of a grid; NaN where it is unknown."""

    grid: Grid
    values: Float32Array  # (cells,)

    @property
    def image(self) -> Float32Array:
        """A view of the values with shape (rows, columns)."""
        return self.values.reshape(self.grid.row_count, self.grid.column_count)

    def compute_similarity(self, other: GridMap) -> float:
        """Return the Bhattacharyya coefficient (0 to 1) over the cells that are NaN in neither."""
        grid = self.grid.compute_union(other.grid)
        values = np.array(
            [grid.pad_values(grid_map.values, grid_map.grid) for grid_map in (self, other)]
        )
        values = values[:, ~np.isnan(values).any(axis=0)].astype(float)
        return float(
            np.sqrt(values.prod(axis=0)).sum() / max(np.sqrt(values.sum(axis=1).prod()), 1e-30)
        )
