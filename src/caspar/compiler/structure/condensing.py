"""Find the stages that stay within a row, such as a network or a solve in each step of a trajectory.

Lifting them would make an unknown of each of their entries. They are *condensed* instead: they become `Private` to the
row, which then has a dense block of derivatives by the few numbers that it reads from outside.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from caspar.compiler.structure.hoisting import hoist
from caspar.ir.factorisations import Job
from caspar.ir.private import Private, each_trip, loops_in, private_stages, trips
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import bounds, flatten, linear, unflatten
from caspar.ir.scalar.node import ZERO, Node, const, make
from caspar.ir.stages import Loop, Rule, Source, Stage, reads, reread, sources, stages

#: Which of a rule's loops may number the rows: the leading ones, the second if each row is a column, or none.
ROW_LOOPS = slice(0, 3), slice(0, 2), slice(0, 1), slice(1, 2), slice(0, 0)
#: A row may read so many numbers from outside.
MOST_INPUTS = 1024
#: A single row has just one lane. So it may have only so many inputs and results, and so many terms in all directions.
#: And it needs so many terms for each entry, and past so many entries more terms than one product would have.
SINGLE_WIDTH, SINGLE_WORK, SINGLE_DENSITY, TALL = 64, 20_000_000, 8, 512

Loops = tuple[Loop, ...]


class Condensed(Stage):
    """The results of all rows, one row after another. Its one rule copies them from a private stage."""


def copied_by(rule: Rule) -> Condensed | None:
    """The results that a rule adds to its stage. Such a rule does nothing else."""
    return next((x.value for x in rule.values[:1] if x.op == "read" and isinstance(x.value, Condensed)), None)


def inputs_of(condensed: Condensed, unknown: Container[Source]) -> list[Node]:
    """The reads of unknowns and of other stages in one row."""
    found: dict[Node, None] = {}
    for rule in (rule for stage in private_stages(sources(condensed.roots)) for rule in stage.rules):
        for read in reads(rule.values):
            if read.value in unknown or type(read.value) is Stage:
                found |= {x: None for (x,) in each_trip([read], loops_in([read], rule.loops))}
    return list(found)


def condense(targets: Sequence[Stage], unknown: Container[Source], whole: bool = False) -> None:
    """Change the targets, and the stages under them, to read `Condensed` stages wherever that pays.

    A rule's terms that need no private stage stay with it. The results are added by another, unless it is kept `whole`.
    """
    while True:
        groups = [group for part in ROW_LOOPS for group in _Search(targets, part).groups(unknown)]
        costs = {group: cost for group in groups if (cost := group.hessian_size()) < math.inf}
        if not costs:
            return
        taken: set[Stage | Rule] = set()  # of groups that overlap, the one that saves most unknowns
        for group in sorted(costs, key=lambda group: (-group.entries(), costs[group])):
            if taken.isdisjoint(members := set[Stage | Rule]([*group.strides, *group.loops])):
                taken.update(members)
                group.condense(targets, whole)


def _counts(loops: Sequence[Loop]) -> list[int | Node]:
    return [loop.count if loop.index.value is None else loop.index.value for loop in loops]


def _number(loops: Loops) -> Node:
    """The number of the row."""
    return flatten([loop.index for loop in loops], _counts(loops))


def _entry(stage: Stage, index: Node, rows: Loops, stride: int) -> Node | None:
    """Which of the row's own entries the index is, if it is one. The stage has the shape (any, rows, stride)."""
    rest, layer = index - stride * _number(rows), math.prod(_counts(rows)) * stride
    if stride <= 0 or loops_in([rest], rows):
        return None
    if not isinstance(layer, int):
        return rest if stage.size is layer and bounds(rest)[0] >= 0 and bounds(rest)[1] < stride else None
    if not layer or not isinstance(stage.size.value, int) or stage.size.value % layer:
        return None
    outer, inner = (const(0), rest) if stage.size.value == layer else (rest // layer, rest % layer)
    return outer * stride + inner if bounds(inner)[0] >= 0 and bounds(inner)[1] < stride else None


def _stride(stage: Stage, index: Node, rows: Loops) -> int:
    if not rows:
        return stage.size.value if isinstance(stage.size.value, int) else 0
    return linear(index)[0].get(rows[-1].index, 0)


class _Use(NamedTuple):
    stage: Stage
    rule: Rule


@dataclass(eq=False)
class _Group:
    """Stages that are local to the same rows, with the strides of their rows; and the other rules that read them."""

    unknown: Container[Source]
    strides: dict[Stage, int]
    readers: list[_Use]
    #: For all of their rules, the loops over the rows.
    loops: dict[Rule, Loops]

    def entries(self) -> float:
        """How many unknowns lifting would add."""
        return sum(x.size.value if isinstance(x.size.value, int) else self.strides[x] for x in self.strides if x.smooth)

    def hessian_size(self) -> float:
        """That of the dense blocks; or infinity if it is more than the Jacobian of the lifted rows would have."""
        row, inputs, lifted = self._row(), set[tuple[Source, Node]](), 0
        smooth = {rule for stage in self.strides if stage.smooth for rule in stage.rules}
        lifted += sum(self.strides[x] * x.operation.of.n for x in self.strides if x.operation)  # as elimination
        for rule in [rule for rule in self.loops if rule in smooth] + [use.rule for use in self.readers]:
            values = rule.values if rule in smooth else _split(rule.values, self.strides, self.unknown)[0]
            moving = [
                x for x in reads(values) if x.value in self.unknown or (isinstance(x.value, Stage) and x.value.smooth)
            ]
            lifted += len(moving) * trips(self._inner(rule))
            for read in (x for x in moving if x.value not in self.strides):
                (index,) = self._at(row, rule, read.args)
                if trips(loops := loops_in([index], self._inner(rule))) > MOST_INPUTS:
                    return math.inf
                inputs.update((read.value, at) for (at,) in each_trip([index], loops))
        size = len(inputs) ** 2 / 2
        if not any(self.loops.values()) and not self._suits_one_lane(len(inputs), lifted):
            return math.inf
        return size * (row.index.value or 1) if smooth and len(inputs) <= MOST_INPUTS and size <= lifted else math.inf

    def _suits_one_lane(self, inputs: int, terms: int) -> bool:
        """Whether a single row is like a network: narrow at both ends and dense. A tall product is better lifted."""
        entries = self.entries()
        results = sum(len(rule.values) * trips(loops_in(rule.indices, rule.loops)) for _, rule in self.readers)
        return (
            max(inputs, results) <= min(SINGLE_WIDTH, entries / 2)
            and SINGLE_DENSITY * entries <= terms <= SINGLE_WORK / max(inputs, 1)
            and (entries <= TALL or 2 * entries * inputs <= terms)
            and not any(rule.direction for rule in self.loops)
        )

    def condense(self, targets: Sequence[Stage], whole: bool) -> None:
        """Each stage that is lifted gets results of its own, as another of the readers may depend on it."""
        together: dict[Stage | None, list[_Use]] = {}
        for use in self.readers:
            together.setdefault(None if use.stage in targets else use.stage, []).append(use)
        for readers in together.values():
            self._condense_for(readers, whole)

    def _row(self) -> Loop:
        count = math.prod(_counts(next(iter(self.loops.values()))))
        return Loop.over(count)

    def _inner(self, rule: Rule) -> Loops:
        return tuple(loop for loop in rule.loops if loop not in self.loops[rule])

    def _at(self, row: Loop, rule: Rule, roots: Sequence[Node]) -> list[Node]:
        loops = self.loops[rule]
        return walk.substitute(roots, dict(zip((x.index for x in loops), unflatten(row.index, _counts(loops)))))

    def _condense_for(self, readers: Sequence[_Use], whole: bool) -> None:
        row, private = self._row(), dict[Stage, Private]()
        for stage, stride in self.strides.items():
            width = stride if row.index.value is None else stage.size.value // row.index.value
            private[stage] = Private(const(width), [], stage.combine, stage.tiled, stage.discrete, outer=(row,))

        def entry(stage: Stage, rule: Rule, index: Node) -> Node:
            own = _entry(stage, index, self.loops[rule], self.strides[stage])
            return index - self.strides[stage] * _number(self.loops[rule]) if own is None else own

        def localised(rule: Rule, roots: Sequence[Node]) -> list[Node]:
            def redirect(x: Node) -> Node:
                return private[x.value].read(entry(x.value, rule, x.args[0])) if x.value in private else x

            return self._at(row, rule, reread(roots, redirect))

        for stage, copy in private.items():
            if stage.operand is not None:  # if that is not local, then it is still there for `Functions` to find
                copy.operation, copy.operand = (
                    stage.operation,
                    private.get(source := stage.operand.value, source).read(0),
                )
            for rule in stage.rules:
                roots = localised(rule, [*(entry(stage, rule, index) for index in rule.indices), *rule.values])
                apart = tuple(loop for loop in rule.apart if loop not in self.loops[rule])
                copy.rules.append(replace(rule.with_roots(roots), loops=self._inner(rule), apart=apart))

        # Each place that a reader writes in one row gets one of the results.
        parts = []
        for _, rule in readers:
            own, others = _split(rule.values, self.strides, self.unknown)
            kept = Rule.of(rule.loops, zip(rule.indices, others), rule.apart)
            parts.append((kept, Rule.of(rule.loops, zip(rule.indices, own)), loops_in(rule.indices, self._inner(rule))))
        width = sum(len(own.values) * trips(placing) for _, own, placing in parts)
        results, condensed, first = Private(const(width), outer=(row,)), Condensed(row.count * width, tiled=True), 0
        for (stage, rule), (kept, moved, placing) in zip(readers, parts):
            start = flatten([loop.index for loop in placing], _counts(placing)) * len(moved.values) + first
            slots = tuple(start + k for k in range(len(moved.values)))
            results.rules.append(Rule(self._inner(rule), slots, tuple(localised(rule, moved.values))))
            first += len(slots) * trips(placing)
            if whole and placing == self._inner(rule):
                added = [condensed.read(_number(self.loops[rule]) * width + slot) for slot in slots]
                joined = Rule.of(rule.loops, zip(kept.indices + moved.indices, (*kept.values, *added)), rule.apart)
                stage.rules, stage.tiled = [joined if x is rule else x for x in stage.rules], False
                continue
            apart = (row,) * all(x in rule.apart for x in self.loops[rule]) + tuple(
                x for x in placing if x in rule.apart
            )
            values = [condensed.read(row.index * width + slot) for slot in slots]
            copy_rule = Rule.of((row, *placing), zip(self._at(row, rule, moved.indices), values), apart)
            stage.rules, stage.tiled = [x for x in stage.rules if x is not rule], False
            stage.add(kept, copy_rule)
        hoist([results], differentiable=True)
        loops = row, slot = row, Loop.over(width)
        condensed.add(Rule(loops, (row.index * width + slot.index,), (results.read(slot.index),), loops))


class _Search:
    """From the targets down: a stage is local if all who read or write it keep to their own row's entries."""

    def __init__(self, targets: Sequence[Stage], part: slice) -> None:
        order = [stage for stage in stages(targets) if not isinstance(stage, Condensed)]
        self._uses: dict[Source, list[_Use]] = {}
        self._loops: dict[Rule, Loops] = {}
        self._strides: dict[Stage, int] = {}
        #: The stages that have each one as their operand, and the number of rows of each local stage.
        self._operations, self._row_counts = dict[Source, list[Stage]](), dict[Stage, Any]()
        for stage in reversed(order):
            if stage not in targets and not isinstance(stage, Private):
                self._try(stage)
            if stage.operand is not None:
                self._operations.setdefault(stage.operand.value, []).append(stage)
            for rule in stage.rules:
                may_read = stage.smooth and not rule.direction and not isinstance(stage, Private)
                if stage not in self._strides and may_read and len(rule.loops) >= part.stop:
                    self._loops |= {rule: rule.loops[part]} if _has_fixed_body(rule, rule.loops[part]) else {}
                for source in sources(rule.roots):
                    if source is not stage:
                        self._uses.setdefault(source, []).append(_Use(stage, rule))

    def _try(self, stage: Stage) -> None:
        uses, operations = self._uses.setdefault(stage, []), self._operations.get(stage, [])
        job = stage.operation and (stage.operation.of.lower or stage.operation.job)
        if job not in (None, Job.FACTORISE, Job.SOLVE) or any(x not in self._strides for x in operations):
            return
        if stage.operation and job is Job.FACTORISE:
            counts = {self._row_counts[x] for x in operations}
            if len(counts) == 1 and not stage.operation.of.count % (count := counts.pop()):
                self._strides[stage], self._row_counts[stage] = stage.size.value // count, count
            return
        if not uses or any(use.rule not in self._loops for use in uses) or any(map(copied_by, stage.rules)):
            return
        rule, rows = uses[0].rule, self._loops[uses[0].rule]
        stride = next(_stride(stage, x.args[0], rows) for x in reads(rule.roots) if x.value is stage)
        if not all(self._reads_own_row(stage, use.rule, _counts(rows), stride) for use in uses):
            return
        found = {x: own for x in stage.rules if (own := _writing_loops(stage, x, rows, stride)) is not None}
        count = math.prod(_counts(rows))
        if (stage.operation or operations) and not (isinstance(count, int) and stage.size.value == count * stride):
            return
        if len(found) == len(stage.rules) and all(self._row_counts[x] == count for x in operations):
            self._loops |= found
            self._strides[stage], self._row_counts[stage] = stride, count

    def _reads_own_row(self, stage: Stage, rule: Rule, counts: list[int | Node], stride: int) -> bool:
        rows, everything = self._loops[rule], reads(rule.roots)
        places = [*rule.indices, *(x.args[0] for x in everything if x.value is not stage)]
        own = (_entry(stage, x.args[0], rows, stride) for x in everything if x.value is stage)
        return _counts(rows) == counts and None not in own and stage not in sources(places)

    def groups(self, unknown: Container[Source]) -> Iterator[_Group]:
        """Local stages belong together if one rule has them both."""

        def neighbours(stage: Stage) -> list[Stage]:
            rules = [*stage.rules, *(use.rule for use in self._uses[stage])]
            near = [*(use.stage for use in self._uses[stage]), *sources(x for rule in rules for x in rule.roots)]
            near += [*sources(stage.roots), *self._operations.get(stage, [])]
            return [x for x in near if isinstance(x, Stage) and x in self._strides]

        left = dict(self._strides)
        while left:
            members = walk.postorder([next(iter(left))], neighbours)
            uses = dict.fromkeys(use for stage in members for use in self._uses[stage])
            readers = [use for use in uses if use.stage not in self._strides]
            rules = [*(rule for stage in members for rule in stage.rules), *(use.rule for use in readers)]
            yield _Group(
                unknown, {x: left.pop(x) for x in members}, readers, {rule: self._loops[rule] for rule in rules}
            )


def _has_fixed_body(rule: Rule, rows: Loops) -> bool:
    """Whether the other loops have fixed counts; and of several loops over rows, these too."""
    return all(loop.index.value or (rows == (loop,) and loop.index.value is None) for loop in rule.loops)


def _writing_loops(stage: Stage, rule: Rule, like: Loops, stride: int) -> Loops | None:
    """The rule's own loops over rows `like` those, or None if it does not keep to the row."""
    atoms = linear(rule.indices[0])[0] if rule.indices else {}
    wanted = [(count, linear(stride * _number(like))[0].get(x.index)) for count, x in zip(_counts(like), like)]
    known = {(count, atoms.get(x.index)): x for count, x in reversed(list(zip(_counts(rule.loops), rule.loops)))}
    rows = tuple(known[key] for key in wanted if key in known)
    if len(rows) < len(like) or not _has_fixed_body(rule, rows):
        return None
    places = [*rule.indices, *(x.args[0] for x in reads(rule.roots) if x.value is stage)]
    recurs = rule.direction and not stage.operation
    if recurs:  # rows that are apart keep to themselves, even with an index that pivoting has chosen
        leads = not isinstance(stage.size.value, int) or stage.size.value == trips(rows) * stride
        places = list(rule.indices) if leads else places
    keeps = all(_entry(stage, index, rows, stride) is not None for index in places)
    return rows if keeps and (not recurs or set(rows) <= set(rule.apart)) else None


def _split(
    values: Sequence[Node], local: Container[Source], unknown: Container[Source]
) -> tuple[list[Node], list[Node]]:
    """Each value as the sum of the terms that read local stages, and of the others."""
    order = walk.nodes(values)
    reading = walk.dependents(order, lambda x: x.op == "read" and x.value in local)
    moving = walk.dependents(order, lambda x: x.op == "read" and (x.value in unknown or isinstance(x.value, Stage)))
    parts: dict[Node, tuple[Node, ...]] = {}
    for x in order:
        if x in reading and x.op in ("add", "sub", "neg"):
            own, others = (make(x.op, *terms) for terms in zip(*(parts[arg] for arg in x.args)))
            parts[x] = (x, ZERO) if others is ZERO else (own, others)
        elif (
            x in reading
            and (x.op == "mul" or (x.op == "div" and x.args[0] in moving))
            and not moving.issuperset(x.args)
        ):
            own, others = (make(x.op, *(parts[arg][k] if arg in moving else arg for arg in x.args)) for k in range(2))
            parts[x] = own, others
        else:
            parts[x] = (x, ZERO) if x in reading else (ZERO, x)
    return [parts[x][0] for x in values], [parts[x][1] for x in values]
