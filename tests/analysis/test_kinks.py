"""Sensitivities and covariances at a kink and beside it: right, or refused by the kink's name."""

import numpy as np
import pytest
from nests import Nest
from numpy.testing import assert_allclose
from test_sensitivity import differences

import caspar as cp

EYE, MEAN = np.eye(3), np.array([[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]])
#: A term in x; values of p, each with dx/dp at the minimum of ½‖x - p‖² + term; and a p at which there is none.
TERMS = {
    "abs": (
        lambda x: cp.Sum(abs(x)),
        {(3, 0.5, -2): EYE * [1, 0, 1], (0.1, 0, -0.3): 0 * EYE, (3, 1.5, -2): EYE},
        [3, 1, -2],
    ),
    "difference": (lambda x: abs(x[0] - x[1] - 7), {(8, 0.5, 1): MEAN, (8, 1, 1): MEAN, (12, 1, 1): EYE}, [10, 1, 1]),
    "norm": (
        lambda x: cp.norm(x[:2] - 1),
        {(1.3, 0.5, 1): EYE * [0, 0, 1], (1, 1, 1): EYE * [0, 0, 1], (5, 1, 1): EYE * [1, 0.75, 1]},
        None,
    ),
    "hinge": (lambda x: cp.Sum(cp.maximum(x - 1, 0)), {(1.5, 0, 4): EYE * [0, 1, 1], (0.5, 0, 4): EYE}, [2, 0, 4]),
    "max": (lambda x: x.max(), {(1, 1.2, -5): MEAN, (1, 1, -5): MEAN, (4, 1, -5): EYE}, [2, 1, -5]),
}


@pytest.mark.parametrize("name", TERMS)
def test_at_a_kink_and_beside_it_in_any_units(name):
    term, slopes, tie = TERMS[name]
    x, p, weight, unit = cp.Symbol("x", 3), cp.Parameter("p", 3), cp.Parameter("weight"), cp.Parameter("unit", 3)
    solver = cp.Problem(weight * (cp.least_squares(x / unit - p) + term(x / unit))).compile()
    for w, u in ((1e-8, np.ones(3)), (1e8, np.ones(3)), (1e3, np.array([1e-6, 1e5, 1]))):
        for value, expected in slopes.items():
            result = solver.solve(params={p: value, weight: w, unit: u})
            assert_allclose(result.sensitivity(x, p) / u[:, None], expected, atol=1e-5)
            assert_allclose(w * result.covariance(x) / np.outer(u, u), expected, atol=1e-5)
        if tie:
            refuses(solver.solve(params={p: tie, weight: w, unit: u**0.4}), x, p, "")


@pytest.mark.filterwarnings("ignore:The solve ended")
def test_a_kink_with_no_exact_rewrite_is_refused_where_it_holds():
    x, p, unit = cp.Symbol("x", 3), cp.Parameter("p", 3), cp.Parameter("unit", value=1.0)
    solver = cp.Problem(unit * (cp.least_squares(x - p) + cp.where(x[0] > 0, x[0], -2 * x[0]))).compile()
    for scale in (1e-8, 1e8):
        refuses(solver.solve(params={p: [0.5, 1, 1], unit: scale}), x, p, r"x\[0\] > 0")
    result = solver.solve(params={p: [3, 1, 1]})
    assert_allclose([result.sensitivity(x, p), result.covariance(x)], [EYE, EYE], atol=1e-6)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_batch_names_the_member_that_is_on_a_tie(target):
    x, p = cp.Symbol("x"), cp.Parameter("p")
    solver = cp.Problem((x - p) ** 2 / 2 + abs(x)).compile(target=target, method="admm")
    assert_allclose(
        solver.solve_batch(params={p: [3, -2, 0.5, 0, 1.00001]}).sensitivity(x, p), [1, 1, 0, 0, 1], atol=1e-5
    )
    with pytest.raises(cp.ModelError, match=r"member 2.*abs\(x\)"):
        solver.solve_batch(params={p: [3, 0.5, -1]}).sensitivity(x, p)


def test_a_fit_of_absolute_values_follows_two_points_and_has_no_curvature():
    line, t = cp.Symbol("line", 2), np.arange(7.0)
    y = cp.Parameter("y", value=2 + t + np.sin(5 * t))
    solver = cp.Problem(cp.Sum(abs(line[0] + line[1] * t - y))).compile()
    result = solver.solve()
    assert_allclose(result.sensitivity(line, y), differences(solver, line, y, y.value, h=1e-3), atol=1e-4)
    with pytest.raises(cp.ModelError, match=r"kink of abs.*no curvature"):
        result.covariance(line)
    with pytest.raises(cp.ModelError, match="kink of abs"):  # it passes through five, which would come apart
        solver.solve(params={y: 2 + t + [0, 0, 3, 0, -1, 0, 0]}).sensitivity(line, y)


def test_a_median_of_an_even_count_is_not_isolated():
    m, p = cp.Symbol("m"), cp.Parameter("p", value=[3, 0.5, -2, 7])
    with pytest.raises(cp.ModelError, match="kink of abs"):
        cp.Problem(cp.Sum(abs(m - p))).solve().sensitivity(m, p)


@pytest.mark.parametrize("seed", range(2))
def test_random_nests_match_differences_of_their_linear_programmes(seed):
    nest, h = Nest(seed), 1e-5
    result = cp.Problem(nest.cost, [nest.condition]).solve()
    slopes = [(nest.solution(step)[1] - nest.solution(-step)[1]) / (2 * h) for step in h * np.eye(2)]
    assert_allclose(result.sensitivity(nest.x, nest.shift), np.transpose(slopes), rtol=1e-4, atol=1e-5)


def test_a_lasso_by_its_penalty_and_its_error_bars():
    rng = np.random.default_rng(11)
    a = rng.normal(size=(25, 5))
    y, penalty, w = (
        a @ [1.5, 0, -2, 0, 0] + 0.05 * rng.normal(size=25),
        cp.Parameter("penalty", value=4.0),
        cp.Symbol("w", 5),
    )
    result = cp.Problem(cp.least_squares(a @ w - y) + penalty * cp.Sum(abs(w))).solve()
    expected = np.zeros((5, 5))
    expected[np.ix_([0, 2], [0, 2])] = np.linalg.inv(a[:, [0, 2]].T @ a[:, [0, 2]])
    assert_allclose(result.covariance(w), expected, rtol=1e-7, atol=0)
    assert_allclose(result.summary().covariance, expected, rtol=1e-7, atol=0)
    assert_allclose(result.sensitivity(w, penalty), -expected @ np.sign(result[w]), atol=1e-8)


def test_slacks_that_nothing_presses_on_are_no_freedom():
    x, p = cp.Symbol("x", 3), cp.Parameter("p", value=[1.0, 0, -2])
    limits = [cp.Sum(abs(x)) <= 100, cp.norm(x) <= 50, cp.maximum(x, abs(x - 1)).max() <= 20]
    result = cp.Problem(cp.least_squares(x - p) + 1, limits).solve(max_iter=100)
    assert_allclose([result.sensitivity(x, p), result.covariance(x)], [EYE, EYE], atol=1e-6)


def test_another_minimum_does_not_stand_in_for_the_one_that_was_found():
    x, p = cp.Symbol("x", 2), cp.Parameter("p", value=0.3)
    solver = cp.Problem((x[0] ** 2 - 1) ** 2 + p * x[0] + (x[1] - p) ** 2 + abs(x[1])).compile(method="admm")
    for start in (-1.0, 1.0):
        result = solver.solve([start, 1])
        assert result.x[0] * start > 0
        assert_allclose(result.sensitivity(x, p), [-1 / (12 * result.x[0] ** 2 - 4), 0], atol=1e-5)


def test_a_weight_that_turned_negative():
    x, p, w = (
        cp.Symbol("x", value=[1.0, 1, 1], upper=3.5),
        cp.Parameter("p", value=[3, 0.5, 1]),
        cp.Parameter("w", value=1.0),
    )
    solver = cp.Problem(cp.least_squares(x - p) + w * cp.Sum(abs(x))).compile(method="interior-point")
    result = solver.solve(params={w: -1})
    assert_allclose(result.sensitivity(x, w), [0, -1, -1], atol=1e-6)
    assert_allclose(result.covariance(x), EYE * [0, 1, 1], atol=1e-6)
    assert_allclose(result.multiplier(x), [0.5, 0, 0], atol=1e-6)
    again = solver.solve(params={w: -1}, warm_start=result)
    assert again.success and again.nit < result.nit
    assert_allclose(solver.solve(params={w: 0.7}, warm_start=again).x, [2.3, 0, 0.3], atol=1e-6)


def test_a_bound_bears_what_an_active_kink_passes_on():
    x = cp.Symbol("x", 2, upper=[1, np.inf])
    result = cp.Problem(cp.least_squares(x - [3, 1.5]) + abs(x[0] - x[1])).solve(method="interior-point")
    assert_allclose([result.x, result.multiplier(x)], [[1, 1], [2.5, 0]], atol=1e-5)


def test_what_only_looks_like_a_kink():
    """All are at zero or at a tie: squared, in a branch not taken, held, far inside a limit, or only kept in range."""
    x, p = cp.Symbol("x", 3, fixed=[0, 0, 1]), cp.Parameter("p", value=[0.0, 0, 0])
    r = x - p
    huber = cp.where(abs(r) < 1, r**2 / 2, abs(r) - 0.5)
    cost = cp.Sum(huber) + cp.norm(r) ** 2 / 2 + abs(x[2]) + cp.logsumexp([r[0], -r[0]])
    result = cp.Problem(cost, [x.max() <= 5]).solve(method="trust-region")
    np.testing.assert_allclose(result.sensitivity(x, p), np.diag([1, 1, 0]), atol=1e-9)
    np.testing.assert_allclose(result.covariance(x), np.diag([1 / 3, 1 / 2, 0]), atol=1e-9)


def near(x, p, term, **arguments):
    return cp.Problem(cp.least_squares(x - p) + cp.Sum(term)).solve(target="numpy", **arguments)


@pytest.mark.parametrize(
    ("term", "curvature"),
    [
        (lambda x: -9 * cp.cos(cp.norm(x)), 9),
        (lambda x: abs(x) + cp.log1p(cp.exp(-2 * abs(x))), 1),
        (lambda x: cp.maximum(x, 0) ** 2 + cp.minimum(x, 0) ** 2, 2),
    ],
    ids=["pendulum", "log cosh", "two hinges"],
)
def test_a_smooth_function_keeps_its_curvature_at_a_tie(term, curvature):
    x, p = cp.Symbol("x", 2), cp.Parameter("p", value=[0.0, 0])
    result = near(x, p, term(x), method="trust-region")
    for found in (result.sensitivity(x, p), result.covariance(x)):
        np.testing.assert_allclose(found, np.eye(2) / (1 + curvature), atol=1e-9)


def refuses(result, x, p, name):
    for question in (lambda: result.sensitivity(x, p), lambda: result.covariance(x)):
        with pytest.raises(cp.ModelError, match=rf"kink of {name}.*test_kinks\.py"):
            question()


PIECEWISE = {
    "interpolate": lambda x: cp.interpolate([5.0, 2, 3, 7], x),
    "x < 1": lambda x: (x - 1) * (0.9 - (x < 1)),
    "sign": lambda x: cp.sign(x - 1) * (x - 1),
    "maximum": lambda x: cp.sin(cp.maximum(x, 1)),
    "sqrt": lambda x: cp.sqrt((x - 1) @ (x - 1)),
}


@pytest.mark.filterwarnings("ignore:The solve ended")
@pytest.mark.parametrize("name", PIECEWISE)
def test_any_piecewise_operation_can_hold_a_solution(name):
    x, p = cp.Symbol("x", value=[1 + 1e-9]), cp.Parameter("p", value=[1.3])
    refuses(near(x, p, PIECEWISE[name](x), method="trust-region", max_iter=0), x, p, name)


@pytest.mark.filterwarnings("ignore:The solve ended")
@pytest.mark.parametrize("term", [lambda x: cp.maximum(x, 1) ** 2, lambda x: cp.norm(x - 1)])
def test_a_smooth_method_on_a_kink_that_has_a_rewrite(term):
    x, p = cp.Symbol("x", value=[1 + 1e-9]), cp.Parameter("p", value=[1.3])
    result = near(x, p, term(x), method="trust-region", max_iter=0)
    assert_allclose([result.sensitivity(x, p), result.covariance(x)], 0, atol=1e-6)


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_an_exact_fit_on_a_kink_has_two_sides(start):
    x, p = cp.Symbol("x", value=start), cp.Parameter("p", value=0.0)
    refuses(cp.Problem(cp.least_squares(cp.where(x > 0, x, 10 * x) - p)).solve(target="numpy"), x, p, "x > 0")


def test_a_kink_on_a_bound_has_one_side():
    x, p = cp.Symbol("x", value=[1.0, 1, 1], lower=0), cp.Parameter("p", value=[-3, 2, 0.5])
    result = near(x, p, abs(x), method="admm")
    for found in (result.sensitivity(x, p), result.covariance(x)):
        np.testing.assert_allclose(found, np.diag([0, 1, 0]), atol=1e-9)


@pytest.mark.parametrize("term", [lambda x: cp.maximum(x, 0), lambda x: cp.norm(x[:2]) + abs(cp.diff(x))[1]])
def test_the_slope_by_a_weight_of_zero_is_that_of_the_kink(term):
    x, weight, y = cp.Symbol("x", 3), cp.Parameter("weight", value=0.0), np.array([3.0, 4.0, -2.0])
    penalty = cp.Sum(term(x))
    solver = cp.Problem(cp.least_squares(x - y) + weight * penalty).compile(method="interior-point")
    expected = -cp.evaluate(penalty.grad(x), {x: y})
    assert_allclose(solver.solve().sensitivity(x, weight), expected, atol=1e-6)
    assert_allclose(solver.solve_batch(params={weight: [0, 0.1]}).sensitivity(x, weight)[0], expected, atol=1e-6)


def test_the_slope_by_the_weight_of_a_norm_holds_below_the_tolerance():
    w, weight = cp.Symbol("w", (2, 2)), cp.Parameter("weight", 2)
    cost = cp.least_squares(w - [[3, 4], [-2, 1]]) + cp.Sum(weight * cp.norm(w, axis=1))
    solver = cp.Problem(cost).compile(method="interior-point", target="numpy")
    for tiny in (1e-7, 1e-9, 1e-12):
        slopes = solver.solve(params={weight: [tiny, 1]}).sensitivity(w, weight)
        np.testing.assert_allclose(slopes[0, :, 0], [-0.6, -0.8], rtol=1e-5)
