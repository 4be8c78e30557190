"""The solver's data structures: the candidates, the targets of a batch, and their pools."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from floorflow_common.array_types import (
    AnyArray,
    Float32Array,
    Float64Array,
    FloatArray,
    Int64Array,
)
from floorflow_common.jit import jit_kernel

CELL_BLOCK_SIZE = 32  # Cells are padded to this multiple, so vector loops have no remainder.
FLOAT32_ROUNDOFF = 2.0**-24
ABSOLUTE_TOLERANCE = 5e-8  # As a fraction of a map's mass: the rounding error of the map itself.
# The duals of a cold start fall from 1 by up to this range, and by half of it at this fraction of
# the target's mean value.
INITIAL_DUAL_RANGE = 1.27
INITIAL_DUAL_MIDPOINT = 0.34


class SparseMaps(NamedTuple):
    """Maps in compressed sparse row form: map j is `mass[j]` times its `values`."""

    row_offsets: Int64Array
    cell_indices: NDArray[np.unsignedinteger]
    values: Float32Array
    mass: Float64Array


class CandidateMaps(NamedTuple):
    """The library: candidate j is map j times `scale[j]`, with `mass[j]` on the observed cells.

    The mass is infinite for a map that no target may use.
    """

    maps: SparseMaps
    scale: Float64Array
    mass: Float64Array


class Exclusions(NamedTuple):
    """Target i may not use the library maps whose time is in [starts[i], ends[i]]."""

    library_times: Float64Array
    starts: Float64Array
    ends: Float64Array


class WarmStart(NamedTuple):
    """An earlier fit, reindexed to the current maps. A target with an empty row starts cold."""

    coefficients: sparse.csr_array
    duals: sparse.csr_array


class SparseTargets(NamedTuple):
    """Target maps in compressed sparse row form, with a dual variable for each occupied cell.

    Row i has `cell_counts[i]` entries, and is zero-padded to a multiple of `CELL_BLOCK_SIZE`.
    """

    row_offsets: Int64Array
    cell_counts: Int64Array
    cell_indices: NDArray[np.uint32]
    values: Float64Array
    duals: Float32Array
    mass: Float64Array


class Pools(NamedTuple):
    """Each target's pool of candidates, and its ADMM iterate. `admm` defines the symbols."""

    sizes: Int64Array  # (targets,)
    residuals: Float64Array  # (targets,): of `best_weights`; infinite before the first solve
    bounds: Float64Array  # (targets,): the lower bound that the duals give for the pool alone
    slots: Int64Array  # (targets, capacity): the `sizes` slots in use, and then the free ones
    map_indices: Int64Array  # (targets, capacity): by slot, like the next five; -1 if free
    outside_mass: Float32Array
    price_errors: Float32Array  # The maximum rounding error of each price.
    prices: Float32Array
    weights: Float32Array
    best_weights: Float32Array
    offsets: Float32Array  # A matrix of shape (capacity, padded cells) for each target, flattened.
    z: Float32Array  # In the entries of `SparseTargets`, like the next two.
    errors: Float32Array  # weights @ offsets
    cell_scales: Float32Array  # The typical size of an offset.


def allocate_aligned(
    shape: tuple[int, ...],
    dtype: DTypeLike = np.float32,
    allocate: Callable[..., AnyArray] = np.zeros,
) -> AnyArray:
    """Return an array aligned to 64 bytes, so that no vector load spans two cache lines."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = allocate(byte_count + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def compress_maps(maps: FloatArray) -> SparseMaps:
    """Convert `maps` (maps, cells) to sparse rows of unit mass."""
    row_offsets = np.r_[0, count_cells(maps, np.arange(len(maps))).cumsum()]
    index_type = np.uint16 if maps.shape[1] <= 1 << 16 else np.uint32
    entry_count = row_offsets[-1] + 1  # `_find_cells` writes one past the end.
    sparse_maps = SparseMaps(
        row_offsets,
        np.zeros(entry_count, index_type),
        np.zeros(entry_count, np.float32),
        np.empty(len(maps)),
    )
    _fill_maps(maps, sparse_maps)
    return sparse_maps


def build_targets(maps: FloatArray, rows: Int64Array, normalize_mass: bool) -> SparseTargets:
    """Compress `maps[rows]`, and set the duals of a cold start."""
    cell_counts = count_cells(maps, rows)
    row_offsets = np.r_[0, (cell_counts // CELL_BLOCK_SIZE + 1).cumsum() * CELL_BLOCK_SIZE]
    entry_count = row_offsets[-1]
    targets = SparseTargets(
        row_offsets,
        cell_counts,
        np.zeros(entry_count, np.uint32),
        np.zeros(entry_count),
        allocate_aligned((entry_count,)),
        np.empty(len(rows)),
    )
    _fill_targets(maps, rows, normalize_mass, targets)
    return targets


@jit_kernel
def count_cells(maps: FloatArray, rows: Int64Array) -> Int64Array:
    """Return the number of occupied cells in each of `maps[rows]`."""
    counts = np.empty(len(rows), np.int64)
    for i, row in enumerate(rows):
        count = 0
        for cell in range(maps.shape[1]):
            count += maps[row, cell] > 0
        counts[i] = count
    return counts


@jit_kernel
def _find_cells(values: FloatArray, cells: NDArray[np.unsignedinteger]) -> float:
    """Write the indices of the positive `values`, and at most one more, to `cells`; sum them."""
    count, total = 0, 0.0
    for cell in range(len(values)):
        cells[np.uint64(count)] = cell
        count += values[cell] > 0
    for t in range(count):
        total += values[cells[t]]
    return total


@jit_kernel
def _fill_maps(maps: FloatArray, sparse_maps: SparseMaps) -> None:
    """Fill in the cell indices, values and mass of `sparse_maps`."""
    row_offsets, cell_indices, values, mass = sparse_maps
    for i in range(len(maps)):
        mass[i] = total = _find_cells(maps[i], cell_indices[row_offsets[i] :])
        for entry in range(np.uint64(row_offsets[i]), np.uint64(row_offsets[i + 1])):
            values[entry] = maps[i, cell_indices[entry]] / total


@jit_kernel
def _fill_targets(
    maps: FloatArray, rows: Int64Array, normalize_mass: bool, targets: SparseTargets
) -> None:
    """Fill in the cell indices, values, duals and mass of `targets`."""
    row_offsets, cell_counts, cell_indices, values, duals, mass = targets
    for i, row in enumerate(rows):
        total = _find_cells(maps[row], cell_indices[row_offsets[i] :])
        scale = 1 / total if normalize_mass else 1.0
        mass[i] = total * scale
        # The duals reward mass on a target's high cells, and penalize it on its low cells.
        low_value = INITIAL_DUAL_MIDPOINT * total / cell_counts[i]
        for t in range(cell_counts[i]):
            entry = np.uint64(row_offsets[i] + t)
            value = maps[row, cell_indices[entry]]
            values[entry], duals[entry] = (
                value * scale,
                1 - INITIAL_DUAL_RANGE * value / (value + low_value),
            )
