"""Derivatives of solutions, against finite differences of solves and against closed forms."""

import numpy as np
import pytest

import caspar as cp
from examples import foot_forces


def differences(solver, e, p, value, h=1e-5, **others):
    value = np.asarray(value, float)
    steps = h * np.eye(value.size).reshape(-1, *value.shape)
    ends = [[solver.solve(params={p: value + s * d, **others}, tol=1e-11)[e] for d in steps] for s in (1, -1)]
    return np.moveaxis(np.subtract(*ends) / (2 * h), 0, -1).reshape(np.shape(ends[0][0]) + value.shape)


def test_least_squares_has_its_closed_form(target):
    a, x, b = np.random.default_rng(0).normal(size=(5, 3)), cp.Symbol("x", 3), cp.Parameter("b", value=np.arange(5.0))
    result = cp.Problem(cp.least_squares(a @ x - b)).solve(target=target)
    np.testing.assert_allclose(result.sensitivity(x, b), np.linalg.pinv(a), atol=1e-10)


@pytest.mark.parametrize("method", ["lm", "lbfgs", "trust-region", "interior-point"])
def test_across_bounds_and_constraints(method):
    p = cp.Parameter("p", value=[2.0, 0.5, 1.5])
    x = cp.Symbol("x", 5, value=0.3, upper=cp.stack([p[1] ** 2, 9, 9, 9, 9]), fixed=[0, 0, 0, 0, 1])
    cost = cp.Sum((x - p[0]) ** 2) + (x[0] * x[1] - p[2]) ** 2 + (x[3] - x[4] * x[2]) ** 2
    problem = cp.Problem(cost, [x[1] ** 2 + x[2] ** 2 <= p[2], x[0] + x[3] == p[0], x[1] + x[2] <= 50, x[2] >= -p[0]])
    result, exact = problem.solve(method=method), problem.compile(method="interior-point")
    np.testing.assert_allclose(result.sensitivity(x, p), differences(exact, x, p, p.value), atol=1e-5)
    e = x[1] * x[0] * p[0]  # fewer outputs than inputs, so in reverse
    np.testing.assert_allclose(result.sensitivity(e, "p"), differences(exact, e, p, p.value), atol=1e-5)


@pytest.mark.parametrize("a", [(3, 4, 1), (1, 0, -2), (0.1, 0.2, 3)], ids=["side", "apex", "inside"])
def test_a_cone(a):
    w, p = cp.Symbol("w", 3), cp.Parameter("a", value=a)
    solver = cp.Problem(cp.Sum((w - p) ** 2), [cp.norm(w[:2]) <= w[2] / 2]).compile()
    np.testing.assert_allclose(solver.solve().sensitivity(w, p), differences(solver, w, p, a), atol=1e-5)


def test_a_vertex_of_a_linear_program():
    x, b = cp.Symbol("x", 2, lower=0), cp.Parameter("b", value=[4.0, 6])
    a = np.array([[1.0, 1], [1, 3]])
    result = cp.Problem(-1e-9 * (x[0] + 2 * x[1]), [a @ x <= b]).solve()
    np.testing.assert_allclose(result.sensitivity(x, b), np.linalg.inv(a), atol=1e-6)


@pytest.mark.parametrize("method", ["trust-region", "interior-point"])
def test_through_long_sums_and_rows_that_vary(method):
    x, c, rng = cp.Symbol("x", 40), cp.Parameter("c", (None, 40)), np.random.default_rng(0)
    solver = cp.Problem(cp.logsumexp(c @ x.cumsum() / 9) + cp.Sum((x - 1) ** 2)).compile(method=method)
    value, step = rng.normal(size=(2, 3, 40))
    ahead, behind = (solver.solve(params={c: value + h * step}, tol=1e-11)[x] for h in (1e-5, -1e-5))
    slopes = solver.solve(params={c: value}).sensitivity(x, c)
    np.testing.assert_allclose(np.tensordot(slopes, step), (ahead - behind) / 2e-5, atol=1e-6)


def test_a_manifold_has_its_tangents_shape():
    rotations, angles = (
        cp.SO3.symbol("rotations", value=[[0, 0, 0, 1]] * 2),
        cp.Parameter("angles", value=[0.3, -0.2, 0.5]),
    )
    solver = cp.Problem(cp.least_squares((cp.SO3.exp(angles).inverse() @ rotations).log())).compile()
    result, h = solver.solve(), 1e-6
    here = cp.SO3(result[rotations][1])
    moved = (cp.SO3(solver.solve(params={angles: angles.value + h * d})[rotations][1]) for d in np.eye(3))
    expected = np.transpose([cp.evaluate((here.inverse() @ there).log()) / h for there in moved])
    assert result.sensitivity(rotations, angles).shape == (2, 3, 3)
    np.testing.assert_allclose(result.sensitivity(rotations[1], angles), expected, atol=1e-5)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_batch_with_lifted_feet(target):
    (problem, forces), params = foot_forces.model(), foot_forces.demands(200)
    solver, h = problem.compile(target=target), 1e-4
    slopes = solver.solve_batch(params=params).sensitivity(forces, "wrench")
    assert slopes.shape == (200, 4, 3, 6)
    step = np.random.default_rng(0).normal(size=6)
    ends = (
        solver.solve_batch(params=params | {"wrench": params["wrench"] + s * step}, tol=1e-10)[forces] for s in (h, -h)
    )
    np.testing.assert_allclose(slopes @ step, np.subtract(*ends) / (2 * h), atol=2e-3)


def test_no_derivative_is_said():
    x, a = cp.Symbol("x"), cp.Parameter("a", value=0.0)
    solver = cp.Problem((a * x - 1) ** 2).compile()
    with pytest.raises(cp.ModelError, match="no derivative"):
        solver.solve().sensitivity(x, a)
    with pytest.warns(cp.CasparWarning, match="1 of 2"):
        np.testing.assert_allclose(solver.solve_batch(params={a: [0, 2]}).sensitivity(x, a), [np.nan, -0.25])
    with pytest.raises(cp.ModelError, match="whole Parameter"):
        solver.solve().sensitivity(a, x)
    with pytest.warns(cp.CasparWarning, match="max_iterations"):
        solver.solve(params={a: 2}, max_iter=0).sensitivity(x, a)


@pytest.mark.parametrize("group", [None, cp.SE2])
def test_what_moves_with_a_free_gauge_has_none(group):
    gap = cp.Parameter("gap", value=0.7)
    if group:
        poses = group.symbol("poses", value=[[1, 2, 0.3], [3, 1, 0.8], [0, 4, 2]])
        steps, own = (poses[:-1].inverse() @ poses[1:]).log(), poses.translation
    else:
        own = cp.Symbol("heights", 3)
        steps = cp.diff(own)
    result = cp.Problem(cp.least_squares(steps - gap)).solve()
    np.testing.assert_allclose(result.sensitivity(steps, gap), 1, atol=1e-6)
    for e in (own, own.ravel()[0]):
        with pytest.raises(cp.ModelError, match="gauge"):
            result.sensitivity(e, gap)


def test_rows_with_small_multipliers_are_not_half_active():
    states, u = cp.Symbol("states", (61, 2)), cp.Symbol("u", (60, 1), lower=-1, upper=1)
    goal, rate = cp.Parameter("goal"), cp.diff(u[:, 0])
    dynamics = cp.FiniteDifference(lambda x, u: [x[1], u[0] - 0.1 * x[1]], states, u, 0.05, scheme="euler")
    cost = cp.least_squares(states[:, 0] - goal) + 0.1 * cp.least_squares(u)
    solver = cp.Problem(cost, [dynamics, states[0] == 0, rate <= 0.2, rate >= -0.2]).compile()
    for value in (4.9, 5.3):
        result = solver.solve(params={goal: value})
        np.testing.assert_allclose(result.sensitivity(u, goal), differences(solver, u, goal, value, h=1e-3), atol=1e-3)
