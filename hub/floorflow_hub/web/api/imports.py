"""The endpoint with which `floorflow-hub import` merges history into a running hub."""

from typing import Annotated

import msgspec
from fastapi import HTTPException

from floorflow_common.filesystem import STAGING_PREFIX
from floorflow_hub.core.audit_details import COMMAND_OPERATION_IDS
from floorflow_hub.core.timestamps import MAX_TIMESTAMP_SECONDS, MIN_TIMESTAMP_SECONDS
from floorflow_hub.storage.database import DATABASE_FILE_NAME
from floorflow_hub.storage.merge import MergeSummary

from .routing import Context, JsonBody, RequestStruct, create_api_router

router = create_api_router("imports")
Timestamp = Annotated[int, msgspec.Meta(ge=MIN_TIMESTAMP_SECONDS, le=MAX_TIMESTAMP_SECONDS)]


class ImportRequest(RequestStruct, frozen=True):
    """A staging directory within the hub's data directory, and the time range to merge from it."""

    directory_name: Annotated[str, msgspec.Meta(max_length=64)] = msgspec.field(name="folder")
    start: Timestamp
    end: Timestamp


@router.post("/imports", operation_id=COMMAND_OPERATION_IDS["/imports"])
def import_history(context: Context, body: JsonBody[ImportRequest]) -> MergeSummary:
    """Merge the periods that `floorflow-hub import` has staged in the hub's data directory."""
    # Only an existing staging directory is selected, so the request cannot name any other path.
    for path in context.controller.data_directory.glob(f"{STAGING_PREFIX}*/{DATABASE_FILE_NAME}"):
        if path.parent.name == body.directory_name:
            return context.controller.import_history(path.parent, body.start, body.end)
    raise HTTPException(404, "no such import is waiting; run floorflow-hub import again")
