import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

import caspar as cp
from caspar.compiler.lower.lowering import Lowering
from caspar.ir.scalar import walk
from caspar.ir.stages import finish

GROUPS = [cp.SO2, cp.SE2, cp.SO3, cp.SE3, cp.Sim3]
every_group = pytest.mark.parametrize("G", GROUPS)
TURN = {cp.SO2: slice(0, 1), cp.SE2: slice(2, 3), cp.SO3: slice(0, 3), cp.SE3: slice(3, 6), cp.Sim3: slice(3, 6)}


def close(e, expected, tol=1e-13):
    actual = cp.evaluate(e)
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=tol, atol=tol, equal_nan=False)


def hat(G, tangent):
    """The matrix of the Lie algebra."""
    n, w = G.dimension, tangent[TURN[G]]
    m = np.zeros((n + 1, n + 1))
    m[:n, :n] = [[0, -w[0]], [w[0], 0]] if n == 2 else np.cross(np.eye(3), w)
    if G in (cp.SO2, cp.SO3):
        return m[:n, :n]
    m[:n, n] = tangent[:n]
    m[:n, :n] += np.eye(n) * (tangent[6] if G is cp.Sim3 else 0)
    return m


def tangents(G, angles, seed=0):
    t = np.random.default_rng(seed).uniform(-1, 1, (len(angles), G.dof))
    t[:, TURN[G]] *= (np.asarray(angles) / np.linalg.norm(t[:, TURN[G]], axis=1))[:, None]
    return t


def sample(G, seed, n=4):
    """Elements that do not fold to constants, and their matrices."""
    t = tangents(G, np.linspace(0.3, 2.9, n), seed)
    return G.symbol(f"g{seed}", value=cp.evaluate(G.exp(t))), np.array([expm(hat(G, x)) for x in t])


def moved(G, matrices, points):
    n = G.dimension
    return np.einsum("...ij,...j->...i", matrices[..., :n, :n], points) + matrices[..., :n, n:].sum(-1)


def operations(e):
    (stage,) = finish([Lowering().stage([e])])
    return [node.op for node in walk.nodes([value for rule in stage.rules for value in rule.values])]


@every_group
def test_exp_and_log(G):
    t = tangents(G, [0, 1e-200, 1e-8, 0.1, 0.3, 0.6, 2, np.pi - 1e-9])
    close(G.exp(t).matrix(), [expm(hat(G, x)) for x in t])
    close(G.exp(t).log(), t)
    close(G.identity().log(), np.zeros(G.dof), 0)


@every_group
def test_log_takes_the_shortest_way(G):
    g = G.exp(tangents(G, [np.pi, 4, 2 * np.pi, 7, 40]))
    close(cp.norm(g.log()[:, TURN[G]], axis=1), [np.pi, 2 * np.pi - 4, 0, 7 - 2 * np.pi, 40 - 12 * np.pi])
    close(G.exp(g.log()).matrix(), cp.evaluate(g.matrix()))


@every_group
def test_products_inverses_and_points(G):
    (a, A), (b, B) = sample(G, 1), sample(G, 2)
    points = np.random.default_rng(3).normal(size=(4, G.dimension))
    close((a @ b).matrix(), A @ B)
    close(a.inverse().matrix(), np.linalg.inv(A))
    close((a.inverse() @ b).matrix(), np.linalg.inv(A) @ B)
    close(a.inverse().inverse() @ points, moved(G, A, points))
    close(a[1] @ points, moved(G, A[1], points))
    close(a @ list(points[0]), moved(G, A, points[0]))
    close((a[:, None] @ b[:3]).matrix(), A[:, None] @ B[:3])
    close(G.from_matrix(A).matrix(), A)
    close(G.from_matrix(a.matrix()).log(), cp.evaluate(a.log()))


def jet(e, s):
    return [cp.evaluate(x) for x in (e, e.grad(s), e.hessian(s))]


def exact_exp(G, t):
    """exp(T) with its first and second derivatives along V, as blocks of one exponential, in 30 digits."""
    direction = np.linspace(1, -0.7, G.dof)
    T, V = hat(G, t), hat(G, direction)
    n, big = len(T), np.kron(np.eye(3), T) + np.kron(np.diag([1.0, 2.0], 1), V)
    with mpmath.workdps(30):
        term = total = np.eye(n, 3 * n).astype(object) * mpmath.mpf(1)
        for k in range(1, 20 + int(8 * np.linalg.norm(T[:3, :3]))):
            term = term @ big / k
            total = total + term
    return direction, np.split(total.astype(float), 3, axis=1)


@pytest.mark.parametrize("G", GROUPS[1:])
def test_two_derivatives_on_both_sides_of_every_switch(G):
    t = tangents(G, [0, 1e-9, 1e-4, 0.02, 0.1248, 0.1249, 0.4999, 0.5001, 1, np.pi - 1e-7])
    if G is cp.Sim3:
        t = np.concatenate([t[[0, 2, 5, 7, 9]]] * 4)
        t[:, 6] = np.repeat([0, 1e-6, 0.4999, -0.5001], 5)
    directions, exact = zip(*[exact_exp(G, x) for x in t])
    s = cp.Symbol("s", value=0.0)
    g, exact = G.exp(t + s * directions[0]), np.swapaxes(exact, 0, 1)
    weights = np.random.default_rng(0).uniform(-1, 1, exact.shape[2:])  # one mixture of the entries, for speed
    e = (g.matrix() * weights).sum((1, 2))
    assert_allclose(jet(e, s), (exact * weights).sum((2, 3)), rtol=0, atol=5e-14)
    # log must undo the same curve, given here by its Taylor polynomial.
    x, dx, ddx = jet(g.data, s)
    weights = np.linspace(0.5, 1, G.dof)
    e = G(x + s * dx + s**2 / 2 * ddx).log() @ weights
    assert_allclose(jet(e, s), [t @ weights, directions @ weights, np.zeros(len(t))], rtol=0, atol=5e-14)


def test_squared_angle_at_zero():
    t = cp.Symbol("t", value=0.0)
    w = cp.SO3.exp((0, 0, t)).log()
    for e in (w @ w, cp.norm(w) ** 2):
        close([e, e.grad(t), e.hessian(t)], [0, 0, 2], 0)


def test_half_a_turn():
    turn = cp.SO3.from_matrix([[0, 1, 0], [1, 0, 0], [0, 0, -1]])
    w = cp.evaluate(turn.log())
    assert_allclose(w * np.sign(w[0]), [np.pi / 2**0.5, np.pi / 2**0.5, 0], atol=1e-15)
    x = cp.SO3.symbol("x", value=[1, 0, 0, 0])
    close(x.log().jacobian(x), [[1, 0, 0], [0, 0, -np.pi / 2], [0, np.pi / 2, 0]])


def test_storage_and_parts():
    rotations, t, s = Rotation.random(40, 0), np.arange(120.0).reshape(40, 3), np.linspace(0.5, 2, 40)
    q = rotations.as_quat()
    close(cp.SO3(q).matrix(), rotations.as_matrix())
    close(cp.SO3.from_matrix(rotations.as_matrix()).log(), rotations.as_rotvec())
    close(cp.SE3.from_parts(cp.SO3(q), t), np.c_[t, q])
    close(cp.SE3.from_matrix(np.c_[np.eye(3), [1, 2, 3]]), [1, 2, 3, 0, 0, 0, 1])
    close(cp.SE2.from_parts(0.5, t[:, :2]), np.c_[t[:, :2], np.full(40, 0.5)])
    close(cp.SO2(7.0).angle, 7 - 2 * np.pi)
    g = cp.Sim3.from_parts(q, t, s)
    for e, expected in [(g, np.c_[t, q, s]), (g.translation, t), (g.rotation, q), (g.scale, s)]:
        close(e, expected)


@pytest.mark.parametrize("G", GROUPS[2:])
@pytest.mark.parametrize("factor", [-1, 3, -0.01])
def test_length_and_sign_of_a_quaternion_do_not_matter(G, factor):
    unit = cp.evaluate(G.exp(tangents(G, [0, 0.05, 1, 3])))
    other = unit.copy()
    other[:, slice(0, 4) if G is cp.SO3 else slice(3, 7)] *= factor
    p = cp.Parameter("p", value=unit)
    g = G(p)
    e = cp.concatenate([g.log(), g @ [1, 2, 3], (g.inverse() @ g[::-1]).log(), g.rotation.quaternion**2], 1)
    assert_allclose(cp.evaluate(e, {p: other}), cp.evaluate(e), atol=1e-13)


@every_group
def test_derivatives_are_by_a_step_on_the_right(G):
    poses, matrices = sample(G, 4)
    x, n = G.symbol("x", value=poses.value[2]), G.dimension
    point, basis = np.arange(1.0, n + 1), [hat(G, e) for e in np.eye(G.dof)]
    slopes = np.stack([moved(G, matrices[2] @ a, point) for a in basis], -1)
    close((x @ point).jacobian(x), slopes)
    curvature = [[moved(G, matrices[2] @ (a @ b + b @ a) / 2, point)[0] for a in basis] for b in basis]
    close((x @ point)[0].hessian(x), curvature)
    close((poses[2] @ point).jacobian(poses), slopes[:, None] * np.eye(4)[2, :, None])
    close((poses[2] @ point).jacobian(poses[2]), slopes)
    close(cp.vmap(lambda pose: (pose @ point).jacobian(pose))(poses)[2], slopes)
    close((G(x.value).inverse() @ x).log().jacobian(x), np.eye(G.dof))


@every_group
def test_a_step_of_zero_folds_away(G):
    x = G.symbol("x")
    used = set(operations((x @ cp.Parameter("p", G.dimension)).jacobian(x)))
    assert not used & {"select", "sqrt", "root", "exp"} and (G.dimension == 2 or "sin" not in used)


@pytest.mark.parametrize("G", GROUPS[2:])
def test_exp_has_one_root_sine_and_cosine(G):
    used = operations(G.exp(cp.Symbol("t", G.dof)).data)
    assert used.count("sqrt") + used.count("root") == used.count("sin") == used.count("cos") == 1


def test_retraction_normalises():
    x, _ = sample(cp.SE3, 5)
    drifted, steps = cp.Parameter("x", value=x.value * (1 + 1e-9)), tangents(cp.SE3, [0, 0.1, 1, 2])
    steps[0] = 0
    result = cp.evaluate(x.data.manifold.move(drifted, cp.asexpr(steps)))
    assert_array_equal(result[0], drifted.value[0])
    assert_allclose(np.linalg.norm(result[1:, 3:], axis=1), 1, rtol=5e-16)
    close(x @ cp.SE3.exp(steps), result, 1e-8)


def test_leading_axes():
    poses, matrices = sample(cp.SE3, 6, n=5)
    assert len(poses) == 5 and poses.shape == (5,) and poses[0].shape == () and len(list(poses)) == 5
    for key in [-1, slice(1, None, 2), np.array([[4, 0], [0, 2]]), np.arange(5) > 2, (..., 1), (None, 2)]:
        close(poses[key].translation, matrices[:, :3, 3][(*key, slice(None)) if isinstance(key, tuple) else key])
    index = cp.Parameter("index", (None,), value=[3, 3, 1])
    close((poses[index] @ poses[0]).matrix(), matrices[[3, 3, 1]] @ matrices[0])
    between = cp.vmap(lambda a, b: a.inverse() @ b)(poses[:-1], poses[1:])
    close(between.matrix(), np.linalg.inv(matrices[:-1]) @ matrices[1:])
    close(cp.SE3([poses[1], poses[0]]).matrix(), matrices[[1, 0]])
    assert_array_equal(cp.evaluate(poses.log(), {poses: cp.SE3.identity(5)}), np.zeros((5, 6)))


def test_formulas_print_as_written():
    a, b, w = cp.SE3.symbol("a"), cp.SE3.symbol("b"), cp.Symbol("w", 3)
    assert str((a.inverse() @ b).log()) == "SE3.log(SE3.inverse(a) @ b)"
    assert str(cp.SO3.exp(w) @ [1, 2, 3]) == "SO3.exp(w) @ [1, 2, 3]"


def test_starts_are_normalised():
    unit = Rotation.random(50, 1).as_quat()
    assert_array_equal(cp.SO3.symbol("q", value=unit).value, unit)
    assert_allclose(cp.SO3.symbol("q", value=-1e200 * unit).value, -unit, rtol=1e-15)
    x = cp.SE3.symbol("x", fixed=[1, 1, 1, 0, 0, 0])
    assert_array_equal(x.value, [0, 0, 0, 0, 0, 0, 1])
    x.value = [1, 2, 3, 0, 0, -2, 0]
    assert_array_equal(x.value, [1, 2, 3, 0, 0, -1, 0])
    assert_array_equal(cp.SO2.symbol("angle", value=0.5).value, [0.5])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cp.SO3.symbol("q", value=[[0, 0, 0, 1], [0, 0, 0, 0]]), "quaternion.*row 1 of 'q'"),
        (lambda: cp.SE3.symbol("x", value=[[0, 0, 0, np.nan, 0, 0, 1]]), "quaternion.*row 0 of 'x'"),
        (lambda: cp.Sim3.symbol("x", value=[[0, 0, 0, 0, 0, 0, 1, -1]]), "scale.*row 0 of 'x'"),
        (lambda: cp.Sim3.from_parts([0, 0, 0, 1], [0, 0, 0], 0), "scale"),
        (lambda: cp.SO3(np.zeros((2, 4))), "quaternion.*row 0 of the array"),
        (lambda: cp.SE3.symbol("x", value=np.ones((2, 6))), r"\(n, 7\); got \(2, 6\)"),
        (lambda: cp.SE3.symbol("x", fixed=[True] * 7), r"\(7,\).*\(6,\)"),
        (lambda: cp.SE3(np.ones(6)), r"7\); got \(6,\)"),
        (lambda: cp.SE3.exp(np.ones(7)), r"6\); got \(7,\)"),
        (lambda: cp.SO3.exp(cp.SE2.identity()), "element of SE2"),
        (lambda: cp.SE3.identity() @ np.ones((3, 5)), r"3\); got \(3, 5\)"),
        (lambda: cp.SO3.identity() @ cp.SE2.identity(), "SO3 with SE2"),
        (lambda: cp.SE3.identity(2) @ cp.SE3.identity(3), "broadcast"),
        (lambda: cp.SE3.identity()[0], "no axis"),
        (lambda: cp.SO3.from_matrix(np.eye(4)), r"3, 3\); got \(4, 4\)"),
        (lambda: cp.SO3.from_matrix([np.eye(3), -np.eye(3)]), "determinant 1.*row 1"),
        (lambda: cp.SE3.from_matrix(np.diag([2.0, 2, 2, 1])), "orthogonal"),
        (lambda: cp.SE2.from_matrix([[1, 0, 0], [0, 1, 0], [4, 5, 1]]), "transposed"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(cp.ModelError, match=message):
        build()
