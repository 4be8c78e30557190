"""The pools of candidates over which ADMM runs: allocation, refilling and the final solution."""

import numpy as np

from floorflow_common.array_types import Float64Array, FloatArray, Int64Array
from floorflow_common.jit import jit_kernel

from .problem import (
    CELL_BLOCK_SIZE,
    FLOAT32_ROUNDOFF,
    CandidateMaps,
    Pools,
    SparseTargets,
    allocate_aligned,
)
from .simd import create_zeros, load, multiply_add, prefetch, store, sum_lanes

f32 = np.float32


def allocate_pools(targets: SparseTargets, capacity: int) -> Pools:
    """Return empty pools with room for `capacity` candidates each."""
    target_count, entry_count = len(targets.mass), len(targets.values)
    shape = target_count, capacity
    return Pools(
        sizes=np.zeros(target_count, np.int64),
        residuals=np.full(target_count, np.inf),
        bounds=np.full(target_count, np.inf),
        slots=np.tile(np.arange(capacity), (target_count, 1)),
        map_indices=np.full(shape, -1),
        outside_mass=np.zeros(shape, f32),
        price_errors=np.zeros(shape, f32),
        prices=np.zeros(shape, f32),
        weights=np.zeros(shape, f32),
        best_weights=np.zeros(shape, f32),
        offsets=allocate_aligned((capacity * entry_count,), allocate=np.empty),
        z=allocate_aligned((entry_count,)),
        errors=allocate_aligned((entry_count,)),
        cell_scales=allocate_aligned((entry_count,)),
    )


def grow_pools(pools: Pools, targets: SparseTargets, rows: Int64Array, capacity: int) -> Pools:
    """Return `pools` with a larger `capacity`. Only the targets `rows` keep their offsets."""
    old_capacity = pools.weights.shape[1]
    grown = allocate_pools(targets, capacity)
    for name, array in pools._asdict().items():
        if name != "offsets":
            getattr(grown, name)[..., : array.shape[-1]] = array
    for start, end in zip(targets.row_offsets[rows], targets.row_offsets[rows + 1], strict=True):
        offsets = pools.offsets[start * old_capacity : end * old_capacity]
        grown.offsets[start * capacity :][: len(offsets)] = offsets
    return grown


@jit_kernel
def _evict_candidates(pools: Pools, i: int, max_price: float, max_size: int) -> None:
    """Free pool i's unused slots over `max_price`, and then the most expensive over `max_size`."""
    slots, size = pools.slots[i], pools.sizes[i]
    while True:
        kept_count, highest_price = 0, -np.inf
        for j in range(size):
            slot = slots[j]
            is_unused = (pools.weights[i, slot] == 0) & (pools.best_weights[i, slot] == 0)
            price = pools.prices[i, slot] if is_unused else -np.inf
            if is_unused and price >= max_price:
                pools.map_indices[i, slot] = -1
            else:
                slots[j], slots[kept_count] = slots[kept_count], slot
                kept_count += 1
                highest_price = max(highest_price, price)
        pools.sizes[i] = size = kept_count
        if size <= max_size or highest_price == -np.inf:
            return
        max_price = highest_price


@jit_kernel
def refill_pools(
    candidates: CandidateMaps,
    targets: SparseTargets,
    pools: Pools,
    rows: Int64Array,
    entering: Int64Array,
    max_prices: Float64Array,
    cell_count: int,
) -> None:
    """Add and price the library maps in `entering` (-1 for none) for the targets `rows`.

    Candidates outside the support are evicted if their price is over `max_prices`, or to make
    room. `entering` and `max_prices` have one row for each target of the batch.
    """
    (row_offsets, cell_indices, values, total_mass), scale, mass = candidates
    capacity = pools.weights.shape[1]
    positions = np.empty(cell_count, np.uint32)
    for i in rows:
        start, end = targets.row_offsets[i], targets.row_offsets[i + 1]
        offsets = pools.offsets[start * capacity : end * capacity].reshape(capacity, end - start)
        target, last = np.empty(end - start, f32), end - start - 1
        for t in range(len(target)):
            target[t] = targets.values[np.uint64(start + t)]
        for cell in range(cell_count):
            positions[cell] = last  # Cells outside the target go to its padding.
        for t in range(targets.cell_counts[i]):
            positions[targets.cell_indices[np.uint64(start + t)]] = t
        # A price is a sum over 16 lanes of offsets, plus a sum over 32 lanes in `outside_mass`.
        relative_error = FLOAT32_ROUNDOFF * (24 + len(target) / 16 + len(target) / 32)
        entering_count = 0
        for row in entering[i]:
            if row >= 0:
                entering_count += 1
                for entry in range(row_offsets[row], row_offsets[row + 1], 16):
                    prefetch(values, (entry,))
                    prefetch(cell_indices, (entry,))
        _evict_candidates(pools, i, max_prices[i], capacity - entering_count)
        for row in entering[i]:
            if row < 0 or pools.sizes[i] == capacity:
                continue
            slot = np.uint64(pools.slots[i, pools.sizes[i]])
            pools.sizes[i] += 1
            inside_mass = products = create_zeros(CELL_BLOCK_SIZE)
            for t in range(0, len(target), CELL_BLOCK_SIZE):
                store(offsets, (slot, t), inside_mass)
            for entry in range(np.uint64(row_offsets[row]), np.uint64(row_offsets[row + 1])):
                offsets[slot, positions[cell_indices[entry]]] = values[entry]
            offsets[slot, last] = 0
            factor = scale[row] * total_mass[row]
            for t in range(0, len(target), CELL_BLOCK_SIZE):
                lanes = load(offsets, (slot, t), CELL_BLOCK_SIZE) * factor
                inside_mass = inside_mass + lanes
                lanes = lanes - load(target, (t,), CELL_BLOCK_SIZE)
                store(offsets, (slot, t), lanes)
                duals = load(targets.duals, (start + t,), CELL_BLOCK_SIZE)
                products = multiply_add(lanes, duals, products)
            pools.map_indices[i, slot] = row
            pools.outside_mass[i, slot] = max(mass[row] - sum_lanes(inside_mass), 0.0)
            pools.prices[i, slot] = pools.outside_mass[i, slot] + sum_lanes(products)
            pools.price_errors[i, slot] = relative_error * (mass[row] + targets.mass[i])


@jit_kernel
def compute_residuals(
    maps: FloatArray,
    candidates: CandidateMaps,
    targets: SparseTargets,
    map_indices: Int64Array,
    weights: Float64Array,
) -> Float64Array:
    """Return each target's L1 residual in float64, for its row of `map_indices` and `weights`."""
    _, scale, mass = candidates
    residuals = np.empty(len(weights))
    for i in range(len(weights)):
        start = targets.row_offsets[i]
        cells = targets.cell_indices[start : start + targets.cell_counts[i]]
        fitted = np.zeros(len(cells))
        outside_mass = 0.0
        for j in range(weights.shape[1]):
            if weights[i, j] > 0:
                map_index = np.uint64(map_indices[i, j])
                weight = weights[i, j] * scale[map_index]
                outside_mass += weights[i, j] * mass[map_index]
                for t in range(len(cells)):
                    fitted[t] += weight * maps[map_index, cells[t]]
        error = 0.0
        for t in range(len(cells)):
            outside_mass -= fitted[t]
            error += abs(fitted[t] - targets.values[start + t])
        residuals[i] = error + max(outside_mass, 0.0)
    return residuals
