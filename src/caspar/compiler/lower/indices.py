"""Index lowering: the scalar for one entry of an expression, for operations that need no stage.

The entry's index is made of nodes, so it can be a number (an unrolled axis) or depend on a loop (rows).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Generator, Sequence
from typing import Any, TypeAlias, TypeVar

from caspar.ir.scalar.integers import bounds, flatten, product, unflatten
from caspar.ir.scalar.node import INT, REAL, ZERO, Node, cast, const, intern, make, maximum, minimum, node_of, select
from caspar.ir.stages import Input, Source, Zeros, runtime_size
from caspar.model.axis import SHORT, Axis, Size, as_size, flattened
from caspar.model.expr import Array, Constant, Expr
from caspar.model.rolling.bundles import bundled
from caspar.model.symbols import Offset, Symbol

T = TypeVar("T")
Index: TypeAlias = tuple[Node, ...]
Rows: TypeAlias = dict[Expr, Node]  # the row number of each enclosing vmap
#: A step that yields the entries it needs and is sent their scalars; `IndexLowering.entry` keeps the stack, not Python.
Step: TypeAlias = Generator[tuple[Expr, Index, Rows], Node, T]


def sizes_of(axes: Sequence[Axis]) -> list[Size]:
    return [axis.size for axis in axes]


def count_of(axes: Sequence[Axis]) -> Node:
    return runtime_size(as_size(product(sizes_of(axes))))


def as_real(x: Node) -> Node:
    return x if x.type >= REAL else cast(x, REAL)


def scalar(op: str, args: Sequence[Node]) -> Node:
    """An elementwise operation of a model, whose arithmetic is always real."""
    return make(op, *(args if op in ("and", "or", "not", "select") else map(as_real, args)))


def _ask(e: Expr, index: Index) -> Step[Node]:
    return (yield e, index, {})


class IndexLowering(ABC):
    """Each operation has the method of its name."""

    def __init__(self, unknowns: Sequence[Symbol] = ()) -> None:
        #: Unknowns that are many of a kind are read from one source, their bundle's.
        self._unknowns, self.homes = set(unknowns), bundled(unknowns)
        self.sources: dict[Array, Source] = {}
        #: Sizes that must turn out equal at run time.
        self.equal_sizes: dict[tuple[Node, Node], None] = {}
        self._entries: dict[tuple[Any, ...], Node] = {}
        self._starts: dict[Expr, list[Size]] = {}
        #: An index is checked once for each length, so that a block's entries are read by one node.
        self._limits: dict[tuple[Node, Size], tuple[Node, str]] = {}

    def source(self, array: Array) -> Source:
        if array not in self.sources:
            size = count_of(array.axes)
            self.sources[array] = Zeros(size) if isinstance(array, Offset) else Input(size, array)
        return self.sources[array]

    def entry(self, e: Expr, index: Index = ()) -> Node:
        stack: list[tuple[Any, Step[Node]]] = [(None, _ask(e, index))]
        answer: Any = None
        while stack:
            try:
                e, index, rows = stack[-1][1].send(answer)
            except StopIteration as done:
                answer = self._entries[stack.pop()[0]] = done.value
                continue
            key = (e, *index, *[rows[row] for row in e.free])
            answer = self._entries.get(key)
            if answer is None and not e.args:
                answer = self._entries[key] = self._leaf(e, index, rows)
            elif answer is None:
                stack.append((key, getattr(self, "_" + e.op)(e, index, rows)))
        return answer

    def _leaf(self, e: Expr, index: Index, rows: Rows) -> Node:
        if isinstance(e, Constant) and all(i.op == "const" for i in index):
            return const(float(e.value[tuple(i.value for i in index)])) if e.size else ZERO  # in a loop of no trips
        if e in self.homes:
            e, row = self.homes[e]
            index = (const(row), *index)
        if isinstance(e, Array):
            return as_real(self.source(e).read(flatten(index, sizes_of(e.axes))))
        if e.op == "states":
            return self._read(e, index, rows)
        if e.op == "count":
            return as_real(runtime_size(as_size(e.attr)))
        return const(e.attr) if e.op == "number" else as_real(rows[e])

    def _same_size(self, a: Axis, b: Axis) -> None:
        if a.size != b.size:
            self.equal_sizes[node_of(a.size), node_of(b.size)] = None

    def _broadcast(self, arg: Expr, axes: Sequence[Axis], index: Index) -> Index:
        lead = len(axes) - arg.ndim
        for own, axis in zip(arg.axes, axes[lead:]):
            if own.size != 1:
                self._same_size(own, axis)
        return tuple(const(0) if own.size == 1 else i for own, i in zip(arg.axes, index[lead:]))

    def _position(self, index: Node, axis: Axis, unchecked: str | None) -> Node:
        """A number used as an index. Unless it was checked when written, it is checked when parameters are bound."""
        if unchecked is None:
            return cast(index, INT)
        size, where = self._limits.setdefault((index, axis.size), (runtime_size(axis.size), unchecked))
        return intern("checked", (as_real(index), size), INT, where)

    def _apply(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        args = []
        for arg in e.args:
            args.append((yield arg, self._broadcast(arg, e.axes, index) if arg.axes else (), rows))
        return scalar(e.attr, args)

    def _view(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        inner = tuple(
            node_of(start) if k is None else index[k] if (start, step) == (0, 1) else index[k] * step + start
            for k, start, step in e.attr
        )
        return (yield e.args[0], inner, rows)

    def _shift(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        k, stride = e.attr
        moved = index[k] + stride * cast((yield e.args[1], (), rows), INT)
        return (yield e.args[0], (*index[:k], moved, *index[k + 1 :]), rows)

    def _reshape(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        if None in e.args[0].shape:
            self._same_size(flattened(e.args[0].axes), flattened(e.axes))
        sizes = [1 if size == 0 else size for size in sizes_of(e.args[0].axes)]
        return (yield e.args[0], unflatten(flatten(index, sizes_of(e.axes)), sizes), rows)

    def _take(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        array, *tables = e.args
        rank = e.ndim - array.ndim + len(tables)
        picked = []
        for table, axis, unchecked in zip(tables, array.axes, e.attr):
            if table.op == "row" and unchecked is None:
                self._same_size(table.attr, axis)
            number = yield table, self._broadcast(table, e.axes[:rank], index[:rank]), rows
            picked.append(self._position(number, axis, unchecked))
        return (yield array, (*picked, *index[rank:]), rows)

    def _map(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        return (yield e.args[0], index[1:], rows | {e.attr: index[0]})

    def _concatenate(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        k, i = e.attr, index[e.attr]
        if e not in self._starts:
            self._starts[e] = [*Axis(0, parts=tuple(part.axes[k] for part in e.args)).starts, e.axes[k].size]
            for part in e.args:
                for own, axis in zip(part.axes[:k] + part.axes[k + 1 :], e.axes[:k] + e.axes[k + 1 :]):
                    self._same_size(own, axis)
        starts: list[Any] = self._starts[e]
        candidates = range(len(e.args))
        if isinstance(starts[-1], int):
            low, high = bounds(i)
            candidates = candidates[max(bisect_right(starts, low) - 1, 0) : bisect_right(starts, high)]
            if len(candidates) > SHORT:  # too many to choose from in every row
                return (yield from self._buffer(e, index, rows, e))
        value = None
        for n in reversed(candidates):
            part, size = e.args[n], e.args[n].axes[k].size
            if size != 0:  # rows that do not take this part still read it, so their index is kept in range
                local = const(0) if size == 1 else maximum(minimum(i - starts[n], size - 1), 0)
                chosen = yield part, (*index[:k], local, *index[k + 1 :]), rows
                value = chosen if value is None else select(i < starts[n + 1], chosen, value)
        return ZERO if value is None else value

    @abstractmethod
    def _read(self, e: Expr, index: Index, rows: Rows) -> Node:
        """From the stage that e has become."""

    @abstractmethod
    def _buffer(self, e: Expr, index: Index, rows: Rows, content: Expr | None = None) -> Step[Node]:
        """From a stage that is filled with all of e."""
