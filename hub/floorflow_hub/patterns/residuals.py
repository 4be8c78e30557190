"""Residuals of each map against its self-expression fit, in people.

The paper's L1 residual grows with the crowd. Here the reconstruction is scaled to fit the map, and
the residual is a squared Hellinger distance: in effect, the number of displaced people.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from floorflow_common.array_types import (
    BoolArray,
    Float32Array,
    Float64Array,
    FloatArray,
    Int64Array,
    IntArray,
)
from floorflow_common.jit import jit_kernel, jit_reduction_kernel

from .occupancy_matrix import CellDetail, OccupancyMatrix, group_indices_by_key, split_into_blocks

PEAK_COUNT = 4  # A period excludes three time bins, so at least one of four peaks remains.
NOISE_PSEUDOCOUNT = 20  # Added to the occupied cell count, for the noise of a nearly empty map.
MAX_DIFFUSE_CELL_RESIDUAL = 0.03  # The excess in one cell is attributed to people standing still.
MAX_PRECEDENT_DISCOUNT = 0.7  # Of that excess, where the cell was as occupied at another time.
PATCH_SIDE_METERS = 3.0  # The side of the squares in which a gathering is detected.
SPARSE_BLOCK_ROW_COUNT = 256

# Takes a block of periods, and each entry's index in that block and its cell.
type ExpectedOccupancy = Callable[[Int64Array, IntArray, IntArray], FloatArray]


class CellPeakHistory:
    """Each cell's highest occupancy in distinct time bins, as arrays of shape (PEAK_COUNT, cells).

    People stand by benches and shop windows every day, never in exactly the same way. That is
    less irregular than people standing where nobody has stood before.
    """

    def __init__(
        self, maps: FloatArray | sparse.csr_array, times: Float64Array | None, bin_seconds: float
    ) -> None:
        self._bin_seconds = bin_seconds
        cells = np.arange(maps.shape[1])
        self.peaks = np.zeros((PEAK_COUNT, len(cells)), np.float32)
        self.peak_time_bins = np.full((PEAK_COUNT, len(cells)), -np.inf)
        time_bins = self.compute_time_bins(times, maps.shape[0], is_library=True)
        for rows in group_indices_by_key(time_bins):
            bin_maps = maps[rows] if isinstance(maps, np.ndarray) else maps[rows].toarray()
            bin_peaks = bin_maps.max(axis=0)
            lowest_slots = self.peaks.argmin(axis=0)
            is_higher = bin_peaks > self.peaks[lowest_slots, cells]
            self.peaks[lowest_slots[is_higher], is_higher] = bin_peaks[is_higher]
            self.peak_time_bins[lowest_slots[is_higher], is_higher] = time_bins[rows[0]]

    def compute_time_bins(
        self, times: Float64Array | None, period_count: int, is_library: bool
    ) -> FloatArray:
        """Return each period's time bin. Periods in equal or adjacent bins may be one event.

        Without times, the bins are two apart, so that a period excludes only its own peaks.
        """
        if self._bin_seconds and times is not None:
            return np.floor(times / self._bin_seconds)
        return 2.0 * np.arange(period_count) if is_library else np.full(period_count, -2.0)


def _compute_patch_indices(cell_centers: Float64Array) -> Int64Array:
    """Return each cell's patch in four tilings, shape (4, cells).

    The tilings are offset by half a patch, so that a small group lies within one patch.
    """
    shifts = np.array([(0, 0), (0, 0.5), (0.5, 0), (0.5, 0.5)])
    patches = np.floor(cell_centers / PATCH_SIDE_METERS + shifts[:, None])
    return np.array([np.unique(tiling @ [1, 1j], return_inverse=True)[1] for tiling in patches])


class SparsePatchScorer:
    """Computes `Residuals.local_peak` for sparse maps, given the expected value of each entry."""

    def __init__(
        self,
        library: sparse.csr_array,
        times: Float64Array | None,
        exclusion_seconds: float,
        cell_centers: Float64Array,
    ) -> None:
        self.history = CellPeakHistory(library, times, exclusion_seconds)
        self._patch_indices = _compute_patch_indices(cell_centers)

    def compute_local_peaks(
        self, maps: sparse.csr_array, time_bins: FloatArray, compute_expected: ExpectedOccupancy
    ) -> Float64Array:
        """Return the largest surplus in one patch for each row of `maps`, in people."""
        local_peaks = np.zeros(maps.shape[0])
        for rows in split_into_blocks(np.arange(maps.shape[0]), SPARSE_BLOCK_ROW_COUNT):
            block = maps[rows]
            entries = block.tocoo()
            expected = compute_expected(rows, entries.row, entries.col)
            local_peaks[rows] = _compute_sparse_peaks(
                (block.indptr.astype(int), block.indices.astype(int), block.data.astype(float)),
                expected.astype(float),
                time_bins[rows],
                (self.history.peaks, self.history.peak_time_bins, self._patch_indices),
            )
        return local_peaks


@dataclass(frozen=True)
class Residuals:
    """Residual measures, each of shape (periods,). The first four are in people."""

    total: Float64Array
    diffuse: Float64Array  # The part of `total` that is spread over many cells, as by walking.
    local_peak: Float64Array  # The largest surplus of standing people in one patch.
    mass: Float64Array
    noise_scale: Float64Array  # Counting noise grows with this: occupied cells over coverage.
    is_explained: BoolArray  # False if the map had no allowed candidate.


class ResidualCalculator:
    """Computes the residuals of fits against one library of maps."""

    def __init__(
        self, library: OccupancyMatrix, exclusion_seconds: float, cell_centers: Float64Array | None
    ) -> None:
        """Index the library. Without `cell_centers`, `Residuals.local_peak` is always zero.

        If the library has a `detail`, `cell_centers` are those of its cells.
        """
        self._library = library
        self._history = CellPeakHistory(library.values, library.times, exclusion_seconds)
        self._patch_indices = np.zeros((0, library.values.shape[1]), np.int64)
        self._detail_scorer = None
        if cell_centers is not None and library.detail:
            self._detail_scorer = SparsePatchScorer(
                library.detail.values, library.times, exclusion_seconds, cell_centers
            )
        elif cell_centers is not None:
            self._patch_indices = _compute_patch_indices(cell_centers)

    def compute_residuals(
        self, targets: OccupancyMatrix, coefficients: sparse.csr_array
    ) -> Residuals:
        """Return the residuals of `targets`. `coefficients` weights library maps of unit mass."""
        time_bins = self._history.compute_time_bins(
            targets.times, len(targets), targets is self._library
        )
        total, diffuse, local_peak, mass, occupied_counts = _compute_measures(
            (targets.values, targets.cell_masks, targets.mask_indices, time_bins),
            (self._library.values, coefficients.indptr, coefficients.indices, coefficients.data),
            (self._history.peaks, self._history.peak_time_bins, self._patch_indices),
        )
        if self._detail_scorer and targets.detail:
            local_peak = self._detail_scorer.compute_local_peaks(
                targets.detail.values,
                time_bins,
                self._build_detail_expectation(targets, targets.detail, coefficients),
            )
        noise_scale = (occupied_counts + NOISE_PSEUDOCOUNT) / targets.coverage
        return Residuals(
            total, diffuse, local_peak, mass, noise_scale, np.diff(coefficients.indptr) > 0
        )

    def _build_detail_expectation(
        self, targets: OccupancyMatrix, detail: CellDetail, coefficients: sparse.csr_array
    ) -> ExpectedOccupancy:
        """Divide each column's scaled reconstruction among its cells, in proportion to their means.

        The cells of an unobserved column get infinity, so that they have no surplus.
        """
        column_means = np.bincount(detail.column_indices, detail.mean_map)
        shares = detail.mean_map / np.maximum(column_means, 1e-30)[detail.column_indices]
        library = self._library.values
        weights = coefficients.astype(library.dtype)
        weights.data /= library.sum(axis=1)[weights.indices]

        def compute_expected(rows: Int64Array, entry_rows: IntArray, cells: IntArray) -> FloatArray:
            is_observed = targets.cell_masks[targets.mask_indices[rows]]
            fitted = (weights[rows] @ library) * is_observed
            fitted /= np.maximum(fitted.sum(axis=1, keepdims=True), 1e-30)
            fitted *= np.sqrt(fitted * targets.values[rows]).sum(axis=1, keepdims=True) ** 2
            entries = entry_rows, detail.column_indices[cells]
            return np.where(is_observed[entries], fitted[entries] * shares[cells], np.inf)

        return compute_expected


@jit_reduction_kernel
def _discount_precedent(
    value: float, error: float, cell_peaks: Float32Array, time_bins: Float64Array, time_bin: float
) -> float:
    """Return a cell's squared `error` beyond the diffuse limit, less the precedent discount."""
    other_peak = 0.0
    for k in range(len(cell_peaks)):
        if abs(time_bins[k] - time_bin) > 1:
            other_peak = max(other_peak, cell_peaks[k])
    precedent = np.sqrt(other_peak / value) if other_peak < value else 1
    return (error**2 - MAX_DIFFUSE_CELL_RESIDUAL) * (1 - MAX_PRECEDENT_DISCOUNT * precedent)


@jit_kernel
def _compute_sparse_peaks(
    map_arrays: tuple[Int64Array, Int64Array, Float64Array],
    expected: Float64Array,
    time_bins: FloatArray,
    cell_arrays: tuple[Float32Array, Float64Array, Int64Array],
) -> Float64Array:
    """Return the local peak of each map in compressed sparse row form. `expected` is by entry."""
    row_offsets, cells, values = map_arrays
    peaks, peak_time_bins, patch_indices = cell_arrays
    local_peaks = np.zeros(len(time_bins))
    patch_sums = np.empty((len(patch_indices), patch_indices.max() + 1))
    for i in range(len(time_bins)):
        patch_sums[:] = 0
        for entry in range(row_offsets[i], row_offsets[i + 1]):
            t, value = cells[entry], values[entry]
            error = np.sqrt(value) - np.sqrt(expected[entry])
            if error <= 0 or error**2 <= MAX_DIFFUSE_CELL_RESIDUAL:
                continue
            excess = _discount_precedent(
                value, error, peaks[:, t], peak_time_bins[:, t], time_bins[i]
            )
            for k in range(len(patch_indices)):
                patch_sums[k, patch_indices[k, t]] += excess
                local_peaks[i] = max(local_peaks[i], patch_sums[k, patch_indices[k, t]])
    return local_peaks


@jit_reduction_kernel
def _compute_measures(
    target_arrays: tuple[FloatArray, BoolArray, Int64Array, FloatArray],
    fit_arrays: tuple[FloatArray, IntArray, IntArray, Float64Array],
    cell_arrays: tuple[Float32Array, Float64Array, Int64Array],
) -> Float64Array:
    """Return rows of total, diffuse, local peak, mass and occupied cells, shape (5, targets)."""
    targets, cell_masks, mask_indices, time_bins = target_arrays
    library, row_offsets, map_indices, weights = fit_arrays
    peaks, peak_time_bins, patch_indices = cell_arrays
    measures = np.zeros((5, len(targets)))
    reconstruction = np.empty(targets.shape[1])
    patch_sums = np.empty(patch_indices.shape)
    for i in range(len(targets)):
        target, is_observed = targets[i], cell_masks[mask_indices[i]]
        reconstruction[:] = 0
        patch_sums[:] = 0
        for entry in range(row_offsets[i], row_offsets[i + 1]):
            library_map = library[map_indices[entry]]
            observed_mass = 0.0
            for t in range(len(reconstruction)):
                observed_mass += library_map[t] * is_observed[t]
            weight = weights[entry] / observed_mass
            for t in range(len(reconstruction)):
                reconstruction[t] += weight * library_map[t]
        # The reconstruction sums to one on the observed cells, so `scale` is the least-squares
        # factor between the square roots.
        scale = standing = diffuse = local_peak = occupied_count = mass = 0.0
        for t in range(len(reconstruction)):
            scale += np.sqrt(target[t] * reconstruction[t])
            occupied_count += target[t] > 0
            mass += target[t]
        for t in range(len(reconstruction)):
            error = (np.sqrt(target[t]) - scale * np.sqrt(reconstruction[t])) * is_observed[t]
            diffuse += min(error**2, MAX_DIFFUSE_CELL_RESIDUAL)
            if error**2 <= MAX_DIFFUSE_CELL_RESIDUAL:
                continue
            excess = _discount_precedent(
                target[t], error, peaks[:, t], peak_time_bins[:, t], time_bins[i]
            )
            standing += excess
            for k in range(len(patch_indices) if error > 0 else 0):
                patch_sums[k, patch_indices[k, t]] += excess
                local_peak = max(local_peak, patch_sums[k, patch_indices[k, t]])
        measures[0, i], measures[1, i], measures[2, i] = diffuse + standing, diffuse, local_peak
        measures[3, i], measures[4, i] = mass, occupied_count
    return measures
