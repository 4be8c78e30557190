"""Fills the kernel and bytecode caches at installation, by processing synthetic depth frames.

Run it as `python -m floorflow_edge.service.precompile`. It opens no camera, and writes only to the
caches.
"""

import importlib

import numpy as np

from floorflow_edge.sources.frame import DepthFrame, Intrinsics
from floorflow_edge.vision.detection.detector import BUNDLED_MODEL_PATHS, PersonDetector
from floorflow_edge.vision.floor.estimation import resolve_floor_plane
from floorflow_edge.vision.floor.plane import FloorPlane
from floorflow_edge.vision.monitoring.tamper_detector import TamperDetector

SERVICE_MODULES = "..cli", ".main_loop", ".frame_processing"
FRAME_SHAPE = 240, 424
INTRINSICS = Intrinsics(215.0, 215.0, 212.0, 120.0)
FLOOR = FloorPlane.from_mount(height=3.0, tilt=60.0)
FRAME_COUNT = 8  # At 1 Hz, enough for the tamper detector's rotation test.


def generate_frames() -> list[DepthFrame]:
    """Return frames of FLOOR with a person-sized object in the center."""
    v, u = np.indices(FRAME_SHAPE)
    rays = np.stack([u, v, np.ones_like(u)], axis=-1) @ INTRINSICS.inverse_matrix.T
    heights = 1.7 * (np.hypot(u - INTRINSICS.cx, v - INTRINSICS.cy) < 25)
    millimeters = 1000 * (FLOOR.camera_height - heights) / (rays @ FLOOR.down_vector)
    noise = np.random.default_rng(0).normal(0, 3, (FRAME_COUNT, *FRAME_SHAPE))
    return [
        DepthFrame("", float(index), depth, 0.001, INTRINSICS)
        for index, depth in enumerate((millimeters + noise).astype(np.uint16))
    ]


def precompile_node() -> None:
    """Run floor estimation, each bundled detector and tamper detection."""
    frames = generate_frames()
    floor = resolve_floor_plane(frames, None)
    for model in BUNDLED_MODEL_PATHS:
        detector = PersonDetector(model)
        observations = [(frame, detector.detect_people(frame, floor)) for frame in frames]
    tamper_detector = TamperDetector(floor, observations)
    for observation in observations:
        tamper_detector.check_frame(*observation)


if __name__ == "__main__":
    for name in SERVICE_MODULES:
        importlib.import_module(name, __package__)
    precompile_node()
