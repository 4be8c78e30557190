"""The demo: a real hub and seven real nodes on the simulated checkpoint."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from floorflow_common.errors import InputError
from floorflow_common.filesystem import stage_files
from floorflow_hub.application import open_hub
from floorflow_hub.core.settings import (
    AlertRule,
    BehaviourSettings,
    CountingLine,
    HubSettings,
    QueueRegion,
    Region,
    SiteSettings,
)
from floorflow_hub.outputs.report import html_report
from floorflow_hub.storage import database as schema
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.inbox import INBOX_FILE_NAME
from floorflow_hub.web.client import build_login_link

from .harness.checkpoint_history import HISTORY_SECONDS, SECONDS_PER_HOUR, store_simulated_history
from .harness.node_cluster import build_enrolled_nodes, run_node_processes, wait_for_frames
from .harness.processes import find_free_port
from .scenarios.checkpoint import (
    AREA_OUTLINE,
    CAMERA_RIGS,
    EXIT_LINE,
    QUEUE_OUTLINE,
    SECONDS_PER_DAY,
    ZONE_OUTLINES,
)
from .sensors import rendered_camera

MAX_DASHBOARD_DELAY_SECONDS = 20  # If the history takes longer, the dashboard opens without it.
RENDERED_SECONDS = 600  # Of depth frames, ending at the current time.
FPS = 1  # Occupancy maps use one frame per second, so more would only slow the demo.
CURRENT_LOCAL_HOUR = 7  # The morning peak.


@dataclass(frozen=True)
class DemoTimeline:
    """The mapping of scenario time to UTC, in a time zone where it is now the morning peak."""

    timezone: str
    origin_timestamp: int  # The scenario's first midnight, in UTC seconds.
    render_start_seconds: int  # In scenario time.

    @classmethod
    def from_end_time(cls, now: float, period_seconds: int) -> DemoTimeline:
        """End the rendered interval at the last period boundary at least 5 s before `now`."""
        end = int(now - 5) // period_seconds * period_seconds
        utc_offset_hours = (CURRENT_LOCAL_HOUR - end // SECONDS_PER_HOUR + 12) % 24 - 12
        origin = (
            end - (end + utc_offset_hours * SECONDS_PER_HOUR) % SECONDS_PER_DAY - HISTORY_SECONDS
        )
        # The names of the Etc/GMT zones have the opposite sign to their UTC offsets.
        return cls(f"Etc/GMT{-utc_offset_hours:+d}", origin, end - RENDERED_SECONDS - origin)


def run_demo(output_directory: Path, port: int, serve: bool, stop_event: threading.Event) -> None:
    """Run the demo, then copy its report and database to `output_directory`.

    With `serve`, the hub and the nodes keep running in real time until `stop_event` is set.
    """
    _validate_output_directory(output_directory)
    timeline = DemoTimeline.from_end_time(time.time(), SiteSettings().period)
    # Keys, spools and the inbox stay in the temporary directory.
    with tempfile.TemporaryDirectory(prefix="floorflow-demo-") as temporary_directory:
        directory = Path(temporary_directory)
        settings = build_demo_settings(directory, timeline, (serve and port) or find_free_port())
        data_directory = directory / settings.hub.data
        open_dashboard = cache(partial(_open_login_link, data_directory)) if serve else None
        _prepare_history(settings, directory, timeline, open_dashboard, stop_event)
        if stop_event.is_set():
            return
        until = None if serve else timeline.render_start_seconds + RENDERED_SECONDS + 2
        sources = {
            name: rendered_camera.format_source_uri(
                name, timeline.origin_timestamp, timeline.render_start_seconds, until
            )
            for name in CAMERA_RIGS
        }
        with (
            open_hub(settings, directory, "rendered depth") as hub,
            run_node_processes(hub, directory, sources, FPS, shares_memory=True) as nodes,
        ):
            if open_dashboard:
                open_dashboard()
            print(
                f"Rendering {RENDERED_SECONDS // 60} minutes of depth through {len(nodes)} nodes",
                flush=True,
            )
            wait_for_frames(hub, nodes, RENDERED_SECONDS * FPS + 1, stop_event)
            if serve and not stop_event.is_set():
                print("Running, and every camera is live; stop it with Ctrl-C", flush=True)
                while not stop_event.is_set():
                    hub.run_iteration()
        if (data_directory / html_report.REPORT_FILE_NAME).exists():
            _copy_results(data_directory, output_directory)
            print(f"Report: {output_directory / html_report.REPORT_FILE_NAME}")


def _prepare_history(
    settings: SiteSettings,
    directory: Path,
    timeline: DemoTimeline,
    open_dashboard: Callable[[], None] | None,
    stop_event: threading.Event,
) -> None:
    """Store the history and compile the nodes' kernels, in child processes that free their memory.

    After MAX_DASHBOARD_DELAY_SECONDS, as when no kernel is cached yet, a hub without data serves
    the dashboard. The history replaces its database whole, so no figure rests on a part of it.
    """
    print("Simulating three days at the checkpoint, as centroids", flush=True)
    deadline = time.monotonic() + MAX_DASHBOARD_DELAY_SECONDS
    history_directory = directory / "history"
    store_history = partial(
        store_simulated_history,
        settings,
        history_directory,
        timeline.origin_timestamp,
        timeline.render_start_seconds,
    )
    with ExitStack() as stack:
        is_finished = stack.enter_context(_run_in_processes(store_history, _precompile_node))
        hub = None
        while not is_finished():
            if stop_event.wait(0 if hub else 0.05):
                return
            if hub:
                hub.run_iteration()
            elif open_dashboard and time.monotonic() > deadline:
                empty_site = replace(settings, name=f"{settings.name} (preparing its history)")
                hub = stack.enter_context(
                    open_hub(empty_site, directory, "rendered depth", is_analysis_enabled=False)
                )
                open_dashboard()
    data_directory = directory / settings.hub.data
    data_directory.mkdir(mode=0o700, exist_ok=True)
    for name in (schema.DATABASE_FILE_NAME, INBOX_FILE_NAME):
        for path in data_directory.glob(f"{name}*"):
            path.unlink()
    (history_directory / schema.DATABASE_FILE_NAME).move_into(data_directory)


def _precompile_node() -> None:
    """Fill the kernel cache, so that seven node processes do not compile the kernels at once."""
    from .harness.precompile import precompile_simulated_node  # The hub must not load a detector.

    precompile_simulated_node()


@contextmanager
def _run_in_processes(*functions: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """Call each function in a child process, and kill those that still run on exit.

    Yields a function that returns whether all have finished, and raises InputError if one failed.
    """
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=_call_without_sigint, args=[f]) for f in functions]

    def is_finished() -> bool:
        exit_codes = [process.exitcode for process in processes]
        if exit_code := next(filter(None, exit_codes), None):
            raise InputError(
                f"the simulation has failed with exit code {exit_code}; "
                "see any error message above, and check the free memory and disk space"
            )
        return None not in exit_codes

    with ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield is_finished


def _call_without_sigint(function: Callable[[], None]) -> None:
    """Call `function` in a process that only its parent ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    function()


def _open_login_link(data_directory: Path) -> None:
    """Print a login link, and open it if the session is interactive and has a display."""
    link = build_login_link(data_directory, 30 * SECONDS_PER_DAY)
    print(f"The dashboard is open. Log in: {link}", flush=True)
    # Without a display, `webbrowser` would start a text-mode browser in this terminal.
    if sys.stdout.isatty() and {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()


def _validate_output_directory(directory: Path) -> None:
    """Raise InputError if `directory` is a file, or holds periods that no demo produced."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; --out must be a directory")
    if (directory / schema.DATABASE_FILE_NAME).exists():
        with open_hub_database(directory, is_writable=False) as database:
            origins = {row[0] for row in database.execute("SELECT DISTINCT origin FROM periods")}
        if origins - {"rendered depth", "simulated centroids"}:
            raise InputError(
                f"{directory} holds results that are not the demo's; give another --out"
            )


def build_demo_settings(key_directory: Path, timeline: DemoTimeline, port: int) -> SiteSettings:
    """Build the checkpoint's site settings, and create the nodes' keys under `key_directory`."""
    return SiteSettings(
        name="Simulated airport",
        timezone=timeline.timezone,
        hub=HubSettings(listen="tcp://127.0.0.1:*", web_port=port),
        behaviour=BehaviourSettings(
            valence=True, purpose="to show the model, on simulated people."
        ),
        area=(Region("X-ray queue", AREA_OUTLINE),),
        zone=tuple(Region(name, outline) for name, outline in ZONE_OUTLINES.items()),
        line=(CountingLine("exit", EXIT_LINE),),
        queue=(QueueRegion("X-ray", QUEUE_OUTLINE, EXIT_LINE, target_minutes=5),),
        node=build_enrolled_nodes(key_directory, CAMERA_RIGS),
        camera_hold=RENDERED_SECONDS,  # Cameras are not live until they have rendered the backlog.
        alert=(
            AlertRule("Long wait", "X-ray", wait_minutes=5, hold=30),
            AlertRule("Crowded entrance", "entrance", density=1, hold=30),
        ),
    )


def _copy_results(data_directory: Path, output_directory: Path) -> None:
    """Copy the database and the report to `output_directory`, through a staging directory."""
    with (
        stage_files(output_directory) as staging_directory,
        open_hub_database(data_directory, is_writable=True) as database,
    ):
        database.execute("VACUUM INTO ?", [str(staging_directory / schema.DATABASE_FILE_NAME)])
        (staging_directory / html_report.REPORT_FILE_NAME).write_bytes(
            (data_directory / html_report.REPORT_FILE_NAME).read_bytes()
        )
