"""The entries of a sparse Jacobian, before the chain rule has joined its stages.

The step and the stages that it moves are numbered end to end, from their "starts". The derivative of each entry by each
one that it reads is listed, with its place in "rows" and "columns". The last stage is the target.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from caspar.backends.device import Device
from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.codegen.kernels import Stages
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.squares import LeastSquares, NotLeastSquares
from caspar.execution.data import Data
from caspar.execution.progress import Progress
from caspar.execution.setup import Setup
from caspar.ir.scalar import derive
from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.node import ONE, ZERO, Node, Type, building, const, select
from caspar.ir.stages import Loop, Rule, Source, Stage, finish, row_count, stages
from caspar.model.axis import Axis
from caspar.model.constraints import Formulation
from caspar.model.expr import replace
from caspar.model.steps import columns_of, moved_by
from caspar.model.symbols import Offset
from caspar.solvers.common.method import Method
from caspar.solvers.sensitivity.question import Question

OF_LOSSES = ("loss_weights", "loss_bends", "loss_kinds")


class Partials(Method):
    """A program that only evaluates, with the unknowns as inputs. Its memory is what `on_host` returns.

    "jacobian" is of the outputs, and adds their "values". "curvature" is that of the residuals, for a cost ½‖r‖².
    Else it is of the Lagrangian's gradient, weighted by the question's parameter, with partials named "second".
    """

    name, linear_solver, defaults, point = "partials", "", (0, 0.0), None

    @building()
    def __init__(self, problem: Formulation, question: Question) -> None:
        self.problem, self.model, columns = problem, LoweredProblem(problem), columns_of(problem.variables)
        step = Offset("step", (Axis(sum(own.size for own in columns.values())),))
        self._derivatives, self._moved = Derivatives(self.model.step(step), step.size), moved_by(step, columns)
        self._losses: dict[str, Stage] = {}
        if question.mode == "jacobian":
            target = self.model.stage(replace(question.outputs, self._moved))
            parts = self._parts(target, "first") | {"values": target}
        elif residuals := self._residuals():
            parts = self._parts(residuals, "first") | {"values": residuals}
        else:
            rows, weights = self.model.stage(replace(problem.rows, self._moved)), question.parameters[0]
            parts = self._parts(self._derivatives.vjp(rows, self.model.lowering.source(weights).read), "second")
        parts |= self._losses
        self._stages = dict(zip(parts, finish(list(parts.values()))))

    def _residuals(self) -> Stage | None:
        (objective,) = replace([self.problem.objective], self._moved)
        try:
            squares = LeastSquares(self.model, self.model.scalar(objective))
        except NotLeastSquares:
            return None
        self._losses = _losses(squares) if squares.losses else {}
        return _listed((term.loops, term.residuals) for term in squares.terms) if squares.terms else None

    def _parts(self, target: Stage, name: str) -> dict[str, Stage]:
        derivatives = self._derivatives
        active = [stage for stage in stages([target]) if derivatives.is_active(stage) or stage is target]
        order: list[Source] = [derivatives.step, *active]
        starts = list(accumulate((source.size for source in order), initial=const(0)))
        start = dict(zip(order, starts))
        rules = [(x, rule.loops, list(derivatives.entries(rule))) for x in active for rule in x.rules]
        return {
            "starts": _listed([((), starts)]),
            "rows": _listed((loops, [start[x] + i for i, _, _ in own]) for x, loops, own in rules),
            "columns": _listed((loops, [start[x.value] + x.args[0] for _, x, _ in own]) for _, loops, own in rules),
            name: _listed((loops, [partial for _, _, partial in own]) for _, loops, own in rules),
        }

    def on_host(self, values: Mapping[Any, Any]) -> dict[str, np.ndarray]:
        data = Data(values)
        return {name: data.flat(stage) for name, stage in self._stages.items()}

    def prefers_gpu(self) -> bool:
        return False

    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
        self.memory = dict(zip(self._stages, Stages(setup).run(list(self._stages.values()), {})))


def _losses(squares: LeastSquares) -> dict[str, Stage]:
    """For each residual r: ρ', the slope of ρ'·r by r, and a number for its loss."""
    kinds: dict[Node, int] = {}

    def facts(residual: Node) -> tuple[Node, Node, Node]:
        if residual not in squares.losses:
            return ONE, ONE, ZERO
        s, rho, share = squares.losses[residual]
        first = derive.partials([rho], [s])[0].get(s, ZERO) * ONE
        second = derive.partials([first], [s])[0].get(s, ZERO)
        return first, first + select(share > 0, 2 * second * share, 0.0), ONE * kinds.setdefault(rho, len(kinds) + 1)

    rows = [(term.loops, [facts(r) for r in term.residuals]) for term in squares.terms]
    return {name: _listed((loops, [x[k] for x in own]) for loops, own in rows) for k, name in enumerate(OF_LOSSES)}


def _listed(groups: Iterable[tuple[tuple[Loop, ...], Sequence[Node]]]) -> Stage:
    """The values of each group, row by row, one group after another."""
    stage = Stage(const(0), tiled=True)
    for loops, values in groups:
        if width := len(values):
            first = stage.size + flatten([loop.index for loop in loops], [loop.count for loop in loops]) * width
            indices = tuple(first + k for k in range(width))
            stage.rules.append(Rule(loops, indices, tuple(x * ONE for x in values), loops))
            stage.size += row_count(loops) * width
    return stage
