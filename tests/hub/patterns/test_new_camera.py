"""Tests of rare events in the view of a camera that observed little of the history."""

import numpy as np
import pytest

from floorflow_hub.core.grid import Grid
from floorflow_hub.patterns import discover
from floorflow_sim.scenarios.hall import simulate_hall

PERIOD_COUNT = 3 * 288
CROWD_INDEX = PERIOD_COUNT - 20
CENTERS = Grid(0.5, 0, 0, 40, 40).compute_cell_centers()
IS_NEW_CAMERA_CELL = (CENTERS > 16).all(axis=1)


@pytest.fixture(scope="module")
def hall_maps():
    return simulate_hall(2, PERIOD_COUNT, outlier_fraction=0, class_count=4).maps


@pytest.mark.parametrize(
    ("has_centers", "is_floor_empty"), [(True, False), (False, False), (True, True)]
)
def test_discover_labels_only_crowd_rare_under_one_day_old_camera(
    hall_maps, has_centers, is_floor_empty
):
    coverage = np.ones(hall_maps.shape)
    coverage[:-288, IS_NEW_CAMERA_CELL] = 0
    maps = hall_maps * coverage
    maps[CROWD_INDEX] *= not is_floor_empty
    maps[CROWD_INDEX, np.argsort(np.hypot(*(CENTERS - [18, 18]).T))[:6]] = 1
    findings = discover(
        maps,
        coverage=coverage,
        times=300 * np.arange(PERIOD_COUNT),
        centres=CENTERS if has_centers else None,
    )
    assert np.flatnonzero(findings.status == "rare").tolist() == [CROWD_INDEX]
    assert findings.labels.max() == 4
