"""Complex expressions against NumPy."""

import math
import operator
import pickle
import weakref
from functools import reduce

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose

import caspar as cp

rng = np.random.default_rng(0)


def draw(*shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def unknown(value):
    value = np.asarray(value, complex)
    return cp.Symbol("re", value=value.real) + 1j * cp.Symbol("im", value=value.imag)


NAMES = """exp expm1 exp2 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh
    arctanh square reciprocal conj abs angle real imag"""
ELEMENTWISE = {name: getattr(np, name) for name in NAMES.split()} | {
    "cube": lambda z: z**3 + z**-2 + z**0,
    "power": lambda z: z**0.7,
    "complex power": lambda z: z ** (0.3 - 0.4j) + (-2) ** z,
    "quotient": lambda z: (z - 1j) / (z + 3) + z / 2j,
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_values_and_derivatives_in_each_quadrant_and_on_the_axes(name):
    f, axis = ELEMENTWISE[name], np.array([-2.5, -0.4, 0.3, 1.7])
    points = np.concatenate([2 * draw(12), axis + 0j, 1j * axis + 0])
    t = cp.Symbol("t", value=0.0)
    direction = 0.6 + 0.8j  # away from the cuts, on the side to which they belong
    e = f(points + direction * t)
    value, slope = cp.evaluate(cp.stack([e, e.jacobian(t)]))
    h = 1e-4
    a, b, c, d = (f(points + direction * k * h) for k in range(4))
    assert_allclose(value, a, 1e-14, 1e-15)
    assert_allclose(slope, (-11 * a + 18 * b - 9 * c + 2 * d) / (6 * h), 1e-7, 1e-8)
    if name in ("quotient", "sqrt", "log", "tanh"):  # the others are made of these, or have no branches
        assert_allclose(cp.evaluate(e.hessian(t)), (2 * a - 5 * b + 4 * c - d) / h**2, 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("f", "points"),
    [
        (lambda z: (z + z.real) / z, [1e200 + 3e200j, 1e-200 - 2e-200j]),
        (np.tanh, [800 + 1j, -800 - 2j, 1e-20 + 1e-20j]),
        (np.tan, [1 + 900j]),
        *((f, [1e300 + 1e300j, -1e-300 + 1e-300j]) for f in (np.sqrt, np.log, np.abs, np.arcsin, np.arccosh)),
        *((f, [1e-12 + 2e-12j]) for f in (np.expm1, np.arctanh, np.arcsinh)),
        (np.sqrt, [0]),
        (lambda z: z[:, None] ** np.array([0, 1, 2, 0.5, 3.5]), [0, -2]),
    ],
)
def test_extremes(f, points):
    assert_allclose(cp.evaluate(f(unknown(points))), f(np.array(points, complex)), 1e-14)


def test_a_zero_that_rewrites_negate_stays_above_the_cut():
    assert cp.evaluate(np.sqrt(1 - unknown(5))) == 2j
    assert cp.evaluate(np.angle(1 - unknown(5))) == np.pi


def test_whole_powers_from_an_array_have_slopes_at_zero():
    t = cp.Symbol("t", value=0.0)
    assert_allclose(cp.evaluate(((1j * t) ** np.arange(4)).jacobian(t)), [0, 1j, 0, 0])


M, V, LONG = draw(3, 3), draw(3), np.exp(0.1 * draw(75))
SPARSE = scipy.sparse.csr_array(M * (abs(M) > 1))
ARRAYS = {
    "indexing": lambda z: z[::-1, [0, 2]][None].T.reshape(-1),
    "joining": lambda z: np.vstack([np.stack([z[0], V.real]), np.concatenate([z.real[0, :2], [1j]]), V]),
    "lists": lambda z: [[z[0, 0], 1j], [2, z[1, 1].real]] @ z[0, :2] + np.asarray(z.real[0, :2]) @ z[:2, 0],
    "moving": lambda z: np.swapaxes(np.roll(np.flip(np.broadcast_to(z, (2, 3, 3)), 1), 1), 0, 1),
    "sums": lambda z: z.sum(0) + z.mean() + np.cumsum(z, 1) + np.trace(z) + np.diff(z).sum() + np.diag(z),
    "products": lambda z: z.prod(0) + np.cumprod(z, axis=1) + np.prod(z),
    "long products": lambda z: np.cumprod(z[0, 0] / abs(z[0, 0]) * LONG) + np.prod(LONG + z[0, 0] / 100),
    "matmul": lambda z: M @ z @ z.real + z.imag @ M + V @ z + np.outer(z[0], V) + np.cross(z[0], V),
    "dots": lambda z: np.vdot(z, M) + np.dot(V, z) + np.inner(z, V),
    "sparse": lambda z: SPARSE @ z + z @ SPARSE + SPARSE.real @ z + SPARSE @ z.real[0],
    "where": lambda z: np.where(z.real > 0, z, 2j) + (z.imag > 0) * z + ((z.real > 0) + z) + (z == z[0, 0]) - (z != 1),
    "norms": lambda z: np.linalg.norm(z) + np.linalg.norm(z, 1, axis=0) + np.var(z) + np.std(z, axis=1),
    "solve": lambda z: np.linalg.solve(z, V) + np.linalg.solve(z.real, M) + np.linalg.inv(z) + np.linalg.det(z),
    "parts of reals": lambda z: z.real.imag + z.real.conj() + np.angle(z.real, deg=True) + np.real(z.imag),
    "broadcast parts": lambda z: (z.real + 1j).imag.sum() + (1j * z.real).real.size + abs(z.real * 0j + 1).sum(),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays(name):
    value = draw(3, 3)
    got, expected = cp.evaluate(ARRAYS[name](unknown(value))), ARRAYS[name](value)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert_allclose(got, expected, 1e-11)


def test_caspars_own_functions():
    a, b = draw(4, 5, 5), draw(4, 5)
    z = unknown(b)
    assert_allclose(cp.evaluate(cp.vmap(cp.linsolve)(a, z)), np.linalg.solve(a, b[..., None])[..., 0])
    assert_allclose(cp.evaluate(cp.Sum(cp.exp(row) * cp.sqrt(row) for row in z)), np.sum(np.exp(b) * np.sqrt(b)))
    assert_allclose(cp.evaluate(cp.segment_sum(z, [0, 1, 0, 1], 2)), b[:2] + b[2:])
    assert_allclose(cp.evaluate(cp.norm(cp.asexpr(b) + cp.log(z), axis=1)), np.linalg.norm(b + np.log(b), axis=1))


def test_numpy_may_not_take_entries_for_real_objects():
    z = unknown(V)
    for call in (lambda: np.array([z[0], 1]).imag, lambda: np.linalg.norm([z[0], z[1]])):
        with pytest.raises(cp.SymbolicValueError, match=r"caspar\.asexpr"):
            call()


def filled(a):
    out = np.empty(len(a), object)
    for k, x in enumerate(a):
        out[k] = 2 + 1j * x
    return out


@pytest.mark.parametrize(
    "call",
    [
        lambda a: 1j * a,
        lambda a: a[:2] + np.array([1j, 2j]),
        lambda a: np.multiply(a, 1j),
        lambda a: np.ones((1, 3), complex) @ a,
        lambda a: np.outer(a, [1j]),
        lambda a: np.polyval([1j, 1], a),
        lambda a: [(1j * w * (2 * a)).imag for w in range(1, 3)],
        lambda a: sum((a / (w + 1j)).imag for w in range(3)),
        lambda a: np.linalg.norm(1j * a[:1]),
        filled,
    ],
)
@pytest.mark.lowest
def test_an_array_of_objects_may_not_become_complex(call):
    with pytest.raises(cp.SymbolicValueError, match=r"caspar\.asexpr"):
        call(np.asarray(cp.Symbol("x", 3)))


def turned(x):
    return 1j * x


def in_a_loop(a):
    z, kept = 0, {}
    for k, x in enumerate(a):
        z = z * 1j + x
        kept[k] = x / 2j
    return [z, *kept.values()]


def unpacked(a):
    (p, q, r), (u, v, w) = (1j * x for x in a), map(turned, a)
    return [p, q, r, u, v, w]


@pytest.mark.parametrize(
    "call",
    [
        lambda a: [a[0] + 1j * a[1], turned(a[0]) + turned(a[1])],
        lambda a: [x + 1j for x in a],
        lambda a: [sum(1j * x for x in a), math.prod(map(turned, a)), reduce(operator.mul, map(turned, a))],
        in_a_loop,
        unpacked,
    ],
)
def test_its_entries_may_become_complex_one_by_one(call):
    x = cp.Symbol("x", value=[1.0, 2, 3])
    z = pickle.loads(pickle.dumps(call(np.asarray(x))))
    assert_allclose(cp.evaluate(cp.asexpr(z).imag), np.imag(call(x.value)))


def test_a_complex_scalar_keeps_no_frame_alive():
    def make():
        data = np.zeros(3)
        return weakref.ref(data), 1j * cp.Symbol("x")

    data = make()[0]
    assert data() is None


def test_printing():
    b, data = cp.Symbol("b", 2), draw(20)
    z = b[0] / (1 + 2j * b[1]) - data
    assert str(z) == "b[0]/(1 + 2j*b[1]) - data"
    assert str(abs(cp.exp(z.conj())[3])) == "abs(exp(conj(b[0]/(1 + 2j*b[1]) - data))[3])"


def test_a_compiled_function(target):
    x, w = cp.Symbol("x", 2), cp.Parameter("w", (None,))
    f = cp.function([x, w], [np.tanh(x[0] + 1j * w) / (x[1] + 1j), x.sum(), 1j * x[0]], target=target)
    rows, total, single = f([0.3, 2.0], at := np.linspace(-3, 3, 11))
    assert_allclose(rows, np.tanh(0.3 + 1j * at) / (2 + 1j), 1e-13)
    assert (total, single) == (2.3, 0.3j)


W = np.logspace(1, 6, 40)


def impedance(b):
    return b[0] + b[1] / (1 + (1j * W * b[2]) ** b[3])


MEASURED = impedance([15, 220, 2e-4, 0.8]) + draw(40) + 60 * (np.arange(40) == 7)


@pytest.mark.parametrize("form", ["least_squares", "moduli", "loss"])
def test_a_fit_is_least_squares(form, tmp_path):
    start = [10, 150, 1e-4, 0.9]
    b = cp.Symbol("b", value=start)
    r = impedance(b) - MEASURED
    cost = cp.Sum(abs(r) ** 2) / 2 if form == "moduli" else cp.least_squares(r, cp.Huber(2) if form == "loss" else None)
    solver = pickle.loads(pickle.dumps(cp.Problem(cost))).compile(target="numpy")
    solver.save(tmp_path / "fit")
    result = cp.load(tmp_path / "fit", target="numpy").solve()
    options = {"loss": "huber", "f_scale": 2} if form == "loss" else {}
    theirs = scipy.optimize.least_squares(
        lambda b: abs(impedance(b) - MEASURED), start, x_scale=start, ftol=1e-14, max_nfev=5000, **options
    )
    assert result.success and "Method: lm" in solver.explain()
    assert theirs.cost * (1 - 1e-5) <= result.cost <= theirs.cost * (1 + 1e-9)  # SciPy crawls under the loss
    assert_allclose(result.x, theirs.x, 1e-3)
    assert_allclose(solver.solve()[r], impedance(result.x) - MEASURED, atol=1e-9)


def test_an_equality_holds_both_parts():
    a, b = draw(2, 4), draw(2)
    z = unknown(np.zeros(4))
    result = cp.Problem(cp.least_squares(z), [a @ z == b]).solve(target="numpy")
    assert result.success
    assert_allclose(result[z], np.linalg.pinv(a) @ b, atol=1e-7)


def test_a_long_chain_pickles():
    z = unknown(0.5)
    for _ in range(400):
        z = 1j * z + 1
    assert_allclose(cp.evaluate(pickle.loads(pickle.dumps(z))), 0.5)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda z: cp.Problem(z.sum()), "least_squares"),
        (lambda z: z <= 1, "no order"),
        (lambda z: z.real >= 1j, "no order"),
        (lambda z: cp.maximum(z, 0), "no order"),
        (lambda z: z.max(), "abs"),
        (lambda z: z % 2, "abs"),
        (lambda z: cp.logsumexp([z[0], 1]), "abs"),
        (lambda z: cp.Symbol("s", value=1j), r"a \+ 1j \* b"),
        (lambda z: cp.Parameter("p", value=V), r"a \+ 1j \* b"),
        (lambda z: cp.Symbol("s", 3, lower=V), "complex"),
        (lambda z: cp.evaluate(z, {"re": V}), "complex"),
        (lambda z: z.real.jacobian(z), "complex"),
        (lambda z: z.real[z], "complex"),
        (lambda z: np.sum(z, dtype=float), "complex"),
        (lambda z: cp.Problem(0).add_constraint(z == 0, weight=1j), "complex"),
    ],
)
def test_an_imaginary_part_is_never_dropped(call, remedy):
    with pytest.raises(cp.ModelError, match=remedy) as caught:
        call(unknown(V))
    assert caught.value.file == __file__
