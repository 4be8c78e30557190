"""Exponential backoff of failed logins, for each client address and each user name."""

import math
import threading
from typing import NamedTuple

MAX_UNTHROTTLED_FAILURES_PER_ADDRESS = 5
MAX_UNTHROTTLED_FAILURES_PER_USER = 20  # Higher, so that one address cannot lock a user out.
INITIAL_DELAY_SECONDS = 4.0
MAX_DOUBLING_COUNT = 8  # The longest delay is 17 minutes.
FAILURE_DECAY_SECONDS = 3600.0  # One failure expires in this time, so rare typos never add up.
MAX_RECORD_COUNT = 10_000


class _FailureRecord(NamedTuple):
    """The decaying failure count of one address or user name."""

    failure_count: float
    last_attempt_time: float
    blocked_until: float


class LoginThrottle:
    """Tracks wrong passwords in memory, thread-safely. All times are monotonic seconds."""

    def __init__(self) -> None:
        self._records: dict[tuple[str, str], _FailureRecord] = {}  # Least recently used first.
        self._lock = threading.Lock()

    def throttle_attempt(self, address: str, user_name: str, now: float) -> int:
        """Return the seconds to wait before a login attempt, or 0 if it may proceed.

        An attempt that proceeds counts as a failure at once, so concurrent attempts gain nothing.
        """
        limits = {
            ("address", address): MAX_UNTHROTTLED_FAILURES_PER_ADDRESS,
            ("name", user_name): MAX_UNTHROTTLED_FAILURES_PER_USER,
        }
        with self._lock:
            records = {key: self._records.get(key, _FailureRecord(0, now, now)) for key in limits}
            if (blocked_until := max(record.blocked_until for record in records.values())) > now:
                return math.ceil(blocked_until - now)
            for key, record in records.items():
                expired_count = (now - record.last_attempt_time) / FAILURE_DECAY_SECONDS
                failure_count = min(
                    max(record.failure_count - expired_count, 0) + 1,
                    limits[key] + MAX_DOUBLING_COUNT,
                )
                excess_count = round(failure_count) - limits[key]
                delay_seconds = INITIAL_DELAY_SECONDS * 2**excess_count if excess_count >= 0 else 0
                self._records.pop(key, None)
                self._records[key] = _FailureRecord(failure_count, now, now + delay_seconds)
            while len(self._records) > MAX_RECORD_COUNT:
                del self._records[next(iter(self._records))]
        return 0

    def record_successful_login(self, address: str, user_name: str) -> None:
        """Clear the user's failures, and take back this one attempt from the address.

        Clearing the address too would let a client gain guesses by logging in to its own account.
        """
        with self._lock:
            self._records.pop(("name", user_name), None)
            if record := self._records.get(("address", address)):
                self._records["address", address] = record._replace(
                    failure_count=record.failure_count - 1, blocked_until=record.last_attempt_time
                )
