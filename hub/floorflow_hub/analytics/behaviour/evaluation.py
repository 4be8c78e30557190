"""Accuracy of a behaviour model on held-out tracks, compared with simple baselines."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from floorflow_common.array_types import AnyArray, Float64Array, Int64Array

from .model import InferenceModel
from .motion_anomalies import ANOMALY_TYPES, MotionAnomaly
from .observer import CrowdWindow
from .timeline import count_valences
from .track_predictions import ZoneSequences
from .valence import MIN_CROWD_SIZE, VALENCES, find_majority_valence
from .zone_forecast import (
    PEOPLE_COUNT_FEATURE,
    PEOPLE_HORIZONS_SECONDS,
    STATE_HORIZONS_SECONDS,
    FeatureSeries,
)
from .zone_sequences import (
    ENTRY_TIME_COLUMN,
    ORIGIN_COLUMNS,
    POSITION_COLUMNS,
    STEP_COUNT_COLUMN,
    ZONE_COLUMN,
    select_journeys,
)

MARKOV_ORDER = 3
MIN_CONFIDENT_PROBABILITY = 0.8  # For a prediction to count towards `destination_when_sure`.
STEP_SCORE_NAMES = (
    "next_zone",
    "next_zone_markov3",
    "next_zone_seconds_error",
    "destination",
    "destination_half_way",
    "destination_when_sure",
    "destination_by_origin",
    "confidence",
)


class MarkovBaseline:
    """Next-zone baseline: an order-3 Markov chain that backs off to orders 2 and 1."""

    def __init__(self, zone_count: int) -> None:
        self._radix = zone_count + 1
        # Each row has a context of each order, and then the next zone.
        self._examples = [np.empty((0, MARKOV_ORDER + 1), np.int64)]
        self._lookup_tables: list[tuple[Int64Array, Int64Array]] = []

    def add_sequences(self, sequences: ZoneSequences) -> None:
        """Add training examples. Those added after the first prediction have no effect."""
        next_zones = np.roll(sequences.steps[:, ZONE_COLUMN], -1).astype(np.int64)
        self._examples.append(
            np.c_[self._encode_contexts(sequences), next_zones][sequences.has_next_step]
        )

    def predict_next_zones(self, sequences: ZoneSequences) -> Int64Array:
        """Return the most frequent successor of each step's longest known context, or -1."""
        if not self._lookup_tables:
            *contexts_by_order, next_zones = np.vstack(self._examples).T
            self._lookup_tables = [
                self._build_lookup_table(contexts, next_zones) for contexts in contexts_by_order
            ]
        predicted_zones = np.full(len(sequences.steps), -1)
        for contexts, (keys, successors) in zip(
            self._encode_contexts(sequences).T, self._lookup_tables, strict=True
        ):
            is_known = np.isin(contexts, keys)
            predicted_zones[is_known] = successors[np.searchsorted(keys, contexts[is_known])]
        return predicted_zones

    def _encode_contexts(self, sequences: ZoneSequences) -> Int64Array:
        """Encode each step's last one, two and three zones as integers, shape (step, order).

        Each digit is a zone's index plus 1, or 0 before the start of the track.
        """
        digits = sequences.steps[:, ZONE_COLUMN].astype(np.int64) + 1
        terms = [
            np.roll(digits, lag) * (sequences.steps[:, STEP_COUNT_COLUMN] > lag) * self._radix**lag
            for lag in range(MARKOV_ORDER)
        ]
        return np.cumsum(terms, axis=0).T

    def _build_lookup_table(
        self, contexts: Int64Array, next_zones: Int64Array
    ) -> tuple[Int64Array, Int64Array]:
        """Return the sorted unique contexts, and the most frequent next zone of each."""
        pairs, counts = np.unique(contexts * self._radix + next_zones, return_counts=True)
        pairs = pairs[np.lexsort((-counts, pairs // self._radix))]
        keys, first_indices = np.unique(pairs // self._radix, return_index=True)
        return keys, pairs[first_indices] % self._radix


class ScoreAccumulator:
    """The running sum and count of each named metric, and the anomalies that were detected."""

    def __init__(self) -> None:
        self._totals: dict[str, Float64Array] = defaultdict(lambda: np.zeros(2))  # (sum, count)
        self.anomalies: list[MotionAnomaly] = []

    @classmethod
    def from_accumulators(cls, accumulators: Iterable[ScoreAccumulator]) -> ScoreAccumulator:
        """Merge `accumulators` into a new one."""
        merged = cls()
        for accumulator in accumulators:
            merged.anomalies += accumulator.anomalies
            for name, totals in accumulator._totals.items():
                merged._totals[name] += totals
        return merged

    def compute_scores(self, include_valence: bool) -> dict[str, Any]:
        """Return the scores in docs/reference/formats.md; each is None with too few samples."""
        compute_mean = self._compute_mean
        scores: dict[str, Any] = {name: compute_mean(name) for name in STEP_SCORE_NAMES}
        scores["steps"] = int(self._totals["next_zone"][1])
        scores["crowd_state"] = {
            str(horizon): {
                "right": compute_mean(f"state_correct_{horizon}"),
                "stays_the_same": compute_mean(f"state_unchanged_{horizon}"),
                "right_on_changes": compute_mean(f"state_change_correct_{horizon}"),
            }
            for horizon in STATE_HORIZONS_SECONDS
        }
        scores["forecast"] = {
            str(horizon): {
                "rms_error": compute_mean(f"squared_error_{horizon}", power=0.5),
                "rms_error_no_change": compute_mean(f"naive_squared_error_{horizon}", power=0.5),
                "mean_error": compute_mean(f"absolute_error_{horizon}"),
                "mean_error_no_change": compute_mean(f"naive_absolute_error_{horizon}"),
            }
            for horizon in PEOPLE_HORIZONS_SECONDS
        }
        scores["alerts"] = {
            anomaly_type: sum(anomaly.kind == anomaly_type for anomaly in self.anomalies)
            for anomaly_type in ANOMALY_TYPES
        }
        if include_valence:
            scores["valence"] = {
                "journeys": {
                    valence: compute_mean(f"journeys_{valence}", min_count=MIN_CROWD_SIZE)
                    for valence in VALENCES
                },
                "crowd": {valence: compute_mean(f"crowd_{valence}") for valence in VALENCES},
            }
        return scores

    def add_values(self, name: str, values: AnyArray) -> None:
        """Add each element of `values` as a sample of the metric `name`."""
        self._totals[name] += values.sum(dtype=float), values.size

    def _compute_mean(self, name: str, power: float = 1, min_count: int = 1) -> float | None:
        """Return the metric's mean raised to `power`, or None with under `min_count` samples."""
        total, count = self._totals[name]
        return round(float(total / count) ** power, 4) if count >= min_count else None


class ModelEvaluator:
    """Compares predictions with actual outcomes, and adds the results to `accumulator`."""

    def __init__(
        self,
        inference_model: InferenceModel,
        baseline: MarkovBaseline,
        route_journey_counts: Float64Array,
    ) -> None:
        """Create an evaluator. `route_journey_counts`, shape (route,), is from the training set."""
        self._inference_model = inference_model
        self._baseline = baseline
        self._top_destination_by_origin = route_journey_counts.reshape(
            inference_model.layout.entrance_count + 1, -1
        ).argmax(axis=1)
        self.accumulator = ScoreAccumulator()

    def evaluate_window(self, window: CrowdWindow) -> None:
        """Score the track predictions and crowd forecasts of `window`, and count its valences."""
        self._evaluate_sequences(window.sequences)
        for _, series in window.feature_runs:
            self._evaluate_forecasts(series)
        if self._inference_model.settings.valence:
            valence_counts = count_valences(window, self._inference_model)
            crowd_valences = find_majority_valence(valence_counts[valence_counts.any(axis=1)])
            journey_valences = self._inference_model.classify_final_valences(
                select_journeys(window.sequences.final_states)
            )
            for index, valence in enumerate(VALENCES):
                self.accumulator.add_values(f"crowd_{valence}", crowd_valences == index)
                self.accumulator.add_values(f"journeys_{valence}", journey_valences == index)

    def _evaluate_forecasts(self, series: FeatureSeries) -> None:
        """Score the forecasts of states and people counts, and the naive forecast of no change."""
        add_values = self.accumulator.add_values
        forecast = self._inference_model.forecast_crowd(series.features)
        if self._inference_model.state_model:
            for i, horizon in enumerate(STATE_HORIZONS_SECONDS):
                earlier, later = series.get_lagged_slices(horizon)
                is_correct = forecast.forecast_states[i, earlier] == forecast.current_states[later]
                is_unchanged = forecast.current_states[earlier] == forecast.current_states[later]
                add_values(f"state_correct_{horizon}", is_correct)
                add_values(f"state_unchanged_{horizon}", is_unchanged)
                add_values(f"state_change_correct_{horizon}", is_correct[~is_unchanged])
        for i, horizon in enumerate(PEOPLE_HORIZONS_SECONDS):
            earlier, later = series.get_lagged_slices(horizon)
            naive = series.features[earlier, :, PEOPLE_COUNT_FEATURE]
            actual = series.features[later, :, PEOPLE_COUNT_FEATURE]
            predicted = forecast.people_counts[i, earlier]
            if not np.isnan(predicted).any():
                add_values(f"squared_error_{horizon}", (predicted - actual) ** 2)
                add_values(f"naive_squared_error_{horizon}", (naive - actual) ** 2)
                add_values(f"absolute_error_{horizon}", abs(predicted.round() - actual))
                add_values(f"naive_absolute_error_{horizon}", abs(naive - actual))

    def _evaluate_sequences(self, sequences: ZoneSequences) -> None:
        """Score the next zone, duration and destination predicted at each non-final step."""
        add_values = self.accumulator.add_values
        layout = self._inference_model.layout
        steps = sequences.steps
        predictions = sequences.predictions
        has_next = sequences.has_next_step

        zones = steps[:, ZONE_COLUMN].astype(np.int64)
        next_zones = np.roll(zones, -1)
        predicted_zones = layout.neighbors[zones, predictions.exit_probabilities.argmax(axis=1)]
        add_values("next_zone", (predicted_zones == next_zones)[has_next])
        add_values(
            "next_zone_markov3",
            (self._baseline.predict_next_zones(sequences) == next_zones)[has_next],
        )
        durations = np.diff(steps[:, ENTRY_TIME_COLUMN], append=0)
        add_values(
            "next_zone_seconds_error",
            abs(np.exp(predictions.log_duration_moments[:, 0]) - durations)[has_next],
        )

        final_states = sequences.final_states
        tracks = sequences.track_indices
        destinations = layout.find_entrances(final_states[:, POSITION_COLUMNS])[tracks]
        probabilities = predictions.destination_probabilities
        is_correct = (probabilities.argmax(axis=1) == destinations) & probabilities.any(axis=1)
        is_half_way = (
            steps[:, STEP_COUNT_COLUMN] == (final_states[tracks, STEP_COUNT_COLUMN] + 1) // 2
        )
        add_values("destination", is_correct[has_next])
        add_values("destination_half_way", is_correct[has_next & is_half_way])
        add_values(
            "destination_when_sure",
            is_correct[has_next & (probabilities.max(axis=1) >= MIN_CONFIDENT_PROBABILITY)],
        )
        origins = layout.find_entrances(steps[:, ORIGIN_COLUMNS])
        add_values(
            "destination_by_origin",
            (self._top_destination_by_origin[origins] == destinations)[has_next],
        )
        add_values("confidence", probabilities.sum(axis=1)[has_next])
