"""Constraints in the many ways that users write them, and unknowns that the cost barely sees."""

import operator

import numpy as np
import pytest
from scipy.optimize import linprog

import caspar as cp


def nearest(point, constraints, **arguments):
    x = cp.Symbol.vector("x", len(point))
    result = cp.Problem(cp.Sum((x - point) ** 2), constraints(x)).solve(target="numpy", max_iter=60, **arguments)
    assert result.success, result.message
    return result


@pytest.mark.parametrize(
    "cone",
    [
        lambda x: cp.norm(x[:2]) - x[2] / 2 <= 0,
        lambda x: x[2] - cp.norm(x[:2]) / 0.5 >= 0,
        lambda x: cp.vmap(lambda w: cp.norm(w[:2]) - w[2] / 2)(x.reshape(1, 3)) <= 0,
        lambda x: 2 * cp.Sum(abs(x[:2])) <= x[2],
    ],
)
def test_a_cone_reaches_its_apex_however_it_is_written(cone):
    np.testing.assert_allclose(nearest([1, 0, -2], cone).x, 0, atol=1e-6)


def test_a_norm_that_is_bounded_from_below_is_no_cone():
    np.testing.assert_allclose(nearest([0.3, 0.4], lambda x: -2 * cp.norm(x) <= -2).x, [0.6, 0.8], atol=1e-6)


@pytest.mark.parametrize("method", ["interior-point", "lm"])
def test_an_infinite_limit_is_no_limit(method):
    a = np.array([[1.0, 1], [1, -1]])
    result = nearest([2, 2], lambda x: [a @ x <= np.array([1, np.inf]), -np.inf <= a @ x], method=method)
    np.testing.assert_allclose(result.x, 0.5, atol=1e-6)


def test_conditions_on_plain_numbers_and_nested_generators():
    result = nearest([2, 2], lambda x: [sum([]) <= 1, np.zeros(2) <= 1, (entry <= 1 for entry in x)])
    np.testing.assert_allclose(result.x, 1, atol=1e-6)
    with pytest.raises(cp.ModelError, match="is false"):
        nearest([2, 2], lambda x: [sum([]) >= 1])


@pytest.mark.parametrize("row", [lambda x: x.sum(), lambda x: x @ x])
def test_an_inequality_in_small_units_is_not_eased_away(row):
    np.testing.assert_allclose(nearest([2, 2], lambda x: 1e-9 * row(x) <= 2e-9).x, 1, atol=1e-5)


def test_an_inequality_on_small_unknowns_is_not_eased_away():
    x = cp.Symbol.vector("x", 2)
    result = cp.Problem(cp.Sum((1e9 * x - 2) ** 2), cp.Sum(1e9 * x) <= 1).solve(target="numpy")
    assert result.success
    assert result.violation <= 2e-8


def test_a_symbol_with_fixed_entries_has_bounds_too():
    x = cp.Symbol.vector("x", 2, value=1.0, fixed=[True, False])
    bound = x >= 0
    result = cp.Problem(cp.Sum(x + x**1.5), bound).solve(target="numpy", method="lbfgs")
    assert result.success
    np.testing.assert_allclose([result.x, result.multiplier(bound)], [[1, 0], [0, -1]], atol=1e-6)
    assert cp.Problem(cp.Sum(x**2), x <= 0.5).solve(target="numpy").status == "infeasible"


@pytest.mark.parametrize("linear_solver", ["qr", "pcg"])
@pytest.mark.parametrize("spread", [0, 1e-4])
def test_a_pose_from_points_on_a_line(linear_solver, spread):
    random, pose = np.random.default_rng(0), cp.SE3.symbol("pose")
    p = np.outer(np.arange(1.0, 6), [1, 0, 0]) + spread * random.normal(size=(5, 3))
    q = p[:, [1, 2, 0]] + 1 + 0.01 * random.normal(size=p.shape)
    problem = cp.Problem(cp.least_squares(pose @ p - q))
    result = problem.solve(target="numpy", max_iter=60, options={"linear_solver": linear_solver})
    assert result.success
    assert result.cost < 1e-3


@pytest.mark.parametrize("method", ["lm", "lbfgs", "trust-region"])
def test_a_rotation_that_is_seen_through_one_vector(method):
    v = cp.SO3.symbol("rotation") @ np.array([1.0, 0, 0])
    result = cp.Problem(cp.Sum((v - [0, 0.66, 0.88]) ** 2)).solve(target="numpy", method=method, max_iter=40)
    assert result.success
    np.testing.assert_allclose(result[v], [0, 0.6, 0.8], atol=1e-6)


@pytest.mark.parametrize("method", ["lm", "lbfgs", "trust-region", "interior-point"])
def test_unit_vectors_on_a_sphere(method):
    goals = np.random.default_rng(0).normal(size=(40, 3))
    v = cp.Symbol("v", (40, 3), manifold=cp.Sphere(3))
    result = cp.Problem(cp.least_squares(v - goals)).solve(target="numpy", method=method)
    assert result.success and v.tangent_axes[-1].size == 2
    np.testing.assert_allclose(result[v], goals / np.linalg.norm(goals, axis=1, keepdims=True), atol=1e-4)


def test_faint_equalities_still_count():
    x = cp.Symbol.vector("x", 2)
    first, second = (1e-9 * x.sum() == total for total in (2e-9, 3e-9))
    assert cp.Problem(cp.Sum(x**2), [first, second]).solve(target="numpy").status == "infeasible"
    np.testing.assert_allclose(cp.Problem(cp.Sum(x**2), [first]).solve(target="numpy").x, [1, 1], atol=1e-7)


def test_linear_programs_agree_with_highs_from_any_warm_start():
    rng, x = np.random.default_rng(1), cp.Symbol("x", 8, lower=0)
    a, b, c = cp.Parameter("a", (12, 8)), cp.Parameter("b", 12), cp.Parameter("c", 8)
    solver, earlier = cp.Problem(c @ x, [a @ x <= b]).compile(target="cpu"), None
    for _ in range(200):
        units = 10 ** rng.uniform(-3, 3, 12)
        given = {a: rng.normal(size=(12, 8)) * units[:, None], b: rng.normal(0.7, 1, 12) * units, c: rng.normal(size=8)}
        ours, theirs = solver.solve(params=given, warm_start=earlier), linprog(given[c], given[a], given[b])
        assert ours.success == theirs.success
        if ours.success:
            assert ours.cost == pytest.approx(theirs.fun, rel=1e-6, abs=1e-6)
            earlier = ours


@pytest.mark.parametrize(("compare", "limit"), [(operator.eq, 2.0), (operator.ge, 2.0), (operator.le, -2.0)])
def test_a_bare_array_on_the_right_keeps_the_sign_of_the_multiplier(compare, limit):
    """Python gives the first turn at a comparison to the right side, if its class derives from the left's."""
    x, y, z = cp.Symbol("x", (3, 2)), cp.Symbol("y"), cp.Parameter("z", value=limit)
    fixed = cp.Symbol("fixed", value=limit, fixed=True)
    rows = [compare(x[0].sum(), z), compare(x[1].sum(), fixed), compare(x[2].sum() - z, 0), compare(y[None], z)]
    result = cp.Problem(cp.Sum(x**2) + y**2, rows).solve(target="numpy")
    np.testing.assert_allclose(np.hstack([*map(result.multiplier, rows)]), -limit * np.array([1, 1, 1, 2]), rtol=1e-6)
