"""Endpoints for the site's name, its floor plan, and the regions and lines drawn on the plan."""

import threading
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from fastapi import Body, HTTPException, Response

from floorflow_hub.core.settings import AlertRule, CountingLine, QueueRegion, Region
from floorflow_hub.outputs.graphics.floor_maps import MAX_UPLOAD_BYTES, reencode_image
from floorflow_hub.storage import floor_plan
from floorflow_hub.storage.queries.metric_table import load_stored_time_range

from . import entities
from .routing import (
    BINARY_CONTENT,
    Context,
    JsonBody,
    RequestStruct,
    build_policy,
    create_api_router,
)
from .settings_routes import add_entry_routes

_IMAGE_DECODE_LOCK = threading.Lock()  # Decoding one image may take hundreds of MB.

router = create_api_router("floor")


class SiteResponse(msgspec.Struct):
    """The site's settings and plan.

    `valence_purpose` is null while valence is disabled. `stored` is the time range from the start
    of the first stored period to the end of the last.
    """

    name: str
    timezone: str
    period: int
    valence_purpose: str | None
    area_names: list[str]
    area: tuple[Region, ...]
    zone: tuple[Region, ...]
    line: tuple[CountingLine, ...]
    queue: tuple[QueueRegion, ...]
    mask: tuple[Region, ...]
    alert: tuple[AlertRule, ...]
    plan: floor_plan.PlanMetadata | None
    stored: tuple[int, int] | None


class SiteUpdateRequest(RequestStruct, frozen=True):
    """The site's name and its IANA time zone."""

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
    timezone: Annotated[str, msgspec.Meta(max_length=64, examples=["Europe/Lisbon"])]


@router.get("/site", operation_id="get_site")
def get_site(context: Context) -> SiteResponse:
    """Get the settings that are needed to interpret the metrics."""
    settings = context.settings
    with context.open_database() as database:
        return SiteResponse(
            name=settings.name,
            timezone=settings.timezone,
            period=settings.period,
            valence_purpose=settings.behaviour.purpose if settings.behaviour.valence else None,
            area_names=settings.area_names,
            area=settings.area,
            zone=settings.zone,
            line=settings.line,
            queue=_include_defaults(settings.queue),
            mask=settings.mask,
            alert=_include_defaults(settings.alert),
            plan=floor_plan.load_plan_metadata(database),
            stored=load_stored_time_range(database),
        )


def _include_defaults(entries: Iterable[msgspec.Struct]) -> Any:
    """Convert settings structs to dictionaries, since encoding the structs omits defaults."""
    return [
        dict(zip(entry.__struct_encode_fields__, msgspec.structs.astuple(entry), strict=True))
        for entry in entries
    ]


@router.put("/setup/site", operation_id="name_site")
def update_site(context: Context, body: JsonBody[SiteUpdateRequest]) -> None:
    """Set the site's name and time zone."""
    context.controller.update_settings(lambda document: document.update(msgspec.to_builtins(body)))


@router.get(
    "/plan",
    operation_id="get_plan",
    response_class=Response,
    responses={200: {"content": {"image/webp": BINARY_CONTENT}}},
)
def get_plan_image(context: Context) -> Response:
    """Get the image of the floor plan. GET /site has its position and scale."""
    with context.open_database() as database:
        if not (image := floor_plan.load_plan_image(database)):
            raise HTTPException(404, "no plan has been uploaded")
    return Response(image, media_type="image/webp")


@router.put(
    "/plan",
    operation_id="upload_plan",
    openapi_extra=build_policy(max_body_bytes=MAX_UPLOAD_BYTES)
    # The body is required. Its default only gives an empty one the error of an invalid image.
    | {"requestBody": {"required": True}},
)
def upload_plan_image(
    context: Context,
    body: Annotated[bytes, Body(media_type="application/octet-stream", default_factory=bytes)],
) -> None:
    """Upload a floor plan: a PNG, JPEG or WebP image of up to 20 MB and 40 million pixels.

    It keeps the position and width of the previous image.
    """
    with _IMAGE_DECODE_LOCK:
        image = reencode_image(body)
    context.controller.write_database(lambda database: floor_plan.save_plan_image(database, image))


@router.put("/plan/frame", operation_id="scale_plan")
def update_plan_frame(context: Context, body: JsonBody[floor_plan.PlanFrame]) -> None:
    """Move and scale the plan's image. Regions, lines and cameras keep their coordinates."""
    context.controller.write_database(lambda database: floor_plan.update_plan_frame(database, body))


for table_name in ("area", "zone", "mask"):
    add_entry_routes(router, table_name, Region)
add_entry_routes(router, "line", CountingLine)
add_entry_routes(router, "queue", QueueRegion)
entities.add_entity_routes(router)
