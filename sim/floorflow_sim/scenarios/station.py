"""The station of the emotions paper's section 4: a concourse with seven doors, and trains.

The walker types have the proportions of the paper's Table 1. Their pooled speed has the mean and
standard deviation typical of commuters, about 1.35 and 0.28 m/s, so the types overlap.
"""

from dataclasses import dataclass

import numpy as np
import shapely
from numpy.random import Generator
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist

from floorflow_common.array_types import Float64Array, Int64Array

from .social_force import (
    POSITION_STD_METERS,
    WALKER_DTYPE,
    SimulatedTracks,
    WalkerRoute,
    simulate_crowd,
)

WALKER_TYPES = ("hurried", "ordinary", "lost", "hindered")
WALKER_TYPE_PROBABILITIES = (0.31, 0.60, 0.045, 0.045)
# Mean and standard deviation, in m/s.
SPEED_BY_WALKER_TYPE = np.array([(1.68, 0.2), (1.22, 0.18), (1.15, 0.2), (1.35, 0.28)])
VALENCE_BY_WALKER_TYPE = np.array([0, 1, 2, 2])  # 0 is positive, 1 normal and 2 negative.

# Each door's two endpoints, on a floor of 48 by 30 m. The platforms' doors come first.
DOOR_SEGMENTS = np.array(
    [
        [(7, 30), (10, 30)],
        [(22.5, 30), (25.5, 30)],
        [(38, 30), (41, 30)],
        [(22, 0), (26, 0)],
        [(0, 9), (0, 12)],
        [(48, 14), (48, 17)],
        [(41, 0), (43.5, 0)],
    ]
)
PLATFORM_COUNT = 3
DOOR_PROBABILITIES = np.array([3, 4, 3, 5, 3, 3, 2]) / 23
KIOSK_BOUNDS = [(20, 13, 28, 17), (8, 16, 12, 19), (34, 7, 38, 10), (11, 5, 15, 8)]
CORNER_CLEARANCE_METERS = 0.9
TRAIN_INTERVAL_SECONDS = 300.0
TRAIN_PASSENGER_FRACTION = 0.4


@dataclass(frozen=True)
class StationDataset:
    """Tracks and their true walker types."""

    tracks: SimulatedTracks  # At 5 Hz, with a detector's position noise.
    walker_types: Int64Array  # Each walker's index in WALKER_TYPES.


def simulate_station(
    seed: int, walker_count: int = 3000, duration_seconds: int = 5 * 3600
) -> StationDataset:
    """Simulate walkers who arrive within `duration_seconds`, with 5 more minutes to leave."""
    rng = np.random.default_rng([seed, 6])
    walkers = np.zeros(walker_count, WALKER_DTYPE)
    walker_types = rng.choice(len(WALKER_TYPES), walker_count, p=WALKER_TYPE_PROBABILITIES)
    walkers["arrival_time"], origins = _sample_arrivals(walker_count, duration_seconds, rng)
    walkers["route_index"] = np.arange(walker_count)
    walkers["evacuation_time"] = np.inf
    walkers["speed"] = rng.normal(*SPEED_BY_WALKER_TYPE[walker_types].T).clip(0.6, 2.4)
    walkers["offset_x"], walkers["offset_y"] = rng.uniform(-0.35, 0.35, (2, walker_count))
    planner = _PathPlanner()
    routes = [
        WalkerRoute(
            _sample_waypoints(WALKER_TYPES[type_index], origin, planner, rng), planner.wall_segments
        )
        for type_index, origin in zip(walker_types, origins, strict=True)
    ]
    tracks = simulate_crowd(routes, walkers, 0, duration_seconds + 300, sample_rate_hz=5)
    tracks.positions[:] += rng.normal(0, POSITION_STD_METERS, tracks.positions.shape)
    return StationDataset(tracks, walker_types)


def _sample_arrivals(
    walker_count: int, duration_seconds: int, rng: Generator
) -> tuple[Float64Array, Int64Array]:
    """Sample arrival times and door indices. The rate has two peaks, and a burst at each train."""
    seconds = np.arange(duration_seconds)
    intensity = 1 - 0.7 * np.cos(4 * np.pi * seconds / duration_seconds)
    times = rng.choice(seconds, walker_count, p=intensity / intensity.sum()) + rng.random(
        walker_count
    )
    doors = rng.choice(len(DOOR_SEGMENTS), walker_count, p=DOOR_PROBABILITIES)
    train_times = np.arange(0, duration_seconds, TRAIN_INTERVAL_SECONDS)
    train_times += rng.uniform(0, TRAIN_INTERVAL_SECONDS / 2, len(train_times))
    passengers = np.flatnonzero(rng.random(walker_count) < TRAIN_PASSENGER_FRACTION)
    train_indices = (times[passengers] // TRAIN_INTERVAL_SECONDS).astype(int)
    times[passengers] = train_times[train_indices] + rng.gamma(3, 8, len(passengers))
    doors[passengers] = rng.integers(PLATFORM_COUNT, size=len(train_times))[train_indices]
    return times, doors


def _sample_waypoints(
    walker_type: str, origin: int, planner: _PathPlanner, rng: Generator
) -> Float64Array:
    """Sample a route from the door `origin` to another, as rows of (x, y, pause in seconds)."""
    other_doors = np.delete(np.arange(len(DOOR_SEGMENTS)), origin)
    probabilities = DOOR_PROBABILITIES[other_doors] / DOOR_PROBABILITIES[other_doors].sum()
    destination, *wrong_doors = rng.choice(other_doors, 3, replace=False, p=probabilities)
    waypoints = np.array([[*_sample_door_position(origin, rng), 0]])
    if walker_type == "lost":  # Heads for one or two wrong doors first.
        for door in wrong_doors[: rng.integers(1, 3)]:
            path = planner.find_shortest_path(waypoints[-1, :2], _sample_door_position(door, rng))
            prefix, _ = _split_at_pause(path, rng.uniform(0.5, 0.9), rng.uniform(3, 10))
            waypoints = np.vstack([waypoints, prefix[1:]])
    path = planner.find_shortest_path(waypoints[-1, :2], _sample_door_position(destination, rng))
    if walker_type == "hindered":  # Stopped by a gate, dropped luggage or a member of staff.
        path = np.vstack(_split_at_pause(path, rng.uniform(0.1, 0.9), rng.uniform(15, 60)))
    elif walker_type == "ordinary" and rng.random() < 0.2:  # Reads the departure board.
        path = np.vstack(_split_at_pause(path, rng.uniform(0.1, 0.9), rng.uniform(1, 4)))
    return np.vstack([waypoints, path[1:]])


def _sample_door_position(door_index: int, rng: Generator) -> Float64Array:
    """Sample a point (x, y) in the central 70% of a door."""
    start, end = DOOR_SEGMENTS[door_index]
    return start + rng.uniform(0.15, 0.85) * (end - start)


def _split_at_pause(
    path: Float64Array, fraction: float, pause_seconds: float
) -> tuple[Float64Array, Float64Array]:
    """Split `path` at `fraction` of its length. The first part ends in a waypoint with a pause."""
    arc_lengths = np.r_[0, np.hypot(*np.diff(path[:, :2], axis=0).T).cumsum()]
    position = [np.interp(fraction * arc_lengths[-1], arc_lengths, axis) for axis in path.T[:2]]
    is_before = arc_lengths < fraction * arc_lengths[-1]
    return np.vstack([path[is_before], [*position, pause_seconds]]), path[~is_before]


class _PathPlanner:
    """Shortest paths around the kiosks, on a visibility graph of their inflated corners."""

    def __init__(self) -> None:
        kiosks = shapely.box(*np.transpose(KIOSK_BOUNDS))
        rings = shapely.get_coordinates(kiosks).reshape(-1, 5, 2)
        self.wall_segments = np.concatenate([rings[:, :-1], rings[:, 1:]], axis=-1).reshape(-1, 4)
        inflated = shapely.buffer(kiosks, CORNER_CLEARANCE_METERS, join_style="mitre")
        self._corners = np.unique(shapely.get_coordinates(inflated), axis=0)
        self._obstacles = shapely.union_all(
            shapely.buffer(kiosks, CORNER_CLEARANCE_METERS / 2, join_style="mitre")
        )
        shapely.prepare(self._obstacles)
        self._corner_edge_lengths = self._compute_edge_lengths(self._corners, self._corners)

    def find_shortest_path(self, start: Float64Array, end: Float64Array) -> Float64Array:
        """Return the shortest path from `start` to `end`, as waypoints (x, y, 0) with no pause."""
        vertices = np.vstack([start, end, self._corners])
        edge_lengths = np.pad(self._corner_edge_lengths, (2, 0))
        edge_lengths[:2] = self._compute_edge_lengths(vertices[:2], vertices)
        # Search from `end` (vertex 1), so that the predecessors lead there from `start` (vertex 0).
        predecessors = dijkstra(edge_lengths, directed=False, indices=1, return_predecessors=True)[
            1
        ]
        path = [0]
        while path[-1] != 1:
            path.append(predecessors[path[-1]])
        return np.c_[vertices[path], np.zeros(len(path))]

    def _compute_edge_lengths(self, starts: Float64Array, ends: Float64Array) -> Float64Array:
        """Return the pairwise distances, with 0 (no edge) where a kiosk blocks the segment."""
        segments = np.stack(np.broadcast_arrays(starts[:, None], ends), axis=2)
        return cdist(starts, ends) * ~shapely.intersects(
            self._obstacles, shapely.linestrings(segments)
        )
