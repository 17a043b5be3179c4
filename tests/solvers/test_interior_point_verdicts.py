"""Problems on which units, length or stiffness could mislead the interior point's verdict."""

import math
from functools import cache

import numpy as np
import pytest
from scipy import sparse
from scipy.integrate import solve_ivp

import caspar as cp
from benchmarks import quadratic
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.lifting import Functions
from caspar.model.constraints import Constraint, Formulation

#: From Maros and Mészáros, "A repository of convex quadratic programming problems" (1999).
PUBLISHED = {
    "HS21": -9.9960000e01,
    "QADLITTL": 4.8031886e05,
    "QPCBLEND": -7.8425409e-03,
    "QSHARE1B": 7.2007832e05,
    "QPILOTNO": 4.7285869e06,
}


@cache
def rest_to_rest(order, steps):
    """The least-energy move of a chain of integrators."""
    x, u = cp.Symbol("x", (steps + 1, order)), cp.Symbol("u", (steps, 1))
    dt, start = cp.Parameter("dt"), cp.Parameter("start", order)
    rates = cp.concatenate([x[:-1, 1:], u], axis=1)
    return cp.Problem(cp.Sum(u**2), [x[0] == start, x[1:] == x[:-1] + dt * rates, x[-1] == 0]).compile("cpu")


@pytest.mark.parametrize(
    ("order", "steps", "dt", "distance"), [(4, 100, 0.002, 1), (2, 1000, 10, 1e5), (4, 200, 1, 1e3), (4, 1000, 1, 1e3)]
)
def test_a_move_in_si_units_takes_the_least_energy(order, steps, dt, distance):
    A, start = np.eye(order) + dt * np.eye(order, k=1), distance * np.eye(order)[0]
    reach = np.array([dt * np.linalg.matrix_power(A, k)[:, -1] for k in range(steps)]).T
    size = np.linalg.norm(reach, axis=1)
    least = np.sum(np.linalg.lstsq(reach / size[:, None], -start / size)[0] ** 2)
    result = rest_to_rest(order, steps).solve(params={"dt": dt, "start": start})
    assert result.success and result.cost == pytest.approx(least, rel=1e-6)


def test_an_unstable_plant_has_the_cost_of_the_riccati_recursion():
    A, B, P = 2 * np.eye(4) + 0.1 * np.eye(4, k=1), 0.1 * np.eye(4)[-1:], np.eye(4)
    for _ in range(20):
        P = np.eye(4) + A.T @ (P - P @ B.T @ B @ P / (1 + B @ P @ B.T)) @ A
        P = (P + P.T) / 2
    x, u = cp.Symbol("x", (21, 4)), cp.Symbol("u", (20, 1))
    dynamics = [x[0] == [1, 0, 0, 0], x[1:] == x[:-1] @ A.T + u @ B]
    result = cp.Problem(cp.Sum(u**2) + cp.Sum(x**2), dynamics).solve(target="cpu")
    assert result.success and result.cost == pytest.approx(P[0, 0], rel=1e-4)


@pytest.fixture(scope="module")
def nearest():
    """The point nearest to `aim`, in multiples of `unit`, with row·x <= limit."""
    x, (aim, unit, row) = cp.Symbol("x", 2), (cp.Parameter(name, 2) for name in ("aim", "unit", "row"))
    solver = cp.Problem(cp.Sum((x / unit - aim) ** 2), [row @ x <= cp.Parameter("limit")]).compile("cpu")
    return lambda **params: solver.solve(params=params)


@pytest.mark.parametrize("size", [1e7, 1e8, 1e9])
def test_a_large_unknown_goes_all_the_way(nearest, size):
    result = nearest(aim=[1, 1], unit=[size, 1], row=[-1, -1], limit=-1)
    assert result.success
    np.testing.assert_allclose(result.x, [size, 1], rtol=1e-4)


@pytest.mark.parametrize("size", [1, 1e-3, 1e-5])
def test_an_inactive_inequality_does_not_push_small_unknowns(nearest, size):
    aim = size * np.array([0.3, 0.2])
    result = nearest(aim=aim, unit=[1, 1], row=[1, 1], limit=0.6 * size)
    assert result.success
    np.testing.assert_allclose(result.x, aim, rtol=1e-4)


def test_a_limit_may_be_an_infinite_parameter():
    x, limit = cp.Symbol("x", 2), cp.Parameter("limit", 2)
    solver = cp.Problem(cp.Sum((x - 3) ** 2), [2 * x + x[::-1] <= limit]).compile("cpu")
    for value, expected in [([math.inf, 1], [1.4, -0.2]), ([1, math.inf], [-0.2, 1.4]), ([math.inf] * 2, [3, 3])]:
        result = solver.solve(params={limit: value})
        assert result.success
        np.testing.assert_allclose(result.x, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("price", "least", "most", "lower", "upper", "cost"),
    [
        ([-1e-9, 1], 1, math.inf, 0, [1e9, math.inf], -1),
        ([-1, -2], -math.inf, 1e13, 0, math.inf, -2e13),
        ([1, 0], 1 + 1e-5, 1, -math.inf, math.inf, None),
    ],
    ids=["faint price", "distant limit", "empty, with a ray"],
)
def test_linear_programmes_that_look_solved_or_unbounded(price, least, most, lower, upper, cost):
    x = cp.Symbol("x", 2, lower=lower, upper=upper)
    rows = [x.sum() >= least] * math.isfinite(least) + [x.sum() <= most] * math.isfinite(most)
    result = cp.Problem(x @ np.array(price), rows).solve(target="cpu")
    assert result.status == ("infeasible" if cost is None else "converged")
    assert cost is None or result.cost == pytest.approx(cost, rel=1e-6)


@pytest.mark.parametrize("rising", [cp.log, cp.sqrt])
def test_a_cost_that_falls_ever_more_slowly_has_no_minimum(rising):
    x = cp.Symbol("x", 2)
    result = cp.Problem(x[1] ** 2 - rising(x[0]), [x[0] + x[1] >= 1]).solve([2, 0], target="cpu")
    assert result.status in ("unbounded", "stalled", "max_iterations")


def test_an_unused_unknown_does_not_drift_from_its_bound():
    x = cp.Symbol("x", 3, lower=0)
    result = cp.Problem((x[0] - 1) ** 2 + x[1], [x[0] + x[1] >= 2]).solve(target="cpu")
    assert result.success and result.x[2] < 1
    np.testing.assert_allclose(result.x[:2], [1.5, 0.5], rtol=1e-6)


def test_stiff_collocation_needs_no_scaling_by_hand():
    """Robertson's three rates, fitted by Radau collocation. The second species stays below 4e-5."""

    def rates(a, b, c, k):
        return [-k[0] * a + k[2] * b * c, k[0] * a - k[2] * b * c - k[1] * b * b, k[1] * b * b]

    truth, sigma, t = np.array([0.04, 3e7, 1e4]), np.array([1e-3, 1e-7, 1e-3]), np.r_[0, np.logspace(-5, 4, 60)]
    exact = solve_ivp(lambda _, y: rates(*y, truth), (0, t[-1]), [1, 0, 0], "LSODA", t, rtol=1e-9, atol=1e-14).y.T[1:]
    measured, h = exact + sigma * np.random.default_rng(0).normal(size=exact.shape), np.diff(t)[:, None]
    powers = np.vander([0, (4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1], increasing=True)
    differences = (np.c_[np.zeros(4), powers[:, :3] * [1, 2, 3]] @ np.linalg.inv(powers))[1:]

    k, scaled, unit = cp.Symbol("k", value=np.log(truth)), cp.Symbol("y", (60, 3, 3)), cp.Parameter("unit", 3)
    y = scaled * unit
    left = cp.concatenate([np.array([[1.0, 0, 0]]), y[:-1, 2]])
    slope = differences @ cp.concatenate([left[:, None], y], axis=1)
    f = rates(y[..., 0], y[..., 1], y[..., 2], cp.exp(k))
    model = [slope[..., 0] == h * f[0], slope[..., 1] == h * f[1], y.sum(axis=2) == 1]
    solver = cp.Problem(cp.least_squares((y[:, 2] - measured) / sigma), model).compile("cpu")
    for own in ([1, 1e-5, 1], [1, 1, 1]):
        result = solver.solve({scaled: np.repeat(measured[:, None], 3, 1) / own}, params={unit: own})
        assert result.success and result.cost == pytest.approx(83.6388, abs=1e-2)
        deviations = np.sqrt(np.diag(result.covariance(k)))
        np.testing.assert_allclose(deviations, [0.002093, 0.002160, 0.003262], rtol=1e-2)
        assert np.all(abs(result[k] - np.log(truth)) < 4 * deviations)


@pytest.mark.parametrize("name", PUBLISHED)
def test_quadratic_programmes_reach_their_published_costs(data, name):
    qp = quadratic.read(data, name)
    result = quadratic.problem_of(qp).solve(target="cpu", max_iter=100)
    assert result.success and qp.violation(result.x) < 1e-6
    assert qp.cost(result.x) == pytest.approx(PUBLISHED[name], rel=1e-6)


BAND = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(50, 50)).tocsr()
#: A cost and a row, from the unknowns and a parameter.
QUADRATIC = {
    "linear": lambda x, p: (p @ x, x.sum()),
    "sparse form": lambda x, p: (x @ (BAND @ x), BAND @ x),
    "squared sum": lambda x, p: (x.sum() ** 2, x.cumsum()),
    "indefinite": lambda x, p: (x[0] * x[1], x[0] - x[1]),
    "any function of the data": lambda x, p: (cp.Sum((x - cp.sin(p)) ** 2 / cp.exp(p)), cp.where(p > 0, x, -x)),
}
NOT_QUADRATIC = {
    "cubic": lambda x, p: (cp.Sum(x**2 * x), x.sum()),
    "squared form": lambda x, p: ((x @ x) ** 2, x.sum()),
    "sum times a form": lambda x, p: (x.sum() * (x @ x), x.sum()),
    "quotient": lambda x, p: (cp.Sum(p / x), x.sum()),
    "piecewise": lambda x, p: (cp.Sum(cp.where(x > 0, x**2, 0)), x.sum()),
    "indexed by an unknown": lambda x, p: (cp.interpolate(p, x[0]), x.sum()),
    "greatest entry": lambda x, p: (x.max(), x.sum()),
    "bilinear row": lambda x, p: (p @ x, x[0] * x[1]),
}


@pytest.mark.parametrize("name", QUADRATIC | NOT_QUADRATIC)
def test_quadratic_programmes_are_told_from_the_rest(name):
    x = cp.Symbol("x", 50)
    cost, row = (QUADRATIC | NOT_QUADRATIC)[name](x, cp.Parameter("p", 50))
    problem = Formulation(cost, [x], [Constraint(row <= 1)], [])
    functions = Functions(LoweredProblem(problem), cost, [c.gap for c in problem.constraints])
    assert functions.is_quadratic == (name in QUADRATIC)


@pytest.mark.parametrize("tie", [lambda x: [], lambda x: [x[1] >= 0.1 * x[2]], lambda x: [x[2] == x[0] / 3]])
def test_an_inflection_that_is_approached_from_its_convex_side_is_passed(tie):
    x = cp.Symbol("x", value=[3.0, 1.0, 1.0])
    cost = (x[0] - 2) ** 3 + (x[0] - 2) ** 4 + (x[1] - 0.1 * x[2] + 1) ** 2 + 1
    result = cp.Problem(cost, tie(x)).solve(method="interior-point", target="numpy")
    assert result.success and result.x[0] == pytest.approx(1.25, abs=1e-4)


@pytest.mark.parametrize("difference", [1e-12, 0])
def test_nearly_equal_columns_are_not_taken_for_a_gauge(difference):
    rng, w = np.random.default_rng(1), cp.Symbol("w", 4)
    apart = rng.normal(size=(30, 4))
    y, close = apart.sum(1) + rng.normal(size=30), apart.copy()
    close[:, 1] = apart[:, 0] + difference * apart[:, 1]
    problem = cp.Problem(cp.least_squares(close @ w - y), [w[2:].sum() <= 100])
    result = problem.solve(target="numpy", method="interior-point")
    if difference:
        assert result.status == "stalled" and "ill-conditioned" in result.message
    else:
        assert result.success and result.cost == pytest.approx(np.linalg.lstsq(apart[:, [0, 2, 3]], y)[1][0] / 2)


@pytest.mark.parametrize("seed", range(4))
def test_a_small_gain_is_seen_beside_a_gauge(seed):
    """Weights of 1e8 make the estimate of the cost's rounding about as large as the gain that is left."""
    rng, w = np.random.default_rng(seed), cp.Symbol("w", 8)
    apart = rng.normal(size=(60, 8))
    y, close = apart.sum(1) + rng.normal(size=60), apart.copy()
    close[:, 1], close[:, 3] = apart[:, 0] + 1e-8 * apart[:, 1], apart[:, 2]
    apart[:, 1] = (close[:, 1] - close[:, 0]) * 1e8
    result = cp.Problem(cp.least_squares(close @ w - y), [w[4:].sum() <= 1000]).solve(method="interior-point")
    least = np.linalg.lstsq(np.delete(apart, 3, 1), y)[1][0] / 2
    assert result.status == "stalled" or (result.success and result.cost < least * (1 + 2e-7))


def test_a_least_variance_of_zero():
    x, returns = cp.Symbol("x", 8), np.random.default_rng(0).normal(size=(4, 8))
    result = cp.Problem(x @ np.cov(returns.T) @ x, [x.sum() == 1]).solve(target="numpy", method="interior-point")
    assert result.success and abs(result.cost) < 1e-14
