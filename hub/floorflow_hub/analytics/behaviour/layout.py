"""An area's learned zones, from its occupancy, and its entrances, from its journeys' endpoints."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import scipy

from floorflow_common.array_types import AnyArray, Float64Array, Int64Array
from floorflow_hub.core.detections import Detections
from floorflow_hub.core.grid import GridMap
from floorflow_hub.core.masks import ExclusionMasks
from floorflow_hub.core.settings import Region

from . import som
from .zone_sequences import ORIGIN_COLUMNS, POSITION_COLUMNS, ZoneSequenceEncoder, select_journeys

ENDPOINT_CELL_METERS = 1.0
MAX_ENDPOINT_CELL_COUNT = 1500
# The zones that may follow a zone. A transition to any other is treated as a gap in the track.
MAX_NEIGHBOR_COUNT = 12
MAX_ENTRANCE_COUNT = 12
MIN_ENTRANCE_RADIUS_METERS = 2.0
ENTRANCE_RADIUS_FRACTION = 0.07  # Of the diagonal of the zone centers' bounding box.
ENTRANCE_CATCHMENT_RADII = 1.5  # A position within this many radii belongs to the entrance.
MIN_ENTRANCE_ENDPOINT_COUNT = 5
MIN_ENTRANCE_ENDPOINT_FRACTION = 0.015
# A new layout is better if it divides the quantization error by this ratio, or if it assigns
# this additional fraction of the endpoints to an entrance.
MIN_QUANTIZATION_ERROR_RATIO = 1.15
MIN_ASSIGNED_FRACTION_GAIN = 0.1


class EndpointHistogram:
    """Counts of journey origins and destinations on a grid.

    It does not depend on zones, so it is collected before the first layout and kept across refits.
    """

    def __init__(self, cell_counts: AnyArray | None = None) -> None:
        rows = [] if cell_counts is None else cell_counts.astype(np.int64).tolist()
        self._counts = Counter({(column, row): count for column, row, count in rows})
        self._encoder = ZoneSequenceEncoder(np.zeros((1, 2)))

    def process_detections(
        self, detections: Detections, watermark: float, queues: Sequence[Region] = ()
    ) -> None:
        """Track `detections` and count their endpoints. Use it while no layout exists."""
        is_in_queue = ~ExclusionMasks(queues).is_unmasked(detections.positions)
        snapshots = self._encoder.process_detections(detections, is_in_queue, watermark)
        self.add_ended_tracks(snapshots.final_states)

    def add_ended_tracks(self, final_states: Float64Array) -> None:
        """Count the origin and the destination of each track that is a journey."""
        journeys = select_journeys(final_states)
        endpoints = np.vstack([journeys[:, ORIGIN_COLUMNS], journeys[:, POSITION_COLUMNS]])
        self._counts.update(
            map(tuple, np.floor(endpoints / ENDPOINT_CELL_METERS).astype(np.int64).tolist())
        )

    @property
    def journey_count(self) -> int:
        return self._counts.total() // 2

    @property
    def cell_counts(self) -> AnyArray:
        """Rows of (column, row, count), as int64 unless there are none.

        They are sorted because insertion order could link an origin to its destination.
        """
        return np.reshape(sorted((*cell, count) for cell, count in self._counts.items()), (-1, 3))

    def find_top_cells(self) -> tuple[Float64Array, Float64Array]:
        """Return the centers, shape (n, 2), and the counts of the cells with the highest counts."""
        table = self.cell_counts
        table = table[np.argsort(-table[:, 2], kind="stable")[:MAX_ENDPOINT_CELL_COUNT]]
        return (table[:, :2] + 0.5) * ENDPOINT_CELL_METERS, table[:, 2].astype(float)


@dataclass(frozen=True)
class ZoneLayout:
    """The positions of the zones and entrances on the plan, in meters.

    The entrance index `entrance_count` means "elsewhere". A route's index is
    `origin * (entrance_count + 1) + destination`.
    """

    zones: Float64Array  # (zone, 2). Each zone is the Voronoi cell of its center.
    entrances: Float64Array  # (entrance, 2), the busiest first

    @classmethod
    def from_occupancy(
        cls, occupancy: GridMap, endpoints: EndpointHistogram, row_count: int, column_count: int
    ) -> ZoneLayout:
        """Train a SOM of zones on `occupancy`, and cluster `endpoints` into entrances."""
        positions, weights = _sample_occupancy(occupancy)
        zones = som.train_map(positions, row_count, column_count, weights)
        return cls(
            zones, _cluster_endpoints(*endpoints.find_top_cells(), _compute_entrance_radius(zones))
        )

    def is_worse_than(
        self, other: ZoneLayout, occupancy: GridMap, endpoints: EndpointHistogram
    ) -> bool:
        """Return whether `other` fits `occupancy` or `endpoints` better by the required margin."""
        positions, weights = _sample_occupancy(occupancy)
        cell_centers, counts = endpoints.find_top_cells()
        error, other_error = (
            som.compute_quantization_error(positions, layout.zones, weights)
            for layout in (self, other)
        )
        unassigned_fraction, other_unassigned_fraction = (
            np.average(layout.find_entrances(cell_centers) == layout.entrance_count, weights=counts)
            for layout in (self, other)
        )
        return bool(
            error > MIN_QUANTIZATION_ERROR_RATIO * other_error
            or unassigned_fraction > other_unassigned_fraction + MIN_ASSIGNED_FRACTION_GAIN
        )

    @property
    def entrance_count(self) -> int:
        return len(self.entrances)

    @property
    def route_count(self) -> int:
        return (self.entrance_count + 1) ** 2

    @property
    def entrance_names(self) -> list[str]:
        return [*(chr(ord("A") + i) for i in range(self.entrance_count)), "elsewhere"]

    @cached_property
    def neighbors(self) -> Int64Array:
        """Each zone's nearest other zones, shape (zone, exit). A column index is called an exit."""
        # Subtracting the identity sorts each zone first in its own row, even if centers coincide.
        distances = scipy.spatial.distance.cdist(self.zones, self.zones) - np.eye(len(self.zones))
        return np.argsort(distances, axis=1, kind="stable")[:, 1 : MAX_NEIGHBOR_COUNT + 1].copy()

    @cached_property
    def neighbor_ranks(self) -> Int64Array:
        """The exit from one zone to another, shape (zone, zone), or -1 for a non-neighbor."""
        ranks = np.full((len(self.zones),) * 2, -1)
        np.put_along_axis(ranks, self.neighbors, np.arange(self.neighbors.shape[1]), axis=1)
        return ranks

    @cached_property
    def _catchment_meters(self) -> float:
        return ENTRANCE_CATCHMENT_RADII * _compute_entrance_radius(self.zones)

    def find_entrances(self, positions: Float64Array) -> Int64Array:
        """Return the nearest entrance to each position, or `entrance_count` if none is in range."""
        distances = scipy.spatial.distance.cdist(positions, self.entrances)
        return np.hstack([distances, np.full((len(positions), 1), self._catchment_meters)]).argmin(
            1
        )

    def find_routes(self, origins: Float64Array, destinations: Float64Array) -> Int64Array:
        """Return the route index for each pair of positions. Both arrays have shape (n, 2)."""
        origin_count = self.entrance_count + 1
        return self.find_entrances(origins) * origin_count + self.find_entrances(destinations)


def _sample_occupancy(occupancy: GridMap) -> tuple[Float64Array, Float64Array]:
    """Return 3 x 3 positions in each occupied cell, shape (n, 2), and their weights.

    With one position for each cell, zones smaller than a cell would collapse onto one point.
    """
    cells = np.flatnonzero(occupancy.values > 0)
    offsets = np.array(list(product((-1, 0, 1), repeat=2))) * occupancy.grid.cell_meters / 3
    positions = occupancy.grid.compute_cell_centers()[cells, None] + offsets
    return positions.reshape(-1, 2), np.repeat(occupancy.values[cells].astype(float), len(offsets))


def _compute_entrance_radius(zone_centers: Float64Array) -> float:
    """Return the radius of an entrance in meters, which grows with the size of the area."""
    diagonal_meters = float(np.hypot(*np.ptp(zone_centers, axis=0)))
    return max(MIN_ENTRANCE_RADIUS_METERS, ENTRANCE_RADIUS_FRACTION * diagonal_meters)


def _cluster_endpoints(
    positions: Float64Array, counts: Float64Array, radius_meters: float
) -> Float64Array:
    """Return the entrances, shape (entrance, 2), by greedy selection of kernel density peaks.

    Each is the centroid of the endpoints around a peak, which are removed before the next search.
    """
    distances = scipy.spatial.distance.cdist(positions, positions)
    kernel = np.exp(-2 * (distances / radius_meters) ** 2)
    remaining_counts = counts.copy()
    entrances = [np.empty((0, 2))]
    for _ in range(MAX_ENTRANCE_COUNT):
        peak_index = (kernel @ remaining_counts * (remaining_counts > 0)).argmax()
        cluster_counts = remaining_counts * (distances[peak_index] <= radius_meters)
        if cluster_counts.sum() < max(
            MIN_ENTRANCE_ENDPOINT_COUNT, MIN_ENTRANCE_ENDPOINT_FRACTION * counts.sum()
        ):
            break
        entrances.append(cluster_counts @ positions / cluster_counts.sum())
        remaining_counts[distances[peak_index] <= ENTRANCE_CATCHMENT_RADII * radius_meters] = 0
    return np.vstack(entrances)
