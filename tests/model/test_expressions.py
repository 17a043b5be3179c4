"""Shapes, indexing, reductions, vmap and NumPy's functions, against NumPy itself."""

import cProfile
import math

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from array_programs import random_program
from formulas import NUMPY, formulas, recipe

import caspar as cp


def check(e, expected, values=None):
    expected, got = np.asarray(expected), cp.evaluate(e, values)
    assert got.shape == expected.shape
    assert all(n in (None, m) for n, m in zip(e.shape, expected.shape, strict=True))
    np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-11)


def symbol(*shape, seed=0):
    return cp.Symbol("x", value=np.random.default_rng(seed).normal(size=shape))


@pytest.mark.parametrize("seed", range(150))
def test_random_programs(seed):
    start, program = random_program(seed)
    e = program(cp.Symbol("x", value=start))
    check(e, program(start))
    assert str(e)


@pytest.mark.parametrize("seed", range(1000, 1030))
def test_random_programs_inside_vmap(seed):
    start, program = random_program(seed, 3)
    rows = np.stack([start, 0.3 - start, start**2])
    p = cp.Parameter("p", (None, *start.shape))
    check(cp.vmap(program)(p), [program(row) for row in rows], {p: rows})


@pytest.mark.parametrize("seed", range(10))
def test_elementwise_formulas(seed):
    _, values, expressions = formulas(seed)
    for e, expected in zip(expressions, recipe(seed)(NUMPY, list(values.values()))):
        check(e, expected, values)


A = np.random.default_rng(1).normal(size=(3, 3))
CALLS = """
A * x; A @ x; x @ A; A[0] - x; A / x; 2.0 ** x; np.float64(2) * x; A // x; A % x; np.power(abs(x), A)
A < x; A <= x; A > x; A >= x; A == x; A != x; (A > 0) & (x > 0); (A > 0) | (x > 0); np.logical_not(x > 0)
np.stack([x[0] > 0, x[1] < 0]); np.where(A > 0, x > 0, x < 1)
np.arctan2(A, x); np.hypot(x, 2); np.logaddexp(x, A); np.minimum(A, x); np.square(x); np.reciprocal(x); np.exp2(x)
np.log2(x * x); np.sqrt(abs(x)); np.arcsinh(x); np.rint(x); np.round(x, 1); np.radians(x); np.degrees(x); np.sign(x)
scipy.special.erf(x); scipy.special.expit(x); np.clip(x, -0.2, 0.4); np.clip(x, None, A); np.where(x > 0, x, A)
np.sum(x, 0); np.mean(x, axis=1, keepdims=True); np.max(x); np.amin(x, -1); np.prod(x, 0); x.prod(); np.var(x, 0)
np.std(x, ddof=1); np.cumsum(x); np.cumprod(x, 1); np.add.reduce(x); np.maximum.reduce(x, axis=1); np.diff(x, 2, 0)
np.stack([x, A], -1); np.concatenate([A, x], axis=None); np.hstack([x, A]); np.hstack([x[0], 1.0, x[1, 1]])
np.vstack([x[0], A]); np.column_stack([x[0], A, x]); np.transpose(x); np.reshape(x, -1); np.ravel(x); np.flip(x, 1)
np.swapaxes(x[None], 0, 2); np.squeeze(x[:1, None]); np.expand_dims(x, (0, 2)); np.broadcast_to(x[0], (2, 3))
np.atleast_2d(x[0]); np.take(x, [2, 0], axis=1); np.take(x, 4); np.roll(x, 1, 0); np.tile(x[0], 2); np.repeat(x, 2, 1)
np.inner(x, A); np.inner(A[0], x[1]); np.append(x, 1)
np.diagonal(x, 1); np.zeros_like(x); np.ones_like(x); np.dot(A, x); x.dot(A[0]); np.dot(x, np.stack([A, A]))
np.cross(x, A[0]); np.outer(x[0], A); np.diag(x); np.diag(x[0]); np.trace(x); np.trace(np.stack([x, A], -1))
np.linalg.norm(x); np.linalg.norm(x, axis=1); np.linalg.norm(x[0], 1); np.linalg.norm(x, np.inf, 0)
np.linalg.det(x); np.linalg.inv(x); np.linalg.solve(A, x[0]); np.linalg.cholesky(x @ x.T + np.eye(3))
"""


@pytest.mark.parametrize("call", CALLS.strip().replace("\n", "; ").split("; "))
def test_numpy_functions(call):
    x = symbol(3, 3)
    e, expected = (eval(call, {"np": np, "scipy": scipy, "A": A, "x": operand}) for operand in (x, x.value))
    check(e, expected)
    assert cp.evaluate(e).dtype == expected.dtype


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_matrix, scipy.sparse.dia_array])
def test_sparse_products(kind):
    dense, x = np.triu(np.arange(12.0).reshape(3, 4)), symbol(4, 3)
    for a in (kind(dense), kind(0 * dense)):
        check(a @ x, a @ x.value)
        check(a @ x[:, 0], a @ x.value[:, 0])
        check(x @ a, x.value @ a)
        check(x[0] @ a, x.value[0] @ a)


def test_numpy_calls_that_cannot_work_say_what_to_do():
    x, a = symbol(3), np.zeros(3)
    with pytest.raises(cp.SymbolicValueError, match=r"a = a \+ e"):
        a += x
    for call, words in [
        (lambda: np.sort(x), r"sort does not work.*caspar\.evaluate"),
        (lambda: np.fft.fft(x), r"fft\.fft"),
        (lambda: np.add.accumulate(x), r"add\.accumulate"),
        (lambda: scipy.special.struve(0, x), "struve.*CustomKernel"),
        (lambda: np.sum(x, where=a > 0), "sum .*where"),
        (lambda: np.sin(x, where=a > 0), "sin .*where"),
        (lambda: np.linalg.norm(symbol(2, 2), 2), "ord=2"),
    ]:
        with pytest.raises(cp.SymbolicValueError, match=words):
            call()


def test_python_cannot_ask_for_a_value():
    x = cp.Symbol("x")
    for call, replacement in [
        (lambda: 1 if x > 0 else 0, r"caspar\.where"),
        (lambda: max(x, 0), r"caspar\.maximum"),
        (lambda: math.sin(x), r"caspar\.sin"),
        (lambda: 2 <= x <= 5, r"\(a <= x\) & \(x <= b\)"),
        (lambda: np.array([x, x], float), r"caspar\.stack"),
    ]:
        with pytest.raises(cp.SymbolicValueError, match=replacement):
            call()


MISTAKES = {
    "x[4]": "out of range for axis 0 of 'x'",
    "x[0, 0, 0]": "Too many indices",
    "x[[0, 9]]": "Index 9 in row 1",
    "x[1.5]": "integers",
    "x['a']": "integers",
    "x[:1.5]": "integers",
    "x[::0]": "zero",
    "x[np.ones(3, bool)]": "mask of length 3",
    "x[x > 0]": "where",
    "x[(x > 0)[:, 0]]": "where",
    "x[[0, 1], [0, 1, 2]]": "broadcast",
    "x[[[0], [1, 2]]]": "regular",
    "x + np.ones(4)": r"\(4, 3\) and \(4,\)",
    "x <= 1j": "no order",
    "x + None": "real",
    "x @ x": "matrix product",
    "x * scipy.sparse.eye(3)": "toarray",
    "x.reshape(5, -1)": "Cannot reshape",
    "x.reshape(1.5, 8)": "whole",
    "x.sum(2)": "axis=2",
    "x.sum(0.5)": "axis=0.5",
    "x[:0].max()": "empty",
    "cp.diff(x, -1)": "negative",
    "cp.stack([x, x[0]])": "one shape",
    "cp.concatenate([x, x.T])": "Cannot join",
    "cp.vmap(lambda a, b: a)(x, x.T)": "argument 0 has 4, argument 1 has 3",
    "cp.vmap(lambda a, b: a)(x, 2.0)": "None in in_axes",
    "x.grad(2 * x)": "differentiate",
    "x.grad(np.ones(3))": "differentiate",
    "cp.evaluate(x, {x: [1, 2]})": "has shape",
    "cp.evaluate(x[cp.Parameter('k', value=[0, 7])])": "Index 7 in row 1 of 'k'",
    "cp.evaluate(x[cp.Parameter('k', value=0.5)])": "whole number",
    "cp.evaluate(x + cp.Parameter('p', (None, 3), value=np.ones((5, 3))))": "'p' has 5 rows",
    "cp.evaluate(cp.vmap(np.add)(x, cp.Parameter('p', (None,), value=[1, 2])))": "'p' has 2 rows",
    "cp.evaluate(scipy.sparse.eye(2) @ cp.Parameter('p', (None,), value=[1, 2, 3]))": "'p' has 3 rows",
    "cp.evaluate(cp.Parameter('p', (None,), value=[1, 2, 3]).reshape(-1, 2))": "'p' has 3 rows",
    "cp.evaluate(cp.stack([x[0], cp.Parameter('p', (None,), value=[1, 2])]))": "'p' has 2 rows",
    "cp.evaluate(cp.Parameter('p'))": "'p' has no value",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_explained(mistake):
    with pytest.raises(cp.ModelError, match=MISTAKES[mistake]) as error:
        eval(mistake, {"np": np, "scipy": scipy, "cp": cp, "x": symbol(4, 3)})
    assert error.value.file == "<string>"


@pytest.mark.parametrize("rows", [0, 1, 2, 7])
def test_row_counts_set_at_run_time(rows):
    p, value = cp.Parameter("p", (None, 2)), np.random.default_rng(0).normal(size=(rows, 2))
    ends = [None, 1, -2, 9]
    functions = [lambda a, k=slice(i, j, step): a[k] for i in ends for j in ends for step in (1, 2, -1)] + [
        lambda a: a.T @ a,
        lambda a: a.ravel(),
        lambda a: a.T.ravel()[1:],
        lambda a: a.reshape(-1, 1, 2),
        lambda a: a.ravel().reshape(-1, 2),
        lambda a: a.reshape(2, -1),
        lambda a: a.reshape(rows, 2),
        lambda a: np.stack([a, np.ones((rows, 2))]),
        lambda a: a.cumsum(0),
        lambda a: np.prod(a, 0),
        lambda a: np.diff(a, axis=0),
        lambda a: np.concatenate([a, np.ones((1, 2)), a]),
        lambda a: np.concatenate([a, np.ones((1, 2)), a])[::-1],
        lambda a: np.concatenate([a, a], 1).sum(1),
    ]
    functions += [lambda a: a - a.mean(0), lambda a: a.max(0), lambda a: a[-1], lambda a: a[[0, -1], 1]] * (rows > 0)
    for f in functions:
        check(f(p), f(value), {p: value})


def test_parameters_as_indices():
    x, k, rows = symbol(6, 3), cp.Parameter("k", value=-2), cp.Parameter("rows", (None,), value=[5, 0, -1, 5])
    v, index = x.value, [5, 0, -1, 5]
    check(x[k], v[-2])
    check(x[k], v[1], {"k": 1})
    check(x[1:, k + 1], v[1:, -1])
    check(x[rows, k], v[index, -2])
    check(x[rows[:, None], [0, 2]], v[np.array(index)[:, None], [0, 2]])
    check(x[k + np.arange(3)], v[[-2, -1, 0]])
    check(x[rows], v[:0], {rows: []})
    check(cp.segment_sum(x[:4, 0], rows, 6), np.bincount(np.array(index) % 6, v[:4, 0]))


def test_vmap():
    x, y = symbol(5, 3), symbol(40, 3, seed=1)
    a, b = x.value, y.value
    distances = cp.vmap(lambda p: cp.vmap(lambda q: cp.norm(p - q))(y))(x)
    check(distances, np.linalg.norm(a[:, None] - b, axis=2))
    check(cp.vmap(lambda p: cp.vmap(lambda q: p @ q)(y).max())(x), (a @ b.T).max(1))
    check(cp.vmap(cp.vmap(lambda s: s * x[0, 0]))(x), a * a[0, 0])
    check(cp.vmap(lambda p, m: m @ p, (0, None))(x, y), a @ b.T)
    check(cp.vmap(lambda column: column.sum(), 1)(y), b.sum(0))
    check(cp.vmap(lambda p: 2.0)(x), np.full(5, 2.0))
    check(cp.vmap(lambda i: y[i + 1] - y[2 * i, i % 3])(np.arange(9)), [b[i + 1] - b[2 * i, i % 3] for i in range(9)])
    check(cp.vmap(lambda p, i: p[i])(x, [0, 2, 1, -1, 0]), a[range(5), [0, 2, 1, -1, 0]])
    check(cp.vmap(lambda p: p.sum())(x[:0]), np.zeros(0))
    first, (second, third) = cp.vmap(lambda p: (p[0], ([p[1], 1], p * p)))(x)
    check(first, a[:, 0])
    check(second, np.column_stack([a[:, 1], np.ones(5)]))
    check(third, a * a)


def test_constants_are_copied():
    x, a, index = symbol(3), np.ones(3), np.array([0, 1])
    e = (a * x)[index]
    a[:], index[:] = 5, 2
    check(e, x.value[:2])


def test_remainders_of_run_time_values():
    x = cp.Symbol("x", value=[-7, 7])
    check(x % cp.Parameter("p", value=[3, -3]), [2, -2])


def test_python_loops_take_linear_work():
    def calls(n):
        x, profile = symbol(n + 1), cProfile.Profile()
        with profile:
            terms = [(x[i + 1] - x[i]) ** 2 for i in range(n)]
            stacked, steps = cp.stack(terms), np.diff(x.value)
            check(sum(terms).grad(x), 2 * (np.r_[0, steps] - np.r_[steps, 0]))
            check(sum(stacked[i : i + 2][0] for i in range(n)), steps @ steps)
            check(stacked[::-1], steps[::-1] ** 2)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1000) < 6 * calls(200)
