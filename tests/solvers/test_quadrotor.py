"""The quadrotor, in each form that users write."""

import runpy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import caspar as cp
from caspar.ir.program.launches import units_of

quadrotor = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quadrotor.py")))
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def with_one_constraint(n):
    """The loop form, with the obstacle's centre left out of the variables and the dynamics as one sum of squares."""
    h, (states, controls) = quadrotor.HORIZON / n, quadrotor.guess(n)
    x = cp.Symbol.vector("x", states.size, value=states.ravel())
    u = cp.Symbol.vector("u", controls.size, value=controls.ravel())
    centre = cp.Symbol.vector("centre", 3, value=quadrotor.CENTRE)
    cost, defect, constraints = quadrotor.miss(x[-13:]), 0, [x[:13] == quadrotor.START]
    for k in range(n):
        now, then, control = x[13 * k : 13 * k + 13], x[13 * k + 13 : 13 * k + 26], u[4 * k : 4 * k + 4]
        cost += h * quadrotor.effort(control)
        defect += cp.Sum((then - quadrotor.step(now, control, h)) ** 2)
        constraints += [cp.Sum((then[:3] - centre) ** 2) >= quadrotor.RADIUS**2]
        constraints += [control >= quadrotor.LOWER, control <= quadrotor.UPPER]
    return cp.Problem(cost, [*constraints, defect <= 1e-6], variables=[x, u]), x, u


FORMS = {"arrays": quadrotor.on_arrays, "loop": quadrotor.as_loop, "one constraint": with_one_constraint}


@cache
def compiled(form, target, n=100):
    return FORMS[form](n)[0].compile(target=target)


def kernel_count(solver):
    return sum(len(unit.kernels) for unit in units_of(solver._staged.program))


def flight_of(result):
    return result["x"].reshape(-1, 13), result["u"].reshape(-1, 4)


def defects(states, controls):
    h = quadrotor.HORIZON / len(controls)
    return states[1:] - [quadrotor.step(x, u, h) for x, u in zip(states, controls)]


def assert_feasible(result, defect=1e-7):
    """In NumPy, so that it does not rest on the solver's own measure."""
    states, controls = flight_of(result)
    assert np.abs(states[0] - quadrotor.START).max() < 1e-8
    assert np.abs(defects(states, controls)).max() < defect
    assert np.linalg.norm(states[:, :3] - quadrotor.CENTRE, axis=1).min() > quadrotor.RADIUS - 1e-7
    assert np.array_equal(controls, np.clip(controls, quadrotor.LOWER, quadrotor.UPPER))


def test_one_step_gives_casadis_values():
    x = cp.Symbol("x", value=[1, 2, 3, 0.1, 0.2, 0.3, 0.8, 0.2, -0.4, 0.4, 0.3, -0.2, 0.1])
    u = cp.Symbol("u", value=[10, 1e-4, -2e-4, 3e-4])
    p, v = [0.9862848398, 1.9875433715, 3.0106817615], [-0.3714067108, -0.4536641359, -0.0890622512]
    q, w = [0.7908601230, 0.2139860753, -0.4028682109, 0.4079796932], [0.3024973703, -0.1979761962, 0.10075]
    expected = np.array([*p, *v, *q, *w])
    left, right = cp.FiniteDifference(quadrotor.dynamics, cp.stack([x, expected]), u[None], 0.1).args
    assert np.abs(cp.evaluate(left - right)).max() < 1e-10
    assert np.abs(cp.evaluate(quadrotor.step(x, u, 0.1)) - expected).max() < 1e-10
    assert np.abs(quadrotor.step(x.value, u.value, 0.1) - expected).max() < 1e-10


@pytest.mark.parametrize("target", ["cpu", CUDA])
@pytest.mark.parametrize("form", ["arrays", "loop"])
def test_reaches_the_optimum(form, target):
    result = compiled(form, target).solve()
    assert result.success and result.method == "interior-point", result
    assert result.cost == pytest.approx(0.062510328887, rel=1e-5)
    assert_feasible(result)
    states, controls = flight_of(result)
    assert states[50, :3] == pytest.approx([2.399754, 2.076190, 1.978865], abs=1e-3)
    assert controls[0] == pytest.approx([9.928962, -3e-4, 3e-4, 2.49e-6], rel=1e-4, abs=1e-7)


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_the_obstacle_pushes_at_two_nodes(target):
    expected = np.zeros(100)
    expected[58:60] = -2.256e-3, -2.030e-3
    assert compiled("arrays", target).solve().multiplier("obstacle") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("target", ["cpu", CUDA])
@pytest.mark.parametrize("seed", range(3))
def test_from_a_random_start(seed, target):
    result = compiled("arrays", target).solve(quadrotor.flat_guess(100, seed))
    assert result.success, result
    assert result.cost == pytest.approx(0.062510328887, rel=1e-3)  # there are other minima close above
    assert_feasible(result)


@pytest.mark.cuda
@pytest.mark.parametrize("form", ["arrays", "loop"])
def test_a_thousand_steps(form):
    result = compiled(form, "cuda", 1000).solve()
    assert result.success, result
    assert -3e-5 < result.cost / 0.06254313 - 1 < 1e-5  # Ipopt's cost, which is 2e-5 above the minimum
    assert_feasible(result)


@pytest.mark.parametrize("form", ["loop", "one constraint"])
def test_loops_need_no_more_kernels_than_arrays(form):
    assert kernel_count(compiled(form, "cpu")) <= kernel_count(compiled("arrays", "cpu"))


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_dynamics_as_one_constraint_solve_or_say_why(target):
    result = compiled("one constraint", target).solve(max_iter=300)
    if result.success:
        assert_feasible(result, defect=1e-3)
        assert np.sum(defects(*flight_of(result)) ** 2) < 1.01e-6
        assert result.cost < 0.062510328887  # this form allows small defects
    else:
        assert result.status in ("max_iterations", "stalled") and "as equalities" in result.message, result


@pytest.mark.parametrize("noise", [1e-14, 1e-12, 1e-8, 1e-4, 1e-3])
def test_noise_in_the_start_sets_no_units(noise):
    """In a hover, yaw and height are tied to the rest by derivatives that are zero."""
    start = quadrotor.flat_guess(100)
    result = compiled("arrays", "cpu").solve(start + noise * np.random.default_rng(0).standard_normal(start.size))
    assert result.success and result.nit < 60 and result.cost == pytest.approx(quadrotor.OPTIMA[100], rel=1e-5)
