"""`root`, `odeint` and `expm`, against SciPy, closed forms and finite differences."""

import pickle

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from scipy import optimize, special
from scipy.integrate import quad, solve_ivp

import caspar as cp
from caspar.scipy import curve_fit
from examples import robertson


def differences(f, x, step=1e-4):
    """Central ones of fourth order, along a last axis. The step is relative."""
    x = np.asarray(x, float)
    moves = np.diag(step * np.where(x == 0, 1, abs(x)))
    slopes = [(8 * (f(x + d) - f(x - d)) - f(x + 2 * d) + f(x - 2 * d)) / (12 * d.sum()) for d in moves]
    return np.stack(slopes, -1)


def by_scipy(f, y0, times, *args, method="DOP853", atol=1e-14):
    return solve_ivp(lambda t, y: f(y, t, *args), times[[0, -1]], y0, method, times, rtol=1e-12, atol=atol).y.T


def pendulum(y, t, push):
    return [y[1], push - np.sin(y[0])]


# Roots


def test_a_root_has_the_derivatives_of_the_inverse_function():
    x = cp.Parameter("x", value=np.logspace(-30, 30, 13))
    w = cp.root(lambda w: w * cp.exp(w) - x, 0.0).sum()
    exact = special.lambertw(x.value).real
    slope = exact / (x.value * (1 + exact))
    first, second = cp.evaluate([w.grad(x), np.diag(w.hessian(x))])
    assert_allclose(cp.evaluate(w), exact.sum(), rtol=1e-15)
    assert_allclose(first, slope, rtol=1e-13)
    assert_allclose(second, -(slope**2) * (2 + exact) / (1 + exact), rtol=1e-13)


def test_a_root_is_free_of_units():
    def equations(z):
        return [z[0] ** 2 + z[1] - 11, np.arctan(z[0] + z[1] ** 2 - 7), z[2] * (1 + z[0] ** 2)]

    units, weights = cp.Parameter("units", 3), cp.Parameter("weights", 3)
    z = cp.root(lambda z: weights * cp.stack(equations(z / units)), np.array([4, 4, 1]) * units)
    solve = cp.function([units, weights], z / units)
    exact = optimize.fsolve(equations, [3.6, -1.8, 0], xtol=1e-12)
    for exponents in np.random.default_rng(0).uniform(-25, 25, (30, 2, 3)):
        assert_allclose(solve(*10**exponents), exact, rtol=1e-13, atol=1e-30)


def test_a_root_that_fails_is_nan():
    def cubic(c, guess):
        return cp.root(lambda z: ((c[0] * z + c[1]) * z + c[2]) * z + c[3], guess)

    cases = {
        "no root": ([0, 1, 0, 1], 3),
        "nearly a root": ([0, 1, -2, 1 + 1e-12], 3),
        "a double root": ([0, 1, -2, 1], 3),
        "a triple root at zero": ([1, 0, 0, 0], 1),
        "a singular guess": ([0, 1, 0, -2], 0),
        "a NaN": ([0, 1, np.nan, -2], 1),
        "an infinite guess": ([0, 1, 0, -2], np.inf),
        "two roots close together": ([0, 1, -2, 1 - 1e-10], 3),
    }
    found = cp.evaluate(cp.vmap(cubic)(*(np.array(x, float) for x in zip(*cases.values()))))
    assert np.isnan(found[:-1]).all()
    assert_allclose(found[-1], 1 + 1e-5, rtol=1e-10)
    line = cp.root(lambda z: [0.1 * z[0] + 0.3 * z[1] - 0.7, 0.7 * z[0] + 2.1 * z[1] - 4.9], [1, 1])
    assert np.isnan(cp.evaluate(line)).all()


@pytest.fixture(scope="module")
def orbit():
    """Distances in metres, with Kepler's equation at each; and SciPy's fit."""
    phases = np.linspace(0.1, 6, 40)

    def exact(p):
        anomalies = [optimize.brentq(lambda z, m=m: z - p[0] * np.sin(z) - m, 0, 7, xtol=1e-15) for m in phases]
        return p[1] * (1 - p[0] * np.cos(anomalies))

    measured = exact([0.6, 1.5e11]) + 1e8 * np.random.default_rng(0).normal(size=40)
    best = optimize.least_squares(lambda p: exact(p) - measured, [0.6, 1.5e11], "3-point", x_scale="jac", xtol=1e-14).x
    p = cp.Symbol("p", value=[0.3, 1e11], lower=0, upper=[0.99, np.inf])

    def distance(phase):
        return p[1] * (1 - p[0] * cp.cos(cp.root(lambda z, e: z - e * cp.sin(z) - phase, phase, p[0])))

    looped = cp.Problem(sum((distance(phase) - x) ** 2 for phase, x in zip(phases, measured)) / 2)
    return cp.Problem(cp.least_squares(cp.vmap(distance)(phases) - measured)), looped, best


@pytest.mark.parametrize("method", ["lm", "lbfgs", "trust-region", "interior-point"])
def test_each_method_fits_through_a_root(orbit, method):
    result = orbit[0].solve(method=method, target="cpu")
    assert result.success
    assert_allclose(result.x, orbit[2], rtol=1e-7)


def test_a_python_loop_of_roots_is_rerolled(orbit):
    mapped, looped = (problem.compile(target="cpu") for problem in orbit[:2])
    assert len(looped.source()) < 1.1 * len(mapped.source())
    assert_allclose(looped.solve().x, orbit[2], rtol=1e-7)


def test_it_is_saved_and_pickled(orbit, tmp_path):
    (solver := orbit[0].compile(target="cpu")).save(tmp_path / "orbit.caspar")
    for copy in (cp.load(tmp_path / "orbit.caspar"), pickle.loads(pickle.dumps(solver))):
        assert_allclose(copy.solve().x, orbit[2], rtol=1e-7)


def test_the_function_enters_the_key_and_a_failure_rejects_the_step():
    a = cp.Symbol("a", value=4.0)  # the first step goes below zero, where there is no root
    for f, best in ((lambda z: z * z - a, 0.01), (lambda z: z * z * z * z - a, 1e-4)):
        result = cp.Problem(cp.least_squares(cp.root(f, 1.0) - 0.1)).solve(target="cpu")
        assert result.success
        assert_allclose(result[a], best, rtol=1e-9)
    failed = cp.Problem(cp.least_squares(cp.root(f, 1.0) - 0.1)).solve({a: -1}, target="cpu")
    assert not failed.success
    assert "no root was found" in failed.message


# Integration


def lotka_volterra(y, t, p):
    return [y[0] * (p[0] - y[1]) + 0.1 * np.sin(t), y[1] * (y[0] - p[1])]


@pytest.mark.slow
def test_values_and_derivatives_by_parameters_states_and_times():
    def times(p):
        return [p[3], 1, 2 * p[4], 3 * p[4]]

    def exact(p):
        return by_scipy(lotka_volterra, [p[2], 0], np.array(times(p)), p) + by_scipy(
            lotka_volterra, [1, p[2]], np.array(times(p)), p
        )

    p = cp.Symbol("p", value=[1.1, 0.8, 2, 0.2, 1.5])
    y = cp.vmap(lambda y0: cp.odeint(lotka_volterra, y0, times(p), p, rtol=1e-10))(cp.stack([[p[2], 0], [1, p[2]]]))
    y = y.sum(0)
    f = cp.function(p, [y, y.jacobian(p), y.hessian(p)])
    value, first, second = f(p.value)
    assert_allclose(value, exact(p.value), rtol=1e-9)
    assert_allclose(first, differences(exact, p.value, 1e-3), rtol=1e-7, atol=1e-7)
    assert_allclose(second, differences(lambda x: f(x)[1], p.value, 1e-3), rtol=1e-6, atol=1e-6)


def test_a_time_may_be_unknown_even_where_it_equals_the_first():
    p = cp.Symbol("p", value=[0.5, 0.0, 2.0])
    times = cp.stack([p[0], p[0] + p[1], p[2]])
    y, exact = cp.odeint(lambda y, t: t * y, 1.0, times), cp.exp((times**2 - p[0] ** 2) / 2)
    assert_allclose(cp.evaluate(y.hessian(p)), cp.evaluate(exact.hessian(p)), rtol=1e-6, atol=1e-12)


def test_stiff_values_and_slopes():
    def exact(k):
        return by_scipy(robertson.rates, robertson.START, robertson.TIMES, k, method="LSODA", atol=1e-22)

    k = cp.Symbol("k", value=robertson.TRUE)
    y = cp.odeint(robertson.rates, robertson.START, robertson.TIMES, k, stiff=True)
    value, slopes = cp.function(k, [y, y.jacobian(k)])()
    assert_allclose(value, exact(k.value), rtol=1e-8)
    sizes = value.max(0)[:, None] / k.value
    assert_allclose(slopes / sizes, differences(exact, k.value, 1e-2) / sizes, atol=1e-7)


@pytest.mark.parametrize("stiff", [False, True])
def test_integration_is_free_of_units(stiff):
    def epidemic(y, t):
        return [-3 * y[0] * y[1], (3 * y[0] - 1) * y[1], y[1] * np.cos(5 * t) - 4 * y[2] * (1 + y[2] ** 2)]

    start, times = np.array([1, 1e-10, 0]), np.linspace(0, 20, 6)
    units, second = cp.Parameter("units", 3), cp.Parameter("second", ())

    def in_units(y, t):
        return cp.stack(epidemic(y / units, t / second)) * units / second

    f = cp.function([units, second], cp.odeint(in_units, start * units, times * second, stiff=stiff) / units)
    exact = by_scipy(epidemic, start, times, atol=1e-24)
    for exponents in np.random.default_rng(0).uniform(-20, 20, (20, 4)):
        found = f(10 ** exponents[:3], 10 ** exponents[3])
        assert_allclose(found[:, :2], exact[:, :2], rtol=1e-6)
        assert_allclose(found[:, 2], exact[:, 2], atol=1e-7)


def test_slopes_are_accurate_where_the_state_is_at_rest():
    u, times = cp.Symbol("u", value=0.0), np.array([0, 30.0])
    y = cp.odeint(pendulum, [0, 0], times, u)[-1]
    assert_allclose(cp.evaluate(y.grad(u)), [1 - np.cos(30), np.sin(30)], rtol=1e-6)


def test_rounding_near_an_equilibrium_does_not_stop_it():
    tilts = np.logspace(-15, -6, 10)
    upright = cp.vmap(lambda tilt: cp.odeint(pendulum, [np.pi + tilt, 0], [0, 1], 0, max_steps=300)[-1, 1])(tilts)
    assert_allclose(cp.evaluate(upright), tilts * np.sinh(1), rtol=1e-6, atol=1e-15)


def test_a_fit_converges_at_a_loose_tolerance_with_any_number_of_times():
    times, measured, k = cp.Parameter("times", (None,)), cp.Parameter("measured", (None,)), cp.Symbol("k", value=1.0)
    y = cp.odeint(lambda y, t: -k * y * y, 1.0, times, rtol=1e-3)
    solver = cp.Problem(cp.least_squares(y - measured)).compile(target="cpu")
    for t in (np.linspace(0, 30, 5), np.linspace(0, 30, 3000)):
        data = 1 / (1 + 2 * t) + 0.01 * np.sin(7 * t)
        result = solver.solve(params={times: t, measured: data})
        assert result.status == "converged"
        assert_allclose(result.x, optimize.curve_fit(lambda t, k: 1 / (1 + k * t), t, data)[0], rtol=3e-3)


@pytest.mark.slow
def test_a_sensitivity_passes_through_both():
    g, k = cp.Parameter("g", value=2.0), cp.Symbol("k", value=1.0)
    y = cp.odeint(lambda y, t: -k * g * y, cp.root(lambda z: z * z - g, 1.0), [0, 1])[-1]
    result, exact = cp.Problem(cp.least_squares(y - 0.3)).solve(target="cpu"), cp.log(cp.sqrt(g) / 0.3) / g
    assert_allclose(result.sensitivity(k, g), cp.evaluate(exact.grad(g)), rtol=1e-6)


def test_within_curve_fit():
    t = np.linspace(0, 3, 20)
    found, _ = curve_fit(lambda t, k: cp.odeint(lambda y, _: -k * y * y, 1.0, t), t, 1 / (1 + 2 * t))
    assert_allclose(found, 2, rtol=1e-7)


@pytest.mark.parametrize("stiff", [False, True])
def test_an_integration_that_fails_is_nan_from_there_on(stiff):
    def solution(c, times):
        return cp.odeint(
            lambda y, t: c[0] * y * y + c[1] * cp.log(y) + cp.cos(c[2] * t) + c[3] / (7 - t), 1.0, times, **settings
        )

    settings = {"stiff": stiff, "max_steps": 3000}
    cases = {
        "a blow-up": ([1, 0, 0, 0], [0, 0.5, 1]),
        "out of the domain": ([-3, 1, 0, 0], [0, 0.01, 9]),
        "a pole": ([0, 0, 0, 1], [0, 1, 9]),
        "too many steps": ([0, 0, 1e4, 0], [0, 1e-4, 100]),
        "times out of order": ([0, 0, 0, 0], [0, 2, 1]),
        "an endless time": ([0, 0, 0, 0], [0, 2, np.inf]),
        "backwards": ([-1, 0, 0, 0], [0, -1, -1]),
    }
    found = cp.evaluate(cp.vmap(solution)(*(np.array(x, float) for x in zip(*cases.values()))))
    assert np.isnan(found[:-1, 2]).all()
    assert np.isfinite(found[:, :2]).all()
    assert_allclose(found[0, 1], np.tan(0.5 + np.pi / 4), rtol=1e-7)
    assert_allclose(found[-1], 1, rtol=1e-12)


@pytest.mark.parametrize(("stiff", "rtol"), [(False, 0.1), (False, 1e-8), (True, 1e-3)])
def test_no_step_leaps_a_pole_but_a_divisor_may_vanish(stiff, rtol):
    def solution(c, at):
        def rate(y, t):
            poles = c[0] / (at - t) + c[1] / (at - t) ** 2 + c[2] * cp.tan(1.6 * t / at) - c[3] / y
            return poles + c[4] * (t - at) / (1 - cp.exp(at - t)) + c[5] * (t - at) / abs(t - at)

        return cp.odeint(rate, 0.01, [0, 9], stiff=stiff, rtol=rtol, max_steps=3000)[-1]

    rng = np.random.default_rng(0)
    weights, places = 10 ** rng.uniform(-3, 0, (6, 40)), rng.uniform(1, 8, (6, 40))
    rows = (weights[..., None] * np.eye(6)[:, None]).reshape(-1, 6)
    found = cp.evaluate(cp.vmap(solution)(rows, places.ravel())).reshape(6, -1)
    assert np.isnan(found[:4]).all()
    smooth = [quad(lambda x: x / -np.expm1(-x), -at, 9 - at, points=[0])[0] for at in places[4]]
    assert_allclose(found[4:], 0.01 + weights[4:] * [smooth, 9 - 2 * places[5]], rtol=1e-6)


@pytest.mark.parametrize("stiff", [False, True])
def test_slopes_past_jumps_that_no_comparison_shows(stiff):
    def rates(y, t):
        x, v = y[0], y[1]
        jumping = [x / abs(x), x / cp.norm(cp.stack([x, 2 * x, x * v])), cp.atan(1 - v / x), 1 / (1 + cp.exp(1 / x))]
        return cp.stack([v, -c * x, *jumping, cp.atan2(v, x), cp.atan(cp.sin(x) / x)])

    c = cp.Symbol("c", ())
    end = cp.odeint(rates, np.r_[1, 0.2, np.zeros(6)], [0, 9], stiff=stiff, rtol=1e-10)[-1]
    evaluate = cp.function([c], [end, end.jacobian(c)], target="cpu")
    (low, _), (_, slopes), (high, _) = map(evaluate, (0.7999, 0.8, 0.8001))
    assert_allclose(slopes, (high - low) / 2e-4, rtol=1e-4)


@pytest.mark.parametrize("stiff", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_derivatives_follow_jumps_that_move(stiff):
    """A dose from an unknown time on, until the level reaches an unknown height."""
    p = cp.Symbol("p", value=[1.0, 0.7, 0.5])

    def rate(y, t):
        return cp.where(t > p[0], cp.where(y < p[2], 2, 1), 0) - p[1] * y

    y = cp.odeint(rate, 0.0, [0, 1, 3], stiff=stiff, rtol=1e-10)
    reached = p[0] - cp.log(1 - p[1] * p[2] / 2) / p[1]
    exact = 1 / p[1] + (p[2] - 1 / p[1]) * cp.exp(-p[1] * (3 - reached))
    for ours, theirs in ((y[2], exact), (y[2].grad(p), exact.grad(p)), (y[2].hessian(p), exact.hessian(p))):
        assert_allclose(cp.evaluate(ours), cp.evaluate(theirs), rtol=1e-7)


#: Pulses of u = (t - t0) / w, with their areas.
PULSES = [
    (lambda u: cp.exp(-(u**2)) * cp.cos(u), np.sqrt(np.pi) * np.exp(-0.25)),
    (lambda u: cp.tanh(u) - cp.tanh(u - 1), 2),
    (lambda u: 1 / (1 + cp.exp(-u)) - 1 / (1 + cp.exp(1 - u)), 1),
    (lambda u: special.ndtr(u) * special.ndtr(-u), np.pi**-0.5),
    (lambda u: (1 + u**2) ** -2, np.pi / 2),
    (lambda u: cp.where((u > 0) & (u < 1), u * (1 - u), 0), 1 / 6),
    (lambda u: cp.where(u > 0, u * cp.exp(-u), 0), 1),
    (lambda u: cp.maximum(1 - u**2, 0), 4 / 3),
    (lambda u: np.interp(u, [-1, 0, 2], [0, 1, 0]), 1.5),
    (lambda u: cp.interpolate([0, 0, 0, 1, 0, 0, 0], u, method="cubic"), 1),
    (lambda u: cp.root(lambda z: 2 * z - cp.exp(-(u**2)), 0.0), np.sqrt(np.pi) / 2),
]


@pytest.mark.parametrize("stiff", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_step_leaps_over_a_pulse(stiff):
    def area(kind, t0, w, end):
        def rate(y, t):
            return sum(cp.where(kind == k, pulse((t - t0) / w), 0) for k, (pulse, _) in enumerate(PULSES)) / w

        return cp.odeint(rate, 1.0, cp.stack([0, end]), stiff=stiff)[-1] - 1

    rng, kinds = np.random.default_rng(0), np.arange(len(PULSES)).repeat(30)
    way = rng.choice([-1.0, 1.0], len(kinds))
    found = cp.vmap(area)(kinds, way * rng.uniform(1, 9, len(kinds)), 10 ** rng.uniform(-7, -2.5, len(kinds)), 10 * way)
    assert_allclose(cp.evaluate(found), way * [PULSES[k][1] for k in kinds], rtol=2e-6)


def test_no_step_leaps_over_one_of_a_train_of_pulses():
    def area(kind, shift):
        def rate(y, t):
            wave = cp.cos(2 * np.pi * (t - shift))
            trains = (t - shift) % 1 < w, wave > np.cos(np.pi * w), cp.exp((wave - 1) / w), ((1 + wave) / 2) ** (1 / w)
            burst = cp.where((t > shift) & (t < shift + 1e-6), cp.sin(1e7 * (t - shift)), 0)  # and no wave elsewhere
            return sum(cp.where(kind == k, x, 0) for k, x in enumerate([*trains, burst]))

        return cp.odeint(rate, 0.0, [0, 5])[-1]

    w, kinds = 1e-4, np.arange(5).repeat(10)
    exact = np.r_[
        5 * np.array([w, w, special.i0e(1 / w), special.beta(1 / w + 0.5, 0.5) / np.pi]), (1 - np.cos(10)) / 1e7
    ]
    found = cp.vmap(area)(kinds, np.random.default_rng(0).uniform(0.1, 0.9, len(kinds)))
    assert_allclose(cp.evaluate(found), exact[kinds], rtol=1e-5)


def test_slopes_by_a_pulse_and_by_moving_knots_are_those_of_the_values():
    p, knots = cp.Symbol("p", 4), np.array([0, 1, 2.5, 4, 4.7, 6, 9])

    def rates(y, t):
        dose = cp.exp(-(((t - p[0]) / p[1]) ** 2)) / p[1]
        return [dose - 0.3 * y[0], np.interp(t - p[2], knots, [0, 1, 0, 3, 0, 2, 1]) - y[1] ** 2]

    # The slope by the last entry is the value, from the steps that a solver would get.
    end = p[3] * cp.odeint(rates, [0.0, 1.0], [0, 8], rtol=1e-3)[-1]
    slopes, at = cp.function(p, end.jacobian(p), target="cpu"), np.array([3.3, 1e-2, 0.377, 1])
    assert_allclose(slopes(at)[0, 3], np.sqrt(np.pi) * np.exp((0.15 * at[1]) ** 2 - 0.3 * (8 - at[0])), rtol=3e-3)
    assert_allclose(slopes(at), differences(lambda x: x[3] * slopes(x)[:, 3], at, 1e-8), rtol=1e-6, atol=1e-5)


def test_a_fit_of_a_delayed_spike_converges_at_a_loose_tolerance():
    p, t = cp.Symbol("p", value=[0.45, 0.8]), np.arange(9.0)
    y = cp.odeint(lambda y, t: np.interp(t - p[0], [2, 2.001, 2.002], [0, 1e3, 0]) - p[1] * y, 1.0, t, rtol=1e-3)

    def exact(t, delay, k):
        return np.exp(-k * t) + (t > 2.5) * np.exp(-k * (t - 2.001 - delay))

    data = exact(t, 0.3, 0.5) + 0.01 * np.sin(7 * t)
    result = cp.Problem(cp.least_squares(y - data)).solve(target="cpu")
    assert result.status == "converged"
    assert_allclose(result.x, optimize.curve_fit(exact, t, data, p.value)[0], rtol=3e-3)


def test_slopes_past_a_quotient_of_the_time_that_jumps():
    at = cp.Symbol("at", value=0.7)
    end = cp.odeint(lambda y, t: (t - at) / abs(t - at), 0.0, [0, 2])[-1]
    assert_allclose(cp.evaluate([end, end.grad(at)]), [2 - 2 * 0.7, -2], rtol=1e-7)


def test_a_state_may_rise_from_zero_at_a_switch():
    def area(kind, t0, n):
        def rate(y, t):
            u = t - t0
            pulses = u**n * cp.exp(-u), cp.sqrt(cp.maximum(u * (2 - u), 0)), -cp.expm1(-u) / u * cp.exp(-u)
            return sum(cp.where((kind == k) & (u > 0), x, 0) for k, x in enumerate(pulses))

        return cp.odeint(rate, 0.0, [0, 60])[-1]

    kinds, (t0, n) = np.arange(3).repeat(10), np.random.default_rng(0).uniform(0, 6, (2, 30))
    exact = np.choose(kinds, [special.gamma(n + 1), np.pi / 2, np.log(2)])
    assert_allclose(cp.evaluate(cp.vmap(area)(kinds, t0, n)), exact, rtol=1e-6)


def test_every_knot_of_a_long_table_counts_and_a_level_stretch_is_no_switch():
    knots = np.linspace(0, 7, 3001)
    values = np.minimum(np.random.default_rng(0).normal(size=len(knots)), 0.3)
    y = cp.odeint(lambda y, t: cp.minimum(np.interp(t, knots, values), 0.3), 0.0, [0, 7], max_steps=100)
    assert_allclose(cp.evaluate(y)[-1], np.trapezoid(values, knots), rtol=1e-10)


def test_a_table_of_unknowns_a_solve_and_a_root_within_the_rates():
    knots, matrix = np.arange(4.0), np.random.default_rng(0).normal(size=(7, 7)) + 5 * np.eye(7)

    def rates(y, t, u, root):
        outflow = root(lambda z: z**3 + z - y[0], 0.0)
        return np.interp(t, knots, u) - np.linalg.solve(matrix, np.cumsum(y + np.zeros(7)))[-1] - outflow + 0 * y

    def exact(u):
        return by_scipy(rates, [0.0], knots, u, lambda f, _: optimize.brentq(f, -9, 9, xtol=1e-15))[:, 0]

    u = cp.Symbol("u", value=[0.5, 1, 3, 2])
    y = cp.odeint(rates, [0.0], knots, u, cp.root, rtol=1e-10)[:, 0]
    value, slopes = cp.function(u, [y, y.jacobian(u)])()
    assert_allclose(value, exact(u.value), rtol=1e-8)
    assert_allclose(slopes @ u.value, differences(lambda s: exact(s * u.value), [1], 1e-2)[:, 0], rtol=1e-6)


@pytest.mark.parametrize("method", ["interior-point", pytest.param("sqp", marks=pytest.mark.slow)])
def test_multiple_shooting_with_a_free_final_time(method):
    n, x = 10, cp.Symbol("x", value=np.linspace([0, 0], [np.pi, 0], 11))
    u, duration = cp.Symbol("u", n, lower=-3, upper=3), cp.Symbol("duration", value=5.0, lower=0.1)
    gaps = [x[k + 1] == cp.odeint(pendulum, x[k], [0, duration / n], u[k])[-1] for k in range(n)]
    cost, ends = duration * (1 + cp.Sum(u**2) / 100), [x[0] == 0, x[-1] == [np.pi, 0]]
    result = cp.Problem(cost, [*ends, *gaps]).solve(method=method, target="cpu")
    state = [0, 0]
    for push in result[u]:
        state = by_scipy(pendulum, state, np.array([0, result[duration] / n]), push)[-1]
    assert result.success
    assert result.nit < 40  # as exact second derivatives allow
    assert_allclose(state, [np.pi, 0], atol=1e-6)


def test_least_squares_over_shooting_intervals_are_sparse():
    times = np.linspace(0, 30, 101)
    exact = by_scipy(pendulum, [1, 0], times, 0.3)
    x, push = cp.Symbol("x", value=exact * [1, 0]), cp.Symbol("push", value=0.0)
    gaps = cp.vmap(lambda y: cp.odeint(pendulum, y, times[:2], push)[-1])(x[:-1]) - x[1:]
    result = cp.Problem(cp.least_squares(10 * gaps) + cp.least_squares(x[:, 0] - exact[:, 0])).solve(target="cpu")
    assert (result.success, result.linear_solver) == (True, "ldlt")
    assert_allclose(result[push], 0.3, rtol=1e-7)


# The exponential


def test_expm_at_any_norm_and_in_any_units():
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(4, 9, 4, 4)) * np.logspace(-14, 2, 9)[:, None, None]
    matrices[1] -= matrices[1].mT
    matrices[2] = np.triu(matrices[2]) - 3 * abs(matrices[2]).max((1, 2), keepdims=True) * np.eye(4)
    a = cp.Parameter("a", matrices.shape)
    f, exact = cp.function(a, cp.expm(a)), scipy.linalg.expm(matrices)
    sizes, units = abs(exact).max((2, 3), keepdims=True), 10.0 ** np.array([-40, 0, 9, 30])
    assert_allclose(f(matrices) / sizes, exact / sizes, atol=1e-11)
    assert_allclose(f(matrices * units / units[:, None]) / units * units[:, None] / sizes, exact / sizes, atol=1e-11)
    matrices[0, :2] = 0
    matrices[0, 0, :2, :2], matrices[0, 1, 0, 0] = [[-1e18, 0], [1e18, -40]], np.nan
    stiff, undefined = f(matrices)[0, :2]
    assert_allclose(stiff[:2, :2], [[0, 0], [np.exp(-40), np.exp(-40)]], rtol=1e-12)
    assert np.isnan(undefined).all()


def test_expm_has_frechets_derivative_and_a_second():
    a, direction = np.random.default_rng(0).normal(size=(2, 2, 2)) * 3
    x = cp.Symbol("x", value=a.ravel())
    e = cp.expm(x.reshape(2, 2))
    f = cp.function(x, [e.jacobian(x), e.hessian(x)])
    first, second = f()
    assert_allclose(first @ direction.ravel(), scipy.linalg.expm_frechet(a, direction)[1], rtol=1e-11)
    assert_allclose(second, differences(lambda x: f(x)[0], x.value, 1e-3), rtol=1e-6, atol=1e-8 * abs(second).max())


def test_expm_of_a_large_and_of_a_complex_matrix():
    a, b = np.random.default_rng(0).normal(size=(2, 20, 20))
    assert_allclose(cp.evaluate(cp.expm(a + 1j * b)), scipy.linalg.expm(a + 1j * b), rtol=1e-11)


# All of them


def all_three(a):
    """Their closed forms are √a, exp(-a) twice, and cos a."""
    decays = [cp.odeint(lambda y, t: -a * y, 1.0, [0, 1], stiff=stiff, rtol=1e-4)[-1] for stiff in (False, True)]
    return cp.stack([cp.root(lambda z: z * z - a, 1.0), *decays, cp.expm([[0, a], [-a, 0]])[0, 0]])


def test_on_each_target(target):
    a = cp.Symbol("a", value=[0.1, 0.3, 0.6])
    e = cp.vmap(all_three)(a)
    values, slopes = cp.function(a, [e, e.sum(0).jacobian(a)], target=target)()
    x, decay = a.value, np.exp(-a.value)
    assert_allclose(values.T, [x**0.5, decay, decay, np.cos(x)], rtol=1e-4)
    assert_allclose(slopes, [0.5 / x**0.5, -decay, -decay, -np.sin(x)], rtol=1e-4)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_in_a_batch(target):
    k, measured, times = cp.Symbol("k", value=1.0), cp.Parameter("measured", 4), np.arange(4.0)
    y = cp.odeint(lambda y, t: -k * y * y, 1.0, times)
    true = np.linspace(0.2, 5, 70)
    solver = cp.Problem(cp.least_squares(y - measured)).compile(target=target)
    results = solver.solve_batch(params={measured: 1 / (1 + true[:, None] * times)})
    assert results.success.all()
    assert_allclose(results[k], true, rtol=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cp.root(lambda z: z[:1], [1, 2]), r"shape of z, \(2,\); got \(1,\)"),
        (lambda: cp.root(3, 1), "is a function"),
        (lambda: cp.root(lambda z: None, 1), "returned None"),
        (lambda: cp.root(lambda z: z - z.sum(), cp.Parameter("z", (None,))), "use vmap"),
        (lambda: cp.odeint(lambda t, y: -y, 1, [0, 1]), "with the state first"),
        (lambda: cp.odeint(lambda y: -y, 1, [0, 1]), "here with 2 arguments"),
        (lambda: cp.odeint(lambda y, t: -y, 1, 5), "must be a vector"),
        (lambda: cp.odeint(lambda y, t: -y, 1, [0, 2, 1]), "increasing or decreasing"),
        (lambda: cp.odeint(lambda y, t: -y, 1, [0, 1], rtol=0), "rtol"),
        (lambda: cp.odeint(lambda y, t: -y, 1, [0, 1], atol=[1, 2]), "atol"),
        (lambda: cp.odeint(lambda y, t: -y, 1, [0, 1], max_steps=0), "max_steps"),
        (lambda: cp.expm(np.ones((2, 3))), "square"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(cp.ModelError, match=message):
        call()


def test_a_jump_of_a_quotient_on_each_target(target):
    """x = 1 - c·t vanishes at 1 / c, so the integral of its sign up to 2 is 2 / c - 2."""
    c = cp.Symbol("c", ())
    end = cp.odeint(lambda y, t: cp.stack([-c, y[0] / abs(y[0])]), [1.0, 0], [0, 2], rtol=1e-3)[-1, 1]
    assert_allclose(cp.function([c], [end, end.jacobian(c)], target=target)(0.7), [2 / 0.7 - 2, -2 / 0.7**2], rtol=1e-6)


def test_a_pulse_on_each_target(target):
    at = cp.Parameter("at", ())
    end = cp.odeint(lambda y, t: cp.maximum(1 - (1e3 * (t - at)) ** 2, 0), 1.0, [0, 2], rtol=1e-3)[-1]
    assert_allclose(cp.function([at], end, target=target)(0.7), 1 + 4e-3 / 3, rtol=1e-12)
