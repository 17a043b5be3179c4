"""A dense block on the diagonal of a sparse matrix. It is read where it lies, and needs no table of its entries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from caspar.ir.program.language import Buffer, Local, across, current, lane_sum, serial, teams, when
from caspar.ir.scalar.node import F64, Node

#: What an entry adds to each of some sums, given its row, its column and its value.
Terms = Callable[[Node, Node, Node], Sequence[Node]]
#: Given a row, adds the row's terms to some totals.
RowSums = Callable[[Node, Sequence[Local]], None]


class Block(NamedTuple):
    """It is symmetric, and has `size` rows from `start` on. `entry` counts within it, and is quickest along a row."""

    start: Node
    size: Node
    entry: Callable[[Node, Node], Node]

    def has(self, i: Node) -> Node:
        return (i >= self.start) & (i < self.start + self.size)

    def row_sums(self, count: int, terms: Terms) -> RowSums:
        """Stages a pass over the block for `count` sums in each row. They are for a later loop to add."""
        sums, whole = Buffer("sums", F64, count * self.size), self.size // current().lanes

        with teams(self.size, self.size * self.size // 4) as (i, lane):
            totals = [Local(F64) for _ in range(count)]

            def add(k: Node) -> None:
                for total, term in zip(totals, terms(self.start + i, self.start + k, self.entry(i, k)), strict=True):
                    total.set(total + term)

            with serial(0, whole) as trip:  # these need no mask
                add(trip * current().lanes + lane)
            with across(lane, whole * current().lanes, self.size) as k:
                add(k)
            for which, total in enumerate(totals):
                sums[count * i + which] = lane_sum(total)

        def add_to(i: Node, totals: Sequence[Local]) -> None:
            with when(self.has(i)):
                for k, total in enumerate(totals):
                    total.set(total + sums[count * (i - self.start) + k])

        return add_to
