"""Caspar on a case. The data and the transformation are parameters, so a model is compiled once for each method."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import caspar as cp
from benchmarks.metamorphic.cases import Case
from benchmarks.metamorphic.judge import TOLERANCE, judge
from benchmarks.metamorphic.transformation import Transformation

LIBRARY = SimpleNamespace(solve=cp.linsolve, logdet=cp.logdet, norm=lambda a: cp.norm(a, axis=-1))
#: ADMM's default `tol` is ten times the others'.
TOLERANCES = {"admm": 10 * TOLERANCE}
#: Seconds for one solve. Most take milliseconds, so one that runs this long is lost.
TIME_LIMIT = 3


class Record(NamedTuple):
    case: Case
    status: str
    iterations: int
    outcome: str
    why: str

    @classmethod
    def judged(cls, case, status, iterations, y, tolerance=TOLERANCE):
        return cls(case, str(status), int(iterations), *judge(case.instance, case.transformation, status, y, tolerance))

    def __str__(self):
        return f"{self.outcome:9}{self.case!s:38}{self.status:15}{self.iterations:6}  {self.why}"


def values(case):
    """Every number that makes up the transformed problem, by name. Infinite bounds are left out."""
    instance, change = case.instance, case.transformation
    bounds = {side: change.forward(getattr(instance, side)) for side in ("lower", "upper")}
    given = instance.data | vars(change) | {side: limit[np.isfinite(limit)] for side, limit in bounds.items()}
    return {name: np.asarray(value) for name, value in given.items() if np.size(value)}


def start(case):
    return case.transformation.forward(case.instance.start)


def structure(case):
    """What cases must share to share a compiled solver."""
    instance = case.instance
    return instance.model, np.isfinite([instance.lower, instance.upper]).tobytes()


def transformation_of(symbols):
    return Transformation(*map(symbols.get, Transformation.__annotations__))


def problem_of(case):
    instance, y = case.instance, cp.Symbol("y", len(case.instance.start))
    p = {name: cp.Parameter(name, value.shape) for name, value in values(case).items()}
    change, constraints = transformation_of(p), []
    for value, equal, cone in change.rows(instance.model, y, p, LIBRARY):
        constraints.append(value == 0 if equal else value <= 0 if cone is None else LIBRARY.norm(cone) <= value)
    if "lower" in p:
        constraints.append(y[np.flatnonzero(np.isfinite(instance.lower))] >= p["lower"])
    if "upper" in p:
        constraints.append(y[np.flatnonzero(np.isfinite(instance.upper))] <= p["upper"])
    return cp.Problem(change.cost(instance.model, y, p, LIBRARY), constraints, variables=[y])


class Caspar:
    """Holds the compiled solvers."""

    def __init__(self, target="cpu"):
        self.target, self._solvers = target, {}

    def solver(self, case):
        key = structure(case), case.method
        if key not in self._solvers:
            self._solvers[key] = problem_of(case).compile(target=self.target, method=case.method)
        return self._solvers[key]

    def solve(self, case, **settings):
        """Caspar's own result, in the transformed units."""
        return self.solver(case).solve(start(case), params=values(case), **{"time_limit": TIME_LIMIT} | settings)

    def run(self, case, **settings):
        return self.record(case, self.solve(case, **settings))

    def run_batch(self, cases):
        """Cases of one problem and variant, as one batch."""
        first, given = cases[0], [values(case) for case in cases]
        params = {name: np.array([member[name] for member in given]) for name in given[0]}
        starts = np.array([start(case) for case in cases])
        results = self.solver(first).solve_batch(starts, params=params, time_limit=TIME_LIMIT * len(cases))
        return list(map(self.record, cases, results))

    @staticmethod
    def record(case, result):
        return Record.judged(case, result.status, result.nit, result.x, TOLERANCES.get(case.method, TOLERANCE))
