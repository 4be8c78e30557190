"""Detection of more running, counterflow or stopping than the zones' statistics predict."""

import msgspec
import numpy as np
import scipy

from floorflow_common.array_types import AnyArray, BoolArray, Float64Array, Int64Array
from floorflow_hub.analytics.tracking.kalman import BIRTH_TIME_COLUMN, LAST_SEEN_COLUMN, VX, VY

from .layout import ZoneLayout
from .statistics import ANOMALY_SCORE_BINS, HEADING_SECTOR_COUNT, SPEED_BINS, BehaviourStatistics
from .valence import MIN_CROWD_SIZE
from .zone_sequences import IN_QUEUE_COLUMN, ZONE_COLUMN

ANOMALY_TYPES = ("running", "counterflow", "stop")
MIN_TRACK_AGE_SECONDS = 1.5  # A younger track's velocity estimate is unreliable.
MIN_RUNNING_SPEED_MPS = 2.2
MIN_WALKING_SPEED_MPS = 0.5
MAX_STOPPED_SPEED_RATIO = 0.5  # Of the zone's median speed.
# A heading is counterflow if under this fraction of the zone's headings is within 2 sectors of
# its sector, which is 56 degrees to each side.
MAX_COUNTERFLOW_FRACTION = 0.02
SMOOTHING_NEIGHBOR_COUNT = 6
MAX_NEIGHBOR_PSEUDOCOUNT = 20.0  # The total weight of a zone's neighbors, in samples.
MIN_BASELINE_PROBABILITY = 0.02
# The score assumes independence, but people move in groups. So the threshold is also at least a
# multiple of a high quantile of the area's past scores.
MIN_SCORE_THRESHOLD = 14.0
THRESHOLD_QUANTILE = 0.99
THRESHOLD_QUANTILE_FACTOR = 2.0
RAISE_DEBOUNCE_SECONDS = 3  # The time above the threshold that raises an alert.
CLEAR_DEBOUNCE_SECONDS = 15  # The time below the threshold that ends it.


class MotionAnomaly(msgspec.Struct):
    """A row of the `crowd_alerts` table. The encoded field names are its columns."""

    kind: str
    start: int
    end: int
    people: int  # The maximum in any one second.


def extract_motion_features(
    samples: Float64Array,
) -> tuple[Int64Array, Int64Array, Float64Array, Int64Array]:
    """Return the index, zone, speed and heading sector of each sample with a reliable velocity."""
    indices = np.flatnonzero(
        samples[:, LAST_SEEN_COLUMN] - samples[:, BIRTH_TIME_COLUMN] >= MIN_TRACK_AGE_SECONDS
    )
    vx, vy = samples[indices, VX], samples[indices, VY]
    sectors = np.floor(np.arctan2(vy, vx) * HEADING_SECTOR_COUNT / (2 * np.pi)).astype(np.int64)
    return (
        indices,
        samples[indices, ZONE_COLUMN].astype(np.int64),
        np.sqrt(vx * vx + vy * vy),
        sectors % HEADING_SECTOR_COUNT,
    )


class MotionBaseline:
    """The probability of each anomaly type in each zone, and each type's score threshold."""

    def __init__(self, layout: ZoneLayout, statistics: BehaviourStatistics) -> None:
        speed_counts = _smooth_histograms(statistics.speed_counts, layout)
        heading_counts = _smooth_histograms(statistics.heading_counts, layout)
        median_speeds = SPEED_BINS.compute_quantile(speed_counts, 0.5)
        # Zero in a zone where people normally stand, so that nobody there counts as stopped.
        self._stop_speeds = (
            MAX_STOPPED_SPEED_RATIO * median_speeds * (median_speeds > MIN_WALKING_SPEED_MPS)
        )
        nearby_counts = sum(np.roll(heading_counts, shift, axis=1) for shift in range(-2, 3))
        self._is_counterflow = nearby_counts < MAX_COUNTERFLOW_FRACTION * heading_counts.sum(
            axis=1, keepdims=True
        )
        flagged_counts = [
            speed_counts @ (1 - SPEED_BINS.compute_fractions_below(MIN_RUNNING_SPEED_MPS)),
            (heading_counts * self._is_counterflow).sum(axis=1),
            (speed_counts * SPEED_BINS.compute_fractions_below(self._stop_speeds)).sum(axis=1),
        ]
        # Laplace smoothing. The shape is (anomaly type, zone).
        self._probabilities = (
            (np.array(flagged_counts) + 1) / (speed_counts.sum(axis=1) + 2)
        ).clip(MIN_BASELINE_PROBABILITY)
        quantiles = ANOMALY_SCORE_BINS.compute_quantile(
            statistics.anomaly_score_counts, THRESHOLD_QUANTILE
        )
        self.thresholds = np.maximum(MIN_SCORE_THRESHOLD, THRESHOLD_QUANTILE_FACTOR * quantiles)

    def compute_scores(
        self, samples: Float64Array, sample_offsets: Int64Array, length_seconds: int
    ) -> tuple[Float64Array, AnyArray]:
        """Return the scores and the counts of flagged people, both shape (anomaly type, second).

        A score is n * KL(flagged fraction || expected fraction), the negative log of the Chernoff
        bound on the count. It is 0 unless the count exceeds the expected one and is at least
        `MIN_CROWD_SIZE`. The counts are float64 unless no sample has a reliable velocity.
        """
        indices, zones, speeds, sectors = extract_motion_features(samples)
        is_flagged = [
            speeds > MIN_RUNNING_SPEED_MPS,
            self._is_counterflow[zones, sectors] & (speeds > MIN_WALKING_SPEED_MPS),
            speeds < self._stop_speeds[zones],
        ]
        # People in a queue are excluded from the "stop" score, whether they move or not.
        is_eligible = np.ones((len(ANOMALY_TYPES), len(indices)), bool)
        is_eligible[-1] = samples[indices, IN_QUEUE_COLUMN] == 0

        def sum_by_second(values: BoolArray | Float64Array) -> AnyArray:
            """Sum the eligible `values`, shape (anomaly type, sample), within each second."""
            return np.array(
                [
                    np.bincount(sample_offsets[indices], row, length_seconds)
                    for row in values * is_eligible
                ]
            )

        eligible_counts = sum_by_second(is_eligible).clip(1)
        flagged_counts = sum_by_second(np.array(is_flagged))
        actual = flagged_counts / eligible_counts
        expected = (sum_by_second(self._probabilities[:, zones]) / eligible_counts).clip(
            MIN_BASELINE_PROBABILITY, 1 - MIN_BASELINE_PROBABILITY
        )
        scores = eligible_counts * (
            scipy.special.rel_entr(actual, expected)
            + scipy.special.rel_entr(1 - actual, 1 - expected)
        )
        return scores * (actual > expected) * (flagged_counts >= MIN_CROWD_SIZE), flagged_counts


class AnomalyDebouncer:
    """Merges anomalous seconds into alerts. Seconds must be passed in time order."""

    def __init__(self) -> None:
        self._latest_by_type: dict[str, MotionAnomaly] = {}  # Raised or not.

    def update_alerts(
        self, start_time: int, is_anomalous: BoolArray, people_counts: AnyArray
    ) -> list[MotionAnomaly]:
        """Return the alerts that were raised or extended, the latter in place.

        Both arrays have shape (anomaly type, second), and begin at `start_time`.
        """
        raised_alerts: dict[tuple[str, int], MotionAnomaly] = {}
        for type_index, offset in np.argwhere(is_anomalous).tolist():
            anomaly_type = ANOMALY_TYPES[type_index]
            time = start_time + offset
            alert = self._latest_by_type.get(anomaly_type)
            max_gap_seconds = CLEAR_DEBOUNCE_SECONDS if alert and _is_raised(alert) else 0
            if not (alert and 0 <= time - alert.end <= max_gap_seconds):
                alert = MotionAnomaly(anomaly_type, time, time, 0)
                self._latest_by_type[anomaly_type] = alert
            alert.end = time + 1
            alert.people = max(alert.people, int(people_counts[type_index, offset]))
            if _is_raised(alert):
                raised_alerts[anomaly_type, alert.start] = alert
        return list(raised_alerts.values())

    def get_active_alerts(self, now: int) -> list[MotionAnomaly]:
        """Return the raised alerts that have not cleared by the end of the second `now`."""
        return [
            alert
            for alert in self._latest_by_type.values()
            if _is_raised(alert) and 0 <= now + 1 - alert.end <= CLEAR_DEBOUNCE_SECONDS
        ]


def _is_raised(alert: MotionAnomaly) -> bool:
    """Return whether the anomaly has lasted long enough to be reported."""
    return alert.end - alert.start >= RAISE_DEBOUNCE_SECONDS


def _smooth_histograms(histograms: Float64Array, layout: ZoneLayout) -> Float64Array:
    """Add its nearest neighbors' counts to each zone's histogram as a prior, shape (zone, bin)."""
    neighbor_counts = histograms[layout.neighbors[:, :SMOOTHING_NEIGHBOR_COUNT]].sum(axis=1)
    totals = neighbor_counts.sum(axis=1, keepdims=True).clip(MAX_NEIGHBOR_PSEUDOCOUNT)
    return histograms + neighbor_counts * (MAX_NEIGHBOR_PSEUDOCOUNT / totals)
