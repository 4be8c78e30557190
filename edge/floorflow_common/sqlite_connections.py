"""SQLite connections, including those to databases on a disk that cannot be written.

A database in WAL mode needs a writable shared-memory file even to be read. The functions here
read it without one, and can substitute a copy in memory on which migrations can run.
"""

import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

MAX_MEMORY_COPY_BYTES = 256 << 20  # A larger database is read in place.
# The primary result codes with which SQLite fails to create or extend the shared-memory file.
_DISK_ERROR_CODES = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
)

_substitutes: dict[Path, DatabaseSubstitute] = {}  # By resolved path.


class DatabaseSubstitute:
    """Redirects this process's connections to `path` until `close`, so that none writes to disk."""

    def __init__(self, path: Path, fallback_paths: Iterable[Path] = ()) -> None:
        """Use the first readable one of `path` and `fallback_paths`, or else an empty database."""
        self._path = path.resolve()
        self._uri = f"{self._path.as_uri()}?vfs=memdb"
        self._large_path: Path | None = None
        self._writers: list[sqlite3.Connection] = []
        for source_path in (path, *fallback_paths):
            # A database in memory exists for as long as it has a connection.
            self._owner = sqlite3.connect(self._uri, uri=True)
            with suppress(sqlite3.DatabaseError, OSError):
                self._load_source(source_path)
                break
            self._owner.close()
        else:
            self._owner = sqlite3.connect(self._uri, uri=True)
        _substitutes[self._path] = self

    def connect(self, *, is_writable: bool, is_thread_shared: bool) -> sqlite3.Connection:
        """Open a connection. A database that was too large to copy rejects every write."""
        if self._large_path:
            return _connect_without_writing(self._large_path, is_thread_shared)
        connection = sqlite3.connect(self._uri, uri=True, check_same_thread=not is_thread_shared)
        if is_writable:
            self._writers.append(connection)
        return connection

    def reject_writes(self) -> None:
        """Make the open connections fail as on a read-only disk, since the copy is not durable."""
        for connection in self._writers:
            connection.execute("PRAGMA query_only = ON")

    def close(self) -> None:
        del _substitutes[self._path]
        self._owner.close()

    def _load_source(self, source_path: Path) -> None:
        """Copy `source_path` to memory, or select it for reading in place."""
        size_bytes = source_path.stat().st_size
        if not size_bytes:
            raise sqlite3.DatabaseError(f"{source_path} is empty")
        with closing(_connect_without_writing(source_path)) as source:
            if size_bytes > MAX_MEMORY_COPY_BYTES:
                source.execute("SELECT count(*) FROM sqlite_master")
                self._large_path = source_path
            else:
                source.execute("VACUUM INTO ?", [self._uri])


def is_substituted(path: Path) -> bool:
    """Return whether a `DatabaseSubstitute` stands in for `path`."""
    return path.resolve() in _substitutes


def connect_database(
    path: Path, *, is_writable: bool, is_thread_shared: bool = False
) -> sqlite3.Connection:
    """Connect to the existing database `path`, or to its substitute."""
    path = path.resolve()
    if substitute := _substitutes.get(path):
        return substitute.connect(is_writable=is_writable, is_thread_shared=is_thread_shared)
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode={'rw' if is_writable else 'ro'}",
        uri=True,
        check_same_thread=not is_thread_shared,
    )
    if not is_writable:
        try:
            connection.execute("PRAGMA schema_version").fetchall()
        except sqlite3.DatabaseError as error:
            connection.close()
            if error.sqlite_errorcode & 0xFF not in _DISK_ERROR_CODES:
                raise
            # A writer would have created the shared-memory file, so there is none to lock out.
            return _connect_without_writing(path, is_thread_shared)
    return connection


def _connect_without_writing(path: Path, is_thread_shared: bool = False) -> sqlite3.Connection:
    """Open `path` read-only, with no locks and with the index of its WAL in memory."""
    has_wal = path.with_name(f"{path.name}-wal").exists()
    connection = sqlite3.connect(
        f"{path.resolve().as_uri()}?mode=ro&{'vfs=unix-none' if has_wal else 'immutable=1'}",
        uri=True,
        check_same_thread=not is_thread_shared,
    )
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
    connection.execute("PRAGMA main.locking_mode = EXCLUSIVE")
    return connection
