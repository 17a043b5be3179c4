"""`result.covariance`, against closed forms, NIST's certified deviations and GTSAM's marginals."""

import pickle
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.linalg import null_space

import caspar as cp
from caspar.formats.bal import synthetic

curve_fitting = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "curve_fitting.py")))
RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(40, 4)), RNG.normal(size=40)


def solved(objective, constraints=(), target="numpy", **options):
    result = cp.Problem(objective, constraints, **options).solve(target=target)
    assert result.success, result.message
    return result


def close(a, b, tol=1e-7):
    return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=0, atol=tol * np.abs(b).max())


def reduced(hessian, normals):
    z = null_space(np.atleast_2d(normals))
    return z @ np.linalg.inv(z.T @ hessian @ z) @ z.T


@pytest.mark.lowest
def test_parts_names_and_expressions():
    m, c = cp.Symbol("m", (3, 1)), cp.Symbol("c")
    result = solved(cp.least_squares((A[:, :3] @ m)[:, 0] + c * A[:, 3] - B))
    expected = np.linalg.inv(A.T @ A)
    assert close(result.covariance(m), expected[:3, :3].reshape(3, 1, 3, 1))
    assert close(result.covariance("c"), expected[3, 3])
    assert close(result.covariance(m[[2, 0], 0]), expected[np.ix_([2, 0], [2, 0])])
    assert close(result.covariance([m[1, 0], c]), expected[1::2, 1::2])
    assert close(result.covariance(cp.exp(c)), np.exp(2 * result[c]) * expected[3, 3])
    assert close(pickle.loads(pickle.dumps(result)).covariance("c"), expected[3, 3])
    with pytest.raises(cp.ModelError, match="no unknown"):
        result.covariance(cp.Symbol("other"))


def test_it_is_of_the_cost_as_written_with_the_parameters_of_the_solve():
    x, a = cp.Symbol("x", 4), cp.Parameter("a", (None, 4), value=A[:9])
    result = cp.Problem(3 * cp.Sum((a @ x - 1) ** 2)).solve(target="numpy", params={a: A})
    assert close(result.covariance(x), np.linalg.inv(6 * A.T @ A))


def test_a_model_written_as_a_loop_over_scalars():
    x = [cp.Symbol(f"x{k}") for k in range(40)]
    result = solved(x[0] ** 2 + sum((x[k + 1] - x[k] - B[k]) ** 2 for k in range(39)))
    assert close(result.covariance(x), (1 + np.minimum.outer(range(40), range(40))) / 2)  # a random walk


@pytest.mark.lowest
def test_a_loss_weighs_the_rows():
    x = cp.Symbol("x", 4)
    result = solved(cp.least_squares(A @ x - B, loss=cp.Cauchy(0.7)))
    weights = 1 / (1 + (A @ result.x - B) ** 2 / 0.7**2)
    assert close(result.covariance(x), np.linalg.inv(A.T * weights @ A))


def test_residuals_joined_by_long_and_running_sums():
    x = cp.Symbol("x", value=np.ones(40))
    r = cp.concatenate([x.cumsum() - B, x * x.mean() - 1])
    result = solved(cp.least_squares(r))
    jacobian = result[r.jacobian(x)]
    assert close(result.covariance(x), np.linalg.inv(jacobian.T @ jacobian))


def test_fixed_entries_and_active_bounds_give_zeros():
    x = cp.Symbol("x", 4, fixed=[True, False, False, False], lower=[-9, 5, -9, -9])
    expected = np.zeros((4, 4))
    expected[2:, 2:] = np.linalg.inv(A[:, 2:].T @ A[:, 2:])
    assert close(solved(cp.least_squares(A @ x - B)).covariance(x), expected)
    y = cp.Symbol("y", lower=1)
    assert solved(y**2).covariance(y) == 0


def test_a_likelihood_has_the_inverse_hessian():
    x = cp.Symbol("x", 4)
    likelihood = -cp.Sum(cp.log1p(cp.exp(np.sign(B) * (A @ x))))
    result = solved(likelihood, target="cpu", maximize=True)
    assert close(result.covariance(x), np.linalg.inv(-result[likelihood.hessian(x)]))


def test_active_constraints_reduce_it():
    x = cp.Symbol("x", 4)
    constraints = [x.sum() == 1, 2 * x.sum() == 2, x[0] - x[1] >= 3, x[2] + x[3] <= 50]
    result = solved(cp.least_squares(A @ x - B), constraints, target="cpu")
    assert close(result.covariance(x), reduced(A.T @ A, [[1, 1, 1, 1], [1, -1, 0, 0]]))


def test_a_constraint_lends_its_curvature_to_a_general_cost():
    x = cp.Symbol("x", value=[0.1, 0.2, 0.3])
    result = solved(x @ [1, 2, 2], [x @ x <= 1], target="cpu")
    assert close(result.covariance(x), reduced(3 * np.eye(3), [1, 2, 2]), 1e-5)


@pytest.mark.lowest
def test_a_free_gauge_is_refused():
    x, unseen = cp.Symbol("x", 4), cp.Symbol("unseen", 2)
    with pytest.raises(cp.ModelError, match=r"rank-deficient.* x\[\d\]"):
        solved(cp.least_squares(cp.diff(x) - B[:3])).covariance(x[0])
    with pytest.raises(cp.ModelError, match=r"unseen\[1\]"):
        solved(cp.least_squares(A @ x - B) + unseen[0] ** 2).covariance(x)
    pose, line = cp.SE3.symbol("pose", value=cp.evaluate(cp.SE3.exp(B[:6]))), np.outer(B, [1, 0, 0])
    with pytest.raises(cp.ModelError, match=r"pose\[3\]"):
        solved(cp.least_squares(pose @ line - cp.evaluate(pose @ line))).covariance(pose)
    scene = synthetic.scene()
    with pytest.raises(cp.ModelError, match="rank-deficient"):
        scene.problem.solve().covariance(scene.points[0])


def test_a_symmetry_of_a_general_cost_is_refused():
    x = cp.Symbol("x", value=[0.3, 0.9])
    with pytest.raises(cp.ModelError, match="rank-deficient"):
        solved(cp.cosh(x @ x - 2), target="cpu").covariance(x)


def test_an_unfinished_solve_warns():
    x = cp.Symbol("x", 4)
    with pytest.warns(cp.CasparWarning, match="max_iterations"):
        cp.Problem(cp.least_squares(A @ x - B)).solve(target="numpy", max_iter=0).covariance(x)


@pytest.mark.filterwarnings("ignore:The solve ended")
@pytest.mark.parametrize("name", sorted(curve_fitting.MODELS))
def test_nist_certified_deviations(data, name):
    text, dataset = (data / "nist" / f"{name}.dat").read_text(), curve_fitting.read(data / "nist", name)
    certified = np.loadtxt(re.findall(r"^\s*b\d+\s*=(.*)", text, re.MULTILINE))[:, 3]
    deviation = float(re.search(r"Residual Standard Deviation:\s*(\S+)", text)[1])
    result = curve_fitting.problem_of(dataset).solve(dataset.answer, target="numpy", max_iter=0)
    assert deviation * np.sqrt(result.covariance("b").diagonal()) == pytest.approx(certified, rel=1e-6)


@pytest.mark.filterwarnings("ignore:The solve ended")
@pytest.mark.parametrize(("name", "order"), [("intel", [0, 1, 2]), ("parking-garage", [3, 4, 5, 0, 1, 2])])
def test_gtsam_marginals(data, tmp_path, name, order):
    gtsam = pytest.importorskip("gtsam")
    model, flat = cp.formats.read(data / "g2o" / f"{name}.g2o.xz"), len(order) == 3
    result = model.problem.solve(target="cpu", max_iter=0)
    model.write(tmp_path / "graph.g2o", result)
    graph, values = gtsam.readG2o(str(tmp_path / "graph.g2o"), not flat)
    held = gtsam.noiseModel.Isotropic.Sigma(len(order), 1e-6)
    graph.add(
        gtsam.PriorFactorPose2(0, values.atPose2(0), held)
        if flat
        else gtsam.PriorFactorPose3(0, values.atPose3(0), held)
    )
    marginals = gtsam.Marginals(graph, values)
    assert not result.covariance(model.poses[0]).any()
    for k in (5, 1600):
        assert close(result.covariance(model.poses[k]), marginals.marginalCovariance(k)[np.ix_(order, order)], 1e-3)
    assert result.covariance(model.poses[3:5]).shape == (2, len(order)) * 2


@pytest.mark.parametrize("group", [cp.SE2, cp.SO3, cp.SE3, cp.Sim3])
def test_of_any_element_of_a_group_is_in_its_tangent(group):
    """The residual is the tangent of the relative pose, so that has the noise's covariance, wherever the anchor is."""
    rng = np.random.default_rng(0)
    anchor, sigma = group.exp(rng.normal(size=group.dof)), rng.uniform(0.1, 1, group.dof)
    pose, twist = group.symbol("pose"), cp.Parameter("twist", value=np.zeros(group.dof))
    relative, measured = anchor.inverse() @ pose, group.exp(0.5 * rng.normal(size=group.dof)) @ group.exp(twist)
    result = cp.Problem(cp.least_squares((measured.inverse() @ relative).log() / sigma)).solve(target="numpy")
    np.testing.assert_allclose(result.covariance(relative), np.diag(sigma**2), atol=1e-8)
    if group is cp.SE2:
        np.testing.assert_allclose(result.sensitivity(relative, twist), np.eye(3), atol=1e-8)


def test_the_data_of_a_pose_symbol_is_in_stored_coordinates():
    poses, sigma = cp.SE2.symbol("poses", value=[[10, 5, np.pi / 2]] * 2), np.array([0.01, 1, 0.1])
    seen = cp.Parameter("seen", value=[10, 5, np.pi / 2])
    result = cp.Problem(cp.least_squares((poses.data - seen) / sigma)).solve(target="numpy")
    np.testing.assert_allclose(result.covariance(poses[0].data), np.diag(sigma**2), atol=1e-12)
    np.testing.assert_allclose(result.covariance(poses[0]), np.diag(sigma[[1, 0, 2]] ** 2), atol=1e-12)
    np.testing.assert_allclose(result.sensitivity(poses.data, seen), [np.eye(3)] * 2, atol=1e-12)


def test_a_loose_solve_has_the_same_active_set():
    rng, x = np.random.default_rng(0), cp.Symbol("x", 20, lower=-1, upper=1)
    root, rows = rng.normal(size=(20, 20)) * np.logspace(-2, 1, 20)[:, None], rng.normal(size=(40, 20))
    pull = cp.Parameter("pull", 20)
    solver = cp.Problem(cp.least_squares(root @ x) + pull @ x, [rows @ x <= 1]).compile()
    for value in 3 * rng.normal(size=(12, 20)):
        loose, tight = (solver.solve(params={pull: value}, tol=tol).covariance(x) for tol in (1e-2, 1e-12))
        np.testing.assert_allclose(loose, tight, atol=1e-6)


@pytest.mark.parametrize("squares", [True, False])
def test_it_is_lowered_once_for_a_solver_and_cached_on_disk(monkeypatch, squares):
    def covariance(a, solver=None):
        x, p = cp.Symbol("x", 4), cp.Parameter("p", (None, 4))
        cost = cp.least_squares(p @ x) if squares else cp.Sum(cp.cosh(p @ x))
        solver = solver or cp.Problem(cost, [x.sum() == 0]).compile(target="cpu")
        found = solver.solve(params={"p": a}).covariance(solver.variables[0][1:])
        assert close(found, reduced(a.T @ a, np.ones(4))[1:, 1:])
        return solver

    solver = covariance(A)
    monkeypatch.delattr("caspar.compiler.lower.lowering.Lowering.stage")
    covariance(2 * A[:30], solver)
    covariance(3 * A)


@pytest.mark.filterwarnings("ignore:The solve ended")
def test_compiled_derivatives_are_those_of_the_interpreter():
    pose, x = cp.SE3.symbol("pose", value=cp.evaluate(cp.SE3.exp(B[:6]))), cp.Symbol("x", value=B)
    index, scale = cp.Parameter("index", value=RNG.permutation(40) - 20), cp.Parameter("scale", value=B)
    moved = (pose @ A[:, :3]) * x[index][:, None] / (scale @ scale)
    problem = cp.Problem(cp.least_squares(moved - 1, loss=cp.Huber(1)) + cp.least_squares(x.cumsum() * x.mean()))
    compiled, interpreted = (problem.solve(target=target, method="lbfgs", max_iter=0) for target in ("cpu", "numpy"))
    assert all(close(compiled.covariance(e), interpreted.covariance(e)) for e in (pose, x))


def test_a_gauge_of_many_rows_that_only_a_constraint_fixes():
    t, p = np.linspace(0, 1, 50), cp.Symbol("p", 3)
    design, basis = np.c_[t**0, t, t**0], np.array([[1.0, 1], [1, 0], [0, 1]])
    result = cp.Problem(cp.least_squares(design @ p - np.cos(t)), [p[0] == p[1] + p[2]]).solve(target="numpy")
    reduced = design @ basis
    np.testing.assert_allclose(result.covariance(p), basis @ np.linalg.inv(reduced.T @ reduced) @ basis.T, rtol=1e-9)
