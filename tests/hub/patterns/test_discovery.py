"""Pattern discovery on simulated halls, and its subspace, spectral and residual computations."""

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import block_diag, subspace_angles

from floorflow_hub.patterns import discover
from floorflow_hub.patterns.default_method import PatternModel
from floorflow_hub.patterns.occupancy_matrix import OccupancyMatrix
from floorflow_hub.patterns.residuals import ResidualCalculator
from floorflow_hub.patterns.spectral import LaplacianSpectrum
from floorflow_hub.patterns.subspaces import compute_basis, compute_nsi_matrix
from floorflow_sim.evaluation.rare_events import score_clustering
from floorflow_sim.scenarios.hall import simulate_hall

TIMES = np.arange(576) * 300  # The period starts of a default hall: two days.


@pytest.fixture(scope="module")
def hall():
    return simulate_hall(1, outlier_fraction=0)


def assert_labels_match(true_labels, findings, max_error_rate=0.002, min_outlier_f1=0.98):
    """Assert that `findings` has the classes and outliers of `true_labels`."""
    score = score_clustering(true_labels, findings.labels)
    assert score.cluster_count == findings.labels.max() == true_labels.max()
    assert score.error_rate <= max_error_rate
    assert score.outlier_f1 >= min_outlier_f1
    assert ((findings.status == "regular") == (findings.labels > 0)).all()


def subsample_maps(maps, probability):
    """Keep each occupied second of the 300 s `maps` with `probability`."""
    return np.random.default_rng(0).binomial(np.rint(maps * 300).astype(int), probability) / 300


@pytest.mark.parametrize("outlier_fraction", [0, 0.03, 0.2, 0.6])
def test_discover_finds_classes_and_outliers_without_parameters(outlier_fraction):
    # With this seed, the paths of class 1 are a subset of those of class 2.
    hall = simulate_hall(2, outlier_fraction=outlier_fraction)
    assert_labels_match(hall.labels, discover(hall.maps))


def test_discover_labels_small_classes_and_busy_periods_regular():
    hall = simulate_hall(3, class_size_ratio=20, arrival_rate_ratio=8)
    assert np.bincount(hall.labels).min() < 0.02 * len(hall.labels)
    assert_labels_match(hall.labels, discover(hall.maps), max_error_rate=0.01, min_outlier_f1=0.95)


def test_discover_finds_one_pattern_for_one_class_at_two_arrival_rates():
    maps = simulate_hall(
        4, class_count=1, outlier_fraction=0, period_count=300, arrival_rate_ratio=1.5
    ).maps
    maps[::2] = subsample_maps(maps[::2], 0.15)
    assert set(discover(maps).labels) == {1}


def test_discover_is_independent_of_period_order_without_times():
    hall = simulate_hall(5, period_count=300, class_count=5)
    order = np.argsort(hall.labels)
    original = discover(hall.maps)
    reordered = discover(hall.maps[order])
    assert score_clustering(original.labels[order], reordered.labels).error_rate == 0
    assert (original.status[order] == reordered.status).all()


@pytest.mark.parametrize("outage_cells", [np.s_[:, :14], np.s_[14:26, :], np.s_[20:, 20:]])
@pytest.mark.parametrize("period_count", [6, 288])
def test_discover_adds_no_pattern_or_rare_period_for_camera_outage(
    hall, outage_cells, period_count
):
    coverage = np.ones((576, 40, 40))
    coverage[100 : 100 + period_count, *outage_cells] = 0
    coverage = coverage.reshape(576, -1)
    findings = discover(hall.maps * coverage, coverage=coverage, times=TIMES)
    assert findings.labels.max() == 10
    assert "rare" not in findings.status
    assert score_clustering(hall.labels, findings.labels).error_rate < 0.05


def test_discover_adds_no_rare_period_for_new_camera(hall):
    coverage = np.ones((576, 1600))
    coverage[:570, :500] = 0
    assert "rare" not in discover(hall.maps * coverage, coverage=coverage, times=TIMES).status


def test_discover_distinguishes_partly_observed_unobserved_and_quiet_periods(hall):
    maps = hall.maps.copy()
    coverage = np.ones((576, 1600))
    coverage[:20] = 0.4
    maps[:20] = subsample_maps(maps[:20], 0.4)
    coverage[20:25] = 0
    maps[25:30] = 0
    maps[29, 700:710] = 1 / 300
    findings = discover(maps, coverage=coverage)
    assert findings.status[:30].tolist() == ["regular"] * 20 + ["no-data"] * 5 + ["quiet"] * 5
    assert np.isfinite(findings.irregularity).all()


@pytest.mark.parametrize("period_count", [1, 3, 12, 13])
def test_discover_labels_single_event_rare_for_up_to_one_hour(hall, period_count):
    maps = hall.maps.copy()
    event_indices = list(range(200, 200 + period_count))
    maps[event_indices, 41:47] = 0.9
    findings = discover(maps, times=TIMES)
    assert np.flatnonzero(findings.status == "rare").tolist() == event_indices
    assert findings.labels.max() == 10


def test_discover_labels_new_class_rare_until_it_recurs(hall):
    new_maps = simulate_hall(9, class_count=1, outlier_fraction=0, period_count=12).maps
    maps = hall.maps.copy()
    maps[100:106] = new_maps[:6]
    assert set(discover(maps, times=TIMES).status[100:106]) == {"rare"}
    maps[400:406] = new_maps[6:]
    labels = discover(maps, times=TIMES).labels
    assert np.flatnonzero(labels == 11).tolist() == [*range(100, 106), *range(400, 406)]


def test_pattern_model_labels_later_periods_and_refits_from_warm_start():
    hall = simulate_hall(6)

    def build_occupancy(rows):
        """Return the hall's periods in the slice `rows`."""
        return OccupancyMatrix.from_maps(hall.maps[rows], times=TIMES[rows])

    model = PatternModel(build_occupancy(np.s_[:500]), keep_warm_start=True)
    later_findings = model.label_periods(build_occupancy(np.s_[500:]))
    score = score_clustering(hall.labels, np.r_[model.findings.labels, later_findings.labels])
    assert (score.error_rate, score.outlier_f1) == (0, 1)
    refitted_model = PatternModel(build_occupancy(np.s_[50:]), previous_model=model)
    assert_labels_match(hall.labels[50:], refitted_model.findings)


@pytest.mark.parametrize("method", ["default", "paper"])
@pytest.mark.parametrize(
    ("maps", "expected_statuses"),
    [
        (np.full((40, 5), 0.3), ["regular"] * 40),
        (np.zeros((40, 5)), ["quiet"] * 40),
        ([[0.5, 0.5]], ["regular"]),
        ([[0.5, 0.5], [0.5, 0.5]], ["regular"] * 2),
        (np.zeros((0, 5)), []),
    ],
)
def test_discover_handles_identical_empty_and_few_maps(maps, expected_statuses, method):
    findings = discover(maps, method=method)
    assert findings.status.tolist() == expected_statuses
    assert findings.labels.tolist() == [int(status == "regular") for status in expected_statuses]


def test_discover_reports_no_data_for_zero_coverage():
    assert set(discover(np.zeros((30, 4)), coverage=np.zeros((30, 4))).status) == {"no-data"}


@pytest.mark.parametrize(
    ("parameter_name", "value"),
    [
        ("centres", [(0, 0), (1,)]),
        ("centres", [(0, 0), ("east", 0)]),
        ("centres", [(0, 0), ({}, 0)]),
        ("centres", [(0, 0), (np.nan, 0)]),
        ("centres", [(0, 0)]),
        ("times", [0, [300, 600]]),
        ("times", ["noon", "midnight"]),
        ("times", [0, None]),
        ("times", [0, np.inf]),
    ],
    ids=str,
)
def test_discover_names_invalid_centres_or_times(parameter_name, value):
    with pytest.raises(ValueError, match=rf"^{parameter_name} .*shape \(2,"):
        discover(np.eye(2), **{parameter_name: value})


def test_paper_method_applies_p_gamma_and_nsi():
    hall = simulate_hall(7, outlier_fraction=0.4)
    findings = discover(hall.maps, method="paper", p=0.42, gamma=17, nsi=0.85)
    assert score_clustering(hall.labels, findings.labels).error_rate < 0.25
    assert (findings.status[hall.labels == 0] == "rare").mean() > 0.95
    assert discover(hall.maps, method="paper", p=0, gamma=4, nsi=1).labels.max() == 4
    assert (discover(hall.maps, method="paper", p=0.3, nsi=1).status == "rare").sum() == 173
    assert set(discover(hall.maps, method="paper", nsi=1e-9).labels) == {1}


def test_nsi_equals_mean_squared_cosine_of_principal_angles():
    maps = np.random.default_rng(0).normal(size=(9, 12))
    first_basis = compute_basis(maps, np.arange(3))
    second_basis = compute_basis(maps, np.arange(2, 9))
    assert first_basis @ first_basis.T == pytest.approx(np.eye(len(first_basis)))
    expected = np.mean(np.cos(subspace_angles(first_basis.T, second_basis.T)) ** 2)
    assert compute_nsi_matrix([first_basis, second_basis])[0, 1] == pytest.approx(expected)


def test_laplacian_spectrum_finds_one_cluster_per_connected_component():
    sizes = [150, 60, 8]
    graph = sparse.csr_array(block_diag(*(np.full((size, size), 1 / size) for size in sizes)))
    spectrum = LaplacianSpectrum(graph, np.arange(sum(sizes)))
    assert spectrum.cluster_count == 3
    assert sorted(np.bincount(spectrum.assign_clusters(3))) == sorted(sizes)


def test_residual_equals_minimum_squared_hellinger_distance_over_scales():
    maps = np.random.default_rng(0).random((3, 30)) / 50
    coefficients = sparse.csr_array([[0, 0.25, 0.75], [1, 0, 0], [0, 0, 0]])
    occupancy = OccupancyMatrix.from_maps(maps)
    residuals = ResidualCalculator(occupancy, 0, None).compute_residuals(occupancy, coefficients)
    reconstruction = (coefficients @ (maps / maps.sum(axis=1, keepdims=True)))[0]
    scales = np.arange(0, 1, 0.001)[:, None]
    distances = ((np.sqrt(maps[0]) - np.sqrt(scales * reconstruction)) ** 2).sum(axis=1)
    assert residuals.total[0] == pytest.approx(distances.min(), abs=1e-6)
    assert residuals.is_explained.tolist() == [True, True, False]


def test_residual_discounts_stationary_people_in_cell_occupied_at_another_time():
    centers = np.array([(0, 0), (1, 0), (20, 0), (40, 0)])
    maps = np.full((6, 4), 0.5)
    maps[:, :3] = 0
    maps[0, :3] = 1
    maps[1, 0] = 1  # Adjacent to period 0, so it is the same event and gives no discount.
    maps[4, 1] = 1
    occupancy = OccupancyMatrix.from_maps(maps, times=np.arange(6) * 3600)
    coefficients = sparse.csr_array(np.eye(6)[[5] * 6])
    calculator = ResidualCalculator(occupancy, 3600, centers)
    residuals = calculator.compute_residuals(occupancy, coefficients)
    assert residuals.local_peak[0] == pytest.approx(0.97 + 0.97 * 0.3)
    assert residuals.total[0] == pytest.approx(0.09 + 0.97 * 2.3)


@pytest.mark.parametrize("name", ["hall_576", "hall_3583"])
def test_discover_matches_labels_of_reference_halls(real_data, name):
    hall = np.load(real_data / f"maps/{name}.npz")
    assert_labels_match(hall["labels"], discover(hall["seconds_occupied"] / 300))


def test_discover_gives_transition_period_a_pattern_only_if_not_a_mixture():
    hall = simulate_hall(8, period_count=1000, class_count=4, outlier_fraction=0)
    first, second, third = (iter(hall.maps[hall.labels == label]) for label in (1, 3, 4))
    maps_with_mixture = []
    maps_with_third_class = []
    for _ in range(10):
        before = [next(first) for _ in range(20)]
        after = [next(second) for _ in range(20)]
        maps_with_mixture += [*before, next(first) + next(second), *after]
        maps_with_third_class += [*before, next(third), *after]
    assert discover(maps_with_mixture, times=TIMES[:410]).labels.max() == 2
    labels = discover(maps_with_third_class, times=TIMES[:410]).labels
    assert np.flatnonzero(labels == 3).tolist() == list(range(20, 410, 41))


def test_discover_finds_pattern_for_daily_hours_of_diffuse_occupancy():
    maps = simulate_hall(10, class_count=1, outlier_fraction=0).maps
    is_diffuse = np.arange(576) % 288 > 170
    extra_seconds = np.random.default_rng(0).gamma(0.3, 20, (is_diffuse.sum(), 800))
    maps[is_diffuse, :800] += np.floor(extra_seconds) / 300
    findings = discover(maps, times=TIMES)
    assert (findings.status == "rare").mean() < 0.02
    assert findings.labels.max() == 2


def test_discover_labels_consecutive_outliers_rare():
    hall = simulate_hall(11, outlier_fraction=0.5)
    order = np.r_[np.argsort(hall.labels[:60], kind="stable"), np.arange(60, 576)]
    assert_labels_match(hall.labels[order], discover(hall.maps[order], times=TIMES))
