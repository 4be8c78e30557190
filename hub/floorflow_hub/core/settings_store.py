"""The settings of a running hub: reloaded when site.toml is edited, and saved for the dashboard."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from floorflow_common import settings_file
from floorflow_common.errors import InputError

from .settings import SiteSettings, load_site_settings

log = logging.getLogger("floorflow.hub")

POLL_INTERVAL_SECONDS = 0.25
SettingsMutator = Callable[[dict[str, Any]], object]  # Modifies the encoded settings in place.


class SettingsStore:
    """Thread-safe owner of site.toml and of the `settings` in use."""

    def __init__(self, path: Path, settings: SiteSettings | None = None) -> None:
        """Load `path`, unless `settings` is given; the file then need not exist until an update."""
        self.path = path
        self._next_poll_time = 0.0
        self._lock = threading.Lock()
        self._loaded_signature = self._polled_signature = self._read_file_signature()
        self.settings = settings or load_site_settings(path)
        self.problem: str | None = None  # Why the file's present content is not in use.
        self.manual_edits: list[tuple[SiteSettings, SiteSettings]] = []  # To audit: (old, new).

    def reload_if_changed(self, now: float) -> None:
        """Reload a modified file once two consecutive polls agree, as it may be partly written.

        An invalid file is logged once, and `settings` is not changed.
        """
        if now < self._next_poll_time or not self._lock.acquire(blocking=False):
            return
        try:
            self._next_poll_time = now + POLL_INTERVAL_SECONDS
            signature = self._read_file_signature()
            if signature != self._polled_signature:
                self._polled_signature = signature
            elif signature != self._loaded_signature:
                self._loaded_signature = signature
                self._load_file()
        except (InputError, OSError) as error:
            self.problem = f"the settings in use are kept: {error}"
            log.error("%s", self.problem)
        finally:
            self._lock.release()

    def update_settings(self, mutator: SettingsMutator) -> None:
        """Apply `mutator`, then validate and save the result.

        The file is read again first, so that no manual edit is lost.
        """
        with self._lock:
            if self.path.exists():
                self._load_file()
            values = msgspec.to_builtins(self.settings)
            mutator(values)
            settings = settings_file.parse_settings(values, SiteSettings, "setting")
            self._write_file(settings)
            self.settings = settings
            self.problem = None

    def _load_file(self) -> None:
        """Adopt the file's settings, and record any difference as a manual edit."""
        if (settings := load_site_settings(self.path)) != self.settings:
            self.manual_edits.append((self.settings, settings))
            self.settings = settings
        self.problem = None

    def adopt_resolved_settings(self, settings: SiteSettings, resolved: SiteSettings) -> None:
        """Replace `settings` by `resolved`, from `resolve_settings`, unless an edit came between.

        The file is updated if possible, so that it gives the same results without the database.
        """
        with self._lock:
            if self.settings is not settings or resolved is settings:
                return
            self.settings = resolved
            try:
                if self._read_file_signature() == self._loaded_signature:
                    self._write_file(resolved)
            except InputError as error:
                log.warning("line directions and camera names are kept in the database: %s", error)

    def _write_file(self, settings: SiteSettings) -> None:
        """Save `settings`, so that no poll reloads them. The caller must hold the lock."""
        try:
            settings_file.save_settings(
                self.path, settings, is_private=bool(settings.mqtt or settings.webhook)
            )
        except OSError as error:
            raise InputError(f"{self.path.name} cannot be written: {error.strerror}") from None
        self._loaded_signature = self._read_file_signature()

    def _read_file_signature(self) -> tuple[int, int] | None:
        """Return the file's (modification time in ns, size in bytes), or None if `stat` fails."""
        try:
            stat = self.path.stat()
        except OSError:
            return None
        return stat.st_mtime_ns, stat.st_size
