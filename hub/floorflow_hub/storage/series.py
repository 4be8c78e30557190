"""Series, which partition an area's stored history, and the encoding of their grids and maps."""

import json
import logging
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import shapely
from sqlite_utils import Database

from floorflow_common.array_types import AnyArray
from floorflow_common.errors import InputError
from floorflow_hub.core.entities import normalize_vertices
from floorflow_hub.core.geometry import Pose, transform_to_plan
from floorflow_hub.core.grid import Grid, GridMap
from floorflow_hub.core.settings import MAX_VIEW_DISTANCE_METERS, SiteSettings

log = logging.getLogger("floorflow.hub")

SORT_COLUMN_BY_TABLE = {"configurations": "number", "route_labels": "number", "models": "name"}
# Corners of a typical field of view, in metres in a camera's floor frame.
TYPICAL_VIEW_CORNERS = np.array([(-2.0, 4.0), (2.0, 4.0), (0.0, 0.0)])
_KEY_CONDITION = "area = :area AND outline = :outline AND cell = :cell AND period = :period"
# The series in the history of an area: its own, and the whole floor's from when it had no areas.
_HISTORY_CONDITION = "area = ? OR outline = '[]'"


@dataclass(frozen=True)
class Series:
    """One area's rows for one outline, cell size, period length and set of camera poses.

    Maps of different series are never combined.
    """

    database: Database
    id: int
    area_name: str
    cell_meters: float
    period_seconds: int

    @classmethod
    def find_active(
        cls, database: Database, settings: SiteSettings, area_name: str
    ) -> Series | None:
        """Return the area's last activated series for its outline, cell and period, or None."""
        row = database.execute(
            f"SELECT id FROM series WHERE {_KEY_CONDITION} ORDER BY chosen DESC",
            _build_key(settings, area_name),
        ).fetchone()
        return cls(database, row[0], area_name, settings.cell, settings.period) if row else None

    @classmethod
    def get_or_create(cls, database: Database, settings: SiteSettings, area_name: str) -> Series:
        """Return the area's active series, inserting one if there is none."""
        if series := cls.find_active(database, settings, area_name):
            return series
        series_id = _insert_series(database, _build_key(settings, area_name))
        return cls(database, series_id, area_name, settings.cell, settings.period)

    @classmethod
    def list_history(cls, database: Database, area_name: str) -> list[Series]:
        """Return an area's series, newest first, and then those of the whole floor."""
        query = (
            f"SELECT id, area, cell, period FROM series WHERE {_HISTORY_CONDITION}"
            " ORDER BY area != ?, id DESC"
        )
        return [cls(database, *row) for row in database.execute(query, [area_name, area_name])]

    def list_related(self) -> list[Series]:
        """Return the other series in this area's history, in the order of `list_history`."""
        history = self.list_history(self.database, self.area_name)
        return [series for series in history if series.id != self.id]

    @classmethod
    def list_active(cls, database: Database, settings: SiteSettings) -> list[Series]:
        """Return the active series of every configured area that has one."""
        return [
            series
            for area_name in settings.area_names
            if (series := cls.find_active(database, settings, area_name))
        ]

    @classmethod
    def from_area_name(
        cls, database: Database, settings: SiteSettings, area_name: str | None
    ) -> Series:
        """Return the area's active series. `area_name` may be None if only one area has data."""
        matches = [
            series
            for series in cls.list_active(database, settings)
            if area_name in (None, series.area_name)
        ]
        if len(matches) != 1:
            raise InputError(
                f"specify one area that has data with --area: {', '.join(settings.area_names)}"
            )
        return matches[0]

    def select_rows(
        self, table: str, columns: str, where: str = "1", *parameters: object
    ) -> list[Any]:
        """Return this series' rows that match `where`, ordered by `start` or the table's key."""
        order = SORT_COLUMN_BY_TABLE.get(table, "start")
        query = f"SELECT {columns} FROM {table} WHERE series = ? AND {where} ORDER BY {order}"
        return self.database.execute(query, [self.id, *parameters]).fetchall()

    def delete_rows(self, table: str, where: str, *parameters: object) -> None:
        """Delete this series' rows that match `where`."""
        self.database.execute(
            f"DELETE FROM {table} WHERE series = ? AND {where}", [self.id, *parameters]
        )

    def upsert_rows(self, table: str, rows: list[dict[str, Any]]) -> None:
        """Insert `rows` into this series, replacing any with the same primary key."""
        self.database.table(table).insert_all(
            ({"series": self.id, **row} for row in rows), replace=True
        )

    def decode_grid(self, encoded_grid: str) -> Grid:
        """Parse the output of `encode_grid`, with this series' cell size."""
        return Grid(self.cell_meters, *json.loads(encoded_grid))

    def decode_map(self, encoded_grid: str, blob: bytes) -> GridMap:
        """Rebuild a map from its encoded grid and compressed float32 values."""
        return GridMap(self.decode_grid(encoded_grid), decompress_array(blob, "<f4"))


def _build_key(settings: SiteSettings, area_name: str) -> dict[str, object]:
    """Return the columns of `series` that the settings determine."""
    outline = json.dumps(normalize_vertices(settings.get_area_outline(area_name)))
    return {"area": area_name, "outline": outline, "cell": settings.cell, "period": settings.period}


def _insert_series(database: Database, key: dict[str, object]) -> int:
    """Insert a series with the route labels of its area's newest series, and return its id."""
    history = Series.list_history(database, str(key["area"]))
    series_id = int(database.table("series").insert(key).last_rowid or 0)
    if history:
        database.execute(
            "INSERT INTO route_labels SELECT ?, number, label FROM route_labels WHERE series = ?",
            [series_id, history[0].id],
        )
    return series_id


def encode_grid(grid: Grid) -> str:
    """Serialize a grid's origin and size, in cells, as JSON. The series stores the cell size."""
    return json.dumps([grid.first_column, grid.first_row, grid.column_count, grid.row_count])


def compress_array(values: AnyArray, dtype: str) -> bytes:
    """Convert `values` to `dtype`, and compress them with zlib. The shape is not stored."""
    return zlib.compress(values.astype(dtype).tobytes(), 3)


def decompress_array(blob: bytes, dtype: str) -> AnyArray:
    """Return the output of `compress_array` as a flat, read-only array."""
    return np.frombuffer(zlib.decompress(blob), dtype)


def activate_series(database: Database, settings: SiteSettings, poses: Mapping[str, Pose]) -> None:
    """Activate each area's most recent series that matches `poses`, or create one.

    A camera that moves by more than a cell starts a new series for the areas near it. The old
    series stays in their history, and is reactivated if the camera moves back.
    """
    for area_name in settings.area_names:
        polygon = settings.get_area_polygon(area_name)
        key = _build_key(settings, area_name)
        rows = list(
            database.table("series").rows_where(_KEY_CONDITION, key, order_by="chosen DESC")
        )
        for row in rows:
            stored_poses = msgspec.json.decode(row["poses"], type=dict[str, Pose])
            if not any(
                _compute_view_displacement(stored_poses[name], pose) > settings.cell
                and (_is_in_range(stored_poses[name], polygon) or _is_in_range(pose, polygon))
                for name, pose in poses.items()
                if name in stored_poses
            ):
                break
        else:
            row = {**key, "id": _insert_series(database, key), "chosen": -1}
            stored_poses = {}
            if rows:
                log.warning("cameras have moved on the plan, so %s starts a new series", area_name)
        # The `chosen` column is an activation counter: the highest value is the active series.
        is_active = rows and row is rows[0]
        chosen = (
            row["chosen"] if is_active else 1 + max((other["chosen"] for other in rows), default=0)
        )
        poses_json = msgspec.json.encode(
            dict(sorted((dict(poses) | stored_poses).items()))
        ).decode()
        if (chosen, poses_json) != (row["chosen"], row.get("poses")):
            database.table("series").insert(
                row | {"poses": poses_json, "chosen": chosen}, replace=True
            )


def load_area_history(
    database: Database, settings: SiteSettings, area_name: str | None
) -> list[Series]:
    """Return `Series.list_history` for a configured or removed area, with an active series first.

    `area_name` may be None if only one configured area has data.
    """
    if area_name is None:
        area_name = Series.from_area_name(database, settings, None).area_name
    history = Series.list_history(database, area_name)
    if not any(series.area_name == area_name for series in history):
        raise InputError(
            f"there is no area {area_name[:80]!r} with data; "
            f"give `area` as one of {', '.join(settings.area_names[:20])}"
        )
    active_series = Series.find_active(database, settings, area_name)
    return sorted(history, key=lambda series: series != active_series)


def load_active_series_by_id(database: Database, settings: SiteSettings) -> dict[int, Series]:
    """Return the active series of the configured areas, keyed by series id."""
    return {series.id: series for series in Series.list_active(database, settings)}


def _is_in_range(pose: Pose, polygon: shapely.Polygon | None) -> bool:
    """Return whether a camera at `pose` is close enough to see the area. None is the whole site."""
    return not polygon or polygon.distance(shapely.Point(pose[:2])) < MAX_VIEW_DISTANCE_METERS


def _compute_view_displacement(old_pose: Pose, new_pose: Pose) -> float:
    """Return the largest distance, in metres, that a corner of a typical view moves."""
    old_corners, new_corners = (
        transform_to_plan(TYPICAL_VIEW_CORNERS, pose) for pose in (old_pose, new_pose)
    )
    return float(np.hypot(*(new_corners - old_corners).T).max())
