"""Checks, culprits and conflicts, in the user's own names and lines."""

import inspect

import numpy as np
import pytest

import caspar as cp
from caspar.formats.bal.synthetic import scene
from caspar.ir.scalar.node import OPS
from examples import quadrotor


def line():
    return inspect.currentframe().f_back.f_lineno


def kinds(problem):
    return [finding.kind for finding in problem.check()]


def test_what_can_never_be_defined_does_not_compile():
    x, y = cp.Symbol("x", 2, upper=[3, -1]), cp.Symbol("y")
    cost, at = cp.Sum(cp.log(x)) + y**2, line()
    with pytest.raises(cp.ModelError, match=r"log\(x\) can never be defined.*entry \[1\]") as error:
        cp.Problem(cost).compile()
    assert (error.value.file, error.value.line) == (__file__, at)
    for cost, constraints in [
        (cp.sqrt(-1 - y**2), []),
        (cp.sqrt(y + x[0]), [2 * y <= -8]),
        (x[1] ** 1.5, []),
        (y / (0 * x[0]), []),
        (cp.logdet(cp.diag(x)), []),
    ]:
        with pytest.raises(cp.ModelError, match="never be defined"):
            cp.Problem(cost, constraints).compile()
    unused, parameter = cp.log(x)[0], cp.log(cp.Parameter("p", value=-1.0))
    cp.Problem(unused + cp.where(y > 0, cp.log(x[1]), 0) + parameter).compile(target="numpy")


def test_what_may_be_undefined_is_a_finding():
    x, y = cp.Symbol("x", value=1.0), cp.Symbol("y", value=2.0, lower=1)
    cost, at = cp.log(x) + cp.log(y) + cp.sqrt(1 + x**2) + x / y + cp.where(x > 0, cp.log(x), 0) / cp.exp(y), line()
    (finding,) = cp.Problem(cost).check()
    assert (finding.kind, finding.location) == (
        "domain",
        f"{__file__}:{at}",
    ) and "log(x) needs x > 0" in finding.message
    assert kinds(cp.Problem(cost, [x >= 0.1])) == kinds(cp.Problem(cost, [x - y >= 0])) == []
    assert kinds(cp.Problem(cp.sqrt(y - x) + y**2, [x <= y])) == []


def test_sound_models_have_no_findings():
    assert kinds(quadrotor.on_arrays(10)[0]) == ["domain"]  # it divides by |q|²
    pose, points = cp.SE3.symbol("pose"), np.random.default_rng(0).normal(size=(9, 3))
    assert kinds(cp.Problem(cp.least_squares(pose @ points - points, cp.Huber(1.0)))) == []


def test_unused_unknowns_constant_constraints_and_scaling():
    x, y, p = cp.Symbol("x", 3), cp.Symbol("y"), cp.Parameter("p", value=2.0)
    problem = cp.Problem((1e7 * x[0] - 1) ** 2 + x[1] ** 2, [p <= 1, 1e-8 * (x[0] + x[1]) <= 1], [x, y])
    found = "\n".join(map(str, problem.check()))
    assert kinds(problem) == ["unused", "unused", "constant_constraint", "scaling", "scaling"]
    assert all(text in found for text in ("depends on x[2]", "on 'y'", "can never hold", "x[0] matters 1e+07 times"))


def test_guards_keep_a_solve_inside():
    x = cp.Symbol("x", 3, value=[1, 1, 0.1])
    matrix = cp.stack([[x[0], x[2]], [x[2], x[1]]])
    problem = cp.Problem(cp.Sum((x - [-3, -3, 0]) ** 2) - cp.logdet(matrix) - cp.log(x[0] + x[1]))
    guarded = problem.guard_domains()
    assert kinds(problem) == ["domain"] * 2 and not problem.constraints and kinds(guarded) == []
    for result in (guarded.solve(), guarded.solve([-1, -2, 0])):
        assert result.success and np.linalg.eigvalsh(result[matrix])[0] > 0
    assert not all(cp.evaluate(c, {x: [-3, 9, 0]}).all() for c in guarded.constraints)
    assert not cp.evaluate(guarded.constraints[0], {x: [-3, -3, 0]}).all()  # its determinant is positive


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_log_of_a_determinant_is_guarded(symmetric):
    x = cp.Symbol("x", value=[1, -2, 0.1])
    matrix = cp.stack([[x[0], x[2]], [x[2] if symmetric else 0, x[1]]])
    problem = cp.Problem(x[0] + x[1] + x[2] ** 2 - cp.log(cp.det(matrix)))
    guarded = problem.guard_domains()
    assert "log(det(" in problem.check([1, 1, 0])[0].message and not guarded.check([1, 1, 0])
    result = guarded.solve([2, -0.5, 0.1])
    assert result.success and np.allclose(result[x], [1, 1, 0], atol=1e-6)


def test_a_guard_keeps_a_negative_definite_start():
    x = cp.Symbol("x", value=[-1.0, -1, 0])
    cost = cp.least_squares(x - [-2, -2, 0]) - cp.log(cp.det(cp.stack([[x[0], x[2]], [x[2], x[1]]])))
    result = cp.Problem(cost).guard_domains().solve(target="numpy")
    assert result.success and np.allclose(result[x], [-1 - 2**0.5, -1 - 2**0.5, 0], atol=1e-6)


def test_each_member_of_a_batch_is_moved_inside_its_guards():
    x = cp.Symbol("x")
    result = cp.Problem(cp.least_squares(cp.log(x) - 1)).guard_domains().compile().solve_batch([-1.0, 0, 2])
    assert result.success.all() and np.allclose(result[x], np.e)


@pytest.mark.parametrize("start", [5e-12, 1.0, -1.0])
def test_a_guard_does_not_move_a_small_solution(start):
    farads = cp.Symbol("farads", value=start)
    result = cp.Problem(farads / 1e-12 - cp.log(farads)).guard_domains().solve()
    assert result.success and result[farads] == pytest.approx(1e-12, rel=1e-4, abs=0)


@pytest.mark.parametrize("method", ["lm", "interior-point"])
def test_a_nan_names_its_operation_line_term_and_row(method):
    b, t = cp.Symbol("b", value=1.0), np.array([3.0, 2, -4, 5])

    def residual(t):
        return cp.sin(cp.log(b + t)) + cp.where(t > 9, cp.sqrt(-b), 0)

    at = line() - 2
    message = cp.Problem(b**2 + cp.least_squares(cp.vmap(residual)(t))).solve(method=method).message
    assert f"log(b + t[i]) at {__file__}:{at} is nan for b + t[i] = -3, in row 2 of the term 0.5*Sum" in message


def test_slopes_constraints_calls_and_long_loops_are_traced():
    x = cp.Symbol("x", 2, value=[1, 0])
    assert (
        "the slope of sqrt(x) at" in (message := cp.Problem(cp.Sum(cp.sqrt(x))).solve().message) and "row 1" in message
    )
    problem = cp.Problem(x @ x)
    problem.add_constraint(cp.logdet(cp.diag(x - 5)) >= 1, "volume")
    assert "logdet(" in (message := problem.solve().message) and "constraint 'volume'" in message
    y = x[0] + 1
    for _ in range(3000):
        y = y * 1.5 + 1
    assert "is inf for" in cp.Problem(y).solve().message


def test_debug_mode_names_a_rejected_step():
    x = cp.Symbol("x", value=10.0)
    solver = cp.Problem((cp.log(x) + 3) ** 2).compile()
    cp.runtime.set_debug_mode(True)
    try:
        with pytest.warns(cp.CasparWarning, match=r"rejected: log\(x\) at"):
            assert solver.solve().success
    finally:
        cp.runtime.set_debug_mode(False)


def test_terms_are_ranked_by_gradient():
    x = cp.Symbol("x", 20, value=np.ones(20))
    ranked = cp.Problem(cp.Sum(x**2) + 100 * cp.exp(x[3]) - sum(x[i] * x[i + 1] for i in range(19))).analyze_gradient()
    np.testing.assert_allclose([term.gradient_norm for term in ranked], [100 * np.e, 80**0.5, 74**0.5])
    assert ranked[0].steepest == "x[3]" and "18 like it" in str(ranked)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_verify_gradient(target, monkeypatch):
    pose, x = cp.SO2.symbol("pose"), cp.Symbol("x", 2, value=[0.3, 200])
    problem = cp.Problem(cp.Sum(cp.sinh(pose @ [1.0, 2.0])) * x[0] + cp.log(x[1]), [x[0] * x[1] ** 2 <= 1])
    assert problem.verify_gradient(target=target).passed
    monkeypatch.setitem(OPS, "sinh", OPS["sinh"].__class__(np.sinh, OPS["sinh"].c, lambda y, x, dx: 1.001 * y * dx))
    report = problem.verify_gradient(target=target)
    assert not report.passed and "along pose[" in report.message


def test_free_directions_are_named():
    a, b, c = (cp.Symbol(name) for name in "abc")
    problem = cp.Problem(cp.least_squares([b - a - 1, c - b - 2, c - a - 3.3]))
    (finding,), (direction,) = problem.check(), problem.solve().free_directions()
    assert finding.kind == "rank_deficient" and "a by +1, b by +1, c by +1 together" in finding.message
    np.testing.assert_allclose(list(direction.values()), 1)
    assert len(scene().problem.solve().free_directions()) == 7


@pytest.mark.parametrize("seed", range(3))
def test_three_planted_among_two_hundred(seed):
    rng, x = np.random.default_rng(seed), cp.Symbol("x", 20)
    rows, (a, b) = rng.normal(size=(197, 20)), rng.normal(size=(2, 20))
    conditions = [row @ x <= rng.uniform(1, 3) for row in rows]
    planted = [a @ x >= 1, b @ x >= 1, (a + b) @ x <= 1]
    conditions = [[*conditions, *planted][k] for k in rng.permutation(200)]
    (conflict,) = cp.ConstraintAnalyzer(cp.Problem(x @ x, conditions)).conflicts()
    assert set(map(id, conflict)) == set(map(id, planted)) and conflict.proved


def test_conflicts_with_bounds_and_without_convexity():
    x, y = cp.Symbol("x", 3, lower=[0, 1, 0]), cp.Symbol("y", 2)
    problem = cp.Problem(x @ x, [y @ y <= 4])
    problem.add_constraint(x[1:] ** 2 <= [0.5, 9], "small")
    assert "small" in (bounded := cp.ConstraintAnalyzer(problem).conflicts()[0]) and bounded.proved
    assert bounded.names == ["small", "x[1] >= 1"] and bounded.entries[0] == [0]
    (curved,) = cp.ConstraintAnalyzer(cp.Problem(y[0], [y @ y <= 4, y[0] * y[1] >= 3, y[0] <= 5])).conflicts()
    assert len(curved) == 2 and "by intervals" in curved.message
    (vague,) = cp.ConstraintAnalyzer(cp.Problem(y[0], [cp.sin(y[0]) + cp.cos(y[0]) >= 1.5])).conflicts()
    assert not vague.proved and "only local" in vague.message
    assert cp.ConstraintAnalyzer(cp.Problem(y[0], [y[0] ** 3 - 3 * y[0] <= -5, y @ y >= 1]), [1, 0]).conflicts() == []
