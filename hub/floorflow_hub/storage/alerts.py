"""Storage of alerts, and of the outbox of undelivered webhook messages."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec
from sqlite_utils import Database

from .database import fetch_rows

AlertType = Literal["wait", "occupancy", "density", "rare", "crowd", "camera", "analysis"]

_ALERT_COLUMNS = "id, kind, name, place, text, start, end"


class Alert(msgspec.Struct):
    """An alert, which is open while `end` is None.

    The field names are keys in the API, MQTT and webhooks. The present state of an open alert is
    never stored: the column `text` of `alerts` holds `opening_text`.
    """

    id: int
    kind: AlertType
    name: str
    place: str
    text: str  # The present state while the alert is open, and afterwards `opening_text`.
    start: float
    end: float | None = None
    opening_text: str = ""
    # The present value and limit of an open alert on a limit, in the unit of its rule.
    value: float | None = None
    limit: float | None = None


class OutboxMessage(NamedTuple):
    """An undelivered webhook message. The fields are in the column order of `outbox`."""

    webhook_name: str
    id: str
    created_at: float
    body: str


def save_alerts(
    database: Database, alerts: Iterable[Alert], outbox: Iterable[OutboxMessage]
) -> None:
    """Upsert `alerts` and replace the whole outbox, in one transaction."""
    with database.atomic():
        database.conn.executemany(
            f"REPLACE INTO alerts ({_ALERT_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)",
            [(a.id, a.kind, a.name, a.place, a.opening_text, a.start, a.end) for a in alerts],
        )
        database.execute("DELETE FROM outbox")
        database.conn.executemany("INSERT INTO outbox VALUES (?, ?, ?, ?)", outbox)


def load_alerts(
    database: Database, where: str, *parameters: object, limit: int = -1
) -> list[Alert]:
    """Return the alerts that match the SQL condition `where`, newest first. -1 is no limit."""
    source = f"alerts WHERE {where} ORDER BY id DESC LIMIT {limit}"
    # The second `text` is `opening_text`.
    rows = fetch_rows(database, f"{_ALERT_COLUMNS}, text", source, parameters)
    return [Alert(*row) for row in rows]


def load_outbox(database: Database) -> list[OutboxMessage]:
    """Return the undelivered webhook messages, in the order in which they were saved."""
    return [OutboxMessage(*row) for row in database.execute("SELECT * FROM outbox ORDER BY rowid")]
