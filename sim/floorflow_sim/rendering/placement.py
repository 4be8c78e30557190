"""Collision-free placement of people in a room: alone, in groups, in queues and in crowds.

A pose is (x, y, yaw), in meters and radians. Complex numbers stand for 2-D points x + iy.
"""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel

from .people import PersonModel
from .ray_caster import CameraRig

MAX_PEOPLE_PER_SQUARE_METER = 3.6
MIN_HEAD_DISTANCE_METERS = 0.33
CANDIDATES_PER_POSE = 8  # Several, since a person with luggage may not fit.
FURNITURE_CLEARANCE_FRACTION = 0.8  # Of a footprint disc's radius.


def sample_positions_in_view(rig: CameraRig, max_count: int, rng: Generator) -> Float64Array:
    """Rejection-sample up to `max_count` floor positions (x, y) in or near the camera's view."""
    positions = rng.uniform([-6.5, -4], [6.5, 6.8], (40 * max_count, 2))
    return positions[_is_near_view(rig, positions)][:max_count]


def generate_crowd(
    rig: CameraRig,
    obstacles: Float64Array,
    person_models: Sequence[PersonModel],
    density: float | None,
    rng: Generator,
) -> tuple[list[PersonModel], Float64Array]:
    """Return people and their poses, clear of each other and of the solids in `obstacles`.

    With `density`, in people per square meter, they fill the free floor. Otherwise they form up
    to 11 groups.
    """
    groups = [_sample_lattice(density, np.array([7.0, 7.0]), rng) if density else np.empty((0, 3))]
    samplers = _sample_single_pose, _sample_row, _sample_queue, _sample_dense_group
    for position in sample_positions_in_view(rig, 0 if density else int(rng.integers(12)), rng):
        sample_group = samplers[rng.choice(4, p=[0.54, 0.27, 0.11, 0.08])]
        groups.append(sample_group(rng) + np.r_[position, 0])
    poses = np.vstack(groups)
    poses = poses[_is_near_view(rig, poses[:, :2])]

    candidates = rng.integers(len(person_models), size=(len(poses), CANDIDATES_PER_POSE))
    footprints = [
        np.empty((0, 3)),
        *(person_models[i].footprint_discs for i in candidates.ravel().tolist()),
    ]
    disc_offsets = np.cumsum([len(discs) for discs in footprints])
    obstacles = obstacles[obstacles[:, 3] - obstacles[:, 6] < 2]  # Higher ones are overhead.
    selected = _select_candidates(poses, np.vstack(footprints), disc_offsets, obstacles)
    filled = np.flatnonzero(selected >= 0)
    return [person_models[i] for i in candidates[filled, selected[filled]]], poses[filled]


def _sample_single_pose(rng: Generator) -> Float64Array:
    """Sample the pose of one person at the origin, shape (1, 3)."""
    return np.array([[0, 0, rng.uniform(0, 7)]])


def _sample_row(rng: Generator) -> Float64Array:
    """Sample the poses of 2 to 4 people who stand shoulder to shoulder."""
    count = rng.integers(2, 5)
    yaw = rng.uniform(0, 7)
    offsets = np.cumsum(rng.uniform(0.4, 0.7, count)) + 1j * rng.normal(0, 0.12, count)
    positions = 1j * np.exp(1j * yaw) * (offsets - offsets[0])
    return np.c_[positions.real, positions.imag, rng.normal(yaw, 0.5, count)]


def _sample_queue(rng: Generator) -> Float64Array:
    """Sample the poses of 3 to 11 people in a curved queue."""
    count = rng.integers(3, 12)
    yaws = rng.uniform(0, 7) + np.cumsum(rng.normal(0, 0.3, count))
    positions = np.cumsum(np.exp(1j * yaws) * rng.uniform(0.38, rng.uniform(0.5, 1.1), count))
    positions -= positions.mean()
    return np.c_[positions.real, positions.imag, rng.normal(yaws, 0.5)]


def _sample_dense_group(rng: Generator) -> Float64Array:
    """Sample the poses of a dense crowd in a rectangle with sides of 1.6 to 5 m."""
    return _sample_lattice(
        rng.uniform(1.5, MAX_PEOPLE_PER_SQUARE_METER), rng.uniform(0.8, 2.5, 2), rng
    )


def _sample_lattice(density: float, half_extents: Float64Array, rng: Generator) -> Float64Array:
    """Sample poses on a jittered hexagonal lattice, within `half_extents` of the origin.

    Uniform rejection sampling would saturate below the required densities.
    """
    spacing = np.sqrt(2 / np.sqrt(3) / density)
    steps = np.arange(-np.ceil(2 * half_extents.max() / spacing), 2 * half_extents.max() / spacing)
    positions = (steps + steps[:, None] * np.exp(1j * np.pi / 3)).ravel() * spacing
    jitter = (spacing - MIN_HEAD_DISTANCE_METERS) / 2 * np.sqrt(rng.random(len(positions)))
    positions += jitter * np.exp(2j * np.pi * rng.random(len(positions)))
    positions *= np.exp(1j * rng.uniform(0, 7))
    positions = rng.permutation(
        positions[(abs(positions.real) < half_extents[0]) & (abs(positions.imag) < half_extents[1])]
    )
    yaws = rng.normal(rng.uniform(0, 7), rng.choice([0.3, 3]), len(positions))
    return np.c_[positions.real, positions.imag, yaws]


def _is_near_view(rig: CameraRig, positions: Float64Array) -> BoolArray:
    """Test whether each position is within 7 m and, at chest height, in or near the image."""
    u, v, depth = rig.project_points(np.c_[positions, np.full(len(positions), 1.3)]).T
    is_near_image = (abs(u / rig.resolution[0] - 0.5) < 0.6) & (
        abs(v / rig.resolution[1] - 0.5) < 0.65
    )
    return is_near_image & (depth > 0.3) & (np.hypot(*positions.T) < 7)


@jit_kernel
def _select_candidates(
    poses: Float64Array, discs: Float64Array, disc_offsets: Int64Array, obstacles: Float64Array
) -> Int64Array:
    """Return, for each pose, the index of the first candidate that collides with nothing, or -1.

    Candidate j at pose i has the footprint `discs[disc_offsets[k] : disc_offsets[k + 1]]`, where
    k = i * CANDIDATES_PER_POSE + j.
    """
    selected = np.full(len(poses), -1)
    occupied = np.empty((len(poses) + len(discs), 3))
    disc_count = len(poses)
    # Reserve a small disc at every pose, or earlier people's luggage would lower the density.
    occupied[:disc_count, :2] = poses[:, :2]
    occupied[:disc_count, 2] = 0.12
    for i, (x, y, yaw) in enumerate(poses):
        occupied[i, 2] = -np.inf  # Releases the reservation.
        for j in range(CANDIDATES_PER_POSE):
            k = i * CANDIDATES_PER_POSE + j
            footprint = discs[disc_offsets[k] : disc_offsets[k + 1]].copy()
            local_x, local_y = footprint[:, 0].copy(), footprint[:, 1].copy()
            footprint[:, 0] = x + np.cos(yaw) * local_x - np.sin(yaw) * local_y
            footprint[:, 1] = y + np.sin(yaw) * local_x + np.cos(yaw) * local_y
            if _is_collision_free(footprint, occupied[:disc_count], obstacles):
                occupied[disc_count : disc_count + len(footprint)] = footprint
                selected[i] = j
                disc_count += len(footprint)
                break
    return selected


@jit_kernel
def _is_collision_free(
    discs: Float64Array, occupied: Float64Array, obstacles: Float64Array
) -> bool:
    """Test that `discs` overlap neither an `occupied` disc nor an obstacle's bounding rectangle."""
    for x, y, radius in discs:
        for other in occupied:
            radius_sum = radius + other[2]
            if (
                radius_sum > 0
                and (x - other[0]) ** 2 + (y - other[1]) ** 2 < radius_sum * radius_sum
            ):
                return False
        for _, center_x, center_y, _, half_x, half_y, half_z, yaw, pitch in obstacles:
            dx, dy = x - center_x, y - center_y
            margin = FURNITURE_CLEARANCE_FRACTION * radius
            half_x = abs(np.cos(pitch)) * half_x + abs(np.sin(pitch)) * half_z
            local_x = np.cos(yaw) * dx + np.sin(yaw) * dy
            local_y = np.cos(yaw) * dy - np.sin(yaw) * dx
            if abs(local_x) < half_x + margin and abs(local_y) < half_y + margin:
                return False
    return True
