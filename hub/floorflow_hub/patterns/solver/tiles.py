"""The library in the layout that pricing reads: tiles of similar maps, quantized to int16.

Values are rounded up, so that a price from a tile is a lower bound on the exact one. Two adjacent
cells share an int32, since one vector instruction multiplies and adds pairs of int16.
"""

from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import (
    Float32Array,
    FloatArray,
    Int32Array,
    Int64Array,
)
from floorflow_common.jit import jit_kernel

from .problem import FLOAT32_ROUNDOFF, SparseMaps, allocate_aligned, compress_maps
from .simd import create_zeros, load, multiply_add, store

f32 = np.float32

TILE_SIZE = 64
MAX_QUANTIZED_VALUE = 32766
SKETCH_DIMENSION = 32


class MapTiles(NamedTuple):
    """Maps in tiles. The last tile is padded with empty maps of index -1."""

    values: Int32Array  # (tiles, cell pairs, TILE_SIZE): int16 pairs
    positions: Int64Array  # (maps,): each map's index in the flattened `map_indices`
    map_indices: Int64Array  # (tiles, TILE_SIZE), like the next two
    steps: Float32Array  # A map, divided by its mass, is at most its values times its step.
    radii: Float32Array  # The L1 distance from the tile's centroid to that map of unit mass.


class TiledLibrary(NamedTuple):
    """The library's maps, their tiles, and the centroids of those in tiles of their own."""

    maps: SparseMaps
    tiles: MapTiles
    centroids: MapTiles


def build_library(dense_maps: FloatArray) -> TiledLibrary:
    """Arrange `dense_maps` (maps, cells) in tiles, with similar maps together."""
    map_count, cell_count = dense_maps.shape
    maps = compress_maps(dense_maps)
    projection = allocate_aligned((cell_count, SKETCH_DIMENSION))
    np.random.default_rng(0).standard_normal(dtype=f32, out=projection)
    order = _sort_by_similarity(_compute_sketches(maps, projection), np.arange(map_count))
    tiles, centroids = _build_tiles(maps, order, cell_count)
    # The same dtype as `dense_maps`, so that the kernels are compiled once.
    sparse_centroids = compress_maps(centroids.astype(dense_maps.dtype))
    centroid_tiles, _ = _build_tiles(sparse_centroids, np.arange(len(centroids)), cell_count)
    return TiledLibrary(maps, tiles, centroid_tiles)


def _build_tiles(
    maps: SparseMaps, order: Int64Array, cell_count: int
) -> tuple[MapTiles, Float32Array]:
    """Return the tiles of the maps in `order`, and each tile's centroid."""
    tile_count = -(-len(order) // TILE_SIZE)
    map_indices = np.full((tile_count, TILE_SIZE), -1)
    map_indices.flat[: len(order)] = order
    tiles = MapTiles(
        allocate_aligned((tile_count, cell_count // 2 + 1, TILE_SIZE), np.int32),
        np.argsort(order),
        map_indices,
        np.zeros(map_indices.shape, f32),
        np.zeros(map_indices.shape, f32),
    )
    centroids = np.zeros((tile_count, cell_count), f32)
    _fill_tiles(maps, tiles, centroids)
    return tiles, centroids


@jit_kernel
def _fill_tiles(maps: SparseMaps, tiles: MapTiles, centroids: Float32Array) -> None:
    """Compute `centroids`, and all of `tiles` from its `map_indices`."""
    row_offsets, cell_indices, values, mass = maps
    # It covers the float32 rounding of a price: one addition for each 32 cells, and a few more.
    margin = 1 + FLOAT32_ROUNDOFF * (16 + centroids.shape[1] / 32)
    for tile in range(len(centroids)):
        member_count = nonempty_count = 0
        for map_index in tiles.map_indices[tile]:
            member_count += map_index >= 0
            nonempty_count += map_index >= 0 and mass[map_index] > 0
        for j in range(member_count):
            row = tiles.map_indices[tile, j]
            for entry in range(np.uint64(row_offsets[row]), np.uint64(row_offsets[row + 1])):
                centroids[tile, cell_indices[entry]] += values[entry] / f32(nonempty_count)
        for j in range(member_count):
            row = tiles.map_indices[tile, j]
            entries = range(np.uint64(row_offsets[row]), np.uint64(row_offsets[row + 1]))
            surplus, peak = np.float64(0), f32(1e-20)
            for entry in entries:
                surplus += np.float64(
                    max(values[entry] - centroids[tile, cell_indices[entry]], f32(0))
                )
                peak = max(peak, values[entry])
            factor = MAX_QUANTIZED_VALUE / np.float64(peak)
            for entry in entries:
                cell, quantized = cell_indices[entry], np.int64(np.ceil(values[entry] * factor))
                tiles.values[tile, np.uint64(cell >> 1), j] |= quantized << 16 * (cell & 1)
            tiles.steps[tile, j] = margin / factor
            # The constant covers the rounding of the centroid's mass, a sum of `TILE_SIZE` maps.
            tiles.radii[tile, j] = 2 * surplus + 4 * TILE_SIZE * FLOAT32_ROUNDOFF


@jit_kernel
def _compute_sketches(maps: SparseMaps, projection: Float32Array) -> Float32Array:
    """Return the random projection of each map's square root, which preserves their distances."""
    row_offsets, cell_indices, values, mass = maps
    sketches = np.empty((len(mass), SKETCH_DIMENSION), f32)
    for i in range(len(mass)):
        sketch = create_zeros(SKETCH_DIMENSION)
        for entry in range(np.uint64(row_offsets[i]), np.uint64(row_offsets[i + 1])):
            direction = load(projection, (cell_indices[entry], 0), SKETCH_DIMENSION)
            sketch = multiply_add(direction, np.sqrt(values[entry]), sketch)
        store(sketches, (i, 0), sketch)
    return sketches


def _sort_by_similarity(sketches: Float32Array, rows: Int64Array) -> Int64Array:
    """Order `rows` by recursive bisection along the principal axis.

    Each cut is at the tile boundary that leaves the most variance between the two parts.
    """
    if len(rows) <= TILE_SIZE:
        return rows
    centered = sketches[rows] - sketches[rows].mean(axis=0)
    # `einsum` does not call BLAS, whose results and idle time depend on its thread count.
    axis = centered[np.einsum("ij,ij->i", centered, centered).argmax()]
    for _ in range(6):  # Power iteration.
        positions = np.einsum("ij,j->i", centered, axis / (abs(axis).max() + 1e-20))
        axis = np.einsum("ij,i->j", centered, positions)
    order = np.argsort(positions, kind="stable")
    cuts = np.arange(TILE_SIZE, len(rows), TILE_SIZE)
    cuts = cuts[len(cuts) // 16 : len(cuts) - len(cuts) // 16]  # This limits the recursion depth.
    variances = positions[order].cumsum()[cuts - 1] ** 2 / (cuts * (len(rows) - cuts))
    parts = np.split(rows[order], [cuts[variances.argmax()]])
    return np.concatenate([_sort_by_similarity(sketches, part) for part in parts])
