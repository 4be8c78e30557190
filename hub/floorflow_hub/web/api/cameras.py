"""Endpoints that enroll nodes, and aim, place and calibrate cameras."""

from functools import lru_cache
from typing import Annotated

import msgspec
import shapely
from fastapi import Query

from floorflow_common import protocol
from floorflow_common.settings_file import DeviceName
from floorflow_hub.analytics.calibration.pose_graph import CalibrationResult
from floorflow_hub.core.geometry import Pose, compute_visible_region
from floorflow_hub.core.settings import PlanPosition, SiteCameraSettings
from floorflow_hub.inputs.nodes.enrollment import Invitation
from floorflow_hub.service.calibration_job import CalibrationJobStatus
from floorflow_hub.storage.calibrations import load_latest_calibration

from .routing import Context, JsonBody, RequestStruct, create_api_router
from .settings_routes import add_delete_route, get_entry_by_name, replace_entry

router = create_api_router("cameras")


class CameraResponse(msgspec.Struct):
    """A camera, named NODE/CAMERA.

    `pose` is its x, y and heading, from the settings or a calibration. `outline` has the rings
    around its last visible region, in its own floor frame.
    """

    name: str
    settings: SiteCameraSettings
    pose: tuple[float, float, float] | None
    outline: list[list[PlanPosition]]


class InvitationRequest(RequestStruct, frozen=True):
    """A node to enroll within `minutes`.

    With `replaces`, it takes over the camera poses and history of the node that has this name.
    """

    node: DeviceName
    replaces: bool = False
    minutes: Annotated[int, msgspec.Meta(ge=0, le=10080)] = 15


class AimingRequest(RequestStruct, frozen=True):
    """A camera, as NODE/CAMERA, and whether its aiming mode is on."""

    camera: str
    on: bool


class CalibrationRequest(RequestStruct, frozen=True):
    """The duration of a calibration recording."""

    seconds: Annotated[int, msgspec.Meta(ge=0, le=1800)]


class CalibrationResponse(msgspec.Struct):
    """The status of the latest calibration job, and the calibration in use with its time."""

    run: CalibrationJobStatus
    time: float | None = None
    in_use: CalibrationResult | None = None


@lru_cache(2048)
def _compute_outline(packed_mask: bytes) -> list[list[PlanPosition]]:
    """Compute the simplified rings around a visibility mask, in the camera's floor frame."""
    region = compute_visible_region(protocol.unpack_visibility_mask(packed_mask), Pose(0, 0, 90))
    rings = shapely.get_rings(shapely.get_parts(region.simplify(0.7 * protocol.VIEW_CELL_METERS)))
    return [shapely.get_coordinates(ring).round(2).tolist() for ring in rings]


@router.get("/cameras", operation_id="list_cameras")
def list_cameras(context: Context) -> list[CameraResponse]:
    """List the cameras, with their poses and visible regions."""
    poses, visibility_masks = context.controller.get_camera_views()
    return [
        CameraResponse(
            name,
            camera_settings,
            poses.get(name),
            _compute_outline(visibility_masks.get(name, protocol.EMPTY_VISIBILITY_MASK)),
        )
        for name, camera_settings in context.settings.cameras.items()
    ]


@router.post("/setup/invitation", operation_id="invite_node")
def invite_node(context: Context, body: JsonBody[InvitationRequest]) -> Invitation:
    """Create a single-use code for `floorflow-edge enroll`."""
    return context.controller.invite_node(
        body.node, 60 * body.minutes, is_replacement=body.replaces
    )


add_delete_route(router, "node")


@router.put("/setup/camera", operation_id="place_camera")
def place_camera(
    context: Context,
    node_name: Annotated[str, Query(alias="node")],
    body: JsonBody[SiteCameraSettings],
) -> None:
    """Replace a camera's position and heading. Calibration estimates whatever is omitted."""
    context.controller.update_settings(
        lambda document: replace_entry(
            get_entry_by_name(document, "node", node_name), "camera", body.name, body
        )
    )


@router.put("/setup/aiming", operation_id="aim_camera")
def set_aiming_mode(context: Context, body: JsonBody[AimingRequest]) -> None:
    """Turn a camera's aiming mode on, for up to ten minutes, or off.

    In this mode it counts nothing, and its outline is updated as it is turned.
    """
    context.controller.set_aiming_mode(body.camera, is_enabled=body.on)


@router.get("/calibration", operation_id="get_calibration")
def get_calibration(context: Context) -> CalibrationResponse:
    """Get the status of the calibration job, and the calibration in use."""
    job_status = context.controller.calibration_job.status
    with context.open_database() as database:
        return CalibrationResponse(job_status, *(load_latest_calibration(database) or ()))


@router.post("/calibration", operation_id="start_calibration")
def start_calibration(context: Context, body: JsonBody[CalibrationRequest]) -> None:
    """Start a calibration job, and return at once. Poll GET /calibration for its status."""
    context.controller.calibration_job.start_calibration(body.seconds)


@router.delete("/calibration", operation_id="call_off_calibration")
def cancel_calibration(context: Context) -> None:
    """Cancel the calibration job."""
    context.controller.calibration_job.cancel_calibration()
