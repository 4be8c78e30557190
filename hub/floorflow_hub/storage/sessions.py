"""The tables `sessions` and `links` of access.db. `AccessStore` supplies the transaction.

A login link is signed, not stored. It gets a row when it is first opened, so that it can be
revoked together with its sessions.
"""

import msgspec
from sqlite_utils import Database

from floorflow_hub.core.timestamps import SECONDS_PER_DAY

ADMIN_SESSION_SECONDS = SECONDS_PER_DAY // 2  # From the login.
VIEWER_SESSION_SECONDS = 30 * SECONDS_PER_DAY  # From the last use, for an always-on display.
MAX_SESSIONS_PER_USER = 200
LINK_USER_NAME = "(link)"
_SESSION_ID = "lower(hex(substr(sessions.digest, 1, 8)))"  # Public: it cannot authenticate.


class Session(msgspec.Struct, frozen=True):
    """A login. It ends at `expires`, which each use postpones if it is `sliding`.

    `last_used` and `address` are updated once a minute. `current` marks the caller's own session.
    """

    id: str
    name: str
    started: float | None
    last_used: float | None
    address: str | None
    expires: float
    sliding: bool
    current: bool


def insert_session(
    database: Database,
    digest: bytes,
    name: str,
    address: str,
    time_range: tuple[float, float],
    link_digest: bytes | None = None,
) -> None:
    """Store a session. Delete expired rows, and the least recently used beyond the user's limit."""
    now, expires_at = time_range
    database.execute("DELETE FROM links WHERE until < ?", [now])
    database.execute(
        "DELETE FROM sessions WHERE until < ? OR rowid IN (SELECT rowid FROM sessions"
        " WHERE name = ? ORDER BY last_used DESC, rowid DESC LIMIT -1 OFFSET ?)",
        [now, name, MAX_SESSIONS_PER_USER - 1],
    )
    database.execute(
        "INSERT INTO sessions (digest, name, until, started, last_used, address, link)"
        " VALUES (?, ?, ?, ?, ?, ?, ?)",
        [digest, name, expires_at, now, now, address, link_digest],
    )


def register_link(database: Database, link_digest: bytes, expires_at: float) -> None:
    """Record that a link was opened."""
    database.execute("INSERT OR IGNORE INTO links VALUES (?, ?, 0)", [link_digest, expires_at])


def is_link_revoked(database: Database, link_digest: bytes) -> bool:
    """Return whether the link has been revoked."""
    return database.table("links").count_where("digest = ? AND revoked", [link_digest]) > 0


def select_sessions(database: Database, now: float, current_digest: bytes) -> list[Session]:
    """Return the unexpired sessions, most recently used first."""
    rows = database.execute(
        f"SELECT {_SESSION_ID}, name, started, last_used, address, until, role IS 'viewer',"
        " sessions.digest = ? FROM sessions LEFT JOIN users USING (name)"
        " WHERE until > ? ORDER BY last_used DESC, sessions.rowid DESC",
        [current_digest, now],
    ).fetchall()
    return [
        Session(*fields, bool(is_sliding), bool(is_current))  # type: ignore[call-arg]
        for *fields, is_sliding, is_current in rows
    ]


def revoke_session(database: Database, session_id: str) -> None:
    """Delete a session. If it came from a link, also revoke that link and its other sessions."""
    link_query = f"SELECT link FROM sessions WHERE {_SESSION_ID} = :id"
    parameters = {"id": session_id}
    database.execute(f"UPDATE links SET revoked = 1 WHERE digest = ({link_query})", parameters)
    database.execute(
        f"DELETE FROM sessions WHERE {_SESSION_ID} = :id OR link = ({link_query})", parameters
    )


def delete_sessions(database: Database, name: str, kept_digest: bytes = b"") -> None:
    """Delete the sessions of `name`, except the one with `kept_digest`."""
    database.execute("DELETE FROM sessions WHERE name = ? AND digest != ?", [name, kept_digest])


def revoke_links(database: Database, kept_digest: bytes) -> None:
    """Revoke every opened link, and delete their sessions, except the one with `kept_digest`."""
    database.execute("UPDATE links SET revoked = 1")
    delete_sessions(database, LINK_USER_NAME, kept_digest)
