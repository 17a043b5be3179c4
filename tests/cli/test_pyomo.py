"""The AMPL solver protocol, with real Pyomo."""

import os
import sys

import pytest
from test_cli import run

pyo = pytest.importorskip("pyomo.environ")
Outcome = pyo.TerminationCondition


@pytest.fixture
def solver(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    solver = pyo.SolverFactory("asl:caspar")
    assert solver.available() and solver.version()
    return solver


def disc(sense, radius2=2.0):
    """x + y = ±√(2 radius2) at the best point of a disc, so d(cost)/d(radius2) is ±1/2 at radius2 = 2."""
    model = pyo.ConcreteModel()
    model.x, model.y, model.z = pyo.Var(initialize=0.1), pyo.Var(), pyo.Var()
    model.inside = pyo.Constraint(expr=model.x**2 + model.y**2 <= radius2)
    model.above = pyo.Constraint(expr=model.z >= 3)
    model.goal = pyo.Objective(expr=model.x + model.y + int(sense) * model.z**2, sense=sense)
    model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    return model


@pytest.mark.parametrize("sense", [pyo.minimize, pyo.maximize])
def test_values_and_duals(solver, sense):
    model, sign = disc(sense), int(sense)
    model.low, model.high = pyo.Var(within=pyo.PositiveReals), pyo.Var(bounds=(-1, 2))
    model.free = pyo.Var(within=pyo.PositiveReals)
    model.goal.expr += sign * (5 * model.low - model.high**3 - 4 * model.high + model.free - pyo.log(model.free))
    for name in ("rc", "ipopt_zL_out", "ipopt_zU_out"):
        setattr(model, name, pyo.Suffix(direction=pyo.Suffix.IMPORT))
    assert pyo.check_optimal_termination(solver.solve(model, options={"tol": 1e-9}))
    for suffix, slopes in ((model.rc, [5, -16, 0]), (model.ipopt_zL_out, [5, 0, 0]), (model.ipopt_zU_out, [0, -16, 0])):
        assert [sign * suffix[x] for x in (model.low, model.high, model.free)] == pytest.approx(slopes, abs=1e-6)
    assert [model.x(), model.y(), model.z()] == pytest.approx([-sign, -sign, 3])
    assert [model.dual[model.inside], model.dual[model.above]] == pytest.approx([-0.5 * sign, 6 * sign])


@pytest.mark.parametrize(
    ("radius2", "options", "outcome"),
    [(-1.0, {}, Outcome.infeasible), (2.0, {"max_iter": 1}, Outcome.maxIterations)],
)
def test_other_outcomes(solver, radius2, options, outcome):
    results = solver.solve(disc(pyo.minimize, radius2), options=options, load_solutions=False)
    assert results.solver.termination_condition == outcome


def test_bad_input_is_reported_in_the_solution_file(solver, tmp_path):
    model = disc(pyo.minimize)
    model.z.domain = pyo.Integers
    results = solver.solve(model, load_solutions=False).solver
    assert results.termination_condition == Outcome.internalSolverError and "nteger" in results.message
    assert run(tmp_path / "stub", "-AMPL", caspar_options="maxiter 3").returncode == 0
    assert "Did you mean 'max_iter'" in (text := (tmp_path / "stub.sol").read_text()) and "objno 0 500" in text
