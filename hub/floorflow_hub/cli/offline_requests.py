"""Applies and audits API requests for a stopped hub, or for the output directory of `analyze`."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_common.filesystem import lock_directory, stage_files
from floorflow_hub.core.audit_details import COMMAND_OPERATION_IDS, encode_detail, format_action
from floorflow_hub.storage.access import CLI_PRINCIPAL, AccessStore
from floorflow_hub.storage.backup import create_pre_migration_backup
from floorflow_hub.storage.database import DATABASE_FILE_NAME, open_hub_database
from floorflow_hub.storage.inventory import has_occupancy_maps
from floorflow_hub.storage.replaced_values import CHANGE_LOADERS
from floorflow_hub.storage.stored_settings import load_stored_settings


def apply_requests(
    data_directory: Path,
    path: str,
    bodies: Iterable[Mapping[str, Any]],
    handle_request: Callable[[Database, Mapping[str, Any]], object] | None,
) -> list[object]:
    """Lock the directory, handle all `bodies` in one transaction, and return the responses.

    The requests are audited if the directory is a hub's, and a change reruns the analysis. Without
    `handle_request`, floorflow.db is only read, and so is not migrated.
    """
    # Only an import can start a new history.
    if path != "/imports" and not (data_directory / DATABASE_FILE_NAME).exists():
        raise InputError(
            f"{data_directory} has no {DATABASE_FILE_NAME}; "
            "give a hub's data directory or the --out of analyze"
        )
    action = format_action(COMMAND_OPERATION_IDS[path])
    with lock_directory(data_directory):
        if handle_request:
            create_pre_migration_backup(data_directory, time.time())
        with open_hub_database(data_directory, is_writable=bool(handle_request)) as database:
            initial_change_count = database.conn.total_changes
            responses, details = [], []
            with database.atomic():
                for body in bodies:
                    details.append(_describe_request(database, action, body))
                    responses.append(handle_request and handle_request(database, body))
            settings, is_live = load_stored_settings(database)
            if is_live:
                _write_audit_entries(data_directory, action, details)
            if database.conn.total_changes > initial_change_count and has_occupancy_maps(database):
                from .reanalysis import update_results  # Lazily, to keep an export fast.

                with stage_files(data_directory) as staging_directory:
                    update_results(database, settings, staging_directory, is_live=is_live)
    return responses


def _describe_request(database: Database, action: str, body: Mapping[str, Any]) -> str:
    """Return the audit detail of a request that is about to be applied."""
    load_changes = CHANGE_LOADERS.get(action)
    changes = (
        load_changes(database, load_stored_settings(database)[0], body) if load_changes else {}
    )
    return encode_detail(body, changes)


def _write_audit_entries(data_directory: Path, action: str, details: Sequence[str]) -> None:
    """Write the entries that a running hub would write, but with no client address."""
    with closing(AccessStore(data_directory)) as access_store:
        for detail in details:
            access_store.write_audit_entry(CLI_PRINCIPAL.name, "", action, time.time(), detail)
