"""Sparse least squares whose rows share a few long sums."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import caspar as cp

LDLT = {"linear_solver": "ldlt"}
N = 60
DATA, MOMENTS = np.random.default_rng(0).normal(size=N), np.random.default_rng(1).normal(size=(3, N))
GROUPS = np.arange(N) % 4


def mixed(x, xp):
    """Sums that rows of data read, lone rows of sums, a sum of a sum, and one that a table picks."""
    shares, totals = xp.exp(x) / xp.exp(x).sum(), (np.arange(4)[:, None] == GROUPS) * 1.0 @ xp.sin(x)
    spread = ((x - x.mean()) ** 2).mean()
    return [x[1:] - x[:-1] - DATA[1:], 9 * shares - 0.01 * totals[GROUPS], MOMENTS @ x - 1, xp.stack([spread - 2])]


def test_bounds_and_every_kind_of_sum(target):
    x = cp.Symbol("x", value=DATA / 9, lower=-1.5)
    result = cp.Problem(sum(map(cp.least_squares, mixed(x, cp)))).solve(target=target, options=LDLT)
    rows = lambda x: np.concatenate(mixed(x, np))  # noqa: E731
    expected = least_squares(rows, DATA / 9, "cs", (-1.5, np.inf), ftol=1e-15, xtol=1e-15, gtol=1e-13)
    assert result.success and (result[x] == -1.5).any()
    assert_allclose(result.cost, expected.cost, rtol=1e-8)


@pytest.mark.parametrize("weight", [1e-4, 1.0, 100.0])
def test_one_step_is_exact_where_more_sums_than_one_fix_a_gauge(weight):
    x, w, differences = cp.Symbol("x", N), cp.Parameter("w"), np.diff(np.eye(N), axis=0)
    cost = cp.least_squares(x[1:] - x[:-1] - DATA[1:]) + cp.least_squares(w * (MOMENTS @ x - 1))
    result = cp.Problem(cost).solve(target="cpu", options=LDLT, params={w: weight}, max_iter=1)
    least = np.linalg.lstsq(np.r_[differences, weight * MOMENTS], np.r_[DATA[1:], [weight] * 3])[1] / 2
    assert abs(result.cost - least[0]) < 1e-9 * result.initial_cost


@pytest.mark.parametrize("form", ["penalty", "constraint", "mean removed", "slack inequality"])
def test_a_long_chain_with_a_gauge_is_factorised(form):
    n = 20_000
    x, steps = cp.Symbol("x", n), np.random.default_rng(2).normal(size=n - 1)
    levels, path = x - x.mean() if form == "mean removed" else x, np.r_[0, steps.cumsum()]
    cost = cp.least_squares(levels[1:] - levels[:-1] - steps)
    if form != "constraint":
        cost += cp.least_squares(levels[0] - path[0] + path.mean() if form == "mean removed" else x.sum())
    constraints = {"constraint": [x.sum() == 0], "slack inequality": [(x**2).sum() <= 1e12]}.get(form, [])
    result = cp.Problem(cost, constraints).solve(method="lm", target="cpu")
    assert result.success and result.linear_solver == "ldlt" and result.nit < 30
    assert_allclose(result[x] - result[x].mean() * (form == "mean removed"), path - path.mean(), atol=1e-4)


def test_unknowns_that_only_sums_read_in_a_batch(target):
    x, goal, goals = cp.Symbol("x", N), cp.Parameter("goal", 3), np.arange(15.0).reshape(5, 3)
    solver = cp.Problem(cp.least_squares(MOMENTS @ x - goal)).compile(target=target, options=LDLT)
    results = solver.solve_batch(params={goal: goals})
    assert np.all(results.success)
    assert_allclose(results[x] @ MOMENTS.T, goals, atol=1e-9)
