"""ADMM for one map's subproblem of equation 5, over a small pool of candidate maps.

With x the map and x_j the candidates, the weights c sum to one, so the residual is

    || sum_j c_j (x_j - x) ||_1  =  || c @ offsets ||_1 + c @ outside_mass

where `offsets` holds x_j - x on the cells that x occupies, and `outside_mass` is the mass of x_j on
all other cells. The splitting is z = c @ offsets, with multiplier y and penalty rho, and
w = c >= 0, with multiplier `slack` and penalty sigma. For any y in [-1, 1], the minimum of the
prices `outside_mass_j + offsets_j @ y` is a lower bound on the residual.

The iterations run in short stages. Each stage selects a working set from the pool by price, and
sets one penalty for each cell and each weight: high where the constraint appears active, and low
elsewhere. A map then needs tens of iterations where fixed penalties need hundreds.

Near the optimum, most cells keep their sign, so their terms are linear. A stage then fixes their
duals, and iterates only on the other, free cells. The prices and the residual always use all cells.

In the loops, j indexes candidates and t indexes cells.
"""

import numpy as np

from floorflow_common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel

from .iteration import (
    DESCENT,
    ERRORS,
    OUTSIDE_MASS,
    RHO,
    SIGMA,
    SLACK,
    C,
    W,
    Workspace,
    Y,
    Z,
    run_iterations,
)
from .linear_algebra import LANE_COUNT, combine_rows, gather_columns, multiply_rows
from .problem import ABSOLUTE_TOLERANCE, CELL_BLOCK_SIZE, Pools, SparseTargets
from .simd import clip, create_zeros, load, store, sum_lanes

f32 = np.float32

MAX_STAGE_COUNT = 40
MAX_STAGE_ITERATION_COUNT = 200
MAX_FREE_CELL_FRACTION = 0.6  # With more free cells, copying them costs more than it saves.
MAX_SCREENING_STALL_COUNT = 2  # After more stalls, all cells are free.
MAX_ROUNDING_STALL_COUNT = 5
# These were tuned by an evolution strategy for the least work. They affect only speed.
MIN_STAGE_ITERATION_COUNT = 8
STALL_GAP_RATIO = 0.97  # A stage that leaves more of the gap than this has stalled.
INITIAL_SUPPORT_SIZE = 16
MIN_ENTERING_COUNT = 4
CELL_PENALTY = 0.29
CELL_SMOOTHING = 0.31
WEIGHT_PENALTY = 1.0
SLACK_SMOOTHING = 0.025
WEIGHT_SMOOTHING = 0.028
GAP_EXPONENT = 0.65
FREE_CELL_MARGIN = 1.7
MAX_SCREENING_SMOOTHING = 0.46


@jit_kernel
def solve_pools(
    targets: SparseTargets,
    pools: Pools,
    rows: Int64Array,
    tolerances: Float64Array,
    workspace: Workspace,
) -> BoolArray:
    """Run stages for the targets `rows`, until each pool's relative gap is within its tolerance.

    Returns whether each one got there. A pool that has no weights starts from its cheapest maps.
    """
    slots, products = workspace.slots, workspace.set_vectors[DESCENT]
    capacity = len(slots)
    has_converged = np.zeros(len(rows), np.bool_)
    for row_index, i in enumerate(rows):
        start, end = targets.row_offsets[i], targets.row_offsets[i + 1]
        offsets = pools.offsets[start * capacity : end * capacity].reshape(capacity, end - start)
        y, z, errors = targets.duals[start:end], pools.z[start:end], pools.errors[start:end]
        pool_size, outside_mass = pools.sizes[i], pools.outside_mass[i]
        weights, prices = pools.weights[i], pools.prices[i]
        cell_scales = pools.cell_scales[start:end]
        for j in range(capacity):  # Free slots are uninitialized, so they cannot be the padding.
            slots[j] = pools.slots[i, min(j, pool_size - 1)]
        iteration_count, stall_count, gap, best_bound = MIN_STAGE_ITERATION_COUNT, 0, np.inf, 0.0
        for _ in range(MAX_STAGE_COUNT):
            if pools.residuals[i] == np.inf:
                pools.residuals[i] = _initialize_iterate(
                    offsets,
                    outside_mass,
                    prices,
                    pool_size,
                    workspace,
                    weights,
                    (z, errors, cell_scales),
                )
                for j in range(capacity):
                    pools.best_weights[i, j] = weights[j]
            residual, bound = pools.residuals[i], f32(np.inf)
            for j in range(pool_size):
                slot = np.uint64(slots[j])
                bound = min(bound, prices[slot] - pools.price_errors[i, slot])
            pools.bounds[i], max_gap = bound, tolerances[row_index] * residual
            has_converged[row_index] = residual - max(bound, 0.0) <= max_gap
            if has_converged[row_index] or residual <= ABSOLUTE_TOLERANCE / 2 * targets.mass[i]:
                break
            # float32 cannot close a gap near the rounding error, unless the residual falls to zero.
            is_rounding_limited = max_gap <= 1.5 * pools.price_errors[i, slots[0]]
            if is_rounding_limited and stall_count > MAX_ROUNDING_STALL_COUNT:
                break
            best_bound = max(best_bound, float(bound))
            previous_gap, gap = gap, max(1 - best_bound / residual, 1e-6)
            # Stages can cycle; at fixed penalties, on the whole pool, ADMM always converges.
            if gap > STALL_GAP_RATIO * previous_gap:
                iteration_count = min(iteration_count * 3 // 2, MAX_STAGE_ITERATION_COUNT)
                stall_count += 1

            entering_count = MIN_ENTERING_COUNT + stall_count * stall_count
            set_size = _select_working_set(weights, prices, pool_size, entering_count, slots)
            smoothing = gap**GAP_EXPONENT
            _load_working_set(
                weights, prices, outside_mass, set_size, residual, smoothing, workspace
            )
            for t in range(0, len(z), 16):
                margins = load(cell_scales, (t,), 16) * (CELL_SMOOTHING * smoothing)
                rho = CELL_PENALTY / (abs(load(z, (t,), 16)) + margins)
                store(workspace.cell_vectors, (RHO, t), rho)
            free_count = len(z)
            if stall_count <= MAX_SCREENING_STALL_COUNT and smoothing < MAX_SCREENING_SMOOTHING:
                free_count, margin = 0, f32(FREE_CELL_MARGIN * smoothing)
                for t in range(targets.cell_counts[i]):
                    workspace.free_cells[np.uint64(free_count)] = t
                    free_count += (z[t] * y[t] < margin * cell_scales[t]) | (abs(y[t]) < 1)
            is_screened = _pad_cell_count(free_count) <= MAX_FREE_CELL_FRACTION * len(z)
            if is_screened:
                _iterate_free_cells(
                    offsets,
                    prices,
                    set_size,
                    free_count,
                    (z, y, errors),
                    workspace,
                    iteration_count,
                )
            else:
                run_iterations(offsets, slots, set_size, z, y, errors, workspace, iteration_count)
            residual = _evaluate_weights(
                offsets, outside_mass, set_size, workspace, weights, errors
            )
            if not residual < np.inf:
                break  # float32 overflow or NaN. The simplex fallback starts from this pool.
            if is_screened:
                _merge_free_cells(free_count, workspace, z, y, errors)
            if residual < pools.residuals[i]:
                pools.residuals[i] = residual
                for j in range(capacity):
                    pools.best_weights[i, j] = weights[j]
            multiply_rows(offsets, slots, pool_size, y, products)
            for j in range(pool_size):
                slot = np.uint64(slots[j])
                prices[slot] = products[j] + outside_mass[slot]
    return has_converged


@jit_kernel
def _initialize_iterate(
    offsets: Float32Array,
    outside_mass: Float32Array,
    prices: Float32Array,
    pool_size: int,
    workspace: Workspace,
    weights: Float32Array,
    cell_state: tuple[Float32Array, Float32Array, Float32Array],
) -> float:
    """Set `cell_state` from `weights`, or else from the cheapest maps; return the residual."""
    z, errors, cell_scales = cell_state
    slots, is_cold = workspace.slots, True
    for weight in weights:
        is_cold &= weight == 0
    set_size = _select_working_set(
        weights, prices, pool_size, INITIAL_SUPPORT_SIZE * is_cold, slots
    )
    for j in range(len(slots)):
        workspace.set_vectors[W, j] = weights[slots[j]] + is_cold if j < set_size else 0
    residual = _evaluate_weights(offsets, outside_mass, set_size, workspace, weights, errors)
    # A cell's scale is the mean absolute offset of the working set, with a floor.
    min_scale = 2e-3 * residual / len(z) + 1e-30
    for t in range(0, len(z), 16):
        total = create_zeros(16)
        for j in range(set_size):
            total = total + abs(load(offsets, (slots[j], t), 16))
        store(cell_scales, (t,), total / f32(set_size) + f32(min_scale))
        store(z, (t,), load(errors, (t,), 16))
    return residual


@jit_kernel
def _select_working_set(
    weights: Float32Array,
    prices: Float32Array,
    pool_size: int,
    min_entering_count: int,
    slots: Int64Array,
) -> int:
    """Move the support and the cheapest other candidates to the front of `slots`; count them.

    The count is rounded up to a multiple of four, as far as the pool allows.
    """
    set_size = 0
    for j in range(pool_size):  # A branchless partition.
        slot = slots[j]
        slots[j], slots[np.uint64(set_size)] = slots[np.uint64(set_size)], slot
        set_size += weights[np.uint64(slot)] > 0
    final_size = min((set_size + min_entering_count + 3) // 4 * 4, pool_size)
    for j in range(set_size, final_size):
        cheapest, min_price = j, f32(np.inf)
        for k in range(j, pool_size):
            price = prices[np.uint64(slots[np.uint64(k)])]
            cheapest = k if price < min_price else cheapest
            min_price = price if price < min_price else min_price
        slots[j], slots[cheapest] = slots[cheapest], slots[j]
    return final_size


@jit_kernel
def _load_working_set(
    weights: Float32Array,
    prices: Float32Array,
    outside_mass: Float32Array,
    set_size: int,
    residual: float,
    smoothing: float,
    workspace: Workspace,
) -> None:
    """Set the working set's c, w, `slack`, sigma and `outside_mass` from the pool."""
    vectors, slots = workspace.set_vectors, workspace.slots
    mean_price = f32(0)
    for j in range(set_size):
        mean_price += weights[np.uint64(slots[j])] * prices[np.uint64(slots[j])]
    slack_margin, weight_margin = (
        SLACK_SMOOTHING * smoothing * residual,
        WEIGHT_SMOOTHING * smoothing,
    )
    for j in range(-(-set_size // LANE_COUNT) * LANE_COUNT):
        slot = np.uint64(slots[j])
        w = weights[slot] if j < set_size else f32(0)
        slack = max(prices[slot] - mean_price, f32(0)) * (w == 0)
        vectors[C, j] = vectors[W, j] = w
        vectors[SLACK, j], vectors[OUTSIDE_MASS, j] = slack, outside_mass[slot]
        vectors[SIGMA, j] = WEIGHT_PENALTY * (slack + slack_margin) / (w + weight_margin)


@jit_kernel
def _pad_cell_count(cell_count: int) -> int:
    return (cell_count // CELL_BLOCK_SIZE + 1) * CELL_BLOCK_SIZE


@jit_kernel
def _iterate_free_cells(
    offsets: Float32Array,
    prices: Float32Array,
    set_size: int,
    free_count: int,
    cell_state: tuple[Float32Array, Float32Array, Float32Array],
    workspace: Workspace,
    iteration_count: int,
) -> None:
    """Run ADMM on a copy of the free cells, and leave their z and y in `workspace`."""
    cell_vectors, set_vectors, _, slots, cells, buffer, free_slots = workspace
    width = _pad_cell_count(free_count)
    z, y, errors = cell_vectors[Z][:width], cell_vectors[Y][:width], cell_vectors[ERRORS][:width]
    for t in range(free_count, width):
        cells[t] = offsets.shape[1] - 1  # A padding cell, whose offsets are zero.
    for t in range(width):
        cell = cells[t]
        z[t], y[t], errors[t] = cell_state[0][cell], cell_state[1][cell], cell_state[2][cell]
        cell_vectors[RHO, t] = cell_vectors[RHO, cell]
    free_offsets = buffer[: len(slots) * width].reshape(len(slots), width)
    gather_columns(offsets, slots, set_size, cells, free_offsets)
    # The fixed cells' part of each price is linear in c, like the outside mass.
    multiply_rows(free_offsets, free_slots, set_size, y, set_vectors[DESCENT])
    for j in range(set_size):
        set_vectors[OUTSIDE_MASS, j] = prices[np.uint64(slots[j])] - set_vectors[DESCENT, j]
    run_iterations(free_offsets, free_slots, set_size, z, y, errors, workspace, iteration_count)


@jit_kernel
def _merge_free_cells(
    free_count: int, workspace: Workspace, z: Float32Array, y: Float32Array, errors: Float32Array
) -> None:
    """Update z and y on all cells. A fixed cell that changed sign gets z = 0, which frees it."""
    for t in range(0, len(z), 16):
        signs = load(y, (t,), 16)
        store(z, (t,), signs * clip(signs * load(errors, (t,), 16), 0, np.inf))
    for t in range(free_count):
        cell = workspace.free_cells[t]
        z[cell], y[cell] = workspace.cell_vectors[Z, t], workspace.cell_vectors[Y, t]


@jit_kernel
def _evaluate_weights(
    offsets: Float32Array,
    outside_mass: Float32Array,
    set_size: int,
    workspace: Workspace,
    weights: Float32Array,
    errors: Float32Array,
) -> float:
    """Normalize w, copy it to the pool's `weights`, set `errors` and return the residual."""
    w, slots = workspace.set_vectors[W], workspace.slots
    weight_sum = f32(0)
    for j in range(set_size):
        weight_sum += w[j]
    if weight_sum == 0:  # A stage can overshoot when one candidate is far better than the rest.
        w[set_size - 1] = weight_sum = f32(1)
    residual = f32(0)
    for j in range(set_size):
        weights[slots[j]] = w[j] = w[j] / weight_sum
        residual += w[j] * outside_mass[slots[j]]
    combine_rows(offsets, slots, set_size, w, errors)
    absolute_errors = create_zeros(16)
    for t in range(0, len(errors), 16):
        absolute_errors = absolute_errors + abs(load(errors, (t,), 16))
    return float(residual + sum_lanes(absolute_errors))
