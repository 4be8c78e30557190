"""Calibration history. The latest calibration is active; earlier ones are kept for rollback."""

import json

import msgspec
from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_hub.analytics.calibration.pose_graph import CalibrationResult
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.settings import SiteSettings

from .entities import find_new_names


def load_active_poses(database: Database, settings: SiteSettings) -> dict[str, Pose]:
    """Return each camera's pose from site.toml, or else from the latest calibration.

    A camera with neither is omitted. A calibrated pose follows the camera's identity, not its name,
    whether or not `settings` has been saved yet.
    """
    new_names = find_new_names(database, settings, "camera")
    calibrated_poses = {
        new_names.get(name, name): pose for name, pose in _load_calibrated_poses(database).items()
    }
    poses = {
        name: camera.pose or calibrated_poses.get(name) for name, camera in settings.cameras.items()
    }
    return {name: pose for name, pose in poses.items() if pose}


def save_calibration(database: Database, result: CalibrationResult, timestamp: float) -> None:
    """Append a calibration. Cameras that are not in `result` keep their previous poses."""
    merged = msgspec.structs.replace(result, poses=_load_calibrated_poses(database) | result.poses)
    row = {key: json.dumps(value) for key, value in msgspec.to_builtins(merged).items()}
    database.table("calibrations").insert({"time": timestamp, **row})


def load_latest_calibration(database: Database) -> tuple[float, CalibrationResult] | None:
    """Return the Unix time and the result of the latest calibration, or None."""
    for row in database.table("calibrations").rows_where(order_by="id DESC", limit=1):
        values = {key: json.loads(row[key]) for key in ("poses", "residuals", "advice")}
        return row["time"], msgspec.convert(values, CalibrationResult)
    return None


def roll_back_calibration(database: Database) -> None:
    """Delete the latest calibration, which activates the previous one."""
    if not database.table("calibrations").count:
        raise InputError("there is no calibration to roll back")
    with database.atomic():
        database.execute("DELETE FROM calibrations WHERE id = (SELECT max(id) FROM calibrations)")


def _load_calibrated_poses(database: Database) -> dict[str, Pose]:
    """Return the poses of the latest calibration, by camera name."""
    latest = load_latest_calibration(database)
    return latest[1].poses if latest else {}
