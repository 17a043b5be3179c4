"""`Prior` and `marginalize`; and covariances from a sparse factor."""

import numpy as np
import pytest
import slam
from numpy.testing import assert_allclose

import caspar as cp
from caspar.analysis import covariance


@pytest.fixture
def only_from_the_factor(monkeypatch):
    monkeypatch.setattr(covariance.Covariance, "of", None)


@pytest.fixture(scope="module")
def model():
    return slam.Model()


@pytest.mark.parametrize(("poses", "closures"), [(6, 2), (90, 120)])
def test_covariances_are_blocks_of_the_inverse(model, poses, closures, only_from_the_factor):
    world = slam.World(poses, 4)
    params, solver = world.graph(closures), cp.Problem(model.cost).compile(target="cpu")
    result = solver.solve(world.start(), params=params)
    jacobian = slam.jacobian(result["poses"], result["marks"], params)[:, 3:]
    expected, rows = np.pad(np.linalg.inv(jacobian.T @ jacobian), (3, 0)), np.arange(poses)
    of_poses, close = expected[: 3 * poses, : 3 * poses].reshape(poses, 3, poses, 3), {"rtol": 1e-5, "atol": 1e-10}
    assert_allclose(result.covariance(model.poses, diagonal=True), of_poses[rows, :, rows], **close)
    assert_allclose(result.covariance(model.poses[[4, 1]], diagonal=True), of_poses[[4, 1], :, [4, 1]], **close)
    assert_allclose(result.covariance(model.poses[2:5]), of_poses[2:5, :, 2:5], **close)
    assert_allclose(result.covariance([model.poses, "marks"]), expected, **close)
    assert_allclose(result.covariance(model.marks[:, 1], diagonal=True), expected.diagonal()[-7::2], **close)
    chosen = np.r_[3 * poses + 2 : 3 * poses + 4, 3:6]
    del solver
    assert_allclose(result.covariance([model.marks[1], model.poses[1]]), expected[np.ix_(chosen, chosen)], **close)


def test_a_problem_of_fixed_size_agrees_by_either_path(monkeypatch):
    world, model = slam.World(12, 2), slam.Model(12, 2)
    params = world.graph(4) | {"held": (np.arange(12) == 0)[:, None]}
    result = cp.Problem(model.cost).solve(world.start(), params=params, target="cpu", options={"linear_solver": "ldlt"})
    shifted = model.marks + 0  # no longer a plain part of a symbol
    expected = result.covariance([model.poses[3], shifted[1]]), result.covariance(shifted, diagonal=True)
    monkeypatch.setattr(covariance.Covariance, "of", None)
    assert_allclose(result.covariance([model.poses[3], model.marks[1]]), expected[0], rtol=1e-9)
    assert_allclose(result.covariance(model.marks, diagonal=True), expected[1], rtol=1e-9)


@pytest.mark.parametrize("poses", [5, 200, 3000])
def test_a_free_gauge_has_no_covariance(model, poses):
    from caspar.analysis import kept_covariance

    solver = cp.Problem(model.cost).compile(target="cpu")
    for seed in range(6):
        world = slam.World(poses, 0, seed, lap=poses)
        world.poses[:, :2] *= poses / 10
        params = world.graph(poses // 4) | {"held": np.zeros(poses)}
        result = solver.solve({"poses": world.poses, "marks": []}, params=params, max_iter=2)
        for part, diagonal in ((model.poses[-1], False), (model.poses[poses // 2], False), (model.poses, True)):
            assert kept_covariance.covariance(result._info, result._raw, [part], diagonal) is None
    if poses == 5:
        with pytest.raises(cp.ModelError, match="rank-deficient"):
            result.covariance(model.poses[-1])


def test_ranges_have_a_covariance_unless_on_their_kink(monkeypatch):
    x, beacons, ranges = cp.Symbol("x", (None, 2)), np.array([[0.0, 0], [4, 0], [0, 4]]), cp.Parameter("r", (None, 3))
    solver = cp.Problem(cp.least_squares(cp.norm(x[:, None] - beacons, axis=-1) - ranges)).compile(target="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(covariance.Covariance, "of", None)
        result = solver.solve([[1.0, 1]], params={ranges: [[2.0, 3, 3]]})
        directions = (result[x] - beacons) / np.linalg.norm(result[x] - beacons, axis=1, keepdims=True)
        assert_allclose(result.covariance(x[0]), np.linalg.inv(directions.T @ directions))
    result = solver.solve([[1.0, 1]], params={ranges: [[-1.0, 4, 4]]})
    with pytest.raises(cp.ModelError, match="kink"), pytest.warns(cp.CasparWarning):
        result.covariance(x[0])


A, C = np.array([[0.95, 0.1], [-0.1, 0.9]]), np.array([[1.0, 0.5]])


def smoothed(y):
    """The states of x' = A x + 0.1 w and y = C x + 0.3 v, with x₀ near zero, by one least-squares solve."""
    n = len(y)
    steps = (np.kron(np.eye(n - 1, n, 1), np.eye(2)) - np.kron(np.eye(n - 1, n), A)) / 0.1
    matrix = np.r_[np.kron(np.eye(n), C) / 0.3, steps, np.eye(2, 2 * n)]
    inverse = np.linalg.inv(matrix.T @ matrix)
    return (inverse @ matrix[:n].T @ y / 0.3).reshape(n, 2), inverse[-2:, -2:]


@pytest.mark.parametrize("form", ["growing", "fixed size", "constraints"])
def test_a_linear_window_equals_the_full_solve(form):
    size = None if form == "growing" else 6
    x, y = cp.Symbol("x", (size, 2)), cp.Parameter("y", (size, 1))
    prior, noise, drop, constraints = cp.Prior(x[0]), (x[1:] - x[:-1] @ A.T) / 0.1, [x[0]], []
    if form == "constraints":
        w = cp.Symbol("w", (5, 2))
        constraints, noise, drop = [x[1:] == x[:-1] @ A.T + 0.1 * w], w, [x[0], w[0]]
    weight = {"growing": 1, "fixed size": 2, "constraints": cp.Parameter("weight", value=0.1)}[form]
    cost = weight * (prior + cp.least_squares(noise) + cp.least_squares((x @ C.T - y) / 0.3))
    problem = cp.Problem(cost, constraints)
    solver, data = problem.compile(target="cpu"), np.random.default_rng(0).normal(size=30)
    arrival = {prior.root: np.eye(2)}
    for k in range(6, 31):
        start, params = {x: np.ones((6, 2))}, {y: data[k - 6 : k, None], **arrival}
        result = solver.solve(start, params=params, tol=1e-12, max_iter=1 if form == "growing" else None)
        arrival = result.marginalize(prior, drop)
    states, last = smoothed(data)
    assert_allclose(result[x], states[-6:], atol=1e-9)
    assert_allclose(result[weight * cp.asexpr(1)] * result.covariance(x[-1]), last, rtol=1e-9)


@pytest.mark.parametrize("target", ["cpu", "numpy"])
def test_dropping_poses_and_landmarks_keeps_the_minimum_and_the_covariance(model, target):
    """The prior is on the second pose, on another by its index, and on a landmark; and one place is spare."""
    other = cp.Parameter("other", 2, value=[0, 0])
    prior = cp.Prior([model.poses[0], model.poses[other], model.marks[:1]])
    solver, world = cp.Problem(model.cost + prior).compile(target="cpu"), slam.World(8, 2)
    params = world.edges([*range(7), 0, 2], [*range(1, 8), 5, 7]) | {"held": np.arange(8) == 7}
    params |= world.sightings([0, 1, 0, 3, 6], [0, 0, 1, 1, 1])
    whole = solver.solve(world.start(), params=params, tol=1e-12)
    if target == "numpy":  # which compiles nothing, and so takes the rows from the whole Jacobian
        whole._info.kept, whole._info.target = None, target
    drop = [model.poses[0], model.marks[0]]
    with pytest.raises(cp.ModelError, match=r"also read poses\[5\]"):
        whole.marginalize(prior, drop)
    with pytest.raises(cp.ModelError, match=r"poses\[0\] is dropped"):
        whole.marginalize(prior, drop, [model.poses[1], model.poses[[0, 5]], model.marks[1:2]])
    values = whole.marginalize(prior, drop, onto=[model.poses[1], model.poses[[5, 5]], model.marks[1:2]])

    edges, sightings = params["i"] > 0, (params["seer"] > 0) & (params["seen"] > 0)
    left = {name: params[name][edges] - (name != "z") for name in "ijz"} | {"held": params["held"][1:], other: [4, 4]}
    left |= {name: params[name][sightings] - (name != "sighting") for name in ("seer", "seen", "sighting")}
    start = {"poses": whole["poses"][1:] + 0.01 * ~params["held"][1:, None], "marks": whole["marks"][1:]}
    part = solver.solve(start, params=left | values, tol=1e-12)
    assert_allclose(part.x, np.r_[whole["poses"][1:].ravel(), whole["marks"][1]], atol=1e-9)
    expected = solver.solve(world.start() | {"poses": whole["poses"]}, params=params).covariance(model.poses[1:])
    assert_allclose(part.covariance(model.poses), expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(("size", "target"), [(None, "numpy"), (4, "numpy"), (50, "numpy"), (4, "cpu")])
def test_whole_rows_are_taken_whatever_the_size_and_the_slopes(size, target):
    """Only one entry of a row reads the dropped unknown; or that with a slope of zero; or rows are concatenated."""
    u, c, start = cp.Symbol("u", (size,)), cp.Parameter("c", value=0.0), np.zeros(size or 4)
    prior, rows = cp.Prior(u[0]), [u[1:] - 1, u[1:] - u[:-1]]
    cases = [(cp.stack(rows, 1), 1.5), (u[1:] - c * u[:-1], 1), (cp.concatenate(rows), 0.5)]
    for r, information in cases[: 1 if target == "cpu" else 3]:
        result = cp.Problem(cp.least_squares(r) + prior).solve(start, params={prior.root: [[1]]}, target=target)
        assert result.marginalize(prior, u[0])[prior.root] ** 2 == pytest.approx(information)


def test_entries_that_a_mapped_function_joins_are_one_row_of_the_kept_factor(monkeypatch):
    monkeypatch.delattr("caspar.analysis.marginal_rows.WholeJacobian")
    u = cp.Symbol("u", (None, 1))
    prior, rows = cp.Prior(u[0]), cp.vmap(lambda a, b: cp.concatenate([np.eye(1) @ (b - 1), b - a]))(u[:-1], u[1:])
    result = cp.Problem(cp.least_squares(rows) + prior).solve(np.zeros((4, 1)), params={prior.root: [[1]]})
    assert result.marginalize(prior, u[0])[prior.root] ** 2 == pytest.approx(1.5)


def test_a_prior_on_a_sphere_and_an_unobserved_direction():
    """The dropped unknown's second entry is read by nothing."""
    up, bias = cp.Symbol("up", value=[0.3, 0, 1], manifold=cp.Sphere(3)), cp.Symbol("bias", (1, 2))
    readings, on = np.random.default_rng(0).normal([0.6, 0, 0.8], 0.05, (4, 3)), cp.Parameter("on", value=1.0)
    prior = cp.Prior(up)
    old = cp.least_squares(on * (up + bias[0, 0] - readings[:3])) + cp.least_squares(bias[:, 0])
    solver = cp.Problem(prior + old + cp.least_squares(up - readings[3])).compile(target="numpy")
    whole = solver.solve(tol=1e-12)
    part = solver.solve(params={on: 0, **whole.marginalize(prior, bias)}, tol=1e-12)
    assert_allclose(part[up], whole[up], atol=1e-9)


def test_what_is_refused():
    x, pose = cp.Symbol("x", (None, 2)), cp.SE2.symbol("pose", 3)
    for unknowns, message in [(x, "fixed number"), (2 * x[0], "takes symbols"), (pose.translation, "takes symbols")]:
        with pytest.raises(cp.ModelError, match=message):
            cp.Prior(unknowns)
    result = cp.Problem(cp.least_squares(x - 1)).solve(np.zeros((3, 2)), target="numpy")
    with pytest.raises(cp.ModelError, match="not part of the problem"):
        result.marginalize(cp.Prior(x[0]), x[0])
