"""The identity of lines, zones, queues, areas and cameras across edits of site.toml.

site.toml has no ids, so that any editor can change it. A shape is identified by its geometry and
then by its name, and a camera by its node's key, or by the key that its node `replaces`.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Literal

import msgspec
import numpy as np
import shapely
from msgspec.structs import replace

from .settings import SiteSettings, format_camera_id

EntityType = Literal["line", "zone", "queue", "area", "camera"]
Vertices = tuple[tuple[float, float], ...]

# Two shapes are in the same place if, widened by the margin, their intersection over union is this.
MIN_OVERLAP_FRACTION = 0.5
OVERLAP_MARGIN_METERS = 1.0
MAX_REVERSED_COSINE = -0.5  # A line that has turned by over 120 degrees was drawn in reverse.
MIN_NEARBY_METERS = 2.0  # A line within this distance, or its length, is at the same passage.


class Definition(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entity's settings, besides its name. The field names are JSON keys in floorflow.db."""

    vertices: Vertices = ()  # Empty for a camera and for the whole floor.
    is_swapped: bool = False
    exits: tuple[Vertices, ...] = ()
    target_minutes: float | None = None
    target_share: float | None = None
    key_digest: str = ""  # Of the public key of a camera's node.
    replaced_key_digest: str = ""
    sent_name: str = ""  # A camera's name in its node's messages.
    placement: str = ""  # A camera's index in its node, and its pose settings.

    @property
    def geometry(self) -> Hashable:
        """A value that is equal for two shapes that differ only in the order of their points."""
        return normalize_vertices(self.vertices), frozenset(map(normalize_vertices, self.exits))


class Entity(msgspec.Struct, frozen=True):
    """A line, zone, queue, area or camera. The field names are the columns of `entities`."""

    type: EntityType
    name: str
    definition: Definition
    id: int | None = None  # None until it is stored.
    first_name: str | None = None  # With `id`, it identifies an entity even across databases.
    version: int = 1  # Incremented by each change of geometry.
    removed: bool = False
    inbox_name: str | None = None  # A camera's id in inbox.db.


def normalize_vertices(vertices: Sequence[tuple[float, float]]) -> Vertices:
    """Return `vertices` from the least one, in the direction that sorts first."""
    points = tuple((float(x), float(y)) for x, y in vertices)
    index = points.index(min(points)) if points else 0
    rotated = points[index:] + points[:index]
    return min(rotated, rotated[:1] + rotated[:0:-1])


def iter_entities(settings: SiteSettings) -> Iterator[Entity]:
    """Yield the entities that `settings` defines, without ids."""
    for line in settings.line:
        yield Entity("line", line.name, Definition(line.ends, bool(line.swapped)))
    for zone in settings.zone:
        yield Entity("zone", zone.name, Definition(zone.outline))
    for queue in settings.queue:
        definition = Definition(
            queue.outline,
            exits=(queue.exit, *queue.other_exits),
            target_minutes=queue.target_minutes,
            target_share=queue.target_share,
        )
        yield Entity("queue", queue.name, definition)
    for area_name in settings.area_names:
        yield Entity("area", area_name, Definition(settings.get_area_outline(area_name)))
    for node in settings.node:
        for index, camera in enumerate(node.camera):
            pose = np.array([camera.x, camera.y, camera.heading], float)
            definition = Definition(
                key_digest=_compute_key_digest(node.key),
                replaced_key_digest=_compute_key_digest(node.replaces) if node.replaces else "",
                sent_name=camera.sent_as or camera.name,
                placement=str([index, *pose.tolist()]),
            )
            yield Entity("camera", format_camera_id(node.name, camera.name), definition)


def _compute_key_digest(key: str) -> str:
    """Return a short identifier of a node's public key, which floorflow.db does not store."""
    return hashlib.sha256(key.lower().encode()).hexdigest()[:16]


def match_entities(
    known_entities: Sequence[Entity], settings: SiteSettings
) -> list[tuple[Entity, Entity | None]]:
    """Pair each entity of `settings` with the known entity that it continues, or with None."""
    entities = list(iter_entities(settings))
    matches: dict[Entity, Entity] = {}
    for entity_type in {entity.type for entity in entities}:
        for is_removed, find_pairs in _CAMERA_RULES if entity_type == "camera" else _SHAPE_RULES:
            matched = set(matches.values())
            pairs = find_pairs(
                [new for new in entities if new.type == entity_type and new not in matches],
                [
                    known
                    for known in reversed(known_entities)
                    if (known.type, known.removed) == (entity_type, is_removed)
                    and known not in matched
                ],
            )
            for new, known in pairs:
                if new not in matches and known not in matched:
                    matches[new] = known
                    matched.add(known)
    return [(entity, matches.get(entity)) for entity in entities]


# Takes the unmatched new and known entities, and returns candidate pairs, best first.
type _PairFinder = Callable[[list[Entity], list[Entity]], list[tuple[Entity, Entity]]]


def _pair_by(*key_functions: Callable[[Entity], Hashable]) -> _PairFinder:
    """Return a rule that pairs entities for which each of `key_functions` gives equal values."""

    def find_pairs(entities: list[Entity], known: list[Entity]) -> list[tuple[Entity, Entity]]:
        known_by_key = defaultdict(list)
        for entity in known if entities else ():
            known_by_key[tuple(get_key(entity) for get_key in key_functions)].append(entity)
        return [
            (entity, match)
            for entity in (entities if known else ())
            for match in known_by_key[tuple(get_key(entity) for get_key in key_functions)]
        ]

    return find_pairs


def _require_overlap(find_candidates: _PairFinder) -> _PairFinder:
    """Return a rule that keeps the candidates that are in the same place, by descending overlap."""

    def find_pairs(entities: list[Entity], known: list[Entity]) -> list[tuple[Entity, Entity]]:
        build_footprint = cache(_build_footprint)
        overlaps = {}
        for pair in find_candidates(entities, known):
            first, second = (build_footprint(entity.definition.vertices) for entity in pair)
            if first.intersects(second):
                overlaps[pair] = (first & second).area / (first | second).area
        pairs = [pair for pair, overlap in overlaps.items() if overlap >= MIN_OVERLAP_FRACTION]
        return sorted(pairs, key=lambda pair: -overlaps[pair])

    return find_pairs


def _pair_replacements(cameras: list[Entity], known: list[Entity]) -> list[tuple[Entity, Entity]]:
    """Pair cameras of one name if the known key is replaced, or if version 1 stored none."""
    return [
        (camera, match)
        for camera, match in _pair_by(_get_name)(cameras, known)
        if match.definition.key_digest in ("", camera.definition.replaced_key_digest)
    ]


def _build_footprint(vertices: Vertices) -> shapely.Geometry:
    """Return a line or outline widened by OVERLAP_MARGIN_METERS, or an empty polygon."""
    shape = shapely.LineString(vertices) if len(vertices) == 2 else shapely.Polygon(vertices)
    return shape.buffer(OVERLAP_MARGIN_METERS)


def _get_name(entity: Entity) -> str:
    return entity.name


def _get_vertices(entity: Entity) -> Hashable:
    """Return the normalized vertices, or the name for the whole floor and for unknown vertices."""
    return normalize_vertices(entity.definition.vertices) or entity.name


def _get_key_digest(entity: Entity) -> str:
    return entity.definition.key_digest


def _get_sent_name(entity: Entity) -> str:
    return entity.definition.sent_name


# Each rule is whether it applies to removed entities, and its pair finder. The first match wins.
_SHAPE_RULES: tuple[tuple[bool, _PairFinder], ...] = (
    (False, _pair_by(_get_name, _get_vertices)),  # Unchanged.
    (False, _pair_by(_get_vertices)),  # Renamed.
    (False, _require_overlap(_pair_by(_get_name))),  # Adjusted.
    (False, _require_overlap(_pair_by())),  # Renamed and adjusted.
    (False, _pair_by(_get_name)),  # Moved.
    (True, _require_overlap(_pair_by(_get_name))),  # Removed and drawn again.
    (True, _pair_by(_get_vertices)),  # Removed and added under another name.
)
_CAMERA_RULES: tuple[tuple[bool, _PairFinder], ...] = (
    (False, _pair_by(_get_key_digest, _get_sent_name)),  # Unchanged, or renamed with `sent_as`.
    (False, _pair_by(_get_key_digest, lambda camera: camera.name.partition("/")[2])),
    (False, _pair_by(_get_key_digest, lambda camera: camera.definition.placement)),  # Renamed.
    (False, _pair_replacements),
    (True, _pair_by(_get_key_digest, _get_sent_name)),  # Its node was removed and added again.
)


def is_reversed(known_ends: Vertices, ends: Vertices) -> bool:
    """Return whether a line with `ends` is the line with `known_ends`, drawn from its other end."""
    if not known_ends:
        return False
    lengths = math.dist(*known_ends), math.dist(*ends)
    dot_product = np.subtract(known_ends[1], known_ends[0]) @ np.subtract(ends[1], ends[0])
    distance = shapely.LineString(known_ends).distance(shapely.LineString(ends))
    return bool(
        dot_product < MAX_REVERSED_COSINE * math.prod(lengths)
        and distance <= max(MIN_NEARBY_METERS, *lengths)
    )


def complete_settings(known_entities: Sequence[Entity], settings: SiteSettings) -> SiteSettings:
    """Return `settings` with what an edit must not change, or the same object if it has all that.

    A line that was redrawn from its other end gets its `ends` in the earlier order. A renamed
    camera gets `sent_as`, since its node still sends the earlier name.
    """
    definitions = {
        (entity.type, entity.name): known.definition if known else Definition()
        for entity, known in match_entities(known_entities, settings)
    }
    lines = tuple(
        replace(line, ends=line.ends[::-1])
        if is_reversed(definitions["line", line.name].vertices, line.ends)
        else line
        for line in settings.line
    )
    nodes = []
    for node in settings.node:
        cameras = []
        for camera in node.camera:
            sent_name = definitions["camera", format_camera_id(node.name, camera.name)].sent_name
            is_missing = not camera.sent_as and sent_name not in ("", *node.cameras_by_sent_name)
            cameras.append(replace(camera, sent_as=sent_name) if is_missing else camera)
        nodes.append(replace(node, camera=tuple(cameras)))
    if (lines, tuple(nodes)) == (settings.line, settings.node):
        return settings
    return replace(settings, line=lines, node=tuple(nodes))
