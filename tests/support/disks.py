"""Disks that cannot be written."""

import resource
from contextlib import contextmanager


@contextmanager
def fail_file_writes():
    """Make every write of this process to a file fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
