"""A controller with few iterations for each sample, and with samples that go wrong."""

import numpy as np
import pytest

import caspar as cp

N, DT, WEIGHTS, HANGING = 40, 0.05, np.array([10, 10, 0.1, 0.1]), np.array([0, np.pi, 0, 0])


def rates(x, u):
    s, c = np.sin(x[1]), np.cos(x[1])
    push = (u[0] + 0.3 * s * (9.81 * c - 0.6 * x[3] ** 2)) / (1 + 0.3 * s * s)
    return np.stack([x[2], x[3], push, (push * c + 9.81 * s) / 0.6])


x, u = cp.Symbol("x", value=np.tile(HANGING, (N + 1, 1))), cp.Symbol("u", (N, 1), lower=-20, upper=20)
slack, most = cp.Symbol("slack", N, lower=0), cp.Parameter("most", value=np.inf)
now, goal = cp.Parameter("now", value=HANGING), cp.Parameter("goal", value=np.zeros(4))
dynamics = cp.FiniteDifference(rates, x, u, DT)
cost = cp.Sum(WEIGHTS * (x[:-1] - goal) ** 2) + 10 * cp.Sum(WEIGHTS * x[-1] ** 2) + 0.01 * cp.Sum(u**2)
track = [x[1:, 0] <= 0.6 + slack, x[1:, 0] >= -0.6 - slack, slack <= most]
pole = cp.Problem(cost + cp.Sum(1000 * slack + 100 * slack**2), [x[0] == now, dynamics, *track])


@pytest.fixture(scope="module")
def solver():
    return pole.compile(target="cpu")


def closed_loop(solver, max_iter, by_hand=False, knock=2, give=np.inf):
    """The cost of swinging up, with noise and a knock."""
    rng, state, total, last = np.random.default_rng(1), HANGING, 0, solver.solve()
    for k in range(120):
        total += WEIGHTS @ state**2 + 0.01 * last[u][0, 0] ** 2 + 1000 * max(abs(state[0]) - 0.6, 0)
        for _ in range(4):
            state = state + DT / 4 * rates(state + DT / 8 * rates(state, last[u][0]), last[u][0])
        state = state + rng.normal(0, 0.003, 4) + [0, 0, 0, knock * (k == 80)]
        start = {"x0": last.shifted().x, "warm_start": last} if by_hand else {"warm_start": last.shifted()}
        last = solver.solve(params={now: state, most: give}, max_iter=max_iter, **start)
    return total


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_capped_interior_point_holds_the_pole(solver, by_hand):
    best = closed_loop(solver, 100)
    assert best < 2000 and max(closed_loop(solver, cap, by_hand) for cap in (1, 2, 3)) < 1.15 * best


@pytest.mark.parametrize("give", [np.inf, 0])
@pytest.mark.parametrize("knock", [2, 3])
def test_the_real_time_iteration_holds_the_pole(solver, knock, give):
    """The harder knock drives the cart off its track, so with no give the limits conflict."""
    real_time = pole.compile(target="cpu", method="sqp")
    assert closed_loop(real_time, 1, knock=knock, give=give) < 1.05 * closed_loop(solver, 100, knock=knock)


def test_capped_solves_of_one_problem_converge(solver):
    """The barrier that is carried keeps falling."""
    near = {now: [0.4, 0.3, 0, 0]}
    last = solver.solve({x: 0}, params=near, max_iter=1)
    for _ in range(40):
        last = solver.solve(params=near, warm_start=last, max_iter=1)
    assert last.success and last.cost == pytest.approx(solver.solve({x: 0}, params=near).cost, rel=1e-7)


@pytest.mark.parametrize("max_iter", [1, None])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("parameter", [now, goal], ids=["a bound", "the cost"])
@pytest.mark.parametrize("method", ["interior-point", "sqp"])
def test_a_bad_measurement_leaves_the_warm_start(solver, method, parameter, bad, max_iter):
    first = solver.solve({x: 0}, params=(good := {now: [0.4, 0.3, 0, 0]}), method=method)
    params = good | {parameter: [0.4, bad, 0, 0]}
    failed = solver.solve(params=params, warm_start=first, method=method, max_iter=max_iter)
    assert failed.status == "not_finite" and parameter.name in failed.message
    np.testing.assert_allclose(failed.x, first.x, atol=1e-6)
    np.testing.assert_array_equal(failed.shifted().multiplier(dynamics), first.shifted().multiplier(dynamics))
    again = solver.solve(params=good, warm_start=failed, method=method)
    assert again.success and again.nit <= 3
    assert np.isfinite(solver.solve(params=params, method=method, max_iter=max_iter).x).all()  # from cold


@pytest.mark.parametrize("method", ["interior-point", "sqp"])
def test_an_infeasible_sample_leaves_the_multipliers(solver, method):
    first = solver.solve({x: 0}, params=(good := {now: [0.1, 0.1, 0, 0], most: 0.01}), method=method)
    failed = solver.solve(params=good | {now: [0.6, 0.2, 3, 0]}, warm_start=first, method=method)
    assert failed.status in ("infeasible", "stalled")
    np.testing.assert_array_equal(failed.multiplier(dynamics), first.multiplier(dynamics))
    again = solver.solve(params=good, warm_start=failed.shifted(), method=method)
    assert again.success and np.isfinite(again.multiplier(dynamics)).all()


@pytest.mark.parametrize("method", ["lm", "lbfgs", "trust-region", "admm"])
def test_other_methods_keep_their_multipliers_too(method):
    y, seen = cp.Symbol("y", 3), cp.Parameter("seen", value=[1.0, 2, 4])
    solver = cp.Problem(cp.Sum((y - seen) ** 2), [total := y.sum() == 1]).compile(method=method, target="numpy")
    failed = solver.solve(params={seen: [1, np.nan, 4]}, warm_start=solver.solve())
    assert failed.status == "not_finite" and failed.multiplier(total) == pytest.approx(4, rel=1e-4)
    np.testing.assert_allclose(failed.x, [-1, 0, 2], atol=1e-4)
