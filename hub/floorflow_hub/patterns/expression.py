"""Self-expression (equation 5): selects each map's allowed candidates and solves in parallel."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from floorflow_common.array_types import Int64Array
from floorflow_common.errors import InputError

from .occupancy_matrix import OccupancyMatrix, group_indices_by_key
from .solver.column_generation import ColumnGenerationSolver, Fit
from .solver.problem import Exclusions, WarmStart, count_cells
from .solver.tiles import build_library

DEFAULT_TOLERANCE = 1e-3
# Maps this close in time are not candidates for each other, or a long event would fit itself.
MAX_EXCLUSION_SECONDS = 3600.0
# A larger batch reads the library from memory less often. The other limits bound its own memory.
MIN_BATCH_SIZE = 128
MAX_BATCH_SIZE = 512
MAX_BATCH_ENTRY_COUNT = 1 << 18  # Occupied cells of the targets, at about 300 bytes each.
MAX_BATCH_PRICE_COUNT = 1 << 25  # Targets times library maps, at 4 bytes each.

ProgressCallback = Callable[[float], None]  # Receives the completed fraction.


def self_expression(
    maps: ArrayLike,
    tolerance: float = DEFAULT_TOLERANCE,
    *,
    coverage: ArrayLike | None = None,
    times: ArrayLike | None = None,
    progress: ProgressCallback | None = None,
) -> Fit:
    """Fit each map as the convex combination of the others with the minimum L1 residual.

    `maps` has shape (periods, cells): the fraction of each period in which each cell was occupied.
    Every residual is certified to be within the relative `tolerance` of the minimum.

    With `coverage` (same shape, 0 to 1), maps are divided by it, and a map is fitted on its
    observed cells, using only maps that observed all of them. With `times` (each period's start,
    in seconds), a fit uses no map within an hour of its target, or within a quarter of the whole
    time range if that is less.
    """
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance must be between 0 and 1, such as 0.001; got {tolerance}")
    occupancy = OccupancyMatrix.from_maps(maps, coverage, times).drop_empty_cells()
    return SelfExpressionSolver(occupancy).fit_targets(occupancy, tolerance, progress)


class SelfExpressionSolver:
    """Fits target maps from a fixed library: either the library's own maps or later periods."""

    def __init__(self, occupancy: OccupancyMatrix, *, normalize_mass: bool = False) -> None:
        """Use `occupancy` as the library.

        With `normalize_mass`, every map is scaled to unit mass, so none may be empty.
        """
        self.occupancy = occupancy
        self._normalize_mass = normalize_mass
        self._library = build_library(occupancy.values)
        duration = np.ptp(occupancy.times) if occupancy.times is not None and len(occupancy) else 0
        self.exclusion_seconds = min(MAX_EXCLUSION_SECONDS, duration / 4)

    def fit_targets(
        self,
        targets: OccupancyMatrix,
        tolerance: float = DEFAULT_TOLERANCE,
        progress: ProgressCallback | None = None,
        warm_start: WarmStart | None = None,
        *,
        keep_duals: bool = False,
    ) -> Fit:
        """Fit `targets` in batches on a thread pool. `keep_duals` allows a later warm start."""

        @lru_cache(maxsize=4)  # Batches run in the order of their masks.
        def build_solver(mask_index: int) -> ColumnGenerationSolver:
            """Return the solver whose candidates observed all cells of the targets' mask."""
            cell_mask = targets.cell_masks[mask_index]
            is_allowed = self.occupancy.find_periods_observing(cell_mask)
            return ColumnGenerationSolver(
                self.occupancy.values, self._library, cell_mask, is_allowed, self._normalize_mass
            )

        def solve_batch(rows: Int64Array) -> Fit:
            """Fit the targets of `rows`, which have one cell mask."""
            return build_solver(targets.mask_indices[rows[0]]).solve_batch(
                targets.values,
                rows,
                self._build_exclusions(targets, rows),
                tolerance,
                WarmStart(warm_start.coefficients[rows], warm_start.duals[rows])
                if warm_start
                else None,
                keep_duals,
            )

        if not len(targets):
            return Fit(sparse.csr_array((0, len(self.occupancy))), np.empty(0), np.empty(0))
        batches = self._split_into_batches(targets)
        fits = []
        with ThreadPoolExecutor(os.process_cpu_count()) as executor:
            for fit in executor.map(solve_batch, batches):
                fits.append(fit)
                if progress:
                    progress(len(fits) / len(batches))
        inverse_order = np.argsort(np.concatenate(batches))
        return Fit(
            sparse.vstack([fit.coefficients for fit in fits], format="csr")[inverse_order],
            np.concatenate([fit.residual for fit in fits])[inverse_order],
            np.concatenate([fit.bound for fit in fits])[inverse_order],
            sparse.vstack([fit.duals for fit in fits], format="csr")[inverse_order]
            if keep_duals
            else None,
        )

    def _split_into_batches(self, targets: OccupancyMatrix) -> list[Int64Array]:
        """Return the rows of each batch. Its targets have one cell mask."""
        # Tile order puts similar maps in one batch, and similar maps read the same tiles.
        order = np.arange(len(targets))
        if targets is self.occupancy:
            order = self._library.tiles.map_indices.ravel()[: len(targets)]
        batch_size = min(
            max(len(targets) // 8, MIN_BATCH_SIZE),  # Enough batches for several threads.
            MAX_BATCH_SIZE,
            MAX_BATCH_PRICE_COUNT // (len(self.occupancy) + 1) + 1,
        )
        # The fraction of a batch that each target fills.
        loads = np.maximum(
            count_cells(targets.values, order) / MAX_BATCH_ENTRY_COUNT, 1 / batch_size
        )
        return [
            order[group[batch]]
            for group in group_indices_by_key(targets.mask_indices[order])
            for batch in group_indices_by_key(np.floor(loads[group].cumsum() - loads[group] / 2))
        ]

    def _build_exclusions(self, targets: OccupancyMatrix, rows: Int64Array) -> Exclusions:
        """Exclude the maps in each target's exclusion window, or else only the target itself."""
        library_times, window = self.occupancy.times, self.exclusion_seconds
        if targets.times is not None and library_times is not None and window:
            times = targets.times[rows].astype(np.float64)
            return Exclusions(np.array(library_times, np.float64), times - window, times + window)
        # A map's index serves as its time.
        indices = np.where(targets is self.occupancy, rows, -1.0)
        return Exclusions(np.arange(len(self.occupancy), dtype=np.float64), indices, indices)
