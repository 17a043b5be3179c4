"""Orthonormal matrices, and manifolds too large for one template, against NumPy's and SciPy's factorisations."""

import numpy as np
import pytest
from scipy import linalg, optimize

import caspar as cp

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def polar(a):
    return linalg.polar(a)[0]


def is_orthonormal(x):
    return np.allclose(x.T @ x if len(x) >= len(x.T) else x @ x.T, np.eye(min(x.shape)), rtol=0, atol=1e-13)


def mover(manifold):
    """The retraction, as a function of numbers."""
    x, step = cp.Symbol("x", manifold.shape), cp.Symbol("step", manifold.dof)
    return cp.function([x, step], manifold.retract(x, step), target="numpy")


def test_every_way_to_declare_one():
    manifold, start = cp.Stiefel(4, 2), normal(3, 4, 2)
    nearest = np.array([polar(x) for x in start])
    assert (manifold.size, manifold.dof, cp.Stiefel(2, 4).dof, cp.Stiefel(3, 3).dof) == (8, 5, 5, 3)
    for x in (cp.Symbol("X", manifold=manifold), cp.Symbol.matrix("X", 4, 2, manifold=manifold)):
        assert np.array_equal(cp.Problem(cp.Sum(x**2)).solve(target="numpy", max_iter=0)[x], np.eye(4, 2))
    for shape, tangent in ((4, 2), (5,)), ((8,), (5,)), ((3, 4, 2), (3, 5)), ((3, 8), (3, 5)):
        count = np.prod(shape) // 8
        x = cp.Symbol("X", value=start[:count].reshape(shape), manifold=manifold, fixed=[1, 0, 0, 0, 0])
        assert np.allclose(x.value, nearest[:count].reshape(shape))
        assert x.fixed.shape == cp.Sum(x).grad(x).shape == tangent
    assert np.array_equal(cp.Symbol("X", value=nearest, manifold=manifold).value, nearest)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (2, 4)}, r"last axes of \(4, 2\) or a last axis of 8"),
        ({"shape": ()}, "last axes"),
        ({"value": np.full((4, 2), np.nan)}, "finite"),
        ({"lower": 0}, "cannot have bounds"),
        ({"fixed": np.ones((4, 2))}, "does not fit"),
    ],
)
def test_bad_symbols(options, message):
    with pytest.raises(cp.ModelError, match=message):
        cp.Symbol("X", manifold=cp.Stiefel(4, 2), **options)


@pytest.mark.parametrize("sizes", [(1, 1), (0, 3), (-2, -2), (2.5, 2)])
def test_bad_sizes(sizes):
    with pytest.raises(cp.ModelError, match="Stiefel needs"):
        cp.Stiefel(*sizes)


@pytest.mark.parametrize(("n", "k"), [(5, 2), (3, 3), (2, 4), (4, 1), (1, 3)])
def test_no_point_is_a_pole(n, k):
    manifold = cp.Stiefel(n, k)
    move, steps = mover(manifold), 1e-6 * np.eye(manifold.dof)
    for x in (np.eye(n, k), -np.eye(n, k), np.eye(n, k)[::-1, ::-1], polar(normal(n, k))):
        assert np.allclose(move(x, 0 * steps[0]), x, rtol=0, atol=1e-15)
        assert all(is_orthonormal(move(x, length * normal(manifold.dof))) for length in (0.1, 1, 100))
        tangents = np.array([(move(x, step) - move(x, -step)).ravel() / 2e-6 for step in steps])
        assert np.allclose(tangents @ tangents.T, np.eye(manifold.dof), atol=1e-8)


@pytest.mark.parametrize(("n", "k"), [(4, 2), (3, 3), (2, 4)])
def test_derivatives_are_those_of_the_retraction(n, k):
    manifold, weights = cp.Stiefel(n, k), normal(n, k, seed=1)
    x = cp.Symbol("X", value=normal(3, n, k), manifold=manifold)
    move, f, v, h = mover(manifold), cp.Sum(cp.sin(weights * x[1])), normal(manifold.dof), 1e-4
    before, here, after = (np.sin(weights * move(x.value[1], t * v)).sum() for t in (-h, 0, h))
    gradient = cp.evaluate(f.grad(x))
    assert gradient[1] @ v == pytest.approx((after - before) / (2 * h), rel=1e-5)
    assert v @ cp.evaluate(f.hessian(x[1])) @ v == pytest.approx((after - 2 * here + before) / h**2, rel=1e-5)
    assert np.allclose(cp.evaluate(f.grad(x[[1, 0]])), gradient[[1, 0]])
    assert np.allclose(cp.evaluate(f.grad(x[1].T)), (weights * np.cos(weights * x.value[1])).T)


def test_polar_factor_on_every_target(target):
    w, x = np.eye(6) + 0.2 * normal(6, 6), cp.Symbol("X", manifold=cp.Stiefel(6, 6))
    result = cp.Problem(cp.Sum((x - w) ** 2)).solve(target=target, method="lbfgs")
    assert result.success and np.allclose(result[x], polar(w), atol=1e-6) and is_orthonormal(result[x])


@pytest.mark.parametrize("target", ["numpy", CUDA])
@pytest.mark.parametrize("method", ["trust-region", "lm", "interior-point"])
def test_polar_factor_by_the_other_methods(target, method):
    w = polar(normal(3, 2)) + 0.02 * normal(3, 2, seed=1)
    x = cp.Symbol("X", value=w + 0.2 * normal(3, 2, seed=2), manifold=cp.Stiefel(3, 2))
    result = cp.Problem(cp.Sum((x - w) ** 2)).solve(target=target, method=method)
    assert result.success and np.allclose(result[x], polar(w), atol=1e-6) and is_orthonormal(result[x])


@pytest.mark.parametrize("target", ["numpy", CUDA])
def test_a_layers_weight_after_a_training_step(target):
    weight, x = cp.Parameter("W", (16, 128)), cp.Symbol("X", manifold=cp.Stiefel(16, 128))
    before = polar(normal(16, 128))
    w = before + 0.01 * normal(16, 128, seed=1)
    result = cp.Problem(cp.Sum((x - weight) ** 2)).solve({x: before}, params={weight: w}, target=target)
    assert result.success and np.allclose(result[x], polar(w), atol=1e-6) and is_orthonormal(result[x])


def test_eigenvectors_from_the_worst_ones():
    a = normal(5, 5)
    values, vectors = np.linalg.eigh(a + a.T)
    x = cp.Symbol("X", value=vectors[:, -2:], manifold=cp.Stiefel(5, 2))
    result = cp.Problem(cp.trace(x.T @ (a + a.T) @ x)).solve(target="numpy", method="lbfgs")
    assert result.success and result.cost == pytest.approx(values[:2].sum())
    assert np.allclose(result[x @ x.T], vectors[:, :2] @ vectors[:, :2].T, atol=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_procrustes_keeps_the_sign_of_the_determinant(sign):
    a, truth = normal(20, 3), linalg.expm(np.cross(np.eye(3), [0.3, -0.5, 0.2])) * [1, 1, -1]
    b, start = a @ truth + 0.01 * normal(20, 3, seed=1), np.diag([1, 1, sign])
    x = cp.Symbol("X", value=start.ravel(), manifold=cp.Stiefel(3, 3))
    found = cp.Problem(cp.least_squares(a @ x.reshape(3, 3) - b)).solve(target="numpy")[x].reshape(3, 3)
    u, _, vt = np.linalg.svd(a.T @ b)
    assert np.allclose(found, linalg.orthogonal_procrustes(a, b)[0] if sign < 0 else u * [1, 1, -1] @ vt, atol=1e-6)


def test_many_symbols_beside_others_with_some_fixed():
    targets, fixed = np.eye(3, 2) + 0.1 * normal(10, 3, 2), [[True], [False]]
    xs = [cp.Symbol(f"X{i}", manifold=cp.Stiefel(3, 2)) for i in range(8)]
    pair = cp.Symbol("pair", value=normal(2, 3, 2), manifold=cp.Stiefel(3, 2), fixed=fixed)
    t = cp.Symbol("t", lower=2)
    cost = sum(cp.Sum((x - w) ** 2) for x, w in zip(xs, targets)) + cp.Sum((pair - targets[8:]) ** 2) + t**2
    result = cp.Problem(cost).solve(target="numpy")
    assert result.success and result[t] == 2 and np.array_equal(result[pair][0], pair.value[0])
    assert np.allclose([*(result[x] for x in xs), result[pair][1]], [*map(polar, targets[[*range(8), 9]])], atol=1e-6)


def test_further_constraints():
    w, x = np.eye(3, 2) + 0.1 * normal(3, 2), cp.Symbol("X", manifold=cp.Stiefel(3, 2))
    result = cp.Problem(cp.Sum((x - w) ** 2), [x[2, 0] >= 0.3, x[0, 1] == 0]).solve(target="numpy")
    equalities = {
        "type": "eq",
        "fun": lambda v: [*(v.reshape(3, 2).T @ v.reshape(3, 2) - np.eye(2)).flat[[0, 1, 3]], v[1]],
    }
    constraints = [equalities, {"type": "ineq", "fun": lambda v: v[4] - 0.3}]
    peer = optimize.minimize(lambda v: ((v - w.ravel()) ** 2).sum(), w.ravel(), constraints=constraints, tol=1e-12)
    assert result.success and np.allclose(result.x, peer.x, atol=1e-5)


def test_covariance_is_in_the_tangent():
    x = cp.Symbol("X", value=normal(2, 4, 2), manifold=cp.Stiefel(4, 2))
    result = cp.Problem(cp.least_squares((x - x.value) / np.array([0.5, 3])[:, None, None])).solve(target="numpy")
    assert result.covariance(x).shape == (2, 5, 2, 5)
    assert np.allclose(result.covariance(x[1]), 9 * np.eye(5))
    assert np.trace(result.covariance(x[0].ravel())) == pytest.approx(5 / 4)


def test_a_long_sphere():
    w, x = normal(2, 100), cp.Symbol("x", (2, 100), manifold=cp.Sphere(100))
    result = cp.Problem(-cp.Sum(w * x)).solve(target="numpy")
    assert result.success and np.allclose(result[x], w / np.linalg.norm(w, axis=1, keepdims=True), atol=1e-6)


def test_a_users_retraction_with_a_factorisation():
    """Positive definite 7 × 7 matrices, moved by a step in their Cholesky factor."""
    rows, columns = np.tril_indices(7)
    places = np.zeros((7, 7), int)
    places[rows, columns] = np.arange(28)

    def retract(x, step):
        factor = cp.cholesky(x.reshape(7, 7)) + step[places] * np.tri(7)
        return (factor @ factor.T).ravel()

    wanted = np.eye(7) + np.cov(normal(7, 30))
    x = cp.Symbol("x", value=np.eye(7).ravel(), manifold=cp.Manifold(49, 28, retract))
    result = cp.Problem(cp.least_squares(x - wanted.ravel())).solve(target="numpy", method="lm")
    assert result.success and np.allclose(result[x], wanted.ravel())


@pytest.mark.parametrize("size", [2, 40])
def test_a_retraction_may_not_use_a_parameter(size):
    p = cp.Parameter("p", value=1.0)
    x = cp.Symbol("x", manifold=cp.Manifold(size, size, lambda x, step: x + p * step))
    with pytest.raises(cp.ModelError, match="only its arguments and constants"):
        cp.Problem(cp.Sum(x**2)).solve(target="numpy")
