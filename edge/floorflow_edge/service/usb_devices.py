"""The RealSense cameras that the kernel lists, and whether this process can open them.

The SDK cannot supply this: it omits a camera that it may not open.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

SYSFS_USB_DIRECTORY = Path("/sys/bus/usb/devices")
DEVICE_DIRECTORY = Path("/dev")


class UsbCamera(msgspec.Struct, frozen=True):
    """A RealSense device as sysfs lists it."""

    port: str
    speed_mbps: float
    open_errors: dict[str, int]  # The errno from opening each device node, or 0 on success.

    def find_open_error(self) -> tuple[str, int] | None:
        """Return the path and errno of the first device node that could not be opened."""
        return next(((path, code) for path, code in self.open_errors.items() if code), None)


def scan_usb_cameras(
    usb_directory: Path = SYSFS_USB_DIRECTORY, device_directory: Path = DEVICE_DIRECTORY
) -> list[UsbCamera]:
    """Open and close each camera's device nodes. This blocks while the kernel resets a device."""
    cameras = []
    for product in sorted(usb_directory.glob("*/product")):
        with suppress(OSError, ValueError):  # The device was unplugged during the scan.
            if "RealSense" in product.read_text(errors="replace"):
                cameras.append(_read_camera(product.parent, device_directory))
    return cameras


def _read_camera(port: Path, device_directory: Path) -> UsbCamera:
    """Read the device whose sysfs directory is `port`, and probe its USB and video nodes."""
    bus_number, device_number = (int((port / name).read_text()) for name in ("busnum", "devnum"))
    paths = [device_directory / f"bus/usb/{bus_number:03}/{device_number:03}"]
    paths += [device_directory / video.name for video in sorted(port.glob("*/video4linux/*"))]
    open_errors = {str(path): _probe_device_node(path) for path in paths}
    return UsbCamera(port.name, float((port / "speed").read_text()), open_errors)


def _probe_device_node(path: Path) -> int:
    """Return the errno from opening `path`, or 0. Opening a video node starts no stream."""
    try:
        os.close(os.open(path, os.O_RDWR | os.O_NONBLOCK))
    except OSError as error:
        return error.errno or -1
    return 0
