"""Which stages stay within a row: all who read or write them keep to their own row's entries."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from caspar.ir.factorisations import Job
from caspar.ir.implicit import Solved
from caspar.ir.private import Condensed, Private, loops_in, trips
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import bounds, flatten, linear, unflatten
from caspar.ir.scalar.node import Node, const
from caspar.ir.stages import Loop, Rule, Source, Stage, reads, sources, stages

#: Which of a rule's loops may number the rows: the leading ones, a later one if each row is a column, or none.
ROW_LOOPS = slice(0, 3), slice(0, 2), slice(0, 1), slice(1, 2), slice(2, 3), slice(0, 0)

Loops = tuple[Loop, ...]


class Use(NamedTuple):
    stage: Stage
    rule: Rule


@dataclass(eq=False)
class LocalStages:
    """Stages that are local to the same rows, with the strides of their rows; and the other rules that read them."""

    strides: dict[Stage, int]
    readers: list[Use]
    #: For all of their rules, the loops over the rows; and one loop that stands for those.
    loops: dict[Rule, Loops]
    row: Loop

    def inner(self, rule: Rule) -> Loops:
        return tuple(loop for loop in rule.loops if loop not in self.loops[rule])

    def number(self, rule: Rule) -> Node:
        """That of the row, in a rule's own loops."""
        return _number(self.loops[rule])

    def in_row(self, rule: Rule, roots: Sequence[Node]) -> list[Node]:
        """A rule's nodes, with `row` in place of its own loops over the rows."""
        loops = self.loops[rule]
        return walk.substitute(roots, dict(zip((x.index for x in loops), unflatten(self.row.index, _counts(loops)))))

    def width(self, stage: Stage) -> int:
        """The entries of one row."""
        rows = self.row.index.value
        return self.strides[stage] if rows is None else stage.size.value // rows

    def entry(self, stage: Stage, rule: Rule, index: Node) -> Node:
        """Which of those an index is."""
        own = _entry(stage, index, self.loops[rule], self.strides[stage])
        return index - self.strides[stage] * self.number(rule) if own is None else own


def local_stages(targets: Sequence[Stage]) -> list[LocalStages]:
    """For each choice of the rows. So one stage may be in several."""
    return [group for part in ROW_LOOPS for group in _Search(targets, part).groups()]


class _Search:
    """From the targets down. `part` says which loops number the rows in a rule whose own stage is not local."""

    def __init__(self, targets: Sequence[Stage], part: slice) -> None:
        order = [stage for stage in stages(targets) if not isinstance(stage, Condensed)]
        self._uses: dict[Source, list[Use]] = {}
        self._loops: dict[Rule, Loops] = {}
        self._strides: dict[Stage, int] = {}
        #: The stages that have each one as their operand, and the number of rows of each local stage.
        self._operations, self._row_counts = dict[Source, list[Stage]](), dict[Stage, Any]()
        for stage in reversed(order):
            if stage not in targets and not isinstance(stage, Private | Solved):
                self._try(stage)
            if stage.operand is not None:
                self._operations.setdefault(stage.operand.value, []).append(stage)
            for rule in stage.rules:
                adds = stage.smooth and not (rule.direction or isinstance(stage, Private) or _reads_condensed(rule))
                has_rows = len(rule.loops) >= part.stop and _has_fixed_body(rule, rule.loops[part])
                if stage not in self._strides and adds and has_rows:
                    self._loops[rule] = rule.loops[part]
                for source in sources(rule.roots):
                    if source is not stage:
                        self._uses.setdefault(source, []).append(Use(stage, rule))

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
        if not uses or any(use.rule not in self._loops for use in uses) or any(map(_reads_condensed, stage.rules)):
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

    def groups(self) -> Iterator[LocalStages]:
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
            row = Loop.over(self._row_counts[members[0]])
            yield LocalStages({x: left.pop(x) for x in members}, readers, {x: self._loops[x] for x in rules}, row)


def _reads_condensed(rule: Rule) -> bool:
    """Condensed rows do not nest."""
    return any(isinstance(source, Condensed) for source in sources(rule.values))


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
