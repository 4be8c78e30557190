"""Geometric primitives from which scenes are built.

A solid is a row of (primitive type, center x y z, half extents x y z, yaw, pitch), in meters and
radians. Every function returns an array of solids, shape (solid_count, 9).
"""

import numpy as np

from floorflow_common.array_types import Float64Array

type PrimitiveType = int | np.integer

ELLIPSOID, BOX, CYLINDER = range(3)
EMPTY_SOLIDS = np.empty((0, 9))


def build_upright_solid(
    primitive: PrimitiveType,
    size_x: float,
    size_y: float,
    bottom: float,
    top: float,
    x: float = 0,
    y: float = 0,
) -> Float64Array:
    """Build one axis-aligned solid, centered on (x, y), from height `bottom` to `top`."""
    half_extents = size_x / 2, size_y / 2, (top - bottom) / 2
    return np.array([[primitive, x, y, (top + bottom) / 2, *half_extents, 0, 0]], float)


def build_rod(
    start: Float64Array, end: Float64Array, radius: float, primitive: PrimitiveType = CYLINDER
) -> Float64Array:
    """Build one solid whose local z axis runs from the point `start` to the point `end`."""
    dx, dy, dz = axis = np.subtract(end, start)
    yaw, pitch = np.arctan2(dy, dx), np.arctan2(np.hypot(dx, dy), dz)
    return np.array(
        [[primitive, *(start + axis / 2), radius, radius, np.linalg.norm(axis) / 2, yaw, pitch]]
    )


def transform_solids(solids: Float64Array, x: float, y: float, yaw: float = 0) -> Float64Array:
    """Return `solids` rotated by `yaw` about the z axis, then translated by (x, y)."""
    transformed = solids.copy()
    transformed[:, 1] = x + np.cos(yaw) * solids[:, 1] - np.sin(yaw) * solids[:, 2]
    transformed[:, 2] = y + np.sin(yaw) * solids[:, 1] + np.cos(yaw) * solids[:, 2]
    transformed[:, 7] += yaw
    return transformed


def build_panel(segment: Float64Array, thickness: float, bottom: float, top: float) -> Float64Array:
    """Build a vertical box, such as a wall or a belt, along `segment` (x1, y1, x2, y2)."""
    dx, dy = segment[2:] - segment[:2]
    solid = build_upright_solid(BOX, np.hypot(dx, dy), thickness, bottom, top)
    return transform_solids(solid, segment[0] + dx / 2, segment[1] + dy / 2, np.arctan2(dy, dx))


def build_queue_barrier(segment: Float64Array) -> Float64Array:
    """Build a belt along `segment` (x1, y1, x2, y2), on posts at most 2 m apart."""
    post_count = 2 + int(np.hypot(*(segment[2:] - segment[:2])) / 2)
    post = build_upright_solid(CYLINDER, 0.07, 0.07, 0, 1.0)
    posts = [
        transform_solids(post, x, y) for x, y in np.linspace(segment[:2], segment[2:], post_count)
    ]
    return np.vstack([build_panel(segment, 0.01, 0.9, 0.95), *posts])
