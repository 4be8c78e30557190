"""Training of the behaviour model: online on a live hub, and in batch on recorded tracks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_hub.core.concurrency import Steps, run_to_completion
from floorflow_hub.core.detections import Detections
from floorflow_hub.core.grid import GridMap
from floorflow_hub.core.masks import ExclusionMasks
from floorflow_hub.core.observations import Observations, find_observed_periods
from floorflow_hub.core.settings import QueueRegion, SiteSettings

from .crowd_states import CrowdStateModel, CrowdVectorSampler
from .journey_baseline import compute_log_ratios
from .layout import EndpointHistogram, ZoneLayout
from .model import MIN_JOURNEY_COUNT, BehaviourModel, InferenceModel
from .motion_anomalies import MIN_WALKING_SPEED_MPS, AnomalyDebouncer, extract_motion_features
from .observer import CrowdObserver, CrowdWindow, TrackWindow
from .route_inference import compute_speed_factors
from .statistics import (
    ANOMALY_SCORE_BINS,
    EXCESS_BINS,
    LOG_RATIO_BINS,
    LOG_TOTAL_BINS,
    SPEED_BINS,
    BehaviourStatistics,
)
from .stitching import TrackStitcher
from .timeline import CrowdTimeline
from .track_predictions import ZoneSequences
from .valence import MIN_CROWD_SIZE, RouteLabel, estimate_journey_stages
from .zone_exits import compute_entry_features
from .zone_forecast import STATE_HORIZONS_SECONDS, update_normal_equations
from .zone_sequences import (
    DISPLACEMENT_COLUMN,
    ENTRY_TIME_COLUMN,
    MIN_JOURNEY_METERS,
    ORIGIN_COLUMNS,
    POSITION_COLUMNS,
    ZONE_COLUMN,
    compute_whole_totals,
)

RATIO_INDICES = np.arange(2)  # The axis of (pace, tortuosity), or of (duration, path length).
MIN_STEP_SECONDS = 0.01  # Keeps the log duration finite.
BATCH_WINDOW_SECONDS = 1800
SLICE_SECONDS_OPTIONS = (1, 2, 5, 10, 30, 60, 300)
MAX_SLICE_COUNT = 400


class OnlineTrainer:
    """Trains one area's model on a live hub, on each period as it becomes final."""

    def __init__(
        self,
        settings: SiteSettings,
        endpoints: EndpointHistogram,
        model: BehaviourModel | None,
        labels: Sequence[RouteLabel],
    ) -> None:
        self._settings = settings
        self._labels = labels
        self._stitcher = TrackStitcher(settings.queue)
        self.endpoints = endpoints
        self.model: BehaviourModel | None = None
        if model:
            self._set_model(model)

    @property
    def inference_model(self) -> InferenceModel | None:
        return self._observer.track_predictor.inference_model if self.model else None

    def process_window(self, track_window: TrackWindow) -> CrowdTimeline:
        """Run all of `process_window_in_steps`."""
        return run_to_completion(self.process_window_in_steps(track_window))

    def process_window_in_steps(self, track_window: TrackWindow) -> Steps[CrowdTimeline]:
        """Return the window's timeline under the current model, and then train on the window.

        Without a layout, only endpoints are counted. A partly covered window is not trained on.
        If a new layout is adopted between two steps, the window still trains the previous model.
        """
        timeline = CrowdTimeline()
        detections = self._stitcher.stitch_detections(track_window.detections)
        if not (model := self.model):
            self.endpoints.process_detections(
                detections, track_window.watermark, self._settings.queue
            )
            return timeline
        observer, sampler, debouncer = self._observer, self._sampler, self._debouncer
        yield
        window = observer.process_window(track_window._replace(detections=detections))
        inference_model = observer.track_predictor.inference_model
        yield
        timeline.add_window(window, inference_model, debouncer, track_window.length_seconds)
        if window.has_partial_coverage:
            return timeline
        yield
        self.endpoints.add_ended_tracks(window.sequences.final_states)
        if inference_model.is_ready:
            _count_outcomes(model, window, inference_model)
            yield
        _count_observations(model, window, sampler)
        yield
        if sampler.is_training_due(model.state_model):
            model.state_model = CrowdStateModel.from_sampler(
                sampler, self._settings.behaviour.rows, self._settings.behaviour.columns
            )
        self.set_route_labels(self._labels)  # Rebuilds the inference model.
        return timeline

    def refit_layout_if_better(self, occupancy: GridMap) -> bool:
        """Fit a layout, and adopt it if it is the first or clearly better. Return True if adopted.

        Adopting a layout resets the statistics and the crowd states.
        """
        if self.endpoints.journey_count < MIN_JOURNEY_COUNT or not (occupancy.values > 0).any():
            return False
        behaviour = self._settings.behaviour
        layout = ZoneLayout.from_occupancy(
            occupancy, self.endpoints, behaviour.rows, behaviour.columns
        )
        if self.model and not self.model.layout.is_worse_than(layout, occupancy, self.endpoints):
            return False
        self._set_model(BehaviourModel(layout, BehaviourStatistics.from_layout(layout)))
        return True

    def set_route_labels(self, labels: Sequence[RouteLabel]) -> None:
        """Replace the route labels, and rebuild the inference model from the current statistics."""
        self._labels = labels
        if self.model:
            self._observer.track_predictor.inference_model = InferenceModel(
                self.model, self._settings.behaviour, labels
            )

    def _set_model(self, model: BehaviourModel) -> None:
        """Switch to `model`, and reset the active tracks, the crowd vector sample and alerts."""
        self.model = model
        self._observer = CrowdObserver(
            InferenceModel(model, self._settings.behaviour, self._labels),
            ExclusionMasks(self._settings.queue),
        )
        self._sampler = CrowdVectorSampler(len(model.layout.zones))
        self._debouncer = AnomalyDebouncer()


class TrackDataset(NamedTuple):
    """Recorded detections with track ids, which can be iterated more than once."""

    detections: Detections
    sources: Sequence[Observations]

    def clip_to_outline(self, outline: shapely.Polygon | None) -> TrackDataset:
        """Return the dataset with only the detections inside `outline`, or all if it is None."""
        return TrackDataset(self.detections.filter_by_polygon(outline), self.sources)

    def stitch_tracks(self, queues: Sequence[QueueRegion]) -> TrackDataset:
        """Return the dataset with one id for the fragments of each track through `queues`."""
        if not queues:
            return self
        stitcher = TrackStitcher(queues)
        parts = [stitcher.stitch_detections(w.detections) for w in self.iterate_track_windows()]
        return TrackDataset(Detections.from_parts(parts), self.sources)

    def iterate_track_windows(self) -> Iterator[TrackWindow]:
        """Yield the windows of `BATCH_WINDOW_SECONDS` that have any coverage, in time order."""
        start_times = find_observed_periods(self.sources, BATCH_WINDOW_SECONDS)
        for start_time, detections, watermark in self.detections.split_by_period(
            start_times, BATCH_WINDOW_SECONDS
        ):
            yield TrackWindow(detections, self.sources, start_time, BATCH_WINDOW_SECONDS, watermark)

    def iterate_crowd_windows(
        self, inference_model: InferenceModel, settings: SiteSettings
    ) -> Iterator[CrowdWindow]:
        """Return an iterator that passes each track window through one new `CrowdObserver`."""
        return map(
            CrowdObserver(inference_model, ExclusionMasks(settings.queue)).process_window,
            self.iterate_track_windows(),
        )

    @property
    def slice_seconds(self) -> int:
        """The shortest timeline slice that gives at most `MAX_SLICE_COUNT`, or else the longest."""
        observed_seconds = max(np.diff(source.observed_ranges).sum() for source in self.sources)
        return next(
            (
                seconds
                for seconds in SLICE_SECONDS_OPTIONS
                if observed_seconds <= MAX_SLICE_COUNT * seconds
            ),
            SLICE_SECONDS_OPTIONS[-1],
        )


def train_model(
    dataset: TrackDataset, occupancy: GridMap, endpoints: EndpointHistogram, settings: SiteSettings
) -> BehaviourModel:
    """Fit a layout, and train a model on it in two passes over `dataset`.

    Rare counts are suppressed as they are in storage, so the evaluated model is the stored one.
    """
    behaviour = settings.behaviour
    layout = ZoneLayout.from_occupancy(occupancy, endpoints, behaviour.rows, behaviour.columns)
    model = BehaviourModel(layout, BehaviourStatistics.from_layout(layout))
    sampler = CrowdVectorSampler(len(layout.zones))
    for window in dataset.iterate_crowd_windows(InferenceModel(model, behaviour), settings):
        _count_observations(model, window, sampler)
    model.statistics = model.statistics.suppress_rare_counts()
    if sampler.is_training_due(None):
        model.state_model = CrowdStateModel.from_sampler(sampler, behaviour.rows, behaviour.columns)
    inference_model = InferenceModel(model, behaviour)
    for window in dataset.iterate_crowd_windows(inference_model, settings):
        _count_outcomes(model, window, inference_model)
    return model


def _count_observations(
    model: BehaviourModel, window: CrowdWindow, sampler: CrowdVectorSampler
) -> None:
    """Update `sampler` and the statistics that do not depend on the model's predictions."""
    statistics = model.statistics
    _count_sequences(statistics, model.layout, window.sequences)
    _, zones, speeds, sectors = extract_motion_features(window.second_samples)
    _scatter_add(statistics.speed_counts, (zones, SPEED_BINS.find_indices(speeds)))
    _scatter_add(
        statistics.heading_counts, (zones, sectors), (speeds > MIN_WALKING_SPEED_MPS).astype(float)
    )
    for run, series in window.feature_runs:
        update_normal_equations(statistics.normal_equations, series)
        sampler.add_vectors(series.new_crowd_vectors[window.people_counts[run].any(axis=1)])


def _count_outcomes(
    model: BehaviourModel, window: CrowdWindow, inference_model: InferenceModel
) -> None:
    """Update the statistics that calibrate the model's own estimates against actual outcomes."""
    sequences = window.sequences
    baseline = inference_model.journey_baseline
    partial_bins = EXCESS_BINS.find_indices(
        baseline.compute_partial_excess(sequences.steps).log_ratios
    )
    final_bins = EXCESS_BINS.find_indices(
        baseline.compute_final_excess(sequences.final_states).log_ratios
    )
    is_journey = sequences.final_states[:, DISPLACEMENT_COLUMN] >= MIN_JOURNEY_METERS
    stages = estimate_journey_stages(sequences.steps, sequences.predictions, model.layout)
    _scatter_add(
        model.statistics.outcome_counts,
        (RATIO_INDICES, stages[:, None], partial_bins, final_bins[sequences.track_indices]),
        is_journey[sequences.track_indices, None].astype(float),
    )

    scores, _ = inference_model.motion_baseline.compute_scores(
        window.second_samples, window.sample_offsets, len(window.observed_mask)
    )
    has_crowd = window.people_counts.sum(axis=1) >= MIN_CROWD_SIZE
    _scatter_add(
        model.statistics.anomaly_score_counts,
        (np.arange(len(scores))[:, None], ANOMALY_SCORE_BINS.find_indices(scores[:, has_crowd])),
    )
    if inference_model.state_model:
        _count_states(inference_model.state_model, window, inference_model)


def _count_sequences(
    statistics: BehaviourStatistics, layout: ZoneLayout, sequences: ZoneSequences
) -> None:
    """Add the finished journeys to the route, zone, transition and zone entry statistics."""
    steps, ray_fractions, _, final_states, track_indices = sequences
    track_routes = layout.find_routes(
        final_states[:, ORIGIN_COLUMNS], final_states[:, POSITION_COLUMNS]
    )
    is_journey = final_states[:, DISPLACEMENT_COLUMN] >= MIN_JOURNEY_METERS
    journey_routes = track_routes[is_journey]
    _scatter_add(statistics.journey_counts, (journey_routes,))
    _scatter_add(
        statistics.displacement_sums,
        (journey_routes,),
        final_states[is_journey, DISPLACEMENT_COLUMN],
    )
    _scatter_add(
        statistics.final_ratio_counts,
        (
            journey_routes[:, None],
            RATIO_INDICES,
            LOG_RATIO_BINS.find_indices(compute_log_ratios(final_states[is_journey])),
        ),
    )
    log_totals = np.log(compute_whole_totals(final_states[is_journey]).clip(MIN_STEP_SECONDS))
    _scatter_add(
        statistics.whole_total_counts,
        (journey_routes[:, None], RATIO_INDICES, LOG_TOTAL_BINS.find_indices(log_totals)),
    )

    # A track counts once for each zone and each transition, however often it loops.
    zone_count, exit_count = layout.neighbors.shape
    zones = steps[:, ZONE_COLUMN].astype(np.int64)
    routes = track_routes[track_indices]
    is_journey_step = is_journey[track_indices]
    visit_keys = track_indices * zone_count + zones
    visit_rows = _find_first_occurrences(visit_keys, is_journey_step)
    _scatter_add(
        statistics.partial_ratio_counts,
        (
            routes[visit_rows, None] // (layout.entrance_count + 1),
            zones[visit_rows, None],
            RATIO_INDICES,
            LOG_RATIO_BINS.find_indices(compute_log_ratios(steps[visit_rows])),
        ),
    )

    # The exit is `exit_count` at the end of a track, and -1 before a gap.
    exits = np.where(
        sequences.has_next_step, layout.neighbor_ranks[zones, np.roll(zones, -1)], exit_count
    )
    durations = np.where(
        sequences.has_next_step, np.diff(steps[:, ENTRY_TIME_COLUMN], append=0), 1
    ).clip(MIN_STEP_SECONDS)
    rows = _find_first_occurrences(
        visit_keys * (exit_count + 1) + exits, is_journey_step & (exits >= 0)
    )
    log_durations = np.log(durations[rows] * compute_speed_factors(steps[rows]))
    for power in range(3):
        _scatter_add(
            statistics.route_transitions[power],
            (zones[rows], exits[rows], routes[rows]),
            log_durations**power,
        )
        _scatter_add(
            statistics.pooled_transitions[power], (zones[rows], exits[rows]), log_durations**power
        )

    rows = rows[exits[rows] < exit_count]
    features = np.c_[np.ones(len(rows)), compute_entry_features(steps[rows], layout)]
    np.add.at(
        statistics.entry_moments,
        (zones[rows], exits[rows]),
        features[:, :, None] * features[:, None],
    )
    np.add.at(statistics.ray_fraction_sums, zones[rows], ray_fractions[rows])


def _count_states(
    state_model: CrowdStateModel, window: CrowdWindow, inference_model: InferenceModel
) -> None:
    """Add the window's dwell times, state transitions and forecast outcomes to `state_model`."""
    for _, series in window.feature_runs:
        forecast = inference_model.forecast_crowd(series.features)
        states, next_states = (
            forecast.current_states[rows] for rows in series.get_lagged_slices(1)
        )
        _scatter_add(state_model.dwell_seconds, (states,))
        _scatter_add(
            state_model.transition_counts,
            (states, next_states),
            (states != next_states).astype(float),
        )
        for i, horizon in enumerate(STATE_HORIZONS_SECONDS):
            earlier, later = series.get_lagged_slices(horizon)
            _scatter_add(
                state_model.outcome_counts[i],
                (forecast.raw_forecast_states[i, earlier], forecast.current_states[later]),
            )


def _find_first_occurrences(keys: Int64Array, mask: BoolArray) -> Int64Array:
    """Return the index of the first occurrence of each key among the rows that `mask` selects."""
    rows = np.flatnonzero(mask)
    return rows[np.unique(keys[rows], return_index=True)[1]]


def _scatter_add(
    table: Float64Array, indices: tuple[Int64Array, ...], values: Float64Array | float = 1.0
) -> None:
    """Add `values` to the contiguous `table` at the broadcast `indices`, which may repeat.

    The indices are flattened because `np.add.at` is fast only with a one-dimensional index.
    """
    flat_indices = np.ravel_multi_index(np.broadcast_arrays(*indices), table.shape)
    np.add.at(
        table.reshape(-1), flat_indices.ravel(), np.broadcast_to(values, flat_indices.shape).ravel()
    )
