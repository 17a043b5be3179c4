"""Problems on which optimizers report success wrongly, or fail to report it, by each method that is not a barrier."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from scipy.optimize import minimize

import caspar as cp

SMOOTH = ("lbfgs", "trust-region")
ALL = ("lm", *SMOOTH)
# The tests of a saddle, a root and a cone take each method through NVRTC.
WITHOUT_NVRTC = pytest.mark.parametrize("target", ["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def solved(solver, *x0, **arguments):
    result = solver.solve(*x0, **arguments)
    assert result.status == "converged", result.message
    return result


@pytest.mark.parametrize("method", ALL)
@WITHOUT_NVRTC
def test_units_change_no_verdict(target, method):
    x, units = cp.Symbol("x", 2), cp.Parameter("units", 3)
    cost = (units[0] * (x[0] / units[1] - 2)) ** 2 + (units[0] * (x[1] / units[2] + 1)) ** 2
    solver = cp.Problem(cost).compile(target, method=method)
    for scales in ([1e-6, 1, 1], [1e15, 1, 1], [1, 1e-9, 1e9]):
        assert_allclose(solved(solver, params={units: scales}).x / scales[1:], [2, -1], rtol=1e-7)


@pytest.mark.parametrize("method", (*ALL, "auto"))
def test_a_saddle_is_left(target, method):
    x, y, tie = cp.Symbol("x"), cp.Symbol("y"), cp.Parameter("tie", value=0.0)
    solver = cp.Problem((x**2 - 1) ** 2 + y**2 + (tie * x) ** 2).compile(target, method=method)
    for start in ([0, 0], [0, 1]):
        result = solved(solver, start)
        assert_allclose(abs(result.x), [1, 0], atol=1e-7)
        assert len(result.history.cost) == result.nit + 1
    assert_allclose(abs(solved(solver, [0, 1], params={tie: 1}).x), [0.5**0.5, 0], atol=1e-6)
    assert solver.solve([0, 0], max_iter=0).status == "max_iterations"


@pytest.mark.parametrize("method", ALL)
def test_a_root_and_a_maximum_at_a_bound(target, method):
    x, a, b = cp.Symbol("x", lower=0), cp.Parameter("a", value=1.0), cp.Parameter("b", value=2.0)
    solver = cp.Problem(cp.least_squares(a * x**2 + (1 - a) * x - b)).compile(target, method=method)
    assert_allclose(solved(solver, [1]).x, 2**0.5, rtol=1e-14)
    assert_allclose(solved(solver, [0], params={b: 4}).x, 2)
    assert_allclose(solved(solver, [0], params={a: 0, b: 5}).x, 5)


@pytest.mark.parametrize("method", SMOOTH)
@WITHOUT_NVRTC
def test_a_steep_start_or_a_large_constant_loosens_nothing(target, method):
    x, constant = cp.Symbol("x"), cp.Parameter("constant", value=0.0)
    solver = cp.Problem(cp.cosh(x - 1) + constant).compile(target, method=method)
    assert_allclose(solved(solver, [40]).x, 1, rtol=1e-7)
    assert_allclose(solved(solver, [0], params={constant: 1e20}).x, 1, rtol=1e-7)
    assert_allclose(solved(solver, [3], params={constant: -1}).x, 1, rtol=1e-7)


@pytest.mark.parametrize("method", SMOOTH)
@WITHOUT_NVRTC
def test_unbounded(target, method):
    x, y = cp.Symbol("x"), cp.Symbol("y")
    result = cp.Problem(-(x**2) - y).solve(target=target, method=method)
    assert result.status == "unbounded"


@pytest.mark.parametrize("method", SMOOTH)
def test_awkward_points(method):
    x = cp.Symbol("x", 3, lower=0, upper=1)
    assert_allclose(solved(cp.Problem(-x[0] * x[1] * x[2]), target="numpy", method=method).x, 1)
    y = cp.Symbol("y", 2)
    assert solved(cp.Problem(cp.Sum(y**4)), [1, 2], target="numpy", method=method).nit < 100
    kinked = cp.Problem(abs(y[0] - 1) + (y[1] - y[0]) ** 2).solve([3.3, 0], target="numpy", method=method)
    assert kinked.status == "stalled" or kinked.cost < 1e-12
    assert cp.Problem(cp.log(y[0]) + y[1]).solve([-1, 0], target="numpy", method=method).status == "not_finite"


@pytest.mark.parametrize("method", ALL)
@WITHOUT_NVRTC
def test_equal_bounds(target, method):
    x, y = cp.Symbol("x"), cp.Symbol("y", lower=1, upper=1)
    assert_allclose(solved(cp.Problem((x - y) ** 2 + (x - 4) ** 2), target=target, method=method).x, [2.5, 1])


@pytest.mark.parametrize("method", SMOOTH)
@WITHOUT_NVRTC
def test_a_bound_at_the_edge_of_the_domain(target, method):
    x = cp.Symbol("x", value=1, lower=0)
    assert solved(cp.Problem(x + x**1.5), target=target, method=method).x == 0


@pytest.mark.parametrize("method", ALL)
def test_a_cone(target, method):
    w, a = cp.Symbol("w", 3), cp.Parameter("a", value=[3.0, 4, 1])
    solver = cp.Problem(cp.Sum((w - a) ** 2), [cp.norm(w[:2]) <= w[2] / 2]).compile(target, method=method)
    result = solved(solver, [0, 0, 1])
    assert_allclose([*result.x, result.cost], [0.84, 1.12, 2.8, 16.2], rtol=1e-6)
    if target != "numpy":  # the apex is a kink, where the solve is slow, and may stall
        apex = solver.solve([0.1, 0.1, 1], params={a: [1, 0, -2]})
        assert not apex.success or np.allclose([*apex.x, apex.cost], [0, 0, 0, 5], atol=1e-6)


@pytest.mark.parametrize("method", ALL)
@WITHOUT_NVRTC
def test_redundant_and_infeasible_constraints(target, method):
    x, y, radius = cp.Symbol("x"), cp.Symbol("y"), cp.Parameter("radius", value=2.0)
    problem = cp.Problem(x**2 + y**2, [2 * x + 2 * y == 4, 3 * x + 3 * y == 6])
    problem.add_constraint(x + y == 2, "line")
    problem.add_constraint(x**2 + y**2 <= radius**2, "disc")
    solver = problem.compile(target, method=method)
    assert_allclose(solved(solver).x, [1, 1], rtol=1e-7)
    result = solver.solve(params={radius: 1})
    assert result.status == "infeasible"
    assert "'line'" in result.message
    assert "'disc'" in result.message


@pytest.mark.parametrize("method", ALL)
def test_a_stationary_violation_that_is_no_minimum(method):
    x, y = cp.Symbol("x"), cp.Symbol("y")
    result = solved(cp.Problem(x**2 + 2 * y**2, [x**2 + y**2 == 1]), target="numpy", method=method)
    assert_allclose(abs(result.x), [1, 0], atol=1e-6)


@pytest.mark.parametrize("method", SMOOTH)
def test_divergence_counts_only_where_feasible(method):
    x, y = cp.Symbol("x", value=1), cp.Symbol("y")
    assert cp.Problem(-x - y, [x == 2 * y]).solve(target="numpy", method=method).status == "unbounded"
    assert_allclose(solved(cp.Problem(-(x**5), [2 * x <= 20]), target="numpy", method=method).x, 10)


@pytest.mark.parametrize(("method", "n"), [("trust-region", 35), ("lbfgs", 90)])
def test_a_likelihood_through_elimination(method, n):
    """The sweep that estimates curvature is too high here, by a factor that grows exponentially with n."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 10, n))
    y = np.sin(t) + rng.normal(0, 0.1, n)

    def kernel(p):
        return np.exp(2 * p[0] - 0.5 * (t[:, None] - t) ** 2 * np.exp(-2 * p[1])) + np.exp(2 * p[2]) * np.eye(n)

    best = minimize(lambda p: (y @ np.linalg.solve(kernel(p), y) + np.linalg.slogdet(kernel(p))[1]) / 2, [0, 0, -1])
    p = cp.Symbol("p", value=[0, 0, -1.0])
    cost = 0.5 * y @ cp.linsolve(kernel(p), y) + 0.5 * cp.logdet(kernel(p))
    result = solved(cp.Problem(cost), target="cpu", method=method)
    assert result.cost == pytest.approx(-43.57228006 if n == 35 else best.fun, abs=1e-7)
    assert_allclose(result.x, best.x, atol=1e-4)


X = cp.Symbol("x", 2)
A, B = X
LIMITS = cp.Parameter("limits", value=[np.inf, 1.0])
#: A problem, its start, and its least cost or the status that is true.
KINDS = {
    "norm's kink": (cp.Problem(X @ X - cp.norm(X)), [0, 0], -0.25),
    "kink beside a steeper one": (cp.Problem(X @ X - abs(A) + 3 * abs(B)), [0, 0], -0.25),
    "one-sided kink": (cp.Problem(X @ X + cp.minimum(A, 0)), [0, 0], -0.25),
    "saddle in large units": (cp.Problem(1 + 1e-16 * A * B + 1e-32 * (A**4 + B**4)), [0, 0], 0.875),
    "inflection in large units": (cp.Problem(1 + (A / 1e8) ** 3 + (A / 1e8) ** 4 + B**2), [0, 0], 229 / 256),
    "flat valley": (cp.Problem(1e-3 + cp.cosh(A + B - 2) - 1 + 1e-13 * (A - B - 500) ** 2), [1, 1], 1e-3),
    "flat bottom": (cp.Problem(1 + A**4 + (B - 1) ** 2), [1, 0], 1),
    "gauge": (cp.Problem(cp.cosh(A - B - 1)), [0, 0], 1),
    "unread": (cp.Problem(cp.cosh(A - 1)), [0, 0], 1),
    "far minimum": (cp.Problem(-A + A**4 / 4e75 + B**2), [1, 1], -7.5e24),
    "far limit": (cp.Problem(-A - 2 * B, [A + B <= 1e13, X >= 0]), [0, 0], -2e13),
    "far constraint": (cp.Problem(X @ X, [A + B >= 1e13]), [1, 1], 5e25),
    "infinite limit": (cp.Problem(cp.Sum((X - 3) ** 2), [2 * X + X[::-1] <= LIMITS]), [0, 0], 12.8),
    "curved runaway": (cp.Problem(-(A**2) * B, [B == A**2, A**2 + 0.1 * B <= 110]), [1, 1], -1e4),
    "logarithm": (cp.Problem(-cp.log(A) + B**2), [2, 1], "unbounded"),
    "root within a constraint": (cp.Problem(-cp.sqrt(A) + B**2, [A + B >= 1]), [2, 0], "unbounded"),
    "falling valley": (cp.Problem(-A - B + (A - 2 * B) ** 2), [1, 1], "unbounded"),
    "ray with no feasible point": (cp.Problem(A, [A + B <= 1, A + B >= 1 + 1e-5]), [0, 0], "infeasible"),
    "underflow": (cp.Problem(B**2 - cp.exp(-((A - 100) ** 2))), [0, 1], "plateau"),
    "exponential tail": (cp.Problem(1 + cp.exp(-A) + B**2), [0, 1], "plateau"),
    "rational tail": (cp.Problem(1 + 1 / A**2 + B**2), [2, 1], "plateau"),
    "hinge": (cp.Problem(1 + cp.maximum(3 - A, 0) ** 3 + B**2), [1, 1], 1),
}
OTHERS = {
    "lbfgs": ["norm's kink", "flat valley", "falling valley", "logarithm"],
    "admm": ["infinite limit", "underflow"],
    "cobyla": [
        "saddle in large units",
        "far minimum",
        "infinite limit",
        "falling valley",
        "underflow",
        "gauge",
        "flat bottom",
        "hinge",
    ],
}


@pytest.mark.parametrize(
    ("method", "kind"),
    [(method, kind) for method, kinds in {"trust-region": KINDS, **OTHERS}.items() for kind in kinds],
)
def test_each_verdict_is_true(method, kind):
    problem, start, truth = KINDS[kind]
    result = problem.solve(start, target="cpu" if method in ("admm", "cobyla") else "numpy", method=method)
    if truth == "plateau":
        assert result.status == "stalled"
        assert "does not respond to x[0] " in result.message
    elif isinstance(truth, str):
        assert result.status == truth
    else:
        assert result.success, result.message
        assert result.cost == pytest.approx(truth, rel=1e-7)


def test_a_pole_or_a_level_tail_is_no_minimum_by_values_alone():
    x = cp.Symbol("x", value=1.0)
    assert not cp.Problem(1 + 1 / x).solve(target="cpu", method="cobyla").success
    assert "plateau" in cp.Problem(1 + 1 / x**2).solve(target="cpu", method="cobyla").message


def test_unbounded_multipliers_excuse_no_error_in_the_cost():
    """Hock and Schittkowski's problem 13, whose least cost is 1, with a shifted origin."""
    a, b = X - 1000
    problem = cp.Problem((a - 2) ** 2 + b**2, [(1 - a) ** 3 >= b, X >= 1000])
    result = problem.solve([998, 998], target="cpu", method="lbfgs")
    assert not result.success or result.cost == pytest.approx(1, abs=1e-5)


def test_a_vast_fall_in_one_unknown_hides_no_other():
    assert_allclose(solved(cp.Problem(A**2 + (B - 1) ** 4), [1e30, 0], target="cpu", method="lbfgs").x[1], 1, atol=1e-6)


@pytest.mark.parametrize("method", [*ALL, "admm", "cobyla"])
def test_units_change_no_verdict_under_constraints(method):
    unit, row, weight = cp.Parameter("unit", 2), cp.Parameter("row", 2), cp.Parameter("weight")
    a, b = X / unit
    problem = cp.Problem(weight * ((a - 3) ** 2 + (b - 2) ** 2), [row[0] * (a + b - 1) == 0, row[1] * (a - 0.5) <= 0])
    solver = problem.compile("cpu", method=method)
    for scales in ([1e-8, 1e8, 1e8, 1e-8, 1e-8], [1e-8, 1e-8, 1e-8, 1e-8, 1e8], [1e8, 1e8, 1, 1e8, 1e-8]):
        result = solved(solver, [0, 0], params={unit: scales[:2], row: scales[2:4], weight: scales[4]})
        assert_allclose(result.x / scales[:2], [0.5, 0.5], rtol=1e-5)


def test_a_constant_cost_keeps_its_weights():
    a, b = X - [32, -2]
    result = solved(
        cp.Problem(0 * a - 4e6, [a**2 + b**2 == 25, a * b == 9]), [34, -1], target="numpy", method="trust-region"
    )
    assert_allclose(result.x, [32 + (43**0.5 + 7**0.5) / 2, (43**0.5 - 7**0.5) / 2 - 2], rtol=1e-8)


@pytest.mark.parametrize("method", SMOOTH)
def test_a_long_descent_along_a_symmetry_ends_at_no_saddle(method):
    """Two strings under one load stay equal, though a weak repulsion would part them."""
    u, v, push = cp.Symbol("u", 200), cp.Symbol("v", 200), 2e-4
    strings = sum(cp.Sum(cp.diff(w) ** 2) + w[0] ** 2 + w[-1] ** 2 - 1e-3 * w @ np.linspace(1, 2, 200) for w in (u, v))
    result = solved(
        cp.Problem(strings + cp.Sum(1e-3 * (u - v) ** 4 - push * (u - v) ** 2)), target="cpu", method=method
    )
    assert abs(result[u] - result[v]).max() > 0.2


def test_a_weak_saddle_among_many_unknowns():
    """A string under compression, whose two lowest modes buckle."""
    v, load = cp.Symbol("v", 300), 10 * (1 - np.cos(np.pi / 301))
    cost = 1 + cp.Sum(cp.diff(v) ** 2) + v[0] ** 2 + v[-1] ** 2 - load * (v @ v) + cp.Sum(v**4)
    solver = cp.Problem(cost).compile("cpu", method="trust-region")
    x = solved(solver).x
    hessian = np.diag(4 - 2 * load + 12 * x**2) - 2 * np.eye(300, k=1) - 2 * np.eye(300, k=-1)
    assert np.linalg.eigvalsh(hessian)[0] > 0
    assert solver.solve(time_limit=0).status == "time_limit"


@pytest.mark.parametrize("method", SMOOTH)
def test_a_very_flat_valley_or_saddle_among_many_unknowns(method):
    x, p, rng = cp.Symbol("x", 200), cp.Parameter("p", 3), np.random.default_rng(0)
    way = rng.normal(size=200)
    way /= np.linalg.norm(way)
    s, centre = way @ x, rng.normal(size=200)
    across = (x - centre) - way * (way @ (x - centre))
    cost = 1 + (np.geomspace(0.1, 10, 200) * across**2).sum() + p[0] * (s - p[1]) ** 2 + p[2] * s**4
    solver = cp.Problem(cost).compile("cpu", method=method)
    for gain in (1e-2, 1e-6):
        valley, saddle = [1e-14, (gain / 1e-14) ** 0.5, 0], [-1e-12, 0, 1e-24 / (4 * gain)]
        assert_allclose([solved(solver, params={p: own}).cost for own in (valley, saddle)], [1, 1 - gain], rtol=3e-8)


@pytest.mark.parametrize("method", ["lm", "trust-region", "interior-point"])
def test_a_fine_column_buckles_from_a_straight_start(method):
    """Euler's elastica, at 1.2 times the critical load. Its energy is known in elliptic integrals."""
    n, load = 2000, 1.2 * np.pi**2
    angles = cp.concatenate([[0], cp.Symbol("angles", n - 1), [0]])
    energy = n / 2 * (np.diff(angles) ** 2).sum() + 2 * load / n * (cp.cos(angles[1:] / 2) ** 2).sum()
    m = optimize.brentq(lambda m: 2 * special.ellipk(m) - load**0.5, 0, 0.9)
    exact = load * (4 * special.ellipe(m) / special.ellipk(m) - 2 + 2 * m)
    assert_allclose(solved(cp.Problem(energy).compile("cpu", method=method)).cost, exact, rtol=1e-6)
