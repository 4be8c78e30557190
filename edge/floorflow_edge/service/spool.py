"""A persistent FIFO queue of the batches that the hub has not yet committed.

Batches are buffered in memory for a few seconds, so nothing is written to flash while the hub
acknowledges them promptly.
"""

import logging
import math
import shutil
import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgspec
from sqlite_utils import Database, Migrations

from floorflow_common import protocol
from floorflow_common.errors import DiskError
from floorflow_common.filesystem import check_writable
from floorflow_common.sqlite import (
    DatabaseCorruptError,
    open_database,
    open_or_recreate_database,
    shred_database,
    truncate_wal,
)

log = logging.getLogger("floorflow.spool")

WRITE_DELAY_SECONDS = 3.0  # Before a batch is written, and between two writes.
MAX_BUFFER_AGE_SECONDS = 600.0  # Applies while the disk cannot be written.
WAL_TRUNCATE_INTERVAL_SECONDS = 60.0
MIN_FREE_BYTES = 200 << 20  # Below this, new batches evict the oldest and the file stops growing.

migrations = Migrations("spool")


@migrations(name="create_batches")
def create_batches_table(database: Database) -> None:
    """Create the table, whose columns are the fields of `_SpoolRow` in the same order."""
    database.execute(
        "CREATE TABLE batches (ticket INTEGER PRIMARY KEY, made REAL NOT NULL, batch BLOB NOT NULL)"
    )


class _SpoolRow(NamedTuple):
    """A batch in the memory buffer or in the database."""

    batch_id: int
    created_at: float  # Spool time: monotonic seconds that resume from the newest row on a restart.
    encoded_batch: bytes


class Spool:
    """The queue. Batches expire after `retention_seconds` of running time; `now` is monotonic."""

    def __init__(self, path: Path, retention_seconds: float, now: float) -> None:
        self._path = path
        self._retention_seconds = retention_seconds
        self._is_disk_failing = False
        self._open_database()
        first_id, last_id, newest_time = self._database.execute(
            "SELECT coalesce(min(ticket), 1), coalesce(max(ticket), 0), max(made) FROM batches"
        ).fetchone()
        self._clock_offset = (newest_time or 0) - now
        # Batches up to `_released_id` are acknowledged or expired; their rows are deleted later.
        self._released_id = self._deleted_id = first_id - 1
        self.last_batch_id: int = last_id
        self._written_id = last_id
        self._buffer: deque[_SpoolRow] = deque()
        self._next_flush_time = self._next_truncate_time = now
        self._needs_wal_truncate = True
        # A spool that is full at startup was overflowing before the restart.
        full_cutoff = (newest_time or 0) - retention_seconds + 2 * WRITE_DELAY_SECONDS
        self.has_overflowed = self._read_oldest_time() <= full_cutoff and last_id > 0

    def append_batches(self, batches: list[protocol.FrameBatch], now: float) -> None:
        """Assign consecutive IDs to `batches`, and add them to the memory buffer."""
        for batch in batches:
            self.last_batch_id += 1
            self._buffer.append(
                _SpoolRow(
                    self.last_batch_id, now + self._clock_offset, protocol.encode_message(batch)
                )
            )

    def read_oldest_batches(self, max_bytes: int) -> tuple[int, list[protocol.FrameBatch]]:
        """Return an ID for `release_batches`, and the oldest batches that fit in `max_bytes`.

        The first batch is returned even if it exceeds `max_bytes`.
        """
        last_id = self._released_id
        batches: list[protocol.FrameBatch] = []
        query = "SELECT * FROM batches WHERE ticket > ? AND ticket <= ? ORDER BY ticket"
        with (
            self._handle_database_errors(),
            closing(self._database.execute(query, [last_id, self._written_id])) as rows,
        ):
            for batch_id, _, encoded_batch in chain(rows, self._buffer):
                max_bytes -= len(encoded_batch)
                if max_bytes < 0 and batches:
                    break
                batches.append(msgspec.msgpack.decode(encoded_batch, type=protocol.FrameBatch))
                last_id = batch_id
        return last_id, batches

    def release_batches(self, last_id: int) -> None:
        """Discard the batches up to `last_id`, which the hub has committed."""
        self._discard_batches(min(last_id, self.last_batch_id))
        self.has_overflowed = False

    def is_empty(self) -> bool:
        return self._released_id >= self.last_batch_id

    def flush_and_expire(self, now: float) -> None:
        """Write the buffer once it is old enough, and delete released and expired batches.

        It does so at most once in WRITE_DELAY_SECONDS.
        """
        if now < self._next_flush_time:
            return
        self._next_flush_time = now + WRITE_DELAY_SECONDS
        if self._is_read_only:
            with suppress(DiskError):
                check_writable(self._path.parent)
                self._database.close()
                self._open_database()
        spool_time = now + self._clock_offset
        while self._buffer and self._buffer[0].created_at < spool_time - MAX_BUFFER_AGE_SECONDS:
            self._buffer.popleft()
            self._record_overflow()
        with self._handle_database_errors():
            self._expire_batches(spool_time - self._retention_seconds)
            self._commit_changes(
                flush_buffer=bool(self._buffer)
                and self._buffer[0].created_at <= spool_time - WRITE_DELAY_SECONDS
            )
            if self._needs_wal_truncate and now >= self._next_truncate_time:
                truncate_wal(self._database)
                self._next_truncate_time = now + WAL_TRUNCATE_INTERVAL_SECONDS
                self._needs_wal_truncate = False

    def close(self) -> None:
        """Write the buffer and close the database."""
        with self._handle_database_errors():
            self._commit_changes(flush_buffer=True)
        self._database.close()

    def _open_database(self) -> None:
        """Open the file for writing, or else for reading, so that its batches are still sent."""
        try:
            check_writable(self._path.parent)
            self._database = open_or_recreate_database(self._path, migrations, is_durable=False)
            self._is_read_only = False
        except (DiskError, OSError) as error:
            self._record_disk_error(error)
            self._database = _open_read_only(self._path)
            self._is_read_only = True

    def _record_disk_error(self, error: Exception) -> None:
        """Log `error`, unless writes were already failing."""
        if not self._is_disk_failing:
            log.error("%s cannot be written (%s); frames wait in memory", self._path, error)
        self._is_disk_failing = True

    def _discard_batches(self, last_id: int) -> None:
        """Mark the batches up to `last_id` as released, and remove them from the buffer."""
        self._released_id = max(self._released_id, last_id)
        while self._buffer and self._buffer[0].batch_id <= last_id:
            self._buffer.popleft()

    def _read_oldest_time(self) -> float:
        """Return the spool time of the oldest unreleased batch on disk, or infinity if none."""
        query = "SELECT made FROM batches WHERE ticket > ? ORDER BY ticket LIMIT 1"
        row = self._database.execute(query, [self._released_id]).fetchone()
        return row[0] if row else math.inf

    def _expire_batches(self, cutoff_time: float) -> None:
        """Discard the batches on disk that were created before `cutoff_time`.

        If disk space is low, also discard as long a span as the buffer is about to add, but keep
        the last MAX_BUFFER_AGE_SECONDS.
        """
        oldest_time = self._read_oldest_time()
        if self._buffer and shutil.disk_usage(self._path.parent).free < MIN_FREE_BYTES:
            newest_time = self._buffer[-1].created_at
            eviction_time = min(
                oldest_time + newest_time - self._buffer[0].created_at + WRITE_DELAY_SECONDS,
                newest_time - MAX_BUFFER_AGE_SECONDS,
            )
            cutoff_time = max(cutoff_time, eviction_time)
        if oldest_time < cutoff_time:
            query = "SELECT ticket - 1 FROM batches WHERE made >= ? ORDER BY ticket LIMIT 1"
            row = self._database.execute(query, [cutoff_time]).fetchone()
            self._discard_batches(row[0] if row else self._written_id)
            self._record_overflow()

    def _commit_changes(self, *, flush_buffer: bool) -> None:
        """In one transaction, delete the released rows and, if `flush_buffer`, write the buffer."""
        deletable_id = min(self._released_id, self._written_id)
        rows = list(self._buffer) if flush_buffer else []
        if deletable_id > self._deleted_id or rows:
            with self._database.atomic():
                self._database.execute("DELETE FROM batches WHERE ticket <= ?", [deletable_id])
                self._database.conn.executemany("INSERT INTO batches VALUES (?, ?, ?)", rows)
            self._needs_wal_truncate |= deletable_id > self._deleted_id
            self._deleted_id = deletable_id
            self._is_disk_failing = False
        if rows:
            self._written_id = rows[-1].batch_id
            self._buffer.clear()

    def _record_overflow(self) -> None:
        """Set `has_overflowed`, and log a warning unless it was already set."""
        if not self.has_overflowed:
            log.warning("the spool is full, so its oldest frames are being lost")
        self.has_overflowed = True

    @contextmanager
    def _handle_database_errors(self) -> Iterator[None]:
        """Log and suppress errors, so that new frames are still sent. Recreate a corrupt file."""
        try:
            yield
        except sqlite3.OperationalError as error:
            self._record_disk_error(error)
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            log.error("%s is corrupt (%s); its frames are lost", self._path, error)
            self._database.close()
            with suppress(OSError):
                shred_database(self._path)
            self._open_database()
            self._discard_batches(self._written_id)


def _open_read_only(path: Path) -> Database:
    """Open the spool `path` read-only. If it is missing or corrupt, return an empty spool."""
    if path.exists():
        with suppress(DiskError, DatabaseCorruptError):
            database = open_database(path, migrations, is_writable=False, check_integrity=True)
            if not migrations.pending(database):
                return database
            database.close()
    database = Database(memory=True)
    migrations.apply(database)
    database.execute("PRAGMA query_only = ON")
    return database
