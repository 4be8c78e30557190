"""Operating system interfaces: systemd notifications and the clock's synchronization status."""

import ctypes
import os
import re
import socket
from contextlib import suppress

_TIME_ERROR = 5  # adjtimex(2) returns this while the clock is unsynchronized.
_LIBC = ctypes.CDLL(None)


class SystemdNotifier:
    """Sends sd_notify(3) readiness and watchdog messages, if NOTIFY_SOCKET is set."""

    def __init__(self) -> None:
        # The variables are removed so that no child process can notify on the service's behalf.
        self._address = re.sub("^@", "\0", os.environ.pop("NOTIFY_SOCKET", ""))
        self._interval_seconds = min(int(os.environ.pop("WATCHDOG_USEC", "60000000")) / 4e6, 5)
        self._next_send_time: float | None = None

    def send_heartbeat(self, now: float) -> None:
        """Notify systemd if a quarter of the watchdog timeout, or 5 s, has passed since last time.

        Call it from the main loop itself, after each iteration's work. `now` is monotonic.
        """
        if self._address and (self._next_send_time is None or now >= self._next_send_time):
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(b"READY=1\nWATCHDOG=1", socket.MSG_DONTWAIT, self._address)
                self._next_send_time = now + self._interval_seconds


def is_clock_synchronized() -> bool:
    """Return whether the kernel reports that the system clock is synchronized."""
    return 0 <= _LIBC.adjtimex(ctypes.create_string_buffer(512)) < _TIME_ERROR


def trim_heap() -> None:
    """Return the heap's free pages to the kernel. Only glibc can; elsewhere this does nothing."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
