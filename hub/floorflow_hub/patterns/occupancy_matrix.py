"""The input of pattern analysis: validated occupancy maps, their observed cells and their times."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy import sparse

from floorflow_common.array_types import (
    AnyArray,
    BoolArray,
    Float32Array,
    Float64Array,
    FloatArray,
    Int64Array,
)
from floorflow_common.errors import InputError

MIN_COVERAGE_FRACTION = 0.25  # A cell with less coverage of a period counts as unobserved in it.
MIN_OBSERVED_MASS_FRACTION = 0.25  # A period that observed less of the mean mass has no data.
MAX_CANDIDATE_MASK_COUNT = 16
BLOCK_ROW_COUNT = 2048  # Maps processed at a time, so that temporary arrays stay small.


@dataclass(frozen=True)
class CellDetail:
    """The original cells of a matrix whose columns are pooled. Gatherings are detected in these."""

    values: sparse.csr_array  # (periods, cells): only the values well above the cell's mean
    mean_map: Float32Array  # (cells,)
    column_indices: Int64Array  # (cells,): the column that each is pooled into


@dataclass(frozen=True)
class OccupancyMatrix:
    """For each period and cell, the occupied fraction of the observed time; 0 if unobserved.

    A map's sum, its mass, is the mean number of occupied cells, which approximates people.
    """

    values: FloatArray  # (periods, cells)
    cell_masks: BoolArray  # (masks, cells): the distinct sets of observed cells
    mask_indices: Int64Array  # (periods,): each period's row of `cell_masks`
    coverage: Float64Array  # (periods,): the mean coverage of each period's observed cells
    times: Float64Array | None  # (periods,): start times in seconds
    detail: CellDetail | None = None

    @classmethod
    def from_maps(
        cls,
        maps: ArrayLike,
        coverage: ArrayLike | None = None,
        times: ArrayLike | None = None,
        detail: CellDetail | None = None,
    ) -> OccupancyMatrix:
        """Validate the arguments of `self_expression`, and divide `maps` by `coverage`."""
        values = _validate_matrix("maps", maps)
        times = None if times is None else _validate_times(times, len(values))
        if coverage is None:
            full_mask = np.ones((1, values.shape[1]), bool)
            return cls(
                values, full_mask, np.zeros(len(values), int), np.ones(len(values)), times, detail
            )
        coverage = _validate_matrix("coverage", coverage)
        if coverage.shape != values.shape:
            raise InputError(
                f"coverage has shape {coverage.shape}; expected that of maps, {values.shape}"
            )
        if coverage.max(initial=0) > 1 + 1e-6:
            raise InputError(f"coverage reaches {coverage.max():g}; use fractions from 0 to 1")
        is_observed = coverage >= MIN_COVERAGE_FRACTION
        index_by_mask: dict[bytes, int] = {}
        mask_indices = np.array(
            [index_by_mask.setdefault(row.tobytes(), len(index_by_mask)) for row in is_observed],
            int,
        )
        return cls(
            np.divide(values, coverage, out=np.zeros(values.shape, np.float32), where=is_observed),
            is_observed[np.unique(mask_indices, return_index=True)[1]],
            mask_indices,
            coverage.sum(axis=1, where=is_observed) / np.maximum(is_observed.sum(axis=1), 1),
            times,
            detail,
        )

    def __len__(self) -> int:
        return len(self.values)

    def take_periods(self, rows: Int64Array) -> OccupancyMatrix:
        """Return a float32 copy of the periods `rows`, or `self` if that is all, in order."""
        if len(rows) == len(self) and (rows == np.arange(len(self))).all():
            return self
        times = None if self.times is None else self.times[rows]
        used_masks, mask_indices = np.unique(self.mask_indices[rows], return_inverse=True)
        values = np.empty((len(rows), self.values.shape[1]), np.float32)
        for block in split_into_blocks(np.arange(len(rows))):
            values[block] = self.values[rows[block]]
        detail = replace(self.detail, values=self.detail.values[rows]) if self.detail else None
        return OccupancyMatrix(
            values, self.cell_masks[used_masks], mask_indices, self.coverage[rows], times, detail
        )

    def drop_empty_cells(self) -> OccupancyMatrix:
        """Drop the cells that are always observed and never occupied, if they are the majority.

        On a real floor they usually are, because of walls and shops.
        """
        used_cells = np.flatnonzero(self.values.any(axis=0) | ~self.cell_masks.all(axis=0))
        if not 0 < len(used_cells) < 0.5 * self.values.shape[1]:
            return self  # The copy would cost more than it saves.
        return replace(
            self,
            values=self.values.take(used_cells, axis=1),
            cell_masks=self.cell_masks.take(used_cells, axis=1),
        )

    def find_periods_observing(self, cell_mask: BoolArray) -> BoolArray:
        """Return whether each period observed every cell of `cell_mask`."""
        return np.take(self.cell_masks[:, cell_mask].all(axis=1), self.mask_indices)

    def compute_mean_map(self, rows: Int64Array) -> Float64Array:
        """Average each cell over the periods of `rows` that observed it; NaN if none did."""
        total = np.zeros(self.values.shape[1])
        for block in split_into_blocks(rows):
            total += self.values[block].sum(axis=0, dtype=np.float64)
        counts = (
            np.bincount(self.mask_indices[rows], minlength=len(self.cell_masks)) @ self.cell_masks
        )
        return np.divide(total, counts, out=np.full_like(total, np.nan), where=counts > 0)


@dataclass(frozen=True)
class CellSelection:
    """The cells that the analysis uses, and their weights."""

    cell_mask: BoolArray
    cell_weights: Float64Array  # Each cell's fraction of the mean mass; 0 outside `cell_mask`.

    @classmethod
    def from_occupancy(cls, occupancy: OccupancyMatrix) -> CellSelection:
        """Select a set of cells that holds much of the mass, and that many periods fully observe.

        A map is fitted only from maps that observed all of its cells. If every cell were kept,
        a new camera or a slightly larger view would leave new maps with no candidates.
        """
        masks = occupancy.cell_masks
        weights = np.nan_to_num(occupancy.compute_mean_map(np.arange(len(occupancy))))
        weights += (0.01 * weights.mean() + 1e-12) * masks.any(axis=0)
        mask_counts = np.bincount(occupancy.mask_indices, minlength=len(masks))
        frequent = masks[np.argsort(-mask_counts * masks.any(axis=1))[:MAX_CANDIDATE_MASK_COUNT]]
        candidates = np.vstack([frequent, np.logical_and.accumulate(frequent)])
        period_counts = np.array(
            [occupancy.find_periods_observing(mask).sum() for mask in candidates]
        )
        # The exponent trades 2% of the mass for 17% more periods, but keeps a camera that sees a
        # seventh of the mass if it was active for a third of the time.
        cell_mask = candidates[np.argmax(period_counts * (candidates @ weights) ** 8)]
        return cls(cell_mask, weights * cell_mask / max(weights @ cell_mask, 1e-30))

    def apply_mask(self, occupancy: OccupancyMatrix) -> OccupancyMatrix:
        """Return `occupancy` with every cell outside the selection zeroed and unobserved."""
        if not occupancy.cell_masks[:, ~self.cell_mask].any():
            return occupancy
        masks, new_indices = np.unique(
            occupancy.cell_masks & self.cell_mask, axis=0, return_inverse=True
        )
        return replace(
            occupancy,
            values=occupancy.values * self.cell_mask,
            cell_masks=masks,
            mask_indices=new_indices.ravel()[occupancy.mask_indices],
        )

    def compute_observed_fraction(self, occupancy: OccupancyMatrix) -> Float64Array:
        """Return the fraction of the mean mass that lies in each period's observed cells."""
        return (occupancy.cell_masks @ self.cell_weights)[occupancy.mask_indices]

    def estimate_total_mass(self, occupancy: OccupancyMatrix) -> Float64Array:
        """Extrapolate each period's mass to all selected cells; NaN if too little was observed."""
        fraction = self.compute_observed_fraction(occupancy)
        return np.divide(
            occupancy.values @ self.cell_mask.astype(occupancy.values.dtype),
            fraction,
            out=np.full(len(fraction), np.nan),
            where=fraction >= MIN_OBSERVED_MASS_FRACTION,
        )


def estimate_time_step(times: Float64Array) -> float:
    """Return the median step between distinct `times`, or infinity if there is no step."""
    steps = np.diff(np.unique(times))
    return float(np.median(steps)) if len(steps) else np.inf


def compute_time_adjacency(times: Float64Array) -> tuple[Int64Array, BoolArray]:
    """Return the argsort of `times`, and whether each consecutive pair in it has no gap."""
    order = np.argsort(times, kind="stable")
    return order, np.diff(times[order]) <= 1.5 * estimate_time_step(times)


def label_runs(mask: BoolArray, times: Float64Array) -> Int64Array:
    """Return a run id for each period. Only adjacent periods that are in `mask` have equal ids."""
    order, is_adjacent = compute_time_adjacency(times)
    run_ids = np.empty(len(times), int)
    run_ids[order] = np.cumsum(np.r_[True, ~(is_adjacent & mask[order][1:] & mask[order][:-1])])
    return run_ids


def split_into_blocks(rows: Int64Array, block_size: int = BLOCK_ROW_COUNT) -> list[Int64Array]:
    """Split `rows` into consecutive slices of at most `block_size`."""
    return [rows[start : start + block_size] for start in range(0, len(rows), block_size)]


def group_indices_by_key(keys: AnyArray) -> list[Int64Array]:
    """Return the indices of each distinct key, in ascending order of the keys."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def validate_cell_centers(centres: ArrayLike | None, cell_count: int) -> Float64Array | None:
    """Convert `centres` to a finite array of shape (cell_count, 2), or raise InputError."""
    if centres is None:
        return None
    array = _convert_to_array("centres", centres, f"({cell_count}, 2)", float)
    if array.shape != (cell_count, 2) or not np.isfinite(array).all():
        raise InputError(
            f"centres must be finite (x, y) in meters with shape ({cell_count}, 2); "
            f"got shape {array.shape}"
        )
    return array


def _convert_to_array(
    parameter_name: str, values: ArrayLike, expected_shape: str, dtype: DTypeLike | None = None
) -> AnyArray:
    """Call `np.asarray`, and raise InputError if `values` is ragged or not convertible."""
    try:
        return np.asarray(values, dtype)
    except TypeError, ValueError:
        raise InputError(
            f"{parameter_name} is not an array of numbers; expected shape {expected_shape}"
        ) from None


def _validate_matrix(parameter_name: str, values: ArrayLike) -> FloatArray:
    """Convert `values` to a contiguous non-negative matrix: float32 if it is, else float64."""
    matrix = _convert_to_array(parameter_name, values, "(periods, cells)")
    if matrix.dtype != np.float32:
        matrix = _convert_to_array(parameter_name, matrix, "(periods, cells)", float)
    matrix = np.ascontiguousarray(matrix)
    if matrix.ndim != 2:
        raise InputError(f"{parameter_name} has shape {matrix.shape}; expected (periods, cells)")
    if matrix.size and not 0 <= matrix.min() <= matrix.max() < 1e9:
        period, cell = np.argwhere(~((matrix >= 0) & (matrix < 1e9)))[0]
        value = matrix[period, cell]
        problem = "negative" if value < 0 else "infinite or too large"
        raise InputError(
            f"{parameter_name}[{period}, {cell}] is {'NaN' if np.isnan(value) else problem}; "
            "use fractions from 0 to 1, and mark unobserved cells with a coverage of 0"
        )
    return matrix


def _validate_times(times: ArrayLike, period_count: int) -> Float64Array:
    """Convert `times` to a finite array of shape (period_count,), or raise InputError."""
    array = _convert_to_array("times", times, f"({period_count},)")
    if (
        array.shape != (period_count,)
        or array.dtype.kind not in "iuf"
        or not np.isfinite(array).all()
    ):
        raise InputError(
            f"times must be finite period starts in seconds with shape ({period_count},); "
            f"got shape {array.shape} and dtype {array.dtype}"
        )
    return array.astype(float)
