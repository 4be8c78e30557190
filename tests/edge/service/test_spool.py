"""The spool: ordering, retention, deletion from disk, and recovery from disk faults."""

import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from floorflow_common import protocol
from floorflow_common.errors import InputError
from floorflow_edge.service.spool import (
    MAX_BUFFER_AGE_SECONDS,
    WAL_TRUNCATE_INTERVAL_SECONDS,
    WRITE_DELAY_SECONDS,
    Spool,
)

MARKER_POINTS = b"HERE" * 4  # Packed positions that can be found by searching the files.


def build_batch(sequence, points=b""):
    """Build a batch of one frame with the sequence number `sequence`."""
    return protocol.FrameBatch(
        "boot", "left", bytes(288), None, [protocol.DetectionFrame(sequence, 0.0, points)]
    )


def read_sequence_numbers(spool):
    """Return the sequence number of every batch in `spool`, oldest first."""
    _, batches = spool.read_oldest_batches(1 << 30)
    return [batch.frames[0].sequence for batch in batches]


def fill_spool(spool, seconds, points=b""):
    """Append a batch and flush at each of `seconds`, which is also the sequence number."""
    for second in seconds:
        spool.append_batches([build_batch(second, points)], second)
        spool.flush_and_expire(second)


def has_marker_on_disk(directory):
    """Return whether any file in `directory` contains MARKER_POINTS."""
    return any(MARKER_POINTS in path.read_bytes() for path in directory.iterdir())


@contextmanager
def fail_file_writes():
    """Make every write to a file fail, by limiting the file size to zero."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@given(st.lists(st.sampled_from(["add", "wait", "release", "restart"]), max_size=40))
def test_spool_is_fifo_across_flushes_and_restarts(tmp_path_factory, actions):
    path = tmp_path_factory.mktemp("spool") / "spool.db"
    expected = []
    now = 0
    spool = Spool(path, 1e6, now)
    for sequence, action in enumerate(actions):
        if action == "add":
            spool.append_batches([build_batch(sequence)], now)
            expected.append(sequence)
        elif action == "wait":
            now += 2
            spool.flush_and_expire(now)
        elif action == "release":
            last_id, _ = spool.read_oldest_batches(2 * len(protocol.encode_message(build_batch(0))))
            spool.release_batches(last_id)
            del expected[:2]
        else:
            spool.close()
            now = 0
            spool = Spool(path, 1e6, now)
        assert (read_sequence_numbers(spool), spool.is_empty()) == (expected, not expected)


def test_spool_writes_nothing_while_batches_are_released_promptly(tmp_path):
    spool = Spool(tmp_path / "spool.db", 100, 0)
    spool.flush_and_expire(0)
    original_mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    for second in range(1, 200):
        fill_spool(spool, [second])
        spool.release_batches(spool.read_oldest_batches(1000)[0])
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == original_mtimes


def test_release_keeps_new_batches_when_id_is_stale(tmp_path):
    spool = Spool(tmp_path / "spool.db", 100, 0)
    fill_spool(spool, [0])
    last_id, _ = spool.read_oldest_batches(1000)
    spool.release_batches(last_id)
    fill_spool(spool, [1])
    spool.release_batches(last_id)
    assert read_sequence_numbers(spool) == [1]


def test_full_spool_drops_oldest_and_reports_overflow_across_restart(tmp_path):
    with closing(Spool(tmp_path / "spool.db", 30, 0)) as spool:
        fill_spool(spool, range(25))
        assert not spool.has_overflowed
        fill_spool(spool, range(25, 100))
        assert (read_sequence_numbers(spool), spool.has_overflowed) == (list(range(69, 100)), True)
    spool = Spool(tmp_path / "spool.db", 30, 5e5)
    assert (len(read_sequence_numbers(spool)), spool.has_overflowed) == (31, True)
    spool.release_batches(spool.read_oldest_batches(1)[0])
    assert not spool.has_overflowed


@pytest.mark.parametrize("removal", ["released", "expired"])
def test_points_are_erased_from_disk_once_released_or_expired(tmp_path, removal):
    spool = Spool(tmp_path / "spool.db", 100, 0)
    fill_spool(spool, range(10), MARKER_POINTS)
    assert has_marker_on_disk(tmp_path)
    if removal == "released":
        spool.release_batches(spool.last_batch_id)
    erase_seconds = (
        WAL_TRUNCATE_INTERVAL_SECONDS + WRITE_DELAY_SECONDS + 100 * (removal == "expired")
    )
    for second in range(10, int(10 + erase_seconds)):
        spool.flush_and_expire(second)
    assert not has_marker_on_disk(tmp_path)


def test_spool_buffers_up_to_max_age_while_writes_fail(tmp_path):
    spool = Spool(tmp_path / "spool.db", 1e6, 0)
    recovery_time = int(MAX_BUFFER_AGE_SECONDS) + 100
    fill_spool(spool, range(7))
    with fail_file_writes():
        fill_spool(spool, range(7, 100))
        assert (read_sequence_numbers(spool), spool.has_overflowed) == (list(range(100)), False)
        fill_spool(spool, range(100, recovery_time))
    fill_spool(spool, range(recovery_time, recovery_time + 10))
    assert (read_sequence_numbers(spool)[:5], spool.has_overflowed) == ([0, 1, 2, 3, 102], True)


def test_spool_stops_growing_when_disk_is_nearly_full(tmp_path, monkeypatch):
    spool = Spool(tmp_path / "spool.db", 1e6, 0)
    fill_spool(spool, range(2000))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e6))
    fill_spool(spool, range(2000, 2500))
    assert 1000 < len(read_sequence_numbers(spool)) <= 2000
    assert read_sequence_numbers(spool)[-1] == 2499


@pytest.mark.parametrize("is_open", [False, True])
def test_corrupt_spool_is_shredded_and_recreated(tmp_path, is_open):
    path = tmp_path / "spool.db"
    with closing(Spool(path, 1e6, 0)) as spool:
        fill_spool(spool, range(300), MARKER_POINTS)
    spool = Spool(path, 1e6, 0) if is_open else None
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2 // 4096 * 4096)
        file.write(b"\xff" * 8192)
    if spool:
        spool._database.execute("PRAGMA shrink_memory")  # Empties SQLite's page cache.
    else:
        spool = Spool(path, 1e6, 0)
    read_sequence_numbers(spool)
    fill_spool(spool, range(300, 310))
    assert (read_sequence_numbers(spool), has_marker_on_disk(tmp_path)) == (
        list(range(300, 310)),
        False,
    )


def test_spool_rejects_newer_schema_without_modifying_file(tmp_path):
    path = tmp_path / "spool.db"
    Spool(path, 3, 0).close()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("INSERT INTO _sqlite_migrations VALUES (9, 'spool', 'later', '')")
    original_bytes = path.read_bytes()
    with pytest.raises(InputError, match="newer floorflow"):
        Spool(path, 3, 0)
    assert path.read_bytes() == original_bytes
