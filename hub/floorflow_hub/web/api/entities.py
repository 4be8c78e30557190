"""Endpoints that list the lines, zones, queues, areas and cameras, and rename them."""

from typing import Any, Literal

import msgspec
from fastapi import APIRouter

from floorflow_common import settings_file
from floorflow_common.errors import InputError
from floorflow_common.settings_file import DisplayName
from floorflow_hub.core.entities import EntityType
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage.entities import load_entities
from floorflow_hub.storage.queries.definitions import TableName
from floorflow_hub.storage.queries.metric_table import has_stored_rows

from .routing import Context, JsonBody, RequestStruct
from .settings_routes import get_entry_by_name

TABLE_BY_ENTITY_TYPE: dict[EntityType, TableName] = {
    "line": "counts",
    "zone": "zones",
    "queue": "queues",
    "area": "areas",
}


class EntityResponse(msgspec.Struct):
    """A line, zone, queue, area or camera. Its `id` survives renaming and redrawing.

    `version` counts its geometries. Only a queue has a target.
    """

    id: int | None
    type: EntityType
    name: str
    removed: bool
    version: int
    target_minutes: float | None
    target_share: float | None


class NameChangeRequest(RequestStruct, frozen=True):
    """A new name. For a camera, `name` is NODE/CAMERA, and `new_name` replaces CAMERA."""

    type: Literal["line", "zone", "queue", "area", "mask", "node", "camera"]
    name: str
    new_name: DisplayName


def add_entity_routes(router: APIRouter) -> None:
    """Add GET /entities and PUT /setup/name to `router`."""
    router.get("/entities", operation_id="list_entities")(list_entities)
    router.put("/setup/name", operation_id="rename_entry")(rename_entry)


def list_entities(context: Context) -> list[EntityResponse]:
    """List the lines, zones, queues, areas and cameras, and the removed shapes that have history.

    A removed shape's history is read by its name. If another shape takes that name, the removed
    one becomes `NAME (removed)`.
    """
    with context.open_database() as database:
        return [
            EntityResponse(
                entity.id,
                entity.type,
                entity.name,
                entity.removed,
                entity.version,
                entity.definition.target_minutes,
                entity.definition.target_share,
            )
            for entity in load_entities(database)
            if not entity.removed
            or (
                entity.type in TABLE_BY_ENTITY_TYPE
                and has_stored_rows(database, TABLE_BY_ENTITY_TYPE[entity.type], entity.name)
            )
        ]


def rename_entry(context: Context, body: JsonBody[NameChangeRequest]) -> None:
    """Rename a shape, node or camera. Its history, alerts, tallies and calibration follow it."""
    rename = _rename_camera if body.type == "camera" else _rename_top_level_entry
    context.controller.update_settings(lambda document: rename(document, body))


def _rename_top_level_entry(document: dict[str, Any], request: NameChangeRequest) -> None:
    """Rename an entry of `document`, and change the alert rules that are about it."""
    settings = settings_file.parse_settings(document, SiteSettings, "setting")
    get_entry_by_name(document, request.type, request.name)["name"] = request.new_name
    for rule, entry in zip(settings.alert, document.get("alert", ()), strict=True):
        if (settings.get_alert_region_type(rule), rule.place) == (request.type, request.name):
            entry["place"] = request.new_name


def _rename_camera(document: dict[str, Any], request: NameChangeRequest) -> None:
    """Rename a camera, and record the name that its node still sends."""
    node_name, separator, camera_name = request.name.partition("/")
    if not separator:
        raise InputError(f"camera {request.name[:80]!r} has no node; give `name` as NODE/CAMERA")
    camera = get_entry_by_name(
        get_entry_by_name(document, "node", node_name), "camera", camera_name
    )
    sent_name = camera.get("sent_as", camera_name)
    camera["name"] = request.new_name
    camera["sent_as"] = sent_name
