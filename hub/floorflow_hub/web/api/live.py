"""Endpoints for live metrics, live positions, alerts and the hub's status."""

from typing import Any, cast

import msgspec

from floorflow_hub.analytics.behaviour.snapshot import ZoneForecast
from floorflow_hub.outputs.status import HubStatus
from floorflow_hub.pipeline.snapshot import LiveSnapshot
from floorflow_hub.storage.alerts import Alert
from floorflow_hub.storage.queries.alert_log import load_alert_page
from floorflow_hub.web.context import RequestContext

from .routing import (
    MAX_ROW_ID,
    BeforeIdParameter,
    Context,
    LimitParameter,
    build_policy,
    create_api_router,
)

router = create_api_router("now")


class SnapshotResponse(LiveSnapshot, kw_only=True):
    """The live metrics and the open alerts. A metric that is unknown is null, never stale."""

    hub_time: float
    alerts: list[Alert]


class PositionsResponse(msgspec.Struct):
    """The live positions, and the forecasts for the learned zones of each area."""

    time: float | None
    points: list[tuple[float, float]] | None
    zones: dict[str, list[ZoneForecast] | None]


def get_visible_snapshot(context: RequestContext) -> tuple[LiveSnapshot, list[Alert]]:
    """Return the live metrics as the caller may see them, and the open alerts."""
    snapshot, alerts = context.controller.get_snapshot()
    has_points = context.principal.points
    crowds = {
        name: crowd.withhold_positions(shows_small_samples=has_points)
        for name, crowd in snapshot.crowds.items()
    }
    snapshot = msgspec.structs.replace(snapshot, crowds=crowds)
    return snapshot if has_points else snapshot.round_short_queue_waits(), alerts


@router.get("/now", operation_id="get_now")
def get_snapshot(context: Context) -> SnapshotResponse:
    """Get the live metrics, which are provisional, and the open alerts."""
    snapshot, alerts = get_visible_snapshot(context)
    return SnapshotResponse(
        **msgspec.structs.asdict(snapshot),
        hub_time=context.clock.get_utc_time(),
        alerts=alerts,
    )


@router.get("/points", operation_id="get_points", openapi_extra=build_policy("points"))
def get_positions(context: Context) -> PositionsResponse:
    """Get everyone's position on the plan, without ids, and the forecast for each learned zone."""
    snapshot, positions = context.controller.get_positions()
    return PositionsResponse(
        time=snapshot.time,
        points=cast("Any", positions),  # Encoded already.
        zones={name: crowd.zones for name, crowd in snapshot.crowds.items()},
    )


@router.get("/alerts", operation_id="list_alerts")
def list_alerts(
    context: Context, before_id: BeforeIdParameter = MAX_ROW_ID, limit: LimitParameter = 100
) -> list[Alert]:
    """List alerts, newest first. The `end` of an open alert is null."""
    with context.open_database() as database:
        return load_alert_page(database, before_id, limit, context.controller.get_snapshot()[1])


@router.get("/health", operation_id="get_health")
def get_status(context: Context) -> HubStatus:
    """Get the status of the cameras, the disk, the analysis, backups and feeds."""
    return context.controller.get_status()
