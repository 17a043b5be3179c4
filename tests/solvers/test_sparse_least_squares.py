import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import lsq_linear

import caspar as cp
from caspar import formats
from caspar.errors import ModelError

LDLT = {"linear_solver": "ldlt"}
GTSAM = {"intel": 22.5021165, "M3500": 68.9574391, "CSAIL": 20.2754417, "parking-garage": 0.6341924}


def test_bounds_and_fixed_entries(target):
    n, rng = 40, np.random.default_rng(0)
    data, fixed = rng.normal(size=n), np.arange(n) == 7
    x = cp.Symbol("x", value=np.zeros(n), lower=-0.3, upper=0.4, fixed=fixed)
    problem = cp.Problem(cp.least_squares(x - data) + cp.least_squares(x[1:] - x[:-1]))
    result = problem.solve(target=target, options=LDLT)
    matrix = np.vstack([np.eye(n), np.diff(np.eye(n), axis=0)])[:, ~fixed]
    expected = lsq_linear(matrix, np.r_[data, np.zeros(n - 1)], (-0.3, 0.4), "bvls").x
    assert result.success and result["x"][7] == 0
    np.testing.assert_allclose(result["x"][~fixed], expected, atol=1e-7)


def test_edges_that_change_between_solves_and_may_join_an_unknown_to_itself(target):
    n, rng = 36, np.random.default_rng(1)
    x, data = cp.Symbol.vector("x", n), rng.normal(size=n)
    edges = cp.Parameter("edges", value=rng.integers(n, size=(50, 2)))
    cost = cp.least_squares(x - data) + cp.least_squares(x[edges[:, 0]] + 2 * x[edges[:, 1]] - 1)
    solver = cp.Problem(cost).compile(target=target, options=LDLT)
    for _ in range(2):
        pairs = np.r_[[[3, 3]], rng.integers(n, size=(49, 2))]
        matrix = np.vstack([np.eye(n), np.eye(n)[pairs[:, 0]] + 2 * np.eye(n)[pairs[:, 1]]])
        result = solver.solve(params={"edges": pairs}, max_iter=1)
        np.testing.assert_allclose(result["x"], np.linalg.lstsq(matrix, np.r_[data, np.ones(50)])[0], atol=1e-8)
    with pytest.raises(IndexError, match="out of range"):
        solver.solve(params={"edges": pairs + n})


def test_rows_joined_by_a_running_sum_are_refused():
    x = cp.Symbol.vector("x", 200)
    with pytest.raises(ModelError, match="few unknowns"):
        cp.Problem(cp.least_squares(x - np.cumsum(cp.sin(x)))).compile(options=LDLT)


def chain(n):
    x = cp.Symbol("x", value=np.full(n, 0.5))
    return cp.least_squares(10 * (x[1:] - x[:-1] ** 2)) + cp.least_squares(1 - x)


def filtered(n, taps):
    x = cp.Symbol("x", n)
    return cp.least_squares(sum(x[k : n - taps + 1 + k] / (2 + k) for k in range(taps)) - 1)


def random_graph(n):
    x, (a, b) = cp.Symbol.vector("x", n), np.random.default_rng(0).integers(n, size=(2, 8 * n))
    return cp.least_squares(x[a] - x[b]) + cp.least_squares(x - 1)


def random_matrix(n):
    x, columns = cp.Symbol("x", n), np.random.default_rng(0).integers(n, size=20 * n)
    return cp.least_squares(sparse.csr_array((np.ones(20 * n), columns, np.arange(0, 20 * n + 1, 5))) @ x - 1)


def landmarks(n, odometry=True):
    poses, points, seen = cp.Symbol("poses", (n, 2)), cp.Symbol("points", (3 * n, 2)), np.arange(6 * n)
    cost = cp.least_squares(points[seen // 2] - poses[(seen + 3) // 6 % n] - 1) + cp.least_squares(poses[0])
    return cost + cp.least_squares(poses[1:] - poses[:-1] - 1) if odometry else cost


@pytest.mark.parametrize(
    "cost, expected",
    [
        (lambda: chain(20), "qr"),
        (lambda: chain(50), "ldlt"),
        (lambda: chain(456), "ldlt"),
        (lambda: chain(2000), "ldlt"),
        (lambda: filtered(2000, 25), "ldlt"),
        (lambda: filtered(150_000, 3), "ldlt"),
        (lambda: random_graph(4000), "pcg"),
        (lambda: random_matrix(4000), "pcg"),
        (lambda: landmarks(300), "ldlt"),
        (lambda: landmarks(300, odometry=False), "schur"),
    ],
)
def test_auto_follows_the_structure(cost, expected):
    assert cp.Problem(cost()).compile(target="numpy")._executable.algorithm.linear_solver == expected


@pytest.mark.cuda
@pytest.mark.parametrize("name", GTSAM)
def test_pose_graphs_reach_gtsams_costs_on_a_gpu(data, name):
    result = formats.read(data / "g2o" / f"{name}.g2o.xz").problem.solve(target="cuda")
    assert result.success and result.linear_solver == "ldlt" and result.nit < 12
    assert result.cost == pytest.approx(GTSAM[name], rel=1e-7)


def constrained_bundle(count):
    """Five cameras turn and shift points in a plane, and each sees them all."""
    rng = np.random.default_rng(0)
    angles, shifts, truth = rng.normal(0, 0.3, 5), rng.normal(size=(5, 2)), rng.normal(size=(count, 2))
    angles[0] = shifts[0] = 0
    cameras, points = cp.Symbol("cameras", value=np.c_[angles, shifts]), cp.Symbol("points", value=truth, lower=-1.5)

    def seen(camera, point):
        return cp.SO2.exp(camera[0]) @ point + camera[1:]

    i, j = np.tile(np.arange(5), count), np.arange(count).repeat(5)
    keep = rng.random(len(i)) < 0.8  # so that the points are renumbered
    predicted = cp.vmap(seen)(cameras[i[keep]], points[j[keep]])
    pixels = rng.normal(cp.evaluate(predicted), 0.01)
    baseline = cp.norm(cameras[1, 1:] - cameras[2, 1:]) == 1.1 * np.linalg.norm(shifts[1] - shifts[2])
    constraints = [baseline, cp.norm(points[3]) == 1, cp.Sum(points**2, axis=1) <= 4]
    return cp.Problem(cp.least_squares(predicted - pixels) + cp.least_squares(cameras[0]), constraints), constraints


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_elimination_takes_constraints(target):
    problem, constraints = constrained_bundle(40)
    expected = problem.solve(target="cpu", method="interior-point")
    result = problem.solve(target=target, method="lm", tol=1e-8, options={"linear_solver": "schur"})
    assert result.success and expected.success and result.linear_solver == "schur"
    assert (expected.multiplier(constraints[2]) > 0.1).any() and (result["points"] == -1.5).any()
    np.testing.assert_allclose(result.x, expected.x, atol=1e-5)
    for constraint in constraints:
        np.testing.assert_allclose(result.multiplier(constraint), expected.multiplier(constraint), atol=1e-5)


def test_a_large_constrained_bundle_is_eliminated():
    assert constrained_bundle(1000)[0].solve(target="numpy", method="lm", max_iter=0).linear_solver == "schur"
