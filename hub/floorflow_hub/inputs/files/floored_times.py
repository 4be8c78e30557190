"""Recovers the frames of rows whose times were floored, as to whole seconds, from the row order.

A group is the rows that share a timestamp. Every section of a file is probed separately, because
only a part of it may be floored.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_common.errors import InputError
from floorflow_hub.core.arrays import argsort_by_key, concatenate_ranges, factorize_keys
from floorflow_hub.core.detections import MISSING_ID

from . import frame_splitting
from .frame_splitting import MAX_WALKING_SPEED_MPS, UNKNOWN_FRAME_COUNT
from .row_blocks import RowBlock, is_rounded_to_decimeters, slice_blocks

MIN_RESOLUTION_SECONDS = 0.1  # Finer times cannot merge the frames of a real sensor.
MAX_INFERRED_RESOLUTION_SECONDS = 2.0  # Above this, positions alone do not give the frame rate.
MAX_SECTION_LENGTH = 1800  # A section is cut if it exceeds this in both groups and seconds.
MAX_SECTION_GAP_SECONDS = 1800
MIN_WHOLE_SECOND_RUN = 8  # So many whole-second times in succession start a section.
PROBE_COUNT = 24  # Groups for each section.
MIN_VOTE_COUNT = 3  # For several frames.
MIN_LARGE_GROUP_SIZE = 20  # Rows. Unanimous votes of such groups suffice in any number.
MIN_FLOORED_VOTE_FRACTION = 0.3  # Noise and people who enter hide the frames of many groups.
MIN_DECISIVE_VOTE_COUNT = 12  # With fewer, a section follows the others of its resolution.
MAX_OVERLAP_FRACTION = 0.3  # Of the rows, after recovery.


@dataclass(frozen=True)
class _Section:
    """Consecutive groups whose times are multiples of one resolution."""

    bounds: Int64Array  # Of each group, as `frame_splitting` defines them, shape (groups, 4).
    resolution_seconds: float
    votes: Int64Array  # The frame count of each probed group that gave evidence.


def recover_frames(path: Path, blocks: list[RowBlock], fps: float | None) -> str | None:
    """Spread the frames of each floored timestamp in `blocks` over its time step, in place.

    Returns a note for the summary, or None if no times are floored. Raises InputError if the row
    order, with `fps` if it is given, does not determine the frames.
    """
    suspects = (block.take_positioned_rows() for block in blocks if _may_repeat_people(block))
    if not _select_floored([section for block in suspects for section in _probe_sections(block)]):
        return None
    # A group may continue in another block, so the decision is made on the whole file.
    times, positions, ids = slice_blocks(blocks, -np.inf, np.inf, include_ids=True)
    assert ids is not None
    has_position = ~np.isnan(positions[:, 0])
    positions = positions[has_position]
    ids = ids[has_position]
    id_codes, first_rows = factorize_keys(ids)
    merged = RowBlock.from_columns(
        np.zeros(len(ids), np.uint32),
        times[has_position],
        positions[:, 0],
        positions[:, 1],
        id_codes,
        ids[first_rows],
    )
    if not (floored := _select_floored(list(_probe_sections(merged)))):
        return None
    resolution = max(section.resolution_seconds for section in floored)
    problem = f"in {path}, several frames share each timestamp, as if floored to {resolution:g} s"
    order_error = InputError(
        f"{problem}, and the row order does not separate them; export it again with exact times, "
        "or in the recorded order with ids, or with a frame column and --fps"
    )
    backward_count, forward_count = np.sum([block.time_step_counts for block in blocks], axis=0)
    if backward_count > max(10, 0.7 * forward_count):  # Shuffled.
        raise order_error
    is_time_ordered = bool(backward_count <= forward_count / 100)
    offsets = np.zeros(len(ids))
    for section in floored:
        count_range = _resolve_frame_counts(section, fps, problem)
        if not _compute_offsets(section, positions, ids, count_range, is_time_ordered, offsets):
            raise order_error
    times[has_position] += offsets
    block_times = np.empty(len(times))
    block_times[argsort_by_key(np.concatenate([block.times for block in blocks]))] = times
    block_ends = np.cumsum([len(block.times) for block in blocks])
    blocks[:] = [
        replace(block, times=new_times).take_rows(argsort_by_key(new_times))
        for block, new_times in zip(blocks, np.split(block_times, block_ends[:-1]), strict=True)
    ]
    row_count = sum(section.bounds[-1, 2] - section.bounds[0, 1] for section in floored)
    return (
        f"{path}: the times of {row_count:,} rows are floored to {resolution:g} s; "
        "their frames were recovered from the row order"
    )


def _may_repeat_people(block: RowBlock) -> bool:
    """Return False if the ids of `block` show that nobody has two rows at one time."""
    if not block.has_ids:
        return True
    id_codes = block.id_codes.astype(np.int64)
    return frame_splitting.has_repeated_ids(block.times, id_codes, len(block.id_table))


def _probe_sections(block: RowBlock) -> Iterator[_Section]:
    """Yield the sections of `block` that have a coarse resolution, with their votes."""
    if not len(block.times):
        return
    edges = np.r_[0, np.flatnonzero(block.times[1:] != block.times[:-1]) + 1, len(block.times)]
    times = block.times[edges[:-1]]
    for start, end in pairwise(_find_section_edges(times)):
        sizes = np.diff(edges[start : end + 1])
        steps = np.diff(times[start:end])
        resolution = round(float(np.sort(steps)[len(steps) // 10]), 3) if len(steps) else 1.0
        # Flooring at 1.5 frames a time step or more leaves few rows alone in their group.
        if 2 * np.count_nonzero(sizes == 1) > sizes.sum() or resolution < MIN_RESOLUTION_SECONDS:
            continue
        multiples = np.rint(steps / resolution)
        if np.count_nonzero(abs(steps - multiples * resolution) > 1e-4) > len(steps) / 10:
            continue
        is_adjacent = multiples == 1
        bounds = np.c_[
            edges[start:end] - np.r_[0, sizes[:-1] * is_adjacent],
            edges[start:end],
            edges[start + 1 : end + 1],
            edges[start + 1 : end + 1] + np.r_[sizes[1:] * is_adjacent, 0],
        ]
        probes = bounds[sizes > 1]
        probes = probes[:: -(-len(probes) // PROBE_COUNT)]
        yield _Section(bounds, resolution, _collect_votes(block, probes, resolution))


def _find_section_edges(times: Float64Array) -> list[int]:
    """Return indices into the distinct `times`: at long gaps, and around runs of whole seconds."""
    is_whole = np.r_[False, times == np.rint(times), False]
    runs = np.flatnonzero(is_whole[1:] != is_whole[:-1]).reshape(-1, 2)
    edges = np.r_[
        0,
        runs[runs[:, 1] - runs[:, 0] >= MIN_WHOLE_SECOND_RUN].ravel(),
        np.flatnonzero(np.diff(times) > MAX_SECTION_GAP_SECONDS) + 1,
        len(times),
    ]
    section_edges = []
    for start, end in pairwise(np.unique(edges).tolist()):
        length = min(end - start, times[end - 1] - times[start])
        part_count = int(length // MAX_SECTION_LENGTH) + 1
        section_edges += [start + (end - start) * part // part_count for part in range(part_count)]
    return [*section_edges, len(times)]


def _collect_votes(block: RowBlock, probes: Int64Array, resolution: float) -> Int64Array:
    """Return the frame counts of the groups with the bounds `probes`, where they give one."""
    sizes = probes[:, 3] - probes[:, 0]
    rows = block.take_rows(concatenate_ranges(probes[:, 0], sizes))
    positions = rows.decode_positions()
    ids = rows.decode_ids(rows.id_codes)
    # Exact duplicates are removed later, unless the positions are rounded.
    min_squared = 0.0 if is_rounded_to_decimeters(positions) else 1e-12
    votes = []
    for bounds in probes + (np.cumsum(sizes) - sizes - probes[:, 0])[:, None]:
        vote = _count_frames_by_ids(positions, ids, bounds, resolution) if block.has_ids else None
        if vote is None or vote == UNKNOWN_FRAME_COUNT:
            count = frame_splitting.estimate_frame_count(positions, bounds, min_squared)
            if count > 1:
                is_reliable = resolution <= MAX_INFERRED_RESOLUTION_SECONDS
                vote = count if is_reliable else UNKNOWN_FRAME_COUNT
            else:
                vote = vote or count
        votes.append(vote)
    return np.array([vote for vote in votes if vote], np.int64)


def _count_frames_by_ids(
    positions: Float64Array, ids: Int64Array, bounds: Int64Array, resolution: float
) -> int | None:
    """Return a group's frame count from its ids, or None if they do not identify its people."""
    previous_ids, group_ids, next_ids = (ids[start:end] for start, end in pairwise(bounds))
    distinct_ids, counts = np.unique(group_ids[group_ids != MISSING_ID], return_counts=True)
    if np.count_nonzero(counts == 1) > len(group_ids) / 2:
        return 1
    if 2 * counts.sum() < len(group_ids):
        return None
    track_id = distinct_ids[np.argsort(counts, kind="stable")[len(counts) // 2]]
    track = positions[bounds[1] : bounds[2]][group_ids == track_id]
    steps = np.hypot(*np.diff(track, axis=0).T)
    if not steps.any():  # Duplicate rows.
        return 1
    if np.median(steps) > 0.3 + MAX_WALKING_SPEED_MPS * min(resolution / len(track), 2):
        return None
    previous_track = positions[bounds[0] : bounds[1]][previous_ids == track_id]
    if len(previous_track) and (
        not steps.mean() / 3 - 0.1
        < np.hypot(*track[0] - previous_track[-1])
        < 3 * steps.max() + 0.1
    ):
        return None  # Two sensors saw one person, or two people have one id.
    # A row without an id may belong to this track.
    if len(previous_track) and track_id in next_ids and counts.sum() == len(group_ids):
        return len(track)
    return UNKNOWN_FRAME_COUNT


def _select_floored(sections: list[_Section]) -> list[_Section]:
    """Return the sections whose groups hold several frames.

    A section without a clear result of its own gets the pooled votes of its resolution.
    """
    votes_by_resolution: dict[float, list[int]] = {}
    for section in sections:
        votes_by_resolution.setdefault(section.resolution_seconds, []).extend(section.votes)
    floored = []
    for section in sections:
        votes = section.votes
        if len(votes) < MIN_DECISIVE_VOTE_COUNT or 0.1 < np.mean(votes != 1) < 0.7:
            votes = np.array(votes_by_resolution[section.resolution_seconds])
        is_large = np.median(section.bounds[:, 2] - section.bounds[:, 1]) >= MIN_LARGE_GROUP_SIZE
        vote_count = np.count_nonzero(votes != 1)
        min_count = 1 if is_large and vote_count == len(votes) else MIN_VOTE_COUNT
        if vote_count >= min_count and vote_count > MIN_FLOORED_VOTE_FRACTION * len(votes):
            floored.append(replace(section, votes=votes))
    return floored


def _resolve_frame_counts(section: _Section, fps: float | None, problem: str) -> tuple[int, int]:
    """Return the minimum and maximum frame count of a full group, from `fps` or the votes."""
    counts = np.sort(section.votes[section.votes > 1])
    median = int(counts[len(counts) // 2]) if len(counts) else 0
    counts = counts[abs(counts - median) <= max(1, median / 10)]
    is_determined = len(counts) >= max(2, 0.3 * np.count_nonzero(section.votes != 1))
    if fps is None:
        if not is_determined:
            raise InputError(
                f"{problem}, and the rows do not show the frame rate; give it with --fps, "
                "or export the file again with exact times"
            )
        return int(counts[len(counts) // 5]), int(counts[len(counts) * 4 // 5])
    expected = round(fps * section.resolution_seconds, 6)
    if expected <= 1 or (is_determined and abs(expected - median) >= max(1, median / 5)):
        rate_text = f"{median / section.resolution_seconds:.3g}" if is_determined else "more"
        raise InputError(
            f"{problem}; the rows show {rate_text} frames a second, but --fps is {fps:g}; "
            "correct or omit --fps"
        )
    return int(expected), int(np.ceil(expected))


def _compute_offsets(
    section: _Section,
    positions: Float64Array,
    ids: Int64Array,
    count_range: tuple[int, int],
    is_time_ordered: bool,
    offsets: Float64Array,
) -> bool:
    """Write each row's seconds after its timestamp to `offsets`. Returns False on failure.

    Groups that ids do not resolve need a file that `is_time_ordered`.
    """
    rows = slice(section.bounds[0, 1], section.bounds[-1, 2])
    bounds = section.bounds - rows.start
    fractions, is_resolved, usable_ids = _split_by_ids(
        positions[rows], ids[rows], bounds, count_range
    )
    if is_time_ordered:
        is_resolved &= ~_contradicts_row_order(fractions, usable_ids, bounds)
    elif not is_resolved.all():
        return False
    interval = section.resolution_seconds / count_range[1]
    overlap_count = 0.0
    previous_start = 0
    for group in np.flatnonzero(~is_resolved).tolist():
        previous_group_start, start, end, next_end = bounds[group].tolist()
        edges = frame_splitting.split_group(
            positions[rows],
            usable_ids,
            max(previous_start, previous_group_start),
            start,
            end,
            *count_range,
            interval,
        )
        previous_start = edges[-2]
        count = len(edges) - 1
        has_previous = previous_group_start < start
        has_next = end < next_end
        slot_count = count if has_previous and has_next else max(count, count_range[0])
        first_slot = slot_count - count if has_next else 0
        fractions[start:end] = np.repeat(first_slot + np.arange(count), np.diff(edges)) / slot_count
        overlap_count += sum(
            frame_splitting.count_overlapping_rows(positions[rows], *frame, 1e-12)
            for frame in pairwise(edges.tolist())
        )
    offsets[rows] = fractions * section.resolution_seconds
    return overlap_count <= MAX_OVERLAP_FRACTION * len(fractions)


def _contradicts_row_order(
    fractions: Float64Array, ids: Int64Array, bounds: Int64Array
) -> BoolArray:
    """Return a mask of the groups that are listed frame by frame, but whose `fractions` go back."""
    is_step_back = np.r_[False, np.diff(fractions) < 0]
    is_same_id = np.r_[False, ids[1:] == ids[:-1]]
    is_step_back[bounds[:, 1]] = is_same_id[bounds[:, 1]] = False
    back_counts, same_counts = np.add.reduceat([is_step_back, is_same_id], bounds[:, 1], axis=1)
    return np.asarray((back_counts > 0) & (3 * same_counts < bounds[:, 2] - bounds[:, 1]))


def _split_by_ids(
    positions: Float64Array, ids: Int64Array, bounds: Int64Array, count_range: tuple[int, int]
) -> tuple[Float64Array, BoolArray, Int64Array]:
    """Return each row's fraction of its time step, a mask of the groups that ids resolve, and ids.

    The returned ids are `MISSING_ID` for an id that has more rows than frames in any group.
    An id's rows are successive frames. If it has too few for its group, they adjoin the group in
    which it continues, or else lie where the row order puts them.
    """
    groups = np.repeat(np.arange(len(bounds)), bounds[:, 2] - bounds[:, 1])
    track = "id", "group"
    count = pl.len().over(track)
    max_count = count.max().over("group")
    slot_count = pl.max_horizontal(max_count, count_range[0]).cast(pl.Int64)
    first_row = pl.col("row").first().over(track)
    step = (pl.col("x").diff() ** 2 + pl.col("y").diff() ** 2).sqrt().over(track)
    has_previous = (pl.col("row").shift().over("id") >= pl.col("previous_start")).fill_null(False)
    has_next = (pl.col("row").shift(-1).over("id") < pl.col("next_end")).fill_null(False)
    rows = (
        pl.DataFrame(bounds[groups], ["previous_start", "start", "end", "next_end"], orient="row")
        .with_columns(
            id=ids, group=groups, x=positions[:, 0], y=positions[:, 1], row=np.arange(len(ids))
        )
        .with_columns(
            count=count,
            first_row=first_row,
            has_previous=has_previous,
            has_next=has_next,
            step=step,
            rank=pl.int_range(pl.len()).over(track),
        )
        .with_columns(
            pl.col("has_previous").first().over(track),
            pl.col("has_next").last().over(track),
            slot_count=slot_count,
        )
    )
    spare_count = pl.col("slot_count") - pl.col("count")
    row_fraction = (pl.col("first_row") - pl.col("start")) / (pl.col("end") - pl.col("start"))
    slot = (
        pl.when(pl.col("has_previous") & pl.col("has_next"))
        .then(pl.col("rank") * pl.col("slot_count") // pl.col("count"))
        .when("has_previous")
        .then("rank")
        .when("has_next")
        .then(pl.col("rank") + spare_count)
        .otherwise(
            pl.col("rank")
            + pl.min_horizontal((row_fraction * pl.col("slot_count")).floor(), spare_count)
        )
    )
    is_shared = pl.col("count").max().over("id") > count_range[1] * 1.2 + 1
    is_invalid = (
        (pl.col("id") == MISSING_ID)
        | is_shared
        | (pl.col("step") > frame_splitting.MAX_STEP_METERS).fill_null(False)
    )
    result = rows.select(
        fraction=slot / pl.col("slot_count"), is_invalid=is_invalid, is_shared=is_shared
    )
    invalid_counts = np.bincount(groups, result["is_invalid"].to_numpy())
    usable_ids = np.where(result["is_shared"].to_numpy(), MISSING_ID, ids)
    return result["fraction"].to_numpy(writable=True), invalid_counts == 0, usable_ids
