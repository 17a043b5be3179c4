"""Least squares whose rows each depend on all unknowns, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import optimize

import caspar as cp

rng = np.random.default_rng(0)
X = rng.normal(size=(1500, 80))
TRUTH = rng.normal(size=80) / 9
Y = X @ TRUTH + rng.normal(0, 0.01, 1500)


def test_a_ridge_regression_in_any_units(target):
    units, w, b = 10.0 ** rng.uniform(-6, 6, 80), cp.Symbol("w", 80), cp.Symbol("b")
    cost = cp.Sum(((X * units) @ w + b - Y - 3) ** 2) + 4 * cp.Sum((units * w) ** 2)
    result = cp.Problem(cost).compile(target=target).solve()
    stacked = np.block([[X, np.ones((1500, 1))], [2 * np.eye(80), np.zeros((80, 1))]])
    expected = np.linalg.lstsq(stacked, np.r_[Y + 3, np.zeros(80)])[0]
    assert result.success and result.linear_solver == "cholesky" and result.nit <= 2
    np.testing.assert_allclose(np.r_[units * result[w], result[b]], expected, atol=1e-8)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_bounded_nonlinear_fit(target, dtype):
    w = cp.Symbol("w", 80)
    solver = cp.Problem(cp.least_squares(cp.tanh(X @ w) - np.tanh(Y)), [w >= -0.1]).compile(target=target, dtype=dtype)
    result, tight = solver.solve(), {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    expected = optimize.least_squares(
        lambda w: np.tanh(X @ w) - np.tanh(Y), 0 * TRUTH, lambda w: X / np.cosh(X @ w)[:, None] ** 2, (-0.1, 9), **tight
    )
    assert result.success and (result.linear_solver, result.dtype) == ("cholesky", dtype)
    np.testing.assert_allclose(result.x, expected.x, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_any_conditioning_and_rank(dtype):
    a, y, w = cp.Parameter("a", X.shape), cp.Parameter("y", 1500), cp.Symbol("w", 80)
    solver = cp.Problem(cp.least_squares(a @ w - y)).compile(target="cpu", dtype=dtype)
    (left, _), (right, _) = np.linalg.qr(X), np.linalg.qr(X[:80])
    matrices = [left * np.logspace(0, -digits, 80) @ right for digits in (2, 5, 7, 9, 11)]
    for matrix in [*matrices, X * 1e170, X * 1e-170, np.c_[X[:, :79], X[:, 0] + X[:, 1]], X * (np.arange(80) > 0)]:
        result, scaled = solver.solve(params={a: matrix, y: Y}), matrix / abs(matrix).max()
        least = 0.5 * np.sum((scaled @ np.linalg.lstsq(scaled, Y, 1e-13)[0] - Y) ** 2)
        assert result.success and result.cost == pytest.approx(least, rel=1e-4)


@pytest.mark.parametrize("dependent", [False, True])
def test_qr_by_blocks(target, dependent):
    a, w = np.c_[X[:, :79], X[:, 0] + X[:, 1]] if dependent else X, cp.Symbol("w", 80)
    result = cp.Problem(cp.least_squares(a @ w - Y)).compile(target=target, options={"linear_solver": "qr"}).solve()
    assert result.success
    np.testing.assert_allclose(a @ result.x, a @ np.linalg.lstsq(a, Y)[0], atol=1e-8)


def test_a_batch(target):
    y, w = cp.Parameter("y", 300), cp.Symbol("w", 40)
    solver = cp.Problem(cp.least_squares(X[:300, :40] @ w - y))
    solver = solver.compile(target=target, options={"linear_solver": "cholesky"})
    batch = solver.solve_batch(params={y: Y[:600].reshape(2, 300)})
    np.testing.assert_allclose(batch.x, np.linalg.lstsq(X[:300, :40], Y[:600].reshape(2, 300).T)[0].T, atol=1e-8)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_matrix_of_low_rank(target):
    data = X[:70, :5] @ X[70:120, :5].T + 0.1 * X[200:270, :50]
    u, v = cp.Symbol("u", value=X[300:370, :5]), cp.Symbol("v", value=X[400:405, :50])
    result = cp.Problem(cp.Sum((u @ v - data) ** 2) + 2 * (cp.Sum(u**2) + cp.Sum(v**2))).compile(target=target).solve()
    left, sigma, right = np.linalg.svd(data)  # the ridge takes 2 off each singular value
    assert result.success and result.linear_solver == "pcg"
    np.testing.assert_allclose(result[u] @ result[v], left[:, :5] * (sigma[:5] - 2) @ right[:5], atol=1e-3)


@pytest.mark.parametrize("direct", ["cholesky", "ldlt"])
def test_conjugate_gradients_give_way_where_they_are_slow(patch_compiler, direct):
    patch_compiler("caspar.solvers.least_squares.systems.costs.QUICK", 0)
    patch_compiler("caspar.solvers.least_squares.systems.costs.HEAVY", 0)
    if direct == "cholesky":
        patch_compiler("caspar.solvers.least_squares.systems.fill.MOST_ENTRIES", 0)
    x, kernel = cp.Symbol("x", 600), np.exp(-(np.linspace(-2, 2, 41) ** 2))
    ridge, blurred = cp.Parameter("ridge"), np.convolve(Y[:600], kernel, "valid")
    cost = cp.least_squares(np.convolve(x, kernel, "valid") - blurred) + cp.least_squares(ridge * x)
    solver = cp.Problem(cost).compile(target="cpu")
    matrix = np.array([np.convolve(column, kernel, "valid") for column in np.eye(600)]).T
    for weight, expected in ((10.0, "pcg"), (1e-3, direct)):
        result = solver.solve(params={ridge: weight})
        least = np.linalg.lstsq(np.r_[matrix, weight * np.eye(600)], np.r_[blurred, np.zeros(600)])[1][0] / 2
        assert result.success and result.linear_solver == expected and result.cost == pytest.approx(least, rel=1e-5)


def test_a_cubic_in_calendar_years_goes_on_by_qr():
    a, w = cp.Parameter("a", X.shape), cp.Symbol("w", 80)
    solver = cp.Problem(cp.least_squares(a @ w - Y)).compile(target="cpu")
    for seed in range(3):
        years = np.random.default_rng(seed).integers(1990, 2025, 1500)[:, None] * 1.0
        raw, centred = (np.c_[t ** np.arange(4), X[:, 4:]] for t in (years, years / 12 - 167))
        result = solver.solve(params={a: raw})
        assert result.success and result.nit < 40
        assert result.cost == pytest.approx(np.linalg.lstsq(centred, Y)[1][0] / 2, rel=1e-6)
