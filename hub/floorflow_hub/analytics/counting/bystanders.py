"""People inside a queue's outline who are not queueing: they stay while others pass."""

import math
from bisect import insort
from collections.abc import Sequence
from operator import attrgetter

import msgspec
import numpy as np

from floorflow_common.array_types import BoolArray, Float64Array

from .crossings import (
    EVENT_LOST,
    EVENT_MOVED_ON,
    LAST_SEEN_COLUMN,
    REST_TIME_COLUMN,
    BoundaryEvent,
    X,
    Y,
)
from .visits import (
    LOST_VISIT_TTL_SECONDS,
    MAX_RELINK_GAP_SECONDS,
    MAX_RELINK_OVERLAP_SECONDS,
    Departure,
)

# A person is a bystander once this many others have joined and been served while they stood still.
MIN_OVERTAKER_COUNT = 5
MAX_POST_DISTANCE_METERS = 0.6  # Between the fragments of one standing person's track.
MIN_POST_SECONDS = 900.0  # A bystander of this long has no wait, even if they leave by the exit.

TimeRange = tuple[float, float]


class BystanderFilter(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """One queue's evidence of who has been overtaken. The checkpoint stores it."""

    join_times: list[float] = []  # The latest ones among the people served, ascending.
    # Of each recently lost track: the time of its loss, the start of its rest, x and y.
    lost_rests: list[tuple[float, float, float, float]] = []
    # The times at which tracks left a post, by track id.
    post_end_times: dict[int, float] = {}

    def is_bystander(self, states: Float64Array) -> BoolArray:
        """Return whether each live track, given by its crossing state, has been overtaken."""
        return states[:, REST_TIME_COLUMN] < self._get_overtaking_time()

    def process_window(
        self,
        events: Sequence[BoundaryEvent],
        exits: Sequence[Departure],
        states: Float64Array,
        watermark: float,
    ) -> tuple[list[Departure], list[TimeRange]]:
        """Return those of `exits` that are services, and the times that bystanders spent inside.

        `states` has the live tracks inside the queue. The rest time of one that continues a lost
        track's rest is updated in place.
        """
        served, rests = [], []
        items: list[BoundaryEvent | Departure] = [
            e for e in events if e.event_type in (EVENT_LOST, EVENT_MOVED_ON)
        ]
        items += exits
        for item in sorted(items, key=attrgetter("time")):
            if isinstance(item, Departure):
                if self.post_end_times.pop(item.track_id, None) is None:
                    served.append(item)
                    insort(self.join_times, item.time - item.duration_seconds)
                    del self.join_times[:-MIN_OVERTAKER_COUNT]
                continue
            rest_time = self._continue_lost_rest(item.since, item.x, item.y)
            if rest_time < self._get_overtaking_time():
                rests.append((item.since, item.time))
                if item.time - rest_time > MIN_POST_SECONDS:
                    self.post_end_times[item.track_id] = item.time
            if item.event_type == EVENT_LOST:
                self.lost_rests.append((item.time, rest_time, item.x, item.y))
        ranges = states[:, [REST_TIME_COLUMN, LAST_SEEN_COLUMN]]
        if self.lost_rests:
            for row, values in enumerate(states[:, [REST_TIME_COLUMN, X, Y]].tolist()):
                states[row, REST_TIME_COLUMN] = self._continue_lost_rest(*values)
        rests += map(tuple, ranges[self.is_bystander(states)].tolist())
        cutoff_time = watermark - LOST_VISIT_TTL_SECONDS
        self.lost_rests = [rest for rest in self.lost_rests if rest[0] > cutoff_time]
        self.post_end_times = {i: t for i, t in self.post_end_times.items() if t > cutoff_time}
        return served, rests

    def _get_overtaking_time(self) -> float:
        """Return the time before which a rest must have begun for its person to be a bystander."""
        return self.join_times[0] if len(self.join_times) == MIN_OVERTAKER_COUNT else -np.inf

    def _continue_lost_rest(self, rest_time: float, x: float, y: float) -> float:
        """Return the start of the lost rest that this one continues, or else `rest_time`."""
        for index in reversed(range(len(self.lost_rests))):
            lost_time, earlier_time, *position = self.lost_rests[index]
            if lost_time < rest_time - MAX_RELINK_GAP_SECONDS:
                break
            if (
                earlier_time < rest_time
                and lost_time < rest_time + MAX_RELINK_OVERLAP_SECONDS
                and math.dist(position, (x, y)) < MAX_POST_DISTANCE_METERS
            ):
                del self.lost_rests[index]
                return earlier_time
        return rest_time
