"""Runs the pattern analysis in a low-priority child process, so that it can never stall ingest."""

import logging
import multiprocessing
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from floorflow_hub.analytics.pattern_results import PatternResults
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.outputs.report.analysis import MEMORY_REMEDY

from .analysis_process import (
    REPORT_TASK,
    AnalysisRequest,
    RequestFinished,
    TaskFailed,
    TaskRunning,
    TaskSucceeded,
    WorkerMessage,
    serve_requests,
)

log = logging.getLogger("floorflow.analysis")

STALL_TIMEOUT_SECONDS = 1800.0  # Without any message from the child.
# The first failure is retried at once, since its cause may have been another process. After the
# second, the delay starts at the minimum and doubles.
MIN_RETRY_DELAY_SECONDS = 1800.0
MAX_RETRY_DELAY_SECONDS = 12 * 3600.0
AnalysisResponse = list[tuple[int, PatternResults]]  # Each area's series id and results.


class _Failure(NamedTuple):
    """A task's consecutive failures."""

    cause: str
    attempt_count: int
    retry_time: float  # Monotonic.


class AnalysisWorker:
    """Controls the child process, and retries its failed tasks with exponential backoff.

    A task is one area or the report. The process starts on the first request, and again on the
    next one after it dies or times out.
    """

    def __init__(self, settings: SiteSettings, data_directory: Path) -> None:
        self._settings = settings
        self._data_directory = data_directory
        self._process: BaseProcess | None = None
        self._pipe: Connection | None = None
        self._deadline = 0.0
        self._running_task: str | None = None
        self._failures: dict[str, _Failure] = {}
        self._request_error: str | None = None
        self.is_busy = False
        self.needs_rerun = False  # Whether a failure has left tasks that are due at once.
        # By task: None if it succeeded, or the cause if it failed twice. Others are absent.
        self.outcomes: dict[str, str | None] = {}

    @property
    def last_error(self) -> str | None:
        """The causes of all current failures, or None if there are none."""
        messages = [
            f"{task or 'the report'}: {failure.cause}" for task, failure in self._failures.items()
        ]
        return "; ".join(filter(None, [self._request_error, *messages])) or None

    def request_analysis(self, now: float, utc_now: float) -> None:
        """Start an analysis. `now` is monotonic, and `utc_now` is in UTC seconds."""
        self._deadline = now + STALL_TIMEOUT_SECONDS
        self.needs_rerun = False
        if not (self._pipe and self._process and self._process.is_alive()):
            try:
                self._process, self._pipe = _start_process(self._settings, self._data_directory)
            except OSError as error:
                self._finish_request(f"its process cannot start ({error})")
                return
        request = AnalysisRequest(
            utc_now,
            {task: failure.cause for task, failure in self._failures.items()},
            frozenset(task for task, failure in self._failures.items() if failure.retry_time > now),
        )
        with suppress(ConnectionError):  # `poll_results` reports a process that has just died.
            self._pipe.send(request)
        self.is_busy = True

    def poll_results(self, now: float) -> AnalysisResponse:
        """Return the results of the areas finished since the last call. `now` is monotonic."""
        response = []
        if self.is_busy and now > self._deadline:
            self._abort_request(
                f"it made no progress for {STALL_TIMEOUT_SECONDS / 60:g} minutes", now
            )
        while self.is_busy and self._process and self._pipe and self._pipe.poll():
            try:
                message: WorkerMessage = self._pipe.recv()
            except EOFError, OSError:
                self._process.join(1)
                self._abort_request(_describe_exit(self._process.exitcode), now)
                break
            self._deadline = now + STALL_TIMEOUT_SECONDS
            self._running_task = None
            match message:
                case TaskRunning(task):
                    self._running_task = task
                case TaskSucceeded(task, results):
                    self._failures.pop(task, None)
                    self.outcomes[task] = None
                    response += [results] if results else []
                case TaskFailed(task, cause):
                    self._record_task_failure(task, cause, now)
                case RequestFinished(error):
                    self._finish_request(error)
        return response

    def close(self) -> None:
        """Kill the child process, if there is one."""
        if self._process and self._pipe:
            self._process.kill()
            self._process.join()
            self._pipe.close()
        self._process = self._pipe = None

    def _abort_request(self, cause: str, now: float) -> None:
        """Kill the process, and attribute `cause` to the running task, or else to the request."""
        self.close()
        task, self._running_task = self._running_task, None
        if task is not None:
            self._record_task_failure(task, cause, now)
            self.needs_rerun |= task != REPORT_TASK  # For the later areas and the report.
        self._finish_request(cause if task is None else None)

    def _record_task_failure(self, task: str, cause: str, now: float) -> None:
        """Log the failure, and schedule the task's retry."""
        previous_count = self._failures[task].attempt_count if task in self._failures else 0
        if previous_count:
            delay_seconds = min(
                MIN_RETRY_DELAY_SECONDS * 2 ** min(previous_count - 1, 16), MAX_RETRY_DELAY_SECONDS
            )
            self._failures[task] = _Failure(cause, previous_count + 1, now + delay_seconds)
            self.outcomes[task] = cause
        else:
            delay_seconds = 0
            self._failures[task] = _Failure(cause, 1, float("-inf"))
            self.needs_rerun = True
        log.error(
            "%s failed and will run again in %g minutes: %s",
            f"the analysis of {task}" if task else "the report",
            delay_seconds / 60,
            cause,
        )

    def _finish_request(self, error: str | None) -> None:
        """End the current request. `error` is that of a failure outside any task."""
        if error:
            log.error("the analysis failed and will run again after the next period: %s", error)
        self.is_busy = False
        self._request_error = error


def _describe_exit(exit_code: int | None) -> str:
    """Return the cause of the child's death, from its exit code or negated signal number."""
    if exit_code == -signal.SIGKILL:
        return f"its process was killed, probably for lack of memory; {MEMORY_REMEDY}"
    return f"its process died with exit code {exit_code}"


def _start_process(settings: SiteSettings, data_directory: Path) -> tuple[BaseProcess, Connection]:
    """Spawn the child process, and return it with the parent's end of its pipe."""
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    with child_pipe:
        process = context.Process(
            target=serve_requests, args=(settings, data_directory, child_pipe), daemon=True
        )
        process.start()
    return process, parent_pipe
