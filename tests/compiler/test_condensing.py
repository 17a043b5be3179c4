"""Stages that stay within a row add no unknowns, and their derivatives agree with finite differences."""

import numpy as np
import pytest
from scipy import optimize, sparse

import caspar as cp
from caspar.backends.cpu import Cpu, pieces
from caspar.backends.numpy import Interpreter
from caspar.compiler.autodiff import sparse_derivatives
from caspar.compiler.lower.values import evaluator
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.lifting import Functions
from caspar.execution.progress import Progress, Role
from caspar.execution.setup import Setup
from caspar.ir.program.language import parallel
from caspar.linalg.sparse.coordinates import coordinates
from caspar.model.constraints import Constraint, Formulation
from caspar.model.symbols import named
from caspar.solvers.nlp.kkt.model import Model

RNG = np.random.default_rng(0)
FIRST, SECOND, LAST = (RNG.normal(size=shape) / shape[1] ** 0.5 for shape in ((35, 3), (34, 35), (2, 34)))
MIXING, TABLE, DATA = RNG.normal(size=(9, 9)), RNG.integers(18, size=(6, 3)), RNG.normal(size=(6, 35))


def network(z, activation=np.tanh):
    return LAST @ activation(SECOND @ activation(FIRST @ z + 0.1))


def shallow(z):
    return LAST @ np.tanh(FIRST[:34] @ z)


def matrix(z):
    """Not symmetric, and in need of pivoting."""
    return MIXING + np.sin(FIRST[:9] @ z)[:, None] * (FIRST[9:18] @ z) / 9


def definite(z):
    return 10 * np.eye(9) + np.cos((FIRST[:9] @ z)[:, None] - FIRST[:9] @ z)


def solved(z):
    return cp.linsolve(matrix(z), np.exp(FIRST[:9] @ z))


def rows(f):
    return lambda x: (0 * x[0, 0], cp.vmap(f)(x))


def in_cost_and_rows(x):
    y = cp.vmap(shallow)(x)
    return cp.Sum(y**4), y[:, 0] * x[:, 1] + x[:, 2] ** 2


def around_a_long_sum(x):
    y = cp.vmap(shallow)(x)
    return 0 * x[0, 0], cp.vmap(lambda z, y: shallow(z * cp.Sum(np.cos(y0)) / 9) * y)(x, y0 := y)


def neighbours(x):
    y = cp.vmap(network)(x)
    return 0 * x[0, 0], y[1:] * y[:-1]


#: From six rows of three unknowns: a cost and the gaps.
CONDENSED = {
    "network": rows(network),
    "ReLU": rows(lambda z: network(z, lambda a: cp.maximum(a, 0))),
    "softmax": rows(lambda z: LAST @ cp.softmax(FIRST[:34] @ z)),
    "greatest entry": rows(lambda z: cp.sin(FIRST @ z).max() ** 2),
    "twice": rows(lambda z: shallow(z + cp.concatenate([shallow(z), z[:1]])) - z[:2] ** 3),
    "a branch that is NaN": rows(lambda z: cp.Sum(cp.where(z[0] * DATA[0] ** 2 > 0, cp.sqrt(z[0]) * DATA[1], 1)) ** 2),
    "slope of a network": lambda x: (0 * x[0, 0], cp.Sum(cp.vmap(shallow)(x) ** 2).grad(x) ** 2),
    "solve": rows(solved),
    "transposed solve": rows(lambda z: cp.linsolve(matrix(z).T, cp.linsolve(matrix(z), FIRST[:9] * z)) ** 2),
    "solve with a fixed matrix": rows(lambda z: cp.linsolve(MIXING, np.exp(FIRST[:9] @ z)) ** 2),
    "inverse": rows(lambda z: cp.inv(matrix(z))[1] ** 2),
    "determinant": rows(lambda z: np.log(cp.det(matrix(z) * np.sign(np.linalg.det(MIXING))))),
    "Cholesky": rows(lambda z: cp.cholesky(definite(z))[-1] * cp.logdet(definite(z))),
    "on arrays": lambda x: (0 * x[0, 0], np.tanh(np.tanh(x @ FIRST.T) @ SECOND.T) @ LAST.T),
    "by columns": lambda x: (0 * x[0, 0], LAST @ np.tanh(SECOND @ np.tanh(FIRST @ x[np.arange(33) % 6].T))),
    "nested": lambda x: (0 * x[0, 0], cp.vmap(cp.vmap(network))(x.reshape(2, 3, 3))),
    "two steps": lambda x: (0 * x[0, 0], cp.vmap(lambda a, b: shallow(a * b) ** 2 - b[1:])(x[1:], x[:-1])),
    "through a table": lambda x: (0 * x[0, 0], cp.vmap(lambda z: shallow(z) ** 2)(x.ravel()[TABLE])),
    "shared unknowns": lambda x: (cp.Sum(cp.vmap(lambda d: cp.Sum(np.tanh(d * (FIRST @ x[0]))) ** 2)(DATA)), x[1] ** 2),
    "a single row": lambda x: (cp.Sum(network(cp.concatenate([network(x[0]), x[1, :1]])) ** 2), x[2] ** 2),
    "in the cost and the rows": in_cost_and_rows,
}
#: These lift so many entries.
PARTLY = {"around a long sum": (around_a_long_sum, 13), "neighbours": (neighbours, 12)}
PARTLY["a solve that is shared"] = (lambda x: (0 * x[0, 0], np.diff(cp.vmap(solved)(x), axis=0)[:, 0] ** 2), 54)
#: The interpreter would take seconds for the first. For the second, each direction has a team of its own.
COMPILED = ("determinant", "Cholesky", "long")
AS_ON_A_GPU = ("ReLU", "transposed solve", "inverse", "on arrays", "twice")
#: These get their Jacobian from a kernel that has no Hessian.
ALONE = ("network", "solve", "inverse", "in the cost and the rows", "shared unknowns", "neighbours")


class Derivatives:
    """Those that the interior point gets, with whatever is lifted eliminated."""

    def __init__(self, x, cost, gaps, name):
        problem, self._backend = (
            Formulation(cost, [x], [Constraint(gaps <= 0)], []),
            (Cpu if name in COMPILED else Interpreter)(),
        )
        functions = Functions(LoweredProblem(problem, entrywise=True), cost, [gaps])
        self._x, self._weights = x, cp.Parameter("weights", value=np.zeros(1000))
        self._setup, source = Setup([]), functions.model.lowering.source
        with self._backend.program() as program:
            program.teams = None if name in AS_ON_A_GPU else 2
            model = self._model = Model(functions, problem.constraints, self._setup, Progress(Role.ATTENDED))
            with parallel(x.size) as j:
                model.trial[j] = self._setup.load(source(x).read(j))
            with parallel(model.m + 1) as i:
                model.weights[i] = self._setup.load(source(self._weights).read(i))
            model.eval_values(), model.eval_jacobian(alone=name in ALONE), model.eval_hessian()
        self._module, self._parameters = self._backend.load(self._backend.compile(program)), named([cost, gaps])

    def _at(self, weights):
        values = {p: p.value for p in self._parameters} | {self._weights: np.resize(weights, 1000)}
        bound, model = self._setup.bind(self._module, values), self._model
        bound.space.run()
        n, m = bound.space.size(model.n), bound.space.size(model.m)

        def dense(entries, buffer, shape):
            i, j, places = coordinates(entries.groups, bound.data)
            return sparse.coo_array((bound.space.get(buffer)[places], (i, j)), shape).toarray()

        half = dense(model._hessian, model.hessian, (n, n))
        jacobian = dense(model._jacobian, model.jacobian, (m + 1, n))
        return bound.space.get(model.gaps)[: m + 1], jacobian, half + half.T - np.diag(np.diag(half))

    def reduced(self, weights):
        """The gaps and the cost, their Jacobian, the Hessian of their weighted sum, and how many entries are lifted."""
        values, jacobian, hessian = self._at(weights)
        n, own = self._x.size, np.r_[: len(weights) - 1, -1]
        lifted = jacobian[len(weights) - 1 : -1]
        if len(lifted):
            others = -np.linalg.solve(lifted[:, n:].T, weights @ jacobian[own, n:])
            hessian = self._at(np.r_[weights[:-1], others, weights[-1]])[2]
        basis = np.vstack([np.eye(n), -np.linalg.solve(lifted[:, n:], lifted[:, :n])])
        return values[own], jacobian[own] @ basis, basis.T @ hessian @ basis, len(lifted)


@pytest.mark.parametrize("name", CONDENSED | PARTLY)
def test_derivatives_of_condensed_rows(name):
    check_derivatives(name, (6, 3), *PARTLY.get(name) or (CONDENSED[name], 0))


@pytest.mark.parametrize(("longest", "loops"), [(0, 2), (100, 1)])
def test_derivatives_of_a_long_template(monkeypatch, longest, loops):
    """In a loop over directions, or written out in forward mode; and either way compiled in pieces."""

    def links(z):
        y = np.sin(MIXING[:3, :6] @ z[:6] / 4) * np.tan(z[6] / 4)
        y = cp.linsolve(MIXING[:3, :3] + np.outer(y, y[::-1]) / 9, y + z[7:10])
        return cp.concatenate([y, y**2, np.sin(y), z[9:] ** 2])

    monkeypatch.setattr(sparse_derivatives, "LONGEST", longest)
    monkeypatch.setattr(sparse_derivatives, "ON_A_CPU", (1000, 1000))
    monkeypatch.setattr(pieces, "LONG", 100)
    model = check_derivatives("long", (11, 12), rows(links), 0)
    assert [len(entries.stage.rules[0].loops) for entries in (model._jacobian, model._hessian)] == [loops] * 2


def check_derivatives(name, shape, model, most):
    rng = np.random.default_rng(1)
    x = cp.Symbol("x", value=rng.normal(size=shape))
    cost, gaps = model(x)
    weights, (u, v) = rng.normal(size=gaps.size + 1), rng.normal(size=(2, x.size))
    values, jacobian, hessian, lifted = (derivatives := Derivatives(x, cost, gaps, name)).reduced(weights)
    assert lifted <= most
    evaluate, h = evaluator([gaps, cost]), 2e-5

    def f(step):
        return np.concatenate(evaluate({x: x.value + h * step.reshape(x.shape)}), axis=None)

    np.testing.assert_allclose(values, f(0 * u), rtol=1e-11, atol=1e-12)
    np.testing.assert_allclose(jacobian @ u, (f(u) - f(-u)) / (2 * h), rtol=1e-5, atol=1e-6)
    curvature = weights @ (f(u + v) - f(u - v) - f(v - u) + f(-u - v)) / (4 * h * h)
    assert u @ hessian @ v == pytest.approx(curvature, rel=1e-4, abs=1e-4)
    return derivatives._model


def arm(n, steps, goal):
    """A mass matrix in each step, and a small network for the torques."""
    q, u = cp.Symbol("q", (steps + 1, n)), cp.Symbol("u", (steps, 3))

    def rate(q, u, solve=cp.linsolve):
        return solve(n * np.eye(n) + np.cos(q[:, None] - q), SECOND[:n] @ np.tanh(FIRST @ u))

    def cost(u):
        q = np.zeros(n)
        for torques in u.reshape(-1, 3):
            q = q + rate(q, torques, np.linalg.solve)
        return u @ u / 100 + np.sum((q - goal.value) ** 2)

    rows = [q[0] == 0, q[1:] == q[:-1] + cp.vmap(rate)(q[:-1], u)]
    return cp.Problem(cp.Sum(u**2) / 100 + cp.Sum((q[-1] - goal) ** 2), rows), u, cost


def test_an_arm_adds_no_unknowns(target):
    problem, u, cost = arm(9, 3, cp.Parameter("goal", value=np.linspace(0, 0.1, 9)))
    solver = problem.compile(target=target)
    assert f"matrix of {4 * 9 + u.size + 3 * 9} rows" in solver.explain()
    if target != "numpy":  # the interpreter only has to build it
        result, best = solver.solve(), optimize.minimize(cost, np.zeros(u.size), tol=1e-9)
        assert result.success and result.cost == pytest.approx(best.fun, rel=1e-7)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_batches_and_sensitivities(target):
    problem, u, _ = arm(9, 3, goal := cp.Parameter("goal", value=np.linspace(0, 0.1, 9)))
    solver, step, h = problem.compile(target=target), MIXING[0], 1e-4
    ends = solver.solve_batch(params={goal: [goal.value + h * step, goal.value - h * step]}, tol=1e-11)[u]
    np.testing.assert_allclose(solver.solve().sensitivity(u, goal) @ step, np.subtract(*ends) / (2 * h), atol=1e-5)


def test_an_estimator_keeps_its_sparse_rows():
    seen, x = np.random.default_rng(2).normal(size=(40, 3)), cp.Symbol("x", (40, 3))

    def residuals(x, each=cp.vmap):
        return x - seen, (x[1:, :2] - each(network)(x[:-1])) / 2

    def flat(x):
        return np.concatenate(residuals(x.reshape(-1, 3), lambda f: lambda z: f(z.T).T), axis=None)

    result = cp.Problem(sum(map(cp.least_squares, residuals(x)))).solve(seen.ravel(), target="cpu")
    best = optimize.least_squares(flat, seen.ravel(), xtol=1e-12, ftol=1e-12)
    assert result.success and result.linear_solver == "ldlt"
    np.testing.assert_allclose(result.x, best.x, atol=1e-4)
