"""The synthetic hall of the people-flow paper's section VI-A: 400 m2, with paths between 8 doors.

A class is a set of active paths. In an outlier period, walkers leave their path partway, pass
through random waypoints specific to that period, and rejoin it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from floorflow_common.array_types import Float64Array, Int64Array

from .social_force import DETECTION_PROBABILITY

SIDE_METERS = 20
CELL_METERS = 0.5
CELLS_PER_SIDE = int(SIDE_METERS / CELL_METERS)
PERIOD_SECONDS = 300
PATH_COUNT = 14
BASE_ARRIVALS_PER_SECOND = 0.45
_DOOR_POSITIONS = np.array(
    [(5, 0), (15, 0), (20, 5), (20, 15), (15, 20), (5, 20), (0, 15), (0, 5)], float
)


@dataclass(frozen=True)
class HallDataset:
    """Occupancy maps and their true classes, one per period."""

    maps: Float64Array  # (period_count, 1600): the fraction of the period that a cell is occupied.
    labels: Int64Array  # From 1 to the number of classes, or 0 for an outlier.


def simulate_hall(
    seed: int,
    period_count: int = 576,
    outlier_fraction: float = 0.2,
    class_count: int = 10,
    class_size_ratio: float = 1.0,
    arrival_rate_ratio: float = 1.0,
) -> HallDataset:
    """Simulate labeled occupancy maps.

    `class_size_ratio` is the largest class's size over the smallest's, and `arrival_rate_ratio`
    is the highest possible arrival rate over the lowest.
    """
    rng = np.random.default_rng(seed)
    paths = [
        np.array([_DOOR_POSITIONS[i], rng.uniform(4, SIDE_METERS - 4, 2), _DOOR_POSITIONS[j]])
        for i, j in (rng.choice(len(_DOOR_POSITIONS), 2, replace=False) for _ in range(PATH_COUNT))
    ]
    class_paths: list[frozenset[int]] = []
    while len(class_paths) < class_count:
        path_indices = frozenset(rng.choice(PATH_COUNT, rng.integers(2, 5), replace=False).tolist())
        if len(class_paths) == 1:  # The second class is the first plus one path.
            path_indices = class_paths[0] | {min(set(range(PATH_COUNT)) - class_paths[0])}
        if path_indices not in class_paths:
            class_paths.append(path_indices)

    class_sizes = rng.permutation(np.geomspace(1, class_size_ratio, class_count))
    inlier_count = period_count - round(outlier_fraction * period_count)
    labels = np.searchsorted(
        np.cumsum(class_sizes) / class_sizes.sum(), (np.arange(inlier_count) + 0.5) / inlier_count
    )
    labels = rng.permutation(np.r_[labels + 1, np.zeros(period_count - inlier_count, int)])
    maps = np.empty((period_count, CELLS_PER_SIDE**2))
    for period_index, label in enumerate(labels):
        routes = [
            paths[i] for i in sorted(class_paths[label - 1 if label else rng.integers(class_count)])
        ]
        arrival_rate = BASE_ARRIVALS_PER_SECOND * arrival_rate_ratio ** rng.uniform(-0.5, 0.5)
        weights = np.ones(len(routes))
        if not label:
            detour_fraction = rng.uniform(0.5, 1)
            waypoints = rng.uniform(1, SIDE_METERS - 1, (3, 2))[: rng.integers(2, 4)]
            routes += [_sample_detour(route, waypoints, rng) for route in routes]
            weights = np.r_[weights * (1 - detour_fraction), weights * detour_fraction]
        maps[period_index] = _simulate_occupancy(
            routes, arrival_rate * weights / weights.sum(), rng
        )
    return HallDataset(maps, labels)


def _sample_detour(path: Float64Array, waypoints: Float64Array, rng: Generator) -> Float64Array:
    """Return a route that leaves `path` on its first leg, visits `waypoints` and rejoins it."""
    detour_start, detour_end = (
        door + rng.uniform(0.3, 0.9) * (path[1] - door) for door in path[[0, 2]]
    )
    return np.vstack([path[0], detour_start, waypoints, detour_end, path[2]])


def _simulate_occupancy(
    routes: list[Float64Array], arrival_rates: Float64Array, rng: Generator
) -> Float64Array:
    """Simulate one period's flattened map, with Poisson arrivals per second on each polyline."""
    is_occupied = np.zeros((PERIOD_SECONDS, CELLS_PER_SIDE, CELLS_PER_SIDE), bool)
    for route, arrival_rate in zip(routes, arrival_rates, strict=True):
        arc_lengths = np.r_[0, np.hypot(*np.diff(route, axis=0).T).cumsum()]
        # The time to walk the route at 1 m/s, so that it is populated when the period starts.
        warmup_seconds = arc_lengths[-1]
        walker_count = rng.poisson(arrival_rate * (PERIOD_SECONDS + warmup_seconds))
        start_times = rng.uniform(-warmup_seconds, PERIOD_SECONDS, (walker_count, 1))
        distances = (np.arange(PERIOD_SECONDS) - start_times) * rng.normal(
            1.4, 0.05, (walker_count, 1)
        )
        walkers, seconds = np.nonzero((distances >= 0) & (distances < arc_lengths[-1]))
        positions = np.column_stack(
            [np.interp(distances[walkers, seconds], arc_lengths, axis) for axis in route.T]
        )
        positions += rng.normal(0, 0.25, (walker_count, 2))[walkers] + rng.normal(
            0, 0.05, positions.shape
        )
        is_detected = ((positions >= 0) & (positions < SIDE_METERS)).all(axis=1) & (
            rng.random(len(positions)) < DETECTION_PROBABILITY
        )
        columns, rows = (positions[is_detected] / CELL_METERS).astype(int).T
        is_occupied[seconds[is_detected], rows, columns] = True
    return np.count_nonzero(is_occupied, axis=0).ravel() / PERIOD_SECONDS
