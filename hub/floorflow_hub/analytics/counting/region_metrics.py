"""Computes the metrics of a zone or a queue from one period's activity in it."""

from itertools import compress
from typing import NamedTuple

import numpy as np
import shapely
from msgspec.structs import replace

from floorflow_common.array_types import Float64Array
from floorflow_hub.core.settings import QueueRegion, Region

from .crossings import EVENT_ENTERED, EVENT_EXITED, BoundaryEvent, PresenceTotals
from .metrics import (
    MIN_QUEUE_COVERAGE,
    MIN_SERVED_COUNT,
    OUT_OF_VIEW_FRACTION,
    QueueMetrics,
    ZoneMetrics,
    encode_wait_histogram,
)
from .visits import Departure
from .wait_estimator import WaitEstimator

MAX_EXIT_DISTANCE_METERS = 0.5  # A departure this close to a queue's exit counts as served.


class RegionActivity(NamedTuple):
    """One region's departures and presence totals over one window."""

    start_time: int
    coverage: float
    observed_fraction: float  # Like `coverage`, but of the part that some camera can see.
    departures: list[Departure]
    presence: PresenceTotals  # This region's row: counts of shape (seconds,), and three scalars.

    @property
    def mean_people_count(self) -> float:
        """The mean over the observed time; 0 if there was none."""
        observed_seconds = self.observed_fraction * len(self.presence.people_counts)
        return float(self.presence.person_seconds / observed_seconds) if observed_seconds else 0.0


def compute_zone_metrics(
    zone: Region, activity: RegionActivity, *, is_countable: bool
) -> ZoneMetrics:
    """Summarize one window's activity in `zone`. Only its occupancy, unless `is_countable`."""
    people_counts, _, distance_meters, measured_seconds = activity.presence
    durations = [departure.duration_seconds for departure in activity.departures]
    lost_count = sum(departure.cause == "lost" for departure in activity.departures)
    metrics = ZoneMetrics(
        zone.name,
        activity.start_time,
        activity.coverage,
        people=activity.mean_people_count,
        peak=int(people_counts.max()),
        density=activity.mean_people_count / zone.polygon.area,
        speed=float(distance_meters / measured_seconds) if measured_seconds else None,
        left=len(durations) - lost_count,
        lost=lost_count,
        dwell=float(np.mean(durations)) if durations else None,
    )
    return (
        metrics if is_countable else replace(metrics, speed=None, left=None, lost=None, dwell=None)
    )


def is_lower_bound(estimator: WaitEstimator, coverage: float, *, is_occupied: bool) -> bool:
    """Return whether part of a queue is unobserved: it lacks coverage, or extends out of view."""
    return coverage < MIN_QUEUE_COVERAGE or (estimator.is_out_of_view and is_occupied)


def select_exit_departures(
    departures: list[Departure], exits: shapely.Geometry, depth_meters: float
) -> list[Departure]:
    """Return the departures that walked out across `exits`, from a queue of `depth_meters`."""
    walked = [departure for departure in departures if departure.cause == "walked"]
    points = shapely.points(np.reshape([departure.position for departure in walked], (-1, 2)))
    max_distance = min(MAX_EXIT_DISTANCE_METERS, depth_meters / 2)
    return list(compress(walked, shapely.dwithin(exits, points, max_distance)))


def compute_queue_metrics(
    queue: QueueRegion,
    activity: RegionActivity,
    served: list[Departure],
    events: list[BoundaryEvent],
    estimator: WaitEstimator,
) -> QueueMetrics:
    """Summarize one window's activity in `queue`, and update `estimator` with its services."""
    lost_count = sum(departure.cause == "lost" for departure in activity.departures)
    people_counts = activity.presence.people_counts
    predicted_wait = estimator.estimate_waits(
        activity.start_time, people_counts, _count_net_arrivals(events, activity), served
    )[-1]
    is_predictable = len(estimator.service_times) >= MIN_SERVED_COUNT and np.isfinite(
        predicted_wait
    )
    # From the most recent services, so that it does not depend on the length of the window.
    estimator.is_out_of_view = _has_many_censored(estimator.censored_flags)
    # A few censored waits are excluded. When there are many, they are the only data available.
    uses_censored = _has_many_censored([departure.is_censored for departure in served])
    waits = np.array([d.duration_seconds for d in served if uses_censored or not d.is_censored])
    is_occupied = bool(served or people_counts.any())
    median, p95 = np.quantile(waits, [0.5, 0.95]).tolist() if served else (None, None)
    return QueueMetrics(
        queue.name,
        activity.start_time,
        activity.coverage,
        people=activity.mean_people_count,
        peak=int(people_counts.max()),
        served=len(served),
        left=len(activity.departures) - lost_count - len(served),
        lost=lost_count,
        mean_wait=float(waits.mean()) if served else None,
        median_wait=median,
        p95_wait=p95,
        within_target=sum(d.duration_seconds <= 60 * queue.target_minutes for d in served),
        at_least=uses_censored
        or is_lower_bound(estimator, activity.coverage, is_occupied=is_occupied),
        predicted_wait=float(predicted_wait) if is_predictable else None,
        waits=encode_wait_histogram(waits),
    )


def _has_many_censored(censored_flags: list[bool]) -> bool:
    """Return whether more than OUT_OF_VIEW_FRACTION of the waits began unobserved."""
    return bool(sum(censored_flags) > OUT_OF_VIEW_FRACTION * len(censored_flags))


def _count_net_arrivals(events: list[BoundaryEvent], activity: RegionActivity) -> Float64Array:
    """Return entries minus exits in each second. Event times are clipped to the window."""
    length_seconds = len(activity.presence.people_counts)
    offsets = np.array([event.time for event in events]) - activity.start_time
    changes = [(e.event_type == EVENT_ENTERED) - (e.event_type == EVENT_EXITED) for e in events]
    seconds = offsets.clip(0, length_seconds - 1).astype(int)
    return np.bincount(seconds, changes, length_seconds).astype(float)
