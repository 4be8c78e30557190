"""The action and detail of an audit entry, for a running hub and for the commands alike.

A detail is a plain sentence or a JSON object. An object has the request's fields, and under
`changed` the old and new value of whatever the request replaced. It never has a secret.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import msgspec

from .timestamps import format_iso_timestamp

MAX_AUDIT_DETAIL_LENGTH = 4000
SECRET_FIELD_NAMES = "password", "current", "secret", "url"  # A URL's path is often a token.
CHANGES_KEY = "changed"
SECRET_CHANGE = "changed"  # Recorded instead of a secret's old and new value.
# By path, the API operations that a command also performs while the hub is stopped.
COMMAND_OPERATION_IDS = {
    "/edits": "edit",
    "/imports": "import_history",
    "/audit/export": "export_to_a_file",
}

# By key path: {"from", "to"} for a value, {"added"} or {"removed"} for a table, or SECRET_CHANGE.
type Changes = dict[tuple[str, ...], object]


def format_action(operation_id: str) -> str:
    """Return the audit log's action for an API operation."""
    return operation_id.replace("_", " ")


def encode_detail(fields: Mapping[str, Any], changes: Changes | None = None) -> str:
    """Encode `fields` and `changes` as JSON without secrets or unset fields, or as "" if empty.

    The longest values are abbreviated to fit MAX_AUDIT_DETAIL_LENGTH, so every key is kept.
    """
    detail = _remove_secrets(msgspec.to_builtins(dict(fields)))
    if changes:
        detail[CHANGES_KEY] = {" ".join(path): change for path, change in changes.items()}
    text = msgspec.json.encode(detail).decode() if detail else ""
    max_value_length = MAX_AUDIT_DETAIL_LENGTH
    while len(text) > MAX_AUDIT_DETAIL_LENGTH and (max_value_length := max_value_length // 2):
        text = msgspec.json.encode(_abbreviate_values(detail, max_value_length)).decode()
    return text


def decode_detail(detail: str) -> dict[str, Any] | None:
    """Return the fields of a JSON detail, or None if `detail` is plain text."""
    try:
        return msgspec.json.decode(detail, type=dict[str, Any])
    except msgspec.DecodeError:
        return None


def summarize_detail(detail: str, timezone: ZoneInfo) -> str:
    """Return `detail` as readable text. If it has changes, only those are described."""
    if (fields := decode_detail(detail)) is None:
        return detail
    if not isinstance(changes := fields.get(CHANGES_KEY), dict):
        for key in ("start", "end"):
            if isinstance(fields.get(key), int | float):
                fields[key] = format_iso_timestamp(fields[key], timezone)
        return "; ".join(f"{key}: {_format_value(value)}" for key, value in fields.items())
    return "; ".join(_format_change(label, change) for label, change in changes.items())


def find_changes(old: object, new: object) -> Changes:
    """Compare two structs, such as settings, field by field and including their defaults.

    The entries of an array of tables are matched by `name`, which is also in
    the path, as in ("queue", "tills", "target_minutes").
    """
    return dict(_iter_changes(_convert_to_builtins(old), _convert_to_builtins(new), ()))


def _convert_to_builtins(value: Any) -> Any:
    """Convert structs to dictionaries. Unlike `msgspec.to_builtins`, this keeps the defaults."""
    if isinstance(value, msgspec.Struct):
        values = map(_convert_to_builtins, msgspec.structs.astuple(value))
        return dict(zip(value.__struct_encode_fields__, values, strict=True))
    return list(map(_convert_to_builtins, value)) if isinstance(value, tuple | list) else value


def _iter_changes(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, object]]:
    """Yield the path and the change of each value that differs between `old` and `new`."""
    if old == new:
        return
    if path and path[-1] in SECRET_FIELD_NAMES and not isinstance(old or new, dict):
        yield path, SECRET_CHANGE
        if path[-1] == "url":
            yield from _iter_changes(_get_host(old), _get_host(new), (*path[:-1], "host"))
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _iter_changes(old.get(key), new.get(key), (*path, key))
    elif _is_table_array(old) and _is_table_array(new):
        old_entries, new_entries = (
            {entry["name"]: entry for entry in entries} for entries in (old, new)
        )
        for name in old_entries | new_entries:
            yield from _iter_changes(old_entries.get(name), new_entries.get(name), (*path, name))
    elif isinstance(table := old or new, dict):
        yield path, {"removed" if old else "added": _remove_secrets(table)}
    else:
        yield path, {"from": old, "to": new}


def _is_table_array(value: object) -> bool:
    """Return whether `value` is a list, possibly empty, of dictionaries with a `name`."""
    return isinstance(value, list) and all(
        isinstance(entry, dict) and "name" in entry for entry in value
    )


def _get_host(url: str | None) -> str | None:
    """Return the host and port of `url`, without any credentials."""
    return urlsplit(url).netloc.rpartition("@")[2] if url else None


def _remove_secrets(value: Any) -> Any:
    """Return `value` without secret or None fields at any depth. A `url` becomes its `host`."""
    if isinstance(value, list | tuple):
        return list(map(_remove_secrets, value))
    if not isinstance(value, dict):
        return value
    return {
        key: _remove_secrets(item)
        for key, item in (
            {**value, "host": _get_host(value["url"])} if "url" in value else value
        ).items()
        if key not in SECRET_FIELD_NAMES and item is not None
    }


def _abbreviate_values(value: Any, max_length: int) -> Any:
    """Replace each string or list in `value` that exceeds `max_length` characters by its start."""
    if isinstance(value, dict):
        return {key: _abbreviate_values(item, max_length) for key, item in value.items()}
    if isinstance(value, str | list) and len(text := _format_value(value)) > max_length:
        return f"{text[:max_length]}..."
    return value


def _format_change(label: str, change: Any) -> str:
    """Describe one item of a detail's `changed` object."""
    match change:
        case {"added": new}:
            return f"{label} added ({_format_value(new)})"
        case {"removed": old}:
            return f"{label} removed ({_format_value(old)})"
        case {"from": old, "to": new}:
            return f"{label} changed from {_format_value(old)} to {_format_value(new)}"
    return f"{label} {_format_value(change)}"


def _format_value(value: Any) -> str:
    """Format a JSON value without quotation marks or braces."""
    match value:
        case dict():
            return ", ".join(
                f"{key}: {_format_value(item)}" for key, item in value.items() if item != []
            )
        case list():
            return f"[{', '.join(map(_format_value, value))}]"
        case None | "":
            return "none"
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.10g}"
    return str(value)
