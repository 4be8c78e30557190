"""The crowd metrics and anomalies that are stored and shown.

Delay, detour and valence are suppressed where they would describe fewer than five journeys.
"""

from dataclasses import dataclass, field

import msgspec
import numpy as np

from floorflow_common.array_types import AnyArray, Int64Array
from floorflow_hub.analytics.tracking.kalman import LAST_SEEN_COLUMN

from .model import InferenceModel
from .motion_anomalies import AnomalyDebouncer, MotionAnomaly
from .observer import CrowdWindow
from .valence import MIN_CROWD_SIZE, VALENCES, Valence, find_majority_valence
from .zone_sequences import DISPLACEMENT_COLUMN, MIN_JOURNEY_METERS, select_journeys


class CrowdMetrics(msgspec.Struct):
    """A row of the `crowd` table. The encoded field names are its columns."""

    start: int
    length: int
    coverage: float
    people: float
    state: int | None  # The most frequent state, numbered from 1.
    journeys: int
    delay: float | None  # The means over those journeys, in seconds and meters.
    detour: float | None
    # Over the seconds with enough people: the most frequent majority, and the mean fractions.
    valence: Valence | None = None
    positive: float | None = None
    normal: float | None = None
    negative: float | None = None


@dataclass
class CrowdTimeline:
    """The crowd metrics and anomalies of consecutive windows."""

    metrics: list[CrowdMetrics] = field(default_factory=list)
    anomalies: list[MotionAnomaly] = field(default_factory=list)

    def add_window(
        self,
        window: CrowdWindow,
        inference_model: InferenceModel,
        debouncer: AnomalyDebouncer,
        slice_seconds: int,
    ) -> None:
        """Append the metrics for each `slice_seconds` of `window`, and its new anomalies.

        An anomaly that continues is extended in place. Does nothing until the model is ready.
        """
        if inference_model.is_ready:
            self.metrics += _compute_slice_metrics(window, inference_model, slice_seconds)
            already_listed = (
                debouncer.get_active_alerts(window.start_time - 1) if self.anomalies else []
            )
            self.anomalies += [
                anomaly
                for anomaly in detect_anomalies(window, inference_model, debouncer)
                if anomaly not in already_listed
            ]


def count_valences(window: CrowdWindow, inference_model: InferenceModel) -> Int64Array:
    """Return the number of people with each most probable valence, shape (second, 3).

    A row is zero if valence is disabled, or fewer than `MIN_CROWD_SIZE` people are on a journey.
    Stationary people, such as staff at a desk, are not on a journey and have no valence.
    """
    length_seconds = len(window.observed_mask)
    if not inference_model.settings.valence:
        return np.zeros((length_seconds, len(VALENCES)), int)
    is_on_journey = window.second_samples[:, DISPLACEMENT_COLUMN] >= MIN_JOURNEY_METERS
    samples = window.second_samples[is_on_journey]
    valences = inference_model.predict_valences(
        samples,
        window.track_update.select_predictions(samples),
        inference_model.journey_baseline.compute_partial_excess(samples),
    ).argmax(axis=1)
    counts = np.bincount(
        len(VALENCES) * window.sample_offsets[is_on_journey] + valences,
        minlength=len(VALENCES) * length_seconds,
    ).reshape(length_seconds, len(VALENCES))
    return counts * (counts.sum(axis=1, keepdims=True) >= MIN_CROWD_SIZE)


def detect_anomalies(
    window: CrowdWindow, inference_model: InferenceModel, debouncer: AnomalyDebouncer
) -> list[MotionAnomaly]:
    """Advance `debouncer` through `window`, and return the alerts that it raised or extended."""
    scores, people_counts = inference_model.motion_baseline.compute_scores(
        window.second_samples, window.sample_offsets, len(window.observed_mask)
    )
    return debouncer.update_alerts(
        window.start_time,
        scores > inference_model.motion_baseline.thresholds[:, None],
        people_counts,
    )


def _compute_slice_metrics(
    window: CrowdWindow, inference_model: InferenceModel, slice_seconds: int
) -> list[CrowdMetrics]:
    """Return the metrics of each slice that has an observed second.

    `slice_seconds` must divide the length of `window`.
    """
    slice_count = len(window.observed_mask) // slice_seconds

    def sum_by_slice(values: AnyArray) -> AnyArray:
        """Reduce the first axis of `values` from seconds to slices."""
        return values.reshape(slice_count, slice_seconds, *values.shape[1:]).sum(axis=1)

    states = np.full(len(window.observed_mask), -1)
    if inference_model.state_model:
        for run, series in window.feature_runs:
            states[run] = inference_model.state_model.classify_vectors(series.new_crowd_vectors)

    journeys = select_journeys(window.sequences.final_states)
    if window.has_partial_coverage:
        journeys = journeys[:0]
    # A journey ends after a timeout, so its last detection can precede this window.
    journey_slices = (
        ((journeys[:, LAST_SEEN_COLUMN] - window.start_time) // slice_seconds)
        .clip(0, slice_count - 1)
        .astype(np.int64)
    )
    journey_counts = np.bincount(journey_slices, minlength=slice_count)
    excess_sums = [
        np.bincount(journey_slices, column, slice_count)
        for column in inference_model.journey_baseline.compute_final_excess(journeys).differences.T
    ]

    valence_counts = count_valences(window, inference_model)
    crowd_sizes = valence_counts.sum(axis=1, keepdims=True)
    fraction_sums = sum_by_slice(valence_counts / crowd_sizes.clip(1))
    majority_seconds = sum_by_slice(
        np.eye(len(VALENCES))[find_majority_valence(valence_counts)] * (crowd_sizes > 0)
    )

    observed_seconds = sum_by_slice(window.observed_mask)
    person_seconds = sum_by_slice(window.people_counts.sum(axis=1))
    rows = []
    for i in np.flatnonzero(observed_seconds).tolist():
        state_counts = np.bincount(states[i * slice_seconds : (i + 1) * slice_seconds] + 1)[1:]
        delay, detour = (
            float(sums[i] / journey_counts[i]) if journey_counts[i] >= MIN_CROWD_SIZE else None
            for sums in excess_sums
        )
        row = CrowdMetrics(
            window.start_time + i * slice_seconds,
            slice_seconds,
            float(observed_seconds[i] / slice_seconds),
            float(person_seconds[i] / observed_seconds[i]),
            int(state_counts.argmax()) + 1 if len(state_counts) else None,
            int(journey_counts[i]),
            delay,
            detour,
        )
        if majority_seconds[i].any():
            row.valence = VALENCES[int(find_majority_valence(majority_seconds[i]))]
            row.positive, row.normal, row.negative = (
                fraction_sums[i] / majority_seconds[i].sum()
            ).tolist()
        rows.append(row)
    return rows
