"""The results of pattern analysis, as they are stored and reported.

Consecutive rare periods are joined into events, each explained against its nearest normal periods.
Patterns are matched between analyses, so that each keeps its number and name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import scipy

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array, StrArray
from floorflow_hub.core.arrays import find_runs
from floorflow_hub.core.grid import GridMap
from floorflow_hub.core.map_resampling import resample_map
from floorflow_hub.core.settings import Region
from floorflow_hub.patterns.findings import STATUS_QUIET, STATUS_RARE, STATUS_REGULAR, Findings
from floorflow_hub.patterns.occupancy_matrix import OccupancyMatrix
from floorflow_hub.patterns.subspaces import subsample_evenly

from .occupancy import OccupancyHistory

NEAREST_PERIOD_COUNT = 5
MAX_REFERENCE_PERIOD_COUNT = 10_000
UNOBSERVED_MASS_PENALTY = 10  # In squared Hellinger distance for each person.
BLUR_SIGMA_METERS = 0.75  # Positions that are one step apart count as the same.
MIN_PEAK_FRACTION = 0.04  # Threshold for connected components, relative to the peak difference.

# An event matches an expected one if their excess maps are similar and it is not much larger.
MIN_EVENT_SIMILARITY = 0.75
MAX_EVENT_SIZE_RATIO = 2.0

# A summary mentions a change of at least this size: relative to the larger change, and in people.
MIN_RELATIVE_CHANGE = 0.25
MIN_PEOPLE_CHANGE = 0.05
# The fraction of a change that a zone must contain to be named alone, or as one of two.
MIN_SOLE_ZONE_FRACTION = 0.6
MIN_SHARED_ZONE_FRACTION = 0.25

# A new pattern continues a known one if it has enough of its periods, or a similar mean map.
MIN_PERIOD_OVERLAP = 0.3
MIN_PATTERN_SIMILARITY = 0.95  # Adding a fifth lane to four already lowers the similarity to 0.9.
# A pattern from another series may be displaced by a corrected pose, so blurred maps are compared,
# on the cells that both know. Those must hold this fraction of the new pattern's occupancy.
MIN_INHERITED_SIMILARITY = 0.9
MIN_SHARED_OCCUPANCY_FRACTION = 0.5


@dataclass(frozen=True)
class RecurringPattern:
    """A cluster of periods with similar occupancy, which the interface calls a configuration."""

    number: int  # Stable across analyses, and never reused.
    name: str | None  # Set by a user.
    mean_map: GridMap


@dataclass(frozen=True)
class DetectedRareEvent:
    """A run of consecutive rare periods."""

    start_time: int
    end_time: int
    irregularity: float  # The maximum over its periods.
    summary: str
    nearest_start_times: list[int]  # Of the most similar normal periods.
    excess_map: GridMap  # The occupancy that those periods do not explain.
    is_expected: bool  # It matches an event that a manager has marked, and raises no alert.


@dataclass(frozen=True)
class PatternResults:
    """The result of analyzing one area's periods."""

    area_name: str
    start_times: Int64Array
    findings: Findings  # Its labels are pattern numbers.
    patterns: list[RecurringPattern]
    events: list[DetectedRareEvent]
    overall_map: GridMap  # The mean of all the periods.


def format_period_categories(statuses: StrArray, pattern_numbers: Int64Array) -> StrArray:
    """Return each period's category: its status, or "c2" for a regular period of pattern 2."""
    names = np.array([f"c{number}" for number in range(pattern_numbers.max(initial=0) + 1)])
    has_pattern = (statuses == STATUS_REGULAR) & (pattern_numbers > 0)
    return np.where(has_pattern, names[pattern_numbers], statuses)


def find_rare_events(
    history: OccupancyHistory,
    matrix: OccupancyMatrix,
    findings: Findings,
    zones: Sequence[Region],
    expected_maps: Sequence[GridMap],
) -> list[DetectedRareEvent]:
    """Join consecutive rare periods into events, and compare each with its nearest normal periods.

    `matrix` has the periods of `history`. `expected_maps` has the `excess_map` of each event that
    a manager has marked as expected.
    """
    runs = find_runs(history.start_times[findings.status == STATUS_RARE], history.period_seconds)
    if not len(runs):
        return []
    normal_rows = subsample_evenly(
        np.flatnonzero(np.isin(findings.status, [STATUS_REGULAR, STATUS_QUIET])),
        MAX_REFERENCE_PERIOD_COUNT,
    )
    normal_maps = matrix.values[normal_rows]
    normal_roots = np.sqrt(normal_maps)
    zone_masks = {zone.name: history.grid.compute_cell_mask(zone.polygon) for zone in zones}
    expected_maps = [
        GridMap(history.grid, np.nan_to_num(resample_map(expected, history.grid).values))
        for expected in expected_maps
    ]
    events = []
    for first_start, last_start in runs.tolist():
        rows = history.find_rows_between(first_start, last_start + 1)
        mean = matrix.compute_mean_map(rows).astype(np.float32)
        is_observed = (~np.isnan(mean)).astype(np.float32)
        # The squared Hellinger distance on the event's observed cells, up to constants.
        distances = normal_maps @ is_observed - 2 * (normal_roots @ np.sqrt(np.nan_to_num(mean)))
        # A period is no reference in the cells that it did not observe, such as a new camera's.
        unobserved_mass = ~matrix.cell_masks @ np.nan_to_num(mean)
        distances += unobserved_mass[matrix.mask_indices[normal_rows]] * UNOBSERVED_MASS_PENALTY
        nearest_rows = normal_rows[np.argsort(distances)[:NEAREST_PERIOD_COUNT]]
        difference = _blur_map(
            history.build_grid_map(
                history.compute_mean_occupancy(rows) - history.compute_mean_occupancy(nearest_rows)
            )
        )
        excess = _extract_largest_component(difference)
        deficit = _extract_largest_component(GridMap(history.grid, -difference.values))
        events.append(
            DetectedRareEvent(
                start_time=first_start,
                end_time=last_start + history.period_seconds,
                irregularity=float(findings.irregularity[rows].max()),
                summary=_format_summary({"more": excess, "fewer": deficit}, zone_masks),
                nearest_start_times=history.start_times[nearest_rows].tolist(),
                excess_map=excess,
                is_expected=any(
                    excess.compute_similarity(expected) > MIN_EVENT_SIMILARITY
                    and excess.values.sum() <= MAX_EVENT_SIZE_RATIO * expected.values.sum()
                    for expected in expected_maps
                ),
            )
        )
    return events


def _blur_map(grid_map: GridMap) -> GridMap:
    """Apply a Gaussian filter, treating NaN cells as 0."""
    image = scipy.ndimage.gaussian_filter(
        np.nan_to_num(grid_map.image), BLUR_SIGMA_METERS / grid_map.grid.cell_meters
    )
    return GridMap(grid_map.grid, image.ravel())


def _extract_largest_component(difference: GridMap) -> GridMap:
    """Keep the connected positive component that has the largest sum, and zero the other cells."""
    values = difference.values
    labels, _ = scipy.ndimage.label(difference.image > MIN_PEAK_FRACTION * values.max(initial=0))
    sums = np.bincount(labels.ravel(), values)
    sums[0] = 0  # The background.
    return GridMap(difference.grid, np.where(labels.ravel() == sums.argmax(), values.clip(0), 0))


def _format_summary(changes: dict[str, GridMap], zone_masks: dict[str, BoolArray]) -> str:
    """Describe the significant changes, largest first. `changes` is keyed by "more" or "fewer"."""
    totals = {word: float(change.values.sum()) for word, change in changes.items()}
    threshold = max(MIN_RELATIVE_CHANGE * max(totals.values()), MIN_PEOPLE_CHANGE)
    clauses = [
        f"{totals[word]:.1f} {word} people {_format_location(changes[word], zone_masks)}"
        for word in sorted(totals, key=lambda word: -totals[word])
        if totals[word] >= threshold
    ]
    return "; ".join(clauses) or "The usual number of people, spread in an unusual way"


def _format_location(change: GridMap, zone_masks: dict[str, BoolArray]) -> str:
    """Name the one or two zones that contain `change`, or else the coordinates of its peak."""
    fractions = {
        name: change.values[mask].sum() / change.values.sum() for name, mask in zone_masks.items()
    }
    if names := [name for name in fractions if fractions[name] > MIN_SOLE_ZONE_FRACTION]:
        # Of nested zones, the smallest is the most specific.
        return f"in “{min(names, key=lambda name: zone_masks[name].sum())}”"
    if names := [name for name in fractions if fractions[name] > MIN_SHARED_ZONE_FRACTION]:
        names.sort(key=lambda name: -fractions[name])
        return "in " + " and ".join(f"“{name}”" for name in names[:2])
    x, y = change.grid.compute_cell_centers()[change.values.argmax()]
    return f"around x = {x:.0f} m, y = {y:.0f} m"


def match_patterns(
    mean_maps: list[GridMap],
    labels: Int64Array,
    known_patterns: list[RecurringPattern],
    previous_numbers: Int64Array,
    inherited_patterns: Sequence[RecurringPattern],
    next_number: int,
) -> list[RecurringPattern]:
    """Return a pattern for each of `mean_maps`, reusing a known number and name where one matches.

    `labels` has each period's 1-based index into `mean_maps`, and `previous_numbers` its pattern
    number from the previous analysis. The assignment maximizes period overlap plus map similarity.
    An unmatched map may continue one of `inherited_patterns`, from the area's other series. A named
    one also replaces an unnamed pattern of this series, whose first periods may have been too few
    to recognize it. The rest are numbered from `next_number`.
    """
    scores = np.zeros((len(mean_maps), len(known_patterns)))
    for column, known in enumerate(known_patterns):
        counts = np.bincount(labels[previous_numbers == known.number], minlength=len(mean_maps) + 1)
        overlap = counts[1:] / max(int(counts[1:].sum()), 1)
        similarity = np.array([mean.compute_similarity(known.mean_map) for mean in mean_maps])
        scores[:, column] = overlap * (overlap > MIN_PERIOD_OVERLAP) + similarity * (
            similarity > MIN_PATTERN_SIMILARITY
        )
    matches = _assign_patterns(scores, known_patterns)
    inherited_numbers = {pattern.number for pattern in inherited_patterns}
    final_matches = {r: p for r, p in matches.items() if p.name or p.number in inherited_numbers}
    used_numbers = {pattern.number for pattern in final_matches.values()}
    candidates = [pattern for pattern in inherited_patterns if pattern.number not in used_numbers]
    scores = np.zeros((len(mean_maps), len(candidates)))
    for row in set(range(len(mean_maps))) - final_matches.keys():
        scores[row] = [
            _score_inherited_map(mean_maps[row], p.mean_map) if p.name or row not in matches else 0
            for p in candidates
        ]
    matches |= _assign_patterns(scores, candidates)
    new_numbers = count(next_number)
    return [
        RecurringPattern(matches[row].number, matches[row].name, mean_map)
        if row in matches
        else RecurringPattern(next(new_numbers), None, mean_map)
        for row, mean_map in enumerate(mean_maps)
    ]


def _assign_patterns(
    scores: Float64Array, patterns: Sequence[RecurringPattern]
) -> dict[int, RecurringPattern]:
    """Return each row's pattern in the best assignment of `scores`, unless its score is 0."""
    rows, columns = (
        scipy.optimize.linear_sum_assignment(scores, maximize=True) if patterns else ((), ())
    )
    return {i: patterns[j] for i, j in zip(rows, columns, strict=True) if scores[i, j] > 0}


def _score_inherited_map(mean_map: GridMap, inherited_map: GridMap) -> float:
    """Return the similarity of two maps from different series, or 0 if it is too low."""
    values = np.array([mean_map.values, resample_map(inherited_map, mean_map.grid).values])
    values[:, np.isnan(values).any(axis=0)] = 0
    if values[0].sum() < MIN_SHARED_OCCUPANCY_FRACTION * np.nansum(mean_map.values):
        return 0
    new, inherited = (_blur_map(GridMap(mean_map.grid, row)) for row in values)
    similarity = new.compute_similarity(inherited)
    return similarity if similarity > MIN_INHERITED_SIMILARITY else 0
