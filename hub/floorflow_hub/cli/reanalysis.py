"""A command's one-off analysis of a stored database."""

import sys
import traceback
from pathlib import Path

from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_common.progress import show_progress
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.outputs.report import csv_files
from floorflow_hub.outputs.report.analysis import analyze_area, describe_failure, replace_report
from floorflow_hub.outputs.report.data import AreaReportData
from floorflow_hub.pipeline.pattern_analysis import PatternAnalyzer
from floorflow_hub.storage.patterns import save_pattern_results
from floorflow_hub.storage.series import Series


def update_results(
    database: Database, settings: SiteSettings, staging_directory: Path, *, is_live: bool
) -> list[AreaReportData]:
    """Analyze each area, store its results, and write the report and any CSV files.

    A hub's history (`is_live`) is analyzed only for the last `analysis.days`. It gets no CSV files,
    because they must hold every period. An area that fails is omitted, with its cause on standard
    error and in the report. The error is raised only if no area has results.
    """
    reports = []
    errors = {}
    for series in Series.list_active(database, settings):
        try:
            with show_progress(f"Analysing {series.area_name}") as progress:
                report = analyze_area(
                    series,
                    settings,
                    PatternAnalyzer(settings, is_recurring=False),
                    history_days=settings.analysis.days if is_live else None,
                    progress=progress,
                    shows_small_samples=not is_live,
                )
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # Frees the area's matrices.
            errors[series.area_name] = error
            continue
        if report:
            save_pattern_results(series, report.results)
            reports.append(report)
    if errors and not reports:
        raise next(iter(errors.values()))
    if not (reports or is_live):  # After an edit, a hub's maps may all be in earlier series.
        raise InputError(
            f"no area contains a whole cell of {settings.cell:g} m; "
            "draw the areas larger, or use smaller cells"
        )
    failures = {name: describe_failure(error) for name, error in errors.items()}
    for name, cause in failures.items():
        print(f"{name}: not analysed: {cause}", file=sys.stderr)
    with show_progress("Writing the report"):
        replace_report(staging_directory, settings, reports, failures)
    if not is_live:
        with show_progress("Writing the CSV files"):
            csv_files.write_metric_csvs(staging_directory, database, settings, reports)
            csv_files.write_behaviour_csvs(staging_directory, settings, reports)
    return reports
