"""Readable descriptions of the differences between two versions of the settings."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import msgspec

from .settings import SiteSettings

SECRET_KEYS = "password", "secret", "key"
MAX_VALUE_LENGTH = 120


def describe_settings_changes(old: SiteSettings, new: SiteSettings) -> list[str]:
    """Return a phrase for each difference, as "keep.maps_days: 400 to 90". None has a secret."""
    return list(_compare_tables("", old, new))


def _compare_tables(prefix: str, old: msgspec.Struct, new: msgspec.Struct) -> Iterator[str]:
    """Yield the differences between two tables of one type, with `prefix` before each key."""
    for field in msgspec.structs.fields(old):
        old_value = getattr(old, field.name)
        new_value = getattr(new, field.name)
        label = prefix + field.encode_name
        if old_value == new_value:
            continue
        if field.name in SECRET_KEYS:
            yield f"{label} changed"
        elif field.name == "url":
            yield f"{label} changed, host {_get_host(old_value)} to {_get_host(new_value)}"
        elif isinstance(old_value, msgspec.Struct) and isinstance(new_value, msgspec.Struct):
            yield from _compare_tables(f"{label}.", old_value, new_value)
        elif isinstance(table := old_value or new_value, msgspec.Struct):
            yield f"{label} {'removed' if old_value else 'added'}{_summarize_table(table)}"
        elif isinstance(table, tuple) and table and hasattr(table[0], "name"):
            yield from _compare_entries(label, old_value, new_value)
        else:
            yield f"{label}: {_format_value(old_value)} to {_format_value(new_value)}"


def _compare_entries(label: str, old: tuple[Any, ...], new: tuple[Any, ...]) -> Iterator[str]:
    """Yield the differences between two arrays of tables, whose entries are matched by name."""
    old_by_name = {entry.name: entry for entry in old}
    for entry in new:
        entry_label = f"{label} {_format_value(entry.name)}"
        if old_entry := old_by_name.pop(entry.name, None):
            yield from _compare_tables(f"{entry_label} ", old_entry, entry)
        else:
            yield f"{entry_label} added{_summarize_table(entry)}"
    for name in old_by_name:
        yield f"{label} {_format_value(name)} removed"


def _summarize_table(table: Any) -> str:
    """Return the host of a feed or the vertices of a shape in parentheses, or an empty string."""
    if hasattr(table, "url"):
        return f" (host {_get_host(table.url)})"
    if hasattr(table, "host"):
        return f" (host {table.host})"
    return f" ({_format_value(table.vertices)})" if hasattr(table, "vertices") else ""


def _get_host(url: str) -> str | None:
    """Return the host of a webhook's URL, whose path and query may be secret."""
    return urlsplit(url).hostname


def _format_value(value: object) -> str:
    """Return `value` as JSON, truncated to MAX_VALUE_LENGTH characters."""
    text = "unset" if value is None else msgspec.json.encode(value).decode()
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[: MAX_VALUE_LENGTH - 1]}…"
