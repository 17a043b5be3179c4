"""Gaussian elimination as rules that read their own stage, for each of some `lanes` of matrices.

The loops are boxes, so a row outside the triangle that it should work on adds zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from caspar.ir.scalar.node import INT, ONE, Node, Scalar, cast, make, minimum, select
from caspar.ir.stages import Loop, Rule, Stage

#: Where one lane's entry (i, j) is in a stage.
Place: TypeAlias = Callable[[Scalar, Scalar], Node]


def eliminate(stage: Stage, lanes: tuple[Loop, ...], at: Place, n: int, turning: float | None = None) -> Rule:
    """Step k takes row k and column k, which are final by then, out of the rest.

    With `turning`, a pivot below it counts as 1 less, and any other as 1 more.
    """
    loops = tuple(Loop.over(n) for _ in range(3))
    k, i, j = (loop.index for loop in loops)
    pivot = stage.read(at(k, k))
    pivot = pivot if turning is None else pivot + select(pivot < turning, -1.0, 1.0)
    update = select((k < i) & (k < j), -_factor(stage.read(at(i, k)), pivot) * stage.read(at(k, j)), 0.0)
    return Rule((*lanes, *loops), (at(i, j),), (update,), lanes, direction=1)


def substitute(stage: Stage, lanes: tuple[Loop, ...], at: Place, loops: tuple[Loop, ...], factor: Node) -> Rule:
    """Step k takes `factor`, which is L[i, k], times row k out of each later row i."""
    k, i, j = (loop.index for loop in loops)
    return Rule((*lanes, *loops), (at(i, j),), (select(k < i, -factor * stage.read(at(k, j)), 0.0),), lanes, 1)


#: Rows under the matrix in a search: the pivot of each step, whether each was one, and how many beat it. The same for
#: columns follow, and then the columns' sizes.
NOTES = 7
ROWS, COLUMNS, SIZES = 0, 3, 6
ORDER, USED, BEATEN = range(3)


def search(stage: Stage, lanes: tuple[Loop, ...], at: Place, n: int, complete: bool) -> Rule:
    """Pivoting, with all left in place. A step has three phases: rank the rows, take one, eliminate.

    If it is `complete`, three come before those: add up each free column, rank the columns, take one.
    """
    phases = 6 if complete else 3
    loops = (Loop.over(phases * n), Loop.over(n), Loop.over(n))
    time, i, j = (loop.index for loop in loops)
    k, phase = time // phases, time % phases - (phases - 3)
    entries: dict[Node, Node] = {}

    def note(kind: int, index: Node) -> Node:
        return stage.read(at(n + kind, index))

    def choose(side: int, sizes: list[Node], ranking: int) -> Node:
        """The greatest that is free, given the sizes of i and j. NaN would neither beat nor be beaten."""
        own, other = (select(x.eq(x), x, 0.0) for x in sizes)
        beats = note(side + USED, j).eq(0) & ((own < other) | (own.eq(other) & (j < i)))
        beaten, clears = note(side + BEATEN, i), phase.eq(2) & j.eq(0)
        wins = phase.eq(ranking + 1) & j.eq(0) & note(side + USED, i).eq(0) & beaten.eq(0)
        entries[at(n + side + BEATEN, i)] = select(phase.eq(ranking) & beats, ONE, select(clears, -beaten, 0.0))
        entries[at(n + side + ORDER, k)] = select(wins, i * ONE, 0.0)
        entries[at(n + side + USED, i)] = select(wins, ONE, 0.0)
        return minimum(cast(note(side + ORDER, k), INT), n - 1)

    free, column, later = note(ROWS + USED, i).eq(0), k, k < j
    if complete:
        column, later = choose(COLUMNS, [note(SIZES, i), note(SIZES, j)], -2), note(COLUMNS + USED, j).eq(0)
        adds, clears = phase.eq(-3) & free, phase.eq(2) & i.eq(0)
        entries[at(n + SIZES, j)] = select(adds, abs(stage.read(at(i, j))), select(clears, -note(SIZES, j), 0.0))
    row = choose(ROWS, [abs(stage.read(at(x, column))) for x in (i, j)], 0)
    update = -_factor(stage.read(at(i, column)), stage.read(at(row, column))) * stage.read(at(row, j))
    entries[at(i, j)] = select(phase.eq(2) & free & later, update, 0.0)
    return Rule((*lanes, *loops), tuple(entries), tuple(entries.values()), lanes, direction=1)


def _factor(entry: Node, pivot: Node) -> Node:
    """A pivot of zero spoils no others. Regrouped as a·b/p, (a/p)·b could overflow."""
    return make("opaque", entry / select(pivot.eq(0), 1.0, pivot))
