"""S-curves, peaks and exponentials from poor starts, beside SciPy's `trf`; and the price of a check for saddles.

A fit is solved if it reaches the cost that `trf` reaches from the true parameters. A success is false if it is not
solved and is no strict local minimum either, as judged by complex steps and differences of the NumPy model.
"""

from time import process_time
from typing import NamedTuple

import numpy as np
from numpy import exp, tanh
from scipy.optimize import least_squares
from scipy.special import erf

import caspar as cp

POINTS = 40


def _erf(z):
    return cp.erf(z) if isinstance(z, cp.Expr) else erf(z)


#: Each has a model, and its parameters for a height h, and a feature at c of width w.
FAMILIES = {
    "Logistic": (lambda b, t: b[0] / (1 + exp(-(b[1] + b[2] * t))), lambda h, c, w: [h, -c / w, 1 / w]),
    "Logistic, by midpoint": (lambda b, t: b[0] / (1 + exp(-b[1] * (t - b[2]))), lambda h, c, w: [h, 1 / w, c]),
    "Gompertz": (lambda b, t: b[0] * exp(-exp(b[1] - b[2] * t)), lambda h, c, w: [h, c / w, 1 / w]),
    "Hill": (lambda b, t: b[0] * t ** b[2] / (b[1] ** b[2] + t ** b[2]), lambda h, c, w: [h, c, min(c / w, 6)]),
    "tanh step": (lambda b, t: b[0] + b[1] * tanh((t - b[2]) / b[3]), lambda h, c, w: [h, h / 2, c, 2 * w]),
    "erf step": (lambda b, t: b[0] * (1 + _erf((t - b[1]) / b[2])), lambda h, c, w: [h, c, 2 * w]),
    "Gaussian peak": (lambda b, t: b[0] * exp(-(((t - b[1]) / b[2]) ** 2)), lambda h, c, w: [h, c, 2 * w]),
    "Lorentzian peak": (lambda b, t: b[0] / (1 + ((t - b[1]) / b[2]) ** 2), lambda h, c, w: [h, c, w]),
    "Decay": (lambda b, t: b[0] * exp(-b[1] * t) + b[2], lambda h, c, w: [h, 2 / c, h / 5]),
    "Saturation": (lambda b, t: b[0] * (1 - exp(-b[1] * t)), lambda h, c, w: [h, 2 / c]),
}


class Case(NamedTuple):
    model: object
    t: np.ndarray
    y: np.ndarray
    truth: np.ndarray
    start: np.ndarray

    def residuals(self, b):
        return self.model(b, self.t) - self.y

    def jacobian(self, b):
        return np.nan_to_num([self.residuals(b + 1e-30j * step).imag * 1e30 for step in np.eye(len(b))]).T

    def cost(self, b):
        return 0.5 * np.sum(self.residuals(b) ** 2)

    def by_trf(self, start):
        return least_squares(self.residuals, start, self.jacobian)

    def is_solved(self, b):
        return self.cost(b) <= self.by_trf(self.truth).cost * (1 + 1e-4)

    def is_local_minimum(self, b):
        """The cost rises both ways along each parameter and each singular vector, and `trf` finds nothing lower."""
        axes = np.vstack([np.eye(len(b)), np.linalg.svd(self.jacobian(b) * b)[2]])
        nearby = [self.cost(b * (1 + side * axis)) for axis in axes for side in (-1e-2, 1e-2)]
        return min(nearby) > self.cost(b) * (1 + 1e-12) and self.by_trf(b).cost >= self.cost(b) * (1 - 1e-6)


def cases(model, parameters, count, seed):
    """Starts are by turns all ones, and the truth with each parameter off by up to 3 and 10 times."""
    rng = np.random.default_rng(seed)
    for k in range(count):
        span, height = rng.choice([5.0, 10, 24, 50, 100]), 10 ** rng.uniform(-0.5, 2.5)
        t = np.linspace(span / POINTS, span, POINTS)
        truth = np.array(parameters(height, span * rng.uniform(0.2, 0.8), span * rng.uniform(0.03, 0.12)))
        start = truth * (3, 10)[k % 3 - 1] ** rng.uniform(-1, 1, len(truth)) if k % 3 else np.ones(len(truth))
        yield Case(model, t, model(truth, t) + rng.normal(0, 0.01 * height, POINTS), truth, start)


def fitter(model, size, target):
    b, t, y = cp.Symbol("b", size), cp.Parameter("t", POINTS), cp.Parameter("y", POINTS)
    solver = cp.Problem(cp.least_squares(model(b, t) - y)).compile(target=target)
    return lambda case: solver.solve(case.start, params={t: case.t, y: case.y})


def score(case, result):
    """Whether it is solved, and whether its success is false."""
    solved = case.is_solved(result.x)
    return solved and result.success, result.success and not solved and not case.is_local_minimum(result.x)


def beside_trf(target, families=FAMILIES, count=30, seed=0):
    def row(name, scores):
        (ours, our_false), (theirs, their_false) = np.sum(scores, axis=0).tolist()
        return {
            "Model": name,
            "Cases": len(scores),
            "Caspar solved": ours,
            "Caspar false": our_false,
            "SciPy solved": theirs,
            "SciPy false": their_false,
        }

    every = []
    for k, (name, (model, parameters)) in enumerate(families.items()):
        own = list(cases(model, parameters, count, [seed, k]))
        fit = fitter(model, len(own[0].truth), target)
        with np.errstate(all="ignore"):
            scores = [(score(case, fit(case)), score(case, case.by_trf(case.start))) for case in own]
        every += scores
        yield row(name, scores)
    yield row("All", every)


def straight_chain(target, count=300):
    """A line of poses whose loop closure has no sideways error is symmetric, so it could end on a saddle.

    A solve that takes no step needs the second-order check.
    """
    poses = cp.SE2.symbol(
        "poses", value=np.arange(count)[:, None] * [1.0, 0, 0], fixed=(np.arange(count) == 0)[:, None]
    )
    closure = cp.Parameter("closure", 3)
    odometry = (cp.SE2([1, 0, 0]).inverse() @ poses[:-1].inverse() @ poses[1:]).log()
    loop = (poses[0].inverse() @ poses[9]).log() - closure
    solver = cp.Problem(cp.least_squares(odometry) + cp.least_squares(loop)).compile(target, options={"threads": 1})
    answer = solver.solve(params={closure: [9.1, 0.1, 0]}).x
    chains = {"Asymmetric": (None, 0.1), "Symmetric": (None, 0.0), "Started at the solution": (answer, 0.1)}
    for name, (start, sideways) in chains.items():
        times = []
        for _ in range(5):
            began = process_time()
            result = solver.solve(start, params={closure: [9.1, sideways, 0]})
            times.append(1e3 * (process_time() - began))
        yield {
            "Chain": name,
            "Iterations": result.nit,
            "First solve, ms": times[0],
            "Later, ms": min(times),
        }
