"""Quadratics whose Hessian is kept as one matrix, against answers from NumPy and SciPy."""

import numpy as np
import pytest
from scipy.optimize import nnls

import caspar as cp
from caspar.compiler.structure import dense_quadratic

N = 35
RNG = np.random.default_rng(0)
A, B, MU = RNG.normal(size=(60, N)), RNG.normal(size=60), RNG.normal(size=N)
S = A.T @ A / 60


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    """Whether each dense Hessian that was staged has squares."""
    found, tangent = [], dense_quadratic.DenseQuadratic.tangent
    monkeypatch.setattr(dense_quadratic, "FEWEST", N)
    monkeypatch.setattr(
        dense_quadratic.DenseQuadratic,
        "tangent",
        lambda own, *args: found.append(own.has_squares) or tangent(own, *args),
    )
    return found


def squared(x):
    return (x**2).sum()


def solve(cost, rows):
    result = cp.Problem(cost, rows).compile("numpy", method="interior-point").solve()
    assert result.success
    return result


def on_budget(hessian, slope):
    """The minimum of ½ xᵀHx - slope·x with Σx = 1."""
    matrix = np.block([[hessian, np.ones((N, 1))], [np.ones(N), 0]])
    return np.linalg.solve(matrix, np.r_[slope, 1])[:N]


def test_a_form_that_is_not_symmetric_among_other_unknowns(blocks):
    before, x = cp.Symbol("before", 5), cp.Symbol("x", N + 4)
    skewed, own = S + np.triu(np.ones((N, N)), 1) - np.tril(np.ones((N, N)), -1), x[3:-1]
    cost = 0.5 * (own - MU) @ (skewed @ (own - MU)) + squared(before - own[:5]) + squared(x[:3]) + x[-1] ** 2
    result = solve(cost, [own.sum() == 1])
    np.testing.assert_allclose(result[x][3:-1], on_budget(S, S @ MU), atol=1e-8)
    assert blocks == [False] and result.nit <= 2


@pytest.mark.parametrize("target", ["numpy", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_parameter_may_change_and_has_batches_and_sensitivities(target):
    x, covariance, mu = cp.Symbol("x", N), cp.Parameter("S", value=S), cp.Parameter("mu", value=MU)
    solver = cp.Problem(0.5 * x @ covariance @ x - mu @ x, [x.sum() == 1]).compile(target, method="interior-point")
    matrices = np.array([S, S + np.eye(N)])
    for matrix in matrices:
        np.testing.assert_allclose((result := solver.solve(params={"S": matrix})).x, on_budget(matrix, MU), atol=1e-8)
    if target == "numpy":
        np.testing.assert_allclose(solver.solve_batch(params={"S": matrices}).x[0], on_budget(S, MU), atol=1e-8)
        moved = on_budget(matrices[1], MU + np.eye(N)[0]) - result.x
        np.testing.assert_allclose(result.sensitivity(x, mu)[:, 0], moved, atol=1e-7)


def test_squares_with_a_kink_and_bounds(blocks):
    x = cp.Symbol("x", N, lower=0)
    result = solve(squared(A @ x - B) + abs(x + 1).sum(), [x.sum() <= 100])
    shifted = B - 0.5 * A @ np.linalg.solve(A.T @ A, np.ones(N))
    np.testing.assert_allclose(result[x], nnls(A, shifted)[0], atol=1e-5)
    assert blocks == [True]


def test_a_limit_on_the_risk(blocks):
    x, best = cp.Symbol("x", N), np.linalg.solve(S, MU)
    np.testing.assert_allclose(solve(-MU @ x, [x @ S @ x <= 1]).x, best / np.sqrt(MU @ best), atol=1e-6)
    assert blocks == [False]


def test_the_best_sharpe_ratio(blocks):
    best = 1 + 0.1 * MU
    x = cp.Symbol("x", N, value=np.ones(N))
    result = solve(-(S @ best) @ x / cp.sqrt(x @ S @ x), [x.sum() == best.sum()])
    np.testing.assert_allclose(result.x, best, atol=1e-6)
    assert blocks == [False]


def test_ill_conditioned_squares_are_lifted_after_all(blocks):
    left, _, right = np.linalg.svd(A, full_matrices=False)
    graded, x = left * np.geomspace(1, 1e-6, N) @ right, cp.Symbol("x", N)
    result = solve(squared(graded @ x - B), [x[0] == 0])
    assert result.cost == pytest.approx(np.linalg.lstsq(graded[:, 1:], B)[1][0], rel=1e-7)
    assert blocks == [True]


def test_a_slope_along_which_the_form_is_level_is_unbounded(blocks):
    x, singular = cp.Symbol("x", N), S * np.outer(*[np.arange(N) > 0] * 2)
    solver = cp.Problem(x @ singular @ x - MU @ x, [x[1] == 1]).compile("numpy", method="interior-point")
    assert solver.solve().status == "unbounded" and blocks == [False]
