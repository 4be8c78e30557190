"""Opening, migrating and securely deleting SQLite databases."""

import logging
import os
import sqlite3
from contextlib import ExitStack
from pathlib import Path

from sqlite_utils import Database, Migrations

from .errors import DiskError, InputError
from .sqlite_connections import connect_database, is_substituted

log = logging.getLogger("floorflow.database")

SHRED_BLOCK_BYTES = 1 << 16


class DatabaseCorruptError(InputError):
    """A database file is corrupt, or is not a SQLite database."""


def open_database(
    path: Path,
    migrations: Migrations,
    *,
    is_writable: bool = True,
    is_durable: bool = True,
    check_integrity: bool = False,
    is_thread_shared: bool = False,
) -> Database:
    """Open the database at `path`. If `is_writable`, create it (mode 0600, WAL) and migrate it.

    Without `is_durable`, power loss may lose the last commits, but flash wear is much lower.
    `check_integrity` reads the whole file. With `is_thread_shared`, any thread may use the
    connection, and the caller must serialize access.
    """
    is_on_disk = not is_substituted(path)
    if is_on_disk and not path.exists():
        if not is_writable:
            raise InputError(f"{path} does not exist; run the hub to create it")
        path.touch(mode=0o600)
    with ExitStack() as cleanup_on_error:
        try:
            connection = connect_database(
                path, is_writable=is_writable, is_thread_shared=is_thread_shared
            )
            cleanup_on_error.callback(connection.close)
            database = Database(connection, execute_plugins=False)
            known_names = {
                migration.name for migration in migrations.pending(Database(memory=True))
            }
            # This must precede the first table, which `migrations.applied` creates.
            if is_writable and not database.table_names():
                database.execute("PRAGMA auto_vacuum = INCREMENTAL")
            if any(migration.name not in known_names for migration in migrations.applied(database)):
                raise InputError(f"{path} was written by a newer floorflow; upgrade to open it")
            if (
                check_integrity
                and (result := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok"
            ):
                raise sqlite3.DatabaseError(result)
            if is_writable and is_on_disk:
                database.enable_wal()
                database.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
                database.execute("PRAGMA secure_delete = ON")
            if is_writable:
                migrations.apply(database)
        except sqlite3.OperationalError as error:
            raise DiskError(f"{path} cannot be opened ({error}); check the disk") from None
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise DatabaseCorruptError(
                f"{path} is corrupt ({error}); restore it or move it aside"
            ) from None
        cleanup_on_error.pop_all()
    return database


def open_or_recreate_database(
    path: Path, migrations: Migrations, *, is_durable: bool = True
) -> Database:
    """Open a database of people's positions, shredding and recreating it if it is corrupt.

    The corrupt file is not kept, since its positions would outlive their retention period.
    """
    try:
        return open_database(path, migrations, is_durable=is_durable, check_integrity=True)
    except DatabaseCorruptError:
        log.error("%s was corrupt, and its frames are lost", path)
        shred_database(path)
        return open_database(path, migrations, is_durable=is_durable)


def list_database_files(path: Path) -> list[Path]:
    """Return those of the WAL file, the shared-memory file and the main file that exist."""
    file_paths = (path.with_name(path.name + suffix) for suffix in ("-wal", "-shm", ""))
    return [file_path for file_path in file_paths if file_path.exists()]


def shred_database(path: Path) -> None:
    """Overwrite each of a database's files with zeros, flush it to disk and delete it."""
    for file_path in list_database_files(path):
        with file_path.open("r+b") as file:
            for _ in range(0, file_path.stat().st_size, SHRED_BLOCK_BYTES):
                file.write(bytes(SHRED_BLOCK_BYTES))
            file.flush()
            os.fsync(file.fileno())
        file_path.unlink()


def truncate_wal(database: Database) -> None:
    """Checkpoint and truncate the write-ahead log, where deleted rows would remain readable."""
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
