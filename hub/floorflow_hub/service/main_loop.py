"""The hub's main loop: polls the nodes' socket and the call queue, and schedules all other work."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import zmq
from sqlite_utils import Database

from floorflow_common import protocol
from floorflow_hub.core.errors import ServiceUnavailableError
from floorflow_hub.core.settings_store import SettingsStore
from floorflow_hub.inputs.nodes.server import NodeMessage, NodeServer
from floorflow_hub.outputs.status import HubStatus
from floorflow_hub.pipeline.site_pipeline import SitePipeline
from floorflow_hub.storage.merge import MergeSummary, merge_history

from .analysis_scheduler import AnalysisScheduler
from .call_queue import CallQueue
from .clock_monitor import ClockMonitor
from .disk_recovery import DiskRecoveryMonitor
from .maintenance import MaintenanceScheduler
from .monitor import SiteMonitor
from .problem_monitor import ProblemMonitor
from .settings_audit import SettingsAuditor
from .status import build_hub_status
from .write_guard import WriteGuard

log = logging.getLogger("floorflow.hub")

IDLE_TIMEOUT_SECONDS = 0.05
MIN_COMMIT_INTERVAL_SECONDS = 0.04  # Messages that arrive closer together share one commit.
MAX_MESSAGES_PER_COMMIT = 1024


class HubService:
    """The single writer of the hub's databases.

    Only the thread that calls `run_iteration` may use it. Other threads use `HubController`.
    """

    def __init__(
        self,
        settings_store: SettingsStore,
        data_directory: Path,
        node_server: NodeServer,
        pipeline: SitePipeline,
        site_monitor: SiteMonitor,
        analysis: AnalysisScheduler,
        *,
        settings_auditor: SettingsAuditor,
        startup_disk_error: str | None,
    ) -> None:
        """With a `startup_disk_error`, the databases reject writes until the hub is reopened."""
        self.data_directory = data_directory
        self.node_server = node_server
        self.pipeline = pipeline
        self.site_monitor = site_monitor
        self.analysis = analysis
        self.clock = pipeline.clock
        self.call_queue = CallQueue()
        self.is_busy = True  # Whether frames are waiting to be tracked or finalized.
        self.needs_reopening = False
        self._settings_store = settings_store
        self._settings_auditor = settings_auditor
        self._deferred_error: Exception | None = None
        self._authorized_settings = pipeline.settings
        self._has_pending_edits = False
        self._last_receive_time = self.clock.get_monotonic_time()
        self._write_guard = WriteGuard(self.clock, startup_disk_error)
        self._maintenance = MaintenanceScheduler(
            pipeline.settings, data_directory, pipeline.inbox, pipeline.database
        )
        frame_times = [p.last_frame_time for p in pipeline.inbox.camera_progress.values()]
        self._clock_monitor = ClockMonitor(max(frame_times, default=0), self.clock)
        self.problem_monitor = ProblemMonitor()
        self.problem_monitor.add_check("backup", lambda: self._maintenance.backup_problem)
        if startup_disk_error:
            self._startup_settings = settings_store.settings
            self._disk_recovery = DiskRecoveryMonitor(pipeline, data_directory)
            self.problem_monitor.add_check("disk", self._check_disk_recovery)
        self.apply_pending_changes()

    @property
    def is_idle(self) -> bool:
        """Whether every period that can be finalized is stored and analyzed."""
        return not self.is_busy and self.analysis.is_idle

    def run_iteration(self) -> None:
        """Run one short step of each task, so that none delays the frames or the live metrics."""
        self._settings_store.reload_if_changed(self.clock.get_monotonic_time())
        self.problem_monitor.run_checks_if_due(self.clock.get_monotonic_time())
        self._clock_monitor.update_reliability()
        self._receive_messages()
        has_live_backlog = self.pipeline.run_live_step()
        self.call_queue.run_pending_calls()
        if self._deferred_error:
            raise self._deferred_error
        self.site_monitor.update_alerts_if_due()
        self.is_busy = has_live_backlog
        self.apply_pending_changes()
        if self._may_store_frames():
            with self._write_guard.catch_disk_errors():
                self._run_storage_step()

    def process_messages(self, messages: Iterable[NodeMessage]) -> list[protocol.Receipt]:
        """Store the deliveries in `messages` with one commit, and return their receipts."""
        receipts = [self.pipeline.handle_delivery(m.node_name, m.payload) for m in messages]
        is_stored = False
        with self._write_guard.catch_disk_errors():
            self.pipeline.inbox.commit()
            is_stored = True
        if is_stored and self._may_store_frames():
            return receipts
        # With a byte budget of 0, a node keeps its frames and sends only live copies.
        return [
            msgspec.structs.replace(r, committed=r.committed if is_stored else None, room=0)
            for r in receipts
        ]

    def apply_pending_changes(self) -> None:
        """Apply new settings and stored edits. After a disk error, a later iteration retries."""
        settings = self._settings_store.settings
        if settings is not self._authorized_settings:  # Revoking a key must not need the disk.
            self.node_server.update_authorized_keys(settings)
            self._authorized_settings = settings
        if self._write_guard.may_write:
            with self._write_guard.catch_disk_errors():
                self._settings_auditor.record_changes(self.clock.get_utc_time())
        has_new_settings = settings is not self.pipeline.settings
        if (has_new_settings or self._has_pending_edits) and self._write_guard.may_write:
            with self._write_guard.catch_disk_errors():
                self.pipeline.apply_settings(settings)
                self.analysis.restart_if_settings_changed()
                self._maintenance.apply_settings(settings)
                self.site_monitor.apply_settings(settings)
                self._settings_store.adopt_resolved_settings(settings, self.pipeline.settings)
                if self._has_pending_edits:
                    self.pipeline.finalizer.trainer.reload_edits()
                    self._has_pending_edits = False
                if has_new_settings:
                    camera_count = len(settings.cameras)
                    log.info("the settings have changed; there are %d cameras", camera_count)

    def write_database(
        self, change: Callable[[Database], object], *, invalidates_results: bool
    ) -> None:
        """Call `change` in a transaction. If it `invalidates_results`, reload and reanalyze."""
        with self.pipeline.database.atomic():
            change(self.pipeline.database)
        if invalidates_results:
            self.analysis.invalidate_results()
            self._has_pending_edits = True
            with self._defer_errors():
                self.apply_pending_changes()

    def import_history(self, source_directory: Path, start: int, end: int) -> MergeSummary:
        """Merge the periods from `start` to `end` (UTC) of the database in `source_directory`."""
        summary = merge_history(
            self.pipeline.database, self.pipeline.settings, source_directory, start, end
        )
        if summary.added or summary.figures:
            self.analysis.invalidate_results()
            with self._defer_errors():
                self.site_monitor.reload_stored_metrics()
        return summary

    def require_writable_disk(self) -> None:
        """Raise ServiceUnavailableError if a change could not be audited. Any thread may call."""
        if problem := self._write_guard.problem:
            raise ServiceUnavailableError(problem)

    def get_status(self) -> HubStatus:
        """Return the health of the hub, its cameras and its feeds."""
        status = build_hub_status(
            self.pipeline,
            self.site_monitor,
            self.data_directory,
            is_clock_unreliable=self._clock_monitor.is_unreliable,
            is_disk_writable=self._write_guard.is_disk_writable,
            analysis_error=self.analysis.worker.last_error,
        )
        problems = {"settings": self._settings_store.problem, "disk": self._write_guard.problem}
        status.problems = self.problem_monitor.problems | {
            subject: text for subject, text in problems.items() if text
        }
        return status

    def close(self) -> None:
        self.analysis.close()
        self._maintenance.close()

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        """Raise an error later from the loop, so that a committed change still succeeds."""
        try:
            with self._write_guard.catch_disk_errors():
                yield
        except Exception as error:
            self._deferred_error = error

    def _check_disk_recovery(self) -> None:
        """Ask to be reopened if the disk has recovered, or if only that can apply new settings."""
        has_new_settings = self._settings_store.settings is not self._startup_settings
        self.needs_reopening = has_new_settings or self._disk_recovery.has_recovered()

    def _receive_messages(self) -> None:
        """Process and answer the nodes' queued messages. Wait briefly for some, unless busy."""
        next_commit_time = self._last_receive_time + MIN_COMMIT_INTERVAL_SECONDS
        if not self.is_busy:
            self._serve_calls_until(next_commit_time)
            idle_deadline = self.clock.get_monotonic_time() + IDLE_TIMEOUT_SECONDS
            self._serve_calls_until(idle_deadline, self.node_server.socket)
        elif self.clock.get_monotonic_time() < next_commit_time:
            return
        messages = [
            message
            for message in self.node_server.receive_messages(MAX_MESSAGES_PER_COMMIT)
            if self.pipeline.receiver.admit_message(
                message.node_name, len(message.payload), self.clock.get_monotonic_time()
            )
        ]
        if messages:
            for message, receipt in zip(messages, self.process_messages(messages), strict=True):
                self.node_server.send_receipt(message, receipt, self.clock.get_utc_time())
            self._last_receive_time = self.clock.get_monotonic_time()

    def _serve_calls_until(self, deadline: float, *sockets: zmq.Socket[bytes]) -> None:
        """Run queued calls until the monotonic `deadline`, or until a socket is readable."""
        wakeup_fd = self.call_queue.wakeup_fd
        while self.clock.get_monotonic_time() < deadline:
            if self.clock.wait_for_input([wakeup_fd, *sockets], deadline) != [wakeup_fd]:
                return
            self.call_queue.run_pending_calls()

    def _may_store_frames(self) -> bool:
        """Return whether both the disk and the clock are usable."""
        return self._write_guard.may_write and not self._clock_monitor.is_unreliable

    def _run_storage_step(self) -> None:
        """Run one step of each task that writes: alerts, maintenance, periods and analysis."""
        self.site_monitor.flush_alerts()
        self._maintenance.run_step(self.clock.get_utc_time(), self.clock.get_monotonic_time())
        has_worked, has_stored_period = self.pipeline.run_finalizer_step()
        self.is_busy |= has_worked
        if has_stored_period:
            self.analysis.invalidate_results()
            self.site_monitor.reload_stored_metrics()
        if self.analysis.run_step(may_start=not self.is_busy):
            self.site_monitor.reload_stored_metrics()
