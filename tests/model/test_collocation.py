"""FiniteDifference with collocation, time, data and algebraic states, against SciPy and closed forms."""

import pickle

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import brentq, root

import caspar as cp
from caspar.errors import ModelError


def simulated(condition, x, start):
    """The states at which a condition holds, by SciPy's root finder on the interpreter's values."""
    unknowns = cp.Problem(0, [condition]).variables
    ends = np.cumsum([symbol.size for symbol in unknowns])[:-1]
    gaps = cp.concatenate([(x[0] - start).ravel(), (condition.args[0] - condition.args[1]).ravel()])
    gaps = cp.function(unknowns, gaps, target="numpy")

    def split(flat):
        return [part.reshape(symbol.shape) for part, symbol in zip(np.split(flat, ends), unknowns)]

    first = np.concatenate([np.zeros(s.size) if s.value is None else s.value.ravel() for s in unknowns])
    return dict(zip(unknowns, split(root(lambda flat: gaps(*split(flat)), first, tol=1e-14).x)))


@pytest.mark.parametrize(
    ("scheme", "degree", "order"),
    [("radau", d, 2 * d - 1) for d in (1, 2, 3)]
    + [("gauss", d, 2 * d) for d in (1, 2, 3)]
    + [("euler", 3, 1), ("backward-euler", 3, 1), ("midpoint", 3, 2), ("trapezoid", 3, 2), ("rk4", 3, 4)],
)
def test_orders_with_dynamics_that_depend_on_time(scheme, degree, order):
    def error(n):
        x = cp.Symbol("x", n + 1, value=1)
        motion = cp.FiniteDifference(lambda x, t: cp.cos(t) * x, x, None, 1 / n, scheme, degree, time=0.5)
        return abs(simulated(motion, x, 1)[x][-1] - np.exp(np.sin(1.5) - np.sin(0.5)))

    assert np.log2(error(6) / error(12)) == pytest.approx(order, abs=0.3)


@pytest.mark.parametrize("each_time", [False, True])
def test_uneven_steps_with_controls_time_and_data(each_time):
    times, u, data = np.array([1, 1.5, 1.6, 2.4]), np.array([1.0, -2, 3]), np.array([[1.0, 2], [3, 4], [5, 6]])
    x, time = cp.Symbol("x", (4, 2)), times if each_time else times[0]
    motion = cp.FiniteDifference(lambda x, u, t, row: u + row * t**2, x, u, np.diff(times), time=time, data=data)
    rises = (u * np.diff(times))[:, None] + data * np.diff(times**3)[:, None] / 3
    np.testing.assert_allclose(simulated(motion, x, 0)[x][1:], rises.cumsum(axis=0))


def test_trapezoid_takes_data_at_each_state():
    x = cp.Symbol("x", 3)
    motion = cp.FiniteDifference(lambda x, row: row, x, None, 1, "trapezoid", data=[0, 2, 6])
    np.testing.assert_allclose(simulated(motion, x, 0)[x], [0, 1, 5], atol=1e-12)


@pytest.mark.parametrize(("scheme", "degree"), [("radau", 4), ("gauss", 3)])
def test_algebraic_states(scheme, degree):
    def solved(x):
        return brentq(lambda z: z**3 + z - x, -5, 5, xtol=1e-15)

    x, z = cp.Symbol("x", 5, value=2), cp.Symbol("z", 4, value=1)
    motion = cp.FiniteDifference(lambda x, z: (-z, z**3 + z - x), x, None, 0.25, scheme, degree, algebraic=z)
    exact = solve_ivp(lambda _, x: -solved(x[0]), (0, 1), [2], rtol=1e-12, atol=1e-12).y[0, -1]
    found = simulated(motion, x, 2)
    np.testing.assert_allclose([found[x][-1], found[z][-1]], [exact, solved(exact)], rtol=1e-8)


def kinetics(y, rate):
    slow, back, fast = rate * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return [back - slow, slow - back - fast, fast]


TIMES = np.append(0, np.geomspace(1e-5, 100, 40))


def by_scipy(rate):
    return solve_ivp(lambda _, y: kinetics(y, rate), (0, 100), [1, 0, 0], "Radau", TIMES, rtol=1e-9, atol=1e-14).y.T


@pytest.fixture(scope="module")
def robertson():
    """As a DAE, in which the total is conserved."""

    def dynamics(x, z):
        return kinetics([*x, z], rate)[:2], x[0] + x[1] + z - 1

    x, z, rate = cp.Symbol("x", (41, 2)), cp.Symbol("z", 40), cp.Parameter("rate", value=0.04)
    motion = cp.FiniteDifference(dynamics, x, None, np.diff(TIMES), "radau", algebraic=z)
    solver = cp.Problem(0, [x[0] == [1, 0], motion], variables=[x, z]).compile(target="cpu")
    return solver, x, z, rate, by_scipy(0.04)


def test_stiff_values_and_slopes(robertson):
    solver, x, z, rate, exact = robertson
    result = solver.solve({x: exact[:, :2] * 1.2})
    assert result.success
    np.testing.assert_allclose(np.c_[result[x][1:], result[z]], exact[1:], rtol=2e-4, atol=1e-11)
    slopes = (by_scipy(0.04001) - by_scipy(0.03999))[:, 0] / 2e-5
    np.testing.assert_allclose(result.sensitivity(x, rate)[:, 0], slopes, rtol=1e-4, atol=1e-7)


def test_inner_states_need_no_start(robertson, tmp_path):
    solver, x, z, _, exact = robertson
    flat = np.append(exact[:, :2], exact[1:, 2])
    first = solver.solve(flat)
    assert first.success and solver.variables[:2] == [x, z]
    assert solver.solve(warm_start=first).nit <= 1 and solver.solve(first.x).success
    solver.save(tmp_path / "kinetics.caspar")
    for copy in (cp.load(tmp_path / "kinetics.caspar"), pickle.loads(pickle.dumps(solver))):
        np.testing.assert_array_equal(copy.solve(flat).x, first.x)


def test_a_batch(robertson):
    solver, x, _, rate, exact = robertson
    batch = solver.solve_batch(np.append(exact[:, :2], exact[1:, 2]), params={rate: [0.04, 0.05]})
    assert batch.success.all()
    np.testing.assert_allclose(batch[x][1], by_scipy(0.05)[:, :2], rtol=2e-4, atol=1e-11)


def test_a_stiff_controller_has_stages():
    """The fast state follows the control at once, so the feedback is that of an integrator."""
    x, u, now = cp.Symbol("x", (31, 2)), cp.Symbol("u", 30), cp.Parameter("now", value=[1, 0])
    motion = cp.FiniteDifference(lambda x, u: [x[1], 1e7 * (u - x[1])], x, u, 1, "radau", 2)
    solver = cp.Problem(cp.Sum(x[:, 0] ** 2) + cp.Sum(u**2), [x[0] == now, motion]).compile(target="cpu", method="sqp")
    first, gain, inner = solver.solve(), (5**0.5 - 1) / 2, solver.variables[-1]
    np.testing.assert_array_equal(first.shifted()[inner][:-1], first[inner][1:])
    step = solver.solve(params={now: [0.5, 0]}, warm_start=first.shifted(), max_iter=1)
    assert first.success and step.linear_solver == "riccati"
    np.testing.assert_allclose([first[u][0], step[u][0]], [-gain, -gain / 2], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "radau", "degree": 0}, "whole number"),
        ({"scheme": "gauss", "degree": 2.5}, "whole number"),
        ({"degree": 2}, "`degree` needs"),
        ({"algebraic": np.zeros(3)}, "`algebraic` needs scheme"),
        ({"scheme": "radau", "algebraic": np.zeros(4)}, "each of the 3 steps"),
        ({"scheme": "radau", "algebraic": np.zeros(3)}, "a pair"),
        ({"data": np.zeros(4)}, "each of the 3 steps"),
        ({"time": True}, "`time` must"),
        ({"time": np.zeros(2)}, "`time` must"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ModelError, match=message):
        cp.FiniteDifference(lambda x, *others: x, cp.Symbol("x", 4), None, 0.1, **options)
