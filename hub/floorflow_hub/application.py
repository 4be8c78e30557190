"""Wires the hub's components together."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from floorflow_common import keys
from floorflow_common.errors import DiskError
from floorflow_common.filesystem import check_writable, lock_directory
from floorflow_common.sqlite_connections import DatabaseSubstitute

from .core.clock import SYSTEM_CLOCK, Clock
from .core.settings import SiteSettings
from .core.settings_store import SettingsStore
from .inputs.nodes.enrollment import InvitationRegistry
from .inputs.nodes.server import NodeServer
from .outputs.publisher import FeedPublisher
from .pipeline.site_pipeline import SitePipeline
from .service.analysis_scheduler import AnalysisScheduler
from .service.controller import HubController
from .service.main_loop import HubService
from .service.monitor import SiteMonitor
from .service.settings_audit import SettingsAuditor
from .storage.access import ACCESS_FILE_NAME, AccessStore
from .storage.alerts import load_outbox
from .storage.backup import BACKUP_DIRECTORY_NAME, create_pre_migration_backup, list_backups
from .storage.database import DATABASE_FILE_NAME, open_hub_database
from .storage.gaps import record_data_loss
from .storage.inbox import INBOX_FILE_NAME, Inbox
from .storage.periods import DataOrigin
from .storage.restore import recover_database
from .web.app import create_app
from .web.server import start_web_server

READY_MESSAGE = "listening on"  # Programs that start a hub wait for this log line.


class _Storage(NamedTuple):
    """The open databases. With a `disk_error`, they are substitutes that reject every write."""

    pipeline: SitePipeline
    access_store: AccessStore
    disk_error: str | None


@contextmanager
def open_pipeline(
    settings: SiteSettings, data_directory: Path, origin: DataOrigin, clock: Clock
) -> Iterator[SitePipeline]:
    """Lock `data_directory`, recover and open its databases, and yield the pipeline over them."""
    with lock_directory(data_directory):
        check_writable(data_directory)
        recover_database(data_directory, clock.get_utc_time())
        create_pre_migration_backup(data_directory, clock.get_utc_time())
        with _open_databases(settings, data_directory, origin, clock) as pipeline:
            yield pipeline


@contextmanager
def open_hub(
    settings: SiteSettings,
    config_directory: Path,
    origin: DataOrigin = "cameras",
    settings_store: SettingsStore | None = None,
    *,
    clock: Clock = SYSTEM_CLOCK,
    is_analysis_enabled: bool = True,
) -> Iterator[HubService]:
    """Open the pipeline, the feeds and both servers. The caller calls `run_iteration` in a loop.

    Paths in `settings` are relative to `config_directory`. If the disk cannot be written, the hub
    stores nothing, and sets `needs_reopening` once it can.
    """
    data_directory = config_directory / settings.hub.data
    settings_store = settings_store or SettingsStore(config_directory / "site.toml", settings)
    with ExitStack() as stack:
        pipeline, access_store, disk_error = stack.enter_context(
            _open_storage(settings, data_directory, origin, clock)
        )
        hub_key = keys.load_public_key(data_directory)
        invitations = InvitationRegistry(
            settings_store,
            hub_key,
            lambda node_name, action: access_store.write_audit_entry(
                f"node {node_name}", "", action, clock.get_utc_time()
            ),
            clock,
        )
        node_server = NodeServer(settings, keys.load_secret_key(data_directory), invitations)
        stack.callback(node_server.close)
        publisher = FeedPublisher(
            settings, hub_key, config_directory, load_outbox(pipeline.database)
        )
        stack.callback(publisher.close)
        site_monitor = SiteMonitor(pipeline, publisher)
        analysis = AnalysisScheduler(
            pipeline, data_directory, is_enabled=is_analysis_enabled and not disk_error
        )
        site_monitor.add_condition_source(analysis.evaluate_conditions)
        hub = HubService(
            settings_store,
            data_directory,
            node_server,
            pipeline,
            site_monitor,
            analysis,
            settings_auditor=SettingsAuditor(settings_store, access_store, data_directory),
            startup_disk_error=disk_error,
        )
        stack.callback(hub.close)
        controller = HubController(
            service=hub,
            pipeline=pipeline,
            site_monitor=site_monitor,
            call_queue=hub.call_queue,
            settings_store=settings_store,
            invitations=invitations,
            node_port=node_server.port,
            data_directory=data_directory,
            clock=clock,
        )
        app = create_app(controller, access_store, is_simulated=origin != "cameras")
        web_server = stack.enter_context(start_web_server(app, settings.hub, config_directory))
        hub.problem_monitor.add_check("certificate", web_server.refresh_certificate)
        stack.callback(hub.call_queue.close)
        stack.callback(controller.calibration_job.cancel_calibration)
        yield hub


@contextmanager
def _open_storage(
    settings: SiteSettings, data_directory: Path, origin: DataOrigin, clock: Clock
) -> Iterator[_Storage]:
    """Open the three databases for writing, or else their read-only substitutes."""
    with ExitStack() as stack:
        try:
            pipeline = stack.enter_context(open_pipeline(settings, data_directory, origin, clock))
            access_store = stack.enter_context(closing(AccessStore(data_directory)))
            disk_error = None
        except (DiskError, OSError, sqlite3.OperationalError) as error:
            disk_error = str(error).removesuffix("; check the disk")
            stack.close()
            stack.enter_context(lock_directory(data_directory))
            backup_paths = list_backups(data_directory / BACKUP_DIRECTORY_NAME)
            substitutes = [
                stack.enter_context(closing(DatabaseSubstitute(data_directory / name, fallbacks)))
                for name, fallbacks in (
                    (DATABASE_FILE_NAME, backup_paths),
                    (INBOX_FILE_NAME, []),
                    (ACCESS_FILE_NAME, []),
                )
            ]
            pipeline = stack.enter_context(_open_databases(settings, data_directory, origin, clock))
            access_store = stack.enter_context(closing(AccessStore(data_directory)))
            for substitute in substitutes:
                substitute.reject_writes()
        yield _Storage(pipeline, access_store, disk_error)


@contextmanager
def _open_databases(
    settings: SiteSettings, data_directory: Path, origin: DataOrigin, clock: Clock
) -> Iterator[SitePipeline]:
    """Open and migrate floorflow.db and the inbox, and yield the pipeline over them."""
    with (
        open_hub_database(data_directory, is_writable=True) as database,
        closing(Inbox(data_directory / INBOX_FILE_NAME)) as inbox,
    ):
        if not inbox.camera_progress:
            record_data_loss(database, clock.get_utc_time(), "inbox lost", origin)
        yield SitePipeline(settings, inbox, database, origin, clock)
