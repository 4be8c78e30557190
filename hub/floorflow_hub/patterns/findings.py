"""The result type of both discovery methods."""

from dataclasses import dataclass

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array, StrArray

STATUS_REGULAR = "regular"
STATUS_RARE = "rare"
STATUS_QUIET = "quiet"
STATUS_NO_DATA = "no-data"


@dataclass(frozen=True)
class Findings:
    """The label, status and irregularity of each period, as arrays of shape (periods,)."""

    labels: Int64Array
    """1..K for recurring patterns, the most frequent first; 0 for every other period."""
    status: StrArray
    """regular, rare, quiet or no-data."""
    irregularity: Float64Array
    """The anomaly score: higher is more unusual, and 0 where there is no data."""
    threshold: float | None = None
    """The irregularity above which a period is rare, if the method has one."""

    @classmethod
    def create_empty(cls, period_count: int, threshold: float | None = None) -> Findings:
        """Create findings in which every period has the status no-data."""
        status = np.full(period_count, STATUS_NO_DATA, "U7")
        return cls(np.zeros(period_count, int), status, np.zeros(period_count), threshold)


def renumber_by_frequency(labels: Int64Array) -> Int64Array:
    """Renumber `labels` from 0 by decreasing frequency, breaking ties by first appearance."""
    _, first_rows, inverse, counts = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    return np.argsort(np.lexsort((first_rows, -counts)))[inverse]
