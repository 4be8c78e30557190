"""The columns of floorflow.db that hold entity names, and their update after a rename."""

import json
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlite_utils import Database

from floorflow_hub.core.entities import EntityType

_TEMPORARY_PREFIX = "\x01"  # No name contains a control character.


class NameColumn(NamedTuple):
    """A column that holds the names of one type of entity, in the rows that match `where`."""

    table: str
    column: str
    where: str = "1"


# A table that refers to an entity by name must be listed here.
NAME_COLUMNS: dict[EntityType, list[NameColumn]] = {
    "line": [NameColumn("lines", "name"), NameColumn("tallies", "line")],
    "zone": [NameColumn("zones", "name")],
    "queue": [NameColumn("queues", "name"), NameColumn("alerts", "place", "kind = 'wait'")],
    "area": [
        NameColumn("series", "area"),
        NameColumn("alerts", "place", "kind IN ('rare', 'crowd', 'analysis')"),
    ],
    "camera": [NameColumn("gaps", "camera"), NameColumn("alerts", "place", "kind = 'camera'")],
}
# These alerts do not record whether their place is a zone, a queue or an area.
_REGION_ALERT_COLUMN = NameColumn("alerts", "place", "kind IN ('occupancy', 'density')")


def rename_references(
    database: Database,
    renames: Mapping[tuple[EntityType, str], str],
    ambiguous_names: Collection[str],
) -> None:
    """Apply `renames`, which has the new name by type and old name, to all tables at once.

    `ambiguous_names` are the old names that regions of several types had.
    """
    for entity_type, columns in NAME_COLUMNS.items():
        new_names = {old: new for (type_, old), new in renames.items() if type_ == entity_type}
        for column in (*columns, NameColumn("revisions", "name", f"kind = '{entity_type}'")):
            rename_values(database, column, new_names)
        if entity_type == "camera" and new_names:
            _rename_posed_cameras(database, new_names)
    region_names = {
        old: new
        for (entity_type, old), new in renames.items()
        if entity_type in ("zone", "queue", "area") and old not in ambiguous_names
    }
    rename_values(database, _REGION_ALERT_COLUMN, region_names)


def rename_values(
    database: Database, name_column: NameColumn, new_names: Mapping[str, str]
) -> None:
    """Replace each key of `new_names` in a column by its value. Names may be swapped."""
    table, column, where = name_column
    # A name that is also renamed is still in use, so its successor waits under a temporary name.
    deferred = [(new, _TEMPORARY_PREFIX + new) for new in new_names.values() if new in new_names]
    immediate = [
        (_TEMPORARY_PREFIX + new if new in new_names else new, old)
        for old, new in new_names.items()
    ]
    for new, old in immediate + deferred:
        database.execute(
            f"UPDATE OR REPLACE {table} SET {column} = ? WHERE {column} = ? AND {where}", [new, old]
        )


def _rename_posed_cameras(database: Database, new_names: Mapping[str, str]) -> None:
    """Rename the cameras in the JSON columns of `series` and `calibrations`."""
    for table in map(database.table, ("series", "calibrations")):
        for row in list(table.rows):
            poses = json.loads(row["poses"])
            values: dict[str, object] = {
                "poses": {new_names.get(name, name): pose for name, pose in poses.items()}
            }
            if "residuals" in row:
                values["residuals"] = [
                    pair | {"cameras": [new_names.get(name, name) for name in pair["cameras"]]}
                    for pair in json.loads(row["residuals"])
                ]
            table.update(row["id"], {key: json.dumps(value) for key, value in values.items()})
