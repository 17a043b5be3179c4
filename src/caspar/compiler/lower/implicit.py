"""`root`, `odeint` and `expm`, as `Solved` stages.

The function becomes scalar formulas. What they need from outside goes into the stage's operand: first each row's
scalars, and then the tables, which are the times and any array that is read at a computed index.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from caspar.compiler.implicit.equations import INSTANT, Equations, Table
from caspar.compiler.lower.factorisations import FactorLowering, loops_over
from caspar.compiler.lower.indices import Index, Rows, Step, as_real, count_of, sizes_of
from caspar.compiler.lower.inlining import Inlining
from caspar.compiler.lower.unrolling import every_entry
from caspar.errors import ModelError
from caspar.ir.implicit import Inputs, Solved, jet
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import flatten, unflatten
from caspar.ir.scalar.node import ONE, REAL, Node, cast, const, has_tangent, leaf, make, node_of, select
from caspar.ir.stages import Input, Rule, Source, Stage, Zeros, members_of, reads, sources, stages
from caspar.model import unrolled_elimination
from caspar.model.expr import Constant, Expr
from caspar.model.traversal import replace

#: An input may be left to the iteration as a formula of so many operations, if that saves directions.
RECOMPUTED = 20
#: The most numbers of `expm`'s matrix that are written out, unless they move.
WRITTEN_OUT = 64


class _Operand:
    """The inputs of all rows. Those that move are formulas in `rows`, the indices of the loops."""

    def __init__(self, e: Expr) -> None:
        self.loops, indices = loops_over(axes := [row.attr for row in e.free])
        self.rows, self.count, self.row = dict(zip(e.free, indices)), count_of(axes), flatten(indices, sizes_of(axes))
        self.stage = Inputs(const(0), tiled=True, discrete=True)
        self.tables: list[Table] = []
        self.moving: list[Node] = []

    def add(self, source: Source, shared: bool, rule: Rule, moving: Sequence[Node] = ()) -> Table:
        """The rule fills one row's table. Its first entries are the `moving` ones."""
        table = Table(source, self.stage.size, const(0) if shared else source.size, len(self.moving), len(moving))
        loops = rule.loops if shared else (*self.loops, *rule.loops)
        self.stage.add(Rule(loops, tuple(table.place(self.row, i) for i in rule.indices), rule.values, loops))
        self.stage.size += source.size * (1 if shared else self.count)
        self.moving += moving
        self.tables.append(table)
        return table


class _Lowered(NamedTuple):
    operand: _Operand
    #: Where times move: their table, and the input that stands for the factor by which time is stretched.
    stretched: tuple[Table, Node] | None


class ImplicitLowering(FactorLowering):
    def __init__(self, unknowns: Sequence[Any], entrywise: bool) -> None:
        super().__init__(unknowns, entrywise)
        #: Whether this lowers such a function, whose stages will all be written out.
        self._written_out = False
        self._lowered: dict[Stage, _Lowered] = {}
        self._moving: dict[Any, bool] = {}
        self._in_row: dict[tuple[Any, ...], list[Node]] = {}

    def _by_entries(self, e: Expr) -> Expr:
        if self._written_out and e.op == "solve":
            return unrolled_elimination.solve(*e.args)
        return super()._by_entries(e)

    def _implicit(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        if e not in self._stages:
            self._stages[e] = yield from self._solved(e)
        stage, own = self._stages[e], [rows[row] for row in e.free]
        (operand, stretched), outer = self._lowered[stage], sizes_of([row.attr for row in e.free])
        if (key := (stage, *own)) not in self._in_row:
            renamed = {a: b for a, b in zip(operand.rows.values(), own) if a.op != "const"}
            self._in_row[key] = walk.substitute(operand.moving, renamed) if renamed else operand.moving
        inputs = self._in_row[key]
        if stretched:  # to move one time is to stretch all that comes before it
            times, stretch = stretched
            elapsed = as_real((yield e.args[1], index[:1], rows)) - as_real((yield e.args[1], (const(0),), rows))
            factor = select(index[0].eq(0), 0.0, 1 / operand.stage.read(times.place(flatten(own, outer), index[0])))
            inputs = [factor * elapsed if x is stretch else x for x in inputs]
        return jet(stage.read(flatten([*own, *index], [*outer, *sizes_of(e.axes)])), (), inputs)

    def _solved(self, e: Expr) -> Step[Solved]:
        from caspar.compiler.implicit.kernel import run_on_host  # which few models need

        body, operand = e.attr, _Operand(e)
        n, state, time = body.bound[0].size, Source(const(body.bound[0].size)), Source(const(1))
        stretch, times, stretched = leaf(), None, False
        now = time.read(0)
        if body.kind == "odeint":
            times, first, stretched = yield from self._times(e.args[1], operand)
            now = first + (stretch * now if stretched else now)
        start = yield from self._start(e, operand)
        formula, nested = yield from self._formula(e, operand, state, now)
        roots = [*start, *(stretch * x if stretched else x for x in formula)]
        inner = {state, time, *(table.source for table in operand.tables), *nested}
        roots = self._with_scalars(roots, nested, operand, inner, stretch)
        count = count_of([*(row.attr for row in e.free), *e.axes])
        equations = Equations(
            body.kind, body.settings, operand.count, count, operand.stage.size, state, time, times, operand.tables,
            roots[:n], roots[n:], len(operand.moving), run_on_host,
        )  # fmt: skip
        # Values come with their slopes wherever those may be wanted, so that both rest on the same steps.
        stage = Solved.of(equations, int(bool(operand.moving)), operand.stage.read(0))
        self._lowered[stage] = _Lowered(operand, (times, stretch) if times and stretched else None)
        return stage

    def _times(self, times: Expr, operand: _Operand) -> Step[tuple[Table, Node, bool]]:
        """The table of the first time and of how much later the others are; the first time; and whether any moves."""
        loops, (i,) = loops_over(times.axes)
        first, later = as_real((yield times, (const(0),), operand.rows)), as_real((yield times, (i,), operand.rows))
        moves, elapsed = self._moves(later), later - first
        value = select(i.eq(0), first, select(elapsed.eq(0) & moves, INSTANT, elapsed))
        return operand.add(Source(count_of(times.axes)), not times.free, Rule(loops, (i,), (value,))), first, moves

    def _start(self, e: Expr, operand: _Operand) -> Step[list[Node]]:
        start, kind = e.args[0], e.attr.kind
        if (
            kind == "expm"
            and start.size > WRITTEN_OUT
            and not self._moves((yield from self._any_entry(start, operand)))
        ):
            yield from self._table(start, operand)
            return []
        values = yield from self._all_entries(start, operand)
        return [make("freeze", x) for x in values] if kind == "root" else values

    def _formula(self, e: Expr, operand: _Operand, state: Source, time: Node) -> Step[tuple[list[Node], list[Stage]]]:
        """The function in the state and in what it captures; and the operands of the iterations within it."""
        body = e.attr
        if body.kind == "expm":
            return [], []
        captured = dict(zip(body.formals, e.args[len(e.args) - len(body.formals) :]))
        numbers = {formal: x for formal, x in captured.items() if x.op == "number" or isinstance(x, Constant)}
        (result,), lowering = replace([body.result], numbers), type(self)((), entrywise=True)
        lowering._unknowns, lowering._written_out = {*body.bound, *body.formals}, True
        inlining = Inlining(body.kind)
        formula = inlining.of([as_real(lowering.entry(result, index)) for index in every_entry(result.axes)])
        self.equal_sizes |= lowering.equal_sizes
        values, tables = dict[Node, Node](), dict[Expr, Source]({body.bound[0]: state})
        everything = [*formula, *(x for stage in inlining.operands for x in stage.roots)]
        for read in (x for x in reads(everything) if isinstance(x.value, Input)):
            array, (index,) = captured.get(read.value.array, read.value.array), read.args
            if array in set(body.bound[1:]):
                values[read] = time
            elif index.op == "const" and array is not body.bound[0]:
                values[read] = as_real((yield array, unflatten(index, sizes_of(array.axes)), operand.rows))
            elif array not in tables:
                tables[array] = yield from self._table(array, operand)

        def bind(x: Node) -> Node:
            if x in values or x.op != "read" or not isinstance(x.value, Input):
                return values.get(x, x)
            return tables[captured.get(x.value.array, x.value.array)].read(x.args[0])

        def bound(roots: Sequence[Node]) -> list[Node]:
            return walk.transform(roots, bind)

        for stage in inlining.operands:
            stage.transform(bound)
        return bound(formula), inlining.operands

    def _any_entry(self, array: Expr, operand: _Operand) -> Step[Node]:
        return as_real((yield array, tuple(loops_over(array.axes)[1]), operand.rows))

    def _all_entries(self, array: Expr, operand: _Operand) -> Step[list[Node]]:
        values = []
        for index in every_entry(array.axes):
            values.append(as_real((yield array, index, operand.rows)))
        return values

    def _table(self, array: Expr, operand: _Operand) -> Step[Source]:
        loops, index = loops_over(array.axes)
        value = as_real((yield array, tuple(index), operand.rows))
        if (moves := self._moves(value)) and None in array.shape:
            raise ModelError("A table that depends on unknowns needs a fixed size within root or odeint")
        moving = (yield from self._all_entries(array, operand)) if moves else []
        rule = Rule(loops, (node_of(flatten(index, sizes_of(array.axes))),), (value,))
        return operand.add(Source(count_of(array.axes)), not array.free, rule, moving).source

    def _with_scalars(
        self, roots: list[Node], nested: list[Stage], operand: _Operand, inner: set[Source], stretch: Node
    ) -> list[Node]:
        """The roots and the nested operands read their inputs from a new table, the last."""
        everything = [*roots, *(x for stage in nested for x in stage.roots)]

        def is_inner(x: Node) -> bool:
            own = x.op == "read" and isinstance(x.value, Solved) and x.value not in self._lowered
            return own or x is stretch or (x.op == "read" and x.value in inner)

        order = walk.postorder(everything, lambda x: () if x in self._moving else x.args)
        inside = walk.dependents(order, is_inner)
        inputs = walk.frontier(everything, lambda x: x not in inside)
        # There may be fewer unknowns than formulas of them, as where a matrix has a few parameters.
        leaves = walk.frontier(inputs, lambda x: not self._moves(x) or x.op in ("read", "jet"))
        moving, fewer = ([x for x in cut if self._moves(x)] for cut in (inputs, leaves))
        if len(fewer) < len(moving) and len(walk.nodes(moving, set(leaves))) <= RECOMPUTED * len(moving):
            inputs, moving = leaves, fewer
        moving += [stretch] * (stretch in inside)
        inputs = [*moving, *(x for x in inputs if x.op != "const" and not self._moves(x))]
        values = tuple(ONE if x is stretch else as_real(x) for x in inputs) or (ONE,)
        source = Source(const(len(values)))
        operand.add(source, False, Rule((), tuple(map(const, range(len(values)))), values), moving)
        new = {x: source.read(k) if x.type >= REAL else cast(source.read(k), x.type) for k, x in enumerate(inputs)}
        for stage in nested:
            stage.transform(lambda own: walk.substitute(own, new))
        return walk.substitute(roots, new)

    def _moves(self, root: Node) -> bool:
        """Whether a derivative of it may be taken, and be other than zero."""
        known = self._moving
        for x in () if root in known else walk.nodes([root], known):
            if x.op == "read" and x not in known:
                known[x] = self._source_moves(x.value)
            elif x not in known:
                known[x] = has_tangent(x) and any(known[arg] for arg in x.args)
        return known[root]

    def _source_moves(self, source: Source) -> bool:
        if isinstance(source, Input):
            return members_of(source.array)[0] in self._unknowns
        if not isinstance(source, Stage) or not source.smooth:
            return isinstance(source, Zeros)
        for stage in () if source in self._moving else stages([source]):
            if stage not in self._moving:
                self._moving[stage] = stage.smooth and any(
                    self._source_moves(x) for x in sources(stage.roots) if x is not stage
                )
        return self._moving[source]
