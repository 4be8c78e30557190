"""The ADMM iteration on a working set, at fixed penalties. `admm` defines the symbols."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from floorflow_common.array_types import Float32Array, Int64Array
from floorflow_common.jit import jit_kernel

from .linear_algebra import (
    LANE_COUNT,
    build_gram_matrix,
    combine_rows,
    invert_matrix,
    multiply_rows,
)
from .problem import allocate_aligned
from .simd import clip, create_zeros, load, multiply_add, store, sum_lanes

f32 = np.float32

RELAXATION = 1.4
DIAGONAL_LOADING = 2e-5  # Keeps the weight update positive definite despite float32 rounding.

# The rows of `Workspace.cell_vectors`. The Gram matrix uses the two after RHO as scratch space.
RHO, SCALED_Z, CELL_DESCENT, Z, Y, ERRORS = range(6)
# The rows of `Workspace.set_vectors`.
C, W, SLACK, SIGMA, OUTSIDE_MASS, DESCENT, C0 = range(7)


class Workspace(NamedTuple):
    """Scratch arrays, which the targets of a batch use in turn."""

    cell_vectors: Float32Array  # (6, cells)
    set_vectors: Float32Array  # (7, capacity)
    projector: Float32Array  # (capacity, capacity)
    slots: Int64Array  # The slots of the pool, with the working set first.
    free_cells: NDArray[np.uint32]  # The cells whose dual can change in this stage.
    free_offsets: Float32Array  # The working set's offsets on those cells, flattened.
    free_slots: Int64Array  # The rows of `free_offsets`: 0, 1, 2 and so on.


def allocate_workspace(cell_count: int, capacity: int) -> Workspace:
    """Return a workspace for pools of `capacity`, which must be a multiple of `LANE_COUNT`."""
    return Workspace(
        allocate_aligned((6, cell_count)),
        allocate_aligned((7, capacity)),
        allocate_aligned((capacity, capacity)),
        np.zeros(capacity, np.int64),
        np.zeros(cell_count, np.uint32),
        allocate_aligned((capacity * cell_count,)),
        np.arange(capacity),
    )


@jit_kernel
def _build_projector(matrix: Float32Array, set_size: int, vectors: Float32Array) -> None:
    """Replace the Gram matrix in `matrix` by P, and set the vector c0.

    c = P @ b + c0 minimizes c M c / 2 - b c subject to sum(c) = 1, for M = Gram + diag(sigma).
    """
    for j in range(set_size):
        matrix[j, j] = matrix[j, j] * f32(1 + DIAGONAL_LOADING) + vectors[SIGMA, j]
    row_sums = vectors[DESCENT]  # It is scratch space until the first iteration.
    invert_matrix(matrix, set_size, row_sums)
    total = f32(0)
    for i in range(0, set_size, LANE_COUNT):
        sums = create_zeros(LANE_COUNT)
        for j in range(set_size):
            sums = sums + load(matrix, (j, i), LANE_COUNT)
        store(row_sums, (i,), sums)
        total += sum_lanes(sums)
    for i in range(0, set_size, LANE_COUNT):
        c0 = load(row_sums, (i,), LANE_COUNT) / total
        store(vectors, (C0, i), c0)
        for j in range(set_size):
            store(matrix, (j, i), multiply_add(c0, -row_sums[j], load(matrix, (j, i), LANE_COUNT)))


@jit_kernel
def _update_weights(projector: Float32Array, set_size: int, vectors: Float32Array) -> None:
    """Update c from the cells' part of the descent direction, and then w and `slack`."""
    mean_descent = weight_sum = f32(0)
    for j in range(0, set_size, LANE_COUNT):
        c = load(vectors, (C, j), LANE_COUNT)
        descent = (
            load(vectors, (DESCENT, j), LANE_COUNT)
            + load(vectors, (SIGMA, j), LANE_COUNT) * (load(vectors, (W, j), LANE_COUNT) - c)
            + (load(vectors, (SLACK, j), LANE_COUNT) - load(vectors, (OUTSIDE_MASS, j), LANE_COUNT))
        )
        store(vectors, (DESCENT, j), descent)
        mean_descent += sum_lanes(descent * load(vectors, (C0, j), LANE_COUNT))
        weight_sum += sum_lanes(c)
    for j in range(0, set_size, LANE_COUNT):
        store(vectors, (DESCENT, j), load(vectors, (DESCENT, j), LANE_COUNT) - mean_descent)
    for j in range(0, set_size, LANE_COUNT):
        # c is updated incrementally, so rounding in the projector cannot shift the fixed point.
        step = load(vectors, (C0, j), LANE_COUNT) * (1 - weight_sum)
        for i in range(set_size):
            step = multiply_add(load(projector, (i, j), LANE_COUNT), vectors[DESCENT, i], step)
        c, w = load(vectors, (C, j), LANE_COUNT) + step, load(vectors, (W, j), LANE_COUNT)
        sigma = load(vectors, (SIGMA, j), LANE_COUNT)
        unconstrained = w + RELAXATION * (c - w) - load(vectors, (SLACK, j), LANE_COUNT) / sigma
        w = clip(unconstrained, 0, np.inf)
        store(vectors, (C, j), c)
        store(vectors, (W, j), w)
        store(vectors, (SLACK, j), sigma * (w - unconstrained))


@jit_kernel
def run_iterations(
    offsets: Float32Array,
    slots: Int64Array,
    set_size: int,
    z: Float32Array,
    y: Float32Array,
    errors: Float32Array,
    workspace: Workspace,
    iteration_count: int,
) -> None:
    """Run ADMM on the working set at fixed penalties, from c = w and errors = w @ offsets."""
    cell_vectors, set_vectors, projector = workspace[:3]
    cell_descent, descent, c = cell_vectors[CELL_DESCENT], set_vectors[DESCENT], set_vectors[C]
    build_gram_matrix(offsets, slots, set_size, cell_vectors, projector)
    _build_projector(projector, set_size, set_vectors)
    for t in range(0, len(z), 16):
        rho = load(cell_vectors, (RHO, t), 16)
        scaled_z = rho * load(z, (t,), 16)
        store(cell_vectors, (SCALED_Z, t), scaled_z)
        store(cell_descent, (t,), scaled_z - rho * load(errors, (t,), 16) - load(y, (t,), 16))
    for _ in range(iteration_count):
        multiply_rows(offsets, slots, set_size, cell_descent, descent)
        _update_weights(projector, set_size, set_vectors)
        combine_rows(offsets, slots, set_size, c, errors)
        for t in range(0, len(z), 16):  # Soft thresholding.
            scaled_errors = load(cell_vectors, (RHO, t), 16) * load(errors, (t,), 16)
            scaled_z = load(cell_vectors, (SCALED_Z, t), 16)
            unclipped = multiply_add(
                scaled_errors - scaled_z, RELAXATION, scaled_z + load(y, (t,), 16)
            )
            clipped = clip(unclipped, -1, 1)
            scaled_z = unclipped - clipped
            store(y, (t,), clipped)
            store(cell_vectors, (SCALED_Z, t), scaled_z)
            store(cell_descent, (t,), scaled_z - scaled_errors - clipped)
    for t in range(0, len(z), 16):
        store(z, (t,), load(cell_vectors, (SCALED_Z, t), 16) / load(cell_vectors, (RHO, t), 16))
