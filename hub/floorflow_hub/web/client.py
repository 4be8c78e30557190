"""The HTTP client with which commands call the hub that is running on a data directory.

Commands import this module, so it must not import the web framework.
"""

import http.client
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from floorflow_common.errors import InputError
from floorflow_common.filesystem import read_advertised_number
from floorflow_common.keys import SECRET_KEY_FILE_NAME

from .auth.credentials import create_link_token, load_web_key

ADDRESSES_FILE_NAME = "web.json"
READ_TIMEOUT_SECONDS = 120  # A change has no timeout, since it might be applied after one.


class ServerAddresses(msgspec.Struct):
    """The content of web.json. The field names are its keys."""

    own_port: int  # On loopback, without TLS.
    url: str | None  # For browsers. None behind a proxy.
    fingerprint: str | None  # Of the TLS certificate.


def is_hub_running(data_directory: Path) -> bool:
    """Return whether a hub has started its web server on `data_directory`."""
    return read_advertised_number(data_directory / SECRET_KEY_FILE_NAME) is not None


def read_server_addresses(data_directory: Path) -> ServerAddresses:
    """Read the running hub's addresses, or raise InputError if no hub is running."""
    if (port := read_advertised_number(data_directory / SECRET_KEY_FILE_NAME)) is None:
        raise InputError(f"no hub is running on {data_directory}; start floorflow-hub serve")
    # On a disk that cannot be written, web.json is missing or is an earlier hub's.
    with suppress(FileNotFoundError, msgspec.DecodeError):
        content = (data_directory / ADDRESSES_FILE_NAME).read_bytes()
        if (addresses := msgspec.json.decode(content, type=ServerAddresses)).own_port == port:
            return addresses
    return ServerAddresses(port, f"http://127.0.0.1:{port}", None)


def build_login_link(data_directory: Path, lifetime_seconds: float) -> str:
    """Build a signed URL that logs in as an admin. Behind a proxy it has no scheme or host."""
    base_url = read_server_addresses(data_directory).url or ""
    token = create_link_token(load_web_key(data_directory), int(time.time() + lifetime_seconds))
    return f"{base_url}/login?key={token}"


def send_request(data_directory: Path, method: str, path: str, body: object = None) -> bytes:
    """Send a request as an admin, with `body` as JSON, and return the response's body.

    An error response is raised as an InputError.
    """
    port = read_server_addresses(data_directory).own_port
    timeout_seconds = READ_TIMEOUT_SECONDS if method == "GET" else None
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout_seconds)) as connection:
        connection.request(
            method,
            path,
            body=None if body is None else msgspec.json.encode(body),
            headers={"Authorization": f"Bearer {load_web_key(data_directory)}"},
        )
        response = connection.getresponse()
        if response.status < http.HTTPStatus.BAD_REQUEST:
            return response.read()
        if response.getheader("content-type") == "application/json":
            raise InputError(msgspec.json.decode(response.read())["error"])
        raise InputError("the hub failed; see its log")


def call_api(data_directory: Path, method: str, path: str, body: object = None) -> Any:
    """Call `path` under /api/v1, and return the decoded response, or None if it is empty."""
    return msgspec.json.decode(
        send_request(data_directory, method, f"/api/v1{path}", body) or b"null"
    )
