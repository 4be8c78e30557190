"""The public Python API that applies a stored behaviour model to a caller's own tracks."""

from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from floorflow_common.errors import InputError

from .analytics.behaviour.snapshot import describe_learning_progress
from .analytics.behaviour.track_predictions import TrackPredictions, TrackPredictor
from .core.detections import MAX_SAMPLE_GAP_SECONDS, TICK_SECONDS, Detections
from .core.masks import ExclusionMasks
from .storage.behaviour import load_inference_model
from .storage.migrated_copy import open_current_schema
from .storage.series import Series
from .storage.stored_settings import load_stored_settings


class Predictor:
    """Predicts each tracked person's route, next zone, delay, detour and valence, frame by frame.

    `zones` has the zone centers in meters, shape (zone, 2), and `entrances` the entrance names.
    """

    def __init__(self, folder: str | PathLike[str], area: str | None = None) -> None:
        """Load the model of `area`. Raises InputError if it has too little training data.

        `folder` is the --out directory of `floorflow-hub behaviour`, or a hub's data directory.
        """
        with open_current_schema(Path(folder)) as database:
            settings, _ = load_stored_settings(database)
            series = Series.from_area_name(database, settings, area)
            endpoints, _, inference_model = load_inference_model(series, settings)
        if not (inference_model and inference_model.is_ready):
            raise InputError(
                f"{folder} has no model yet: "
                f"{describe_learning_progress(endpoints.journey_count, inference_model)}"
            )
        self._track_predictor = TrackPredictor(inference_model, ExclusionMasks(settings.queue))
        self._previous_time = -np.inf
        self.zones = inference_model.layout.zones
        self.entrances = inference_model.layout.entrance_names

    def update(self, time: float, ids: ArrayLike, places: ArrayLike) -> TrackPredictions:
        """Process one frame, and return the predictions for the people present.

        `time` is in seconds and must increase. `ids` has integer track ids, shape (n,), and
        `places` has positions in meters, shape (n, 2). Invalid values raise ValueError.
        """
        track_ids = np.asarray(ids)
        positions = np.array(places, float, order="C")
        if not track_ids.size and not positions.size:
            track_ids, positions = np.empty(0, int), np.empty((0, 2))
        if (
            track_ids.dtype.kind not in "iu"
            or track_ids.ndim != 1
            or positions.shape != (len(track_ids), 2)
        ):
            raise ValueError(
                "ids must be an integer array of shape (n,) and places must have shape (n, 2); "
                f"got ids with dtype {track_ids.dtype} and shape {track_ids.shape}, "
                f"places with shape {positions.shape}"
            )
        if not np.isfinite(positions).all():
            raise ValueError(f"places must be finite; got {positions[~np.isfinite(positions)][0]}")
        if not self._previous_time < time < np.inf:
            raise ValueError(
                f"time must be finite and later than the previous frame's, {self._previous_time}; "
                f"got {time}"
            )
        interval_seconds = time - self._previous_time
        self._previous_time = time
        times = np.full(len(positions), float(time))
        detections = Detections(
            times,
            times,
            positions,
            interval_seconds if interval_seconds <= MAX_SAMPLE_GAP_SECONDS else TICK_SECONDS,
            track_ids.astype(np.int64),
        )
        self._track_predictor.process_detections(detections, float(time))
        return self._track_predictor.predict_tracks(time)
