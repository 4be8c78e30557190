"""access.db: users, sessions, API tokens and the audit log, with their roles and permissions.

It is separate from floorflow.db, so that restoring a backup neither reinstates a revoked token
nor truncates the audit log.
"""

import hashlib
import logging
import secrets
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
from sqlite_utils import Database, Migrations

from floorflow_common.errors import InputError
from floorflow_common.sqlite import DatabaseCorruptError, list_database_files, open_database
from floorflow_hub.core.errors import make_write_error

from . import audit_log, sessions
from .audit_log import AuditEntry, AuditFilter
from .database import fetch_rows
from .sessions import ADMIN_SESSION_SECONDS, LINK_USER_NAME, VIEWER_SESSION_SECONDS, Session

log = logging.getLogger("floorflow.access")

ACCESS_FILE_NAME = "access.db"
LAST_USE_RESOLUTION_SECONDS = 60  # So that a poller does not cause a write with each request.
AUDIT_SCAN_ROW_COUNT = 5000  # Searched at a time, as authentication waits for the same lock.
TOKEN_NAME_PREFIX = "(token) "

Role = Literal["admin", "viewer"]
Permission = Literal["viewer", "points", "admin"]
PrincipalTable = Literal["users", "tokens"]


class Principal(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A user or an API token, with its role."""

    name: str
    role: Role
    points: bool  # May read positions. No role implies it: a single point can identify a person.

    def has_permission(self, permission: Permission) -> bool:
        """Return whether the role, or the `points` flag, grants `permission`."""
        return permission in ("viewer", self.role) or (permission == "points" and self.points)


class TokenRecord(Principal, frozen=True):
    """An API token, with the time and client address of its last use, to within a minute."""

    last_used: float | None = None
    last_address: str | None = None


# Both prove read access to the hub's data directory, which already exposes all the data.
LINK_PRINCIPAL = Principal(LINK_USER_NAME, "admin", True)
CLI_PRINCIPAL = Principal("(command)", "admin", True)

migrations = Migrations("access")


@migrations(name="create_tables")
def create_tables(database: Database) -> None:
    """Create the initial schema of access.db."""
    for table in ("users", "tokens"):
        columns = {"name": str, "role": str, "points": int, "digest": bytes}
        database.table(table).create(columns, pk="name")
    database.table("sessions").create({"digest": bytes, "name": str, "until": float}, pk="digest")
    database.table("audit").create(
        {"id": int, "time": float, "who": str, "address": str, "action": str, "detail": str},
        pk="id",
    )
    database.table("audit").create_index(["action"])
    database.table("audit").create_index(["time"])


@migrations(name="add_last_use")
def add_last_use(database: Database) -> None:
    """Add the last use of tokens and sessions, revocable links, and an index for audit limits."""
    for statement in (
        "ALTER TABLE tokens ADD last_used REAL",
        "ALTER TABLE tokens ADD last_address TEXT",
        "ALTER TABLE sessions ADD started REAL",
        "ALTER TABLE sessions ADD last_used REAL",
        "ALTER TABLE sessions ADD address TEXT",
        "ALTER TABLE sessions ADD link BLOB",
        "CREATE TABLE links (digest BLOB PRIMARY KEY, until REAL, revoked INTEGER)",
        "CREATE INDEX idx_audit_who_action ON audit (who, action)",
    ):
        database.execute(statement)


class AccessStore:
    """Thread-safe interface to access.db. Passwords and tokens are stored only as hashes."""

    def __init__(self, data_directory: Path) -> None:
        """Open the database. A corrupt one is renamed, and replaced by an empty one."""
        self._lock = threading.Lock()
        # Logins while the disk cannot be written, by digest: the name and the expiry time. They
        # end with the next successful write, which may be a revocation.
        self._unsaved_sessions: dict[bytes, tuple[str, float]] = {}
        path = data_directory / ACCESS_FILE_NAME
        try:
            self._database = open_database(
                path, migrations, check_integrity=True, is_thread_shared=True
            )
        except DatabaseCorruptError:
            for file in list_database_files(path):
                file.replace(file.with_name(f"damaged-{file.name}"))
            log.error(
                "%s was corrupt and has been renamed to damaged-%s; log in with floorflow-hub link",
                path,
                path.name,
            )
            self._database = open_database(path, migrations, is_thread_shared=True)

    def list_principals(self, table: PrincipalTable) -> list[Principal]:
        """Return all users or all tokens, sorted by name."""
        with self._lock:
            rows = fetch_rows(self._database, "name, role, points", f"{table} ORDER BY name")
        return [Principal(name, role, bool(points)) for name, role, points in rows]

    def list_tokens(self) -> list[TokenRecord]:
        """Return all tokens with their last use, sorted by name."""
        with self._lock:
            rows = fetch_rows(
                self._database,
                "name, role, points, last_used, last_address",
                "tokens ORDER BY name",
            )
        return [TokenRecord(name, role, bool(points), *use) for name, role, points, *use in rows]

    def get_password_hash(self, name: str) -> bytes | None:
        """Return the user's password hash, or None if the user does not exist."""
        with self._lock:
            rows = self._database.execute("SELECT digest FROM users WHERE name = ?", [name])
            return next((digest for (digest,) in rows), None)

    def add_user(self, principal: Principal, password_hash: bytes) -> None:
        """Create a user. Raises InputError if the name is in use."""
        self._insert_principal("users", principal, password_hash)

    def create_token(self, principal: Principal) -> str:
        """Create and return an API token. It cannot be retrieved later."""
        token = f"ff_{secrets.token_urlsafe(32)}"
        self._insert_principal("tokens", principal, _hash_token(token))
        return token

    def update_user(
        self,
        name: str,
        now: float,
        *,
        role: Role | None = None,
        points: bool | None = None,
        password_hash: bytes | None = None,
        kept_session: str | None = None,
    ) -> tuple[Principal, Principal]:
        """Update the values that are not None, and return the user before and after.

        A new password deletes the user's sessions, and an admin's also revokes the opened login
        links; only `kept_session` remains. An admin's sessions are shortened to
        ADMIN_SESSION_SECONDS from `now`. Raises InputError if this would demote the last admin.
        """
        with self._open_transaction() as database:
            old = _load_principal(database, "users", name)
            new = Principal(name, role or old.role, old.points if points is None else points)
            if new.role != "admin":
                _require_other_admin(database, old)
            database.execute(
                "UPDATE users SET role = ?, points = ?, digest = coalesce(?, digest)"
                " WHERE name = ?",
                [new.role, new.points, password_hash, name],
            )
            if password_hash:
                is_admin = "admin" in (old.role, new.role)
                _end_other_logins(database, name, kept_session, is_admin=is_admin)
            if new.role == "admin":
                database.execute(
                    "UPDATE sessions SET until = min(until, ?) WHERE name = ?",
                    [now + ADMIN_SESSION_SECONDS, name],
                )
        return old, new

    def change_own_password(
        self, name: str, verified_hash: bytes, new_hash: bytes, kept_session: str | None
    ) -> None:
        """Replace a password as `update_user` does, unless a reset has replaced `verified_hash`."""
        with self._open_transaction() as database:
            if not _replace_password_hash(database, name, verified_hash, new_hash):
                raise InputError("the password was changed meanwhile; log in again")
            is_admin = _load_principal(database, "users", name).role == "admin"
            _end_other_logins(database, name, kept_session, is_admin=is_admin)

    def upgrade_password_hash(self, name: str, old_hash: bytes, new_hash: bytes) -> None:
        """Store a new hash of the same password, unless the password has changed meanwhile."""
        with suppress(InputError), self._open_transaction() as database:
            _replace_password_hash(database, name, old_hash, new_hash)

    def delete_principal(self, table: PrincipalTable, name: str) -> Principal:
        """Delete and return a token, or a user with all of that user's sessions.

        Raises InputError for the last user who is an admin.
        """
        with self._open_transaction() as database:
            principal = _load_principal(database, table, name)
            if table == "users":
                _require_other_admin(database, principal)
                sessions.delete_sessions(database, name)
            database.execute(f"DELETE FROM {table} WHERE name = ?", [name])
        return principal

    def create_session(
        self, name: str, verified_hash: bytes, now: float, address: str = ""
    ) -> str | None:
        """Create a user's session and return its token.

        Returns None if `verified_hash` is no longer the user's, since a password reset or a
        deletion can overtake a login.
        """
        session_token = secrets.token_urlsafe(32)
        database = self._database
        with self._lock:
            row = database.execute(
                "SELECT role FROM users WHERE name = ? AND digest = ?", [name, verified_hash]
            ).fetchone()
            if not row:
                return None
            lifetime = VIEWER_SESSION_SECONDS if row[0] == "viewer" else ADMIN_SESSION_SECONDS
            with self._open_session_transaction(session_token, name, now + lifetime):
                sessions.insert_session(
                    database, _hash_token(session_token), name, address, (now, now + lifetime)
                )
        return session_token

    def create_link_session(
        self, link_token: str, link_expires_at: float, now: float, address: str
    ) -> str | None:
        """Create a session that ends no later than its link. Returns None for a revoked link."""
        session_token = secrets.token_urlsafe(32)
        link_digest = _hash_token(link_token)
        time_range = now, min(link_expires_at, now + ADMIN_SESSION_SECONDS)
        database = self._database
        with self._lock:
            if sessions.is_link_revoked(database, link_digest):
                return None
            with self._open_session_transaction(session_token, LINK_USER_NAME, time_range[1]):
                sessions.register_link(database, link_digest, link_expires_at)
                digest = _hash_token(session_token)
                sessions.insert_session(
                    database, digest, LINK_USER_NAME, address, time_range, link_digest
                )
        return session_token

    def list_sessions(self, now: float, current_token: str | None) -> list[Session]:
        """Return the unexpired sessions. The one with `current_token` is marked as current."""
        with self._lock:
            return sessions.select_sessions(self._database, now, _hash_token(current_token or ""))

    def revoke_session(self, session_id: str) -> None:
        """End a session. If it came from a link, also revoke that link and its other sessions."""
        with self._open_transaction() as database:
            sessions.revoke_session(database, session_id)

    def delete_session(self, session_token: str) -> None:
        """Delete the session, if it exists."""
        with self._lock:
            if self._unsaved_sessions.pop(_hash_token(session_token), None):
                return
        with self._open_transaction() as database:
            database.execute("DELETE FROM sessions WHERE digest = ?", [_hash_token(session_token)])

    def authenticate_session(
        self, session_token: str, now: float, address: str = ""
    ) -> Principal | None:
        """Return the principal of an unexpired session, or None.

        The use is recorded, which postpones the expiry of a viewer's session.
        """
        digest = _hash_token(session_token)
        with self._lock:
            row = self._database.execute(
                "SELECT name, role, points, last_used FROM sessions LEFT JOIN users USING (name)"
                " WHERE sessions.digest = ? AND until > ?",
                [digest, now],
            ).fetchone()
            name, expires_at = self._unsaved_sessions.get(digest, ("", now))
            if expires_at > now:
                is_link = name == LINK_USER_NAME
                return LINK_PRINCIPAL if is_link else _load_principal(self._database, "users", name)
        if not row:
            return None
        name, role, points, last_used = row
        self._record_use(
            "UPDATE sessions SET last_used = ?, address = ?, until = iif("
            "name IN (SELECT name FROM users WHERE role = 'viewer'), ?, until) WHERE digest = ?",
            last_used,
            now,
            address,
            now + VIEWER_SESSION_SECONDS,
            digest,
        )
        if role:
            return Principal(name, role, bool(points))
        return LINK_PRINCIPAL if name == LINK_USER_NAME else None

    def authenticate_token(self, token: str, now: float, address: str = "") -> Principal | None:
        """Return the principal of an API token and record its use, or None if it is unknown."""
        digest = _hash_token(token)
        with self._lock:
            row = self._database.execute(
                "SELECT name, role, points, last_used FROM tokens WHERE digest = ?", [digest]
            ).fetchone()
        if not row:
            return None
        name, role, points, last_used = row
        statement = "UPDATE tokens SET last_used = ?, last_address = ? WHERE digest = ?"
        self._record_use(statement, last_used, now, address, digest)
        return Principal(TOKEN_NAME_PREFIX + name, role, bool(points))

    def write_audit_entry(
        self, actor: str, address: str, action: str, now: float, detail: str = ""
    ) -> None:
        """Append an audit entry, and prune old ones. A write failure is logged, not raised.

        `detail` is a plain sentence, or the result of `encode_detail`.
        """
        try:
            with self._open_transaction() as database:
                audit_log.insert_entry(database, actor, address, action, now, detail)
        except InputError:
            log.error("the audit log cannot be written: %r", (now, actor, address, action, detail))

    def merge_audit_entry(
        self,
        actor: str,
        address: str,
        action: str,
        time_range: tuple[float, float],
        update_detail: Callable[[str], str],
    ) -> None:
        """Call `audit_log.merge_entry`. A write failure is logged, not raised."""
        try:
            with self._open_transaction() as database:
                audit_log.merge_entry(database, actor, address, action, time_range, update_detail)
        except InputError:
            log.error("the audit log cannot be written: %r", (actor, address, action))

    def list_audit_entries(
        self, before_id: int, limit: int, audit_filter: AuditFilter | None = None
    ) -> list[AuditEntry]:
        """Return up to `limit` matching entries with an id below `before_id`, newest first."""
        entries: list[AuditEntry] = []
        while len(entries) < limit:
            with self._lock:
                if (last_id := audit_log.find_previous_id(self._database, before_id)) is None:
                    break
                before_id = last_id + 1 - AUDIT_SCAN_ROW_COUNT
                entries += audit_log.select_entries(
                    self._database,
                    range(before_id, last_id + 1),
                    limit - len(entries),
                    audit_filter or AuditFilter(),
                )
        return entries

    def list_audit_actors_and_actions(self) -> tuple[list[str], list[str]]:
        """Return the distinct actors and the distinct actions in the audit log, both sorted."""
        with self._lock:
            return audit_log.select_actors_and_actions(self._database)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _record_use(
        self, statement: str, last_used: float | None, now: float, *parameters: object
    ) -> None:
        """Execute `statement` with `now` and `parameters`, unless `last_used` is recent.

        A failed write is ignored, so that reading still works on a full disk.
        """
        if last_used is None or abs(now - last_used) >= LAST_USE_RESOLUTION_SECONDS:
            with suppress(InputError), self._open_transaction() as database:
                database.execute(statement, [now, *parameters])

    def _insert_principal(self, table: PrincipalTable, principal: Principal, digest: bytes) -> None:
        """Insert a user or a token. Raises InputError if the name is in use."""
        with self._open_transaction() as database:
            if database.table(table).count_where("name = ?", [principal.name]):
                raise InputError(f"there is a {table[:-1]} {principal.name!r} already")
            database.table(table).insert(
                {
                    "name": principal.name,
                    "role": principal.role,
                    "points": principal.points,
                    "digest": digest,
                }
            )

    @contextmanager
    def _open_session_transaction(
        self, session_token: str, name: str, expires_at: float
    ) -> Iterator[None]:
        """Store a session, or keep it in memory if that fails. The caller holds the lock."""
        try:
            with self._database.atomic():
                yield
        except sqlite3.OperationalError:
            if len(self._unsaved_sessions) >= sessions.MAX_SESSIONS_PER_USER:
                del self._unsaved_sessions[next(iter(self._unsaved_sessions))]
            self._unsaved_sessions[_hash_token(session_token)] = name, expires_at

    @contextmanager
    def _open_transaction(self) -> Iterator[Database]:
        """Hold the lock for one transaction. A failed write is raised as an InputError."""
        try:
            with self._lock:
                with self._database.atomic():
                    yield self._database
                self._unsaved_sessions.clear()
        except sqlite3.OperationalError as error:
            raise make_write_error(error) from None


def _load_principal(database: Database, table: PrincipalTable, name: str) -> Principal:
    """Return the user or token with `name`, or raise InputError."""
    row = database.execute(f"SELECT role, points FROM {table} WHERE name = ?", [name]).fetchone()
    if not row:
        raise InputError(f"there is no {table[:-1]} {name[:80]!r}")
    return Principal(name, row[0], bool(row[1]))


def _require_other_admin(database: Database, user: Principal) -> None:
    """Raise InputError if `user` is an admin, and no other admin has a password to log in with."""
    condition = "role = 'admin' AND name != ? AND length(digest)"
    if user.role == "admin" and not database.table("users").count_where(condition, [user.name]):
        raise InputError(f"{user.name!r} is the last admin; make another user an admin first")


def _replace_password_hash(database: Database, name: str, old_hash: bytes, new_hash: bytes) -> bool:
    """Store `new_hash` if the user's hash is still `old_hash`, and return whether it was."""
    statement = "UPDATE users SET digest = ? WHERE name = ? AND digest = ?"
    return bool(database.execute(statement, [new_hash, name, old_hash]).rowcount)


def _end_other_logins(
    database: Database, name: str, kept_session: str | None, *, is_admin: bool
) -> None:
    """End a user's sessions, and for an admin the login links, except for `kept_session`."""
    kept_digest = _hash_token(kept_session or "")
    sessions.delete_sessions(database, name, kept_digest)
    if is_admin:
        sessions.revoke_links(database, kept_digest)


def _hash_token(token: str) -> bytes:
    """Return the SHA-256 digest of a session or API token."""
    return hashlib.sha256(token.encode()).digest()
