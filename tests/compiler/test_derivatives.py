"""Derivatives, against SymPy, finite differences and known values."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import sympy
from array_programs import random_program
from formulas import NUMPY, OPERATIONS, SMOOTH, formulas, recipe

import caspar as cp

SYMPY = SimpleNamespace(
    **vars(sympy),
    hypot=lambda a, b: sympy.sqrt(a**2 + b**2),
    expm1=lambda a: sympy.exp(a) - 1,
    log1p=lambda a: sympy.log(1 + a),
    log10=lambda a: sympy.log(a, 10),
)


def close(e, expected, values=None, tolerance=1e-10):
    got = cp.evaluate(e, values)
    assert got.shape == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * np.max(np.abs(expected), initial=1))


def differences(f, x, h=1e-6):
    """Central differences, of shape f(x).shape + x.shape."""
    x = np.asarray(x, float)
    columns = [(f(x + step) - f(x - step)) / (2 * h) for step in h * np.eye(x.size).reshape(-1, *x.shape)]
    return np.stack(columns, -1).reshape(np.shape(columns[0]) + x.shape)


def along(e, x, direction, h=1e-6):
    return (cp.evaluate(e, {x: x.value + h * direction}) - cp.evaluate(e, {x: x.value - h * direction})) / (2 * h)


def against_sympy(f, point):
    x, symbols = cp.Symbol("x", value=point), sympy.symbols(f"x:{len(point)}")
    e, exact = f(cp, list(x)), f(SYMPY, list(symbols))
    gradient = [exact.diff(s) for s in symbols]
    hessian = [[g.diff(s) for s in symbols] for g in gradient]
    at = {s: sympy.Float(v, 30) for s, v in zip(symbols, point)}
    close(e.grad(x), [float(g.xreplace(at)) for g in gradient])
    close(e.hessian(x), [[float(h.xreplace(at)) for h in row] for row in hessian])


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_operations(name):
    against_sympy(lambda m, x: SMOOTH[name](m, *x), [0.7, -1.3])


@pytest.mark.parametrize("seed", range(11))
def test_random_formulas_against_sympy(seed):
    against_sympy(lambda m, x: recipe(seed, 1, 3, SMOOTH)(m, x)[0], np.random.default_rng(seed).uniform(-2, 2, 2))


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_over_rows(name):
    x = cp.Symbol("x", value=np.random.default_rng(0).uniform(-2, 2, (2, 35)))
    e, direction = OPERATIONS[name](cp, x[0], x[1]), np.random.default_rng(1).normal(size=x.shape)
    close(e.jacobian(x), differences(lambda v: OPERATIONS[name](NUMPY, *v), x.value), tolerance=1e-7)
    close((e.sum().hessian(x) * direction).sum((2, 3)), along(e.sum().grad(x), x, direction), tolerance=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_random_formulas_with_broadcasting(seed):
    (x, y, z), values, expressions = formulas(seed)
    for k, e in enumerate(expressions):
        expected = differences(lambda v, k=k: recipe(seed)(NUMPY, [values[x], v, values[z]])[k], values[y])
        close(e.jacobian(y), expected, values, 1e-6)


@pytest.mark.parametrize("seed", range(60))
def test_random_array_programs(seed):
    start, program = random_program(seed, 4)
    x, direction = cp.Symbol("x", value=start), np.random.default_rng(seed).normal(size=start.shape)
    close(program(x).jacobian(x), differences(program, start), tolerance=1e-6)
    cost = cp.sin(0.1 * program(x)).sum()
    close(cost.grad(x), differences(lambda v: np.sin(0.1 * program(v)).sum(), start), tolerance=1e-6)
    close(cost.hessian(x).reshape(*x.shape, -1) @ direction.ravel(), along(cost.grad(x), x, direction), tolerance=1e-6)


BAND = scipy.sparse.diags_array([1.0, -2.0], offsets=[0, 3], shape=(40, 40))
THROUGH_STAGES = {
    "norm": cp.norm,
    "logsumexp": cp.logsumexp,
    "softmax": lambda x: cp.softmax(x)[3],
    "max": lambda x: (x**2).max() * x.min(),
    "product": lambda x: cp.Product(1 + 0.3 * x),
    "product_with_a_zero": lambda x: cp.Product(cp.concatenate([x[:1] - x.value[0], 1 + 0.3 * x[1:]])),
    "cumsum": lambda x: cp.sin(cp.sin(x).cumsum()).mean(),
    "segment_sum": lambda x: (cp.segment_sum(x**2, np.arange(40) % 3, 4) ** 2).sum(),
    "sparse": lambda x: x @ cp.sin(BAND @ x),
    "sum_in_rows": lambda x: cp.vmap(lambda s: cp.sin(cp.Sum(cp.cos(s * x))))(x[:3]).sum(),
    "robust": lambda x: cp.least_squares(x.reshape(-1, 2) - x.mean(), cp.Huber(1.0)),
}


@pytest.mark.parametrize("name", THROUGH_STAGES)
def test_three_orders_through_stages(name):
    rng = np.random.default_rng(0)
    x = cp.Symbol("x", value=rng.normal(size=40))
    e = THROUGH_STAGES[name](x)
    for _ in range(3):
        direction = rng.normal(size=40)
        e, expected = e.grad(x) @ direction, along(e, x, direction)
        close(e, expected, tolerance=1e-6)


@pytest.mark.parametrize("key", [1, slice(1, None, 2), (slice(None), 0), ([3, 0], [1, 1]), np.arange(40) % 3 == 0])
def test_by_part_of_a_symbol(key):
    x = cp.Symbol("x", value=np.random.default_rng(0).normal(size=(40, 2)))
    e, part = cp.sin(x[1:, 0] * x[:-1, 1]).sum() + x.mean() ** 2, np.arange(80).reshape(40, 2)[key]
    close(e.grad(x[key]), cp.evaluate(e.grad(x))[key])
    close(e.hessian(x[key]), cp.evaluate(e.hessian(x)).reshape(80, 80)[part][..., part])


def test_by_lists_parameters_and_subexpressions():
    x, y, p = cp.Symbol("x", value=2), cp.Symbol("y", value=3), cp.Parameter("p", value=[5, 7])
    inner = cp.sin(p)
    close((x**2 * y).hessian([x, y]), [[6, 4], [4, 0]])
    close((x**2 * y).grad(x).grad(y), 4)
    close((x * p @ p).grad(p[1]), 28)
    close((inner @ inner).grad(inner), 2 * np.sin([5, 7]))
    close((inner @ inner).grad(inner[0]), 2 * np.sin(5))
    close(x.grad(y), 0)
    many = [cp.Symbol(f"s{k}", value=k) for k in range(500)]
    close(sum(s**2 for s in many).grad(many), 2 * np.arange(500))
    close((x * p @ p).grad(cp.concatenate([p[::-1], [x]])), [28, 20, 74])
    close(p[:0].jacobian(p), np.zeros((0, 2)))
    close(x.grad(p[:0]), np.zeros(0))


@pytest.mark.parametrize("width", [3, 40])
def test_inside_vmap(width):
    rng = np.random.default_rng(0)
    x, w = cp.Symbol("x", value=rng.normal(size=(5, width))), cp.Symbol("w", value=rng.normal(size=width))
    a, s = x.value, (x.value @ w.value)[:, None]
    close(cp.vmap(lambda r: cp.sin(r @ w).grad(r))(x), np.cos(s) * w.value)
    close(cp.vmap(lambda r: cp.sin(r @ w).grad(r[1:]))(x), np.cos(s) * w.value[1:])
    close(cp.vmap(lambda r: cp.sin(r @ w).grad(w))(x), np.cos(s) * a)
    close(cp.vmap(lambda r: cp.sin(r @ w).hessian(w))(x), -np.sin(s)[..., None] * a[:, None] * a[..., None])
    close(cp.vmap(lambda r: w.sum().grad(r))(x), 0 * a)
    close(cp.vmap(lambda r: ((r @ r) ** 2).grad(r))(x).sum(1), 4 * (a * a).sum(1) * a.sum(1))
    close(cp.vmap(lambda r: cp.Sum(r**3).grad(r))(x).sum().grad(x), 6 * a)


def test_points_of_a_manifold_have_tangent_derivatives():
    def turn(x, d):
        return [x[0] * cp.cos(d[0]) - x[1] * cp.sin(d[0]), x[0] * cp.sin(d[0]) + x[1] * cp.cos(d[0])]

    t = np.array([0.3, 1.0, 2.0])
    x = cp.Symbol("x", value=np.column_stack([np.cos(t), np.sin(t)]), manifold=cp.Manifold(2, 1, turn))
    e = x[:, 1].sum()
    close(e.grad(x), np.cos(t)[:, None])
    close(e.grad(x[1]), [np.cos(1)])
    close(e.grad(x[[2, 0]]), np.cos(t)[[2, 0], None])
    close(e.hessian(x[1]), [[-np.sin(1)]])
    close(cp.vmap(lambda point: point[1].grad(point))(x), np.cos(t)[:, None])


def test_limits_at_awkward_points():
    v, x = cp.Symbol("v", value=[3, -1]), cp.Symbol("x", value=-4)
    distance = cp.norm(v - (3, -1))
    close(distance.grad(v), [0, 0])
    close((distance**2).grad(v), [0, 0])
    close((distance**2).hessian(v), 2 * np.eye(2))
    e = cp.where(x > 1, cp.sqrt(x), (x + 1) / 2)
    close([e, e.grad(x), e.hessian(x)], [-1.5, 0.5, 0])
    close((v[0] ** v[1]).grad(v), [0, 0], {v: [0, 2]})
    close((v[0] ** v[1]).grad(v)[0], 0, {v: [0, 0]})
    close((v[0] ** v[1]).hessian(v), [[0, 0.5], [0.5, np.log(2) ** 2]], {v: [2, 0]})


def test_a_branch_not_taken_adds_no_nan_through_a_stage():
    x = cp.Symbol("x", value=-np.ones(40))
    e = cp.where(x[0] > 0, cp.sqrt(x).sum() ** 2, x @ x)
    close(e.grad(x), 2 * x.value)
    close(e.hessian(x), 2 * np.eye(40))


def test_a_deep_formula():
    y = x = cp.Symbol("x", value=1)
    for _ in range(100_000):
        y = cp.sin(y)
    start = time.process_time()
    np.testing.assert_allclose(cp.evaluate([y, y.grad(x)]), [0.00547696985405864, 1.25501359861726e-7], rtol=1e-10)
    assert time.process_time() - start < 60


def test_a_formula_that_is_exponentially_large_as_a_tree():
    y = x = cp.Symbol("x", value=1)
    for _ in range(60):
        y = (cp.sin(y) + cp.cos(y)) / 2
    close([y, y.grad(x), y.hessian(x)], [0.7048120020012981, 0, 0])
