"""Stages as parallel loops. No two threads ever add to one entry, so there are no atomics and no varying bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from caspar.compiler.codegen.column_sums import column_sums, sums_columns
from caspar.compiler.codegen.contractions import Multiplier, contractions
from caspar.compiler.codegen.factorisations import MatrixOperations, change_of_matrix, reads_lower_triangle
from caspar.compiler.codegen.fusion import LARGE, fused
from caspar.compiler.codegen.pass_kernel import PassKernel
from caspar.compiler.codegen.passes import Pass, in_passes
from caspar.compiler.codegen.row_kernel import RowKernel
from caspar.compiler.codegen.rows import (
    FEW,
    Rows,
    by_stride,
    count,
    covers,
    each_row,
    fill,
    one_to_one,
    placing_loops,
    rows_at,
)
from caspar.execution.setup import Setup, named_in, unchecked
from caspar.execution.steps import InvertScatter
from caspar.ir.implicit import Solved
from caspar.ir.private import Private, private_sources, roots_with_private
from caspar.ir.program import language
from caspar.ir.program.language import (
    Buffer,
    Local,
    Var,
    across,
    lane_sum,
    parallel,
    serial,
    teams,
    when,
)
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F64, INT, REAL, Node, Type, cast, const, make, maximum
from caspar.ir.stages import Loop, Rule, Source, Stage, Stored, row_count, sources, stages, upstream
from caspar.linalg.dense import estimate

Loader = Callable[[Node], Node]
#: A stencil of up to this many entries is added up in one pass for each, with no table.
STENCIL = 4


class Stages:
    """Stages the evaluation of finished stages. Intermediate results share buffers wherever their lives allow."""

    def __init__(self, setup: Setup, real: Type = F64, operations: MatrixOperations | None = None) -> None:
        self.setup, self.real = setup, real
        #: The precision of matrix products.
        self.products = F64
        self._spare: list[Buffer] = []
        #: It keeps factorisations, which others may share.
        self.operations = operations or MatrixOperations(setup)
        self._loaders: dict[Source, Loader] = {}
        self._exact: set[Stored] = set()
        self._tables: dict[Hashable, tuple[Buffer, Buffer]] = {}

    def run(
        self, targets: Sequence[Stage], loaders: Mapping[Source, Loader], into: Sequence[Buffer] = ()
    ) -> list[Buffer]:
        """The buffers that hold the targets, which may be given as `into`.

        `loaders` says how to load the sources that are not the model's data.
        """
        targets = fused(targets)
        targets = in_passes(targets) if language.current().cheap_calls and self.real == F64 else targets
        order, self._loaders = [x for x in stages(targets) if not isinstance(x, Private)], dict(loaders)
        roots = {stage: roots_with_private(stage) for stage in order}
        self._exact = named_in(x for stage in order for x in walk.nodes(roots[stage]) if x.op == "checked")
        last_use = {source: stage for stage in order for source in sources(roots[stage])}
        buffers: dict[Source, Buffer] = {}
        kept, given = self.operations.begin(), dict(zip(targets, into))
        for stage in order:
            if isinstance(stage, Solved):
                self._loaders[stage] = self.operations.solutions(stage, buffers).__getitem__
            elif stage.operation and not stage.operation.is_linear:
                self._loaders[stage] = self.operations.result(stage, buffers).__getitem__
            else:
                buffer = given.get(stage) or self._borrow(stage.size, self.real if stage.tiled else F64)
                buffers[stage] = buffer
                self._loaders[stage] = buffer.__getitem__
                self._stage(stage, buffer)
            self._spare += [buffers.pop(x) for x in list(buffers) if last_use.get(x) is stage and x not in targets]
        return [(buffers | kept)[target] for target in targets]

    def _stage(self, stage: Stage, out: Buffer) -> None:
        """Nothing is cleared if the first to write a large stage covers it."""
        if isinstance(stage, Pass):
            for whole in stage.rules:
                self.setup.check_indices(whole.roots, whole.loops)
            return PassKernel(stage, out, self._at).run()
        if change := change_of_matrix(stage):
            self._stage(change, out)
            self._spare.append(spare := self._borrow(stage.size, F64))
            return self.operations.sandwich(stage, out, spare)
        blank = not stage.tiled

        def is_first(indices: Sequence[Node], loops: Sequence[Loop], may_be: bool = True) -> bool:
            nonlocal blank
            first = blank and may_be and stage.combine == "add" and covers(indices, loops, stage.size)
            if blank and not first:
                fill(out, stage.size, 0.0 if stage.combine == "add" else -math.inf)
            blank = False
            return first

        lower = reads_lower_triangle(stage)
        for whole in stage.rules:
            self.setup.check_indices(whole.roots, whole.loops)
            if private_sources(whole.values):
                RowKernel(whole, self._at, self._loaders, self.setup).run(out)
                continue
            found, rule = contractions(whole) if stage.combine == "add" else ([], whole)
            for product in found:
                first = is_first(product.indices, product.placing)
                Multiplier(self._at, self._borrow, self._spare.append).run(product, out, first, self.products, lower)
            if rule.values:
                worthwhile = count(rule.loops) >= LARGE or language.current().teams == 1
                plain = worthwhile and not rule.direction and len(set(rule.indices)) == len(rule.indices)
                self._rule(
                    replace(stage, tiled=True) if is_first(rule.indices, rule.loops, plain) else stage, rule, out
                )
        is_first((), ())
        if stage.operation:
            self.operations.apply(stage, out)

    def _borrow(self, size: Node, type: Type) -> Buffer:
        """A small result would keep a large buffer from its like, or two small buffers might each grow large."""
        large = estimate(size) >= LARGE
        buffer = next((x for x in self._spare if x.type == type and (estimate(x.size) >= LARGE) == large), None)
        if buffer is None:
            return Buffer("stage", type, size)
        self._spare.remove(buffer)
        buffer.size = maximum(buffer.size, size)
        return buffer

    def _at(self, roots: Sequence[Node], rows: Rows) -> list[Node]:
        """A template at one row."""

        def load(node: Node) -> Node:
            if node.op != "read":
                return unchecked(rows.get(node, node))
            real = F64 if getattr(node.value, "array", None) in self._exact else self.real  # indices need every digit
            loaded = (
                self._loaders[node.value](node.args[0]) if node.value in self._loaders else self.setup.load(node, real)
            )
            return cast(loaded, real) if loaded.type >= REAL else loaded

        return walk.transform(roots, load)

    def _rule(self, stage: Stage, rule: Rule, out: Buffer) -> None:
        def write(index: Node, value: Node) -> None:
            out[index] = value if stage.tiled else make(stage.combine, out[index], value)

        def write_row(rows: Rows) -> None:
            computed = self._at(rule.roots, rows)
            for template, index, value in zip(rule.indices, computed, computed[len(rule.indices) :]):
                if rows and not rest and rows.keys().isdisjoint(walk.nodes([template])):
                    out.reduce(index, stage.combine, value)
                else:
                    write(index, value)

        placing = placing_loops(rule)
        apart = placing if not rule.direction and one_to_one(rule.indices, placing) else list(rule.apart)
        rest = [loop for loop in rule.loops if loop not in apart]
        if not rest:
            each_row(by_stride(apart, rule.indices[0]) if _is_matrix(rule) else apart, write_row)
        elif rule.direction and _has_wide_steps(rule.indices, apart, rest):
            self._step_by_step(apart, rest, rule.direction, write_row)
        elif rule.direction or (apart and len(apart) < len(placing)):
            self._in_order(apart, rest, rule.direction, write_row)
        elif not placing:
            indices = self._at(rule.indices, {})

            def reduce_row(rows: Rows) -> None:
                for index, value in zip(indices, self._at(rule.values, rows)):
                    out.reduce(index, stage.combine, value)

            each_row(rest, reduce_row)
        elif apart and stage.combine == "add" and sums_columns(rule, apart, rest):
            self._column_sums(rule, apart[0], rest, write)
        elif apart:
            self._sums(stage.combine, rule, apart, rest, write)
        elif any(x in self._loaders and not isinstance(x, Stage) for x in upstream(sources(rule.indices))):
            self._in_order([], rest, 0, write_row)  # set-up cannot sort what follows the point
        else:
            self._scatter(stage, rule, placing, out)

    def _in_order(self, apart: list[Loop], rest: list[Loop], direction: int, body: Callable[[Rows], None]) -> None:
        with parallel(row_count(apart), row_count(apart + rest)) as i, ExitStack() as nest:
            rows = rows_at(apart, i)
            for loop in rest:
                step = nest.enter_context(serial(0, loop.count))
                rows[loop.index] = step if direction >= 0 else loop.count - 1 - step
            body(rows)

    def _step_by_step(self, apart: list[Loop], rest: list[Loop], direction: int, body: Callable[[Rows], None]) -> None:
        """A kernel for each step of a recurrence."""
        steps, done = rest[0], Var(INT)
        done.set(0)
        with language.loop(lambda: done < steps.count):
            step = done.node() if direction > 0 else steps.count - 1 - done
            each_row([*apart, *rest[1:]], lambda rows: body(rows | {steps.index: step}))
            done.set(done + 1)

    def _sums(
        self, op: str, rule: Rule, apart: list[Loop], rest: list[Loop], write: Callable[[Node, Node], None]
    ) -> None:
        """Each entry is a sum of its own: a team takes it if it is long, and a thread if not."""
        trips, rows_in_all = row_count(rest), row_count(apart + rest)
        by_team = op == "add" and math.prod(loop.index.value or FEW + 1 for loop in rest) > FEW
        with ExitStack() as kernel:
            if by_team:
                i, lane = kernel.enter_context(teams(row_count(apart), rows_in_all))
            else:
                i = kernel.enter_context(parallel(row_count(apart), rows_in_all))
            rows = rows_at(apart, i)
            sums = [Local(F64, 0.0 if op == "add" else -math.inf) for _ in rule.values]
            with across(lane, 0, trips) if by_team else serial(0, trips) as k:
                for x, value in zip(sums, self._at(rule.values, rows | rows_at(rest, k))):
                    x.set(make(op, x, value))
            results = [lane_sum(x) if by_team else x.node() for x in sums]
            with when(lane.eq(0) if by_team else True):
                for index, result in zip(self._at(rule.indices, rows), results):
                    write(index, result)

    def _column_sums(self, rule: Rule, column: Loop, rest: list[Loop], write: Callable[[Node, Node], None]) -> None:
        def values(i: Node, j: Node) -> list[Node]:
            return self._at(rule.values, rows_at(rest, i) | {column.index: j})

        def write_sums(j: Node, sums: list[Node]) -> None:
            for index, x in zip(self._at(rule.indices, {column.index: j}), sums):
                write(index, x)

        column_sums(row_count(rest), column.count, len(rule.values), values, write_sums)

    def _scatter(self, stage: Stage, rule: Rule, placing: list[Loop], out: Buffer) -> None:
        """Each row stores its values; then each entry gathers its own, through a table sorted at set-up."""
        rows, row = row_count(placing), const(0)
        for loop in placing:
            row = row * loop.count + loop.index
        places = tuple(rows * k + row for k in range(len(rule.values)))
        sent = Stage(rows * len(places), combine=stage.combine, tiled=len(placing) == len(rule.loops))
        values = self._borrow(sent.size, F64)
        if not sent.tiled:
            fill(values, sent.size, 0.0)
        self._rule(sent, Rule(rule.loops, places, rule.values, tuple(placing)), values)
        if len(places) <= STENCIL and all(one_to_one([index], placing) for index in rule.indices):
            for index, place in zip(rule.indices, places):

                def add(rows: Rows, roots: Sequence[Node] = (index, place)) -> None:
                    to, origin = self._at(roots, rows)
                    out[to] = out[to] + values[origin]

                each_row(placing, add)
        else:
            first, order = self._sorted(rule.indices, tuple(placing), stage.size)
            with parallel(stage.size, stage.size + sent.size) as i:
                gathered = Local(F64, out[i])
                with serial(first[i], first[i + 1]) as k:
                    gathered.set(gathered + values[order[k]])
                out[i] = gathered
        self._spare.append(values)

    def _sorted(self, indices: tuple[Node, ...], placing: tuple[Loop, ...], size: Node) -> tuple[Buffer, Buffer]:
        """Where each entry's values start, and their order. Derivatives of one stage scatter alike, and share these."""
        key = (indices, placing, size)
        if key not in self._tables:
            first, order = self._tables[key] = Buffer("first", INT, given=True), Buffer("order", INT, given=True)
            self.setup.step(InvertScatter(first, order, indices, placing, size), named_in(indices))
        return self._tables[key]


def _is_matrix(rule: Rule) -> bool:
    return len(rule.loops) > 1 and count(rule.loops) >= LARGE


def _has_wide_steps(indices: Sequence[Node], apart: Sequence[Loop], rest: Sequence[Loop]) -> bool:
    """Whether one step of a recurrence writes each entry once, and more entries than there are lanes to share."""
    lanes, width = (math.prod(loop.index.value or math.inf for loop in loops) for loops in (apart, rest[1:]))
    return len(indices) == 1 and width > max(lanes, FEW) and one_to_one(indices, [*apart, *rest[1:]])
