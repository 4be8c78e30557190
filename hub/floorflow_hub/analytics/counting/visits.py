"""Visits to a region, with durations that are robust to track fragmentation and identity switches.

Entering opens a visit and exiting closes it. Visits are conserved: the visit of a lost track is
relinked to a track that begins inside the region. The mean duration is therefore the area between
the cumulative arrival and departure curves, whichever track holds which visit. A lost visit that
is not relinked expires, which keeps the count from drifting away from the people detected.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import shapely
from msgspec import field
from numpy.typing import NDArray

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_hub.analytics.tracking.assignment import solve_sparse_assignment
from floorflow_hub.core.arrays import concatenate_ranges

from .crossings import (
    EVENT_ENTERED,
    EVENT_EXITED,
    EVENT_FOUND,
    EVENT_LOST,
    EVENT_RETURNED,
    EVENT_SETTLED,
    SETTLING_SECONDS,
    BoundaryEvent,
)

MAX_RELINK_GAP_SECONDS = 30.0  # From the end of the old track to the start of the new one.
MAX_RELINK_OVERLAP_SECONDS = 10.0  # The new track may begin this long before the old one ends.
MAX_TRACK_END_DELAY_SECONDS = 25.0  # From a track's last detection until it is reported as ended.
LOST_VISIT_TTL_SECONDS = MAX_RELINK_GAP_SECONDS + MAX_TRACK_END_DELAY_SECONDS

# The expected displacement of an undetected person: a constant, plus a rate times the gap.
BASE_DRIFT_METERS = 0.4
DRIFT_MPS = 0.35
WALKING_SPEED_MPS = 1.4

# Relink cost thresholds. In a queue the threshold is lowest at an entrance or exit, where people
# really do appear and disappear, and grows with the distance from it.
QUEUE_BASE_THRESHOLD = 5.5
QUEUE_THRESHOLD_PER_METER = 1.5
MAX_QUEUE_THRESHOLD = 14.0
OPEN_REGION_THRESHOLD = 4.2

MAX_ACCESS_POINT_COUNT = 50  # The most recent entry positions that are kept; likewise for exits.
ACCESS_POINT_SCALE_METERS = 2.0
# A person who moves less in the first SETTLING_SECONDS was already queueing.
MIN_SETTLING_METERS = 1.6

Position = tuple[float, float]


class OpenVisit(msgspec.Struct, array_like=True):
    """A visit in progress. The checkpoint stores it as an array, so keep the field order."""

    start_time: float
    entry_position: Position  # Where its track entered or began.
    needs_relink: bool  # Its track began inside the region, and may continue a lost visit.
    is_start_censored: bool = False  # The visit began before `start_time`.
    lost_time: float = 0.0
    lost_position: Position = (0, 0)


class Departure(NamedTuple):
    """A visit that ended, by walking out or by expiring after its track was lost."""

    time: float
    position: Position
    cause: Literal["walked", "lost"]
    duration_seconds: float
    is_censored: bool  # `duration_seconds` is only a lower bound.
    track_id: int = -1  # Of the track that walked out.


class VisitTracker(msgspec.Struct, forbid_unknown_fields=True):
    """One region's open visits. The checkpoint stores it under the encoded field names."""

    # A queue, and an area around one, has few entrances and exits. A zone may have many.
    has_access_points: bool = field(default=False, name="closed")
    visits_by_track: dict[int, OpenVisit] = field(default_factory=dict, name="held")
    lost_visits: list[OpenVisit] = field(default_factory=list, name="lost")
    entrances: list[Position] = field(default_factory=list, name="entrances")
    exits: list[Position] = field(default_factory=list, name="exits")
    # Tracks that entered, plus tracks that began inside and continue no lost visit.
    arrival_count: int = field(default=0, name="arrivals")

    def process_events(
        self,
        events: Iterable[BoundaryEvent],
        watermark: float,
        queue_region: shapely.Geometry,
        *,
        has_ids: bool,
    ) -> list[Departure]:
        """Apply all the new events up to `watermark`, in time order, and return the departures.

        People do not appear inside `queue_region`, so a track that begins there is relinked across
        longer gaps. With `has_ids` no other track is, since the tracker had better evidence.
        """
        exited: list[tuple[OpenVisit, BoundaryEvent]] = []
        for event in events:
            position = event.x, event.y
            if event.event_type in (EVENT_ENTERED, EVENT_FOUND):
                needs_relink = event.event_type == EVENT_FOUND and (
                    not has_ids or bool(shapely.intersects_xy(queue_region, *position))
                )
                self.visits_by_track[event.track_id] = OpenVisit(event.time, position, needs_relink)
                self.arrival_count += not needs_relink
                if event.event_type == EVENT_ENTERED:
                    self._record_access_point(self.entrances, position)
            elif not (visit := self.visits_by_track.get(event.track_id)):
                continue
            elif event.event_type == EVENT_EXITED:
                exited.append((self.visits_by_track.pop(event.track_id), event))
                self._record_access_point(self.exits, position)
            elif event.event_type == EVENT_RETURNED:  # A zone's dwell is the time inside it.
                visit.start_time += event.time - event.since
            elif event.event_type == EVENT_LOST:
                visit.lost_position, visit.lost_time = position, event.time
                self.lost_visits.append(self.visits_by_track.pop(event.track_id))
            elif (
                event.event_type == EVENT_SETTLED
                and event.time - visit.start_time < 2 * SETTLING_SECONDS
            ):
                visit.is_start_censored = (
                    math.dist(position, visit.entry_position) < MIN_SETTLING_METERS
                )

        open_visits = [*self.visits_by_track.values(), *self.lost_visits]
        # A recent track may continue an old one that has not yet been reported as ended.
        pending_ids = {
            id(v) for v in open_visits if v.start_time > watermark - MAX_TRACK_END_DELAY_SECONDS
        }
        all_visits = open_visits + [visit for visit, _ in exited]
        self._relink_visits([v for v in all_visits if v.needs_relink], pending_ids, queue_region)
        departures = [
            Departure(
                e.time, (e.x, e.y), "walked", e.time - v.start_time, v.is_start_censored, e.track_id
            )
            for v, e in exited
        ] + [
            Departure(v.lost_time, v.lost_position, "lost", v.lost_time - v.start_time, True)
            for v in self.lost_visits
            if watermark - v.lost_time > LOST_VISIT_TTL_SECONDS
        ]
        self.lost_visits = [
            v for v in self.lost_visits if watermark - v.lost_time <= LOST_VISIT_TTL_SECONDS
        ]
        return departures

    def _record_access_point(self, access_points: list[Position], position: Position) -> None:
        """Append an entry or exit position, rounded to 0.5 m as it outlives the frames."""
        if self.has_access_points:
            access_points[:] = [
                *access_points[1 - MAX_ACCESS_POINT_COUNT :],
                (round(2 * position[0]) / 2, round(2 * position[1]) / 2),
            ]

    def _relink_visits(
        self, new_visits: list[OpenVisit], pending_ids: set[int], queue_region: shapely.Geometry
    ) -> None:
        """Match `new_visits` to the visits of lost tracks by minimum-cost assignment.

        Greedy matching in time order would give an earlier track a later track's best match.
        Visits whose `id()` is in `pending_ids` take part, but their matches are not applied yet.
        """
        if not new_visits:
            return
        new_visits.sort(key=lambda visit: visit.start_time)
        self.lost_visits.sort(key=lambda visit: visit.lost_time)
        positions = np.array([complex(*visit.entry_position) for visit in new_visits], complex)
        entrance_distances = _compute_access_distances(positions, self.entrances)
        is_in_queue = shapely.intersects_xy(queue_region, positions.real, positions.imag)
        matches = self._match_lost_visits(
            np.array([v.start_time for v in new_visits]), positions, entrance_distances, is_in_queue
        ).tolist()
        relinked = set()
        # In time order, so that a start time propagates along a chain of track fragments.
        for visit, match, distance in zip(new_visits, matches, entrance_distances, strict=True):
            if id(visit) in pending_ids:
                continue
            visit.needs_relink = False
            self.arrival_count += match < 0
            if match >= 0:
                relinked.add(match)
                visit.start_time = self.lost_visits[match].start_time
                visit.is_start_censored = self.lost_visits[match].is_start_censored
            elif distance < WALKING_SPEED_MPS * MAX_RELINK_OVERLAP_SECONDS / 2:
                visit.start_time -= float(distance) / WALKING_SPEED_MPS  # Walked in undetected.
            elif self.entrances:
                visit.is_start_censored = True
        self.lost_visits = [visit for i, visit in enumerate(self.lost_visits) if i not in relinked]

    def _match_lost_visits(
        self,
        start_times: Float64Array,
        positions: NDArray[np.complex128],
        entrance_distances: Float64Array,
        is_in_queue: BoolArray,
    ) -> Int64Array:
        """Return each new visit's index in `lost_visits`, or -1. Both are sorted by time."""
        lost_start_times, lost_times = np.reshape(
            [(visit.start_time, visit.lost_time) for visit in self.lost_visits], (-1, 2)
        ).T
        lost_positions = np.array([complex(*v.lost_position) for v in self.lost_visits], complex)
        first, end = (
            np.searchsorted(lost_times, start_times + offset)
            for offset in (-MAX_RELINK_GAP_SECONDS, MAX_RELINK_OVERLAP_SECONDS)
        )
        # Candidate pairs: a row is a new visit, and a column is a lost one.
        rows = np.repeat(np.arange(len(start_times)), end - first)
        columns = concatenate_ranges(first, end - first)
        gaps = start_times[rows] - lost_times[columns]  # Negative if the tracks overlap.
        distances = abs(positions[rows] - lost_positions[columns])
        drifts = BASE_DRIFT_METERS + DRIFT_MPS * abs(gaps)
        # The negative log-likelihood of a 2-D Laplace displacement, plus a penalty for overlap.
        costs = (
            distances / drifts + 2 * np.log(drifts / BASE_DRIFT_METERS) + np.maximum(-gaps, 0) / 2
        )
        access_distances = np.minimum(
            entrance_distances[rows], _compute_access_distances(lost_positions, self.exits)[columns]
        )
        # Until an entrance or exit is known, any position may be one.
        access_distances[np.isinf(access_distances)] = 0
        queue_thresholds = QUEUE_BASE_THRESHOLD + QUEUE_THRESHOLD_PER_METER * access_distances
        queue_thresholds = np.minimum(queue_thresholds, MAX_QUEUE_THRESHOLD)
        gains = np.where(is_in_queue[rows], queue_thresholds, OPEN_REGION_THRESHOLD) - costs
        is_feasible = (
            (gains > 0)
            & (lost_start_times[columns] < start_times[rows])
            & (distances < 3 + 2 * WALKING_SPEED_MPS * abs(gaps))  # 3 m, plus a run.
        )
        row_offsets = np.searchsorted(rows[is_feasible], np.arange(len(start_times) + 1))
        return solve_sparse_assignment(
            row_offsets, columns[is_feasible], -gains[is_feasible], len(self.lost_visits)
        )


def _compute_access_distances(
    positions: NDArray[np.complex128], access_points: list[Position]
) -> Float64Array:
    """Return each position's soft-minimum distance in meters to `access_points`; inf if none.

    The soft minimum is a log-mean-exp, so a rarely used entrance or exit counts as farther away.
    """
    if not access_points:
        return np.full(len(positions), np.inf)
    distances = abs(positions[:, None] - np.array([complex(*point) for point in access_points]))
    return -ACCESS_POINT_SCALE_METERS * np.log(
        np.exp(-distances / ACCESS_POINT_SCALE_METERS).mean(axis=1) + 1e-30
    )
