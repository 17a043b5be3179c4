"""Kinks that the interior point rewrites with slacks, against linear programmes and closed forms."""

import numpy as np
import pytest
from nests import Nest
from numpy.testing import assert_allclose
from scipy.optimize import NonlinearConstraint, linprog, minimize

import caspar as cp
import caspar.scipy

RNG = np.random.default_rng(0)
A, Y = RNG.normal(size=(300, 4)), RNG.standard_t(3, 300)
METHOD = {"method": "interior-point"}


def least_deviations(a, y):
    m, n = a.shape
    bounds = [(None, None)] * n + [(0, None)] * 2 * m
    return linprog(np.r_[np.zeros(n), np.ones(2 * m)], A_eq=np.c_[a, -np.eye(m), np.eye(m)], b_eq=y, bounds=bounds)


@pytest.mark.parametrize("seed", range(8))
def test_random_nests_match_their_linear_programmes(seed):
    nest = Nest(seed)
    result, (cost, x, multiplier) = cp.Problem(nest.cost, [nest.condition]).solve(), nest.solution()
    assert result.success and result.x.shape == (nest.n,)
    assert result.cost == pytest.approx(cost, rel=1e-7, abs=1e-7)
    assert result.cost == pytest.approx(cp.evaluate(nest.cost, {nest.x: result.x}), rel=1e-13)
    assert abs(result.multiplier(nest.condition)) == pytest.approx(multiplier, abs=1e-5)
    assert_allclose(result.x, x, atol=1e-5)


def test_least_deviations_on_every_target(target):
    x = cp.Symbol("x", 4)
    result = cp.Problem(cp.Sum(abs(A[:40] @ x - Y[:40]))).solve(target=target)
    assert result.success
    assert_allclose(result.x, least_deviations(A[:40], Y[:40]).x[:4], atol=1e-6)


def test_a_python_loop_of_kinks_and_a_batch():
    x, y = cp.Symbol("x", 4), cp.Parameter("y", 60)
    solver = cp.Problem(sum(abs(A[k] @ x - y[k]) for k in range(60))).compile()
    batch = solver.solve_batch(params={y: Y[:180].reshape(3, 60)})
    assert_allclose(batch.cost, [least_deviations(A[:60], y).fun for y in Y[:180].reshape(3, 60)], rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e7])
def test_a_long_minimax_fit_in_any_units(unit):
    x, one = cp.Symbol("x", 4), np.ones((300, 1))
    best = linprog(np.eye(5)[4], np.r_[np.c_[A, -one], np.c_[-A, -one]], np.r_[Y, -Y], bounds=(None, None))
    columns = np.array([1e-4, 1, 1e3, 1e6])
    result = cp.Problem(-abs((A * columns) @ x - unit * Y).max(), maximize=True).solve()
    assert result.success and result.cost == pytest.approx(-unit * best.fun, rel=1e-7)


def test_the_cost_and_the_violation_are_as_written_at_every_iterate():
    x, seen = cp.Symbol("x", 4, value=1.0), []
    cost, size = cp.Sum(abs(A @ x - Y)), abs(x).max()
    result = cp.Problem(cost, [size <= 0.05]).solve(max_iter=4, callback=lambda step: seen.append(step[x].copy()))
    assert result.status == "max_iterations" and "slack" not in result.message
    points = [np.ones(4), *seen][: len(result.history.cost)] if len(seen) < len(result.history.cost) else seen
    assert_allclose(result.history.cost, [abs(A @ p - Y).sum() for p in points], rtol=1e-13)
    assert result.violation == pytest.approx(max(abs(result.x).max() - 0.05, 0), abs=1e-15)


def test_what_a_norm_zeroes_is_exactly_zero(target):
    x, w, a = cp.Symbol("x", 4), cp.Symbol("w", (5, 3)), A[:5, :3]
    cost = cp.least_squares(x - [3, 0.5, -2, -0.2]) + cp.Sum(abs(2 * x)) / 2
    result = cp.Problem(cost + cp.least_squares(w - a) + cp.Sum(cp.norm(w, axis=1))).solve(target=target, **METHOD)
    shrunk = a * np.maximum(1 - 1 / np.linalg.norm(a, axis=1, keepdims=True), 0)
    assert result.success and 0 < (shrunk == 0).sum() < 15
    assert ((result.x == 0) == (np.r_[2, 0, -1, 0, shrunk.ravel()] == 0)).all()
    assert_allclose(result.x, np.r_[2, 0, -1, 0, shrunk.ravel()], atol=1e-6)


def test_a_fuel_optimal_manoeuvre_coasts_exactly():
    x, u = cp.Symbol("x", (31, 2)), cp.Symbol("u", (30, 1), lower=-2, upper=2)
    model = [x[0] == [1, 0], x[-1] == 0, cp.FiniteDifference(lambda x, u: [x[1], u[0] - cp.sin(x[0])], x, u, 0.1)]
    t = cp.Symbol("t", (30, 1))
    by_hand = cp.Problem(t.sum(), [*model, u <= t, -u <= t]).solve()
    result = cp.Problem(cp.Sum(abs(u)), model).solve()
    assert result.success and result.cost == pytest.approx(by_hand.cost, rel=1e-7) and result.violation < 1e-8
    assert ((result[u] == 0) == (abs(by_hand[u]) < 1e-5)).all()


@pytest.mark.parametrize("weight", [2.0, 0.0, -1.0])
def test_a_weight_that_is_a_parameter_may_have_any_sign(weight):
    x, w = cp.Symbol("x", value=[1.0, 1.0]), cp.Parameter("w", value=1.0)
    solver = cp.Problem(cp.least_squares(x - [3, 0.5]) + w * cp.Sum(abs(x))).compile(**METHOD)
    result = solver.solve(params={w: weight})
    assert result.success
    assert_allclose(result.x, np.maximum(np.array([3, 0.5]) - weight, 0), atol=1e-6)


@pytest.mark.parametrize(
    "outer",
    [lambda s, m: s**2, lambda s, m: m.exp(s / 9), lambda s, m: m.log(1 + s), lambda s, m: m.maximum(s - 1, 0) ** 2],
)
def test_a_rising_function_of_kinks_has_the_same_minimiser(outer):
    x = cp.Symbol("x", 4)
    result = cp.Problem(outer(cp.Sum(abs(A[:40] @ x - Y[:40])), cp)).solve()
    assert result.success
    assert_allclose(result.x, least_deviations(A[:40], Y[:40]).x[:4], atol=1e-5)


def test_soft_limits_stay_least_squares():
    x = cp.Symbol("x", 2, value=1.0)
    result = cp.Problem(cp.least_squares(x - [3, 0]) + cp.least_squares(cp.maximum(abs(x) - 1, 0))).solve(
        target="numpy"
    )
    assert result.success and result.method == "lm"
    assert_allclose(result.x, [2, 0], atol=1e-8)


def test_a_factor_that_is_a_positive_unknown():
    x, time = cp.Symbol("x", value=[1.0, 1.0]), cp.Symbol("time", value=1.0, lower=0.1)

    def cost(x, time):
        return time * np.sum(abs(x)) + 1 / time + np.sum((x - [2, 0.1]) ** 2)

    result = cp.Problem(cost(x, time)).solve()
    best = minimize(lambda z: cost(np.r_[z[0], 0], z[1]), [1, 1], tol=1e-12)
    assert result.success and result.x[1] == 0 and result.cost == pytest.approx(best.fun, rel=1e-8)


def test_a_kink_under_a_cap_gets_no_slack_that_could_rest_above_it():
    x = cp.Symbol("x", value=0.9)
    result = cp.Problem(cp.minimum(abs(x - 0.1), 1) + 2 * x**2).solve(**METHOD)
    assert not result.success or result.x == pytest.approx(0.1, abs=1e-6)


@pytest.mark.parametrize("centre", [0.3, -0.9])
def test_kinks_that_cancel_hold_nothing(centre):
    x = cp.Symbol("x", value=2.0)
    log_cosh = abs(x + 0) + cp.log1p(cp.exp(-abs(2 * (x + 0))))
    for start in (2.0, -2.0):
        result = cp.Problem(log_cosh + (x - centre) ** 2 / 2).solve([start], target="numpy", **METHOD)
        assert result.success and result.x + np.tanh(result.x) == pytest.approx(centre, abs=1e-7)


def test_an_exact_fit_within_limits_that_are_not_active():
    x = cp.Symbol("x", 3)
    limits = [cp.Sum(abs(x)) <= 100, cp.norm(x) <= 50]
    result = cp.Problem(cp.least_squares(x - [1, 0, -2]), limits).solve(target="numpy")
    assert result.success and result.nit < 30 and result.cost < 1e-20


@pytest.mark.parametrize(("reach", "status"), [(14.99, "infeasible"), (15.01, "converged")])
def test_a_ball_and_a_diamond_on_one_axis(reach, status):
    x = cp.Symbol("x", 3)
    limits = [cp.norm(x - [0, 20, 0]) <= 5, cp.Sum(abs(x)) <= reach]
    assert cp.Problem(x @ x, limits).solve(target="numpy", max_iter=200).status == status


def test_a_million_hinges_are_one_term():
    x = cp.Symbol("x", 2)
    sources = [
        cp.Problem(cp.Sum(cp.maximum(1 - np.ones((rows, 2)).cumsum(0) @ x, 0)) + x @ x).compile("cpu").source()
        for rows in (1000, 10**6)
    ]
    assert len(sources[1]) < 1.01 * len(sources[0])


def test_an_infeasible_problem_names_the_users_constraints():
    x = cp.Symbol("x", 3)
    result = cp.Problem(cp.Sum(abs(x)), [abs(x - 5).max() <= 1, cp.Sum(abs(x)) <= 2]).solve()
    assert result.status == "infeasible" and "slack" not in result.message and "abs(x)" in result.message


def test_a_battery_schedule_starts_from_any_earlier_one():
    """In watts and joules. A weight of zero leaves slacks loose, and an empty battery leaves rows of mere rounding."""
    hours = np.arange(720)
    price = 1e-4 * (1.5 + np.sin(hours / 3.8))
    load = 1e6 * (0.5 + np.sin(hours / 3.8 + 1)) + np.random.default_rng(0).normal(0, 1e4, 720)
    power, energy = cp.Symbol("power", 720, lower=-5e5, upper=5e5), cp.Symbol("energy", 721, lower=0, upper=7.2e9)
    weights, grid = cp.Parameter("weights", 2), load + power
    bill = cp.Sum(cp.maximum(price * grid, price / 2 * grid)) + weights[0] * grid.max() + weights[1] * abs(power).sum()
    solver = cp.Problem(bill, [energy[1:] == energy[:-1] + 3600 * power, energy[0] == 3.6e9]).compile()
    tariffs = [{weights: value} for value in ([0.015, 0], [0, 1e-5], [1, 1])]
    cold = [solver.solve(params=tariff) for tariff in tariffs]
    for earlier in cold[:2]:
        for tariff, expected in zip(tariffs, cold):
            for start in ({"warm_start": earlier}, {"x0": earlier.x}):
                result = solver.solve(params=tariff, max_iter=60, **start)
                assert result.success and result.cost == pytest.approx(expected.cost, rel=1e-7)


def test_the_slack_of_an_idle_limit_is_no_plateau():
    first = [500, 2000, -10, -60, 25000]
    x = cp.Symbol("x", value=np.linspace(first, [0, 0, 0, 0, 23000], 51))
    thrust = cp.Symbol("thrust", value=np.tile([0, 3e5], (50, 1)))

    def rocket(x, u):
        drag = 1e-4 * x[2:4] * abs(x[2:4])
        return [x[2], x[3], u[0] / x[4] - drag[0], u[1] / x[4] - 9.81 - drag[1], -cp.sqrt(u @ u + 1) / 3000]

    fuel = cp.norm(thrust, axis=1).sum() * 0.8 / 3000
    cost = fuel + 1e-4 * abs(cp.diff(thrust, axis=0)).sum() + 1e-3 * abs(thrust[:, 0]).max()
    motion = cp.FiniteDifference(rocket, x, thrust, 0.8, scheme="euler")
    limits = [x[0] == first, x[-1, :4] == 0, cp.norm(thrust, axis=1) <= 6e5, abs(x[:-1, 0]) <= x[:-1, 1] + 1]
    result = cp.Problem(cost, [motion, *limits]).solve()
    assert result.success and result.cost == pytest.approx(3457.288474, rel=1e-6)


def test_scipy_takes_a_lower_limit_of_zero_on_a_norm():
    within = NonlinearConstraint(lambda x: np.abs(x).sum(), 0, 2)
    result = caspar.scipy.minimize(lambda x: np.sum((x - [3, 0.1, -2]) ** 2), np.ones(3), constraints=within)
    assert result.success
    assert_allclose(result.x, [1.5, 0, -0.5], atol=1e-6)
    assert_allclose(result.multipliers, [0, 3], atol=1e-6)


@pytest.mark.parametrize("order", [1, np.inf])
def test_an_order_in_the_place_of_the_axis_names_the_remedy(order):
    with pytest.raises(cp.ModelError, match=rf"numpy.linalg.norm\(e, {order}\)"):
        cp.norm(cp.Symbol("x", 3), order)
