"""Runs the behaviour models on the live tracks, for crowd snapshots and alerts."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from floorflow_hub.analytics.behaviour.motion_anomalies import AnomalyDebouncer
from floorflow_hub.analytics.behaviour.observer import CrowdObserver, CrowdWindow, TrackWindow
from floorflow_hub.analytics.behaviour.snapshot import (
    CrowdSnapshot,
    build_crowd_snapshot,
    describe_learning_progress,
)
from floorflow_hub.analytics.behaviour.timeline import detect_anomalies
from floorflow_hub.analytics.behaviour.training import OnlineTrainer
from floorflow_hub.core.masks import ExclusionMasks
from floorflow_hub.core.settings import SiteSettings

log = logging.getLogger("floorflow.behaviour")


@dataclass
class _AreaCrowdState:
    """One area's live inference state."""

    observer: CrowdObserver
    anomaly_debouncer: AnomalyDebouncer = field(default_factory=AnomalyDebouncer)
    latest_window: CrowdWindow | None = None
    snapshot: CrowdSnapshot | None = None  # Of `latest_window`, once it has been requested.


class CrowdMonitor:
    """Runs each area's behaviour model on the live tracks. Only stored periods train the models."""

    def __init__(self, settings: SiteSettings, trainers: Mapping[str, OnlineTrainer]) -> None:
        self._settings = settings
        self._trainers = trainers
        self._polygons = {name: settings.get_area_polygon(name) for name in trainers}
        self._states: dict[str, _AreaCrowdState] = {}

    def process_window(self, build_window: Callable[[str], TrackWindow]) -> None:
        """Run inference on one second of tracks, and log each new crowd alert.

        `build_window` returns the tracks of the groups that see an area.
        An area's state is discarded when its model is not ready or has a new zone layout.
        """
        for name, trainer in self._trainers.items():
            model = trainer.inference_model
            state = self._states.pop(name, None)
            if not (model and model.is_ready):
                continue
            if (
                not state
                or state.observer.track_predictor.inference_model.layout is not model.layout
            ):
                queue_masks = ExclusionMasks(self._settings.queue)
                state = _AreaCrowdState(CrowdObserver(model, queue_masks, collects_sequences=False))
            self._states[name] = state
            state.observer.track_predictor.inference_model = model
            state.snapshot = None
            window = build_window(name)
            state.latest_window = state.observer.process_window(
                window.clip_to_outline(self._polygons[name])
            )
            previous_alerts = state.anomaly_debouncer.get_active_alerts(window.start_time - 1)
            for alert in detect_anomalies(state.latest_window, model, state.anomaly_debouncer):
                if alert not in previous_alerts:
                    log.warning("crowd alert in %s: %s, %d people", name, alert.kind, alert.people)

    def build_snapshots(self, second: int | None) -> dict[str, CrowdSnapshot]:
        """Return each area's crowd at `second`, the last complete one (None if data is stale)."""
        return {name: self._build_area_snapshot(name, second) for name in self._trainers}

    def _build_area_snapshot(self, area_name: str, second: int | None) -> CrowdSnapshot:
        """Return one area's crowd, or only its training progress if `second` has no result."""
        state = self._states.get(area_name)
        trainer = self._trainers[area_name]
        progress = describe_learning_progress(
            trainer.endpoints.journey_count, trainer.inference_model
        )
        if progress or not (
            state and state.latest_window and state.latest_window.start_time == second
        ):
            return CrowdSnapshot(progress)
        if state.snapshot is None:
            alerts = state.anomaly_debouncer.get_active_alerts(state.latest_window.start_time)
            state.snapshot = build_crowd_snapshot(
                state.latest_window,
                state.observer.track_predictor.inference_model,
                [alert.kind for alert in alerts],
            )
        return state.snapshot
