"""Builds the data matrix X of the people-flow paper's equation 1 from an area's stored maps."""

import numpy as np
from scipy import sparse

from floorflow_common.array_types import Float32Array, Int64Array
from floorflow_common.errors import InputError
from floorflow_hub.analytics.occupancy import OccupancyHistory
from floorflow_hub.patterns.occupancy_matrix import (
    MIN_COVERAGE_FRACTION,
    CellDetail,
    OccupancyMatrix,
)
from floorflow_hub.patterns.residuals import MAX_DIFFUSE_CELL_RESIDUAL

MAX_VALUE_COUNT = 400_000_000  # Periods x columns; about 5 GB during the analysis.
MAX_DETAIL_ENTRY_COUNT = 8_000_000  # Of all periods, at 8 bytes each.


def build_matrix(history: OccupancyHistory, full_period_seconds: int) -> OccupancyMatrix:
    """Read the maps one at a time into a matrix with the columns of `history.pooling`.

    A cell's coverage is its observed time over `full_period_seconds`, and a column's is the
    minimum of its cells'. If cells are pooled, the matrix has a `detail`.
    """
    pooling = history.pooling
    period_count = len(history.start_times)
    if period_count * pooling.column_count > MAX_VALUE_COUNT:
        raise InputError(
            f"{period_count:,} periods are too many to analyse; use longer periods or fewer days"
        )
    occupied_fractions = np.empty((period_count, pooling.column_count), np.float32)
    coverage = np.empty_like(occupied_fractions)
    mean_map = history.compute_overall_map().values[pooling.cell_indices]
    mean_roots = np.sqrt(mean_map)
    detail_cells, detail_values = [], []
    previous_observed = None
    for row, (occupied, observed) in enumerate(history.read_maps(np.arange(period_count))):
        if observed is not previous_observed:
            previous_observed = observed
            observed_seconds = observed[pooling.cell_indices].astype(np.float32)
            column_coverage = pooling.compute_column_minima(observed_seconds) / full_period_seconds
            is_observed = observed_seconds >= MIN_COVERAGE_FRACTION * full_period_seconds
            divisors = np.where(is_observed, observed_seconds, np.float32(np.inf))
        values = np.divide(occupied[pooling.cell_indices], divisors, dtype=np.float32)
        coverage[row] = column_coverage
        occupied_fractions[row] = pooling.compute_column_sums(values) * column_coverage
        if pooling.block_side > 1:
            cells = _find_surplus_cells(values, mean_roots, MAX_DETAIL_ENTRY_COUNT // period_count)
            detail_cells.append(cells.astype(np.int32))
            detail_values.append(values[cells])
    detail = None
    if detail_cells:
        row_offsets = np.cumsum([0, *map(len, detail_cells)], dtype=np.int32)
        detail = CellDetail(
            sparse.csr_array(
                (np.concatenate(detail_values), np.concatenate(detail_cells), row_offsets),
                shape=(period_count, len(mean_map)),
            ),
            mean_map,
            pooling.column_indices,
        )
    return OccupancyMatrix.from_maps(occupied_fractions, coverage, history.start_times, detail)


def _find_surplus_cells(
    values: Float32Array, mean_roots: Float32Array, max_count: int
) -> Int64Array:
    """Return up to `max_count` cells that most exceed their mean, by more than walking explains."""
    errors = np.sqrt(values) - mean_roots
    cells = np.flatnonzero(errors > MAX_DIFFUSE_CELL_RESIDUAL**0.5)
    if len(cells) > max_count:
        cells = np.sort(cells[np.argpartition(-errors[cells], max_count)[:max_count]])
    return cells
