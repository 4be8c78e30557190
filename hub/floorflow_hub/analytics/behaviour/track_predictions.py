"""Predictions for individual tracks (the paper's entity Individual), vectorized over an area."""

from typing import NamedTuple

import numpy as np
import scipy

from floorflow_common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from floorflow_hub.analytics.tracking.kalman import LAST_SEEN_COLUMN, TRACK_ID_COLUMN
from floorflow_hub.core.detections import Detections
from floorflow_hub.core.masks import ExclusionMasks

from .model import InferenceModel
from .route_inference import RoutePredictions
from .zone_exits import cast_rays
from .zone_sequences import (
    ENTRY_TIME_COLUMN,
    POSITION_COLUMNS,
    STATE_COLUMN_COUNT,
    STEP_INDEX_COLUMN,
    ZONE_COLUMN,
    TrackSnapshots,
    ZoneSequenceEncoder,
    compute_presence_timeout,
)


class TrackUpdate(NamedTuple):
    """The result of one call to `TrackPredictor.update`."""

    snapshots: TrackSnapshots
    ray_fractions: Float64Array  # (step, exit), for `snapshots.steps`
    predictions: RoutePredictions  # Indexed by `STEP_INDEX_COLUMN`.

    def select_predictions(self, states: Float64Array) -> RoutePredictions:
        """Return the predictions made at the latest step of each of this update's `states`."""
        return self.predictions.select_rows(states[:, STEP_INDEX_COLUMN].astype(np.int64))


class TrackPredictions(NamedTuple):
    """Predictions with one row for each person present. Entrances are indexed as in the layout."""

    ids: Int64Array
    places: Float64Array  # (n, 2): the filtered positions, in meters
    zones: Int64Array
    origins: Float32Array  # (n, entrance + 1): probabilities
    destinations: Float32Array
    confidence: Float32Array  # The probability that the route is a known one.
    next_zones: Int64Array
    next_chances: Float32Array  # The probability of that zone, given that the track continues.
    seconds_to_next: Float64Array
    delays: Float64Array  # seconds
    detours: Float64Array  # meters
    valences: Float64Array | None  # (n, 3): probabilities, or None if valence is disabled


class TrackPredictor:
    """Maintains an area's tracks, and predicts each one's route whenever it enters a zone.

    `inference_model` may be replaced at any time by a newer one with the same layout.
    """

    def __init__(self, inference_model: InferenceModel, queue_masks: ExclusionMasks) -> None:
        self.inference_model = inference_model
        self._queue_masks = queue_masks
        self._encoder = ZoneSequenceEncoder(inference_model.layout.zones)
        self._interval_seconds = 1.0
        no_steps = np.empty((0, STATE_COLUMN_COUNT))
        self._active_predictions = inference_model.route_model.predict_routes(
            no_steps, cast_rays(no_steps, inference_model.layout, 1)
        )

    def process_detections(self, detections: Detections, watermark: float) -> TrackUpdate:
        """Advance the tracks and predict at each new step.

        The arguments are those of `ZoneSequenceEncoder.process_detections`.
        """
        self._interval_seconds = detections.interval_seconds
        snapshots = self._encoder.process_detections(
            detections, ~self._queue_masks.is_unmasked(detections.positions), watermark
        )
        ray_fractions = cast_rays(
            snapshots.steps, self.inference_model.layout, self._interval_seconds
        )
        predictions = self._active_predictions.concatenate_rows(
            self.inference_model.route_model.predict_routes(snapshots.steps, ray_fractions)
        )
        track_update = TrackUpdate(snapshots, ray_fractions, predictions)
        self._active_predictions = track_update.select_predictions(self._encoder.active_states)
        return track_update

    def predict_tracks(self, now: float) -> TrackPredictions:
        """Return the predictions for the tracks that count as present at the time `now`."""
        model = self.inference_model
        present_indices = np.flatnonzero(
            now - self._encoder.active_states[:, LAST_SEEN_COLUMN]
            <= compute_presence_timeout(self._interval_seconds)
        )
        states = self._encoder.active_states.take(present_indices, axis=0)
        predictions = self._active_predictions.select_rows(present_indices)
        zones = states[:, ZONE_COLUMN].astype(np.int64)
        excess = model.journey_baseline.compute_partial_excess(states)
        best_exits = predictions.exit_probabilities.argmax(axis=1)
        return TrackPredictions(
            self._encoder.track_ids[present_indices],
            states[:, POSITION_COLUMNS],
            zones,
            predictions.origin_probabilities,
            predictions.destination_probabilities,
            predictions.destination_probabilities.sum(axis=1),
            model.layout.neighbors[zones, best_exits],
            predictions.exit_probabilities[np.arange(len(best_exits)), best_exits],
            _estimate_remaining_seconds(
                predictions.log_duration_moments, (now - states[:, ENTRY_TIME_COLUMN]).clip(1e-3)
            ),
            excess.differences[:, 0],
            excess.differences[:, 1],
            model.predict_valences(states, predictions, excess) if model.settings.valence else None,
        )


def _estimate_remaining_seconds(
    log_duration_moments: Float64Array, elapsed_seconds: Float64Array
) -> Float64Array:
    """Return the median remainder of log-normal durations that have lasted `elapsed_seconds`."""
    mean, std = log_duration_moments.T
    log_half_survival = scipy.special.log_ndtr((mean - np.log(elapsed_seconds)) / std) - np.log(2)
    return np.exp(mean - std * scipy.special.ndtri_exp(log_half_survival)) - elapsed_seconds


class ZoneSequences(NamedTuple):
    """Finished tracks (the paper's "words"). Each one's steps are contiguous and in time order."""

    steps: Float64Array
    ray_fractions: Float64Array  # (step, exit)
    predictions: RoutePredictions  # One row for each step.
    final_states: Float64Array  # One row for each track.
    track_indices: Int64Array  # Each step's row in `final_states`.

    @property
    def has_next_step(self) -> BoolArray:
        """Whether each step is followed by another of the same track."""
        return np.diff(self.track_indices, append=-1) == 0


class OpenSequenceBuffer:
    """Buffers the steps of each active track in memory until the track ends."""

    def __init__(self) -> None:
        self._buffered: tuple[Float64Array, Float64Array, RoutePredictions] | None = None

    def collect_finished_sequences(self, track_update: TrackUpdate) -> ZoneSequences:
        """Buffer the new steps, then remove and return those of the tracks that have ended."""
        steps, _, final_states = track_update.snapshots
        ray_fractions = track_update.ray_fractions
        predictions = track_update.select_predictions(steps)
        if self._buffered:
            steps = np.vstack([self._buffered[0], steps])
            ray_fractions = np.vstack([self._buffered[1], ray_fractions])
            predictions = self._buffered[2].concatenate_rows(predictions)
        final_states = final_states[np.argsort(final_states[:, TRACK_ID_COLUMN])]
        is_finished = np.isin(steps[:, TRACK_ID_COLUMN], final_states[:, TRACK_ID_COLUMN])
        finished_rows, open_rows = np.flatnonzero(is_finished), np.flatnonzero(~is_finished)
        finished_rows = finished_rows[
            np.argsort(steps[finished_rows, TRACK_ID_COLUMN], kind="stable")
        ]
        self._buffered = (
            steps[open_rows],
            ray_fractions[open_rows],
            predictions.select_rows(open_rows),
        )
        return ZoneSequences(
            steps[finished_rows],
            ray_fractions[finished_rows],
            predictions.select_rows(finished_rows),
            final_states,
            np.searchsorted(
                final_states[:, TRACK_ID_COLUMN], steps[finished_rows, TRACK_ID_COLUMN]
            ),
        )
