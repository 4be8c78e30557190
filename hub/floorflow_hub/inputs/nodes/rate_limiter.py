"""Per-node rate limits and byte budgets.

Real-time frames always fit in a node's budget. Nodes with a backlog share a larger one.
"""

from floorflow_common import protocol

MAX_MESSAGES_PER_SECOND = 20.0
MAX_BYTES_PER_SECOND = 2.0 * protocol.MAX_MESSAGE_BYTES
BURST_SECONDS = 2.0
BACKLOG_BUDGET_BYTES = 2 << 20  # Divided among the backlogged nodes, for one delivery each.
CAMERA_BUDGET_BYTES = 8 << 10  # Several times the size of a busy camera's batch.
BACKLOG_TTL_SECONDS = 2.0


class RateLimiter:
    """Limits each node by the generic cell rate algorithm (GCRA). `now` is monotonic time."""

    def __init__(self) -> None:
        # Each node's theoretical arrival times, for the message limit and for the byte limit.
        self._arrival_times: dict[str, tuple[float, float]] = {}
        self._last_backlog_times: dict[str, float] = {}
        self._last_expiry_time = 0.0

    def admit_message(self, node_name: str, size_bytes: int, now: float) -> bool:
        """Return whether a message is within both limits, and charge it to the node if so."""
        message_arrival_time, byte_arrival_time = self._arrival_times.get(node_name, (now, now))
        arrival_times = (
            max(message_arrival_time, now) + 1 / MAX_MESSAGES_PER_SECOND,
            max(byte_arrival_time, now) + size_bytes / MAX_BYTES_PER_SECOND,
        )
        if max(arrival_times) > now + BURST_SECONDS:
            return False
        self._arrival_times[node_name] = arrival_times
        return True

    def get_byte_budget(
        self, node_name: str, camera_count: int, has_backlog: bool, now: float
    ) -> int:
        """Record whether the node has a backlog, and return the budget for its next delivery."""
        if has_backlog:
            self._last_backlog_times[node_name] = now
        if now - self._last_expiry_time > BACKLOG_TTL_SECONDS:
            self._last_backlog_times = {
                name: backlog_time
                for name, backlog_time in self._last_backlog_times.items()
                if now - backlog_time < BACKLOG_TTL_SECONDS
            }
            self._last_expiry_time = now
        # A backlog is detected only after the node has received a budget too small for it.
        backlog_bytes = (
            BACKLOG_BUDGET_BYTES // len(self._last_backlog_times)
            if node_name in self._last_backlog_times
            else 0
        )
        return min(
            max(backlog_bytes, CAMERA_BUDGET_BYTES * max(camera_count, 1)),
            protocol.MAX_BATCH_BUDGET_BYTES,
        )
