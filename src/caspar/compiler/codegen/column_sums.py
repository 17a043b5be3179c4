"""Sums down the columns of a matrix, as in Aᵀu, that read it in the order in which it lies.

Slices of its rows are added up apart: on a CPU by a team for each slice, and on a GPU by a thread for each column too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from caspar.compiler.codegen.rows import FEW, count
from caspar.ir.program.language import Buffer, Local, across, current, lanes, serial, teams
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import linear
from caspar.ir.scalar.node import F64, Node, minimum, total
from caspar.ir.stages import Loop, Rule, reads
from caspar.linalg.dense.products import each_pair

LEAST_COLUMNS = 33
#: A slice has at least so many rows; and there are at most so many, on a CPU and on a GPU.
SLICE, CPU_SLICES, GPU_SLICES = 64, 32, 256
#: A CPU reads so many rows at once.
STREAMS = 4


def sums_columns(rule: Rule, apart: Sequence[Loop], rest: Sequence[Loop]) -> bool:
    """Whether what the rule reads from matrices lies side by side for neighbouring sums."""
    if len(apart) > 1 or (apart[0].index.value or 0) < LEAST_COLUMNS or count(rest) <= FEW:
        return False
    column, rows = apart[0].index, {loop.index for loop in rest}
    indices = [(read.args[0], set(walk.nodes(read.args))) for read in reads(rule.values)]
    strides = [linear(index)[0].get(column) for index, parts in indices if column in parts and rows & parts]
    return set(strides) == {1}


def column_sums(
    m: Node, n: Node, width: int, values: Callable[[Node, Node], list[Node]], write: Callable[[Node, list[Node]], None]
) -> None:
    """`values(i, j)` are `width` numbers. `write` is given each j, and their sums over i."""
    on_cpu = current().cheap_calls
    slices = minimum((m + SLICE - 1) // SLICE, CPU_SLICES if on_cpu else GPU_SLICES)
    parts = Buffer("parts", F64, slices * width * n)

    def places(part: Node, j: Node) -> list[Node]:
        return [(part * width + k) * n + j for k in range(width)]

    def added(start: Node | int, stop: Node, terms: Callable[[Node], list[Node]]) -> list[Node]:
        sums = [Local(F64) for _ in range(width)]
        with serial(start, stop) as i:
            for x, term in zip(sums, terms(i)):
                x.set(x + term)
        return [x.node() for x in sums]

    if on_cpu:
        with teams(slices, m * n // STREAMS) as (part, lane):
            first, last, group = m * part // slices, m * (part + 1) // slices, max(STREAMS // width, 1)
            with across(lane, 0, n) as j:
                for place in places(part, j):
                    parts[place] = 0.0
            left = (last - first) % group
            for start, trips, size in [(first, (last - first) // group, group), (last - left, left, 1)][:group]:
                with serial(0, trips) as trip, across(lane, 0, n) as j:
                    rows = [values(start + trip * size + k, j) for k in range(size)]
                    for place, *terms in zip(places(part, j), *rows):
                        parts[place] += total(terms)
    else:
        with each_pair(slices, n) as (part, j):
            sums = added(m * part // slices, m * (part + 1) // slices, lambda i: values(i, j))
            for place, x in zip(places(part, j), sums):
                parts[place] = x
    with lanes(n, slices * n) as j:
        write(j, added(0, slices, lambda part: [parts[place] for place in places(part, j)]))
