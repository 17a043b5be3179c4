"""Levenberg-Marquardt says converged only at a minimum: not on a plateau, nor where damping hides a direction."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caspar as cp
from benchmarks import s_curves
from caspar.solvers.least_squares import checks

LINEAR_SOLVERS = ("qr", "cholesky", "ldlt", "pcg")
T = np.linspace(0, 10, 50)
NOISE = np.random.default_rng(0).normal(0, 0.01, 50)


def compiled(cost, linear_solver="auto", target="cpu"):
    return cp.Problem(cost).compile(target, options={"linear_solver": linear_solver})


def solved(result):
    assert result.success, result.message
    return result


def peak(b):
    return b[0] * np.exp(-((T - b[1]) ** 2) / b[2] ** 2)


@pytest.mark.parametrize("linear_solver", ["auto", "pcg"])
def test_a_late_s_curve_from_all_ones(linear_solver):
    x, b = np.arange(24.0), cp.Symbol("b", value=[1.0, 1.0, 1.0])
    cost = cp.least_squares(b[0] / (1 + np.exp(-(b[1] + b[2] * x))) - 2 / (1 + np.exp(18 - x)))
    solver = compiled(cost, linear_solver)
    assert_allclose(solved(solver.solve()).x, [2, -18, 1], rtol=1e-6)
    assert_allclose(solved(solver.solve([1, -1e-30, 1])).x, [2, -18, 1], rtol=1e-6)


def test_poor_starts_are_solved_as_often_as_by_trf():
    names = ["Logistic, by midpoint", "erf step", "Gaussian peak"]
    *_, total = s_curves.beside_trf("cpu", {name: s_curves.FAMILIES[name] for name in names}, 30)
    assert total["Caspar solved"] >= total["SciPy solved"] > 60
    assert total["Caspar false"] == 0


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
def test_a_plateau_is_no_success(linear_solver):
    """The columns are tiny at the first start, and underflow at the second."""
    b = cp.Symbol("b", 3)
    solver = compiled(cp.least_squares(peak(b) - peak([1, 5, 1])), linear_solver)
    for centre in (30, 300):
        result = solver.solve([1, centre, 1])
        assert result.status == "stalled"
        assert "does not respond to b[0], b[1], b[2]" in result.message


def test_a_plateau_names_its_own_unknowns_and_shows_in_a_batch(target):
    b, level = cp.Symbol("b", 3), cp.Symbol("level")
    solver = compiled(cp.least_squares(level + peak(b) - peak([1, 5, 1]) - NOISE), target=target)
    batch = solver.solve_batch({b: [[1, 4.8, 1], [1, 300, 1]]})
    assert batch.status.tolist() == ["converged", "stalled"]
    assert "respond to b[0], b[1], b[2] here" in batch.member(1).message


def test_a_spike_through_one_point_is_no_free_gauge():
    b, y = cp.Symbol("b", 3), peak([1, 8, 0.5]) + NOISE
    result = compiled(cp.least_squares(peak(b) - y), target="numpy").solve([y[2], T[2] + 0.005, 0.02])
    assert "plateau" in result.message


def test_unknowns_that_have_swamped_the_data_are_no_free_gauge():
    """The peak is far off, and the first step that gains makes it so wide that it is a constant."""
    case = list(s_curves.cases(*s_curves.FAMILIES["Gaussian peak"], 56, [3, 6]))[-1]
    result = s_curves.fitter(case.model, 3, "cpu")(case)
    assert "plateau" in result.message or case.is_solved(result.x)


def test_one_block_on_a_plateau():
    b, y = cp.Symbol("b", (4, 3)), np.tile(peak([1, 5, 1]) + NOISE, 4)
    errors = cp.vmap(lambda b, t, y: b[0] * cp.exp(-((t - b[1]) ** 2) / b[2] ** 2) - y)(
        b[np.repeat(np.arange(4), 50)], np.tile(T, 4), y
    )
    solver = compiled(cp.least_squares(errors), "schur")
    assert_allclose(solved(solver.solve([[1, 4.5, 1]] * 4))[b], [[1, 5, 1]] * 4, rtol=1e-2)
    assert "plateau" in solver.solve([[1, 4.5, 1]] * 3 + [[1, 22, 1]]).message
    assert "to b[3, 0], b[3, 1], b[3, 2] here" in solver.solve([[1, 4.5, 1]] * 3 + [[1, 300, 1]]).message


def test_a_valley_that_leads_to_infinity_is_a_plateau():
    """The data bend the other way, so the best decay is a straight line."""
    b = cp.Symbol("b", value=[5.0, 0.1, -4])
    result = compiled(cp.least_squares(b[0] * cp.exp(-(b[1] ** 2) * T) + b[2] - (1 - 0.01 * T**2))).solve()
    assert "plateau" in result.message


def test_unread_unknowns_gauges_and_rejected_outliers_are_no_plateau():
    b, y, mask = cp.Symbol("b", value=[1, 1, 0.2, 7, 3]), 2 * np.exp(-0.3 * T) + NOISE, cp.Parameter("mask", value=0.0)
    fit = cp.least_squares(b[0] * b[1] * cp.exp(-b[2] * T) + mask * cp.exp(b[3]) - y)
    outlier = cp.least_squares(cp.tanh(b[4]) - 50, loss=cp.Tukey(1.0))
    for cost in (fit, fit + outlier):
        x = solved(compiled(cost, target="numpy").solve()).x
        assert_allclose([x[0] * x[1], *x[2:]], [2, 0.3, 7, 3], rtol=1e-2)


def test_a_minimum_with_a_singular_jacobian_is_no_plateau():
    """Jennrich and Sampson's function, with the values of Moré, Garbow and Hillstrom (1981)."""
    x, i = cp.Symbol("x", value=[0.3, 0.4]), np.arange(1.0, 11)
    result = solved(compiled(cp.least_squares(2 + 2 * i - cp.exp(i * x[0]) - cp.exp(i * x[1]))).solve())
    assert_allclose([*result.x, 2 * result.cost], [0.2578, 0.2578, 124.362], rtol=2e-4)


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
def test_columns_whose_squares_are_out_of_range(linear_solver):
    b, unit = cp.Symbol("b", 2), cp.Parameter("unit")
    solver = compiled(cp.least_squares(b[0] * unit * T + b[1] - 3 * T - NOISE), linear_solver)
    for size in (1e-200, 1e200):
        result = solver.solve(params={unit: size})
        if linear_solver == "pcg":
            assert "badly scaled" in result.message
        else:
            assert_allclose(solved(result).x * [size, 1], np.polyfit(T, 3 * T + NOISE, 1), rtol=1e-8)


def test_growth_against_the_calendar_year():
    year, b = np.arange(2014.0, 2023), cp.Symbol("b", value=[1.0, 0.0])
    result = solved(compiled(cp.least_squares(b[0] * np.exp(b[1] * year) - 80 * np.exp(0.22 * (year - 2014)))).solve())
    assert_allclose(result.x, [80 * np.exp(-0.22 * 2014), 0.22], rtol=1e-8)


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
def test_a_quadratic_in_julian_dates(linear_solver):
    b, t, y = cp.Symbol("b", 3), cp.Parameter("t", 50), 1 + 0.2 * T + 0.03 * T**2 + NOISE
    solver = compiled(cp.least_squares(b[0] + b[1] * t + b[2] * t**2 - y), linear_solver)
    (curvature, *_), (squares,), *_ = np.polyfit(T, y, 2, full=True)
    calendar, julian = solver.solve_batch(params={t: [2000 + T, 2.46e6 + T]})
    for result in (calendar, julian) if linear_solver == "qr" else [calendar]:
        assert_allclose([solved(result).x[2], result.cost], [curvature, squares / 2], rtol=1e-2)
    assert linear_solver == "qr" or "ill-conditioned" in julian.message


def test_julian_dates_in_eliminated_blocks():
    b, y = cp.Symbol("b", (20, 3)), 1 + 0.2 * T + 0.03 * T**2 + NOISE
    errors = cp.vmap(lambda b, t, y: b[0] + b[1] * t + b[2] * t**2 - y)(
        b[np.repeat(np.arange(20), 50)], np.tile(2.46e6 + T, 20), np.tile(y, 20)
    )
    assert "ill-conditioned" in compiled(cp.least_squares(errors), "schur").solve().message


@pytest.mark.parametrize("linear_solver", ["auto", "cholesky", "pcg"])
def test_a_heavy_weight(linear_solver):
    """The sparse factorisation that "auto" takes gives way to QR."""
    z, weight, data = cp.Symbol("z", 120), cp.Parameter("weight"), np.linspace(3, 5, 120)
    solver = compiled(cp.least_squares(weight * cp.diff(z)) + cp.least_squares(z - data), linear_solver)
    for start in (0 * data, 0 * data + 1, np.sin(100 * data)):
        assert_allclose(solved(solver.solve(start, params={weight: 1e6})).x, 4, rtol=1e-3)
        result = solver.solve(start, params={weight: 1e10})
        if linear_solver == "auto":
            assert_allclose(solved(result).x, 4, rtol=1e-6)
            assert len(result.history.cost) == result.nit + 1
        else:
            assert "ill-conditioned" in result.message


def test_a_heavy_weight_on_a_grid():
    z, data = cp.Symbol("z", (40, 40)), np.random.default_rng(0).normal(4, 1, (40, 40))
    weight = cp.Parameter("weight")
    ties = cp.least_squares(weight * (z[1:] - z[:-1])) + cp.least_squares(weight * (z[:, 1:] - z[:, :-1]))
    solver = compiled(ties + cp.least_squares(z - data), "pcg")
    for start in (0 * data, 0 * data + 1, data[::-1]):
        for size in (1e10, 1e13, 1e16):
            assert "ill-conditioned" in solver.solve(start, params={weight: size}).message


def test_units_change_no_iteration_count():
    b, units = cp.Symbol("b", 3), cp.Parameter("units", 4)
    solver = compiled(cp.least_squares(units[3] * (peak(b / units[:3]) - peak([2, 5, 1]) - NOISE)))
    choices = 10 ** np.random.default_rng(0).uniform(-8, 8, (20, 4))
    results = solver.solve_batch({b: choices[:, :3] * [1, 4, 2]}, params={units: choices})
    assert results.success.all() and np.ptp(results.nit) <= 1
    assert_allclose(results.x / choices[:, :3], np.tile([2, 5, 1], (20, 1)), rtol=1e-2)


@pytest.mark.parametrize("linear_solver", ["ldlt", "pcg"])
def test_a_symmetry_needs_no_second_order_check(linear_solver, monkeypatch):
    """The slope by x[0] stays zero along x[0] = 0, which holds the minimum if the tie is strong, and else a saddle."""
    monkeypatch.setattr(checks.SeparateCheck, "run", lambda *_: pytest.fail("a check was run"))
    x, tie = cp.Symbol("x", value=[0.0, 0]), cp.Parameter("tie")
    solver = compiled(cp.least_squares(cp.stack([x[0] ** 2 - 1, tie * x[0], x[1] - 1])), linear_solver)
    assert_allclose(solved(solver.solve(params={tie: 2})).x, [0, 1], atol=1e-5)
    assert_allclose(abs(solved(solver.solve(params={tie: 1})).x), [0.5**0.5, 1], atol=1e-5)


def test_a_straight_chain_stays_straight_or_buckles():
    """Links of length 1 between ends that are held. No link responds to a sideways move, to first order."""
    joints, end = cp.Symbol("joints", value=np.arange(6)[:, None] * [1.0, 0]), cp.Parameter("end", 2)
    links = cp.least_squares(cp.norm(joints[1:] - joints[:-1], axis=1) - 1)
    solver = compiled(links + cp.least_squares(joints[0]) + cp.least_squares(joints[-1] - end))
    assert solved(solver.solve(params={end: [5.7, 0]})).cost == pytest.approx(7 * 0.1**2 / 2)
    assert solved(solver.solve(params={end: [4.3, 0]})).cost < 1e-20


def test_a_check_that_is_cut_short_is_no_success(monkeypatch):
    """The start is a saddle, and the check's first use takes longer than the time that is left."""
    x, ticks = cp.Symbol("x"), iter(range(0, 10**6, 1000))
    solver = compiled((x**2 - 1) ** 2, target="numpy")
    monkeypatch.setattr("caspar.solvers.least_squares.review.perf_counter", lambda: next(ticks))
    assert solver.solve(time_limit=100).status == "time_limit"
    assert solved(solver.solve()).cost < 1e-20


@pytest.mark.parametrize(
    ("linear_solver", "dtype"), [("pcg", "float64"), ("pcg", "float32"), ("schur", "float64"), ("cholesky", "float64")]
)
def test_rows_that_a_weight_drowns_are_no_success(linear_solver, dtype):
    """Each z is tied to one of four hubs, whose best place is the mean of their data."""
    z, hubs, weight = cp.Symbol("z", 80), cp.Symbol("hubs", 4), cp.Parameter("weight")
    rng = np.random.default_rng(0)
    data = rng.normal(4, 1, 80)
    problem = cp.Problem(cp.least_squares(weight * (z - hubs[np.arange(80) % 4])) + cp.least_squares(z - data))
    solver = problem.compile("cpu", dtype=dtype, options={"linear_solver": linear_solver})
    least = 10 * data.reshape(20, 4).var(0).sum()
    for start in (np.zeros(84), rng.normal(size=84), rng.normal(4, 30, 84)):
        assert solved(solver.solve(start, params={weight: 1e5})).cost == pytest.approx(least, rel=1e-4)
        for exponent in range(8, 19):
            result = solver.solve(start, params={weight: 10.0**exponent})
            assert "ill-conditioned" in result.message or result.cost == pytest.approx(least, rel=1e-4)


@pytest.mark.parametrize("linear_solver", ["qr", "pcg"])
def test_the_rounding_of_a_heavy_row_excuses_no_other(linear_solver):
    x, weight = cp.Symbol("x", 3), cp.Parameter("weight")
    rows = cp.stack([weight * (x[0] ** 2 - 3), 10 * (x[2] - x[1] ** 2), 1 - x[1]])
    solver = compiled(cp.least_squares(rows), linear_solver)
    for start in ([1, -1.2, 1], [3**0.5, -1.2, 1]):
        for exponent in (14, 16, 18):
            result = solver.solve(start, params={weight: 10.0**exponent})
            assert not result.success or result.x[1:] == pytest.approx(1, rel=1e-4)


def test_rounding_as_large_as_the_noise_is_no_success():
    b, t, y = cp.Symbol("b", 3), cp.Parameter("t", 50), cp.Parameter("y", 50)
    solver, exact = compiled(cp.least_squares(b[0] + b[1] * t + b[2] * t**2 - y)), 1 + 0.2 * T + 0.03 * T**2
    for days in (2, 0.5, 0.01):  # over the last two, float64 cannot tell t² from a line
        assert "ill-conditioned" in solver.solve(params={t: 2.46e6 + T * days / 10, y: exact + NOISE}).message
    for origin in (0, 2000, 2.46e6):
        assert solved(solver.solve(params={t: origin + T, y: exact})).x[2] == pytest.approx(0.03, rel=1e-3)


@pytest.mark.parametrize("linear_solver", ["qr", "pcg"])
def test_the_tails_of_a_peak_are_not_drowned_by_a_weight(linear_solver):
    """With a free gauge, and a level whose rounding dwarfs the exact data in the tails."""
    b, y = cp.Symbol("b", value=[1, 4.8, 0.6, 1, 0.1]), cp.Parameter("y", 50)
    for level in (0, b[4]):
        solver = compiled(cp.least_squares(b[3] * peak(b) + level - y), linear_solver)
        for noise in (0, 1):
            params = {y: peak([2, 5, 0.5]) + noise * NOISE}
            x = solved(solver.solve(solved(solver.solve(params=params)).x, params=params)).x
            assert_allclose([x[0] * x[3], x[1], abs(x[2])], [2, 5, 0.5], rtol=1e-2)


@pytest.mark.parametrize("linear_solver", ["ldlt", "schur"])
def test_a_start_at_a_minimum_needs_no_second_order_check(linear_solver, monkeypatch):
    """The slope at zero vanishes and J is regular. That is the minimum if the tie is strong, and else a maximum,
    so it is checked. A start that descent has led to is not."""
    x, tie = cp.Symbol("x", 120), cp.Parameter("tie")
    solver = compiled(cp.least_squares(x**2 - 1) + cp.least_squares(tie * x), linear_solver)
    least = solved(solver.solve(params={tie: 1}))
    assert_allclose(abs(least.x), 0.5**0.5, atol=1e-5)
    assert solved(solver.solve(params={tie: 1.41})).cost < 60 - 1e-4
    result = solved(solver.solve(params={tie: 2}))
    assert (result.nit, result.history.cost.tolist()) == (0, [60]) and not result.x.any()
    monkeypatch.setattr(checks.SeparateCheck, "run", lambda *_: pytest.fail("a check was run"))
    for _ in range(3):
        result = solved(solver.solve(least.x, params={tie: 1}))
        assert result.nit == 0 and (result.x == least.x).all()


def test_a_data_term_spares_a_grid_the_last_digits():
    """It bounds the curvature from below. Jacobi's preconditioner leaves a condition number of 9, so that each
    product halves the residual, and rounding is 50 products away."""
    z, data = cp.Symbol("z", (40, 40)), np.random.default_rng(0).normal(4, 1, (40, 40))
    ties = cp.least_squares(z[1:] - z[:-1]) + cp.least_squares(z[:, 1:] - z[:, :-1])
    with cp.profiler.profile() as profile:
        result = solved(compiled(ties + cp.least_squares(z - data), "pcg").solve())
    line = np.diff(np.eye(40), axis=0).T @ np.diff(np.eye(40), axis=0)
    matrix = np.kron(line, np.eye(40)) + np.kron(np.eye(40), line) + np.eye(1600)
    assert_allclose(result.x.ravel(), np.linalg.solve(matrix, data.ravel()), atol=1e-3)
    assert 0 < sum(row.launches for row in profile.rows if row.name == "Stencil.multiply") < 35


@pytest.mark.parametrize("name", ["palmer3", "denschnd"])
def test_a_retreat_from_a_pole_and_a_singular_origin(data, name):
    from benchmarks import constrained

    result = constrained.load(data, "nl", name).problem.solve()
    assert result.success and result.cost < (2420 if name == "palmer3" else 1e-40)


def test_a_slight_descent_elsewhere_does_not_vouch_for_a_maximum():
    angle = cp.Symbol("angle", 2)
    errors = cp.stack([cp.cos(angle), cp.sin(angle)], -1) - np.array([[2, 0], [-0.5, 0]])
    solver = cp.Problem(cp.least_squares(errors)).compile(target="numpy")
    for off in (1e-9, 1e-7, 3e-7):
        assert solver.solve([off, 0]).cost == pytest.approx(0.625)
