"""The table `audit` of access.db. `AccessStore` supplies the connection, lock and transaction."""

import re
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from sqlite_utils import Database

from floorflow_hub.core.audit_details import MAX_AUDIT_DETAIL_LENGTH
from floorflow_hub.core.timestamps import SECONDS_PER_DAY

from .database import fetch_rows

AUDIT_RETENTION_DAYS = 2200  # Six years: twice the default retention of the metrics.
FAILED_LOGIN_ACTION = "failed login"
# Both limits are for one actor and one action, so a flood can evict no other kind of entry.
MAX_REPEATED_ENTRY_COUNT = 50_000
MAX_FAILED_LOGIN_COUNT = 5000
MAX_MERGED_ADDRESS_COUNT = 5  # Requests from further addresses share one entry.
OTHER_ADDRESSES = "(other addresses)"


class AuditEntry(msgspec.Struct):
    """One entry of the audit log."""

    id: int
    time: float
    who: str
    address: str
    action: str
    detail: str


class AuditFilter(NamedTuple):
    """The conditions that an entry must meet. None matches every entry."""

    search: str | None = None  # Each word must occur in the actor, address, action or detail.
    who: str | None = None
    action: str | None = None
    start: float | None = None
    end: float | None = None  # Exclusive.


def insert_entry(
    database: Database, actor: str, address: str, action: str, now: float, detail: str
) -> None:
    """Append an entry, and delete entries that have expired or exceed their count limit."""
    database.execute(
        "INSERT INTO audit (time, who, address, action, detail) VALUES (?, ?, ?, ?, ?)",
        [now, actor, address, action, detail[:MAX_AUDIT_DETAIL_LENGTH]],
    )
    is_failed_login = action == FAILED_LOGIN_ACTION
    database.execute(
        "DELETE FROM audit WHERE id IN (SELECT id FROM audit WHERE who = ? AND action = ?"
        " ORDER BY id DESC LIMIT -1 OFFSET ?)",
        [actor, action, MAX_FAILED_LOGIN_COUNT if is_failed_login else MAX_REPEATED_ENTRY_COUNT],
    )
    # Two rows per write, so that a forward clock jump cannot delete the whole log.
    database.execute(
        "DELETE FROM audit WHERE id IN (SELECT id FROM audit WHERE time < ? ORDER BY time LIMIT 2)",
        [now - AUDIT_RETENTION_DAYS * SECONDS_PER_DAY],
    )


def merge_entry(
    database: Database,
    actor: str,
    address: str,
    action: str,
    time_range: tuple[float, float],
    update_detail: Callable[[str], str],
) -> None:
    """Update the detail of the matching entry in `time_range`, or append one at the range's end.

    `update_detail` maps the stored detail, which is "" for a new entry, to the new one.
    """
    rows = database.execute(
        "SELECT address, id, detail FROM audit INDEXED BY idx_audit_time"
        " WHERE time BETWEEN ? AND ? AND who = ? AND action = ?",
        [*time_range, actor, action],
    )
    entries = {row_address: (entry_id, detail) for row_address, entry_id, detail in rows}
    if address not in entries and len(entries) >= MAX_MERGED_ADDRESS_COUNT:
        address = OTHER_ADDRESSES
    if address in entries:
        entry_id, detail = entries[address]
        database.execute(
            "UPDATE audit SET detail = ? WHERE id = ?", [update_detail(detail), entry_id]
        )
    else:
        insert_entry(database, actor, address, action, time_range[1], update_detail(""))


def find_previous_id(database: Database, before_id: int) -> int | None:
    """Return the highest id below `before_id`, or None if there is none."""
    return database.execute("SELECT max(id) FROM audit WHERE id < ?", [before_id]).fetchone()[0]


def select_entries(
    database: Database, ids: range, limit: int, audit_filter: AuditFilter
) -> list[AuditEntry]:
    """Return up to `limit` entries with an id in `ids` that match the filter, newest first."""
    text = "who || ' ' || address || ' ' || action || ' ' || detail"
    # A summary and its JSON detail have the same words, but differ in this punctuation.
    words = re.findall(r'[^\s:;,"()\[\]]+', audit_filter.search or "")
    conditions = [
        (condition, value)
        for condition, value in (
            ("id >= ?", ids.start),
            ("id < ?", ids.stop),
            ("who = ?", audit_filter.who),
            ("action = ?", audit_filter.action),
            ("time >= ?", audit_filter.start),
            ("time < ?", audit_filter.end),
            *((f"{text} GLOB ?", _build_glob_pattern(word)) for word in words),
        )
        if value is not None
    ]
    where_clause = " AND ".join(condition for condition, _ in conditions)
    rows = fetch_rows(
        database,
        "id, time, who, address, action, detail",
        f"audit NOT INDEXED WHERE {where_clause} ORDER BY id DESC LIMIT ?",
        [*(value for _, value in conditions), limit],
    )
    return [AuditEntry(*row) for row in rows]


def select_actors_and_actions(database: Database) -> tuple[list[str], list[str]]:
    """Return the distinct actors and the distinct actions, both sorted."""
    pairs = fetch_rows(database, "who, action", "(SELECT DISTINCT who, action FROM audit)")
    return sorted({actor for actor, _ in pairs}), sorted({action for _, action in pairs})


def _build_glob_pattern(word: str) -> str:
    """Build a GLOB pattern that finds `word` in any case. LIKE would fold only ASCII letters."""
    parts = (
        f"[{character}{character.swapcase()}]"
        if character.isalpha() or character in "*?"
        else character
        for character in word
    )
    return f"*{''.join(parts)}*"
