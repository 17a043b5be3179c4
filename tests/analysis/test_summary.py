"""`result.summary()`, against SciPy's regressions and closed forms."""

import pickle

import numpy as np
import pytest
from scipy import stats

import caspar as cp

T = np.linspace(1, 4, 25)
Y = 1 + 2 * T + np.random.default_rng(0).normal(0, 0.3, 25)
LINE = stats.linregress(T, Y)


def solved(cost, *constraints, **options):
    return cp.Problem(cost, constraints, **options).solve(target="numpy")


def test_a_line_has_the_errors_of_a_regression():
    a, b = cp.Symbol("a"), cp.Symbol("b")
    weights = np.r_[np.ones(25), 0, 0]
    result = solved(cp.least_squares(weights * (a + b * np.r_[T, 5, 6] - np.r_[Y, 0, 0])) + 7)
    summary = result.summary(level=0.9)
    assert summary.names == ["a", "b"] and summary.freedom == 23
    assert np.allclose(summary.errors, [LINE.intercept_stderr, LINE.stderr])
    assert np.allclose(summary.intervals[1], stats.t.interval(0.9, 23, LINE.slope, LINE.stderr))
    assert summary.correlations == [("a", "b", pytest.approx(-T.mean() / np.sqrt(np.mean(T**2))))]
    assert f"{LINE.slope:.4f}" in str(summary) and "90% interval" in str(pickle.loads(pickle.dumps(summary)))
    assert np.isclose(result.summary(b, absolute_sigma=True)["b"].error ** 2, 1 / (25 * T.var()))
    middle = result.summary(middle=a + b * T.mean())["middle"]
    assert np.allclose([middle.value, middle.error**2], [Y.mean(), summary.variance / 25])


def test_bounds_and_fixed_entries_hold():
    p = cp.Symbol("p", value=[0, 0, 0.01], upper=[np.inf, 1.5, np.inf], fixed=[False, False, True])
    summary = solved(cp.least_squares(p[0] + p[1] * T + p[2] * T**2 - Y)).summary()
    assert [row.note for row in summary] == ["", "at its upper bound", "fixed"]
    assert np.allclose(summary.errors, [stats.sem(Y - 1.5 * T - 0.01 * T**2), 0, 0])


def test_what_the_data_determine_keeps_its_error():
    a, b, c = cp.Symbol("a"), cp.Symbol("b"), cp.Symbol("c")
    summary = solved(cp.least_squares(a + 3 * c + b * T - Y)).summary(a, b, c, sum=a + 3 * c)
    assert np.allclose(summary.errors, [np.inf, LINE.stderr, np.inf, LINE.intercept_stderr])
    assert summary["a"].note == "not determined" and "One direction is free" in str(summary)


def test_a_likelihood_has_its_information():
    mean, scale = cp.Symbol("mean"), cp.Symbol("scale", value=1.0, lower=1e-3)
    result = solved(cp.Sum(-cp.log(scale) - 0.5 * ((Y - mean) / scale) ** 2), maximize=True)
    summary = result.summary()
    assert np.allclose(summary.errors, Y.std() / np.sqrt([25, 50]))
    assert np.allclose(summary.intervals[0], stats.norm.interval(0.95, Y.mean(), Y.std() / 5))


def test_a_rotation_has_errors_in_its_tangent_space():
    points = np.random.default_rng(1).normal(size=(9, 3))
    turn = cp.SO3.symbol("turn")
    result = solved(cp.least_squares(turn @ points - points))
    information = np.sum(points**2) * np.eye(3) - points.T @ points
    for summary in (result.summary(absolute_sigma=True), result.summary(turn, absolute_sigma=True)):
        assert summary.names == ["δturn[0]", "δturn[1]", "δturn[2]"]
        assert np.allclose(summary.covariance, np.linalg.inv(information))


def test_many_unknowns_are_sampled_and_names_stay_text():
    x = cp.Symbol("<b>$x$|\x1b", 5000)
    result = solved(cp.least_squares(2 * x - 1))
    summary = result.summary(absolute_sigma=True)
    assert len(summary) == 12 and np.allclose(summary.errors, 0.5) and "of 5,000 unknowns" in str(summary)
    assert "<b>" not in summary._repr_html_() and "\x1b" not in str(summary)
    assert np.isinf(result.summary(x[4000:4100]).errors).all()  # nothing estimates the noise
    with pytest.raises(cp.ModelError, match="at most 1,000 rows"):
        result.summary(x)


def test_a_point_that_is_no_minimum_says_so():
    x = cp.Symbol("x", value=0.1)
    result = cp.Problem(cp.cos(x)).solve(target="numpy", max_iter=0)
    with pytest.warns(cp.CasparWarning, match="max_iterations"):
        summary = result.summary()
    assert np.isnan(summary.errors).all() and "no minimum" in str(summary)


def test_a_bare_sum_of_squares_is_chi_squared():
    a, b = cp.Symbol("a"), cp.Symbol("b")
    r = (a + b * T - Y) / 0.3
    for cost in (cp.Sum(r**2), r @ r, 0.5 * cp.Sum(r**2)):
        result = solved(cost)
        assert np.isclose(result.summary(absolute_sigma=True)["b"].error, 0.3 / np.sqrt(25 * T.var()))
        assert f"variance, {result[r] @ result[r] / 23:.4g}," in str(result.summary())


def test_weights_show_their_half_or_are_asked_about():
    a, b, s = cp.Symbol("a"), cp.Symbol("b"), 0.1 * T
    r, inverse = a + b * T - Y, np.diag(s**-2)
    expected = np.sqrt(np.polyfit(T, Y, 1, w=1 / s, cov="unscaled")[1].diagonal())[::-1]
    halves = 0.5 * cp.Sum(r**2 / s**2), cp.Sum(r**2 / s**2 / 2 + np.log(s)), 0.5 * r @ inverse @ r
    for cost in (cp.least_squares(r / s), cp.least_squares(r / s, cp.Huber(99)), cp.Sum((r / s) ** 2), *halves):
        assert np.allclose(solved(cost).summary(a, b, absolute_sigma=True).errors, expected)
    for cost, errordef in ((cp.Sum(r**2 / s**2), 1), (cp.Sum(r**2 / (2 * s**2)), 0.5), (r @ inverse @ r, 1)):
        result = solved(cost)
        with pytest.raises(cp.ModelError, match="errordef=1 for χ²"):
            result.summary(absolute_sigma=True)
        assert np.allclose(result.summary(a, b, errordef=errordef).errors, expected)


@pytest.mark.parametrize("loss", [cp.Huber(0.5), cp.Cauchy(1), cp.Tukey(3)])
def test_intervals_under_a_loss_cover(loss):
    """400 lines with outliers in one problem, and as many means with no loss."""
    rng, t = np.random.default_rng(0), np.linspace(-1, 1, 60)
    noise = rng.normal(size=(400, 60)) * np.where(rng.random((400, 60)) < 0.1, 10, 1)
    a, b, c = (cp.Symbol(name, (400, 1)) for name in "abc")
    robust = cp.least_squares((a + b * t - noise).ravel(), loss)
    result = solved(robust + cp.least_squares(c - rng.normal(size=(400, 60))))
    for absolute in (False, True):
        summary = result.summary(b, c, absolute_sigma=absolute)
        assert 0.92 < np.mean(summary.intervals[:400].prod(axis=1) < 0) < 0.98
        assert np.allclose(summary.errors[400:], 60**-0.5, rtol=0.02)


def test_a_loss_has_hubers_errors(target):
    rng, t, p = np.random.default_rng(0), np.linspace(0, 1, 500), cp.Symbol("p", 2)
    r = p[0] + p[1] * t - rng.standard_t(3, 500)
    result = cp.Problem(cp.least_squares(r, cp.Huber(1))).solve(target=target)
    inside, pull = abs(result[r]) < 1, result[r].clip(-1, 1)
    k = 1 + 2 / 500 * inside.var() / inside.mean() ** 2
    error = k * np.sqrt(pull @ pull / 498 / (500 * t.var())) / inside.mean()
    assert result.summary().errors[1] == pytest.approx(error, rel=0.03)


def test_a_complex_quantity_has_a_row_for_each_part():
    a, b = cp.Symbol("a"), cp.Symbol("b")
    summary = solved(cp.least_squares(a + b * T - Y)).summary(z=a + 1j * b)
    assert summary.names == ["z.real", "z.imag"] and np.allclose(summary.errors, [LINE.intercept_stderr, LINE.stderr])


def test_a_loss_too_narrow_for_errors_says_so():
    a, b = cp.Symbol("a"), cp.Symbol("b")
    summary = solved(cp.least_squares(a + b * T - Y, cp.Huber(1e-3))).summary()
    assert np.isnan(summary.errors).all() and "Raise the scale" in str(summary)
