"""`floorflow-hub init`: creates the settings file, the hub's key and the first user."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from floorflow_common import keys, settings_file
from floorflow_common.filesystem import is_directory_locked, lock_directory
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage.access import CLI_PRINCIPAL, AccessStore, Principal
from floorflow_hub.web.auth import credentials

from .options import drop_unset_options, load_site, override_settings

FIRST_USER = Principal("admin", "admin", points=True)
PASSWORD_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # Without the confusable i, l, o, 0 and 1.


def initialize_site(
    settings_path: Path, name: str | None, timezone: str | None, web_host: str | None
) -> Iterator[str]:
    """Create whatever is missing, and yield the lines to print. None options are ignored.

    No user is created while a hub is running on the data directory.
    """
    hub_options = {"web_host": web_host} if web_host else None
    overrides = drop_unset_options({"name": name, "timezone": timezone, "hub": hub_options})
    if overrides or not settings_path.exists():
        settings_file.create_settings_file(
            settings_path, override_settings(SiteSettings(), {"name": "Our floor"} | overrides, {})
        )
    settings, data_directory = load_site(settings_path)
    keys.load_secret_key(data_directory)  # Generates the key if there is none.
    credentials.load_web_key(data_directory)
    if not is_directory_locked(data_directory):
        with lock_directory(data_directory), closing(AccessStore(data_directory)) as access_store:
            if not access_store.list_principals("users"):
                password = "-".join(
                    "".join(secrets.choice(PASSWORD_ALPHABET) for _ in range(5)) for _ in range(4)
                )
                access_store.add_user(FIRST_USER, credentials.hash_password(password))
                access_store.write_audit_entry(
                    CLI_PRINCIPAL.name, "", "add user", time.time(), FIRST_USER.name
                )
                yield f"Log in as {FIRST_USER.name} with this password, shown only now: {password}"
    url = settings.hub.build_url(settings.hub.web_port)
    yield f"Once the hub is running, its dashboard is at {url}"
