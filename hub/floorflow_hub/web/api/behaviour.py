"""The endpoint for learned zones, entrances and routes."""

import msgspec

from floorflow_hub.analytics.behaviour.origin_destination import RouteMetrics, compute_route_metrics
from floorflow_hub.analytics.behaviour.snapshot import describe_learning_progress
from floorflow_hub.core.settings import PlanPosition
from floorflow_hub.outputs.graphics.floor_maps import compute_route_segments, compute_zone_outlines
from floorflow_hub.storage.behaviour import load_inference_model

from .routing import AreaParameter, Context, create_api_router, open_series

MAX_ROUTE_COUNT = 12

router = create_api_router("patterns")


class RouteResponse(msgspec.Struct):
    """A route. Each step is a segment's two ends, and the fraction of journeys that took it."""

    traffic: RouteMetrics
    steps: list[tuple[list[PlanPosition], float]]


class RoutesResponse(msgspec.Struct):
    """An area's learned layout. `learning` says what the model still needs, if anything."""

    learning: str | None
    journeys: int = 0
    zones: list[list[PlanPosition]] = []
    entrances: dict[str, PlanPosition] = {}
    routes: list[RouteResponse] = []


@router.get("/routes", operation_id="get_routes")
def get_routes(context: Context, area_name: AreaParameter = None) -> RoutesResponse:
    """Get an area's learned zones, its entrances and up to 12 of its busiest routes."""
    with open_series(context, area_name) as series:
        endpoints, model, inference_model = load_inference_model(series, context.settings)
    progress = describe_learning_progress(endpoints.journey_count, inference_model)
    if not (model and inference_model):
        return RoutesResponse(progress)
    routes = list(compute_route_metrics(model, inference_model).items())[:MAX_ROUTE_COUNT]
    return RoutesResponse(
        learning=progress,
        journeys=model.journey_count,
        zones=[outline.round(2).tolist() for outline in compute_zone_outlines(model.layout)],
        entrances=dict(
            zip(model.layout.entrance_names, model.layout.entrances.tolist(), strict=False)
        ),
        routes=[
            RouteResponse(
                traffic=metrics
                if context.settings.behaviour.valence
                else msgspec.structs.replace(metrics, label=None),
                steps=[
                    (segment.round(2).tolist(), fraction)
                    for segment, fraction in compute_route_segments(model, route_index)
                ],
            )
            for route_index, metrics in routes
            # `seconds` is withheld for a route with so few journeys that it could identify someone.
            if metrics.seconds is not None
        ],
    )
