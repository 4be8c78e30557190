"""Runs the hub, and reopens it when [hub] changes, a database is corrupt or its disk recovers."""

import logging
import math
import os
import resource
import sqlite3
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import zmq

from floorflow_common import keys
from floorflow_common.errors import DiskError, InputError
from floorflow_common.filesystem import check_writable, is_directory_locked
from floorflow_common.sqlite import DatabaseCorruptError
from floorflow_common.system import SystemdNotifier

from .application import READY_MESSAGE, open_hub
from .core.clock import SYSTEM_CLOCK, Clock
from .core.settings import HubSettings
from .core.settings_store import SettingsStore
from .inputs.nodes.server import bind_node_socket
from .service.main_loop import HubService
from .storage.database import DATABASE_FILE_NAME
from .web.server import create_listening_socket
from .web.tls import ServerCertificate

log = logging.getLogger("floorflow.hub")

MIN_RECOVERY_INTERVAL_SECONDS = 60.0  # Corruption that recurs sooner is not recoverable.


class HubSupervisor:
    """Owns the running `hub`. New [hub] values that cannot be used leave the previous ones."""

    hub: HubService

    def __init__(
        self, settings_path: Path, clock: Clock = SYSTEM_CLOCK, *, is_analysis_enabled: bool = True
    ) -> None:
        """Open the hub. Raise InputError if the settings cannot be used."""
        self._settings_store = SettingsStore(settings_path)
        self._config_directory = settings_path.parent
        self._clock = clock
        self._is_analysis_enabled = is_analysis_enabled
        self._stack = ExitStack()
        self._last_failure_time = -math.inf
        self._accepted_settings: HubSettings | None = None  # Validated, and not yet in use.
        self._failure: tuple[object, str] | None = None  # The settings that failed, and the cause.
        self._open_hub(self._settings_store.settings.hub)

    def run_iteration(self) -> None:
        """Run one iteration of the hub's main loop, and reopen the hub if that is needed."""
        try:
            self.hub.run_iteration()
        except (sqlite3.DatabaseError, DatabaseCorruptError) as error:
            now = self._clock.get_monotonic_time()
            if now - self._last_failure_time < MIN_RECOVERY_INTERVAL_SECONDS:
                raise InputError(
                    f"the hub's databases keep failing ({error}); check the disk"
                ) from None
            self._last_failure_time = now
            log.error("checking the databases, after: %s", error)
            self.hub.needs_reopening = True
        if new_settings := self._accepted_settings:
            self._accepted_settings = None
            try:
                self._open_hub(new_settings)
            except (InputError, OSError) as error:
                self._failure = self._settings_store.settings, str(error)
                self._open_hub(self._active_settings)
        elif self.hub.needs_reopening:
            self._open_hub(self._active_settings)

    def close(self) -> None:
        self._stack.close()

    def _open_hub(self, hub_settings: HubSettings) -> None:
        """Close any open hub, and open one with `hub_settings` as its [hub] table."""
        self._stack.close()
        settings = self._settings_store.settings
        if settings.hub != hub_settings:
            settings = msgspec.structs.replace(settings, hub=hub_settings)
        hub_context = open_hub(
            settings,
            self._config_directory,
            settings_store=self._settings_store,
            clock=self._clock,
            is_analysis_enabled=self._is_analysis_enabled,
        )
        try:
            self.hub = self._stack.enter_context(hub_context)
        except sqlite3.DatabaseError as error:
            raise DiskError(
                f"the hub's databases cannot be opened ({error}); check the disk"
            ) from None
        self._active_settings = hub_settings
        self.hub.problem_monitor.add_check("hub", self._check_hub_settings)
        address = self.hub.node_server.address
        log.info("%s %s for %d cameras", READY_MESSAGE, address, len(settings.cameras))

    def _check_hub_settings(self) -> str | None:
        """Accept a changed [hub] table if it can be used now, or else return why it cannot."""
        settings = self._settings_store.settings
        if settings.hub == self._active_settings:
            return None
        try:
            # Each attempt would interrupt the hub, so one that failed waits for the next edit.
            if self._failure and self._failure[0] is settings:
                raise InputError(self._failure[1])
            self._validate_data_directory(self._config_directory / settings.hub.data)
            self._validate_listeners(settings.hub)
        except (InputError, OSError) as error:
            return f"the previous values of [hub] are in use: {error}"
        self._accepted_settings = settings.hub
        return None

    def _validate_data_directory(self, directory: Path) -> None:
        """Raise InputError unless `directory` is in use, or is another copy of a hub's data."""
        if directory.resolve() == self.hub.data_directory.resolve():
            return
        # A mistyped path would start an empty site, with a key that no node accepts.
        for name in (keys.SECRET_KEY_FILE_NAME, DATABASE_FILE_NAME):
            if not (directory / name).is_file():
                raise InputError(
                    f"{directory} has no {name}; to change `data`, stop the hub and move "
                    f"{self.hub.data_directory} there"
                )
        if is_directory_locked(directory):
            raise InputError(f"another floorflow is using {directory}; stop it first")
        check_writable(directory)

    def _validate_listeners(self, settings: HubSettings) -> None:
        """Raise InputError for a bad certificate, or a port that another program has bound."""
        if settings.certificate:
            ServerCertificate(settings, self._config_directory)
        own_ports = self._active_settings.web_port, self.hub.node_server.port
        if settings.web_port not in own_ports:
            create_listening_socket(settings.web_host, settings.web_port).close()
        if settings.listen.rpartition(":")[2] not in map(str, own_ports):
            with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
                bind_node_socket(socket, settings.listen)


def supervise_hub(settings_path: Path, stop_event: threading.Event) -> None:
    """Run the hub until `stop_event` is set."""
    os.umask(0o077)  # The hub's files are private even in a directory that is not.
    # Each node and each browser takes a descriptor, and the usual soft limit is 1,024.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    notifier = SystemdNotifier()
    with closing(HubSupervisor(settings_path)) as supervisor:
        while not stop_event.is_set():
            supervisor.run_iteration()
            notifier.send_heartbeat(SYSTEM_CLOCK.get_monotonic_time())
