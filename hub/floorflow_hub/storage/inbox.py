"""inbox.db: acknowledged frames, kept until their period is final and then securely deleted.

The file contains people's positions, and must never be backed up.
"""

import json
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from floorflow_common import protocol
from floorflow_common.sqlite import open_or_recreate_database, truncate_wal
from floorflow_hub.core.camera_frames import (
    HALF_BIN_SECONDS,
    CameraFrames,
    CameraView,
    PackedFrames,
)
from floorflow_hub.core.concurrency import Steps, run_to_completion
from floorflow_hub.core.timestamps import SECONDS_PER_DAY

from .gaps import CameraGap
from .inbox_schema import migrations as migrations
from .renaming import NameColumn, rename_values
from .revision_state import RevisionState, encode_camera_ids

INBOX_FILE_NAME = "inbox.db"
MAX_FRAME_AGE_SECONDS = 31 * SECONDS_PER_DAY  # No node's spool keeps frames for longer.
DELETE_BATCH_ROW_COUNT = 4000
VIEW_TTL_SECONDS = 60.0  # Live metrics still use a view for this long after its last frame.
FRAME_RANGE_CONDITION = (
    "second >= ? AND second < ? AND arrival <= ?"
    " AND view IN (SELECT id FROM views WHERE camera IN (SELECT value FROM json_each(?)))"
)


class StreamCursor(NamedTuple):
    """The last frame accepted from one camera during one boot of its node."""

    sequence: int
    node_time: float
    utc_time: float


class CameraProgress(NamedTuple):
    """The time up to which a camera has reported, and when it last observed the floor."""

    view_id: int | None  # The last view that included any floor.
    last_frame_time: float
    last_observed_time: float | None  # The time of the last frame with such a view.
    gap_cause: str | None  # Why frames are missing since then; None if they are not.


class FrameRange(NamedTuple):
    """Some cameras' frames of the seconds [start, end) that had arrived by `max_arrival_id`."""

    start: int
    end: int
    max_arrival_id: int
    encoded_camera_ids: str


def round_to_second(time: float) -> int:
    """Return the whole second whose bin contains `time`. Halves round down."""
    return math.ceil(time - HALF_BIN_SECONDS)


class Inbox:
    """Interface to inbox.db.

    Additions are buffered until `commit`. Clock offsets, views, stream cursors and camera
    progress are cached, so receiving a frame needs no query.
    """

    stream_cursors: dict[tuple[str, str], StreamCursor]  # By camera and boot id.
    camera_progress: dict[str, CameraProgress]

    def __init__(self, path: Path) -> None:
        """Open the database, fill the caches and finish any interrupted deletion."""
        self.path = path
        self._database = database = open_or_recreate_database(path, migrations)
        self._clock_offsets = {
            (node, boot_id): offset
            for node, boot_id, offset in database.execute("SELECT * FROM boots")
        }
        self.views = {
            view_id: CameraView(*fields)
            for view_id, *fields in database.execute("SELECT * FROM views")
        }
        self._view_ids = {view: view_id for view_id, view in self.views.items()}
        self._view_last_used = dict(
            database.execute("SELECT view, max(second) FROM frames GROUP BY 1")
        )
        self._next_view_id = max(self.views, default=0) + 1
        self._last_arrival_id = (
            database.execute(
                "SELECT max(arrival) FROM"
                " (SELECT arrival FROM frames UNION ALL SELECT arrival FROM wiping)"
            ).fetchone()[0]
            or 0
        )
        self._pending_rows: dict[str, list[Sequence[object]]] = defaultdict(list)  # By table.
        self.revision_state = RevisionState(database)
        # By camera: the first second of the frames added since the finalizer last cleared this.
        self.first_new_seconds: dict[str, int] = {}
        self._restore_committed_state()
        run_to_completion(self.resume_deletion())

    def get_clock_offset(self, node: str, boot_id: str) -> float | None:
        """Return the seconds that convert this boot's node time to UTC, or None if unknown."""
        return self._clock_offsets.get((node, boot_id))

    def set_clock_offset(self, node: str, boot_id: str, offset: float) -> None:
        """Set the seconds that convert this boot's node time to UTC."""
        self._clock_offsets[node, boot_id] = offset
        self._pending_rows["boots"].append((node, boot_id, offset))

    def has_view(self, view: CameraView) -> bool:
        return view in self._view_ids

    def register_view(self, view: CameraView, time: float) -> int:
        """Return the id of `view`, assigning one if it is new, and record its use at `time`."""
        if view not in self._view_ids:
            self._view_ids[view] = self._next_view_id
            self.views[self._next_view_id] = view
            self._pending_rows["views"].append((self._next_view_id, *view))
            self._next_view_id += 1
        view_id = self._view_ids[view]
        self._view_last_used[view_id] = max(time, self._view_last_used.get(view_id, time))
        return view_id

    def add_frames(
        self, view_id: int, frames: Sequence[protocol.DetectionFrame], clock_offset: float
    ) -> None:
        """Buffer the time-ordered `frames`, packed into one row for each UTC second.

        Frames of a period that is already computed rewind the camera's cursor. Call it before
        `set_camera_progress`.
        """
        camera = self.views[view_id].camera_id

        def compute_second(frame: protocol.DetectionFrame) -> int:
            return round_to_second(frame.time + clock_offset)

        first_second, last_second = compute_second(frames[0]), compute_second(frames[-1])
        self.first_new_seconds[camera] = min(
            first_second, self.first_new_seconds.get(camera, first_second)
        )
        cursor = self.revision_state.get_cursor(camera)
        if first_second < cursor.computed_until:
            cursor = cursor._replace(computed_until=first_second)
            self.revision_state.cursors[camera] = cursor
            self._pending_rows["cursors"].append((camera, *cursor))
        progress = self.camera_progress.get(camera)
        if not progress or progress.view_id != view_id:
            self._pending_rows["view_changes"].append((camera, first_second, view_id))
        start, second = 0, first_second
        while second < last_second:
            end = bisect_right(frames, second, start, key=compute_second)
            self._add_frame_row(second, view_id, frames[start:end], clock_offset)
            start, second = end, compute_second(frames[end])
        self._add_frame_row(second, view_id, frames[start:], clock_offset)

    def set_stream_cursor(self, camera: str, boot_id: str, cursor: StreamCursor) -> None:
        """Record the last frame accepted from `camera` during this boot."""
        self.stream_cursors[camera, boot_id] = cursor
        self._pending_rows["streams"].append((camera, boot_id, *cursor))

    def set_camera_progress(
        self, camera: str, progress: CameraProgress, gaps: Sequence[CameraGap]
    ) -> None:
        """Record the camera's progress, and add `gaps`."""
        self.camera_progress[camera] = progress
        self._pending_rows["cameras"].append((camera, *progress))
        self._pending_rows["gaps"] += gaps

    def commit(self) -> None:
        """Write the buffered rows in one transaction.

        On failure the frames are discarded and the cursors reset, so that the node's
        retransmission is accepted.
        """
        try:
            with self._database.atomic():
                for table, rows in self._pending_rows.items():
                    if rows:
                        placeholders = ", ".join("?" * len(rows[0]))
                        self._database.conn.executemany(
                            f"REPLACE INTO {table} VALUES ({placeholders})", rows
                        )
        except BaseException:
            self._restore_committed_state()
            raise
        self._pending_rows.clear()

    def rename_cameras(self, new_ids: dict[str, str]) -> None:
        """Give each camera in `new_ids` its new id, and its node the new name in that id."""
        self.commit()
        database = self._database
        new_node_names = {
            old.partition("/")[0]: new.partition("/")[0] for old, new in new_ids.items()
        }
        with database.atomic():
            rename_values(database, NameColumn("boots", "node"), new_node_names)
            for table in ("streams", "cameras", "views", "gaps", "cursors", "view_changes"):
                rename_values(database, NameColumn(table, "camera"), new_ids)
            for table in ("carry", "wiping", "partial_results"):
                new_keys = {
                    key: encode_camera_ids([new_ids.get(c, c) for c in json.loads(key)])
                    for (key,) in database.execute(f"SELECT DISTINCT cameras FROM {table}")
                }
                rename_values(database, NameColumn(table, "cameras"), new_keys)
        self._clock_offsets = {
            (new_node_names.get(node, node), boot_id): offset
            for (node, boot_id), offset in self._clock_offsets.items()
        }
        for view_id, view in self.views.items():
            self.views[view_id] = view._replace(
                camera_id=new_ids.get(view.camera_id, view.camera_id)
            )
        self._view_ids = {view: view_id for view_id, view in self.views.items()}
        self._restore_committed_state()

    def find_earliest_second(self) -> int | None:
        """Return the first second that has a stored frame, or None."""
        return self._database.execute("SELECT min(second) FROM frames").fetchone()[0]

    def find_next_second(self, since: int) -> int | None:
        """Return the first second from `since` that has a frame or starts a partial result."""
        return self._database.execute(
            "SELECT min(time) FROM (SELECT min(second) AS time FROM frames WHERE second >= ?1"
            " UNION ALL SELECT min(start) FROM partial_results WHERE start >= ?1)",
            [since],
        ).fetchone()[0]

    def find_last_view_id(self, camera: str, end: int) -> int | None:
        """Return the view of the camera's last frame before the second `end`, if it has any."""
        row = self._database.execute(
            "SELECT view FROM view_changes WHERE camera = ? AND second < ? ORDER BY second DESC",
            [camera, end],
        ).fetchone()
        return row[0] if row else None

    def make_frame_range(self, start: int, end: int, camera_ids: Collection[str]) -> FrameRange:
        """Return a range over [start, end) that excludes frames added after this call."""
        return FrameRange(start, end, self._last_arrival_id, encode_camera_ids(camera_ids))

    def load_frames(self, frame_range: FrameRange) -> CameraFrames:
        """Return the committed frames in `frame_range`, ordered by second and arrival."""
        rows = self._database.execute(
            f"SELECT view, times, counts, points FROM frames WHERE {FRAME_RANGE_CONDITION}"
            " ORDER BY second, arrival",
            frame_range,
        )
        return CameraFrames.from_packed_frames(rows.fetchall())

    def measure_used_bytes(self) -> int:
        """Return the size of the file without its free pages, which new frames reuse."""
        return self._database.execute(
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchone()[0]

    def load_gaps(self) -> list[tuple[int, CameraGap]]:
        """Return the stored gaps as (rowid, gap) pairs."""
        rows = self._database.execute("SELECT rowid, * FROM gaps")
        return [(rowid, CameraGap(*fields)) for rowid, *fields in rows]

    def delete_gaps(self, max_rowid: int) -> None:
        """Delete the gaps up to and including `max_rowid`."""
        with self._database.atomic():
            self._database.execute("DELETE FROM gaps WHERE rowid <= ?", [max_rowid])

    @contextmanager
    def update_revision_state(self) -> Iterator[RevisionState]:
        """Yield `revision_state` in a transaction, and restore its cache if that fails."""
        try:
            with self._database.atomic():
                yield self.revision_state
        except BaseException:
            self.revision_state.reload_cache()
            raise

    def schedule_deletion(self, frame_range: FrameRange) -> None:
        """Record, in the caller's transaction, that `resume_deletion` must delete these frames."""
        self._database.execute("INSERT INTO wiping VALUES (?, ?, ?, ?)", frame_range)

    def has_pending_deletion(self) -> bool:
        """Return whether a scheduled deletion has not finished."""
        return self._database.execute("SELECT 1 FROM wiping").fetchone() is not None

    def resume_deletion(self) -> Steps[None]:
        """Delete the scheduled frames in batches, then the unused views and the WAL's copies."""
        statement = (
            "DELETE FROM frames WHERE (second, arrival) IN (SELECT second, arrival FROM frames"
            f" WHERE {FRAME_RANGE_CONDITION} LIMIT {DELETE_BATCH_ROW_COUNT})"
        )
        for row_id, *fields in self._database.execute("SELECT rowid, * FROM wiping").fetchall():
            while True:
                with self._database.atomic():
                    if self._database.execute(statement, fields).rowcount < DELETE_BATCH_ROW_COUNT:
                        self._database.execute("DELETE FROM wiping WHERE rowid = ?", [row_id])
                        break
                yield
            self._delete_unused_views(FrameRange(*fields).end)
            truncate_wal(self._database)

    def delete_expired_state(self, now: float, max_checkpoint_age_seconds: float) -> None:
        """Clear an expired checkpoint's state, and delete old stream cursors and clock offsets."""
        min_frame_time = now - MAX_FRAME_AGE_SECONDS
        with self._database.atomic():
            cleared_count = self._database.execute(
                "UPDATE carry SET state = x'' WHERE start < ? AND length(state)",
                [now - max_checkpoint_age_seconds],
            ).rowcount
            self._database.execute("DELETE FROM streams WHERE utc < ?", [min_frame_time])
        self.stream_cursors = {
            key: cursor
            for key, cursor in self.stream_cursors.items()
            if cursor.utc_time >= min_frame_time
        }
        active_boots = {
            (camera.partition("/")[0], boot_id) for camera, boot_id in self.stream_cursors
        }
        with self._database.atomic():
            self._database.conn.executemany(
                "DELETE FROM boots WHERE node = ? AND boot = ?",
                [key for key in self._clock_offsets if key not in active_boots],
            )
        self._clock_offsets = {
            key: offset for key, offset in self._clock_offsets.items() if key in active_boots
        }
        if cleared_count:
            truncate_wal(self._database)

    def close(self) -> None:
        self._database.close()

    def _add_frame_row(
        self,
        second: int,
        view_id: int,
        frames: Sequence[protocol.DetectionFrame],
        clock_offset: float,
    ) -> None:
        """Buffer the row of one second's `frames`."""
        self._last_arrival_id += 1
        packed = PackedFrames.from_frames(view_id, frames, clock_offset)
        self._pending_rows["frames"].append((second, self._last_arrival_id, *packed))

    def _delete_unused_views(self, deleted_until: int) -> None:
        """Delete the views that no frame, revision or live metric can still use."""
        horizon = min((c.final_until for c in self.revision_state.cursors.values()), default=0)
        cutoff = min(self.find_earliest_second() or deleted_until, deleted_until) - VIEW_TTL_SECONDS
        with self._database.atomic():
            self._database.execute(
                "DELETE FROM view_changes WHERE second < (SELECT max(second) FROM view_changes"
                " AS later WHERE later.camera = view_changes.camera AND later.second < ?)",
                [horizon],
            )
            used_ids = {row[0] for row in self._database.execute("SELECT view FROM view_changes")}
            used_ids |= {progress.view_id for progress in self.camera_progress.values()}
            unused_ids = [
                view_id
                for view_id in self.views
                if self._view_last_used.get(view_id, 0) < cutoff and view_id not in used_ids
            ]
            self._database.conn.executemany(
                "DELETE FROM views WHERE id = ?", [[view_id] for view_id in unused_ids]
            )
        for view_id in unused_ids:
            self._view_last_used.pop(view_id, None)
            del self._view_ids[self.views.pop(view_id)]

    def _restore_committed_state(self) -> None:
        """Discard buffered frames and gaps, and reload the stream cursors and camera progress.

        Buffered clock offsets and views are kept, because the live metrics still use them.
        """
        for table in ("frames", "streams", "cameras", "gaps", "cursors", "view_changes"):
            self._pending_rows.pop(table, None)
        self.revision_state.reload_cache()
        self.stream_cursors = {
            (camera, boot_id): StreamCursor(*fields)
            for camera, boot_id, *fields in self._database.execute("SELECT * FROM streams")
        }
        self.camera_progress = {
            camera: CameraProgress(*fields)
            for camera, *fields in self._database.execute("SELECT * FROM cameras")
        }
