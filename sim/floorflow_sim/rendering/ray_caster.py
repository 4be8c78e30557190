"""Ray casting of noise-free depth images of solids and meshes on a floor.

A ray's direction is scaled to one meter of depth, so its parameter t at a hit is the pixel's depth.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float32Array, Float64Array, Int16Array, Int64Array
from floorflow_common.jit import jit_kernel
from floorflow_edge.sources.frame import Intrinsics
from floorflow_edge.vision.floor.plane import FloorPlane

from .primitives import CYLINDER, ELLIPSOID

FLOOR_SURFACE_ID = -1
_CUBE_CORNERS = np.array([[x, y, z] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)])


@dataclass(frozen=True)
class CameraRig:
    """A pinhole camera and its mount, in meters and degrees. `tilt` is below the horizontal."""

    height: float
    tilt: float
    roll: float = 0.0
    x: float = 0.0
    y: float = 0.0
    heading: float = 90.0  # Same convention as site.toml.
    resolution: tuple[int, int] = (424, 240)  # (width, height) in pixels
    horizontal_fov_degrees: float = 87.0

    @property
    def intrinsics(self) -> Intrinsics:
        """Intrinsics with square pixels and the principal point at the image center."""
        focal_length = self.resolution[0] / 2 / np.tan(np.radians(self.horizontal_fov_degrees / 2))
        return Intrinsics(
            focal_length, focal_length, self.resolution[0] / 2, self.resolution[1] / 2
        )

    @cached_property
    def floor_plane(self) -> FloorPlane:
        return FloorPlane.from_mount(self.height, self.tilt, self.roll)

    @cached_property
    def ray_matrix(self) -> Float64Array:
        """The 3x3 matrix that maps a pixel (u, v, 1) to its ray direction in plan coordinates."""
        cos, sin = np.cos(np.radians(self.heading - 90)), np.sin(np.radians(self.heading - 90))
        rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        return rotation @ self.floor_plane.axes @ self.intrinsics.inverse_matrix

    def project_points(self, points: Float64Array) -> Float64Array:
        """Project plan coordinates (x, y, z), shape (..., 3), to (u, v, depth)."""
        homogeneous = (points - [self.x, self.y, self.height]) @ np.linalg.inv(self.ray_matrix).T
        return np.concatenate(
            [homogeneous[..., :2] / homogeneous[..., 2:], homogeneous[..., 2:]], axis=-1
        )


class RenderBuffer(NamedTuple):
    """A z-buffer and an object id buffer, both of shape (rows, columns)."""

    depth: Float32Array  # meters
    surface_ids: Int16Array  # A solid's index, a mesh's id, or FLOOR_SURFACE_ID.


class RayCastMesh(NamedTuple):
    """A mesh's axis-aligned bounding box and ray intersector, in the mesh's local frame."""

    center: Float64Array
    half_extents: Float64Array
    # Maps ray origins and directions, each of shape (ray_count, 3), to t at the first hit.
    intersect_rays: Callable[[Float32Array, Float32Array], Float32Array]


def render_empty_floor(rig: CameraRig) -> RenderBuffer:
    """Render an infinite floor. Rays that miss it get a depth of 1,000 camera heights."""
    u, v = (np.arange(size, dtype=np.float32) for size in rig.resolution)
    # A ray descends a * u + b * v + c meters per meter of depth.
    a, b, c = -rig.ray_matrix[2].astype(np.float32)
    depth = np.float32(rig.height) / np.maximum(a * u + (b * v + c)[:, None], 1e-3)
    return RenderBuffer(depth, np.full(depth.shape, FLOOR_SURFACE_ID, np.int16))


def render_solids(
    rig: CameraRig, solids: Float64Array, background: RenderBuffer | None = None
) -> RenderBuffer:
    """Render `solids` over a copy of `background`, which defaults to the empty floor."""
    half_extents, yaw, pitch = solids[:, 4:7], solids[:, 7], solids[:, 8]
    cos_yaw, sin_yaw, cos_pitch, sin_pitch = np.cos(yaw), np.sin(yaw), np.cos(pitch), np.sin(pitch)
    # Shape (solid_count, 3, 3), with each solid's local axes as rows.
    axes = np.array(
        [
            [cos_yaw * cos_pitch, sin_yaw * cos_pitch, -sin_pitch],
            [-sin_yaw, cos_yaw, 0 * cos_yaw],
            [cos_yaw * sin_pitch, sin_yaw * sin_pitch, cos_pitch],
        ]
    ).transpose(2, 0, 1)
    corners = solids[:, None, 1:4] + (_CUBE_CORNERS * half_extents[:, None]) @ axes
    plan_to_unit = axes / half_extents[:, :, None]
    origins = (plan_to_unit @ ([rig.x, rig.y, rig.height] - solids[:, 1:4])[:, :, None])[:, :, 0]
    buffer = (
        RenderBuffer(np.copy(background.depth), np.copy(background.surface_ids))
        if background
        else render_empty_floor(rig)
    )
    _cast_rays(
        *buffer,
        solids[:, 0].astype(np.int64),
        np.ascontiguousarray(origins),
        plan_to_unit @ rig.ray_matrix,
        _compute_pixel_bounds(rig, corners),
    )
    return buffer


def render_mesh(
    rig: CameraRig, buffer: RenderBuffer, mesh: RayCastMesh, pose: Float64Array, surface_id: int
) -> None:
    """Render `mesh` at `pose` (x, y, yaw) into `buffer`, in place."""
    x, y, yaw = pose
    rotation = np.array([[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
    corners = (mesh.center + _CUBE_CORNERS * mesh.half_extents) @ rotation + [x, y, 0]
    left, top, right, bottom = _compute_pixel_bounds(rig, corners[None])[0]
    if left >= right or top >= bottom:
        return
    u_step, v_step, offset = (rotation @ rig.ray_matrix).T.astype(np.float32)
    u, v = np.arange(left, right, dtype=np.float32), np.arange(top, bottom, dtype=np.float32)
    directions = (u[:, None] * u_step + (v[:, None] * v_step + offset)[:, None]).reshape(-1, 3)
    origin = (rotation @ [rig.x - x, rig.y - y, rig.height]).astype(np.float32)
    depth, surface_ids = (image[top:bottom, left:right] for image in buffer)
    hit_depth = mesh.intersect_rays(np.tile(origin, (len(directions), 1)), directions).reshape(
        depth.shape
    )
    surface_ids[hit_depth < depth] = surface_id
    np.minimum(depth, hit_depth, out=depth)


def _compute_pixel_bounds(rig: CameraRig, corners: Float64Array) -> Int64Array:
    """Return each box's pixel bounds (left, top, right, bottom), from `corners`, shape (n, 8, 3).

    A box partly behind the camera gets the whole image, and one wholly behind it gets no pixels.
    """
    projected = rig.project_points(corners)
    low, high = projected[..., :2].min(axis=1), projected[..., :2].max(axis=1) + 2
    is_behind = projected[..., 2] < 0.05
    low[is_behind.any(axis=1)], high[is_behind.any(axis=1)] = 0, rig.resolution
    high[is_behind.all(axis=1)] = 0
    return np.hstack([low.clip(0, rig.resolution), high.clip(0, rig.resolution)]).astype(np.int64)


@jit_kernel
def _clip_to_slab(
    origin: float, direction: float, t_near: float, t_far: float
) -> tuple[float, float]:
    """Clip the interval [t_near, t_far] to where one coordinate is in [-1, 1] (slab method)."""
    t0, t1 = (-1 - origin) / direction, (1 - origin) / direction
    return max(t_near, min(t0, t1)), min(t_far, max(t0, t1))


@jit_kernel
def _cast_rays(
    depth: Float32Array,
    surface_ids: Int16Array,
    primitives: Int64Array,
    origins: Float64Array,
    ray_matrices: Float64Array,
    pixel_bounds: Int64Array,
) -> None:
    """Intersect each solid with the rays in its pixel bounds; update `depth` and `surface_ids`.

    `origins` and `ray_matrices` are in each solid's normalized frame, in which the solid is the
    unit sphere, cube or cylinder. Hits nearer than 0.1 m are ignored.
    """
    for i in range(len(primitives)):
        ox, oy, oz = origins[i, 0], origins[i, 1], origins[i, 2]
        matrix = ray_matrices[i]
        z_weight = 1.0 if primitives[i] == ELLIPSOID else 0.0
        for v in range(pixel_bounds[i, 1], pixel_bounds[i, 3]):
            for u in range(pixel_bounds[i, 0], pixel_bounds[i, 2]):
                dx = matrix[0, 0] * u + matrix[0, 1] * v + matrix[0, 2]
                dy = matrix[1, 0] * u + matrix[1, 1] * v + matrix[1, 2]
                dz = matrix[2, 0] * u + matrix[2, 1] * v + matrix[2, 2]
                if primitives[i] == ELLIPSOID or primitives[i] == CYLINDER:
                    # Solve the quadratic a t^2 + 2 b t + c = 0.
                    a = dx * dx + dy * dy + z_weight * dz * dz
                    b = ox * dx + oy * dy + z_weight * oz * dz
                    discriminant = b * b - a * (ox * ox + oy * oy + z_weight * oz * oz - 1)
                    if discriminant <= 0:
                        continue
                    t_near, t_far = (
                        (-b - np.sqrt(discriminant)) / a,
                        (-b + np.sqrt(discriminant)) / a,
                    )
                else:
                    t_near, t_far = _clip_to_slab(ox, dx, -np.inf, np.inf)
                    t_near, t_far = _clip_to_slab(oy, dy, t_near, t_far)
                if primitives[i] != ELLIPSOID:
                    t_near, t_far = _clip_to_slab(oz, dz, t_near, t_far)
                if 0.1 < t_near < min(t_far, depth[v, u]):
                    depth[v, u] = t_near
                    surface_ids[v, u] = i
