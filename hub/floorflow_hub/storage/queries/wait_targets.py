"""The number of people served within a queue's current target, in periods stored under another."""

import msgspec
import numpy as np
from sqlite_utils import Database

from floorflow_common.array_types import Int64Array
from floorflow_hub.analytics.counting.metrics import WAIT_BIN_RATIO


def load_target_corrections(
    database: Database, queue_name: str, target_minutes: float, since: int, until: int
) -> tuple[Int64Array, Int64Array]:
    """Return the starts of periods in [since, until), and what to add to their `within_target`.

    A period that was counted with `target_minutes` is exact, and is omitted. Others are estimated
    from their histogram, in which a wait is accurate to 2%. Censored waits that the histogram
    omits are assumed to be distributed like the rest.
    """
    encoded_rows, histograms = database.execute(
        "SELECT json_group_array(json_array("
        "start, served, within_target, target_minutes IS NULL, length(waits) / 4)),"
        " CAST(group_concat(waits, '') AS BLOB) FROM queues WHERE name = ? AND start >= ?"
        " AND start < ? AND target_minutes IS NOT ? AND length(waits)",
        [queue_name, since, until, target_minutes],
    ).fetchone()
    starts, served_counts, stored_counts, has_unknown_target, pair_counts = (
        np.array(msgspec.json.decode(encoded_rows), np.int64).reshape(-1, 5).T
    )
    bins, bin_counts = np.frombuffer(histograms or b"", "<u2").reshape(-1, 2).T
    rows = np.repeat(np.arange(len(starts)), pair_counts)
    target_bin = np.log(max(60 * target_minutes, 1)) / np.log(WAIT_BIN_RATIO)
    fractions = (target_bin + 0.5 - bins).clip(0, 1)  # Of each bin, below the target.
    wait_counts, estimates, min_counts, max_counts = (
        np.bincount(rows, weights * bin_counts, len(starts))
        for weights in (1, fractions, fractions == 1, fractions > 0)
    )
    # Version 1 did not record the target. Its count stands if the histogram allows it.
    is_consistent = (
        (has_unknown_target == 1)
        & (min_counts <= stored_counts)
        & (stored_counts <= max_counts + served_counts - wait_counts)
    )
    counts = np.rint(estimates * served_counts / wait_counts).astype(np.int64)
    return starts, np.where(is_consistent, 0, counts - stored_counts)
