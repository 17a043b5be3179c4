"""The interior point where the units that it finds at the start are wrong at the answer."""

import numpy as np
import pytest
from scipy import optimize

import caspar as cp


def test_an_answer_far_smaller_than_the_start_is_not_taken_for_zero():
    rng = np.random.default_rng(0)
    matrix, x, size = rng.random((40, 12)), cp.Symbol("x", 12, lower=0), cp.Parameter("size")
    y = matrix @ np.maximum(rng.normal(size=12), 0) + 0.05 * rng.normal(size=40)
    solver = cp.Problem(cp.Sum((matrix @ x - size * y) ** 2), [x.sum() <= 100 * size]).compile()
    for start in ({"x0": np.ones(12)}, {"warm_start": solver.solve(params={size: 1})}):
        result = solver.solve(params={size: 1e-12}, **start)
        assert result.success and result.cost / 1e-24 == pytest.approx(optimize.nnls(matrix, y)[1] ** 2, rel=1e-6)


def test_a_row_is_held_to_its_tiny_constant():
    """Acetic acid and soda in water, in mol/L."""
    x, soda = cp.Symbol("x", 4, lower=0), cp.Parameter("soda")
    h, oh, ion, acid = x
    rows = [h * oh == 1e-14, h * ion == 1.8e-5 * acid, ion + acid == 0.1, h + soda == oh + ion]
    solver = cp.Problem(0 * h, rows).compile()
    for amount, start in (0.1, 0.1), (0.11, 0.1), (0.2, 0), (1, 0):
        result = solver.solve(np.full(4, start), params={soda: amount})
        assert result.success and result.x[0] * result.x[1] / 1e-14 == pytest.approx(1, rel=1e-6)


def test_a_start_at_the_answer_and_the_origin():
    x = cp.Symbol("x", 3)
    result = cp.Problem(cp.Sum((x - [1, 0, -2]) ** 2), [cp.norm(x[:2]) <= x[2] / 2]).solve()
    assert result.success and result.nit < 30 and abs(result.x).max() < 1e-8


def test_rows_that_are_far_from_met_are_not_infeasible():
    x, budget, spread = cp.Symbol("x", 3, lower=0), cp.Parameter("budget"), np.array([0.016, 0.013, 0.01])
    box = cp.Problem(x[0] * x[1] + x[1] * x[2] + x[0] * x[2], [x[0] * x[1] * x[2] >= 1e9]).solve(np.ones(3))
    assert box.success and box.x == pytest.approx(1e3)
    rows = [x.sum() == budget, cp.norm(spread * x) <= 0.0085 * budget]
    portfolio = cp.Problem(-x @ [4e-4, 2e-4, 5e-4], rows).compile()
    small, large = (portfolio.solve(np.ones(3), params={budget: value}) for value in (1, 1e12))
    assert large.success and large.cost / 1e12 == pytest.approx(small.cost, rel=1e-6)


def test_nearly_parallel_columns_give_no_false_verdict():
    """The fit of a line to Unix times, by least absolute deviations."""
    line, error, times, values = (
        cp.Symbol("line", 2),
        cp.Symbol("error", 60),
        cp.Parameter("t", 60),
        cp.Parameter("y", 60),
    )
    misfit, steps = line[0] + line[1] * times - values, np.arange(60.0)
    solver = cp.Problem(error.sum(), [misfit <= error, -error <= misfit]).compile()
    for seed in range(8):
        y = 101325 + 0.6 * steps + np.random.default_rng(seed).laplace(size=60)
        least = solver.solve(params={times: steps, values: y}).cost
        slow, fast = (solver.solve(params={times: 1.8e9 + dt * steps, values: y}, max_iter=300) for dt in (60, 0.1))
        assert slow.success and slow.cost == pytest.approx(least, rel=1e-5)
        assert fast.status in ("stalled", "max_iterations") or fast.cost == pytest.approx(least, rel=1e-4)


def test_a_faint_curvature_still_bounds_the_cost():
    x = cp.Symbol("x", 2)
    result = cp.Problem(-x[0] + (x[0] - x[1]) ** 2 + x[1] ** 2 / 1e12, [x[0] + x[1] >= 0]).solve([1, 1])
    assert result.success and result.cost == pytest.approx(-2.5e11, rel=1e-3)


def test_degenerate_programmes_with_far_limits_or_a_far_origin():
    x, rows, limits = cp.Symbol("x", 8), cp.Parameter("rows", (14, 8)), cp.Parameter("limits", 14)
    ties, levels, slopes = cp.Parameter("ties", (4, 8)), cp.Parameter("levels", 4), cp.Parameter("slopes", 8)
    root = cp.Parameter("root", (3, 8))
    solver = cp.Problem(slopes @ x + cp.Sum((root @ x) ** 2) / 2, [rows @ x <= limits, ties @ x == levels]).compile()
    for seed in range(20):
        for far, origin in (1e12, 0), (1, 1e6):
            rng = np.random.default_rng(seed)
            a, e = rng.normal(size=(14, 8)) * (rng.random((14, 8)) < 0.6), rng.normal(size=(4, 8))
            e[3], best = e[0] + e[1], origin + rng.normal(size=8)
            room, r = np.r_[np.zeros(8), rng.random(2), np.full(4, far)], rng.normal(size=(3, 8)) * (origin > 0)
            c = -a[:4].T @ rng.random(4) - e.T @ rng.normal(size=4) - r.T @ r @ best
            data = {rows: a, limits: a @ best + room, ties: e, levels: e @ best, slopes: c, root: r}
            result = solver.solve(params=data)
            assert result.success and result.cost == pytest.approx(c @ best + np.sum((r @ best) ** 2) / 2, rel=1e-5)


def test_an_unknown_that_runs_off_along_a_plateau_is_no_success():
    b, t = cp.Symbol("b", 3), np.linspace(0, 2e-8, 80)
    misfit = b[0] * cp.exp(-t / b[1]) + b[2] - (1e5 * np.exp(-t / 4e-9) + 300)
    solver = cp.Problem(cp.least_squares(misfit)).compile(method="interior-point")
    for start in [1, 1, 1], [1, 1e-12, 0]:
        result = solver.solve(start)
        assert not result.success or result.cost < 1e-6


def test_a_cusp_is_not_passed_by_breaking_its_row():
    """Hock and Schittkowski's problem 13."""
    x = cp.Symbol("x", 2, lower=0)
    result = cp.Problem((x[0] - 2) ** 2 + x[1] ** 2, [x[1] <= (1 - x[0]) ** 3]).solve([-2, -2])
    assert result.success and result.cost == pytest.approx(1, abs=1e-5)


def test_slopes_that_all_but_vanish_at_the_start_set_no_units():
    x, turn = cp.Symbol("x", 2), cp.SO3.symbol("turn")
    angles, tip = x + np.pi / 2, turn @ np.array([1.0, 0, 0])
    result = cp.Problem(cp.Sum(cp.cos(angles)), [cp.Sum(cp.sin(angles)) <= -0.5]).solve()
    assert result.success and result.cost == pytest.approx(-(15**0.5) / 2)
    solver = cp.Problem(-tip[1], [tip[2] >= 0.5]).compile()
    for tilt in 10.0 ** -np.arange(1, 17, 3):
        result = solver.solve([tilt, 2 * tilt, -tilt, 1])
        assert result.success and result.nit < 40 and result.cost == pytest.approx(-(0.75**0.5))


def test_a_long_chain_of_cones():
    """A hanging chain, whose tension is that of thousands of links."""
    links = 8000
    guess = np.c_[np.linspace(0, 100, links + 1), -20 * np.sin(np.linspace(0, np.pi, links + 1))]
    p = cp.Symbol("p", value=guess)
    rows = [cp.norm(p[1:] - p[:-1], axis=1) <= 120 / links, p[0] == 0, p[-1] == [100, 0]]
    result = cp.Problem(120 / links * p[:, 1].sum(), rows).solve(max_iter=60)
    a = optimize.brentq(lambda a: a * np.sinh(50 / a) - 60, 10, 1000)
    assert result.success and result.cost == pytest.approx(a * (50 - 60 * np.cosh(50 / a)), rel=1e-5)
