"""A social force model (Helbing and Molnar) of walkers who follow routes, queue and avoid walls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel

STEPS_PER_SECOND = 5
RELAXATION_SECONDS = 0.5  # The time constant with which a walker reaches the desired velocity.
BODY_RADIUS_METERS = 0.22
PERSON_REPULSION = 2.5  # m/s2 at contact
PERSON_DECAY_METERS = 0.15
WALL_REPULSION = 4.0  # m/s2 at contact
WALL_DECAY_METERS = 0.12
QUEUE_GAP_METERS = 0.65  # To the person ahead, at a standstill.
HEADWAY_SECONDS = 0.8
WAYPOINT_RADIUS_METERS = 0.45
BLOCKED_TIMEOUT_SECONDS = 4.0  # A walker who is blocked for this long feels half the repulsion.
MAX_ACTIVE_WALKERS = 400

# The error model of the simulated detectors.
DETECTION_PROBABILITY = 0.96  # The people-flow paper's detection rate.
POSITION_STD_METERS = 0.05

SERVICE_SENTINEL = -1.0  # As a waypoint's pause: wait there until served.
WALKER_DTYPE = np.dtype(
    [
        ("arrival_time", "f8"),
        ("route_index", "i8"),
        ("speed", "f8"),  # The desired speed, in m/s.
        ("offset_x", "f8"),  # Added to every waypoint of this walker.
        ("offset_y", "f8"),
        ("service_seconds", "f8"),  # With one lane open.
        ("evacuation_time", "f8"),  # When the walker switches to the escape route.
    ]
)
# Columns of an active walker's state.
X, Y, VX, VY, HEADING, RESUME_TIME, BLOCKED_SECONDS, WALKER_INDEX, ROUTE_INDEX, WAYPOINT_INDEX = (
    range(10)
)


@dataclass(frozen=True)
class WalkerRoute:
    """A sequence of waypoints, and the walls that repel the walkers who follow it."""

    waypoints: Float64Array  # Rows of (x, y, pause in seconds).
    # Rows of (x1, y1, x2, y2).
    wall_segments: Float64Array = field(default_factory=lambda: np.empty((0, 4)))


@dataclass(frozen=True)
class SimulatedTracks:
    """Ground-truth tracks, with one row per walker and sample time, sorted by time."""

    times: Float64Array  # seconds
    track_ids: Int64Array  # Indices into the array of walkers.
    positions: Float64Array  # (x, y) in meters
    headings: Float64Array  # radians


def simulate_crowd(
    routes: Sequence[WalkerRoute],
    walkers: NDArray[np.void],
    start: int,
    end: int,
    sample_rate_hz: int = 1,
    escape_route_index: int = 0,
    open_lane_counts: Float64Array | None = None,
) -> SimulatedTracks:
    """Simulate the `walkers`, of WALKER_DTYPE, who arrive in [start, end) seconds.

    Every `STEPS_PER_SECOND // sample_rate_hz`-th step is sampled. `open_lane_counts` has one entry
    per minute. Without it, one service lane is open for each person in the queue.
    """
    indices = np.flatnonzero((walkers["arrival_time"] >= start) & (walkers["arrival_time"] < end))
    indices = indices[np.argsort(walkers["arrival_time"][indices], kind="stable")]
    leg_lengths = [np.hypot(*np.diff(route.waypoints[:, :2], axis=0).T) for route in routes]
    rows = _integrate_walkers(
        np.vstack([route.waypoints for route in routes]).astype(float),
        np.concatenate([lengths.sum() - np.r_[0, lengths.cumsum()] for lengths in leg_lengths]),
        np.cumsum([0, *(len(route.waypoints) for route in routes)]),
        np.vstack([route.wall_segments for route in routes]).astype(float),
        np.cumsum([0, *(len(route.wall_segments) for route in routes)]),
        np.array([SERVICE_SENTINEL in route.waypoints[:, 2] for route in routes]),
        walkers[indices],
        np.empty(0) if open_lane_counts is None else open_lane_counts.astype(float),
        (
            start * STEPS_PER_SECOND,
            end * STEPS_PER_SECOND,
            STEPS_PER_SECOND // sample_rate_hz,
            escape_route_index,
        ),
    )
    return SimulatedTracks(rows[:, 0], indices[rows[:, 1].astype(int)], rows[:, 2:4], rows[:, 4])


@jit_kernel
def _compute_repulsion(
    states: Float64Array, active_count: int, i: int, walls: Float64Array
) -> tuple[float, float]:
    """Return the acceleration (ax, ay) of walker `i` due to nearby walkers and wall segments."""
    x, y = states[i, X], states[i, Y]
    ax = ay = 0.0
    for j in range(active_count):
        dx, dy = x - states[j, X], y - states[j, Y]
        if 0 < dx * dx + dy * dy < 1.0:
            distance = np.sqrt(dx * dx + dy * dy)
            gain = (
                PERSON_REPULSION
                * np.exp(min((2 * BODY_RADIUS_METERS - distance) / PERSON_DECAY_METERS, 1.0))
                / distance
            )
            # The tangential term makes walkers who meet head on pass on the right.
            ax, ay = ax + gain * (dx - 0.2 * dy), ay + gain * (dy + 0.2 * dx)
    for k in range(len(walls)):
        dx, dy = x - walls[k, 0], y - walls[k, 1]
        wx, wy = walls[k, 2] - walls[k, 0], walls[k, 3] - walls[k, 1]
        nearest_fraction = min(max((dx * wx + dy * wy) / (wx * wx + wy * wy), 0.0), 1.0)
        dx, dy = dx - nearest_fraction * wx, dy - nearest_fraction * wy
        if 0 < dx * dx + dy * dy < 0.6:
            distance = np.sqrt(dx * dx + dy * dy)
            gain = (
                WALL_REPULSION
                * np.exp(min((BODY_RADIUS_METERS - distance) / WALL_DECAY_METERS, 0.5))
                / distance
            )
            ax, ay = ax + gain * dx, ay + gain * dy
    return ax, ay


@jit_kernel
def _integrate_walkers(
    waypoints: Float64Array,
    remaining_meters: Float64Array,
    waypoint_offsets: Int64Array,
    walls: Float64Array,
    wall_offsets: Int64Array,
    is_queue_route: BoolArray,
    walkers: NDArray[np.void],
    open_lane_counts: Float64Array,
    parameters: tuple[int, int, int, int],
) -> Float64Array:
    """Integrate by semi-implicit Euler steps; return rows of (time, walker index, x, y, heading).

    `waypoints` and `walls` are concatenated over the routes, each of which starts at its entry in
    the matching offsets. `remaining_meters` is the distance from each waypoint to its route's end.
    `walkers` must be sorted by arrival time.
    """
    start_step, end_step, steps_per_sample, escape_route = parameters
    dt = 1 / STEPS_PER_SECOND
    states = np.zeros((MAX_ACTIVE_WALKERS, WAYPOINT_INDEX + 1))
    active_count = entered_count = row_count = 0
    # The remaining distance of the last walker in the queue. All queue routes share one FIFO
    # order, so after a layout change the old queue drains before the new one.
    queue_tail_meters = -np.inf
    rows = np.empty((1024, 5))
    next_service_time = next_entry_time = -np.inf
    for step in range(start_step, end_step):
        now = step / STEPS_PER_SECOND
        can_enter = entered_count < len(walkers) and walkers[entered_count]["arrival_time"] <= now
        if can_enter and is_queue_route[walkers[entered_count]["route_index"]]:
            can_enter = (
                remaining_meters[waypoint_offsets[walkers[entered_count]["route_index"]]]
                > queue_tail_meters + QUEUE_GAP_METERS
            )
        if can_enter and now >= next_entry_time and active_count < MAX_ACTIVE_WALKERS:
            walker = walkers[entered_count]
            entrance = waypoint_offsets[walker["route_index"]]
            new_state = states[active_count]
            new_state[:] = 0
            new_state[X] = waypoints[entrance, 0]
            new_state[Y] = waypoints[entrance, 1] + walker["offset_y"]
            new_state[WALKER_INDEX] = entered_count
            new_state[ROUTE_INDEX], new_state[WAYPOINT_INDEX] = walker["route_index"], entrance + 1
            new_state[RESUME_TIME] = now
            active_count += 1
            entered_count += 1
            next_entry_time = now + 0.6

        queue_length = 0
        for i in range(active_count):
            queue_length += is_queue_route[int(states[i, ROUTE_INDEX])]
        queue_tail_meters = -np.inf
        for i in range(active_count):
            state = states[i]
            walker = walkers[int(state[WALKER_INDEX])]
            if now >= walker["evacuation_time"] and state[ROUTE_INDEX] != escape_route:
                state[ROUTE_INDEX] = escape_route
                state[WAYPOINT_INDEX] = waypoint_offsets[escape_route] + 1
                state[RESUME_TIME] = now
            route, target = int(state[ROUTE_INDEX]), int(state[WAYPOINT_INDEX])
            dx = waypoints[target, 0] + walker["offset_x"] - state[X]
            dy = waypoints[target, 1] + walker["offset_y"] - state[Y]
            distance = np.sqrt(dx * dx + dy * dy) + 1e-9
            speed = walker["speed"]
            pause = waypoints[target, 2]
            if pause != 0:
                speed = min(speed, distance / HEADWAY_SECONDS)
            if is_queue_route[route]:
                gap = remaining_meters[target] + distance - queue_tail_meters
                speed = min(speed, max(gap - QUEUE_GAP_METERS, 0) / HEADWAY_SECONDS)
                queue_tail_meters = max(queue_tail_meters, remaining_meters[target] + distance)
            if now < state[RESUME_TIME]:
                speed = 0
            elif distance < WAYPOINT_RADIUS_METERS and (
                pause != SERVICE_SENTINEL or now >= next_service_time
            ):
                state[WAYPOINT_INDEX] = target + 1
                state[RESUME_TIME] = now + pause
                if pause == SERVICE_SENTINEL:
                    lane_count = (
                        open_lane_counts[int(now / 60)] if len(open_lane_counts) else queue_length
                    )
                    next_service_time = now + walker["service_seconds"] / lane_count
            ax, ay = _compute_repulsion(
                states, active_count, i, walls[wall_offsets[route] : wall_offsets[route + 1]]
            )
            # Repulsion fades for a walker who makes no progress, or a queue could deadlock.
            is_blocked = speed > 0.3 and state[VX] * dx + state[VY] * dy < 0.3 * speed * distance
            state[BLOCKED_SECONDS] = max(state[BLOCKED_SECONDS] + (dt if is_blocked else -dt), 0)
            weight = 1 / (1 + (state[BLOCKED_SECONDS] / BLOCKED_TIMEOUT_SECONDS) ** 4)
            state[VX] += dt * (
                weight * ax + (speed * dx / distance - state[VX]) / RELAXATION_SECONDS
            )
            state[VY] += dt * (
                weight * ay + (speed * dy / distance - state[VY]) / RELAXATION_SECONDS
            )
            if step % steps_per_sample == 0:
                state[HEADING] = np.arctan2(dy, dx)

        if row_count + active_count > len(rows):
            rows = np.concatenate((rows, np.empty_like(rows)))
        # Record and move the walkers, and compact `states` over those who have finished.
        kept_count = 0
        for i in range(active_count):
            state = states[i]
            if step % steps_per_sample == 0:
                row = rows[row_count]
                row[0], row[1] = now, state[WALKER_INDEX]
                row[2], row[3], row[4] = state[X], state[Y], state[HEADING]
                row_count += 1
            state[X], state[Y] = state[X] + dt * state[VX], state[Y] + dt * state[VY]
            if state[WAYPOINT_INDEX] < waypoint_offsets[int(state[ROUTE_INDEX]) + 1]:
                for column in range(len(state)):
                    states[kept_count, column] = state[column]
                kept_count += 1
        active_count = kept_count
    return rows[:row_count]
