"""Batch ingestion: stores the occupancy maps and flow metrics of recorded positions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from sqlite_utils import Database

from floorflow_common.progress import show_progress
from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.analytics.counting.window import count_period_batch
from floorflow_hub.analytics.occupancy import compute_occupancy
from floorflow_hub.core.concurrency import prefetch_items
from floorflow_hub.core.detections import DetectionBuffer
from floorflow_hub.core.observations import PeriodBatch
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.inputs.files.dataset import FileDataset
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.storage.counts import save_flow_metrics
from floorflow_hub.storage.periods import DataOrigin, save_periods


def read_position_files(
    paths: Sequence[Path],
    options: ParseOptions,
    settings: SiteSettings,
    *,
    requires_tracks: bool = False,
) -> FileDataset:
    """Open position files. They must be trackable if required, or if there are lines or queues."""
    with show_progress("Reading positions"):
        dataset = FileDataset(paths, options, settings)
    if requires_tracks or settings.line or settings.queue:
        dataset.validate_trackable()
    return dataset


def ingest_files(
    database: Database,
    settings: SiteSettings,
    dataset: FileDataset,
    track_buffer: DetectionBuffer | None = None,
) -> list[str]:
    """Return the result of `ingest_period_batches` on all of `dataset`, showing its progress."""
    with show_progress("Mapping and counting people") as report_progress:

        def iterate_batches() -> Iterator[PeriodBatch]:
            """Yield the dataset's batches, reporting the fraction of periods before each."""
            for batch in dataset.iter_period_batches():
                report_progress(
                    np.searchsorted(dataset.period_starts, batch.period_starts[0])
                    / len(dataset.period_starts)
                )
                yield batch

        return ingest_period_batches(database, settings, iterate_batches(), "file", track_buffer)


def ingest_period_batches(
    database: Database,
    settings: SiteSettings,
    batches: Iterable[PeriodBatch],
    origin: DataOrigin,
    track_buffer: DetectionBuffer | None,
) -> list[str]:
    """Compute and store the maps and metrics of `batches`, in one transaction.

    A worker thread computes the next batch's maps while the current batch is counted. The
    detections are appended to `track_buffer` with their track ids. Returns a printable line for
    each shape that has unknown figures, with the reason.
    """
    counter = FlowCounter(settings)
    unknown_counts: Counter[tuple[str, str]] = Counter()
    mapped_batches = (
        (batch, list(compute_occupancy(batch.sources, settings, batch.period_starts)))
        for batch in batches
    )
    with database.atomic():
        for batch, periods in prefetch_items(mapped_batches):
            metrics = []
            arrivals_by_start = {}
            for start_time, (result, detections) in zip(
                batch.period_starts.tolist(), count_period_batch(counter, batch), strict=True
            ):
                metrics.append(result.metrics)
                arrivals_by_start[start_time] = result.arrival_counts
                unknown_counts.update(result.unknown_reasons.items())
                if track_buffer:
                    track_buffer.append_detections(detections)
            save_flow_metrics(database, settings.period, metrics)
            completed = (p.attach_arrival_count(arrivals_by_start[p.start_time]) for p in periods)
            save_periods(database, settings, completed, origin)
    return [
        f"{shape}: not counted in {count:,} period{'s' * (count > 1)}, as {reason}"
        for (shape, reason), count in unknown_counts.items()
    ]
