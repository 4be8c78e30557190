"""Detects a hub clock that starts in the past, as on a computer without a clock battery."""

import logging

from floorflow_hub.core.clock import Clock

log = logging.getLogger("floorflow.hub")

MAX_LAG_SECONDS = 60.0  # Of the clock behind the newest frame.
MAX_WAIT_SECONDS = 3600.0  # After this, the frame's time is assumed to be the wrong one.


class ClockMonitor:
    """Distrusts an unsynchronized clock from startup until it reaches the newest stored frame."""

    def __init__(self, newest_frame_time: float, clock: Clock) -> None:
        self._newest_frame_time = newest_frame_time
        self._clock = clock
        self._deadline = clock.get_monotonic_time() + MAX_WAIT_SECONDS
        self.is_unreliable = False

    def update_reliability(self) -> None:
        """Update `is_unreliable`, and log a change. Once the clock is trusted, it stays so."""
        was_unreliable = self.is_unreliable
        self.is_unreliable = (
            self._clock.get_utc_time() < self._newest_frame_time - MAX_LAG_SECONDS
            and self._clock.get_monotonic_time() < self._deadline
            and not self._clock.is_synchronized()
        )
        if self.is_unreliable and not was_unreliable:
            log.error("the clock is before the newest frame; the nodes keep theirs until it is set")
        elif was_unreliable and not self.is_unreliable:
            log.info("the clock is assumed to be correct, and frames are stored again")
        if not self.is_unreliable:
            self._deadline = self._clock.get_monotonic_time()
