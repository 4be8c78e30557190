"""Detection of gatherings in the cells that self-expression omits, such as a new camera's.

Too few maps observed those cells to fit them, so each is compared with its own mean and peaks.
"""

import numpy as np
from scipy import sparse

from floorflow_common.array_types import BoolArray, Float64Array

from .irregularity import (
    BASELINE_IRREGULARITY,
    MIN_PERIOD_COUNT,
    ConstantBaseline,
    IrregularityModel,
)
from .occupancy_matrix import OccupancyMatrix, estimate_time_step
from .residuals import PEAK_COUNT, Residuals, SparsePatchScorer


def find_scorable_columns(occupancy: OccupancyMatrix, exclusion_seconds: float) -> BoolArray:
    """Mask the columns that were observed for long enough to have peaks outside any one event."""
    step_seconds = np.inf if occupancy.times is None else estimate_time_step(occupancy.times)
    mask_counts = np.bincount(occupancy.mask_indices, minlength=len(occupancy.cell_masks))
    min_count = max(MIN_PERIOD_COUNT, PEAK_COUNT * exclusion_seconds / step_seconds)
    return mask_counts @ occupancy.cell_masks >= min_count


class UnselectedCellModel:
    """Scores the largest local surplus in the columns of `column_mask`. It keeps no maps."""

    def __init__(
        self,
        occupancy: OccupancyMatrix,
        column_mask: BoolArray,
        exclusion_seconds: float,
        cell_centers: Float64Array | None,
    ) -> None:
        """Fit to `occupancy`. Without `cell_centers`, all the cells form one patch."""
        self._column_mask = column_mask
        detail = occupancy.detail
        self._cells = np.flatnonzero(column_mask[detail.column_indices] if detail else column_mask)
        self._mean_map = (
            detail.mean_map if detail else occupancy.compute_mean_map(np.arange(len(occupancy)))
        )[self._cells]
        self._scorer = SparsePatchScorer(
            self._select_cells(occupancy),
            occupancy.times,
            exclusion_seconds,
            np.zeros((len(self._cells), 2)) if cell_centers is None else cell_centers[self._cells],
        )
        residuals = self._compute_residuals(occupancy, is_library=True)
        baseline = ConstantBaseline.from_normal_periods(
            residuals.local_peak,
            residuals,
            np.flatnonzero(residuals.is_explained),
            occupancy.times,
            exclusion_seconds,
        )
        self._irregularity_model = IrregularityModel(local_baseline=baseline)

    def compute_irregularity(self, occupancy: OccupancyMatrix, *, is_library: bool) -> Float64Array:
        """Return each period's score, or 0 without a surplus. `is_library` if it was fitted."""
        residuals = self._compute_residuals(occupancy, is_library=is_library)
        scores = self._irregularity_model.compute_irregularity(residuals)
        return np.where(scores > BASELINE_IRREGULARITY, scores, 0)

    def _select_cells(self, occupancy: OccupancyMatrix) -> sparse.csr_array:
        """Return the occupancy of this model's cells, shape (periods, cells)."""
        values = occupancy.detail.values if occupancy.detail else occupancy.values
        return sparse.csr_array(values[:, self._cells])

    def _compute_residuals(self, occupancy: OccupancyMatrix, *, is_library: bool) -> Residuals:
        """Return the local peaks over the mean map. The other measures are constants."""
        peaks = self._scorer.compute_local_peaks(
            self._select_cells(occupancy),
            self._scorer.history.compute_time_bins(occupancy.times, len(occupancy), is_library),
            lambda rows, entry_rows, cells: self._mean_map[cells],
        )
        zeros = np.zeros(len(occupancy))
        return Residuals(
            total=zeros,
            diffuse=zeros,
            local_peak=peaks,
            mass=zeros,
            noise_scale=np.ones(len(occupancy)),
            is_explained=occupancy.cell_masks[:, self._column_mask].any(axis=1)[
                occupancy.mask_indices
            ],
        )
