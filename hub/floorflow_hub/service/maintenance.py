"""Schedules a running hub's backups, data expiry and disk space recovery."""

import logging
import math
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_common.filesystem import STAGING_PREFIX
from floorflow_common.sqlite import DatabaseCorruptError
from floorflow_hub.core.concurrency import Steps
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage import backup, retention
from floorflow_hub.storage.database import DATABASE_FILE_NAME
from floorflow_hub.storage.inbox import Inbox

log = logging.getLogger("floorflow.upkeep")

CHECK_INTERVAL_SECONDS = 60.0
EXPIRY_INTERVAL_SECONDS = 3600.0
BACKUP_RETRY_DELAY_SECONDS = 300.0


class MaintenanceScheduler:
    """Runs the maintenance tasks in short steps, and the backups on a background thread."""

    def __init__(
        self, settings: SiteSettings, data_directory: Path, inbox: Inbox, database: Database
    ) -> None:
        """Delete any staging directories that a crash left behind."""
        self._settings = settings
        self._data_directory = data_directory
        self._backup_directory = data_directory / backup.BACKUP_DIRECTORY_NAME
        self._inbox = inbox
        self._database = database
        for directory in (data_directory, self._backup_directory):
            for staging_directory in directory.glob(f"{STAGING_PREFIX}*"):
                shutil.rmtree(staging_directory, ignore_errors=True)
        self._backup_executor = ThreadPoolExecutor(1, "backup")
        self._backup_future: Future[Path] | None = None
        self._current_task: Steps[None] | None = None
        self._next_check_time = self._next_expiry_time = self._next_backup_time = -math.inf
        self._was_space_low = False
        self.backup_problem: str | None = None  # Why the last attempt made no backup.

    def apply_settings(self, settings: SiteSettings) -> None:
        """Use `settings` from the next check on."""
        self._settings = settings

    def run_step(self, utc_now: float, monotonic_now: float) -> None:
        """Run one step of any due task. Raises DatabaseCorruptError if a backup finds that."""
        task, self._current_task = self._current_task, None  # A task that raises is dropped.
        if task is None and monotonic_now >= self._next_check_time:
            task = self._run_due_tasks(utc_now, monotonic_now)
            self._next_check_time = monotonic_now + CHECK_INTERVAL_SECONDS
        if task and next(task, StopIteration) is not StopIteration:
            self._current_task = task
        if self._backup_future and self._backup_future.done():
            future, self._backup_future = self._backup_future, None
            self._rotate_backups(future)

    def close(self) -> None:
        self._backup_executor.shutdown()

    def _run_due_tasks(self, utc_now: float, monotonic_now: float) -> Steps[None]:
        """Free disk space if it is low, then delete expired data and start a backup if due."""
        settings = self._settings
        directory = self._data_directory
        yield from retention.free_disk_space(self._database, settings, directory, utc_now)
        is_space_low = retention.is_disk_space_low(settings, directory)
        if is_space_low and not self._was_space_low:
            log.error(
                "under %d MB are free in %s, and nothing more can be deleted",
                settings.keep.free_mb,
                directory,
            )
        self._was_space_low = is_space_low
        if monotonic_now >= self._next_expiry_time:
            self._next_expiry_time = monotonic_now + EXPIRY_INTERVAL_SECONDS
            self._inbox.delete_expired_state(utc_now, 3600 * settings.keep.points_hours)
            yield from retention.delete_expired_data(self._database, settings, directory, utc_now)
        has_recent_backup = any(
            0 <= utc_now - backup.parse_backup_time(path) < 3600 * settings.keep.backup_hours
            for path in backup.list_backups(self._backup_directory)
        )
        if has_recent_backup:
            self.backup_problem = None
        elif not (self._backup_future or monotonic_now < self._next_backup_time):
            self._next_backup_time = monotonic_now + BACKUP_RETRY_DELAY_SECONDS
            # A backup may use half of the reserved space, since the oldest one is then deleted.
            database_bytes = (directory / DATABASE_FILE_NAME).stat().st_size
            if shutil.disk_usage(directory).free > database_bytes + settings.keep.free_mb * 1e6 / 2:
                self._backup_future = self._backup_executor.submit(
                    backup.create_backup, directory, utc_now
                )
            else:
                self.backup_problem = f"{directory} has no space for a backup; free some"

    def _rotate_backups(self, future: Future[Path]) -> None:
        """Delete the backups beyond `keep.backups` once `future` made one, or keep its error."""
        try:
            new_path = future.result()
        except DatabaseCorruptError:
            raise
        except (InputError, OSError) as error:
            self.backup_problem = f"the backup failed: {error}"
            return
        paths = backup.list_backups(self._backup_directory)
        index = paths.index(new_path)
        # A backup with a later time came from a wrong clock, and must not count as the newest.
        for path in paths[:index] + paths[index + self._settings.keep.backups :]:
            path.unlink()
