"""The rows of a rule: how many there are, where they write, and a parallel loop over them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from caspar.ir.program.language import Buffer, across, current, lanes, team_count, teams, when
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import flatten, linear, product, unflatten
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Loop, Rule, is_single, row_count
from caspar.linalg.dense import estimate

Rows = dict[Node, Node]
#: A loop this short wastes lanes if it is the one that they share.
FEW = 24
#: On a CPU, from so many lines of a matrix on, a team takes a whole one.
MANY_LINES = 64


def count(loops: Iterable[Loop]) -> int:
    """Of the rows, as far as it is known while staging."""
    return math.prod(estimate(loop.count) for loop in loops)


def fixed_count(loops: Iterable[Loop]) -> Node:
    """A constant wherever it can be, so that indices simplify and a small product is compiled for its sizes."""
    return product(loop.count if loop.index.value is None else loop.index.value for loop in loops)


def position(loops: Sequence[Loop]) -> Node:
    """The number of a row."""
    return flatten([loop.index for loop in loops], [fixed_count([loop]) for loop in loops])


def rows_at(loops: Sequence[Loop], number: Node) -> Rows:
    return dict(zip((loop.index for loop in loops), unflatten(number, [loop.count for loop in loops])))


def dependence(roots: Iterable[Node], loops: Sequence[Loop]) -> dict[Node, frozenset[Loop]]:
    """The loops on which each node under the roots depends."""
    found = {loop.index: frozenset([loop]) for loop in loops}
    for x in walk.nodes(roots):
        found.setdefault(x, frozenset().union(*map(found.__getitem__, x.args)))
    return found


def by_stride(loops: Iterable[Loop], index: Node) -> list[Loop]:
    """From the loop that moves an index most to that which moves it least."""
    strides, _ = linear(index)
    return sorted(loops, key=lambda loop: -abs(strides.get(loop.index, math.inf)))


def fill(buffer: Buffer, size: Node, value: float) -> None:
    if is_single(size):
        buffer[0] = value
    else:
        with lanes(size) as i:
            buffer[i] = value


def each_row(loops: Sequence[Loop], body: Callable[[Rows], None]) -> None:
    """A lane for each row. The last loop runs along the lanes, so that neighbours load neighbours."""
    if not loops:
        return body({})
    *outer, last = loops
    if not outer or (last.index.value or FEW + 1) <= FEW:
        with lanes(row_count(loops)) as i:
            return body(rows_at(loops, i))
    if current().cheap_calls and count(outer) >= MANY_LINES:  # this saves a division for each register
        with teams(row_count(outer), row_count(loops)) as (team, lane), across(lane, 0, last.count) as i:
            return body(rows_at(outer, team) | {last.index: i})
    across_last = team_count(last.count)
    with teams(row_count(outer) * across_last, row_count(loops)) as (team, lane):
        i = team % across_last * current().lanes + lane
        with when(i < last.count):
            body(rows_at(outer, team // across_last) | {last.index: i})


def placing_loops(rule: Rule) -> list[Loop]:
    """Those that say where a row adds. It is summed over the others."""
    used = set(walk.nodes(rule.indices))
    return [loop for loop in rule.loops if loop.index in used]


def one_to_one(indices: Sequence[Node], loops: Sequence[Loop]) -> bool:
    """Whether different rows surely write different entries: the loops are digits of one mixed-radix number, and so is
    the place of an index among the others."""
    forms = [linear(index) for index in indices]
    if not forms or any(atoms != forms[0][0] for atoms, _ in forms):
        return False
    atoms, counters = forms[0][0], {loop.index for loop in loops}
    if not counters <= set(atoms) or not counters.isdisjoint(walk.nodes(set(atoms) - counters)):
        return False
    least = min(offset for _, offset in forms)
    offsets = [offset - least for _, offset in forms]
    digits = [(abs(atoms[x]), math.inf if x.value is None else x.value - 1) for x in counters]
    digits += [(step, max(offsets) // step)] if (step := math.gcd(*offsets)) else []
    span: float = 1
    for stride, greatest in sorted(digits):
        if stride < span:
            return False
        span += stride * greatest
    return True


def covers(indices: Sequence[Node], loops: Sequence[Loop], size: Node) -> bool:
    """Whether the rows write each of so many entries once."""
    return one_to_one(indices, loops) and are_equal(row_count(loops) * len(set(indices)), size)


def are_equal(a: Node, b: Node) -> bool:
    """Whether two polynomials of sizes are one. Each size that is open stands for a number far above all before it."""
    values, open_sizes = dict[Node, int](), dict[object, int]()
    for x in walk.nodes([a, b]):
        if x.op in ("add", "mul"):
            values[x] = (sum if x.op == "add" else math.prod)(values[arg] for arg in x.args)
        elif x.op in ("const", "size") and isinstance(x.value, int):
            values[x] = x.value
        else:
            name = x if x.op != "size" or x.value is None else x.value
            values[x] = open_sizes.setdefault(name, 3 ** (100 + 17 * len(open_sizes)) + 1)
    return values[a] == values[b]
