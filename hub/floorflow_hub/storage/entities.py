"""The table `entities`, which keeps each line, zone, queue, area and camera with its history.

Other tables refer to an entity by its current name. A removed entity keeps its name until another
one takes it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, count

import msgspec
from msgspec.structs import replace
from sqlite_utils import Database

from floorflow_hub.core.entities import (
    Entity,
    EntityType,
    complete_settings,
    is_reversed,
    match_entities,
)
from floorflow_hub.core.settings import SiteSettings

from .renaming import rename_references

MAX_REMOVED_STEM_LENGTH = 65  # With its suffix, a removed shape's name is still a valid name.


def load_entities(database: Database, entity_type: EntityType | None = None) -> list[Entity]:
    """Return the stored entities of one type or of all, including removed ones, in order of id."""
    (encoded,) = database.execute(
        "SELECT json_group_array(json_object('id', id, 'type', type, 'name', name,"
        " 'definition', json(definition), 'version', version, 'removed', removed,"
        " 'first_name', first_name, 'inbox_name', inbox_name))"
        " FROM (SELECT * FROM entities WHERE type = coalesce(?, type) ORDER BY id)",
        [entity_type],
    ).fetchone()
    return msgspec.json.decode(encoded, type=list[Entity], strict=False)


def resolve_settings(database: Database, settings: SiteSettings) -> SiteSettings:
    """Return the settings to count with: `complete_settings` for the stored entities."""
    return complete_settings(load_entities(database), settings)


def find_new_names(
    database: Database, settings: SiteSettings, entity_type: EntityType
) -> dict[str, str]:
    """Return the name that each stored entity has once `settings` is saved, by its stored name."""
    return {
        known.name: entity.name
        for known, entity in _plan_updates(load_entities(database, entity_type), settings)
        if known
    }


def save_entities(database: Database, settings: SiteSettings) -> None:
    """Update the entities to `settings`, with all that refers to them. Call it in a transaction.

    Nothing is written if nothing has changed.
    """
    known_entities = load_entities(database)
    updates = [pair for pair in _plan_updates(known_entities, settings) if pair[0] != pair[1]]
    region_name_counts = Counter(
        known.name
        for known in known_entities
        if known.type in ("zone", "queue", "area") and not known.removed
    )
    rename_references(
        database,
        {(old.type, old.name): new.name for old, new in updates if old and old.name != new.name},
        {name for name, region_count in region_name_counts.items() if region_count > 1},
    )
    for known, entity in updates:
        if known and entity.type == "line" and has_opposite_direction(known, entity):
            for table, column in (("lines", "name"), ("tallies", "line")):
                database.execute(
                    f"UPDATE {table} SET inward = outward, outward = inward WHERE {column} = ?",
                    [entity.name],
                )
        row = msgspec.structs.asdict(entity)
        row["definition"] = msgspec.json.encode(entity.definition).decode()
        database.table("entities").insert(row, replace=True)


def has_opposite_direction(first_line: Entity, second_line: Entity) -> bool:
    """Return whether one version of a line counts as "in" what the other counts as "out"."""
    first, second = first_line.definition, second_line.definition
    return is_reversed(first.vertices, second.vertices) ^ first.is_swapped ^ second.is_swapped


def forward_camera_renames(
    database: Database, rename_cameras: Callable[[dict[str, str]], None]
) -> None:
    """Call `rename_cameras` with the new ids, by old id, that inbox.db does not have yet."""
    is_pending = "inbox_name != name"
    query = f"SELECT inbox_name, name FROM entities WHERE {is_pending}"
    if new_ids := dict(database.execute(query).fetchall()):
        with database.atomic():
            database.execute(f"UPDATE entities SET inbox_name = name WHERE {is_pending}")
            rename_cameras(new_ids)


def _plan_updates(
    known_entities: Sequence[Entity], settings: SiteSettings
) -> list[tuple[Entity | None, Entity]]:
    """Pair every entity's stored state, or None if it is new, with its state under `settings`."""
    updates: list[tuple[Entity | None, Entity]] = []
    for entity, known in match_entities(known_entities, settings):
        if known:
            is_redrawn = known.definition.geometry != entity.definition.geometry
            updated = replace(
                known,
                name=entity.name,
                definition=entity.definition,
                version=known.version + is_redrawn,
                removed=False,
            )
        else:
            inbox_name = entity.name if entity.type == "camera" else None
            updated = replace(entity, first_name=entity.name, inbox_name=inbox_name)
        updates.append((known, updated))
    current_ids = {entity.id for _, entity in updates}
    current_names = {(entity.type, entity.name) for _, entity in updates}
    used_names = current_names | {(known.type, known.name) for known in known_entities}
    for known in known_entities:
        if known.id not in current_ids:
            name = known.name
            if (known.type, name) in current_names:
                stem = name if known.type == "camera" else name[:MAX_REMOVED_STEM_LENGTH]
                suffixes = chain([""], (f" {number}" for number in count(2)))
                names = (f"{stem} (removed{suffix})" for suffix in suffixes)
                name = next(name for name in names if (known.type, name) not in used_names)
                used_names.add((known.type, name))
            updates.append((known, replace(known, name=name, removed=True)))
    return updates
