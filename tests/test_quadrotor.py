"""The quadrotor, in each form that users write."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import caspar as cp

quadrotor = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "quadrotor.py")))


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
