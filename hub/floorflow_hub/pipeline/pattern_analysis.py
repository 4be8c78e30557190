"""Incremental pattern analysis: refits an area's model when needed, and labels periods between."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Int64Array
from floorflow_hub.analytics.occupancy import OccupancyHistory
from floorflow_hub.analytics.pattern_results import PatternResults, find_rare_events, match_patterns
from floorflow_hub.core.cell_pooling import CellPooling
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.patterns.default_method import PatternModel
from floorflow_hub.patterns.expression import ProgressCallback
from floorflow_hub.patterns.findings import STATUS_RARE, STATUS_REGULAR, Findings
from floorflow_hub.patterns.occupancy_matrix import MIN_COVERAGE_FRACTION, OccupancyMatrix
from floorflow_hub.patterns.paper_method import PaperModel
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.patterns import (
    find_next_pattern_number,
    load_expected_event_maps,
    load_findings,
    load_history_patterns,
    load_patterns,
)
from floorflow_hub.storage.series import Series

from .analysis_matrix import build_matrix

REFIT_GROWTH_FACTOR = 1.25  # The model is refitted when its history exceeds its library this much.
# A rare period may belong to a new pattern, so it refits a model this old, in seconds of data.
MIN_RARE_REFIT_AGE_SECONDS = 3600
# The occupied cells of all areas' maps. A warm start keeps 8 to 12 bytes for each between analyses.
MAX_WARM_START_ENTRY_COUNT = 6_000_000


class _FittedModel(NamedTuple):
    """A model whose library is released, and the columns and periods that it was fitted to."""

    model: PatternModel | PaperModel
    pooling: CellPooling
    start_times: Int64Array


class PatternAnalyzer:
    """Analyzes one area, and keeps the fitted model, without its maps, for the next call.

    Pass `is_recurring=False` for a single analysis of a finished recording.
    """

    def __init__(self, settings: SiteSettings, *, is_recurring: bool = True) -> None:
        self._settings = settings
        self._is_recurring = is_recurring
        self._fitted: _FittedModel | None = None
        self._pattern_numbers = np.zeros(1, int)  # Indexed by the model's label.

    def analyze_series(
        self,
        series: Series,
        days: int | None = None,
        progress: ProgressCallback | None = None,
        until: float = np.inf,
    ) -> tuple[OccupancyHistory, PatternResults] | None:
        """Analyze the last `days` of stored periods up to `until`; None if there are none."""
        history = load_history(series, days, until)
        if history is None:
            return None
        findings = load_findings(series, history.start_times)
        patterns = load_patterns(series)
        matrix = build_matrix(history, self._compute_full_period_seconds(history))
        if not self._try_label_new_periods(history, matrix, findings):
            model = self._fit_model(history, matrix, progress)
            labels = model.findings.labels
            mean_maps = [
                history.build_grid_map(history.compute_mean_occupancy(np.flatnonzero(labels == i)))
                for i in range(1, labels.max() + 1)
            ]
            matched = match_patterns(
                mean_maps,
                labels,
                patterns,
                findings.labels,
                load_history_patterns(series.list_related()),
                find_next_pattern_number(series),
            )
            self._pattern_numbers = np.array([0, *(pattern.number for pattern in matched)])
            findings = replace(model.findings, labels=self._pattern_numbers[labels])
            patterns = list({pattern.number: pattern for pattern in patterns + matched}.values())
        expected_maps = load_expected_event_maps(series)
        return history, PatternResults(
            history.area_name,
            history.start_times,
            findings,
            patterns,
            find_rare_events(history, matrix, findings, self._settings.zone, expected_maps),
            history.compute_overall_map(),
        )

    def _compute_full_period_seconds(self, history: OccupancyHistory) -> int:
        """Return the observed time that counts as full coverage.

        For a recording much shorter than one period it is the longest observed time, or all the
        cells would be unknown.
        """
        if self._is_recurring:
            return history.period_seconds
        max_seconds = 0
        for _, observed in history.read_maps(np.arange(len(history.start_times))):
            max_seconds = max(max_seconds, int(observed.max()))
            if max_seconds >= MIN_COVERAGE_FRACTION * history.period_seconds:
                return history.period_seconds
        return max_seconds or history.period_seconds

    def _fit_model(
        self, history: OccupancyHistory, matrix: OccupancyMatrix, progress: ProgressCallback | None
    ) -> PatternModel | PaperModel:
        """Fit the configured method. The default one is warm-started if the cells are unchanged."""
        analysis = self._settings.analysis
        model: PatternModel | PaperModel
        if analysis.method == "paper":
            model = PaperModel(matrix, analysis.p, analysis.gamma, analysis.nsi, progress)
        else:
            fitted = self._get_compatible_model(history)
            entry_count = int(np.count_nonzero(matrix.values)) * len(self._settings.area_names)
            model = PatternModel(
                matrix,
                history.grid.compute_cell_centers()[history.pooling.cell_indices],
                progress,
                fitted.model if fitted and isinstance(fitted.model, PatternModel) else None,
                keep_warm_start=self._is_recurring and entry_count <= MAX_WARM_START_ENTRY_COUNT,
            )
        model.release_library()
        self._fitted = _FittedModel(model, history.pooling, history.start_times)
        return model

    def _try_label_new_periods(
        self, history: OccupancyHistory, matrix: OccupancyMatrix, findings: Findings
    ) -> bool:
        """Fill the unlabeled rows of `findings` in place, or return False if a refit is due."""
        if not (fitted := self._get_compatible_model(history)):
            return False
        model, _, training_times = fitted
        library_rows = np.flatnonzero(np.isin(history.start_times, training_times))
        age_seconds = history.start_times[-1] - training_times[-1]
        may_refit_early = age_seconds >= MIN_RARE_REFIT_AGE_SECONDS
        if (
            len(history.start_times) >= REFIT_GROWTH_FACTOR * len(library_rows)
            or age_seconds >= self._settings.analysis.every_hours * 3600
            or (
                may_refit_early
                and not isinstance(model, PaperModel)
                and model.has_new_scorable_cells(matrix)
            )
        ):
            return False
        rows = np.flatnonzero(findings.status == "")
        if not len(rows):
            return True
        model.restore_library(matrix.take_periods(library_rows))
        new_findings = model.label_periods(matrix.take_periods(rows))
        model.release_library()
        is_unassigned = (new_findings.status == STATUS_REGULAR) & (new_findings.labels == 0)
        if is_unassigned.any() or (may_refit_early and STATUS_RARE in new_findings.status):
            return False
        findings.labels[rows] = self._pattern_numbers[new_findings.labels]
        findings.status[rows] = new_findings.status
        findings.irregularity[rows] = new_findings.irregularity
        return True

    def _get_compatible_model(self, history: OccupancyHistory) -> _FittedModel | None:
        """Return the fitted model if it has the columns of `history`."""
        fitted = self._fitted
        return fitted if fitted and fitted.pooling.has_same_columns(history.pooling) else None
