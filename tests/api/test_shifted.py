"""`Result.shifted`, against Bellman's principle: the rest of an optimal plan is optimal from the next state."""

import pickle

import numpy as np
import pytest
from scipy.linalg import solve_discrete_are

import caspar as cp

N, A, B = 12, np.array([[1, 0.5], [0, 1]]), np.array([[0.125], [0.5]])
x, u = cp.Symbol("x", (N + 1, 2)), cp.Symbol("u", (N, 1), lower=-1, upper=1)
now = cp.Parameter("now", value=[4.0, 0])
initial, dynamics = x[0] == now, x[1:] == x[:-1] @ A.T + u @ B.T
to_go = np.linalg.cholesky(solve_discrete_are(A, B, np.eye(2), 1))
problem = cp.Problem(cp.Sum(x[:-1] ** 2) + cp.Sum(u**2) + cp.Sum((x[-1] @ to_go) ** 2), [initial, dynamics])


def later(a, steps=1):
    return a[np.minimum(np.arange(len(a)) + steps, len(a) - 1)]


@pytest.mark.parametrize("method", ["interior-point", "lm", pytest.param("lbfgs", marks=pytest.mark.slow)])
def test_a_shifted_plan_is_the_next_one(method):
    solver = problem.compile(method=method, target="cpu")
    first = solver.solve()
    start = first.shifted()
    following = solver.solve(params={now: first[x][1]}, warm_start=start)
    assert following.success and first.multiplier(u)[0] < -1
    for e in (x, u):
        np.testing.assert_array_equal(start[e], later(first[e]))
        np.testing.assert_allclose(start[e][:-1], following[e][:-1], atol=1e-4)
    np.testing.assert_array_equal(start.multiplier(dynamics), later(first.multiplier(dynamics)))
    for e in (dynamics, u):
        np.testing.assert_allclose(start.multiplier(e)[:-1], following.multiplier(e)[:-1], atol=1e-3)
    np.testing.assert_allclose(start.multiplier(x)[0], following.multiplier(initial), atol=1e-3)
    np.testing.assert_allclose(following.multiplier(initial), first.multiplier(dynamics)[0], atol=1e-3)


def test_several_steps_and_bad_input():
    first = problem.solve(target="cpu")
    for steps in (0, 3, N + 5):
        np.testing.assert_array_equal(first.shifted(steps)[2 * u], 2 * later(first[u], steps))
    np.testing.assert_array_equal(first.shifted(2).shifted().x, pickle.loads(pickle.dumps(first.shifted(3))).x)
    assert not any(hasattr(first.shifted(), name) for name in ("status", "success", "cost"))
    for steps in (-1, 0.5, "1"):
        with pytest.raises(cp.ModelError, match="steps must be a whole number"):
            first.shifted(steps)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_batch_shifts_as_its_members_do(target):
    solver, states = problem.compile(target=target), np.array([[4.0, 0], [-1, 1]])
    if target == "cuda":
        states = pytest.importorskip("cupy").asarray(states)
    first = solver.solve_batch(params={now: states}, max_iter=3)
    second = solver.solve_batch(params={now: first[x][:, 1]}, warm_start=first.shifted(), max_iter=2)
    assert type(first.shifted()[u]) is type(states)
    start = first.member(1).shifted()
    assert first.shifted()[u][1].tolist() == start[u].tolist()
    alone = solver.solve(params={now: first[x][1, 1]}, warm_start=start, max_iter=2)
    np.testing.assert_allclose(second.x[1].tolist(), alone.x.tolist(), atol=1e-4)
    with pytest.raises(cp.ModelError, match="result of a batch"):
        solver.solve(warm_start=first.shifted())


@pytest.mark.parametrize("linear_solver", ["auto", "pcg"])
def test_a_window_of_poses_slides_and_its_bias_stays(linear_solver):
    truth = np.c_[np.arange(11.0), np.zeros(11), 0.1 * np.arange(11)]
    poses, bias, seen = cp.SE2.symbol("poses", value=truth[:10]), cp.Symbol("bias", 3), cp.Parameter("seen", (10, 3))
    cost = cp.least_squares((poses[:-1].inverse() @ poses[1:]).log() - bias) + cp.least_squares(poses.data - seen)
    solver = cp.Problem(cost).compile(target="numpy", options={"linear_solver": linear_solver})
    first = solver.solve(params={seen: truth[:10]})
    assert (first.shifted()[poses] == later(first[poses])).all() and (first.shifted()[bias] == first[bias]).all()
    warm, cold = (solver.solve(params={seen: truth[1:]}, warm_start=start) for start in (first.shifted(), None))
    assert warm.success and warm.cost == pytest.approx(cold.cost, rel=1e-5)
