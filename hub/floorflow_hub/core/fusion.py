"""Fusion of duplicate detections of one person by sources whose views overlap."""

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_common.jit import jit_kernel

MAX_FUSION_DISTANCE_METERS = 0.38  # Two people stand at least 0.4 m apart.
# Of the spatial hash. A position's neighbors are then within a block of 2x2 cells.
HASH_CELL_METERS = 2.01 * MAX_FUSION_DISTANCE_METERS


def fuse_positions(
    time_bins: Int64Array, positions: Float64Array, source_indices: Int64Array
) -> tuple[Int64Array, Float64Array]:
    """Replace each cluster of nearby rows in one time bin by its mean; return (bins, positions).

    Clustering is greedy single linkage, closest pair first, and never joins two rows of one
    source. `positions` has shape (rows, 2 or more); columns after x and y are averaged too.
    """
    if not len(source_indices) or (source_indices == source_indices[0]).all():
        return time_bins, positions
    time_bins = np.require(time_bins, np.int64, ["C", "W"])
    positions = np.require(positions, float, ["C", "W"])
    source_indices = np.require(source_indices, np.int64, ["C", "W"])
    pairs, distances = _find_close_pairs(time_bins, positions, source_indices)
    roots = _merge_pairs(pairs.take(np.argsort(distances, kind="stable"), axis=0), source_indices)
    root_rows, means = _average_clusters(roots, positions)
    return time_bins[root_rows], means


@jit_kernel
def _find_close_pairs(
    time_bins: Int64Array, positions: Float64Array, source_indices: Int64Array
) -> tuple[Int64Array, Float64Array]:
    """Return the pairs of rows that may be fused, shape (pairs, 2), and their distances.

    The pairs are (i, j) with i < j, sorted by j and then by i.
    """
    slot_mask = (1 << int(np.log2(4 * len(positions)))) - 1
    # A hash table with chaining, of the rows before j.
    last_rows, previous_rows = np.full(slot_mask + 1, -1), np.empty(len(positions), np.int64)
    found = [(0, 0, 0.0)][:0]  # Numba infers a list's type from its first item.
    for j in range(len(positions)):
        x, y, time_bin = positions[j, 0], positions[j, 1], time_bins[j]
        first_index = len(found)
        for cell in range(4):
            offset_x, offset_y = cell % 2 - 0.5, cell // 2 - 0.5
            i = last_rows[_hash_cell(time_bin, x, y, offset_x, offset_y) & slot_mask]
            while i >= 0:
                if source_indices[i] != source_indices[j] and time_bins[i] == time_bin:
                    dx, dy = positions[i, 0] - x, positions[i, 1] - y
                    if dx * dx + dy * dy <= MAX_FUSION_DISTANCE_METERS**2:
                        found.append((i, j, np.hypot(dx, dy)))
                i = previous_rows[i]
        for end in range(first_index + 1, len(found)):  # An insertion sort of this row's pairs.
            k = end
            while k > first_index and found[k][0] < found[k - 1][0]:
                found[k], found[k - 1] = found[k - 1], found[k]
                k -= 1
        slot = _hash_cell(time_bin, x, y, 0.0, 0.0) & slot_mask
        previous_rows[j], last_rows[slot] = last_rows[slot], j
    pairs, distances = np.empty((len(found), 2), np.int64), np.empty(len(found))
    for k in range(len(found)):
        pairs[k, 0], pairs[k, 1], distances[k] = found[k]
    return pairs, distances


@jit_kernel
def _hash_cell(time_bin: int, x: float, y: float, offset_x: float, offset_y: float) -> int:
    """Return a hash of the time bin and the cell that contains (x, y) plus an offset in cells."""
    column = int(np.floor(x / HASH_CELL_METERS + offset_x))
    row = int(np.floor(y / HASH_CELL_METERS + offset_y))
    return time_bin * 73_856_093 + row * 19_349_663 + column


@jit_kernel
def _average_clusters(
    roots: Int64Array, positions: Float64Array
) -> tuple[Int64Array, Float64Array]:
    """Return the root row of each cluster, ascending, and the mean of the cluster's rows."""
    root_rows, cluster_indices = np.empty(len(roots), np.int64), np.empty(len(roots), np.int64)
    cluster_count = 0
    for row in range(len(roots)):
        root_rows[cluster_count], cluster_indices[row] = row, cluster_count
        cluster_count += roots[row] == row
    means, sizes = np.zeros((cluster_count, positions.shape[1])), np.zeros(cluster_count)
    for row in range(len(roots)):
        cluster = cluster_indices[roots[row]]
        sizes[cluster] += 1
        for column in range(positions.shape[1]):
            means[cluster, column] += positions[row, column]
    for cluster in range(cluster_count):
        for column in range(positions.shape[1]):
            means[cluster, column] /= sizes[cluster]
    return root_rows[:cluster_count], means


@jit_kernel
def _merge_pairs(pairs: Int64Array, source_indices: Int64Array) -> Int64Array:
    """Merge the clusters of each pair unless they have a common source; return each row's root."""
    roots = np.arange(len(source_indices))
    next_rows = np.arange(len(source_indices))  # Each cluster is a circular linked list.
    for k in range(len(pairs)):
        root_a, root_b = roots[pairs[k, 0]], roots[pairs[k, 1]]
        if root_a != root_b and not _has_common_source(root_a, root_b, next_rows, source_indices):
            row = root_b
            while roots[row] == root_b:
                roots[row] = root_a
                row = next_rows[row]
            next_rows[root_a], next_rows[root_b] = next_rows[root_b], next_rows[root_a]
    return roots


@jit_kernel
def _has_common_source(
    root_a: int, root_b: int, next_rows: Int64Array, source_indices: Int64Array
) -> bool:
    """Return whether any one source has a row in both clusters."""
    i, j = root_a, root_b
    while source_indices[i] != source_indices[j]:
        j = next_rows[j]
        if j == root_b:
            i = next_rows[i]
            if i == root_a:
                return False
    return True
