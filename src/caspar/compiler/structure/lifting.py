"""An objective and constraints as rows that each depend on few unknowns, whatever stages the model has.

A stage that is only added into a row (a long sum, a balance of flows) sends its rules there directly. Those that stay
within a row are condensed: see `condensing`. Any other is *lifted*: its entries become further unknowns, with rows
`Σ rules - entry = 0`. So a long sum inside a nonlinear function has a sparse Hessian, where eliminating the sum would
give a dense one. A quadratic form x·(P x) is not lifted either: its Hessian is P, which shows whether it is convex.
One that is large and dense is left to `dense_quadratic`, and terms that factorise a large matrix to `factorised_terms`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from caspar.compiler.codegen.point import Point
from caspar.compiler.codegen.rows import one_to_one
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.condensing import condense, copied_by
from caspar.compiler.structure.degree import degree
from caspar.compiler.structure.dense_quadratic import DenseQuadratic
from caspar.compiler.structure.factorised_terms import FactorisedTerms, take_factorised
from caspar.ir.private import Condensed, Private
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.node import ZERO, Node, const, is_number, select, total
from caspar.ir.stages import (
    Loop,
    Rule,
    Source,
    Stage,
    at_zero,
    is_single,
    reads,
    reread,
    rewrite,
    runtime_size,
    sources,
    stages,
)
from caspar.model.constraints import Formulation
from caspar.model.expr import Expr
from caspar.model.factorisations import Factorised

#: An unrolled quadratic form may have so many terms, as each entry of the product then chooses among them.
MOST_FACTORS = 32


def lowered_for_lifting(problem: Formulation) -> LoweredProblem:
    return LoweredProblem(problem, entrywise=not Factorised.of(problem.rows, problem.variables).has_dense_derivatives)


class Functions:
    """The stages of the constraints and of the objective, and those under them that are `lifted`."""

    def __init__(
        self, model: LoweredProblem, objective: Expr, gaps: Sequence[Expr], dense: DenseQuadratic | None = None
    ) -> None:
        """The rules that `dense` takes are in none of these stages, and nor are the `factorised` ones."""
        self.model = model
        with model.lowering.solving_in_rows():
            self._lower(objective, gaps, dense)
        if any(stage.operation and not isinstance(stage, Private) for stage in stages([self.objective, self.gaps])):
            self._lower(objective, gaps, dense and dense.afresh())  # what is lifted needs a formula for each entry

    def _lower(self, objective: Expr, gaps: Sequence[Expr], dense: DenseQuadratic | None) -> None:
        model, self.dense, self.gaps = self.model, dense, self.model.stage(gaps)
        self.objective = Stage(runtime_size(1), [Rule.of((), [(const(0), model.scalar(objective))])])
        self._factorised = take_factorised(self.gaps), take_factorised(self.objective)
        while any(self._absorb(target) for target in (self.objective, self.gaps)):
            pass
        #: Whether this is a quadratic programme: linear rows and a cost of degree two at most, on flat space.
        self.is_quadratic, self.has_kinks = self._is_quadratic(), self._has_kinks()
        if not self.is_quadratic:
            self.objective, self.gaps = rewrite([self.objective, self.gaps], lambda read: read)  # others share stages
            condense([self.objective, self.gaps], model.unknown)
            for stage in self.lifted:
                if dense and is_single(stage.size):  # as under the root of a volatility
                    dense.take_from(stage)
        self.dense = dense if dense and dense.home else None

    @property
    def lifted(self) -> list[Stage]:
        below = [stage for stage in stages([self.objective, self.gaps]) if stage not in (self.objective, self.gaps)]
        return [stage for stage in below if stage.smooth and not isinstance(stage, Private | Condensed)]

    @property
    def condensed(self) -> list[Condensed]:
        return [stage for stage in stages([self.objective, self.gaps]) if isinstance(stage, Condensed)]

    def _is_quadratic(self) -> bool:
        rows = [x for stage in (self.gaps, *self.lifted) for rule in stage.rules for x in rule.values]
        cost = [x for rule in self.objective.rules for x in rule.values]
        flat = all(symbol.manifold is None for symbol in self.model.variables)
        flat &= not (self.dense and self.dense.home) or self.dense.home.stage is self.objective
        flat &= not any(self._factorised)
        return flat and degree(cost, self.model.unknown) <= 2 and degree(rows, self.model.unknown) <= 1

    def _has_kinks(self) -> bool:
        values = [x for stage in (self.objective, self.gaps, *self.lifted) for rule in stage.rules for x in rule.values]
        moves = self.model.mover(values)
        return any(x.op in ("abs", "root", "hypot", "maximum", "minimum") and moves(x) for x in walk.nodes(values))

    def factorised(self, cost_row: Node) -> list[Rule]:
        gaps, costs = self._factorised
        return [*gaps, *(replace(rule, indices=(cost_row,)) for rule in costs)]

    def values(self, empty: Node) -> Stage:
        """A row for each constraint, some empty ones, and the objective."""
        last = self.gaps.size + empty
        costs = [replace(rule, indices=(last,) * len(rule.indices)) for rule in self.objective.rules]
        return Stage(last + 1, _fused([*self.gaps.rules, *costs]))

    def _absorb(self, target: Stage) -> bool:
        """Move in the rules of the stages that one rule alone reads, entry for entry and times a constant."""
        if self.dense:
            self.dense.take_from(target)
        order = stages([self.objective, self.gaps])
        readers = Counter(source for stage in order for rule in stage.rules for source in sources(rule.roots))
        rules, before = [], len(target.rules)
        for rule in target.rules:
            summed = [x for x in reads(rule.values) if isinstance(x.value, Stage) and readers[x.value] == 1]
            uses: dict[Stage, list[tuple[Node, Node, Node]]] = {}
            for index, row in zip(rule.indices, derive.partials(rule.values, summed) if summed else []):
                for read, slope in row.items():
                    uses.setdefault(read.value, []).append((read, index - read.args[0], slope))
            for stage, found in uses.items():
                if self._is_plain_copy(stage, rule, found):
                    _, shift, slope = found[0]
                    rule = rule.with_roots(walk.substitute(rule.roots, {read: ZERO for read, _, _ in found}))
                    rules += [
                        Rule.of(own.loops, [(i + shift, slope * x) for i, x in zip(own.indices, own.values)], own.apart)
                        for own in stage.rules
                    ]
                elif self._is_quadratic_form(stage, rule, found):
                    rules += [self._times_other_factor(own, rule, found) for own in stage.rules]
                    rule = rule.with_roots(walk.substitute(rule.roots, {read: ZERO for read, _, _ in found}))
            rules.append(rule)
        target.rules, target.tiled = rules, target.tiled and len(rules) == before
        return len(rules) > before

    def _is_plain_copy(self, stage: Stage, rule: Rule, uses: list[tuple[Node, Node, Node]]) -> bool:
        _, shift, slope = uses[0]
        own = [read for read, _, _ in uses]
        counts = [loop.index.value for loop in rule.loops]
        return (
            stage.combine == "add"
            and not any(inner.direction for inner in stage.rules)
            and all(other is shift and factor is slope for _, other, factor in uses)
            and not self.model.mover([slope])(slope)
            and {loop.index for loop in rule.loops}.isdisjoint(walk.nodes([shift, slope]))
            and None not in counts
            and math.prod(counts) * len(set(own)) == math.prod(counts) * len(own) == stage.size.value
            and (not rule.loops or one_to_one([read.args[0] for read in own], rule.loops))
            and self._is_linear(rule, own)
        )

    def _is_quadratic_form(self, stage: Stage, rule: Rule, uses: list[tuple[Node, Node, Node]]) -> bool:
        """Whether one sum has the entries of a linear stage, each times a factor that is linear too."""
        positions, factors = [read.args[0] for read, _, _ in uses], [slope for _, _, slope in uses]
        if rule.loops:
            covers = positions == [loop.index for loop in rule.loops] and positions[0].value == stage.size.value
        else:
            covers = len(uses) <= MOST_FACTORS and all(position.op == "const" for position in positions)
        return (
            covers
            and stage.smooth
            and [index.op for index in rule.indices] == ["const"]
            and not any(own.direction for own in stage.rules)
            and stage not in sources(factors)
            and degree(rule.values, self.model.unknown) <= 2
            and degree([x for own in stage.rules for x in own.values], self.model.unknown) <= 1
            and isinstance(stage.size.value, int)
            and stage.size.value > 1
        )

    @staticmethod
    def _times_other_factor(own: Rule, rule: Rule, uses: list[tuple[Node, Node, Node]]) -> Rule:
        def factor(i: Node) -> Node:
            if rule.loops:
                return walk.substitute([uses[0][2]], {rule.loops[0].index: i})[0]
            return total(select(i.eq(read.args[0]), slope, 0.0) for read, _, slope in uses)

        return Rule.of(own.loops, [(rule.indices[0], factor(i) * x) for i, x in zip(own.indices, own.values)])

    @staticmethod
    def _is_linear(rule: Rule, own: list[Node]) -> bool:
        """A constant slope is not enough: `floor` has none, and may also read the stage."""
        stage = own[0].value
        users = walk.dependents(walk.nodes(rule.roots), lambda x: x.op == "read" and x.value is stage)
        return all(x in own or x.op in ("add", "sub", "neg", "mul", "div", "opaque") for x in users)


def _fused(rules: Sequence[Rule]) -> list[Rule]:
    """Each plain sum joins a rule over as many rows, if there is one: a kernel fewer, and intermediates are shared."""

    def counts(rule: Rule) -> list[Any]:
        return [loop.count if loop.index.value is None else loop.index.value for loop in rule.loops]

    def is_sum(rule: Rule) -> bool:
        return {loop.index for loop in rule.loops}.isdisjoint(walk.nodes(rule.indices))

    copies, rules = [rule for rule in rules if copied_by(rule)], [rule for rule in rules if not copied_by(rule)]
    fused = [rule for rule in rules if not is_sum(rule)]
    for rule in filter(is_sum, rules):
        hosts = (k for k, host in enumerate(fused) if len(host.apart) == len(host.loops) or is_sum(host))
        k = next((k for k in hosts if counts(fused[k]) == counts(rule)), None)
        if k is None:
            fused.append(rule)
        else:
            host = fused[k]
            values = walk.substitute(rule.values, {a.index: b.index for a, b in zip(rule.loops, host.loops)})
            fused[k] = Rule.of(host.loops, zip((*host.indices, *rule.indices), (*host.values, *values)), host.apart)
    return fused + copies


class Rows:
    """The rules of all rows, ready to be differentiated by `point.offset`.

    Columns are the step's entries, then the lifted ones, which are read from `entries`. Rows are the constraints,
    then those of the lifted stages, then the objective. The stages of a large retraction are lifted too.
    """

    def __init__(self, functions: Functions, point: Point) -> None:
        nudged = point.nudged()
        retracting = [stage for stage in stages(nudged.values()) if point.derivatives.is_active(stage)]
        #: `lifted` and `values` are what a trial point evaluates.
        self.lifted = [*functions.lifted, *rewrite(retracting, at_zero)]
        *self.starts, self.lifted_count = accumulate((stage.size for stage in self.lifted), initial=const(0))
        self.values = functions.values(self.lifted_count)
        values, *lifted = [*point.perturbed([self.values, *functions.lifted], nudged), *retracting]
        gaps = functions.gaps
        factorised = functions.factorised(gaps.size + self.lifted_count)
        self.factorised = FactorisedTerms(factorised, point) if factorised else None
        self.values.add(*factorised)
        self.entries, start_of = Source(self.lifted_count), dict(zip(lifted, self.starts))

        def entry(position: Node) -> Node:
            return self.entries.read(position) + point.offset.read(point.n + position)

        def lift(read: Node) -> Node:
            return entry(start_of[read.value] + read.args[0]) if read.value in start_of else read

        for stage in stages([values, *lifted]):
            stage.rules = [rule.with_roots(reread(rule.roots, lift)) for rule in stage.rules]
        first_rows = {values: const(0)} | {stage: gaps.size + start for stage, start in start_of.items()}
        by_results: dict[Condensed | None, list[Rule]] = {None: []}
        for stage, first in first_rows.items():
            for rule in stage.rules:
                placed = replace(rule, indices=tuple(first + index for index in rule.indices))
                by_results.setdefault(copied_by(rule), []).append(placed)
        self.rules = by_results[None]
        #: The rules that copy from each condensed stage are kept apart.
        self.condensed = {results: rules for results, rules in by_results.items() if results}
        if not is_number(self.lifted_count, 0):
            loop = Loop.over(self.lifted_count)
            self.rules.append(Rule((loop,), (gaps.size + loop.index,), (-entry(loop.index),)))
