"""A pass over a large matrix as one parallel loop: block by block of rows, and in each block rule by rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from caspar.compiler.codegen.passes import Member, Pass, large_matrix, slices
from caspar.compiler.codegen.rows import Rows, dependence
from caspar.ir.program.language import Buffer, Local, across, current, lane_sum, serial, teams, tentatively, when
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F64, ONE, REAL, Node, Scalar, finite, minimum, total
from caspar.ir.scalar.terms import products
from caspar.ir.stages import Loop, Rule
from caspar.linalg.dense import estimate

#: A block of rows has about so many entries; and one loop over the columns takes so many rows together.
BLOCK, TOGETHER = 4096, 4
At = Callable[[Sequence[Node], Rows], list[Node]]


class PassKernel:
    """A team for each slice of the rows. `at` gives a template's values at a row."""

    def __init__(self, stage: Pass, out: Buffer, at: At) -> None:
        self._out, self._at, self._rules = out, at, list(zip(stage.rules, stage.members))
        self._matrices = {rule: matrix[0] for rule in stage.rules if (matrix := large_matrix(rule))}
        self._columns = [x.column for x in stage.members if x.column]

    def run(self) -> None:
        m, lanes, out = self._rules[0][1].row.count, current().lanes, self._out
        self._block = block = lanes * max(BLOCK // (lanes * max(estimate(x.count) for x in self._columns)), 1)
        with teams(slices(m), m * total(x.count for x in self._columns) // (2 * TOGETHER)) as (part, lane):
            self._part, self._lane = part, lane
            first, last = m * part // slices(m), m * (part + 1) // slices(m)
            sums = {rule: [Local(F64) for _ in rule.values] for rule, x in self._rules if x.collects and not x.column}
            self._clear(first, last)
            with serial(0, (last - first + block - 1) // block) as number:
                top = first + number * block
                bottom = minimum(top + block, last)
                for rule, member in self._rules:
                    if member.column:
                        (self._column_sums if member.collects else self._row_sums)(rule, member, top, bottom)
                    else:
                        self._by_rows(rule, member, top, bottom, sums.get(rule))
            for rule, member in self._rules:
                if member.collects and member.column:
                    self._repair(rule, member, first, last)
                for k, x in enumerate(sums.get(rule, ())):
                    out[self._places(rule, member, 0)[k]] = lane_sum(x)

    def _places(self, rule: Rule, member: Member, j: Scalar) -> list[Node]:
        """Of this slice's sums."""
        n = member.column.count if member.column else 1
        return [index + self._part * (len(rule.indices) * n) + j for index in rule.indices]

    def _clear(self, first: Node, last: Node) -> None:
        with across(self._lane, first, last) as i:
            own = (self._at(rule.indices, {x.row.index: i}) for rule, x in self._rules if not x.collects)
            for index in dict.fromkeys(index for indices in own for index in indices):
                self._out[index] = 0.0
        for rule, member in self._rules:
            if member.collects and member.column:
                with across(self._lane, 0, member.column.count) as j:
                    for place in self._places(rule, member, j):
                        self._out[place] = 0.0

    def _by_rows(self, rule: Rule, member: Member, top: Node, bottom: Node, sums: list[Local] | None) -> None:
        with across(self._lane, top, bottom) as i:
            computed = self._at(rule.roots, {member.row.index: i})
            for k, (index, value) in enumerate(zip(computed, computed[len(rule.indices) :])):
                if sums:
                    sums[k].set(sums[k] + value)
                else:
                    self._out[index] += value

    def _each_column(self, column: Loop) -> Iterator[Node]:
        """Stages its body twice: for whole registers, which need no mask, and for the rest."""
        lanes = current().lanes
        with serial(0, column.count // lanes) as trip:
            yield trip * lanes + self._lane
        with when((j := column.count // lanes * lanes + self._lane) < column.count):
            yield j

    def _each_group(self, top: Node, bottom: Node, size: int) -> Iterator[list[Node]]:
        """Stages its body twice: for so many rows together, and for each that is left."""
        with serial(0, (bottom - top) // size) as trip:
            yield [top + trip * size + k for k in range(size)]
        if size > 1:
            with serial(bottom - (bottom - top) % size, bottom) as i:
                yield [i]

    def _at_rows(
        self, values: Sequence[Node], rule: Rule, member: Member, rows: list[Node]
    ) -> Callable[[Node], list[Node]]:
        """The values of each row at a column. What depends on the row alone is loaded here, once.

        The products take turns to prefetch the rows of the next block, so that memory is never idle.
        """
        assert member.column
        loops_of, i, j = dependence(values, rule.loops), member.row.index, member.column.index
        fixed = walk.frontier(values, lambda x: x.type >= REAL and member.column not in loops_of[x])
        known = [dict(zip(fixed, self._at(fixed, {i: row}))) | {i: row} for row in rows]
        flat = [x for own in known for x in walk.substitute(values, own)]
        matrix = self._matrices[rule]
        ahead = rows[list(self._matrices).index(rule) :: len(self._matrices)]

        def at_column(column: Node) -> list[Node]:
            for row in ahead:
                with tentatively():
                    (load,) = self._at([matrix], {i: row + self._block, j: column - self._lane})
                load.value.prefetch(load.args[0])
            return self._at(flat, {j: column})

        return at_column

    def _row_sums(self, rule: Rule, member: Member, top: Node, bottom: Node) -> None:
        assert member.column
        registers = 2.5 * current().lanes
        for rows in self._each_group(top, bottom, min(TOGETHER, int(registers // len(rule.values)) or 1)):
            values = self._at_rows(rule.values, rule, member, rows)
            sums = [Local(F64) for _ in rows for _ in rule.values]
            for j in self._each_column(member.column):
                for x, value in zip(sums, values(j)):
                    x.set(x + value)
            places = [index for i in rows for index in self._at(rule.indices, {member.row.index: i})]
            for place, x in zip(places, sums):
                self._out[place] += lane_sum(x)

    def _column_sums(self, rule: Rule, member: Member, top: Node, bottom: Node) -> None:
        """Without the guards that make 0·∞ zero."""
        assert member.column
        plain = [total(math.prod(x.factors, start=x.sign * ONE) for x in products(value)) for value in rule.values]
        for rows in self._each_group(top, bottom, TOGETHER):
            values = self._at_rows(plain, rule, member, rows)
            for j in self._each_column(member.column):
                added = values(j)
                for k, place in enumerate(self._places(rule, member, j)):
                    self._out[place] += total(added[k :: len(plain)])

    def _repair(self, rule: Rule, member: Member, first: Node, last: Node) -> None:
        """Sums that are not finite are added up again, as they were written."""
        assert member.column
        if not any(x.guarded for value in rule.values for x in products(value)):
            return
        with across(self._lane, 0, member.column.count) as j:
            places = self._places(rule, member, j)
            with when(~finite(total(self._out[place] for place in places))):
                sums = [Local(F64) for _ in places]
                with serial(first, last) as i:
                    for x, value in zip(sums, self._at(rule.values, {member.row.index: i, member.column.index: j})):
                        x.set(x + value)
                for place, x in zip(places, sums):
                    self._out[place] = x
