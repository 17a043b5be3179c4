"""One row's view of its equations: memory of its own, and the formulas with their derivatives.

A vector of *jets* has the n values, and then n entries for each derivative: see `ir.implicit.column`. The formula for a
derivative of order k is the tangent of that of order k - 1, and stands once, within k loops over the directions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from caspar.compiler.implicit.equations import Equations, Table
from caspar.ir.implicit import Solved, column, columns
from caspar.ir.program.language import Buffer, serial
from caspar.ir.program.matrices import Matrix
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.like_terms import collect
from caspar.ir.scalar.node import (
    INT,
    ONE,
    ZERO,
    Node,
    Scalar,
    const,
    leaf,
    make,
    maximum,
    minimum,
    remake,
    select,
    total,
)
from caspar.ir.stages import Rule, Source, Stage, finish, reads, sources, stages


@dataclass(frozen=True)
class Slice:
    """Entries of a buffer at equal distances."""

    buffer: Buffer
    start: Node
    stride: Node

    def __getitem__(self, index: Scalar) -> Node:
        return self.buffer[self.start + self.stride * index]

    def __setitem__(self, index: Scalar, value: Scalar) -> None:
        self.buffer[self.start + self.stride * index] = value

    def after(self, skipped: Scalar) -> Slice:
        return replace(self, start=self.start + self.stride * skipped)

    def by_columns(self, rows: int, count: int) -> Matrix:
        return Matrix(self.buffer, const(rows), const(count), self.stride, self.stride * rows, self.start)


@dataclass(frozen=True)
class Worker:
    """A thread. `allocate` gives it memory, and `solve` stages a row's iteration."""

    allocate: Callable[[Scalar], Slice]
    solve: Callable[[Row], None]


class Row:
    def __init__(
        self, equations: Equations, order: int, number: Node, operand: Slice, results: Slice, worker: Worker
    ) -> None:
        self.equations, self.order, self.allocate = equations, order, worker.allocate
        self._number, self._operand, self._results, self._worker = number, operand, results, worker
        self.n: int = equations.state.size.value
        self.size = self.of_order(order).stop
        #: The state's derivative by each subset of the loops' directions, under that subset's bits.
        self._states = [equations.state, *(Source(equations.state.size) for _ in range(2**order - 1))]
        self._directions = [leaf(INT) for _ in range(order)]
        self._tables = {table.source: table for table in equations.tables}
        *tables, scalars = equations.tables
        loaded = [self.input(scalars, k) for k in range(scalars.source.size.value)]
        self._loaders: dict[Source, Callable[[Node], Node]] = {scalars.source: lambda k: loaded[k.value]}
        self._loaders |= {x.source: _within(operand.after(x.place(number, 0)), x.source.size) for x in tables}

    def of_order(self, k: int) -> range:
        """The entries of a vector of jets that have that order."""
        return range(*(self.n * columns(self.equations.directions, order) for order in (k - 1, k)))

    def input(self, table: Table, index: Scalar) -> Node:
        return self._operand[table.place(self._number, index)]

    def moves(self, read: Node) -> bool:
        table, (index,) = self._tables.get(read.value), read.args
        return table.moving > (index.value if index.op == "const" else 0) if table else read.value in self._states

    def stored(self, size: int) -> tuple[Source, Slice]:
        """Memory that formulas can read."""
        source, memory = Source(const(size)), self.allocate(size)
        self._loaders[source] = memory.__getitem__
        return source, memory

    def store(self, jets: Slice, valid: Scalar, place: Scalar = 0, places: Scalar = 1) -> None:
        """As one of the row's results, or NaN in its stead."""
        first = (self._number * places + place) * self.n
        with serial(0, self.size // self.n) as c, serial(0, self.n) as i:
            self._results[c * self.equations.count + first + i] = select(valid, jets[c * self.n + i], float("nan"))

    def derivatives(self, order: int) -> Iterator[tuple[list[Node], list[Node]]]:
        """Stages nested loops over the derivatives, up to an order. It yields outside them and then within each: the
        directions, and where the derivative by each subset of those begins."""
        count, by = self.equations.directions, list[Node]()
        with ExitStack() as nest:
            while True:
                subsets = ([a for k, a in enumerate(by) if bits >> k & 1] for bits in range(2 ** len(by)))
                yield by, [const(self.n) * column(count, subset) for subset in subsets]
                if len(by) == order:
                    return
                by = [*by, nest.enter_context(serial(0, by[-1] + 1 if by else count))]

    def begin(self, out: Slice, order: int) -> None:
        """The jets of the start."""
        if self.equations.start:
            self.jets(self.equations.start, range(order + 1), out, out, ZERO)
        else:
            with serial(0, self.n) as i:
                out[i] = self.input(self.equations.tables[0], i)

    def evaluate(self, orders: range, out: Slice, state: Slice, time: Node = ZERO) -> None:
        """Some orders of the formula's jets."""
        self.jets(self.equations.formula, orders, out, state, time)

    def linearise(self, jacobian: Matrix, state: Slice, time: Node = ZERO, others: Sequence[Node] = ()) -> list[Node]:
        """The formula's Jacobian by the state. Returns the values of some `others` of the same arguments."""
        formula = collect(self.equations.formula)
        slopes = derive.partials(formula, [x for x in reads(formula) if x.value is self.equations.state])
        found = [(i, read.args[0], slope) for i, own in enumerate(slopes) for read, slope in own.items()]
        with serial(0, self.n) as j, serial(0, self.n) as i:
            jacobian[i, j] = 0.0
        values = self.values([*others, *(x for _, j, slope in found for x in (j, slope))], state, time)
        for (row, _, _), j, slope in zip(found, values[len(others) :: 2], values[len(others) + 1 :: 2]):
            jacobian[row, maximum(minimum(j, self.n - 1), 0)] += slope
        return values[: len(others)]

    def varying(self, order: Sequence[Node]) -> set[Node]:
        """Those nodes of a walk that change with the state or the time."""
        own = self.equations.state, self.equations.time
        return walk.dependents(order, lambda x: x.op == "read" and x.value in own)

    def along(self, roots: Sequence[Node], rates: Sequence[Node]) -> list[Node]:
        """Their derivatives in time, if the state has these rates."""
        seeds = dict[Node, Node]()
        for x in reads(roots):
            if x.value is self.equations.state:
                seeds[x] = total(select(x.args[0].eq(i), rate, ZERO) for i, rate in enumerate(rates))
            elif x.value is self.equations.time:
                seeds[x] = ONE
        return derive.forward(roots, seeds)

    def values(self, formulas: Sequence[Node], state: Slice, time: Node) -> list[Node]:
        roots = _finished(formulas)
        return self._point(roots, state, time).at(roots)

    def jets(self, values: list[Node], orders: range, out: Slice, state: Slice, time: Node) -> None:
        templates = [collect(values)]
        for k in range(orders[-1]):
            templates.append(self._tangents(templates[k], k))
        roots = _finished([x for k in orders for x in templates[k]])
        point, loads = self._point(roots, state, time), reads(roots)
        for by, starts in self.derivatives(orders[-1]):
            point.known |= zip(self._directions, by)
            point.loaders |= {x: _within(state.after(start), self.n) for x, start in zip(self._states, starts)}
            point.at([x for x in loads if x.value in point.loaders])  # each outside the loops that it does not need
            if len(by) in orders:
                for i, value in enumerate(point.at(roots[(len(by) - orders[0]) * self.n :][: self.n])):
                    out[starts[-1] + i] = value

    def _tangents(self, values: list[Node], k: int) -> list[Node]:
        """Along the direction of the loop k."""
        seeds = {}
        for x in filter(self.moves, reads(values)):
            if x.value in self._states:
                seeds[x] = self._states[self._states.index(x.value) | 1 << k].read(x.args[0])
            else:
                seeds[x] = select(self._directions[k].eq(x.args[0] + self._tables[x.value].first), 1.0, 0.0)
        return _gated(derive.forward(values, seeds), set(seeds.values()))

    def _point(self, roots: Sequence[Node], state: Slice, time: Node) -> _Point:
        """With the iterations within the formulas run."""
        own = {self.equations.state: _within(state, self.n), self.equations.time: lambda _: time}
        point, memory = _Point(self._loaders | own), dict[Source, Slice]()
        for stage in stages(sources(roots)):
            out = memory[stage] = self.allocate(stage.size)
            if isinstance(stage, Solved) and isinstance(inner := stage.equations, Equations):
                assert stage.operand is not None
                with serial(0, inner.rows) as number:
                    self._worker.solve(Row(inner, stage.order, number, memory[stage.operand.value], out, self._worker))
            for rule in stage.rules:
                for index, value in zip(rule.indices, point.at(rule.values)):
                    out[index] = value
            point.loaders[stage] = _within(out, stage.size)
        return point


class _Point:
    """The values of formulas at one state. Each entry is loaded once."""

    def __init__(self, loaders: dict[Source, Callable[[Node], Node]]) -> None:
        self.loaders, self.known = loaders, dict[Node, Node]()

    def at(self, roots: Sequence[Node]) -> list[Node]:
        known = self.known
        for x in walk.nodes(roots, known):
            if x not in known:
                args = [known[arg] for arg in x.args]
                known[x] = self.loaders[x.value](args[0]) if x.op == "read" else remake(x, args)
        return [known[root] for root in roots]


@contextmanager
def each(entries: range) -> Iterator[Node]:
    with serial(entries.start, entries.stop) as i:
        yield i


def _within(entries: Slice, size: Scalar) -> Callable[[Node], Node]:
    """An index that follows from a state of NaN may be any."""
    return lambda index: entries[index if index.op == "const" else maximum(minimum(index, size - 1), 0)]


def _finished(values: Sequence[Node]) -> list[Node]:
    rule = Rule((), tuple(map(const, range(len(values)))), tuple(values))
    return list(finish([Stage(const(len(values)), [rule], tiled=True)])[0].rules[0].values)


def _gated(tangents: list[Node], seeds: set[Node]) -> list[Node]:
    """A root's slope is infinite at zero, as that of an empty tank's outflow is. A tangent of zero must stay zero."""
    order = walk.nodes(tangents)
    linear = walk.dependents(order, seeds.__contains__)
    steep = walk.dependents(order, lambda x: x.op == "sqrt" or (x.op == "pow" and not _is_whole(x.args[1])))
    new: dict[Node, Node] = {}
    for x in order:
        slope, tangent = sorted(x.args, key=linear.__contains__) if x.op == "mul" else (x, x)
        guarded = tangent in linear and slope in steep and slope not in linear
        new[x] = make("gate", new[slope], new[tangent]) if guarded else remake(x, [new[arg] for arg in x.args])
    return [new[x] for x in tangents]


def _is_whole(x: Node) -> bool:
    return x.op == "const" and float(x.value).is_integer()
