"""Journeys and arrivals at the simulated checkpoint, whose tracks break in the queue's turns."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import shapely

from floorflow_hub.analytics.behaviour.layout import EndpointHistogram
from floorflow_hub.analytics.behaviour.model import InferenceModel
from floorflow_hub.analytics.behaviour.origin_destination import compute_route_metrics
from floorflow_hub.analytics.behaviour.stitching import TrackStitcher
from floorflow_hub.analytics.behaviour.training import OnlineTrainer, TrackDataset
from floorflow_hub.core.detections import DetectionBuffer
from floorflow_hub.core.observations import PeriodBatch, find_observed_periods
from floorflow_hub.core.settings import BehaviourSettings, QueueRegion, Region, SiteSettings
from floorflow_hub.pipeline.batch import ingest_period_batches
from floorflow_hub.pipeline.behaviour_training import train_and_evaluate
from floorflow_hub.storage.behaviour import load_model
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.series import Series
from floorflow_sim.scenarios.checkpoint import (
    AREA_OUTLINE,
    EXIT_LINE,
    QUEUE_OUTLINE,
    CheckpointScenario,
)
from floorflow_sim.sensors.ideal_detector import convert_to_detections, simulate_observations
from support.hall import build_timed_trajectory
from support.paths import sample_detections

SETTINGS = SiteSettings(
    behaviour=BehaviourSettings(rows=5, columns=6),
    area=(Region("hall", AREA_OUTLINE),),
    queue=(QueueRegion("X-ray", QUEUE_OUTLINE, EXIT_LINE),),
)
DOOR_POSITIONS = [(0.5, 9), (19.5, 1)]


@pytest.fixture(scope="module", params=[6, 9], ids=["five lanes", "three lanes"])
def checkpoint(request, tmp_path_factory):
    """The stored results of one hour, and the true journeys of the passengers."""
    time_range = 3600 * request.param, 3600 * (request.param + 1)
    tracks = CheckpointScenario(1).simulate_tracks(*time_range)
    observations = simulate_observations(tracks, 0, time_range, shapely.box(-2, -1, 22, 11))
    detections = convert_to_detections(observations)
    batch = PeriodBatch(find_observed_periods([observations], 300), [observations], detections)
    x, y = tracks.positions.T
    journeys = (
        pl.DataFrame({"id": tracks.track_ids, "time": tracks.times, "x": x, "y": y})
        .filter(pl.col("x").is_between(0, 20))
        .group_by("id")
        .agg(
            seconds=pl.col("time").last() - pl.col("time").first(),
            meters=(pl.col("x").diff() ** 2 + pl.col("y").diff() ** 2).sqrt().sum(),
            has_exited=pl.col("time").last() < time_range[1] - 2,
        )
    )
    with open_hub_database(tmp_path_factory.mktemp("checkpoint"), is_writable=True) as database:
        buffer = DetectionBuffer(len(detections))
        ingest_period_batches(database, SETTINGS, [batch], "simulated centroids", buffer)
        dataset = TrackDataset(buffer.get_detections(), [observations])
        train_and_evaluate(database, SETTINGS, dataset, None)
        series = Series.find_active(database, SETTINGS, "hall")
        yield SimpleNamespace(series=series, dataset=dataset, journeys=journeys)


def find_busiest_route(model):
    """Return the metrics of the route of `model` that has the most journeys."""
    routes = compute_route_metrics(model, InferenceModel(model, SETTINGS.behaviour))
    return next(iter(routes.values()))


def assert_model_matches_truth(model, journeys):
    """Assert that the entrances are the two doors, and the busiest route is the true journey."""
    assert np.array(sorted(model.layout.entrances.tolist())) == pytest.approx(
        np.array(DOOR_POSITIONS), abs=0.5
    )
    route = find_busiest_route(model)
    completed = journeys.filter("has_exited")
    assert route.walkers == pytest.approx(len(completed), rel=0.08)
    assert route.seconds == pytest.approx(completed["seconds"].median(), rel=0.05)
    assert route.metres == pytest.approx(completed["meters"].median(), rel=0.1)
    assert not route.excludes_queues


def test_batch_training_learns_doors_and_whole_journey(checkpoint):
    assert_model_matches_truth(load_model(checkpoint.series, SETTINGS)[1], checkpoint.journeys)


def test_online_training_learns_doors_and_whole_journey(checkpoint):
    dataset = checkpoint.dataset.clip_to_outline(SETTINGS.area[0].polygon)
    (first_window, *_) = dataset.iterate_track_windows()
    trainer = OnlineTrainer(SETTINGS, EndpointHistogram(), None, ())
    starts = find_observed_periods(dataset.sources, 300)
    for _ in range(2):  # The first pass learns the layout, and the second the routes.
        for start, detections, watermark in dataset.detections.split_by_period(starts, 300):
            trainer.process_window(
                first_window._replace(
                    detections=detections, start_time=start, length_seconds=300, watermark=watermark
                )
            )
        if not trainer.model:
            trainer = OnlineTrainer(SETTINGS, trainer.endpoints, None, ())
            trainer.refit_layout_if_better(load_history(checkpoint.series).compute_overall_map())
    assert_model_matches_truth(trainer.model, checkpoint.journeys)


def test_area_arrivals_match_true_count_with_broken_tracks(checkpoint):
    assert load_history(checkpoint.series).arrival_counts.sum() == pytest.approx(
        len(checkpoint.journeys), rel=0.03
    )


def test_route_says_that_it_excludes_queues_in_version_1_model(checkpoint):
    with checkpoint.series.database.atomic():
        checkpoint.series.delete_rows("models", "name = 'whole_totals'")
    route = find_busiest_route(load_model(checkpoint.series, SETTINGS)[1])
    assert route.excludes_queues
    assert route.seconds < checkpoint.journeys["seconds"].median() / 2


@pytest.mark.parametrize("split_time", [0, 3, 5, 99])
@pytest.mark.parametrize(
    ("end_position", "start_position", "gap_seconds", "expected_count"),
    [
        ((10, 5), (10, 6), 2, 1),
        ((10, 5), (10, 5), 25, 1),
        ((10, 5), (10, 5), 40, 2),
        ((10, 5), (17, 5), 2, 2),
        ((2.2, 9), (2.5, 7.5), 2, 2),
        ((30, 5), (30, 6), 2, 2),
    ],
    ids=["turn", "hidden", "timeout", "too far", "served", "open floor"],
)
def test_stitcher_joins_only_plausible_fragments_in_queue(
    end_position, start_position, gap_seconds, expected_count, split_time
):
    first = build_timed_trajectory(0, [np.add(end_position, (4, 0)), end_position], speed=1)
    second = build_timed_trajectory(4 + gap_seconds, [start_position, np.add(start_position, 1)])
    detections = sample_detections([first, second], 5, noise_std_meters=0)
    detections = replace(detections, track_ids=(detections.times > 5).astype(np.int64))
    stitcher = TrackStitcher(SETTINGS.queue)
    track_ids = [
        stitcher.stitch_detections(detections[mask]).track_ids
        for mask in (detections.times < split_time, detections.times >= split_time)
    ]
    assert len(np.unique(np.concatenate(track_ids))) == expected_count
