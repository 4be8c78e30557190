"""Replaces several files of a site so that, even after a crash, all or none are replaced.

The files are staged, and their directory is then renamed to PENDING_DIRECTORY_NAME. That is the
commit, unless site.toml is replaced too, which may be on another disk: its rename is then the
commit. `finish_restore` moves a committed restore's files into place, and discards any other.
"""

import os
import shutil
import tempfile
from pathlib import Path

from floorflow_common.filesystem import STAGING_PREFIX, write_private_file
from floorflow_common.sqlite import list_database_files

from .backup import QUARANTINE_DIRECTORY_NAME, find_quarantine_path
from .database import DATABASE_FILE_NAME

PENDING_DIRECTORY_NAME = ".restoring"
NEW_SETTINGS_FILE_NAME = "new-settings.toml"
SETTINGS_LINK_NAME = "settings-link"  # A file with the path of site.toml, until that is replaced.


class RestoreTransaction:
    """Files in `directory` move to the same relative paths in `data_directory` on `commit`."""

    def __init__(self, data_directory: Path, now: float) -> None:
        """The caller must hold the lock on `data_directory`, and call `close`."""
        self.data_directory = data_directory
        self.directory = Path(tempfile.mkdtemp(dir=data_directory, prefix=STAGING_PREFIX))
        self._now = now
        self._settings_path: Path | None = None

    def quarantine_copy(self, path: Path) -> None:
        """Stage a copy of `path`, if it exists, for the quarantine directory."""
        if path.exists():
            name = f"{find_quarantine_path(self.data_directory, self._now).stem}-{path.name}"
            (self.directory / QUARANTINE_DIRECTORY_NAME).mkdir(mode=0o700, exist_ok=True)
            write_private_file(self.directory / QUARANTINE_DIRECTORY_NAME / name, path.read_bytes())

    def stage_settings(self, path: Path, text: str) -> Path:
        """Return the staged file that will replace `path`. It exists unless `text` is empty."""
        self._settings_path = path.resolve()
        self.quarantine_copy(path)
        write_private_file(self.directory / SETTINGS_LINK_NAME, os.fsencode(self._settings_path))
        if text:
            write_private_file(self.directory / NEW_SETTINGS_FILE_NAME, text.encode())
        return self.directory / NEW_SETTINGS_FILE_NAME

    def commit(self) -> Path | None:
        """Replace the files, and return the old database's new path if there was one."""
        for path in (*self.directory.rglob("*"), self.directory):
            _flush_to_disk(path)
        pending_directory = self.directory.rename(self.data_directory / PENDING_DIRECTORY_NAME)
        try:
            _flush_to_disk(self.data_directory)
            if self._settings_path:
                content = (pending_directory / NEW_SETTINGS_FILE_NAME).read_bytes()
                write_private_file(self._settings_path, content)
        except OSError:
            pending_directory.rename(self.directory)
            raise
        return finish_restore(self.data_directory, self._now)

    def close(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


def finish_restore(data_directory: Path, now: float) -> Path | None:
    """Complete or discard a pending restore. Return the old database's new path, if it moved."""
    pending_directory = data_directory / PENDING_DIRECTORY_NAME
    if not pending_directory.exists():
        return None
    new_settings_path = pending_directory / NEW_SETTINGS_FILE_NAME
    if (link_path := pending_directory / SETTINGS_LINK_NAME).exists():
        path = Path(os.fsdecode(link_path.read_bytes()))
        if not (path.exists() and path.read_bytes() == new_settings_path.read_bytes()):
            discarded_path = tempfile.mkdtemp(dir=data_directory, prefix=STAGING_PREFIX)
            shutil.rmtree(pending_directory.replace(discarded_path))
            return None
        _flush_to_disk(path.parent)
        link_path.unlink()
    new_settings_path.unlink(missing_ok=True)
    quarantine_path = None
    if (pending_directory / DATABASE_FILE_NAME).exists():
        quarantine_path = _quarantine_database(data_directory, now)
    for staged_path in sorted(filter(Path.is_file, pending_directory.rglob("*"))):
        path = data_directory / staged_path.relative_to(pending_directory)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        for old_path in set(list_database_files(path)) - {path}:  # A WAL would corrupt the new one.
            old_path.unlink()
        staged_path.replace(path)
    _flush_to_disk(data_directory)
    shutil.rmtree(pending_directory)
    return quarantine_path


def _quarantine_database(data_directory: Path, now: float) -> Path | None:
    """Move floorflow.db and its WAL to the quarantine directory, and return its new path."""
    old_paths = list_database_files(data_directory / DATABASE_FILE_NAME)
    quarantine_path = find_quarantine_path(data_directory, now)
    for path in old_paths:
        quarantine_path.parent.mkdir(mode=0o700, exist_ok=True)
        suffix = path.name.removeprefix(DATABASE_FILE_NAME)  # "-wal", "-shm" or ""
        path.rename(quarantine_path.with_name(quarantine_path.name + suffix))
    return quarantine_path if old_paths else None


def _flush_to_disk(path: Path) -> None:
    """Call fsync on a file or a directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
