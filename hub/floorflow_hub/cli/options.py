"""Loads the site's settings for a command, and overrides them with its options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from floorflow_common import settings_file
from floorflow_common.errors import InputError
from floorflow_hub.core.settings import SiteSettings, load_site_settings
from floorflow_hub.inputs.files.options import ParseOptions


def load_site(settings_path: Path) -> tuple[SiteSettings, Path]:
    """Return the settings and the data directory, which is relative to the settings file."""
    settings = load_site_settings(settings_path)
    return settings, settings_path.parent / settings.hub.data


def drop_unset_options(options: Mapping[str, object]) -> dict[str, object]:
    """Return the options whose value is not None."""
    return {name: value for name, value in options.items() if value is not None}


def override_settings(
    settings: SiteSettings, options: Mapping[str, object], analysis_options: Mapping[str, object]
) -> SiteSettings:
    """Return a validated copy of `settings` with top-level and `analysis` keys overridden.

    Options whose value is None are ignored.
    """
    merged = msgspec.to_builtins(settings) | drop_unset_options(options)
    merged["analysis"] = merged.get("analysis", {}) | drop_unset_options(analysis_options)
    return settings_file.parse_settings(merged, SiteSettings)


def build_parse_options(settings: SiteSettings, file_options: Mapping[str, Any]) -> ParseOptions:
    """Validate the options of a `FileCommand`. The time zone defaults to that of `settings`."""
    timezone = override_settings(settings, {"timezone": file_options.get("timezone")}, {}).timezone
    return ParseOptions(**{**file_options, "timezone": timezone})


def parse_line_option(text: str) -> dict[str, object]:
    """Parse `NAME=X1,Y1,X2,Y2` into the raw settings of a counting line."""
    name, _, coordinates = text.rpartition("=")
    try:
        x1, y1, x2, y2 = map(float, coordinates.split(","))
    except ValueError:
        name = ""
    if not name.strip():
        raise InputError(f"--line {text!r} is not NAME=X1,Y1,X2,Y2 in metres, as door=0,0,0,2.5")
    return {"name": name.strip(), "ends": ((x1, y1), (x2, y2))}
