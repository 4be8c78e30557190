"""Keyset pagination of the alert log."""

from collections.abc import Iterable

from sqlite_utils import Database

from floorflow_hub.storage.alerts import Alert, load_alerts


def load_alert_page(
    database: Database, before_id: int, limit: int, open_alerts: Iterable[Alert] = ()
) -> list[Alert]:
    """Load up to `limit` alerts with an id below `before_id`, newest first.

    Those in `open_alerts` are taken from there, since their present state is not stored.
    """
    open_by_id = {alert.id: alert for alert in open_alerts}
    stored_alerts = load_alerts(database, "id < ?", before_id, limit=limit)
    return [open_by_id.get(alert.id, alert) for alert in stored_alerts]
