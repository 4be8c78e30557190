"""`floorflow-hub analyze` and `behaviour`: turns position files into a directory of results."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_common.filesystem import lock_directory, stage_files
from floorflow_hub.analytics.behaviour.training import TrackDataset
from floorflow_hub.analytics.tracking.tracker import MultiObjectTracker
from floorflow_hub.core.detections import DetectionBuffer
from floorflow_hub.core.settings import SiteSettings, load_site_settings
from floorflow_hub.inputs.files.dataset import FileDataset
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.outputs.report import csv_files
from floorflow_hub.outputs.report.data import AreaReportData
from floorflow_hub.pipeline.batch import ingest_files, read_position_files
from floorflow_hub.pipeline.behaviour_training import train_and_evaluate
from floorflow_hub.storage.database import DATABASE_FILE_NAME, open_hub_database
from floorflow_hub.storage.edits import copy_edits
from floorflow_hub.storage.stored_settings import load_stored_settings, save_settings

from .options import build_parse_options, override_settings, parse_line_option
from .reanalysis import update_results


@dataclass(frozen=True)
class AnalysisJob:
    """The input files of one run, and whether to train and score the behaviour model."""

    input_paths: Sequence[Path]
    parse_options: ParseOptions
    learn_behaviour: bool = False
    test_path: Path | None = None  # Held-out tracks for scoring the model.

    def list_output_file_names(self, settings: SiteSettings) -> set[str]:
        """Return the names of the files that the job writes, besides the report and database."""
        return {
            *csv_files.list_metric_file_names(settings),
            *(csv_files.BEHAVIOUR_FILE_NAMES if self.learn_behaviour else ()),
            *([csv_files.SCORES_FILE_NAME] if self.test_path else ()),
        }


class AnalysisJobResult(NamedTuple):
    """What a run read and computed."""

    input_summary: list[str]  # Printable lines that describe the input files.
    area_reports: list[AreaReportData]
    scores: dict[str, Any]  # Empty unless the job learns behaviour.


def run_analyze_command(
    input_paths: Sequence[Path],
    output_directory: Path,
    settings_path: Path | None,
    *,
    file_options: Mapping[str, Any],
    grid_options: Mapping[str, object],
    line_options: Sequence[str],
    analysis_options: Mapping[str, object],
) -> None:
    """Override the settings with the options of `analyze`, run it, and print a summary."""
    settings = _load_settings_or_default(input_paths, settings_path)
    lines = [*msgspec.to_builtins(settings.line), *map(parse_line_option, line_options)]
    settings = override_settings(
        settings,
        {**grid_options, "timezone": file_options["timezone"], "line": lines},
        analysis_options,
    )
    if settings.analysis.method != "paper" and any(
        analysis_options[name] is not None for name in ("p", "gamma", "nsi")
    ):
        raise InputError("--p, --gamma and --nsi belong to the paper's method; add --method paper")
    job = AnalysisJob(input_paths, build_parse_options(settings, file_options))
    input_summary, area_reports, _ = analyze_files(job, output_directory, settings)
    area_summary = (line for report in area_reports for line in report.format_summary())
    print(*input_summary, *area_summary, f"Report: {output_directory / 'report.html'}", sep="\n")


def run_behaviour_command(
    input_paths: Sequence[Path],
    output_directory: Path,
    settings_path: Path | None,
    *,
    file_options: Mapping[str, Any],
    test_path: Path | None,
    valence: bool,
) -> None:
    """Override the settings with the options of `behaviour`, run it, and print a summary."""
    settings = _load_settings_or_default(input_paths, settings_path)
    behaviour = msgspec.to_builtins(settings.behaviour)
    if valence:
        behaviour = {"purpose": "asked for with --valence.", **behaviour, "valence": True}
    settings = override_settings(
        settings, {"timezone": file_options["timezone"], "behaviour": behaviour}, {}
    )
    parse_options = build_parse_options(settings, file_options)
    job = AnalysisJob(input_paths, parse_options, learn_behaviour=True, test_path=test_path)
    input_summary, area_reports, scores = analyze_files(job, output_directory, settings)
    print(
        *input_summary,
        *_format_behaviour_summary(area_reports, scores),
        f"Report: {output_directory / 'report.html'}",
        sep="\n",
    )


def _load_settings_or_default(
    input_paths: Sequence[Path], settings_path: Path | None
) -> SiteSettings:
    """Load `settings_path`, or without one return default settings named after the inputs."""
    name = ", ".join(path.stem for path in input_paths)[:200]
    return load_site_settings(settings_path) if settings_path else SiteSettings(name=name)


def analyze_files(
    job: AnalysisJob, output_directory: Path, settings: SiteSettings
) -> AnalysisJobResult:
    """Run `job`, and write either all of its results to `output_directory` or none.

    User edits in an earlier run's database are kept, and its obsolete output files are deleted.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file; give --out a directory")
    input_paths = [path.resolve() for path in (*job.input_paths, job.test_path) if path]
    output_names = job.list_output_file_names(settings)
    for name in output_names:
        if (output_directory / name).resolve() in input_paths:
            raise InputError(f"the results would overwrite {name}; give another --out")
    dataset = read_position_files(
        job.input_paths, job.parse_options, settings, requires_tracks=job.learn_behaviour
    )
    test_dataset = (
        read_position_files([job.test_path], job.parse_options, settings, requires_tracks=True)
        if job.test_path
        else None
    )
    summary = dataset.format_summary() + (test_dataset.format_summary() if test_dataset else [])
    with (
        lock_directory(output_directory, is_private=False),
        stage_files(output_directory) as staging_directory,
        open_hub_database(staging_directory, is_writable=True) as database,
    ):
        obsolete_names = _copy_previous_edits(output_directory, database, settings) - output_names
        save_settings(database, settings, is_live=False)
        track_buffer = DetectionBuffer(len(dataset)) if job.learn_behaviour else None
        coverage = dataset.coverage
        summary += ingest_files(database, settings, dataset, track_buffer)
        del dataset  # Frees memory for the analysis.
        scores = {}
        if track_buffer:
            scores = train_and_evaluate(
                database,
                settings,
                TrackDataset(track_buffer.get_detections(), [coverage]),
                build_track_dataset(test_dataset) if test_dataset else None,
            )
        if test_dataset:
            (staging_directory / csv_files.SCORES_FILE_NAME).write_text(
                json.dumps(scores, indent=2) + "\n"
            )
        reports = update_results(database, settings, staging_directory, is_live=False)
        database.disable_wal()  # Leaves a single file, which also opens on read-only media.
    for name in obsolete_names:
        if (output_directory / name).resolve() not in input_paths:
            (output_directory / name).unlink(missing_ok=True)
    return AnalysisJobResult(summary, reports, scores)


def build_track_dataset(dataset: FileDataset) -> TrackDataset:
    """Collect all detections of `dataset`, with the tracker's ids."""
    track_buffer = DetectionBuffer(len(dataset))
    tracker = MultiObjectTracker()
    for _, _, detections, _ in dataset.iter_period_batches():
        track_buffer.append_detections(
            replace(detections, track_ids=tracker.link_detections(detections))
        )
    return TrackDataset(track_buffer.get_detections(), [dataset.coverage])


def _copy_previous_edits(
    output_directory: Path, new_database: Database, settings: SiteSettings
) -> set[str]:
    """Copy user edits from an earlier run's database, and return that run's output file names."""
    if not (output_directory / DATABASE_FILE_NAME).exists():
        return set()
    from floorflow_hub.storage.inventory import has_behaviour_models  # It imports ZeroMQ.

    with open_hub_database(output_directory, is_writable=False) as old_database:
        old_settings, is_live = load_stored_settings(old_database)
    if is_live:
        raise InputError(
            f"{output_directory} holds a hub's own history; give --out another directory"
        )
    # Reopened as writable, because it may need a migration.
    with open_hub_database(output_directory, is_writable=True) as old_database:
        copy_edits(old_database, new_database, settings)
        behaviour_names = (*csv_files.BEHAVIOUR_FILE_NAMES, csv_files.SCORES_FILE_NAME)
        return {
            *csv_files.list_metric_file_names(old_settings),
            *(behaviour_names if has_behaviour_models(old_database) else ()),
        }


def _format_behaviour_summary(
    area_reports: Sequence[AreaReportData], scores: Mapping[str, Any]
) -> Iterator[str]:
    """Yield the lines that `behaviour` prints: each area's model, then any test scores."""
    for history, _, _, behaviour, _ in area_reports:
        if behaviour and behaviour.model:
            layout = behaviour.model.layout
            route_count = sum(
                route.seconds is not None for route in behaviour.route_metrics.values()
            )
            yield (
                f"{history.area_name}: journeys: {behaviour.model.journey_count}, "
                f"zones: {len(layout.zones)}, entrances: {len(layout.entrances)}, "
                f"routes: {route_count}"
            )
        elif behaviour:
            yield f"{history.area_name}: nothing learned: {behaviour.learning_progress}"
    if not scores["steps"]:
        return
    yield (
        f"Test: next zone {scores['next_zone']:.1%} (order-3 Markov chain "
        f"{scores['next_zone_markov3']:.1%}), destination {scores['destination']:.1%}"
    )
    alerts = [f"{alert_type}: {count}" for alert_type, count in scores["alerts"].items() if count]
    yield f"Test: alerts: {', '.join(alerts) or 'none'}"
    for group, fractions in scores.get("valence", {}).items():
        percentages = ", ".join(
            f"{label} {fraction:.0%}"
            for label, fraction in fractions.items()
            if fraction is not None
        )
        yield f"Test: valence of the {group}: {percentages or 'withheld below 5 people'}"
