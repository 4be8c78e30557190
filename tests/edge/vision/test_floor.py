"""Estimation of the floor plane, in rendered and in real scenes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from floorflow_common.errors import InputError
from floorflow_edge.sources.frame import DepthFrame, compute_nonzero_quantile
from floorflow_edge.vision.floor.estimation import (
    FloorReestimator,
    estimate_floor_plane,
    read_startup_frames,
)
from floorflow_edge.vision.floor.plane import FloorPlane
from floorflow_sim.rendering.people import generate_primitive_person
from floorflow_sim.rendering.primitives import BOX, build_upright_solid
from floorflow_sim.rendering.ray_caster import CameraRig
from floorflow_sim.rendering.rooms import generate_room
from floorflow_sim.rendering.sensor_noise import D435_NOISE_MODEL
from support.depth import DEFAULT_RIG, load_real_camera_info, read_real_frames, render_depth_frame

MAX_HEIGHT_ERROR_METERS = 0.1


def is_same_plane(actual, expected, max_angle_degrees=3):
    """Return whether two floor planes agree in camera height and in direction."""
    height_error = abs(actual.camera_height - expected.camera_height)
    cosine = actual.down_vector @ expected.down_vector
    return height_error < MAX_HEIGHT_ERROR_METERS and cosine > np.cos(np.radians(max_angle_degrees))


@settings(max_examples=15)
@given(st.builds(CameraRig, st.floats(2, 5), st.floats(15, 90), st.floats(-30, 30)))
@example(CameraRig(5, 15))  # Its floor is over 7 m away, where one frame's noise can add 20 cm.
def test_estimate_recovers_any_supported_mount(rig):
    frames = [render_depth_frame([], rig, seed=seed) for seed in range(6)]
    assert is_same_plane(estimate_floor_plane(frames), rig.floor_plane, max_angle_degrees=1)


def test_estimate_succeeds_from_one_frame_in_most_furnished_rooms():
    person_models = [generate_primitive_person(np.random.default_rng(seed)) for seed in range(30)]
    successes = []
    for seed in range(50):
        room = generate_room(seed, person_models, full_resolution=False)
        if room.noise_model.sensor_type == "passive stereo":
            continue
        try:
            floor = estimate_floor_plane([room.frame])
        except InputError:
            successes.append(False)
        else:
            successes.append(is_same_plane(floor, room.rig.floor_plane))
    assert np.mean(successes) > 0.85


@pytest.mark.parametrize(
    ("rig", "obstacles"),
    [
        (CameraRig(2.4, 18), build_upright_solid(BOX, 20, 0.2, 0, 5, y=3.2)),
        (CameraRig(3.0, 90), build_upright_solid(BOX, 3.2, 3, 0.7, 0.8)),
        (
            CameraRig(2.4, 25),
            np.vstack([build_upright_solid(BOX, 1, 30, 0, 4, x) for x in (-1, 1.2)]),
        ),
    ],
    ids=["wall", "desk", "corridor"],
)
def test_estimate_ignores_planes_larger_than_floor(rig, obstacles):
    frame = render_depth_frame([(0.2, 2.4)], rig, obstacles=obstacles)
    assert (abs(frame.depth - render_depth_frame([], rig).depth.astype(int)) > 200).mean() > 0.5
    assert is_same_plane(estimate_floor_plane([frame]), rig.floor_plane)


def test_estimate_ignores_reflections_in_glossy_floor():
    noise_model = replace(D435_NOISE_MODEL, specular_floor_fraction=0.4)
    frame = render_depth_frame([(0, 3)], noise_model=noise_model)
    assert is_same_plane(estimate_floor_plane([frame]), DEFAULT_RIG.floor_plane)


def test_reestimator_corrects_occluded_floor_once_and_never_a_configured_one():
    rig = CameraRig(2.6, 30)
    positions = np.mgrid[-4:4:0.7, 1:7:0.7].reshape(2, -1).T
    crowded_frames = [render_depth_frame(positions + 0.13 * i, rig, i) for i in range(8)]
    reestimator = FloorReestimator(estimate_floor_plane(crowded_frames))
    sparse_frames = [render_depth_frame(positions[i::9], rig, i) for i in range(9)] * 6
    sparse_frames = [replace(frame, time=second) for second, frame in enumerate(sparse_frames)]
    assert sum(map(reestimator.update_estimate, sparse_frames)) <= 1
    assert is_same_plane(reestimator.floor, rig.floor_plane)
    configured_reestimator = FloorReestimator(FloorPlane.from_mount(2.8, 50))
    assert not any(map(configured_reestimator.update_estimate, sparse_frames))


@pytest.mark.parametrize("depth", [0, 400, "noise", "wall"])
def test_estimate_raises_when_no_floor_is_in_view(depth):
    if depth == "wall":
        wall = build_upright_solid(BOX, 20, 1, 0, 9, y=2.5)
        depth = render_depth_frame([], CameraRig(3, 15), obstacles=wall).depth
    elif depth == "noise":
        depth = np.random.default_rng(0).integers(9000, size=(240, 424))
    frame = DepthFrame("", 0, np.full((240, 424), depth, np.uint16), 0.001, DEFAULT_RIG.intrinsics)
    with pytest.raises(InputError, match="no floor"):
        estimate_floor_plane([frame])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=9), st.floats(0, 1))
def test_nonzero_quantile_matches_numpy_without_zeros(values, quantile):
    (actual,) = compute_nonzero_quantile(np.array(values)[:, None], quantile)
    nonzero_values = [value for value in values if value] or [0]
    assert actual in [
        np.quantile(nonzero_values, quantile, method=method) for method in ("lower", "higher")
    ]


@pytest.mark.parametrize("name", ["queue", "corridor_a", "corridor_b", "overhead"])
def test_estimate_matches_reference_in_real_recording(real_data, name):
    directory = real_data / "depth" / name
    camera_info = load_real_camera_info(directory)
    expected = FloorPlane(np.array(camera_info["down_in_camera"]), camera_info["height_m"])
    floor = estimate_floor_plane(read_startup_frames(read_real_frames(directory)))
    assert is_same_plane(floor, expected)
