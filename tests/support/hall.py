"""A 10 by 8 m hall for behaviour tests, with routes from the west entrance to east and north."""

import numpy as np
import shapely

from floorflow_hub.analytics.behaviour.layout import EndpointHistogram
from floorflow_hub.analytics.behaviour.model import InferenceModel
from floorflow_hub.analytics.behaviour.motion_anomalies import AnomalyDebouncer
from floorflow_hub.analytics.behaviour.timeline import CrowdTimeline
from floorflow_hub.analytics.behaviour.training import TrackDataset, train_model
from floorflow_hub.core.grid import Grid, GridMap
from floorflow_hub.core.observations import Observations
from floorflow_hub.core.settings import BehaviourSettings, SiteSettings
from support.paths import sample_detections

WEST_POSITION, MIDDLE_POSITION, EAST_POSITION, NORTH_POSITION = np.array(
    [(0, 2), (5, 2), (10, 2), (5, 7.5)], float
)
BEHAVIOUR_SETTINGS = BehaviourSettings(rows=5, columns=6, valence=True, purpose="a test")
HALL_SETTINGS = SiteSettings(behaviour=BEHAVIOUR_SETTINGS)


def build_timed_trajectory(start, waypoints, speed=1.3, pause_seconds=0.0):
    """Return rows of (time, x, y) along `waypoints` at `speed` m/s, pausing at the second one."""
    positions = np.array([*waypoints[:2], *waypoints[1:]], float)
    segment_seconds = np.hypot(*np.diff(positions, axis=0).T) / speed
    segment_seconds[1] += pause_seconds
    return np.c_[start + np.r_[0, segment_seconds.cumsum()], positions]


def generate_baseline_trajectories(count, start=0.0, interval_seconds=1.0, seed=0):
    """Return trajectories from the west entrance. Every fourth goes north, and the rest east."""
    rng = np.random.default_rng(seed)
    return [
        build_timed_trajectory(
            start + interval_seconds * (i + rng.random()),
            np.array(
                [WEST_POSITION, MIDDLE_POSITION, NORTH_POSITION if i % 4 == 0 else EAST_POSITION]
            )
            + rng.uniform(-0.5, 0.5, 2),
            rng.normal(1.3, 0.08),
        )
        for i in range(count)
    ]


def build_track_dataset(trajectories, fps=5):
    """Return noisy detections of `trajectories`, from one source that observes the whole hall."""
    detections = sample_detections(trajectories, fps, noise_std_meters=0.03)
    observed_ranges = np.array([[int(detections.times[0]), int(detections.times[-1]) + 1]])
    source = Observations(
        np.empty(0, int), np.empty((0, 2)), observed_ranges, shapely.box(-2, -2, 12, 10)
    )
    return TrackDataset(detections, [source])


def build_occupancy_map(dataset):
    """Return the number of detections of `dataset` in each 0.5 m cell of the hall."""
    grid = Grid(0.5, -4, -4, 28, 24)
    cell_indices = grid.compute_cell_indices(dataset.detections.positions)
    return GridMap(grid, np.bincount(cell_indices, minlength=grid.cell_count))


def train_hall_model(trajectories, settings=HALL_SETTINGS):
    """Return a behaviour model trained on `trajectories`."""
    dataset = build_track_dataset(trajectories)
    endpoints = EndpointHistogram()
    endpoints.process_detections(dataset.detections, np.inf)
    return train_model(dataset, build_occupancy_map(dataset), endpoints, settings)


def build_hall_timeline(trajectories, model, settings=HALL_SETTINGS, labels=()):
    """Return the crowd timeline of `trajectories` under `model`, with a row for each second."""
    inference_model = InferenceModel(model, settings.behaviour, labels)
    timeline = CrowdTimeline()
    debouncer = AnomalyDebouncer()
    dataset = build_track_dataset(trajectories)
    for window in dataset.iterate_crowd_windows(inference_model, settings):
        timeline.add_window(window, inference_model, debouncer, 1)
    return timeline


def save_trajectories_csv(trajectories, path, fps=5):
    """Write noisy detections of `trajectories` as time, id, x and y, and return `path`."""
    detections = sample_detections(trajectories, fps, noise_std_meters=0.03)
    rows = np.c_[detections.times, detections.track_ids, detections.positions]
    np.savetxt(path, rows, "%.2f,%d,%.3f,%.3f", header="time,id,x,y", comments="")
    return path
