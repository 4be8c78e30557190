"""Flattens JSON and NDJSON to rows: records, columns, or objects nested by frame or by person."""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from floorflow_common.errors import InputError

from .columns import find_column_role, has_required_columns
from .decompression import open_decompressed
from .options import ParseOptions

MAX_JSON_BYTES = 200_000_000  # Parsed JSON takes about ten times its size in memory.
POSITION_KEYS = {"position", "pos", "location", "loc", "point", "xy", "coordinates", "centroid"}
_KEY_PREFIX = "key "  # Of the fields that hold the keys of the enclosing objects, by depth.

type _Record = dict[str, Any]  # Values by role.


def read_json_rows(path: Path, options: ParseOptions) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Return a text column for each role, and the document's top-level fields by lowercase name."""
    document = _parse_document(path)
    fields = document if isinstance(document, dict) else {}
    header = options.column_names
    if isinstance(fields.get("columns"), list) and "data" in fields:  # The "split" form of pandas.
        header = header or list(map(str, fields["columns"]))
        document = fields["data"]
    flattener = _Flattener(header)
    records = list(flattener.iter_records(document, {}, 0))
    names = list(dict.fromkeys(name for record in records for name in record))
    rows = pl.DataFrame(
        {name: [_format_value(record.get(name)) for record in records] for name in names},
        schema=dict.fromkeys(names, pl.String),
    )
    rows = _assign_key_roles(rows) if records else rows
    if not has_required_columns(rows.columns):
        raise InputError(
            f"{path} is valid JSON, but has no records with time, x and y; export it as CSV, "
            "or name the values of its arrays with --columns"
        )
    metadata = {name.lower().replace("_", ""): value for name, value in fields.items()}
    return rows.rename(flattener.names_by_role, strict=False), metadata


def read_json_bytes(path: Path) -> bytes:
    """Return the decompressed file. Raise InputError if it exceeds `MAX_JSON_BYTES`."""
    data = bytearray()
    with open_decompressed(path) as read_bytes:
        while chunk := read_bytes(1 << 23):
            data += chunk
            if len(data) > MAX_JSON_BYTES:
                raise InputError(
                    f"{path} holds over {MAX_JSON_BYTES // 10**6} MB, the limit for JSON; "
                    "export it as CSV or Parquet"
                )
    return bytes(data)


def _parse_document(path: Path) -> Any:
    """Return the file's JSON value, or a list of them if it has one on each line."""
    text = read_json_bytes(path).decode("utf-8-sig")
    decoder = json.JSONDecoder()
    next_token_pattern = re.compile(r"\S")
    values = []
    end = 0
    while token := next_token_pattern.search(text, end):
        value, end = decoder.raw_decode(text, token.start())
        values.append(value)
    return values[0] if len(values) == 1 else values


class _Flattener:
    """Finds the objects that have x and y. They inherit the time and id of enclosing objects."""

    def __init__(self, array_header: list[str]) -> None:
        self._array_header = array_header  # Names for the values of a plain array.
        self._find_role = cache(find_column_role)
        self.names_by_role: dict[str, str] = {}  # As first written, with any unit.

    def iter_records(self, node: Any, inherited: _Record, depth: int) -> Iterator[_Record]:
        """Yield a record for each position in `node`."""
        if isinstance(node, list):
            if not node or any(isinstance(item, dict | list) for item in node):
                for item in node:
                    yield from self.iter_records(item, inherited, depth + 1)
                return
            node = dict(zip(self._array_header, node, strict=False))
        if not isinstance(node, dict) or node.get("isActive") is False:  # Pathfinder's flag.
            return
        values = self._extract_values(node)
        scalars = {role: value for role, value in values.items() if not _is_container(value)}
        if "x" in scalars or "y" in scalars:
            yield inherited | scalars
        elif "x" in values and "y" in values:  # One array or object for each column.
            columns = {
                role: value if isinstance(value, dict) else dict(enumerate(value))
                for role, value in values.items()
                if role not in scalars
            }
            for key in columns["x"]:
                yield inherited | scalars | {role: columns[role].get(key) for role in columns}
        else:
            # A top-level time or id describes the export, not a position.
            inherited = inherited | scalars if depth else inherited
            has_children = False
            for key, child in node.items():
                if _is_container(child):
                    context = inherited | {f"{_KEY_PREFIX}{depth}": key}
                    for record in self.iter_records(child, context, depth + 1):
                        has_children = True
                        yield record
            if not has_children and [] in node.values() and scalars.keys() & {"time", "frame"}:
                yield inherited  # An empty frame.

    def _extract_values(self, node: dict[str, Any]) -> _Record:
        """Return the fields of `node` that have a role, with those of its position field."""
        values: _Record = {}
        for name, value in node.items():
            if role := self._find_role(name):
                # A plain `id` beside a `track_id` numbers the records.
                if role not in values or (role == "id" and name.lower() != "id"):
                    values[role] = value
                    self.names_by_role.setdefault(role, name)
            elif name.lower() in POSITION_KEYS and isinstance(value, dict):
                values = self._extract_values(value) | values
            elif name.lower() in POSITION_KEYS and _is_point(value):
                values |= {"x": value[0], "y": value[1]}
        return values


def _assign_key_roles(rows: pl.DataFrame) -> pl.DataFrame:
    """Use the keys of the enclosing objects as the time and the id, where no field gives them."""
    keys = [name for name in rows.columns if name.startswith(_KEY_PREFIX)]
    keys = [name for name in keys if rows[name].drop_nulls().n_unique() > 1]
    roles = {}
    if {"time", "frame", "date"}.isdisjoint(rows.columns):
        time_keys = [name for name in keys if rows[name].str.contains(r"^-?\d").all()]
        if exact_keys := [name for name in time_keys if rows[name].str.contains("[.:]").any()]:
            roles[exact_keys[-1]] = "time"
        elif len(time_keys) == 2:
            roles[min(time_keys, key=lambda name: _measure_step(rows, name, time_keys))] = "frame"
        elif time_keys:
            roles[time_keys[0]] = "frame"
    if "id" not in rows.columns and (id_keys := [name for name in keys if name not in roles]):
        # A key with one time is an index of the frames or of the rows, not a person.
        time_names = [*roles, *({"time", "frame", "date"} & set(rows.columns))]
        if time_names and rows.n_unique([id_keys[-1], *time_names]) > rows[id_keys[-1]].n_unique():
            roles[id_keys[-1]] = "id"
    return rows.rename(roles).drop(pl.selectors.starts_with(_KEY_PREFIX))


def _measure_step(rows: pl.DataFrame, time_key: str, keys: list[str]) -> float:
    """Return the mean step of a track, if `time_key` is the time and the other key is the id."""
    (id_key,) = set(keys) - {time_key}
    numbers = rows.select(pl.col(time_key, "x", "y").cast(pl.Float64, strict=False), id_key)
    step = (pl.col("x").diff() ** 2 + pl.col("y").diff() ** 2).sqrt().over(id_key)
    mean_step = numbers.sort(time_key).select(step.mean()).item()
    return float("inf") if mean_step is None else mean_step


def _is_point(value: object) -> bool:
    """Return whether `value` is an array [x, y] or [x, y, z]."""
    return isinstance(value, list) and len(value) in (2, 3) and not any(map(_is_container, value))


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list)


def _format_value(value: object) -> str | None:
    return None if value is None else str(value)
