"""Score `floorflow-hub behaviour` on real crowds, with the last 30% of the tracks held out."""

import argparse
import json
import tempfile
from pathlib import Path

import polars as pl

from floorflow_hub.cli.analyze import AnalysisJob, analyze_files
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_sim.evaluation.valence import (
    STATION_SETTINGS,
    load_hermes_tracks,
    write_train_test_split,
)


def print_scores(title: str, train_path: Path, test_path: Path) -> None:
    """Train on `train_path`, with the output beside it, and print the scores on `test_path`."""
    job = AnalysisJob([train_path], ParseOptions(), learn_behaviour=True, test_path=test_path)
    print(title)
    result = analyze_files(job, train_path.with_name("out"), STATION_SETTINGS)
    for name, score in result.scores.items():
        print(f"  {name}: {json.dumps(score)}")


def main() -> None:
    """Score three datasets, and then the model of HERMES free flow on the narrow exit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of real data")
    data_directory = parser.parse_args().data
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for file_name in ("atc_mall.csv", "grand_central.csv"):
            rows = pl.read_csv(data_directory / "positions" / file_name)
            print_scores(file_name, *write_train_test_split(rows, directory))
        free_flow = load_hermes_tracks(data_directory / "formats/hermes_free_flow.txt")
        print_scores("HERMES free flow", *write_train_test_split(free_flow, directory))
        free_flow.write_csv(directory / "free.csv")
        narrow_exit = load_hermes_tracks(data_directory / "formats/hermes_narrow_exit.txt")
        narrow_exit.write_csv(directory / "narrow.csv")
        print_scores(
            "HERMES narrow exit, after free flow", directory / "free.csv", directory / "narrow.csv"
        )


if __name__ == "__main__":
    main()
