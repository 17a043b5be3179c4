"""The stages that are found in a model, and the Riccati form of its KKT system."""

import control_models as models
import numpy as np
import pytest

import caspar as cp
from caspar.api.arguments import read_inputs
from caspar.backends.numpy import Interpreter
from caspar.execution.outcome import Limits
from caspar.execution.steps import Put
from caspar.ir.program.language import Buffer, Var, parallel
from caspar.ir.scalar.node import F64
from caspar.solvers import staging
from caspar.solvers.build import Recipe
from caspar.solvers.nlp.kkt.stage_layout import find_stages
from caspar.solvers.nlp.method import InteriorPoint


class OneSystem(InteriorPoint):
    """Solves one KKT system, with random multipliers, diagonal and right-hand side, in place of the iterations."""

    frozen, curvature = (), 30.0

    def stage_iterations(self):
        model, kkt, rng = self.iterate.model, self.loop.newton.kkt, np.random.default_rng(0)
        self.layout = find_stages(model)
        pattern = self.layout.horizon.pattern
        n, m = len(pattern.sizes), len(pattern.equality)
        self.diagonal = np.r_[self.curvature * rng.uniform(1, 2, n), ~pattern.equality * 10 ** rng.uniform(-6, 3, m)]
        self.rhs, self.scale = rng.normal(size=n + m), np.ones(n + m)
        self.scale[[*self.frozen, *np.flatnonzero(pattern.given())]] = 0
        given = [Buffer("given", F64, given=True) for _ in range(5)]
        values = self.diagonal, self.rhs, self.scale, rng.uniform(0.3, 1, n), np.r_[rng.normal(0, 0.1, m), 0.01]
        for buffer, own in zip(given, values):
            model.setup.step(Put(buffer, own))
        diagonal, rhs, scale, point, weights = given
        with parallel(model.n) as j:
            model.trial[j] = point[j] * ~model.is_tangent(j)
        with parallel(model.m + 1) as i:
            model.weights[i] = weights[i]
        model.eval_values()
        model.eval_jacobian()
        model.eval_hessian()
        kkt.equilibrate(scale.__getitem__)
        kkt.assemble()
        with parallel(model.n + model.m) as j:
            kkt.set_diagonal(j, diagonal[j])
            kkt.set_rhs(j, rhs[j])
        kkt.factorise()
        self.inertia, self.solution = Var(), Buffer("solution", F64, model.n + model.m)
        self.inertia.set(kkt.has_inertia)
        kkt.solve(1e-12, 1e-9)
        with parallel(model.n + model.m) as j:
            self.solution[j] = kkt.solution(j)
        self.by_sparse_form = Var()
        self.by_sparse_form.set(kkt.needs_refinement())


def solved(problem, backend, monkeypatch, **settings):
    """The method, its workspace, and the matrix as a dense one."""
    formulation = problem._formulation()
    method = OneSystem(formulation, {})
    vars(method).update(settings)
    monkeypatch.setattr(staging, "method_for", lambda *_: method)
    executable = staging.stage(Recipe(formulation, "interior-point", {}), backend)
    space = executable.load(read_inputs(formulation, None, None, None, None, False), Limits(1, 0, 0, np.inf)).space
    space.run()
    pattern, model = method.layout.horizon.pattern, method.iterate.model
    n, lower = len(pattern.sizes), np.zeros((len(method.rhs),) * 2)
    (i, j, places), (a, b, entries) = pattern.jacobian, pattern.hessian
    np.add.at(lower, (n + i, j), space.get(model.jacobian)[places])
    np.add.at(lower, (np.maximum(a, b), np.minimum(a, b)), space.get(model.hessian)[entries])
    signs = np.where(np.arange(len(lower)) < n, 1, -1)
    return method, space, lower + np.tril(lower, -1).T + np.diag(signs * method.diagonal)


def assert_solves(method, space, matrix):
    kept, solution = method.scale > 0, space.get(method.solution)
    expected = np.linalg.solve(matrix[kept][:, kept], method.rhs[kept])
    np.testing.assert_allclose(solution[kept], expected, atol=1e-8 * abs(expected).max())
    assert not solution[~kept].any()


@pytest.mark.parametrize("target", ["numpy", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("name", models.STAGED)
def test_stages_are_found_and_the_recursion_solves_them(name, backend, monkeypatch):
    model, sizes = models.STAGED[name]
    method, space, matrix = solved(model(), backend, monkeypatch)
    assert (method.layout.states, method.layout.controls, method.layout.inner) == sizes
    assert space[method.inertia] and not space[method.by_sparse_form]
    assert_solves(method, space, matrix)


@pytest.mark.parametrize("target", ["cpu", "nvrtc", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_stages_that_are_wider_than_a_team(backend, monkeypatch):
    """With a frozen control and a frozen state."""
    x, u = cp.Symbol("x", (5, 35)), cp.Symbol("u", (4, 2))
    heating = cp.concatenate([u[:, :1], x[:-1, 1:-1] + 0.3 * (x[:-1, :-2] - x[:-1, 2:] ** 2), u[:, 1:]], axis=1)
    problem = cp.Problem(models.squares(x, u), [x[0] == 1, x[1:] == heating], variables=[x, u])
    method, space, matrix = solved(problem, backend, monkeypatch, frozen=[4 * 35 + 1, x.size + 1])
    assert method.layout.states == 33 and not space[method.by_sparse_form]
    assert_solves(method, space, matrix)


@pytest.mark.parametrize("curvature", [-3.0, -0.01])
def test_the_inertia_is_that_of_the_matrix(curvature, monkeypatch):
    method, space, matrix = solved(models.by_scheme("rk4")(), Interpreter(), monkeypatch, curvature=curvature)
    positive = (np.linalg.eigvalsh(matrix) > 0).sum()
    assert bool(space[method.inertia]) == (positive == len(method.layout.horizon.first))
    assert space[method.by_sparse_form] != space[method.inertia]
    assert_solves(method, space, matrix)


def test_dynamics_that_are_singular_go_to_the_sparse_form(monkeypatch):
    x, u = models.unknowns()
    gate = np.arange(models.N)[:, None] != 5
    problem = cp.Problem(
        models.squares(x, u), [x[0] == 1, gate * x[1:] == 0.9 * x[:-1] + u * [1, 2] + x[:-1, ::-1] ** 2]
    )
    method, space, matrix = solved(problem, Interpreter(), monkeypatch)
    assert space[method.by_sparse_form]
    assert_solves(method, space, matrix)


@pytest.mark.parametrize("method", ["auto", "lm", "lbfgs"])
def test_other_methods_refuse_it_before_they_compile(method, empty_cache):
    problem = cp.Problem(cp.least_squares(cp.exp(cp.Symbol("x", 3)) - 2))
    with pytest.raises(cp.ModelError, match='is for method="interior-point" or "sqp"'):
        problem.compile("cpu", method=method, options={"linear_solver": "riccati"})
    assert not any(path.is_file() for path in empty_cache.rglob("*"))


def test_other_structures_take_the_sparse_form():
    with pytest.raises(cp.ModelError, match="no constraint on the whole horizon"):
        models.budget().compile(target="numpy", options={"linear_solver": "riccati"})
    assert models.budget().solve(target="cpu").linear_solver == "ldlt"


def test_both_forms_take_the_same_steps():
    problem = models.soft_limits_and_rates()
    by_stages, sparse = (problem.solve(target="cpu", options={"linear_solver": name}) for name in ("auto", "ldlt"))
    assert (by_stages.linear_solver, sparse.linear_solver) == ("riccati", "ldlt") and by_stages.success
    np.testing.assert_allclose(by_stages.history.cost, sparse.history.cost, rtol=1e-6)
