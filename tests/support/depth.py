"""Depth frames for tests: rendered ones with people at known positions, and real recordings."""

import json
from functools import cache

import numpy as np
from PIL import Image

from floorflow_common import protocol
from floorflow_edge.sources import read_file_frames
from floorflow_edge.sources.frame import DepthFrame, Intrinsics
from floorflow_sim.rendering import primitives
from floorflow_sim.rendering.people import generate_primitive_person
from floorflow_sim.rendering.ray_caster import CameraRig, render_solids
from floorflow_sim.rendering.sensor_noise import D435_NOISE_MODEL, apply_sensor_noise

DEFAULT_RIG = CameraRig(height=3.2, tilt=45, roll=4)
INTRINSICS_ARGUMENT = ",".join(map(str, DEFAULT_RIG.intrinsics))


@cache
def _generate_person_solids(index):
    """Generate the solids of a frame's person number `index`, at the origin."""
    return generate_primitive_person(np.random.default_rng(index + 1)).solids


def render_depth_frame(
    positions,
    rig=DEFAULT_RIG,
    seed=0,
    obstacles=primitives.EMPTY_SOLIDS,
    noise_model=D435_NOISE_MODEL,
):
    """Render a person at each (x, y). `seed` is the noise seed, and the frame number at 15 fps."""
    people = [
        primitives.transform_solids(_generate_person_solids(i), x, y, i)
        for i, (x, y) in enumerate(positions)
    ]
    buffer = render_solids(rig, np.vstack([obstacles, *people]))
    depth = apply_sensor_noise(rig, buffer, np.random.default_rng(seed), noise_model)
    return DepthFrame(str(seed), seed / 15, depth, 0.001, rig.intrinsics)


def save_pngs(directory, frames):
    """Create `directory`, save each frame in it as a 16-bit PNG, and return it."""
    directory.mkdir()
    for frame in frames:
        Image.fromarray(frame.depth).save(directory / f"{frame.name}.png")
    return directory


def pack_rectangle_mask(min_x, min_y, max_x, max_y):
    """Return the packed visibility mask of a rectangle, in meters in the camera's floor frame."""
    x, y = np.moveaxis(protocol.VIEW_CELL_CENTERS, -1, 0)
    return protocol.pack_visibility_mask((x > min_x) & (x < max_x) & (y > min_y) & (y < max_y))


def load_real_camera_info(directory):
    """Load the intrinsics and the reference pose of the recording in `directory`."""
    return json.loads((directory / "camera.json").read_text())


def read_real_frames(directory):
    """Return an iterator over the frames of the recording in `directory`."""
    intrinsics = Intrinsics(*load_real_camera_info(directory)["intrinsics"])
    return read_file_frames(directory / "frames", intrinsics)
