"""A problem's derivatives at a point, as sparse arrays of SciPy."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from caspar.analysis.chain_rule import chain_rule
from caspar.backends.choose import device_type
from caspar.backends.device import Device
from caspar.compiler.bounds import Bounds, fixed_mask
from caspar.compiler.lower.values import evaluator, value_of
from caspar.execution.data import Data
from caspar.model.axis import Axis
from caspar.model.calculus import symbol_on_manifold
from caspar.model.constraints import Formulation, picked_entries
from caspar.model.expr import Array, Expr
from caspar.model.kinks import Kinks
from caspar.model.steps import columns_of, moved_by
from caspar.model.symbols import Parameter
from caspar.solvers.build import Recipe, build
from caspar.solvers.info import SolverInfo
from caspar.solvers.sensitivity.partials import OF_LOSSES, Partials
from caspar.solvers.sensitivity.question import Question

Values = Mapping[Any, Any]
Evaluator = Callable[[Values], Any]


class Linearisation:
    """What holds at every point, each part lowered once. With a device, the problem's derivatives are compiled."""

    def __init__(self, problem: Formulation, device: Device | None = None) -> None:
        self.problem, self.bounds, self.columns = problem, Bounds(problem), columns_of(problem.variables)
        self.n = sum(own.size for own in self.columns.values())
        self.weights, self.ends = Parameter("weights", (None,)), [Array(x, (Axis(self.n),)) for x in ("start", "end")]
        self._device, self._lock = device, threading.Lock()

    @staticmethod
    def of(info: SolverInfo, problem: Formulation | None = None) -> Linearisation:
        """The one that a solver's results share. It runs on the host, where the matrices are factorised."""
        if (shared := info.derivatives.get(problem := problem or info.problem)) is None:
            cpu = device_type("cpu")
            device = cpu.from_options(0, {"threads": 1}) if info.target != "numpy" and cpu.available() else None
            shared = info.derivatives[problem] = Linearisation(problem, device)
        return shared

    @cached_property
    def rows(self) -> Evaluator:
        return self._partials(Question(tuple(self.problem.rows), (), "jacobian"))

    @cached_property
    def curvature(self) -> Evaluator:
        return self._partials(Question((), (self.weights,), "curvature"))

    @cached_property
    def kinks(self) -> Kinks:
        return Kinks(self.problem)

    @cached_property
    def crossings(self) -> Evaluator:
        return evaluator(self.kinks.crossings(*(moved_by(end, self.columns) for end in self.ends)))

    @cached_property
    def moved(self) -> Evaluator:
        """The variables after the first of the `ends`."""
        moved = moved_by(self.ends[0], self.columns)
        return evaluator([moved.get(x, x) for x in self.columns])

    def of_expression(self, e: Expr) -> Evaluator:
        """Its entries, and their Jacobian."""
        partials = self._partials(Question((e,), (), "jacobian"))
        return lambda values: ((parts := partials(values))["values"], chain_rule(parts).sparse())

    def _partials(self, question: Question) -> Evaluator:
        if self._device is None:
            return Partials(self.problem, question).on_host
        executable = build(Recipe(self.problem, question, {}), self._device)

        def run(values: Values) -> dict[str, np.ndarray]:
            with self._lock:
                space = executable.bind(values).space
                executable.setup.binding = None  # the workspace is as large as the Jacobian
            space.run()
            parts = {name: space.arrays[x] for name, x in executable.memory.items()}
            sizes = parts.pop("sizes")
            return {name: part[: int(size)] for (name, part), size in zip(parts.items(), sizes)}

        return run


class Linearised:
    def __init__(self, model: Linearisation, values: Values) -> None:
        self.model, self.values, self.data = model, values, Data(values)
        self.problem, self.columns, self.n = model.problem, model.columns, model.n
        #: r and J, once `curvature` has found the cost to be ½‖r‖².
        self.residuals: tuple[np.ndarray, Any] | None = None
        #: With them, if some are under a loss: see `sandwich.row_factors`.
        self.losses: np.ndarray | None = None

    def fixed(self) -> np.ndarray:
        """The entries that cannot move: by `fixed`, or as their bounds meet, which is what x[0] == 1 becomes."""
        fixed = np.equal(*self.bounds()[1:])
        for x, own in self.columns.items():
            fixed[own] |= fixed_mask(x, self.values)
        return fixed

    def columns_picked(self, e: Expr) -> np.ndarray | None:
        """The columns of e, if it only lists entries of a plain unknown, or whole points of one on a manifold."""
        picked, x = picked_entries(e), symbol_on_manifold(e)
        if x is None or x not in self.columns:
            plain = picked and picked[0] in self.columns and not picked[0].manifold
            return np.asarray(self.columns[picked[0]].ravel()[picked[1]]) if picked and plain else None
        numbered = np.arange(x.size, dtype=float).reshape(x.shape)
        entries: Any = picked[1] if picked else value_of(e, {**self.values, x: numbered}).astype(int)
        own, points = self.columns[x], entries[(..., *[0] * x.point_ndim)] // math.prod(x.shape[-x.point_ndim :])
        return own.reshape(-1, own.shape[-1])[points]

    def points(self) -> np.ndarray:
        """For each entry, a positive number that names its point on a manifold; or zero."""
        numbers = np.zeros(self.n, int)
        for x, own in self.columns.items():
            numbers[own] = 1 + own[..., :1] if x.manifold else 0
        return numbers

    @cached_property
    def rows(self) -> tuple[np.ndarray, Any]:
        """The objective and then the constraints' gaps, and their Jacobian."""
        parts = self.model.rows(self.values)
        return parts["values"], chain_rule(parts).sparse()

    def jacobian(self, expressions: Sequence[Expr]) -> Any:
        """Of expressions that are asked about once, and so are not compiled."""
        partials = Partials(self.problem, Question(tuple(expressions), (), "jacobian"))
        return chain_rule(partials.on_host(self.values)).sparse()

    def curvature(self, multipliers: np.ndarray | None = None) -> tuple[Any, Any]:
        """J and None, if the cost is ½‖r‖². Else None and the Hessian of the Lagrangian, or of the cost alone.

        A matrix that is large and full is NumPy's.
        """
        if multipliers is None:
            multipliers = np.zeros(sum(self.data.size(c.rows) for c in self.problem.constraints))
        weights = np.r_[1.0, multipliers]
        parts = self.model.curvature({**self.values, self.model.weights: weights})
        if "second" in parts:
            return None, chain_rule(parts, "second").array_if_full()
        self.residuals = parts["values"], chain_rule(parts).array_if_full()
        self.losses = np.array([parts[name] for name in OF_LOSSES]) if OF_LOSSES[0] in parts else None
        return self.residuals[1], None

    def bounds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each entry of a step: its unknown's value, and the lower and upper bound. A tangent has the value 1."""
        x, lower, upper = np.ones(self.n), np.full(self.n, -np.inf), np.full(self.n, np.inf)
        for symbol, own in self.columns.items():
            x[own] = 1 if symbol.manifold else self.values[symbol]
            lower[own], upper[own] = self.model.bounds.of(symbol, self.values)
        return x, lower, upper

    def after(self, step: np.ndarray) -> Linearised:
        """A small step, which ends at the bounds."""
        x, lower, upper = self.bounds()
        moved = self.model.moved({**self.values, self.model.ends[0]: step.clip(lower - x, upper - x)})
        return Linearised(self.model, {**self.values, **dict(zip(self.columns, map(np.asarray, moved)))})

    def crossings(self, *steps: np.ndarray) -> np.ndarray:
        """For each group, how many kinks lie between the ends of two steps."""
        return np.array(self.model.crossings({**self.values, **dict(zip(self.model.ends, steps))}))
