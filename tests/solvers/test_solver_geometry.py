"""Unknowns on manifolds, and bundle adjustment in the forms that people write it."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import caspar as cp


def solve(objective, target="numpy", linear_solver="auto", **arguments):
    result = cp.Problem(objective).solve(target=target, options={"linear_solver": linear_solver}, **arguments)
    assert result.success, result.message
    return result


def register(target, linear_solver):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(50, 3))
    b = Rotation.from_rotvec([1, -1.5, 0.5]).apply(a) + [3, 2, 1] + 0.05 * rng.normal(size=a.shape)
    rotation, _ = Rotation.align_vectors(b - b.mean(axis=0), a - a.mean(axis=0))
    pose = cp.SE3.symbol("pose")
    found = solve(cp.least_squares(pose @ a - b), target, linear_solver)[pose]
    assert_allclose(Rotation.from_quat(found[3:]).as_matrix(), rotation.as_matrix(), atol=1e-6)
    assert_allclose(found[:3], b.mean(axis=0) - rotation.apply(a.mean(axis=0)), atol=1e-6)
    assert_allclose(np.linalg.norm(found[3:]), 1, rtol=1e-15)


def test_registration(target):
    register(target, "auto")


@pytest.mark.parametrize("linear_solver", ["cholesky", "pcg"])
def test_registration_with_other_linear_solvers(linear_solver):
    register("numpy", linear_solver)


def pose_graph(group, target, linear_solver):
    rng, n = np.random.default_rng(0), 12
    truth = group(cp.evaluate(group.exp(rng.normal(size=(n, group.dof)))))
    i, j = np.r_[np.arange(n), 0, 3, 2], np.r_[np.roll(np.arange(n), 1), 6, 9, 7]
    measured = group(cp.evaluate(truth[i].inverse() @ truth[j]))
    fixed = np.arange(n)[:, None] == 0
    start = cp.evaluate(truth @ group.exp(0.2 * rng.normal(size=(n, group.dof)) * ~fixed))
    poses = group.symbol("poses", value=start, fixed=fixed)
    errors = (measured.inverse() @ poses[i].inverse() @ poses[j]).log()
    result = solve(cp.least_squares(errors), target, linear_solver)
    assert_allclose(result[poses.matrix()], cp.evaluate(truth.matrix()), atol=1e-8)
    assert_array_equal(result[poses][0], poses.value[0])


def test_planar_pose_graph(target):
    pose_graph(cp.SE2, target, "pcg")


@pytest.mark.parametrize(
    ("group", "linear_solver"),
    [(cp.SO2, "auto"), (cp.SE2, "cholesky"), (cp.SO3, "pcg"), (cp.SE3, "qr"), (cp.SE3, "pcg"), (cp.Sim3, "auto")],
)
def test_pose_graphs(group, linear_solver):
    pose_graph(group, "numpy", linear_solver)


@pytest.mark.parametrize("linear_solver", ["qr", "cholesky", "pcg", "schur"])
def test_a_manifold_of_ones_own(linear_solver):
    def turn(x, step):
        return cp.cos(step[0]) * x + cp.sin(step[0]) * cp.stack([-x[1], x[0]])

    goals = np.random.default_rng(0).normal(size=(40, 2))
    goals *= np.linspace(0.7, 1.3, 40)[:, None] / np.linalg.norm(goals, axis=1, keepdims=True)
    x = cp.Symbol("x", value=np.tile([1.0, 0], (40, 1)), manifold=cp.Manifold(2, 1, turn))
    result = solve(cp.least_squares(x - goals), linear_solver=linear_solver)
    assert_allclose(result[x], goals / np.linalg.norm(goals, axis=1, keepdims=True), atol=1e-4)


def scene(cameras=4, points=14, seed=0):
    """BAL's camera: a rotation vector, a translation, a focal length and two distortions."""
    rng = np.random.default_rng(seed)
    c = rng.normal(size=(cameras, 9)) * [0.3, 0.3, 0.3, 1, 1, 0.5, 0, 0, 0] + [0, 0, 0, 0, 0, -6, 5, 0.02, 0]
    p = rng.normal(size=(points, 3))
    i, j = np.nonzero((np.arange(cameras)[:, None] + np.arange(points)) % 7)
    order = rng.permutation(len(i))
    s = SimpleNamespace(cameras=c, points=p + 0.05 * rng.normal(size=p.shape), i=i[order], j=j[order], pixels=0)
    s.pixels = errors_in_numpy(s, c, p) + 0.01 * rng.normal(size=(len(i), 2))
    return s


def project(local, lens):
    p = -local[..., :2] / local[..., 2:]
    n = (p * p).sum(axis=-1, keepdims=True)
    return lens[..., :1] * (1 + n * (lens[..., 1:2] + n * lens[..., 2:])) * p


def errors_in_numpy(s, cameras, points):
    c = cameras[s.i]
    return project(Rotation.from_rotvec(c[:, :3]).apply(points[s.j]) + c[:, 3:6], c[:, 6:]) - s.pixels


def by_group(w, point):
    return cp.SO3.exp(w) @ point


def by_rodrigues(w, point):
    angle = cp.sqrt(w @ w)
    k = w / angle
    turned = point * cp.cos(angle) + cp.cross(k, point) * cp.sin(angle) + k * (k @ point) * (1 - cp.cos(angle))
    return cp.where(w @ w > 1e-20, turned, point + cp.cross(w, point))


def errors(s, cameras, points, rotate=by_group):
    def reprojection(camera, point, pixel):
        return project(rotate(camera[:3], point) + camera[3:6], camera[6:]) - pixel

    return cp.vmap(reprojection)(cameras[s.i], points[s.j], s.pixels)


def least_cost(residuals, *start, **options):
    """By SciPy, from some arrays."""
    ends = np.cumsum([x.size for x in start])

    def of_flat(x):
        return np.ravel(residuals(*(part.reshape(like.shape) for part, like in zip(np.split(x, ends), start))))

    x0 = np.concatenate([x.ravel() for x in start])
    return scipy.optimize.least_squares(of_flat, x0, x_scale="jac", ftol=1e-10, **options).cost


def known_lenses(s, poses):
    return np.hstack([poses, s.cameras[:, 6:]])


LENS = np.arange(9) >= 6


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_bundle_adjustment(target, dtype):
    s = scene(5, 40)
    cameras, points = cp.Symbol("cameras", value=s.cameras), cp.Symbol("points", value=s.points)
    prior = 0.1 * (cameras - s.cameras)
    result = solve(cp.least_squares(errors(s, cameras, points)) + cp.least_squares(prior), target, dtype=dtype)

    def residuals(c, p):
        return np.append(errors_in_numpy(s, c, p), 0.1 * (c - s.cameras))

    assert result.linear_solver == "schur"
    assert_allclose(result.cost, least_cost(residuals, s.cameras, s.points), rtol=1e-5)
    assert_allclose(result.cost, 0.5 * np.sum(residuals(result[cameras], result[points]) ** 2), rtol=1e-11)


@pytest.mark.parametrize("linear_solver", ["schur", "pcg", "qr", "cholesky"])
def test_a_free_gauge_with_unseen_blocks_and_repeated_observations(linear_solver):
    s = scene()
    s.i, s.j, s.pixels = np.r_[s.i, s.i[:9]], np.r_[s.j, s.j[:9]], np.r_[s.pixels, s.pixels[:9] + 0.01]
    s.cameras, s.points = np.r_[s.cameras, np.ones((1, 9))], np.r_[s.points, np.ones((2, 3))]
    cameras, points = cp.Symbol("cameras", value=s.cameras, fixed=LENS), cp.Symbol("points", value=s.points)
    result = solve(cp.least_squares(errors(s, cameras, points)), linear_solver=linear_solver)
    best = least_cost(lambda c, p: errors_in_numpy(s, known_lenses(s, c), p), s.cameras[:, :6], s.points)
    assert_allclose(result.cost, best, rtol=1e-5)
    assert_array_equal(result[cameras][-1], 1)
    assert_array_equal(result[points][-2:], 1)
    assert_array_equal(result[cameras][:, LENS], s.cameras[:, LENS])


def test_poses_on_the_group_with_a_shared_lens_and_a_loss(target):
    s = scene()
    s.pixels[::11] += 0.3
    start = np.hstack([s.cameras[:, 3:6], Rotation.from_rotvec(s.cameras[:, :3]).as_quat()])
    poses = cp.SE3.symbol("poses", value=start, fixed=np.arange(4)[:, None] < 2)
    lens, points = cp.Symbol("lens", value=[5.1, 0, 0]), cp.Symbol("points", value=s.points)
    r = project(poses[s.i] @ points[s.j], lens) - s.pixels
    result = solve(cp.least_squares(r, cp.SoftL1(0.2)), target)

    def residuals(free, lens, points):
        r = errors_in_numpy(s, np.hstack([np.r_[s.cameras[:2, :6], free], np.tile(lens, (4, 1))]), points)
        return r * np.sqrt(2 / (np.sqrt(1 + (r * r).sum(axis=1, keepdims=True) / 0.04) + 1))

    assert result.linear_solver == "schur"
    assert_allclose(result.cost, least_cost(residuals, s.cameras[2:, :6], lens.value, s.points), rtol=1e-5)
    assert_array_equal(result[poses][:2], poses.value[:2])


@pytest.mark.parametrize("target", ["numpy", "cpu"])
def test_rodrigues_by_hand_from_no_rotation(target):
    s = scene()
    s.cameras[1, :3] = 0
    cameras, points = cp.Symbol("cameras", value=s.cameras, fixed=LENS), cp.Symbol("points", value=s.points)
    result = solve(cp.least_squares(errors(s, cameras, points, by_rodrigues)), target)
    best = least_cost(lambda c, p: errors_in_numpy(s, known_lenses(s, c), p), s.cameras[:, :6], s.points)
    assert_allclose(result.cost, best, rtol=1e-5)


@pytest.mark.parametrize("unknown", ["cameras", "points"])
def test_one_side_is_known(unknown):
    s = scene(6, 20)
    given = {"cameras": s.cameras, "points": s.points}
    symbols = {name: cp.Symbol(name, value=value) for name, value in given.items()}
    prior = symbols[unknown] - given[unknown]
    objective = cp.least_squares(errors(s, **symbols)) + cp.least_squares(0.1 * prior)
    result = cp.Problem(objective, variables=[symbols[unknown]]).solve(target="numpy")
    best = least_cost(
        lambda x: np.append(errors_in_numpy(s, **given | {unknown: x}), 0.1 * (x - given[unknown])), given[unknown]
    )
    assert result.success
    assert_allclose(result.cost, best, rtol=1e-6)


def test_points_within_bounds_and_cameras_tied_together():
    s = scene()
    s.points = s.points.clip(-0.9, 0.9)
    poses, points = cp.Symbol("poses", value=s.cameras[:, :6]), cp.Symbol("points", value=s.points, lower=-1, upper=1)
    r = errors(s, cp.concatenate([poses, s.cameras[:, 6:]], axis=1), points)
    result = solve(cp.least_squares(r) + cp.least_squares(0.1 * cp.diff(poses, axis=0)) + 0.5 * cp.Sum(poses[0] ** 2))
    limit = np.r_[np.full(24, np.inf), np.ones(s.points.size)]
    best = least_cost(
        lambda c, p: np.r_[errors_in_numpy(s, known_lenses(s, c), p).ravel(), 0.1 * np.diff(c, axis=0).ravel(), c[0]],
        result[poses],
        result[points] * 0.999,
        bounds=(-limit, limit),
    )
    assert result.linear_solver == "schur"
    assert np.abs(result[points]).max() <= 1
    assert_allclose(result.cost, best, rtol=1e-4)


def test_priors_on_single_points_do_not_prevent_elimination():
    s = scene()
    cameras, points = cp.Symbol("cameras", value=s.cameras, fixed=LENS), cp.Symbol("points", value=s.points)
    priors = sum(cp.least_squares(points[k] - s.points[k]) for k in range(3))
    result = solve(cp.least_squares(errors(s, cameras, points)) + priors)

    def residuals(c, p):
        return np.append(errors_in_numpy(s, known_lenses(s, c), p), (p - s.points)[:3])

    assert result.linear_solver == "schur"
    assert_allclose(result.cost, least_cost(residuals, s.cameras[:, :6], s.points), rtol=1e-5)


def test_observations_that_change_between_solves(target):
    first, second = scene(), scene(seed=1)
    second.i, second.j, second.pixels = second.i[3:], second.j[3:], second.pixels[3:]
    data = SimpleNamespace(i=cp.Parameter("i", (None,)), j=cp.Parameter("j", (None,)))
    data.pixels, known = cp.Parameter("pixels", (None, 2)), cp.Parameter("known", (4, 9))
    poses, points = cp.Symbol("poses", (4, 6)), cp.Symbol("points", (14, 3))
    r = errors(data, cp.concatenate([poses, known[:, 6:]], axis=1), points)
    solver = cp.Problem(cp.least_squares(r)).compile(target=target)
    shuffled = SimpleNamespace(**vars(second) | {key: getattr(second, key)[::-1] for key in ("i", "j", "pixels")})
    shifted = SimpleNamespace(**vars(shuffled) | {"pixels": shuffled.pixels * 1.01})
    for s in (first, second, shuffled, shifted):
        params = {"i": s.i, "j": s.j, "pixels": s.pixels, "known": s.cameras}
        result = solver.solve({poses: s.cameras[:, :6], points: s.points}, params=params)
        best = least_cost(lambda c, p, s=s: errors_in_numpy(s, known_lenses(s, c), p), s.cameras[:, :6], s.points)
        assert result.success
        assert_allclose(result.cost, best, rtol=1e-5)
    with pytest.raises(cp.ModelError, match="Index 14 in row 0 of 'j'"):
        solver.solve(params=params | {"j": np.r_[14, s.j[1:]]})


@pytest.mark.parametrize("linear_solver", ["qr", "pcg"])
def test_a_symbol_for_each_pose(linear_solver):
    poses = [cp.SE2.symbol(f"pose{k}", fixed=k == 0) for k in range(4)]
    length, step = cp.Symbol("length"), cp.SE2([1, 0, np.pi / 2])
    moves = sum(cp.least_squares((step.inverse() @ a.inverse() @ b).log()) for a, b in pairwise(poses))
    result = solve(moves + (length - poses[2].translation[1]) ** 2, linear_solver=linear_solver)
    assert_allclose([result[pose.translation] for pose in poses], [[0, 0], [1, 0], [1, 1], [0, 1]], atol=1e-8)
    assert_allclose(result[length], 1)


@pytest.mark.cuda
def test_a_problem_large_enough_to_be_sorted_on_the_gpu():
    import cupy

    s = scene(8, 100_000)
    fixed, upper = np.arange(100_000)[:, None] % 10 == 0, s.points + 0.1
    cameras = cp.Symbol("cameras", value=s.cameras, fixed=LENS)
    points = cp.Symbol("points", value=s.points, fixed=fixed, upper=upper)
    problem = cp.Problem(cp.least_squares(errors(s, cameras, points), cp.Huber(1.0)))
    expected = problem.solve(target="cpu", max_iter=4)
    for options in ({}, {"block_size": 256, "max_registers": 128, "stream": cupy.cuda.Stream()}):
        result, again = (problem.solve(target="cuda", max_iter=4, options=options) for _ in range(2))
        assert_allclose(result.history.cost, expected.history.cost, rtol=1e-4)
        assert_allclose(result[problem.objective], result.cost, rtol=1e-10)
        assert_array_equal(result.x, again.x)
        assert_array_equal(result[points][::10], s.points[::10])
        assert (result[points] <= upper).all()


def test_the_bits_do_not_depend_on_the_threads():
    s = scene(8, 3000)
    cameras, points = cp.Symbol("cameras", value=s.cameras), cp.Symbol("points", value=s.points)
    problem = cp.Problem(cp.least_squares(errors(s, cameras, points)))
    one, three = (problem.solve(target="cpu", max_iter=3, options={"threads": n}) for n in (1, 3))
    assert_allclose(one.cost, 0.5 * np.sum(errors_in_numpy(s, one[cameras], one[points]) ** 2), rtol=1e-11)
    assert one.cost < 0.1 * one.initial_cost
    assert_array_equal(one.x, three.x)
    assert_array_equal(one.history.cost, three.history.cost)
