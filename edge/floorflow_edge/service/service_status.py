"""The service's record of its devices and cameras, which the doctor reports.

systemd's sandbox can deny the service a device that the doctor, outside it, can open.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from .usb_devices import UsbCamera

FILE_NAME = "service-status.json"
SCAN_INTERVAL_SECONDS = 10.0
RETRY_INTERVAL_SECONDS = 10.0


class CameraStatus(msgspec.Struct, frozen=True):
    """The state of one configured camera."""

    source: str
    has_frames: bool
    failure: str | None


class ServiceStatus(msgspec.Struct, frozen=True):
    """The content of the status file."""

    boot_id: str
    usb_cameras: list[UsbCamera]
    cameras: dict[str, CameraStatus]
    stop_time: float | None = None  # Monotonic seconds; set only by a clean stop.


def load_service_status(data_directory: Path, boot_id: str) -> ServiceStatus | None:
    """Return the record, or None if it is missing, unreadable or from another boot."""
    try:
        status = msgspec.json.decode((data_directory / FILE_NAME).read_bytes(), type=ServiceStatus)
    except OSError, ValueError:
        return None
    return status if status.boot_id == boot_id else None


class StatusRecorder:
    """Writes the record when it changes. `scan_devices` runs in a thread, since it can block."""

    def __init__(
        self, data_directory: Path, boot_id: str, scan_devices: Callable[[], list[UsbCamera]]
    ) -> None:
        self._path = data_directory / FILE_NAME
        self._boot_id = boot_id
        self._scan_devices = scan_devices
        self._usb_cameras: list[UsbCamera] = []
        self._scan_thread: threading.Thread | None = None
        self._next_scan_time = -math.inf
        self._next_write_time = -math.inf
        self._saved_status: ServiceStatus | None = None

    def update_status(self, cameras: dict[str, CameraStatus], now: float) -> None:
        """Start a device scan if one is due, and write the record if it has changed."""
        is_scanning = self._scan_thread is not None and self._scan_thread.is_alive()
        if now >= self._next_scan_time and not is_scanning:
            self._next_scan_time = now + SCAN_INTERVAL_SECONDS
            self._scan_thread = threading.Thread(target=self._run_scan, daemon=True)
            self._scan_thread.start()
        status = ServiceStatus(self._boot_id, self._usb_cameras, cameras)
        if status != self._saved_status and now >= self._next_write_time:
            self._write_status(status, now)

    def record_stop(self, now: float) -> None:
        """Add the stop time to the last record, so that the doctor knows how recent it is."""
        if self._saved_status:
            self._write_status(msgspec.structs.replace(self._saved_status, stop_time=now), now)

    def _run_scan(self) -> None:
        self._usb_cameras = self._scan_devices()

    def _write_status(self, status: ServiceStatus, now: float) -> None:
        """Replace the file atomically. On failure, delete it and schedule a retry."""
        # There is no fsync, since the record is ignored after a reboot.
        temporary_path = self._path.with_suffix(".tmp")
        try:
            temporary_path.write_bytes(msgspec.json.encode(status))
            temporary_path.replace(self._path)
        except OSError, UnicodeError:
            self._saved_status = None
            self._next_write_time = now + RETRY_INTERVAL_SECONDS
            for path in (temporary_path, self._path):  # An outdated record would mislead.
                with suppress(OSError):
                    path.unlink()
        else:
            self._saved_status = status
