"""Maps a file's column names to roles (time, x, y, id, date), and parses their units."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from floorflow_common.errors import InputError

from .options import ParseOptions

_ID_PREFIXES = ("track", "person", "pers", "pedestrian", "ped", "agent", "object", "tag", "visitor")
# Lowercase, without spaces or punctuation. If a header has two aliases of one role, the one that
# is listed first is used, except that two id columns are an error.
ALIASES_BY_ROLE = {
    "time": ("time", "timestamp", "datetime", "t", "ts"),
    "date": ("date",),
    "frame": ("frame", "frameid", "frameno", "framenumber", "fr"),
    "x": ("x", "posx", "xpos", "positionx", "xposition"),
    "y": ("y", "posy", "ypos", "positiony", "yposition"),
    "id": ("id", "pid", "track", "person", *(f"{prefix}id" for prefix in _ID_PREFIXES)),
}
_Z_ALIASES = ("z", "posz", "zpos", "positionz", "zposition")
_NAME_WITH_UNIT_PATTERN = re.compile(
    r"(.+?)\s*(?:[(\[](.*)[)\]]|/\s*(\w{1,3})|[\s_](m|cm|mm|ft|px|s|ms|us|ns|utc))"
)


@dataclass(frozen=True)
class ColumnMapping:
    """The column of each role, and the units that the column names declare."""

    column_indices: dict[str, int]  # Always time, x and y; optionally id and date.
    has_frame_numbers: bool  # Whether the time column holds frame numbers.
    length_unit: str | None  # Of x and y, not validated.
    time_unit: str | None
    z_index: int | None  # Of the column named z, or else of an unnamed one that follows y.


def has_required_columns(header: Sequence[str]) -> bool:
    """Return whether `header` names x, y and a time, frame or date column."""
    roles = _find_candidate_columns(header).keys()
    return {"x", "y"} <= roles and not roles.isdisjoint(("time", "frame", "date"))


def find_column_role(column_name: str) -> str | None:
    """Return the role that `column_name` is an alias of, or None."""
    return next(iter(_find_candidate_columns([column_name])), None)


def resolve_columns(path: Path, header: Sequence[str], options: ParseOptions) -> ColumnMapping:
    """Assign a column to each role, and raise InputError if one is missing or ambiguous.

    `options.column_names` replace the names in `header`, but the header's units still apply.
    """
    names = options.column_names or header
    if not has_required_columns(names):
        if options.column_names:
            raise InputError(
                f"--columns is {options.columns!r}, but must name x, y and either time or frame, "
                "as id,frame,x,y"
            )
        raise InputError(
            f"{path} has no columns time, x and y, but {', '.join(header)[:100]}; "
            "name its columns in order, as --columns id,frame,x,y"
        )
    if options.column_names and header and len(names) > len(header):
        raise InputError(f"--columns has {len(names)} names, but {path} has {len(header)} columns")
    candidates = _find_candidate_columns(names)
    has_frame_numbers = "frame" in candidates and (
        options.fps is not None or "time" not in candidates
    )
    if has_frame_numbers:
        candidates["time"] = candidates["frame"]
        candidates.pop("date", None)
    elif "time" not in candidates:
        candidates["time"] = candidates.pop("date")
    candidates.pop("frame", None)
    for role, indices in candidates.items():
        best_names = [names[index].strip() for index in indices[:2]]
        if len(best_names) == 2 and (
            role == "id" or len({_split_name_and_unit(name)[0] for name in best_names}) == 1
        ):
            raise InputError(
                f"{path} has two columns for {role}, {best_names[0]!r} and {best_names[1]!r}; "
                "name the columns in order with --columns, and give the unused one any other name"
            )
    column_indices = {role: indices[0] for role, indices in candidates.items()}
    time_unit, x_unit, y_unit = (
        _split_name_and_unit((header or names)[column_indices[role]])[1]
        for role in ("time", "x", "y")
    )
    if x_unit and y_unit and x_unit != y_unit:
        raise InputError(f"{path} has x in {x_unit} and y in {y_unit}; save both in one unit")
    normalized_names = [_split_name_and_unit(name)[0] for name in names]
    z_indices = [index for index, name in enumerate(normalized_names) if name in _Z_ALIASES]
    if not header and column_indices["y"] == len(names) - 1:
        z_indices.append(len(names))
    return ColumnMapping(
        column_indices,
        has_frame_numbers,
        x_unit or y_unit,
        None if has_frame_numbers else time_unit,
        z_indices[0] if z_indices else None,
    )


def _find_candidate_columns(header: Sequence[str]) -> dict[str, list[int]]:
    """Return the column indices that match each role, best first. Unmatched roles are omitted."""
    names = [_split_name_and_unit(column_name)[0] for column_name in header]
    candidates = {
        role: [index for alias in aliases for index, name in enumerate(names) if name == alias]
        for role, aliases in ALIASES_BY_ROLE.items()
    }
    return {role: indices for role, indices in candidates.items() if indices}


def _split_name_and_unit(column_name: str) -> tuple[str, str | None]:
    """Return the normalized name and the unit: `Pos X [cm]` gives ("posx", "cm")."""
    name = column_name.strip().lower()[:80]
    unit = None
    if match := _NAME_WITH_UNIT_PATTERN.fullmatch(name):
        name = match[1]
        unit = (match[2] or match[3] or match[4] or "").strip() or None
    return re.sub(r"[\W_]", "", name), unit
