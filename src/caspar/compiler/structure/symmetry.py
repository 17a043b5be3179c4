"""The shift along a horizon, as a symmetry of the graph of rows and columns: a successor for each but the last stage's.

One guess, that a column is followed by another, decides the rest. Rows in which the two have the same place must follow
each other, and then so must all the columns of those rows. A wrong guess soon contradicts itself.

It assumes only that later stages are stored later, so that the shift keeps the order of a row's columns.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

#: Guesses begin at these shares of the unknowns of one kind, which hit no round number of stages; for so many kinds.
SEEDS, MOST_KINDS = (0.41, 0.17, 0.62), 6
#: Each is tried with so many of its nearest columns, or until so many of them fit.
NEAREST, FITTING = 400, 8


@dataclass
class Symmetry:
    """A column that is its own successor belongs to all stages."""

    columns: dict[int, int] = field(default_factory=dict)
    rows: dict[int, int] = field(default_factory=dict)
    #: The columns and the rows that follow some other.
    later_columns: set[int] = field(default_factory=set)
    later_rows: set[int] = field(default_factory=set)

    def chain(self, column: int) -> Iterator[int]:
        while (following := self.columns.get(column, column)) != column:
            yield (column := following)

    def is_first(self, column: int) -> bool:
        return self.columns.get(column, column) != column and column not in self.later_columns

    def has(self, column: int) -> bool:
        return column in self.columns or column in self.later_columns

    def link(self, column: int, following: int) -> None:
        self.columns[column] = following
        if following != column:
            self.later_columns.add(following)


class SymmetrySearch:
    def __init__(
        self, rows: Sequence[tuple[int, ...]], kinds: Sequence[Hashable], columns: int, unknowns: Sequence[Hashable]
    ) -> None:
        """`unknowns` has the kind of each of the first columns. Only rows or columns of one kind follow each other."""
        self.rows, self._kinds, self._unknowns = rows, kinds, unknowns
        #: The rows of each column, in an order that a shift keeps.
        self.readers: list[list[int]] = [[] for _ in range(columns)]
        #: The same, by the kind and the length of the row, and the column's place in it.
        self._roles: list[dict[Hashable, list[int]]] = [{} for _ in range(columns)]
        for i in sorted(range(len(rows)), key=rows.__getitem__):
            for place, j in enumerate(rows[i]):
                self.readers[j].append(i)
                self._roles[j].setdefault((kinds[i], len(rows[i]), place), []).append(i)

    def run(self, initial: Sequence[int]) -> Symmetry:
        """`initial` are the columns that are given values. Where space has a symmetry too, time begins at those.

        Parts that share no row, such as the axes of a point mass, are found one after another.
        """
        whole, length = Symmetry(), 0
        while found := [x for x in self._symmetries(whole) if self._is_like(x, whole, length)]:
            found = [x for x in found if 2 * len(x.rows) > max(len(other.rows) for other in found)]
            best = max(found, key=lambda x: (3 * sum(map(x.is_first, initial)) > len(initial), len(x.rows)))
            length = length or self._length(best)
            for j, following in best.columns.items():
                whole.link(j, following)
            whole.rows |= best.rows
            whole.later_rows |= best.later_rows
        return whole

    def _length(self, found: Symmetry) -> int:
        return max((len([*found.chain(j)]) for j in range(len(self._unknowns)) if found.is_first(j)), default=0)

    def _is_like(self, found: Symmetry, whole: Symmetry, length: int) -> bool:
        agrees = all(whole.columns.get(j, following) == following for j, following in found.columns.items())
        return not length or (agrees and abs(self._length(found) - length) <= 2)

    def _symmetries(self, whole: Symmetry) -> list[Symmetry]:
        left: dict[Hashable, list[int]] = {}
        for j, kind in enumerate(self._unknowns):
            if self.readers[j] and not whole.has(j):
                left.setdefault(kind, []).append(j)
        found: list[Symmetry] = []
        for own in sorted(left.values(), key=len, reverse=True)[:MOST_KINDS]:
            for seed in dict.fromkeys(own[int(share * len(own))] for share in SEEDS):
                known, fitting = {j for x in found for j in x.chain(seed)}, 0
                for j in islice(self._nearest(seed), NEAREST):
                    if j not in known and (new := self._follow(seed, j)) and self._joins(new, seed, j):
                        found.append(new)
                        known.update(new.chain(seed))
                    if (fitting := fitting + (j in known)) == FITTING:
                        break
        return found

    def _nearest(self, seed: int) -> Iterator[int]:
        """The later unknowns of its kind, by Dijkstra's method. The way through a long row or column is long."""
        heap, seen, seen_rows = [(0, False, seed)], {seed}, set[int]()
        while heap:
            distance, is_row, k = heapq.heappop(heap)
            if not is_row and seed < k < len(self._unknowns) and self._unknowns[k] == self._unknowns[seed]:
                yield k
            near, marks, lists = (
                (self.rows[k], seen, self.readers) if is_row else (self.readers[k], seen_rows, self.rows)
            )
            for other in near:
                if other not in marks:
                    marks.add(other)
                    heapq.heappush(heap, (distance + len(lists[other]), not is_row, other))

    def _follow(self, first: int, second: int) -> Symmetry | None:
        """All that follows from one guess. At the ends of the horizon a few rows may not fit, and are left out."""
        found, pending, misfits = Symmetry(), deque([first]), 0
        found.link(first, second)
        while pending:
            roles = self._roles[found.columns[column := pending.popleft()]]
            for role, own in self._roles[column].items():
                for i, following in zip(own, roles[role]) if len(roles.get(role, ())) == len(own) else ():
                    if found.rows.get(i) == following:
                        continue
                    pairs = [x for x in zip(self.rows[i], self.rows[following]) if found.columns.get(x[0]) != x[1]]
                    if (
                        i in found.rows
                        or following in found.later_rows
                        or not all(self._fits(found, *x) for x in pairs)
                    ):
                        if (misfits := misfits + 1) > 2 + len(found.rows) // 4:
                            return None
                        continue
                    found.rows[i] = following
                    found.later_rows.add(following)
                    for j, k in pairs:
                        found.link(j, k)
                    pending += [j for j, k in pairs if j != k]
        return found

    def _fits(self, found: Symmetry, j: int, k: int) -> bool:
        count = len(self._unknowns)
        alike = min(j, k) >= count or (j <= k < count and self._unknowns[j] == self._unknowns[k])
        return alike and j not in found.columns and (j == k or k not in found.later_columns)

    def _joins(self, found: Symmetry, first: int, second: int) -> bool:
        """Whether the stages are a chain. Terms that share nothing but global unknowns are alike too, and are none."""
        pending, seen, seen_rows = deque([first]), {first}, set[int]()
        while pending and second not in seen:
            for i in self.readers[pending.popleft()]:
                if i not in seen_rows and (i in found.rows or i in found.later_rows):
                    seen_rows.add(i)
                    pending += (new := [j for j in self.rows[i] if j not in seen and found.columns.get(j) != j])
                    seen.update(new)
        return second in seen
