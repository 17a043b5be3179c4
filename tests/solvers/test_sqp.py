"""Sequential quadratic programming: to convergence, and as the real-time iteration."""

from functools import cache

import control_models as models
import numpy as np
import pytest
from scipy import integrate, optimize

import caspar as cp

N, H = 20, 0.1
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@cache
def braking(target="cpu"):
    """A mass with a limited force and speed, before a wall at 1. It is a quadratic programme."""
    x = cp.Symbol("x", (N + 1, 2), lower=[-np.inf, -0.8], upper=[np.inf, 0.8])
    u, now = cp.Symbol("u", N, lower=-1, upper=1), cp.Parameter("now", value=[0.0, 0])
    steps = x[1:] == cp.stack([x[:-1, 0] + H * x[:-1, 1], x[:-1, 1] + H * u], axis=1)
    problem = cp.Problem(cp.Sum((x[:, 0] - 1.5) ** 2) + 0.01 * cp.Sum(u**2), [x[0] == now, steps, x[1:, 0] <= 1])
    return problem.compile(method="sqp", target=target)


def braking_by_scipy(now):
    def states(u):
        speed = now[1] + H * np.r_[0, u.cumsum()]
        return now[0] + H * np.r_[0, speed[:-1].cumsum()], speed

    limits = {"type": "ineq", "fun": lambda u: np.r_[1 - states(u)[0][2:], 0.8 - states(u)[1], 0.8 + states(u)[1]]}
    cost = lambda u: ((states(u)[0] - 1.5) ** 2).sum() + 0.01 * u @ u  # noqa: E731
    return optimize.minimize(cost, np.zeros(N), bounds=[(-1, 1)] * N, constraints=limits, method="SLSQP", tol=1e-13)


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_one_iteration_solves_a_quadratic_programme(target):
    solver, rng = braking(target), np.random.default_rng(0)
    last = solver.solve()
    assert last.success and (last.method, last.linear_solver) == ("sqp", "riccati")
    for now in rng.uniform([-0.5, -0.7], [0.6, 0.7], (6, 2)):
        last = solver.solve(params={"now": now}, warm_start=last, max_iter=1)
        assert (last.status, last.nit) == ("max_iterations", 1) and last.violation < 1e-6
        assert last.cost == pytest.approx(braking_by_scipy(now).fun, rel=1e-4)


@pytest.mark.parametrize("now", [[0.95, 0.7], [1.2, 0.1], [0, 1.5]])
def test_in_a_conflict_it_brakes_as_hard_as_it_may(now):
    solver = braking()
    step = solver.solve(params={"now": now}, warm_start=solver.solve(), max_iter=1)
    assert step.status == "max_iterations" and step.violation > 0.01
    assert step["u"][0] == pytest.approx(-1, abs=1e-5) and abs(step["u"]).max() <= 1
    assert solver.solve(params={"now": now}, warm_start=step).status == "infeasible"
    after = solver.solve(params={"now": [0, 0]}, warm_start=step, max_iter=1)
    assert after.cost == pytest.approx(solver.solve().cost, rel=1e-4)


def test_a_nan_leaves_the_plan():
    solver = braking()
    last = solver.solve(params={"now": [0.1, 0]}, warm_start=solver.solve(), max_iter=1)
    lost = solver.solve(params={"now": [np.nan, 0]}, warm_start=last, max_iter=1)
    assert lost.status == "not_finite" and "now" in lost.message
    a, b = (solver.solve(params={"now": [0.2, 0]}, warm_start=start, max_iter=1) for start in (last, lost))
    assert np.array_equal(lost.x, last.x) and np.array_equal(a.x, b.x)


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_a_batch_takes_the_steps_of_its_members(target):
    solver, states = braking(target), np.random.default_rng(1).uniform([-0.5, -0.7], [0.6, 0.7], (5, 2))
    plans = solver.solve_batch(params={"now": states})
    steps = solver.solve_batch(params={"now": 0.9 * states}, warm_start=plans.shifted(), max_iter=1)
    assert plans.success.all() and (steps.status == "max_iterations").all()
    np.testing.assert_allclose(steps.cost, [braking_by_scipy(0.9 * now).fun for now in states], rtol=1e-4)


def test_a_callback_sees_each_iteration_once():
    solver, seen = braking(), []
    result = solver.solve(callback=lambda step: seen.append(step.nit))
    assert seen == list(range(1, result.nit + 1)) and len(result.history.cost) == result.nit + 1
    assert np.array_equal(result.x, solver.solve().x)


@pytest.mark.parametrize("name", ["free_final_time", "thrust_in_a_cone"])
def test_it_converges_to_the_interior_points_answer(name):
    problem = models.STAGED[name][0](30)
    ours, theirs = (problem.solve(method=method, target="cpu") for method in ("sqp", "interior-point"))
    assert ours.success and ours.cost == pytest.approx(theirs.cost, rel=1e-7)


@pytest.mark.parametrize("hessian", [None, "gauss-newton", "exact"])
def test_a_step_is_gauss_newtons_by_default(hessian):
    """The cost is a quadratic form of nonlinear residuals, and a linear term."""
    p, weights, start = cp.Symbol("p", 3), np.array([[2, 0.5], [0.5, 1]]), np.array([0.9, 0.4, 0.2])

    def residuals(p):
        return np.stack([np.exp(p[0]) - 2, p[1] * p[2] + p[1] - 0.3])

    cost = residuals(p) @ weights @ residuals(p) + p[2] ** 2 + 0.1 * p[0]
    step = cp.Problem(cost, [p.sum() == 1]).solve(start, method="sqp", max_iter=1, options={"hessian": hessian})
    jacobian = optimize.approx_fprime(start, residuals, 1e-7)
    curvature = 2 * jacobian.T @ weights @ jacobian + np.diag([0, 0, 2])
    if hessian == "exact":
        curvature = cp.evaluate(cost.hessian(p), {p: start})
    gradient = 2 * jacobian.T @ weights @ residuals(start) + [0.1, 0, 2 * start[2]]
    matrix = np.block([[curvature, np.ones((3, 1))], [np.ones(3), 0]])
    np.testing.assert_allclose(step.x, start + np.linalg.solve(matrix, [*-gradient, -0.5])[:3], atol=1e-5)


def test_gauss_newton_does_not_stop_at_a_saddle():
    """It has no step at (0, 1), the point of the circle that is farthest from the target."""
    p = cp.Symbol("p", value=[0, 1.0])
    result = cp.Problem(cp.Sum((p - [0, -2]) ** 2), [cp.Sum(p**2) == 1]).solve(method="sqp")
    assert result.success and result.x == pytest.approx([0, -1], abs=1e-6)


def test_the_option_is_checked():
    p = cp.Symbol("p")
    with pytest.raises(cp.ModelError, match="gauss-newton"):
        cp.Problem(p**2).compile(method="sqp", options={"hessian": "gauss"})
    with pytest.raises(cp.ModelError, match='option of method="sqp"'):
        cp.Problem(p**2).compile(target="numpy", options={"hessian": "exact"})


def test_a_closed_loop_does_not_depend_on_units():
    units, now = cp.Parameter("units", value=np.ones(4)), cp.Parameter("now", value=np.zeros(2))
    x, u = cp.Symbol("x", (N + 1, 2)), cp.Symbol("u", (N, 1), lower=-units[2], upper=units[2])
    states, force = x / units[:2], u / units[2]
    cost = units[3] * (cp.Sum((states - [1.5, 0]) ** 2) + 0.1 * cp.Sum(force**2))
    swing = cp.FiniteDifference(lambda x, u: [x[1], u[0] - 0.3 * cp.sin(x[0])], states, force, H, "midpoint")
    solver = cp.Problem(cost, [x[0] == now, swing, x[1:, 0] <= units[0]]).compile(method="sqp", target="cpu")

    def forces(units):
        last, taken = solver.solve(params={"units": units}), []
        for _ in range(30):
            last = solver.solve(params={"units": units, now: last[x][1]}, warm_start=last.shifted(), max_iter=1)
            taken.append(last[u][0, 0] / units[2])
        return taken

    for units in 10 ** np.random.default_rng(0).uniform(-6, 6, (6, 4)):
        np.testing.assert_allclose(forces(units), forces(np.ones(4)), atol=2e-3)


@pytest.mark.parametrize("method", ["sqp", "interior-point"])
def test_a_measurement_out_of_bounds_gives_a_plan_and_no_success(method):
    result = braking().solve(params={"now": [0, 0.85]}, method=method)
    assert result.status == "infeasible" and result.violation == pytest.approx(0.05)
    assert result["x"][0, 1] == 0.85 and result["u"][0] <= -0.5 + 1e-6


def test_a_runaway_reactor_is_caught_within_its_rate_limit():
    """After the upset the limit on the temperature cannot be kept, and the linearised plant grows by 1e4 or more."""

    def rates(x, u):
        reaction = 7.2e10 * np.exp(-8750 / x[1]) * x[0]
        return np.stack([1 - x[0] - reaction, 350 - x[1] + 209.2 * reaction + 2.092 * (u[0] - x[1])])

    now, before = cp.Parameter("now", value=[0.5, 350]), cp.Parameter("before", value=[300.0])
    x, u = cp.Symbol("x", value=np.tile(now.value, (41, 1))), cp.Symbol("u", (40, 1), value=300, lower=270, upper=330)
    moves, slack = cp.diff(cp.concatenate([before, u[:, 0]])), cp.Symbol("slack", 40, lower=0)
    cost = 100 * cp.Sum((x[:, 0] - 0.5) ** 2) + 0.01 * cp.Sum((x[:, 1] - 350) ** 2) + 1e-3 * cp.Sum((u - 300) ** 2)
    most = cp.Parameter("most", value=np.inf)
    limits = [moves <= 8, moves >= -8, x[1:, 1] <= 355 + slack, slack <= most]
    problem = cp.Problem(
        cost + 10 * slack.sum(), [x[0] == now, cp.FiniteDifference(rates, x, u, 0.05, "radau"), *limits]
    )
    solver = problem.compile(method="sqp", target="cpu")
    for give in (np.inf, 0):
        last, state, coolant = solver.solve(), np.array([0.5, 362]), [300.0]
        for _ in range(100):
            params = {now: state, before: coolant[-1:], most: give}
            last = solver.solve(params=params, warm_start=last.shifted(), max_iter=1)
            coolant.append(last[u][0, 0])
            state = integrate.odeint(lambda x, _, u: rates(x, u), state, [0, 0.05], (coolant[-1:],))[-1]
        assert state == pytest.approx([0.5, 350], rel=0.01) and abs(np.diff(coolant)).max() < 8.1


def test_real_time_iterations_settle_on_cones():
    """The thrust is in a cone, and the last state is held by bounds."""
    solver = models.thrust_in_a_cone(30).compile(method="sqp", target="cpu")
    best = last = solver.solve()
    for k in range(8):
        last = solver.solve({"u": best["u"] + 0.05} if k == 0 else None, warm_start=last, max_iter=1)
    assert last.violation < 1e-5 and last.cost == pytest.approx(best.cost, rel=1e-5)
