"""Prediction of the wait in a queue from its length and the recent service intervals."""

from bisect import bisect

import msgspec
import numpy as np
from msgspec import field

from floorflow_common.array_types import Float64Array, Int32Array
from floorflow_common.jit import jit_kernel

from .visits import Departure

# The number of recent services from which each quantity is estimated.
INTERVAL_SAMPLE_COUNT = 25
RESIDUAL_SAMPLE_COUNT = 3
WALK_SAMPLE_COUNT = 5  # The shortest of these waits is taken as the walk through an empty queue.
MAX_SERVICE_COUNT = 600  # Service times that are kept.

LENGTH_TIME_CONSTANT_SECONDS = 15.0
MAX_SERVICE_INTERVAL_SECONDS = 600.0
STALL_INTERVAL_COUNT = 3  # Service has stalled once nobody is served for this many intervals.
# There is no prediction once nobody has been served for this many mean times between services.
TIMEOUT_INTERVAL_COUNT = 6
MIN_TIMEOUT_SECONDS = 60.0
MAX_TIMEOUT_SECONDS = 1800.0  # After a longer pause, the earlier services are forgotten.
RESIDUAL_SHRINKAGE = 0.7  # The residual is noisy.
MIN_WAIT_RATIO = 0.7  # Lower bound on a prediction, relative to the walk time.


class WaitEstimator(msgspec.Struct, forbid_unknown_fields=True):
    """One queue's recent service history. The checkpoint stores it under the encoded names."""

    queue_length: float = field(default=0.0, name="length")
    last_empty_time: float = field(default=0.0, name="empty_at")
    service_times: list[float] = field(default_factory=list, name="services")
    # The time since the previous service, only for people who had to wait for it.
    service_intervals: list[float] = field(default_factory=list, name="gaps")
    recent_waits: list[float] = field(default_factory=list, name="waits")
    # For each recent wait, the number of people who were served during it.
    ahead_counts: list[int] = field(default_factory=list, name="ahead")
    # Whether many of the recent waits began out of view.
    is_out_of_view: bool = field(default=False, name="at_least")
    # For each recent service, whether its wait began out of view.
    censored_flags: list[bool] = field(default_factory=list, name="unseen")

    def estimate_waits(
        self,
        start_time: int,
        people_counts: Int32Array,
        net_arrivals: Float64Array,
        served: list[Departure],
    ) -> Float64Array:
        """Record a window's services, and return the predicted wait in seconds at each second.

        A prediction uses only what was known by then, and is NaN while nobody is being served.
        `people_counts` and `net_arrivals` (entries minus exits) have shape (window_seconds,).
        """
        seconds = np.arange(len(people_counts))
        times = start_time + seconds
        lengths = _filter_queue_length(people_counts, net_arrivals, self.queue_length)
        self.queue_length = float(lengths[-1])
        lengths = lengths.clip(0)
        last_empty_times = np.maximum.accumulate(
            np.where(lengths < 1, times, self.last_empty_time or start_time)
        )
        self.last_empty_time = float(last_empty_times[-1])

        parameters = [self._estimate_parameters()]
        for departure in served:
            self._record_service(departure)
            parameters.append(self._estimate_parameters())
        service_seconds = np.maximum.accumulate([int(d.time - start_time) for d in served])
        walk_seconds, intervals, residuals, last_service_times, timeouts = np.array(parameters)[
            np.searchsorted(service_seconds, seconds)
        ].T
        # While people wait and nobody is served, the service rate is falling.
        stall_start_times = np.maximum(
            last_service_times + STALL_INTERVAL_COUNT * intervals, last_empty_times + walk_seconds
        )
        stall_seconds = (times - stall_start_times).clip(0)
        stall_delays = np.maximum(lengths / INTERVAL_SAMPLE_COUNT, 1) * stall_seconds
        waits = np.maximum(
            (lengths + 1) * intervals + stall_delays + residuals, MIN_WAIT_RATIO * walk_seconds
        )
        return np.where(times - last_service_times <= timeouts, waits, np.nan)

    def compute_stall_seconds(self, now: float) -> float:
        """Return for how long the queue has had people in it without serving any."""
        return now - max([self.last_empty_time or now, *self.service_times[-1:]])

    def _record_service(self, departure: Departure) -> None:
        """Append one service to the bounded histories."""
        time, wait = departure.time, departure.duration_seconds
        if self.service_times and time - self.service_times[-1] > MAX_TIMEOUT_SECONDS:
            self.service_times, self.recent_waits, self.ahead_counts = [], [], []
        self.recent_waits = [*self.recent_waits[1 - WALK_SAMPLE_COUNT :], wait]
        ahead_count = len(self.service_times) - bisect(self.service_times, time - wait)
        self.ahead_counts = [*self.ahead_counts[1 - RESIDUAL_SAMPLE_COUNT :], ahead_count]
        interval = time - self.service_times[-1] if self.service_times else np.inf
        # Otherwise the server was idle until this person could have reached it.
        if interval < min(wait - min(self.recent_waits), MAX_SERVICE_INTERVAL_SECONDS):
            self.service_intervals = [
                *self.service_intervals[1 - INTERVAL_SAMPLE_COUNT :],
                interval,
            ]
        self.service_times = [*self.service_times[1 - MAX_SERVICE_COUNT :], time]
        self.censored_flags = [
            *self.censored_flags[1 - INTERVAL_SAMPLE_COUNT :],
            bool(departure.is_censored),
        ]

    def _estimate_parameters(self) -> tuple[float, ...]:
        """Return the walk time, mean service interval, residual, last service time and timeout.

        The residual is the part of the recent waits that the people ahead do not explain: walking,
        or an error in the interval. All are in seconds, or NaN before the first service.
        """
        if not self.recent_waits:
            return (np.nan,) * 5
        interval = sum(self.service_intervals) / max(len(self.service_intervals), 1)
        waits = self.recent_waits[-RESIDUAL_SAMPLE_COUNT:]
        mean_ahead_count = sum(self.ahead_counts) / len(self.ahead_counts)
        residual = sum(waits) / len(waits) - (mean_ahead_count + 1) * interval
        shrinkage = RESIDUAL_SHRINKAGE if self.service_intervals else 1
        times = self.service_times[-INTERVAL_SAMPLE_COUNT:]
        timeout = TIMEOUT_INTERVAL_COUNT * (times[-1] - times[0]) / max(len(times) - 1, 1)
        timeout = min(max(timeout, MIN_TIMEOUT_SECONDS), MAX_TIMEOUT_SECONDS)
        return min(self.recent_waits), interval, shrinkage * residual, times[-1], timeout


@jit_kernel
def _filter_queue_length(
    people_counts: Int32Array, net_arrivals: Float64Array, length: float
) -> Float64Array:
    """Return the queue length at each second from a complementary filter that starts at `length`.

    Integrating `net_arrivals` is less noisy than `people_counts`, which only correct the drift.
    """
    lengths = np.empty(len(people_counts))
    for i in range(len(people_counts)):
        length += (
            net_arrivals[i]
            + (people_counts[i] - length - net_arrivals[i]) / LENGTH_TIME_CONSTANT_SECONDS
        )
        lengths[i] = length
    return lengths
