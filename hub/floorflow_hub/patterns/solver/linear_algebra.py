"""Dense float32 kernels on the rows `slots` of a matrix, whose width is a multiple of 32.

They round the number of rows up, so `slots` must be padded with valid rows.
"""

import numpy as np
from numpy.typing import NDArray

from floorflow_common.array_types import Float32Array, Int64Array
from floorflow_common.jit import jit_kernel

from .problem import CELL_BLOCK_SIZE
from .simd import create_zeros, load, multiply_add, store, sum_lanes

f32 = np.float32
u64 = np.uint64  # Numba checks a signed index for a negative value on each access.

LANE_COUNT = 8  # Vectors with one element for each row are zero-padded to this multiple.


@jit_kernel
def multiply_rows(
    offsets: Float32Array,
    slots: Int64Array,
    row_count: int,
    vector: Float32Array,
    out: Float32Array,
) -> None:
    """Set out = offsets[slots] @ vector, for `row_count` rounded up to a multiple of four."""
    for j in range(0, row_count, 4):
        row0, row1, row2, row3 = slots[j], slots[j + 1], slots[j + 2], slots[j + 3]
        sum0 = sum1 = sum2 = sum3 = create_zeros(16)
        for t in range(0, offsets.shape[1], 16):
            factors = load(vector, (t,), 16)
            sum0 = multiply_add(load(offsets, (row0, t), 16), factors, sum0)
            sum1 = multiply_add(load(offsets, (row1, t), 16), factors, sum1)
            sum2 = multiply_add(load(offsets, (row2, t), 16), factors, sum2)
            sum3 = multiply_add(load(offsets, (row3, t), 16), factors, sum3)
        out[j], out[j + 1] = sum_lanes(sum0), sum_lanes(sum1)
        out[j + 2], out[j + 3] = sum_lanes(sum2), sum_lanes(sum3)


@jit_kernel
def combine_rows(
    offsets: Float32Array,
    slots: Int64Array,
    row_count: int,
    weights: Float32Array,
    out: Float32Array,
) -> None:
    """Set out = weights @ offsets[slots], for `row_count` rounded up to a multiple of two."""
    for t in range(0, offsets.shape[1], CELL_BLOCK_SIZE):
        even = odd = create_zeros(CELL_BLOCK_SIZE)
        for pair in range((row_count + 1) >> 1):
            j = 2 * pair
            even = multiply_add(load(offsets, (slots[j], t), CELL_BLOCK_SIZE), weights[j], even)
            odd = multiply_add(
                load(offsets, (slots[j + 1], t), CELL_BLOCK_SIZE), weights[j + 1], odd
            )
        store(out, (t,), even + odd)


@jit_kernel
def gather_columns(
    offsets: Float32Array,
    slots: Int64Array,
    row_count: int,
    columns: NDArray[np.uint32],
    out: Float32Array,
) -> None:
    """Set out = offsets[slots][:, columns], for `row_count` rounded up to a multiple of four."""
    for j in range(0, row_count, 4):
        row0, row1 = u64(slots[j]), u64(slots[j + 1])
        row2, row3 = u64(slots[j + 2]), u64(slots[j + 3])
        for t in range(out.shape[1]):
            column = columns[t]
            out[u64(j), t], out[u64(j + 1), t] = offsets[row0, column], offsets[row1, column]
            out[u64(j + 2), t], out[u64(j + 3), t] = offsets[row2, column], offsets[row3, column]


@jit_kernel
def build_gram_matrix(
    offsets: Float32Array,
    slots: Int64Array,
    set_size: int,
    vectors: Float32Array,
    out: Float32Array,
) -> None:
    """Set the lower triangle of `out` to offsets diag(vectors[0]) offsets', in blocks of 2 by 4.

    The next two rows of `vectors` are scratch space.
    """
    for i in range(0, set_size, 2):
        for k in range(2):
            row = slots[i + k]
            for t in range(0, offsets.shape[1], 32):
                scaled = load(offsets, (row, t), 32) * load(vectors, (0, t), 32)
                store(vectors, (1 + k, t), scaled)
        for j in range(0, i + 2, 4):
            row0, row1, row2, row3 = slots[j], slots[j + 1], slots[j + 2], slots[j + 3]
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = create_zeros(8)
            for t in range(0, offsets.shape[1], 8):
                a, b = load(vectors, (1, t), 8), load(vectors, (2, t), 8)
                x0, x1 = load(offsets, (row0, t), 8), load(offsets, (row1, t), 8)
                x2, x3 = load(offsets, (row2, t), 8), load(offsets, (row3, t), 8)
                a0, b0 = multiply_add(a, x0, a0), multiply_add(b, x0, b0)
                a1, b1 = multiply_add(a, x1, a1), multiply_add(b, x1, b1)
                a2, b2 = multiply_add(a, x2, a2), multiply_add(b, x2, b2)
                a3, b3 = multiply_add(a, x3, a3), multiply_add(b, x3, b3)
            out[i, j], out[i + 1, j] = sum_lanes(a0), sum_lanes(b0)
            out[i, j + 1], out[i + 1, j + 1] = sum_lanes(a1), sum_lanes(b1)
            out[i, j + 2], out[i + 1, j + 2] = sum_lanes(a2), sum_lanes(b2)
            out[i, j + 3], out[i + 1, j + 3] = sum_lanes(a3), sum_lanes(b3)


@jit_kernel
def invert_matrix(matrix: Float32Array, size: int, factors: Float32Array) -> None:
    """Invert the positive definite matrix in the lower triangle, by Gauss-Jordan elimination.

    The rows of the result are zero-padded. `factors` is scratch space.
    """
    padded_size = -(-size // LANE_COUNT) * LANE_COUNT
    for j in range(size):
        for i in range(j):
            matrix[i, j] = matrix[j, i]
        for i in range(size, padded_size):
            matrix[j, u64(i)] = 0
    for pivot in range(size):
        reciprocal = f32(1) / matrix[pivot, pivot]
        for j in range(size):
            factors[j] = -matrix[j, pivot] * reciprocal
        for i in range(0, padded_size, LANE_COUNT):
            pivot_lanes = load(matrix, (pivot, i), LANE_COUNT)
            for j in range(size):
                lanes = load(matrix, (j, i), LANE_COUNT)
                store(matrix, (j, i), multiply_add(pivot_lanes, factors[j], lanes))
            store(matrix, (pivot, i), pivot_lanes * reciprocal)
        for j in range(size):
            matrix[j, pivot] = factors[j]
        matrix[pivot, pivot] = reciprocal
