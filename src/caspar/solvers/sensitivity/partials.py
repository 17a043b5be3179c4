"""The entries of a sparse Jacobian, before the chain rule has joined its stages.

The step and the stages that it moves are numbered end to end, from their "starts". The derivative of each entry by each
one that it reads is listed, with its place in "rows" and "columns". The last stage is the target.

The derivatives of a product with a large matrix are not listed. They are "matrix k", which lies in its array as
"matrix k layout" says, and stands wherever "matrix k rows" and "matrix k columns" place it.
Where matrices are factorised by blocks, the target is replaced by its dense Jacobian times the step.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from caspar.backends.device import Device
from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.codegen.kernels import Stages
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.squares import LeastSquares, NotLeastSquares
from caspar.execution.data import Data
from caspar.execution.progress import Progress
from caspar.execution.setup import Setup
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.integers import flatten, linear
from caspar.ir.scalar.node import F64, ONE, ZERO, Node, Type, building, const, select
from caspar.ir.stages import Input, Loop, Rule, Source, Stage, factorising, finish, row_count, stages
from caspar.linalg.dense import estimate
from caspar.model.axis import Axis
from caspar.model.constraints import Formulation
from caspar.model.expr import replace
from caspar.model.steps import columns_of, moved_by
from caspar.model.symbols import Offset
from caspar.solvers.common.method import Method
from caspar.solvers.sensitivity.question import Question

OF_LOSSES = ("loss_weights", "loss_bends", "loss_kinds")
#: The fewest entries of a matrix that is kept whole. A number of rows that is not known counts as the second.
LARGE, UNKNOWN_ROWS = 4096, 1000
#: Dense Jacobians may always have so many entries.
AFFORDABLE = 20_000_000


class Dense(NamedTuple):
    """Partial derivatives that form a matrix. Its row is the entry written, and its column the entry read."""

    partial: Node
    row: Loop
    column: Loop

    @staticmethod
    def of(rule: Rule, index: Node, read: Node, partial: Node) -> Dense | None:
        """The rule's other loops only repeat the matrix, as the columns of W do in X @ W."""
        written, taken, varying = (set(walk.nodes([x])) for x in (index, read, partial))
        loops = [loop for loop in rule.loops if loop.index in varying]
        rows = [loop for loop in loops if loop.index in written and loop.index not in taken]
        columns = [loop for loop in loops if loop.index in taken and loop.index not in written]
        if rule.direction or (len(loops), len(rows), len(columns)) != (2, 1, 1):
            return None
        m, n = (loop.index.value or UNKNOWN_ROWS for loop in loops)
        return Dense(partial, *rows, *columns) if m * n >= LARGE else None

    def stored(self) -> tuple[Source, list[Node]]:
        """Where it lies, which is in the model's own array if it can be; and its start, shape and strides there."""
        partial, loops = self.partial, (self.row, self.column)
        counts = [loop.count for loop in loops]
        if partial.op == "read" and isinstance(partial.value, Input) and partial.type == F64:
            strides, start = linear(partial.args[0])
            if strides.keys() == {loop.index for loop in loops} and min(strides.values()) > 0:
                return partial.value, [const(start), *counts, *(const(strides[loop.index]) for loop in loops)]
        return _listed([(loops, [partial])]), [const(0), *counts, self.column.count, const(1)]


class Partials(Method):
    """A program that only evaluates, with the unknowns as inputs. Its memory is what `on_host` returns.

    "jacobian" is of the outputs, and adds their "values". "curvature" is that of the residuals, for a cost ½‖r‖².
    Else it is of the Lagrangian's gradient, weighted by the question's parameter, with partials named "second".
    """

    name, linear_solver, defaults, point = "partials", "", (0, 0.0), None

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
        self._losses = _losses(squares) if squares.losses else {}
        return _listed((term.loops, term.residuals) for term in squares.terms) if squares.terms else None

    def _parts(self, target: Stage, name: str) -> dict[str, Source]:
        derivatives = self._derivatives
        if any(stage.operation and derivatives.is_active(stage) for stage in stages([target])):
            target, derivatives = self._linearised(target), Derivatives(derivatives.step, derivatives.columns)
        active = [stage for stage in stages([target]) if derivatives.is_active(stage) or stage is target]
        order: list[Source] = [derivatives.step, *active]
        starts = list(accumulate((source.size for source in order), initial=const(0)))
        start = dict(zip(order, starts))
        listed: list[tuple[tuple[Loop, ...], list[tuple[Node, Node, Node]]]] = []
        matrices: dict[Dense, list[tuple[list[Loop], Node, Node]]] = {}
        for stage, rule in ((x, own) for x in active for own in x.rules):
            listed.append((rule.loops, []))
            for index, read, partial in derivatives.entries(rule):
                row, column = start[stage] + index, start[read.value] + read.args[0]
                if len(rule.loops) > 1 and (dense := Dense.of(rule, index, read, partial)):
                    others = [loop for loop in rule.loops if loop not in (dense.row, dense.column)]
                    matrices.setdefault(dense, []).append((others, row, column))
                else:
                    listed[-1][1].append((row, column, partial))
        parts: dict[str, Source] = {"starts": _listed([((), starts)])}
        for k, part in enumerate(("rows", "columns", name)):
            parts[part] = _listed((loops, [entry[k] for entry in own]) for loops, own in listed)
        for k, (dense, places) in enumerate(matrices.items()):
            parts[f"matrix {k}"], layout = dense.stored()
            parts[f"matrix {k} layout"] = _listed([((), layout)])
            parts[f"matrix {k} rows"] = _listed(((*others, dense.row), [row]) for others, row, _ in places)
            parts[f"matrix {k} columns"] = _listed(((*others, dense.column), [j]) for others, _, j in places)
        return parts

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
        sizes = _listed([((), [x.size for x in (self._stages | self._inputs).values()])])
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
