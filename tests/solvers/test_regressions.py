"""Smooth costs that read a large matrix, against Newton's method in NumPy."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

import caspar as cp
from caspar.compiler.autodiff.convexity import wrong_signs
from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.sampling import sampled
from caspar.execution.data import Data
from caspar.ir.scalar.node import const
from caspar.ir.stages import Loop, finish
from caspar.solvers.common.classes import Classes
from caspar.solvers.common.objective import as_stage

RNG, M, N = np.random.default_rng(0), 2001, 67
NORMAL = RNG.normal(size=(M, N))
CORRELATED = NORMAL / 2 + RNG.normal(size=(M, 4)) @ RNG.normal(size=(4, N))
PHYSICAL = (CORRELATED + 5 * RNG.normal(size=N)) * 10 ** RNG.uniform(-3, 3, N)
LABELS = 1.0 * (RNG.random(M) < special.expit(CORRELATED @ RNG.normal(size=N) / 10))


@cache
def logistic(method, target):
    x, y, c, ridge = cp.Parameter("x", (M, N)), cp.Parameter("y", M), cp.Parameter("c", M), cp.Parameter("ridge")
    z = x @ (w := cp.Symbol("w", N)) + cp.Symbol("b")
    cost = cp.Sum(c * (np.logaddexp(0, z) - y * z)) + ridge * cp.Sum(w**2)
    solver = cp.Problem(cost).compile(target=target, method=method)
    return lambda x, y=LABELS, c=1.0, ridge=0.0: solver.solve(params={"x": x, "y": y, "c": c + 0 * y, "ridge": ridge})


def least_cost(x):
    u, values, _ = np.linalg.svd(np.c_[x / abs(x).max(0).clip(1e-300), np.ones(M)], full_matrices=False)
    a, z = u[:, values > 1e-10], np.zeros(M)
    for _ in range(12):
        p = special.expit(z)
        z -= a @ np.linalg.solve(a.T * (p * (1 - p)) @ a, (p - LABELS) @ a)
    return np.sum(np.logaddexp(0, z) - LABELS * z)


def with_rare_columns():
    x = PHYSICAL.copy()
    x[:, 40:] = 0
    for label in (0, 1):
        x[np.flatnonzero(label == LABELS)[: N - 40], np.arange(40, N)] = 1
    return x


COLUMNS = {
    "normal": NORMAL,
    "physical": PHYSICAL,
    "dependent": np.c_[PHYSICAL[:, 2:], 3 * PHYSICAL[:, 5], np.zeros(M)],
    "rare": with_rare_columns(),
}


@pytest.mark.parametrize(
    ("columns", "method", "target", "most"),
    [*((columns, "auto", "cpu", 45) for columns in COLUMNS), ("physical", "trust-region", "numpy", 12)],
)
def test_few_steps_whatever_the_columns(columns, method, target, most):
    result = logistic(method, target)(COLUMNS[columns])
    assert result.success and result.nit <= most
    assert result.cost == pytest.approx(least_cost(COLUMNS[columns]), rel=1e-12)


@pytest.mark.parametrize("difference", [1e-5, 1e-9, 1e-11, 1e-12])
def test_nearly_equal_columns_are_no_false_success(difference):
    x = CORRELATED.copy()
    x[:, 2] = x[:, 1] + difference * x[:, 2]
    result = logistic("auto", "cpu")(x)
    assert result.success or (difference < 1e-8 and "ill-conditioned" in result.message)
    assert not result.success or result.cost == pytest.approx(least_cost(CORRELATED), rel=1e-6)


def test_the_places_of_each_class():
    offsets = {cp.Symbol("w", (3, 5)): 0, cp.Symbol("b", 3): 15, cp.Symbol("v", (2, 3)): 18}
    classes = Classes.of(SimpleNamespace(segments=[SimpleNamespace(offsets=offsets)], columns=24), 5)
    assert [classes.place(const(i), 1).value for i in range(classes.size)] == [5, 6, 7, 8, 9, 16, 19, 22]


def test_a_tall_table_of_few_columns():
    x, w = np.tile(CORRELATED[:, :5] + 10, (15, 1)), cp.Symbol("w", 5)
    y = RNG.poisson(np.exp(x[:, 0] / 10))
    result = cp.Problem(cp.Sum(cp.exp(x @ w) - y * (x @ w))).solve(target="numpy")
    mean = np.exp(x @ result.x)
    assert result.success and result.method == "lbfgs" and result.nit < 25
    assert abs(np.linalg.solve(x.T * mean @ x, (mean - y) @ x)).max() < 1e-7


def test_separable_classes_are_no_success():
    assert not logistic("auto", "cpu")(NORMAL, 1.0 * (NORMAL[:, 0] > 0)).success


def test_negative_weights_make_the_start_a_saddle():
    result = logistic("auto", "cpu")(NORMAL, np.full(M, 0.5), np.where(np.arange(M) < 40, -100.0, 1.0), 1.0)
    assert result.cost < result.initial_cost - 1


def lowered(cost, w):
    model = LoweredProblem(cp.Problem(cost)._formulation())
    return as_stage(model.scalar(cost)), Derivatives(model.lowering.source(w), N)


@pytest.mark.parametrize(
    ("cost", "count"),
    [
        (lambda z: cp.exp(z) - LABELS * z, 0),
        (lambda z: -LABELS * cp.log(special.expit(z)) - (1 - LABELS) * cp.log(1 - special.expit(z)), 0),
        (lambda z: cp.maximum(1 - z, 0) ** 2, 0),
        (lambda z: (1 - 2 * LABELS) * cp.exp(z), LABELS.sum()),
        (lambda z: (z**2 - 1) ** 2, M),
        (lambda z: cp.log1p(z**2), M),
        (lambda z: z**3, None),
        (lambda z: z * z[::-1], None),
        (lambda z: cp.where(z > 1, z, 0), None),
        (lambda z: cp.exp(cp.sin(z)), None),
    ],
)
def test_the_proof_that_a_cost_lies_above_its_tangent(cost, count):
    w = cp.Symbol("w", N)
    stage, derivatives = lowered(cp.Sum(cost(NORMAL @ w)), w)
    found = wrong_signs(derivatives, stage)
    assert (found and Data({w: np.full(N, 1e-3)}).flat(*finish([found]))[0]) == count


def test_a_sample_estimates_sums_over_rows_and_keeps_the_rest():
    w = cp.Symbol("w", N)
    z, weekly = NORMAL @ w, np.arange(M) % 7 == 0
    stage, _ = lowered(cp.Sum(weekly * cp.exp(z)) + cp.Sum(cp.exp(w)), w)
    estimate = Data({w: np.zeros(N)}).flat(*finish([sampled(stage, Loop.over(M), M // 7)]))[0]
    assert estimate == pytest.approx(weekly.sum() + N, rel=0.2)
    assert sampled(lowered(cp.Sum(z * z[::-1]), w)[0], Loop.over(M), 100) is None
