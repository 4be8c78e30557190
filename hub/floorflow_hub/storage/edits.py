"""Operator edits: pattern names, event marks and notes, route labels, relearning and rollback."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_hub.analytics.behaviour.valence import RouteLabel, Valence
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import parse_integer_timestamp

from .behaviour import delete_model, load_model, load_route_labels, save_route_labels
from .calibrations import roll_back_calibration
from .entities import save_entities
from .series import Series, load_area_history
from .stored_settings import load_stored_settings


class _Edit(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="type", kw_only=True
):
    """Base class of the edit requests. `area` is optional if only one area has data."""

    area: str | None = None


class Rename(_Edit, frozen=True, tag="rename"):
    """Set the name of a configuration. An empty name removes it."""

    number: Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]
    name: Annotated[str, msgspec.Meta(max_length=80)]


class Expect(_Edit, frozen=True, tag="expect"):
    """Mark the rare event that contains `time` as expected, or remove the mark."""

    time: str  # The site's local time, unless it has a UTC offset.
    undo: bool = False


class Note(_Edit, frozen=True, tag="note"):
    """Set the note on the rare event that contains `time`. An empty text removes it."""

    time: str  # As for `Expect`.
    text: Annotated[str, msgspec.Meta(max_length=2000)]


class Rollback(_Edit, frozen=True, tag="rollback"):
    """Undo the latest calibration."""


class Relabel(_Edit, frozen=True, tag="relabel"):
    """Set the valence of the route between two entrances. "rule" removes the label."""

    origin: str
    destination: str
    valence: Valence | Literal["rule"]


class Relearn(_Edit, frozen=True, tag="relearn"):
    """Delete the behaviour model, so that the hub learns a new one."""


EditRequest = Rename | Expect | Note | Rollback | Relabel | Relearn


def parse_edit(request: bytes) -> EditRequest:
    """Decode a JSON edit request. Raises InputError if it is invalid."""
    try:
        edit: EditRequest = msgspec.json.decode(request, type=EditRequest)
    except msgspec.DecodeError as error:
        raise InputError(f"invalid edit request: {error}") from None
    return edit


def apply_edit(database: Database, settings: SiteSettings, edit: EditRequest) -> None:
    """Apply `edit` in one transaction."""
    if isinstance(edit, Rollback):
        roll_back_calibration(database)
        return
    history = load_area_history(database, settings, edit.area)
    with database.atomic():
        if isinstance(edit, Rename):
            _rename_pattern(history, edit)
        elif isinstance(edit, Expect):
            _set_event_mark(history, edit, settings)
        elif isinstance(edit, Note):
            _set_event_note(history, edit, settings)
        elif isinstance(edit, Relabel):
            _set_route_label(history[0], edit, settings)
        elif load_stored_settings(database)[1]:  # Relearn, on a hub's own database.
            delete_model(history[0])
        else:
            raise InputError("only a hub relearns automatically; run behaviour on the files again")


def _set_route_label(series: Series, edit: Relabel, settings: SiteSettings) -> None:
    """Replace or remove a route's label, which is stored by the positions of its entrances."""
    _, model = load_model(series, settings)
    if not model:
        raise InputError(
            "no routes have been learned here yet; the report lists them once they are"
        )
    layout = model.layout
    requested_names = [edit.origin.strip().upper(), edit.destination.strip().upper()]
    entrance_names = layout.entrance_names[:-1]  # The last name means "no entrance".
    if not set(requested_names) <= set(entrance_names):
        raise InputError(
            f"origin {edit.origin[:80]!r} and destination {edit.destination[:80]!r} must be "
            f"among the report's entrances: {', '.join(entrance_names)}"
        )
    entrance_indices = [entrance_names.index(name) for name in requested_names]
    labels = [
        label
        for label in load_route_labels(series)
        if layout.find_entrances(np.array(label[:2])).tolist() != entrance_indices
    ]
    if edit.valence != "rule":
        origin, destination = layout.entrances[entrance_indices].tolist()
        labels.append(RouteLabel(origin, destination, edit.valence))
    save_route_labels(series, labels)


def _rename_pattern(history: Sequence[Series], edit: Rename) -> None:
    """Set or clear a pattern's name, in each series that has the pattern."""
    statement = "UPDATE configurations SET name = ? WHERE series = ? AND number = ?"
    rows = [(edit.name.strip() or None, series.id, edit.number) for series in history]
    if not history[0].database.conn.executemany(statement, rows).rowcount:
        raise InputError(f"there is no configuration {edit.number}; the report gives the numbers")


def _clear_event_rows(
    history: Sequence[Series], table: str, time_text: str, settings: SiteSettings
) -> tuple[Series, int, str, bytes]:
    """Delete the rows of `table` that apply to the event at `time_text`.

    Return the event's series, start, encoded grid and compressed excess map.
    """
    timestamp = parse_integer_timestamp(time_text, settings.tzinfo)
    for series in history:
        for start, end, grid, excess_map in series.select_rows(
            "events", "start, end, grid, extra", "? >= start AND ? < end", timestamp, timestamp
        ):
            for source in history:
                source.delete_rows(
                    table, "start > ? AND start < ?", start - source.period_seconds, end
                )
            return series, start, grid, excess_map
    raise InputError(f"no rare event covers {time_text}; take a time from the report")


def _set_event_note(history: Sequence[Series], edit: Note, settings: SiteSettings) -> None:
    """Replace or remove an event's note. It has its own table, as each analysis rewrites events."""
    series, start, *_ = _clear_event_rows(history, "notes", edit.time, settings)
    if edit.text.strip():
        series.upsert_rows("notes", [{"start": start, "text": edit.text.strip()}])


def _set_event_mark(history: Sequence[Series], edit: Expect, settings: SiteSettings) -> None:
    """Store or remove an event's mark, whose excess map is compared with other events'."""
    series, start, grid, excess_map = _clear_event_rows(history, "marks", edit.time, settings)
    if edit.undo:  # No analysis updates the events of an inactive series.
        series.database.table("events").update((series.id, start), {"expected": False})
    else:
        series.upsert_rows("marks", [{"start": start, "grid": grid, "extra": excess_map}])


def copy_edits(old_database: Database, new_database: Database, settings: SiteSettings) -> None:
    """Copy pattern names, marks, notes and route labels to the empty successor of `old_database`.

    They keep their areas and series, so they follow changed `settings` as they do on a hub.
    """
    annotation_tables = "marks", "notes", "route_labels"
    if old_database.table("configurations").count_where("name IS NOT NULL") or any(
        old_database.table(table).count for table in annotation_tables
    ):
        with new_database.atomic():
            areas = old_database.table("entities").rows_where("type = 'area'")
            new_database.table("entities").insert_all(areas)
            for table in ("series", "configurations", *annotation_tables):
                new_database.table(table).insert_all(old_database.table(table).rows)
            save_entities(new_database, settings)
