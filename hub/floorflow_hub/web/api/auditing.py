"""Decides which successful requests are written to the audit log, and with what detail."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from floorflow_hub.core.audit_details import Changes, decode_detail, encode_detail, find_changes
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import (
    floor_to_local_midnight,
    format_iso_timestamp,
    parse_integer_timestamp,
)
from floorflow_hub.storage.access import TOKEN_NAME_PREFIX
from floorflow_hub.storage.replaced_values import CHANGE_LOADERS
from floorflow_hub.web.context import RequestContext

# These return only the present state, and no positions. A token's other reads are all audited.
UNAUDITED_READ_ACTIONS = "get now", "get health", "get site", "get plan", "list cameras"
PAGING_FIELD_NAMES = "offset", "before", "most"
MAX_MERGED_VALUE_COUNT = 10
ANY_VALUE = "(any)"


def write_audit_entry(context: RequestContext, action: str, detail: str = "") -> None:
    """Write an entry with the caller's name and address."""
    context.access_store.write_audit_entry(
        context.principal.name, context.client_address, action, context.clock.get_utc_time(), detail
    )


@contextmanager
def audit_change(
    context: RequestContext, action: str, fields: dict[str, Any], path: str
) -> Iterator[None]:
    """Record a request to `path` with its `fields` and what it changed, unless the block raises."""
    old_settings = context.controller.settings
    changes: Changes = {}
    if load_changes := CHANGE_LOADERS.get(action):
        with context.open_database() as database:
            changes = load_changes(database, old_settings, fields)
    yield
    changes |= _find_requested_changes(old_settings, context.controller.settings, fields, path)
    detail = encode_detail(fields | context.audit_fields, changes | context.audit_changes)
    write_audit_entry(context, action, detail)


def audit_read(
    context: RequestContext, action: str, fields: dict[str, Any], *, is_export: bool
) -> None:
    """Record a token's read of history, or anyone else's export of a file."""
    if is_export and not _is_token(context):
        write_audit_entry(context, action, encode_detail(fields))
    elif action not in UNAUDITED_READ_ACTIONS:
        audit_token_read(context, action, fields)


def audit_token_read(context: RequestContext, action: str, fields: dict[str, Any]) -> None:
    """If the caller is an API token, merge the read into its entry for this action and local day.

    So a poller adds one entry a day, which still shows a single read of the whole history.
    """
    if not _is_token(context):
        return
    timezone = context.settings.tzinfo
    now = context.clock.get_utc_time()
    fields = {
        key: ANY_VALUE if value in (None, "") else value
        for key, value in fields.items()
        if key not in PAGING_FIELD_NAMES
    }
    for key in ("start", "end"):
        if isinstance(fields.get(key), str) and fields[key] != ANY_VALUE:
            fields[key] = parse_integer_timestamp(fields[key], timezone)
    context.access_store.merge_audit_entry(
        context.principal.name,
        context.client_address,
        action,
        (floor_to_local_midnight(now, timezone), now),
        partial(_merge_read, msgspec.to_builtins(fields), format_iso_timestamp(now, timezone)),
    )


def _is_token(context: RequestContext) -> bool:
    return context.principal.name.startswith(TOKEN_NAME_PREFIX)


def _merge_read(fields: dict[str, Any], request_time: str, detail: str) -> str:
    """Return a detail that covers both the reads in `detail` and a read with `fields`.

    The time range is widened, and differing values are listed. A field becomes ANY_VALUE once a
    request omits it, or it has more than MAX_MERGED_VALUE_COUNT values.
    """
    stored = decode_detail(detail) or {}
    merged: dict[str, Any] = {}
    for key, value in fields.items():
        values = stored.get(key, [])
        values = values if isinstance(values, list) else [values]
        values = values if value in values else [*values, value]
        if ANY_VALUE in values or len(values) > MAX_MERGED_VALUE_COUNT:
            merged[key] = ANY_VALUE
        elif key in ("start", "end"):
            merged[key] = min(values) if key == "start" else max(values)
        else:
            merged[key] = values if len(values) > 1 else value
    return encode_detail(merged | {"requests": stored.get("requests", 0) + 1, "last": request_time})


def _find_requested_changes(
    old_settings: SiteSettings, new_settings: SiteSettings, fields: dict[str, Any], path: str
) -> Changes:
    """Return the changes to the settings that the request's path and fields name.

    Any other change was made concurrently, by someone else.
    """
    if old_settings is new_settings or "/setup/" not in path:
        return {}
    keys = {*path.split("/"), *fields}
    return {
        key_path: change
        for key_path, change in find_changes(old_settings, new_settings).items()
        if key_path[0] in keys
        and (key_path[0] not in new_settings.get_tables() or key_path[1] in fields.values())
    }
