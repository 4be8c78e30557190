"""site.json: the settings with which a hub last ran on a data directory, and their file's path.

`backup` and `restore` are given only the data directory, and find site.toml through it. The next
start compares site.toml with it, to audit the edits made meanwhile. It contains secrets.
"""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from floorflow_common.errors import InputError
from floorflow_common.filesystem import write_private_file
from floorflow_common.sqlite_connections import connect_database
from floorflow_hub.core.settings import SiteSettings, load_site_settings

RECORD_FILE_NAME = "site.json"
DEFAULT_SETTINGS_FILE_NAME = "site.toml"


class SiteRecord(msgspec.Struct, frozen=True):
    """The content of site.json."""

    settings_path: str  # Relative to the data directory, so that both can be moved together.
    settings: SiteSettings
    database_id: str | None


def save_site_record(
    data_directory: Path, settings_path: Path, settings: SiteSettings, database_id: str | None
) -> None:
    """Write the record, unless it is unchanged."""
    record = build_site_record(data_directory, settings_path, settings, database_id)
    if record != load_site_record(data_directory):
        write_private_file(data_directory / RECORD_FILE_NAME, msgspec.json.encode(record))


def build_site_record(
    data_directory: Path, settings_path: Path, settings: SiteSettings, database_id: str | None
) -> SiteRecord:
    """Return the record for `data_directory`."""
    absolute_path = settings_path.parent.resolve() / settings_path.name
    return SiteRecord(
        os.path.relpath(absolute_path, data_directory.resolve()), settings, database_id
    )


def load_site_record(data_directory: Path) -> SiteRecord | None:
    """Return the record, or None if it is missing or invalid."""
    with suppress(OSError, msgspec.DecodeError):
        content = (data_directory / RECORD_FILE_NAME).read_bytes()
        return msgspec.json.decode(content, type=SiteRecord)
    return None


def find_settings_path(data_directory: Path) -> Path:
    """Return the path of the site.toml that uses `data_directory`, or else the path for a new one.

    That is the recorded path, or the default beside the directory, unless another site has it.
    """
    directory = data_directory.resolve()
    expected_path = data_directory.absolute().parent / DEFAULT_SETTINGS_FILE_NAME
    if record := load_site_record(directory):
        expected_path = Path(os.path.normpath(directory / record.settings_path))
    inner_path = directory / DEFAULT_SETTINGS_FILE_NAME
    for path in (expected_path, Path.cwd() / DEFAULT_SETTINGS_FILE_NAME, inner_path):
        settings = load_valid_settings(path)
        if settings and (path.parent / settings.hub.data).resolve() == directory:
            return path
    return inner_path if load_valid_settings(expected_path) else expected_path


def load_valid_settings(settings_path: Path) -> SiteSettings | None:
    """Return the settings in `settings_path`, or None if it is missing or invalid."""
    with suppress(InputError, OSError):
        return load_site_settings(settings_path)
    return None


def read_database_id(path: Path) -> str | None:
    """Return the creation time of a database, which its copies share, or None if unreadable."""
    with (
        suppress(sqlite3.DatabaseError),
        closing(connect_database(path, is_writable=False)) as connection,
    ):
        query = "SELECT applied_at FROM _sqlite_migrations ORDER BY rowid LIMIT 1"
        return next((created_at for (created_at,) in connection.execute(query)), None)
    return None
