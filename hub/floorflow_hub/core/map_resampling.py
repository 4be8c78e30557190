"""Resampling of an occupancy map onto a grid of another extent or cell size."""

import numpy as np

from floorflow_common.array_types import Float64Array

from .grid import Grid, GridMap


def resample_map(grid_map: GridMap, grid: Grid) -> GridMap:
    """Distribute each cell's value over the cells of `grid` that it overlaps, by area.

    A cell of `grid` that overlaps no known cell is NaN.
    """
    row_weights, column_weights = (
        _compute_overlap_fractions(_get_edges(grid_map.grid, axis), _get_edges(grid, axis))
        for axis in (1, 0)
    )
    values, known_fractions = (
        row_weights @ image @ column_weights.T
        for image in (np.nan_to_num(grid_map.image), ~np.isnan(grid_map.image))
    )
    values[known_fractions < 1e-6] = np.nan
    return GridMap(grid, values.astype(np.float32).ravel())


def _get_edges(grid: Grid, axis: int) -> Float64Array:
    """Return the cell edges in meters along x (`axis` 0) or y (1)."""
    cell_count = (grid.column_count, grid.row_count)[axis]
    return grid.bounds[axis] + grid.cell_meters * np.arange(cell_count + 1)


def _compute_overlap_fractions(source_edges: Float64Array, edges: Float64Array) -> Float64Array:
    """Return the fraction of each source interval in each interval, shape (intervals, sources)."""
    return np.diff(
        ((edges[:, None] - source_edges[:-1]) / np.diff(source_edges)).clip(0, 1), axis=0
    )
