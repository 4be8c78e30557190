"""The behaviour model's sufficient statistics, and the bins of its histograms."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array

from .layout import ZoneLayout
from .zone_forecast import create_normal_equations

MIN_STORED_COUNT = 3  # The journeys that must contribute to a statistic before it may be stored.
HEADING_SECTOR_COUNT = 16
JOURNEY_STAGE_COUNT = 4


class HistogramBins(NamedTuple):
    """Bins of equal width."""

    min_value: float
    bin_width: float
    bin_count: int

    def find_indices(self, values: Float64Array) -> Int64Array:
        """Return each value's bin. A value out of range is in the first or the last bin."""
        fractional_indices = (values - self.min_value) / self.bin_width
        return fractional_indices.clip(0, self.bin_count - 1).astype(np.int64)

    def compute_fractions_below(self, value: Float64Array | float) -> Float64Array:
        """Return the fraction of each bin that is below `value`, shape (*value.shape, bin)."""
        fractional_index = (np.asarray(value)[..., None] - self.min_value) / self.bin_width
        return (fractional_index - np.arange(self.bin_count)).clip(0, 1)

    def compute_quantile(self, counts: Float64Array, level: float) -> Float64Array:
        """Return the `level` quantile of `counts`, shape (..., bin), interpolated within its bin.

        The quantile of an empty histogram is `min_value`.
        """
        cumulative_counts = counts.cumsum(axis=-1)
        ranks = level * cumulative_counts[..., -1:]
        indices = (cumulative_counts < ranks).sum(axis=-1, keepdims=True)
        bin_counts = np.take_along_axis(counts, indices, -1)
        overshoot = (np.take_along_axis(cumulative_counts, indices, -1) - ranks) / bin_counts.clip(
            1e-9
        )
        return self.min_value + self.bin_width * (indices + (bin_counts > 0) - overshoot)[..., 0]


LOG_RATIO_BINS = HistogramBins(-2.0, 0.04, 175)  # Log pace in s/m, and log tortuosity.
LOG_TOTAL_BINS = HistogramBins(0.0, 0.04, 285)  # Log seconds, up to a day, and log meters.
EXCESS_BINS = HistogramBins(-0.9, 0.06, 42)  # log(duration or path length / its baseline)
SPEED_BINS = HistogramBins(0.0, 0.1, 40)  # m/s
ANOMALY_SCORE_BINS = HistogramBins(0.0, 1.0, 200)


@dataclass
class BehaviourStatistics:
    """All that is learned on one layout. Every array is a sum, so training only adds to them.

    An exit is a column of `ZoneLayout.neighbors`. The transition tables have one more exit, for
    tracks that end in the zone.
    """

    journey_counts: Float64Array  # (route,): journey counts
    displacement_sums: Float64Array  # (route,): sums of displacement, in meters
    # Transitions: the count, and the sums of the normalized log duration and of its square.
    route_transitions: Float64Array  # (3, zone, exit + 1, route)
    pooled_transitions: Float64Array  # (3, zone, exit + 1), over all routes
    entry_moments: Float64Array  # (zone, exit, 5, 5): see `ZoneExitModel.from_moments`
    ray_fraction_sums: Float64Array  # (zone, exit): sums of the results of `cast_rays`
    # Histograms of log pace and log tortuosity, at the end of a journey and on entering a zone.
    final_ratio_counts: Float64Array  # (route, 2, bin)
    partial_ratio_counts: Float64Array  # (origin, zone, 2, bin)
    # Histograms of log duration and log path length, including queues. Version 1 had none.
    whole_total_counts: Float64Array  # (route, 2, bin)
    outcome_counts: Float64Array  # (2, stage, partial excess bin, final excess bin): step counts
    speed_counts: Float64Array  # (zone, bin)
    heading_counts: Float64Array  # (zone, sector)
    anomaly_score_counts: Float64Array  # (anomaly type, bin): the seconds with each anomaly score
    normal_equations: Float64Array  # See `create_normal_equations`.

    @classmethod
    def from_layout(cls, layout: ZoneLayout) -> BehaviourStatistics:
        """Return zeroed statistics with the shapes that `layout` requires."""
        zone_count, exit_count = layout.neighbors.shape
        return cls(
            journey_counts=np.zeros(layout.route_count),
            displacement_sums=np.zeros(layout.route_count),
            route_transitions=np.zeros((3, zone_count, exit_count + 1, layout.route_count)),
            pooled_transitions=np.zeros((3, zone_count, exit_count + 1)),
            entry_moments=np.zeros((zone_count, exit_count, 5, 5)),
            ray_fraction_sums=np.zeros((zone_count, exit_count)),
            final_ratio_counts=np.zeros((layout.route_count, 2, LOG_RATIO_BINS.bin_count)),
            partial_ratio_counts=np.zeros(
                (layout.entrance_count + 1, zone_count, 2, LOG_RATIO_BINS.bin_count)
            ),
            whole_total_counts=np.zeros((layout.route_count, 2, LOG_TOTAL_BINS.bin_count)),
            outcome_counts=np.zeros(
                (2, JOURNEY_STAGE_COUNT, EXCESS_BINS.bin_count, EXCESS_BINS.bin_count)
            ),
            speed_counts=np.zeros((zone_count, SPEED_BINS.bin_count)),
            heading_counts=np.zeros((zone_count, HEADING_SECTOR_COUNT)),
            anomaly_score_counts=np.zeros((3, ANOMALY_SCORE_BINS.bin_count)),
            normal_equations=create_normal_equations(zone_count),
        )

    def suppress_rare_counts(self) -> BehaviourStatistics:
        """Return a shallow copy without the rare counts that could reveal one person's path."""

        def suppress_histograms(histograms: Float64Array) -> Float64Array:
            """Zero the histograms with fewer than `MIN_STORED_COUNT` samples."""
            return histograms * (histograms.sum(axis=-1, keepdims=True) >= MIN_STORED_COUNT)

        is_zone_kept = self.pooled_transitions[0].max(axis=1, keepdims=True) >= MIN_STORED_COUNT
        return replace(
            self,
            displacement_sums=self.displacement_sums * (self.journey_counts >= MIN_STORED_COUNT),
            route_transitions=self.route_transitions
            * (self.route_transitions[0] >= MIN_STORED_COUNT),
            pooled_transitions=self.pooled_transitions
            * (self.pooled_transitions[0] >= MIN_STORED_COUNT),
            entry_moments=self.entry_moments
            * (self.entry_moments[..., :1, :1] >= MIN_STORED_COUNT),
            ray_fraction_sums=self.ray_fraction_sums * is_zone_kept,
            final_ratio_counts=suppress_histograms(self.final_ratio_counts),
            partial_ratio_counts=suppress_histograms(self.partial_ratio_counts),
            whole_total_counts=suppress_histograms(self.whole_total_counts),
            speed_counts=self.speed_counts * is_zone_kept,
            heading_counts=self.heading_counts * is_zone_kept,
        )
