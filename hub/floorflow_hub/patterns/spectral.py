"""Spectral clustering of the affinity graph C + C' (section V-B), with no dense m x m array."""

import numpy as np
import scipy
from scipy import sparse

from floorflow_common.array_types import Int64Array

DEFAULT_EIGENVECTOR_COUNT = 64
# Noise connects every cluster to the others, so only one eigenvalue is exactly 0.
ZERO_EIGENVALUE_TOLERANCE = 0.1


class LaplacianSpectrum:
    """The smallest eigenpairs of the normalized Laplacian of the subgraph on `rows`."""

    def __init__(
        self, coefficients: sparse.csr_array, rows: Int64Array, min_eigenvector_count: int = 0
    ) -> None:
        adjacency = coefficients.astype(np.float32)[rows][:, rows]
        adjacency = adjacency + adjacency.T
        # The degree has a lower limit, or a weakly connected map would be a cluster of its own.
        scale = 1 / np.sqrt(np.maximum(adjacency.sum(axis=1), np.float32(0.5)))
        adjacency.data *= scale[adjacency.indices] * scale.repeat(np.diff(adjacency.indptr))
        # Subspace iteration, since Lanczos misses the repeated eigenvalues of separate clusters.
        dimension = min(max(DEFAULT_EIGENVECTOR_COUNT, min_eigenvector_count + 8), len(rows))
        basis = np.random.default_rng(0).standard_normal((len(rows), dimension), np.float32)
        for _ in range(8):
            for _ in range(8):
                basis += adjacency @ basis
            basis = np.ascontiguousarray(scipy.linalg.qr(basis, mode="economic")[0])
        ritz_values, ritz_vectors = np.linalg.eigh(basis.T @ (adjacency @ basis))
        self.eigenvalues, self._eigenvectors = 1 - ritz_values[::-1], basis @ ritz_vectors[:, ::-1]

    @property
    def cluster_count(self) -> int:
        """The paper's estimate of K: the number of zero eigenvalues."""
        return max(1, int((self.eigenvalues < ZERO_EIGENVALUE_TOLERANCE).sum()))

    def assign_clusters(self, max_cluster_count: int) -> Int64Array:
        """Return a cluster label from 0 for each row, by the pivoted QR of Damle, Minden and Ying.

        That method needs no random initialization, and keeps small clusters.
        """
        vectors = self._eigenvectors[:, :max_cluster_count]
        pivots = scipy.linalg.qr(vectors.T, mode="r", pivoting=True)[1][: vectors.shape[1]]
        left, _, right = np.linalg.svd(vectors[pivots].T)
        return np.unique(np.abs(vectors @ (left @ right)).argmax(axis=1), return_inverse=True)[1]
