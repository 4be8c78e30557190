"""Pattern analysis of one area, and the HTML report of all, for the hub and the commands alike."""

import logging
import math
import sqlite3
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from floorflow_common.errors import InputError
from floorflow_common.filesystem import stage_files
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.patterns.expression import ProgressCallback
from floorflow_hub.pipeline.pattern_analysis import PatternAnalyzer
from floorflow_hub.storage.series import Series

from .data import AreaReportData, load_report_data
from .html_report import REPORT_FILE_NAME, write_report

log = logging.getLogger("floorflow.analysis")

MEMORY_REMEDY = "lower `analysis.days`, use longer periods, or add memory"


def analyze_area(
    series: Series,
    settings: SiteSettings,
    analyzer: PatternAnalyzer,
    *,
    history_days: int | None,
    until: float = math.inf,
    progress: ProgressCallback | None = None,
    shows_small_samples: bool = False,  # Not on a hub, whose report every viewer can read.
) -> AreaReportData | None:
    """Return an area's results and report data, or None if it has no maps. Nothing is stored."""
    analysis = analyzer.analyze_series(series, history_days, progress, until)
    if not analysis:
        return None
    return load_report_data(series, settings, *analysis, shows_small_samples=shows_small_samples)


def describe_failure(error: Exception) -> str:
    """Return the cause of a failed analysis in one line. Log an unexpected one's traceback."""
    if isinstance(error, MemoryError):
        return f"it ran out of memory; {MEMORY_REMEDY}"
    if isinstance(error, zlib.error):
        return f"a stored map is corrupt ({error}); restore a backup"
    if isinstance(error, InputError | OSError | sqlite3.Error):
        return str(error)
    log.error("unexpected error in the analysis", exc_info=error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def replace_report(
    output_directory: Path,
    settings: SiteSettings,
    areas: Sequence[AreaReportData],
    failures: Mapping[str, str],
) -> None:
    """Replace the HTML report atomically. `failures` has the cause for each area that it omits.

    The areas' database must be open.
    """
    with stage_files(output_directory) as staging_directory:
        write_report(staging_directory / REPORT_FILE_NAME, settings, areas, failures)
