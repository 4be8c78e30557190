"""Translation of earlier settings to the current names, for counting frames from before an edit."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace
from sqlite_utils import Database

from floorflow_hub.core.entities import Entity
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.settings import SiteSettings

from .entities import has_opposite_direction, load_entities


def translate_earlier_settings(
    database: Database,
    settings: SiteSettings,
    poses: Mapping[str, Pose],
    entities: Sequence[Entity],
) -> tuple[SiteSettings, dict[str, Pose], list[Entity]]:
    """Return the arguments with the current names and line directions, and their own geometry.

    `entities` is what `load_entities` returned while `settings` and `poses` were in use. `settings`
    must have no alerts, which refer to names. Nothing is translated if the database has been
    replaced by one that lacks any of `entities`.
    """
    current_by_id = {(e.id, e.type, e.first_name): e for e in load_entities(database)}
    translated = {}  # By type and earlier name.
    for earlier in entities:
        if not (current := current_by_id.get((earlier.id, earlier.type, earlier.first_name))):
            return settings, dict(poses), list(entities)
        definition = earlier.definition
        if earlier.type == "line" and has_opposite_direction(earlier, current):
            definition = replace(definition, is_swapped=not definition.is_swapped)
        translated[earlier.type, earlier.name] = replace(
            earlier, name=current.name, definition=definition
        )
    tables = {
        table: tuple(
            replace(region, name=translated[table, region.name].name)
            for region in getattr(settings, table)
        )
        for table in ("zone", "queue", "area")
    }
    lines = tuple(
        replace(line, name=entity.name)
        if entity.definition.is_swapped == bool(line.swapped)
        else replace(line, name=entity.name, swapped=not line.swapped)
        for line in settings.line
        for entity in [translated["line", line.name]]
    )
    return (
        replace(settings, line=lines, **tables),
        {translated["camera", camera_id].name: pose for camera_id, pose in poses.items()},
        list(translated.values()),
    )
