"""`floorflow-hub privacy`: a statement generated from the current settings and stored data."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

from floorflow_common import protocol
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage.audit_log import AUDIT_RETENTION_DAYS
from floorflow_hub.storage.inventory import find_oldest_times, iter_point_viewers
from floorflow_hub.storage.retention import QUARANTINE_RETENTION_DAYS

from .options import load_site


def build_privacy_statement(settings_path: Path) -> Iterator[str]:
    """Yield the lines that state what the hub receives, sends and stores, and for how long."""
    settings, data_directory = load_site(settings_path)
    yield f"{settings.name}, with its data in {data_directory.resolve()}"
    yield (
        f"\nSent to the hub by {len(settings.cameras)} cameras on {len(settings.node)} nodes, "
        "encrypted:"
    )
    for name, struct_type in (
        ("Delivery", protocol.Delivery),
        ("Batch", protocol.FrameBatch),
        ("Frame", protocol.DetectionFrame),
    ):
        yield f"  {name}: {', '.join(struct_type.__struct_encode_fields__)}"
    yield "  Points are (x, y) on the floor. No image, height, size or identity is sent."
    yield f"  Masked, and not sent: {', '.join(mask.name for mask in settings.mask) or 'nothing'}"
    tls_note = " and over TLS" if settings.hub.is_tls_enabled else ""
    yield (
        f"\nThe hub listens for nodes on {settings.hub.listen}, and serves pages on "
        f"{settings.hub.web_host}, behind a login{tls_note}."
    )
    feeds = [
        f"alerts and revised counts to {urlsplit(webhook.url).hostname}"
        for webhook in settings.webhook
    ]
    feeds += [f"totals and alerts to the MQTT broker {settings.mqtt.host}"] if settings.mqtt else []
    yield f"It sends {'; '.join(feeds)}." if feeds else "It connects to nothing."
    viewers = [
        "whoever can read the data folder",
        *map(" ".join, iter_point_viewers(data_directory)),
    ]
    yield f"Live points can be seen by: {', '.join(viewers)}"
    yield "Only they can see a map, dwell, speed or wait that rests on fewer than five people."
    valence = f"on. Purpose: {settings.behaviour.purpose}" if settings.behaviour.valence else "off"
    yield f"Valence (an estimate of emotion from movement) is {valence}"
    yield "\nKept on the hub:"
    for description, retention, oldest_time in _list_data_categories(settings, data_directory):
        oldest = (
            "none"
            if oldest_time is None
            else f"{datetime.fromtimestamp(oldest_time, settings.tzinfo):%F %T %Z}"
        )
        yield f"  {description}\n    kept: {retention}\n    oldest: {oldest}"
    yield "\nA node keeps points only until the hub has them, and at most for its spool_hours."


def _list_data_categories(
    settings: SiteSettings, data_directory: Path
) -> list[tuple[str, str, float | None]]:
    """Return each category's description, retention text and oldest UTC time (None if empty)."""
    oldest = find_oldest_times(data_directory)
    retention = settings.keep
    map_retention = f"{retention.maps_days} days"
    metric_retention = f"{retention.figures_days} days"
    return [
        (
            "Points on the floor, with times",
            f"until their {settings.period} s period is final, or at most "
            f"{retention.points_hours:g} hours while a nearby camera is late",
            oldest["frames"],
        ),
        (
            "Where those now present were last seen, and since when they have waited",
            f"until they leave, or {retention.points_hours:g} hours after the cameras stop",
            oldest["checkpoint"],
        ),
        (
            f"Occupancy maps: seconds in each {settings.cell:g} m cell, for each period",
            map_retention,
            oldest["maps"],
        ),
        (
            "Of those, the maps of fewer than five people, which need the live-points permission",
            f"{min(settings.analysis.days, retention.maps_days)} days, the analysis window",
            oldest["small_maps"],
        ),
        (
            "Periods' labels, rare events and notes",
            map_retention,
            oldest["labels"],
        ),
        (
            "Totals for each period: people, lines, zones, queues, the crowd; "
            "alerts, tallies and gaps",
            metric_retention,
            oldest["metrics"],
        ),
        (
            "The crowd's valence, from five people up",
            metric_retention,
            oldest["valence"],
        ),
        (
            "Marked events, calibrations, configurations and the behaviour model: no paths",
            "until they are replaced",
            oldest["models"],
        ),
        (
            "The audit log: who logged in, exported or changed what, and from which address",
            f"{AUDIT_RETENTION_DAYS} days",
            oldest["audit"],
        ),
        (
            "Backups, which hold no points",
            f"the last {retention.backups}, one each {retention.backup_hours:g} hours",
            oldest["backups"],
        ),
        (
            "Databases that were set aside, which hold no points",
            f"{QUARANTINE_RETENTION_DAYS} days",
            oldest["quarantine"],
        ),
    ]
