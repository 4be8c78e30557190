"""The emotions paper's valence experiment, run through the same files and database as a user's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_hub.analytics.behaviour.zone_sequences import ORIGIN_COLUMNS, SAMPLE_TIME_COLUMN
from floorflow_hub.analytics.tracking.kalman import (
    BIRTH_TIME_COLUMN,
    LAST_SEEN_COLUMN,
    TRACK_ID_COLUMN,
)
from floorflow_hub.cli.analyze import AnalysisJob, analyze_files, build_track_dataset
from floorflow_hub.core.settings import BehaviourSettings, SiteSettings
from floorflow_hub.inputs.files.dataset import FileDataset
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.storage.behaviour import load_inference_model
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.series import Series
from floorflow_sim.scenarios.social_force import SimulatedTracks
from floorflow_sim.scenarios.station import VALENCE_BY_WALKER_TYPE, simulate_station

STATION_SETTINGS = SiteSettings(
    name="Simulated station", behaviour=BehaviourSettings(valence=True, purpose="an experiment.")
)
STAGE_FRACTIONS = {"a quarter of the way": 0.25, "half way": 0.5}  # Of a journey's duration.
FINAL_STAGE = "at the end"
TRAIN_FRACTION = 0.7


@dataclass(frozen=True)
class ValenceResult:
    """The analysis's own scores, and a confusion matrix for each stage of a journey."""

    scores: dict[str, Any]
    confusion_matrices: dict[str, Int64Array]  # Walker counts, by [true, predicted] valence.

    def compute_recalls(self, stage: str) -> Float64Array:
        """Return the recall of each true valence at `stage`, shape (3,)."""
        matrix = self.confusion_matrices[stage]
        return matrix.diagonal() / matrix.sum(axis=1)


def run_valence_experiment(output_directory: Path, seed: int = 0) -> ValenceResult:
    """Train on one simulated station, and score the valence predictions on another.

    Leaves both track files and the analysis results in `output_directory`.
    """
    train_path = write_tracks_csv(simulate_station(2 * seed).tracks, output_directory / "a.csv")
    test_station = simulate_station(2 * seed + 1)
    test_path = write_tracks_csv(test_station.tracks, output_directory / "b.csv")
    job = AnalysisJob([train_path], ParseOptions(), learn_behaviour=True, test_path=test_path)
    scores = analyze_files(job, output_directory, STATION_SETTINGS).scores
    with open_hub_database(output_directory, is_writable=False) as database:
        *_, model = load_inference_model(
            Series.from_area_name(database, STATION_SETTINGS, None), STATION_SETTINGS
        )
    assert model

    test_dataset = build_track_dataset(
        FileDataset([test_path], job.parse_options, STATION_SETTINGS)
    )
    window_results = []
    for window in test_dataset.iterate_crowd_windows(model, STATION_SETTINGS):
        samples = window.second_samples
        valences = model.predict_valences(
            samples,
            window.track_update.select_predictions(samples),
            model.journey_baseline.compute_partial_excess(samples),
        ).argmax(axis=1)
        window_results.append(
            (
                window.sequences.final_states,
                np.c_[samples[:, [TRACK_ID_COLUMN, SAMPLE_TIME_COLUMN]], valences],
            )
        )
    # `predictions` has a row of (track id, time, valence) for each second of each track.
    final_states, predictions = map(np.vstack, zip(*window_results, strict=True))
    final_states = final_states[np.argsort(final_states[:, TRACK_ID_COLUMN])]
    predictions = predictions[np.lexsort((predictions[:, 1], predictions[:, 0]))]

    # The model does not keep the file's ids, so match journeys to walkers by their first position.
    walker_ids, first_rows = np.unique(test_station.tracks.track_ids, return_index=True)
    distances, nearest = KDTree(test_station.tracks.positions[first_rows]).query(
        final_states[:, ORIGIN_COLUMNS]
    )
    assert distances.max() < 1e-4  # Files are parsed to a precision of 0.1 mm.
    true_valences = VALENCE_BY_WALKER_TYPE[test_station.walker_types[walker_ids[nearest]]]
    track_offsets = np.searchsorted(predictions[:, 0], final_states[:, TRACK_ID_COLUMN])
    durations = final_states[:, LAST_SEEN_COLUMN] - final_states[:, BIRTH_TIME_COLUMN]
    valences_by_stage = {
        stage: predictions[track_offsets + (fraction * durations).astype(int), 2]
        for stage, fraction in STAGE_FRACTIONS.items()
    } | {FINAL_STAGE: model.classify_final_valences(final_states)}
    confusion_matrices = {
        stage: np.bincount(3 * true_valences + predicted.astype(int), minlength=9).reshape(3, 3)
        for stage, predicted in valences_by_stage.items()
    }
    return ValenceResult(scores, confusion_matrices)


def write_tracks_csv(tracks: SimulatedTracks, path: Path) -> Path:
    """Write `tracks` with the columns time, id, x and y, and return `path`."""
    x, y = tracks.positions.T
    pl.DataFrame({"time": tracks.times, "id": tracks.track_ids, "x": x, "y": y}).write_csv(path)
    return path


def write_train_test_split(rows: pl.DataFrame, output_directory: Path) -> tuple[Path, Path]:
    """Write the earliest TRAIN_FRACTION of the tracks and the rest; return the two files' paths."""
    ids_by_start = rows.group_by("id").agg(pl.col("time").min()).sort("time", "id")["id"]
    is_train = pl.col("id").is_in(ids_by_start[: int(TRAIN_FRACTION * len(ids_by_start))].implode())
    rows.filter(is_train).write_csv(output_directory / "early.csv")
    rows.filter(~is_train).write_csv(output_directory / "late.csv")
    return output_directory / "early.csv", output_directory / "late.csv"


def load_hermes_tracks(path: Path) -> pl.DataFrame:
    """Load a HERMES experiment's file (16 fps, centimeters), converted to seconds and meters."""
    ids, frames, x, y, _ = np.loadtxt(path).T
    return pl.DataFrame({"time": frames / 16, "id": ids.astype(int), "x": x / 100, "y": y / 100})
