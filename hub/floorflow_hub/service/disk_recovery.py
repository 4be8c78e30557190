"""Decides when a hub that started on an unwritable disk can open its databases for writing."""

import os
import shutil
import sqlite3
from contextlib import suppress
from pathlib import Path

from floorflow_common.errors import DiskError
from floorflow_common.filesystem import check_writable
from floorflow_hub.pipeline.site_pipeline import SitePipeline
from floorflow_hub.storage.retention import free_disk_space

RETRY_INTERVAL_SECONDS = 600.0
MIN_FREED_BYTES = 1 << 20


class DiskRecoveryMonitor:
    """Tests the disk. Reopening resets the live metrics, so it must be likely to succeed."""

    def __init__(self, pipeline: SitePipeline, data_directory: Path) -> None:
        self._pipeline = pipeline
        self._data_directory = data_directory
        self._initial_free_bytes = shutil.disk_usage(data_directory).free
        # A disk can pass the test, and still be too full for a migration or a restore.
        delay_seconds = RETRY_INTERVAL_SECONDS if self._is_writable() else 0
        self._retry_time = pipeline.clock.get_monotonic_time() + delay_seconds

    def has_recovered(self) -> bool:
        """Delete the files that retention allows, and return whether to reopen the databases."""
        pipeline = self._pipeline
        directory = self._data_directory
        now = pipeline.clock.get_utc_time()
        # After the files it tries to delete maps, which the read-only database rejects.
        with suppress(OSError, sqlite3.OperationalError):
            if os.access(directory, os.W_OK):
                next(free_disk_space(pipeline.database, pipeline.settings, directory, now), None)
        return self._is_writable() and (
            pipeline.clock.get_monotonic_time() >= self._retry_time
            or shutil.disk_usage(directory).free > self._initial_free_bytes + MIN_FREED_BYTES
        )

    def _is_writable(self) -> bool:
        with suppress(DiskError):
            check_writable(self._data_directory)
            return True
        return False
