import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import caspar as cp
from caspar.solvers.least_squares.systems.reduced_cost import spectral_gap

EXPLICIT = {"linear_solver": "schur", "explicit_schur": True}


@pytest.mark.parametrize("target", ["cpu", "nvrtc", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_the_first_step_is_exact(target):
    """Conjugate gradients stop at a tenth of the residual, so only the right factor gives all digits. Rows read two
    kept blocks or one twice, a block that all share, and no eliminated one; and some entries are fixed or unread."""
    rng, rows, dof = np.random.default_rng(0), 700, 9 if target == "cpu" else 3  # more than a register's lanes
    kept = 7 * dof + 2
    poses = cp.Symbol("poses", value=np.zeros((7, dof)), fixed=np.arange(7 * dof).reshape(7, dof) % 10 == 0)
    shared, points = cp.Symbol("shared", value=np.zeros(2)), cp.Symbol("points", value=np.zeros((40, 2)))
    (i, j), k = rng.integers(6, size=(2, rows)), rng.integers(39, size=rows)
    a, b, y = rng.normal(size=(rows, dof)), rng.normal(size=(rows, 2)), rng.normal(size=(rows, 2))

    def errors(poses, shared, points, dot=cp.Sum):
        seen = dot(poses[i] * a, axis=1)[:, None] * b + 1e3 * points[k] * b[:, ::-1] + shared * a[:, :2] - y
        return seen, poses[i[:30], 0] - 2 * poses[j[:30], 1] - 1, dot(points[k[:50]], axis=1) + poses[j[:50], 2]

    def flat(x):
        return np.concatenate(
            [
                r.ravel()
                for r in errors(x[: kept - 2].reshape(7, dof), x[kept - 2 : kept], x[kept:].reshape(40, 2), np.sum)
            ]
        )

    problem = cp.Problem(sum(map(cp.least_squares, errors(poses, shared, points))))
    result = problem.solve(target=target, options=EXPLICIT, max_iter=1)
    jacobian = np.array([flat(e) - flat(0 * e) for e in np.eye(kept + 80)]).T
    free = jacobian.any(axis=0) & np.r_[~poses.fixed.ravel(), np.ones(82, bool)]
    gram, step = jacobian[:, free].T @ jacobian[:, free], np.zeros(kept + 80)
    step[free] = np.linalg.solve(gram + 1e-4 * np.diag(np.diag(gram)), -jacobian[:, free].T @ flat(step))
    np.testing.assert_allclose(np.r_[result[poses].ravel(), result[shared]], step[:kept], atol=1e-11)


def beam(count, mesh=False, index=np.asarray):
    """Each frame has an offset and a slope, and each mark is measured from four frames in a row. Nothing is fixed."""
    rng, mark = np.random.default_rng(0), np.arange(3 * (count - 3)).repeat(4)
    frame = rng.integers(count, size=len(mark)) if mesh else mark // 3 + np.arange(len(mark)) % 4
    lever, y = rng.uniform(-1, 5, mark[-1] + 1)[mark] + mark // 3 - frame, rng.normal(size=len(mark))
    frames, marks = cp.Symbol("frames", value=np.zeros((count, 2))), cp.Symbol("marks", value=np.zeros(mark[-1] + 1))
    errors = cp.vmap(lambda f, m, x, y: f[0] + f[1] * x - m - y)(frames[index(frame)], marks[mark], lever, y)
    columns, values = np.r_[2 * frame, 2 * frame + 1, 2 * count + mark], np.r_[0 * y + 1, lever, 0 * y - 1]
    jacobian = sparse.csc_array((values, (np.tile(np.arange(len(y)), 3), columns)))[:, 2 - mesh :]
    least = 0.5 * np.sum((jacobian @ spsolve(jacobian.T @ jacobian, jacobian.T @ y) - y) ** 2)
    return cp.Problem(cp.least_squares(errors)), least


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_chain_is_factorised_and_other_indices_of_its_shape_are_not(target):
    (chain, least), (mesh, _) = beam(1000), beam(1000, mesh=True)
    result = chain.solve(target=target, options={"linear_solver": "schur"})
    assert result.success and result.nit < 15 and result.cost == pytest.approx(least, rel=1e-7)
    assert mesh.solve(target=target, options={"linear_solver": "schur"}).memory_bytes < result.memory_bytes / 2


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_chain_whose_indices_are_parameters_changes_over_while_it_is_solved(target):
    problem, least = beam(1000, index=lambda frame: cp.Parameter("frame", value=frame))
    result = problem.solve(target=target, max_iter=40, options={"linear_solver": "schur"})
    assert result.success and result.cost == pytest.approx(least, rel=1e-7)
    assert len(result.history.cost) == result.nit + 1 and (np.diff(result.history.cost) <= 0).all()


def test_a_crawl_goes_on_if_the_factor_does_not_fit():
    problem, _ = beam(1000, index=lambda frame: cp.Parameter("frame", value=frame))
    needed = problem.solve(target="cpu", max_iter=0, options={"linear_solver": "schur"}).memory_bytes
    result = problem.solve(target="cpu", max_iter=15, options={"linear_solver": "schur", "memory_limit": 2 * needed})
    assert (result.nit, result.memory_bytes) == (15, needed) and (np.diff(result.history.cost) < 0).all()


def test_the_spectral_gap_of_a_ring():
    joints, order = np.arange(60).repeat(2), np.random.default_rng(0).permutation(60)
    blocks = order[(joints + np.arange(120) % 2) % 60]
    assert spectral_gap(joints, blocks, 60) == pytest.approx(np.sin(np.pi / 60) ** 2)


def test_the_option_is_refused_where_it_would_not_act():
    with pytest.raises(cp.ModelError, match="explicit_schur is for"):
        cp.Problem(cp.least_squares(cp.Symbol("x", 3) - 1)).compile("numpy", options={"explicit_schur": True})


def test_a_long_chain_with_odometry_and_wide_rows_is_eliminated():
    """Velocities meet no point, so some of the products are empty."""
    rng, point = np.random.default_rng(0), np.arange(6000).repeat(4)
    frame, a, y = point // 100 + np.arange(24_000) % 4, rng.normal(size=(24_000, 14)), rng.normal(size=24_000)
    poses, speeds, points = cp.Symbol("poses", (63, 12)), cp.Symbol("speeds", 62), cp.Symbol("points", (6000, 2))
    seen = cp.Sum(poses[frame] * a[:, :12], axis=1) + cp.Sum(points[point] * a[:, 12:], axis=1) - y
    cost = sum(map(cp.least_squares, (seen, 1e3 * (poses[1:, 0] - poses[:-1, 0] - speeds), speeds - 1)))
    result = cp.Problem(cost + cp.least_squares(points)).solve(target="numpy", max_iter=1)
    assert result.linear_solver == "schur" and result.cost < result.history.cost[0]
    np.testing.assert_allclose(np.diff(result[poses][:, 0]), result[speeds], atol=1e-3)


def test_a_product_under_a_light_ridge_converges():
    """Undamped steps trade the factors' scales to and fro, as JᵀJ has half the curvature there."""
    rng = np.random.default_rng(0)
    m = np.outer(rng.normal(size=60), rng.normal(size=40)) + 0.01 * rng.normal(size=(60, 40))
    u, v = cp.Symbol("u", value=rng.normal(size=60)), cp.Symbol("v", value=rng.normal(size=40))
    i, j = np.indices(m.shape).reshape(2, -1)
    cost = cp.least_squares(u[i] * v[j] - m[i, j]) + 1e-3 * (cp.least_squares(u) + cp.least_squares(v))
    result, top = cp.Problem(cost).solve(target="numpy"), np.linalg.norm(m, 2)
    assert result.success and result.linear_solver == "schur"
    assert result.cost == pytest.approx(0.5 * (np.sum(m**2) - (top - 1e-3) ** 2), rel=1e-6)
