"""A clock that runs the real hub in simulated time."""

import threading
from typing import Any

import zmq

from floorflow_hub.core.clock import Clock

POLL_INTERVAL_SECONDS = 0.001  # Real time, in which other threads and processes can run.


class SimulatedClock(Clock):
    """Time passes only in `advance_time`. Assigning to `utc_time` steps the wall clock alone."""

    def __init__(self, utc_time: float) -> None:
        self.utc_time = self._monotonic_time = utc_time

    def advance_time(self, seconds: float) -> None:
        """Move both the UTC and the monotonic time forward."""
        self.utc_time += seconds
        self._monotonic_time += seconds

    def get_utc_time(self) -> float:
        return self.utc_time

    def get_monotonic_time(self) -> float:
        return self._monotonic_time

    def is_synchronized(self) -> bool:
        return False

    def wait_for_input(self, sources: list[Any], deadline: float) -> list[Any]:
        """Poll only once, since the caller's thread is usually the one that advances the time."""
        return zmq.select(sources, [], [], POLL_INTERVAL_SECONDS)[0]

    def wait_for_event(self, event: threading.Event, deadline: float) -> bool:
        """Return True once `event` is set, or False once another thread advances to `deadline`."""
        while self._monotonic_time < deadline and not event.wait(POLL_INTERVAL_SECONDS):
            pass
        return event.is_set()
