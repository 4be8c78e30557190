"""Reads the gaps that a hub has recorded, for checking them against injected faults."""

from sqlite_utils import Database

from floorflow_hub.storage.gaps import CameraGap


def load_gaps(database: Database) -> list[CameraGap]:
    """Return all stored gaps, ordered by start."""
    return [CameraGap(*row) for row in database.execute("SELECT * FROM gaps ORDER BY start")]
