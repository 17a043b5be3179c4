"""Which entries of the unknowns make a block, however they are stored.

Arrays that rows read by one index, such as a point's X, Y and Z, are strips of one family of blocks. One array may also
hold several strips: a flat vector with the cameras and then the points, or a matrix with a column for each point.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from caspar.compiler.structure.families import assumed_size
from caspar.compiler.structure.squares import LeastSquares
from caspar.ir.scalar.integers import linear
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Input, Loop, Source, reads
from caspar.model.symbols import Symbol

#: Past this, code that goes over each row once for each of its blocks is too long.
LARGEST_BLOCK = 20


class Read(NamedTuple):
    node: Node
    #: The number of its term, and that term's loops.
    term: int
    loops: Sequence[Loop]


class ReadStrip(NamedTuple):
    """Entries `start` to `stop` of a symbol or a bundle, as rows of `width`; and what reads them."""

    source: Source
    array: Any
    start: int
    stop: int
    width: int
    reads: Sequence[Read]

    @property
    def rows(self) -> int:
        return (self.stop - self.start) // self.width

    def holds(self, read: Node, loops: Sequence[Loop]) -> bool:
        size = assumed_size(self.array)
        return self.stop - self.start == size or self.start <= _reach(read, loops, size)[0] < self.stop

    def place(self, read: Node) -> tuple[Node, int]:
        """The row that a read takes, and the entry in that."""
        index = read.args[0] - self.start
        return index // self.width, (index % self.width).value


def strips_of(problem: LeastSquares, by_rows: bool, cut: bool) -> list[ReadStrip] | None:
    """One for each array, unless they are `cut`. With `by_rows` each symbol has one, no wider than its rows."""
    found: dict[Source, list[Read]] = {source: [] for source in problem.unknown}
    for k, term in enumerate(problem.terms):
        for read in reads(term.roots):
            found.get(read.value, []).append(Read(read, k, term.loops))
    strips: list[ReadStrip] = []
    for source, array in problem.unknown.items():
        if not ((own := found[source]) or by_rows) or not assumed_size(array):
            continue
        if cut and _is_plain(array) and len(parts := list(_parts(source, array, own))) > 1:
            strips += parts
            continue
        shape = [1, *array.shape[1:]] if by_rows and array.ndim > bool(array.manifold) else array.shape
        if array.manifold and _stride(shape, own) % array.manifold.size:
            return None
        width = array.manifold.size if array.manifold else _width(shape, own)
        strips.append(ReadStrip(source, array, 0, assumed_size(array), width, own))
    return strips


def joined(strips: Sequence[ReadStrip]) -> list[list[ReadStrip]]:
    """The strips of each family. Some term reads two of them together, and none reads them at different rows."""
    families: list[tuple[list[ReadStrip], dict[int, set[Node]]]] = []
    for strip in strips:
        rows: dict[int, set[Node]] = {}
        for read in strip.reads:
            rows.setdefault(read.term, set()).add(strip.place(read.node)[0])
        for others, their_rows in families if _is_plain(strip.array) else ():
            fits = others[0].rows == strip.rows and sum(x.width for x in [*others, strip]) <= LARGEST_BLOCK
            shared = rows.keys() & their_rows.keys()
            if fits and _is_plain(others[0].array) and shared and all(rows[k] == their_rows[k] for k in shared):
                others.append(strip)
                their_rows |= rows
                break
        else:
            families.append(([strip], rows))
    return [own for own, _ in families]


def _is_plain(array: Any) -> bool:
    return isinstance(array, Symbol) and not array.manifold and None not in array.shape


def _stride(shape: Sequence[int], own: Sequence[Read]) -> int:
    return math.gcd(math.prod(shape), *(c for read in own for c in linear(read.node.args[0])[0].values()))


def _width(shape: Sequence[int], own: Sequence[Read]) -> int:
    """The most entries that are loaded together: each index must be width · (a row's number) + a constant."""
    stride, rows = _stride(shape, own), [math.prod(shape[k:]) for k in range(len(shape))]
    return max(width for width in (*rows, stride, 1) if width <= LARGEST_BLOCK and stride % width == 0)


def _parts(source: Source, symbol: Symbol, own: Sequence[Read]) -> Iterator[ReadStrip]:
    """Cut where no read reaches across. Single entries that stand side by side stay together."""
    spans = [_reach(read.node, read.loops, symbol.size) for read in own]
    starts, end, single = list[int](), -1, False
    for low, high in sorted(spans, key=lambda span: (span[0], -span[1])):
        if low > end and not (single and low == high):
            starts.append(low if starts else 0)
            single = low == high
        end = max(end, high)
    parts: list[list[Read]] = [[] for _ in starts]
    for read, (low, _) in zip(own, spans):
        parts[bisect_right(starts, low) - 1].append(read)
    for (start, stop), part in zip(pairwise([*starts, symbol.size]), parts):
        yield ReadStrip(source, symbol, start, stop, _width([stop - start], part), part)


def _reach(read: Node, loops: Sequence[Loop], size: int) -> tuple[int, int]:
    """The first and the last entry that it may take, for any data."""
    counts, (atoms, low) = {loop.index: loop.count.value for loop in loops}, linear(read.args[0])
    high = low
    for atom, coefficient in atoms.items():
        table = atom.value.array if atom.op == "read" and isinstance(atom.value, Input) else None
        count = atom.args[1].value if atom.op == "checked" else getattr(table, "limit", counts.get(atom))
        if not isinstance(count, int) or not count:
            return 0, size - 1
        low, high = low + min(coefficient * (count - 1), 0), high + max(coefficient * (count - 1), 0)
    return max(low, 0), min(high, size - 1)
