"""The pipeline of a camera process: floor estimation, person detection and tamper detection."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median_low

from floorflow_common import protocol
from floorflow_common.array_types import Float64Array
from floorflow_common.errors import InputError
from floorflow_common.system import trim_heap
from floorflow_edge.memory_lock import lock_memory, unlock_memory
from floorflow_edge.settings import CameraSettings, NodeSettings
from floorflow_edge.sources import stream_camera_frames
from floorflow_edge.sources.frame import DepthFrame
from floorflow_edge.vision.detection.detector import PersonDetector
from floorflow_edge.vision.floor.estimation import (
    FloorReestimator,
    read_startup_frames,
    resolve_floor_plane,
)
from floorflow_edge.vision.monitoring.tamper_detector import TamperDetector

from .camera_messages import CameraStartupInfo, FrameResult

STARTUP_FRAME_INTERVAL_SECONDS = 0.3
AIMING_WINDOW_SECONDS = 0.6  # While aiming, each visibility mask comes from this span of frames.


def process_camera_frames(
    camera: CameraSettings,
    settings: NodeSettings,
    config_directory: Path,
    poll_aiming: Callable[[], bool],
    *,
    reset_first: bool = False,
) -> Iterator[CameraStartupInfo | FrameResult]:
    """Yield a `CameraStartupInfo`, and then a `FrameResult` per frame until the source ends.

    Startup is repeated after aiming, and when a better floor plane is found. While `poll_aiming`
    returns True, one result without positions is yielded per AIMING_WINDOW_SECONDS.
    """
    detector = PersonDetector(settings.model, settings.provider, config_directory, settings.threads)
    frames = stream_camera_frames(camera, config_directory, reset_first=reset_first)
    reestimator = None
    while True:
        while poll_aiming() and (
            startup_frames := read_startup_frames(
                frames, STARTUP_FRAME_INTERVAL_SECONDS, AIMING_WINDOW_SECONDS
            )
        ):
            reestimator = None
            yield _build_aiming_result(startup_frames, camera, detector)
        startup_frames = read_startup_frames(frames, STARTUP_FRAME_INTERVAL_SECONDS)
        if not startup_frames:
            return
        if reestimator is None:
            reestimator = FloorReestimator(resolve_floor_plane(startup_frames, camera.mount))
        floor = reestimator.floor
        observations = []
        detection_seconds = []
        for frame in startup_frames:
            start_time = time.perf_counter()
            observations.append((frame, detector.detect_people(frame, floor)))
            detection_seconds.append(time.perf_counter() - start_time)
        tamper_detector = TamperDetector(floor, observations)
        yield CameraStartupInfo(
            mount_description=str(floor),
            provider=detector.model.provider,
            has_slow_usb=startup_frames[0].slow_usb,
            startup_frame_count=len(startup_frames),
            seconds_per_frame=median_low(detection_seconds),
        )
        yield from (_build_result(tamper_detector, *observation) for observation in observations)
        del startup_frames, observations
        release_startup_memory()
        for frame in frames:
            yield _build_result(tamper_detector, frame, detector.detect_people(frame, floor))
            if poll_aiming() or (tamper_detector.is_stable and reestimator.update_estimate(frame)):
                break


def release_startup_memory() -> None:
    """Return the free heap pages that held the startup frames to the operating system."""
    unlock_memory()  # Locked pages cannot be released.
    trim_heap()
    lock_memory()


def _build_aiming_result(
    frames: list[DepthFrame], camera: CameraSettings, detector: PersonDetector
) -> FrameResult:
    """Return the visibility mask for the camera's current pose, which is empty without a floor.

    Positions are omitted, since the privacy masks are invalid once the camera has moved.
    """
    try:
        floor = resolve_floor_plane(frames, camera.mount)
    except InputError:
        return FrameResult(frames[-1].time, protocol.EMPTY_VISIBILITY_MASK, "aiming", b"")
    observations = [(frame, detector.detect_people(frame, floor)) for frame in frames]
    result = _build_result(TamperDetector(floor, observations), *observations[-1])
    return result._replace(fault="aiming", packed_positions=b"")


def _build_result(
    tamper_detector: TamperDetector, frame: DepthFrame, detections: Float64Array
) -> FrameResult:
    """Check `frame` for faults and pack `detections`, which are dropped if no floor is visible."""
    mask, fault = tamper_detector.check_frame(frame, detections)
    detections = detections[: protocol.MAX_POINTS_PER_FRAME]
    # Sorted by x, since the detector's order by score would leak information on body shapes.
    positions = detections[detections[:, 0].argsort(), :2]
    packed_positions = protocol.pack_positions(positions) if mask.any() else b""
    return FrameResult(frame.time, protocol.pack_visibility_mask(mask), fault, packed_positions)
