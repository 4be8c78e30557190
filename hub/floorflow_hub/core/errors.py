"""Errors for requests that the hub is temporarily unable to serve."""

import sqlite3

from floorflow_common.errors import InputError


class ServiceUnavailableError(InputError):
    """The request was valid, and may be retried."""


def make_write_error(error: sqlite3.OperationalError) -> ServiceUnavailableError:
    """Convert a failed database write to the error that the client receives."""
    return ServiceUnavailableError(f"the hub cannot write ({error}); check its disk")
