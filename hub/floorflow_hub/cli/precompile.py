"""Fills the kernel and bytecode caches at installation, by running the hub on synthetic walkers.

Run it as `python -m floorflow_hub.cli.precompile`. It writes only to a temporary directory and to
the caches.
"""

import importlib
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from floorflow_common import protocol
from floorflow_hub.application import open_pipeline
from floorflow_hub.core.clock import SYSTEM_CLOCK
from floorflow_hub.core.settings import (
    BehaviourSettings,
    CountingLine,
    QueueRegion,
    Region,
    SiteCameraSettings,
    SiteNodeSettings,
    SiteSettings,
)
from floorflow_hub.inputs.files.options import ParseOptions

from .analyze import AnalysisJob, analyze_files

FPS = 2
WALKER_COUNT = 600
HEADWAY_SECONDS = 3
LIVE_SECONDS = 150
OUTLINE = (-3.0, 0.0), (3.0, 0.0), (3.0, 6.0), (-3.0, 6.0)
SETTINGS = SiteSettings(
    period=60,
    line=(CountingLine("line", ((0.0, 0.0), (0.0, 6.0))),),
    zone=(Region("zone", OUTLINE),),
    queue=(QueueRegion("queue", OUTLINE, (OUTLINE[1], OUTLINE[2])),),
    area=(Region("area", ((-5.0, 0.0), (5.0, 0.0), (5.0, 6.0), (-5.0, 6.0))),),
    behaviour=BehaviourSettings(valence=True, purpose="to compile its kernels."),
    node=(
        SiteNodeSettings("node", "0" * 64, tuple(SiteCameraSettings(n, 0, 0, 90) for n in "ab")),
    ),
)


def generate_walks(start_time: int) -> pl.DataFrame:
    """Return rows of (time, id, x, y) in time order, for walkers on two alternating routes."""
    ids, steps = np.indices((WALKER_COUNT, 10 * FPS)).reshape(2, -1)
    rng = np.random.default_rng(0)
    lanes = 1.5 + 3 * (np.arange(WALKER_COUNT) // 100 % 2) + rng.uniform(-1, 1, WALKER_COUNT)
    return pl.DataFrame(
        {
            "time": start_time + HEADWAY_SECONDS * ids + steps / FPS,
            "id": ids,
            "x": steps / FPS - 5 + rng.normal(0, 0.02, len(ids)),
            "y": lanes[ids] + rng.normal(0, 0.02, len(ids)),
        }
    ).sort("time")


def run_file_analysis(directory: Path, rows: pl.DataFrame) -> None:
    """Analyze `rows` and learn their behaviour, with ids and without."""
    path = directory / "walks.csv"
    for table, separator in ((rows, " "), (rows.drop("id"), ",")):
        table.write_csv(path, separator=separator)
        job = AnalysisJob([path], ParseOptions(), learn_behaviour=True, test_path=path)
        analyze_files(job, directory / "data", SETTINGS)


def run_live_pipeline(directory: Path, rows: pl.DataFrame) -> None:
    """Deliver `rows` from two cameras, moved to end now, and track and finalize them."""
    now = time.time()
    groups = rows.partition_by("time")[: LIVE_SECONDS * FPS]
    frames = [
        protocol.DetectionFrame(
            index,
            now - LIVE_SECONDS + index / FPS,
            protocol.pack_positions(group.select("x", "y").to_numpy()),
        )
        for index, group in enumerate(groups)
    ]
    mask = b"\xff" * len(protocol.EMPTY_VISIBILITY_MASK)
    batches = [protocol.FrameBatch("boot", name, mask, None, frames) for name in "ab"]
    delivery = protocol.Delivery(
        ticket=1, boot="boot", sent=now, echo=protocol.ClockEcho(now, now), batches=batches
    )
    with open_pipeline(SETTINGS, directory / "data", "cameras", SYSTEM_CLOCK) as pipeline:
        pipeline.handle_delivery("node", protocol.encode_message(delivery))
        pipeline.inbox.commit()
        while pipeline.run_live_step() or pipeline.run_finalizer_step()[0]:
            pass


def main() -> None:
    """Run each workload. The live pipeline uses the model that the file analysis has learned."""
    importlib.import_module("floorflow_hub.supervisor")
    rows = generate_walks(int(time.time()) // 3600 * 3600 - 7200)
    with tempfile.TemporaryDirectory(prefix="floorflow-precompile-") as directory:
        run_file_analysis(Path(directory), rows)
        run_live_pipeline(Path(directory), rows)


if __name__ == "__main__":
    main()
