"""Simulated walks with known counts, corrupted in the ways that other people's trackers do."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from floorflow_common.array_types import Float64Array
from floorflow_common.errors import InputError
from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.analytics.counting.window import count_period_batch
from floorflow_hub.core.settings import CountingLine, Region, SiteSettings
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.pipeline.batch import read_position_files

HALF_LENGTH_METERS = 6.0  # People walk along x, from one end of the view to the other.
WIDTH_METERS = 6.0
NOISE_STD_METERS = 0.02
ID_FAULTS = (
    "intact",
    "broken",
    "broken with gaps",
    "reused",
    "slots",
    "unconfirmed",
    "blank",
    "dropped",
)
RATES_HZ = 1, 2, 5, 10


class CorruptedWalks(NamedTuple):
    """A position table, the shapes on its floor, and the true figures."""

    description: str
    rows: pl.DataFrame
    settings: SiteSettings
    expected: dict[str, float]  # By "in", "out", "visits" and "dwell".


def generate_corrupted_walks(seed: int, person_count: int = 200) -> CorruptedWalks:
    """Simulate two-way walkers, then draw a rate, an id fault, timestamp flooring and a depth."""
    rng = np.random.default_rng(seed)
    id_fault = ID_FAULTS[seed % len(ID_FAULTS)]
    rate_hz = int(rng.choice(RATES_HZ))
    is_floored = rate_hz > 1 and rng.random() < 0.3
    depth_meters = float(np.exp(rng.uniform(np.log(0.3), np.log(10))))
    headway_seconds = float(np.exp(rng.uniform(np.log(0.7), np.log(5))))

    start_times = np.cumsum(rng.exponential(headway_seconds, person_count))
    speeds = rng.uniform(0.9, 1.6, person_count)
    directions = rng.choice([-1, 1], person_count)
    frame_times = np.arange(0, start_times[-1] + 15, 1 / rate_hz).round(3)
    walked_meters = (frame_times[:, None] - start_times) * speeds
    frames, people = np.nonzero((walked_meters >= 0) & (walked_meters < 2 * HALF_LENGTH_METERS))
    walked = walked_meters[frames, people]
    # People keep to one side, and sway.
    lanes = directions * rng.uniform(0.3, WIDTH_METERS / 2, person_count)
    sway = 0.2 * np.sin(walked / 2 + rng.uniform(0, 2 * np.pi, person_count)[people])
    x_noise, y_noise = rng.normal(0, NOISE_STD_METERS, (2, len(people)))
    rows = pl.DataFrame(
        {
            "time": frame_times[frames],
            "id": people,
            "x": (directions[people] * (walked - HALF_LENGTH_METERS) + x_noise).round(3),
            "y": (lanes[people] + sway + y_noise).round(3),
        }
    )
    rows = _corrupt_ids(rows, id_fault, start_times, rng)
    if is_floored:
        rows = rows.with_columns(pl.col("time").floor())

    left, right = -depth_meters / 2, depth_meters / 2
    outline = (left, -9.0), (right, -9.0), (right, 9.0), (left, 9.0)
    return CorruptedWalks(
        f"seed {seed}: ids {id_fault}, {rate_hz} Hz{', floored' * is_floored}, "
        f"a zone {depth_meters:.1f} m deep, a person every {headway_seconds:.1f} s",
        rows,
        SiteSettings(
            period=3600,
            line=(CountingLine("line", ((0, 9), (0, -9))),),
            zone=(Region("zone", outline),),
        ),
        {
            "in": int((directions > 0).sum()),
            "out": int((directions < 0).sum()),
            "visits": person_count,
            "dwell": float(np.mean(depth_meters / speeds)),
        },
    )


def _corrupt_ids(
    rows: pl.DataFrame, id_fault: str, start_times: Float64Array, rng: np.random.Generator
) -> pl.DataFrame:
    """Apply one of ID_FAULTS to `rows`, whose ids are indices into `start_times`."""
    people = rows["id"].to_numpy()
    ages = rows["time"].to_numpy() - start_times[people]
    since_break = ages - rng.uniform(1.5, 6, len(start_times))[people]
    broken_ids = people + len(start_times) * (since_break > 0)
    match id_fault:
        case "broken":
            return rows.with_columns(id=broken_ids)
        case "broken with gaps":
            return rows.with_columns(id=broken_ids).filter((since_break < 0) | (since_break > 1))
        case "reused":  # Each person gets the lowest id that is free.
            end_times = rows.group_by("id").agg(pl.max("time")).sort("id")["time"]
            free_times, ids = np.zeros(len(start_times)), []
            for start_time, end_time in zip(start_times, end_times, strict=True):
                ids.append(int((free_times < start_time).argmax()))
                free_times[ids[-1]] = end_time
            return rows.with_columns(id=np.array(ids)[people])
        case "slots":
            return rows.with_columns(id=pl.int_range(pl.len()).over("time"))
        case "unconfirmed":
            return rows.with_columns(id=np.where(ages < 1.5, -1, people))
        case "blank":
            return rows.with_columns(pl.when(pl.Series(rng.random(len(rows)) > 0.2)).then("id"))
        case "dropped":
            return rows.drop("id")
    return rows


def measure_walks(walks: CorruptedWalks, path: Path) -> dict[str, float | None]:
    """Save `walks` at `path` and count the file. A figure is None if it is unknown or rejected."""
    walks.rows.write_csv(path)
    try:
        dataset = read_position_files([path], ParseOptions(), walks.settings)
    except InputError:
        return dict.fromkeys(walks.expected)
    (batch,) = dataset.iter_period_batches()
    ((result, _),) = count_period_batch(FlowCounter(walks.settings), batch)
    (line,), (zone,) = result.metrics.lines, result.metrics.zones
    return {
        "in": line.inward if line.coverage else None,
        "out": line.outward if line.coverage else None,
        "visits": None if zone.left is None else zone.left + (zone.lost or 0),
        "dwell": zone.dwell,
    }
