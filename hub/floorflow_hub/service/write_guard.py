"""Suspends writes after a disk error, so that a full or failing disk stops only storage."""

import logging
import math
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from floorflow_hub.core.clock import Clock

log = logging.getLogger("floorflow.hub")

RETRY_DELAY_SECONDS = 3.0
LOG_RESET_SECONDS = 60.0  # An error is logged only if writes had worked for this long.


class WriteGuard:
    """Catches disk errors, and tells callers when to try writing again."""

    def __init__(self, clock: Clock, permanent_error: str | None = None) -> None:
        """With a `permanent_error`, writes stay suspended."""
        self._clock = clock
        self._retry_time = -math.inf  # Monotonic.
        if permanent_error:
            self._record_error(permanent_error)
            self._retry_time = math.inf

    @property
    def may_write(self) -> bool:
        """Whether the retry delay after the last error has passed."""
        return self._clock.get_monotonic_time() >= self._retry_time

    @property
    def is_disk_writable(self) -> bool:
        """Whether writes have been tried for a whole retry delay without an error."""
        return self._clock.get_monotonic_time() > self._retry_time + RETRY_DELAY_SECONDS

    @property
    def problem(self) -> str | None:
        """The last error and its consequence, or None if the disk is writable."""
        return None if self.is_disk_writable else self._problem

    @contextmanager
    def catch_disk_errors(self) -> Iterator[None]:
        """Suppress a disk error in the block, and start the retry delay."""
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            if self._retry_time < math.inf:
                self._record_error(str(error))

    def _record_error(self, cause: str) -> None:
        """Start the retry delay, and log `cause` unless writes have been failing."""
        now = self._clock.get_monotonic_time()
        self._problem = f"the disk cannot be written ({cause}); the nodes keep their frames"
        if now > self._retry_time + LOG_RESET_SECONDS:
            log.error("%s", self._problem)
        self._retry_time = now + RETRY_DELAY_SECONDS
