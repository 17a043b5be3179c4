"""Faults that users hit in other optimizers: awkward points, and awkward structure."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caspar as cp


def test_values_and_derivatives_at_awkward_points(target):
    v, t, x = cp.Symbol("v", value=[3, -1]), cp.Symbol("t", value=0), cp.Symbol("x", value=-4)
    swap = cp.Symbol("swap", value=[0.5**0.5, 0.5**0.5, 0, 0])
    a, b = cp.Symbol("a", value=[-7, 7]), cp.Symbol("b", value=[3, -3])
    y = start = cp.Symbol("y", value=1)
    for _ in range(60):
        y = (cp.sin(y) + cp.cos(y)) / 2
    distance = cp.norm(v - (3, -1))
    angle = cp.Sum(cp.SO3.exp(cp.stack([0, 0, t])).log() ** 2)
    branch = cp.where(x > 1, cp.sqrt(x), (x + 1) / 2)

    def to_second_order(e, x):
        return [e, e.grad(x), e.hessian(x)]

    cases = [
        *zip(to_second_order(distance**2, v), [0, [0, 0], 2 * np.eye(2)]),
        (distance.grad(v), [0, 0]),
        *zip(to_second_order(angle, t), [0, 0, 2]),
        (abs(cp.SO3(swap).log()), [2.2214414691, 2.2214414691, 0]),
        *zip(to_second_order(branch, x), [-1.5, 0.5, 0]),
        (y, 0.7048120020012981),
        (a % b, [2, -2]),
    ]
    values = cp.function([v, t, x, swap, a, b, start], [e for e, _ in cases], target=target)()
    for k, (value, (_, expected)) in enumerate(zip(values, cases)):
        assert_allclose(value, expected, atol=1e-10, err_msg=f"case {k}")
    assert len(str(y)) < 20_000


@pytest.mark.parametrize(
    ("misuse", "replacement"),
    [
        (lambda x: 1 if x > 0 else 0, "caspar.where"),
        (lambda x: max(x, 0), "caspar.maximum"),
        (math.sin, "caspar.sin"),
        (lambda x: 2 <= x <= 5, r"\(a <= x\) & \(x <= b\)"),
    ],
)
def test_python_cannot_decide_on_a_symbol(misuse, replacement):
    with pytest.raises(cp.SymbolicValueError, match=replacement):
        misuse(cp.Symbol("x"))


def solve(objective, target, linear_solver="auto", **arguments):
    return cp.Problem(objective).solve(target=target, options={"linear_solver": linear_solver}, **arguments)


def each_way(test):
    """Each linear solver in the interpreter, and the default on each target that compiles."""
    ways = [("numpy", "qr"), ("numpy", "cholesky"), ("numpy", "pcg"), ("cpu", "auto")]
    ways += [pytest.param("cuda", name, marks=pytest.mark.cuda) for name in ("auto", "pcg")]
    return pytest.mark.parametrize(("target", "linear_solver"), ways)(test)


@each_way
def test_a_free_gauge(target, linear_solver):
    a, b, c = map(cp.Symbol, "abc")
    result = solve((b - a - 1) ** 2 + (c - b - 2) ** 2 + (c - a - 3.3) ** 2, target, linear_solver)
    assert result.success
    assert_allclose([result[b - a], result[c - b], result.cost], [1.1, 2.1, 0.03], rtol=1e-6)
    assert np.abs(result.x).max() < 10


@each_way
def test_a_row_that_reads_one_unknown_twice(target, linear_solver):
    x, i, j = cp.Symbol("x", value=np.ones(3)), np.array([0, 1, 2, 1]), np.array([0, 1, 2, 2])
    steps = []
    result = solve(cp.least_squares(x[i] * x[j] - 4), target, linear_solver, callback=steps.append)
    assert result.success
    assert_allclose(result.x, 2)
    assert steps[0][x][0] == pytest.approx(1 + 6 / 4, rel=0.05)  # the gradient is -6, and JᵀJ is 4


@each_way
def test_an_empty_term_and_an_unused_unknown(target, linear_solver):
    x, y, none = cp.Symbol("x"), cp.Symbol("y"), np.zeros(0)
    problem = cp.Problem((x - 1) ** 2 + cp.Sum((x * none - none) ** 2), variables=[x, y])
    result = problem.solve([0, 7], target=target, options={"linear_solver": linear_solver})
    assert result.success
    assert_allclose(result.x, [1, 7])


@pytest.mark.parametrize("linear_solver", ["qr", "cholesky", "pcg"])
@pytest.mark.parametrize(
    "objective",
    [
        lambda x: cp.least_squares(x[np.zeros(0, int)]) + 2,
        lambda x: 0 * cp.Sum(x**2) + 2,
        lambda x: cp.Sum((x - x + 1) ** 2),
        lambda x: cp.Sum(cp.floor(x / 10 + 1) ** 2),
    ],
)
def test_nothing_to_improve(objective, linear_solver):
    result = solve(objective(cp.Symbol("x", value=[3, 4])), "numpy", linear_solver)
    assert (result.x.tolist(), result.cost, result.nit) == ([3, 4], 2, 0)


def test_an_index_out_of_range_is_named():
    x, index = cp.Symbol("x", 3), np.array([0, 1, 3, 2])
    with pytest.raises(cp.ModelError, match=r"row 2 of the array 'index'.*'x'"):
        x[index]
    with pytest.raises(cp.ModelError, match=r"row 2 of 'index'.*'x'"):
        solve(cp.least_squares(x[cp.Parameter("index", value=index)]), "numpy")


@each_way
def test_nan_in_the_data_is_named(target, linear_solver):
    x, heights = cp.Symbol("x"), np.arange(50.0)
    heights[17] = np.nan
    result = solve(cp.least_squares(x - heights, cp.Tukey(1.0)), target, linear_solver)
    assert (result.status, result.x.tolist()) == ("not_finite", [0])
    assert "'heights'" in result.message and "row 17" in result.message


def test_float32_says_when_it_cannot_resolve_a_model():
    seen = 6400000 + 0.1 * np.random.default_rng(0).normal(size=(50, 2))
    points, centre = cp.Symbol("points", value=seen + 0.05), cp.Symbol("centre", 2, value=6400000.3)
    cost = cp.least_squares(cp.norm(points - centre, axis=1) - 0.1) + cp.least_squares(points - seen)
    exact, rounded = (solve(cost, "numpy", dtype=dtype) for dtype in ("float64", "float32"))
    assert exact.success
    assert rounded.cost == pytest.approx(exact.cost, rel=1e-4) if rounded.success else "float64" in rounded.message


@each_way
def test_float32_far_from_the_origin(target, linear_solver):
    x, data = cp.Symbol("x"), np.array([6400000.10, 6400000.20, 6400000.06])
    result = solve(cp.least_squares(x - data), target, linear_solver, dtype="float32")
    assert result.success
    assert result[x] == pytest.approx(6400000.12, abs=1e-6)
    assert result.cost == pytest.approx(0.0052, rel=1e-6)
