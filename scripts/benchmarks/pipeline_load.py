"""Measure the processor time of a hub's pipeline under load, in process and in simulated time.

It has the site of `load.py`, without sockets, web requests or pattern analysis. Simulated time
advances by the processor time that each iteration takes, so other processes hardly affect it.
"""

import argparse
import gc
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from floorflow_common import protocol
from floorflow_edge.service.main_loop import BATCH_INTERVAL_SECONDS
from floorflow_hub.application import open_pipeline
from floorflow_hub.pipeline.site_pipeline import SitePipeline
from floorflow_hub.pipeline.snapshot import StoredMetricsCache
from floorflow_hub.service.main_loop import MIN_COMMIT_INTERVAL_SECONDS
from floorflow_hub.service.monitor import SNAPSHOT_TTL_SECONDS
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.series import Series
from floorflow_sim.harness.deliveries import build_utc_delivery
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.load_generator import LaneFrameSource
from floorflow_sim.harness.simulated_clock import SimulatedClock

START_TIME = 1_800_000_000  # A multiple of every usual period.
WARMUP_PERIODS = 2.9  # An area learns its zones from the first period, and routes from the second.


class StageTimer:
    """Sums each stage's processor time, and advances a simulated clock by it."""

    def __init__(self, clock: SimulatedClock) -> None:
        self._clock = clock
        self.total_seconds = defaultdict[str, float](float)
        self.max_seconds = defaultdict[str, float](float)

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        start_seconds = time.process_time()
        yield
        seconds = time.process_time() - start_seconds
        self.total_seconds[stage] += seconds
        self.max_seconds[stage] = max(self.max_seconds[stage], seconds)
        self._clock.advance_time(seconds)


def run_main_loop(
    pipeline: SitePipeline, clock: SimulatedClock, source: LaneFrameSource, end_time: float
) -> tuple[StageTimer, list[float]]:
    """Schedule the stages as `HubService` does. Return their times and the snapshots' ages."""
    timer = StageTimer(clock)
    nodes = pipeline.settings.node
    stored_metrics = StoredMetricsCache(pipeline.database, pipeline.settings, clock.utc_time)
    send_times = clock.utc_time + BATCH_INTERVAL_SECONDS * np.arange(len(nodes)) / len(nodes)
    commit_time = snapshot_time = 0.0
    is_busy = needs_layouts = False
    ages: list[float] = []
    while clock.utc_time < end_time:
        if not is_busy:
            clock.advance_time(max(max(commit_time, send_times.min().item()) - clock.utc_time, 0))
        if (now := clock.utc_time) >= commit_time:
            payloads = {}
            for i in np.flatnonzero(send_times <= now).tolist():
                delivery = build_utc_delivery([source.generate_batch(i, send_times[i])], now)
                payloads[nodes[i].name] = protocol.encode_message(delivery)
                send_times[i] = max(send_times[i] + BATCH_INTERVAL_SECONDS, now)
            with timer.measure_stage("receive"):
                for node_name, payload in payloads.items():
                    pipeline.handle_delivery(node_name, payload)
            with timer.measure_stage("commit"):
                pipeline.inbox.commit()
            commit_time = clock.utc_time + MIN_COMMIT_INTERVAL_SECONDS
        with timer.measure_stage("live"):
            is_busy = pipeline.run_live_step()
        if clock.utc_time >= snapshot_time:
            with timer.measure_stage("snapshot"):
                snapshot = pipeline.build_snapshot(stored_metrics, clock.utc_time)
                pipeline.encode_positions()
            snapshot_time = clock.utc_time + SNAPSHOT_TTL_SECONDS
            if snapshot.time or ages:
                ages.append(clock.utc_time - (snapshot.time or -np.inf))
        with timer.measure_stage("finalize"):
            has_worked, has_stored = pipeline.run_finalizer_step()
        is_busy |= has_worked
        needs_layouts |= has_stored
        if needs_layouts and not has_worked:
            needs_layouts = False
            fit_missing_layouts(pipeline)
    return timer, ages


def fit_missing_layouts(pipeline: SitePipeline) -> None:
    """Give each area its learned zones, as the pattern analysis would."""
    trainer = pipeline.finalizer.trainer
    for series in Series.list_active(pipeline.database, pipeline.settings):
        if not trainer.area_trainers[series.area_name].model and (history := load_history(series)):
            trainer.refit_layout_if_better(series, history.compute_overall_map())


def run_site(
    camera_count: int, people_count: int, period_seconds: int, period_count: int
) -> tuple[StageTimer, list[float]]:
    """Run a site until it has learned its routes, and then measure `period_count` periods."""
    with tempfile.TemporaryDirectory() as directory:
        settings = build_lane_settings(Path(directory), camera_count, period_seconds)
        clock = SimulatedClock(START_TIME)
        source = LaneFrameSource(camera_count, START_TIME, people_count // 10)
        with open_pipeline(settings, Path(directory), "simulated centroids", clock) as pipeline:
            run_main_loop(pipeline, clock, source, START_TIME + WARMUP_PERIODS * period_seconds)
            end_time = clock.utc_time + period_count * period_seconds
            return run_main_loop(pipeline, clock, source, end_time)


def main() -> None:
    """Print one result for each camera count and people count."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cameras", type=int, nargs="*", default=[7, 256, 1024])
    parser.add_argument(
        "--people", type=int, nargs="+", default=[10], help="in each frame; a multiple of 10"
    )
    parser.add_argument("--period", type=int, default=20)
    parser.add_argument("--periods", type=int, default=3, help="the number that is measured")
    options = parser.parse_args()
    gc.set_threshold(50_000)  # As in the hub's own process.
    run_site(32, 10, 30, 1)  # Loads the kernels.
    for camera_count in options.cameras:
        for people_count in options.people:
            timer, ages = run_site(camera_count, people_count, options.period, options.periods)
            duration_seconds = options.period * options.periods
            print(
                f"{camera_count} cameras, {people_count} people a frame: "
                f"{sum(timer.total_seconds.values()) / duration_seconds:.1%} of a core; "
                f"live figures {np.median(ages):.2f} s old, at most {max(ages):.2f}"
            )
            for stage, seconds in timer.total_seconds.items():
                print(
                    f"  {stage}: {seconds / duration_seconds:.1%}; "
                    f"longest step {1000 * timer.max_seconds[stage]:.0f} ms",
                    flush=True,
                )


if __name__ == "__main__":
    main()
