"""The settings that produced a database's results, so that it can be read without site.toml."""

import logging
from itertools import pairwise
from typing import Any

import msgspec
import shapely
from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_hub.core.exits import trace_exit
from floorflow_hub.core.settings import HubSettings, SiteSettings

from .entities import save_entities

log = logging.getLogger("floorflow.hub")


def save_settings(database: Database, settings: SiteSettings, *, is_live: bool) -> None:
    """Store `settings` without its hub, node, feed and alert sections, and update the entities.

    `is_live` marks a hub's own database, whose history cannot be regenerated from files.
    """
    public_settings = msgspec.structs.replace(
        settings.strip_feeds_and_alerts(), hub=HubSettings(), node=()
    )
    row = {"id": 1, "settings": msgspec.json.encode(public_settings).decode(), "live": is_live}
    # Skipping an unchanged row lets the hub start on a full disk.
    with database.atomic():
        save_entities(database, settings)
        if list(database.table("site").rows) != [row]:
            database.table("site").insert(row, replace=True)


def load_stored_settings(database: Database) -> tuple[SiteSettings, bool]:
    """Return the settings and the `is_live` flag that `save_settings` stored."""
    for row in database.table("site").rows:
        values = msgspec.json.decode(row["settings"])
        values["queue"] = [queue for queue in map(_repair_exit, values.get("queue", ())) if queue]
        return msgspec.convert(values, SiteSettings), bool(row["live"])
    raise InputError("this floorflow.db has no site settings yet; run the hub or analyze first")


def _repair_exit(queue: dict[str, Any]) -> dict[str, Any] | None:
    """Return `queue` with its exit, or else the nearest side, since version 1 accepted any exit.

    Return None for a queue that is too small to have an exit.
    """
    outline = queue["outline"]
    center = shapely.multipoints(queue["exit"]).centroid
    sides = sorted(
        pairwise([*outline, outline[0]]), key=lambda side: shapely.LineString(side).distance(center)
    )
    for ends in (queue["exit"], *sides):
        try:
            trace_exit(outline, ends)
        except ValueError:
            continue
        if ends is not queue["exit"]:
            log.warning("queue %r has an invalid stored `exit`; using %s", queue["name"], ends)
        return queue | {"exit": ends}
    return None
