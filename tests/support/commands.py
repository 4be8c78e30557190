"""Runs the installed floorflow commands and polls for conditions."""

import subprocess
import sys
import time
from contextlib import chdir, contextmanager
from pathlib import Path

from floorflow_hub.cli.main import app as hub_app


def _build_argv(command, arguments):
    """Return the argument list for `floorflow-<command>` in this interpreter's environment."""
    return [str(Path(sys.executable).with_name(f"floorflow-{command}")), *map(str, arguments)]


def run_command(command, *arguments, cwd=None):
    """Run `floorflow-<command>`, assert that it succeeds, and return its standard output."""
    result = subprocess.run(
        _build_argv(command, arguments), cwd=cwd, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_hub_in_process(*arguments, cwd="."):
    """Run a `floorflow-hub` command that must succeed, without the startup cost of a process."""
    with chdir(cwd):
        assert not hub_app([str(argument) for argument in arguments], standalone_mode=False)


def run_failing_command(command, *arguments, cwd=None):
    """Run a command that must exit with status 2 and no output; return its one-line error."""
    result = subprocess.run(
        _build_argv(command, arguments), cwd=cwd, capture_output=True, text=True, timeout=200
    )
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), (
        result.stderr
    )
    return result.stderr


@contextmanager
def start_command(command, *arguments, **options):
    """Start a command with these `Popen` options, yield its process, and then terminate it."""
    with subprocess.Popen(_build_argv(command, arguments), text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(predicate, description, *, on_poll=lambda: time.sleep(0.05), timeout_seconds=120):
    """Return the first truthy result of `predicate`. `description` names what is awaited."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, (
            f"timed out after {timeout_seconds} s waiting for {description}; "
            f"last result: {result!r}"
        )
        on_poll()
    return result
