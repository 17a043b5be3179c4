"""From array expressions to scalar templates. Whatever must look at many rows at once becomes a stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.lower import recurrences
from caspar.compiler.lower.implicit import ImplicitLowering
from caspar.compiler.lower.indices import Index, Rows, Step, as_real, count_of, sizes_of
from caspar.compiler.lower.unrolling import every_entry, unroll_plan
from caspar.errors import ModelError
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.node import ONE, ZERO, Node, building, const, make, maximum, minimum, node_of
from caspar.ir.stages import Loop, Rule, Stage, runtime_size
from caspar.model.axis import SHORT, Axis, AxisKind, Size, as_size
from caspar.model.duplicates import merge_duplicates
from caspar.model.expr import Constant, Expr, Formula
from caspar.model.rolling.reroll import Rolling
from caspar.model.rolling.template import Places
from caspar.model.symbols import Offset, Symbol


class Lowering(ImplicitLowering):
    def __init__(self, unknowns: Sequence[Symbol] = (), entrywise: bool = False) -> None:
        super().__init__(unknowns, entrywise)
        self._derivatives: dict[Offset, Derivatives] = {}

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
            nests, place = unroll_plan(e.axes), self._placing(placed[k].start if placed else size, e)
            for nest in nests:
                key = tuple(loop.index.value if loop.index.value is not None else loop.count for loop in nest.loops)
                loops, pairs = rules.setdefault((bool(placed and placed[k].partial), *key), (nest.loops, []))
                entries = [_renamed(index, nest.loops, loops) for index in nest.entries]
                pairs += [(place(index), as_real(self.entry(e, index))) for index in entries]
            size = size + (count_of(e.axes) if any(nest.loops for nest in nests) else e.size)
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
            return lambda index: flatten(index, sizes_of(e.axes)) + start
        first, stride, table = start
        number = node_of if table is None else self.source(Constant(table)).read
        return lambda index: number(index[0]) * stride + first + flatten(index[1:], sizes_of(e.axes[1:]))

    # Operations that may need a stage. Inside a vmap, its rows become leading axes of the stage.

    def _read(self, e: Expr, index: Index, rows: Rows) -> Node:
        return self._stages[e].read(_place(e, index, rows))

    def _fill(self, e: Expr, arg: Expr, kept: Sequence[int]) -> Step[list[Rule]]:
        """Rules that send each entry of arg to the entry of e given by the axes that are kept."""
        rules, lead = [], len(e.free)
        for nest in unroll_plan([*(row.attr for row in e.free), *arg.axes]):
            entries = []
            for index in nest.entries:
                rows = dict(zip(e.free, index))
                value = yield arg, index[lead:], rows
                entries.append((_place(e, tuple(index[lead + k] for k in kept), rows), as_real(value)))
            used = walk.nodes(i for index in nest.entries for i in (*index[:lead], *(index[lead + k] for k in kept)))
            apart = tuple(loop for loop in nest.loops if loop.index in used)
            rules.append(Rule(nest.loops, tuple(i for i, _ in entries), tuple(v for _, v in entries), apart))
        return rules

    def _new_stage(self, e: Expr, rules: list[Rule], **options: Any) -> Stage:
        self._stages[e] = Stage(count_of([*(row.attr for row in e.free), *e.axes]), rules, **options)
        return self._stages[e]

    def _buffer(self, e: Expr, index: Index, rows: Rows, content: Expr | None = None) -> Step[Node]:
        if e not in self._stages:
            if content is not None:  # go over a concatenation piece by piece, whatever it was broadcast with
                axes = list(e.axes)
                axes[e.attr] = Axis(axes[e.attr].size, parts=tuple(_piece(p.axes[e.attr]) for p in e.args))
                content = Formula(e.op, e.args, e.attr, tuple(axes))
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
                values.append(as_real((yield arg, tuple(full[k] for k in range(arg.ndim)), rows)))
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
            value = as_real((yield arg, index, rows))
            if index[k].value == 0:
                return value
            return make(op, (yield e, (*index[:k], index[k] - 1, *index[k + 1 :]), rows), value)
        if e not in self._stages:
            terms = Stage(count_of([*(row.attr for row in e.free), *e.axes]), tiled=True)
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
                    start.append((_place(e, (const(k), *inner), {}), as_real((yield state, inner, {}))))
                value = yield following, (step.index, *inner), {}
                later.append((_place(e, (step.index + len(given), *inner), {}), as_real(value)))
            stage.rules = [Rule.of((), start), Rule.of((step,), later, direction=1)]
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
        (matrix,), n, complete = e.args, e.shape[-1], e.op == "pivot_columns"
        work = Formula("buffer", [matrix], None, (*matrix.axes[:-2], Axis(n + recurrences.NOTES), Axis(n)))
        if e not in self._stages:
            rules = yield from self._fill(work, matrix, range(work.ndim))
            stage = self._stages[e] = self._new_stage(work, rules, discrete=True)
            stage.rules.append(recurrences.search(stage, *_lanes(work), n, complete))
        order = n + (recurrences.COLUMNS if complete else recurrences.ROWS) + recurrences.ORDER
        return self._stages[e].read(_place(work, (*index[:-1], const(order), index[-1]), rows))

    _pivot_columns = _pivot_rows

    def _segment_sum(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        if e not in self._stages:
            (arg, targets), rules, lead = e.args, [], len(e.free)
            self._same_size(arg.axes[0], targets.axes[0])
            for nest in unroll_plan([*(row.attr for row in e.free), *arg.axes]):
                entries = []
                for full in nest.entries:
                    outer, inner = dict(zip(e.free, full)), full[lead:]
                    target = self._position((yield targets, inner[:1], outer), e.axes[0], e.attr)
                    entries.append((_place(e, (target, *inner[1:]), outer), as_real((yield arg, inner, outer))))
                rules.append(Rule.of(nest.loops, entries))
            self._new_stage(e, rules)
        return self._read(e, index, rows)

    def _derivative(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        (arg,), step = e.args, e.attr
        if step not in self._derivatives:
            self._derivatives[step] = Derivatives(self.source(step), step.size)
        value = as_real((yield arg, index[: arg.ndim], rows))
        column = flatten(index[arg.ndim :], sizes_of(step.axes))
        return self._derivatives[step].partial(value, column, scalar=not arg.axes and not arg.free)


def _place(e: Expr, index: Index, rows: Rows) -> Node:
    return flatten([*(rows[row] for row in e.free), *index], sizes_of([*(row.attr for row in e.free), *e.axes]))


def _lanes(e: Expr) -> tuple[tuple[Loop, ...], recurrences.Place]:
    """Loops over the matrices of a stage, and the places of one matrix's entries."""
    axes = [*(row.attr for row in e.free), *e.axes]
    lanes = tuple(Loop.over(axis.size) for axis in axes[:-2])
    return lanes, lambda i, j: flatten([*(lane.index for lane in lanes), i, j], sizes_of(axes))


def _piece(axis: Axis) -> Axis:
    return Axis(1, AxisKind.ENTRIES) if axis.size == 1 else axis


def _renamed(index: Index, old: Sequence[Loop], new: Sequence[Loop]) -> Index:
    return index if old is new else tuple(walk.substitute(index, {a.index: b.index for a, b in zip(old, new)}))
