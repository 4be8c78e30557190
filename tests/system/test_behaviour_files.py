"""`floorflow-hub behaviour`, its output files and the `Predictor` that loads its model."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import polars as pl
import pytest

from floorflow_common.errors import InputError
from floorflow_hub.core.settings import load_site_settings
from floorflow_hub.predictor import Predictor
from floorflow_sim.evaluation.valence import load_hermes_tracks, write_train_test_split
from support.commands import run_command, run_failing_command, run_hub_in_process
from support.hall import (
    EAST_POSITION,
    MIDDLE_POSITION,
    WEST_POSITION,
    build_timed_trajectory,
    generate_baseline_trajectories,
    save_trajectories_csv,
)
from support.manual import extract_code_blocks

HERMES_OPTIONS = "--fps", 16, "--unit", "cm", "--columns", "id,frame,x,y,z"


def train_and_score(train_path, test_path, output_directory, *options):
    """Run `behaviour` with --test, and return the contents of scores.json."""
    run_hub_in_process(
        "behaviour", train_path, "--test", test_path, "--out", output_directory, *options
    )
    return json.loads((output_directory / "scores.json").read_text())


@pytest.mark.parametrize(("name", "min_accuracy"), [("atc_mall", 0.8), ("grand_central", 0.76)])
def test_behaviour_model_beats_baselines_on_real_crowds(real_data, tmp_path, name, min_accuracy):
    rows = pl.read_csv(real_data / f"positions/{name}.csv")
    scores = train_and_score(*write_train_test_split(rows, tmp_path), tmp_path)
    assert scores["next_zone"] >= max(min_accuracy, scores["next_zone_markov3"] + 0.05)
    assert scores["destination"] > scores["destination_by_origin"] + 0.15
    assert scores["destination_when_sure"] >= 0.8
    for errors in scores["forecast"].values():
        assert errors["rms_error"] < errors["rms_error_no_change"]
        assert errors["mean_error"] < errors["mean_error_no_change"]
    assert sum(scores["alerts"].values()) == 0


def test_behaviour_reports_negative_valence_and_alert_for_real_jam(real_data, tmp_path):
    free_path = real_data / "formats/hermes_free_flow.txt"
    narrow_path = real_data / "formats/hermes_narrow_exit.txt"
    jam_scores = train_and_score(free_path, narrow_path, tmp_path, "--valence", *HERMES_OPTIONS)
    assert min(fractions["negative"] for fractions in jam_scores["valence"].values()) > 0.7
    assert pl.read_csv(tmp_path / "alerts.csv").select("tracks", "kind").rows() == [
        ("tested", "stop")
    ]
    options = "--fps", 16, "--columns", "id,frame,x,y", "--out", tmp_path
    assert "--unit" in run_failing_command("hub", "behaviour", free_path, *options)
    calm_scores = train_and_score(
        *write_train_test_split(load_hermes_tracks(free_path), tmp_path), tmp_path, "--valence"
    )
    assert max(fractions["negative"] for fractions in calm_scores["valence"].values()) < 0.1
    assert pl.read_csv(tmp_path / "alerts.csv").is_empty()


@pytest.fixture(scope="module")
def hall_directory(tmp_path_factory):
    """Train on usual.csv and test on jam.csv, with valence, into out/."""
    directory = tmp_path_factory.mktemp("hall")
    jam_trajectories = [
        build_timed_trajectory(
            i / 2, [WEST_POSITION, MIDDLE_POSITION, EAST_POSITION], pause_seconds=20
        )
        for i in range(30)
    ]
    save_trajectories_csv(generate_baseline_trajectories(700), directory / "usual.csv")
    train_and_score(
        directory / "usual.csv",
        save_trajectories_csv(jam_trajectories, directory / "jam.csv"),
        directory / "out",
        "--valence",
    )
    return directory


def test_behaviour_writes_model_to_report_and_csv_files(hall_directory):
    report = (hall_directory / "out/report.html").read_text()
    for text in (
        "A to B",
        "State ",
        "Sudden stop",
        "Valence over time",
        "not a measure of feeling",
    ):
        assert text in report
    routes = pl.read_csv(hall_directory / "out/routes.csv")
    assert routes.select("origin", "destination", "walkers").rows() == [
        ("A", "B", 525),
        ("A", "C", 175),
    ]
    crowd = pl.read_csv(hall_directory / "out/crowd.csv")
    assert crowd.filter(pl.col("people") < 4, tracks="tested")["valence"].unique().to_list() == [
        None
    ]
    assert (
        pl.read_csv(hall_directory / "out/layout.csv")["kind"].to_list()
        == ["entrance"] * 3 + ["zone"] * 100
    )


def test_predictor_predicts_each_frame_and_rejects_invalid_input(hall_directory):
    predictor = Predictor(hall_directory / "out")
    assert len(predictor.update(-0.2, [], []).ids) == 0
    for timestamp in np.arange(0, 6, 0.2):
        prediction = predictor.update(timestamp, [17], [(1.3 * timestamp, 2)])
    assert (prediction.ids.tolist(), predictor.entrances[prediction.destinations.argmax()]) == (
        [17],
        "B",
    )
    assert predictor.zones[prediction.next_zones[0], 0] > predictor.zones[prediction.zones[0], 0]
    for arguments in (
        (5, [1], [(0, 0)]),
        (7, ["a"], [(0, 0)]),
        (7, [1], [(0, np.nan)]),
        (7, [1, 2], [(0, 0)]),
    ):
        with pytest.raises(ValueError, match=r"integer array|finite"):
            predictor.update(*arguments)


def test_manual_behaviour_examples_run(hall_directory, tmp_path, monkeypatch, capsys):
    (tmp_path / "results").symlink_to(hall_directory / "out")
    monkeypatch.chdir(tmp_path)
    exec(extract_code_blocks("python.md", "python", "Predictor")[0], {})
    assert capsys.readouterr().out.startswith("B 0.9")
    (tmp_path / "site.toml").write_text(extract_code_blocks("operate.md", "toml", "Valence")[0])
    assert load_site_settings(tmp_path / "site.toml").behaviour.valence


def test_behaviour_tracks_without_ids_and_omits_valence_without_option(hall_directory, tmp_path):
    sparse_path = save_trajectories_csv(
        generate_baseline_trajectories(60, interval_seconds=4), tmp_path / "sparse.csv"
    )
    pl.read_csv(sparse_path).drop("id").write_csv(sparse_path)
    assert "valence" not in train_and_score(sparse_path, sparse_path, tmp_path)
    assert pl.read_csv(tmp_path / "routes.csv")["walkers"].to_list() == [45, 15]
    assert (
        "valence"
        not in (tmp_path / "crowd.csv").read_text() + (tmp_path / "report.html").read_text().lower()
    )
    with closing(sqlite3.connect(tmp_path / "floorflow.db")) as database:
        assert database.execute("SELECT count(valence), count(*) > 0 FROM crowd").fetchone() == (
            0,
            1,
        )
    assert Predictor(tmp_path).update(0, [1], [(0, 2)]).valences is None


def test_rerun_keeps_route_label_and_deletes_stale_files(hall_directory, tmp_path):
    def read_route_labels():
        """Return the `label` column of routes.csv."""
        return pl.read_csv(tmp_path / "routes.csv")["label"].to_list()

    train_and_score(hall_directory / "usual.csv", hall_directory / "jam.csv", tmp_path, "--valence")
    run_command("hub", "relabel", tmp_path, "a", "B", "positive")
    assert read_route_labels() == ["positive", None]
    assert "A, B, C" in run_failing_command("hub", "relabel", tmp_path, "A", "Q", "normal")
    assert "only a hub" in run_failing_command("hub", "relearn", tmp_path)
    scores = train_and_score(
        hall_directory / "usual.csv", hall_directory / "jam.csv", tmp_path, "--valence"
    )
    assert (read_route_labels(), scores["valence"]["journeys"]["positive"]) == (
        ["positive", None],
        1,
    )
    run_hub_in_process("analyze", hall_directory / "usual.csv", "--out", tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {
        "days.csv",
        "floorflow.db",
        "periods.csv",
        "report.html",
    }
    with pytest.raises(InputError, match="no model yet"):
        Predictor(tmp_path)


def test_behaviour_trains_one_model_per_area(hall_directory, tmp_path):
    outlines = {"=hall": "[[-1,0],[11,0],[11,4],[-1,4]]", "<b>yard": "[[20,0],[30,0],[30,4]]"}
    settings_path = tmp_path / "site.toml"
    settings_path.write_text(
        "".join(
            f'[[area]]\nname = "{name}"\noutline = {outline}\n'
            for name, outline in outlines.items()
        )
    )
    rows = pl.read_csv(hall_directory / "usual.csv")
    yard_row = rows.head(1).with_columns(id=pl.lit(-1, pl.Int64), x=28.0, y=1.0)
    pl.concat([rows, yard_row]).write_csv(tmp_path / "a.csv")
    scores = train_and_score(
        tmp_path / "a.csv", hall_directory / "jam.csv", tmp_path, "--site", settings_path
    )
    assert [area["steps"] for area in scores["areas"].values()] == [scores["steps"], 0]
    assert pl.read_csv(tmp_path / "routes.csv")["area"].unique().to_list() == ["'=hall"]
    assert "after 30 journeys; 0 have ended" in (tmp_path / "report.html").read_text()


def test_behaviour_states_minimum_track_count_with_too_little_data(hall_directory, tmp_path):
    small_path = save_trajectories_csv(generate_baseline_trajectories(12), tmp_path / "few.csv")
    output_directory = tmp_path / "out"
    assert "takes 30 tracks that go 2 m or more, and there are 12" in run_failing_command(
        "hub", "behaviour", small_path, "--out", output_directory
    )
    small_path.write_text("time,id,x,y\n0,1,2,2\n")
    assert "no track of --test" in run_failing_command(
        "hub",
        "behaviour",
        hall_directory / "usual.csv",
        "--test",
        small_path,
        "--out",
        output_directory,
    )
    assert list(output_directory.iterdir()) == []
