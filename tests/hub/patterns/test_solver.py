"""The self-expression solver (equation 5), checked by its duality gap and against SciPy."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from floorflow_hub.patterns import self_expression
from floorflow_hub.patterns.expression import SelfExpressionSolver
from floorflow_hub.patterns.occupancy_matrix import OccupancyMatrix
from floorflow_hub.patterns.solver import column_generation, pricing, simplex
from floorflow_hub.patterns.solver.pools import allocate_pools
from floorflow_hub.patterns.solver.problem import (
    CandidateMaps,
    Exclusions,
    WarmStart,
    build_targets,
    compress_maps,
)
from floorflow_hub.patterns.solver.tiles import build_library
from floorflow_sim.scenarios.hall import simulate_hall


@pytest.fixture(scope="module")
def hall_maps():
    return simulate_hall(0, period_count=300).maps


def compute_min_residual(target, candidates):
    """Solve equation 5 as one dense linear program, independently of the solver under test."""
    candidate_count, cell_count = candidates.shape
    constraints = np.block(
        [
            [candidates.T, np.eye(cell_count), -np.eye(cell_count)],
            [np.ones(candidate_count), np.zeros(2 * cell_count)],
        ]
    )
    costs = np.r_[np.zeros(candidate_count), np.ones(2 * cell_count)]
    return linprog(costs, A_eq=constraints, b_eq=np.r_[target, 1]).fun


def assert_fit_certified(maps, fit, tolerance=1e-3):
    """Assert that `fit` is feasible, and that its relative duality gap is within `tolerance`."""
    weights = fit.coefficients
    assert weights.min() >= 0
    assert not weights.diagonal().any()
    assert weights.sum(axis=1) == pytest.approx(1)
    assert fit.residual == pytest.approx(abs(maps - weights @ maps).sum(axis=1), abs=1e-9)
    assert (fit.residual - fit.bound <= tolerance * fit.residual + 1e-7 * maps.sum(axis=1)).all()


@given(st.integers(0, 10**6), st.sampled_from(["counts", "binary", "dense", "low rank", "tiny"]))
def test_self_expression_matches_linprog_on_small_problems(seed, distribution):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 25), rng.integers(1, 30)
    maps = {
        "counts": rng.poisson(rng.gamma(0.5, 3, shape[1]), shape) / 300,
        "binary": (rng.random(shape) < 0.2) * 1.0,
        "dense": rng.random(shape),
        "low rank": rng.dirichlet(np.ones(3), shape[0]) @ rng.random((3, shape[1])),
        "tiny": rng.random(shape) * 1e-4,
    }[distribution]
    fit = self_expression(maps)
    assert_fit_certified(maps, fit)
    scale = maps.max() or 1
    for i in range(2):
        optimum = compute_min_residual(maps[i] / scale, np.delete(maps, i, axis=0) / scale)
        assert fit.bound[i] / scale - 1e-7 <= optimum <= fit.residual[i] / scale + 1e-7


@pytest.mark.parametrize(("tolerance", "period_count"), [(1e-2, 300), (1e-3, 300), (1e-6, 40)])
def test_self_expression_meets_tolerance(hall_maps, tolerance, period_count):
    maps = hall_maps[:period_count].astype(float)
    fit = self_expression(maps, tolerance)
    assert_fit_certified(maps, fit, tolerance)
    compact_maps = maps[:, maps.any(axis=0)]
    optimum = compute_min_residual(compact_maps[0], compact_maps[1:])
    assert fit.bound[0] - 1e-7 <= optimum <= fit.residual[0] + 1e-7


def test_admm_converges_without_simplex_fallback(hall_maps, monkeypatch):
    monkeypatch.delattr(simplex, "solve_with_simplex")
    assert_fit_certified(hall_maps.astype(float), self_expression(hall_maps))


@pytest.mark.parametrize("round_count", [1, 3])
def test_pricing_is_tight_lower_bound_on_matrix_product(round_count):
    rng = np.random.default_rng(0)
    maps = rng.random((2000, 21)) * (rng.random((2000, 21)) < np.linspace(0, 0.6, 21) ** 2)
    library, scale = build_library(maps), rng.uniform(1, 2, 2000)
    is_observed, times = rng.random(2000) < 0.5, np.arange(2000.0)
    candidates = CandidateMaps(
        library.maps, scale, np.where(is_observed, maps.sum(axis=1) * scale, np.inf)
    )
    exclusions = Exclusions(times, np.array([0.0, 500, 0]), np.array([0.0, 900, 1992]))
    target_maps, rows = rng.random((3, 21)) * (rng.random((3, 21)) < 0.6), np.arange(3)
    targets = build_targets(target_maps, rows, False)
    rewards, mass = pricing.allocate_rewards(targets), pricing.build_tile_mass(library, candidates)
    tile_mask, tile_prices = np.ones((3, 32), bool), pricing.allocate_tile_prices(3, 32)
    pools = allocate_pools(targets, 8)
    for round_index in range(round_count):  # Later rounds update the products of the first.
        # The dual of an empty cell is 1, and is not stored. These duals are exact in int16.
        duals = np.where(target_maps > 0, rng.integers(-4, 5, (3, 21)) / 4, 1)
        targets.duals[targets.values > 0] = duals[target_maps > 0]
        pricing.quantize_rewards(targets, rows, rewards)
        shortlists = pricing.Shortlists(np.full((3, 10), -1), np.full((3, 10), np.inf))
        pricing.price_tiles(
            library.tiles,
            mass,
            rewards,
            exclusions,
            pools,
            rows,
            tile_mask,
            shortlists,
            tile_prices,
            round_index,
        )

    prices = duals @ maps.T * scale - (duals * target_maps).sum(axis=1, keepdims=True)
    prices[:, ~is_observed] = np.inf
    tile_maps = library.tiles.map_indices
    tile_minima = np.where(tile_maps >= 0, prices[:, tile_maps], np.inf).min(axis=2)
    assert (pricing.bound_tiles(library, mass, rewards, rows, np.ones(3)) <= tile_minima).all()
    assert (tile_prices.minima <= tile_minima).all()
    prices[(exclusions.starts[:, None] <= times) & (times <= exclusions.ends[:, None])] = np.inf
    # Each of a map's cells is rounded up by at most 2 / 32766, and its reward is at most 2.
    max_error = 4 / 32766 * (maps > 0).sum(axis=1).max()
    assert np.sort(shortlists.prices) == pytest.approx(np.sort(prices)[:, :10], abs=max_error)
    is_used = shortlists.map_indices >= 0
    errors = (
        np.take_along_axis(prices, shortlists.map_indices, 1)[is_used] - shortlists.prices[is_used]
    )
    assert 0 <= errors.min() <= errors.max() <= max_error


def test_self_expression_is_independent_of_thread_count(hall_maps, monkeypatch):
    fits = []
    for thread_count in (1, 3):
        monkeypatch.setattr(os, "process_cpu_count", lambda count=thread_count: count)
        fits.append(self_expression(hall_maps))
    assert (fits[0].coefficients != fits[1].coefficients).nnz == 0
    assert fits[0].bound.tolist() == fits[1].bound.tolist()


def test_admm_converges_when_support_exceeds_initial_pool_capacity(monkeypatch):
    monkeypatch.delattr(simplex, "solve_with_simplex")
    # The last map is near the mean of the others, so its fit uses most of them.
    rng = np.random.default_rng(0)
    maps = np.eye(100).repeat(3, axis=1)
    maps = np.vstack([maps, rng.uniform(0.5, 1.5, 300) / 100])
    fit = self_expression(maps)
    assert_fit_certified(maps, fit)
    assert np.diff(fit.coefficients.indptr).max() > column_generation.INITIAL_POOL_CAPACITY


def test_admm_converges_when_many_candidates_are_identical(monkeypatch):
    monkeypatch.delattr(simplex, "solve_with_simplex")
    maps = np.repeat([[1, 0.1, 0.3], [0.2, 0.7, 0.3], [0.6, 0.4, 0.37]], [150, 150, 1], axis=0)
    fit = self_expression(maps)
    assert_fit_certified(maps, fit)
    assert fit.residual[-1] == pytest.approx(0.07, rel=1e-3)


def test_compress_maps_keeps_cell_indices_beyond_uint16():
    maps = np.zeros((1, 2**16 + 2))
    maps[0, [1, -1]] = 1, 3
    _, cell_indices, values, mass = compress_maps(maps)
    assert cell_indices[:2].tolist() == [1, 2**16 + 1]
    assert (values[:2] * mass).tolist() == [1, 3]


def test_lower_bounds_are_valid_with_many_tiles():
    maps = simulate_hall(1, period_count=2500, class_count=3).maps.astype(float)
    fit = self_expression(maps)
    assert_fit_certified(maps, fit)
    candidates = CandidateMaps(compress_maps(maps), np.ones(len(maps)), maps.sum(axis=1))
    for i in range(12):
        is_allowed = np.arange(len(maps)) != i
        indices, weights, _ = simplex.solve_with_simplex(
            maps,
            candidates,
            is_allowed,
            np.flatnonzero(maps[i]),
            maps[i][maps[i] > 0],
            np.array([i + 1]),
            1e-6,
        )
        assert fit.bound[i] <= abs(maps[i] - weights @ maps[indices]).sum() + 1e-9


def test_self_expression_handles_identical_empty_and_few_maps():
    assert self_expression(np.ones((5, 4)) / 3).residual == pytest.approx(0, abs=1e-9)
    assert self_expression(np.zeros((5, 4))).residual.tolist() == [0] * 5
    assert self_expression([[1, 0], [0, 0.5]]).residual.tolist() == [1.5, 1.5]
    fit = self_expression([[0.25, 0.5]])
    assert (fit.coefficients.nnz, fit.residual[0], fit.bound[0]) == (0, 0.75, 0.75)
    assert self_expression(np.zeros((0, 4))).coefficients.shape == (0, 0)


def test_self_expression_excludes_candidates_within_one_hour(hall_maps):
    times = np.arange(len(hall_maps)) * 300
    rows, columns = self_expression(hall_maps, times=times).coefficients.nonzero()
    assert abs(times[rows] - times[columns]).min() == 3900


def test_self_expression_ignores_unobserved_cells_and_excludes_incomplete_candidates(hall_maps):
    maps = hall_maps[:60].astype(float)
    coverage = np.ones((60, 1600))
    coverage[:20, :600] = 0
    coverage[50:] = 0.5
    fit = self_expression(maps * coverage + (coverage == 0), coverage=coverage)
    assert fit.coefficients[20:, :20].nnz == 0
    assert fit.residual[:20] == pytest.approx(self_expression(maps[:, 600:]).residual[:20], 2e-3)
    assert fit.residual[20:] == pytest.approx(self_expression(maps[20:]).residual, 2e-3)


def test_solver_normalize_mass_matches_prenormalized_maps(hall_maps):
    occupancy = OccupancyMatrix.from_maps(hall_maps)
    expected = self_expression(hall_maps / hall_maps.sum(axis=1, keepdims=True))
    fit = SelfExpressionSolver(occupancy, normalize_mass=True).fit_targets(occupancy)
    assert fit.residual == pytest.approx(expected.residual, 2e-3)


def test_solver_converges_from_warm_start_of_another_problem(hall_maps):
    other_occupancy = OccupancyMatrix.from_maps(hall_maps[::-1])
    other_fit = SelfExpressionSolver(other_occupancy).fit_targets(other_occupancy, keep_duals=True)
    occupancy = OccupancyMatrix.from_maps(hall_maps)
    fit = SelfExpressionSolver(occupancy).fit_targets(
        occupancy, warm_start=WarmStart(other_fit.coefficients, other_fit.duals)
    )
    assert_fit_certified(hall_maps.astype(float), fit)


@pytest.mark.parametrize(
    ("arguments", "message_pattern"),
    [
        ({"maps": [[0, 0], [0, np.nan]]}, r"maps\[1, 1\] is NaN"),
        ({"maps": [[0, -1]]}, r"maps\[0, 1\] is negative"),
        ({"maps": [[np.inf]]}, "infinite"),
        ({"maps": [1, 2]}, "shape"),
        ({"maps": [[1], [1, 1]]}, "maps is not an array of numbers"),
        ({"maps": [["full"]]}, "maps is not an array of numbers"),
        ({"maps": [[1]], "coverage": [[1, 1]]}, "coverage has shape"),
        ({"maps": [[1]], "coverage": [[300]]}, "coverage reaches 300"),
        ({"maps": [[1]], "times": [1, 2]}, "times"),
        ({"maps": [[1]], "tolerance": 0}, "tolerance"),
    ],
)
def test_self_expression_names_invalid_argument(arguments, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        self_expression(**arguments)


@pytest.mark.parametrize("name", ["hall_576", "hall_3583"])
def test_self_expression_meets_tolerance_on_reference_halls(real_data, name):
    maps = np.load(real_data / f"maps/{name}.npz")["seconds_occupied"] / 300
    assert_fit_certified(maps, self_expression(maps))
