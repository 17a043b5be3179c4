"""NumPy's, SciPy's, pandas's and PyTorch's functions and operators on expressions, against the same on numbers."""

import itertools
import operator

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.stats
from library_calls import OPTIONS, PATTERNS, VALUES, cases, expression, fault, faults

import caspar as cp

COMMON = {
    "numpy": """sum mean var max min cumsum prod diff dot inner take trace clip round where sort median einsum interp
        add multiply maximum abs asarray array zeros_like diag ravel concatenate kron convolve polyval trapezoid""",
    "numpy.linalg": "norm inv solve cholesky eigvalsh matrix_power pinv slogdet",
    "numpy.fft": "fft rfft fftshift",
    "numpy.ma": "array dot sum mean masked_invalid where",
    "numpy.polynomial.polynomial": "polyder polymul polyfit polyvander",
    "numpy:ndarray": "clip searchsorted",
    "caspar:Expr": "sum mean max cumsum ravel flatten reshape transpose dot std astype copy squeeze any",
    "scipy.linalg": "expm logm sqrtm cosm inv det solve norm cholesky block_diag toeplitz",
    "scipy.special": "erf expit gamma logsumexp softmax xlogy",
    "scipy.signal": "convolve detrend medfilt",
    "scipy.stats": "zscore skew gmean",
    "scipy.integrate": "trapezoid simpson cumulative_trapezoid",
    "scipy.interpolate": "interp1d pchip_interpolate",
    "scipy.ndimage": "gaussian_filter convolve shift",
    "scipy.spatial.distance": "cdist euclidean pdist",
    "pandas": "Series DataFrame",
    "pandas:Series": "sub rsub mul dot le",
    "pandas:DataFrame": "sub mul dot le",
    "torch": "add sum std max norm cumsum atleast_2d clamp where diag",
    "torch.nn.functional": "softplus softmax mse_loss normalize",
    "torch.linalg": "norm vector_norm solve matrix_exp",
    "torch:Tensor": "add sub mul matmul where lerp",
}


@pytest.mark.parametrize("module", COMMON)
@pytest.mark.lowest
def test_a_function_is_right_or_gives_advice(module):
    pytest.importorskip(module.partition(":")[0])
    names = COMMON[module].split()
    found = list(faults(module, names, options=[], values=["matrix", "vector", "scalar", "conditions"]))
    if module.startswith("torch") and pytest.importorskip("torch").__version__ < "2.13":
        found = [x for x in found if "scalar: TypeError" not in x]  # it refuses an expression for a number by itself
    assert not found
    if not module.startswith("scipy"):
        assert not list(faults(module, names, PATTERNS[:2], OPTIONS, ["matrix"]))


def test_a_refusal_names_the_function():
    k = cp.Symbol("k", value=2.0)
    for matrix in (cp.stack([[0, 1], [-k, 0]]), [[0, 1], [-k, 0]]):
        with pytest.raises(cp.SymbolicValueError, match=r"scipy\.linalg\.expm does not work"):
            scipy.linalg.expm(matrix)
    with pytest.raises(cp.SymbolicValueError, match=r"scipy\.stats\.pdf"):
        scipy.stats.norm.pdf(k)
    with pytest.raises(cp.SymbolicValueError, match=r"numpy\.linalg\.inv"):
        np.linalg.inv([[k, 1], [0, k]])
    with pytest.raises(cp.SymbolicValueError, match=r"numpy\.std\(e\)"):
        k.std()
    with pytest.raises(cp.SymbolicValueError, match=r"caspar\.stack"):
        np.asarray(cp.Parameter("p", (None,)))
    with pytest.raises(cp.ModelError, match="PyTorch"):
        cp.Symbol("x", (2, 2)).transpose(0, 1)
    with pytest.raises(cp.SymbolicValueError, match="toarray"):
        scipy.sparse.eye_array(2) * k
    with pytest.raises(cp.SymbolicValueError, match="no number yet"):
        round(k, 2)
    assert not hasattr(k, "detach")


A = VALUES["matrix"]


def same(call, value):
    """With no refusal allowed."""
    got, expected = cp.evaluate(call(expression(value))), np.asarray(call(value))
    assert got.shape == expected.shape and (got.dtype == bool) == (expected.dtype == bool)
    np.testing.assert_allclose(got, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "call",
    cases("""
    np.asarray(x) - A[0]; A.dot(x); np.array([x, 2 * x]); np.sum([x, x]); np.sum([x, x], axis=0); np.array(x).size * x
    np.exp(np.array([x[0], x[1]])); np.linalg.norm([x[0], x[1]]); np.polynomial.polynomial.polyval(A[0], x)
    scipy.optimize.rosen(x); scipy.integrate.simpson(list(x)); scipy.linalg.toeplitz(x)
    scipy.sparse.csr_matrix(A).dot(x); np.mean([x[0], x[1]]); np.std(np.asarray(x)); np.var(list(x))
    np.ma.array(A) - x
    np.sum([x[0] > 0, x[2] > 0]); np.mean([x[0] > 0, x[2] > 0]); np.inner(2, np.outer(x, A[0]))
"""),
)
@pytest.mark.lowest
def test_arrays_of_objects(call):
    same(lambda x: eval(call, globals() | {"x": x}), VALUES["vector"])


@pytest.mark.parametrize(
    "call",
    cases("""
    x + x.T; x + B; B + x; x + True; True + x; x + B.tolist(); x * B + x; (x + B) * 3; x + 1; sum([x, x]); 1.0 * x + x
    x @ x; B @ x; np.dot(x, x[0]); np.outer(x, x) + True; abs(x) + x; np.maximum(x, B) + x; x.max(0) + x; x.min() + x
    np.diff(x); np.diff(x, 2); np.diag(x[0]) + x; np.zeros_like(x) + x; np.broadcast_to(x[0], (3, 3)) + x
    x ^ B; ~(x * B); (x & 1) * 2
    x.sum(0) + x; x.cumsum(); x.prod(0) + x; np.trace(x); x ** 2 + x; x // 2; x % 2; np.add(x, x, dtype=float)
    np.clip(x, False, True) + x; np.where(B, x, 2) + x; np.where(B, x, True) + x; np.take(1.0 * x, B); x.mean()
    (x.sum(0) - 5) // 2; (x.sum(0) - 5) % 3; divmod(x.sum(0), -2)[1]; np.logical_not(x.sum(0) - 1)
"""),
)
def test_booleans_and_integers(call):
    same(lambda x: eval(call, globals() | {"x": x, "B": A > 0}), VALUES["conditions"])


@pytest.mark.parametrize(
    "call",
    cases("""
    a ^ a[0]; a & a; a + a; a @ a; np.cumsum(a); np.cumsum(list(a[0])); a.sum(0); np.trace(a); a.mean()
    np.var(a); np.linalg.norm(a); np.diff(a); np.diff(a, 2); np.trapezoid(a); np.polyadd(a[0], a[2]); (1 * a).cumsum()
    a.dot(a); np.tensordot(a, a); np.convolve(a[0], a[2]); np.linalg.matrix_power(a, 2)
"""),
)
@pytest.mark.lowest
def test_conditions_as_objects(call):
    same(lambda x: eval(call, {"np": np, "a": np.asarray(x)}), VALUES["conditions"])


@pytest.mark.parametrize(
    "call",
    cases("""
    a.cumsum(); a.trace(); np.add.reduce(a); np.add.accumulate(a); (a * a).cumsum(); np.einsum('ij->i', a)
"""),
)
def test_conditions_that_may_be_counted_or_joined(call):
    with pytest.raises(cp.SymbolicValueError, match="a count or `or`"):
        eval(call, {"np": np, "a": np.asarray(expression(VALUES["conditions"]))})


def test_an_array_of_objects_is_not_inverted():
    """NumPy would make -2 of the True."""
    x = cp.Symbol("x", value=[1.0, -1.0])
    for mixed in (np.array([x[0] > 0, x[1] > 0, True]), np.append(np.asarray(x > 0), True)):
        for call in (operator.invert, np.invert, lambda a: ~(a & a), lambda a: ~a[1:]):
            with pytest.raises(cp.SymbolicValueError, match=r"~caspar\.asexpr"):
                call(mixed)
        assert cp.evaluate(~cp.asexpr(mixed)).tolist() == [False, True, False]
        assert cp.evaluate(np.logical_not(mixed[1]))


SERIES = {"polynomial": "poly", "chebyshev": "cheb", "legendre": "leg", "laguerre": "lag", "hermite": "herm"}


@pytest.mark.parametrize("family", SERIES)
@pytest.mark.lowest
def test_polynomials_with_columns_of_coefficients(family):
    module, points = getattr(np.polynomial, family), VALUES["vector"]
    val, grid, pairs = (getattr(module, SERIES[family] + name) for name in ("val", "grid2d", "val2d"))
    calls = [lambda x, c=c: val(x, c) for c in (A, A[:1], A[:2], A[:, :1], VALUES["cube"])]
    for call in [*calls, lambda x: grid(x, x, A), lambda x: val(x, x[0] * A)]:
        with pytest.raises(cp.SymbolicValueError, match=r"numpy\.asarray\(x\)|polygrid2d does not work"):
            call(expression(points))
        same(lambda x, call=call: call(np.asarray(x)), points)
    for call in (lambda x: val(x, A[0]), lambda x: val(x[0], A), lambda x: val(x, A, tensor=False)):
        same(call, points)
    assert not fault(lambda x: pairs(x, x, A), points)


def test_a_polynomial_from_its_roots():
    val = np.polynomial.polynomial.polyvalfromroots
    with pytest.raises(cp.SymbolicValueError, match="polyvalfromroots"):
        val(expression(A[1]), A[0])
    same(lambda x: val(np.asarray(x), A[0]) + val(x[0], A[0]), A[1])


def test_numbers_have_no_bits():
    x, flags = expression(VALUES["conditions"]), cp.Parameter("flags", value=[True, False, True])
    for call in (lambda: ~x.sum(), lambda: x & 2, lambda: x | np.arange(3), lambda: cp.Parameter("k", value=2) & 1):
        with pytest.raises(cp.ModelError, match="need conditions"):
            call()
    assert cp.evaluate(~flags & x[0]).tolist() == [False, True, False]


def test_a_count_of_conditions_survives_rerolling():
    x = cp.Symbol("x", value=np.arange(300.0))
    count = sum(x[k] > 100 for k in range(300)) + (x[1] > 0) + (x[2] < 5)
    assert cp.evaluate(count) == cp.evaluate(cp.simplify(count)) == 201


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", [np.matrix, scipy.sparse.csr_matrix, scipy.sparse.csr_array, np.ma.array])
def test_containers_with_operators_of_their_own(kind):
    calls = (
        "m * x; x * m; m @ x; x @ m; m + x; (x - m) ** 2; (m @ x) * x; m / x; m <= x; abs(x) ** m; np.multiply(m, x)"
    )
    for call, label in itertools.product(calls.split("; "), ["matrix", "vector", "scalar"]):
        assert not fault(lambda x: eval(call, {"m": kind(A), "x": x, "np": np}), VALUES[label]), call  # noqa: B023


OPERATORS = "add sub mul truediv floordiv mod pow lt le gt ge eq ne"
UFUNCS = "add subtract multiply divide power maximum arctan2 hypot less_equal logaddexp"


@pytest.mark.parametrize("kind", ["Series", "DataFrame", "Index", "array"])
@pytest.mark.lowest
def test_pandas_on_either_side(kind):
    pd = pytest.importorskip("pandas")
    value = abs(A if kind == "DataFrame" else A[0])
    data = getattr(pd, kind)(value + 0.5)
    functions = [getattr(operator, name) for name in OPERATORS.split()] + [getattr(np, name) for name in UFUNCS.split()]
    for f in functions + [operator.matmul, np.dot] * (kind != "array"):
        x = cp.Symbol("x", value=value)
        assert np.allclose(cp.evaluate(f(data, x)), f(value + 0.5, value)), f
        assert np.allclose(cp.evaluate(f(x, data)), f(value, value + 0.5)), f
    assert np.array_equal(cp.evaluate((data > 1) & (x > 0.2)), (value > 0.5) & (value > 0.2))


def test_a_fit_to_a_table():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=["u", "v", "y"])
    b, inputs = cp.Symbol("b", value=[0, 0]), frame[["u", "v"]]
    for residuals in (frame.y - inputs @ b, frame.y - b[0] * frame.u - frame.v * b[1]):
        result = cp.Problem(cp.least_squares(residuals)).solve(target="numpy")
        assert np.allclose(result[b], np.linalg.lstsq(inputs, frame.y)[0])
    with pytest.raises(cp.ModelError, match="different orders") as error:
        frame.y - np.exp(b[0] * frame.sort_values("u").u)
    assert error.value.file == __file__
    with pytest.raises(cp.SymbolicValueError, match=r"a = a \+ e"):
        frame["y"] -= b[0]
    with pytest.raises(cp.SymbolicValueError, match="asexpr"):
        operator.le(inputs @ b, 1)
    assert np.allclose(cp.evaluate(frame.y[1:] - (b[0] + 1) * frame.y[:-1].to_numpy()), np.diff(frame.y))


@pytest.mark.parametrize("index", [[1, 2, 3], [3, 4, 5], [0, 0, 1], [1]])
def test_labels_that_differ(index):
    pd = pytest.importorskip("pandas")
    k, frame = cp.Symbol("k", value=2.0), pd.DataFrame(A)
    column = pd.Series(A[0, : len(index)], index)
    for other in (frame[0], frame):
        with pytest.raises(cp.ModelError, match=r"different labels.*align"):
            other - k * column
    a, b = frame[0].align(column, fill_value=0)
    assert np.allclose(cp.evaluate(a - k * b), a - 2 * b)
