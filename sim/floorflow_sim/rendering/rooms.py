"""Random rooms under random camera mounts, with ground truth, to train and score the detector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from floorflow_common.array_types import BoolArray, Float64Array, Int16Array, UInt16Array
from floorflow_edge.sources.frame import DepthFrame
from floorflow_edge.vision.floor.plane import TARGET_FOCAL_LENGTH_PIXELS

from .furniture import GENERATOR_WEIGHTS, generate_wall_fixture
from .people import PersonModel
from .placement import generate_crowd, sample_positions_in_view
from .primitives import BOX, EMPTY_SOLIDS, build_upright_solid, transform_solids
from .ray_caster import CameraRig, RenderBuffer, render_mesh, render_solids
from .sensor_noise import SensorNoiseModel, apply_sensor_noise, sample_noise_model

# Each sensor type's (resolution in pixels, horizontal field of view in degrees).
_CAMERA_MODES = {
    "active stereo": [((848, 480), 87.0), ((848, 480), 87.0), ((640, 480), 75.0)],
    "structured light": [((640, 480), 58.0)],
    "time of flight": [((512, 424), 70.0), ((640, 576), 75.0), ((320, 240), 90.0)],
    "passive stereo": [((640, 400), 75.0), ((672, 376), 88.0)],
}
# Complex sample points, evenly spread over a head's disc (Vogel spiral), in meters.
_HEAD_SAMPLES = np.sqrt((np.arange(24) + 0.5) / 24) * np.exp(2.4j * np.arange(24)) * 0.08


@dataclass(frozen=True)
class RenderedRoom:
    """A noisy depth frame and its ground truth. The arrays have one row per person."""

    rig: CameraRig
    noise_model: SensorNoiseModel
    frame: DepthFrame
    people: list[PersonModel]
    head_positions: Float64Array  # (x, y, z) in the camera's floor frame
    visible_head_fractions: Float64Array  # In the image, unoccluded and with valid depth.
    visible_areas: Float64Array  # Square meters of the person with valid depth.

    @property
    def is_head_visible(self) -> BoolArray:
        return self.visible_head_fractions >= 0.5


def generate_room(
    seed: int,
    person_models: Sequence[PersonModel],
    *,
    density: float | None = None,
    full_resolution: bool = True,
) -> RenderedRoom:
    """Generate and render a room whose people are sampled from `person_models`.

    With `density`, in people per square meter, a crowd fills the free floor. Without
    `full_resolution`, the image has only as many pixels as the top view would use.
    """
    rng = np.random.default_rng(seed)
    noise_model = sample_noise_model(rng)
    rig = _sample_camera_rig(noise_model, full_resolution, rng)
    scenery = _generate_scenery(rig, rng)
    people, poses = generate_crowd(rig, scenery, person_models, density, rng)

    person_solids = [
        transform_solids(person.solids, *pose) for person, pose in zip(people, poses, strict=True)
    ]
    solids = np.vstack([scenery, *person_solids])
    buffer = render_solids(rig, solids)
    for i, (person, pose) in enumerate(zip(people, poses, strict=True)):
        if person.mesh:
            render_mesh(rig, buffer, person.mesh, pose, len(solids) + i)
    depth = apply_sensor_noise(rig, buffer, rng, noise_model)

    person_indices = np.arange(len(people))
    person_by_surface = np.r_[
        np.full(len(scenery), -1),
        np.repeat(person_indices, [len(parts) for parts in person_solids]),
        person_indices,  # meshes
        -1,  # FLOOR_SURFACE_ID indexes the last entry.
    ].astype(np.int16)
    head_positions = np.c_[poses[:, :2], [person.head_height_meters for person in people]]
    frame = DepthFrame(str(seed), 0.0, depth, 0.001, rig.intrinsics)
    visibility = _measure_visibility(rig, buffer, depth, person_by_surface, head_positions)
    return RenderedRoom(rig, noise_model, frame, people, head_positions, *visibility)


def _sample_camera_rig(
    noise_model: SensorNoiseModel, full_resolution: bool, rng: Generator
) -> CameraRig:
    """Sample a resolution, field of view and mount that suit the sensor type."""
    modes = _CAMERA_MODES[noise_model.sensor_type]
    resolution, fov_degrees = modes[rng.integers(len(modes))]
    # Without a projector, depth is too noisy for a high mount or a shallow tilt.
    is_passive = noise_model.sensor_type == "passive stereo"
    height = rng.uniform(2.3, 3.5) if is_passive else 2 + 3 * rng.random() ** 1.4
    tilt = min(rng.uniform(55 if is_passive else 15 + 6 * (height - 2), 103), 90)
    if not is_passive and rng.random() < 0.25:
        tilt = rng.uniform(15, 35 + 6 * (height - 2))
    rig = CameraRig(
        height,
        tilt,
        roll=rng.normal(0, 12 if rng.random() < 0.3 else 3),
        resolution=resolution,
        horizontal_fov_degrees=fov_degrees * rng.uniform(0.95, 1.05),
    )
    stride = 1 if full_resolution else max(1, round(rig.intrinsics.fx / TARGET_FOCAL_LENGTH_PIXELS))
    return replace(rig, resolution=(resolution[0] // stride, resolution[1] // stride))


def _generate_scenery(rig: CameraRig, rng: Generator) -> Float64Array:
    """Generate the solids of up to four walls, an optional ceiling and the furniture."""
    room_yaw = rng.uniform(0, 2 * np.pi)
    is_corridor = rng.random() < 0.2
    if is_corridor:
        room_yaw = rng.normal(0, 0.4)
    wall_distances = [
        rng.uniform(0.4, 1.8) if is_corridor and side % 2 == 0 else rng.uniform(1.4, 7)
        for side in range(4)
    ]
    parts = [EMPTY_SOLIDS]
    for side, distance in enumerate(wall_distances):
        if rng.random() < 0.4 or (is_corridor and side % 2 == 0):
            parts.append(
                transform_solids(_generate_wall(distance, rng), 0, 0, room_yaw + side * np.pi / 2)
            )
    if rng.random() < 0.3:
        ceiling_height = rig.height + rng.uniform(0.05, 0.6)
        parts.append(build_upright_solid(BOX, 40, 40, ceiling_height, ceiling_height + 0.1))

    generators = list(GENERATOR_WEIGHTS)
    # A low Dirichlet concentration makes a few object types dominate each room.
    probabilities = rng.dirichlet(np.array(list(GENERATOR_WEIGHTS.values())) / 4)
    object_count = rng.integers([3, 8, 22][rng.integers(3)] // (1 + is_corridor) + 1)
    for x, y in sample_positions_in_view(rig, int(object_count), rng):
        solids = generators[rng.choice(len(generators), p=probabilities)](rng)
        yaw = room_yaw + rng.integers(4) * np.pi / 2 if rng.random() < 0.6 else rng.uniform(0, 7)
        # A tall object directly under the camera would block the view.
        if np.hypot(x, y) > 0.9 or (solids[:, 3] + solids[:, 6]).max() < rig.height - 0.7:
            parts.append(transform_solids(solids, x, y, yaw))
    return np.vstack(parts)


def _generate_wall(distance: float, rng: Generator) -> Float64Array:
    """Generate a wall along y at x = `distance`, in sections with doors, recesses and fixtures."""
    top = rng.uniform(2.3, 6)
    start = -9.0
    parts = []
    while start < 9:
        length, gap = rng.uniform(0.4, 7), rng.uniform(0.7, 1.8) * (rng.random() < 0.6)
        thickness, recess = rng.uniform(0.1, 1), rng.uniform(0, 0.3) * (rng.random() < 0.4)
        parts.append(
            build_upright_solid(
                BOX,
                thickness,
                length,
                0,
                top,
                distance + recess + thickness / 2,
                start + length / 2,
            )
        )
        if gap and rng.random() < 0.7:  # a closed door, or the wall above an open one
            bottom = float(rng.choice([0, 2.05]))
            x, y = distance + rng.uniform(0.1, 0.4), start + length + gap / 2
            parts.append(build_upright_solid(BOX, 0.1, gap, bottom, top, x, y))
        start += length + gap
    fixtures = [
        transform_solids(generate_wall_fixture(rng), distance, y)
        for y in rng.uniform(-7, 7, rng.integers(9))
    ]
    return np.vstack(parts + fixtures)


def _measure_visibility(
    rig: CameraRig,
    buffer: RenderBuffer,
    noisy_depth: UInt16Array,
    person_by_surface: Int16Array,
    head_positions: Float64Array,
) -> tuple[Float64Array, Float64Array]:
    """Return each person's visible head fraction, and visible area in square meters.

    `person_by_surface` maps a surface id to a person's index, or to -1.
    """
    person_by_pixel = np.where(noisy_depth > 0, person_by_surface[buffer.surface_ids], -1)
    is_person = person_by_pixel >= 0
    pixel_areas = (buffer.depth[is_person] / rig.intrinsics.fx) ** 2
    head_u, head_v, head_depth = rig.project_points(head_positions).T[:, :, None]
    samples = head_u + 1j * head_v + _HEAD_SAMPLES * rig.intrinsics.fx / head_depth
    u, v = np.rint(samples.real).astype(int), np.rint(samples.imag).astype(int)
    is_in_image = (
        (head_depth > 0.4) & (u >= 0) & (u < rig.resolution[0]) & (v >= 0) & (v < rig.resolution[1])
    )
    is_visible = is_in_image & (
        person_by_pixel[v * is_in_image, u * is_in_image] == np.arange(len(head_positions))[:, None]
    )
    return is_visible.mean(axis=1), np.bincount(
        person_by_pixel[is_person], pixel_areas, len(head_positions)
    )
