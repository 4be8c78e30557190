"""Routes a command's requests to the running hub, its databases' only writer, or else offline.

The offline modules are imported lazily, since they take far longer to load than a request takes.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from floorflow_hub.web import client

if TYPE_CHECKING:
    from sqlite_utils import Database

type RequestBody = Mapping[str, Any]
type OfflineHandler = Callable[[Database, RequestBody], object]


def submit_requests(
    data_directory: Path,
    path: str,
    bodies: Iterable[RequestBody],
    handle_offline: OfflineHandler | None = None,
) -> list[Any]:
    """POST each body to the API's `path`, and return the responses as built-in types.

    If no hub is running, `handle_offline` does what that route does; it is None for a route that
    only audits. Either way, a hub's audit log gets the same entry for each request.
    """
    if client.is_hub_running(data_directory):
        return [client.call_api(data_directory, "POST", path, body) for body in bodies]
    from .offline_requests import apply_requests

    return msgspec.to_builtins(apply_requests(data_directory, path, bodies, handle_offline))


def submit_edit(data_directory: Path, edit_type: str, **fields: object) -> None:
    """Submit the `EditRequest` that has the tag `edit_type` and these fields."""
    submit_requests(data_directory, "/edits", [{"type": edit_type, **fields}], _apply_offline_edit)


def _apply_offline_edit(database: Database, body: RequestBody) -> None:
    """Validate `body` as an `EditRequest`, and apply it with the database's stored settings."""
    from floorflow_hub.storage.edits import apply_edit, parse_edit
    from floorflow_hub.storage.stored_settings import load_stored_settings

    apply_edit(database, load_stored_settings(database)[0], parse_edit(msgspec.json.encode(body)))
