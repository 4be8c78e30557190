"""The float64 simplex fallback for the few maps that float32 ADMM cannot certify."""

import numpy as np
import scipy

from floorflow_common.array_types import BoolArray, Float64Array, FloatArray, IntArray
from floorflow_common.jit import jit_kernel

from .problem import CandidateMaps

MAX_ENTERING_COUNT = 32  # Candidates added to the pool in each round.


def solve_with_simplex(
    maps: FloatArray,
    candidates: CandidateMaps,
    is_allowed: BoolArray,
    cells: IntArray,
    target: Float64Array,
    pool: IntArray,
    tolerance: float,
) -> tuple[IntArray, Float64Array, float]:
    """Fit the values `target` on `cells` by column generation from `pool`.

    Returns (map indices, weights, lower bound). The docstring of `admm` defines `offsets`,
    `outside_mass` and the prices.
    """
    offsets, outside_mass = _gather_candidates(maps, candidates, pool, cells, target)
    # The problem is scaled, since the simplex method's tolerances are absolute.
    scale = (np.abs(offsets).sum(axis=1) + outside_mass).min() or 1.0
    cost = np.r_[np.zeros(len(cells)), -1.0]
    bounds = [(-1.0, 1.0)] * len(cells) + [(-np.inf, np.inf)]
    while True:
        # The dual problem maximizes the minimum price. Its multipliers are the weights.
        constraints = np.c_[-offsets / scale, np.ones(len(pool))]
        result = scipy.optimize.linprog(
            cost, constraints, outside_mass / scale, bounds=bounds, method="highs-ds"
        )
        prices = compute_prices(maps, candidates, is_allowed, cells, target, result.x[:-1])
        lower_bound = prices.min()
        prices[pool] = np.inf
        entering = np.argsort(prices)[:MAX_ENTERING_COUNT]
        entering = entering[prices[entering] < result.x[-1] * scale * (1 - tolerance / 2)]
        if not len(entering):
            weights = -result.ineqlin.marginals
            in_support = weights > 0
            return (
                pool[in_support],
                weights[in_support] / weights[in_support].sum(),
                max(float(lower_bound), 0.0),
            )
        pool = np.r_[pool, entering]
        offsets, outside_mass = _gather_candidates(maps, candidates, pool, cells, target)


def compute_prices(
    maps: FloatArray,
    candidates: CandidateMaps,
    is_allowed: BoolArray,
    cells: IntArray,
    target: Float64Array,
    duals: FloatArray,
) -> Float64Array:
    """Return each map's price in float64, or infinity if it is not allowed."""
    y = duals.astype(np.float64).clip(-1, 1)
    earned = _multiply_columns(maps, cells.astype(np.uint32), 1 - y)
    return np.where(is_allowed, candidates.mass - candidates.scale * earned - y @ target, np.inf)


def _gather_candidates(
    maps: FloatArray,
    candidates: CandidateMaps,
    pool: IntArray,
    cells: IntArray,
    target: Float64Array,
) -> tuple[Float64Array, Float64Array]:
    """Return the `offsets` and `outside_mass` of the maps in `pool`."""
    inside = maps[np.ix_(pool, cells)] * candidates.scale[pool, None]
    return inside - target, np.maximum(candidates.mass[pool] - inside.sum(axis=1), 0)


@jit_kernel
def _multiply_columns(maps: FloatArray, cells: IntArray, factors: Float64Array) -> Float64Array:
    """Return maps[:, cells] @ factors, without a copy of those columns."""
    products = np.empty(len(maps))
    for j in range(len(maps)):
        total = 0.0
        for t in range(len(cells)):
            total += maps[j, cells[t]] * factors[t]
        products[j] = total
    return products
