"""Irregularity scores: residuals adjusted for crowd size, and scaled by a fitted threshold."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array

from .occupancy_matrix import estimate_time_step, label_runs
from .residuals import Residuals

BASELINE_IRREGULARITY = 1.0  # The score of a typical period.
RARE_THRESHOLD = 3.0
MIN_PERIOD_COUNT = 12  # With fewer periods, none is rare.
FALSE_ALARM_PROBABILITY = 1 / 4000  # Per period: one in two weeks of 5-minute periods.
# Lower limits on the excess thresholds, for floors with very little variance.
MIN_GLOBAL_THRESHOLD_RATIO = 0.1  # Of the square root of the mass.
MIN_LOCAL_THRESHOLD = 0.8  # In square roots of people.
# The largest surplus among a pooled floor's many patches is never near zero, and varies little. So
# its median counts toward MIN_LOCAL_THRESHOLD there, down to this limit.
MIN_POOLED_LOCAL_THRESHOLD = 0.25
MAX_KNOT_COUNT = 8
MAX_VALLEY_RATIO = 0.3  # The density in a valley, over the lower of the peaks on its two sides.
MAX_EXCLUDED_EVENT_COUNT = 4
PERIODS_PER_EXCLUDED_EVENT = 250
MIN_NORMAL_FRACTION = 0.85  # Of the periods, if the scores have no valley.


@dataclass(frozen=True)
class ResidualBaseline:
    """A robust regression of one residual measure's square root on noise and mass.

    The square root stabilizes the variance across floors. The fitted value is
    `noise_slope * sqrt(noise_scale) + interp(mass, knot_masses, knot_levels)`.
    """

    noise_slope: float = 0
    knot_masses: tuple[float, ...] = (0,)
    knot_levels: tuple[float, ...] = (0,)
    excess_threshold: float = np.inf  # The excess over the fitted value above which it is rare.

    @classmethod
    def from_residuals(
        cls, measure: Float64Array, residuals: Residuals, rows: Int64Array
    ) -> ResidualBaseline:
        """Fit the baseline to `rows` of `measure`, a field of `residuals`, by binned medians."""
        roots, noise = np.sqrt(measure[rows]), np.sqrt(residuals.noise_scale[rows])
        low, high = np.array_split(np.argsort(noise), 2)
        rise, run = (np.median(values[high]) - np.median(values[low]) for values in (roots, noise))
        slope = float(np.clip(rise / max(run, 1e-9), 0, np.median(roots / noise)))
        detrended = roots - slope * noise
        mass = residuals.mass[rows]
        mass_bins = np.array_split(np.argsort(mass), np.clip(len(rows) // 10, 1, MAX_KNOT_COUNT))
        knot_masses = tuple(np.median(mass[indices]) for indices in mass_bins)
        knot_levels = tuple(np.median(detrended[indices]) for indices in mass_bins)
        excess = detrended - np.interp(mass, knot_masses, knot_levels)
        return cls(slope, knot_masses, knot_levels, _estimate_excess_threshold(excess))

    @classmethod
    def from_normal_periods(
        cls,
        measure: Float64Array,
        residuals: Residuals,
        rows: Int64Array,
        times: Float64Array | None,
        exclusion_seconds: float,
    ) -> ResidualBaseline:
        """Fit the baseline to `rows` of `measure`, less the top events if there are `times`."""
        baseline = cls.from_residuals(measure, residuals, rows)
        if times is None:
            return baseline
        return baseline.refit_without_outliers(measure, residuals, rows, times, exclusion_seconds)

    def refit_without_outliers(
        self,
        measure: Float64Array,
        residuals: Residuals,
        rows: Int64Array,
        times: Float64Array,
        exclusion_seconds: float,
    ) -> ResidualBaseline:
        """Refit without the highest-scoring events, which would otherwise raise the threshold.

        The top event is always excluded. In a longer history a few more are, if they exceed twice
        the threshold that is fitted without them.
        """
        scores = replace(self, knot_masses=(0,), knot_levels=(0,)).compute_excess(
            measure, residuals
        )
        best = self
        for i in range(min(MAX_EXCLUDED_EVENT_COUNT, 1 + len(rows) // PERIODS_PER_EXCLUDED_EVENT)):
            in_event = _find_top_event(scores[rows], times[rows], exclusion_seconds)
            if not in_event.any() or (~in_event).sum() < MIN_PERIOD_COUNT:
                break
            baseline = self.from_residuals(measure, residuals, rows[~in_event])
            if (
                i == 0
                or baseline.compute_excess(measure, residuals)[rows[in_event]].max()
                > 2 * baseline.excess_threshold
            ):
                best = baseline
            rows = rows[~in_event]
        return best

    def compute_excess(self, measure: Float64Array, residuals: Residuals) -> Float64Array:
        """Return the square root of `measure` minus its fitted value, for each period."""
        # Constant extrapolation, so that an unprecedented crowd does not raise its own baseline.
        level = np.interp(residuals.mass, self.knot_masses, self.knot_levels)
        return np.sqrt(measure) - self.noise_slope * np.sqrt(residuals.noise_scale) - level


class ConstantBaseline(ResidualBaseline):
    """The median of a measure's square root, so that periods rank by the measure alone."""

    @classmethod
    def from_residuals(
        cls, measure: Float64Array, residuals: Residuals, rows: Int64Array
    ) -> ResidualBaseline:
        """Fit the baseline to `rows` of `measure`."""
        roots = np.sqrt(measure[rows])
        level = float(np.median(roots))
        return cls(knot_levels=(level,), excess_threshold=_estimate_excess_threshold(roots - level))


@dataclass(frozen=True)
class IrregularityModel:
    """The baselines of `Residuals.total` and `Residuals.local_peak`. By default nothing is rare."""

    global_baseline: ResidualBaseline = ResidualBaseline()
    local_baseline: ResidualBaseline = ResidualBaseline()
    min_local_threshold: float = MIN_LOCAL_THRESHOLD

    @classmethod
    def from_residuals(
        cls,
        residuals: Residuals,
        times: Float64Array | None,
        exclusion_seconds: float,
        *,
        is_pooled: bool = False,
    ) -> IrregularityModel:
        """Fit both baselines to the normal periods. Up to about three quarters may be rare."""
        rows = np.flatnonzero(residuals.is_explained)
        if len(rows) < MIN_PERIOD_COUNT:
            return cls()
        # Only the diffuse residual is scored: on many floors someone stands still in a third of
        # the periods, and that must not form a second mode.
        scores = residuals.diffuse[rows] / residuals.noise_scale[rows]
        scores = np.log(scores + 0.02 * np.median(scores) + 1e-12)
        valley = _find_density_valley(scores)
        is_outlier = scores > (valley if np.isfinite(valley) else _find_tail_cutoff(scores))
        if times is not None:
            # A run longer than any event is a normal pattern with a higher variance.
            run_ids = label_runs(is_outlier, times[rows])
            in_long_run = np.bincount(run_ids)[
                run_ids
            ] > 1 + exclusion_seconds / estimate_time_step(times)
            # A majority is required, since a few long runs may be events adjacent by chance.
            if (is_outlier & in_long_run).sum() > 0.5 * is_outlier.sum():
                is_outlier &= ~in_long_run
        normal_rows = rows[~is_outlier]

        global_baseline = ResidualBaseline.from_normal_periods(
            residuals.total, residuals, normal_rows, times, exclusion_seconds
        )
        if np.isfinite(valley):
            # A valley is a better threshold than an extrapolation of the tail.
            threshold = _find_density_valley(
                global_baseline.compute_excess(residuals.total, residuals)[rows]
            )
            if (
                global_baseline.excess_threshold / 2
                < threshold
                < 2 * global_baseline.excess_threshold
            ):
                global_baseline = replace(global_baseline, excess_threshold=threshold)
        local_baseline = (ConstantBaseline if is_pooled else ResidualBaseline).from_normal_periods(
            residuals.local_peak, residuals, normal_rows, times, exclusion_seconds
        )
        if not is_pooled:
            return cls(global_baseline, local_baseline)
        (level,) = local_baseline.knot_levels
        min_threshold = max(MIN_LOCAL_THRESHOLD - level, MIN_POOLED_LOCAL_THRESHOLD)
        return cls(global_baseline, local_baseline, min_threshold)

    def compute_irregularity(self, residuals: Residuals) -> Float64Array:
        """Return each period's non-negative score: 1 at the baseline, and 3 at the threshold."""
        global_score = self.global_baseline.compute_excess(residuals.total, residuals)
        global_score /= np.maximum(
            self.global_baseline.excess_threshold,
            MIN_GLOBAL_THRESHOLD_RATIO * np.sqrt(residuals.mass),
        )
        local_score = self.local_baseline.compute_excess(residuals.local_peak, residuals) / max(
            self.local_baseline.excess_threshold, self.min_local_threshold
        )
        # The local score counts only when high, or its zeros would mask negative global scores.
        score = np.where(local_score > 0.5, np.maximum(global_score, local_score), global_score)
        # A map with no allowed candidate gets the baseline score, for lack of evidence.
        return np.maximum(
            BASELINE_IRREGULARITY
            + (RARE_THRESHOLD - BASELINE_IRREGULARITY) * score * residuals.is_explained,
            0,
        )


def _find_top_event(
    scores: Float64Array, times: Float64Array, exclusion_seconds: float
) -> BoolArray:
    """Mask the periods near the peak score that exceed the 97th percentile of the distant ones."""
    peak_time = times[scores.argmax()]
    is_far = np.abs(times - peak_time) > exclusion_seconds
    is_high = ~is_far & (scores > np.quantile(scores[is_far], 0.97)) if is_far.any() else is_far
    # No detectable event outlasts `exclusion_seconds`, so take the fullest window of that length.
    windows = [
        is_high & (times >= start) & (times <= start + exclusion_seconds)
        for start in times[is_high & (times <= peak_time)]
    ]
    return max(windows, key=np.count_nonzero, default=is_high)


def _find_density_valley(scores: Float64Array) -> float:
    """Return the antimode that separates a low mode of `scores` from the rest, or else infinity.

    Many high scores can be rare only if there is one. Otherwise they are normal variation.
    """
    low, high = np.quantile(scores, [0.05, 0.2])
    # The bin width scales with the low mode's width, so that a narrow valley is resolved.
    bin_width = max((high - low) / 4, np.ptp(scores) / 2000, 1e-9)
    counts = np.bincount(((scores - scores.min()) / bin_width).astype(int))
    density = scipy.ndimage.gaussian_filter1d(counts.astype(float), 3, mode="constant")
    left, right = np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1]
    # The pseudocount discounts a valley that a few periods could form by chance.
    ratios = (density + 0.15) / (np.minimum(left, right) + 0.15)
    ratios[np.cumsum(counts) < max(MIN_PERIOD_COUNT, 0.2 * len(scores))] = 1
    bins = np.flatnonzero(ratios < min(MAX_VALLEY_RATIO, 1.1 * ratios.min()))
    return float(scores.min() + bin_width * (bins[len(bins) // 2] + 0.5)) if len(bins) else np.inf


def _estimate_excess_threshold(excess: Float64Array) -> float:
    """Return the excess that normal periods exceed with FALSE_ALARM_PROBABILITY.

    A history too short to estimate so small a probability gets about one false alarm.
    """
    probability = max(FALSE_ALARM_PROBABILITY, 1 / len(excess))
    return min(_estimate_tail_quantile(excess, probability), 0.95 * excess.max())


def _estimate_tail_quantile(scores: Float64Array, probability: float) -> float:
    """Return the score exceeded with `probability`, by an exponential fit to two tail quantiles."""
    outer_tail = max(5 / len(scores), 0.01)
    inner_tail = min(6 * outer_tail, 0.6)
    low, high = np.quantile(scores, [1 - inner_tail, 1 - outer_tail])
    return float(
        high + (high - low) * np.log(outer_tail / probability) / np.log(inner_tail / outer_tail)
    )


def _find_tail_cutoff(scores: Float64Array) -> float:
    """Return the upper limit of normal scores, for outliers that are too few to form a valley.

    This is a forward search: it starts from the lowest scores, and adds those below their fitted
    tail quantile until there are no more.
    """
    sorted_scores = np.sort(scores)
    inlier_count = int(np.ceil(MIN_NORMAL_FRACTION * len(sorted_scores)))
    while True:
        cutoff = _estimate_tail_quantile(sorted_scores[:inlier_count], FALSE_ALARM_PROBABILITY)
        below_count = int(np.searchsorted(sorted_scores, cutoff, "right"))
        if below_count <= inlier_count:
            return cutoff
        inlier_count = below_count
