"""The chain rule across stages. The derivative of a stage is again a stage, so this nests to any order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from caspar.compiler.autodiff.inverses import through_inverse
from caspar.ir.scalar import derive
from caspar.ir.scalar.like_terms import collect
from caspar.ir.scalar.node import ONE, REAL, ZERO, Node, const, make, select, total
from caspar.ir.scalar.walk import postorder
from caspar.ir.stages import Loop, Rule, Source, Stage, reads, sources, stages
from caspar.model.axis import SHORT


def _gate(partial: Node, weight: Node) -> Node:
    """partial · weight. A weight of zero, or the derivative of a branch not taken, gives zero even against NaN."""
    if partial.op == "select" and ZERO in partial.args[1:]:
        return select(partial.args[0], *(x if x is ZERO else make("gate", x, weight) for x in partial.args[1:]))
    return make("gate", partial, weight)


def transposed(rule: Rule, entries: list[tuple[Node, Node]], recurs: bool) -> Rule:
    """What a rule sends back to one source. If that is its own stage, the recurrence runs backwards."""
    return Rule.of(rule.loops, entries, rule.apart, -rule.direction) if recurs else Rule.of(rule.loops, entries)


class Derivatives:
    """Derivatives by one source, `step`, which has `columns` entries."""

    def __init__(self, step: Source, columns: int) -> None:
        self.step, self.columns = step, columns
        self._active: dict[Source, bool] = {step: True}
        self._partials: dict[Node, dict[Node, Node]] = {}
        self._jacobians: dict[Source, Stage] = {}
        self._gradients: dict[Node, Stage] = {}

    def is_active(self, source: Source) -> bool:
        """Whether a source depends on the step, so that its derivative can be nonzero."""

        def inputs(x: Source) -> list[Source]:
            rules = x.rules if isinstance(x, Stage) and x.smooth and x not in self._active else []
            return sources(value for rule in rules for value in rule.values)

        for earlier in () if source in self._active else postorder([source], inputs):
            self._active.setdefault(earlier, any(self._active.get(x) for x in inputs(earlier)))
        return self._active[source]

    def partials(self, values: Sequence[Node]) -> list[dict[Node, Node]]:
        """For each value, its partial derivative by each active read."""
        values = collect(values)
        return derive.partials(values, [x for x in reads(values) if x.type >= REAL and self.is_active(x.value)])

    def entries(self, rule: Rule) -> Iterator[tuple[Node, Node, Node]]:
        """(index written, read, partial derivative) for each entry of a rule's own Jacobian."""
        for index, row in zip(rule.indices, self.partials(rule.values)):
            for read, partial in row.items():
                yield index, read, partial

    def partial(self, value: Node, column: Node, scalar: bool) -> Node:
        """The derivative of one scalar by one entry of the step. `scalar` says that the value is in no loop."""
        if value not in self._partials:
            (self._partials[value],) = self.partials([value])
        row = self._partials[value]
        # One reverse sweep gives every column, where choosing among the partials in each column would be quadratic.
        if scalar and (len(row) > SHORT or any(read.value is not self.step for read in row)):
            if value not in self._gradients:
                stage = Stage(const(1), [Rule.of((), [(const(0), value)])])
                self._gradients[value] = self.vjp(stage, lambda index: ONE)
            return self._gradients[value].read(column)
        return (
            total(
                select(read.args[0].eq(column), partial, 0.0)
                if read.value is self.step
                else _gate(partial, self.jacobian(read.value).read(read.args[0] * self.columns + column))
                for read, partial in row.items()
            )
            * ONE
        )

    def jacobian(self, target: Stage) -> Stage:
        """The dense Jacobian, row-major."""
        n, jacobians = self.columns, self._jacobians
        for stage in [] if target in jacobians else stages([target]):
            if stage in jacobians or not (self.is_active(stage) or stage is target):
                continue
            jacobian = jacobians[stage] = stage.derivative(stage.size * n)
            for rule in stage.rules:
                column, direct, chained = Loop.over(n), [], []
                for index, read, partial in self.entries(rule):
                    if read.value is self.step:
                        direct.append((index * n + read.args[0], partial))
                    else:
                        inner = jacobians[read.value].read(read.args[0] * n + column.index)
                        chained.append((index * n + column.index, _gate(partial, inner)))
                through = Rule.of((column, *rule.loops), chained, (column, *rule.apart), rule.direction)
                jacobian.add(Rule.of(rule.loops, direct, rule.apart), through)
        return jacobians[target]

    def jvp(self, target: Stage, direction: Callable[[Node], Node]) -> Stage:
        """J·v, where v[i] = direction(i)."""
        tangents = {x: x.derivative() for x in stages([target]) if self.is_active(x) or x is target}
        for stage, tangent in tangents.items():
            for rule in stage.rules:
                active = [read for read in reads(rule.values) if self.is_active(read.value)]
                seeds = {x: (direction if x.value is self.step else tangents[x.value].read)(x.args[0]) for x in active}
                values = derive.forward(collect(rule.values), seeds)
                tangent.add(Rule.of(rule.loops, zip(rule.indices, values), rule.apart, rule.direction))
        return tangents[target]

    def vjp(self, target: Stage, weight: Callable[[Node], Node], squared: bool = False) -> Stage:
        """Jᵀ·u, where u[i] = weight(i). `squared` squares every partial, which estimates the diagonal of JᵀJ."""
        active = [stage for stage in stages([target]) if self.is_active(stage)]
        adjoints: dict[Source, Stage] = {self.step: Stage(self.step.size)}
        adjoints |= {x: Stage(x.size) if squared else x.derivative(adjoint=True) for x in active}
        for stage in reversed(active):
            if stage is not target and not adjoints[stage].rules:
                continue
            weight_of = weight if stage is target else adjoints[stage].read
            if estimated := squared and stage.operation:
                weight_of = through_inverse(stage, adjoints[stage], adjoint=True).read
            for rule in reversed(stage.rules):
                sent: dict[Source, list[tuple[Node, Node]]] = {}
                for index, read, partial in self.entries(rule):
                    value = _gate(partial * partial if squared else partial, weight_of(index))
                    sent.setdefault(read.value, []).append((read.args[0], value))
                for source, entries in sent.items():
                    if not (estimated and source is stage):
                        adjoints[source].add(transposed(rule, entries, recurs=source is stage))
        return adjoints[self.step]
