"""Reads the values in floorflow.db that a request is about to replace, for its audit entry."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from sqlite_utils import Database

from floorflow_hub.core.audit_details import Changes
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import format_iso_timestamp, parse_integer_timestamp

from .edits import Note, Rename, parse_edit
from .floor_plan import load_plan_metadata

type RequestFields = Mapping[str, Any]


def _load_edit_changes(
    database: Database, settings: SiteSettings, fields: RequestFields
) -> Changes:
    """Return the change of a configuration's name or of an event's note."""
    edit = parse_edit(msgspec.json.encode(fields))
    if isinstance(edit, Rename):
        query = "name FROM configurations JOIN series ON series.id = series WHERE number = :key"
        key, path, text = edit.number, ("configuration", str(edit.number), "name"), edit.name
    elif isinstance(edit, Note):
        query = (
            "(SELECT group_concat(text, ' ') FROM notes"
            " WHERE series = e.series AND start >= e.start AND start < e.end)"
            " FROM events e JOIN series ON series.id = series WHERE :key >= start AND :key < end"
        )
        key = parse_integer_timestamp(edit.time, settings.tzinfo)
        path, text = ("event", format_iso_timestamp(key, settings.tzinfo), "note"), edit.text
    else:
        return {}
    rows = database.execute(
        f"SELECT area, {query} AND area = coalesce(:area, area) ORDER BY chosen DESC LIMIT 1",
        {"key": key, "area": edit.area},
    )
    return {(area_name, *path): {"from": old_text, "to": text} for area_name, old_text in rows}


def _load_plan_changes(database: Database, _: SiteSettings, fields: RequestFields) -> Changes:
    """Return the changes of the plan's position and width."""
    plan = load_plan_metadata(database)
    return {
        ("plan", key): {"from": getattr(plan, key), "to": value}
        for key, value in fields.items()
        if plan and getattr(plan, key) != value
    }


def _load_tally_changes(
    database: Database, settings: SiteSettings, fields: RequestFields
) -> Changes:
    """Return the removal of a tally, with its line, time range and counts."""
    for row in database.table("tallies").rows_where("id = ?", [fields["id"]]):
        times = {key: format_iso_timestamp(row[key], settings.tzinfo) for key in ("start", "end")}
        return {("tally",): {"removed": row | times}}
    return {}


# By audit action. Each is called before the request is applied.
CHANGE_LOADERS: dict[str, Callable[[Database, SiteSettings, RequestFields], Changes]] = {
    "edit": _load_edit_changes,
    "scale plan": _load_plan_changes,
    "remove tally": _load_tally_changes,
}
