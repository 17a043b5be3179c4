"""One pass over a large matrix for all the stages that read it, as X·w and Xᵀ·f(X·w) do in a regression's gradient.

Memory bounds such products. So a CPU takes a few rows at a time through all of them, while those lie in its cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from caspar.compiler.codegen.rows import are_equal, dependence, one_to_one
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import linear
from caspar.ir.scalar.node import REAL, Node, const, minimum
from caspar.ir.stages import Loop, Rule, Source, Stage, reads, reread, rewrite, sources, stages, upstream
from caspar.linalg.dense import estimate

#: A matrix needs so many rows, columns and entries. A smaller one stays in the cache anyway.
LEAST_ROWS, LEAST_COLUMNS, LEAST_ENTRIES = 256, 33, 1 << 17
#: With more values for each entry of the matrix than this, arithmetic bounds the product, and BLAS is quicker.
MOST_VALUES = 16
#: Sums over so many rows are worth a rule together.
MANY_ROWS = 4096
#: Threads share slices of at least so many rows.
SLICE, MOST_SLICES = 128, 64


class Member(NamedTuple):
    """A rule in a pass. It writes what belongs to its row, or else it `collects` a sum over the rows."""

    row: Loop
    column: Loop | None
    collects: bool


@dataclass(eq=False)
class Pass(Stage):
    """It holds the stages that have entries for each row; and each slice's part of the sums over the rows.

    The rules have their `members`. One that collects has the index of its first slice's sums.
    """

    members: list[Member] = field(default_factory=list)


def large_matrix(rule: Rule) -> tuple[Node, Loop, Loop] | None:
    """The read of one by rows, with the loops over its rows and its columns."""
    for read in reads(rule.values) if len(rule.loops) == 2 and not rule.direction else ():
        strides = linear(read.args[0])[0]
        for row, column in (rule.loops, rule.loops[::-1]):
            m, n = estimate(row.count), column.index.value or 0
            large = n >= LEAST_COLUMNS and m >= LEAST_ROWS and m * n >= LEAST_ENTRIES
            if large and strides.get(column.index) == 1 and row.index in walk.nodes(read.args):
                return read, row, column
    return None


def large_matrices(targets: Sequence[Stage]) -> list[tuple[Source, Loop, Loop]]:
    """Each time that one is read. There are none among factorisations, or the private stages of rows."""
    order = stages(targets)
    found = [(x[0].value, *x[1:]) for stage in order for rule in stage.rules if (x := large_matrix(rule))]
    return [] if any(stage.operation or type(stage) is not Stage for stage in order) else found


def row_width(indices: Sequence[Node], row: Loop) -> int:
    """The k for which all indices are k·row + c, with 0 ≤ c < k; or else 0."""
    forms = [linear(index) for index in indices]
    k = forms[0][0].get(row.index, 0) if forms else 0
    return k if all(atoms == {row.index: k} and 0 <= offset < k for atoms, offset in forms) else 0


def in_passes(targets: Sequence[Stage]) -> list[Stage]:
    """Finished stages with the same values, in which products with one matrix share a pass wherever they can."""
    found = large_matrices(targets := _with_shared_sums(targets))
    for source, uses in Counter(source for source, _, _ in found).items():
        if uses > 1:
            rows = next(row.count for own, row, _ in found if own is source)
            targets = _Plan(rewrite(targets, lambda read: read), rows).targets() or targets
    return list(targets)


def _with_shared_sums(targets: Sequence[Stage]) -> Sequence[Stage]:
    """Sums over the same many rows as one rule, as those of a cost and its gradient by few unknowns are."""

    def groups(order: list[Stage]) -> list[list[tuple[Stage, Rule]]]:
        found: dict[Loop, list[tuple[Stage, Rule]]] = {}
        for stage in (x for x in order if type(x) is Stage and x.smooth and not x.operation):
            for rule in (x for x in stage.rules if len(x.loops) == 1 and not x.direction):
                if estimate(rule.loops[0].count) >= MANY_ROWS and all(x.op == "const" for x in rule.indices):
                    found.setdefault(rule.loops[0], []).append((stage, rule))
        return [group for group in found.values() if len(group) > 1]

    if not groups(stages(targets)) or any(type(stage) is not Stage for stage in stages(targets)):
        return targets
    targets = rewrite(targets, lambda read: read)
    for group in groups(stages(targets)):
        needed = set(upstream(sources(x for _, rule in group for x in rule.values)))
        group = [(stage, rule) for stage, rule in group if stage not in needed]
        values = [x for _, rule in group for x in rule.values]
        if len(group) > 1:
            places = [*map(const, range(len(values)))]
            sums = Stage(const(len(values)), [Rule(group[0][1].loops, tuple(places), tuple(values))])
            for stage, rule in group:
                own = tuple(sums.read(places.pop(0)) for _ in rule.values)
                stage.rules[stage.rules.index(rule)] = Rule((), rule.indices, own)
    return targets


class _Plan:
    """Stages come before the pass, are inside it, or come after it. Those that come after may have it collect sums."""

    def __init__(self, targets: list[Stage], rows: Node) -> None:
        self._targets, self._rows = targets, rows
        #: With the number of entries for each row.
        self._inside: dict[Source, int] = {}
        self._after: set[Source] = set()
        self._members: dict[Rule, Member] = {}
        for stage in stages(targets):
            self._place(stage)

    def _place(self, stage: Stage) -> None:
        plain = type(stage) is Stage and stage.combine == "add"
        members = {rule: member for rule in stage.rules if plain and (member := self._member(rule))}
        widths = {0 if x.collects else row_width(rule.indices, x.row) for rule, x in members.items()}
        read = sources(root for rule in stage.rules for root in rule.roots)
        follows = any(x in self._inside or x in self._after for x in read)
        whole = (
            len(members) == len(stage.rules) and len(widths) == 1 and are_equal(stage.size, max(widths) * self._rows)
        )
        if whole and (follows or any(x.column for x in members.values())):
            self._inside[stage] = max(widths)
            self._members |= members
            return
        collected = {rule: x for rule, x in members.items() if x.collects and (follows or x.column)}
        self._members |= collected
        if follows or collected:
            self._after.add(stage)

    def _member(self, rule: Rule) -> Member | None:
        matrix = large_matrix(rule)
        if rule.direction or not rule.values or not (len(rule.loops) == 1 or matrix):
            return None
        row, column = matrix[1:] if matrix else (rule.loops[0], None)
        if not are_equal(row.count, self._rows) or (column and len(rule.values) > MOST_VALUES):
            return None
        for read in reads(rule.roots):
            own = self._inside.get(read.value)
            if read.value in self._after or (own and own != row_width(read.args, row)):
                return None
        if row_width(rule.indices, row):
            return Member(row, column, False)
        by_column = column and one_to_one(rule.indices, [column]) and row.index not in walk.nodes(rule.indices)
        return Member(row, column, True) if by_column or all(x.op == "const" for x in rule.indices) else None

    def targets(self) -> list[Stage] | None:
        """None, if no two products can share the pass."""
        if sum(bool(x.column) for x in self._members.values()) < 2:
            return None
        whole, starts, m = Pass(const(0), tiled=True), dict[Source, Node](), self._rows
        for stage, width in self._inside.items():
            starts[stage], whole.size = whole.size, whole.size + width * m

        def place(stage: Source, index: Node) -> Node:
            """Like entries of neighbouring rows lie side by side."""
            return starts[stage] + index % self._inside[stage] * m + index // self._inside[stage]

        def redirect(read: Node) -> Node:
            return whole.read(place(read.value, read.args[0])) if read.value in starts else read

        for stage in stages(self._targets):
            for k, written in enumerate(stage.rules):
                rule = stage.rules[k] = written.with_roots(reread(written.roots, redirect))
                if not (member := self._members.get(written)):
                    continue
                if member.collects:
                    n = member.column.count if member.column else const(1)
                    indices, part = [whole.size + c * n for c in range(len(rule.values))], Loop.over(slices(m))
                    first = part.index * (len(indices) * n) + (member.column.index if member.column else 0)
                    loops = (part, member.column) if member.column else (part,)
                    stage.rules[k] = Rule(loops, rule.indices, tuple(whole.read(first + x) for x in indices))
                    stage.tiled, whole.size = False, whole.size + part.count * (len(indices) * n)
                else:
                    indices = [place(stage, index) for index in rule.indices]
                whole.rules.append(Rule(rule.loops, tuple(indices), _packed(rule, member)))
                whole.members.append(member)
        entry = {x: Loop.over(x.size) for x in self._targets if x in starts}
        copies = {x: Rule((i,), (i.index,), (redirect(x.read(i.index)),), (i,)) for x, i in entry.items()}
        return [replace(x, rules=[copies[x]], tiled=True) if x in copies else x for x in self._targets]


def _packed(rule: Rule, member: Member) -> tuple[Node, ...]:
    """The rule's values, with a stage of its own for what depends on the column alone, unless it lies in order."""
    if not (column := member.column):
        return rule.values
    loops_of = dependence(rule.values, rule.loops)
    own = walk.frontier(rule.values, lambda x: x.type >= REAL and loops_of[x] == {column})
    own = [x for x in own if x.op != "read" or linear(x.args[0])[0] != {column.index: 1}]
    places = tuple(column.index + k * column.count for k in range(len(own)))
    packed = Stage(len(own) * column.count, [Rule((column,), places, tuple(own), (column,))], tiled=True)
    return tuple(walk.substitute(rule.values, dict(zip(own, map(packed.read, places)))))


def slices(rows: Node) -> Node:
    return minimum((rows + SLICE - 1) // SLICE, MOST_SLICES)
