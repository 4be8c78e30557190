"""Storage of the floor plan image, with its position and scale."""

import hashlib
from typing import Annotated

import msgspec
from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_hub.core.settings import CoordinateMeters

DEFAULT_WIDTH_METERS = 30.0  # Until the operator sets the scale.


class PlanFrame(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The image's lower left corner in plan coordinates, and its width, in metres."""

    left: CoordinateMeters
    bottom: CoordinateMeters
    width: Annotated[float, msgspec.Meta(ge=0.5, le=10_000)]


class PlanMetadata(PlanFrame, frozen=True):
    """The image's position and width in metres, its size in pixels, and a hash of its content."""

    columns: int
    rows: int
    digest: str


class PlanImage(msgspec.Struct, frozen=True):
    """A WebP image, and its size in pixels."""

    image: bytes
    columns: int
    rows: int


def save_plan_image(database: Database, plan: PlanImage) -> None:
    """Replace the image, keeping the previous image's frame."""
    frame = load_plan_metadata(database) or PlanFrame(0, 0, DEFAULT_WIDTH_METERS)
    database.table("plan").insert(
        {
            "id": 1,
            **_get_frame_columns(frame),
            "columns": plan.columns,
            "rows": plan.rows,
            "digest": hashlib.sha256(plan.image).hexdigest()[:16],
            "image": plan.image,
        },
        replace=True,
    )


def _get_frame_columns(frame: PlanFrame) -> dict[str, float]:
    """Return the columns of the `plan` table that store `frame`."""
    return {"left": frame.left, "bottom": frame.bottom, "width": frame.width}


def update_plan_frame(database: Database, frame: PlanFrame) -> None:
    """Move and scale the stored image. Raises InputError if there is none."""
    if not load_plan_metadata(database):
        raise InputError("there is no plan to scale; upload one first")
    database.table("plan").update(1, _get_frame_columns(frame))


def load_plan_metadata(database: Database) -> PlanMetadata | None:
    """Return the stored image's metadata, or None if no plan has been uploaded."""
    rows = database.execute("SELECT [left], bottom, width, columns, [rows], digest FROM plan")
    return next((PlanMetadata(*row) for row in rows), None)


def load_plan_image(database: Database) -> bytes | None:
    """Return the WebP image, or None if no plan has been uploaded."""
    return next((image for (image,) in database.execute("SELECT image FROM plan")), None)
