"""The record of which stored rows were revised, and the queue of revisions for the feeds."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
from sqlite_utils import Database

from floorflow_common.array_types import Int64Array

from .database import fetch_rows

type RowKind = Literal["line", "zone", "queue", "area"]


class RevisedRow(msgspec.Struct):
    """The new plain counts of one period of a line, zone, queue or area."""

    kind: RowKind
    name: str
    start: int  # Unix time
    period: int  # Seconds
    coverage: float
    counts: dict[str, int | None]  # No dwell, speed or wait, which could describe one person.
    revision: int = 0  # Assigned by the database, from 1.
    revised: float = 0  # Unix time; likewise.


def save_revisions(
    database: Database, rows: Sequence[tuple[RevisedRow, bytes]], now: float
) -> None:
    """Increment the revision of each row, and queue it for the feeds.

    Each comes with a digest of its content, so that repeating the call changes nothing. A row
    that has become unknown, since a late camera is too slow to track, is deleted from its table.
    """
    for row, _ in rows:
        if not row.coverage:
            database.execute(
                f"DELETE FROM {row.kind}s WHERE (name, start) = (?, ?)", [row.name, row.start]
            )
    database.conn.executemany(
        "INSERT INTO revisions VALUES (?, ?, ?, 1, ?, ?, ?) ON CONFLICT DO UPDATE SET"
        " revision = revision + 1, time = excluded.time, digest = excluded.digest,"
        " unpublished = excluded.unpublished WHERE digest != excluded.digest",
        [
            (row.kind, row.name, row.start, now, digest, msgspec.json.encode(row).decode())
            for row, digest in rows
        ],
    )


def load_revisions(database: Database, kind: str, name: str, since: int, until: int) -> Int64Array:
    """Return an entity's revised periods in [since, until), shape (period_count, 3).

    The columns are the start, the revision, and its Unix time in whole seconds.
    """
    source = "revisions WHERE kind = ? AND name = ? AND start >= ? AND start < ?"
    rows = fetch_rows(database, "start, revision, time", source, [kind, name, since, until])
    return np.array(rows, np.int64).reshape(-1, 3)


def pop_unpublished_revisions(database: Database, max_row_count: int) -> list[RevisedRow]:
    """Return the oldest revised rows that the feeds have not had, and mark them as published."""
    rows = database.execute(
        "SELECT kind, name, start, revision, time, unpublished FROM revisions"
        " WHERE unpublished NOT NULL ORDER BY start, kind, name LIMIT ?",
        [max_row_count],
    ).fetchall()
    if rows:
        with database.atomic():
            database.conn.executemany(
                "UPDATE revisions SET unpublished = NULL WHERE (kind, name, start) = (?, ?, ?)",
                [row[:3] for row in rows],
            )
    return [
        msgspec.structs.replace(
            msgspec.json.decode(body, type=RevisedRow), name=name, revision=revision, revised=time
        )
        for _, name, _, revision, time, body in rows
    ]
