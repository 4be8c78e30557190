"""Trains and stores each area's behaviour model: from recordings, or online on a running hub."""

import logging
from collections.abc import Collection
from typing import Any

from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_common.progress import show_progress
from floorflow_hub.analytics.behaviour.evaluation import (
    MarkovBaseline,
    ModelEvaluator,
    ScoreAccumulator,
)
from floorflow_hub.analytics.behaviour.layout import EndpointHistogram
from floorflow_hub.analytics.behaviour.model import MIN_JOURNEY_COUNT, InferenceModel
from floorflow_hub.analytics.behaviour.motion_anomalies import AnomalyDebouncer
from floorflow_hub.analytics.behaviour.observer import TrackWindow
from floorflow_hub.analytics.behaviour.timeline import CrowdTimeline
from floorflow_hub.analytics.behaviour.training import OnlineTrainer, TrackDataset, train_model
from floorflow_hub.analytics.behaviour.zone_sequences import MIN_JOURNEY_METERS
from floorflow_hub.core.concurrency import Steps
from floorflow_hub.core.grid import GridMap
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage.behaviour import (
    clear_crowd_states,
    has_model,
    load_model,
    load_route_labels,
    save_model,
    save_timeline,
)
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.series import Series

log = logging.getLogger("floorflow.behaviour")


def train_and_evaluate(
    database: Database,
    settings: SiteSettings,
    training_set: TrackDataset,
    test_set: TrackDataset | None,
) -> dict[str, Any]:
    """Train and store a model for each area, and return the scores on `test_set`.

    The occupancy maps of `training_set` must already be stored. Raises InputError if no area has
    enough journeys, or if `test_set` has no zone transition.
    """
    accumulators = {name: ScoreAccumulator() for name in settings.area_names}
    max_journey_count = 0
    for series in Series.list_active(database, settings):
        polygon = settings.get_area_polygon(series.area_name)
        with show_progress(f"Learning behaviour in {series.area_name}"), database.atomic():
            journey_count, accumulators[series.area_name] = _train_and_evaluate_area(
                series,
                settings,
                training_set.clip_to_outline(polygon).stitch_tracks(settings.queue),
                test_set and test_set.clip_to_outline(polygon).stitch_tracks(settings.queue),
            )
            max_journey_count = max(max_journey_count, journey_count)
    if max_journey_count < MIN_JOURNEY_COUNT:
        raise InputError(
            f"learning behaviour takes {MIN_JOURNEY_COUNT} tracks that go {MIN_JOURNEY_METERS:g} m "
            f"or more, and there {'is' if max_journey_count == 1 else 'are'} {max_journey_count}; "
            "give a longer recording"
        )
    has_valence = settings.behaviour.valence
    scores = ScoreAccumulator.from_accumulators(accumulators.values()).compute_scores(has_valence)
    if test_set and not scores["steps"]:
        raise InputError("no track of --test passes from one zone to another; give a longer one")
    if len(accumulators) > 1:
        scores["areas"] = {name: a.compute_scores(has_valence) for name, a in accumulators.items()}
    return scores


def _train_and_evaluate_area(
    series: Series,
    settings: SiteSettings,
    training_set: TrackDataset,
    test_set: TrackDataset | None,
) -> tuple[int, ScoreAccumulator]:
    """Store one area's model and crowd timelines, and return its journey count and test scores.

    If no model can be trained, the count is capped below MIN_JOURNEY_COUNT.
    """
    endpoints = EndpointHistogram()
    history = load_history(series)
    for window in training_set.iterate_track_windows():
        endpoints.process_detections(window.detections, window.watermark, settings.queue)
    if endpoints.journey_count < MIN_JOURNEY_COUNT or not (
        history and history.mean_people_counts.any()
    ):
        save_model(series, settings, endpoints, None)
        return min(endpoints.journey_count, MIN_JOURNEY_COUNT - 1), ScoreAccumulator()
    model = train_model(training_set, history.compute_overall_map(), endpoints, settings)
    save_model(series, settings, endpoints, model)
    inference_model = InferenceModel(model, settings.behaviour, load_route_labels(series))
    baseline = MarkovBaseline(len(model.layout.zones))
    evaluator = ModelEvaluator(inference_model, baseline, model.statistics.journey_counts)
    for dataset in (training_set, test_set) if test_set else (training_set,):
        timeline = CrowdTimeline()
        debouncer = AnomalyDebouncer()
        for crowd_window in dataset.iterate_crowd_windows(inference_model, settings):
            timeline.add_window(crowd_window, inference_model, debouncer, dataset.slice_seconds)
            if dataset is test_set:
                evaluator.evaluate_window(crowd_window)
            elif test_set:
                baseline.add_sequences(crowd_window.sequences)
        save_timeline(series, timeline, is_test_set=dataset is test_set)
        if dataset is test_set:
            evaluator.accumulator.anomalies += timeline.anomalies
    return endpoints.journey_count, evaluator.accumulator


class SiteTrainer:
    """Holds each area's `OnlineTrainer`, and keeps it synchronized with the database."""

    def __init__(self, database: Database, settings: SiteSettings) -> None:
        self._database = database
        self._settings = settings
        # Shared with the live tracker, so it is only ever updated in place.
        self.area_trainers = {
            name: OnlineTrainer(settings, EndpointHistogram(), None, ())
            for name in settings.area_names
        }
        for series in Series.list_active(database, settings):
            self.area_trainers[series.area_name] = OnlineTrainer(
                settings, *load_model(series, settings), load_route_labels(series)
            )

    def train_on_period(self, window: TrackWindow, area_names: Collection[str]) -> Steps[None]:
        """Update and store these areas' models and crowd timelines. Call it once per period."""
        for series in Series.list_active(self._database, self._settings):
            if series.area_name not in area_names:
                continue
            trainer = self.area_trainers[series.area_name]
            previous_state_model = trainer.model.state_model if trainer.model else None
            timeline = yield from trainer.process_window_in_steps(
                window.clip_to_outline(self._settings.get_area_polygon(series.area_name))
            )
            yield
            # `reload_edits` may have reset the trainer during the yield.
            if self.area_trainers[series.area_name] is trainer:
                with self._database.atomic():
                    save_timeline(series, timeline)
                    if trainer.model and trainer.model.state_model is not previous_state_model:
                        clear_crowd_states(series)
                    save_model(series, self._settings, trainer.endpoints, trainer.model)
            yield

    def refit_layout_if_better(self, series: Series, occupancy: GridMap) -> None:
        """Refit an area's learned zones to `occupancy`, and store the model if they changed."""
        trainer = self.area_trainers[series.area_name]
        if trainer.refit_layout_if_better(occupancy):
            log.info("learned new zones for %s; its route statistics are reset", series.area_name)
            with self._database.atomic():
                clear_crowd_states(series)
                save_model(series, self._settings, trainer.endpoints, trainer.model)

    def reload_edits(self) -> None:
        """Reload the route labels, and reset the trainer of each area that has no stored model."""
        for series in Series.list_active(self._database, self._settings):
            if has_model(series):
                self.area_trainers[series.area_name].set_route_labels(load_route_labels(series))
            else:
                self.area_trainers[series.area_name] = OnlineTrainer(
                    self._settings, EndpointHistogram(), None, load_route_labels(series)
                )
