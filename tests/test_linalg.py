import numpy as np
import pytest
from numpy.testing import assert_allclose

import caspar as cp
from caspar.model.linalg import MAX_SIZE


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
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (50, 3, 3), (2, 3, 4, 4), (40, 5, 5), (10, 10)])
def test_values(f, oracle, make, shape):
    a = make(*shape)
    close(f(cp.Symbol("a", value=a)), oracle(a))


@pytest.mark.parametrize(("f", "oracle", "make"), FUNCTIONS)
@pytest.mark.parametrize("n", [3, 5])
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


def test_curvature_of_det_at_zero():
    x = cp.Symbol("x", value=0.0)
    close(cp.det(cp.diag([x, x, 2, 3])).hessian(x), 12)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_logdet_does_not_overflow(scale):
    a = definite(4, 4)
    close(cp.logdet(cp.Parameter("a", value=scale * a)), np.linalg.slogdet(a)[1] + 4 * np.log(scale))


def test_outside_the_domain():
    a = cp.Parameter("a", value=-np.eye(2))
    assert np.isnan(cp.evaluate(cp.logdet(a))) and np.isnan(cp.evaluate(cp.cholesky(a))).any()
    assert not np.isfinite(cp.evaluate(cp.inv(a + np.eye(2)))).any()


def test_the_largest_size_with_an_axis_as_a_loop():
    a, rows = cp.Symbol("a", value=general(MAX_SIZE, MAX_SIZE)), np.arange(50) % MAX_SIZE
    close(cp.linsolve(a, a[0])[cp.Parameter("rows", value=rows)], np.linalg.solve(a.value, a.value[0])[rows])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cp.det(np.ones((2, 3))), r"square.*\(2, 3\)"),
        (lambda: cp.inv([1, 2]), r"square.*\(2,\)"),
        (lambda: cp.cholesky(np.ones((0, 0))), "n >= 1"),
        (lambda: cp.logdet(np.eye(MAX_SIZE + 1)), f"at most {MAX_SIZE}"),
        (lambda: cp.linsolve(np.eye(2), [1, 2, 3]), r"\(2,\).*got \(3,\)"),
        (lambda: cp.linsolve(np.ones((5, 2, 2)), np.ones((5, 2))), r"b\[\.\.\., None\]"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(cp.ModelError, match=message):
        build()
