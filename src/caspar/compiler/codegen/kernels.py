"""Stages as parallel loops. No two threads ever add to one entry, so there are no atomics and no varying bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack

from caspar.execution.setup import Setup, named_in, unchecked
from caspar.execution.steps import InvertScatter
from caspar.ir.program import language
from caspar.ir.program.language import (
    Buffer,
    Local,
    Var,
    across,
    current,
    lane_sum,
    lanes,
    parallel,
    serial,
    team_count,
    teams,
    when,
)
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import linear, unflatten
from caspar.ir.scalar.node import F64, INT, REAL, Node, Type, cast, const, make, maximum
from caspar.ir.stages import Loop, Rule, Source, Stage, Stored, is_single, reads, row_count, sources, stages, upstream

Loader = Callable[[Node], Node]
Rows = dict[Node, Node]
#: A loop this short wastes lanes if it is the one that they share.
FEW = 24
#: A stencil of up to this many entries is added up in one pass for each, with no table.
STENCIL = 4
#: On a CPU, from so many sums down the columns of a matrix on, each has one lane, so that neighbours load neighbours.
MANY_COLUMNS = 64


class Stages:
    """Stages the evaluation of finished stages. Intermediate results share buffers wherever their lives allow."""

    def __init__(self, setup: Setup, real: Type = F64) -> None:
        self.setup, self.real = setup, real
        self._spare: list[Buffer] = []
        self._loaders: dict[Source, Loader] = {}
        self._exact: set[Stored] = set()
        self._tables: dict[Hashable, tuple[Buffer, Buffer]] = {}

    def run(self, targets: Sequence[Stage], loaders: Mapping[Source, Loader]) -> list[Buffer]:
        """The buffers that hold the targets. `loaders` says how to load the sources that are not the model's data."""
        order, self._loaders = stages(targets), dict(loaders)
        roots = {stage: [x for rule in stage.rules for x in rule.roots] for stage in order}
        self._exact = named_in(x for stage in order for x in walk.nodes(roots[stage]) if x.op == "checked")
        last_use = {source: stage for stage in order for source in sources(roots[stage])}
        buffers: dict[Source, Buffer] = {}
        for stage in order:
            buffer = buffers[stage] = self._borrow(stage.size, self.real if stage.tiled else F64)
            self._loaders[stage] = buffer.__getitem__
            if not stage.tiled:
                fill(buffer, stage.size, 0.0 if stage.combine == "add" else -math.inf)
            for rule in stage.rules:
                self.setup.check_indices(rule.roots, rule.loops)
                self._rule(stage, rule, buffer)
            self._spare += [buffers.pop(x) for x in list(buffers) if last_use.get(x) is stage and x not in targets]
        return [buffers[target] for target in targets]

    def _borrow(self, size: Node, type: Type) -> Buffer:
        buffer = next((spare for spare in self._spare if spare.type == type), None)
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

        used = set(walk.nodes(rule.indices))
        placing = [loop for loop in rule.loops if loop.index in used]
        apart = placing if not rule.direction and one_to_one(rule.indices, placing) else list(rule.apart)
        rest = [loop for loop in rule.loops if loop not in apart]
        if not rest:
            each_row(apart, write_row)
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
        elif apart:
            self._sums(stage.combine, rule, apart, rest, write)
        elif any(x in self._loaders and not isinstance(x, Stage) for x in upstream(sources(rule.indices))):
            self._in_order([], rest, 0, write_row)  # set-up cannot sort what follows the point
        else:
            self._scatter(stage, rule, placing, out)

    def _in_order(self, apart: list[Loop], rest: list[Loop], direction: int, body: Callable[[Rows], None]) -> None:
        with parallel(row_count(apart), row_count(apart + rest)) as i, ExitStack() as nest:
            rows = _rows(apart, i)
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
        by_lane = by_team and current().cheap_calls and _sums_columns(rule, apart, rest)
        by_team &= not by_lane
        with ExitStack() as kernel:
            if by_team:
                i, lane = kernel.enter_context(teams(row_count(apart), rows_in_all))
            elif by_lane:
                team, lane = kernel.enter_context(teams(team_count(row_count(apart)), rows_in_all))
                i = team * current().lanes + lane
                kernel.enter_context(when(i < row_count(apart)))
            else:
                i = kernel.enter_context(parallel(row_count(apart), rows_in_all))
            rows = _rows(apart, i)
            sums = [Local(F64, 0.0 if op == "add" else -math.inf) for _ in rule.values]
            with across(lane, 0, trips) if by_team else serial(0, trips) as k:
                for total, value in zip(sums, self._at(rule.values, rows | _rows(rest, k))):
                    total.set(make(op, total, value))
            results = [lane_sum(total) if by_team else total.node() for total in sums]
            with when(lane.eq(0) if by_team else True):
                for index, result in zip(self._at(rule.indices, rows), results):
                    write(index, result)

    def _scatter(self, stage: Stage, rule: Rule, placing: list[Loop], out: Buffer) -> None:
        """Each row stores its values; then each entry gathers its own, through a table sorted at set-up."""
        count, row = row_count(placing), const(0)
        for loop in placing:
            row = row * loop.count + loop.index
        places = tuple(count * k + row for k in range(len(rule.values)))
        sent = Stage(count * len(places), combine=stage.combine, tiled=len(placing) == len(rule.loops))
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
                total = Local(F64, out[i])
                with serial(first[i], first[i + 1]) as k:
                    total.set(total + values[order[k]])
                out[i] = total
        self._spare.append(values)

    def _sorted(self, indices: tuple[Node, ...], placing: tuple[Loop, ...], size: Node) -> tuple[Buffer, Buffer]:
        """Where each entry's values start, and their order. Derivatives of one stage scatter alike, and share these."""
        key = (indices, placing, size)
        if key not in self._tables:
            first, order = self._tables[key] = Buffer("first", INT, given=True), Buffer("order", INT, given=True)
            self.setup.step(InvertScatter(first, order, indices, placing, size), named_in(indices))
        return self._tables[key]


def _sums_columns(rule: Rule, apart: Sequence[Loop], rest: Sequence[Loop]) -> bool:
    """Whether what the rule reads from matrices lies side by side for neighbouring sums, as in Aᵀu."""
    if len(apart) > 1 or (apart[0].index.value or 0) < MANY_COLUMNS:
        return False
    column, rows = apart[0].index, {loop.index for loop in rest}
    indices = [(read.args[0], set(walk.nodes(read.args))) for read in reads(rule.values)]
    strides = [linear(index)[0].get(column) for index, parts in indices if column in parts and rows & parts]
    return set(strides) == {1}


def _has_wide_steps(indices: Sequence[Node], apart: Sequence[Loop], rest: Sequence[Loop]) -> bool:
    """Whether one step of a recurrence writes each entry once, and more entries than there are lanes to share."""
    lanes, width = (math.prod(loop.index.value or math.inf for loop in loops) for loops in (apart, rest[1:]))
    return len(indices) == 1 and width > max(lanes, FEW) and one_to_one(indices, [*apart, *rest[1:]])


def fill(buffer: Buffer, size: Node, value: float) -> None:
    if is_single(size):
        buffer[0] = value
    else:
        with lanes(size) as i:
            buffer[i] = value


def _rows(loops: Sequence[Loop], position: Node) -> Rows:
    return dict(zip((loop.index for loop in loops), unflatten(position, [loop.count for loop in loops])))


def each_row(loops: Sequence[Loop], body: Callable[[Rows], None]) -> None:
    """A lane for each row. The last loop runs along the lanes, so that neighbours load neighbours."""
    if not loops:
        return body({})
    *outer, last = loops
    if not outer or (last.index.value or FEW + 1) <= FEW:
        with lanes(row_count(loops)) as i:
            return body(_rows(loops, i))
    across_last = team_count(last.count)
    with teams(row_count(outer) * across_last, row_count(loops)) as (team, lane):
        i = team % across_last * current().lanes + lane
        with when(i < last.count):
            body(_rows(outer, team // across_last) | {last.index: i})


def one_to_one(indices: Sequence[Node], loops: Sequence[Loop]) -> bool:
    """Whether different rows surely write different entries: the loops are the digits of one mixed-radix number."""
    forms = [linear(index) for index in indices]
    if not forms or any(atoms != forms[0][0] for atoms, _ in forms):
        return False
    atoms, counters = forms[0][0], {loop.index for loop in loops}
    if not counters <= set(atoms) or not counters.isdisjoint(walk.nodes(set(atoms) - counters)):
        return False
    span: float = max(offset for _, offset in forms) - min(offset for _, offset in forms) + 1
    for counter in sorted(counters, key=lambda counter: abs(atoms[counter])):
        if abs(atoms[counter]) < span:
            return False
        span += abs(atoms[counter]) * (math.inf if counter.value is None else counter.value - 1)
    return True
