"""Floor graphics: shapes of learned zones and routes, occupancy PNGs and the plan image."""

import base64
import io

import numpy as np
import shapely
from PIL import Image, ImageOps

from floorflow_common.array_types import Float32Array, Float64Array
from floorflow_common.errors import InputError
from floorflow_hub.analytics.behaviour import som
from floorflow_hub.analytics.behaviour.layout import ZoneLayout
from floorflow_hub.analytics.behaviour.model import BehaviourModel
from floorflow_hub.core.grid import GridMap
from floorflow_hub.storage.floor_plan import PlanImage

COLOR_RAMP = ["#ffffff", "#cfe8e4", "#6bb8c4", "#2c6fae", "#312a78", "#140b34"]
UNOBSERVED_COLOR = "#c9cdd4"
# Palette indices 0 to 254 follow COLOR_RAMP, and 255 is UNOBSERVED_COLOR.
PALETTE_ALPHAS = bytes([*(min(3 * i, 215) for i in range(255)), 150])
MIN_SEGMENT_FRACTION = 0.02  # Of a route's journeys. Rarer segments are not drawn.

MAX_UPLOAD_BYTES = 20 << 20
MAX_UPLOAD_PIXELS = 40_000_000
MAX_PLAN_SIDE_PIXELS = 3072


def compute_zone_outlines(layout: ZoneLayout) -> list[Float64Array]:
    """Return each learned zone's Voronoi cell, shape (vertex_count, 2), in plan coordinates.

    The outer cells are unbounded, so every cell is clipped to a circle whose radius is the mean
    distance to three neighbouring zones.
    """
    # The offsets separate coincident zones, which a Voronoi diagram does not allow.
    centers = layout.zones + 1e-6 * som.build_lattice(1, len(layout.zones))
    cells = shapely.voronoi_polygons(shapely.multipoints(centers), ordered=True).geoms
    distances = np.linalg.norm(centers[layout.neighbors[:, :3]] - centers[:, None], axis=-1)
    circles = shapely.buffer(shapely.points(centers), distances.mean(axis=1).clip(0.1), quad_segs=3)
    return [shapely.get_coordinates(cell) for cell in shapely.intersection(list(cells), circles)]


def compute_route_segments(
    model: BehaviourModel, route_index: int
) -> list[tuple[Float64Array, float]]:
    """Return each zone transition's endpoints, shape (2, 2), and its fraction of the journeys."""
    layout = model.layout
    fractions = (
        model.statistics.route_transitions[0, :, :-1, route_index]
        / model.statistics.journey_counts[route_index]
    )
    return [
        (layout.zones[[zone, layout.neighbors[zone, slot]]], round(float(fractions[zone, slot]), 2))
        for zone, slot in np.argwhere(fractions > MIN_SEGMENT_FRACTION).tolist()
    ]


def _build_palette() -> bytes:
    """Return 256 RGB triples: COLOR_RAMP interpolated to 255 colours, then UNOBSERVED_COLOR."""
    stops = np.array([list(bytes.fromhex(color[1:])) for color in COLOR_RAMP])
    ramp = bytes(
        np.column_stack(
            [
                np.interp(np.arange(255), np.linspace(0, 254, len(COLOR_RAMP)), channel)
                for channel in stops.T
            ]
        )
        .astype(np.uint8)
        .tobytes()
    )
    return ramp + bytes.fromhex(UNOBSERVED_COLOR[1:])


def compute_color_limit(values: Float32Array) -> float:
    """Return the occupancy to draw darkest: the 99th percentile of the positive values.

    With the maximum, one stationary person would make all walking paths too faint to see.
    """
    positive_values = values[values > 0]
    return float(np.quantile(positive_values, 0.99)) if len(positive_values) else 1.0


def render_png_uri(grid_map: GridMap, color_limit: float, *, is_transparent: bool = False) -> str:
    """Render a map as a PNG data URI, on a square-root colour scale up to `color_limit`.

    `is_transparent` adds alpha, for an overlay on the floor plan.
    """
    values = grid_map.image[::-1]  # The plan's y axis points up.
    palette_indices = np.where(
        np.isnan(values), 255, 254 * np.sqrt(np.nan_to_num(values / color_limit).clip(0, 1))
    )
    image = Image.fromarray(palette_indices.astype(np.uint8))
    image.putpalette(_build_palette())
    buffer = io.BytesIO()
    image.save(buffer, "PNG", transparency=PALETTE_ALPHAS if is_transparent else None)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def reencode_image(upload: bytes) -> PlanImage:
    """Convert an uploaded plan to WebP on a white background, at most MAX_PLAN_SIDE_PIXELS a side.

    Only the pixels are kept, so no other content of the upload is ever served.
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(upload), formats=["PNG", "JPEG", "WEBP"])
        if image.width * image.height > MAX_UPLOAD_PIXELS:
            raise Image.DecompressionBombError
        if image.mode.startswith("I"):  # `convert` would clip 16-bit greyscale to white.
            image = image.point(lambda value: value / 256)
        image = ImageOps.exif_transpose(image).convert("RGBA")
    except Image.DecompressionBombError:
        raise InputError(
            f"the plan has over {MAX_UPLOAD_PIXELS:,} pixels; make it smaller"
        ) from None
    except OSError, ValueError, SyntaxError:
        raise InputError(
            "the plan is not a whole PNG, JPEG or WebP image; save it as one"
        ) from None
    image.thumbnail((MAX_PLAN_SIDE_PIXELS, MAX_PLAN_SIDE_PIXELS))
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(image, mask=image)
    buffer = io.BytesIO()
    canvas.save(buffer, "WEBP", quality=90, method=1)
    return PlanImage(buffer.getvalue(), *canvas.size)
