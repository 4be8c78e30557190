"""Scoring of measured and predicted queue waits, on a simulated day with fragmented tracks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.analytics.counting.metrics import QueueMetrics
from floorflow_hub.analytics.counting.wait_estimator import WaitEstimator
from floorflow_hub.analytics.counting.window import count_period_batch
from floorflow_hub.core.detections import Detections
from floorflow_hub.core.observations import Observations, PeriodBatch
from floorflow_hub.core.settings import QueueRegion, SiteSettings
from floorflow_sim.scenarios.checkpoint import EXIT_LINE, QUEUE_OUTLINE, StaffedCheckpointScenario
from floorflow_sim.scenarios.social_force import (
    DETECTION_PROBABILITY,
    POSITION_STD_METERS,
    SimulatedTracks,
)

PERIOD_SECONDS = 300
OCCLUSION_RANGE_SECONDS = 3.0, 10.0  # Each person is occluded about once per minute.


@dataclass(frozen=True)
class WaitEvaluation:
    """True and estimated waits. The arrays have one entry per period."""

    true_wait_seconds: Float64Array  # The mean over the people served, or NaN.
    measured_wait_seconds: Float64Array
    is_lower_bound: BoolArray
    track_breaks_per_minute: float  # Per person.
    forecast_error_seconds: float  # Mean absolute error of the wait predicted on joining.
    last_person_error_seconds: float  # The same for the baseline: the last served person's wait.

    @property
    def is_within_tolerance(self) -> BoolArray:
        """For each period in which someone was served, whether the error is within 5% or 10 s."""
        errors = abs(self.measured_wait_seconds - self.true_wait_seconds)
        return (errors <= np.maximum(0.05 * self.true_wait_seconds, 10))[
            ~np.isnan(self.true_wait_seconds)
        ]


class _RecordingWaitEstimator(WaitEstimator):
    """Keeps each window's per-second predictions, of which the hub uses only the last."""

    predictions: list[Float64Array] = []  # noqa: RUF012 (msgspec copies it for each instance)

    def estimate_waits(self, *args: Any, **kwargs: Any) -> Float64Array:
        """Call `WaitEstimator.estimate_waits`, and record its result."""
        self.predictions.append(super().estimate_waits(*args, **kwargs))
        return self.predictions[-1]


def measure_queue(
    settings: SiteSettings, batch: PeriodBatch
) -> tuple[list[QueueMetrics], Float64Array]:
    """Return the first queue's metrics for each period, and its predicted wait at each second."""
    counter = FlowCounter(settings)
    estimator = counter.wait_estimators[counter.queue_indices[0]] = _RecordingWaitEstimator()
    metrics = [result.metrics.queues[0] for result, _ in count_period_batch(counter, batch)]
    return metrics, np.concatenate(estimator.predictions)


def evaluate_waits(
    seed: int, start: int, end: int, sample_rate_hz: int = 5, with_ids: bool = False
) -> WaitEvaluation:
    """Simulate [start, end) at the staffed checkpoint, and score the hub's waits.

    With `with_ids`, the detections carry track ids, which change after each occlusion.
    """
    scenario = StaffedCheckpointScenario(seed)
    rng = np.random.default_rng(seed)
    tracks = scenario.simulate_tracks(start, end, sample_rate_hz)
    is_detected, fragment_ids = _simulate_occlusions(tracks, sample_rate_hz, rng)
    times = tracks.times[is_detected]
    positions = tracks.positions[is_detected] + rng.normal(0, POSITION_STD_METERS, (len(times), 2))
    detections = Detections(
        times, times, positions, 1 / sample_rate_hz, fragment_ids[is_detected] if with_ids else None
    )
    coverage = Observations(
        np.empty(0, np.int64), positions[:0], np.array([[start, end]]), shapely.box(-2, -2, 22, 12)
    )
    period_starts = np.arange(start, end, PERIOD_SECONDS)
    settings = SiteSettings(queue=(QueueRegion("queue", QUEUE_OUTLINE, EXIT_LINE),))
    queue_metrics, predictions_by_second = measure_queue(
        settings, PeriodBatch(period_starts, [coverage], detections)
    )

    entry_times, exit_times = _find_true_visits(tracks, scenario.passenger_count, end)
    waits = exit_times - entry_times
    period_indices = ((exit_times - start) // PERIOD_SECONDS).astype(int)
    wait_sums, served_counts = (
        np.bincount(period_indices, weights, len(period_starts)) for weights in (waits, None)
    )
    predicted_waits = predictions_by_second[(entry_times - start).astype(int)]
    last_served = np.searchsorted(exit_times, entry_times) - 1
    is_comparable = (last_served >= 0) & ~np.isnan(predicted_waits)
    return WaitEvaluation(
        true_wait_seconds=wait_sums / np.where(served_counts, served_counts, np.nan),
        measured_wait_seconds=np.array([metrics.mean_wait for metrics in queue_metrics], float),
        is_lower_bound=np.array([metrics.at_least for metrics in queue_metrics]),
        track_breaks_per_minute=(len(set(fragment_ids[is_detected])) - len(set(tracks.track_ids)))
        / (len(is_detected) / sample_rate_hz / 60),
        forecast_error_seconds=float(abs(predicted_waits - waits)[is_comparable].mean()),
        last_person_error_seconds=float(abs(waits[last_served] - waits)[is_comparable].mean()),
    )


def _simulate_occlusions(
    tracks: SimulatedTracks, sample_rate_hz: int, rng: np.random.Generator
) -> tuple[BoolArray, Int64Array]:
    """Return whether each row of `tracks` is detected, and the id of its unoccluded fragment."""
    order = np.lexsort((tracks.times, tracks.track_ids))
    starts = np.flatnonzero(rng.random(len(order)) < 1 / (60 * sample_rate_hz))
    # A difference array, whose prefix sum is the number of occlusions that cover each row.
    deltas = np.zeros(len(order) + int(OCCLUSION_RANGE_SECONDS[1] * sample_rate_hz) + 1, int)
    np.add.at(deltas, starts, 1)
    np.add.at(
        deltas,
        starts + (rng.uniform(*OCCLUSION_RANGE_SECONDS, len(starts)) * sample_rate_hz).astype(int),
        -1,
    )
    is_occluded = np.cumsum(deltas)[: len(order)] > 0
    is_detected = np.empty(len(order), bool)
    is_detected[order] = ~is_occluded & (rng.random(len(order)) < DETECTION_PROBABILITY)
    fragment_ids = np.empty(len(order), np.int64)
    fragment_ids[order] = np.cumsum(
        is_occluded | (np.diff(tracks.track_ids[order], prepend=-1) != 0)
    )
    return is_detected, fragment_ids


def _find_true_visits(
    tracks: SimulatedTracks, passenger_count: int, end: int
) -> tuple[Float64Array, Float64Array]:
    """Return the queue entry and exit times of the passengers served before `end`, by exit time."""
    is_inside = shapely.contains_xy(shapely.Polygon(QUEUE_OUTLINE), tracks.positions)
    is_inside &= tracks.track_ids < passenger_count
    entry_times, exit_times = np.full(passenger_count, np.inf), np.zeros(passenger_count)
    np.minimum.at(entry_times, tracks.track_ids[is_inside], tracks.times[is_inside])
    np.maximum.at(exit_times, tracks.track_ids[is_inside], tracks.times[is_inside])
    served_ids = np.flatnonzero((exit_times > 0) & (exit_times < end - 2))
    served_ids = served_ids[np.argsort(exit_times[served_ids])]
    return entry_times[served_ids], exit_times[served_ids]
