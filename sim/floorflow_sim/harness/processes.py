"""A hub and fake nodes as subprocesses, and requests to that hub."""

import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from floorflow_hub.application import READY_MESSAGE
from floorflow_hub.core.settings import HubSettings
from floorflow_hub.web import client

from . import fake_node


def find_free_port() -> int:
    """Return a loopback TCP port that was free at the time of the call."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class ManagedProcess:
    """A subprocess whose output is appended to `log_lines`.

    The output goes through a pipe, which RLIMIT_FSIZE does not affect.
    """

    def __init__(self, command: list[str], directory: Path, log_lines: list[str]) -> None:
        self.popen = subprocess.Popen(
            command, cwd=directory, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self.ready_event = threading.Event()
        threading.Thread(target=self._read_output, args=[log_lines], daemon=True).start()

    def stop(self, *, kill: bool = False) -> None:
        """Send SIGTERM, or SIGKILL if `kill` is set, and wait for the process to exit."""
        self.popen.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
        self.popen.wait(120)

    def _read_output(self, log_lines: list[str]) -> None:
        """Collect the output until EOF, and set `ready_event` at the readiness message."""
        assert self.popen.stdout
        with self.popen.stdout as lines:
            for line in lines:
                log_lines.append(line.rstrip())
                if line.startswith(("ready", f"floorflow-hub: {READY_MESSAGE}")):
                    self.ready_event.set()


def start_hub(directory: Path, log_lines: list[str], *command_prefix: str) -> ManagedProcess:
    """Start `floorflow-hub serve` with the site.toml in `directory`."""
    executable = str(Path(sys.executable).with_name("floorflow-hub"))
    return ManagedProcess([*command_prefix, executable, "serve"], directory, log_lines)


def start_fake_node(
    directory: Path, log_lines: list[str], settings_path: str, camera_column: int, boot_id: str
) -> ManagedProcess:
    """Start a `fake_node` process. `settings_path` is relative to `directory`."""
    command = [sys.executable, "-m", fake_node.__name__, settings_path, str(camera_column), boot_id]
    return ManagedProcess(command, directory, log_lines)


def fetch_live_snapshot(directory: Path) -> Any:
    """Return the parsed response to `/api/v1/now` from the hub that runs in `directory`."""
    return client.call_api(directory / HubSettings().data, "GET", "/now")
