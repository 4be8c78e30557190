"""The people-flow paper's X-ray queue: 200 m2, seven cameras, and barriers that follow demand.

Passengers enter in the east (+x) and leave in the west. Times are scenario times: seconds from the
first midnight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from floorflow_common.array_types import AnyArray, Float64Array, Int64Array
from floorflow_sim.rendering.primitives import build_panel, build_queue_barrier
from floorflow_sim.rendering.ray_caster import CameraRig

from .social_force import (
    SERVICE_SENTINEL,
    WALKER_DTYPE,
    SimulatedTracks,
    WalkerRoute,
    simulate_crowd,
)

SECONDS_PER_DAY = 86400
MINUTES_PER_DAY = 1440
SLOT_MINUTES = 30  # The barrier layout and the number of open lanes are set once per slot.
AREA_OUTLINE = ((0.0, 0.0), (20.0, 0.0), (20.0, 10.0), (0.0, 10.0))
ZONE_OUTLINES = {
    "entrance": ((16.0, 0.0), (20.0, 0.0), (20.0, 4.0), (16.0, 4.0)),
    "south lanes": ((2.0, 0.0), (16.0, 0.0), (16.0, 4.0), (2.0, 4.0)),
    "north lanes": ((2.0, 4.0), (20.0, 4.0), (20.0, 10.0), (2.0, 10.0)),
    "west wall": ((0.0, 0.0), (2.0, 0.0), (2.0, 8.0), (0.0, 8.0)),
    "exit": ((0.0, 8.0), (2.0, 8.0), (2.0, 10.0), (0.0, 10.0)),
}
EXIT_LINE = ((1.8, 7.9), (1.8, 10.0))  # Across the last lane; passengers leave to its left.
QUEUE_OUTLINE = ((1.8, 0.0), (19.5, 0.0), (19.5, 10.0), (1.8, 10.0))
CAMERA_RIGS = {
    **{f"south-{i + 1}": CameraRig(4.6, 55, x=2.5 + 5 * i, y=-0.3, heading=90) for i in range(4)},
    **{
        f"north-{i + 1}": CameraRig(4.8, 50, x=3.4 + 6.6 * i, y=10.5, heading=270) for i in range(3)
    },
}
# Passengers per hour, at each whole hour from 00:00 to 24:00.
_HOURLY_DEMAND = [
    *(25, 0, 0, 0, 60, 380, 950, 900, 560, 420, 400, 480),
    *(520, 420, 260, 240, 400, 620, 900, 640, 330, 200, 140, 80, 25),
]
WALL_SEGMENTS = [(0, 0, 20, 0), (0, 10, 20, 10), (0, 0, 0, 8), (20, 2, 20, 10)]


def _build_queue_route(
    corners: list[tuple[float, float]], barriers: Sequence[tuple[float, ...]]
) -> WalkerRoute:
    """Build a route from the entrance, through `corners` and the service point, to the exit."""
    waypoints = [
        (21, 1, 0),
        (19, 1, 0),
        *((*corner, 0) for corner in corners),
        (1, 9, SERVICE_SENTINEL),
        (-1, 9, 0),
    ]
    return WalkerRoute(np.array(waypoints, float), np.array([*WALL_SEGMENTS, *barriers], float))


_NORTH_BARRIERS = [(2, 8, 16, 8), (18, 6, 18, 10)]
_SOUTH_BARRIERS = [(4, 2, 20, 2), (2, 0, 2, 4)]
_ROUTE_BY_LAYOUT = {
    "direct": _build_queue_route([(4, 9)], [(17, 0.8, 3.5, 8), (19.5, 2.1, 6, 9.3)]),
    "three lanes": _build_queue_route(
        [(19, 5), (8, 5), (8, 7), (17, 7), (17, 9)],
        [*_NORTH_BARRIERS, (9, 6, 20, 6), (7, 4, 18, 4), (7, 4, 7, 8), (18, 0, 18, 4)],
    ),
    "five lanes": _build_queue_route(
        [(3, 1), (3, 3), (17, 3), (17, 5), (3, 5), (3, 7), (17, 7), (17, 9)],
        [
            *_NORTH_BARRIERS,
            *_SOUTH_BARRIERS,
            (2, 4, 16, 4),
            (4, 6, 18, 6),
            (18, 2, 18, 6),
            (2, 4, 2, 8),
        ],
    ),
    "closed lane": _build_queue_route(
        [(3, 1), (3, 3), (11, 3), (11, 9)],
        [*_SOUTH_BARRIERS, (2, 4, 10, 4), (10, 4, 10, 8), (12, 2, 12, 10)],
    ),
    "escape": WalkerRoute(np.array([(-1, 9, 0), (9, 0.6, 0), (9, -1, 0)], float)),
}
LAYOUT_NAMES = list(_ROUTE_BY_LAYOUT)
PEAK_BARRIER_SEGMENTS = _ROUTE_BY_LAYOUT["five lanes"].wall_segments[len(WALL_SEGMENTS) :]
_MEAN_WAIT_SECONDS_BY_LAYOUT = np.array([45, 130, 240, 130, 0])

IncidentType = Literal["closed lane", "crowd at a wall", "evacuation"]


@dataclass(frozen=True)
class Incident:
    """A rare event to inject, over [start_seconds, end_seconds) of scenario time."""

    incident_type: IncidentType
    start_seconds: int
    end_seconds: int


class CheckpointScenario:
    """Days of passengers and nightly cleaners. Each day depends only on `seed` and its index."""

    def __init__(self, day_count: int, incidents: Sequence[Incident] = (), seed: int = 0) -> None:
        self._routes = list(_ROUTE_BY_LAYOUT.values())
        self._incidents = incidents
        self._demand = np.concatenate([_sample_demand([seed, day]) for day in range(day_count)])
        groups = []
        for day in range(day_count):
            rng = np.random.default_rng([seed, day, 1])
            groups += [self._sample_passengers(day, rng), self._sample_cleaner(day, rng)]
        self._walkers = np.concatenate(groups)
        for incident in incidents:
            self._apply_incident(incident, np.random.default_rng([seed, incident.start_seconds]))

    def simulate_tracks(self, start: int, end: int, sample_rate_hz: int = 1) -> SimulatedTracks:
        """Simulate [start, end). The floor is empty at `start`, so allow 20 minutes of warm-up."""
        return simulate_crowd(
            self._routes, self._walkers, start, end, sample_rate_hz, LAYOUT_NAMES.index("escape")
        )

    def get_layout_indices(self, times: AnyArray) -> Int64Array:
        """Return the index in LAYOUT_NAMES of the barrier layout at each of `times`."""
        slot_demand = self._demand.reshape(-1, SLOT_MINUTES).mean(axis=1)
        # More lanes are laid out above 300 and above 650 passengers per hour.
        indices = np.searchsorted(
            [300, 650], slot_demand[(times // (60 * SLOT_MINUTES)).astype(int)]
        )
        for incident in self._incidents:
            if incident.incident_type == "closed lane":
                is_active = (times >= incident.start_seconds) & (times < incident.end_seconds)
                indices[is_active] = LAYOUT_NAMES.index("closed lane")
        return indices

    def build_fixture_solids(self, layout_index: int) -> Float64Array:
        """Build the solids of the walls and of a layout's barriers."""
        walls, barriers = np.split(self._routes[layout_index].wall_segments, [len(WALL_SEGMENTS)])
        # Move the walls outward, to just behind the cameras that are mounted on them.
        walls = walls + 0.7 * np.sign(walls - [10, 5, 10, 5])
        return np.vstack(
            [build_panel(wall, 0.1, 0, 5) for wall in walls]
            + [build_queue_barrier(barrier) for barrier in barriers]
        )

    def _sample_passengers(self, day: int, rng: Generator) -> NDArray[np.void]:
        """Sample a day's passengers, with Poisson arrivals and gamma-distributed service times."""
        minutes = np.arange(day * MINUTES_PER_DAY, (day + 1) * MINUTES_PER_DAY)
        arrival_times = 60.0 * np.repeat(minutes, rng.poisson(self._demand[minutes] / 60))
        walkers = _sample_walkers(arrival_times + rng.uniform(0, 60, len(arrival_times)), 0, rng)
        walkers["route_index"] = self.get_layout_indices(walkers["arrival_time"])
        # With one lane per person in the queue, the mean service time is about the mean wait.
        mean_waits = _MEAN_WAIT_SECONDS_BY_LAYOUT[walkers["route_index"]]
        walkers["service_seconds"] = mean_waits * rng.gamma(4, 1 / 4, len(walkers))
        return walkers

    def _sample_cleaner(self, day: int, rng: Generator) -> NDArray[np.void]:
        """Add a route that sweeps the whole floor, and sample a cleaner's start time and speed."""
        sweep = [
            (x, y, 2)
            for i, x in enumerate(np.arange(19, 0.5, -0.75))
            for y in ((9.3, 0.7) if i % 2 else (0.7, 9.3))
        ]
        route_index = self._add_route(np.array([(21, 1, 0), *sweep, (-1, 9, 0)]))
        cleaner = _sample_walkers(
            day * SECONDS_PER_DAY + rng.uniform(1.5, 2.5, 1) * 3600, route_index, rng
        )
        cleaner["speed"] = rng.uniform(0.2, 0.3)
        return cleaner

    def _apply_incident(self, incident: Incident, rng: Generator) -> None:
        """Add, remove or reroute walkers. `get_layout_indices` handles a closed lane."""
        start, end = incident.start_seconds, incident.end_seconds
        groups = [self._walkers]
        if incident.incident_type == "crowd at a wall":
            for x, y in rng.uniform([0.7, 3], [1.5, 6], (8, 2)):
                route_index = self._add_route(
                    np.array(
                        [(-1, 9, 0), (1, 7.5, 0), (x, y, end - start - 45), (1, 7.5, 0), (-1, 9, 0)]
                    )
                )
                groups.append(_sample_walkers(start + rng.uniform(0, 20, 1), route_index, rng))
        elif incident.incident_type == "evacuation":
            arrival_times = self._walkers["arrival_time"]
            self._walkers["evacuation_time"][
                (arrival_times < start) & (arrival_times > start - 3600)
            ] = start
            # No passenger arrives during the evacuation, and 150 people come back from the gates.
            groups = [
                self._walkers[(arrival_times < start) | (arrival_times >= end)],
                _sample_walkers(
                    start + rng.uniform(0, 200, 150), LAYOUT_NAMES.index("escape"), rng
                ),
            ]
        self._walkers = np.concatenate(groups)

    def _add_route(self, waypoints: Float64Array) -> int:
        """Append a route that has walls but no barriers, and return its index."""
        self._routes.append(WalkerRoute(waypoints, np.array(WALL_SEGMENTS, float)))
        return len(self._routes) - 1


class StaffedCheckpointScenario(CheckpointScenario):
    """One day on which queues build and drain: arrivals are bursty, and lanes open and close.

    Each slot opens 0.9 to 1.3 times the lanes that its demand requires, rounded up. Staff cross
    the queue about every five minutes.
    """

    MEAN_SERVICE_SECONDS = 22.0  # Per person, in one lane.

    def __init__(self, seed: int = 0) -> None:
        rng = np.random.default_rng([seed, 2])
        self._routes = list(_ROUTE_BY_LAYOUT.values())
        self._incidents = ()
        # One burst per 8 minutes on average, smoothed and scaled to a mean of 1.
        bursts = np.convolve(rng.poisson(1 / 8, MINUTES_PER_DAY), np.hanning(12) / 5.5, "same") * 8
        self._demand = _sample_demand([seed, 0]) * (0.5 + 0.5 * bursts)
        required_lanes = (
            self._demand.reshape(-1, SLOT_MINUTES).mean(axis=1) * self.MEAN_SERVICE_SECONDS / 3600
        )
        self.open_lane_counts = np.repeat(
            np.ceil(required_lanes * rng.uniform(0.9, 1.3, len(required_lanes))).clip(1),
            SLOT_MINUTES,
        )
        passengers = self._sample_passengers(0, rng)
        passengers["service_seconds"] = self.MEAN_SERVICE_SECONDS * rng.gamma(
            4, 1 / 4, len(passengers)
        )
        staff = []
        for arrival_time in np.cumsum(rng.exponential(300, 280)):
            south_x, north_x = rng.uniform(3, 17, 2)
            direction = rng.choice([-1, 1])
            self._routes.append(
                WalkerRoute(np.array([(south_x, -1, 0), (north_x, 11, 0)][::direction]))
            )
            staff.append(_sample_walkers(np.array([arrival_time]), len(self._routes) - 1, rng))
        self.passenger_count = len(passengers)  # Track ids below this are passengers, not staff.
        self._walkers = np.concatenate([passengers, *staff])

    def simulate_tracks(self, start: int, end: int, sample_rate_hz: int = 1) -> SimulatedTracks:
        """Simulate [start, end), with the service rate set by `open_lane_counts`."""
        return simulate_crowd(
            self._routes,
            self._walkers,
            start,
            end,
            sample_rate_hz,
            open_lane_counts=self.open_lane_counts,
        )


def _sample_demand(seed: list[int]) -> Float64Array:
    """Sample one day's demand in passengers per hour, shape (MINUTES_PER_DAY,)."""
    hourly = _HOURLY_DEMAND * np.random.default_rng(seed).lognormal(0, 0.12, len(_HOURLY_DEMAND))
    return np.interp(np.arange(MINUTES_PER_DAY) / 60, np.arange(len(hourly)), hourly)


def _sample_walkers(
    arrival_times: Float64Array, route_index: int, rng: Generator
) -> NDArray[np.void]:
    """Create one walker per arrival time, with a random speed and waypoint offset."""
    walkers = np.zeros(len(arrival_times), WALKER_DTYPE)
    walkers["arrival_time"] = arrival_times
    walkers["route_index"] = route_index
    walkers["evacuation_time"] = np.inf
    walkers["speed"] = rng.normal(1.25, 0.15, len(walkers)).clip(0.8, 1.7)
    walkers["offset_x"], walkers["offset_y"] = rng.uniform(-0.35, 0.35, (2, len(walkers)))
    return walkers
