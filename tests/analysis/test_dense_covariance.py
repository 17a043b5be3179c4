"""Covariances of models with large dense matrices, against closed forms."""

import tracemalloc

import numpy as np
import pytest
from scipy import linalg, optimize, sparse, special

import caspar as cp
from caspar.analysis.linearised import Linearisation, Linearised
from caspar.analysis.rank import null_space
from caspar.model.expr import asexpr
from caspar.scipy import curve_fit

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(600, 40)), RNG.normal(size=40) / 6
Y, GROUP = X @ W + 0.1 * RNG.normal(size=600), RNG.integers(5, size=600)


def close(a, b, tol=1e-10):
    return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=0, atol=tol * np.abs(b).max())


def solved(objective, constraints=(), target="numpy"):
    result = cp.Problem(objective, constraints).solve(target=target)
    assert result.success, result.message
    return result


def curvature(objective, **options):
    """J or the Hessian, at the symbols' own values."""
    problem = cp.Problem(objective, **options)
    formulation, values = problem._at_start(None, None)
    root, hessian = Linearised(Linearisation(formulation), values).curvature()
    found = hessian if root is None else root
    return found if isinstance(found, np.ndarray) else found.toarray()


def test_a_weighted_fit_with_groups_and_a_bound():
    w, u, weights = cp.Symbol("w", 40, lower=-0.2), cp.Symbol("u", 5), 1 + GROUP
    result = solved(cp.least_squares(weights * (cp.tanh(X @ w + u[GROUP]) - np.tanh(Y))), target="cpu")
    slopes = weights / np.cosh(X @ result[w] + result[u][GROUP]) ** 2
    free, expected = result[w] > -0.2, np.zeros((40, 40))
    jacobian = slopes[:, None] * np.c_[X[:, free], np.eye(5)[GROUP]]
    expected[np.ix_(free, free)] = np.linalg.inv(jacobian.T @ jacobian)[:-5, :-5]
    assert not free.all() and close(result.covariance(w), expected)


def test_a_logistic_regression():
    w, b, labels = cp.Symbol("w", 40), cp.Symbol("b"), 1.0 * (RNG.random(600) < special.expit(Y))
    z = X @ w + b
    result = solved(cp.Sum(np.logaddexp(0, z) - labels * z) + cp.Sum(w**2))
    p, a = special.expit(result[z]), np.c_[X, np.ones(600)]
    expected = np.linalg.inv(a.T @ ((p * (1 - p))[:, None] * a) + np.diag([2.0] * 40 + [0]))
    assert close(result.summary().covariance, expected)


@pytest.mark.parametrize("classes", [3, 40])
def test_the_hessian_of_a_softmax_regression(classes):
    x, start = X[:120], RNG.normal(size=(40, classes)) / 6
    found = curvature(cp.Sum(cp.logsumexp(x @ cp.Symbol("w", value=start), axis=1)))
    p = special.softmax(x @ start, axis=1)
    bends = p[:, :, None] * (np.eye(classes) - p[:, None])
    assert close(found, np.einsum("ij,iab,ik->jakb", x, bends, x, optimize=True).reshape(found.shape))


def test_matrices_that_are_sliced_transposed_gathered_or_computed():
    w, rows, inner = cp.Symbol("w", value=W), RNG.integers(600, size=600), RNG.normal(size=(200, 40))
    x, outer = asexpr(X), RNG.normal(size=(600, 200))
    assert close(curvature(cp.least_squares(x[::2, 1:] @ w[:-1])), np.c_[X[::2, 1:], np.zeros(300)])
    assert close(curvature(cp.least_squares(w @ X.T.copy() + x[::-1] @ w[::-1])), X + X[::-1, ::-1])
    assert close(curvature(cp.least_squares(x[rows] @ w[GROUP[:40]])), X[rows] @ np.eye(40)[GROUP[:40]])
    assert close(curvature(cp.least_squares(cp.Sum(cp.sin(X * w), 1))), np.cos(X * W) * X)
    expected = outer @ (np.cos(inner @ W)[:, None] * inner)
    assert close(curvature(cp.least_squares(outer @ cp.sin(inner @ w))), expected)


def test_few_columns_that_are_written_out():
    x, w, u = X.reshape(-1, 5), cp.Symbol("w", value=W[:5]), cp.Symbol("u", value=np.zeros(5))
    z, a = x @ w[::-1] + u[np.tile(GROUP, 8)], np.c_[x[:, ::-1], np.eye(5)[np.tile(GROUP, 8)]]
    mean = np.exp(x @ W[4::-1])[:, None]
    assert close(curvature(cp.least_squares(cp.exp(z))), mean * a)
    assert close(curvature(cp.Sum(cp.exp(z))), a.T @ (mean * a))


def test_a_branch_that_is_not_taken_passes_on_no_nan():
    w, kept = cp.Symbol("w", value=W), GROUP > 0
    z = np.where(kept[:, None], X, np.nan) @ w
    expected = X[kept].T @ (np.exp(X[kept] @ W)[:, None] * X[kept])
    assert close(curvature(cp.Sum(cp.where(kept, cp.exp(z), 0))), expected)


@pytest.mark.parametrize("condition", [1e2, 1e4, 3e6, 1e10])
def test_an_ill_conditioned_fit_keeps_the_digits_of_qr(condition):
    u, v = np.linalg.qr(X).Q, np.linalg.qr(X[:40]).Q
    values, w = np.geomspace(1, condition, 40), cp.Symbol("w", 40)
    result = solved(cp.least_squares((u * values) @ v @ w))
    assert close(result.covariance(w), v.T / values**2 @ v, max(1e-11, 1e-15 * condition))


def test_dependent_columns_are_named():
    w = cp.Symbol("w", 40)
    result = solved(cp.least_squares(np.c_[X[:, :39], X[:, 3] / 3] @ w - Y))
    with pytest.raises(cp.ModelError, match=r"One direction is free: w\[3\] by .0.333, w\[39\] by .1 together"):
        result.covariance(w)
    assert np.flatnonzero(np.isinf(result.summary().errors)).tolist() == [3, 39]


@pytest.mark.parametrize("broken", [0, 1])
def test_one_row_of_a_tall_matrix_can_give_it_full_rank(broken):
    a = RNG.normal(size=(15_000, 40))
    a[broken:, 7] = 1e6 * a[broken:, 8]
    assert len(null_space(sparse.csr_array(a), np.zeros(40, int))[0]) == 1 - broken


@pytest.mark.parametrize("product", [lambda x, p: -x @ p, lambda x, p: np.dot(x[:, ::-1], np.array(p))])
def test_curve_fit_takes_a_matrix_of_predictors_whole(product):
    sizes = []

    def f(x, *p):
        z = product(x, p)
        sizes.append(z.size if isinstance(z, np.ndarray) and z.dtype == object else 0)
        return np.tanh(z)

    found, expected = (fit(f, X, np.tanh(Y), np.zeros(40)) for fit in (curve_fit, optimize.curve_fit))
    assert close(found[0], expected[0], 1e-5) and close(found[1], expected[1], 1e-4) and not any(sizes)


def test_a_constraint():
    w = cp.Symbol("w", 40)
    result, basis = solved(cp.least_squares(X @ w - Y), [cp.Sum(w) == 1], "cpu"), linalg.null_space(np.ones((1, 40)))
    assert close(result.covariance(w), basis @ np.linalg.inv(basis.T @ X.T @ X @ basis) @ basis.T)


def test_a_covariance_makes_no_copy_of_the_data():
    x, w = RNG.normal(size=(5000, 200)), cp.Symbol("w", 200)
    solver = cp.Problem(cp.least_squares(x @ w)).compile(target="cpu", method="lbfgs")
    solver.solve().covariance(w)
    result = solver.solve()
    tracemalloc.start()
    covariance, peak = result.covariance(w), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert close(covariance, np.linalg.inv(x.T @ x)) and peak < x.nbytes / 2
