"""Least-squares models in their many spellings, each against SciPy with each linear solver that can take it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import caspar as cp
from caspar.solvers.least_squares.systems import choose

rng = np.random.default_rng(0)
T = np.linspace(0, 2, 70)
Y = 2 * np.exp(-0.8 * T) + 0.5 + 0.02 * rng.normal(size=70)
W, SPOILED = rng.uniform(0.5, 2, 70), Y + 2.0 * (np.arange(70) % 9 == 4)
A, B = rng.normal(size=(70, 40)), rng.normal(size=70)
SPARSE = scipy.sparse.csr_array(A * (rng.random(A.shape) < 0.2))
IMAGE, PAIRS, GROUP = rng.normal(size=(7, 9)), rng.integers(40, size=(2, 70)), rng.integers(12, size=70)


def decay(x, y=Y):
    return x[0] * np.exp(-x[1] * T) + x[2] - y


def flat(*parts):
    return np.concatenate([np.ravel(part) for part in parts])


@dataclass
class Model:
    """The cost is Σ residuals(x)². `objective` is another spelling of it, for Caspar."""

    start: np.ndarray
    residuals: Callable
    objective: Callable | None = None
    limits: dict = field(default_factory=dict)


def curve(objective, residuals=decay, **limits):
    return Model(np.ones(3), residuals, objective, limits)


def robust(loss, rho):
    return curve(
        lambda x: 2 * cp.least_squares(decay(x, SPOILED), loss),
        lambda x: np.sign(r := decay(x, SPOILED)) * np.sqrt(rho(r**2)),
    )


def smooth(x):
    return x - IMAGE, np.diff(x, axis=0), 2 * np.diff(np.tanh(x), axis=1)


def graph(x):
    return x[PAIRS[0]] - np.sin(x[PAIRS[1]]) - 0.3 * B, 0.5 * x


def weighted(x):
    return np.sqrt(W) * decay(x)


MODELS = {
    "sum": curve(None),
    "least_squares": curve(lambda x: 2 * cp.least_squares(decay(x))),
    "product": curve(lambda x: cp.Sum(decay(x) * decay(x))),
    "dot": curve(lambda x: (r := decay(x)) @ r),
    "norm": curve(lambda x: cp.norm(decay(x)) ** 2),
    "abs": curve(lambda x: np.sum(np.abs(decay(x)) ** 2)),
    "mean": curve(lambda x: 70 * np.mean(np.square(decay(x)))),
    "python_sum": Model(np.ones(3), lambda x: decay(x)[::14], lambda x: sum(r**2 for r in decay(x)[::14])),
    "vmap": curve(lambda x: cp.Sum(cp.vmap(lambda t, y: (x[0] * cp.exp(-x[1] * t) + x[2] - y) ** 2)(T, Y))),
    "nested_sums": curve(lambda x: (decay(x).reshape(35, 2) ** 2).sum(axis=0).sum()),
    "row_norms": curve(lambda x: cp.Sum(cp.norm(decay(x).reshape(35, 2), axis=1) ** 2)),
    "wide_rows": curve(lambda x: 2 * cp.least_squares(decay(x).reshape(2, 35))),
    "weights": curve(lambda x: cp.Sum(W * decay(x) ** 2), weighted),
    "weights_by_dot": curve(lambda x: W @ decay(x) ** 2, weighted),
    "weights_between": curve(lambda x: cp.Sum(decay(x) * W * decay(x)), weighted),
    "weights_in_dot": curve(lambda x: decay(x) @ (W * decay(x)), weighted),
    "variances": curve(lambda x: cp.Sum(decay(x) ** 2 / (1 / W)), weighted),
    "normalised": curve(lambda x: cp.Sum(W * decay(x) ** 2) / cp.Sum(W) * W.sum(), weighted),
    "masked": curve(lambda x: cp.Sum(cp.where(W > 1, decay(x) ** 2, 0)), lambda x: decay(x)[W > 1]),
    "missing": curve(
        lambda x: cp.Sum(cp.where(W > 1, decay(x, np.where(W > 1, Y, np.nan)), 0) ** 2), lambda x: decay(x)[W > 1]
    ),
    "prior": curve(
        lambda x: cp.Sum(decay(x) ** 2) + 4 * (x[1] - 1) ** 2 + 9, lambda x: flat(decay(x), 2 * (x[1] - 1), 3)
    ),
    "fourth_power": curve(lambda x: cp.Sum(decay(x) ** 2) + x[0] ** 4, lambda x: flat(decay(x), x[0] ** 2)),
    "hinge": Model(np.ones(3), lambda x: flat(decay(x), 3 * np.maximum(x[0] - 1.5, 0))),
    "huber": robust(cp.Huber(0.1), lambda s: np.where(s < 0.01, s, 0.2 * np.sqrt(s) - 0.01)),
    "cauchy": robust(cp.Cauchy(0.3), lambda s: 0.09 * np.log1p(s / 0.09)),
    "soft_l1": robust(cp.SoftL1(0.3), lambda s: 0.18 * (np.sqrt(1 + s / 0.09) - 1)),
    "tukey": robust(cp.Tukey(1.5), lambda s: 0.75 * (1 - np.maximum(1 - s / 2.25, 0) ** 3)),
    "own_loss": robust(cp.atan, np.arctan),
    "loss_by_hand": curve(
        lambda x: cp.Sum(W * cp.Cauchy(1.0)(decay(x, SPOILED) ** 2)),
        lambda x: np.sign(r := decay(x, SPOILED)) * np.sqrt(W * np.log1p(r**2)),
    ),
    "loss_of_wide_rows": Model(
        np.zeros(40),
        lambda x: flat(np.sqrt(np.log1p(((A @ x - B).reshape(2, 35) ** 2).sum(axis=1))), x),
        lambda x: 2 * cp.least_squares((A @ x - B).reshape(2, 35), cp.Cauchy(1.0)) + x @ x,
    ),
    "fixed": curve(None, fixed=np.array([False, True, False])),
    "bounded": curve(None, lower=[-np.inf, 0.9, 0], upper=[1.8, np.inf, 5]),
    "dense": Model(np.zeros(40), lambda x: A @ x - B),
    "written_twice": Model(np.zeros(40), lambda x: A @ x - B, lambda x: (A @ x - B) @ (A @ x - B)),
    "non_negative": Model(np.zeros(40), lambda x: A @ x - B, limits={"lower": 0}),
    "sparse": Model(np.zeros(40), lambda x: SPARSE @ x - B),
    "centred": Model(np.zeros(70), lambda x: flat(x - x.mean() - B, np.sinh(x[0]) - 1)),
    "running_sum": Model(np.zeros(70), lambda x: flat(np.sinh(x).cumsum() - Y, x)),
    "raveled_stencil": Model(np.zeros((7, 9)), lambda x: flat(*smooth(x))),
    "stencil": Model(np.zeros((7, 9)), lambda x: flat(*smooth(x)), lambda x: sum(cp.Sum(r**2) for r in smooth(x))),
    "boxed_stencil": Model(
        np.zeros((7, 9)), lambda x: flat(*smooth(x)), limits={"lower": -0.1, "upper": 0.2, "fixed": IMAGE > 1}
    ),
    "graph": Model(np.zeros(40), lambda x: flat(*graph(x))),
    "groups": Model(np.zeros((13, 2)), lambda x: flat(x[GROUP, 0] * T + np.exp(x[GROUP, 1]) - Y, 0.1 * x)),
    "one_per_row": Model(np.ones(70), lambda x: flat(x**3 - Y, 0.1 * x)),
}


@pytest.fixture
def linear_solver(request, patch_compiler):
    """With "stages", conjugate gradients go through the model's stages even if it has blocks."""
    if request.param == "stages":
        patch_compiler(choose, "find_blocks", lambda problem: None)
        return "pcg"
    return request.param


def check(name, linear_solver, target):
    model = MODELS[name]
    start, shape = model.start, model.start.shape
    fixed, lower, upper = (
        np.broadcast_to(model.limits.get(key, default), shape)
        for key, default in [("fixed", False), ("lower", -np.inf), ("upper", np.inf)]
    )

    def placed(free):
        x = start.copy()
        x[~fixed] = free
        return x

    bounds = lower[~fixed], upper[~fixed]
    best = scipy.optimize.least_squares(
        lambda free: model.residuals(placed(free)),
        np.clip(start[~fixed], bounds[0] + 0.01, bounds[1] - 0.01),
        "3-point",
        bounds,
        ftol=1e-14,
        xtol=1e-14,
        gtol=1e-12,
    )
    x = cp.Symbol("x", value=start, **model.limits)
    objective = model.objective(x) if model.objective else cp.Sum(model.residuals(x) ** 2)
    result = cp.Problem(objective).solve(target=target, options={"linear_solver": linear_solver})
    assert result.success, result.message
    assert_allclose(result.cost, 2 * best.cost, rtol=1e-6, atol=1e-20)
    assert_allclose(result.cost, np.sum(model.residuals(result[x]) ** 2), rtol=1e-11, atol=1e-20)
    assert_allclose(result[x], placed(best.x), atol=1e-3)
    assert_array_equal(result[x][fixed], start[fixed])
    assert ((lower <= result[x]) & (result[x] <= upper)).all()


@pytest.mark.parametrize("linear_solver", ["auto", "qr", "cholesky", "pcg", "stages"], indirect=True)
@pytest.mark.parametrize("name", MODELS)
def test_each_model_with_each_linear_solver(name, linear_solver):
    check(name, linear_solver, "numpy")


@pytest.mark.parametrize(
    ("name", "linear_solver"),
    [
        ("bounded", "qr"),
        ("centred", "qr"),
        ("huber", "cholesky"),
        ("graph", "cholesky"),
        ("boxed_stencil", "pcg"),
        ("sparse", "pcg"),
        ("running_sum", "stages"),
        ("groups", "schur"),
    ],
    indirect=["linear_solver"],
)
def test_each_linear_solver_on_each_target(name, linear_solver, target):
    check(name, linear_solver, target)


@pytest.mark.parametrize(
    "objective",
    [
        lambda x: x[0] ** 2 + x[1],
        lambda x: x[0] ** 2 - x[1] ** 2,
        lambda x: x[0] ** 2 * x[1],
        lambda x: cp.Sum(abs(x)),
        lambda x: cp.Sum(x**3),
        lambda x: cp.Sum(cp.Huber(1.0)(x)),
        lambda x: cp.Sum((x - np.array([1, 2])) * (x - np.array([1, 3]))),
        lambda x: cp.Sum(np.array([1, -1]) * x**2),
    ],
)
def test_other_objectives_are_refused(objective):
    with pytest.raises(cp.ModelError, match="needs a sum of squares"):
        cp.Problem(objective(cp.Symbol("x", value=[1, 2]))).solve(target="numpy", method="lm")


def test_a_loss_cannot_hide_an_unknown():
    x, scale = cp.Symbol("x"), cp.Symbol("scale", value=1)
    with pytest.raises(cp.ModelError, match="needs a sum of squares"):
        cp.Problem(cp.least_squares(x - Y, cp.Huber(scale))).compile(method="lm")


def test_constants_that_differ_in_one_entry_stay_apart():
    x, a, b = cp.Symbol("x"), np.zeros(5000), np.zeros(5000)
    b[1] = 10_000
    assert_allclose(cp.Problem(cp.Sum((x - a) ** 2 + (x - b) ** 2)).solve(target="numpy").x, [1])


def test_a_weighted_constraint_is_a_penalty():
    x = cp.Symbol("x", 2)
    problem = cp.Problem(cp.Sum((x - [1, 5]) ** 2))
    problem.add_constraint(x <= 2, weight=3)
    assert_allclose(problem.solve(target="numpy").x, [1, 11 / 4])
    problem.add_constraint(x[0] == 0, weight=1)
    assert_allclose(problem.solve(target="numpy").x, [0.5, 11 / 4])


@pytest.mark.parametrize("linear_solver", ["qr", "cholesky", "ldlt"])
def test_an_edited_model_compiles_only_itself(linear_solver, monkeypatch):
    class Written(Exception):
        pass

    def units(cost):
        with pytest.raises(Written) as caught:
            cp.Problem(cost).compile("cpu", options={"linear_solver": linear_solver})
        return caught.value.args[0]

    def refuse(build, texts):
        raise Written(texts)

    monkeypatch.setattr("caspar.backends.cpu.build_all", refuse)
    x, y, t = cp.Symbol("x", 3), cp.Symbol("y", 4), np.linspace(0, 1, 40)
    first = units(cp.least_squares(x[0] * cp.exp(x[1] * t) + x[2] - t))
    edited = units(cp.least_squares(y[0] / (y[1] + t) + y[2] * t + y[3], loss=cp.Huber(1.0)) + cp.least_squares(y))
    assert len(set(edited) - set(first)) == 2 and edited[-1] == first[-1]
    bounded = cp.Symbol("bounded", 2, lower=0)
    assert units(cp.least_squares(bounded[0] * cp.exp(bounded[1] * t) - t))[-1] == first[-1]
