"""Bayesian inference of a track's route, next zone and transition time (equations 6 and 7).

A route is the paper's "vocabulary": the zone sequences with one origin and one destination. Its
exit probabilities are smoothed towards those of the other routes with the same destination, and
those towards the pooled ones. One extra route, the last, represents all unknown routes.
"""

from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float32Array, Float64Array, Int64Array
from floorflow_common.jit import jit_reduction_kernel
from floorflow_hub.analytics.tracking.kalman import VX, VY

from .layout import ZoneLayout
from .statistics import BehaviourStatistics
from .zone_exits import ZoneExitModel
from .zone_sequences import ORIGIN_COLUMNS, PREVIOUS_ZONE_COLUMN, ZONE_COLUMN

MIN_ROUTE_JOURNEY_COUNT = 5  # A route with fewer journeys is unknown.
# Pseudocounts are in journeys.
PRIOR_PSEUDOCOUNT = 8.0  # The weight of the next level up in the smoothing hierarchy.
POOLED_EXIT_PSEUDOCOUNT = 0.2
POOLED_DURATION_PSEUDOCOUNT = 2
# For transitions that were never observed: the pseudocount that the known routes divide between
# them, and the probability that the unknown route takes one.
UNSEEN_TRANSITION_PSEUDOCOUNT = 0.05
UNKNOWN_ROUTE_TRANSITION_PROBABILITY = 0.1
# The prior odds of a route from another origin, for a track that starts at an entrance, and for
# one that starts elsewhere.
OTHER_ORIGIN_ODDS = 1e-4
UNKNOWN_ORIGIN_ODDS = 0.1
# A tempering exponent, since route and heading are correlated evidence about the next zone.
ROUTE_EVIDENCE_WEIGHT = 0.35
SPEED_OFFSET_MPS = 0.8  # Added to a speed before a duration is scaled by it.
PRIOR_LOG_DURATION_STD = 0.8


class RoutePredictions(NamedTuple):
    """The predictions made on entering a zone, with one row for each step.

    Origin and destination probabilities each sum to under 1. The rest is the unknown route's.
    """

    exit_probabilities: Float32Array  # (step, exit), given that the track continues
    origin_probabilities: Float32Array  # (step, entrance + 1)
    destination_probabilities: Float32Array  # (step, entrance + 1)
    label_probabilities: Float32Array  # (step, valence): of a route with that operator label
    # (step, 2): the mean and standard deviation of the log seconds to the most probable exit
    log_duration_moments: Float64Array

    def select_rows(self, indices: Int64Array) -> RoutePredictions:
        """Return the rows at `indices`."""
        return RoutePredictions._make(column.take(indices, axis=0) for column in self)

    def concatenate_rows(self, other: RoutePredictions) -> RoutePredictions:
        """Return these rows followed by those of `other`."""
        return RoutePredictions._make(
            np.concatenate([column, other[i]]) for i, column in enumerate(self)
        )


class RouteModel:
    """Smoothed transition and duration tables for the known routes and the unknown route."""

    def __init__(
        self, layout: ZoneLayout, statistics: BehaviourStatistics, route_valences: Int64Array
    ) -> None:
        """Build the tables. `route_valences` has each route's operator label, or -1."""
        self._layout = layout
        self._exit_model = ZoneExitModel.from_moments(
            statistics.entry_moments, statistics.ray_fraction_sums
        )
        origin_count = layout.entrance_count + 1
        journey_counts = statistics.journey_counts
        known_routes = np.flatnonzero(journey_counts >= MIN_ROUTE_JOURNEY_COUNT)
        origins, destinations = np.divmod(known_routes, origin_count)
        route_sums = statistics.route_transitions[..., known_routes]
        pooled_sums = statistics.pooled_transitions[..., None]

        # P(exit | zone, route), shape (zone, exit + 1, route).
        pooled_counts = pooled_sums[0] + POOLED_EXIT_PSEUDOCOUNT
        pooled_probabilities = pooled_counts / pooled_counts.sum(axis=1, keepdims=True)
        sibling_counts = route_sums[0] @ (destinations[:, None] == destinations) - route_sums[0]
        route_probabilities = _smooth_probabilities(
            route_sums[0], _smooth_probabilities(sibling_counts, pooled_probabilities)
        )

        # Each route's count of each transition. The unknown route has the pooled frequencies.
        total_count = max(journey_counts.sum(), 1)
        pseudocounts = UNSEEN_TRANSITION_PSEUDOCOUNT * journey_counts[known_routes] / total_count
        transition_counts = np.concatenate(
            [
                route_sums[0] + pseudocounts.clip(1e-6),
                pooled_sums[0] / total_count + UNKNOWN_ROUTE_TRANSITION_PROBABILITY,
            ],
            axis=-1,
            dtype=np.float32,
        )

        # The prior weight of each route given where the track starts, shape (origin, route).
        origin_weights = np.where(origins == np.arange(origin_count)[:, None], 1, OTHER_ORIGIN_ODDS)
        origin_weights[-1] = origin_weights[-1].clip(UNKNOWN_ORIGIN_ODDS)
        unknown_counts = journey_counts * (journey_counts < MIN_ROUTE_JOURNEY_COUNT)
        unknown_weights = unknown_counts.reshape(origin_count, origin_count).sum(axis=1) + 1
        self._tables = (
            np.concatenate([route_probabilities, pooled_probabilities], axis=-1, dtype=np.float32),
            transition_counts,
            transition_counts.sum(axis=1),
            np.c_[origin_weights, unknown_weights].astype(np.float32),
            _estimate_duration_moments(route_sums, pooled_sums),
        )

        # Each route's one-hot origin, destination and label. The unknown route's row is zero.
        indicators = np.c_[
            np.eye(origin_count)[origins],
            np.eye(origin_count)[destinations],
            route_valences[known_routes, None] == np.arange(3),
        ]
        self._indicators = np.vstack([indicators, np.zeros(indicators.shape[1])], dtype=np.float32)

    def predict_routes(self, steps: Float64Array, ray_fractions: Float64Array) -> RoutePredictions:
        """Return predictions from each step's origin, last transition, position and velocity."""
        exit_probabilities, route_probabilities, log_duration_moments = _infer_routes(
            steps,
            self._layout.find_entrances(steps[:, ORIGIN_COLUMNS]),
            self._exit_model.compute_likelihoods(steps, ray_fractions, self._layout),
            self._layout.neighbor_ranks,
            self._tables,
        )
        log_duration_moments[:, 0] -= np.log(compute_speed_factors(steps))
        marginals = route_probabilities @ self._indicators
        origin_count = self._layout.entrance_count + 1
        return RoutePredictions(
            exit_probabilities,
            marginals[:, :origin_count],
            marginals[:, origin_count:-3],
            marginals[:, -3:],
            log_duration_moments,
        )


def compute_speed_factors(steps: Float64Array) -> Float64Array:
    """Return the factor that normalizes each step's duration for its speed, in m/s.

    Training multiplies by it and prediction divides by it, so a faster track is expected sooner.
    """
    return np.sqrt(steps[:, VX] ** 2 + steps[:, VY] ** 2) + SPEED_OFFSET_MPS


def _smooth_probabilities(counts: Float64Array, prior: Float64Array) -> Float64Array:
    """Return the posterior mean along axis 1, under a Dirichlet prior with the mean `prior`."""
    return (counts + PRIOR_PSEUDOCOUNT * prior) / (
        counts.sum(axis=1, keepdims=True) + PRIOR_PSEUDOCOUNT
    )


def _estimate_duration_moments(route_sums: Float64Array, pooled_sums: Float64Array) -> Float32Array:
    """Return the first two raw moments of the log duration, shape (zone, exit, 2, route).

    Each level is the prior of the next: the area, the zone, the exit, and then the route.
    """

    def smooth_moments(sums: Float64Array, prior: Float64Array, pseudocount: float) -> Float64Array:
        """Return the moments from `sums` of (count, x, x**2), shrunk towards `prior`."""
        return (sums[1:] + pseudocount * prior) / (sums[0] + pseudocount)

    exit_sums = pooled_sums[:, :, :-1]
    mean = exit_sums[1].sum() / exit_sums[0].sum().clip(1)
    area_moments = np.array([mean, mean**2 + PRIOR_LOG_DURATION_STD**2]).reshape(2, 1, 1, 1)
    zone_moments = smooth_moments(
        exit_sums.sum(axis=2, keepdims=True), area_moments, POOLED_DURATION_PSEUDOCOUNT
    )
    exit_moments = smooth_moments(exit_sums, zone_moments, POOLED_DURATION_PSEUDOCOUNT)
    route_moments = smooth_moments(route_sums[:, :, :-1], exit_moments, PRIOR_PSEUDOCOUNT)
    return np.ascontiguousarray(
        np.concatenate([route_moments, exit_moments], axis=-1).transpose(1, 2, 0, 3), np.float32
    )


@jit_reduction_kernel
def _infer_routes(
    steps: Float64Array,
    origins: Int64Array,
    likelihoods: Float32Array,
    neighbor_ranks: Int64Array,
    tables: tuple[Float32Array, Float32Array, Float32Array, Float32Array, Float32Array],
) -> tuple[Float32Array, Float32Array, Float64Array]:
    """Apply Bayes' rule to each step, given the `likelihoods` of its exits, shape (step, exit).

    Returns the exit probabilities (step, exit), the route posteriors (step, route), and the mean
    and standard deviation of the normalized log duration to the most probable exit (step, 2).
    """
    transition_probabilities, transition_counts, zone_counts, origin_weights, moments = tables
    exit_count = likelihoods.shape[1]
    route_count = origin_weights.shape[1]
    exit_probabilities = np.empty(likelihoods.shape, np.float32)
    posteriors = np.empty((len(steps), route_count), np.float32)
    log_duration_moments = np.empty((len(steps), 2))
    prior = np.empty(route_count, np.float32)
    for i in range(len(steps)):
        zone, previous_zone = int(steps[i, ZONE_COLUMN]), int(steps[i, PREVIOUS_ZONE_COLUMN])
        previous_exit = neighbor_ranks[previous_zone, zone] if previous_zone >= 0 else -1
        total = np.float32(0)
        for route in range(route_count):
            journey_count = (
                transition_counts[previous_zone, previous_exit, route]
                if previous_exit >= 0
                else zone_counts[zone, route]
            )
            prior[route] = origin_weights[origins[i], route] * journey_count
            total += prior[route]
        for route in range(route_count):
            prior[route] /= total

        # The heading is evidence about the route too, but not about whether the track ends here.
        # So the likelihoods are scaled to a mean of 1 under the pooled exit probabilities.
        pooled_total = pooled_evidence = exit_total = np.float32(0)
        for j in range(exit_count):
            pooled_total += transition_probabilities[zone, j, route_count - 1]
            pooled_evidence += (
                transition_probabilities[zone, j, route_count - 1] * likelihoods[i, j]
            )
        for route in range(route_count):
            posteriors[i, route] = prior[route] * transition_probabilities[zone, exit_count, route]
        best_exit = 0
        for j in range(exit_count):
            likelihood = likelihoods[i, j] * pooled_total / pooled_evidence
            total = np.float32(0)
            for route in range(route_count):
                joint = likelihood * prior[route] * transition_probabilities[zone, j, route]
                posteriors[i, route] += joint
                total += joint
            pooled_joint = likelihood * transition_probabilities[zone, j, route_count - 1]
            exit_probabilities[i, j] = pooled_joint * (total / pooled_joint) ** np.float32(
                ROUTE_EVIDENCE_WEIGHT
            )
            exit_total += exit_probabilities[i, j]
            best_exit = (
                j if exit_probabilities[i, j] > exit_probabilities[i, best_exit] else best_exit
            )
        for j in range(exit_count):
            exit_probabilities[i, j] /= exit_total
        total = first_moment = second_moment = np.float32(0)
        for route in range(route_count):
            total += posteriors[i, route]
            first_moment += posteriors[i, route] * moments[zone, best_exit, 0, route]
            second_moment += posteriors[i, route] * moments[zone, best_exit, 1, route]
        for route in range(route_count):
            posteriors[i, route] /= total
        log_duration_moments[i, 0] = first_moment / total
        log_duration_moments[i, 1] = np.sqrt(
            np.maximum(second_moment / total - (first_moment / total) ** 2, 0.01)
        )
    return exit_probabilities, posteriors, log_duration_moments
