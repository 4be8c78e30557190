"""The current state of an area's crowd and its forecasts, as the API serves them."""

import msgspec
import numpy as np

from .model import MIN_JOURNEY_COUNT, InferenceModel
from .observer import CrowdWindow
from .timeline import count_valences
from .valence import MIN_CROWD_SIZE, VALENCES, Valence, find_majority_valence
from .zone_forecast import PEOPLE_HORIZONS_SECONDS, STATE_HORIZONS_SECONDS


class ZoneForecast(msgspec.Struct):
    """A learned zone's center, and its current and forecast people counts."""

    x: float
    y: float
    people: int
    ahead: dict[int, float]  # By horizon in seconds.


class StateTransition(msgspec.Struct):
    """The most probable next crowd state, its probability, and the mean seconds before a change."""

    state: int
    chance: float
    seconds: float


class CrowdSnapshot(msgspec.Struct):
    """An area's crowd at one second.

    A field is null if it is unknown, or would describe the journeys of fewer than five people.
    """

    learning: str | None = None
    people: int | None = None
    alerts: list[str] | None = None
    zones: list[ZoneForecast] | None = None  # Zones are small, so as sensitive as positions.
    people_ahead: dict[int, float] | None = None  # By horizon in seconds.
    state: int | None = None  # States are numbered from 1.
    next_state: StateTransition | None = None
    states_ahead: dict[int, int] | None = None
    heading_for: dict[str, float] | None = None  # The expected people count by destination.
    delay: float | None = None  # The means over the people present, in seconds and meters.
    detour: float | None = None
    valence: Valence | None = None
    valences: dict[Valence, float] | None = None  # The fraction of people with each valence.

    def withhold_positions(self, *, shows_small_samples: bool) -> CrowdSnapshot:
        """Return a copy without `zones`, and without the states of a small crowd unless allowed.

        A state is a map of where people are, so a lone person's states trace their route.
        """
        if shows_small_samples or not 0 < (self.people or 0) < MIN_CROWD_SIZE:
            return msgspec.structs.replace(self, zones=None)
        return msgspec.structs.replace(
            self, zones=None, state=None, next_state=None, states_ahead=None
        )


def describe_learning_progress(
    journey_count: int, inference_model: InferenceModel | None
) -> str | None:
    """Return a message that says how many journeys the model needs, or None if it is ready."""
    if inference_model is None:
        return f"zones are learned after {MIN_JOURNEY_COUNT} journeys; {journey_count} have ended"
    if not inference_model.is_ready:
        return (
            f"routes take {MIN_JOURNEY_COUNT} journeys on new zones; "
            f"{inference_model.journey_count} have ended"
        )
    return None


def build_crowd_snapshot(
    window: CrowdWindow, inference_model: InferenceModel, alerts: list[str]
) -> CrowdSnapshot:
    """Return the snapshot for the last second of `window`. It is empty if that was not observed."""
    if not window.observed_mask[-1]:
        return CrowdSnapshot()
    people_counts = window.people_counts[-1]
    forecast = inference_model.forecast_crowd(window.feature_runs[-1][1].features[-1:])
    counts_by_horizon = {
        horizon: counts.astype(float).round(2).tolist()
        for horizon, counts in zip(
            PEOPLE_HORIZONS_SECONDS, forecast.people_counts[:, 0], strict=True
        )
        if not np.isnan(counts).any()
    }
    snapshot = CrowdSnapshot(
        people=int(people_counts.sum()),
        alerts=alerts,
        zones=[
            ZoneForecast(
                x,
                y,
                int(people_counts[zone]),
                {horizon: counts[zone] for horizon, counts in counts_by_horizon.items()},
            )
            for zone, (x, y) in enumerate(inference_model.layout.zones.round(2).tolist())
        ],
        people_ahead={
            horizon: round(sum(counts), 1) for horizon, counts in counts_by_horizon.items()
        },
    )
    if inference_model.state_model:
        snapshot.state = int(forecast.current_states[0]) + 1
        snapshot.states_ahead = dict(
            zip(STATE_HORIZONS_SECONDS, (forecast.forecast_states[:, 0] + 1).tolist(), strict=True)
        )
        if transition := inference_model.state_model.predict_transition(snapshot.state - 1):
            snapshot.next_state = StateTransition(transition[0] + 1, *transition[1:])
    samples = window.second_samples[window.sample_offsets == len(window.observed_mask) - 1]
    if len(samples) >= MIN_CROWD_SIZE:
        predictions = window.track_update.select_predictions(samples)
        expected_counts = predictions.destination_probabilities.sum(axis=0, dtype=float).round(1)
        snapshot.heading_for = dict(
            zip(inference_model.layout.entrance_names, expected_counts.tolist(), strict=True)
        )
        excess = inference_model.journey_baseline.compute_partial_excess(samples)
        snapshot.delay, snapshot.detour = excess.differences.mean(axis=0).round(1).tolist()
    if (valence_counts := count_valences(window, inference_model)[-1]).any():
        snapshot.valence = VALENCES[int(find_majority_valence(valence_counts))]
        snapshot.valences = dict(
            zip(VALENCES, (valence_counts / valence_counts.sum()).round(2).tolist(), strict=True)
        )
    return snapshot
