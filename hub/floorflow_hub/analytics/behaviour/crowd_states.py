"""Crowd states: a SOM of crowd vectors, and a Markov model on its nodes (the paper's section 3.3).

A crowd vector is the running mean of the number of people in each zone.
"""

from dataclasses import dataclass

import numpy as np

from floorflow_common.array_types import Float32Array, Float64Array, Int64Array

from . import som
from .zone_forecast import STATE_HORIZONS_SECONDS

# Training data is measured in seconds with anyone present.
MIN_TRAINING_SECONDS = 600
MAX_RETRAINING_SECONDS = 7 * 86400  # A SOM that was trained on this much is never retrained.
RETRAINING_GROWTH_FACTOR = 4
MAX_SAMPLE_COUNT = 4000
FORECAST_PRIOR_SECONDS = 20.0  # Pseudocount for the state of the forecast vector being correct.


@dataclass
class CrowdStateModel:
    """The SOM, whose nodes are the states, and the counts of the transitions between them."""

    nodes: Float64Array  # (state, zone), in people
    training_seconds: Float64Array  # (1,): the seconds of data that the SOM was trained on
    dwell_seconds: Float64Array  # (state,): the total time in each state
    transition_counts: Float64Array  # (state, next state): transition counts
    outcome_counts: Float64Array  # (horizon, state of the forecast vector, actual state): counts

    @classmethod
    def from_sampler(
        cls, sampler: CrowdVectorSampler, row_count: int, column_count: int
    ) -> CrowdStateModel:
        """Train a SOM on the sampled vectors, and return a model whose counts are zero."""
        state_count = row_count * column_count
        return cls(
            som.train_map(sampler.vectors, row_count, column_count),
            np.array([float(sampler.total_seconds)]),
            np.zeros(state_count),
            np.zeros((state_count, state_count)),
            np.zeros((len(STATE_HORIZONS_SECONDS), state_count, state_count)),
        )

    def classify_vectors(self, vectors: Float32Array) -> Int64Array:
        """Return the state of each crowd vector in `vectors`, shape (n, zone)."""
        return som.find_nearest_nodes(vectors, self.nodes)

    def predict_transition(self, state: int) -> tuple[int, float, float] | None:
        """Return the most probable next state, its probability, and the mean seconds in `state`.

        Returns None if no transition from `state` has been counted.
        """
        if not (transition_count := self.transition_counts[state].sum()):
            return None
        next_state = int(self.transition_counts[state].argmax())
        return (
            next_state,
            float(self.transition_counts[state, next_state] / transition_count),
            float(self.dwell_seconds[state] / transition_count),
        )

    def predict_states(self, raw_forecast_states: Int64Array) -> Int64Array:
        """Return the most probable actual states, given the states of the forecast vectors.

        Both arrays have shape (horizon, second).
        """
        prior = FORECAST_PRIOR_SECONDS * np.eye(len(self.nodes))
        return np.take_along_axis(
            (self.outcome_counts + prior).argmax(axis=-1), raw_forecast_states, 1
        )


class CrowdVectorSampler:
    """A bounded systematic sample of the crowd vectors of occupied seconds. It is never stored."""

    def __init__(self, zone_count: int) -> None:
        self.vectors = np.empty((0, zone_count), np.float32)
        self.total_seconds = 0
        self._stride = 1

    def add_vectors(self, vectors: Float32Array) -> None:
        """Sample `vectors`, shape (second, zone), and double the stride when the sample is full."""
        self.vectors = np.vstack(
            [self.vectors, vectors[-self.total_seconds % self._stride :: self._stride]]
        )
        self.total_seconds += len(vectors)
        while len(self.vectors) > MAX_SAMPLE_COUNT:
            self.vectors = self.vectors[::2]
            self._stride *= 2

    def is_training_due(self, state_model: CrowdStateModel | None) -> bool:
        """Return whether there is enough data to train a first model, or replace `state_model`."""
        if state_model is None:
            return self.total_seconds >= MIN_TRAINING_SECONDS
        return bool(
            state_model.training_seconds[0] < MAX_RETRAINING_SECONDS
            and self.total_seconds >= RETRAINING_GROWTH_FACTOR * state_model.training_seconds[0]
        )
