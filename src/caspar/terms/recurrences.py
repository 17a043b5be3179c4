"""Gaussian elimination as rules that read their own stage, for each of some `lanes` of matrices.

The loops are boxes, so a row outside the triangle that it should work on adds zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from caspar.graph.node import INT, ONE, Node, Scalar, cast, make, minimum, select
from caspar.terms.stage import Loop, Rule, Stage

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


#: Rows under the matrix in `search`: the pivot of each step, whether each row was one, and how many rows beat it.
NOTES = 3
ORDER, USED, BEATEN = range(NOTES)


def search(stage: Stage, lanes: tuple[Loop, ...], at: Place, n: int) -> Rule:
    """Partial pivoting, with the rows left in place. A step has three phases: rank the rows, take one, eliminate."""
    loops = (Loop.over(3 * n), Loop.over(n), Loop.over(n))
    time, i, j = (loop.index for loop in loops)
    k, phase = time // 3, time % 3

    def free(row: Node) -> Node:
        return stage.read(at(n + USED, row)).eq(0)

    def size(row: Node) -> Node:
        x = abs(stage.read(at(row, k)))
        return select(x.eq(x), x, 0.0)  # NaN would neither beat nor be beaten

    beats = free(j) & ((size(i) < size(j)) | (size(i).eq(size(j)) & (j < i)))
    beaten = stage.read(at(n + BEATEN, i))
    wins = phase.eq(1) & j.eq(0) & free(i) & beaten.eq(0)
    pivot = minimum(cast(stage.read(at(n + ORDER, k)), INT), n - 1)
    update = -_factor(stage.read(at(i, k)), stage.read(at(pivot, k))) * stage.read(at(pivot, j))
    entries = {
        at(n + BEATEN, i): select(phase.eq(0) & beats, ONE, select(phase.eq(2) & j.eq(0), -beaten, 0.0)),
        at(n + ORDER, k): select(wins, i * ONE, 0.0),
        at(n + USED, i): select(wins, ONE, 0.0),
        at(i, j): select(phase.eq(2) & free(i) & (k < j), update, 0.0),
    }
    return Rule((*lanes, *loops), tuple(entries), tuple(entries.values()), lanes, direction=1)


def _factor(entry: Node, pivot: Node) -> Node:
    """A pivot of zero spoils no others. Regrouped as a·b/p, (a/p)·b could overflow."""
    return make("opaque", entry / select(pivot.eq(0), 1.0, pivot))
