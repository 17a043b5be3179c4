"""Derivatives where an intermediate value overflows and the result does not, against mpmath."""

import mpmath
import numpy as np
import pytest
from scipy.special import expit

import caspar as cp

#: Functions of (z, c, library).
FORMULAS = {
    "logistic": lambda z, c, m: c / (2 + c * m.exp(z)),
    "share": lambda z, c, m: m.exp(z) / (c + m.exp(z)),
    "density": lambda z, c, m: m.exp(z / 2) / (c + m.exp(z / 2)) ** 2,
    "softplus": lambda z, c, m: m.log(1 + c * m.exp(z)),
    "log cosh": lambda z, c, m: m.log(c + m.cosh(z)),
    "Richards": lambda z, c, m: (1 + m.exp(z)) ** -c,
    "Richards as a ratio": lambda z, c, m: 1 / (1 + m.exp(z)) ** (1 / c),
    "inverse root": lambda z, c, m: 1 / m.sqrt(c + m.exp(z)) + (c + m.exp(z)) ** -3,
    "sech": lambda z, c, m: c / m.cosh(z) ** 2 + z / m.sinh(c * z),
    "Planck": lambda z, c, m: z**3 / (m.exp(c * z) - 1),
    "two exponentials": lambda z, c, m: 1 / (m.exp(z) + m.exp(c * z) + m.exp(-z)),
    "Hill": lambda z, c, m: 1 / (1 + (z * z / c) ** (60 * c)),
    "Butterworth": lambda z, c, m: 1 / (1 + (z / c) ** 120),
    "Gompertz": lambda z, c, m: m.exp(-c * m.exp(z)),
    "Gompertz by powers": lambda z, c, m: (c / 2) ** (3**z),
    "Gumbel": lambda z, c, m: m.exp(c * z - m.exp(z)),
    "norms": lambda z, c, m: 1 / m.hypot(c, m.exp(z)) + 1 / m.maximum(c, m.exp(z)),
    "tower": lambda z, c, m: 1 / (c + m.exp(m.exp(z))),
    "tanh": lambda z, c, m: m.tanh(c * m.sinh(z)),
    "atan": lambda z, c, m: m.atan(c * m.exp(z)),
}
Z, C = np.array([-2000, -709, -400, -18, -1.5, 0.7, 12, 18, 40, 400, 705, 709.5, 711, 2000]), 1.25


class Exact:
    """mpmath, but for tails that are far below any float, which it would spend for ever on."""

    log, cosh, sinh, sqrt, atan = map(staticmethod, (mpmath.log, mpmath.cosh, mpmath.sinh, mpmath.sqrt, mpmath.atan))
    hypot, maximum = staticmethod(mpmath.hypot), staticmethod(max)
    exp = staticmethod(lambda x: mpmath.exp(max(min(x, 1e4), -1e4)))
    tanh = staticmethod(lambda x: mpmath.tanh(max(min(x, 1e4), -1e4)))


def exact(formula, z):
    orders = (1, 0), (0, 1), (2, 0), (1, 1), (1, 1), (0, 2)
    with mpmath.workdps(40):
        return [float(mpmath.diff(lambda z, c: formula(z, c, Exact), (z, C), order)) for order in orders]


def derivatives(formula):
    x = cp.Symbol("x", 2)
    y = formula(x[0], x[1], cp)
    return x, cp.concatenate([y[None], y.jacobian(x), y.hessian(x).reshape(4)])


@pytest.mark.parametrize("name", FORMULAS)
def test_two_derivatives_are_right_wherever_the_value_is_finite(name):
    x, all_orders = derivatives(FORMULAS[name])
    found = np.array([cp.evaluate(all_orders, {x: [z, C]}) for z in Z])
    finite = np.isfinite(found[:, 0])
    assert finite.sum() >= 11
    for z, row in zip(Z[finite], found[finite]):
        expected = np.zeros(6) if name == "Gompertz by powers" and z > 30 else exact(FORMULAS[name], z)
        np.testing.assert_allclose(row[1:], expected, rtol=1e-9, atol=1e-13 * abs(row[0]) + 1e-40, err_msg=f"at {z}")


def test_what_is_truly_not_finite_stays_so():
    x = cp.Symbol("x")
    for y, at in [
        (1 / (1 + cp.exp(cp.sqrt(x))), 0),
        (1 / (1 + cp.exp(cp.sqrt(x))), -1),
        (cp.exp(-cp.exp(cp.log(x) + 1)), -1),
        (1 / (cp.exp(x) - 1), 0),
        (cp.exp(cp.exp(x)), 800),
        (cp.exp(x) / (1 + x), 800),
        (1 / (1 + (2 / x) ** cp.Parameter("n", value=0.5)), 0),
    ]:
        assert not np.isfinite(cp.evaluate(y.jacobian(x), {x: at})), y


def fit_a_step(**settings):
    t, b = np.arange(1200.0), cp.Symbol("b", value=[5.0, 0.7, 1045.0])
    residuals = b[0] / (1 + np.exp(-b[1] * (t - b[2]))) - 6 * expit(0.8 * (t - 1050))
    return cp.Problem(cp.least_squares(residuals)).compile(**settings)


def test_a_sharp_step_in_a_long_record(target):
    result = fit_a_step(target=target).solve([5.0, 0.2, 1040.0])
    assert result.success and np.allclose(result.x, [6, 0.8, 1050])


@pytest.mark.parametrize("settings", [{"method": "trust-region"}, {"dtype": "float32"}])
def test_the_step_by_second_derivatives_and_in_single_precision(settings):
    result = fit_a_step(target="cpu", **settings).solve()
    assert np.allclose(result.x, [6, 0.8, 1050], rtol=1e-4)


def test_a_dose_response_curve_with_a_dose_of_zero():
    dose, b = np.r_[0, np.logspace(-2, 2, 9)], cp.Symbol("b", value=[1.0, 1.0, 1.0])
    response = 3 * dose**1.5 / (2**1.5 + dose**1.5)
    given = cp.Parameter("dose", value=dose)
    for power in (b[1] / given) ** b[2], (dose / b[1]) ** -b[2]:
        result = cp.Problem(cp.least_squares(b[0] / (1 + power) - response)).solve(target="numpy")
        assert result.success and np.allclose(result.x, [3, 2, 1.5])
