"""A term so light that its slope is lost in the others' rounding may still be all that decides a direction."""

import numpy as np
import pytest

import caspar as cp

WEIGHT, TARGET = cp.Parameter("weight"), cp.Parameter("target")


def levelling(side):
    """Heights on a grid, from differences that are good to a millimetre. Returns them and the weighted misfits."""
    rng, numbers = np.random.default_rng(0), np.arange(side * side).reshape(side, side)
    i, j = np.r_[numbers[:-1].ravel(), numbers[:, :-1].ravel()], np.r_[numbers[1:].ravel(), numbers[:, 1:].ravel()]
    truth = rng.normal(0, 20, side * side)
    x, measured = cp.Symbol("x", value=truth), truth[j] - truth[i] + rng.normal(0, 1e-3, len(i))
    return x, (x[j] - x[i] - measured) * 1e3


def check_datum(solver, exponents, tolerance):
    """The datum can always be met at no cost, so the least cost is that without it."""
    free = solver.solve(params={WEIGHT: 0, TARGET: 0})
    assert free.success, free.message
    for weight in 10.0 ** -np.array(exponents):
        for misfit in (0.1, 1, 10):
            result = solver.solve(params={WEIGHT: weight, TARGET: misfit / weight}, max_iter=200)
            assert not result.success or result.cost == pytest.approx(free.cost, rel=tolerance), (weight, misfit)


@pytest.mark.parametrize(
    ("method", "linear_solver"),
    [*(("lm", x) for x in ("ldlt", "pcg", "cholesky")), ("interior-point", None), ("trust-region", None)],
)
def test_a_loose_datum_is_met_or_there_is_no_success(method, linear_solver):
    x, misfits = levelling(12)
    problem = cp.Problem(cp.least_squares(misfits) + cp.least_squares(WEIGHT * (x[0] - TARGET)))
    solver = problem.compile("cpu", method=method, options={"linear_solver": linear_solver} if linear_solver else {})
    check_datum(solver, range(4, 17 if method == "lm" else 12), 2e-6)


def test_a_loose_datum_under_an_active_constraint():
    x, misfits = levelling(12)
    cost = cp.least_squares(misfits) + cp.least_squares(WEIGHT * (x.mean() - TARGET))
    limit = x.value[5] - x.value[70] - 0.01
    check_datum(cp.Problem(cost, [x[5] - x[70] <= limit]).compile("cpu"), range(4, 12), 2e-6)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("method", ["lm", "interior-point", "trust-region"])
def test_a_loose_datum_beside_a_free_rotation(method, target):
    """Trilateration. The least step toward the datum also turns the network, so the valley bends."""
    rng, (i, j) = np.random.default_rng(0), np.triu_indices(8, 1)
    truth = rng.normal(0, 100, (8, 2))
    x, ranges = cp.Symbol("x", value=truth), np.linalg.norm(truth[i] - truth[j], axis=1) + rng.normal(0, 2e-3, len(i))
    misfits = (cp.norm(x[i] - x[j], axis=1) - ranges) / 2e-3
    problem = cp.Problem(cp.least_squares(misfits) + cp.least_squares(WEIGHT * (x[0] - TARGET)))
    check_datum(problem.compile(target, method=method), range(3, 8), 2e-6)


def test_a_flat_minimum_of_zero_is_no_valley():
    """Problem 49 of Hock and Schittkowski."""
    x = cp.Symbol("x", value=[10, 7, 2, -3, 0.8])
    cost = (x[0] - x[1]) ** 2 + (x[2] - 1) ** 2 + (x[3] - 1) ** 4 + (x[4] - 1) ** 6
    result = cp.Problem(cost, [x[:3].sum() + 4 * x[3] == 7, x[2] + 5 * x[4] == 6]).solve(target="cpu")
    assert result.success and result.cost < 1e-20, result.message


def test_a_row_that_a_loss_has_emptied_is_no_light_term():
    _, misfits = levelling(12)
    sentinel = 2.0**31 * 1e3 * (np.arange(misfits.size) == 7)
    result = cp.Problem(cp.least_squares(misfits - sentinel, loss=cp.Cauchy(3.0))).solve(target="cpu")
    assert result.success, result.message


def test_a_light_row_among_weights_that_are_data():
    x, _ = levelling(12)
    rng, rows = np.random.default_rng(1), np.arange(600)
    i, j, first = rng.integers(0, 72, 600), rng.integers(72, 144, 600), 1.0 * (rows == 0)
    measured = (1 - first) * (x.value[j] - x.value[i] + rng.normal(0, 1e-3, 600)) + first * TARGET
    misfits = (x[j] - (1 - first) * x[i] - measured) * (1e3 * (1 - first) + WEIGHT * first)
    solver = cp.Problem(cp.least_squares(misfits)).compile("cpu", options={"linear_solver": "ldlt"})
    check_datum(solver, range(9, 17), 2e-6)


@pytest.mark.parametrize("method", ["lm", "interior-point", "trust-region"])
def test_columns_that_differ_only_by_rounding_are_a_free_gauge(method):
    """Temperatures in two scales, as a spreadsheet saves them."""
    x, a, y = cp.Symbol("x", 3), cp.Parameter("a", (40, 3)), cp.Parameter("y", 40)
    solver = cp.Problem(cp.least_squares(a @ x - y)).compile("cpu", method=method)
    for rng in map(np.random.default_rng, range(50)):
        celsius, data = rng.normal(15, 10, 40), rng.normal(size=40)
        columns = np.array([[float(f"{value:.15g}") for value in (1, c, 32 + 1.8 * c)] for c in celsius])
        result = solver.solve(params={a: columns, y: data})
        assert result.success, result.message
        assert result.cost <= 0.5 * np.linalg.lstsq(columns[:, :2], data, rcond=None)[1][0] * (1 + 1e-7)


@pytest.mark.parametrize("linear_solver", ["cholesky", "pcg"])
def test_the_tail_of_a_decay_is_no_light_term(linear_solver):
    x, t = cp.Symbol("x", 3), np.linspace(0, 40, 300)
    columns = np.exp(-np.outer(t, [1, 1, 2]))
    data = columns @ [1, 2, 3] + np.random.default_rng(0).normal(0, 0.01, 300)
    result = cp.Problem(cp.least_squares(columns @ x - data)).solve(
        target="cpu", options={"linear_solver": linear_solver}
    )
    assert result.success, result.message
    assert result.cost == pytest.approx(0.5 * np.linalg.lstsq(columns[:, 1:], data, rcond=None)[1][0])
