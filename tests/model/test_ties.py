"""Smooth formulas that are written with kinks have their true derivatives on them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import caspar as cp

A = np.array([[1.0, 2, 0], [0, -1, 3]])
EYE, FIRST = np.eye(3), np.diag([1.0, 0, 0])
SMOOTH = {
    "cosine": (lambda w: 1 - cp.cos(cp.norm(w)), EYE),
    "root of squares": (lambda w: cp.cosh(cp.sqrt(w[0] ** 2 + w[1] ** 2 + w[2] ** 2)), EYE),
    "power of squares": (lambda w: cp.cosh(cp.Sum(w**2) ** 0.5), EYE),
    "root of a product": (lambda w: cp.cosh(cp.sqrt(w @ w)), EYE),
    "hypot": (lambda w: cp.cosh(cp.hypot(*(A @ w))), A.T @ A),
    "Matérn": (lambda w: (1 + cp.norm(A @ w)) * cp.exp(-cp.norm(A @ w)), -A.T @ A),
    "two norms": (lambda w: cp.norm(w) * cp.sin(cp.norm(3 * w)), 6 * EYE),
    "cube": (lambda w: cp.norm(w) ** 3, 0 * EYE),
    "far origin": (lambda w: 1 - cp.cos(cp.norm((w + 6e6) - 6e6)), EYE),
    "small units": (lambda w: 1e-24 * cp.cosh(cp.norm(1e12 * w)), EYE),
    "a row that does not move": (lambda w: cp.Sum(cp.cosh(cp.norm(np.array([[1.0], [0]]) * w, axis=1))), EYE),
    "abs": (lambda w: cp.Sum(cp.cosh(abs(w))), EYE),
    "two abs": (lambda w: abs(w[0]) * abs(-2 * w[0]), 4 * FIRST),
    "abs of a square": (lambda w: abs(cp.cos(w[0]) - 1), FIRST),
    "both hinges": (lambda w: cp.Sum(cp.maximum(w, 0) ** 2 + cp.minimum(w, 0) ** 2), 2 * EYE),
    "range": (lambda w: (w[:2].max() - w[:2].min()) ** 2, 2 * np.outer([1, -1, 0], [1, -1, 0])),
    "both ends": (lambda w: w[:2].max() + w[:2].min() - w[0] - w[1], 0 * EYE),
    "odd": (lambda w: cp.Sum(cp.sign(w) * cp.tanh(abs(w)) * (1 + w) - w), 2 * EYE),
    "beside a jump": (lambda w: cp.sign(w[0]) ** 2 * (1 + w[1] + w[1] ** 2), 0 * EYE),
    "i0e": (lambda w: cp.Sum(special.i0e(w) * cp.exp(abs(w))), EYE / 2),
    "i1e": (lambda w: cp.Sum(special.i1e(w) * cp.exp(abs(w)) - w / 2), 0 * EYE),
    "softplus": (lambda w: cp.Sum(cp.maximum(0, w) + cp.log1p(cp.exp(-abs(w))) - w / 2), EYE / 4),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_derivatives_on_the_kink(name):
    (f, hessian), w = SMOOTH[name], cp.Symbol("w", value=np.zeros(3))
    assert_allclose(cp.evaluate(f(w).grad(w)), 0, atol=1e-14)
    assert_allclose(cp.evaluate(f(w).hessian(w)), hessian, atol=1e-13)
    assert_allclose(cp.evaluate(f(w).grad(w).jacobian(w)), hessian, atol=1e-13)


def test_rows_on_and_off_the_kink(target):
    rows = np.random.default_rng(0).normal(size=(300, 3)) * (np.arange(300) % 2)[:, None]
    w = cp.Symbol("w", value=rows)
    got = cp.function([w], cp.vmap(lambda v: (1 - cp.cos(cp.norm(v))).hessian(v))(w), target=target)(rows)
    r = np.linalg.norm(rows, axis=1)[:, None, None]
    outer = rows[:, :, None] * rows[:, None] / np.maximum(r, 1e-9) ** 2
    assert_allclose(got, np.cos(r) * outer + np.sinc(r / np.pi) * (EYE - outer), atol=1e-13)


def test_a_long_norm():
    w = cp.Symbol("w", value=np.zeros(300))
    assert_allclose(cp.evaluate(cp.cos(cp.norm(w)).hessian(w)), -np.eye(300), atol=1e-13)


def test_a_third_derivative_of_long_sums_that_are_zero():
    w, t = cp.Symbol("w", value=np.zeros(300)), cp.Symbol("t", value=0.0)
    third = (cp.sin(t) * cp.Sum(w**2)).grad(w).jacobian(w).jacobian(t)
    assert_allclose(cp.evaluate(third), 2 * np.eye(300))


@pytest.mark.parametrize("cost", [lambda w: cp.cos(cp.norm(4 * w)), lambda w: w.prod(), lambda w: -(w[0] ** 4)])
def test_the_interior_point_leaves_a_start_whose_derivatives_hide_the_way_down(cost):
    w = cp.Symbol("w", value=np.zeros(3), lower=-1, upper=1)
    result = cp.Problem(cost(w)).solve(method="interior-point")
    assert result.success
    assert result.cost == pytest.approx(-1)


def test_the_interior_point_starts_a_stable_softplus_at_zero():
    rng = np.random.default_rng(0)
    features, labels, w = rng.normal(size=(200, 3)) + 2, 1.0 * (rng.random(200) < 0.7), cp.Symbol("w", (3,))
    z = features @ w
    cost = cp.Sum(cp.maximum(z, 0) - z * labels + cp.log1p(cp.exp(-abs(z))))
    result = cp.Problem(cost).solve({w: np.zeros(3)}, method="interior-point")
    assert result.success
    assert_allclose(features.T @ (1 / (1 + np.exp(-features @ result[w])) - labels), 0, atol=1e-5)


def test_entropy_on_both_sides_of_zero():
    x = cp.Symbol("x", value=[-1, 0, 0.5])
    assert_allclose(cp.evaluate(special.entr(x)), special.entr(x.value))
