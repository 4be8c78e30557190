"""`floorflow-hub backup` and `restore`: their passphrases, messages and audit entries."""

import sys
import time
from pathlib import Path

from floorflow_common.errors import InputError
from floorflow_hub.storage.access import CLI_PRINCIPAL
from floorflow_hub.storage.access_transfer import write_audit_entry
from floorflow_hub.storage.backup import create_backup
from floorflow_hub.storage.restore import restore_backup
from floorflow_hub.storage.site_bundle import (
    PASSPHRASE_FILE_NAME,
    is_bundle_encrypted,
    is_hub_directory,
    read_passphrase,
)


def run_backup_command(
    data_directory: Path, output_path: Path | None, passphrase_path: Path | None
) -> None:
    """Write and audit a backup, and say on standard error how its secrets are protected."""
    if passphrase_path and not output_path:
        raise InputError("--passphrase-file needs --out; the hub's own backups are not encrypted")
    passphrase = read_passphrase(passphrase_path) if passphrase_path else None
    path = create_backup(data_directory, time.time(), output_path, passphrase=passphrase)
    print(f"Verified: {path}")
    if not is_hub_directory(data_directory):
        return
    is_encrypted = is_bundle_encrypted(path)
    detail = f"{path.absolute()}, with {'' if is_encrypted else 'un'}encrypted settings and keys"
    write_audit_entry(data_directory, CLI_PRINCIPAL.name, "backup", time.time(), detail)
    if is_encrypted and not passphrase:
        print(
            f"Others can read the files in {path.parent}, so the backup's settings and keys are "
            f"encrypted. Keep a copy of {data_directory / PASSPHRASE_FILE_NAME} on another disk.",
            file=sys.stderr,
        )


def run_restore_command(
    data_directory: Path,
    backup_path: Path | None,
    settings_path: Path | None,
    passphrase_path: Path | None,
    *,
    replace_settings: bool,
    without_secrets: bool,
) -> None:
    """Restore a backup, by default with the data directory's passphrase, and print a summary."""
    if not passphrase_path and (data_directory / PASSPHRASE_FILE_NAME).exists():
        passphrase_path = data_directory / PASSPHRASE_FILE_NAME
    summary = restore_backup(
        data_directory,
        backup_path,
        time.time(),
        settings_path=settings_path,
        passphrase=read_passphrase(passphrase_path) if passphrase_path else None,
        replace_settings=replace_settings,
        without_secrets=without_secrets,
    )
    print(summary)
