"""Delay and detour: a journey's duration and path length against a baseline for its displacement.

The baseline consists of the medians of two log ratios. Pace is seconds per meter of path, and
tortuosity is meters of path per meter of displacement.
"""

from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float64Array

from .layout import ZoneLayout
from .statistics import LOG_RATIO_BINS, BehaviourStatistics
from .zone_sequences import (
    DISPLACEMENT_COLUMN,
    DURATION_COLUMN,
    NOMINAL_SPEED_MPS,
    ORIGIN_COLUMNS,
    PATH_LENGTH_COLUMN,
    POSITION_COLUMNS,
    ZONE_COLUMN,
)

# A straight segment at nominal speed that is added to every journey, so that the ratios are close
# to nominal during its first steps.
PADDING_METERS = 2.0
PADDING_SECONDS = PADDING_METERS / NOMINAL_SPEED_MPS
# Maps log (pace, tortuosity) to log (duration, path length) per meter of displacement.
LOG_RATIOS_TO_TOTALS = np.array([[1.0, 0.0], [1.0, 1.0]])
POOLED_MEDIAN_PSEUDOCOUNT = 3.0  # The weight of the whole area's median, in journeys.


class JourneyExcess(NamedTuple):
    """Duration and path length relative to the baseline. Both arrays have shape (n, 2)."""

    differences: Float64Array  # The delay in seconds and the detour in meters.
    log_ratios: Float64Array  # log(actual / baseline)


def compute_log_ratios(states: Float64Array) -> Float64Array:
    """Return the log pace and log tortuosity of each track state, shape (n, 2)."""
    path_meters = states[:, PATH_LENGTH_COLUMN] + PADDING_METERS
    pace = (states[:, DURATION_COLUMN] + PADDING_SECONDS) / path_meters
    tortuosity = path_meters / (states[:, DISPLACEMENT_COLUMN] + PADDING_METERS)
    return np.log(np.column_stack([pace, tortuosity]))


class JourneyBaseline:
    """The median log ratios of each route, and of each pair of origin and current zone."""

    def __init__(self, layout: ZoneLayout, statistics: BehaviourStatistics) -> None:
        self._layout = layout
        self.route_medians = _estimate_medians(statistics.final_ratio_counts)
        self._partial_medians = _estimate_medians(statistics.partial_ratio_counts)

    def compute_partial_excess(self, states: Float64Array) -> JourneyExcess:
        """Compare unfinished journeys with those from the same entrance to the same zone."""
        origins = self._layout.find_entrances(states[:, ORIGIN_COLUMNS])
        zones = states[:, ZONE_COLUMN].astype(np.int64)
        return _compute_excess(states, self._partial_medians[origins, zones])

    def compute_final_excess(self, states: Float64Array) -> JourneyExcess:
        """Compare finished journeys with those on the same route."""
        routes = self._layout.find_routes(states[:, ORIGIN_COLUMNS], states[:, POSITION_COLUMNS])
        return _compute_excess(states, self.route_medians[routes])


def compute_journey_totals(log_ratios: Float64Array, displacements: Float64Array) -> Float64Array:
    """Return the duration in seconds and the path length in meters, shape (n, 2).

    This is the inverse of `compute_log_ratios` for the given `displacements`, in meters.
    """
    totals = np.exp(log_ratios @ LOG_RATIOS_TO_TOTALS) * (displacements[:, None] + PADDING_METERS)
    return totals - (PADDING_SECONDS, PADDING_METERS)


def _compute_excess(states: Float64Array, medians: Float64Array) -> JourneyExcess:
    """Compare each track state with its row of median log ratios."""
    baseline_totals = compute_journey_totals(medians, states[:, DISPLACEMENT_COLUMN])
    return JourneyExcess(
        states[:, [DURATION_COLUMN, PATH_LENGTH_COLUMN]] - baseline_totals,
        (compute_log_ratios(states) - medians) @ LOG_RATIOS_TO_TOTALS,
    )


def _estimate_medians(histograms: Float64Array) -> Float64Array:
    """Return the medians of `histograms`, shape (..., 2, bin), shrunk towards the pooled median.

    A median within two standard errors of the pooled one is replaced by it. Without any data,
    the result is that of a straight path at nominal speed.
    """
    pooled_histogram = histograms.reshape(-1, 2, LOG_RATIO_BINS.bin_count).sum(axis=0)
    if not pooled_histogram.any():
        return np.broadcast_to(np.log([1 / NOMINAL_SPEED_MPS, 1]), histograms.shape[:-1])
    lower_quartile, pooled_median, upper_quartile = (
        LOG_RATIO_BINS.compute_quantile(pooled_histogram, level) for level in (0.25, 0.5, 0.75)
    )
    counts = histograms.sum(axis=-1)
    medians = np.zeros(counts.shape)
    medians[counts > 0] = LOG_RATIO_BINS.compute_quantile(histograms[counts > 0], 0.5)
    # The standard error of the median of n samples is about the interquartile range / sqrt(n).
    squared_margins = (2 * (upper_quartile - lower_quartile)) ** 2 / counts.clip(1)
    offsets = medians - pooled_median
    weights = (1 - squared_margins / (offsets**2).clip(1e-12)).clip(0)
    return pooled_median + offsets * weights * counts / (counts + POOLED_MEDIAN_PSEUDOCOUNT)
