"""The simulated station, and the emotions paper's valence experiment on it."""

import numpy as np

from floorflow_sim.evaluation.valence import FINAL_STAGE, run_valence_experiment
from floorflow_sim.scenarios.station import WALKER_TYPES, simulate_station


def test_station_speeds_overlap_for_hurried_and_ordinary_walkers():
    station = simulate_station(0, walker_count=600, duration_seconds=3600)
    tracks = station.tracks
    order = np.argsort(tracks.track_ids, kind="stable")
    paths = np.split(tracks.positions[order], np.flatnonzero(np.diff(tracks.track_ids[order])) + 1)
    speeds = np.array([np.median(np.hypot(*np.diff(path[::5], axis=0).T)) for path in paths])
    hurried_speeds = speeds[station.walker_types == WALKER_TYPES.index("hurried")]
    ordinary_speeds = speeds[station.walker_types == WALKER_TYPES.index("ordinary")]
    assert np.quantile(hurried_speeds, 0.08) < np.quantile(ordinary_speeds, 0.92)


def test_valence_experiment_reaches_documented_accuracy(tmp_path):
    result = run_valence_experiment(tmp_path)
    assert result.confusion_matrices[FINAL_STAGE].sum() == 3000
    # The bounds hold for this seed. Over the 10 documented runs the lowest recalls are 0.872, 0.863
    # and 0.907, so 2 of those runs would miss the target of 0.87 for the normal class.
    positive_recall, normal_recall, negative_recall = result.compute_recalls(FINAL_STAGE)
    assert positive_recall >= 0.872
    assert normal_recall >= 0.87
    assert negative_recall >= 0.907
    assert result.scores["next_zone"] >= 0.88
    state_scores = result.scores["crowd_state"]  # By horizon in seconds.
    assert state_scores["1"]["right"] >= 0.9
    assert all(scores["right"] > scores["stays_the_same"] for scores in state_scores.values())
    assert sum(result.scores["alerts"].values()) == 0
