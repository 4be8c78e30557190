"""Column generation: fits each target from a small pool that is refilled from a large library."""

from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from floorflow_common.array_types import (
    AnyArray,
    BoolArray,
    Float32Array,
    Float64Array,
    FloatArray,
    Int64Array,
)

from . import admm, pricing, simplex
from .iteration import allocate_workspace
from .pools import allocate_pools, compute_residuals, grow_pools, refill_pools
from .problem import (
    ABSOLUTE_TOLERANCE,
    CandidateMaps,
    Exclusions,
    SparseTargets,
    WarmStart,
    build_targets,
)
from .tiles import TiledLibrary

MAX_ROUND_COUNT = 40
INITIAL_POOL_CAPACITY = 64
MIN_SPARE_CAPACITY = 16  # Pools grow when a support leaves fewer slots than this.
MAX_UNOBSERVED_BLOCK_SIZE = 1 << 20  # Values copied at a time to sum the unobserved cells.
TOLERANCE_FRACTION = 0.98  # The rest of the tolerance covers the rounding of a float32 residual.
# The other constants affect only speed.
SHORTLIST_LENGTH = 20  # The most maps that enter a pool in one round.
INITIAL_POOL_TOLERANCE = 0.08  # The first pool is a heuristic, so it is solved only roughly.
POOL_GAP_FRACTION = 0.1  # A later pool is solved to this fraction of the library's gap.
# A map belongs in the pool if its price exceeds the residual by less than this fraction.
MIN_PRICE_MARGIN = 0.006
PRICE_MARGIN_PER_GAP = 0.12
CHEAP_TILE_MARGIN = 0.1  # The same for a tile, which is then priced again in the next round.
# The first round prices the tiles of lowest estimated price: this many, or this fraction if more.
INITIAL_TILE_COUNT = 6
INITIAL_TILE_FRACTION = 0.05
SURVEY_ROUND_INDEX = 3  # This round prices every tile whose estimate is under the residual.
ESTIMATE_RADIUS_FACTOR = 0.35  # An estimate uses this fraction of the radius that a bound uses.


@dataclass(frozen=True)
class Fit:
    """The self-expression coefficients of each map, with its residual and a lower bound."""

    coefficients: sparse.csr_array
    """Row i reconstructs map i: its weights are positive and sum to one. The row is empty when no
    other map is an allowed candidate, and the residual is then the map's whole mass."""
    residual: Float64Array
    """The L1 residual of each map: the paper's irregularity, equation 4."""
    bound: Float64Array
    """A certified lower bound on each map's minimum residual."""
    duals: sparse.csr_array | None = field(default=None, repr=False)
    """ADMM's final multipliers on each map's occupied cells. They are as large as the maps, so
    they are kept only for a warm start."""


class ColumnGenerationSolver:
    """Solves equation 5 against a library of `maps`, for targets that observed `cell_mask`.

    Only the maps in `is_allowed` are candidates. With `normalize_mass`, every map is first divided
    by its mass on `cell_mask`.
    """

    def __init__(
        self,
        maps: FloatArray,
        library: TiledLibrary,
        cell_mask: BoolArray,
        is_allowed: BoolArray,
        normalize_mass: bool,
    ) -> None:
        self.maps, self.library = maps, library
        self._normalize_mass = normalize_mass
        mass = library.maps.mass.copy()
        unobserved_cells = np.flatnonzero(~cell_mask)
        row_count = MAX_UNOBSERVED_BLOCK_SIZE // (len(unobserved_cells) + 1) + 1
        for start in range(0, len(maps), row_count):
            rows = slice(start, start + row_count)
            mass[rows] -= maps[rows].take(unobserved_cells, axis=1).sum(axis=1, dtype=np.float64)
        scale = np.ones(len(mass))
        if normalize_mass:
            is_allowed = is_allowed & (mass > 1e-9 * library.maps.mass)
            scale = np.divide(1, mass, out=np.zeros_like(mass), where=is_allowed)
        self.candidates = CandidateMaps(
            library.maps, scale, np.where(is_allowed, mass * scale, np.inf)
        )
        self.tile_mass = pricing.build_tile_mass(library, self.candidates)

    def solve_batch(
        self,
        maps: FloatArray,
        rows: Int64Array,
        exclusions: Exclusions,
        tolerance: float,
        warm_start: WarmStart | None,
        keep_duals: bool,
    ) -> Fit:
        """Fit each of `maps[rows]` from the candidates that `exclusions` leaves it.

        Targets that ADMM leaves with a relative gap over `tolerance` go to the simplex method.
        """
        targets = build_targets(maps, rows, self._normalize_mass)
        batch = _Batch(self, targets, exclusions, tolerance * TOLERANCE_FRACTION)
        if warm_start:
            batch.load_warm_start(warm_start)
        batch.run_rounds()

        has_candidates, bounds = batch.pools.sizes > 0, batch.lower_bounds
        map_indices, weights = batch.pools.map_indices, batch.pools.best_weights.astype(np.float64)
        weights[has_candidates] /= weights[has_candidates].sum(axis=1, keepdims=True)
        residuals = compute_residuals(self.maps, self.candidates, targets, map_indices, weights)
        bounds[~has_candidates] = residuals[~has_candidates]
        uncertified = np.flatnonzero(
            residuals - bounds > tolerance * residuals + ABSOLUTE_TOLERANCE * targets.mass
        )
        for i in uncertified:
            entries = slice(targets.row_offsets[i], targets.row_offsets[i] + targets.cell_counts[i])
            times = exclusions.library_times
            problem = (
                self.maps,
                self.candidates,
                (times < exclusions.starts[i]) | (times > exclusions.ends[i]),
                targets.cell_indices[entries],
                targets.values[entries],
            )
            # Where many maps tie, only the rounding of their prices may keep the gap open.
            bounds[i] = simplex.compute_prices(*problem, targets.duals[entries]).min()
            if residuals[i] - bounds[i] <= tolerance * residuals[i]:
                continue
            support, support_weights, bounds[i] = simplex.solve_with_simplex(
                *problem, map_indices[i][map_indices[i] >= 0], tolerance
            )
            if len(support) > weights.shape[1]:
                padding = (0, 0), (0, len(support) - weights.shape[1])
                map_indices, weights = np.pad(map_indices, padding), np.pad(weights, padding)
            weights[i] = 0
            map_indices[i, : len(support)], weights[i, : len(support)] = support, support_weights
        if len(uncertified):
            residuals = compute_residuals(self.maps, self.candidates, targets, map_indices, weights)
        in_support = weights > 0
        coefficients = _build_csr_array(
            weights[in_support],
            map_indices[in_support],
            in_support.sum(axis=1),
            len(self.maps),
        )
        duals = None
        if keep_duals:
            is_entry = targets.values > 0
            duals = _build_csr_array(
                targets.duals[is_entry],
                targets.cell_indices[is_entry],
                targets.cell_counts,
                maps.shape[1],
            )
        return Fit(coefficients, residuals, np.minimum(bounds, residuals), duals)


class _Batch:
    """The rounds of one batch of targets: price the library, refill the pools, and run ADMM."""

    def __init__(
        self,
        solver: ColumnGenerationSolver,
        targets: SparseTargets,
        exclusions: Exclusions,
        tolerance: float,
    ) -> None:
        self._solver, self._targets, self._exclusions = solver, targets, exclusions
        self._tolerance = tolerance
        target_count, tile_count = len(targets.mass), len(solver.library.tiles.values)
        self.pools = allocate_pools(targets, INITIAL_POOL_CAPACITY)
        self.lower_bounds = np.zeros(target_count)
        self._max_cell_count = np.diff(targets.row_offsets).max()
        self._workspace = allocate_workspace(self._max_cell_count, INITIAL_POOL_CAPACITY)
        self._rewards = pricing.allocate_rewards(targets)
        self._gaps = np.zeros(target_count)
        self._max_prices = np.full(target_count, np.inf)
        shape = target_count, SHORTLIST_LENGTH
        self._shortlists = pricing.Shortlists(np.empty(shape, np.int64), np.empty(shape))
        self._tile_prices = pricing.allocate_tile_prices(target_count, tile_count)

    def load_warm_start(self, warm_start: WarmStart) -> None:
        """Start each target from the allowed maps of its earlier fit, if there are any."""
        targets, exclusions = self._targets, self._exclusions
        entries = warm_start.coefficients.tocoo()
        times = exclusions.library_times[entries.col]
        is_allowed = (
            ((times < exclusions.starts[entries.row]) | (times > exclusions.ends[entries.row]))
            & np.isfinite(self._solver.candidates.mass[entries.col])
            & (entries.data.astype(np.float32) > 0)
        )
        entry_rows = entries.row[is_allowed]
        slots = np.arange(len(entry_rows)) - np.searchsorted(entry_rows, entry_rows)
        rows = np.unique(entry_rows).astype(np.int64)
        self._reserve_capacity(rows, int(slots.max(initial=0)) + 1)
        entering = np.full(self.pools.weights.shape, -1)
        entering[entry_rows, slots] = entries.col[is_allowed]
        cell_rows = np.arange(len(targets.mass)).repeat(np.diff(targets.row_offsets))
        is_warm = np.isin(cell_rows, rows) & (targets.values > 0)
        duals = warm_start.duals.toarray()[cell_rows[is_warm], targets.cell_indices[is_warm]]
        targets.duals[is_warm] = duals.clip(-1, 1)
        self._refill_pools(rows, entering)
        self.pools.weights[entry_rows, slots] = entries.data[is_allowed]
        # A relative gap is at most 1, so this only evaluates the starting point.
        admm.solve_pools(targets, self.pools, rows, np.ones(len(rows)), self._workspace)

    def run_rounds(self) -> None:
        """Run until each gap has closed, float32 cannot close it, or the rounds are exhausted."""
        rows = np.arange(len(self.lower_bounds))
        for round_index in range(MAX_ROUND_COUNT):
            bounds = self._price_library(rows, round_index)
            residuals = self.pools.residuals[rows]
            is_cold = self.pools.sizes[rows] == 0
            gaps = 1 - bounds / np.where(is_cold, 1, residuals + 1e-30)
            is_active = np.where(is_cold, np.isfinite(bounds), gaps > self._tolerance)
            is_active &= residuals > ABSOLUTE_TOLERANCE / 2 * self._targets.mass[rows]
            tolerances = np.where(is_cold, INITIAL_POOL_TOLERANCE, POOL_GAP_FRACTION * gaps)
            self._gaps[rows] = np.where(is_cold, 1, gaps)
            rows = rows[is_active]
            if len(rows):
                rows = self._solve_pools(rows, np.maximum(tolerances[is_active], self._tolerance))
            if not len(rows):
                return

    def _solve_pools(self, rows: Int64Array, tolerances: Float64Array) -> Int64Array:
        """Move the shortlists into the pools and run ADMM; return the rows that converged."""
        in_support = (self.pools.weights[rows] > 0) | (self.pools.best_weights[rows] > 0)
        self._reserve_capacity(rows, int(in_support.sum(axis=1).max()))
        self._refill_pools(rows, self._shortlists.map_indices)
        return rows[admm.solve_pools(self._targets, self.pools, rows, tolerances, self._workspace)]

    def _refill_pools(self, rows: Int64Array, entering: Int64Array) -> None:
        """Add the maps in `entering` (targets, any) to the pools of `rows`."""
        candidates, cell_count = self._solver.candidates, self._solver.maps.shape[1]
        refill_pools(
            candidates, self._targets, self.pools, rows, entering, self._max_prices, cell_count
        )

    def _reserve_capacity(self, rows: Int64Array, support_size: int) -> None:
        """Grow the pools if `support_size` leaves too few slots. Only `rows` can run afterward."""
        if support_size + MIN_SPARE_CAPACITY > self.pools.weights.shape[1]:
            capacity = (support_size * 3 // 2 + 2 * MIN_SPARE_CAPACITY) // 16 * 16
            self.pools = grow_pools(self.pools, self._targets, rows, capacity)
            self._workspace = allocate_workspace(self._max_cell_count, capacity)

    def _price_library(self, rows: Int64Array, round_index: int) -> Float64Array:
        """Fill the shortlists of `rows`, and return a lower bound on each residual.

        Pricing is partial: a target reads only its cheap tiles while they hold a map that improves
        it, and its bound then holds only for those. `lower_bounds` holds for the whole library.
        """
        residuals = self.pools.residuals[rows]
        margins = MIN_PRICE_MARGIN + PRICE_MARGIN_PER_GAP * self._gaps[rows]
        self._max_prices[rows] = residuals * (1 + margins)
        self._shortlists.prices[rows] = self._max_prices[rows, None]
        self._shortlists.map_indices[rows] = -1
        pricing.quantize_rewards(self._targets, rows, self._rewards)
        if round_index == 0:
            is_cheap = self._select_initial_tiles(rows)
        else:
            is_cheap = self._tile_prices.minima[rows] < (1 + CHEAP_TILE_MARGIN) * residuals[:, None]
        bounds = self._price_tiles(rows, is_cheap, round_index)

        is_exhausted = bounds >= (1 - self._tolerance) * residuals
        is_extended = is_exhausted | (round_index == SURVEY_ROUND_INDEX)
        if is_extended.any():
            radius_factors = np.where(is_exhausted[is_extended], 1, ESTIMATE_RADIUS_FACTOR)
            tile_bounds = self._bound_tiles(rows[is_extended], radius_factors)
            is_needed = (tile_bounds < residuals[is_extended, None]) & ~is_cheap[is_extended]
            bounds[is_extended] = self._price_tiles(rows[is_extended], is_needed, round_index)
            # A skipped tile has no price under the residual, which therefore limits the bound.
            certified = np.where(is_exhausted, np.minimum(bounds, residuals), 0)
            self.lower_bounds[rows] = np.fmax(self.lower_bounds[rows], certified)
        return np.fmax(bounds, self.lower_bounds[rows])

    def _select_initial_tiles(self, rows: Int64Array) -> BoolArray:
        """Return the mask of the tiles with the lowest estimated prices, shape (rows, tiles)."""
        prices = self._bound_tiles(rows, np.full(len(rows), ESTIMATE_RADIUS_FACTOR))
        tile_count = max(INITIAL_TILE_COUNT, int(INITIAL_TILE_FRACTION * prices.shape[1]))
        limits = np.sort(prices, axis=1)[:, :tile_count].max(axis=1, initial=-np.inf, keepdims=True)
        return (prices <= limits) & (prices < np.inf)

    def _bound_tiles(self, rows: Int64Array, radius_factors: Float64Array) -> Float32Array:
        """Return `pricing.bound_tiles` for the current duals of `rows`."""
        solver = self._solver
        return pricing.bound_tiles(
            solver.library, solver.tile_mass, self._rewards, rows, radius_factors
        )

    def _price_tiles(
        self, rows: Int64Array, tile_mask: BoolArray, round_index: int
    ) -> Float64Array:
        """Extend the shortlists from `tile_mask`; return the minimum price, pools included."""
        pricing.price_tiles(
            self._solver.library.tiles,
            self._solver.tile_mass,
            self._rewards,
            self._exclusions,
            self.pools,
            rows,
            tile_mask,
            self._shortlists,
            self._tile_prices,
            round_index,
        )
        return np.minimum(self._shortlists.prices[rows].min(axis=1), self.pools.bounds[rows])


def _build_csr_array(
    values: FloatArray, columns: AnyArray, row_lengths: Int64Array, column_count: int
) -> sparse.csr_array:
    """Return the matrix whose row i has the next `row_lengths[i]` of `values` and `columns`."""
    row_offsets = np.r_[0, row_lengths.cumsum()].astype(np.int32)
    return sparse.csr_array(
        (values, columns.astype(np.int32), row_offsets), shape=(len(row_lengths), column_count)
    )
