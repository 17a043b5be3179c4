"""Functions of large matrices, which are factorised by blocks, against NumPy and differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caspar as cp
from caspar.linalg import dense


def general(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def definite(*shape):
    a = general(*shape)
    return a @ a.mT / shape[-1] + np.eye(shape[-1])


class Numpy:
    linsolve, inv, cholesky, det, log = np.linalg.solve, np.linalg.inv, np.linalg.cholesky, np.linalg.det, np.log

    def logdet(a):
        return np.linalg.slogdet(a)[1]


def symmetric_uses(xp, a, b):
    factor = xp.cholesky(a)
    return [
        xp.logdet(a),
        (b * xp.linsolve(a, b)).sum(),
        (factor * general(*a.shape)).sum(),
        (xp.linsolve(factor, b) ** 2).sum() + xp.linsolve(np.swapaxes(factor, -1, -2), b[:, :1]).sum(),
    ]


def general_uses(xp, a, b):
    return [
        xp.log(xp.det(a)),
        (xp.linsolve(a, b) ** 2).sum() + xp.linsolve(np.swapaxes(a, -1, -2), b[:, :2]).sum(),
        (xp.inv(a) * general(*a.shape)).sum(),
        (b[:, 0] @ xp.inv(a) @ b[:, 1:]).sum(),
    ]


def path(uses, *shape):
    """Scalar functions of two numbers."""
    n, start = shape[-1], definite(*shape)
    first, second = definite(n, n)[::-1, ::-1], np.diag(general(n))
    if uses is general_uses:
        start = start[..., np.roll(np.arange(n), 2), :]  # an even permutation, which pivoting must undo
        first = first + general(n, n) / n

    def f(xp, t):
        found = uses(xp, start + t[0] * first + t[0] * t[1] * second, general(n, 6) * t[1] + 1)
        return np.stack([x.sum() for x in found])

    return f


def differences(f, t, h=1e-4):
    return np.stack([(f(t + h * e) - f(t - h * e)) / (2 * h) for e in np.eye(len(t))], -1)


@pytest.mark.parametrize("uses", [symmetric_uses, general_uses])
@pytest.mark.parametrize(("shape", "where"), [((3, 17, 17), "host"), ((2, 18, 18), "numpy")])
def test_values_and_two_derivatives(uses, shape, where, monkeypatch):
    for name in ("LARGE", "LARGE_FOR_LAUNCH"):
        monkeypatch.setattr(dense, name, 0)  # so that the library's statements, and halving, are used at this size
    f, t = path(uses, *shape), cp.Symbol("t", value=[0.1, 0.2])
    e = f(cp, t)
    outputs = [e, e.jacobian(t), e.sum().grad(t), e.sum().hessian(t)]
    found = [*map(cp.evaluate, outputs)] if where == "host" else cp.function([t], outputs, target=where)(t.value)
    slopes = differences(lambda t: f(Numpy, t), t.value)
    curvature = differences(lambda t: differences(lambda t: f(Numpy, t).sum(), t), t.value)
    assert_allclose(found[0], f(Numpy, t.value), rtol=1e-11)
    assert_allclose(found[1], slopes, rtol=1e-6)
    assert_allclose(found[2], slopes.sum(0), rtol=1e-6)
    assert_allclose(found[3], curvature, rtol=1e-5)


def gaussian_process(points, form):
    rng, theta = np.random.default_rng(0), cp.Symbol("theta", value=[0.0, 0.0, -1.0])
    x = rng.uniform(-2, 2, points)
    y, squares = np.sin(2 * x) + 0.2 * rng.normal(size=points), (x[:, None] - x) ** 2

    def cost(xp, theta):
        k = np.exp(theta[1] - squares * np.exp(-2 * theta[0]) / 2) + np.exp(theta[2]) * np.eye(points)
        if form == "cholesky":
            factor = xp.cholesky(k)
            return np.log(np.diag(factor)).sum() + (xp.linsolve(factor, y) ** 2).sum() / 2
        return (xp.logdet(k) + y @ xp.inv(k) @ y) / 2

    return theta, cost(cp, theta), lambda theta: cost(Numpy, theta)


@pytest.mark.parametrize("form", ["inv", "cholesky"])
def test_a_gaussian_process_and_its_covariance(form):
    theta, cost, oracle = gaussian_process(150, form)  # large enough for stages to be fused
    result = cp.Problem(cost).solve(target="cpu")
    assert result.success and result._raw.evaluations[2] == 3  # one Hessian, for the verdict
    assert_allclose(result.cost, oracle(result.x), rtol=1e-10)
    assert_allclose(differences(oracle, result.x), 0, atol=1e-5)
    hessian = differences(lambda t: differences(oracle, t, 1e-3), result.x, 1e-3)
    assert_allclose(result.covariance(theta), np.linalg.inv(hessian), rtol=1e-3, atol=1e-6)
