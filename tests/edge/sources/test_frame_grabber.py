"""The frame grabber: device selection, streaming, isolation, interpreters and hardware resets."""

import ast
import resource
import shutil
import signal
import subprocess
import sys
import time
import venv
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from floorflow_edge import memory_lock
from floorflow_edge.failures import CameraError, FailureCategory
from floorflow_edge.service import camera_worker
from floorflow_edge.service.camera_supervisor import MIN_RESET_INTERVAL_SECONDS, CameraSupervisor
from floorflow_edge.settings import CameraSettings, NodeSettings
from floorflow_edge.sources import frame_grabber, grabber_process, realsense
from floorflow_edge.sources.frame_grabber import GrabberError, select_device, stream_frames
from floorflow_sim.sensors.realsense_emulator import RealSenseEmulator, stream_still_frames
from support.commands import wait_until
from support.depth import DEFAULT_RIG

DEPTH = np.full(DEFAULT_RIG.resolution[::-1], 3000, np.uint16)
PYTHON_DIRECTORY = "python{}.{}".format(*sys.version_info)


def create_device(rs, **info):
    """Create a software device whose `camera_info` fields are `info`."""
    device = rs.software_device()
    for field, value in info.items():
        device.register_info(getattr(rs.camera_info, field), value)
    return device


def test_select_device_skips_camera_in_recovery_mode(rs):
    recovering = create_device(rs, firmware_update_id="0399")
    working = create_device(rs, serial_number="1")
    for serial in (None, "1"):
        assert select_device(rs, [recovering, working], serial) is working
    for devices, serial in (([recovering], None), ([recovering, working], "2")):
        with pytest.raises(GrabberError, match=r"0399\) is in recovery mode.*rs-fw-update"):
            select_device(rs, devices, serial)


def test_select_device_skips_camera_that_cannot_be_opened(rs):
    class DeviceList(list):
        def __getitem__(self, index):
            if index == 0:
                raise RuntimeError("failed to set power state")
            return super().__getitem__(index)

    working = create_device(rs, serial_number="1")
    assert select_device(rs, DeviceList([None, working]), "1") is working
    with pytest.raises(GrabberError, match=r"2 is not available.*power state"):
        select_device(rs, DeviceList([None, working]), "2")


@pytest.mark.parametrize(
    ("serials", "serial", "expected"),
    [
        ("", None, "only USB models work"),
        ("12", None, "several.*realsense:1 or realsense:2"),
        ("1", "3", "3 is not connected; set source to realsense:1"),
    ],
)
def test_select_device_names_remedy_when_nothing_matches(rs, serials, serial, expected):
    with pytest.raises(GrabberError, match=expected):
        select_device(rs, [create_device(rs, serial_number=number) for number in serials], serial)


@pytest.mark.parametrize(
    ("usb_type", "expected", "category"),
    [("3.2", r"set fps to one of \[15\]", "frames"), ("2.1", "USB 2", "usb_speed")],
)
def test_stream_rejects_unsupported_rate(rs, usb_type, expected, category):
    camera = RealSenseEmulator(DEFAULT_RIG)
    camera.device.register_info(rs.camera_info.usb_type_descriptor, usb_type)
    with pytest.raises(GrabberError, match=f"no depth mode at 30 fps.*{expected}") as raised:
        next(stream_frames(rs, camera.device, 30))
    assert raised.value.category == category


def test_stream_enables_emitter_opens_only_depth_and_reports_stall(rs, monkeypatch):
    monkeypatch.setattr(frame_grabber, "STALL_TIMEOUT_SECONDS", 0)
    camera = RealSenseEmulator(DEFAULT_RIG)
    infrared = rs.video_stream()
    infrared.type = rs.stream.infrared
    infrared.fmt = rs.format.y8
    infrared.width, infrared.height = 848, 480
    infrared.fps = 15
    infrared.uid = 2
    camera.sensor.add_video_stream(infrared)
    option_range = rs.option_range()
    option_range.min, option_range.max, option_range.step, option_range.default = 0, 2, 1, 0
    camera.sensor.add_option(rs.option.emitter_enabled, option_range)

    with pytest.raises(GrabberError, match="gives no frames") as raised:
        next(stream_frames(rs, camera.device, 15))
    assert raised.value.category == "stall"
    assert camera.sensor.get_option(rs.option.emitter_enabled) == 1
    (active_profile,) = camera.sensor.get_active_streams()
    assert active_profile.stream_type() == rs.stream.depth
    camera.sensor.stop()


def test_frame_buffer_returns_newest_frame_with_arrival_time(rs):
    camera = RealSenseEmulator(DEFAULT_RIG)
    buffer = frame_grabber.LatestFrameBuffer()
    camera.sensor.open(camera.profile)
    camera.sensor.start(buffer.put_frame)
    for frame_number in range(50):  # More than the SDK's 32 buffers.
        before_push = time.monotonic()
        camera.push_frame(DEPTH, frame_number)
    after_push = time.monotonic()
    camera.sensor.stop()
    frame, arrival_time = buffer.take_frame(0)
    assert frame.get_frame_number() == 49
    assert before_push <= arrival_time <= after_push
    assert buffer.take_frame(0) is None


@pytest.fixture
def live_stream(rs, tmp_path, monkeypatch):
    """A started stream of small frames, many of which would fit in the socket, and its grabber."""
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", DEPTH[:8, :8])
    other_processes = set(psutil.Process().children())
    with closing(stream_still_frames("a.npy", 90)) as frames:
        next(frames)
        (grabber,) = set(psutil.Process().children()) - other_processes
        yield frames, grabber


def test_slow_consumer_receives_no_backlog(live_stream):
    frames, _ = live_stream

    def has_skipped_frames():
        frame_number = int(next(frames).name)
        time.sleep(0.2)
        return int(next(frames).name) > frame_number + 5

    assert any(has_skipped_frames() for _ in range(10))


def test_grabber_keeps_frames_off_disk_and_exits_on_close(live_stream):
    frames, grabber = live_stream
    status = Path(f"/proc/{grabber.pid}/status").read_text()
    assert (int(status.split("VmLck:")[1].split()[0]) > 0) == memory_lock.can_lock_memory()
    assert grabber.rlimit(resource.RLIMIT_CORE) == (0, 0)
    assert int(Path(f"/proc/{grabber.pid}/coredump_filter").read_text(), 16) == 0
    assert not [mapping for mapping in grabber.memory_maps() if "numpy" in mapping.path]
    frames.close()
    assert not grabber.is_running()


@pytest.mark.usefixtures("rs")
def test_sdk_saves_no_usage_statistics_under_home(tmp_path):
    code = (
        f"import runpy; rs = runpy.run_path({frame_grabber.__file__!r})['load_sdk']('/absent'); "
        "rs.context()"  # The SDK saves them when a context is destroyed.
    )
    subprocess.run([sys.executable, "-c", code], env={"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("signal_number", "expected", "category"),
    [
        (signal.SIGSTOP, "did not respond", FailureCategory.STALL),
        (signal.SIGKILL, "terminated by signal 9", FailureCategory.FRAMES),
    ],
)
def test_hung_or_killed_grabber_is_reported_and_reaped(
    live_stream, monkeypatch, signal_number, expected, category
):
    frames, grabber = live_stream
    monkeypatch.setattr(grabber_process, "REPLY_TIMEOUT_SECONDS", 1)
    next(frames)
    grabber.send_signal(signal_number)
    with pytest.raises(CameraError, match=expected) as raised:
        list(frames)
    assert raised.value.category is category
    assert not grabber.is_running()


def test_grabber_imports_only_standard_library_and_sdk_with_python_3_10_syntax():
    tree = ast.parse(Path(frame_grabber.__file__).read_text(), feature_version=(3, 10))
    modules = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add("." * node.level + (node.module or ""))
    assert {name.split(".")[0] for name in modules} - sys.stdlib_module_names == {"pyrealsense2"}


def test_find_interpreter_prefers_variable_then_own_python_then_system(monkeypatch):
    monkeypatch.setenv("FLOORFLOW_REALSENSE_PYTHON", "/opt/python")
    monkeypatch.setattr(grabber_process, "find_spec", lambda name: object())
    assert grabber_process.find_interpreter() == "/opt/python"
    monkeypatch.delenv("FLOORFLOW_REALSENSE_PYTHON")
    assert grabber_process.find_interpreter() == sys.executable
    monkeypatch.setattr(grabber_process, "find_spec", lambda name: None)
    assert grabber_process.find_interpreter() == "/usr/bin/python3"


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    """The empty package directory of a new interpreter that runs the grabber."""
    venv.create(tmp_path / "venv", symlinks=True)
    monkeypatch.setenv("FLOORFLOW_REALSENSE_PYTHON", str(tmp_path / "venv/bin/python"))
    return tmp_path / "venv/lib" / PYTHON_DIRECTORY / "site-packages"


def write_bundled_sdk(prefix, python_directory, source):
    """Write `source` as the pyrealsense2 module that the node package bundles under `prefix`."""
    (prefix / "lib/realsense" / python_directory).mkdir(parents=True)
    (prefix / "lib/realsense" / python_directory / "pyrealsense2.py").write_text(source)


def test_grabber_prefers_bundled_sdk_and_disables_upload(site_packages, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("RS2_RUM_CLOUD_ENABLED", "1")
    (site_packages / "pyrealsense2.py").write_text("__version__ = 'installed'")
    source = "import os; __version__ = 'bundled-' + os.environ['RS2_RUM_CLOUD_ENABLED']"
    write_bundled_sdk(tmp_path, PYTHON_DIRECTORY, source)
    assert "version bundled-0," in realsense.probe_sdk()


@pytest.mark.parametrize(
    ("python_directory", "import_error", "expected"),
    [
        ("python3.10", "", "has no pyrealsense2 wheel.*path of python3.10$"),
        (PYTHON_DIRECTORY, "libusb-1.0.so.0: cannot open shared object", "install libusb-1.0-0"),
        (PYTHON_DIRECTORY, "version GLIBC_2.38 not found", "GLIBC_2.38.*built for this system"),
    ],
)
def test_probe_names_cause_when_sdk_does_not_load(
    site_packages, tmp_path, monkeypatch, python_directory, import_error, expected
):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    write_bundled_sdk(tmp_path, python_directory, f"raise ImportError({import_error!r})")
    with pytest.raises(CameraError, match=expected) as raised:
        realsense.probe_sdk()
    assert raised.value.category is FailureCategory.LIBRARY
    assert ("libusb" in str(raised.value)) == ("libusb" in import_error)


@pytest.mark.parametrize(
    ("interpreter", "expected"), [("/absent/python", "cannot be run"), ("false", "with status 1")]
)
def test_probe_names_unusable_interpreter(monkeypatch, interpreter, expected):
    monkeypatch.setenv("FLOORFLOW_REALSENSE_PYTHON", interpreter)
    with pytest.raises(CameraError, match=f"{expected}.*FLOORFLOW_REALSENSE_PYTHON"):
        realsense.probe_sdk()


@pytest.fixture
def read_sdk_calls(site_packages, tmp_path, monkeypatch):
    """Install the fake SDK. Return a function that lists its calls as (name, process ID)."""
    shutil.copy(Path(__file__).with_name("fake_pyrealsense2.py"), site_packages / "pyrealsense2.py")
    log_path = tmp_path / "sdk.log"
    log_path.touch()
    monkeypatch.setenv("FAKE_SDK_LOG", str(log_path))
    return lambda: [tuple(line.split()) for line in log_path.read_text().splitlines()]


def test_hung_grabber_dies_when_parent_is_killed(read_sdk_calls, monkeypatch):
    monkeypatch.setenv("FAKE_SDK_ERROR", "hang")
    code = (
        f"from {realsense.__name__} import stream_live_frames; next(stream_live_frames(None, 15))"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        try:
            ((_, process_id),) = wait_until(read_sdk_calls, "the grabber to open the sensor")
            grabber = psutil.Process(int(process_id))
        finally:
            parent.kill()
    with suppress(psutil.NoSuchProcess):
        try:
            wait_until(
                lambda: grabber.status() == psutil.STATUS_ZOMBIE,
                "the grabber to exit",
                timeout_seconds=60,
            )
        finally:
            grabber.kill()


def run_until_failure(supervisor, now):
    """Start the camera's process at the simulated time `now`, and wait for it to fail."""
    supervisor.collect_results(now, 1)
    assert supervisor.pipe
    wait_until(
        lambda: not supervisor.collect_results(now, 1) and supervisor.pipe is None,
        "the camera process to fail",
    )


def test_stalled_camera_is_reset_from_new_process_at_bounded_rate(
    read_sdk_calls, tmp_path, monkeypatch
):
    monkeypatch.setenv("FAKE_SDK_ERROR", "failed to set power state")
    # The fake camera never leaves the bus, so the camera process need not wait after a reset.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        f"if {camera_worker.__name__!r} in sys.orig_argv:\n"
        f"    import {realsense.__name__} as realsense\n"
        "    realsense.REENUMERATION_SECONDS = 0\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    camera = CameraSettings("a")
    supervisor = CameraSupervisor(camera, NodeSettings("", "", (camera,)), tmp_path)
    run_until_failure(supervisor, 0)
    assert (
        supervisor.failure_message is None
    )  # A node without --wait must not exit before the reset.
    run_until_failure(supervisor, 10)
    assert "gives no frames" in supervisor.failure_message
    run_until_failure(supervisor, 20 + MIN_RESET_INTERVAL_SECONDS)
    run_until_failure(supervisor, 30 + MIN_RESET_INTERVAL_SECONDS)
    names, process_ids = zip(*read_sdk_calls(), strict=True)
    assert names == ("open", "reset", "open", "open", "reset", "open")
    assert len(set(process_ids)) == len(names)


def test_busy_camera_is_not_reported_as_stalled(read_sdk_calls, monkeypatch):
    monkeypatch.setenv("FAKE_SDK_ERROR", "xioctl(VIDIOC_S_FMT) failed: Device or resource busy")
    with pytest.raises(CameraError, match="in use") as raised:
        next(realsense.stream_live_frames(None, 15))
    assert raised.value.category is FailureCategory.FRAMES
