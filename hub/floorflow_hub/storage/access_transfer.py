"""The part of access.db that a backup holds: the users' names and roles, and the audit log.

No password hash, token or session is copied. A backup cannot know which were revoked after it
was made, so a restored user cannot log in until an admin sets a password.
"""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from floorflow_common.errors import InputError
from floorflow_common.sqlite import open_database

from .access import ACCESS_FILE_NAME, AccessStore, Principal, migrations
from .database import fetch_rows
from .site_record import read_database_id

log = logging.getLogger("floorflow.access")

AUDIT_COLUMNS = "time, who, address, action, detail"
NO_PASSWORD_HASH = b""  # No password matches it.


class AccessSnapshot(msgspec.Struct):
    """The content of one access.db, without its credentials."""

    database_id: str | None
    users: list[Principal]
    token_names: list[str]
    audit_rows: list[tuple[Any, ...]]  # Of AUDIT_COLUMNS, oldest first.


def read_access_snapshot(data_directory: Path) -> AccessSnapshot | None:
    """Read access.db, which a running hub may be writing. Return None if it cannot be read."""
    path = data_directory / ACCESS_FILE_NAME
    if not path.exists():
        return None
    try:
        database = open_database(path, migrations, is_writable=False, check_integrity=True)
    except InputError as error:
        log.warning("the backup has no users and no audit log: %s", error)
        return None
    with closing(database):
        if "audit" not in database.table_names():
            return None
        users = fetch_rows(database, "name, role, points", "users")
        return AccessSnapshot(
            read_database_id(path),
            [Principal(name, role, bool(points)) for name, role, points in users],
            [name for (name,) in fetch_rows(database, "name", "tokens")],
            database.execute(f"SELECT {AUDIT_COLUMNS} FROM audit ORDER BY id").fetchall(),
        )


def stage_merged_access(
    snapshot: AccessSnapshot, data_directory: Path, staging_directory: Path
) -> list[str]:
    """Write a copy of any present access.db, with `snapshot` added. Return the added users."""
    path = data_directory / ACCESS_FILE_NAME
    staged_path = staging_directory / ACCESS_FILE_NAME
    staged_path.touch(mode=0o600)
    if path.exists():
        AccessStore(data_directory).close()  # Replaces a corrupt one.
        with closing(open_database(path, migrations, is_writable=False)) as database:
            database.execute("VACUUM INTO ?", [str(staged_path)])
    with closing(AccessStore(staging_directory)) as store:
        present_names = {user.name for user in store.list_principals("users")}
        added_users = [user for user in snapshot.users if user.name not in present_names]
        for user in added_users:
            store.add_user(user, NO_PASSWORD_HASH)
    with closing(open_database(staged_path, migrations)) as database, database.atomic():
        present_rows = database.execute(f"SELECT {AUDIT_COLUMNS} FROM audit ORDER BY id").fetchall()
        known_rows = set(present_rows)
        rows = [row for row in snapshot.audit_rows if row not in known_rows] + present_rows
        database.execute("DELETE FROM audit")  # The log is listed by id, so all are renumbered.
        database.conn.executemany(
            f"INSERT INTO audit ({AUDIT_COLUMNS}) VALUES (?, ?, ?, ?, ?)",
            sorted(rows, key=lambda row: row[0]),
        )
    return [user.name for user in added_users]


def write_audit_entry(
    data_directory: Path, actor: str, action: str, now: float, detail: str
) -> None:
    """Append one entry, whether or not the hub is running. A failure is logged, not raised."""
    try:
        with closing(AccessStore(data_directory)) as store:
            store.write_audit_entry(actor, "", action, now, detail)
    except (InputError, OSError) as error:
        log.error("the %s cannot be written to the audit log: %s", action, error)
