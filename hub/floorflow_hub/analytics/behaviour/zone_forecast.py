"""Ridge regression forecasts of each zone's people count, from its recent past and the area's."""

from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float32Array, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel

# A zone's features are its people count, its exponential moving averages, its dead-reckoned
# counts, the mean over all zones of the one-minute average, and the constant 1.
SMOOTHING_SECONDS = (10, 60, 600)  # Time constants. The first average is the crowd vector.
DEAD_RECKONING_SECONDS = (1, 4, 8)  # Lead times for counts extrapolated at constant velocity.
PEOPLE_COUNT_FEATURE, CROWD_VECTOR_FEATURE, MINUTE_MEAN_FEATURE = range(3)
FEATURE_COUNT = 1 + len(SMOOTHING_SECONDS) + len(DEAD_RECKONING_SECONDS) + 2
STATE_HORIZONS_SECONDS = (1, 10, 60)
PEOPLE_HORIZONS_SECONDS = (60, 300)
MAX_HORIZON_SECONDS = max(PEOPLE_HORIZONS_SECONDS)
# The (horizon, feature) of each forecast.
TARGETS = [
    *((horizon, CROWD_VECTOR_FEATURE) for horizon in STATE_HORIZONS_SECONDS),
    *((horizon, PEOPLE_COUNT_FEATURE) for horizon in PEOPLE_HORIZONS_SECONDS),
]
# The weight of a zone's prior, in seconds of data for each second of the horizon.
PRIOR_WEIGHT_PER_HORIZON_SECOND = 2.0
POOLED_PENALTY_DIVISOR = 20  # The fit over all zones is regularized this many times less.


class FeatureSeries(NamedTuple):
    """The features of consecutive observed seconds."""

    features: Float32Array  # (second, zone, feature)
    history_row_count: int  # The leading rows that an earlier series already had.

    @property
    def new_crowd_vectors(self) -> Float32Array:
        """The crowd vectors after the history rows, shape (second, zone)."""
        return self.features[self.history_row_count :, :, CROWD_VECTOR_FEATURE]

    def get_lagged_slices(self, horizon_seconds: int) -> tuple[slice, slice]:
        """Return the earlier and later rows `horizon_seconds` apart, whose later rows are new."""
        later_start = min(max(self.history_row_count, horizon_seconds), len(self.features))
        return (
            slice(later_start - horizon_seconds, max(len(self.features) - horizon_seconds, 0)),
            slice(later_start, None),
        )


class ZoneFeatureExtractor:
    """Computes features incrementally, and keeps the history that the longest horizon needs."""

    _history: Float32Array

    def __init__(self, zone_count: int) -> None:
        self._zone_count = zone_count
        self._next_start_time = -np.inf
        self._reset_history()

    def extract_features(
        self, start_time: int, people_counts: Int64Array, extrapolated_counts: Int64Array
    ) -> FeatureSeries:
        """Return the history, and then the features of the seconds from `start_time`.

        The counts have shapes (second, zone) and (second, zone, lead time). A gap since the
        previous call resets the history and the moving averages.
        """
        if start_time != self._next_start_time:
            self._reset_history()
        self._next_start_time = start_time + len(people_counts)
        features = np.ones((len(people_counts), self._zone_count, FEATURE_COUNT), np.float32)
        features[..., PEOPLE_COUNT_FEATURE] = people_counts
        features[..., 1 + len(SMOOTHING_SECONDS) : -2] = extrapolated_counts
        _fill_moving_averages(features, self._averages, self._weight_totals)
        features[..., -2] = features[..., MINUTE_MEAN_FEATURE].mean(axis=1, keepdims=True)
        series = FeatureSeries(np.concatenate([self._history, features]), len(self._history))
        self._history = series.features[-MAX_HORIZON_SECONDS:].copy()
        return series

    def _reset_history(self) -> None:
        """Discard the moving averages and the past features."""
        self._averages = np.zeros((self._zone_count, len(SMOOTHING_SECONDS)))
        self._weight_totals = np.zeros(len(SMOOTHING_SECONDS))
        self._history = np.empty((0, self._zone_count, FEATURE_COUNT), np.float32)


@jit_kernel
def _fill_moving_averages(
    features: Float32Array, averages: Float64Array, weight_totals: Float64Array
) -> None:
    """Write the moving averages into `features`, and update `averages` and `weight_totals`.

    Normalizing by the accumulated weight makes each average unbiased from the first second.
    """
    decays = np.exp(-1 / np.array(SMOOTHING_SECONDS))
    for second in range(len(features)):
        for i in range(len(SMOOTHING_SECONDS)):
            weight_totals[i] = weight_totals[i] * decays[i] + 1
        for zone in range(len(averages)):
            for i in range(len(SMOOTHING_SECONDS)):
                average = (
                    averages[zone, i]
                    + (features[second, zone, PEOPLE_COUNT_FEATURE] - averages[zone, i])
                    / weight_totals[i]
                )
                # Flush to zero, since arithmetic on subnormal numbers is slow.
                features[second, zone, 1 + i] = averages[zone, i] = average if average > 1e-9 else 0


def create_normal_equations(zone_count: int) -> Float64Array:
    """Return empty normal equations, shape (target, zone, feature + 1, feature).

    For features X and target y, each matrix is `X.T @ X` with `y @ X` as an extra row.
    """
    return np.zeros((len(TARGETS), zone_count, FEATURE_COUNT + 1, FEATURE_COUNT))


def update_normal_equations(normal_equations: Float64Array, series: FeatureSeries) -> None:
    """Add the examples whose targets are in the new rows of `series`, in place."""
    features_by_zone = np.ascontiguousarray(series.features.transpose(1, 0, 2), float)
    for equations, (horizon, feature) in zip(normal_equations, TARGETS, strict=True):
        earlier, later = series.get_lagged_slices(horizon)
        regressors = features_by_zone[:, earlier]
        equations[:, :-1] += regressors.swapaxes(1, 2) @ regressors
        equations[:, -1:] += features_by_zone[:, None, later, feature] @ regressors


class RidgeForecaster:
    """A linear model for each target and zone, shrunk towards the fit over all zones."""

    def __init__(self, normal_equations: Float64Array) -> None:
        horizons = np.array([horizon for horizon, _ in TARGETS])
        example_counts = normal_equations[:, 0, -2, -1]  # The constant feature's sum of squares.
        self.is_target_ready = example_counts >= horizons
        # In the prior, the crowd vector decays exponentially towards the one-minute average.
        prior = np.zeros((len(TARGETS), 1, FEATURE_COUNT))
        prior[:, 0, CROWD_VECTOR_FEATURE] = np.exp(-horizons / SMOOTHING_SECONDS[0])
        prior[:, 0, MINUTE_MEAN_FEATURE] = 1 - prior[:, 0, CROWD_VECTOR_FEATURE]
        pooled_equations = normal_equations.mean(axis=1, keepdims=True)
        mean_squares = (
            np.diagonal(pooled_equations, axis1=2, axis2=3) / example_counts.clip(1)[:, None, None]
            + 1e-6
        )
        penalties = PRIOR_WEIGHT_PER_HORIZON_SECOND * horizons[:, None, None] * mean_squares
        self._coefficients = _solve_ridge(
            normal_equations,
            _solve_ridge(pooled_equations, prior, penalties / POOLED_PENALTY_DIVISOR),
            penalties,
        )

    def predict_targets(self, features: Float32Array) -> Float32Array:
        """Map (second, zone, feature) to non-negative forecasts, shape (target, second, zone)."""
        coefficients = self._coefficients.transpose(1, 2, 0).astype(np.float32)
        return (features.transpose(1, 0, 2) @ coefficients).transpose(2, 1, 0).clip(0)


def _solve_ridge(
    normal_equations: Float64Array, prior: Float64Array, penalties: Float64Array
) -> Float64Array:
    """Return the w that minimizes |X @ w - y|**2 + sum(penalties * (w - prior)**2)."""
    return np.linalg.solve(
        normal_equations[..., :-1, :] + penalties[..., None] * np.eye(FEATURE_COUNT),
        (normal_equations[..., -1, :] + penalties * prior)[..., None],
    )[..., 0]
