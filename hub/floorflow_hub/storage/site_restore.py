"""Decides which of a backup's settings, keys and users to restore, and stages them.

On the installation that made the backup, those in place are newer and are kept. On any other, the
backup's replace them.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from floorflow_common import keys, settings_file
from floorflow_common.filesystem import write_private_file
from floorflow_hub.core.settings import SiteSettings, load_site_settings
from floorflow_hub.core.settings_diff import describe_settings_changes

from .access import ACCESS_FILE_NAME
from .access_transfer import AccessSnapshot, stage_merged_access
from .database import DATABASE_FILE_NAME
from .restore_transaction import RestoreTransaction
from .site_bundle import FILE_SETTINGS, KEY_FILE_NAMES, SiteBundle
from .site_record import (
    RECORD_FILE_NAME,
    build_site_record,
    load_site_record,
    load_valid_settings,
    read_database_id,
)

# The settings that floorflow.db does not store, by their keys in site.toml.
PRIVATE_SETTING_KEYS = "hub", "node", "camera_hold", "alert", "mqtt", "webhook"
MAX_LISTED_ITEM_COUNT = 20


class SiteRestorer:
    """Stages everything but floorflow.db. `notes` tells the user what is done and what is left."""

    def __init__(
        self, transaction: RestoreTransaction, bundle: SiteBundle | None, settings_path: Path
    ) -> None:
        """`transaction` must hold the restored floorflow.db already."""
        self.notes: list[str] = []
        self._transaction = transaction
        self._data_directory = transaction.data_directory
        self._bundle = bundle or SiteBundle(None, {}, {}, None)
        self._settings_path = settings_path
        self._present_settings = load_valid_settings(settings_path)
        self._record = load_site_record(self._data_directory)
        self._database_id = read_database_id(transaction.directory / DATABASE_FILE_NAME)
        access = self._bundle.access
        access_id = read_database_id(self._data_directory / ACCESS_FILE_NAME)
        self._has_same_access = access is not None and access.database_id == access_id

    def stage_site(self, stored_settings: SiteSettings, *, replace_settings: bool) -> None:
        """Stage the settings, keys and users. `stored_settings` are those in floorflow.db."""
        keeps_present = not replace_settings and self._is_same_installation()
        self._stage_keys(keeps_present=keeps_present)
        if keeps_present and self._present_settings:
            self.notes.append(
                f"{self._settings_path} is kept, since this hub made the backup; "
                "--replace-settings restores the backup's."
            )
        elif keeps_present and self._record:
            self._stage_settings("", msgspec.to_builtins(self._record.settings))
        elif text := self._bundle.settings_text:
            self._stage_settings(text, msgspec.toml.decode(text))
        else:
            text = self._settings_path.read_text("utf-8-sig") if self._present_settings else ""
            self._stage_settings(text, self._add_private_settings(stored_settings))
        if self._bundle.access and not self._has_same_access:
            self._stage_access(self._bundle.access)

    def _is_same_installation(self) -> bool:
        """Return whether a hub ran on this data directory with the database that was backed up."""
        if self._has_same_access:
            return True
        if self._record:
            return self._record.database_id == self._database_id
        # An earlier version wrote no record. Its database may be too corrupt to identify.
        path = self._data_directory / DATABASE_FILE_NAME
        return path.exists() and read_database_id(path) in (self._database_id, None)

    def _stage_keys(self, *, keeps_present: bool) -> None:
        """Stage the backup's keys. If `keeps_present`, only those that are missing or truncated."""
        for name in KEY_FILE_NAMES:
            path = self._data_directory / name
            content = self._bundle.key_files.get(name)
            present_content = path.read_bytes() if path.exists() else b""
            is_kept = keeps_present and len(present_content) >= keys.KEY_BYTES
            if content and content != present_content and not is_kept:
                self._transaction.quarantine_copy(path)
                write_private_file(self._transaction.directory / name, content)
        if not any(
            (directory / keys.SECRET_KEY_FILE_NAME).exists()
            for directory in (self._data_directory, self._transaction.directory)
        ):
            self.notes.append(
                f"The backup gives no key; copy the old {keys.SECRET_KEY_FILE_NAME} to "
                f"{self._data_directory}, or enrol the nodes again."
            )

    def _add_private_settings(self, stored_settings: SiteSettings) -> dict[str, Any]:
        """Return `stored_settings` with the present nodes, feeds and alerts, which they lack."""
        present_settings = self._present_settings or SiteSettings()
        present_values = msgspec.to_builtins(present_settings)
        values = msgspec.to_builtins(stored_settings) | {
            key: present_values[key] for key in PRIVATE_SETTING_KEYS if key in present_values
        }
        values["alert"] = []
        for rule in present_settings.alert:
            with suppress(ValueError):  # The backup does not have the rule's region.
                stored_settings.get_alert_region_type(rule)
                values["alert"].append(msgspec.to_builtins(rule))
        return values

    def _stage_settings(self, text: str, values: dict[str, Any]) -> None:
        """Stage site.toml as `text`, updated to `values` and adapted to this machine."""
        path = self._settings_path
        present_settings = self._present_settings
        if present_settings:  # A mask may be newer than the backup, and must never be dropped.
            names = {mask["name"] for mask in values.get("mask", ())}
            extra_masks = [mask for mask in present_settings.mask if mask.name not in names]
            values["mask"] = [*values.get("mask", ()), *msgspec.to_builtins(extra_masks)]
        hub_values = values.setdefault("hub", {})
        data_path = path.parent / hub_values.get("data", SiteSettings().hub.data)
        if data_path.resolve() != self._data_directory.resolve():
            hub_values["data"] = self._format_relative_path(self._data_directory)
        self._stage_setting_files(values)
        staged_path = self._transaction.stage_settings(path, text)
        settings = settings_file.parse_settings(values, SiteSettings, "setting in the backup")
        if not (text and load_site_settings(staged_path) == settings):
            settings_file.save_settings(staged_path, settings)
        record = build_site_record(self._data_directory, path, settings, self._database_id)
        write_private_file(
            self._transaction.directory / RECORD_FILE_NAME, msgspec.json.encode(record)
        )
        note = f"{path} is restored"
        if present_settings and (changes := describe_settings_changes(present_settings, settings)):
            note += f": {_join_items(changes, '; ')}"
        self.notes.append(f"{note}.")

    def _stage_setting_files(self, values: dict[str, Any]) -> None:
        """Stage each certificate or key that `values` names but is missing, and update its path.

        They go to the data directory, so that a backup cannot write to an arbitrary path.
        """
        for table, key in FILE_SETTINGS:
            name = values.get(table, {}).get(key)
            content = self._bundle.setting_files.get(name)
            if content and not (self._settings_path.parent / name).exists():
                file_name = f"{table}-{key}.pem"
                write_private_file(self._transaction.directory / file_name, content)
                values[table][key] = self._format_relative_path(self._data_directory / file_name)
                self.notes.append(f"{name} is restored as {values[table][key]}.")

    def _stage_access(self, snapshot: AccessSnapshot) -> None:
        """Stage access.db with the backup's users and audit log."""
        if names := stage_merged_access(
            snapshot, self._data_directory, self._transaction.directory
        ):
            self.notes.append(
                f"These users are restored without a password: {_join_items(names)}. Start the "
                "hub, log in with floorflow-hub link, and set one for each who still needs access."
            )
        if names := snapshot.token_names:
            self.notes.append(f"These tokens must be created again: {_join_items(names)}.")

    def _format_relative_path(self, path: Path) -> str:
        """Return `path` as site.toml names it."""
        return os.path.relpath(path.resolve(), self._settings_path.parent.resolve())


def _join_items(items: list[str], separator: str = ", ") -> str:
    """Join the first MAX_LISTED_ITEM_COUNT of `items`, and count the rest."""
    omitted_count = len(items) - MAX_LISTED_ITEM_COUNT
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return separator.join(items[:MAX_LISTED_ITEM_COUNT]) + suffix
