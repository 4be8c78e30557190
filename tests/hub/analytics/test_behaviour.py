"""The behaviour model in a synthetic hall: routes, predictions, valence, anomalies and training."""

import copy
from dataclasses import fields

import msgspec
import numpy as np
import pytest
import shapely

from floorflow_hub.analytics.behaviour.layout import EndpointHistogram
from floorflow_hub.analytics.behaviour.model import InferenceModel
from floorflow_hub.analytics.behaviour.observer import TrackWindow
from floorflow_hub.analytics.behaviour.origin_destination import compute_route_metrics
from floorflow_hub.analytics.behaviour.track_predictions import TrackPredictor
from floorflow_hub.analytics.behaviour.training import OnlineTrainer
from floorflow_hub.analytics.behaviour.valence import (
    NEGATIVE_VALENCE,
    NORMAL_VALENCE,
    POSITIVE_VALENCE,
    RouteLabel,
    find_majority_valence,
)
from floorflow_hub.core.masks import ExclusionMasks
from floorflow_hub.core.observations import Observations
from floorflow_hub.core.settings import BehaviourSettings, QueueRegion, SiteSettings
from floorflow_hub.storage.behaviour import load_model, save_model
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.series import Series
from support.hall import (
    BEHAVIOUR_SETTINGS,
    EAST_POSITION,
    HALL_SETTINGS,
    MIDDLE_POSITION,
    NORTH_POSITION,
    WEST_POSITION,
    build_hall_timeline,
    build_occupancy_map,
    build_timed_trajectory,
    build_track_dataset,
    generate_baseline_trajectories,
    train_hall_model,
)
from support.paths import sample_detections

QUEUE = QueueRegion("desk", ((4, 1), (6, 1), (6, 3), (4, 3)), ((6, 1), (6, 3)))
ENTRANCE_POSITIONS = np.array([WEST_POSITION, EAST_POSITION, NORTH_POSITION])
EASTBOUND_WAYPOINTS = [WEST_POSITION, MIDDLE_POSITION, EAST_POSITION]
NORTHBOUND_WAYPOINTS = [WEST_POSITION, MIDDLE_POSITION, NORTH_POSITION]
WESTBOUND_WAYPOINTS = [EAST_POSITION, MIDDLE_POSITION, WEST_POSITION]  # Not in the training set.
DETOUR_WAYPOINTS = [*NORTHBOUND_WAYPOINTS, MIDDLE_POSITION, EAST_POSITION]


@pytest.fixture(scope="module")
def model():
    return train_hall_model(generate_baseline_trajectories(800))


def predict_track(model, trajectory, time, settings=HALL_SETTINGS, labels=()):
    """Return the row of `TrackPredictions` for `trajectory` at `time` seconds."""
    predictor = TrackPredictor(
        InferenceModel(model, settings.behaviour, labels), ExclusionMasks(settings.queue)
    )
    detections = sample_detections([trajectory], 5)
    predictor.process_detections(detections[detections.times <= time], time)
    predictions = predictor.predict_tracks(time)
    return predictions._make(None if column is None else column[0] for column in predictions)


def save_and_load_model(data_directory, model, load_settings=HALL_SETTINGS):
    """Save `model` under `HALL_SETTINGS`, and return the one that loads under `load_settings`."""
    with open_hub_database(data_directory, is_writable=True) as database:
        series = Series.get_or_create(database, HALL_SETTINGS, "floor")
        save_model(series, HALL_SETTINGS, EndpointHistogram(), model)
        return load_model(series, load_settings)[1]


def train_online(model, trajectories, camera_x_ranges=((-2, 12),), active_camera_count=1):
    """Train a copy of `model` on one 300 s window, and return the trainer and the timeline."""
    trainer = OnlineTrainer(HALL_SETTINGS, EndpointHistogram(), copy.deepcopy(model), ())
    sources = [
        Observations(
            np.empty(0, int),
            np.empty((0, 2)),
            np.array([[0, 300 if i < active_camera_count else 0]]),
            shapely.box(min_x, -2, max_x, 10),
        )
        for i, (min_x, max_x) in enumerate(camera_x_ranges)
    ]
    window = TrackWindow(sample_detections(trajectories, 5), sources, 0, 300, 300)
    return trainer, trainer.process_window(window)


def test_training_finds_entrances_and_route_metrics(model):
    entrances = model.layout.find_entrances(ENTRANCE_POSITIONS)
    assert model.layout.entrances[entrances] == pytest.approx(ENTRANCE_POSITIONS, abs=0.4)
    straight, turning = compute_route_metrics(
        model, InferenceModel(model, BEHAVIOUR_SETTINGS)
    ).values()
    assert (straight.origin, straight.destination, straight.walkers) == ("A", "B", 600)
    assert (turning.origin, turning.destination, turning.walkers) == ("A", "C", 200)
    # Path length is a sum of chords, which underestimates it at a corner.
    assert [straight.metres, turning.metres] == pytest.approx([10, 10.5], abs=0.6)
    assert straight.seconds == pytest.approx(10 / 1.3, rel=0.05)


def test_destination_probabilities_match_frequencies_until_routes_diverge(model):
    west, east, north = model.layout.find_entrances(ENTRANCE_POSITIONS)
    trajectories = [
        build_timed_trajectory(0, np.add(NORTHBOUND_WAYPOINTS, [0, y]))
        for y in np.linspace(-0.4, 0.4, 9)
    ]
    early = [predict_track(model, trajectory, 2) for trajectory in trajectories]
    late = [predict_track(model, trajectory, 6) for trajectory in trajectories]
    assert min(prediction.origins[west] for prediction in early) > 0.95
    means = np.mean([prediction.destinations[[east, north]] for prediction in early], axis=0)
    assert means == pytest.approx([0.75, 0.25], abs=0.04)
    assert min(prediction.destinations[north] for prediction in late) > 0.9


def test_predictor_infers_origin_of_track_starting_midway(model):
    west = model.layout.find_entrances(ENTRANCE_POSITIONS)[0]
    prediction = predict_track(model, build_timed_trajectory(0, [(5, 3.5), NORTH_POSITION]), 1.6)
    assert prediction.origins[west] > 0.8


def test_predictor_forecasts_next_zone_and_transition_time(model):
    trajectory = build_timed_trajectory(0, EASTBOUND_WAYPOINTS)
    times = np.arange(1, 7.4, 0.2) + 1e-6
    predictions = [predict_track(model, trajectory, time) for time in times]
    is_correct = []
    time_errors = []
    for i, prediction in enumerate(predictions):
        transition_index = next(
            (j for j in range(i, len(times)) if predictions[j].zones != prediction.zones), None
        )
        if transition_index is not None:
            is_correct.append(predictions[transition_index].zones == prediction.next_zones)
            time_errors.append(abs(times[transition_index] - times[i] - prediction.seconds_to_next))
    assert np.mean(is_correct) > 0.7
    assert np.mean(time_errors) < 0.25


def test_confidence_is_low_for_unknown_route(model):
    eastbound = build_timed_trajectory(0, EASTBOUND_WAYPOINTS)
    assert predict_track(model, eastbound, 5).confidence > 0.95
    westbound = build_timed_trajectory(0, WESTBOUND_WAYPOINTS)
    assert predict_track(model, westbound, 5).confidence < 0.1
    # This one starts on a known route, and then reverses.
    u_turn = build_timed_trajectory(0, [WEST_POSITION, (7, 2), WEST_POSITION])
    assert predict_track(model, u_turn, 8).confidence < 0.5


@pytest.mark.parametrize(
    ("trajectory", "time", "valence", "delay_seconds", "detour_meters"),
    [
        (build_timed_trajectory(0, EASTBOUND_WAYPOINTS), 7, NORMAL_VALENCE, 0, 0),
        (build_timed_trajectory(0, EASTBOUND_WAYPOINTS, speed=2), 4.6, POSITIVE_VALENCE, -2.4, 0),
        (
            build_timed_trajectory(0, EASTBOUND_WAYPOINTS, pause_seconds=20),
            27,
            NEGATIVE_VALENCE,
            20,
            0,
        ),
        (build_timed_trajectory(0, DETOUR_WAYPOINTS), 15.4, NEGATIVE_VALENCE, 8.5, 11),
    ],
    ids=["baseline", "fast", "pause", "detour"],
)
def test_delay_detour_and_valence_are_relative_to_baseline(
    model, trajectory, time, valence, delay_seconds, detour_meters
):
    prediction = predict_track(model, trajectory, time)
    assert prediction.valences.argmax() == valence
    assert prediction.valences.sum() == pytest.approx(1)
    assert [prediction.delays, prediction.detours] == pytest.approx(
        [delay_seconds, detour_meters], abs=0.7, rel=0.1
    )


def test_valence_is_normal_after_wait_in_queue():
    settings = SiteSettings(behaviour=BEHAVIOUR_SETTINGS, queue=(QUEUE,))
    model = train_hall_model(generate_baseline_trajectories(100), settings)
    trajectory = build_timed_trajectory(0, EASTBOUND_WAYPOINTS, pause_seconds=300)
    prediction = predict_track(model, trajectory, 307, settings)
    assert prediction.valences.argmax() == NORMAL_VALENCE
    assert abs(prediction.delays) < 1


def test_valence_follows_threshold_setting_and_route_labels(model):
    delayed = build_timed_trajectory(0, NORTHBOUND_WAYPOINTS, pause_seconds=8)
    assert predict_track(model, delayed, 15).valences.argmax() == NEGATIVE_VALENCE
    settings = SiteSettings(behaviour=msgspec.structs.replace(BEHAVIOUR_SETTINGS, slower=2))
    assert predict_track(model, delayed, 15, settings).valences.argmax() == NORMAL_VALENCE
    labels = [RouteLabel(tuple(WEST_POSITION), tuple(NORTH_POSITION), "positive")]
    assert predict_track(model, delayed, 15, labels=labels).valences.argmax() == POSITIVE_VALENCE
    unlabeled = build_timed_trajectory(0, [WEST_POSITION, EAST_POSITION])
    assert predict_track(model, unlabeled, 7, labels=labels).valences.argmax() == NORMAL_VALENCE


def test_valence_is_disabled_by_default_and_requires_purpose(model):
    trajectory = build_timed_trajectory(0, [WEST_POSITION, EAST_POSITION])
    assert predict_track(model, trajectory, 5, SiteSettings()).valences is None
    rows = build_hall_timeline(generate_baseline_trajectories(60), model, SiteSettings()).metrics
    assert {(row.valence, row.negative) for row in rows} == {(None, None)}
    with pytest.raises(ValueError, match="purpose"):
        BehaviourSettings(valence=True, purpose=" ")


@pytest.mark.parametrize(
    ("people_count", "expected_valence", "expected_delays"), [(4, None, []), (5, "negative", [30])]
)
def test_timeline_suppresses_valence_and_delay_below_five_people(
    model, people_count, expected_valence, expected_delays
):
    trajectories = [
        build_timed_trajectory(0, np.add(EASTBOUND_WAYPOINTS, [0, i / 9]), pause_seconds=30)
        for i in range(people_count)
    ]
    rows = build_hall_timeline(trajectories, model).metrics
    assert (rows[25].people, rows[25].valence) == (people_count, expected_valence)
    assert [round(row.delay) for row in rows if row.delay is not None] == expected_delays


def test_majority_valence_is_most_frequent_or_normal_on_tie():
    valences = find_majority_valence(np.array([[3, 1, 2], [0, 2, 3], [3, 0, 3]]))
    assert valences.tolist() == [POSITIVE_VALENCE, NEGATIVE_VALENCE, NORMAL_VALENCE]


@pytest.mark.parametrize(
    ("expected_types", "waypoints", "options"),
    [
        ([], EASTBOUND_WAYPOINTS, {}),
        (["running"], EASTBOUND_WAYPOINTS, {"speed": 3}),
        (["counterflow"], WESTBOUND_WAYPOINTS, {}),
        (["stop"], EASTBOUND_WAYPOINTS, {"pause_seconds": 10}),
    ],
    ids=["baseline", "running", "counterflow", "stop"],
)
def test_timeline_reports_one_anomaly_when_crowd_deviates_from_baseline(
    model, expected_types, waypoints, options
):
    baseline = generate_baseline_trajectories(80, seed=1)
    crowd = [build_timed_trajectory(100 + i / 4, waypoints, **options) for i in range(60)]
    anomalies = build_hall_timeline(baseline + crowd, model).anomalies
    assert [anomaly.kind for anomaly in anomalies] == expected_types
    assert all(100 < anomaly.start < 112 and anomaly.people >= 5 for anomaly in anomalies)


def test_timeline_reports_no_anomaly_for_few_runners(model):
    baseline = generate_baseline_trajectories(80, seed=1)
    runners = [
        build_timed_trajectory(40 + 3 * i, [WEST_POSITION, EAST_POSITION], speed=3)
        for i in range(10)
    ]
    assert build_hall_timeline(baseline + runners, model).anomalies == []


def test_timeline_reports_no_anomaly_for_stops_in_training_set(model):
    trajectories = [
        build_timed_trajectory(60 * (i // 12) + i % 12 / 4, EASTBOUND_WAYPOINTS, pause_seconds=10)
        for i in range(240)
    ]
    assert build_hall_timeline(trajectories, train_hall_model(trajectories)).anomalies == []
    assert build_hall_timeline(trajectories, model).anomalies != []


def test_model_round_trips_through_database(model, tmp_path):
    loaded_model = save_and_load_model(tmp_path, model)
    for attribute in ("layout", "statistics", "state_model"):
        saved = getattr(model, attribute)
        loaded = getattr(loaded_model, attribute)
        for field in fields(saved):
            assert np.array_equal(getattr(saved, field.name), getattr(loaded, field.name)), (
                field.name
            )
    # The default settings have a self-organizing map of another size.
    assert save_and_load_model(tmp_path, model, SiteSettings()) is None


def test_saved_model_omits_path_repeated_by_one_person(model, tmp_path):
    lap = [EAST_POSITION, MIDDLE_POSITION, NORTH_POSITION, MIDDLE_POSITION]
    trainer, _ = train_online(model, [build_timed_trajectory(0, [*lap * 5, EAST_POSITION])])
    assert trainer.model.journey_count == model.journey_count + 1
    loaded_statistics = save_and_load_model(tmp_path, trainer.model).statistics
    for name in (
        "route_transitions",
        "pooled_transitions",
        "entry_moments",
        "partial_ratio_counts",
    ):
        baseline_mask = getattr(model.statistics, name) != 0
        assert np.count_nonzero(getattr(trainer.model.statistics, name)) > baseline_mask.sum(), name
        assert np.array_equal(getattr(loaded_statistics, name) != 0, baseline_mask), name


def test_online_trainer_learns_new_route_from_finished_tracks(model):
    west = model.layout.find_entrances(ENTRANCE_POSITIONS)[0]
    trajectories = [build_timed_trajectory(3 * i, WESTBOUND_WAYPOINTS) for i in range(20)]
    trainer, _ = train_online(model, trajectories)
    assert predict_track(trainer.model, trajectories[0], 5).destinations[west] > 0.9


def test_online_trainer_skips_metrics_and_training_during_camera_outage(model):
    camera_x_ranges = (-2, 4), (4, 12)
    trajectories = generate_baseline_trajectories(50)
    trainer, timeline = train_online(model, trajectories, camera_x_ranges, active_camera_count=1)
    assert trainer.model.journey_count == model.journey_count
    assert timeline.metrics == []
    trainer, timeline = train_online(model, trajectories, camera_x_ranges, active_camera_count=2)
    assert trainer.model.journey_count == model.journey_count + 50
    assert timeline.metrics[0].journeys == 50


def test_online_trainer_refits_layout_only_when_occupancy_changes(model):
    trainer, _ = train_online(model, generate_baseline_trajectories(100))
    trainer.set_route_labels([RouteLabel(tuple(WEST_POSITION), tuple(NORTH_POSITION), "normal")])
    similar = generate_baseline_trajectories(100, seed=5)
    assert not trainer.refit_layout_if_better(build_occupancy_map(build_track_dataset(similar)))
    changed = [
        build_timed_trajectory(i, [WEST_POSITION, (i / 10, 8), EAST_POSITION]) for i in range(100)
    ]
    assert trainer.refit_layout_if_better(build_occupancy_map(build_track_dataset(changed)))
    assert (trainer.model.journey_count, trainer.model.state_model) == (0, None)
    assert sorted(trainer.inference_model.route_valences)[-2:] == [-1, NORMAL_VALENCE]
