"""Directory locks."""

import fcntl
from unittest.mock import Mock

import pytest

from floorflow_common.errors import InputError
from floorflow_common.filesystem import is_directory_locked, lock_directory


def test_lock_is_exclusive_and_visible_until_released(tmp_path):
    with lock_directory(tmp_path):
        with pytest.raises(InputError, match="another floorflow"), lock_directory(tmp_path):
            pass
        assert [is_directory_locked(tmp_path), is_directory_locked(tmp_path)] == [True, True]
    assert not is_directory_locked(tmp_path)


def test_lock_probe_neither_creates_nor_locks_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock := Mock())
    assert not is_directory_locked(tmp_path / "missing")
    assert not is_directory_locked(tmp_path)
    assert (list(tmp_path.iterdir()), flock.call_count) == ([], 0)
