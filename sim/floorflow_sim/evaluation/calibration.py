"""A calibration walk at the simulated checkpoint, delivered through the hub's pipeline."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from floorflow_common import protocol
from floorflow_hub.analytics.calibration.trajectories import CameraTrajectories
from floorflow_hub.application import open_pipeline
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.settings import SiteCameraSettings, SiteNodeSettings, SiteSettings
from floorflow_hub.service.calibration_job import CalibrationRecording
from floorflow_sim.harness.simulated_clock import SimulatedClock
from floorflow_sim.rendering.ray_caster import CameraRig
from floorflow_sim.scenarios.checkpoint import CAMERA_RIGS
from floorflow_sim.scenarios.social_force import SimulatedTracks
from floorflow_sim.sensors.ideal_detector import (
    compute_rig_visibility_mask,
    simulate_frame_detections,
)

ORIGIN_TIMESTAMP = 1_800_000_000  # Scenario time 0, in UTC seconds.
MAX_CLOCK_OFFSET_SECONDS = 5.0
MAX_LATENCY_SECONDS = 0.01  # One way.
ANCHOR_CAMERAS = ("south-4", "north-1")  # The installer measures their x and y.


def build_uncalibrated_cameras() -> dict[str, SiteCameraSettings]:
    """Build the checkpoint's camera settings before calibration: only anchors have a position."""
    anchors = {
        name: SiteCameraSettings("c", CAMERA_RIGS[name].x, CAMERA_RIGS[name].y)
        for name in ANCHOR_CAMERAS
    }
    return {f"{name}/c": anchors.get(name, SiteCameraSettings("c")) for name in CAMERA_RIGS}


def simulate_calibration_walk(
    tracks: SimulatedTracks,
    time_range: tuple[int, int],
    seed: int,
    rigs: Mapping[str, CameraRig] = CAMERA_RIGS,
    fps: int = 15,
) -> dict[str, CameraTrajectories]:
    """Return the trajectories that the hub records from each camera over `time_range`.

    Each node has a random clock offset, link latency and exposure phase.
    """
    rng = np.random.default_rng(seed)
    now = ORIGIN_TIMESTAMP + time_range[1] + 1.0
    settings = SiteSettings(
        node=tuple(
            SiteNodeSettings(name, f"{i:064}", (SiteCameraSettings("c"),))
            for i, name in enumerate(rigs)
        )
    )
    with (
        TemporaryDirectory() as directory,
        open_pipeline(
            settings, Path(directory), "simulated centroids", SimulatedClock(now)
        ) as pipeline,
    ):
        recording = CalibrationRecording(0)
        pipeline.set_calibration_sink(recording)
        for name, rig in rigs.items():
            times = np.arange(time_range[0] + rng.random() / fps, time_range[1], 1 / fps)
            clock_offset = rng.uniform(0, MAX_CLOCK_OFFSET_SECONDS)
            frames = [
                protocol.DetectionFrame(
                    i,
                    float(ORIGIN_TIMESTAMP + times[i] + clock_offset),
                    protocol.pack_positions(positions),
                )
                for i, positions in enumerate(simulate_frame_detections(rig, tracks, times, rng))
            ]
            latency_to_node, latency_to_hub = rng.uniform(0, MAX_LATENCY_SECONDS, 2).tolist()
            packed_mask = protocol.pack_visibility_mask(compute_rig_visibility_mask(rig))
            send_time = now - latency_to_hub + clock_offset  # On the node's clock.
            delivery = protocol.Delivery(
                ticket=1,
                boot="boot",
                sent=send_time,
                echo=protocol.ClockEcho(now - latency_to_hub - latency_to_node, send_time),
                batches=[protocol.FrameBatch("boot", "c", packed_mask, None, frames)],
            )
            pipeline.handle_delivery(name, protocol.encode_message(delivery))
    return recording.build_trajectories()


def compute_max_pose_errors(poses: Mapping[str, Pose]) -> tuple[float, float]:
    """Return the maximum position error in meters and heading error in degrees of `poses`."""
    pairs = [(pose, CAMERA_RIGS[name.partition("/")[0]]) for name, pose in poses.items()]
    return (
        max(float(np.hypot(pose.x - rig.x, pose.y - rig.y)) for pose, rig in pairs),
        max(abs((pose.heading - rig.heading + 180) % 360 - 180) for pose, rig in pairs),
    )
