"""Conversion of an area's detections into zone sequences and per-second crowd features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_hub.analytics.tracking.kalman import VX, VY
from floorflow_hub.core.arrays import find_runs
from floorflow_hub.core.detections import Detections
from floorflow_hub.core.geometry import VisibilityCache
from floorflow_hub.core.masks import ExclusionMasks
from floorflow_hub.core.observations import Observations, find_observed_positions

from . import som
from .model import InferenceModel
from .track_predictions import OpenSequenceBuffer, TrackPredictor, TrackUpdate, ZoneSequences
from .zone_forecast import DEAD_RECKONING_SECONDS, FeatureSeries, ZoneFeatureExtractor
from .zone_sequences import POSITION_COLUMNS, SAMPLE_TIME_COLUMN, ZONE_COLUMN

BEHAVIOUR_SAMPLE_RATE_HZ = 2  # The rate to which a live hub downsamples tracks for this model.
MIN_COVERAGE_FRACTION = 0.95  # Of the zones, for a second to count as observed.


class TrackWindow(NamedTuple):
    """A range of whole seconds, and the tracked detections up to `watermark`."""

    detections: Detections
    sources: Sequence[Observations]
    start_time: int
    length_seconds: int
    watermark: float

    def clip_to_outline(self, outline: shapely.Polygon | None) -> TrackWindow:
        """Return the window with only the detections inside `outline`, or all if it is None."""
        return self._replace(detections=self.detections.filter_by_polygon(outline))


class CrowdWindow(NamedTuple):
    """The result of processing one `TrackWindow`."""

    start_time: int
    observed_mask: BoolArray  # (second,)
    has_partial_coverage: bool  # Some cameras were offline, so tracks ended prematurely.
    track_update: TrackUpdate
    finished_sequences: ZoneSequences | None  # None if the observer does not collect them.
    second_samples: Float64Array  # The track states at the observed seconds.
    sample_offsets: Int64Array  # The time of each of those, in seconds from `start_time`.
    people_counts: Int64Array  # (second, zone)
    feature_runs: list[tuple[slice, FeatureSeries]]  # One for each run of observed seconds.

    @property
    def sequences(self) -> ZoneSequences:
        """The tracks that ended in this window. The observer must collect them."""
        assert self.finished_sequences is not None
        return self.finished_sequences


class CrowdObserver:
    """Converts one area's consecutive track windows into crowd windows."""

    def __init__(
        self,
        inference_model: InferenceModel,
        queue_masks: ExclusionMasks,
        *,
        collects_sequences: bool = True,
    ) -> None:
        """Training and evaluation need the finished sequences. Live inference does not."""
        self.track_predictor = TrackPredictor(inference_model, queue_masks)
        self._sequence_buffer = OpenSequenceBuffer() if collects_sequences else None
        self._zone_centers = inference_model.layout.zones
        self._feature_extractor = ZoneFeatureExtractor(len(self._zone_centers))
        self._visibility_cache = VisibilityCache(self._zone_centers)

    def process_window(self, window: TrackWindow) -> CrowdWindow:
        """Advance the tracks and the crowd features through `window`. Call it in time order."""
        zone_count = len(self._zone_centers)
        coverage = self._compute_coverage(window)
        observed_mask = coverage >= MIN_COVERAGE_FRACTION
        track_update = self.track_predictor.process_detections(window.detections, window.watermark)
        samples = track_update.snapshots.second_samples
        offsets = samples[:, SAMPLE_TIME_COLUMN].astype(np.int64) - window.start_time
        # An offset on either side of the window is clipped to an index of the appended False.
        is_observed = np.r_[observed_mask, False][offsets.clip(-1, window.length_seconds)]
        if not is_observed.all():
            samples, offsets = samples[is_observed], offsets[is_observed]

        def count_people(zones: Int64Array) -> Int64Array:
            """Return the counts, shape (second, zone), given a zone for each sample."""
            return np.bincount(
                offsets * zone_count + zones, minlength=window.length_seconds * zone_count
            ).reshape(-1, zone_count)

        people_counts = count_people(samples[:, ZONE_COLUMN].astype(np.int64))
        extrapolated_positions = (
            samples[:, POSITION_COLUMNS] + lead_seconds * samples[:, VX : VY + 1]
            for lead_seconds in DEAD_RECKONING_SECONDS
        )
        extrapolated_counts = np.dstack(
            [
                count_people(som.find_nearest_nodes(positions, self._zone_centers))
                for positions in extrapolated_positions
            ]
        )
        feature_runs = []
        for first, last in find_runs(np.flatnonzero(observed_mask), 1).tolist():
            run = slice(first, last + 1)
            series = self._feature_extractor.extract_features(
                window.start_time + first, people_counts[run], extrapolated_counts[run]
            )
            feature_runs.append((run, series))
        return CrowdWindow(
            window.start_time,
            observed_mask,
            bool(np.mean((coverage > 0) & ~observed_mask) > 1 - MIN_COVERAGE_FRACTION),
            track_update,
            self._sequence_buffer.collect_finished_sequences(track_update)
            if self._sequence_buffer
            else None,
            samples,
            offsets,
            people_counts,
            feature_runs,
        )

    def _compute_coverage(self, window: TrackWindow) -> Float64Array:
        """Return the fraction of zones in view at each second, of those that any source covers."""
        visibility = self._visibility_cache.compute_visibility_matrix(
            [source.visible_region for source in window.sources]
        )
        is_covered, run_indices = find_observed_positions(
            window.sources, visibility, window.start_time, window.length_seconds
        )
        return is_covered.sum(axis=1)[run_indices] / max(
            int(visibility.matrix.any(axis=0).sum()), 1
        )
