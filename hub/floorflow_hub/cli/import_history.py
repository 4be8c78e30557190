"""`floorflow-hub import`: merges position files into a site's history."""

import tempfile
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import reduce
from itertools import batched
from operator import add
from pathlib import Path
from typing import Any

import msgspec
from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_common.filesystem import STAGING_PREFIX
from floorflow_common.progress import show_progress
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY, format_iso_timestamp
from floorflow_hub.inputs.files.dataset import FileDataset
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.inputs.files.time_columns import MIN_EPOCH_SECONDS
from floorflow_hub.pipeline.batch import ingest_files, read_position_files
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.entities import resolve_settings
from floorflow_hub.storage.merge import MergeSummary, merge_history
from floorflow_hub.storage.stored_settings import save_settings

from .hub_requests import RequestBody, submit_requests
from .options import build_parse_options, load_site

# A row is one period of one area, line, zone or queue. The hub's loop blocks during a request.
MAX_ROWS_PER_REQUEST = 1000


def import_files(
    paths: Sequence[Path], settings_path: Path, file_options: Mapping[str, Any]
) -> list[str]:
    """Ingest `paths` into a temporary database, merge that, and return the lines to print.

    The merge is idempotent, so repeating an interrupted import completes it.
    """
    settings, data_directory = load_site(settings_path)
    options = build_parse_options(settings, file_options)

    def merge_offline(database: Database, body: RequestBody) -> MergeSummary:
        """Merge one batch of staged periods into a stopped hub's database."""
        save_settings(database, resolve_settings(database, settings), is_live=True)
        return merge_history(
            database, settings, data_directory / body["folder"], body["start"], body["end"]
        )

    dataset = read_position_files(paths, options, settings)
    _validate_dataset(dataset, options, settings)
    data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data_directory, prefix=STAGING_PREFIX) as temporary_path:
        staging_directory = Path(temporary_path)
        with open_hub_database(staging_directory, is_writable=True) as database:
            save_settings(database, settings, is_live=False)
            unknown_summary = ingest_files(database, settings, dataset)
        input_summary = dataset.format_summary() + unknown_summary
        period_starts = dataset.period_starts.tolist()
        del dataset  # Frees memory for the analysis.
        with closing(_iter_requests(staging_directory, period_starts, settings)) as bodies:
            responses = submit_requests(data_directory, "/imports", bodies, merge_offline)
    summary = reduce(add, msgspec.convert(responses, list[MergeSummary]))
    return [*input_summary, *_format_merge_summary(summary, period_starts[0], settings)]


def _validate_dataset(dataset: FileDataset, options: ParseOptions, settings: SiteSettings) -> None:
    """Raise InputError if the times are undated or in the future, or the grid gets too large."""
    first_time, last_time = dataset.bounds[:, 0].tolist()
    if first_time < MIN_EPOCH_SECONDS and options.start is None:
        raise InputError(
            f"the files begin at {format_iso_timestamp(first_time, settings.tzinfo)}, so they seem "
            "to have no date; give the time of their first frame with --start"
        )
    if last_time > time.time():
        raise InputError(
            f"the files end at {format_iso_timestamp(last_time, settings.tzinfo)}, which is in the "
            "future; check --timezone and --start"
        )
    camera_positions = [
        (camera.x, camera.y)
        for camera in settings.cameras.values()
        if camera.x is not None and camera.y is not None
    ]
    settings.validate_grid_size(
        [*camera_positions, *dataset.bounds[:, 1:].tolist()] if camera_positions else []
    )


def _iter_requests(
    staging_directory: Path, period_starts: list[int], settings: SiteSettings
) -> Generator[RequestBody]:
    """Yield a request for each batch of staged periods, showing progress as they are consumed."""
    rows_per_period = (
        len(settings.area_names) + len(settings.line) + len(settings.zone) + len(settings.queue)
    )
    batch_size = max(MAX_ROWS_PER_REQUEST // rows_per_period, 1)
    with show_progress("Merging the periods") as on_progress:
        for index, batch in enumerate(batched(period_starts, batch_size, strict=False)):
            yield {"folder": staging_directory.name, "start": batch[0], "end": batch[-1] + 1}
            on_progress(index * batch_size / len(period_starts))


def _format_merge_summary(
    summary: MergeSummary, first_period_start: int, settings: SiteSettings
) -> Iterator[str]:
    """Yield the merge counts, and warnings about partial periods and the retention limits."""
    yield (
        f"Periods added: {summary.added:,}, there already: {summary.known:,}; "
        f"rows added for lines, zones and queues: {summary.figures:,}"
    )
    if summary.partial:
        yield (
            f"Periods that another recording also has part of: {summary.partial:,}. The fuller one "
            "stands; to join the two, import their files in one command."
        )
    age_days = int((time.time() - first_period_start) / SECONDS_PER_DAY) + 1
    for category, retention_days in (
        ("maps", settings.keep.maps_days),
        ("figures", settings.keep.figures_days),
    ):
        if age_days > retention_days:
            yield (
                f"This goes back {age_days:,} days, and a running hub deletes {category} after "
                f"{retention_days:,}; to keep them, raise keep.{category}_days."
            )
