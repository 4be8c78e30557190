"""The `doctor` checks of USB cameras, from a direct scan and from the service's status file."""

import errno
import os
from collections.abc import Iterator, Sequence

from floorflow_common import protocol
from floorflow_common.diagnostics import CheckResult, make_check_result
from floorflow_edge.settings import CameraSettings

from .service_status import ServiceStatus
from .usb_devices import UsbCamera

MIN_USB3_SPEED_MBPS = 5000
# The packaged command stops the service immediately before it runs the doctor.
MAX_STOP_AGE_SECONDS = 120.0


def check_usb_cameras(usb_cameras: Sequence[UsbCamera]) -> Iterator[CheckResult]:
    """Check that each camera can be opened, and is connected at USB 3 speed."""
    for camera in usb_cameras:
        name = f"the camera on port {camera.port}"
        yield make_check_result("permissions", format_open_error(camera), f"{name} can be opened")
        problem = (
            f"{name} {protocol.SLOW_USB_MESSAGE}"
            if camera.speed_mbps < MIN_USB3_SPEED_MBPS
            else None
        )
        yield make_check_result(
            "USB speed", problem, f"{name} is at {camera.speed_mbps:.0f} Mbit/s"
        )


def check_service_status(
    status: ServiceStatus | None, cameras: Sequence[CameraSettings], *, is_running: bool, now: float
) -> Iterator[CheckResult]:
    """Report the service's record. Its problems are only warnings unless the record is current."""
    if status is None:
        if is_running:
            yield CheckResult("service", "warn", "it has recorded no status; check the disk")
        return
    is_current = is_running or (
        status.stop_time is not None and now - status.stop_time <= MAX_STOP_AGE_SECONDS
    )
    prefix = "as the service sees it" if is_current else "as the service last saw it"

    def build_result(problem: str | None, success: str) -> CheckResult:
        """Build a `service` result whose message starts with `prefix`."""
        problem = f"{prefix}, {problem}" if problem else None
        return make_check_result("service", problem, f"{prefix}, {success}", is_fatal=is_current)

    for device in status.usb_cameras:
        success = f"the camera on port {device.port} can be opened"
        yield build_result(format_open_error(device), success)
    for camera in cameras:
        camera_status = status.cameras.get(camera.name)
        if camera_status and camera_status.source == camera.source:
            state = "gives frames" if camera_status.has_frames else "is starting"
            yield build_result(camera_status.failure, f"camera {camera.name} {state}")


def format_open_error(camera: UsbCamera) -> str | None:
    """Describe the first device node that failed to open, with a remedy, or return None."""
    if not (open_error := camera.find_open_error()):
        return None
    path, code = open_error
    if code == errno.EPERM:  # From the device cgroup. File permissions give EACCES.
        remedy = (
            "systemd's DeviceAllow denies it, so run modprobe videodev and restart floorflow-node"
        )
    elif code == errno.EACCES:
        remedy = "install the udev rules and plug it in again"
    else:
        remedy = "plug it in again"
    return f"{path} cannot be opened ({os.strerror(code)}); {remedy}"
