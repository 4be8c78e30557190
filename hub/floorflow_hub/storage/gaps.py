"""Storage of the gaps in the cameras' frames."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlite_utils import Database

ALL_CAMERAS = "*"


class CameraGap(NamedTuple):
    """A time range in which a camera's frames are missing, and the cause."""

    camera: str
    start: float  # The time of the last frame before the gap.
    end: float  # The time of the first frame after it.
    cause: str


def save_gaps(database: Database, gaps: Iterable[CameraGap]) -> None:
    """Upsert `gaps`, keyed by start, camera and cause."""
    database.conn.executemany("REPLACE INTO gaps VALUES (?, ?, ?, ?)", gaps)


def record_data_loss(database: Database, now: float, cause: str, origin: str | None = None) -> None:
    """Store a gap for all cameras, from the end of the last stored period to `now`.

    With `origin`, only periods of that origin count, and no gap is stored if there are none.
    """
    (last_end,) = database.execute(
        "SELECT max(start + period) FROM periods JOIN series ON id = series"
        " WHERE origin = coalesce(?, origin)",
        [origin],
    ).fetchone()
    if last_end or not origin:
        with database.atomic():
            save_gaps(database, [CameraGap(ALL_CAMERAS, last_end or 0, now, cause)])
