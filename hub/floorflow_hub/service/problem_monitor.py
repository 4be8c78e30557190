"""Runs periodic checks on the main loop, and keeps the problems that they report."""

import logging
import math
from collections.abc import Callable

log = logging.getLogger("floorflow.hub")

CHECK_INTERVAL_SECONDS = 2.0


class ProblemMonitor:
    """A check returns a sentence with the cause and the remedy, or None if it passes."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}  # By subject.
        self._checks: dict[str, Callable[[], str | None]] = {}
        self._next_check_time = -math.inf

    def add_check(self, subject: str, check: Callable[[], str | None]) -> None:
        """Run `check` from the next call of `run_checks_if_due` on."""
        self._checks[subject] = check
        self._next_check_time = -math.inf

    def run_checks_if_due(self, monotonic_now: float) -> None:
        """Run all checks once in CHECK_INTERVAL_SECONDS, and log each new problem."""
        if monotonic_now < self._next_check_time:
            return
        self._next_check_time = monotonic_now + CHECK_INTERVAL_SECONDS
        problems = {subject: text for subject, check in self._checks.items() if (text := check())}
        for subject, text in problems.items():
            if text != self.problems.get(subject):
                log.error("%s", text)
        self.problems = problems
