"""Algorithm 1 of "Understanding People Flow in Transportation Hubs". Comments cite its lines."""

import math

import numpy as np
import scipy

from floorflow_common.array_types import Float64Array, FloatArray, Int64Array, IntArray
from floorflow_common.errors import InputError

from .expression import ProgressCallback, SelfExpressionSolver
from .findings import STATUS_QUIET, STATUS_RARE, STATUS_REGULAR, Findings, renumber_by_frequency
from .occupancy_matrix import OccupancyMatrix, split_into_blocks
from .spectral import LaplacianSpectrum
from .subspaces import compute_basis, compute_map_nsi, compute_nsi_matrix

OVERSEGMENTATION_FACTOR = 1.7  # The paper takes gamma = 17 for 10 classes, and 5 for 3.


class PaperModel:
    """The subspaces that Algorithm 1 fits to a history. `findings` labels that history."""

    def __init__(
        self,
        occupancy: OccupancyMatrix,
        p: float,
        gamma: int | None,
        nsi: float,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Fit the model to `occupancy`.

        `p` is the fraction of maps first set aside as irregular, `gamma` the number of clusters
        before merging (None to estimate it), and `nsi` the threshold for merging.
        """
        if not (0 <= p < 1 and 0 < nsi <= 1 and (gamma is None or gamma >= 1)):
            raise InputError(
                "the paper's method needs 0 <= p < 1, 0 < nsi <= 1 and gamma >= 1; "
                f"got p={p}, nsi={nsi}, gamma={gamma}"
            )
        self._nsi_threshold = nsi
        self._bases: list[Float64Array] = []
        self.findings, rows = _select_occupied_periods(occupancy)
        solver = _build_solver(occupancy, rows)
        self._solver: SelfExpressionSolver | None = solver
        library = solver.occupancy
        if not len(rows):
            return

        fit = solver.fit_targets(library, progress=progress)  # line 9
        order = np.argsort(fit.residual, kind="stable")  # line 10
        regular_rows, irregular_rows = np.split(order, [max(1, round((1 - p) * len(rows)))])
        spectrum = LaplacianSpectrum(fit.coefficients, regular_rows, gamma or 0)
        segments = spectrum.assign_clusters(  # lines 14 and 15
            gamma or math.ceil(OVERSEGMENTATION_FACTOR * spectrum.cluster_count)
        )
        # lines 16 and 17
        affinity = compute_nsi_matrix(_compute_bases(library.values, regular_rows, segments))
        merged_labels = scipy.sparse.csgraph.connected_components(affinity > nsi)[1][segments]
        self._bases = _compute_bases(library.values, regular_rows, merged_labels)
        labels = np.full(len(rows), -1)
        labels[regular_rows] = merged_labels
        for block in split_into_blocks(irregular_rows):
            labels[block] = self._assign_subspaces(library.values[block])  # line 18

        is_assigned = labels >= 0
        ranks = renumber_by_frequency(labels[is_assigned])
        self._bases = [
            self._bases[i] for i in labels[is_assigned][np.unique(ranks, return_index=True)[1]]
        ]
        self.findings.labels[rows[is_assigned]] = ranks + 1
        self.findings.status[rows] = np.where(is_assigned, STATUS_REGULAR, STATUS_RARE)
        self.findings.irregularity[rows] = fit.residual

    def label_periods(self, occupancy: OccupancyMatrix) -> Findings:
        """Label periods that follow the history, as line 18 labels the irregular maps."""
        if self._solver is None:
            raise RuntimeError("label_periods requires restore_library after release_library")
        findings, rows = _select_occupied_periods(occupancy)
        if len(rows):
            maps = occupancy.values[rows]
            findings.labels[rows] = self._assign_subspaces(maps) + 1 if self._bases else 0
            findings.status[rows] = np.where(findings.labels[rows], STATUS_REGULAR, STATUS_RARE)
            findings.irregularity[rows] = self._solver.fit_targets(
                OccupancyMatrix.from_maps(maps)
            ).residual
        return findings

    def release_library(self) -> None:
        """Free the history's maps, which only `label_periods` needs."""
        self._solver = None

    def restore_library(self, occupancy: OccupancyMatrix) -> None:
        """Rebuild the library from `occupancy`: the history's periods that are still stored."""
        self._solver = _build_solver(occupancy, _select_occupied_periods(occupancy)[1])

    def _assign_subspaces(self, maps: FloatArray) -> Int64Array:
        """Return each map's subspace of highest NSI, or -1 if none exceeds the threshold."""
        affinity = compute_map_nsi(maps, self._bases)
        return np.where(affinity.max(axis=1) > self._nsi_threshold, affinity.argmax(axis=1), -1)


def _build_solver(occupancy: OccupancyMatrix, rows: Int64Array) -> SelfExpressionSolver:
    """Use `rows` as the library. The paper ignores times, and treats unobserved cells as empty."""
    return SelfExpressionSolver(OccupancyMatrix.from_maps(occupancy.take_periods(rows).values))


def _select_occupied_periods(occupancy: OccupancyMatrix) -> tuple[Findings, Int64Array]:
    """Return findings with every observed period marked quiet, and the rows of non-empty maps."""
    findings = Findings.create_empty(len(occupancy))
    findings.status[occupancy.coverage > 0] = STATUS_QUIET
    return findings, np.flatnonzero(occupancy.values.any(axis=1))


def _compute_bases(maps: FloatArray, rows: Int64Array, labels: IntArray) -> list[Float64Array]:
    """Return an orthonormal basis for each cluster. `labels` has one element for each of `rows`."""
    return [compute_basis(maps, rows[labels == i]) for i in range(labels.max() + 1)]
