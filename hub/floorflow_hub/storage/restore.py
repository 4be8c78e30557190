"""Restores a backup on request, or in place of a corrupt database.

A restore deletes nothing: the files that it replaces move to the quarantine directory.
"""

import logging
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from floorflow_common.errors import DiskError, InputError
from floorflow_common.filesystem import lock_directory
from floorflow_common.sqlite import DatabaseCorruptError
from floorflow_hub.core.settings import SiteSettings

from .access import CLI_PRINCIPAL
from .access_transfer import write_audit_entry
from .backup import BACKUP_DIRECTORY_NAME, create_pre_migration_backup, list_backups, verify_backup
from .database import DATABASE_FILE_NAME, open_hub_database
from .gaps import record_data_loss
from .restore_transaction import RestoreTransaction, finish_restore
from .site_bundle import BUNDLE_TABLE_NAME, load_bundle
from .site_record import find_settings_path
from .site_restore import SiteRestorer
from .stored_settings import load_stored_settings

log = logging.getLogger("floorflow.upkeep")

RESTORE_ACTION = "restore"
HUB_ACTOR = "(hub)"


def restore_backup(
    data_directory: Path,
    backup_path: Path | None,
    now: float,
    *,
    settings_path: Path | None = None,
    passphrase: str | None = None,
    replace_settings: bool = False,
    without_secrets: bool = False,
) -> str:
    """Restore `backup_path`, or the newest valid backup, and return a summary for the user.

    `without_secrets` ignores the bundle, which leaves the settings that floorflow.db stores.
    """
    if backup_path:
        verify_backup(backup_path)
    elif not (backup_path := _find_newest_valid_backup(data_directory)):
        raise InputError(
            f"{data_directory / BACKUP_DIRECTORY_NAME} has no valid backup; specify a file"
        )
    bundle = None if without_secrets else load_bundle(backup_path, passphrase)
    with lock_directory(data_directory):
        finish_restore(data_directory, now)
        notes = []
        with closing(RestoreTransaction(data_directory, now)) as transaction:
            try:
                if stored_settings := _stage_database(transaction, backup_path, now):
                    settings_path = settings_path or find_settings_path(data_directory)
                    restorer = SiteRestorer(transaction, bundle, settings_path)
                    restorer.stage_site(stored_settings, replace_settings=replace_settings)
                    notes = restorer.notes
            except sqlite3.OperationalError as error:
                raise DiskError(
                    f"{data_directory} cannot be written ({error}); check the disk"
                ) from None
            lines = [_describe_outcome(backup_path, transaction.commit()), *notes]
        if stored_settings:
            detail = " ".join(lines)
            write_audit_entry(data_directory, CLI_PRINCIPAL.name, RESTORE_ACTION, now, detail)
    return "\n".join(lines)


def recover_database(data_directory: Path, now: float) -> None:
    """Replace a corrupt or missing database with the newest valid backup, or else an empty one.

    An interrupted restore is finished first. A missing database with no backups is a first start,
    and needs no recovery. The caller must hold the lock on `data_directory`.
    """
    finish_restore(data_directory, now)
    path = data_directory / DATABASE_FILE_NAME
    if path.exists() and path.stat().st_size:
        with (
            suppress(DatabaseCorruptError),
            open_hub_database(data_directory, is_writable=False, check_integrity=True),
        ):
            return
    elif not list_backups(data_directory / BACKUP_DIRECTORY_NAME):
        return
    backup_path = _find_newest_valid_backup(data_directory)
    with closing(RestoreTransaction(data_directory, now)) as transaction:
        _stage_database(transaction, backup_path, now)
        outcome = _describe_outcome(backup_path, transaction.commit())
    message = f"{path} was corrupt or missing. {outcome}"
    log.error("%s", message)
    write_audit_entry(data_directory, HUB_ACTOR, RESTORE_ACTION, now, message)


def _find_newest_valid_backup(data_directory: Path) -> Path | None:
    """Return the newest backup that is not corrupt, or None."""
    for path in list_backups(data_directory / BACKUP_DIRECTORY_NAME):
        with suppress(DatabaseCorruptError):
            verify_backup(path)
            return path
    return None


def _stage_database(
    transaction: RestoreTransaction, backup_path: Path | None, now: float
) -> SiteSettings | None:
    """Stage `backup_path`, or an empty database. Return its stored settings if it is a hub's."""
    if backup_path:
        staged_path = transaction.directory / DATABASE_FILE_NAME
        staged_path.touch(mode=0o600)
        shutil.copyfile(backup_path, staged_path)
        with closing(sqlite3.connect(staged_path)) as connection:
            connection.execute("PRAGMA secure_delete = ON")
            connection.execute(f"DROP TABLE IF EXISTS {BUNDLE_TABLE_NAME}")
        create_pre_migration_backup(transaction.data_directory, now, transaction.directory)
    with open_hub_database(transaction.directory, is_writable=True) as database:
        record_data_loss(database, now, "database restored")
        if not database.table("site").count:
            return None
        settings, is_live = load_stored_settings(database)
    return settings if is_live else None


def _describe_outcome(backup_path: Path | None, quarantine_path: Path | None) -> str:
    """Return the first line of a restore's summary."""
    outcome = (
        f"{backup_path} is restored"
        if backup_path
        else "There is no backup, so a new one is started"
    )
    old_file_note = f" The old file is {quarantine_path}." if quarantine_path else ""
    return f"{outcome}; what came after it is a gap.{old_file_note}"
