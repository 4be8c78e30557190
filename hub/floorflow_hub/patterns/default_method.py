"""The default discovery method: the paper's steps, with every parameter estimated from the data."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array

from . import clustering
from .expression import ProgressCallback, SelfExpressionSolver
from .findings import STATUS_QUIET, STATUS_RARE, STATUS_REGULAR, Findings, renumber_by_frequency
from .irregularity import BASELINE_IRREGULARITY, RARE_THRESHOLD, IrregularityModel
from .occupancy_matrix import CellSelection, OccupancyMatrix, label_runs
from .residuals import ResidualCalculator, Residuals
from .solver.problem import WarmStart
from .unselected_cells import UnselectedCellModel, find_scorable_columns

# Hysteresis: a run of periods above this irregularity is rare if any one of them is.
RARE_HYSTERESIS_THRESHOLD = 2.2


class _Library(NamedTuple):
    """The parts of a model that hold maps, and so nearly all of its memory."""

    solver: SelfExpressionSolver
    residual_calculator: ResidualCalculator


class PatternModel:
    """A model of normal occupancy, fitted to a history. `findings` labels that history."""

    def __init__(
        self,
        occupancy: OccupancyMatrix,
        cell_centers: Float64Array | None = None,
        progress: ProgressCallback | None = None,
        previous_model: PatternModel | None = None,
        *,
        keep_warm_start: bool = False,
    ) -> None:
        """Fit the model to `occupancy`. `cell_centers` has shape (cells, 2), in meters.

        If `occupancy` has a `detail`, those are its cells. `previous_model` must have the same
        columns. The solver is warm-started from it if it was built with `keep_warm_start`.
        """
        self._cell_selection = CellSelection.from_occupancy(occupancy)
        self._quiet_threshold = _compute_quiet_threshold(
            self._cell_selection.estimate_total_mass(occupancy)
        )
        self.findings, active_rows, active = self._select_active_periods(occupancy)
        self._cell_centers = cell_centers
        self._times = active.times
        library = self._build_library(active)
        self._library: _Library | None = library
        warm_start = previous_model.build_warm_start(active) if previous_model else None
        fit = library.solver.fit_targets(
            active, progress=progress, warm_start=warm_start, keep_duals=keep_warm_start
        )
        self._warm_start = None if fit.duals is None else WarmStart(fit.coefficients, fit.duals)
        self._exclusion_seconds = exclusion_seconds = library.solver.exclusion_seconds
        self._extra_columns = self._find_extra_columns(occupancy)
        self._unselected_model = (
            UnselectedCellModel(occupancy, self._extra_columns, exclusion_seconds, cell_centers)
            if self._extra_columns.any()
            else None
        )
        residuals = library.residual_calculator.compute_residuals(active, fit.coefficients)
        self._irregularity_model = IrregularityModel.from_residuals(
            residuals, active.times, exclusion_seconds, is_pooled=active.detail is not None
        )
        regular_rows = self._classify_periods(
            self.findings, occupancy, active_rows, residuals, is_library=True
        )

        # Only fully observed periods are clustered, so that a failed camera cannot form a pattern.
        training_rows = regular_rows[
            self._cell_selection.compute_observed_fraction(active)[regular_rows] > 1 - 1e-6
        ]
        if len(training_rows):
            labels = clustering.cluster_maps(
                active, training_rows, fit.coefficients, exclusion_seconds
            )
        else:
            training_rows = regular_rows
            labels = np.zeros(len(regular_rows), int)
        self._mean_maps = clustering.compute_mean_maps(
            active, training_rows[labels >= 0], labels[labels >= 0]
        )
        if len(regular_rows):
            labels = clustering.assign_clusters(active, regular_rows, self._mean_maps)
            ranks = renumber_by_frequency(labels)
            self._mean_maps = self._mean_maps[labels[np.unique(ranks, return_index=True)[1]]]
            self.findings.labels[active_rows[regular_rows]] = ranks + 1

    def label_periods(self, occupancy: OccupancyMatrix) -> Findings:
        """Label periods that follow the history and have the same cells."""
        if self._library is None:
            raise RuntimeError("label_periods requires restore_library after release_library")
        findings, active_rows, active = self._select_active_periods(occupancy)
        coefficients = self._library.solver.fit_targets(active).coefficients
        residuals = self._library.residual_calculator.compute_residuals(active, coefficients)
        regular_rows = self._classify_periods(
            findings, occupancy, active_rows, residuals, is_library=False
        )
        if len(self._mean_maps):
            findings.labels[active_rows[regular_rows]] = (
                clustering.assign_clusters(active, regular_rows, self._mean_maps) + 1
            )
        return findings

    def release_library(self) -> None:
        """Free the history's maps, which only `label_periods` needs."""
        self._library = None

    def restore_library(self, occupancy: OccupancyMatrix) -> None:
        """Rebuild the library from `occupancy`: the history's periods that are still stored."""
        self._library = self._build_library(self._select_active_periods(occupancy)[2])

    def has_new_scorable_cells(self, occupancy: OccupancyMatrix) -> bool:
        """Return whether a fit to `occupancy` would score cells that this model cannot."""
        return bool((self._find_extra_columns(occupancy) & ~self._extra_columns).any())

    def build_warm_start(self, occupancy: OccupancyMatrix) -> WarmStart | None:
        """Reindex this model's fit to `occupancy` by start time; None without times or duals."""
        if self._times is None or occupancy.times is None or self._warm_start is None:
            return None
        _, old_rows, new_rows = np.intersect1d(self._times, occupancy.times, return_indices=True)
        selection = sparse.csr_array(
            (np.ones(len(old_rows), np.float32), (new_rows, old_rows)),
            shape=(len(occupancy), len(self._times)),
        )
        coefficients, duals = self._warm_start
        return WarmStart(selection @ coefficients @ selection.T, selection @ duals)

    def _build_library(self, active: OccupancyMatrix) -> _Library:
        """Index the maps of `active` for fitting and for residuals."""
        solver = SelfExpressionSolver(active, normalize_mass=True)
        return _Library(
            solver, ResidualCalculator(active, solver.exclusion_seconds, self._cell_centers)
        )

    def _find_extra_columns(self, occupancy: OccupancyMatrix) -> BoolArray:
        """Mask the columns outside the cell selection that have enough periods to be scored."""
        is_scorable = find_scorable_columns(occupancy, self._exclusion_seconds)
        return is_scorable & ~self._cell_selection.cell_mask

    def _select_active_periods(
        self, occupancy: OccupancyMatrix
    ) -> tuple[Findings, Int64Array, OccupancyMatrix]:
        """Return findings for no-data and quiet periods, and the rows and maps of the others."""
        findings = Findings.create_empty(len(occupancy), RARE_THRESHOLD)
        mass = self._cell_selection.estimate_total_mass(occupancy)  # NaN fails both comparisons.
        is_quiet = mass <= self._quiet_threshold
        findings.status[is_quiet] = STATUS_QUIET
        findings.irregularity[is_quiet] = BASELINE_IRREGULARITY
        rows = np.flatnonzero(mass > self._quiet_threshold)
        return findings, rows, self._cell_selection.apply_mask(occupancy.take_periods(rows))

    def _classify_periods(
        self,
        findings: Findings,
        occupancy: OccupancyMatrix,
        active_rows: Int64Array,
        residuals: Residuals,
        *,
        is_library: bool,
    ) -> Int64Array:
        """Fill in status and irregularity; return the indices in `active_rows` that are regular."""
        scores = findings.irregularity
        scores[active_rows] = self._irregularity_model.compute_irregularity(residuals)
        if self._unselected_model:
            extra = self._unselected_model.compute_irregularity(occupancy, is_library=is_library)
            np.maximum(scores, extra, out=scores)
        is_rare = scores > RARE_THRESHOLD
        if occupancy.times is not None and is_rare.any():
            run_ids = label_runs(scores > RARE_HYSTERESIS_THRESHOLD, occupancy.times)
            is_rare = np.isin(run_ids, run_ids[is_rare])
        findings.status[active_rows] = STATUS_REGULAR
        findings.status[is_rare] = STATUS_RARE
        return np.flatnonzero(~is_rare[active_rows])


def _compute_quiet_threshold(mass: Float64Array) -> float:
    """Return the mass (mean number of people) up to which a period is quiet.

    It is 0.1, but lower on a floor that is never busy, and up to 0.5 on one that usually is.
    """
    busy_mass = float(np.quantile(mass[mass > 0], 0.75)) if (mass > 0).any() else 0.0
    return max(min(0.1, 0.3 * busy_mass), min(0.5, 0.02 * busy_mass))
