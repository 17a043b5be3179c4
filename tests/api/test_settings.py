"""What a user sets either acts or is refused, and a result says what ran."""

import pickle

import numpy as np
import pytest

import caspar as cp
from caspar.formats.bal import synthetic


def test_lists_that_are_copies_refuse_changes():
    x = cp.Symbol("x")
    problem = cp.Problem((x - 4) ** 2, [x >= -1])
    for change in (lambda c: c.append(x <= 0), lambda c: c.__iadd__([x <= 0]), lambda c: c.pop()):
        with pytest.raises(cp.ModelError, match="add_constraint"):
            change(problem.constraints)
    with pytest.raises(cp.ModelError, match="variables="):
        problem.variables.clear()
    longer = problem.constraints.copy() + pickle.loads(pickle.dumps(problem.constraints))
    assert type(longer) is list and len(longer) == 2


@pytest.mark.parametrize(
    ("constrained", "settings", "words"),
    [
        (True, {"options": {"linear_solver": "qr"}}, 'method="lm".*"interior-point"'),
        (False, {"method": "lbfgs", "options": {"linear_solver": "ldlt"}}, 'method="lm"'),
        (False, {"options": {"history": 5}}, 'method="lbfgs"'),
        (False, {"options": {"use_tensor_cores": "banana"}}, "True or False"),
        (False, {"options": {"sparsity_threshold": "0.1"}}, "from 0 to 1"),
        (False, {"options": {"sparsity_threshold": 0.1, "linear_solver": "qr"}}, 'This is "lm" with "qr"'),
    ],
)
def test_an_option_that_would_not_act(constrained, settings, words):
    x = cp.Symbol("x", 2)
    problem = cp.Problem(cp.least_squares(x - 1), [x.sum() == 1] * constrained)
    with pytest.raises(cp.ModelError, match=words):
        problem.compile(target="numpy", **settings)
    with pytest.raises(cp.ModelError, match=words):
        problem.compile(target="numpy").solve(**settings)


def test_defaults_and_earlier_options_apply_where_they_can(monkeypatch):
    x = cp.Symbol("x", 2)
    monkeypatch.setenv("CASPAR_HISTORY", "5")
    options = {"linear_solver": "cholesky", "block_size": 64, "use_tensor_cores": True}
    solver = cp.Problem(cp.least_squares(x - 1)).compile(target="numpy", options=options)
    assert solver.solve().linear_solver == "cholesky" and solver.solve(method="lbfgs").success


@pytest.mark.parametrize(
    ("n", "threshold", "taken", "words"),
    [
        (40, 0.01, "cholesky", "0.0373 is above sparsity_threshold = 0.01, so it is handled as dense"),
        (40, 0.1, "ldlt", "0.0373 is not above"),
        (4, None, "qr", "small enough"),
        (4, 0.5, "ldlt", "handled as sparse"),
    ],
)
def test_the_threshold_chooses_the_linear_solver(n, threshold, taken, words):
    x, y = cp.Symbol("x", n), np.sin(np.arange(n))
    problem = cp.Problem(cp.least_squares(x - y) + cp.least_squares(cp.diff(x)))
    solver = problem.compile(target="numpy", options={"sparsity_threshold": threshold})
    result, d = solver.solve(), np.diff(np.eye(n), axis=0)
    assert result.linear_solver == taken and words in solver.explain()
    np.testing.assert_allclose(result.x, np.linalg.solve(np.eye(n) + d.T @ d, y), atol=1e-7)


def test_the_threshold_makes_a_kkt_matrix_dense():
    x, y = cp.Symbol("x", 60), np.sin(np.arange(60))
    problem, entries = cp.Problem(cp.least_squares(x - y), [x.sum() == 1]), []
    for threshold, words in ((0.04, "as dense"), (0.05, "as sparse")):
        solver = problem.compile(target="numpy", options={"sparsity_threshold": threshold})
        np.testing.assert_allclose(solver.solve().x, y + (1 - y.sum()) / 60, atol=1e-7)
        plan = solver.explain()
        assert words in plan and plan.sparsity["matrix_density"] == (61 + 2 * 60) / 61**2
        entries.append(plan.sparsity["matrix_factor_entries"])
    assert entries[0] >= 61 * 62 / 2 > entries[1]


def test_dtype_is_what_ran():
    x = cp.Symbol("x", 2)
    solver = cp.Problem(cp.least_squares(x - 1)).compile(target="numpy", dtype="float32")
    assert solver.dtype == solver.solve().dtype == "float64"
    solver = synthetic.scene().problem.compile(target="cpu", dtype="float32", options={"linear_solver": "ldlt"})
    assert solver.solve(max_iter=1).dtype == "float64"
    assert solver.solve(max_iter=1, options={"linear_solver": "schur"}).dtype == "float32"


def test_a_warm_start_leaves_a_fixed_entry_its_new_value():
    x = cp.Symbol("x", value=[1.0, 0, 0], fixed=[True, False, False])
    solver, last = cp.Problem(cp.least_squares(cp.diff(x) - 1)).compile(target="cpu"), None
    for first in (1, 1, 1, 5, 5, -2):  # by now on the short way too
        x.value = [first, 0, 0]
        last = solver.solve(warm_start=last)
        np.testing.assert_allclose(last.x, first + np.arange(3), atol=1e-8)
    given = solver.solve([7, 0, 0])  # a value that is not new does not undo an earlier x0
    assert solver.solve(warm_start=given).x[0] == 7
    batch = solver.solve_batch([[7, 0, 0], [8, 0, 0]])
    x.value = [3, 0, 0]
    assert solver.solve(warm_start=batch.member(1)).x[0] == 3
    np.testing.assert_allclose(solver.solve_batch(warm_start=batch).x, [[3, 4, 5]] * 2, atol=1e-8)


def test_a_warm_start_leaves_a_fixed_pose_its_new_value():
    poses = cp.SE2.symbol("poses", value=np.zeros((2, 3)), fixed=[[True], [False]])
    problem = cp.Problem(cp.least_squares((poses[0].inverse() @ poses[1]).log() - [1, 0, 0]))
    last = problem.solve(target="numpy")
    poses.value = [[0, 2, 0], [9, 9, 0]]
    np.testing.assert_allclose(problem.solve(target="numpy", warm_start=last)[poses], [[0, 2, 0], [1, 2, 0]], atol=1e-8)
