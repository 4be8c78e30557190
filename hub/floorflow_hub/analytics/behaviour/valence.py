"""Valence (equation 8): a label for a journey's delay and detour. It does not measure emotion."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy

from floorflow_common.array_types import AnyArray, Float32Array, Float64Array, Int64Array
from floorflow_hub.core.settings import BehaviourSettings, PlanPosition

from .layout import ZoneLayout
from .route_inference import RoutePredictions
from .statistics import EXCESS_BINS, JOURNEY_STAGE_COUNT
from .zone_sequences import DISPLACEMENT_COLUMN, POSITION_COLUMNS

Valence = Literal["positive", "normal", "negative"]
VALENCES: tuple[Valence, ...] = ("positive", "normal", "negative")
POSITIVE_VALENCE, NORMAL_VALENCE, NEGATIVE_VALENCE = range(3)
MIN_CROWD_SIZE = 5  # An aggregate over fewer people could reveal an individual's value.
# The prior of a journey's final excess is a Gaussian around its excess so far.
PRIOR_STD_BINS = 2.5
PRIOR_PSEUDOCOUNT = 2.0


class RouteLabel(NamedTuple):
    """A valence that an operator assigned to a route. It has positions, so it survives a refit."""

    origin: PlanPosition
    destination: PlanPosition
    valence: Valence


def resolve_route_labels(labels: Sequence[RouteLabel], layout: ZoneLayout) -> Int64Array:
    """Return the index of each route's labeled valence, or -1, shape (route,).

    A label is ignored unless both of its positions are at entrances of `layout`.
    """
    valences = np.full((layout.entrance_count + 1,) * 2, -1)
    for origin, destination, valence in labels:
        entrances = layout.find_entrances(np.array([origin, destination]))
        if (entrances < layout.entrance_count).all():
            valences[tuple(entrances)] = VALENCES.index(valence)
    return valences.ravel()


def classify_valences(log_ratios: Float64Array, settings: BehaviourSettings) -> Int64Array:
    """Return the valence index of each finished journey, from its `JourneyExcess.log_ratios`."""
    quick_threshold, slow_threshold, long_threshold = _compute_log_thresholds(settings)
    return np.where(
        (log_ratios[:, 0] > slow_threshold) | (log_ratios[:, 1] > long_threshold),
        NEGATIVE_VALENCE,
        np.where(log_ratios[:, 0] < quick_threshold, POSITIVE_VALENCE, NORMAL_VALENCE),
    )


def estimate_journey_stages(
    states: Float64Array, predictions: RoutePredictions, layout: ZoneLayout
) -> Int64Array:
    """Return the expected completed fraction of each journey, as an index of a stage.

    A journey whose destination is not a known entrance is assumed to be half complete.
    """
    probabilities = predictions.destination_probabilities[:, :-1]
    displacements = states[:, DISPLACEMENT_COLUMN]
    remaining_meters = np.einsum(
        "ij,ij->i",
        probabilities,
        scipy.spatial.distance.cdist(states[:, POSITION_COLUMNS], layout.entrances),
    )
    remaining_meters += (1 - probabilities.sum(axis=1)) * displacements
    progress = displacements / (displacements + remaining_meters + 0.1)
    return (JOURNEY_STAGE_COUNT * progress).clip(0, JOURNEY_STAGE_COUNT - 1).astype(np.int64)


class ValenceModel:
    """The distribution of a journey's final valence, given its stage and its excess so far.

    The counts are of excess bins and not of valences, so new thresholds need no retraining.
    """

    def __init__(self, outcome_counts: Float64Array, settings: BehaviourSettings) -> None:
        bins = np.arange(EXCESS_BINS.bin_count)
        prior = np.exp(-(((bins[:, None] - bins) / PRIOR_STD_BINS) ** 2) / 2)
        posterior = outcome_counts + PRIOR_PSEUDOCOUNT * prior / prior.sum(axis=1, keepdims=True)
        posterior /= posterior.sum(axis=-1, keepdims=True)
        below_quick, below_slow, below_long = EXCESS_BINS.compute_fractions_below(
            _compute_log_thresholds(settings)
        )
        # Each has shape (stage, partial excess bin).
        self._quick_probabilities = posterior[0] @ below_quick
        self._slow_probabilities = 1 - posterior[0] @ below_slow
        self._long_probabilities = 1 - posterior[1] @ below_long

    def predict_probabilities(
        self, log_ratios: Float64Array, stages: Int64Array, label_probabilities: Float32Array
    ) -> Float64Array:
        """Return the probability of each valence, shape (n, 3).

        The thresholds divide the probability mass that `label_probabilities` leaves.
        """
        duration_bins, length_bins = EXCESS_BINS.find_indices(log_ratios).T
        # A detour also causes a delay, so the larger probability approximates that of the union.
        negative = np.maximum(
            self._slow_probabilities[stages, duration_bins],
            self._long_probabilities[stages, length_bins],
        )
        positive = np.minimum(self._quick_probabilities[stages, duration_bins], 1 - negative)
        by_thresholds = np.column_stack([positive, 1 - positive - negative, negative])
        return (
            label_probabilities
            + (1 - label_probabilities.sum(axis=1, keepdims=True)) * by_thresholds
        )


def find_majority_valence(counts: AnyArray) -> Int64Array:
    """Return the valence index with the highest of `counts`, shape (..., 3). A tie is normal."""
    is_max = counts == counts.max(axis=-1, keepdims=True)
    return np.where(is_max.sum(axis=-1) > 1, NORMAL_VALENCE, counts.argmax(axis=-1))


def _compute_log_thresholds(settings: BehaviourSettings) -> Float64Array:
    """Return the `quicker`, `slower` and `longer` settings as log ratios to the baseline."""
    return np.log1p([-settings.quicker, settings.slower, settings.longer])
