"""Sensitivities and covariances at a kink are refused. Beside one they are right."""

import numpy as np
import pytest
from test_sensitivity import differences

import caspar as cp

#: A term in x, then values of p at which its kink holds the minimum of ½‖x - p‖² + term, and one at which it does not.
TERMS = {
    "abs": (lambda x: cp.Sum(abs(x)), [[3, 0.5, -2], [3, 0, -2]], [3, 1.5, -2]),
    "difference": (lambda x: abs(x[0] - x[1] - 7), [[8, 0.5, 1], [8, 1, 1]], [12, 1, 1]),
    "norm": (lambda x: cp.norm(x[:2] - 1), [[1.3, 0.5, 1], [1, 1, 1]], [3, 4, 1]),
    "hypot": (lambda x: cp.hypot(x[0], x[1]), [[0.3, 0.5, 1]], [3, 4, 1]),
    "hinge": (lambda x: cp.Sum(cp.maximum(x - 1, 0)), [[1.5, 0, 4]], [0.5, 0, 4]),
    "max": (lambda x: x.max(), [[1, 1.2, -5], [1, 1, -5]], [4, 1, -5]),
    "where": (lambda x: cp.where(x[0] > 0, x[0], -2 * x[0]), [[0.5, 1, 1]], [3, 1, 1]),
}


@pytest.mark.filterwarnings("ignore:The solve ended")
@pytest.mark.parametrize("name", TERMS)
def test_at_a_kink_and_beside_it(name):
    term, held, free = TERMS[name]
    x, p, unit = cp.Symbol("x", 3), cp.Parameter("p", 3), cp.Parameter("unit", value=1.0)
    solver = cp.Problem(unit * (cp.least_squares(x - p) + term(x))).compile()
    for value in held:
        for scale in (1e-8, 1e8):
            result = solver.solve(params={p: value, unit: scale})
            with pytest.raises(cp.ModelError, match=r"no derivative.*kink.*test_kinks\.py"):
                result.sensitivity(x, p)
            with pytest.raises(cp.ModelError, match=r"no covariance.*kink"):
                result.covariance(x)
    result = solver.solve(params={p: free})
    slopes = differences(solver, x, p, free, h=1e-3)
    np.testing.assert_allclose(result.sensitivity(x, p), slopes, atol=1e-3)
    np.testing.assert_allclose(result.covariance(x), slopes, atol=1e-3)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_batch_names_the_member(target):
    x, p = cp.Symbol("x"), cp.Parameter("p")
    solver = cp.Problem((x - p) ** 2 / 2 + abs(x)).compile(target=target)
    with pytest.raises(cp.ModelError, match="member 2"):
        solver.solve_batch(params={p: [3, -2, 0.5]}).sensitivity(x, p)


def test_a_fit_of_absolute_values_has_no_curvature():
    line, t = cp.Symbol("line", 2), np.arange(7.0)
    y = cp.Parameter("y", value=2 + t + np.sin(5 * t))
    result = cp.Problem(cp.Sum(abs(line[0] + line[1] * t - y))).solve()
    for question in (lambda: result.covariance(line), lambda: result.sensitivity(line, y)):
        with pytest.raises(cp.ModelError, match="kink"):
            question()


def test_what_only_looks_like_a_kink():
    """All are at zero or at a tie: squared, in a branch not taken, held, far inside a limit, or only kept in range."""
    x, p = cp.Symbol("x", 3, fixed=[0, 0, 1]), cp.Parameter("p", value=[0.0, 0, 0])
    r = x - p
    huber = cp.where(abs(r) < 1, r**2 / 2, abs(r) - 0.5)
    cost = cp.Sum(huber) + cp.norm(r) ** 2 / 2 + abs(x[2]) + cp.logsumexp([r[0], -r[0]])
    result = cp.Problem(cost, [x.max() <= 5]).solve(method="trust-region")
    np.testing.assert_allclose(result.sensitivity(x, p), np.diag([1, 1, 0]), atol=1e-9)
    np.testing.assert_allclose(result.covariance(x), np.diag([1 / 3, 1 / 2, 0]), atol=1e-9)


def near(x, p, term, **arguments):
    return cp.Problem(cp.least_squares(x - p) + cp.Sum(term)).solve(target="numpy", **arguments)


@pytest.mark.parametrize(
    ("term", "curvature"),
    [
        (lambda x: -9 * cp.cos(cp.norm(x)), 9),
        (lambda x: abs(x) + cp.log1p(cp.exp(-2 * abs(x))), 1),
        (lambda x: cp.maximum(x, 0) ** 2 + cp.minimum(x, 0) ** 2, 2),
    ],
    ids=["pendulum", "log cosh", "two hinges"],
)
def test_a_smooth_function_keeps_its_curvature_at_a_tie(term, curvature):
    x, p = cp.Symbol("x", 2), cp.Parameter("p", value=[0.0, 0])
    result = near(x, p, term(x), method="trust-region")
    for found in (result.sensitivity(x, p), result.covariance(x)):
        np.testing.assert_allclose(found, np.eye(2) / (1 + curvature), atol=1e-9)


def refuses(result, x, p, name):
    for question in (lambda: result.sensitivity(x, p), lambda: result.covariance(x)):
        with pytest.raises(cp.ModelError, match=rf"kink of {name}.*test_kinks\.py"):
            question()


PIECEWISE = {
    "interpolate": lambda x: cp.interpolate([5.0, 2, 3, 7], x),
    "x < 1": lambda x: (x - 1) * (0.9 - (x < 1)),
    "sign": lambda x: cp.sign(x - 1) * (x - 1),
    "maximum": lambda x: cp.maximum(x, 1) ** 2,
    "sqrt": lambda x: cp.sqrt((x - 1) @ (x - 1)),
}


@pytest.mark.filterwarnings("ignore:The solve ended")
@pytest.mark.parametrize("name", PIECEWISE)
def test_any_piecewise_operation_can_hold_a_solution(name):
    x, p = cp.Symbol("x", value=[1 + 1e-9]), cp.Parameter("p", value=[1.3])
    refuses(near(x, p, PIECEWISE[name](x), method="trust-region", max_iter=0), x, p, name)


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_an_exact_fit_on_a_kink_has_two_sides(start):
    x, p = cp.Symbol("x", value=start), cp.Parameter("p", value=0.0)
    refuses(cp.Problem(cp.least_squares(cp.where(x > 0, x, 10 * x) - p)).solve(target="numpy"), x, p, "x > 0")


def test_a_kink_on_a_bound_has_one_side():
    x, p = cp.Symbol("x", value=[1.0, 1, 1], lower=0), cp.Parameter("p", value=[-3, 2, 0.5])
    result = near(x, p, abs(x), method="admm")
    for found in (result.sensitivity(x, p), result.covariance(x)):
        np.testing.assert_allclose(found, np.diag([0, 1, 0]), atol=1e-9)
