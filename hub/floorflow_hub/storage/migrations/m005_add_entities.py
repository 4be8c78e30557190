"""Identities for lines, zones, queues, areas and cameras, and the geometry behind each row."""

import json
from typing import Any

from sqlite_utils import Database


def migrate_schema(database: Database) -> None:
    """Create `entities` from the stored settings and rows, and add the columns that go with it.

    `queues.target_minutes` stays NULL in earlier rows, since their target was not recorded.
    """
    database.table("entities").create(
        {
            "id": int,
            "type": str,
            "name": str,
            "definition": str,
            "version": int,
            "removed": int,
            "inbox_name": str,
            "first_name": str,
        },
        pk="id",
    )
    for table in ("lines", "zones", "queues"):
        database.execute(f"ALTER TABLE {table} ADD COLUMN version INTEGER NOT NULL DEFAULT 1")
    database.execute("ALTER TABLE queues ADD COLUMN target_minutes REAL")
    database.execute("ALTER TABLE series ADD COLUMN outline TEXT DEFAULT '[]'")
    for (encoded_settings,) in database.execute("SELECT settings FROM site").fetchall():
        settings = json.loads(encoded_settings)
        settings["area"] = settings.get("area") or [{"name": "floor", "outline": []}]
        _insert_shapes(database, settings)
        _insert_cameras(database)
        database.execute("UPDATE entities SET first_name = name")
        _set_series_outlines(database, settings)
        _renumber_inactive_patterns(database, settings)


def _insert_shapes(database: Database, settings: dict[str, Any]) -> None:
    """Insert the shapes of `settings`, and as removed ones all others that have rows."""
    statement = "INSERT INTO entities VALUES (NULL, ?, ?, ?, 1, ?, NULL, NULL)"
    for entity_type, table, column in (
        ("line", "lines", "name"),
        ("zone", "zones", "name"),
        ("queue", "queues", "name"),
        ("area", "series", "area"),
    ):
        shapes = {shape["name"]: shape for shape in settings.get(entity_type, ())}
        for name, shape in shapes.items():
            definition = {"vertices": shape.get("ends") or shape["outline"]}
            if entity_type == "queue":
                definition |= {
                    "exits": [shape["exit"], *shape.get("other_exits", ())],
                    "target_minutes": shape.get("target_minutes", 10),
                    "target_share": shape.get("target_share", 0.95),
                }
            database.execute(statement, [entity_type, name, json.dumps(definition), False])
        for (name,) in database.execute(f"SELECT DISTINCT {column} FROM {table}").fetchall():
            if name not in shapes:
                database.execute(statement, [entity_type, name, "{}", True])


def _insert_cameras(database: Database) -> None:
    """Insert each camera that has had a pose. The next start adds its key, or marks it removed."""
    database.execute(
        "INSERT INTO entities SELECT DISTINCT NULL, 'camera', key, '{}', 1, 0, key, NULL FROM"
        " (SELECT poses FROM series UNION SELECT poses FROM calibrations), json_each(poses)"
    )


def _set_series_outlines(database: Database, settings: dict[str, Any]) -> None:
    """Give each series its area's normalized outline, or NULL if the area has been removed."""
    database.execute("UPDATE series SET outline = NULL WHERE area != 'floor'")
    for area in settings["area"]:
        points = [[float(x), float(y)] for x, y in area["outline"]]
        index = points.index(min(points)) if points else 0
        rotated = points[index:] + points[:index]
        outline = json.dumps(min(rotated, rotated[:1] + rotated[:0:-1]))
        database.execute("UPDATE series SET outline = ? WHERE area = ?", [outline, area["name"]])


def _renumber_inactive_patterns(database: Database, settings: dict[str, Any]) -> None:
    """Give the patterns of inactive series unused numbers, as each series numbered its own from 1.

    From now on, a number means the same pattern in all of an area's series.
    """
    active_ids = {
        series_id
        for area in settings["area"]
        for (series_id,) in database.execute(
            "SELECT id FROM series WHERE area = ? AND cell = ? AND period = ?"
            " ORDER BY chosen DESC LIMIT 1",
            [area["name"], settings.get("cell", 0.5), settings.get("period", 300)],
        )
    }
    max_numbers = dict(
        database.execute("SELECT series, max(number) FROM configurations GROUP BY 1").fetchall()
    )
    offset = max((max_numbers.get(series_id, 0) for series_id in active_ids), default=0)
    for series_id in sorted(max_numbers.keys() - active_ids):
        for statement in (
            "UPDATE labels SET pattern = pattern + :offset WHERE series = :id",
            # In two steps, since the primary key is checked after each row.
            "UPDATE configurations SET number = -number WHERE series = :id",
            "UPDATE configurations SET number = :offset - number WHERE series = :id",
        ):
            database.execute(statement, {"id": series_id, "offset": offset})
        offset += max_numbers[series_id]
