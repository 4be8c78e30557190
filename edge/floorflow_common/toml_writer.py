"""Updating the values in a TOML document while preserving its comments and formatting."""

from collections.abc import Mapping
from typing import Any

import tomlkit
from tomlkit.items import AoT, Table

TableValues = Mapping[str, Any]


def update_toml_text(text: str, old_values: TableValues, new_values: TableValues) -> str:
    """Return `text`, which encodes `old_values`, edited to encode `new_values`.

    The entries of an array of tables are identified by their `name`.
    """
    document = tomlkit.parse(text)
    _update_table(document, old_values, new_values)
    return tomlkit.dumps(document)


def _update_table(table: Any, old_values: TableValues, new_values: TableValues) -> None:
    """Apply the differences between `old_values` and `new_values` to `table`, recursively."""
    for key in old_values.keys() - new_values.keys():
        table.pop(key, None)
    for key, value in new_values.items():
        old_value = old_values.get(key, {})
        if value == old_value:
            continue
        item = table.get(key)
        if isinstance(item, AoT) and value:
            _update_table_array(item, old_value, value)
        elif isinstance(item, Mapping):
            _update_table(item, old_value, value)
        elif value == ():
            table.pop(key, None)
        elif isinstance(value, tuple) and isinstance(value[0], dict) and item is None:
            tables = tomlkit.aot()
            _update_table_array(tables, (), value)
            table[key] = tables
        else:
            table[key] = _build_item(value)


def _update_table_array(
    tables: AoT, old_entries: tuple[TableValues, ...], new_entries: tuple[TableValues, ...]
) -> None:
    """Update `tables` in place. An entry that is out of order is deleted and appended again."""
    is_rename = len(old_entries) == len(new_entries) and (
        sum(old["name"] != new["name"] for old, new in zip(old_entries, new_entries, strict=True))
        == 1
    )
    kept_count = 0
    for entry in old_entries:
        if is_rename or (
            kept_count < len(new_entries) and entry["name"] == new_entries[kept_count]["name"]
        ):
            _update_table(tables[kept_count], entry, new_entries[kept_count])
            kept_count += 1
        else:
            del tables[kept_count]
    for entry in new_entries[kept_count:]:
        tables.append(_build_table(entry))


def _build_table(values: TableValues) -> Table:
    """Return a new TOML table that contains `values`."""
    table = tomlkit.table()
    _update_table(table, {}, values)
    return table


def _build_item(value: Any) -> Any:
    """Convert a dict to a TOML table and a tuple to an inline array. Scalars are unchanged."""
    if isinstance(value, dict):
        return _build_table(value)
    if isinstance(value, tuple):
        array = tomlkit.array()
        array.extend(value)
        return array
    return value
