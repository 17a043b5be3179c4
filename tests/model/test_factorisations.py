"""Functions of large matrices, which are factorised by blocks, against NumPy and differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caspar as cp
from caspar.linalg import dense
from caspar.linalg.dense import cholesky_derivatives
from caspar.solvers.choose import method_for


def general(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def definite(*shape):
    a = general(*shape)
    return a @ a.mT / shape[-1] + np.eye(shape[-1])


class Numpy:
    linsolve, inv, cholesky, det, log = np.linalg.solve, np.linalg.inv, np.linalg.cholesky, np.linalg.det, np.log

    def logdet(a):
        return np.linalg.slogdet(a)[1]


def symmetric_uses(xp, a, b):
    factor = xp.cholesky(a)
    return [
        xp.logdet(a),
        (b * xp.linsolve(a, b)).sum(),
        (factor * general(*a.shape)).sum(),
        (xp.linsolve(factor, b) ** 2).sum() + xp.linsolve(np.swapaxes(factor, -1, -2), b[:, :1]).sum(),
    ]


def general_uses(xp, a, b):
    return [
        xp.log(xp.det(a)),
        (xp.linsolve(a, b) ** 2).sum() + xp.linsolve(np.swapaxes(a, -1, -2), b[:, :2]).sum(),
        (xp.inv(a) * general(*a.shape)).sum(),
        (b[:, 0] @ xp.inv(a) @ b[:, 1:]).sum(),
    ]


def path(uses, *shape):
    """Scalar functions of two numbers."""
    n, start = shape[-1], definite(*shape)
    first, second = definite(n, n)[::-1, ::-1], np.diag(general(n))
    if uses is general_uses:
        start = start[..., np.roll(np.arange(n), 2), :]  # an even permutation, which pivoting must undo
        first = first + general(n, n) / n

    def f(xp, t):
        found = uses(xp, start + t[0] * first + t[0] * t[1] * second, general(n, 6) * t[1] + 1)
        return np.stack([x.sum() for x in found])

    return f


def differences(f, t, h=1e-4):
    return np.stack([(f(t + h * e) - f(t - h * e)) / (2 * h) for e in np.eye(len(t))], -1)


@pytest.mark.parametrize("uses", [symmetric_uses, general_uses])
@pytest.mark.parametrize(("shape", "where"), [((3, 17, 17), "host"), ((2, 17, 17), "numpy")])
def test_values_and_two_derivatives(uses, shape, where, monkeypatch):
    for name in ("LARGE", "LARGE_FOR_LAUNCH"):
        monkeypatch.setattr(dense, name, 0)  # so that the library's statements are used at this size
    for name in ("HALVED", "HALVED_FOR_LAUNCH"):
        monkeypatch.setattr(cholesky_derivatives, name, (0, 0))
    f, t = path(uses, *shape), cp.Symbol("t", value=[0.1, 0.2])
    e = f(cp, t)
    outputs = [e, e.jacobian(t), e.sum().grad(t), e.sum().hessian(t)]
    found = [*map(cp.evaluate, outputs)] if where == "host" else cp.function([t], outputs, target=where)(t.value)
    slopes = differences(lambda t: f(Numpy, t), t.value)
    curvature = differences(lambda t: differences(lambda t: f(Numpy, t).sum(), t), t.value)
    assert_allclose(found[0], f(Numpy, t.value), rtol=1e-11)
    assert_allclose(found[1], slopes, rtol=1e-6)
    assert_allclose(found[2], slopes.sum(0), rtol=1e-6)
    assert_allclose(found[3], curvature, rtol=1e-5)


def gaussian_process(points, form):
    rng, theta = np.random.default_rng(0), cp.Symbol("theta", value=[0.0, 0.0, -1.0])
    x = rng.uniform(-2, 2, points)
    y, squares = np.sin(2 * x) + 0.2 * rng.normal(size=points), (x[:, None] - x) ** 2

    def cost(xp, theta):
        k = np.exp(theta[1] - squares * np.exp(-2 * theta[0]) / 2) + np.exp(theta[2]) * np.eye(points)
        if form == "cholesky":
            factor = xp.cholesky(k)
            return np.log(np.diag(factor)).sum() + (xp.linsolve(factor, y) ** 2).sum() / 2
        return (xp.logdet(k) + y @ xp.inv(k) @ y) / 2

    return theta, cost(cp, theta), lambda theta: cost(Numpy, theta)


ON_A_GPU = [pytest.param("cuda", 250, form, marks=pytest.mark.cuda) for form in ("inv", "cholesky")]


@pytest.mark.parametrize(("where", "points", "form"), [("cpu", 150, "inv"), *ON_A_GPU])
def test_a_gaussian_process_and_its_covariance(where, points, form):
    """Large enough for stages to be fused, and for the library."""
    theta, cost, oracle = gaussian_process(points, form)
    result = cp.Problem(cost).solve(target=where)
    assert result.success
    assert where != "cpu" or result.memory_bytes < 3 * 4 * 8 * points**2  # 2 arrays of data, the factor, the inverse
    assert result._raw.evaluations[2] == 3  # one Hessian, for the verdict
    assert_allclose(result.cost, oracle(result.x), rtol=1e-10)
    assert_allclose(differences(oracle, result.x), 0, atol=1e-5)
    hessian = differences(lambda t: differences(oracle, t, 1e-3), result.x, 1e-3)
    assert_allclose(result.covariance(theta), np.linalg.inv(hessian), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("start", [definite(17, 17), general(17, 17)])
def test_the_tangent_of_an_inverse(start):
    """It takes a shorter way if all is symmetric."""
    t, direction = cp.Symbol("t", value=0.0), cp.Parameter("direction", (17, 17))
    compiled = cp.function([t, direction], cp.inv(start + t * direction).grad(t), target="numpy")
    inverse = np.linalg.inv(start)
    for change in (definite(17, 17)[::-1, ::-1], general(17, 17).T):
        assert_allclose(compiled(0.0, change), -inverse @ change @ inverse, rtol=1e-9)


def test_the_interior_point_does_not_lift_the_factors():
    theta, cost, oracle = gaussian_process(20, "cholesky")
    limit, spare = cp.Parameter("limit", value=-1.0), cp.Symbol("spare", 2)
    problem = cp.Problem(cost + cp.Sum((spare - 1) ** 2), [theta[0] + theta[1] <= limit, cost <= 100])
    result = problem.solve(target="cpu")
    slopes = differences(oracle, result[theta])
    assert result.success and result.method == "interior-point"
    assert_allclose(result[theta][:2].sum(), -1, atol=1e-6)
    assert_allclose(slopes, [slopes[0], slopes[0], 0], atol=1e-5)


def test_each_kind_of_matrix_in_turn(target):
    """One compiled function, so that what it keeps of one matrix must not serve the next."""
    n, a = 18, cp.Parameter("a", (18, 18))
    b, s = general(n), definite(n, n)
    outputs = [cp.logdet(a), cp.log(cp.det(a)), cp.linsolve(a, b), cp.inv(a)[0], cp.cholesky(a)[-1]]
    compiled = cp.function([a], outputs, target=target)
    leaning, swapped, singular = np.eye(n) + 3 * np.eye(n, k=1), s[np.r_[1, 0, 2:n]], 2 * np.ones((n, n))
    for matrix, pivots_are_positive in [(s, True), (s, True), (-s, False), (leaning, True), (swapped, False)]:
        sign, logarithm = np.linalg.slogdet(matrix)
        mirrored = np.tril(matrix) + np.tril(matrix, -1).T
        factor = np.linalg.cholesky(mirrored) if np.linalg.eigvalsh(mirrored)[0] > 0 else np.full((n, n), np.nan)
        logarithms = [logarithm if defined else np.nan for defined in (pivots_are_positive, sign > 0)]
        expected = [*logarithms, np.linalg.solve(matrix, b), np.linalg.inv(matrix)[0], factor[-1]]
        for found in (compiled(matrix), [cp.evaluate(e, {a: matrix}) for e in outputs]):
            assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-10, atol=1e-12)
    for found in (compiled(singular), [cp.evaluate(e, {a: singular}) for e in outputs]):
        assert found[0] == found[1] == -np.inf and not np.isfinite(found[2]).all()
    assert np.isnan(np.hstack(compiled(s * np.nan))).all()


@pytest.mark.parametrize("n", [3, 9, 18])
def test_slogdet(n):
    a = cp.Symbol("a", (n, n))
    sign, size = np.linalg.slogdet(a)
    for matrix in (general(n, n), general(n, n)[np.r_[1, 0, 2:n]], np.ones((n, n))):
        assert_allclose(cp.evaluate(cp.stack([sign, size]), {a: matrix}), np.linalg.slogdet(matrix), rtol=1e-12)
    assert_allclose(cp.evaluate((sign * size).grad(a), {a: -np.eye(n)}), -((-1) ** n) * np.eye(n))


def test_a_branch_that_is_not_taken_may_be_singular():
    t = cp.Symbol("t", value=0.0)
    a = t * definite(20, 20)
    e = cp.where(t > 0, cp.linsolve(a, general(20)).sum() + cp.cholesky(a).sum() + cp.logdet(a), 3 * t)
    assert cp.evaluate(e.grad(t)) == cp.function([t], e.grad(t), target="numpy")(0.0) == 3


@pytest.mark.parametrize("linear_solver", ["qr", "pcg"])
def test_a_solve_in_a_residual(linear_solver):
    base, truth, x = general(20, 20) + 6 * np.eye(20), np.geomspace(1, 3, 4), cp.Symbol("x", value=np.ones(4))
    b, group = general(20, 2), np.arange(20) % 4
    measured = np.linalg.solve(base + np.diag(truth[group]), b)
    problem = cp.Problem(cp.least_squares(cp.linsolve(base + cp.diag(x[group]), b) - measured))
    result = problem.solve(target="numpy", options={"linear_solver": linear_solver})
    assert result.success
    assert_allclose(result.x, truth, rtol=1e-6)


def test_the_sparsity_of_large_matrices():
    n = 200
    a, b = cp.Symbol("a", (n, n)), cp.Symbol("b", (n, 2))
    assert (cp.sparsity(cp.cholesky(a).sum(), a).toarray().reshape(n, n) == np.tri(n)).all()
    assert (cp.sparsity(cp.linsolve(a, b)[0, 1], b).toarray().reshape(n, 2) == [False, True]).all()
    assert cp.sparsity(cp.linsolve(definite(n, n), b).sum(), b, order=2).nnz == 0


def test_auto_avoids_lifting_an_elimination():
    p = cp.Symbol("p", value=np.eye(60))
    problem = cp.Problem(-cp.logdet((p + p.T) / 2), [cp.trace(p) <= 1])
    assert method_for(problem._formulation(), "auto", {}).name in ("trust-region", "lbfgs")


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_lu_by_the_library(where):
    a, b = cp.Parameter("a", (210, 210)), general(210, 7)
    outputs = [np.linalg.slogdet(a)[1], cp.linsolve(a, b[:, 0]), cp.linsolve(a.T, b), cp.inv(a)]
    compiled, matrix = cp.function([a], outputs, target=where), general(210, 210)
    assert all(np.isnan(x).all() for x in compiled(matrix * np.nan))
    inverse = np.linalg.inv(matrix)
    for found, value in zip(
        compiled(matrix), [np.linalg.slogdet(matrix)[1], inverse @ b[:, 0], inverse.T @ b, inverse]
    ):
        assert_allclose(found, value, atol=1e-8)
