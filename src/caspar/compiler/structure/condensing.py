"""Keep a network or a solve in each step of a trajectory inside its row.

Lifting such stages would make an unknown of each of their entries. They are *condensed* instead: they become `Private`
to the row, which then has a dense block of derivatives by its *inputs*, the few numbers that it reads from outside.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from caspar.compiler.structure.hoisting import hoist
from caspar.compiler.structure.locality import LocalStages, Use, local_stages
from caspar.ir.private import Condensed, Private, each_trip, loops_in, private_stages, trip_number, trips
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import ZERO, Node, const, make
from caspar.ir.stages import Loop, Rule, Source, Stage, reads, reread, sources

MOST_INPUTS = 1024
#: A single row has just one lane. So it may have only so many inputs and results, and so many terms in all directions.
SINGLE_WIDTH, SINGLE_WORK = 64, 20_000_000
#: It needs so many terms for each entry, and past so many entries more terms than one product would have.
SINGLE_DENSITY, TALL = 8, 512
#: What a group saves counts only so much unless its rows have inputs of their own.
SHARED_INPUTS = 0.7


def condense(targets: Sequence[Stage], unknown: Container[Source], whole: bool = False) -> None:
    """Change the targets, and the stages under them, to read `Condensed` stages wherever that pays.

    A rule keeps its terms that read more than the inputs. Another adds the results, unless it is to stay `whole`.
    """
    while groups := [group for local in local_stages(targets) if (group := _Group(local, unknown)).pays()]:
        taken: set[Stage | Rule] = set()
        for group in sorted(groups, key=_Group.rank):
            if taken.isdisjoint(members := set[Stage | Rule]([*group.local.strides, *group.local.loops])):
                taken.update(members)
                group.condense(targets, whole)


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


class _Group:
    def __init__(self, local: LocalStages, unknown: Container[Source]) -> None:
        self.local, self._unknown, self.rows = local, unknown, local.row.index.value or 1
        smooth = [stage for stage in local.strides if stage.smooth]
        #: The unknowns that lifting would add; and for one row, the entries that it would add to the Jacobian.
        self.entries = self.rows * sum(map(local.width, smooth))
        self._terms = sum(local.width(stage) * stage.operation.of.n for stage in local.strides if stage.operation)
        self.inputs: set[Node] = set()
        templates = [(rule, list(rule.values)) for stage in smooth for rule in stage.rules]
        templates += [(rule, self._split(rule, lambda read: False)[0]) for _, rule in local.readers]
        self._is_narrow = True
        for rule, values in templates:
            moving = [x for x in reads(values) if self._moves(x) and (x.value in unknown or x.value.smooth)]
            self._terms += len(moving) * trips(local.inner(rule))
            for read in (x for x in moving if x.value not in local.strides):
                self._is_narrow = self._is_narrow and self._is_short(rule, read) and len(self.inputs) <= MOST_INPUTS
                self.inputs.update(self._each(rule, read) if self._is_narrow else ())

    def pays(self) -> bool:
        """If a dense Hessian block is no larger than the Jacobian of the lifted stages would be."""
        if not self.entries or not self._is_narrow or len(self.inputs) ** 2 > 2 * self._terms:
            return False
        return any(self.local.loops.values()) or self._suits_one_lane()

    def rank(self) -> tuple[float, int]:
        """Of groups that overlap, the one that saves most goes first, or else the sparsest."""
        share = 1 if loops_in(self.inputs, [self.local.row]) else SHARED_INPUTS
        return -self.entries * share, self.rows * len(self.inputs) ** 2

    def condense(self, targets: Sequence[Stage], whole: bool) -> None:
        """Each stage that is lifted gets results of its own, as another of the readers may depend on it."""
        together: dict[Stage | None, list[Use]] = {}
        for use in self.local.readers:
            together.setdefault(None if use.stage in targets else use.stage, []).append(use)
        for readers in together.values():
            self._condense_for(readers, whole)

    def _suits_one_lane(self) -> bool:
        """Whether a single row is like a network: narrow at both ends and dense. A tall product is better lifted."""
        inputs, entries, terms = len(self.inputs), self.entries, self._terms
        results = sum(len(rule.values) * trips(loops_in(rule.indices, rule.loops)) for _, rule in self.local.readers)
        return (
            max(inputs, results) <= min(SINGLE_WIDTH, entries / 2)
            and SINGLE_DENSITY * entries <= terms <= SINGLE_WORK / max(inputs, 1)
            and (entries <= TALL or 2 * entries * inputs <= terms)
            and not any(rule.direction for rule in self.local.loops)
        )

    def _moves(self, x: Node) -> bool:
        return x.op == "read" and (x.value in self._unknown or isinstance(x.value, Stage))

    def _is_short(self, rule: Rule, read: Node) -> bool:
        return trips(loops_in([read], self.local.inner(rule))) <= MOST_INPUTS

    def _each(self, rule: Rule, read: Node) -> list[Node]:
        """All that a read reads in one row."""
        return [x for (x,) in each_trip(self.local.in_row(rule, [read]), loops_in([read], self.local.inner(rule)))]

    def _split(self, rule: Rule, is_input: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
        """Each value that reads local stages as the sum of the terms that do or that read only inputs, and the rest."""
        order, local = walk.nodes(rule.values), self.local.strides
        reading = walk.dependents(order, lambda x: x.op == "read" and x.value in local)
        foreign = walk.dependents(order, lambda x: self._moves(x) and x.value not in local and not is_input(x))
        moving, parts = walk.dependents(order, self._moves), dict[Node, tuple[Node, ...]]()
        for x in order:
            scales = x.op == "mul" or (x.op == "div" and x.args[0] in moving)
            if x in foreign and x.op in ("add", "sub", "neg"):
                parts[x] = tuple(make(x.op, *terms) for terms in zip(*(parts[arg] for arg in x.args)))
            elif x in foreign and scales and not moving.issuperset(x.args):
                parts[x] = tuple(make(x.op, *(parts[y][k] if y in moving else y for y in x.args)) for k in range(2))
            else:
                parts[x] = (x, ZERO) if x in reading or (x in moving and x not in foreign) else (ZERO, x)
        own, others = zip(*(parts[x] if x in reading else (ZERO, x) for x in rule.values))
        return list(own), list(others)

    def _private(self) -> Callable[[Rule, Sequence[Node]], list[Node]]:
        """Makes private copies of the stages. Returns what turns a rule's nodes into those that read the copies."""
        local, outer = self.local, (self.local.row,)
        copies = {
            x: Private(const(local.width(x)), [], x.combine, x.tiled, x.discrete, outer=outer) for x in local.strides
        }

        def localised(rule: Rule, roots: Sequence[Node]) -> list[Node]:
            def redirect(x: Node) -> Node:
                return copies[x.value].read(local.entry(x.value, rule, x.args[0])) if x.value in copies else x

            return local.in_row(rule, reread(roots, redirect))

        for stage, copy in copies.items():
            if stage.operand is not None:  # if that is not local, then it is still there for the caller to find
                operand = stage.operand.value
                copy.operation, copy.operand = stage.operation, copies.get(operand, operand).read(0)
            for rule in stage.rules:
                roots = localised(rule, [*(local.entry(stage, rule, index) for index in rule.indices), *rule.values])
                apart = tuple(loop for loop in rule.apart if loop not in local.loops[rule])
                copy.rules.append(replace(rule.with_roots(roots), loops=local.inner(rule), apart=apart))
        return localised

    def _condense_for(self, readers: Sequence[Use], whole: bool) -> None:
        """Each place that a reader writes in one row gets one of the results."""
        local, row, localised = self.local, self.local.row, self._private()
        parts = [self._parts(rule) for _, rule in readers]
        width = sum(len(moved.values) * trips(placing) for _, moved, placing in parts)
        results, condensed, first = Private(const(width), outer=(row,)), Condensed(row.count * width, tiled=True), 0
        for (stage, rule), (kept, moved, placing) in zip(readers, parts):
            slots = tuple(trip_number(placing) * len(moved.values) + first + k for k in range(len(moved.values)))
            results.add(Rule(local.inner(rule), slots, tuple(localised(rule, moved.values))))
            first += len(slots) * trips(placing)
            if whole and placing == local.inner(rule):
                values = [*kept.values, *(condensed.read(local.number(rule) * width + slot) for slot in slots)]
                new = [Rule.of(rule.loops, zip(kept.indices + moved.indices, values), rule.apart)]
            else:
                rows = [row] if set(local.loops[rule]) <= set(rule.apart) else []
                entries = zip(local.in_row(rule, moved.indices), (condensed.read(row.index * width + k) for k in slots))
                new = [kept, Rule.of((row, *placing), entries, [*rows, *(x for x in placing if x in rule.apart)])]
            at, stage.tiled = stage.rules.index(rule), False
            stage.rules = [*stage.rules[:at], *(x for x in new if x.values), *stage.rules[at + 1 :]]
        hoist([results], differentiable=True)
        loops = row, slot = row, Loop.over(width)
        condensed.add(Rule(loops, (row.index * width + slot.index,), (results.read(slot.index),), loops))

    def _parts(self, rule: Rule) -> tuple[Rule, Rule, tuple[Loop, ...]]:
        """What stays in a reader, what moves into the row, and the loops that place its entries within the row."""
        own, others = self._split(rule, lambda x: self._is_short(rule, x) and self.inputs >= set(self._each(rule, x)))
        kept = Rule.of(rule.loops, zip(rule.indices, others), rule.apart)
        return kept, Rule.of(rule.loops, zip(rule.indices, own)), loops_in(rule.indices, self.local.inner(rule))
