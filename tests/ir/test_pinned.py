"""Derivatives where a datum pins an argument to a singular point, against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import caspar as cp

T = np.array([0.0, 0.5, 2.0])
FORMULAS = {
    "diffusion": lambda t, a, b: a * np.sqrt(2 * b * t),
    "stretched": lambda t, a, b: a * np.exp(-((t / a) ** b)),
    "Weibull with a threshold": lambda t, a, b: np.exp(-((np.maximum(t - b, 0) / a) ** b)),
    "Hill": lambda t, a, b: a / (1 + (t / a) ** b),
    "falling Hill": lambda t, a, b: a / (1 + (t * a) ** -b),
    "Chapman": lambda t, a, b: (1 - np.exp(-a * t)) ** b,
    "noise": lambda t, a, b: np.sqrt(a * t + (b * t) ** 2),
    "front": lambda t, a, b: a * special.erfc((1 - a * t) / (2 * np.sqrt(b * t))),
    "lognormal": lambda t, a, b: special.ndtr(np.log(t / a) / b) + special.erf((np.log(t) - a) / b),
    "Cole": lambda t, a, b: (a / (1 + (1j * t * a) ** b)).imag,
}


@pytest.mark.parametrize("b", [0.7, 1.0, 1.5])
@pytest.mark.parametrize("name", FORMULAS)
@np.errstate(all="ignore")
def test_slopes_and_curvatures(name, b):
    x, steps = cp.Symbol("x", value=[1.3, b]), 1e-4 * np.eye(2)

    def f(p):
        return FORMULAS[name](T, *p)

    def differences(g):
        return lambda p: np.stack([(g(p + h) - g(p - h)) / 2e-4 for h in steps], -1)

    assert_allclose(cp.evaluate(f(x).jacobian(x)), differences(f)(x.value), atol=1e-6)
    assert_allclose(cp.evaluate(f(x).hessian(x)), differences(differences(f))(x.value), atol=1e-5)


@pytest.mark.parametrize("method", ["lm", "trust-region"])
def test_a_stretched_exponential_from_time_zero(method, target):
    t, x = np.linspace(0, 10, 30), cp.Symbol("x", value=[2.0, 0.8])
    cost = cp.least_squares(np.exp(-((t / x[0]) ** x[1])) - np.exp(-np.sqrt(t / 3)))
    result = cp.Problem(cost).solve(method=method, target=target)
    assert result.success and np.allclose(result[x], [3, 0.5])


def test_slopes_that_do_not_exist_stay_so():
    x, t = cp.Symbol("x", value=2.0), cp.Parameter("t", value=0.0)
    assert not np.isfinite(cp.evaluate(cp.sqrt(x * t).grad(x).grad(t)))
    assert not np.isfinite(cp.evaluate(cp.sqrt(x * t).grad(x), {x: 0, t: 1}))
    assert cp.evaluate(((x * t) ** cp.Parameter("p", value=1.0)).grad(x).grad(t)) == 1
