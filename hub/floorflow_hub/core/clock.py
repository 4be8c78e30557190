"""The hub's source of time, which tests and simulations replace."""

import threading
import time
from typing import Any

import zmq

from floorflow_common.system import is_clock_synchronized


class Clock:
    """The system's clocks, in seconds. A `deadline` is a monotonic time."""

    def get_utc_time(self) -> float:
        return time.time()

    def get_monotonic_time(self) -> float:
        return time.monotonic()

    def is_synchronized(self) -> bool:
        """Return whether a time server keeps the UTC time correct."""
        return is_clock_synchronized()

    def wait_for_input(self, sources: list[Any], deadline: float) -> list[Any]:
        """Return the readable sockets and descriptors in `sources`, or none at `deadline`."""
        return zmq.select(sources, [], [], max(0, deadline - time.monotonic()))[0]

    def wait_for_event(self, event: threading.Event, deadline: float) -> bool:
        """Return True once `event` is set, or False at `deadline`."""
        return event.wait(deadline - time.monotonic())


SYSTEM_CLOCK = Clock()
