import numpy as np
import pytest
from scipy import optimize, sparse

import caspar as cp
from benchmarks import constrained
from caspar.compiler.autodiff import sparse_derivatives

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
COMPILED = pytest.mark.parametrize("target", ["cpu", "nvrtc", CUDA], indirect=True)  # "nvrtc" runs the interpreter


def solve(objective, constraints=(), x0=None, target="numpy", **arguments):
    return cp.Problem(objective, constraints).solve(x0, target=target, method="interior-point", **arguments)


@pytest.mark.parametrize("target", ["numpy", "cpu", CUDA])
def test_cones_down_to_the_apex(target):
    w, a = cp.Symbol.vector("w", 3), cp.Parameter("a", 3)
    cone = cp.norm(w[:2]) <= w[2] / 2
    solver = cp.Problem(cp.Sum((w - a) ** 2), [cone]).compile(target=target)
    side = solver.solve([0, 0, 1], params={a: [3, 4, 1]})
    assert side.success and side.method == "interior-point"
    np.testing.assert_allclose([*side.x, side.cost, side.multiplier(cone)], [0.84, 1.12, 2.8, 16.2, 7.2], atol=1e-6)
    for start in ([0.1, 0.1, 1], [0, 0, 0], [5, 5, -1]):
        apex = solver.solve(start, params={a: [1, 0, -2]})
        assert apex.success
        np.testing.assert_allclose([*apex.x, apex.cost], [0, 0, 0, 5], atol=1e-6)


def test_many_cones_with_a_lifted_foot():
    wanted = np.array([[3.0, 4, 1], [1, 1, 10], [1, 0, -2], [2, 2, 2]])
    force = cp.Symbol("force", (4, 3))
    limits = [cp.norm(force[:, :2], axis=1) <= force[:, 2] / 2, force[:, 2] >= 0, force[:, 2] <= [150, 150, 150, 0]]
    result = solve(cp.Sum((force - wanted) ** 2), limits)
    assert result.success
    np.testing.assert_allclose(result[force], [[0.84, 1.12, 2.8], [1, 1, 10], [0, 0, 0], [0, 0, 0]], atol=1e-6)


@COMPILED
def test_an_infeasible_problem_names_its_constraints(target):
    x, y = cp.Symbol("x"), cp.Symbol("y")
    problem = cp.Problem(x**2 + y**2)
    problem.add_constraint(x**2 + y**2 <= 1, "disc")
    problem.add_constraint(x + y >= 3, "line")
    problem.add_constraint(x - y <= 10, "innocent")
    result = problem.solve(target=target)
    assert result.status == "infeasible" and result.violation > 0.5
    assert "'disc'" in result.message and "'line'" in result.message and "innocent" not in result.message


def test_bounds_that_contradict_each_other_are_infeasible():
    x = cp.Symbol("x")
    result = solve(x**2, [x >= 2, x <= 1])
    assert result.status == "infeasible" and "x >= 2" in result.message and "x <= 1" in result.message


def test_redundant_equalities_and_equal_bounds():
    x, y = cp.Symbol("x"), cp.Symbol("y")
    redundant = solve(x**2 + y**2, [x + y == 2, 2 * x + 2 * y == 4, 3 * x + 3 * y == 6])
    pinned = solve((x - y) ** 2 + (x - 4) ** 2, [(y >= 1) & (y <= 1)])
    assert redundant.success and pinned.success
    np.testing.assert_allclose([*redundant.x, *pinned.x], [1, 1, 2.5, 1], atol=1e-7)


@pytest.mark.parametrize("start", [1, -3])
def test_bounds_are_never_left(start):
    x, seen = cp.Symbol("x"), []
    result = solve(x + x**1.5, [x >= 0], [start], callback=lambda step: seen.append(step[x]))
    assert result.success and result[x] == pytest.approx(0, abs=1e-7)
    assert len(seen) == result.nit and min(seen) >= 0 and np.isfinite(result.history.cost).all()


@pytest.mark.parametrize(
    ("formula", "start", "answer"),
    [
        (lambda x, y: 1e-12 * ((x - 2) ** 2 + (y + 1) ** 2), [0, 0], [2, 1]),
        (lambda x, y: (x**2 - 1) ** 2 + y**2, [0, 0], [1, 0]),
        (lambda x, y: (x**2 - 1) ** 2 + y**2, [0, 1], [1, 0]),
        (lambda x, y: (x**2 - 2) ** 2 + y**2, [1, 0], [2**0.5, 0]),
        (lambda x, y: cp.cosh(x - 1) + y**2, [40, 0], [1, 0]),
        (lambda x, y: ((x - 2e9) / 1e9) ** 2 + cp.cosh(y - 1), [0, 0], [2e9, 1]),
    ],
)
def test_no_false_success(formula, start, answer):
    result = solve(formula(cp.Symbol("x"), cp.Symbol("y")), x0=start)
    assert result.success
    np.testing.assert_allclose(abs(result.x), answer, rtol=1e-6, atol=1e-6)


def test_a_maximum_on_a_constraint_is_left():
    x = cp.Symbol.vector("x", 2)
    for start in ([1, 0], [0, 0]):  # the cost's maximum on the circle, and the violation's
        result = solve(x[0], [x @ x == 1], start)
        assert result.success
        np.testing.assert_allclose(result.x, [-1, 0], atol=1e-6)


def test_unbounded_problems():
    x, y = cp.Symbol("x"), cp.Symbol("y")
    for cost, limits in ((-(x**2) - y, []), (-x - y, [x - y <= 1, x >= 0]), (-x, [x - 2 * y == 1, x >= 0])):
        result = solve(cost, limits, max_iter=200)
        assert result.status == "unbounded" and "without limit" in result.message


def test_multipliers_have_the_sign_of_what_was_written():
    x = cp.Symbol.vector("x", 4)
    limits = [x[0] >= 1, x[1] <= -2, x[2] + x[3] == 2, x[2] - x[3] >= 1, 2 * x[0] <= 100]
    result = solve(cp.Sum(x**2), limits)
    np.testing.assert_allclose(result.x, [1, -2, 1.5, 0.5], atol=1e-7)
    np.testing.assert_allclose([result.multiplier(c) for c in limits], [-2, 4, -2, -1, 0], atol=1e-6)


@COMPILED
def test_a_warm_start_takes_fewer_iterations(target):
    rng = np.random.default_rng(0)
    x, goal = cp.Symbol("x", 30, lower=0), cp.Parameter("goal", value=rng.normal(size=30))
    solver = cp.Problem(cp.Sum(cp.cosh(x - goal)), [cp.Sum(x) == 5, x @ x <= 3]).compile(target=target)
    moved = {goal: goal.value + 1e-3 * rng.normal(size=30)}
    cold, warm = solver.solve(params=moved), solver.solve(params=moved, warm_start=solver.solve())
    assert cold.success and warm.success and 2 * warm.nit <= cold.nit
    np.testing.assert_allclose(warm.x, cold.x, atol=1e-5)
    assert np.array_equal(solver.solve(params=moved).x, cold.x)


@COMPILED
def test_stages_inside_nonlinear_functions_match_scipy(target):
    rng = np.random.default_rng(1)
    n, group = 40, np.arange(40) % 4
    a, matrix = rng.normal(size=n), sparse.random_array((10, n), density=0.3, rng=rng).tocsr()

    def cost(v, xp):
        return xp.log(xp.sum(xp.exp(v))) + xp.linalg.norm(v - a) + (v.cumsum() ** 2).mean() + ((matrix @ v) ** 4).sum()

    v = cp.Symbol.vector("v", n, lower=-0.5)
    ours = solve(cost(v, np), [cp.segment_sum(v, group, 4) == 1, (v**2).sum() <= 6], target=target)
    limits = [
        {"type": "eq", "fun": lambda v: np.bincount(group, v) - 1},
        {"type": "ineq", "fun": lambda v: 6 - v @ v},
    ]
    theirs = optimize.minimize(cost, np.zeros(n), np, bounds=[(-0.5, None)] * n, constraints=limits, tol=1e-13)
    assert ours.success and ours.violation < 1e-8 and ours.nit < 30
    assert ours.cost == pytest.approx(theirs.fun, rel=1e-7)


def test_rotations_by_manifold_and_by_constraint(target):
    axis, turn, q = np.array([1.0, 0, 0]), cp.SO3.symbol("turn"), cp.Symbol("q", value=[0, 0, 0.1, 1])
    for rotation, extra in ((turn, []), (cp.SO3(q), [cp.UnitQuaternionConstraint(q)])):
        tip = rotation @ axis
        result = solve(-tip[1], [tip[2] >= 0.5, *extra], target=target)
        assert result.success and np.linalg.norm(result.x) == pytest.approx(1, abs=1e-8)
        np.testing.assert_allclose(result[tip], [0, 0.75**0.5, 0.5], atol=1e-6)


@pytest.mark.parametrize("longest", [0, 10**6])
def test_derivatives_are_exact_looped_or_not(patch_compiler, longest):
    """Newton's method ends a quadratic in one step only with the exact Hessian. Some rows read one unknown twice."""
    patch_compiler(sparse_derivatives, "LONGEST", longest)
    rng = np.random.default_rng(2)
    index, weights, n = rng.integers(40, size=(100, 8)), rng.normal(size=(100, 8)), 40
    x, b = cp.Symbol.vector("x", n), rng.normal(size=100)
    result = solve(cp.Sum(cp.vmap(lambda v, w, y: (v @ w - y) ** 2)(x[index], weights, b)), max_iter=1)
    matrix = sparse.coo_array((weights.ravel(), (np.repeat(np.arange(100), 8), index.ravel()))).toarray()
    np.testing.assert_allclose(result.x, np.linalg.lstsq(matrix, b)[0], atol=1e-8)


@pytest.mark.parametrize(("scheme", "order"), [("euler", 1), ("backward-euler", 1), ("trapezoid", 2), ("rk4", 4)])
def test_finite_differences_have_their_order(scheme, order):
    def error(n):
        x = cp.Symbol("x", (n + 1, 1))
        result = solve(0, [x[0] == 1, cp.FiniteDifference(lambda x, u: -u * x, x, np.ones((n, 1)), 1 / n, scheme)])
        return abs(result[x][-1, 0] - np.exp(-1))

    assert np.log2(error(10) / error(20)) == pytest.approx(order, abs=0.1)


def test_limits_return_the_last_accepted_point():
    x = cp.Symbol("x", value=[2.0, 0.0], lower=0)
    cost, circle = cp.Sum(cp.exp(x)), x @ x == 1
    for iterations in (0, 2):
        result = solve(cost, [circle], max_iter=iterations)
        assert (result.status, result.nit, result.initial_cost) == ("max_iterations", iterations, np.exp(2) + 1)
        assert result.cost == pytest.approx(np.exp(result.x).sum())
        assert result.violation == pytest.approx(abs(result.x @ result.x - 1))


def test_nan_in_the_data_is_named():
    x, offsets = cp.Symbol.vector("x", 3), cp.Parameter("offsets", value=[1, np.nan, 2])
    result = solve(cp.Sum(x**2), [2 * x >= offsets])
    assert result.status == "not_finite" and "'offsets' has nan in row 1" in result.message


def test_row_counts_may_change():
    centre, radius, points = cp.Symbol.vector("centre", 2), cp.Symbol("radius"), cp.Parameter("points", (None, 2))
    solver = cp.Problem(radius, [cp.Sum((points - centre) ** 2, axis=1) <= radius]).compile(target="numpy")
    for n in (3, 50):
        angles = 2 * np.pi * np.arange(n) / n
        result = solver.solve(params={points: np.c_[1 + 2 * np.cos(angles), 2 * np.sin(angles)]})
        np.testing.assert_allclose(result.x, [1, 0, 4], atol=1e-6)


@pytest.mark.parametrize("suite", ["hs", "nl"])
def test_a_sample_of_the_standard_problems(data, suite):
    cases = [constrained.load(data, suite, name) for name in constrained.sample(data, suite, 16, seed=0)]
    results = [case.problem.solve(target="cpu") for case in cases]
    assert all(result.success and case.violation(result.x) <= 1e-6 for case, result in zip(cases, results))
    assert sum(case.reached(result) for case, result in zip(cases, results)) >= 15


def test_multipliers_that_drift_along_a_ray_are_found_anew(data):
    """The eigenvalue lies on its bound, so the active rows are dependent."""
    case = constrained.load(data, "nl", "eigminc")
    solver = case.problem.compile(target="cpu")
    start = solver.solve(max_iter=0).x
    for noise in np.random.default_rng(0).normal(0, 0.01, (20, len(start))):
        result = solver.solve(x0=start * (1 + noise))
        assert result.success and result.nit < 100 and case.reached(result)


def test_a_control_at_each_state():
    x, u = cp.Symbol("x", (11, 1)), np.linspace(0, 1, 11)[:, None]  # dx/dt = t
    motion = cp.FiniteDifference(lambda x, u: u, x, u, 0.1, scheme="trapezoid")
    np.testing.assert_allclose(*(cp.evaluate(side, {x: u**2 / 2}) for side in motion.args))
    with pytest.raises(cp.ModelError, match=r"controls\[:-1\]"):
        cp.FiniteDifference(lambda x, u: u, x, u, 0.1)
