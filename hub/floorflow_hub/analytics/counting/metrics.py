"""Per-period metrics of lines, zones and queues, which are all that is stored of the tracks.

Each subclass of `BoundaryMetrics` is a database table, and its field names are the columns.
Storage imports this module, so it must not import Numba, which would slow `export`.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from floorflow_common.array_types import Float64Array

WAIT_BIN_RATIO = 1.04  # Ratio of consecutive bin centers in the logarithmic wait histogram.
# Above this fraction of censored waits, the metrics of a time range are lower bounds.
MAX_CENSORED_WAIT_FRACTION = 0.05
# Above this fraction of waits that began unobserved, a queue extends beyond the visible region.
OUT_OF_VIEW_FRACTION = 0.2
MIN_QUEUE_COVERAGE = 0.95  # With less, a queue's metrics are lower bounds.
MIN_SERVED_COUNT = 5  # A wait that is derived from fewer people could describe an individual.


class BoundaryMetrics(Struct, frozen=True):
    """The fields that the metrics of every line, zone and queue have for one period."""

    name: str
    start: int
    coverage: float  # The observed fraction of the shape and the period.


class LineMetrics(BoundaryMetrics, frozen=True):
    """The number of crossings of a line in each direction."""

    inward: int  # To the left of the line, looking from its first end to its second.
    outward: int


class ZoneMetrics(BoundaryMetrics, frozen=True):
    """The occupancy of a zone and the visits to it that ended."""

    people: float  # The mean over the observed time.
    peak: int
    density: float  # people/m²
    # The last four are None if the frame rate is too low to follow the people.
    speed: float | None  # m/s
    left: int | None  # Visits that ended by walking out.
    lost: int | None  # Visits that expired after their track was lost.
    dwell: float | None  # The mean duration of both, in seconds.


class QueueMetrics(BoundaryMetrics, frozen=True):
    """The length of a queue, its departures, and the waits in seconds of the people served."""

    people: float
    peak: int
    served: int
    left: int  # Walked out elsewhere than at the exit.
    lost: int
    mean_wait: float | None
    median_wait: float | None
    p95_wait: float | None
    within_target: int
    at_least: bool  # Part of the queue was unobserved, so the waits are lower bounds.
    predicted_wait: float | None  # For a person who joins at the end of the period.
    waits: bytes  # From `encode_wait_histogram`.


class FlowMetrics(Struct, frozen=True):
    """All the metrics of one period."""

    lines: list[LineMetrics]
    zones: list[ZoneMetrics]
    queues: list[QueueMetrics]


def encode_wait_histogram(wait_seconds: Float64Array) -> bytes:
    """Encode waits as little-endian uint16 pairs of (logarithmic bin, count).

    Concatenating two encodings merges their histograms.
    """
    bins = np.rint(np.log(np.maximum(wait_seconds, 1)) / np.log(WAIT_BIN_RATIO))
    return bytes(np.column_stack(np.unique(bins, return_counts=True)).astype("<u2").tobytes())


def compute_wait_quantiles(
    histograms: Sequence[bytes], probabilities: Sequence[float]
) -> Float64Array:
    """Return quantiles in seconds, accurate to 2%, with shape (histograms, probabilities).

    The row of an empty histogram is NaN.
    """
    quantiles = np.full((len(histograms), len(probabilities)), np.nan)
    pair_counts = np.array([len(histogram) // 4 for histogram in histograms], int)
    if pair_counts.any():
        bins, counts = np.frombuffer(b"".join(histograms), "<u2").reshape(-1, 2).T
        rows = np.flatnonzero(pair_counts)
        bin_count = int(np.ptp(bins)) + 1
        row_offsets = np.arange(len(rows)) * bin_count - int(bins.min())
        flat_indices = np.repeat(row_offsets, pair_counts[rows]) + bins
        dense_counts = np.bincount(flat_indices, counts, len(rows) * bin_count)
        cumulative = dense_counts.reshape(-1, bin_count).cumsum(axis=1)
        for column, probability in enumerate(probabilities):
            bin_offsets = (cumulative >= probability * cumulative[:, -1:]).argmax(axis=1)
            quantiles[rows, column] = WAIT_BIN_RATIO ** (bin_offsets + bins.min())
    return quantiles
