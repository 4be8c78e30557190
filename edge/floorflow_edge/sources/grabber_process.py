"""The parent's side of the frame grabber: starting it, reading its replies and killing it."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from floorflow_common.array_types import UInt16Array
from floorflow_edge.failures import CameraError, FailureCategory
from floorflow_edge.memory_lock import can_lock_memory

from . import frame_grabber
from .frame import DepthFrame, Intrinsics
from .frame_grabber import MESSAGE_PREFIX, Header, send_message

INTERPRETER_VARIABLE = "FLOORFLOW_REALSENSE_PYTHON"
SYSTEM_INTERPRETER = "/usr/bin/python3"
GRABBER_SCRIPT = (frame_grabber.__file__,)
# Both are above the grabber's own stall timeout, and below those of the camera's supervisor.
START_TIMEOUT_SECONDS = 45
REPLY_TIMEOUT_SECONDS = 15
EXIT_TIMEOUT_SECONDS = 2
SEND_BUFFER_BYTES = 1 << 20  # One 848x480 frame, if net.core.wmem_max allows it.


def find_interpreter() -> str:
    """Return the Python that runs the grabber. Arm has no pyrealsense2 wheel for the node's."""
    if interpreter := os.environ.get(INTERPRETER_VARIABLE):
        return interpreter
    return sys.executable if find_spec("pyrealsense2") else SYSTEM_INTERPRETER


def build_interpreter_command() -> list[str]:
    """Return the interpreter and its options, which pass on this process's isolation flags."""
    interpreter = find_interpreter()
    command = [interpreter, "-B"]
    # PYTHONPATH and PYTHONHOME describe this interpreter, and would break another version.
    if interpreter != sys.executable or sys.flags.ignore_environment:
        command.append("-E")
    if sys.flags.no_user_site:
        command.append("-s")
    return command


class GrabberProcess:
    """A frame grabber that serves `request`; `script` is its file and its arguments.

    The kernel kills the grabber when the thread that created this object exits.
    """

    def __init__(
        self, request: Header, payload: bytes = b"", script: Sequence[str] = GRABBER_SCRIPT
    ) -> None:
        self._is_live = request["command"] == "stream"
        self._timeout_seconds = START_TIMEOUT_SECONDS
        self._channel, child_channel = socket.socketpair()
        command = build_interpreter_command()
        with child_channel:
            child_channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
            try:
                self._process = subprocess.Popen(
                    [*command, *script],
                    stdin=child_channel.fileno(),
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C must reach only the parent.
                )
            except OSError as error:
                self._channel.close()
                raise CameraError(
                    f"the frame grabber's interpreter {command[0]} cannot be run "
                    f"({error.strerror}); install python3, or set {INTERPRETER_VARIABLE} to a "
                    "Python that has pyrealsense2",
                    FailureCategory.LIBRARY,
                ) from None
        environment = {
            "library_root": str(Path(sys.prefix, "lib", "realsense")),
            "lock_memory": can_lock_memory(),
        }
        self._send_request(request | environment, payload)

    def receive_reply(self) -> Header:
        """Return the next message's header. Raise CameraError if the grabber fails or hangs."""
        prefix = bytearray(MESSAGE_PREFIX.size)
        self._receive_into(prefix)
        encoded = bytearray(MESSAGE_PREFIX.unpack(prefix)[0])
        self._receive_into(encoded)
        self._timeout_seconds = REPLY_TIMEOUT_SECONDS
        header = json.loads(encoded)
        if header["type"] == "error":
            raise CameraError(header["message"], FailureCategory(header["category"]))
        return header

    def receive_frames(self) -> Iterator[DepthFrame]:
        """Yield frames until the grabber is done. Advancing requests a live camera's next frame."""
        while (header := self.receive_reply())["type"] == "frame":
            depth = np.empty(header["shape"], np.uint16)
            self._receive_into(depth)
            yield DepthFrame(
                name=str(header["number"]),
                time=header["time"],
                depth=depth,
                unit=header["unit"],
                intrinsics=Intrinsics(*header["intrinsics"]),
                share_read=header["progress"],
                slow_usb=header["is_usb2"],
            )
            if self._is_live:
                self._send_request({})

    def close(self) -> None:
        """Kill the grabber. An orderly stop can hang in the SDK."""
        self._process.kill()
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):  # A USB driver can block even a killed process.
            self._process.wait(EXIT_TIMEOUT_SECONDS)

    def _send_request(self, header: Header, payload: bytes = b"") -> None:
        """Send a message, ignoring a grabber that has exited or hung."""
        self._channel.settimeout(self._timeout_seconds)
        with suppress(ConnectionError, TimeoutError):  # `receive_reply` reports the cause.
            send_message(self._channel, header, payload)

    def _receive_into(self, buffer: bytearray | UInt16Array) -> None:
        """Fill `buffer` from the socket. Raise CameraError if the grabber exits or times out."""
        remaining = memoryview(buffer).cast("B")
        # Counting 1 s timeouts leaves out any time for which this process was suspended.
        self._channel.settimeout(1)
        idle_seconds = 0
        while remaining:
            try:
                byte_count = self._channel.recv_into(remaining)
            except TimeoutError:
                idle_seconds += 1
                if idle_seconds < self._timeout_seconds:
                    continue
                raise self._build_timeout_error() from None
            except ConnectionError:
                byte_count = 0
            if not byte_count:
                raise self._build_exit_error()
            remaining = remaining[byte_count:]

    def _build_timeout_error(self) -> CameraError:
        """Describe a timeout. For a live camera it is a stall, which can trigger a reset."""
        problem = f"the RealSense library did not respond within {self._timeout_seconds} s"
        if self._is_live:
            return CameraError(f"{problem}; check the camera's cable", FailureCategory.STALL)
        return CameraError(f"{problem}; check the camera or the recording")

    def _build_exit_error(self) -> CameraError:
        """Describe the grabber's exit, by its signal or its exit status."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_SECONDS)
        if (status := self._process.returncode) is not None and status < 0:
            return CameraError(
                f"the frame grabber was terminated by signal {-status} "
                f"({signal.strsignal(-status)}); check free memory, and the camera or the recording"
            )
        return CameraError(
            f"the frame grabber exited with status {status} under {find_interpreter()}; see its "
            f"error output, or set {INTERPRETER_VARIABLE} to Python 3.10 or later",
            FailureCategory.LIBRARY,
        )


def run_command(request: Header) -> Header:
    """Return the single reply of a new grabber to `request`."""
    with closing(GrabberProcess(request)) as grabber:
        return grabber.receive_reply()


def read_frames(
    request: Header, payload: bytes = b"", script: Sequence[str] = GRABBER_SCRIPT
) -> Iterator[DepthFrame]:
    """Yield the frames of a new grabber, which is killed when the iterator ends or is closed."""
    with closing(GrabberProcess(request, payload, script)) as grabber:
        yield from grabber.receive_frames()
