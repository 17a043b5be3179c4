"""ADMM in any units and under nonlinear equalities; and `auto`'s turn from it to the interior point."""

import pickle

import numpy as np
import pytest
from scipy.optimize import minimize

import caspar as cp

W, A, Y, WEIGHT = cp.Symbol("w", 12), cp.Parameter("A", (8, 12)), cp.Parameter("y", 8), cp.Parameter("weight", 12)
LASSO = cp.Problem(cp.least_squares(A @ W - Y) + cp.Sum(WEIGHT * abs(W)))


def data(seed, weight):
    rng = np.random.default_rng(seed)
    return {A: rng.normal(size=(8, 12)), Y: rng.normal(size=8), WEIGHT: np.full(12, weight)}


def assert_optimal(result, params):
    """The slope of the squares is minus a subgradient of the penalty."""
    w, a = result[W], params[A]
    slope = a.T @ (a @ w - params[Y]) / params[WEIGHT]
    assert result.success and abs(slope + np.sign(w))[w != 0].max() < 1e-3 and abs(slope).max() < 1 + 1e-3


@pytest.fixture(scope="module")
def solver():
    return LASSO.compile(target="cpu")


@pytest.mark.parametrize("seed", range(4))
def test_the_units_of_the_columns_do_not_matter(solver, seed):
    params, units = data(seed, 0.5), 10 ** np.random.default_rng(seed).uniform(-4, 4, 12)
    plain = solver.solve(params=params, method="admm")
    scaled = solver.solve(params=params | {A: params[A] * units, WEIGHT: 0.5 * units}, method="admm")
    assert_optimal(plain, params)
    assert scaled.success and abs(scaled.nit - plain.nit) <= 0.1 * plain.nit
    np.testing.assert_allclose(scaled.x * units, plain.x, atol=1e-5)


def test_auto_turns_to_the_interior_point_where_admm_is_slow(solver):
    easy, hard = data(0, 0.5), data(0, 1e-4)
    assert solver.solve(params=easy).method == "admm"
    for result in (solver.solve(params=hard), pickle.loads(pickle.dumps(solver)).solve(params=hard)):
        assert result.method == "interior-point"
        assert_optimal(result, hard)
    assert_optimal(solver.solve(params=easy, warm_start=result), easy)
    named, short = solver.solve(params=hard, method="admm", max_iter=201), solver.solve(params=hard, max_iter=50)
    assert (named.method, named.nit, short.method, short.nit) == ("admm", 201, "admm", 50)
    batch = solver.solve_batch(params=easy | {WEIGHT: [easy[WEIGHT], hard[WEIGHT]]})
    assert batch.method == "interior-point"
    assert_optimal(batch.member(0), easy)
    assert_optimal(batch.member(1), hard)


def test_a_negative_weight_is_named_or_solved():
    x, weight = cp.Symbol("x", 2, value=[1.0, 1.0]), cp.Parameter("weight", 2, value=[1.0, -1.0])
    problem = cp.Problem(cp.least_squares(x - 3) + cp.Sum(weight * abs(x)))
    named, chosen = problem.solve(target="numpy", method="admm"), problem.solve(target="numpy")
    assert not named.success and "negative weight" in named.message and "test_admm.py" in named.message
    assert chosen.success and chosen.x == pytest.approx([2, 4])


def test_nonlinear_dynamics():
    x, u = cp.Symbol("x", (31, 2)), cp.Symbol("u", (30, 1), lower=-2, upper=2)
    model = [x[0] == [1, 0], x[-1] == 0, cp.FiniteDifference(lambda x, u: [x[1], u[0] - cp.sin(x[0])], x, u, 0.1)]
    result = cp.Problem(0.1 * cp.Sum(abs(u)), model).solve(target="cpu", method="admm", max_iter=3000)
    assert result.success and result.cost == pytest.approx(0.969179, abs=1e-6)  # with slacks written by hand


def test_the_penalty_hides_no_saddle():
    x = cp.Symbol("x", 2, value=[1.0, 1.0])

    def cost(x):
        return (x[0] + x[1] - 4) ** 2 + ((x[0] - x[1]) ** 2 - 0.25) ** 2 + abs(x).sum()

    result = cp.Problem(cost(x)).solve(target="numpy", method="admm")
    assert result.success and result.cost == pytest.approx(minimize(cost, [2, 1]).fun, rel=1e-6)
