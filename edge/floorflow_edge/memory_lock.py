"""Memory locking, which keeps depth frames from being swapped to disk."""

import ctypes
import os
import resource
from pathlib import Path

_MLOCKALL_FLAGS = 1 | 2 | 4  # MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT: lock pages on first access.
_CAP_IPC_LOCK = 1 << 14


def can_lock_memory() -> bool:
    """Return whether locked memory is unlimited. Under a limit, later allocations would fail."""
    is_unlimited = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    # The capability has no effect outside the initial user namespace.
    is_host_user = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    return is_unlimited or (is_host_user and bool(int(status["CapEff"], 16) & _CAP_IPC_LOCK))


def lock_memory() -> None:
    """Lock this process's current and future pages, if `can_lock_memory` allows it."""
    if can_lock_memory() and ctypes.CDLL(None, use_errno=True).mlockall(_MLOCKALL_FLAGS):
        raise OSError(ctypes.get_errno(), f"mlockall: {os.strerror(ctypes.get_errno())}")


def unlock_memory() -> None:
    """Unlock all of this process's pages."""
    ctypes.CDLL(None).munlockall()


def has_disk_swap(swaps_text: str) -> bool:
    """Return whether the text of /proc/swaps lists swap other than zram, which a Jetson uses."""
    return any(not line.startswith("/dev/zram") for line in swaps_text.splitlines()[1:])


def describe_swap_risk() -> str | None:
    """Return an error message if depth frames could be swapped to disk, or else None."""
    if can_lock_memory() or not has_disk_swap(Path("/proc/swaps").read_text()):
        return None
    return (
        "depth frames could be swapped to disk; turn swap off, or let the node lock its "
        "memory (ulimit -l unlimited, or LimitMEMLOCK=infinity)"
    )
