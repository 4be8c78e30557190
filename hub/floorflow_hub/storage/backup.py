"""Backups: verified copies of floorflow.db, to which a hub adds the rest of its site.

They use read-only connections, so they can be made while the hub runs.
"""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from floorflow_common.errors import DiskError, InputError
from floorflow_common.filesystem import stage_files
from floorflow_common.sqlite import DatabaseCorruptError, open_database

from .database import DATABASE_FILE_NAME, open_hub_database
from .migrations import migrations
from .site_bundle import (
    collect_bundle,
    is_hub_directory,
    load_or_create_passphrase,
    save_bundle,
    verify_bundle,
)

log = logging.getLogger("floorflow.upkeep")

BACKUP_DIRECTORY_NAME = "backups"
QUARANTINE_DIRECTORY_NAME = "set-aside"
BACKUP_NAME_FORMAT = "floorflow-%Y%m%dT%H%M%SZ.db"


def format_backup_name(timestamp: float) -> str:
    """Return the file name of a backup made at `timestamp`."""
    return datetime.fromtimestamp(timestamp, UTC).strftime(BACKUP_NAME_FORMAT)


def parse_backup_time(path: Path) -> float:
    """Return the Unix time in a backup's file name."""
    return datetime.strptime(path.name, BACKUP_NAME_FORMAT).replace(tzinfo=UTC).timestamp()


def list_backups(directory: Path) -> list[Path]:
    """Return the backups in `directory`, newest first. Files with other names are ignored."""
    return sorted(directory.glob(f"floorflow-{'[0-9]' * 8}T{'[0-9]' * 6}Z.db"), reverse=True)


def create_backup(
    data_directory: Path,
    now: float,
    output_path: Path | None = None,
    *,
    passphrase: str | None = None,
) -> Path:
    """Write a verified backup, by default to the backup directory, and return its path.

    A hub's backup has its `SiteBundle`. That is encrypted with `passphrase`, or with a generated
    one if the file system of `output_path` ignores permissions, as on most USB drives.
    """
    if output_path and output_path.exists():
        raise InputError(f"{output_path} exists already; give --out a new file")
    path = output_path or data_directory / BACKUP_DIRECTORY_NAME / format_backup_name(now)
    with _stage_database_copy(data_directory, path) as staged_path:
        if is_hub_directory(data_directory):
            if output_path and not passphrase and not _is_private(staged_path):
                passphrase = load_or_create_passphrase(data_directory)
            save_bundle(staged_path, collect_bundle(data_directory), passphrase)
    return path


def verify_backup(path: Path) -> None:
    """Raise InputError unless `path` is an intact hub database that this version can open."""
    if not path.is_file():
        raise InputError(f"{path} does not exist or is not a file; specify a backup")
    with closing(
        open_database(path, migrations, is_writable=False, check_integrity=True)
    ) as database:
        if "periods" not in database.table_names():
            raise DatabaseCorruptError(f"{path} is not a floorflow database; specify a backup")
    verify_bundle(path)


def create_pre_migration_backup(
    data_directory: Path, now: float, staging_directory: Path | None = None
) -> None:
    """Copy the database to the quarantine directory if it has pending migrations.

    The copy allows a downgrade. If it cannot be written, the error prevents the migration.
    `staging_directory` holds the database if that is not yet in `data_directory`.
    """
    source_directory = staging_directory or data_directory
    if not (source_directory / DATABASE_FILE_NAME).exists():
        return
    with open_hub_database(source_directory, is_writable=False) as database:
        needs_migration = bool(migrations.applied(database) and migrations.pending(database))
    if needs_migration:
        path = find_quarantine_path(data_directory, now)
        with _stage_database_copy(source_directory, path):
            log.info("migrating the database; a copy from before the migration is in %s", path)


def find_quarantine_path(data_directory: Path, timestamp: float) -> Path:
    """Return the first unused backup path, from `timestamp` on, in the quarantine directory."""
    while (
        path := data_directory / QUARANTINE_DIRECTORY_NAME / format_backup_name(timestamp)
    ).exists():
        timestamp += 1
    return path


@contextmanager
def _stage_database_copy(data_directory: Path, output_path: Path) -> Iterator[Path]:
    """Yield a copy of floorflow.db, which is then verified and renamed to `output_path`."""
    with open_hub_database(data_directory, is_writable=False) as database:
        output_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with stage_files(output_path.parent) as staging_directory:
            staged_path = staging_directory / output_path.name
            staged_path.touch(mode=0o600)
            try:
                database.execute("VACUUM INTO ?", [str(staged_path)])
                yield staged_path
            except sqlite3.OperationalError as error:
                raise DiskError(
                    f"{output_path} cannot be written ({error}); check the disk"
                ) from None
            except sqlite3.DatabaseError as error:
                raise DatabaseCorruptError(
                    f"the database in {data_directory} is corrupt ({error})"
                ) from None
            verify_backup(staged_path)


def _is_private(path: Path) -> bool:
    """Return whether only the owner of `path` can read it."""
    return not path.stat().st_mode & 0o044
