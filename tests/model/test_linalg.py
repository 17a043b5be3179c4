import itertools

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import caspar as cp
from caspar.model.linalg import UNROLLED
from caspar.model.traversal import walk


def close(e, expected, tol=1e-11):
    actual = cp.evaluate(e)
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=tol, atol=tol, equal_nan=False)


def general(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def definite(*shape):
    a = general(*shape)
    return a @ a.mT + np.eye(shape[-1])


def differences(f, a, h=1e-6):
    slopes = [(f(a + h * e) - f(a - h * e)) / (2 * h) for e in np.eye(a.size).reshape(-1, *a.shape)]
    return np.stack(slopes, -1).reshape(np.shape(f(a)) + a.shape)


def cofactors(a):
    n = len(a)
    return [[(-1) ** (i + j) * np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) for j in range(n)] for i in range(n)]


FUNCTIONS = [
    (cp.det, np.linalg.det, general),
    (cp.inv, np.linalg.inv, general),
    (cp.logdet, lambda a: np.linalg.slogdet(a)[1], definite),
    (cp.cholesky, np.linalg.cholesky, definite),
]


@pytest.mark.parametrize(("f", "oracle", "make"), FUNCTIONS)
@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 2), (50, 3, 3), (2, 3, 4, 4), (40, 5, 5), (10, 10), (2, 3, 7, 7), (50, 50)]
)
def test_values(f, oracle, make, shape):
    a = make(*shape)
    close(f(cp.Symbol("a", value=a)), oracle(a))


@pytest.mark.parametrize(("f", "oracle", "make"), FUNCTIONS)
@pytest.mark.parametrize("n", [3, 5, 8])
def test_slopes(f, oracle, make, n):
    a = cp.Symbol("a", value=make(n, n))
    close(f(a).jacobian(a), differences(oracle, a.value), 1e-6)


@pytest.mark.parametrize(("left", "right"), [((), (3,)), ((), (3, 100)), ((4,), (3,)), ((4,), (2, 1, 3, 2))])
def test_linsolve_broadcasts(left, right):
    a, b = general(*left, 3, 3), general(*right)
    close(cp.linsolve(cp.Parameter("a", value=a), b), np.linalg.solve(a, b))


def test_rows_of_vmap_and_of_a_parameter():
    a, b = cp.Parameter("a", (None, 3, 3), value=definite(6, 3, 3)), general(6, 3)
    close(cp.vmap(cp.linsolve)(a, b), np.linalg.solve(a.value, b[..., None])[..., 0])
    close(cp.cholesky(a), np.linalg.cholesky(a.value))


def test_pivoting():
    x = cp.Symbol("x", value=0.0)
    swap = [[x, 1], [1, x]]
    close(cp.inv(swap), [[0, 1], [1, 0]])
    close(cp.inv(swap).grad(x), -np.eye(2))
    close(cp.inv(swap).hessian(x), [[0, 2], [2, 0]])
    close(cp.linsolve([[x + 1e-20, 1], [1, 1]], [1, 2]), [1, 1])
    close(cp.det(cp.Parameter("p", value=np.eye(6)[::-1])), -1)


@pytest.mark.parametrize("n", [2, 4, 6])
def test_det_of_singular_matrices(n):
    a = cp.Symbol("a", (n, n))
    results = cp.concatenate([[cp.det(a)], cp.det(a).grad(a).ravel()])
    for columns in [[0], [1], [n - 1], [0, 1], range(n)]:
        a.value = general(n, n) * ~np.isin(range(n), columns)
        close(results, np.r_[0, np.ravel(cofactors(a.value))])


@pytest.mark.parametrize("n", [pytest.param(5, marks=pytest.mark.slow), 8])
def test_slopes_and_curvature_of_det_at_any_rank(n):
    """Columns repeat exactly, or to rounding. The oracle is the polynomial det(a + t·b), from values on a circle."""
    rng, t, a = np.random.default_rng(n), cp.Symbol("t", value=0.0), cp.Parameter("a", (n, n))
    b, circle = rng.normal(size=(n, n)), np.exp(2j * np.pi * np.arange(n + 1) / (n + 1))
    det = cp.det(a + t * b)
    results = cp.function([a], cp.stack([det, det.grad(t), det.hessian(t) / 2]), target="cpu")
    for lost, factor in itertools.product(range(4), (0, 1, 1 / 3)):
        value = rng.normal(size=(n, n))
        value[:, 1 : 1 + lost] = factor * value[:, :1]
        for matrix in (value, value.T, np.eye(n, k=lost)):
            coefficients = np.fft.fft([np.linalg.det(matrix + z * b) for z in circle]).real / (n + 1)
            assert_allclose(results(matrix), coefficients[:3], atol=1e-9)


def test_curvature_of_det_at_zero():
    x = cp.Symbol("x", value=0.0)
    close(cp.det(cp.diag([x, x, 2, 3])).hessian(x), 12)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_logdet_does_not_overflow(scale):
    a = definite(4, 4)
    close(cp.logdet(cp.Parameter("a", value=scale * a)), np.linalg.slogdet(a)[1] + 4 * np.log(scale))


@pytest.mark.parametrize(
    ("a", "expected"),
    [(1e-4 * np.eye(100), -921.034037197617), (-np.eye(2), 0), (1e200 * np.eye(8)[::-1], 1600 * np.log(10))],
)
def test_log_of_det(a, expected):
    close(cp.log(cp.det(cp.Parameter("a", value=a))), expected)


@pytest.mark.parametrize("n", [2, 9])
def test_log_of_det_outside_its_domain(n):
    a = cp.Symbol("a", value=np.diag([-1.0, *[2] * (n - 1)]))
    assert np.isnan(cp.evaluate(cp.log(cp.det(a))))
    assert cp.evaluate(cp.log(cp.det(a)), {a: a.value * np.arange(n)[::-1]}) == -np.inf
    close(cp.log(cp.det(a @ a)).grad(a), 2 * np.linalg.inv(a.value).T)


def test_logdet_of_a_large_small_matrix():
    a = cp.Symbol("a", (100, 100))
    assert_allclose(cp.function([a], cp.logdet(a), target="cpu")(1e-4 * np.eye(100)), -921.034037197617, rtol=1e-14)


def test_large_matrices_in_rows(target):
    a, b = cp.Parameter("a", (None, 7, 7), value=general(3, 7, 7) * (1 - np.eye(7))), general(3, 7)
    results = cp.function([], [cp.vmap(cp.linsolve)(a, b), cp.det(a), cp.linsolve(a[0], b[..., None])], target=target)()
    solve = np.linalg.solve
    expected = [solve(a.value, b[..., None])[..., 0], np.linalg.det(a.value), solve(a.value[0], b[..., None])]
    for result, oracle in zip(results, expected):
        assert_allclose(result, oracle, rtol=1e-10)


def test_large_singular_matrices():
    a = cp.Parameter("a", value=general(8, 8) * (np.arange(8) != 2))
    assert cp.evaluate(cp.det(a)) == 0 and not np.isfinite(cp.evaluate(cp.inv(a))).all()
    assert np.isnan(cp.evaluate(cp.det(a * np.nan)))


def test_curvature_of_a_large_solve():
    t, a, b = cp.Symbol("t", value=0.0), general(9, 9), general(9)
    inverse = np.linalg.inv(a)
    close(cp.linsolve(a + t * np.eye(9), b).hessian(t), 2 * inverse @ inverse @ inverse @ b, 1e-9)


def test_the_derivatives_of_a_design_problem():
    v, r, w = general(20, 40), general(40), cp.Symbol("w", value=np.full(40, 1 / 40))
    cost = -r @ w - 0.01 * cp.logdet(v @ cp.diag(w) @ v.T)
    gradient, hessian = cp.function([], [cost.grad(w), cost.hessian(w)], target="cpu")()
    leverage = v.T @ np.linalg.solve(v @ v.T / 40, v)
    assert_allclose(gradient, -r - 0.01 * np.diag(leverage), rtol=1e-10)
    assert_allclose(hessian, 0.01 * leverage**2, rtol=1e-8, atol=1e-10)


def test_outside_the_domain():
    a = cp.Parameter("a", value=-np.eye(2))
    assert np.isnan(cp.evaluate(cp.logdet(a))) and np.isnan(cp.evaluate(cp.cholesky(a))).any()
    assert not np.isfinite(cp.evaluate(cp.inv(a + np.eye(2)))).any()


@pytest.mark.parametrize("n", [UNROLLED, 24])
def test_a_solution_with_an_axis_as_a_loop(n):
    a, rows = cp.Symbol("a", value=general(n, n)), np.arange(50) % n
    close(cp.linsolve(a, a[0])[cp.Parameter("rows", value=rows)], np.linalg.solve(a.value, a.value[0])[rows])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cp.det(np.ones((2, 3))), r"square.*\(2, 3\)"),
        (lambda: cp.inv([1, 2]), r"square.*\(2,\)"),
        (lambda: cp.cholesky(np.ones((0, 0))), "n >= 1"),
        (lambda: cp.linsolve(np.eye(2), [1, 2, 3]), r"\(2,\).*got \(3,\)"),
        (lambda: cp.linsolve(np.ones((5, 2, 2)), np.ones((5, 2))), r"b\[\.\.\., None\]"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(cp.ModelError, match=message):
        build()


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_an_assembled_matrix_is_applied_factor_by_factor(kind):
    rng = np.random.default_rng(0)
    b, c = (rng.normal(size=(50, n)) * (rng.random((50, n)) < 0.1) for n in (40, 35))
    k, u, v = (cp.Symbol(name, value=rng.normal(size=n)) for name, n in (("k", 50), ("u", 35), ("v", 40)))
    assembled, expected = kind(b).T @ cp.diag(k) @ kind(c), b.T @ np.diag(k.value) @ c
    products = assembled @ u, v @ assembled, assembled.T @ v
    for e, value in zip(products, (expected @ u.value, v.value @ expected, expected.T @ v.value)):
        close(e, value)
        assert all(part.size <= b.size for part in walk([e]))
    close(products[0].jacobian(k), b.T * (c @ u.value))
