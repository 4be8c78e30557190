"""What a backup holds besides the history: settings, keys, users and the audit log.

The bundle is one row of an extra table in the backup, optionally encrypted with AES-256-GCM under
a key that scrypt derives from a passphrase. It never holds the inbox or web.key.
"""

import hashlib
import logging
import secrets
import sqlite3
import zlib
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from floorflow_common import keys
from floorflow_common.errors import InputError
from floorflow_common.filesystem import write_private_file
from floorflow_common.sqlite import DatabaseCorruptError
from floorflow_common.sqlite_connections import connect_database
from floorflow_common.toml_writer import update_toml_text
from floorflow_hub.core.settings import SiteSettings

from .access_transfer import AccessSnapshot, read_access_snapshot
from .site_record import find_settings_path, load_site_record, load_valid_settings

log = logging.getLogger("floorflow.upkeep")

BUNDLE_TABLE_NAME = "site_bundle"
PASSPHRASE_FILE_NAME = "backup-passphrase.txt"
KEY_FILE_NAMES = keys.SECRET_KEY_FILE_NAME, "web.pem"
# The table and key of each setting that names a file.
FILE_SETTINGS = ("hub", "certificate"), ("hub", "certificate_key"), ("mqtt", "ca")
MIN_PASSPHRASE_LENGTH = 10
SALT_BYTES = 16
NONCE = bytes(12)  # Each salt gives a key that encrypts one message.


class SiteBundle(msgspec.Struct):
    """The parts of a site that are not in floorflow.db."""

    settings_text: str | None  # site.toml, with its comments.
    key_files: dict[str, bytes]  # By name in the data directory.
    setting_files: dict[str, bytes]  # By the path in one of FILE_SETTINGS.
    access: AccessSnapshot | None


def is_hub_directory(data_directory: Path) -> bool:
    """Return whether `data_directory` is a hub's, rather than the output of `analyze`."""
    return (data_directory / keys.SECRET_KEY_FILE_NAME).exists()


def collect_bundle(data_directory: Path) -> SiteBundle:
    """Read the bundle of a running or stopped hub. A broken site.toml gives the settings in use."""
    settings_path = find_settings_path(data_directory)
    settings_text = None
    if settings := load_valid_settings(settings_path):
        settings_text = settings_path.read_text(encoding="utf-8-sig")
    elif record := load_site_record(data_directory):
        settings = record.settings
        settings_text = update_toml_text("", {}, msgspec.to_builtins(settings))
    else:
        log.warning("the backup has no nodes or feeds, since no site.toml uses %s", data_directory)
    return SiteBundle(
        settings_text,
        _read_files(data_directory, KEY_FILE_NAMES),
        _read_files(settings_path.parent, _list_setting_files(settings) if settings else ()),
        read_access_snapshot(data_directory),
    )


def save_bundle(backup_path: Path, bundle: SiteBundle, passphrase: str | None) -> None:
    """Add `bundle` to a backup that is being staged. With a `passphrase`, it is encrypted."""
    content = zlib.compress(msgspec.msgpack.encode(bundle), 3)
    salt = None
    if passphrase:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        salt = secrets.token_bytes(SALT_BYTES)
        content = AESGCM(_derive_key(passphrase, salt)).encrypt(NONCE, content, None)
    with closing(sqlite3.connect(backup_path)) as connection, connection:
        connection.execute(f"CREATE TABLE {BUNDLE_TABLE_NAME} (content BLOB NOT NULL, salt BLOB)")
        connection.execute(f"INSERT INTO {BUNDLE_TABLE_NAME} VALUES (?, ?)", [content, salt])


def load_bundle(backup_path: Path, passphrase: str | None) -> SiteBundle | None:
    """Return a backup's bundle, or None if it has none. `passphrase` is used if it is encrypted."""
    if not (row := _read_bundle_row(backup_path)):
        return None
    content, salt = row
    if salt:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        try:
            content = AESGCM(_derive_key(passphrase or "", salt)).decrypt(NONCE, content, None)
        except InvalidTag:
            raise InputError(
                f"the settings and keys in {backup_path} are encrypted, and the passphrase is "
                f"{'wrong' if passphrase else 'missing'}; give it with --passphrase-file, or "
                "restore the rest with --without-secrets"
            ) from None
    return _decode_bundle(backup_path, content)


def verify_bundle(backup_path: Path) -> None:
    """Raise DatabaseCorruptError if the backup has an unencrypted bundle that is corrupt."""
    if (row := _read_bundle_row(backup_path)) and not row[1]:
        _decode_bundle(backup_path, row[0])


def is_bundle_encrypted(backup_path: Path) -> bool:
    """Return whether the backup has an encrypted bundle."""
    return bool((row := _read_bundle_row(backup_path)) and row[1])


def read_passphrase(path: Path) -> str:
    """Return the text in `path`, without surrounding whitespace."""
    passphrase = path.read_text("utf-8-sig", errors="backslashreplace").strip()
    if len(passphrase) < MIN_PASSPHRASE_LENGTH:
        raise InputError(
            f"the passphrase in {path} has {len(passphrase)} characters; "
            f"write at least {MIN_PASSPHRASE_LENGTH}"
        )
    return passphrase


def load_or_create_passphrase(data_directory: Path) -> str:
    """Return the data directory's own passphrase, which is random and is created on first use."""
    if not (path := data_directory / PASSPHRASE_FILE_NAME).exists():
        try:
            write_private_file(path, f"{secrets.token_hex(16)}\n".encode())
        except OSError as error:
            raise InputError(
                f"the backup must be encrypted, but {path} cannot be written ({error.strerror}); "
                "give --passphrase-file"
            ) from None
    return read_passphrase(path)


def _read_bundle_row(backup_path: Path) -> tuple[bytes, bytes | None] | None:
    """Return the bundle's content and salt, or None if the backup has no bundle."""
    with closing(connect_database(backup_path, is_writable=False)) as connection:
        if not connection.execute(f"PRAGMA table_info({BUNDLE_TABLE_NAME})").fetchall():
            return None
        return connection.execute(f"SELECT content, salt FROM {BUNDLE_TABLE_NAME}").fetchone()


def _decode_bundle(backup_path: Path, content: bytes) -> SiteBundle:
    """Decompress and validate an unencrypted bundle."""
    try:
        return msgspec.msgpack.decode(zlib.decompress(content), type=SiteBundle)
    except (zlib.error, msgspec.DecodeError) as error:
        raise DatabaseCorruptError(f"{backup_path} is corrupt ({error}); specify another") from None


def _derive_key(passphrase: str, salt: bytes) -> bytes:
    """Return the encryption key. The parameters are part of the backup's format."""
    return hashlib.scrypt(
        passphrase.encode(), salt=salt, n=1 << 15, r=8, p=3, maxmem=64 << 20, dklen=32
    )


def _list_setting_files(settings: SiteSettings) -> tuple[str, ...]:
    """Return the paths in those of FILE_SETTINGS that are set."""
    paths = (getattr(getattr(settings, table), key, None) for table, key in FILE_SETTINGS)
    return tuple(filter(None, paths))


def _read_files(directory: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    """Return the content of each of `names`, relative to `directory`, that can be read."""
    contents = {}
    for name in names:
        with suppress(OSError):
            contents[name] = (directory / name).read_bytes()
    return contents
