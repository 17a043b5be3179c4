"""`function` gives NumPy's values on every target. Each function holds many expressions, since compiling is slow."""

import numpy as np
import pytest
import scipy.sparse
from array_programs import random_program
from formulas import NUMPY, formulas, recipe
from numpy.testing import assert_allclose, assert_array_equal

import caspar as cp
from caspar.backends.cpu import toolchain

#: Around the lanes of a SIMD register, a warp and a block.
ROW_COUNTS = [0, 1, 3, 4, 5, 7, 8, 9, 31, 32, 33, 63, 64, 65, 127, 129, 1000, 5]


def assert_all_close(actual, expected, tol=1e-11):
    for k, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert np.shape(a) == np.shape(b), f"output {k}"
        assert_allclose(a, b, rtol=tol, atol=tol, err_msg=f"output {k}")


def check_formulas(seeds, target):
    inputs, values, outputs, expected = [], {}, [], []
    for seed in seeds:
        symbols, own, expressions = formulas(seed)
        inputs, values = inputs + symbols, values | own
        gradient = cp.Sum(expressions[seed % 4]).grad(symbols[seed % 3])
        outputs += [*expressions, gradient]
        expected += [*recipe(seed)(NUMPY, list(own.values())), cp.evaluate(gradient, own)]
    assert_all_close(cp.function(inputs, outputs, target=target)(*values.values()), expected)


def check_array_programs(seeds, target):
    inputs, starts, outputs, expected = [], [], [], []
    for seed in seeds:
        start, program = random_program(seed)
        x = cp.Symbol(f"x{seed}", start.shape)
        gradient = cp.Sum(cp.sin(program(x))).grad(x)
        inputs, starts = [*inputs, x], [*starts, start]
        outputs += [program(x), gradient]
        expected += [program(start), cp.evaluate(gradient, {x: start})]
    assert_all_close(cp.function(inputs, outputs, target=target)(*starts), expected, 1e-9)


def test_random_formulas(target):
    check_formulas([0, 2, 3, 4], target)


def test_random_array_programs(target):
    check_array_programs(range(8), target)


def test_many_array_programs_in_the_interpreter():
    check_array_programs(range(8, 60), "numpy")


@pytest.mark.parametrize("lanes", [4, 8])
def test_each_simd_width(lanes, monkeypatch):
    monkeypatch.setattr(toolchain, "simd_lanes", lambda: lanes)
    check_formulas([7], "cpu")
    check_array_programs(range(60, 64), "cpu")


def test_jacobians_and_hessians(target):
    def model(m, x):
        return m.sin(x.cumsum()) * x[::-1] / (1 + (x**2).sum())

    x, at, h = cp.Symbol("x", 40), np.linspace(-1, 2, 40), 1e-30
    e = model(cp, x)
    jacobian, hessian = cp.function([x], [e.jacobian(x), cp.Sum(e**2).hessian(x)], target=target)(at)

    def by_complex_step(at):
        return np.array([model(np, at + 1j * h * unit).imag / h for unit in np.eye(40)]).T

    def gradient(at):
        return 2 * model(np, at) @ by_complex_step(at)

    assert_allclose(jacobian, by_complex_step(at), atol=1e-14)
    assert_allclose(hessian, [(gradient(at + d) - gradient(at - d)) / 2e-5 for d in 1e-5 * np.eye(40)], atol=1e-8)


UNARY = (  # noqa: SIM905
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp expm1 log log10 log1p sqrt erf abs sign floor "
    "ceil round"
).split()


def elementwise(m, a, b):
    return {
        **{name: getattr(m, name)(a) for name in UNARY},
        **{name: getattr(m, name)(a, b) for name in ("atan2", "hypot", "minimum", "maximum")},
        **{"+": a + b, "-": a - b, "*": a * b, "/": a / b, "%": a % b, "//": a // b, "**": a**b, "1/": 1 / a},
        **{"<": a < b, "<=": a <= b, "==": a == b, ">": a > b, ">=": a >= b, "!=": a != b, "not <": ~(a < b)},
        "count": 1.0 * (a < b) + 2.0 * (a > 0),
        "clip": m.clip(a, -1, 2),
        "where": m.where(a > b, a, b),
        "cube": a**3,
        "inverse square": a**-2,
        "logaddexp": np.logaddexp(a, b),
    }


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_awkward_values(target, dtype):
    large = 2.0 ** (1000 if dtype == "float64" else 100)
    special = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -3, 7, -7, large, -large, 1 / large]
    at = [x.ravel().astype(dtype) for x in np.meshgrid(*[[*special, np.inf, -np.inf, np.nan]] * 2)]
    a, b = cp.Symbol("a", len(at[0])), cp.Symbol("b", len(at[0]))
    with np.errstate(all="ignore"):
        expected = elementwise(NUMPY, *at)
    actual = cp.function([a, b], list(elementwise(cp, a, b).values()), target=target, dtype=dtype)(*at)
    for (name, wanted), got in zip(expected.items(), actual):
        assert (got.dtype == bool) == (wanted.dtype == bool), name
        assert_allclose(got, wanted, rtol=8 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny, err_msg=name)


def test_reductions_keep_nan_and_infinity(target):
    x = cp.Symbol("x", (70, 40))

    def reductions(x):
        return [x.max(), x.min(), x.sum(), x.max(axis=0), x.min(axis=1), x.sum(axis=1), x.cumsum(axis=0)]

    f = cp.function([x], reductions(x), target=target)
    for special in (np.nan, np.inf, -np.inf):
        for place in ((0, 0), (33, 17), (69, 39)):
            at = np.random.default_rng(0).normal(size=x.shape)
            at[place] = special
            assert_all_close(f(at), reductions(at))


def test_float32_has_float32_error_and_float64_sums(target):
    x, at = cp.Symbol("x", 600_000), np.random.default_rng(0).uniform(1, 2, 600_000)
    rows, total = cp.function([x], [cp.exp(x) * cp.sin(x) / x, x.sum()], target=target, dtype=np.float32)(at)
    assert rows.dtype == np.float32
    assert_allclose(rows, np.exp(at) * np.sin(at) / at, rtol=1e-6)
    assert_allclose(total, at.sum(), rtol=1e-7)


def test_any_row_count(target):
    x, w, index = cp.Parameter("x", (None, 3)), cp.Parameter("w", (None,)), cp.Parameter("index", (None,))
    table = cp.Symbol("table", (6, 3), value=np.arange(18.0).reshape(6, 3))

    def shared(x, w):
        return [x.sum(), x.sum(axis=0), x.sum(axis=1), w.cumsum(), x.T @ x, w @ x, x * w[:, None], np.diff(w), x[::-1]]

    picked = table[index]
    outputs = [*shared(x, w), picked, cp.segment_sum(x, index, 6), cp.Sum(picked * x).grad(table), x[::2]]
    f = cp.function([x, w, index], [*outputs, cp.concatenate([w, x[:, 0]])], target=target)
    rng = np.random.default_rng(0)
    for n in ROW_COUNTS:
        a, b, i, sums = rng.normal(size=(n, 3)), rng.normal(size=n), rng.integers(-6, 6, n), np.zeros((6, 3))
        np.add.at(sums, i, a)
        assert_all_close(f(a, b, i), [*shared(a, b), table.value[i], sums, sums, a[::2], np.r_[b, a[:, 0]]])
    with pytest.raises(cp.ModelError, match="must be equal"):
        f(np.zeros((4, 3)), np.zeros(5), np.zeros(4, int))


def test_products_and_reductions_of_odd_sizes(target):
    rng, inputs, outputs, expected = np.random.default_rng(0), {}, [], []

    def model(a, b):
        return [a @ b, a.max(axis=1), b.min(axis=0), a.cumsum(axis=1), np.prod(1 + 0.01 * b), a.mean(axis=0)]

    for shape in [(33, 65, 9), (1, 129, 35), (64, 7, 33)]:
        values = rng.normal(size=shape[:2]), rng.normal(size=shape[1:])
        symbols = [cp.Symbol(name, value.shape) for name, value in zip("ab", values)]
        inputs |= dict(zip(symbols, values))
        outputs, expected = outputs + model(*symbols), expected + model(*values)
    assert_all_close(cp.function(list(inputs), outputs, target=target)(*inputs.values()), expected)


def test_sparse_products_and_small_matrices(target):
    rng = np.random.default_rng(0)
    sparse = scipy.sparse.random_array((90, 70), density=0.1, random_state=rng).tocsr()
    roots, v = rng.normal(size=(37, 3, 3)), rng.normal(size=70)
    matrices = roots @ roots.transpose(0, 2, 1) + np.eye(3)
    x, m = cp.Symbol("x", 70), cp.Symbol("m", matrices.shape)
    outputs = [sparse @ x, cp.least_squares(sparse @ x).grad(x), cp.logsumexp(x), cp.softmax(x), cp.norm(x)]
    expected = [
        sparse @ v,
        sparse.T @ (sparse @ v),
        np.log(np.exp(v).sum()),
        np.exp(v) / np.exp(v).sum(),
        (v @ v) ** 0.5,
    ]
    outputs += [cp.vmap(f)(m) for f in (cp.inv, cp.det, cp.cholesky)]
    expected += [f(matrices) for f in (np.linalg.inv, np.linalg.det, np.linalg.cholesky)]
    assert_all_close(cp.function([x, m], outputs, target=target)(v, matrices), expected)


def test_updates_and_givens(target):
    count, total = cp.Parameter("count", value=0), cp.Parameter("total", value=np.zeros(40))
    x, y = cp.Symbol("x", 40), cp.Symbol("y", 40)
    updates = {count: count + 0.5, total: total + count * y}
    f = cp.function([x], [count, y.sum()], updates=updates, givens={y: 2 * x}, target=target)
    at = np.arange(40.0)
    assert [f(at) for _ in range(3)] == [[0, 1560], [0.5, 1560], [1, 1560]]
    assert count.value == 1.5
    assert_array_equal(total.value, 3 * at)


def test_an_integer_parameter_may_be_given_other_numbers(target):
    p = cp.Parameter("p", value=np.arange(40))
    f = cp.function([p], [p / 2, p * p], target=target)
    for at in (np.arange(40), np.arange(40) + 0.25, np.arange(40) + 2**33):
        assert_all_close(f(at), [at / 2, at * at.astype(float)])


def test_large_integer_constants(target):
    x, stamps = cp.Symbol("x"), np.arange(40) + 1_700_000_000_000
    assert_array_equal(cp.function([x], stamps - x, target=target)(1_700_000_000_000), np.arange(40))


def test_indices_are_checked_on_each_call(target):
    x, index = cp.Symbol("x", value=np.arange(50.0)), cp.Parameter("index", value=np.arange(40))
    f = cp.function([index], [x[index], x[index[0] + 1]], target=target)
    for row, wrong in [(7, 50), (39, -51), (0, 0.5), (3, np.nan), (2, 2**32)]:
        at = np.arange(40.0)
        at[row] = wrong
        with pytest.raises(cp.ModelError, match=f"row {row} of 'index'"):
            f(at)
        assert_all_close(f(-np.arange(40)), [x.value[-np.arange(40)], 1])


def test_calls_share_nothing(target):
    x = cp.Symbol("x", 100)

    def model(x):
        for _ in range(4):  # each stage can take over the buffer of an earlier one
            x = np.sin(x.cumsum()[::-1]) - x.mean()
        return x

    f, at = cp.function([x], model(x), target=target), np.linspace(0, 0.1, 100)
    first, kept = f(at), at.copy()
    assert np.isnan(f(np.full(100, np.nan))).all()
    at *= 2  # the same array with new contents
    assert_all_close([first, f(at), f(x=kept)], [model(kept), model(at), model(kept)], 1e-9)


def test_functions_with_little_to_do(target):
    x = cp.Symbol("x", 2)
    outputs = cp.function([x], [x, 3, np.arange(2), x[:0], cp.Sum(x[:0])], target=target)([1, 2])
    assert_all_close(outputs, [[1, 2], 3, [0, 1], [], 0])
    assert cp.function([x], [], target=target)([1, 2]) == []


def test_wrong_uses_of_function():
    x, y = cp.Symbol("x", 2), cp.Symbol("y")
    f = cp.function([x], x * 2, target="numpy")
    for message, call in {
        "'y' is not among": lambda: cp.function([x], x * y),
        "whole Symbols": lambda: cp.function([x[0]], x),
        "listed once": lambda: cp.function([x, x], x),
        "must be Parameters": lambda: cp.function([x], x, updates={x: x}),
        "needs shape": lambda: cp.function([x], y, givens={y: x}),
        "Did you mean 'cuda'": lambda: cp.function([x], x, target="cude"),
        "float32": lambda: cp.function([x], x, dtype="float16"),
        "takes 1 input": lambda: f([1, 2], 3),
        "has shape": lambda: f([1, 2, 3]),
        "has no value": lambda: f(),
    }.items():
        with pytest.raises(cp.ModelError, match=message):
            call()


@pytest.mark.parametrize("f", [np.exp, np.log, np.tanh, np.sin, np.cos, np.tan, lambda x: np.logaddexp(0, x)])
def test_elementary_functions_of_whole_registers(f):
    rng, x = np.random.default_rng(0), cp.Parameter("x", (None,))
    parts = [rng.normal(size=2000) * scale for scale in (1e-9, 1e-2, 1, 10, 400, 3e4, 1e7)]
    parts += [
        1 + parts[1],
        np.arange(2000) * np.pi / 2,
        10 ** rng.uniform(-320, 308, 2000),
        [0, np.inf, -np.inf, np.nan],
    ]
    values = rng.permutation(np.concatenate(parts))
    with np.errstate(all="ignore"):
        exact = f(values.astype(np.longdouble)).astype(float)
    np.testing.assert_allclose(cp.function([x], f(x), target="cpu")(values), exact, rtol=7e-16, atol=1e-323)
