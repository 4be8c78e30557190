"""Clusters as linear subspaces, compared by Normalized Subspace Inclusion (NSI, equation 7)."""

from collections.abc import Sequence

import numpy as np

from floorflow_common.array_types import Float64Array, FloatArray, Int64Array

# The paper leaves a subspace's dimension open. Here it is the smallest with this much energy.
MIN_ENERGY_FRACTION = 0.9
MAX_BASIS_MAP_COUNT = 400  # A larger cluster is subsampled.


def subsample_evenly(rows: Int64Array, max_count: int) -> Int64Array:
    """Return at most `max_count` evenly spaced elements of `rows`."""
    return rows[np.linspace(0, len(rows) - 1, min(max_count, len(rows))).astype(int)]


def compute_basis(maps: FloatArray, rows: Int64Array) -> Float64Array:
    """Return the leading right singular vectors of `maps[rows]`, shape (dimension, cells)."""
    sample = maps[subsample_evenly(rows, MAX_BASIS_MAP_COUNT)].astype(float)
    energy, left_vectors = np.linalg.eigh(sample @ sample.T)
    energy, left_vectors = energy[::-1], left_vectors[:, ::-1]
    dimension = int(np.searchsorted(np.cumsum(energy), MIN_ENERGY_FRACTION * energy.sum())) + 1
    singular_values = np.sqrt(np.maximum(energy[:dimension, None], 1e-30))
    return left_vectors[:, :dimension].T @ sample / singular_values


def compute_nsi_matrix(bases: Sequence[Float64Array]) -> Float64Array:
    """Return the NSI of each pair of `bases` A and B: ||A B'||_F^2 / min(dim A, dim B)."""
    nsi = [[np.square(a @ b.T).sum() / min(len(a), len(b)) for b in bases] for a in bases]
    return np.reshape(nsi, (len(bases), len(bases)))


def compute_map_nsi(maps: FloatArray, bases: Sequence[Float64Array]) -> Float64Array:
    """Return the NSI of each map, as a 1-D subspace, with each basis, shape (maps, bases)."""
    projected_energy = np.column_stack([np.square(maps @ basis.T).sum(axis=1) for basis in bases])
    return projected_energy / np.square(maps).sum(axis=1, keepdims=True)
