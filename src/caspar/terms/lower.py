"""From array expressions to scalar templates.

There is one question: which scalar is this entry of that expression? The entry's index is made of nodes, so it can be
a number (an unrolled axis) or depend on a loop (rows). Whatever must look at many rows at once becomes a stage.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeAlias, TypeVar

from caspar.errors import ModelError
from caspar.graph import walk
from caspar.graph.integers import bounds, flatten, product, unflatten
from caspar.graph.node import (
    INT,
    ONE,
    REAL,
    ZERO,
    Node,
    building,
    cast,
    const,
    intern,
    make,
    maximum,
    minimum,
    node_of,
    select,
)
from caspar.model.axis import SHORT, Axis, Role, Size, as_size, flattened
from caspar.model.duplicates import merge_duplicates
from caspar.model.expr import Array, Constant, Expr
from caspar.model.rolling.bundles import bundled
from caspar.model.rolling.reroll import Rolling
from caspar.model.rolling.template import Places
from caspar.model.symbols import Offset, Symbol
from caspar.terms import recurrences
from caspar.terms.chain import Derivatives
from caspar.terms.cover import cover, every_entry
from caspar.terms.stage import Input, Loop, Rule, Source, Stage, Zeros, runtime_size

T = TypeVar("T")
Index: TypeAlias = tuple[Node, ...]
Rows: TypeAlias = dict[Expr, Node]  # the row number of each enclosing vmap
#: A step that yields the entries it needs and is sent their scalars; `Lowering.run` keeps the stack, not Python.
Step: TypeAlias = Generator[tuple[Expr, Index, Rows], Node, T]


def _sizes(axes: Sequence[Axis]) -> list[Size]:
    return [axis.size for axis in axes]


def _count(axes: Sequence[Axis]) -> Node:
    return runtime_size(as_size(product(_sizes(axes))))


def _real(x: Node) -> Node:
    return x if x.type >= REAL else cast(x, REAL)


def scalar(op: str, args: Sequence[Node]) -> Node:
    """An elementwise operation of a model, whose arithmetic is always real."""
    return make(op, *(args if op in ("and", "or", "not", "select") else map(_real, args)))


class Lowering:
    def __init__(self, unknowns: Sequence[Symbol] = ()) -> None:
        #: Unknowns that are many of a kind are read from one source, their bundle's.
        self._unknowns, self.homes = set(unknowns), bundled(unknowns)
        self.sources: dict[Array, Source] = {}
        #: Sizes that must turn out equal at run time.
        self.equal_sizes: dict[tuple[Node, Node], None] = {}
        self._entries: dict[tuple[Any, ...], Node] = {}
        self._stages: dict[Expr, Stage] = {}
        self._derivatives: dict[Offset, Derivatives] = {}
        self._starts: dict[Expr, list[Size]] = {}

    def source(self, array: Array) -> Source:
        if array not in self.sources:
            size = _count(array.axes)
            self.sources[array] = Zeros(size) if isinstance(array, Offset) else Input(size, array)
        return self.sources[array]

    def entry(self, e: Expr, index: Index = ()) -> Node:
        def ask() -> Step[Node]:
            return (yield e, index, {})

        return self.run(ask())

    @building()
    def scalar(self, e: Expr) -> Node:
        """A scalar, with its loops re-rolled and what was written twice merged."""
        rolling = Rolling([e], self._unknowns, self.homes)
        return self.entry(merge_duplicates(rolling.inside(rolling.roots))[0])

    @building()
    def stage(self, expressions: Sequence[Expr]) -> Stage:
        """A stage with all entries of the expressions, one after another. Those over the same rows share a rule."""
        if any(e.free for e in expressions):
            raise ModelError("This expression belongs to one row of a vmap, and was used outside it")
        rolling = Rolling(expressions, self._unknowns, self.homes)
        placed = rolling.listed()
        parts = rolling.inside([part.entries for part in placed] if placed else rolling.roots)
        rules: dict[tuple[Any, ...], tuple[tuple[Loop, ...], list[tuple[Node, Node]]]] = {}
        size = const(0)
        for k, e in enumerate(merge_duplicates(parts)):
            patches, place = cover(e.axes), self._placing(placed[k].start if placed else size, e)
            for patch in patches:
                key = tuple(loop.index.value if loop.index.value is not None else loop.count for loop in patch.loops)
                loops, pairs = rules.setdefault((bool(placed and placed[k].partial), *key), (patch.loops, []))
                entries = [_renamed(index, patch.loops, loops) for index in patch.entries]
                pairs += [(place(index), _real(self.entry(e, index))) for index in entries]
            size = size + (_count(e.axes) if any(patch.loops for patch in patches) else e.size)
        if placed:
            size = runtime_size(sum(e.size for e in expressions))
        whole = [
            Rule(loops, tuple(i for i, _ in pairs), tuple(x for _, x in pairs), loops)
            for (partial, *_), (loops, pairs) in rules.items()
            if not partial
        ]
        terms = [Rule.of(*rule) for (partial, *_), rule in rules.items() if partial]
        return Stage(size, whole + [rule for rule in terms if rule.values], tiled=not terms)

    def _placing(self, start: Size | Places, e: Expr) -> Callable[[Index], Node]:
        """Where each entry of e goes in a stage."""
        if not isinstance(start, Places):
            return lambda index: flatten(index, _sizes(e.axes)) + start
        first, stride, table = start
        number = node_of if table is None else self.source(Constant(table)).read
        return lambda index: number(index[0]) * stride + first + flatten(index[1:], _sizes(e.axes[1:]))

    def run(self, step: Step[T]) -> T:
        stack: list[tuple[Any, Step[Any]]] = [(None, step)]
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
            return const(float(e.value[tuple(i.value for i in index)]))
        if e in self.homes:
            e, row = self.homes[e]
            index = (const(row), *index)
        if isinstance(e, Array):
            return _real(self.source(e).read(flatten(index, _sizes(e.axes))))
        if e.op == "states":
            return self._read(e, index, rows)
        if e.op == "count":
            return _real(runtime_size(as_size(e.attr)))
        return const(e.attr) if e.op == "number" else _real(rows[e])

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
        return intern("checked", (_real(index), runtime_size(axis.size)), INT, unchecked)

    # Operations that only pick entries or combine a few.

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
        sizes = [1 if size == 0 else size for size in _sizes(e.args[0].axes)]
        return (yield e.args[0], unflatten(flatten(index, _sizes(e.axes)), sizes), rows)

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
            self._starts[e] = [*Axis(0, parts=tuple(part.axes[k] for part in e.args)).starts(), e.axes[k].size]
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

    # Operations that may need a stage. Inside a vmap, its rows become leading axes of the stage.

    def _read(self, e: Expr, index: Index, rows: Rows) -> Node:
        return self._stages[e].read(_place(e, index, rows))

    def _fill(self, e: Expr, arg: Expr, kept: Sequence[int]) -> Step[list[Rule]]:
        """Rules that send each entry of arg to the entry of e given by the axes that are kept."""
        rules, lead = [], len(e.free)
        for patch in cover([*(row.attr for row in e.free), *arg.axes]):
            entries = []
            for index in patch.entries:
                rows = dict(zip(e.free, index))
                value = yield arg, index[lead:], rows
                entries.append((_place(e, tuple(index[lead + k] for k in kept), rows), _real(value)))
            used = _loops_in([i for index in patch.entries for i in (*index[:lead], *(index[lead + k] for k in kept))])
            apart = tuple(loop for loop in patch.loops if loop.index in used)
            rules.append(Rule(patch.loops, tuple(i for i, _ in entries), tuple(v for _, v in entries), apart))
        return rules

    def _new_stage(self, e: Expr, rules: list[Rule], **options: Any) -> Stage:
        self._stages[e] = Stage(_count([*(row.attr for row in e.free), *e.axes]), rules, **options)
        return self._stages[e]

    def _buffer(self, e: Expr, index: Index, rows: Rows, content: Expr | None = None) -> Step[Node]:
        if e not in self._stages:
            if content is not None:  # go over a concatenation piece by piece, whatever it was broadcast with
                axes = list(e.axes)
                axes[e.attr] = Axis(axes[e.attr].size, parts=tuple(_piece(p.axes[e.attr]) for p in e.args))
                content = Expr(e.op, e.args, e.attr, tuple(axes))
            rules = yield from self._fill(e, e.args[0] if content is None else content, range(e.ndim))
            self._new_stage(e, rules, tiled=True)
        return self._read(e, index, rows)

    def _reduce(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        (arg,), (over, op, unrolled) = e.args, e.attr
        kept = [k for k in range(arg.ndim) if k not in over]
        if unrolled:
            values = []
            for inner in every_entry([arg.axes[k] for k in over]):
                full = dict(zip((*kept, *over), (*index, *inner)))
                values.append(_real((yield arg, tuple(full[k] for k in range(arg.ndim)), rows)))
            return reduce(lambda a, b: make(op, a, b), values) if values else ONE if op == "mul" else ZERO
        if e not in self._stages:
            rules = yield from self._fill(e, arg, kept)
            if op == "add":
                rules = [Rule.of(rule.loops, zip(rule.indices, rule.values), rule.apart) for rule in rules]
            self._new_stage(e, rules, combine=op)
        return self._read(e, index, rows)

    def _scan(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        (arg,), (k, op) = e.args, e.attr
        length = e.shape[k]
        if index[k].op == "const" and length is not None and length <= SHORT:
            value = _real((yield arg, index, rows))
            if index[k].value == 0:
                return value
            return make(op, (yield e, (*index[:k], index[k] - 1, *index[k + 1 :]), rows), value)
        if e not in self._stages:
            terms = Stage(_count([*(row.attr for row in e.free), *e.axes]), tiled=True)
            terms.rules = yield from self._fill(e, arg, range(e.ndim))
            stage = self._new_stage(e, [])
            lanes = [Loop.over(axis.size) for axis in (*(row.attr for row in e.free), *e.axes[:k], *e.axes[k + 1 :])]
            size, lead = e.axes[k].size, len(e.free)
            lane_rows, rest = dict(zip(e.free, (x.index for x in lanes))), [x.index for x in lanes[lead:]]

            def at(i: Node) -> Node:
                return _place(e, (*rest[:k], i, *rest[k:]), lane_rows)

            first, step = Loop.over(as_size(minimum(size, 1))), Loop.over(as_size(maximum(size - 1, 0)))
            following = make(op, stage.read(at(step.index)), terms.read(at(step.index + 1)))
            stage.rules = [
                Rule((*lanes, first), (at(first.index),), (terms.read(at(first.index)),), (*lanes, first)),
                Rule((*lanes, step), (at(step.index + 1),), (following,), tuple(lanes), direction=1),
            ]
        return self._read(e, index, rows)

    def _iterate(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        (*given, following), states = e.args, e.attr
        if states not in self._stages:
            stage, step, start, later = self._new_stage(states, []), Loop.over(following.axes[0].size), [], []
            for inner in every_entry(e.axes[1:]):
                for k, state in enumerate(given):
                    start.append((_place(e, (const(k), *inner), {}), _real((yield state, inner, {}))))
                value = yield following, (step.index, *inner), {}
                later.append((_place(e, (step.index + len(given), *inner), {}), _real(value)))
            stage.rules = [Rule.of((), start), replace(Rule.of((step,), later), direction=1)]
        return self._read(states, index, {})

    def _eliminate(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        if e not in self._stages:
            stage = self._new_stage(e, (yield from self._fill(e, e.args[0], range(e.ndim))))
            stage.rules.append(recurrences.eliminate(stage, *_lanes(e), e.shape[-1], e.attr))
        return self._read(e, index, rows)

    def _substitute(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        if e not in self._stages:
            stage = self._new_stage(e, (yield from self._fill(e, e.args[0], range(e.ndim))))
            (lanes, at), lower = _lanes(e), e.args[1]
            k, i, j = (Loop.over(e.axes[axis].size) for axis in (-2, -2, -1))
            outer = [lane.index for lane in lanes]
            full = (*outer[len(e.free) :], i.index, k.index)
            factor = yield lower, self._broadcast(lower, e.axes[:-2] + lower.axes[-2:], full), dict(zip(e.free, outer))
            stage.rules.append(recurrences.substitute(stage, lanes, at, (k, i, j), factor))
        return self._read(e, index, rows)

    def _pivot_rows(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        (matrix,), n = e.args, e.shape[-1]
        work = Expr("buffer", [matrix], None, (*matrix.axes[:-2], Axis(n + recurrences.NOTES), Axis(n)))
        if e not in self._stages:
            rules = yield from self._fill(work, matrix, range(work.ndim))
            stage = self._stages[e] = self._new_stage(work, rules, discrete=True)
            stage.rules.append(recurrences.search(stage, *_lanes(work), n))
        return self._stages[e].read(_place(work, (*index[:-1], const(n + recurrences.ORDER), index[-1]), rows))

    def _segment_sum(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        if e not in self._stages:
            (arg, targets), rules, lead = e.args, [], len(e.free)
            self._same_size(arg.axes[0], targets.axes[0])
            for patch in cover([*(row.attr for row in e.free), *arg.axes]):
                entries = []
                for full in patch.entries:
                    outer, inner = dict(zip(e.free, full)), full[lead:]
                    target = self._position((yield targets, inner[:1], outer), e.axes[0], e.attr)
                    entries.append((_place(e, (target, *inner[1:]), outer), _real((yield arg, inner, outer))))
                rules.append(Rule.of(patch.loops, entries))
            self._new_stage(e, rules)
        return self._read(e, index, rows)

    def _derivative(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        (arg,), step = e.args, e.attr
        if step not in self._derivatives:
            self._derivatives[step] = Derivatives(self.source(step), step.size)
        value = _real((yield arg, index[: arg.ndim], rows))
        column = flatten(index[arg.ndim :], _sizes(step.axes))
        return self._derivatives[step].slope(value, column, scalar=not arg.axes and not arg.free)


def _place(e: Expr, index: Index, rows: Rows) -> Node:
    return flatten([*(rows[row] for row in e.free), *index], _sizes([*(row.attr for row in e.free), *e.axes]))


def _lanes(e: Expr) -> tuple[tuple[Loop, ...], recurrences.Place]:
    """Loops over the matrices of a stage, and the places of one matrix's entries."""
    axes = [*(row.attr for row in e.free), *e.axes]
    lanes = tuple(Loop.over(axis.size) for axis in axes[:-2])
    return lanes, lambda i, j: flatten([*(lane.index for lane in lanes), i, j], _sizes(axes))


def _piece(axis: Axis) -> Axis:
    return Axis(1, Role.ENTRIES) if axis.size == 1 else axis


def _loops_in(indices: Sequence[Node]) -> set[Node]:
    return set(walk.nodes(indices))


def _renamed(index: Index, old: Sequence[Loop], new: Sequence[Loop]) -> Index:
    return index if old is new else tuple(walk.substitute(index, {a.index: b.index for a, b in zip(old, new)}))
