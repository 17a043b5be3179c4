"""The horizon is found from the model as written. Each test knows the successors by construction."""

import numpy as np
import pytest

import caspar as cp
from caspar.compiler.structure.succession import Succession
from caspar.model.epigraph import Epigraph


def rate(x, u):
    return cp.stack([x[1], x[2] * cp.cos(x[0]), u[0] * u[1] - cp.sin(x[0])])


def step(x, u):
    return x + 0.1 * rate(x + 0.05 * rate(x, u), u)


def later(a, axis=0):
    return np.take(a, np.minimum(np.arange(a.shape[axis]) + 1, a.shape[axis] - 1), axis)


def shift(cost, constraints=()):
    """Numbered entries of each symbol, the same after a shift, and the rows' successors."""
    problem = Epigraph(cp.Problem(cost, constraints)._formulation()).problem
    horizon = Succession(problem, {x: x.value for x in problem.parameters})
    moved, before, after, first = horizon.entries(problem.variables), {}, {}, 0
    for x in problem.variables:
        before[x] = first + np.arange(x.size).reshape(x.shape)
        after[x], first = moved[before[x]], first + x.size
    return before, after, horizon


def check(cost, constraints, axes):
    """`axes` has each symbol's axis of time, or None."""
    before, after, horizon = shift(cost, constraints)
    for x, axis in axes.items():
        np.testing.assert_array_equal(after[x], before[x] if axis is None else later(before[x], axis), x.name)
    return horizon


@pytest.fixture
def now():
    return cp.Parameter("now", value=np.ones(3))


@pytest.mark.parametrize("n", [2, 3, 6, 40])
def test_arrays_with_a_free_final_time_and_soft_limits(n, now):
    x, u, s, time = cp.Symbol("x", (n + 1, 3)), cp.Symbol("u", (n, 2)), cp.Symbol("s", n), cp.Symbol("T")
    rows = [x[0] == now, cp.FiniteDifference(rate, x, u, time / n), x[1:, 0] <= 1 + s, x[1:, 0] >= -1 - s]
    rows += [cp.Sum(x[-1] ** 2) <= 1, cp.Sum(u**2) <= 9]
    horizon = check(time + cp.Sum(x**2) + s.sum(), rows, {x: 0, u: 0, s: 0, time: None})
    parts = np.split(np.arange(5 * n + 2), [3 * n, 4 * n, 5 * n])
    expected = [later(parts[0].reshape(n, 3)), later(parts[1]), later(parts[2]), parts[3]]
    np.testing.assert_array_equal(horizon.rows, np.concatenate(expected, axis=None))


@pytest.mark.parametrize("n", [3, 12])
def test_time_on_the_last_axis(n, now):
    x, u = cp.Symbol("x", (3, n + 1)), cp.Symbol("u", (2, n))
    rows = [x[:, 0] == now, *(x[:, k + 1] == step(x[:, k], u[:, k]) for k in range(n))]
    check(cp.Sum(x**2) + cp.Sum((u[:, 1:] - u[:, :-1]) ** 2), rows, {x: 1, u: 1})


@pytest.mark.parametrize("n", [4, 12])
@pytest.mark.parametrize("interleaved", [False, True])
def test_slices_of_one_flat_vector(n, interleaved, now):
    w, numbers = cp.Symbol("w", 5 * n + 4), np.arange(5 * n + 3)
    is_state = numbers % 5 < 3 if interleaved else numbers < 3 * n + 3
    states, controls = numbers[is_state].reshape(-1, 3), numbers[~is_state].reshape(-1, 2)
    xs, us = [w[k : k + 3] for k in states[:, 0]], [w[k : k + 2] for k in controls[:, 0]]
    rows = [xs[0] == now, *(xs[k + 1] == step(xs[k], us[k] + w[-1]) for k in reversed(range(n)))]
    _, after, _ = shift(cp.Sum(w**2), rows)
    assert (after[w][states] == later(states)).all() and (after[w][controls] == later(controls)).all()
    assert after[w][-1] == w.size - 1


@pytest.mark.parametrize("n", [4, 12])
def test_lists_of_symbols_whose_first_state_is_data(n, now):
    xs, us, rows = [now], [], []
    for k in range(n):
        us.append(cp.Symbol(f"u{k}", 2))
        xs.append(cp.Symbol(f"x{k + 1}", 3))
        rows.append(step(xs[k], us[k]) == xs[k + 1])
    before, after, horizon = shift(sum(cp.Sum(x**2) for x in xs + us), rows)
    for own in (xs[1:], us):
        np.testing.assert_array_equal([after[x] for x in own], later(np.array([before[x] for x in own])))
    assert (horizon.rows.reshape(n, 3)[:, 1:] == later(np.arange(3 * n).reshape(n, 3))[:, 1:]).all()


@pytest.mark.parametrize("n", [5, 12, 60])
@pytest.mark.parametrize("running", [False, True])
def test_single_shooting(n, running, now):
    u, x, cost = cp.Symbol("u", (n, 2)), now, 0
    for k in range(n):
        x = step(x, u[k])
        cost += cp.Sum(u[k] ** 2) + (cp.Sum(x**2) if running else 0)
    check(cost + cp.Sum(x**2), [], {u: 0})


def test_linear_single_shooting(now):
    a, b = np.random.default_rng(0).random((2, 3, 3))
    u, x, cost = cp.Symbol("u", 15), now, 0
    for k in range(15):
        x = a @ x + b[0] * u[k]
        cost += x @ x + u[k] ** 2
    check(cost, [], {u: 0})


@pytest.mark.parametrize("states", [4, 40])
def test_dense_linear_dynamics_and_kinks(states):
    rng, x, u = np.random.default_rng(0), cp.Symbol("x", (9, states)), cp.Symbol("u", (8, 2))
    rows = [x[0] == 1, x[1:] == x[:-1] @ rng.random((states, states)) + u @ rng.random((2, states))]
    before, after, _ = shift(cp.Sum((x @ rng.random((states, states))) ** 2) + abs(u).sum(), rows)
    for symbol, own in before.items():
        shape, axis = (own.shape, 0) if symbol is x or symbol is u else ((2, 8, 2), 1)  # the slacks p and q
        np.testing.assert_array_equal(after[symbol].reshape(shape), later(own.reshape(shape), axis))


def test_space_is_not_taken_for_time():
    x, u, now = cp.Symbol("x", (7, 30)), cp.Symbol("u", (6, 28)), cp.Parameter("now", value=np.ones(30))
    heat = x[1:, 1:-1] == x[:-1, 1:-1] + 0.1 * (x[:-1, 2:] + x[:-1, :-2] - 2 * x[:-1, 1:-1]) + u
    check(cp.Sum(x**2) + cp.Sum(u**2), [x[0] == now, heat, x[1:, 0] == 0, x[1:, -1] == 0], {x: 0, u: 0})


def test_axes_that_share_no_row():
    p, v, a = cp.Symbol("p", (9, 3)), cp.Symbol("v", (9, 3)), cp.Symbol("a", (8, 3))
    y, w = cp.Symbol("y", 9), cp.Symbol("w", 8)
    rows = [p[1:] == p[:-1] + v[:-1], v[1:] == v[:-1] + a, y[1:] == y[:-1] + w, p[0] == 0]
    check(sum(cp.Sum(e**2) for e in (p, v, a, y, w)), rows, dict.fromkeys([p, v, a, y, w], 0))


def test_estimation_on_a_manifold_with_a_bias():
    poses, bias = cp.SE3.symbol("poses", value=np.tile(cp.SE3.identity().numbers(), (10, 1))), cp.Symbol("bias", 6)
    drift = (poses[:-1].inverse() @ poses[1:]).log() - bias
    check(cp.least_squares(drift) + cp.least_squares(poses[0].log()), [], {poses.data: 0, bias: None})


def test_a_network_in_each_step(now):
    rng, x, u = np.random.default_rng(0), cp.Symbol("x", (11, 3)), cp.Symbol("u", (10, 2))
    first, second, third = rng.random((40, 5)), rng.random((40, 40)), rng.random((3, 40))
    following = cp.vmap(lambda x, u: third @ cp.tanh(second @ cp.tanh(first @ cp.concatenate([x, u]))))(x[:-1], u)
    check(cp.Sum(x**2), [x[0] == now, x[1:] == following], {x: 0, u: 0})


def test_a_short_control_horizon_and_fixed_entries(now):
    held = np.arange(13)[:, None] == 0
    x, u = cp.Symbol("x", (13, 3), fixed=held), cp.Symbol("u", (5, 2))
    before, after, _ = shift(cp.Sum(x**2), [x[k + 1] == step(x[k], u[min(k, 4)]) for k in range(12)])
    assert (after[x] == np.where(held, before[x], later(before[x]))).all() and (after[u] == later(before[u])).all()


def test_problems_with_no_horizon():
    t, p, w = np.linspace(0, 1, 50), cp.Symbol("p", 3), cp.Symbol("w", 50)
    covariance = np.cov(np.random.default_rng(0).random((50, 80)))
    fit, effects = p[0] * cp.exp(p[1] * t) + p[2], p[0] + p[1] * w - t
    for model in [(cp.least_squares(fit),), (cp.least_squares(effects),), (w @ covariance @ w, [w.sum() == 1])]:
        with pytest.raises(cp.ModelError, match="no horizon"):
            shift(*model)
