"""Factories of the endpoints that add, replace and delete entries of site.toml's [[tables]].

A `document` is the settings, or one of their tables, as mutable dictionaries and lists.
"""

from typing import Any

import msgspec
from fastapi import APIRouter

from floorflow_common.errors import InputError
from floorflow_common.settings_file import SettingsSection

from .routing import Context, JsonBody

# A replacement that omits one of these keeps its value, as a redrawn line keeps its direction.
RETAINED_KEYS = "swapped", "sent_as"


def get_entry_by_name(document: dict[str, Any], table_name: str, name: str) -> dict[str, Any]:
    """Return the entry of `document[table_name]` with `name`, or raise InputError."""
    for entry in document.get(table_name, ()):
        if entry["name"] == name:
            return entry
    raise InputError(f"there is no {table_name} {name[:80]!r}")


def replace_entry(
    document: dict[str, Any], table_name: str, name: str, *replacements: SettingsSection
) -> None:
    """Replace the entry of `document[table_name]` with `name` by `replacements`, if any."""
    entries = document[table_name] = list(document.get(table_name, ()))
    index = entries.index(get_entry_by_name(document, table_name, name))
    retained = {key: value for key, value in entries[index].items() if key in RETAINED_KEYS}
    entries[index : index + 1] = [retained | entry for entry in msgspec.to_builtins(replacements)]


def add_delete_route(router: APIRouter, table_name: str) -> None:
    """Add DELETE /setup/`table_name` to `router`."""

    @router.delete(f"/setup/{table_name}", operation_id=f"remove_{table_name}")
    def delete_entry(context: Context, name: str) -> None:
        """Delete the entry with this `name` from the settings. Stored metrics are kept."""
        context.controller.update_settings(
            lambda document: replace_entry(document, table_name, name)
        )


def add_entry_routes(router: APIRouter, table_name: str, entry_type: type[SettingsSection]) -> None:
    """Add POST, PUT and DELETE /setup/`table_name` to `router`, with `entry_type` as the body."""

    @router.post(f"/setup/{table_name}", operation_id=f"add_{table_name}")
    def add_entry(context: Context, body: JsonBody[entry_type]) -> None:  # type: ignore[valid-type]
        """Add an entry to the settings."""
        context.controller.update_settings(
            lambda document: document.update(
                {table_name: [*document.get(table_name, ()), msgspec.to_builtins(body)]}
            )
        )

    @router.put(f"/setup/{table_name}", operation_id=f"replace_{table_name}")
    def update_entry(context: Context, body: JsonBody[entry_type]) -> None:  # type: ignore[valid-type]
        """Replace the entry in the settings that has the same `name`."""
        context.controller.update_settings(
            lambda document: replace_entry(document, table_name, body.name, body)  # type: ignore[attr-defined]
        )

    add_delete_route(router, table_name)
