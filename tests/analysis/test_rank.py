"""Covariances and free directions of ill-conditioned problems, in any units."""

import numpy as np
import pytest
from scipy import sparse
from scipy.integrate import solve_ivp

import caspar as cp

pytestmark = pytest.mark.filterwarnings("ignore:The solve ended")


def at_start(problem):
    """Where the model is linear, the covariance is the same at every point."""
    return problem.solve(target="numpy", method="lbfgs", max_iter=0)


def is_deficient(problem):
    return "rank_deficient" in [finding.kind for finding in problem.check()]


def units(seed):
    """A source of factors: all one for seed 0, and else from 1e-8 to 1e8."""
    rng = np.random.default_rng(seed)
    return lambda *shape: 10 ** rng.uniform(-8, 8, shape) if seed else np.ones(shape)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("epoch", "lines"), [(1.65e9, 1), (1e12, 1), (1.65e9, 300)])
def test_drifts_in_unix_time(epoch, lines, seed):
    k, unit = np.arange(45.0), units(seed)(lines, 2)
    b = cp.Symbol("b", (lines, 2)) * unit
    problem = cp.Problem(cp.least_squares(b[:, :1] * (epoch + k) + b[:, 1:] - 0.02 * k))
    result, variance = at_start(problem), 1 / np.sum((k - k.mean()) ** 2)
    assert result.covariance(b[0, 0]) == pytest.approx(variance, rel=1e-15 * epoch)
    assert result.covariance(b[0, 0] * (epoch + 22) + b[0, 1]) == pytest.approx(1 / 45, rel=1e-15 * epoch)
    assert not is_deficient(problem)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("lines", [1, 300])
def test_one_gauge_among_weak_directions(lines, seed):
    t, unit = 1.65e9 + np.arange(45.0), units(seed)
    b, twins = cp.Symbol("b", (lines, 2)) * unit(lines, 2), cp.Symbol("twins", 2) * unit(2)
    problem = cp.Problem(cp.least_squares(b[:, :1] * t + b[:, 1:] + twins.sum() * np.cos(t)))
    with pytest.raises(cp.ModelError, match=r"moves twins\[\d\]. One direction"):
        at_start(problem).covariance(b[0, 0])
    assert is_deficient(problem)


@pytest.mark.lowest
def test_a_heavy_row_does_not_drown_the_others():
    a, x = np.random.default_rng(0).normal(size=(30, 3)), cp.Symbol("x", 3)
    problem = cp.Problem(cp.least_squares(a @ x - 1) + cp.least_squares(1e14 * (x[1] - x[2])))
    z = np.array([[1, 0], [0, 1], [0, 1]])
    np.testing.assert_allclose(at_start(problem).covariance(x), z @ np.linalg.inv(z.T @ a.T @ a @ z) @ z.T, rtol=1e-7)
    assert not is_deficient(problem)


def integrators(order, steps, dt, seed, mixed=False, squares=True):
    """Rest to rest with the least energy, the states, and their covariance halfway. `mixed` couples a step's rows."""
    A, B, unit = np.eye(order) + dt * np.eye(order, k=1), dt * np.eye(order)[-1], units(seed)
    x, u = cp.Symbol("x", (steps + 1, order)) * unit(steps + 1, order), cp.Symbol("u", (steps, 1)) * unit(steps, 1)
    gaps = x[1:] - x[:-1] @ A.T - u * B
    gaps = gaps * dt ** np.arange(order) @ (np.eye(order) + 0.3) if mixed else gaps
    rows = [x[0] * unit(order) == 0, gaps * unit(steps, order) == 0, x[-1] * unit(order) == 0]
    reach = np.array([np.linalg.matrix_power(A, k) @ B for k in range(steps)])
    half = np.r_[0 * reach[steps // 2 :], reach[: steps // 2]]
    q = np.linalg.qr(reach).Q
    half -= q @ (q.T @ half)
    return cp.Problem(cp.least_squares(u) if squares else cp.Sum(cp.cosh(u)), rows), x, half.T @ half


@pytest.mark.parametrize(
    ("order", "steps", "dt", "mixed", "squares"),
    [(4, 1000, 1, False, True), (3, 1000, 0.01, True, True), (3, 300, 10, False, False)],
)
def test_long_chains(order, steps, dt, mixed, squares):
    problem, x, expected = integrators(order, steps, dt, 1, mixed, squares)
    assert not is_deficient(problem)
    size = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    np.testing.assert_allclose(at_start(problem).covariance(x[steps // 2]) / size, expected / size, atol=1e-6)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("steps", [30, 1000])
def test_a_chain_with_no_anchor_is_free(steps, seed):
    unit = units(seed)
    x, v = (cp.Symbol(name, steps + 1) * unit(steps + 1) for name in "xv")
    problem = cp.Problem(cp.least_squares(cp.diff(v) - 1), [(cp.diff(x) - 10 * v[1:]) * unit(steps) == 0])
    result = at_start(problem)
    assert is_deficient(problem) and len(result.free_directions()) == 2
    with pytest.raises(cp.ModelError, match=r"moves [xv]\[\d+\]"):
        result.covariance(v[0])


@pytest.mark.parametrize(("steps", "seed", "mixed"), [(1000, 0, False), (5000, 1, True)])
def test_a_chain_from_rest_to_rest_is_determined(steps, seed, mixed):
    assert not is_deficient(integrators(2, steps, 10, seed, mixed)[0])


def test_stiff_collocation():
    """Robertson's kinetics by Radau collocation: states of 1 and of 1e-5, over steps from 1e-5 to 1e3."""

    def rates(a, b, c, k):
        return [-k[0] * a + k[2] * b * c, k[0] * a - k[2] * b * c - k[1] * b * b, k[1] * b * b]

    true, sigma, t = np.array([0.04, 3e7, 1e4]), np.array([1e-3, 1e-7, 1e-3]), np.r_[0, np.logspace(-5, 4, 60)]
    nodes = np.array([0, (4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1])
    times, powers = t[:-1, None] + np.diff(t)[:, None] * nodes[1:], np.vander(nodes, increasing=True)
    path = solve_ivp(lambda _, y: rates(*y, true), (0, t[-1]), [1, 0, 0], "LSODA", times.ravel(), rtol=1e-9, atol=1e-14)
    states = path.y.T.reshape(60, 3, 3)
    k, y = cp.Symbol("k", value=np.log(true)), cp.Symbol("y", value=states)
    left = cp.concatenate([np.array([[1.0, 0, 0]]), y[:-1, 2]])
    differences = (np.c_[np.zeros(4), powers[:, :3] * [1, 2, 3]] @ np.linalg.inv(powers))[1:]
    slope = differences @ cp.concatenate([left[:, None], y], axis=1)
    f, h = rates(y[..., 0], y[..., 1], y[..., 2], cp.exp(k)), np.diff(t)[:, None]
    model = [slope[..., 0] == h * f[0], slope[..., 1] == h * f[1], y.sum(axis=2) == 1]
    result = at_start(cp.Problem(cp.least_squares((y[:, 2] - states[:, 2]) / sigma), model))
    np.testing.assert_allclose(np.sqrt(result.covariance(k).diagonal()), [0.002093, 0.002160, 0.003262], rtol=1e-2)


def test_an_unstable_recurrence_is_determined():
    x, u = cp.Symbol("x", 2001), cp.Symbol("u", 2000)
    assert not is_deficient(cp.Problem(cp.least_squares(u), [x[0] == 1, x[1:] == 1.5 * x[:-1] + u]))


@pytest.mark.lowest
def test_a_long_smoother():
    """Third differences from a known start: the last point is a sum of independent terms."""
    n = 5000
    x, weights = cp.Symbol("x", n), np.ones(n).cumsum().cumsum()
    differences = sparse.diags_array([1.0, -3, 3, -1], offsets=[0, -1, -2, -3], shape=(n, n))
    result = at_start(cp.Problem(cp.least_squares(differences @ x - 1)))
    assert result.covariance(x[-1]) == pytest.approx(weights @ weights, rel=1e-5)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.lowest
def test_constraints_that_are_redundant_to_rounding(seed):
    rng, unit = np.random.default_rng(seed), units(seed)
    a, normals, x = rng.normal(size=(9, 6)), rng.normal(size=(2, 6)), cp.Symbol("x", 6) * unit(6)
    z, rows = np.linalg.svd(normals).Vh[2:].T, (rng.normal(size=(5, 2)) @ normals @ x) * unit(5)
    found = at_start(cp.Problem(cp.least_squares(a @ x - 1), [rows == 0])).covariance(x)
    np.testing.assert_allclose(found, z @ np.linalg.inv(z.T @ a.T @ a @ z) @ z.T, atol=1e-8)


def test_slopes_that_vanish_far_from_the_start_are_no_freedom():
    days, b = 2459000 + np.arange(30.0), cp.Symbol("b", value=[1, 2459015, 3])
    assert not is_deficient(cp.Problem(cp.least_squares(b[0] * cp.exp(-(((days - b[1]) / b[2]) ** 2)) - 1)))
    assert is_deficient(cp.Problem(cp.least_squares(b[0] * b[2] * cp.exp(-((days - b[1]) ** 2)) - 1)))
