"""The renderer: ray casting, body meshes, sensor noise, crowd placement and detection scoring."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from floorflow_sim.evaluation.detection import score_detections
from floorflow_sim.rendering import placement, sensor_noise
from floorflow_sim.rendering.people import generate_primitive_person
from floorflow_sim.rendering.primitives import (
    BOX,
    CYLINDER,
    ELLIPSOID,
    EMPTY_SOLIDS,
    build_upright_solid,
    transform_solids,
)
from floorflow_sim.rendering.ray_caster import (
    FLOOR_SURFACE_ID,
    CameraRig,
    render_empty_floor,
    render_mesh,
    render_solids,
)
from floorflow_sim.rendering.rooms import generate_room
from floorflow_sim.rendering.sensor_noise import D435_NOISE_MODEL, apply_sensor_noise

RIG = CameraRig(3, 50, roll=10, x=1, y=-1, heading=60, resolution=(48, 32))
OVERHEAD_RIG = CameraRig(5, 90)
PRIMITIVE_PEOPLE = [generate_primitive_person(np.random.default_rng(seed)) for seed in range(60)]


@pytest.mark.parametrize("shape", [ELLIPSOID, BOX, CYLINDER])
def test_render_solids_matches_ray_marching(shape):
    center = np.array([2, 1, 0.8])
    half_extents = np.array([0.9, 0.5, 0.7])
    yaw, pitch = 0.6, 0.4
    depth, surface_ids = render_solids(RIG, np.array([[shape, *center, *half_extents, yaw, pitch]]))

    steps = np.arange(0.5, 5, 0.002)
    pixels = np.stack([*np.meshgrid(np.arange(48), np.arange(32)), np.ones((32, 48))], -1)
    points = np.array([1, -1, 3]) + (pixels @ RIG.ray_matrix.T)[:, :, None] * steps[:, None]
    rotation = Rotation.from_euler("ZY", [yaw, pitch]).as_matrix()
    x, y, z = np.moveaxis(abs((points - center) @ rotation / half_extents), -1, 0)
    norms = {
        ELLIPSOID: np.sqrt(x**2 + y**2 + z**2),
        BOX: np.maximum(np.maximum(x, y), z),
        CYLINDER: np.maximum(np.hypot(x, y), z),
    }[shape]
    is_inside = (norms <= 1) | (points[..., 2] <= 0)
    errors = abs(depth - steps[is_inside.argmax(axis=-1)])
    assert (surface_ids == 0).sum() > 50
    assert ((depth < render_empty_floor(RIG).depth) == (surface_ids != FLOOR_SURFACE_ID)).all()
    assert (errors[is_inside.any(axis=-1)] < 0.003).mean() > 0.995


def test_render_mesh_matches_render_solids_for_box():
    body_meshes = pytest.importorskip(
        "floorflow_sim.rendering.body_meshes", reason="needs the train extra"
    )
    vertices = np.mgrid[-0.2:1:2j, -0.3:0.3:2j, 0:1.5:2j].reshape(3, -1).T
    mesh = body_meshes._build_embree_mesh(vertices, ConvexHull(vertices).simplices)
    pose = np.array([2, 1, 0.6])
    buffer = render_empty_floor(RIG)
    render_mesh(RIG, buffer, mesh, pose, 0)
    box = build_upright_solid(BOX, 1.2, 0.6, 0, 1.5, 0.4)
    expected = render_solids(RIG, transform_solids(box, *pose))
    assert (buffer.surface_ids == expected.surface_ids).all()
    assert buffer.depth == pytest.approx(expected.depth, abs=1e-4)


def test_mesh_head_is_at_labeled_height(mesh_cast):
    rig = CameraRig(5, 90, resolution=(101, 101), horizontal_fov_degrees=10)
    heights_by_category = defaultdict(list)
    for person in mesh_cast:
        buffer = render_empty_floor(rig)
        render_mesh(rig, buffer, person.mesh, np.zeros(3), 0)
        top_height = 5 - buffer.depth[50, 50]
        heights_by_category[person.category].append((person.head_height_meters, top_height))
    medians = {"adult": 1.55, "child": 1.1, "bending": 1.25, "seated": 1.25, "wheelchair": 1.25}
    for category, expected in medians.items():
        head_heights, top_heights = np.transpose(heights_by_category[category])
        assert np.median(head_heights) == pytest.approx(expected, abs=0.15)
        assert np.median(top_heights - head_heights) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(("distance_meters", "expected_std_millimeters"), [(3, 34), (6, 136)])
def test_noise_matches_d435_and_is_spatially_correlated(distance_meters, expected_std_millimeters):
    rig = CameraRig(distance_meters, 90, resolution=(848, 480))
    depth = apply_sensor_noise(rig, render_empty_floor(rig), np.random.default_rng(0)).astype(float)
    depth[depth == 0] = np.nan
    assert np.nanstd(depth) == pytest.approx(expected_std_millimeters, rel=0.1)
    assert np.nanstd(np.diff(depth)) < 0.3 * expected_std_millimeters
    assert 0.005 < np.isnan(depth).mean() < 0.05


def test_glossy_floor_has_missing_depths_and_depths_below_it():
    rig = CameraRig(3, 90)
    noise_model = replace(D435_NOISE_MODEL, specular_floor_fraction=0.5)
    depth = apply_sensor_noise(rig, render_empty_floor(rig), np.random.default_rng(1), noise_model)
    assert (depth == 0).mean() > 0.05
    assert (depth > 3300).mean() > 0.05


def test_resampling_kernels_match_scipy():
    rng = np.random.default_rng(0)
    v, u = np.indices((20, 30))
    knots = rng.random((9, 9), np.float32)
    expected = ndimage.map_coordinates(knots, [v / 3, u / 4.5], order=1)
    upsampled = sensor_noise._upsample_bilinear(knots, 20, 30, 3.0, 4.5)
    assert upsampled == pytest.approx(expected, abs=1e-6)
    shifts = rng.normal(0, 1, (2, 20, 30))
    expected = ndimage.map_coordinates(u + v, [v, u] + 2 * shifts, order=0, mode="nearest")
    assert (sensor_noise._displace_pixels(u + v, shifts[1], shifts[0], 2.0) == expected).all()


def test_dropout_kernels_match_geometry_of_post_before_wall():
    """The post is at 1 m and the wall at 4 m, with 10 pixels of disparity at 1 m."""
    _, u = np.indices((20, 30))
    inverse_depth = np.where((u >= 20) & (u < 23), 1, 0.25)
    is_occluded = sensor_noise._find_occluded_pixels(inverse_depth, 10.0)
    assert np.flatnonzero(is_occluded[0]).tolist() == [0, 1, 2, *range(13, 20)]
    is_low = sensor_noise._find_low_signal_pixels(inverse_depth, np.full(u.shape, 9.0), 100.0, 0.0)
    assert np.flatnonzero(~is_low[5, 1:-1]).tolist() == [19, 20, 21]


@pytest.mark.parametrize(
    ("requested_density", "expected_density"),
    [(1, 1), (2.1, 2), (placement.MAX_PEOPLE_PER_SQUARE_METER, 3)],
)
def test_crowd_reaches_density_without_overlaps(mesh_cast, requested_density, expected_density):
    person_counts = []  # Inside a rectangle of 6 by 4 m.
    for seed in range(8):
        _, poses = placement.generate_crowd(
            OVERHEAD_RIG, EMPTY_SOLIDS, mesh_cast, requested_density, np.random.default_rng(seed)
        )
        person_counts.append((abs(poses[:, :2]) < [3, 2]).all(axis=1).sum())
        assert pdist(poses[:, :2]).min() > 0.3
    assert np.mean(person_counts) / 24 == pytest.approx(expected_density, rel=0.05)


def test_crowd_avoids_furniture():
    box = transform_solids(build_upright_solid(BOX, 4, 1, 0, 1), 0, 0, np.pi / 4)
    rng = np.random.default_rng(0)
    _, poses = placement.generate_crowd(OVERHEAD_RIG, box, PRIMITIVE_PEOPLE, 2, rng)
    local_x, local_y = np.array([[1, 1], [-1, 1]]) @ poses[:, :2].T / 2**0.5
    assert len(poses) > 40
    assert not ((abs(local_x) < 2) & (abs(local_y) < 0.5)).any()


def test_score_ignores_hidden_and_out_of_range_heads():
    room = replace(
        generate_room(0, PRIMITIVE_PEOPLE),
        head_positions=np.array([(0, 1, 1.6), (0, 2, 1.6), (0, 3, 1.6), (0, 7, 1.6)]),
        visible_head_fractions=np.array([1, 0.6, 0.1, 1]),
    )
    score = score_detections(room, np.array([(0.05, 1), (0, 1.2), (0, 3), (2, 2), (6, 6)]))
    assert score.errors_meters == (0.05,)
    assert (score.false_positive_count, score.false_negative_count, score.f1) == (2, 1, 0.4)
