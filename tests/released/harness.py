"""Run floorflow's commands as subprocesses, and compare their output with stored snapshots."""

import json
import math
import os
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path

from released.scene import START_TIME

DIRECTORY = Path(__file__).parent
SNAPSHOT_DIRECTORY = DIRECTORY / "snapshots"
# When this names the interpreter of a release, the tests run it and overwrite the snapshots.
RECORDING_PYTHON = os.environ.get("FLOORFLOW_RECORD_WITH")
PYTHON = RECORDING_PYTHON or sys.executable
COMMANDS = {
    "hub": [PYTHON, "-m", "floorflow_hub"],
    "edge": [PYTHON, "-m", "floorflow_edge"],
    "demo": [str(Path(PYTHON).with_name("floorflow-demo"))],
    "python": [PYTHON],
}
TIMEOUT_SECONDS = 600  # A first run compiles the Numba kernels.
RESTART_TIME = START_TIME + 7500  # Just after the last frame in the node's spool.


class Site:
    """An extracted copy of data.tar.xz, whose processes see a clock that starts at RESTART_TIME."""

    def __init__(self, directory):
        self.directory = directory
        with tarfile.open(DIRECTORY / "data.tar.xz") as archive:
            archive.extractall(directory, filter="tar")
        self.credentials = json.loads((directory / "credentials.json").read_text())
        self._clock_offset = RESTART_TIME - time.time()
        search_path = [DIRECTORY / "clock", DIRECTORY / "plugin", os.environ.get("PYTHONPATH")]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(entry) for entry in search_path if entry),
            "SITE_DIRECTORY": str(directory),
            "CLOCK_OFFSET_SECONDS": str(self._clock_offset),
        }

    def get_time(self):
        return time.time() + self._clock_offset

    def run_command(self, command, *arguments):
        """Return the standard output of a command that must succeed."""
        return run_command(command, *arguments, cwd=self.directory, env=self._environment)

    @contextmanager
    def start_command(self, command, *arguments):
        """Yield a running process, whose output pytest captures, and terminate it afterwards."""
        argv = [*COMMANDS[command], *arguments]
        with subprocess.Popen(argv, cwd=self.directory, env=self._environment) as process:
            try:
                yield process
            finally:
                process.terminate()


def run_command(command, *arguments, **options):
    """Return the standard output of a command that must succeed."""
    argv = [*COMMANDS[command], *map(str, arguments)]
    result = subprocess.run(
        argv, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options
    )
    assert result.returncode == 0, f"{argv} exited with {result.returncode}: {result.stderr}"
    return result.stdout


def wait_until(condition, description, *processes):
    """Return the first true result of `condition`. Fail at once if one of `processes` exits."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        for process in processes:
            assert process.poll() is None, f"{process.args} exited before {description}"
        assert time.monotonic() < deadline, f"timed out waiting until {description}"
        time.sleep(0.2)
    return result


def load_snapshot(name, actual):
    """Return the JSON snapshot `name`. When recording, first overwrite it with `actual`."""
    path = SNAPSHOT_DIRECTORY / f"{name}.json"
    if RECORDING_PYTHON:
        path.write_text(format_json(actual) + "\n")
    return json.loads(path.read_text())


def format_json(value, depth=0):
    """Return JSON with a line for each table row, so that snapshots are short and diff well."""
    compact = json.dumps(value)
    children = value.values() if isinstance(value, dict) else value
    if not isinstance(value, dict | list) or len(compact) < 100:
        return compact
    if depth and not any(isinstance(child, dict | list) for child in children):
        return compact
    keys = [f"{json.dumps(key)}: " for key in value] if isinstance(value, dict) else None
    lines = [
        " " * (depth + 1) + (keys[index] if keys else "") + format_json(child, depth + 1)
        for index, child in enumerate(children)
    ]
    return compact[0] + "\n" + ",\n".join(lines) + "\n" + " " * depth + compact[-1]


def find_differences(expected, actual, path=""):
    """Yield a message for each part of `expected` that `actual` lacks or changes.

    `actual` may have additional dictionary keys. Floats may differ by one unit in the fourth
    decimal place, to which the API rounds them.
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from find_differences(value, actual[key], f"{path}/{key}")
            else:
                yield f"{path}/{key} is missing"
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(*pair, f"{path}/{index}")
    elif isinstance(expected, float) and isinstance(actual, int | float):
        if not math.isclose(expected, actual, rel_tol=0, abs_tol=1.5e-4):
            yield f"{path}: expected {expected}, got {actual}"
    elif expected != actual or isinstance(expected, bool) != isinstance(actual, bool):
        yield f"{path}: expected {expected!r:.300}, got {actual!r:.300}"


def assert_matches_snapshot(name, actual):
    actual = json.loads(json.dumps(actual))
    differences = list(find_differences(load_snapshot(name, actual), actual))
    assert not differences, "\n".join([f"{len(differences)} differences:", *differences[:20]])


def get_keys(value):
    """Return the nested keys of a JSON value without its values.

    The items of a list are merged, as are the values of a MessagePack map with integer keys.
    """
    if isinstance(value, dict) and all(isinstance(key, int) for key in value):
        value = list(value.values())
    if isinstance(value, dict):
        return {key: get_keys(item) for key, item in value.items()}
    items = value if isinstance(value, list) else []
    return {key: keys for item in items for key, keys in get_keys(item).items()}
