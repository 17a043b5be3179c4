"""L-BFGS, the trust-region method and the augmented Lagrangian, against known answers and SciPy."""

import json
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from scipy.optimize import minimize, rosen, rosen_der

import caspar as cp

SMOOTH = ("lbfgs", "trust-region")
ALL = ("lm", *SMOOTH)
SIDES = ("lower", -1), ("upper", 1)
#: From their starts, these lead to another local minimum.
LOCAL = ("HS2", "HS59", "HS70")


def rosenbrock(x):
    return cp.Sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("method", SMOOTH)
def test_bounds_and_fixed_entries_agree_with_scipy(target, method):
    n, rng = 150, np.random.default_rng(0)
    lower, upper, fixed = rng.uniform(0, 0.5, n), rng.uniform(0.6, 1.5, n), np.arange(n) % 37 == 5
    x = cp.Symbol("x", value=np.full(n, 0.55), lower=lower, upper=upper, fixed=fixed)
    seen = []
    result = cp.Problem(rosenbrock(x)).solve(target=target, method=method, callback=lambda step: seen.append(step[x]))
    bounds = np.where(fixed[:, None], 0.55, np.c_[lower, upper])
    expected = minimize(rosen, np.full(n, 0.55), jac=rosen_der, bounds=bounds, options={"ftol": 0, "gtol": 1e-9})
    assert result.success
    assert_allclose(result.x, expected.x, atol=1e-5)
    assert len(seen) == result.nit
    assert ((bounds[:, 0] <= seen) & (seen <= bounds[:, 1])).all()
    assert_allclose(result.history.cost[1:], [rosen(point) for point in seen])


def test_history_and_a_trace_that_fills():
    x = cp.Symbol("x", value=np.zeros(300))
    solver = cp.Problem(rosenbrock(x)).compile("cpu", method="lbfgs")
    long, short = solver.solve(), solver.solve(options={"history": 2})
    assert 1024 < long.nit < short.nit
    assert_allclose([long.x, short.x], 1, atol=1e-9)
    assert_array_equal(solver.solve().history.cost, long.history.cost)
    assert solver.solve(max_iter=7).nit == 7
    assert solver.solve(time_limit=0).status == "time_limit"
    assert solver.solve(callback=lambda step: step.nit == 3).nit == 3
    with pytest.raises(cp.ModelError, match="history"):
        solver.solve(options={"history": 0})


@pytest.mark.parametrize("method", SMOOTH)
def test_trials_outside_the_domain_are_survived(method):
    x = cp.Symbol("x", value=[50.0, 0.01])
    result = cp.Problem(cp.Sum(x - 1e-3 * cp.log(x))).solve(target="numpy", method=method, tol_grad=1e-10)
    assert result.success
    assert_allclose(result.x, 1e-3)


@pytest.mark.parametrize("method", SMOOTH)
def test_a_rotation_from_its_worst_start(method):
    rotation, weights = cp.SO3.symbol("rotation"), np.diag([1.0, 2, 3])
    result = cp.Problem(cp.trace(weights @ rotation.matrix())).solve(target="numpy", method=method)
    assert result.success
    assert_allclose([result.cost, np.linalg.norm(result.x)], [-4, 1])


@pytest.mark.parametrize("method", SMOOTH)
def test_logistic_regression_through_a_matrix_product(method):
    rng = np.random.default_rng(1)
    a, signs = rng.normal(size=(200, 40)) * np.logspace(-3, 3, 40), rng.choice([-1.0, 1.0], 200)
    w = cp.Symbol("w", 40)
    result = cp.Problem(cp.Sum(cp.log1p(cp.exp(-signs * (a @ w))))).solve(target="numpy", method=method)
    assert result.success
    assert result.nit < 60
    assert abs(signs / (1 + np.exp(signs * (a @ result.x))) @ a / np.linalg.norm(a, axis=0)).max() < 1e-6


@pytest.mark.parametrize("method", ALL)
def test_multipliers_and_warm_starts(method):
    a = np.linspace(-1, 2, 50)
    x = cp.Symbol("x", 50)
    total, cap = cp.Sum(x) == 1, 2 * x <= 1
    solver = cp.Problem(cp.Sum((x - a) ** 2) + 3, [total, cap]).compile("cpu", method=method)
    result = solver.solve()
    assert result.success
    assert result.violation == result.history.violation[-1] <= 1e-8
    assert_allclose([result.initial_cost, result.cost], [a @ a + 3, np.sum((result.x - a) ** 2) + 3])
    assert_allclose(2 * (result.x - a) + result.multiplier(total) + 2 * result.multiplier(cap), 0, atol=1e-5)
    assert_allclose(result.x, np.minimum(a - result.multiplier(total) / 2, 0.5), atol=1e-5)
    again = solver.solve(warm_start=result)
    assert again.success
    assert again.nit <= result.nit / 2
    assert solver.solve(callback=lambda step: None).nit == result.nit
    assert all(solver.solve(max_iter=k).nit == k for k in range(min(result.nit, 12)))


def test_auto_follows_the_structure():
    x, atoms = cp.Symbol("x", 3), cp.Symbol("atoms", (400, 3))
    i, j = np.triu_indices(400, 1)
    problems = {
        "lm": cp.Problem(cp.Sum((x - 1) ** 2), [x >= 2]),
        "trust-region": cp.Problem(cp.Sum(cp.cosh(x))),
        "lbfgs": cp.Problem(cp.vmap(lambda a, b: cp.exp(-cp.Sum((a - b) ** 2)))(atoms[i], atoms[j]).sum()),
        "interior-point": cp.Problem(cp.Sum(x**2), [cp.Sum(x) == 1]),
    }
    assert [problem.compile("numpy").method for problem in problems.values()] == list(problems)


def hock_schittkowski(case):
    lower, upper = ([x if x is not None else sign * np.inf for x in case[side]] for side, sign in SIDES)
    x = cp.Symbol("x", value=case["x0"], lower=lower, upper=upper)
    names = {name: getattr(cp, name) for name in cp.__all__} | {"x": x}
    problem = cp.Problem(eval(case["objective"], names), variables=[x])
    for row in case["constraints"]:
        e, low, high = eval(row["expr"], names), row["lower"], row["upper"]
        sides = [low is None or e >= low, high is None or e <= high] if low != high else [e == low]
        problem.add_constraint([side for side in sides if side is not True])
    return problem


@pytest.mark.parametrize("k", range(3))
def test_hock_schittkowski(data, k):
    cases = [case for case in json.loads((data / "hs.json").read_text()) if case["ipopt_matches_f_opt"]]
    cases = [case for case in cases if case["name"] not in LOCAL]
    case = random.Random(0).sample(cases, 3)[k]
    for method in SMOOTH:
        result = hock_schittkowski(case).solve(target="cpu", method=method)
        assert result.success, case["name"]
        assert result.violation < 1e-7
        assert result.cost == pytest.approx(case["f_opt"], rel=1e-5, abs=1e-5)


@pytest.mark.parametrize(("n", "skipped", "quartic"), [(6, 0, 0), (100, 0, 0), (100, 3, 1)])
def test_a_string_on_an_obstacle(target, n, skipped, quartic):
    """All the curvature of x·(K x) is in the cross terms between x and the product."""
    K = 1e4 * (n + 1) * sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n)).tocsr()
    unknowns, load = cp.Symbol("x", skipped + n, lower=-1e-3), np.full(n, 200 / (n + 1))
    x = unknowns[skipped:]
    cost = 0.5 * x @ (K @ x) + load @ x + (cp.Sum(x**4) if quartic else 0)  # which is below 1e-10
    result = cp.Problem(cost).solve(target=target, max_iter=30)
    root = np.linalg.cholesky(K.toarray())
    expected = optimize.lsq_linear(root.T, -np.linalg.solve(root, load), (-1e-3, np.inf), "bvls", 1e-14).x
    assert result.success and result.method == "trust-region"
    np.testing.assert_allclose(result.x[skipped:], expected, rtol=1e-5)
