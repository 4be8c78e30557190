"""The analysis worker's child process, and the messages on its pipe.

It only reads the database. It names each task before starting it, so that the parent can attribute
its death, and sends each area's results at once, so that they survive it.
"""

import ctypes
import os
import signal
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from floorflow_hub.analytics.pattern_results import PatternResults
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY
from floorflow_hub.outputs.report.analysis import analyze_area, describe_failure, replace_report
from floorflow_hub.pipeline.pattern_analysis import PatternAnalyzer
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.series import Series

NICENESS = 10
MAX_OOM_SCORE_ADJUSTMENT = 1000
REPORT_TASK = ""  # Every other task is an area's name, which is never empty.


class AnalysisRequest(NamedTuple):
    """Asks for an analysis of all areas and a report."""

    utc_now: float
    failures: Mapping[str, str]  # The cause for each task whose last attempt failed.
    skipped_tasks: frozenset[str]  # Those that are not due for a retry.


class TaskRunning(NamedTuple):
    """Sent when a task starts, and whenever it makes progress."""

    task: str


class TaskSucceeded(NamedTuple):
    """The end of a task. An area that has maps has its series id and results."""

    task: str
    results: tuple[int, PatternResults] | None = None


class TaskFailed(NamedTuple):
    """The end of an area's task by an exception."""

    task: str
    cause: str


class RequestFinished(NamedTuple):
    """The last message for a request."""

    error: str | None  # Of opening the database or writing the report.


type WorkerMessage = TaskRunning | TaskSucceeded | TaskFailed | RequestFinished


def serve_requests(settings: SiteSettings, data_directory: Path, pipe: Connection) -> None:
    """Answer each `AnalysisRequest` on `pipe`, until the parent exits."""
    os.nice(NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Only the parent ends this process.
    with suppress(OSError):  # If memory runs out, the kernel must kill this process, not the hub.
        Path("/proc/self/oom_score_adj").write_text(str(MAX_OOM_SCORE_ADJUSTMENT))
    # One analyzer for each series, so that its fitted model is reused by later requests.
    analyzers: dict[int, PatternAnalyzer] = defaultdict(partial(PatternAnalyzer, settings))
    with suppress(EOFError, ConnectionError):
        while True:
            request = pipe.recv()
            error_message = None
            try:
                _run_tasks(request, settings, data_directory, analyzers, pipe)
            except ConnectionError:
                return
            except Exception as error:
                error_message = describe_failure(error)
            _release_free_memory()
            pipe.send(RequestFinished(error_message))


def _run_tasks(
    request: AnalysisRequest,
    settings: SiteSettings,
    data_directory: Path,
    analyzers: dict[int, PatternAnalyzer],
    pipe: Connection,
) -> None:
    """Analyze each area, those that have failed last, and then write the report."""
    failures = dict(request.failures)
    areas = {}
    with open_hub_database(data_directory, is_writable=False) as database:
        active_series = Series.list_active(database, settings)
        for series_id in analyzers.keys() - {series.id for series in active_series}:
            del analyzers[series_id]
        for series in sorted(active_series, key=lambda s: s.area_name in request.failures):
            name = series.area_name
            if name in request.skipped_tasks:
                continue
            pipe.send(TaskRunning(name))
            try:
                area = analyze_area(
                    series,
                    settings,
                    analyzers[series.id],
                    history_days=settings.analysis.days,
                    # Later periods were stored under a wrong clock.
                    until=request.utc_now + SECONDS_PER_DAY,
                    progress=partial(_send_progress, pipe, name),
                )
            except Exception as error:
                del analyzers[series.id]  # Its model may be newer than the stored results.
                failures[name] = describe_failure(error)
                pipe.send(TaskFailed(name, failures[name]))
            else:
                failures.pop(name, None)
                areas[name] = area
                pipe.send(TaskSucceeded(name, (series.id, area.results) if area else None))
            _release_free_memory()
        if REPORT_TASK not in request.skipped_tasks:
            failures.pop(REPORT_TASK, None)
            pipe.send(TaskRunning(REPORT_TASK))
            ordered_areas = [area for name in settings.area_names if (area := areas.get(name))]
            replace_report(data_directory, settings, ordered_areas, failures)
            pipe.send(TaskSucceeded(REPORT_TASK))


def _send_progress(pipe: Connection, task: str, fraction: float) -> None:
    """Postpone the parent's timeout. It has no use for `fraction`."""
    pipe.send(TaskRunning(task))


def _release_free_memory() -> None:
    """Return the heap's free pages to the kernel, which glibc otherwise keeps for reuse."""
    with suppress(AttributeError):  # Other C libraries have no `malloc_trim`.
        ctypes.CDLL(None).malloc_trim(0)
