"""One area's stored behaviour model, and the inference tables that are derived from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float32Array, Float64Array, Int64Array
from floorflow_hub.core.settings import BehaviourSettings

from .crowd_states import CrowdStateModel
from .journey_baseline import JourneyBaseline, JourneyExcess
from .layout import ZoneLayout
from .motion_anomalies import MotionBaseline
from .route_inference import RouteModel, RoutePredictions
from .statistics import BehaviourStatistics
from .valence import (
    RouteLabel,
    ValenceModel,
    classify_valences,
    estimate_journey_stages,
    resolve_route_labels,
)
from .zone_forecast import (
    CROWD_VECTOR_FEATURE,
    PEOPLE_HORIZONS_SECONDS,
    STATE_HORIZONS_SECONDS,
    RidgeForecaster,
)
from .zone_sequences import ORIGIN_COLUMNS, POSITION_COLUMNS

MIN_JOURNEY_COUNT = 30  # Required to fit a layout, and again on it before its statistics are used.


@dataclass
class BehaviourModel:
    """The learned data of one area, which training updates in place."""

    layout: ZoneLayout
    statistics: BehaviourStatistics
    state_model: CrowdStateModel | None = None

    @property
    def journey_count(self) -> int:
        return int(self.statistics.journey_counts.sum())


class CrowdForecast(NamedTuple):
    """The forecasts made at each second. Until trained, a state is -1 and a count is NaN."""

    current_states: Int64Array  # (second,)
    raw_forecast_states: Int64Array  # (horizon, second): the state of the forecast vector
    forecast_states: Int64Array  # (horizon, second): the most probable actual state
    people_counts: Float32Array  # (horizon, second, zone)


class InferenceModel:
    """Tables derived from a model, the settings and the route labels. Rebuild it after training."""

    def __init__(
        self, model: BehaviourModel, settings: BehaviourSettings, labels: Sequence[RouteLabel] = ()
    ) -> None:
        self.layout = model.layout
        self.state_model = model.state_model
        self.settings = settings
        self.journey_count = model.journey_count
        self.route_valences = resolve_route_labels(labels, model.layout)
        self.route_model = RouteModel(model.layout, model.statistics, self.route_valences)
        self.journey_baseline = JourneyBaseline(model.layout, model.statistics)
        self.motion_baseline = MotionBaseline(model.layout, model.statistics)
        self._valence_model = ValenceModel(model.statistics.outcome_counts, settings)
        self._forecaster = RidgeForecaster(model.statistics.normal_equations)

    @property
    def is_ready(self) -> bool:
        return self.journey_count >= MIN_JOURNEY_COUNT

    def predict_valences(
        self, states: Float64Array, predictions: RoutePredictions, excess: JourneyExcess
    ) -> Float64Array:
        """Return the probability of each valence for unfinished journeys, shape (n, 3)."""
        return self._valence_model.predict_probabilities(
            excess.log_ratios,
            estimate_journey_stages(states, predictions, self.layout),
            predictions.label_probabilities,
        )

    def classify_final_valences(self, final_states: Float64Array) -> Int64Array:
        """Return each finished journey's valence. A route's label overrides the thresholds."""
        labels = self.route_valences[
            self.layout.find_routes(
                final_states[:, ORIGIN_COLUMNS], final_states[:, POSITION_COLUMNS]
            )
        ]
        excess = self.journey_baseline.compute_final_excess(final_states)
        return np.where(labels < 0, classify_valences(excess.log_ratios, self.settings), labels)

    def forecast_crowd(self, features: Float32Array) -> CrowdForecast:
        """Forecast states and people counts from `features`, shape (second, zone, feature)."""
        forecast_vectors, people_counts = np.split(
            self._forecaster.predict_targets(features), [len(STATE_HORIZONS_SECONDS)]
        )
        people_counts[~self._forecaster.is_target_ready[-len(PEOPLE_HORIZONS_SECONDS) :]] = np.nan
        if self.state_model is None:
            unknown_states = np.full(forecast_vectors.shape[:2], -1)
            return CrowdForecast(unknown_states[0], unknown_states, unknown_states, people_counts)
        raw_forecast_states = np.array(
            [self.state_model.classify_vectors(vectors) for vectors in forecast_vectors]
        )
        return CrowdForecast(
            self.state_model.classify_vectors(features[..., CROWD_VECTOR_FEATURE]),
            raw_forecast_states,
            self.state_model.predict_states(raw_forecast_states),
            people_counts,
        )
