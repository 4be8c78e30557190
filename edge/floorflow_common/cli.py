"""Setup and error handling for all commands: invalid input prints one line and exits with 2."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
from typing import NoReturn

import typer

from .errors import InputError


def create_cli_app(summary: str) -> typer.Typer:
    """Create a Typer application with plain-text help and no shell completion."""
    # Plain help skips importing Rich, which would take longer than everything else in --help.
    return typer.Typer(
        help=summary, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )


def run_cli_app(app: typer.Typer, program_name: str) -> NoReturn:
    """Configure the process, run `app` and exit. Usage, input and OS errors exit with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not encode every name.
    # The matrix products are small, and idle BLAS threads would busy-wait after each one.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Avoid scanning the libraries' long-lived objects for cycles repeatedly, and again at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    logging.basicConfig(format=f"{program_name}: %(message)s")
    logging.getLogger("floorflow").setLevel(logging.INFO)
    try:
        sys.exit(app(prog_name=program_name, standalone_mode=False))
    except typer.TyperException as error:
        message = f"{error.format_message().rstrip('.')}; see {program_name} --help"
    except InputError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    print(f"{program_name}: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(2)


def install_stop_handlers() -> threading.Event:
    """Return an event that SIGINT and SIGTERM set, so that a loop can finish its iteration."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    return stop_event
