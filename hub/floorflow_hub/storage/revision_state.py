"""The tables of inbox.db from which stored periods are revised when late frames arrive."""

import json
import zlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlite_utils import Database


class Head(NamedTuple):
    """The site's progress in storing periods for the first time."""

    start: int  # Every period before it that had frames has been stored.
    # Rows before this time may come from frames that the inbox never held, and are not replaced.
    protected_until: int


class CameraCursor(NamedTuple):
    """How far one camera's frames have been processed, in Unix seconds."""

    final_until: int  # Earlier periods cannot be revised, and their frames are deleted.
    computed_until: int  # Earlier periods' rows reflect every frame that has arrived.


def encode_camera_ids(camera_ids: Collection[str]) -> str:
    """Return `camera_ids` as a sorted JSON array, which identifies a group in a table."""
    return json.dumps(sorted(camera_ids), separators=(",", ":"))


class RevisionState:
    """The head, the cameras' cursors, and each camera group's checkpoints and partial results.

    The caller of a method that writes holds a transaction, and calls `reload_cache` if it fails.
    """

    head: Head | None
    cursors: dict[str, CameraCursor]

    def __init__(self, database: Database) -> None:
        self._database = database
        self.reload_cache()

    def reload_cache(self) -> None:
        """Read `head` and `cursors` from the database."""
        row = self._database.execute("SELECT start, protected_until FROM head").fetchone()
        self.head = Head(*row) if row else None
        self.cursors = {
            camera: CameraCursor(*fields)
            for camera, *fields in self._database.execute("SELECT * FROM cursors")
        }

    @property
    def head_start(self) -> int:
        """The start of the first period that is not stored yet, or 0 if none is stored."""
        return self.head.start if self.head else 0

    def get_cursor(self, camera: str) -> CameraCursor:
        """Return the camera's cursor. A new camera's is at the head."""
        return self.cursors.get(camera) or CameraCursor(self.head_start, self.head_start)

    def has_cursor_behind_head(self) -> bool:
        """Return whether any camera may have a stored period to revise or to close."""
        return any(min(cursor) < self.head_start for cursor in set(self.cursors.values()))

    def save_head(self, head: Head) -> None:
        self._database.execute("REPLACE INTO head VALUES (1, ?, ?)", head)
        self.head = head

    def save_cursors(self, cursors: Mapping[str, CameraCursor]) -> None:
        self._database.conn.executemany(
            "REPLACE INTO cursors VALUES (?, ?, ?)",
            [(camera, *cursor) for camera, cursor in cursors.items()],
        )
        self.cursors |= cursors

    def load_checkpoints(self, camera_ids: Collection[str], start_time: int) -> list[bytes]:
        """Return the last counter state up to `start_time` of each group that the cameras were in.

        The newest is first. There are several only if an edit has merged groups.
        """
        unresolved = set(camera_ids)
        states = []
        query = "SELECT id, cameras FROM carry WHERE start <= ? ORDER BY start DESC, cameras DESC"
        for row_id, encoded_ids in self._database.execute(query, [start_time]).fetchall():
            if resolved := unresolved.intersection(json.loads(encoded_ids)):
                row = self._database.execute("SELECT state FROM carry WHERE id = ?", [row_id])
                states.append(row.fetchone()[0])
                if not (unresolved := unresolved - resolved):
                    break
        return states

    def save_checkpoint(self, camera_ids: Collection[str], start: int, state: bytes) -> None:
        """Store the state of a group's counter at the start of a period."""
        self._database.execute(
            "REPLACE INTO carry (start, state, cameras) VALUES (?, ?, ?)",
            [start, state, encode_camera_ids(camera_ids)],
        )

    def save_partial_result(self, camera_ids: Collection[str], start: int, result: bytes) -> None:
        """Store a group's result for the period at `start`."""
        self._database.execute(
            "REPLACE INTO partial_results VALUES (?, ?, ?)",
            [start, encode_camera_ids(camera_ids), zlib.compress(result, 1)],
        )

    def load_partial_results(self, start: int) -> dict[tuple[str, ...], bytes]:
        """Return the stored results of the period at `start`, by their groups' camera ids."""
        query = "SELECT cameras, result FROM partial_results WHERE start = ?"
        return {
            tuple(json.loads(cameras)): zlib.decompress(result)
            for cameras, result in self._database.execute(query, [start])
        }

    def delete_final_state(self, final_times: Mapping[str, int]) -> None:
        """Delete what no revision can need, given the `final_until` of every camera in use."""
        self._database.execute(
            "DELETE FROM partial_results WHERE start < ?",
            [min(final_times.values(), default=self.head_start)],
        )
        unresolved = dict(final_times)  # The cameras whose checkpoint has not been reached yet.
        rows = self._database.execute("SELECT id, start, cameras FROM carry ORDER BY start DESC")
        for row_id, start, encoded_ids in rows.fetchall():
            users = [camera for camera in json.loads(encoded_ids) if camera in unresolved]
            if not users:
                self._database.execute("DELETE FROM carry WHERE id = ?", [row_id])
            for camera in users:
                if start <= unresolved[camera]:
                    del unresolved[camera]

    def clear_progress(self) -> None:
        """Delete the head, the cursors, the checkpoints and the partial results."""
        for table in ("head", "cursors", "carry", "partial_results"):
            self._database.execute(f"DELETE FROM {table}")
        self.reload_cache()

    def load_settings_versions(self) -> bytes | None:
        """Return what `save_settings_versions` last stored."""
        row = self._database.execute("SELECT versions FROM settings_versions").fetchone()
        return row[0] if row else None

    def save_settings_versions(self, encoded_versions: bytes) -> None:
        self._database.execute("REPLACE INTO settings_versions VALUES (1, ?)", [encoded_versions])
