"""Selection from all the series of an area's history."""

from collections.abc import Sequence

from floorflow_hub.storage.series import Series


def find_series_for_range(history: Sequence[Series], since: int, until: int) -> Series:
    """Return the first of the series in `history` that observed most of [since, until)."""

    def compute_observed_seconds(series: Series) -> float:
        period = series.period_seconds
        ((seconds,),) = series.select_rows(
            "periods",
            f"total(coverage * (min(start + {period}, {until}) - max(start, {since})))",
            "start > ? AND start < ?",
            since - period,
            until,
        )
        return seconds

    return max(history, key=compute_observed_seconds) if len(history) > 1 else history[0]
