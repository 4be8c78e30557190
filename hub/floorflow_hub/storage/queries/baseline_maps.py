"""The normal periods with whose map a rare event is compared."""

import msgspec

from floorflow_hub.storage.series import Series


def load_baseline_starts(series: Series, start: int, end: int) -> list[int]:
    """Load the starts of the normal periods most similar to a rare event.

    There are none unless a rare event contains the whole range from `start` to `end`.
    """
    events = series.select_rows("events", "nearest", "start <= ? AND end >= ?", start, end)
    return msgspec.json.decode(events[0][0]) if events else []
