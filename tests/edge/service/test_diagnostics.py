"""The doctor's device, watchdog and service checks, and the service's status record."""

import errno
import os
import threading

import pytest

from floorflow_common.watchdog import check_watchdog
from floorflow_edge.failures import FailureCategory
from floorflow_edge.service import diagnostics, service_status
from floorflow_edge.service.device_checks import check_service_status, check_usb_cameras
from floorflow_edge.service.service_status import (
    CameraStatus,
    ServiceStatus,
    StatusRecorder,
    load_service_status,
)
from floorflow_edge.service.usb_devices import UsbCamera, scan_usb_cameras
from floorflow_edge.settings import CameraSettings, NodeSettings
from support.commands import wait_until

WORKING_CAMERAS = {"a": CameraStatus("realsense", True, None)}
FAILING_CAMERAS = {
    "a": CameraStatus("realsense", False, "camera a: no RealSense camera is connected")
}
DENIED_CAMERA = UsbCamera("2-1", 5000, {"/dev/bus/usb/002/007": 0, "/dev/video0": errno.EPERM})


def test_usb_check_reports_usb2_and_unopenable_nodes(tmp_path):
    for port, product, speed in (
        ("1-1", "Intel(R) RealSense(TM) Depth Camera 435", 480),
        ("1-2", "Mouse", 12),
        ("2-1", "RealSense D455", 5000),
        ("3-1", "RealSense that is unplugged during the scan", ""),
    ):
        (tmp_path / port / f"{port}:1.0/video4linux/video{port[0]}").mkdir(parents=True)
        attributes = {"product": product, "speed": speed, "busnum": port[0], "devnum": 7}
        for name, value in attributes.items():
            (tmp_path / port / name).write_text(f"{value}\n")
    for node in ("bus/usb/001/007", "video1", "bus/usb/002/007"):
        (tmp_path / "dev" / node).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "dev" / node).touch()
    results = list(check_usb_cameras(scan_usb_cameras(tmp_path, tmp_path / "dev")))
    assert [result.status for result in results] == ["ok", "FAIL", "FAIL", "ok"]
    assert "video2 cannot be opened" in results[2].message


@pytest.mark.parametrize(
    ("is_running", "stop_time", "expected_status"),
    [(True, None, "FAIL"), (False, 995, "FAIL"), (False, 10, "warn"), (False, None, "warn")],
)
def test_service_check_fails_only_on_current_record(is_running, stop_time, expected_status):
    status = ServiceStatus("boot", [DENIED_CAMERA], FAILING_CAMERAS, stop_time)
    device, camera = check_service_status(
        status, [CameraSettings("a")], is_running=is_running, now=1000
    )
    assert device.status == camera.status == expected_status
    assert device.message.startswith("as the service")
    assert "/dev/video0" in device.message
    assert "DeviceAllow" in device.message
    assert camera.message.endswith(FAILING_CAMERAS["a"].failure)


def test_service_check_ignores_camera_whose_source_changed():
    status = ServiceStatus("boot", [], FAILING_CAMERAS)
    cameras = [CameraSettings("a", "realsense:1")]
    assert not list(check_service_status(status, cameras, is_running=True, now=0))


def test_status_is_ignored_when_from_earlier_boot_or_truncated(tmp_path):
    StatusRecorder(tmp_path, "first", list).update_status(FAILING_CAMERAS, 0)
    assert load_service_status(tmp_path, "first").cameras == FAILING_CAMERAS
    assert load_service_status(tmp_path, "second") is None
    os.truncate(tmp_path / service_status.FILE_NAME, 20)
    assert load_service_status(tmp_path, "first") is None


def test_recorder_writes_only_on_change(tmp_path):
    recorder = StatusRecorder(tmp_path, "boot", list)
    recorder.update_status(WORKING_CAMERAS, 0)
    (tmp_path / service_status.FILE_NAME).unlink()
    recorder.update_status(dict(WORKING_CAMERAS), 100)
    assert not list(tmp_path.iterdir())
    recorder.update_status(FAILING_CAMERAS, 101)
    assert load_service_status(tmp_path, "boot").cameras == FAILING_CAMERAS


def test_recorder_drops_outdated_record_and_retries_when_disk_is_full(tmp_path):
    recorder = StatusRecorder(tmp_path, "boot", list)
    recorder.update_status(WORKING_CAMERAS, 0)
    (tmp_path / service_status.FILE_NAME).with_suffix(".tmp").symlink_to("/dev/full")
    for now in (1, 2):
        recorder.update_status(FAILING_CAMERAS, now)
        assert not list(tmp_path.iterdir())
    recorder.update_status(FAILING_CAMERAS, 1 + service_status.RETRY_INTERVAL_SECONDS)
    assert load_service_status(tmp_path, "boot").cameras == FAILING_CAMERAS


def test_recorder_continues_while_device_scan_blocks(tmp_path):
    unblocked = threading.Event()

    def scan_devices():
        unblocked.wait(60)
        return [DENIED_CAMERA]

    recorder = StatusRecorder(tmp_path, "boot", scan_devices)

    def record_and_load_status():
        recorder.update_status(FAILING_CAMERAS, 0)
        return load_service_status(tmp_path, "boot")

    assert record_and_load_status() == ServiceStatus("boot", [], FAILING_CAMERAS)
    unblocked.set()
    usb_cameras = wait_until(
        lambda: record_and_load_status().usb_cameras, "the device scan's result"
    )
    assert usb_cameras == [DENIED_CAMERA]


@pytest.mark.parametrize(
    ("has_device", "state", "expected_status", "expected_text"),
    [
        (False, None, "warn", "modprobe"),
        (True, "inactive", "warn", "RuntimeWatchdogSec"),
        (True, "active", "ok", "(iTCO_wdt) is active"),
        (True, None, "ok", "does not report"),
    ],
)
def test_watchdog_check_reports_state_without_opening_device(
    tmp_path, has_device, state, expected_status, expected_text
):
    if has_device:
        os.mknod(tmp_path / "watchdog", 0o140600)  # A socket node, which open(2) always refuses.
    if state:
        (tmp_path / "identity").write_text("iTCO_wdt\n")
        (tmp_path / "state").write_text(f"{state}\n")
    result = check_watchdog(tmp_path / "watchdog", tmp_path)
    assert result.status == expected_status
    assert expected_text in result.message


def test_doctor_has_check_for_every_failure_category():
    assert set(diagnostics.CHECK_BY_CATEGORY) == set(FailureCategory)


def test_doctor_classifies_failure_by_category_not_by_text(tmp_path):
    camera = CameraSettings("a", "the model shop")
    *_, result = diagnostics.run_diagnostics(NodeSettings("", "", (camera,)), tmp_path)
    assert "the model shop does not exist" in result.message
    assert result.check_name == "frames"
