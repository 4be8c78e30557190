"""The times at which the geometry behind an entity's stored rows changes."""

import numpy as np
from sqlite_utils import Database

from floorflow_common.array_types import Int64Array
from floorflow_hub.core.entities import EntityType
from floorflow_hub.storage.database import fetch_rows

from .definitions import AREA_PERIODS_SQL


def load_geometry_changes(
    database: Database, entity_type: EntityType, name: str, since: int, until: int
) -> Int64Array:
    """Return the starts in [since, until) of periods with another geometry than the one before.

    An area's geometry is its series: its outline, the cameras' poses, the cell and the period.
    """
    if entity_type == "area":
        source, version = AREA_PERIODS_SQL, "series"
        version_count_query = "SELECT count(*) FROM series WHERE area = :name"
    else:
        source, version = f"{entity_type}s WHERE name = :name", "version"
        version_count_query = (
            "SELECT total(version) FROM entities WHERE type = :type AND name = :name"
        )
    parameters = {"type": entity_type, "name": name, "since": since, "until": until}
    if database.execute(version_count_query, parameters).fetchone()[0] <= 1:
        return np.empty(0, np.int64)
    previous_start = f"coalesce((SELECT max(start) FROM {source} AND start < :since), :since)"
    changes = (
        f"(SELECT start, {version} != lag({version}) OVER (ORDER BY start, {version}) AS is_change"
        f" FROM {source} AND start >= {previous_start} AND start < :until)"
        " WHERE is_change AND start >= :since"
    )
    return np.array(fetch_rows(database, "start", changes, parameters), np.int64).ravel()
