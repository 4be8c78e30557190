"""Parsing and formatting of the timestamps in options, query parameters and tables."""

import re
from datetime import datetime, time
from zoneinfo import ZoneInfo

from floorflow_common.errors import InputError

SECONDS_PER_DAY = 86400
MIN_TIMESTAMP_SECONDS = -2_208_988_800  # 1900-01-01
MAX_TIMESTAMP_SECONDS = 7_258_118_400  # 2200-01-01, exclusive


def parse_integer_timestamp(text: str, timezone: ZoneInfo) -> int:
    """Parse `text` like `parse_timestamp`, and truncate it to whole seconds."""
    return int(parse_timestamp(text, timezone))


def parse_timestamp(text: str, timezone: ZoneInfo) -> float:
    """Parse Unix time or ISO 8601, in `timezone` unless it has an offset, to Unix time."""
    try:
        if re.fullmatch(r"0|-?\d{9,10}(\.\d*)?", text):  # Fewer digits could be a date.
            seconds = float(text)
        else:
            # Decoding a URL's query string turns the + of a UTC offset into a space.
            parsed = datetime.fromisoformat(re.sub(r"(?<=:\d\d) (?=\d\d:\d\d$)", "+", text))
            seconds = parsed.replace(tzinfo=parsed.tzinfo or timezone).timestamp()
    except ValueError, OverflowError:
        seconds = MAX_TIMESTAMP_SECONDS  # Rejected below.
    if not MIN_TIMESTAMP_SECONDS <= seconds < MAX_TIMESTAMP_SECONDS:
        raise InputError(f"{text[:40]!r} is not a time; write it as 2026-03-01T14:05")
    return seconds


def floor_to_local_midnight(timestamp: float, timezone: ZoneInfo) -> int:
    """Return the Unix time at which the local day that contains `timestamp` starts."""
    local_date = datetime.fromtimestamp(timestamp, timezone).date()
    return int(datetime.combine(local_date, time(), timezone).timestamp())


def format_iso_timestamp(timestamp: float, timezone: ZoneInfo) -> str:
    """Format Unix time as ISO 8601 in `timezone`, with whole seconds and the UTC offset."""
    return datetime.fromtimestamp(timestamp, timezone).isoformat(timespec="seconds")
