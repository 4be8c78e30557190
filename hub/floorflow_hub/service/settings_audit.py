"""Audits the edits of site.toml that were made with a text editor."""

from pathlib import Path

from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.settings_diff import describe_settings_changes
from floorflow_hub.core.settings_store import SettingsStore
from floorflow_hub.storage.access import AccessStore
from floorflow_hub.storage.database import DATABASE_FILE_NAME
from floorflow_hub.storage.site_record import load_site_record, read_database_id, save_site_record

EDIT_ACTOR = "(text editor)"
EDIT_ACTION = "edit settings file"
MAX_CHANGES_PER_ENTRY = 20  # A larger edit takes several entries, so that no change is omitted.


class SettingsAuditor:
    """Writes the audit entries of manual edits, and keeps the data directory's site record."""

    def __init__(
        self, settings_store: SettingsStore, access_store: AccessStore, data_directory: Path
    ) -> None:
        self._settings_store = settings_store
        self._access_store = access_store
        self._data_directory = data_directory
        self._database_id = read_database_id(data_directory / DATABASE_FILE_NAME)
        self._recorded_settings: SiteSettings | None = None

    def record_changes(self, now: float) -> None:
        """Audit the edits since the last call, or on the first call since the hub last ran."""
        store = self._settings_store
        settings = store.settings
        if settings is self._recorded_settings and not store.manual_edits:
            return
        edits = [(old, new, "") for old, new in store.manual_edits.copy()]
        edit_count = len(edits)
        if not self._recorded_settings and (record := load_site_record(self._data_directory)):
            initial_settings = edits[0][0] if edits else settings
            edits.insert(0, (record.settings, initial_settings, "found at start-up: "))
        # This comes first, because it raises on a full disk, where an audit entry would be lost.
        save_site_record(self._data_directory, store.path, settings, self._database_id)
        self._recorded_settings = settings
        del store.manual_edits[:edit_count]
        for old, new, prefix in edits:
            changes = describe_settings_changes(old, new)
            for index in range(0, len(changes), MAX_CHANGES_PER_ENTRY):
                detail = prefix + "; ".join(changes[index : index + MAX_CHANGES_PER_ENTRY])
                self._access_store.write_audit_entry(EDIT_ACTOR, "", EDIT_ACTION, now, detail)
