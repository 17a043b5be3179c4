"""The entries of a sparse Jacobian, before the chain rule has joined its stages.

The step and the stages that it moves are numbered end to end, from their "starts". The derivative of each entry by each
one that it reads is listed, with its place in "rows" and "columns". The last stage is the target.
See `listing` for dense matrices.
"""

from __future__ import annotations

from collections.abc import Mapping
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
from caspar.ir.scalar.node import ONE, ZERO, Node, Type, building, const, select
from caspar.ir.stages import Loop, Rule, Source, Stage, factorising, finish, stages
from caspar.linalg.dense import estimate
from caspar.model.axis import Axis
from caspar.model.constraints import Formulation
from caspar.model.steps import columns_of, moved_by
from caspar.model.symbols import Offset
from caspar.model.traversal import replace
from caspar.solvers.common.method import Method
from caspar.solvers.sensitivity.listing import Entry, Listing, listed
from caspar.solvers.sensitivity.question import Question

OF_LOSSES = ("loss_weights", "loss_bends", "loss_kinds")
#: Dense Jacobians may always have so many entries.
AFFORDABLE = 20_000_000


class Partials(Method):
    """A program that only evaluates, with the unknowns as inputs. Its memory is what `on_host` returns.

    "jacobian" is of the outputs, and adds their "values". "curvature" is that of the residuals, for a cost ½‖r‖².
    Else it is of the Lagrangian's gradient, weighted by the question's parameter, with partials named "second".
    """

    name, linear_solver, defaults, point = "partials", "", (0, 0.0), None
    is_solve = False

    @building()
    def __init__(self, problem: Formulation, question: Question) -> None:
        self.problem = problem
        if not self._lower(question, entrywise=False):
            self._lower(question, entrywise=True)

    def _lower(self, question: Question, entrywise: bool) -> bool:
        """Returns False if elimination, entry by entry, would take less memory."""
        problem = self.problem
        self.model, columns = LoweredProblem(problem, entrywise), columns_of(problem.variables)
        step = Offset("step", (Axis(sum(own.size for own in columns.values())),))
        self._derivatives, self._moved = Derivatives(self.model.step(step), step.size), moved_by(step, columns)
        self._losses: dict[str, Stage] = {}
        #: The cost, if its curvature is asked for and it is a sum of squares.
        self.squares: LeastSquares | None = None
        if question.mode == "jacobian":
            target = self.model.stage(replace(question.outputs, self._moved))
            parts = self._parts(target, "first") | {"values": target}
        elif residuals := self._residuals():
            parts = self._parts(residuals, "first") | {"values": residuals}
        else:
            rows, weights = self.model.stage(replace(problem.rows, self._moved)), question.parameters[0]
            parts = self._parts(self._derivatives.vjp(rows, self.model.lowering.source(weights).read), "second")
        parts |= self._losses
        self._inputs = {name: x for name, x in parts.items() if not isinstance(x, Stage)}
        staged = {name: x for name, x in parts.items() if isinstance(x, Stage)}
        self._stages = dict(zip(staged, finish(list(staged.values()))))
        work = factorising(self._stages.values())
        return not work or max(estimate(x.size) for x in stages(self._stages.values())) <= max(AFFORDABLE, work)

    def _residuals(self) -> Stage | None:
        (objective,) = replace([self.problem.objective], self._moved)
        try:
            squares = LeastSquares(self.model, self.model.scalar(objective))
        except NotLeastSquares:
            return None
        self.squares = squares
        self._losses = _losses(squares) if squares.losses else {}
        return listed((term.loops, term.residuals) for term in squares.terms) if squares.terms else None

    def _parts(self, target: Stage, name: str) -> dict[str, Source]:
        derivatives = self._derivatives
        if any(stage.operation and derivatives.is_active(stage) for stage in stages([target])):
            target, derivatives = self._linearised(target), Derivatives(derivatives.step, derivatives.columns)
        active = [stage for stage in stages([target]) if derivatives.is_active(stage) or stage is target]
        order: list[Source] = [derivatives.step, *active]
        starts = list(accumulate((source.size for source in order), initial=const(0)))
        start = dict(zip(order, starts))
        listing = Listing()
        for stage, rule in ((x, own) for x in active for own in x.rules):
            entries = derivatives.entries(rule)
            listing.add(rule, [Entry(start[stage] + i, start[x.value] + x.args[0], p, x.value) for i, x, p in entries])
        return {"starts": listed([((), starts)]), **listing.parts(name)}

    def _linearised(self, target: Stage) -> Stage:
        """J·step, where J is the target's Jacobian as data."""
        step, n = self._derivatives.step, self._derivatives.columns
        (jacobian,) = finish([self._derivatives.jacobian(target)])
        loops = row, column = Loop.over(target.size), Loop.over(n)
        term = jacobian.read(row.index * n + column.index) * step.read(column.index)
        return Stage(target.size, [Rule.of(loops, [(row.index, term)])])

    def on_host(self, values: Mapping[Any, Any]) -> dict[str, np.ndarray]:
        data = Data(values)
        return {name: data.flat(stage) for name, stage in (self._stages | self._inputs).items()}

    def prefers_gpu(self) -> bool:
        return False

    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
        """A buffer may be longer than what it holds, so the last one has the "sizes" of the others."""
        sizes = listed([((), [x.size for x in (self._stages | self._inputs).values()])])
        *buffers, last = Stages(setup).run([*self._stages.values(), *finish([sizes])], {})
        self.memory = dict(zip(self._stages, buffers))
        self.memory |= {name: setup.load(x.read(0)).value for name, x in self._inputs.items()} | {"sizes": last}


def _losses(squares: LeastSquares) -> dict[str, Stage]:
    """For each residual r: ρ', the slope of ρ'·r by r, and a number for its loss."""
    kinds: dict[Node, int] = {}

    def facts(residual: Node) -> tuple[Node, Node, Node]:
        if residual not in squares.losses:
            return ONE, ONE, ZERO
        s, rho, share = squares.losses[residual]
        first = derive.derivative(rho, s) * ONE
        second = derive.derivative(first, s)
        return first, first + select(share > 0, 2 * second * share, 0.0), ONE * kinds.setdefault(rho, len(kinds) + 1)

    rows = [(term.loops, [facts(r) for r in term.residuals]) for term in squares.terms]
    return {name: listed((loops, [x[k] for x in own]) for loops, own in rows) for k, name in enumerate(OF_LOSSES)}
