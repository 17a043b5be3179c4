"""Sparse least squares whose rows read stages: a few long sums, sparse products, and both."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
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


def layered(x, xp, seed):
    """Sparse products two deep, with empty rows and columns; a mean under them; and a filter of 40 taps."""
    rng = np.random.default_rng(seed)
    a, b = (sparse.csr_array(rng.normal(size=shape) * (rng.random(shape) < 0.04)) for shape in ((70, N), (50, 70)))
    inner, taps = xp.tanh(a @ (x - x.mean())), rng.normal(size=40) / 9
    filtered = sum(tap * x[k : N - 39 + k] for k, tap in enumerate(taps))
    return [b @ inner + x[:50] - DATA[:50], inner - 0.1, filtered - 1, x / 3]


@pytest.mark.parametrize("seed", range(2))
def test_a_step_through_sparse_products_is_that_of_gauss_newton(seed):
    x, rows = cp.Symbol("x", value=DATA / 5), lambda x: np.concatenate(layered(x, np, seed))
    problem = cp.Problem(sum(map(cp.least_squares, layered(x, cp, seed))))
    jacobian = np.array([rows(DATA / 5 + 1e-20j * e).imag / 1e-20 for e in np.eye(N)]).T
    step = np.linalg.lstsq(jacobian, -rows(DATA / 5))[0]
    first = problem.solve(target="numpy", options=LDLT, max_iter=1)
    assert_allclose(first[x], DATA / 5 + step, atol=1e-6)


def test_sparse_products_with_bounds(target):
    x = cp.Symbol("x", value=np.zeros(N), upper=0.8)
    result = cp.Problem(sum(map(cp.least_squares, layered(x, cp, 0)))).solve(target=target, options=LDLT)
    rows = lambda x: np.concatenate(layered(x, np, 0))  # noqa: E731
    expected = least_squares(rows, np.zeros(N), "cs", (-np.inf, 0.8), ftol=1e-15, xtol=1e-15, gtol=1e-13)
    assert result.success and (result[x] == 0.8).any()
    assert_allclose(result.cost, expected.cost, rtol=1e-8)


def test_wide_rows_whose_indices_change_and_repeat(target):
    rng, m = np.random.default_rng(3), 1000
    x, picks, weights = cp.Symbol("x", N), cp.Parameter("picks", (m, 16)), rng.normal(size=(m, 16))
    solver = cp.Problem(cp.least_squares((x[picks] * weights).sum(1) - 1)).compile(target=target, options=LDLT)
    for most in (20, N):
        matrix, indices = np.zeros((m, N)), rng.integers(most, size=(m, 16))
        np.add.at(matrix, (np.arange(m)[:, None], indices), weights)
        result = solver.solve(params={picks: indices}, max_iter=1)
        assert_allclose(result[x], np.linalg.lstsq(matrix, np.ones(m))[0], atol=1e-8)
    with pytest.raises(IndexError, match="out of range"):
        solver.solve(params={picks: indices + 1})


def test_auto_factorises_a_smoother_written_with_a_sparse_matrix():
    n = 20_000
    bending, knots = 100 * sparse.diags_array([1.0, -2, 1], offsets=[0, 1, 2], shape=(n - 2, n)), np.arange(0, n, 500)
    x, heights, picking = cp.Symbol("x", n), np.sin(knots), sparse.eye_array(n, format="csr")[knots]
    result = cp.Problem(cp.least_squares(bending @ x) + cp.least_squares(x[knots] - heights)).solve(target="cpu")
    expected = sparse.linalg.spsolve((bending.T @ bending + picking.T @ picking).tocsc(), picking.T @ heights)
    assert result.success and result.linear_solver == "ldlt"
    assert_allclose(result[x], expected, atol=1e-4)


def test_a_covariance_under_a_gauge_of_one_long_row():
    n = 10_000
    x = cp.Symbol("x", n)
    result = cp.Problem(cp.least_squares(x[1:] - x[:-1] - 1) + cp.least_squares(x.mean())).solve(target="cpu")
    assert_allclose(result.covariance(x[0]), 1 + (n - 1) * (2 * n - 1) / (6 * n), rtol=1e-6)
