"""Kernels that scan the tiled library for the cheapest candidates of a batch of targets.

The dual y is 1 wherever the target x is empty, so the price of a map x_j is

    y @ (x_j - x)  =  mass(x_j) - rewards @ x_j - y @ x

where `rewards` = 1 - y is zero outside the target's cells. Both factors of the second term are
rounded up to int16, so every price here is a lower bound. ADMM prices its pool exactly.

Few rewards change between rounds, so a tile that was priced in the previous round is only updated.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from floorflow_common.array_types import (
    BoolArray,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
)
from floorflow_common.jit import jit_kernel

from .problem import FLOAT32_ROUNDOFF, CandidateMaps, Exclusions, Pools, SparseTargets
from .simd import (
    convert_integers,
    count_trailing_zeros,
    create_zeros,
    find_lanes_below,
    load,
    min_lanes,
    multiply_add_pairs,
    store,
)
from .tiles import TILE_SIZE, MapTiles, TiledLibrary

f32 = np.float32

REWARD_SCALE = 1024
TARGET_GROUP_SIZE = 32  # Targets that read a tile together.
TERM_BLOCK_SIZE = 16  # An int32 holds this many products of pairs, with rewards up to 2.


class TileMass(NamedTuple):
    """The scaled mass of each candidate, shape (tiles, TILE_SIZE)."""

    observed: Float32Array  # Rounded down; infinite for padding and for maps that are not allowed.
    total: Float32Array  # On all cells.


class Rewards(NamedTuple):
    """Sparse rows of int16 pairs, each zero-padded to a multiple of `TERM_BLOCK_SIZE` terms.

    Row 2i holds the rewards of target i, and row 2i + 1 their change since the previous round.
    """

    starts: Int64Array
    ends: Int64Array
    pair_indices: NDArray[np.uint32]
    values: Int32Array
    quantized: NDArray[np.int16]  # The rewards, in the entries of `SparseTargets`.
    target_prices: Float64Array  # y @ x, plus a margin for the float32 subtraction of it
    update_errors: Float64Array  # The maximum rounding error of all updates of a product.


class TilePrices(NamedTuple):
    """The result of the last time that each target priced each tile."""

    minima: Float32Array  # (targets, tiles): infinite before the first time
    round_indices: NDArray[np.int8]  # (targets, tiles)
    products: Float32Array  # (tiles, targets, TILE_SIZE): rewards @ map, at unit mass


class Shortlists(NamedTuple):
    """Each target's cheapest maps outside its pool: max-heaps of shape (targets, length)."""

    map_indices: Int64Array  # -1 for an unused entry
    prices: Float64Array  # An unused entry holds the highest price that is of interest.


def build_tile_mass(library: TiledLibrary, candidates: CandidateMaps) -> TileMass:
    """Arrange the mass of `candidates` in the order of the tiles."""
    map_indices = library.tiles.map_indices
    observed = np.where(map_indices >= 0, candidates.mass[map_indices], np.inf)
    return TileMass(
        (observed * (1 - 4 * FLOAT32_ROUNDOFF)).astype(f32),
        (library.maps.mass * candidates.scale)[map_indices].astype(f32),
    )


def allocate_tile_prices(target_count: int, tile_count: int) -> TilePrices:
    """Return the state in which no tile has been priced."""
    return TilePrices(
        np.full((target_count, tile_count), np.inf, f32),
        np.full((target_count, tile_count), -2, np.int8),
        np.empty((tile_count, target_count, TILE_SIZE), f32),
    )


def allocate_rewards(targets: SparseTargets) -> Rewards:
    """Return empty rewards, for `quantize_rewards` to fill."""
    entry_count = len(targets.values)
    starts = np.add.outer(targets.row_offsets[:-1], [0, entry_count]).ravel()
    return Rewards(
        starts,
        starts.copy(),
        np.zeros(2 * entry_count, np.uint32),
        np.zeros(2 * entry_count, np.int32),
        np.zeros(entry_count, np.int16),
        np.zeros(len(targets.mass)),
        np.zeros(len(targets.mass)),
    )


@jit_kernel
def quantize_rewards(targets: SparseTargets, rows: Int64Array, rewards: Rewards) -> None:
    """Update `rewards` from the duals of the targets `rows`. Call it once in each round."""
    for i in rows:
        start, cell_count = targets.row_offsets[i], targets.cell_counts[i]
        cells, duals = targets.cell_indices[start : start + cell_count], targets.duals[start:]
        quantized, changes = rewards.quantized[start:], np.empty(cell_count, np.int16)
        for t in range(cell_count):
            reward = np.int32(np.ceil((1 - np.float64(duals[t])) * REWARD_SCALE))
            quantized[t], changes[t] = reward, reward - quantized[t]
        target_price = 4 * FLOAT32_ROUNDOFF * targets.mass[i]
        for t in range(cell_count):
            target_price += duals[t] * targets.values[np.uint64(start + t)]
        rewards.target_prices[i] = target_price
        _pack_terms(cells, quantized, rewards, 2 * i)
        _pack_terms(cells, changes, rewards, 2 * i + 1)
        block_count = (rewards.ends[2 * i + 1] - rewards.starts[2 * i + 1]) // TERM_BLOCK_SIZE
        rewards.update_errors[i] += 4 * FLOAT32_ROUNDOFF * (block_count + 4)


@jit_kernel
def _pack_terms(
    cells: NDArray[np.uint32], values: NDArray[np.int16], rewards: Rewards, row: int
) -> None:
    """Set `row` of `rewards` to the pairs of adjacent `cells` that have a nonzero value."""
    end, pair, packed = rewards.starts[row], np.int64(0), np.int64(0)
    for t in range(len(cells)):  # Branchless: a pair of zeros is overwritten by the next pair.
        cell = np.int64(cells[t])
        is_new_pair = cell >> 1 != pair
        end += is_new_pair & (packed != 0)
        pair = cell >> 1
        packed = packed * (not is_new_pair) | (np.int64(values[t]) & 0xFFFF) << 16 * (cell & 1)
        rewards.pair_indices[np.uint64(end)] = pair
        rewards.values[np.uint64(end)] = packed - (packed >> 31 << 32)  # As a signed int32.
    end += packed != 0
    while end % TERM_BLOCK_SIZE:
        rewards.pair_indices[end], rewards.values[end] = pair, 0
        end += 1
    rewards.ends[row] = end


@jit_kernel
def _multiply_tile(
    tiles: MapTiles, tile: int, rewards: Rewards, rows: Int64Array, out: Float32Array
) -> None:
    """Set `out` (rows, TILE_SIZE) to those `rows` of `rewards` times the maps, at unit mass.

    The targets advance together, a block of terms at a time. Similar targets then read nearly the
    same cells, which stay in the L1 cache.
    """
    max_term_count = 0
    for k, i in enumerate(rows):
        max_term_count = max(max_term_count, rewards.ends[i] - rewards.starts[i])
        store(out, (k, 0), create_zeros(TILE_SIZE))
    for block_start in range(0, max_term_count, TERM_BLOCK_SIZE):
        for k, i in enumerate(rows):
            start = rewards.starts[np.uint64(i)] + block_start
            if start >= rewards.ends[np.uint64(i)]:
                continue
            sums = create_zeros(TILE_SIZE)
            for t in range(TERM_BLOCK_SIZE):
                index = tile, rewards.pair_indices[np.uint64(start + t)], 0
                sums = multiply_add_pairs(
                    tiles.values, index, rewards.values[np.uint64(start + t)], sums
                )
            store(out, (k, 0), load(out, (k, 0), TILE_SIZE) + convert_integers(sums))
    steps = load(tiles.steps, (tile, 0), TILE_SIZE) * (1 / REWARD_SCALE)
    for k in range(len(rows)):
        store(out, (k, 0), load(out, (k, 0), TILE_SIZE) * steps)


@jit_kernel
def bound_tiles(
    library: TiledLibrary,
    mass: TileMass,
    rewards: Rewards,
    rows: Int64Array,
    radius_factors: Float64Array,
) -> Float32Array:
    """Return a lower bound on the prices in each tile from its centroid, shape (rows, tiles).

    Rewards are in [0, 2], so a map earns at most its radius more than the centroid. Where
    `radius_factors` (rows,) is under 1, the result is an estimate.
    """
    _, tiles, centroids = library
    bounds = np.empty((len(rows), len(tiles.values)), f32)
    products, reward_rows = np.empty((len(rows), TILE_SIZE), f32), np.empty_like(rows)
    for k, i in enumerate(rows):
        reward_rows[k] = 2 * i
    for tile in range(len(tiles.values)):
        if tile % TILE_SIZE == 0:
            _multiply_tile(centroids, tile // TILE_SIZE, rewards, reward_rows, products)
        total_mass = load(mass.total, (tile, 0), TILE_SIZE)
        observed_mass = load(mass.observed, (tile, 0), TILE_SIZE)
        radii = load(tiles.radii, (tile, 0), TILE_SIZE)
        for k, i in enumerate(rows):
            earned = radii * radius_factors[k] + products[k, tile % TILE_SIZE]
            prices = observed_mass - total_mass * earned
            bounds[k, tile] = min_lanes(prices) - rewards.target_prices[i]
    return bounds


@jit_kernel
def price_tiles(
    tiles: MapTiles,
    mass: TileMass,
    rewards: Rewards,
    exclusions: Exclusions,
    pools: Pools,
    rows: Int64Array,
    tile_mask: BoolArray,
    shortlists: Shortlists,
    tile_prices: TilePrices,
    round_index: int,
) -> None:
    """Add the cheapest maps in `tile_mask` (rows, tiles) to the shortlists of the targets `rows`.

    This updates `tile_prices`. A tile stays in cache while the whole batch reads it, and a target
    reads only the rows of its own cells.
    """
    in_pool = np.zeros(tile_prices.minima.shape, np.uint64)  # One bit for each map.
    for i in rows:
        for map_index in pools.map_indices[i]:
            if map_index >= 0:
                tile, lane = divmod(tiles.positions[map_index], TILE_SIZE)
                in_pool[i, tile] |= np.uint64(1) << np.uint64(lane)
    tile_rows, prices = np.empty_like(rows), np.empty((TARGET_GROUP_SIZE, TILE_SIZE), f32)
    for tile in range(len(tiles.values)):
        row_count = 0
        for k, i in enumerate(rows):
            if tile_mask[k, tile]:
                is_update = tile_prices.round_indices[i, tile] == round_index - 1
                tile_prices.round_indices[i, tile] = round_index
                tile_rows[row_count] = 2 * i + is_update
                row_count += 1
        for start in range(0, row_count, TARGET_GROUP_SIZE):
            group = tile_rows[start : min(start + TARGET_GROUP_SIZE, row_count)]
            _multiply_tile(tiles, tile, rewards, group, prices)
            for k, reward_row in enumerate(group):
                i, products = reward_row >> 1, load(prices, (k, 0), TILE_SIZE)
                if reward_row & 1:
                    products = products + load(tile_prices.products, (tile, i, 0), TILE_SIZE)
                store(tile_prices.products, (tile, i, 0), products)
                earned = (products + rewards.update_errors[i]) * load(
                    mass.total, (tile, 0), TILE_SIZE
                )
                vector = (
                    load(mass.observed, (tile, 0), TILE_SIZE) - earned - rewards.target_prices[i]
                )
                store(prices, (k, 0), vector)
                tile_prices.minima[i, tile] = min_lanes(vector)
                lanes = find_lanes_below(vector, shortlists.prices[i, 0]) & ~in_pool[i, tile]
                while lanes:
                    lane = count_trailing_zeros(lanes)
                    lanes &= lanes - np.uint64(1)
                    if prices[k, lane] >= shortlists.prices[i, 0]:
                        continue
                    map_index = tiles.map_indices[tile, lane]
                    time = exclusions.library_times[map_index]
                    if not exclusions.starts[i] <= time <= exclusions.ends[i]:
                        _replace_heap_root(shortlists, i, prices[k, lane], map_index)


@jit_kernel
def _replace_heap_root(shortlists: Shortlists, i: int, price: float, map_index: int) -> None:
    """Replace the most expensive map of target i's shortlist, and restore the heap."""
    map_indices, prices = shortlists
    parent, length = 0, prices.shape[1]
    while 2 * parent + 1 < length:
        child = 2 * parent + 1
        child += prices[i, min(child + 1, length - 1)] > prices[i, child]
        if prices[i, child] <= price:
            break
        prices[i, parent], map_indices[i, parent] = prices[i, child], map_indices[i, child]
        parent = child
    prices[i, parent], map_indices[i, parent] = price, map_index
