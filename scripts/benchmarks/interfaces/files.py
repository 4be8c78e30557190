"""Benchmarks of the commands that read position files."""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import peers
import polars as pl

from floorflow_common import settings_file
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.pipeline.batch import ingest_files, read_position_files
from floorflow_hub.storage.database import open_hub_database
from floorflow_sim.scenarios.checkpoint import EXIT_LINE

from .measure import BenchmarkResult, add_peer_timing, measure_median_seconds, time_command
from .recordings import (
    FORMAT_WRITERS,
    LINE_ZONE_QUEUE_SETTINGS,
    LINE_ZONE_SETTINGS,
    ZONE_OUTLINE,
    simulate_recording,
    write_recording,
)

FILE_FORMATS_WORKLOAD = "500,000 rows, with a line and a zone"
LARGE_FILES_WORKLOAD = "5 million rows with ids; ten times that is two weeks of the checkpoint"
PEDPY_FORMATS = "PeTrack text", "HDF5", "JuPedSim"


def benchmark_file_formats(directory: Path, scale: float) -> Iterator[BenchmarkResult]:
    """Time `analyze` on every format, against PedPy where possible, then the other commands."""
    rows = simulate_recording(round(500_000 * scale))
    settings_file.create_settings_file(directory / "site.toml", LINE_ZONE_SETTINGS)
    for format_name in FORMAT_WRITERS:
        path = write_recording(rows, format_name, directory)
        result = _time_analyze(directory, path, format_name, "--site", "site.toml")
        if format_name not in PEDPY_FORMATS:
            yield result
            continue
        yield add_peer_timing(
            result, "PedPy", peers.compute_pedpy_metrics, str(path), EXIT_LINE, ZONE_OUTLINE
        )
        yield _time_without_startup(result, path, format_name)
    path = write_recording(rows, "CSV", directory)
    yield time_command(directory, "floorflow-hub behaviour", path, "--out", "model")
    for case_name in ("to a stopped hub", "the same again"):
        yield time_command(directory, "floorflow-hub import", path, case_name=case_name)


def benchmark_large_files(directory: Path, scale: float) -> Iterator[BenchmarkResult]:
    """Time `analyze` on five formats with the default settings, then on CSV with counting."""
    rows = simulate_recording(round(5_000_000 * scale))
    settings_file.create_settings_file(directory / "site.toml", LINE_ZONE_QUEUE_SETTINGS)
    for format_name in ("ISO 8601 times", "shuffled", "gzip", "Parquet", "CSV"):
        path = write_recording(rows, format_name, directory)
        yield _time_analyze(directory, path, format_name)
    yield _time_analyze(
        directory, path, "CSV, with a line, a zone and a queue", "--site", "site.toml"
    )


def _time_analyze(directory: Path, path: Path, case_name: str, *options: str) -> BenchmarkResult:
    """Time `floorflow-hub analyze` on `path`, after deleting the output in `directory`/out."""
    shutil.rmtree(directory / "out", ignore_errors=True)
    return time_command(
        directory, "floorflow-hub analyze", path, "--out", "out", *options, case_name=case_name
    )


def _time_without_startup(
    command_result: BenchmarkResult, path: Path, format_name: str
) -> BenchmarkResult:
    """Time floorflow and PedPy on `path` in this process, with their libraries already imported.

    The peak memory is copied from `command_result`. PedPy's crossing count must be within 2% of
    the one in that command's output.
    """

    def ingest_file() -> None:
        """Ingest `path` into a temporary database."""
        with (
            tempfile.TemporaryDirectory() as output_directory,
            open_hub_database(Path(output_directory), is_writable=True) as database,
        ):
            ingest_files(
                database,
                LINE_ZONE_SETTINGS,
                read_position_files([path], ParseOptions(), LINE_ZONE_SETTINGS),
            )

    run_pedpy = partial(peers.compute_pedpy_metrics, str(path), EXIT_LINE, ZONE_OUTLINE)
    inward_count = pl.read_csv(path.with_name("out") / "counts.csv")["in"].sum()
    assert 0.98 < run_pedpy() / float(inward_count) < 1.02  # This call also imports PedPy.
    pedpy_seconds = measure_median_seconds(run_pedpy, 1)
    return BenchmarkResult(
        f"Loading, counting and density alone, {format_name}",
        measure_median_seconds(ingest_file, 3),
        command_result.peak_megabytes,
        ("PedPy", pedpy_seconds),
    )
