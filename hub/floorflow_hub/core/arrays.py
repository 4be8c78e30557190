"""Array primitives: linear-time grouping by key, integer ranges and runs."""

import numpy as np
from numpy.typing import NDArray

from floorflow_common.array_types import AnyArray, Int64Array
from floorflow_common.jit import jit_kernel

_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def argsort_by_key(keys: AnyArray) -> Int64Array:
    """Return the stable argsort of integer or non-NaN float `keys`.

    Only the distinct keys are compared, so the time is linear when many rows have the same key.
    """
    codes, first_rows = factorize_keys(keys)
    return _argsort_codes(codes, np.argsort(keys[first_rows]))


def factorize_keys(keys: AnyArray) -> tuple[Int64Array, Int64Array]:
    """Return each row's code, numbered by the first appearance of its key, and each code's row."""
    dtype = np.float64 if keys.dtype.kind == "f" else np.int64
    return _factorize_bit_patterns(np.require(keys, dtype, ["C", "W"]).view(np.uint64))


@jit_kernel
def _factorize_bit_patterns(keys: NDArray[np.uint64]) -> tuple[Int64Array, Int64Array]:
    """Factorize `keys` with an open-addressing hash table that quadruples at a load of 1/3."""
    codes = np.empty(len(keys), np.int64)
    first_rows = np.empty(len(keys), np.int64)
    hash_bits = 10
    row = code_count = 0
    while row < len(keys):
        table = np.zeros((1 << hash_bits, 2), np.uint64)  # (key, code + 1); 0 marks an empty slot.
        for code in range(code_count):
            slot = _find_slot(keys[first_rows[code]], table, hash_bits)
            table[slot, 0], table[slot, 1] = keys[first_rows[code]], code + 1
        while row < len(keys) and 3 * code_count < len(table):
            slot = _find_slot(keys[row], table, hash_bits)
            if not table[slot, 1]:
                first_rows[code_count] = row
                code_count += 1
                table[slot, 0], table[slot, 1] = keys[row], code_count
            codes[row] = np.int64(table[slot, 1]) - 1
            row += 1
        hash_bits += 2
    return codes, first_rows[:code_count].copy()


@jit_kernel
def _find_slot(key: np.uint64, table: NDArray[np.uint64], hash_bits: int) -> np.uint64:
    """Return the slot that holds `key`, or else the first empty one, by linear probing."""
    slot = (key * _FIBONACCI_HASH_MULTIPLIER) >> np.uint64(64 - hash_bits)
    while table[slot, 1] and table[slot, 0] != key:
        slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)
    return slot


@jit_kernel
def _argsort_codes(codes: Int64Array, code_order: Int64Array) -> Int64Array:
    """Return the row indices grouped by code in `code_order`, by a stable counting sort."""
    offsets = np.zeros(len(code_order), np.int64)
    order = np.empty(len(codes), np.int64)
    for code in codes:
        offsets[code] += 1
    row_count = 0
    for code in code_order:  # An exclusive prefix sum turns the counts into offsets.
        offsets[code], row_count = row_count, row_count + offsets[code]
    for row, code in enumerate(codes):
        order[offsets[code]] = row
        offsets[code] += 1
    return order


def concatenate_ranges(starts: Int64Array, counts: Int64Array) -> Int64Array:
    """Return the concatenation of `arange(start, start + count)` for each start and count."""
    offsets = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return offsets + np.arange(len(offsets))


def find_runs(values: AnyArray, max_step: float) -> AnyArray:
    """Return (first, last) of each run of sorted `values` with no step over `max_step`."""
    if not len(values):
        return np.empty((0, 2), values.dtype)
    breaks = np.flatnonzero(np.diff(values) > max_step)
    return np.column_stack([values[np.r_[0, breaks + 1]], values[np.r_[breaks, -1]]])
