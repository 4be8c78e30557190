"""The checks of `floorflow-edge doctor`. Each camera runs in its own process, as in the service."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from floorflow_common import keys, protocol
from floorflow_common.diagnostics import CheckResult, check_data_directory, make_check_result
from floorflow_common.errors import InputError
from floorflow_common.filesystem import is_directory_locked
from floorflow_common.system import is_clock_synchronized
from floorflow_common.watchdog import check_watchdog
from floorflow_edge.failures import FailureCategory
from floorflow_edge.memory_lock import describe_swap_risk
from floorflow_edge.settings import CameraSettings, NodeSettings
from floorflow_edge.sources.realsense import RECORDING_SUFFIXES, probe_sdk

from .camera_messages import FrameResult
from .camera_supervisor import CameraSupervisor
from .connection import send_single_request
from .device_checks import check_service_status, check_usb_cameras
from .main_loop import NodeClock
from .service_status import load_service_status
from .spool import MIN_FREE_BYTES
from .uplink import ACK_TIMEOUT_SECONDS, HANDSHAKE_FAILURE_MESSAGES
from .usb_devices import scan_usb_cameras

MEASUREMENT_SECONDS = 4.0  # The frame rate is measured over this time, after the startup frames.
MIN_FRAME_RATE_RATIO = 0.8
MAX_CLOCK_OFFSET_SECONDS = 1.0
MIN_VISIBLE_SQUARE_METERS = 1.5
CHECK_BY_CATEGORY = {
    FailureCategory.FLOOR: "floor",
    FailureCategory.FRAMES: "frames",
    FailureCategory.LIBRARY: "library",
    FailureCategory.MODEL: "provider",
    FailureCategory.STALL: "frames",
    FailureCategory.USB_SPEED: "USB speed",
}


def run_diagnostics(settings: NodeSettings, config_directory: Path) -> Iterator[CheckResult]:
    """Yield the result of every check. Cameras are opened only if the service is not running."""
    data_directory = config_directory / settings.data
    is_running = os.access(data_directory, os.R_OK) and is_directory_locked(data_directory)
    status = load_service_status(data_directory, NodeClock().boot_id)
    service_results = check_service_status(
        status, settings.camera, is_running=is_running, now=time.monotonic()
    )
    yield from check_data_directory(data_directory, MIN_FREE_BYTES)
    yield check_watchdog()
    if os.access(data_directory / "secret.key", os.R_OK):
        yield from _check_hub_connection(settings, keys.load_secret_key(data_directory))
    else:
        yield CheckResult("link", "FAIL", "this node has no key that can be read; enrol it")
    is_live = any(camera.is_live for camera in settings.camera)
    if is_live or any(camera.source.endswith(RECORDING_SUFFIXES) for camera in settings.camera):
        yield _check_realsense_sdk()
    if is_live:
        yield make_check_result("swap", describe_swap_risk(), "frames cannot reach it")
        yield from check_usb_cameras(scan_usb_cameras())
    yield from service_results
    if is_running:
        yield CheckResult("frames", "warn", "the running node has the cameras; stop it to try them")
        return
    for camera in settings.camera:
        yield from _check_camera(camera, settings, config_directory)


def _check_realsense_sdk() -> CheckResult:
    """Check that the RealSense SDK loads in a frame grabber."""
    try:
        return CheckResult("library", "ok", f"the RealSense library loads: {probe_sdk()}")
    except InputError as error:
        return CheckResult("library", "FAIL", str(error))


def _check_hub_connection(settings: NodeSettings, secret_key: str) -> Iterator[CheckResult]:
    """Send an empty delivery, and check authentication, camera placement and the clock offset."""
    subject = f"the hub at {settings.hub}"
    delivery = protocol.Delivery(ticket=0, boot="doctor", sent=0, echo=None, batches=[])
    response = send_single_request(
        settings.hub, settings.hub_key, secret_key, delivery, 2 * ACK_TIMEOUT_SECONDS
    )
    if not isinstance(response, bytes):
        cause = (
            HANDSHAKE_FAILURE_MESSAGES[response]
            if response
            else "does not answer; check `hub`, the network, and that the hub is running"
        )
        yield CheckResult("link", "FAIL", f"{subject} {cause}")
        return
    try:
        receipt = protocol.decode_message(response, protocol.Receipt)
    except protocol.ProtocolError as error:
        receipt = protocol.Receipt(hub_time=time.time(), refusal=str(error))
    yield make_check_result("link", receipt.refusal, f"{subject} knows this node")
    for name in (camera.name for camera in settings.camera if camera.name not in receipt.masks):
        yield CheckResult(
            "link", "warn", f"camera {name} counts nothing yet; place it in the dashboard"
        )
    offset_seconds = abs(time.time() - receipt.hub_time)
    problem = None
    if offset_seconds > MAX_CLOCK_OFFSET_SECONDS or not is_clock_synchronized():
        state = (
            f"is {offset_seconds:,.0f} s from the hub's"
            if offset_seconds > MAX_CLOCK_OFFSET_SECONDS
            else "is not synchronised"
        )
        problem = (
            f"it {state}, which loses frames only from a boot that never reaches the hub; "
            "let it take its time from the hub"
        )
    yield make_check_result(
        "clock", problem, "it is synchronised, and agrees with the hub", is_fatal=False
    )


def _check_camera(
    camera: CameraSettings, settings: NodeSettings, config_directory: Path
) -> Iterator[CheckResult]:
    """Run `camera` briefly, and check its frame rate, visible area, provider and throughput."""
    supervisor = CameraSupervisor(camera, settings, config_directory, allow_reset=False)
    subject = f"camera {camera.name}"
    results: list[FrameResult] = []
    steady_results: list[FrameResult] = []  # Those at the camera's full rate, after startup.
    try:
        while not (
            supervisor.failure_message
            or supervisor.is_finished
            or _compute_duration(steady_results) >= MEASUREMENT_SECONDS
        ):
            time.sleep(0.05)
            results += supervisor.collect_results(time.monotonic(), max_count=1000)
            if supervisor.startup_info:
                steady_results = results[supervisor.startup_info.startup_frame_count + 1 :]
    finally:
        supervisor.stop()
    if supervisor.failure_message or not (startup_info := supervisor.startup_info):
        failure = supervisor.failure_message or f"{subject} gives no frames; check its source"
        yield CheckResult(CHECK_BY_CATEGORY[supervisor.failure_category], "FAIL", failure)
        return

    if len(steady_results) > 1:
        fps = (len(steady_results) - 1) / _compute_duration(steady_results)
        is_slow = fps < MIN_FRAME_RATE_RATIO * camera.fps and camera.is_live
        message = f"{subject} gives {fps:.1f} a second"
        problem = f"{message}, not {camera.fps}; check its cable, or lower `fps`"
        yield make_check_result("frames", problem if is_slow else None, message)
    area = protocol.compute_visible_area(results[-1].visibility_mask)
    problem = (
        f"{subject} {protocol.FAULT_MESSAGES[fault]}"
        if (fault := results[-1].fault)
        else f"{subject} sees only {area:.1f} m² of floor; aim it, or mount it higher"
    )
    yield make_check_result(
        "floor",
        problem if area < MIN_VISIBLE_SQUARE_METERS else None,
        f"{subject} is {startup_info.mount_description}, and sees {area:.1f} m²",
    )
    problem = f"{settings.provider} cannot run the model; install its libraries, or choose cpu"
    yield make_check_result(
        "provider",
        problem if startup_info.provider != settings.provider else None,
        f"the model runs on {startup_info.provider}",
    )
    max_fps = 1 / startup_info.seconds_per_frame
    message = f"this board finds the people in {max_fps:,.0f} of {subject}'s frames a second"
    yield make_check_result(
        "speed", f"{message}; set `fps` under that" if max_fps < camera.fps else None, message
    )


def _compute_duration(results: list[FrameResult]) -> float:
    """Return the seconds from the first result to the last, or 0 if there are none."""
    return results[-1].time - results[0].time if results else 0
