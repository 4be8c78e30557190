"""The frame grabber: the only process that loads the RealSense SDK. It opens only depth streams.

It runs as a script, under Python 3.10 on a Jetson, so it imports only the standard library and
pyrealsense2. Standard input is a Unix socket to the parent (`grabber_process.py`). Each message
is a JSON header and a binary payload. The parent sends one request, whose `command` is:

    probe    reply `done`, with the versions of Python and the SDK
    reset    power-cycle the camera `serial`, and reply `done`
    stream   reply to each further message with the newest `frame` of the camera `serial`
    play     send every `frame` of the recording `path`, then `done`

Any command can reply `error`, with a `category` (a `FailureCategory` value) and a `message`.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import resource
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

PREFERRED_WIDTH = 848  # The D400 series is most accurate at this width.
STALL_TIMEOUT_SECONDS = 5.0
PLAYBACK_POLL_MILLISECONDS = 100
MESSAGE_PREFIX = struct.Struct("=II")  # The sizes of the header and the payload, in bytes.

PR_SET_PDEATHSIG = 1
MCL_CURRENT_FUTURE_ONFAULT = 1 | 2 | 4

Header = dict[str, Any]
Message = tuple[Header, bytes | memoryview]
# Returns the attached devices, given the SDK, the request and the request's payload.
DeviceQuery = Callable[[Any, Header, bytes], Any]


class GrabberError(Exception):
    """A failure that is reported to the parent as an `error` message."""

    def __init__(self, category: str, message: str) -> None:
        super().__init__(message)
        self.category = category


def send_message(channel: socket.socket, header: Header, payload: bytes | memoryview = b"") -> None:
    """Send MESSAGE_PREFIX, `header` as JSON, and `payload`."""
    encoded = json.dumps(header).encode()
    channel.sendall(MESSAGE_PREFIX.pack(len(encoded), len(payload)) + encoded)
    if payload:
        channel.sendall(payload)


def receive_message(channel: socket.socket) -> tuple[Header, bytes]:
    """Block until a whole message arrives. Raise EOFError if the parent has closed `channel`."""

    def receive_bytes(size: int) -> bytes:
        """Read exactly `size` bytes."""
        data = b""
        while len(data) < size:
            if not (chunk := channel.recv(size - len(data))):
                raise EOFError
            data += chunk
        return data

    header_size, payload_size = MESSAGE_PREFIX.unpack(receive_bytes(MESSAGE_PREFIX.size))
    return json.loads(receive_bytes(header_size)), receive_bytes(payload_size)


def bind_to_parent(channel: socket.socket) -> None:
    """Have the kernel kill this process when the parent exits, even while the SDK is hung."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    poller = select.poll()
    poller.register(channel, select.POLLHUP)
    if poller.poll(0):  # The parent exited before the prctl call.
        raise EOFError


def disable_core_dumps() -> None:
    """Keep this process's memory, which holds depth frames, out of any core dump."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The kernel ignores RLIMIT_CORE when core_pattern is a pipe, as it is on Ubuntu.
    with suppress(OSError):  # A kernel built without core dumps has no such file.
        Path("/proc/self/coredump_filter").write_text("0")


def lock_memory() -> None:
    """Lock this process's pages, so that depth frames are not swapped to disk."""
    if ctypes.CDLL(None, use_errno=True).mlockall(MCL_CURRENT_FUTURE_ONFAULT):
        raise GrabberError(
            "frames",
            f"the frame grabber cannot lock its memory ({os.strerror(ctypes.get_errno())}); "
            "set ulimit -l unlimited, or LimitMEMLOCK=infinity",
        )


def load_sdk(library_root: str) -> Any:
    """Import pyrealsense2, preferring the copy in `library_root`/python<major>.<minor>."""
    version = "{}.{}".format(*sys.version_info)
    sys.path.insert(0, str(Path(library_root, f"python{version}")))
    os.environ["RS2_RUM_CLOUD_ENABLED"] = "0"
    # Under HOME the SDK writes usage statistics, and reads settings that can enable networking.
    os.environ["HOME"] = os.devnull
    try:
        import pyrealsense2
    except ImportError as error:
        interpreter = f"Python {version} ({sys.executable})"
        if "libusb" in str(error):
            reason = f"{error}; install libusb-1.0-0"
        elif isinstance(error, ModuleNotFoundError):
            bundled = sorted(path.name for path in Path(library_root).glob("python3.*"))
            reason = (
                f"{interpreter} has no pyrealsense2 wheel; install one for it, or set "
                "FLOORFLOW_REALSENSE_PYTHON to the path of "
                + (" or ".join(bundled) or "a Python that has one (on Arm, 3.10 or 3.12)")
            )
        else:
            reason = (
                f"{error}; install a pyrealsense2 that is built for this system and {interpreter}, "
                "or set FLOORFLOW_REALSENSE_PYTHON to a Python that has one"
            )
        raise GrabberError("library", f"the RealSense library does not load: {reason}") from None
    return pyrealsense2


def create_context(rs: Any) -> Any:
    """Create an SDK context with DDS disabled, since DDS would scan the network."""
    return rs.context(json.dumps({"dds": {"enabled": False}}))


def query_devices(rs: Any, request: Header, payload: bytes) -> Any:
    """Return the attached USB devices. This is the default `DeviceQuery`."""
    try:
        return create_context(rs).query_devices()
    except RuntimeError as error:
        message = f"no RealSense camera can be reached ({error}); check its USB"
        raise GrabberError("frames", message) from None


def select_device(rs: Any, devices: Any, serial: str | None) -> Any:
    """Return the device with `serial`, or the only usable one if `serial` is None.

    An unusable device is skipped, and is named in the error only if no device matches.
    """
    usable: dict[str, Any] = {}
    problems = []
    for index in range(len(devices)):
        try:
            device = devices[index]  # The SDK opens the device here, which can fail.
            if device.supports(rs.camera_info.serial_number) and not device.is_update_device():
                usable[device.get_info(rs.camera_info.serial_number)] = device
            else:
                problems.append(format_recovery_problem(rs, device))
        except RuntimeError as error:
            problems.append(
                f"a RealSense camera cannot be opened ({error}); check its permissions and cable"
            )
    if serial is None and len(usable) == 1:
        return next(iter(usable.values()))
    if serial is not None and serial in usable:
        return usable[serial]

    choices = " or ".join(f"realsense:{number}" for number in usable)
    if serial is None and usable:
        message = f"several RealSense cameras are connected; set source to {choices}"
    elif problems:
        message = (f"RealSense {serial} is not available: " if serial else "") + "; ".join(problems)
    elif usable:
        message = f"RealSense {serial} is not connected; set source to {choices}"
    else:
        message = (
            "no RealSense camera is connected; plug one into a USB 3 port "
            "(only USB models work, not GMSL or Ethernet)"
        )
    raise GrabberError("frames", message)


def format_recovery_problem(rs: Any, device: Any) -> str:
    """Describe a device in recovery mode, which has a firmware update ID but no serial number."""
    fields = (rs.camera_info.name, rs.camera_info.firmware_update_id)
    identity = ", ".join(device.get_info(field) for field in fields if device.supports(field))
    return (
        f"a RealSense camera ({identity}) is in recovery mode; "
        "restore its firmware with rs-fw-update -r -f FIRMWARE.bin"
    )


def select_depth_profile(rs: Any, device: Any, fps: int, is_usb2: bool) -> tuple[Any, Any]:
    """Return the sensor and the Z16 profile at `fps` whose width is nearest PREFERRED_WIDTH."""
    modes = [
        (sensor, profile)
        for sensor in device.query_sensors()
        for profile in sensor.get_stream_profiles()
        if profile.stream_type() == rs.stream.depth and profile.format() == rs.format.z16
    ]
    if matching := [(sensor, profile) for sensor, profile in modes if profile.fps() == fps]:
        return min(
            matching,
            key=lambda mode: abs(mode[1].as_video_stream_profile().width() - PREFERRED_WIDTH),
        )
    problem = f"the camera has no depth mode at {fps} fps"
    if is_usb2:
        message = f"{problem} on USB 2; check its cable and port, and plug it in again"
        raise GrabberError("usb_speed", message)
    rates = sorted({profile.fps() for _, profile in modes})
    raise GrabberError("frames", f"{problem}; set fps to one of {rates}")


class LatestFrameBuffer:
    """Holds the newest frame and its arrival time. A new frame replaces an unread one."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._entry: tuple[Any, float] | None = None

    def put_frame(self, frame: Any) -> None:
        """Store `frame`. The SDK calls this on its capture thread as the frame arrives."""
        # The SDK's time_of_arrival is wall-clock time, which steps; the camera's clock wraps.
        entry = (frame, time.monotonic())
        with self._condition:
            self._entry = entry
            self._condition.notify()

    def take_frame(self, timeout_seconds: float) -> tuple[Any, float] | None:
        """Remove and return the frame and its arrival time, or return None on timeout."""
        with self._condition:
            self._condition.wait_for(lambda: self._entry is not None, timeout_seconds)
            entry, self._entry = self._entry, None
            return entry


def stream_frames(rs: Any, device: Any, fps: int) -> Iterator[Message]:
    """Yield the newest depth frame of `device` each time the iterator is advanced."""
    buffer = LatestFrameBuffer()
    try:
        usb_type = rs.camera_info.usb_type_descriptor
        is_usb2 = device.supports(usb_type) and device.get_info(usb_type).startswith("2")
        sensor, profile = select_depth_profile(rs, device, fps, is_usb2)
        # The option persists until a power cycle, and without the emitter a plain floor has holes.
        if sensor.supports(rs.option.emitter_enabled):
            sensor.set_option(rs.option.emitter_enabled, 1)
        sensor.open(profile)
        sensor.start(buffer.put_frame)
        while entry := buffer.take_frame(STALL_TIMEOUT_SECONDS):
            frame, arrival_time = entry
            yield build_frame_message(frame.as_depth_frame(), arrival_time, is_usb2=is_usb2)
        reason = f"none arrived within {STALL_TIMEOUT_SECONDS:g} s"
    except RuntimeError as error:
        reason = str(error)
    # The SDK has one exception type. A reset would interrupt the process that has the camera.
    if os.strerror(errno.EBUSY) in reason:
        raise GrabberError("frames", f"the camera is in use ({reason}); stop the other program")
    raise GrabberError("stall", f"the camera gives no frames ({reason}); check its cable")


def play_recording(rs: Any, path: str) -> Iterator[Message]:
    """Yield every depth frame of a .db3 or .bag file. Playback waits for the consumer."""
    frame_count = 0
    with suppress(RuntimeError):
        pipeline = rs.pipeline(create_context(rs))
        config = rs.config()
        config.enable_device_from_file(os.fsencode(path), False)
        config.enable_stream(rs.stream.depth)
        # Real time is switched off before the start, or the first frames may be skipped.
        playback = config.resolve(rs.pipeline_wrapper(pipeline)).get_device().as_playback()
        playback.set_real_time(False)
        playback = pipeline.start(config).get_device().as_playback()
        playback.set_real_time(False)
        duration_nanoseconds = max(playback.get_duration().total_seconds() * 1e9, 1)
        idle_milliseconds = 0
        while idle_milliseconds < 1000 * STALL_TIMEOUT_SECONDS:
            # End of file looks like a stall; only the playback status distinguishes them.
            has_ended = playback.current_status() == rs.playback_status.stopped
            has_arrived, frames = pipeline.try_wait_for_frames(PLAYBACK_POLL_MILLISECONDS)
            if has_arrived:
                frame = frames.get_depth_frame()
                progress = playback.get_position() / duration_nanoseconds
                yield build_frame_message(frame, frame.get_timestamp() / 1000, progress=progress)
                frame_count += 1
                idle_milliseconds = 0
            elif not has_ended:
                idle_milliseconds += PLAYBACK_POLL_MILLISECONDS
            elif frame_count:
                yield {"type": "done"}, b""
                return
            else:
                break
    message = f"{path} is empty, truncated or has no depth stream; record it again"
    raise GrabberError("frames", message)


def build_frame_message(
    frame: Any, time_seconds: float, *, progress: float = 0.0, is_usb2: bool = False
) -> Message:
    """Return the header and payload of a `frame` message.

    The payload is a view of the SDK's buffer, and is valid only while `frame` is referenced.
    """
    intrinsics = frame.profile.as_video_stream_profile().get_intrinsics()
    pixels = memoryview(frame.get_data())
    header = {
        "type": "frame",
        "number": frame.get_frame_number(),
        "time": time_seconds,
        "shape": pixels.shape,
        "unit": frame.get_units(),
        "intrinsics": [intrinsics.fx, intrinsics.fy, intrinsics.ppx, intrinsics.ppy],
        "progress": progress,
        "is_usb2": is_usb2,
    }
    return header, pixels.cast("B") if pixels.c_contiguous else pixels.tobytes()


def reset_device(device: Any) -> None:
    """Send `device` a hardware reset. Raise GrabberError if that fails."""
    try:
        device.hardware_reset()
    except RuntimeError as error:
        message = f"the camera's hardware reset failed ({error}); unplug it and plug it in again"
        raise GrabberError("stall", message) from None


def serve_request(channel: socket.socket, device_query: DeviceQuery) -> None:
    """Execute one request. The parent kills this process once it has the last reply."""
    request, payload = receive_message(channel)
    if request["lock_memory"]:
        lock_memory()
    rs = load_sdk(request["library_root"])
    if request["command"] == "probe":
        python_version = "{}.{}".format(*sys.version_info)
        sdk_version = getattr(rs, "__version__", "unknown")  # Older wheels do not export it.
        send_message(channel, {"type": "done", "python": python_version, "sdk": sdk_version})
    elif request["command"] == "play":
        for message in play_recording(rs, request["path"]):
            send_message(channel, *message)
    else:
        device = select_device(rs, device_query(rs, request, payload), request["serial"])
        if request["command"] == "reset":
            reset_device(device)
            send_message(channel, {"type": "done"})
            return
        # A frame is sent only on request, so the socket never holds a stale one.
        for message in stream_frames(rs, device, request["fps"]):
            send_message(channel, *message)
            receive_message(channel)


def main(device_query: DeviceQuery = query_devices) -> None:
    """Serve the parent and exit. The simulator passes a `device_query` for software devices."""
    channel = socket.socket(fileno=0)
    # os._exit skips the SDK's destructors, which can hang after a stall.
    try:
        disable_core_dumps()
        bind_to_parent(channel)
        try:
            serve_request(channel, device_query)
        except GrabberError as error:
            reply = {"type": "error", "category": error.category, "message": str(error)}
            send_message(channel, reply)
            os._exit(0)
    except (ConnectionError, EOFError):
        os._exit(0)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
