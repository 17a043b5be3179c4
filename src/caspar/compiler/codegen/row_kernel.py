"""All the private stages of a row in one kernel, with a lane for each row.

A team keeps the entries of its rows side by side, so every load and store is a whole register, and a weight that all
rows share is loaded once for them. No lane reads what another wrote.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

from caspar.compiler.codegen.rows import Rows, covers
from caspar.compiler.structure.hoisting import hoist
from caspar.execution.setup import Setup, found_size
from caspar.execution.steps import CountThreads
from caspar.ir.factorisations import Job
from caspar.ir.private import Private, loops_in, private_sources, private_stages, trips
from caspar.ir.program.language import Buffer, Local, current, serial, team_count, teams, when
from caspar.ir.program.matrices import Matrix
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F64, Node, Scalar, const, make, maximum, minimum
from caspar.ir.stages import Loop, Rule, Source
from caspar.linalg.dense import lane_lu

#: So many sums are kept in registers at a time, unless their template would pass so many operations.
TILE, LONGEST_TILE = 8, 240
#: How many teams keep a GPU busy. Each needs memory for the private stages, and on a CPU keeps that in its cache.
GPU_TEAMS = 1024


def takes_directions_in_turn() -> bool:
    """Whether one direction may use those before it. If none does, a GPU's spare teams share out a row's."""
    return current().cheap_calls or current().teams is not None


class RowKernel:
    """For a `rule` that copies from private stages. `at` evaluates a template with `loaders`, which this extends."""

    def __init__(
        self, rule: Rule, at: Callable[[Sequence[Node], Rows], list[Node]], loaders: dict[Source, Any], setup: Setup
    ) -> None:
        self._rule, self._at, targets = rule, at, private_sources(rule.roots)
        for stage in private_stages(targets):
            for own in stage.rules:
                setup.check_indices(own.roots, (*stage.outer, *own.loops))
        hoist(targets, differentiable=False)
        self._stages = private_stages(targets)
        *starts, self._width = accumulate((stage.size.value for stage in self._stages), initial=0)
        self._starts = dict(zip(self._stages, starts))
        self._row, *self._directions = max((stage.outer for stage in targets), key=len)
        program = current()
        wanted = const(program.teams or GPU_TEAMS)
        if program.cheap_calls and not program.teams:
            setup.step(CountThreads(wanted := found_size()))
        self._blocks = team_count(self._row.count)
        looks_back = any(loops_in(own.indices, self._directions) for stage in self._stages for own in stage.rules)
        most = 1 if program.cheap_calls or (looks_back and takes_directions_in_turn()) else trips(self._directions)
        self._shares = maximum(minimum(wanted // maximum(self._blocks, 1), most), 1) if most > 1 else const(1)
        self._teams = minimum(self._blocks * self._shares, wanted)
        self._memory = Buffer("private", F64, self._teams * (self._width * program.lanes))
        self._first = const(0)
        loaders |= {stage: partial(self._load, stage) for stage in self._stages}

    def run(self, out: Buffer) -> None:
        lanes, count, directions = current().lanes, self._row.count, trips(self._directions)
        work = sum(trips(stage.outer[1:]) * trips(rule.loops) for stage in self._stages for rule in stage.rules)
        size = sum(len(stage.rules) for stage in self._stages)
        jobs = self._blocks * self._shares
        with teams(self._teams, count * (work // size + 1)) as (team, lane):
            self._first = team * (self._width * lanes) + lane
            with serial(team * jobs // self._teams, (team + 1) * jobs // self._teams) as job:
                row, share = job // self._shares * lanes + lane, job % self._shares
                rows = {self._row.index: minimum(row, count - 1)}  # spare lanes repeat the last row, and need no mask
                self._evaluate([stage for stage in self._stages if len(stage.outer) == 1], rows)
                with serial(share * directions // self._shares, (share + 1) * directions // self._shares) as direction:
                    rows |= {loop.index: direction for loop in self._directions}
                    self._evaluate([stage for stage in self._stages if len(stage.outer) > 1], rows)
                    inner = self._rule.loops[1 + len(self._directions) :]
                    with when(row < count), _nest(inner, rows | {self._row.index: row}) as trip:
                        index, value = self._at(self._rule.roots, trip)
                        out[index] = value

    def _place(self, stage: Private, index: Scalar) -> Node:
        return self._first + (index + const(self._starts[stage])) * current().lanes

    def _load(self, stage: Private, index: Scalar) -> Node:
        return self._memory[self._place(stage, index)]

    def _evaluate(self, order: Sequence[Private], rows: Rows) -> None:
        for stage in order:
            if stage.operation and not stage.operation.is_linear:
                self._operate(stage)
                continue
            covered = stage.tiled or any(_covers(rule, stage) for rule in stage.rules[:1])
            if not covered:
                with serial(0, stage.size) as i:
                    self._memory[self._place(stage, i)] = _identity(stage)
            for k, rule in enumerate(stage.rules):
                for part in _tiles(rule):
                    self._add(stage, part, rows, first=stage.tiled or (covered and not k))
            if stage.operation:
                self._operate(stage)

    def _operate(self, stage: Private) -> None:
        """Factorise each of the row's matrices, or solve with it. Each one's swaps follow its factors."""
        assert stage.operation and stage.operand is not None
        (job, of, transposed, _), operand, lanes = stage.operation, stage.operand.value, current().lanes
        n, count = of.n, of.count // self._row.index.value

        def matrix(source: Private, start: Node, columns: int) -> Matrix:
            first = self._place(source, start)
            return Matrix(self._memory, const(n), const(columns), const(columns * lanes), const(lanes), first)

        with serial(0, count) as k:
            home = stage if job is Job.FACTORISE else operand
            factors, swaps = matrix(home, k * n * (n + 1), n), matrix(home, k * n * (n + 1) + n * n, 1)
            if job is Job.FACTORISE:
                with serial(0, n * n) as i:
                    self._memory[self._place(stage, k * n * (n + 1) + i)] = self._load(operand, k * n * n + i)
                lane_lu.factorise(factors, swaps)
            else:
                columns = stage.size.value // (count * n)
                lane_lu.solve(factors, swaps, matrix(stage, k * n * columns, columns), transposed)

    def _add(self, stage: Private, rule: Rule, rows: Rows, first: bool) -> None:
        placing = rule.loops if rule.direction else loops_in(rule.indices, rule.loops)
        summed = [loop for loop in rule.loops if loop not in placing]
        with _nest(placing, rows, rule.direction < 0) as trip:
            if summed:
                sums = [Local(F64, _identity(stage)) for _ in rule.values]
                with _nest(summed, trip) as term:
                    for total, value in zip(sums, self._at(rule.values, term)):
                        total.set(make(stage.combine, total, value))
                computed = [*self._at(rule.indices, trip), *(total.node() for total in sums)]
            else:
                computed = self._at(rule.roots, trip)
            for index, value in zip(computed, computed[len(rule.indices) :]):
                place = self._place(stage, index)
                self._memory[place] = value if first else make(stage.combine, self._memory[place], value)


def _identity(stage: Private) -> float:
    return 0.0 if stage.combine == "add" else -math.inf


def _covers(rule: Rule, stage: Private) -> bool:
    placing = loops_in(rule.indices, rule.loops)
    distinct = len(set(rule.indices)) == len(rule.indices) and all(map(_is_fixed, placing))
    return distinct and not rule.direction and covers(rule.indices, placing, stage.size)


def _is_fixed(loop: Loop) -> bool:
    """Any other loop has a count that follows from the direction."""
    return not loop.count.args


@contextmanager
def _nest(loops: Sequence[Loop], rows: Rows, backwards: bool = False) -> Iterator[Rows]:
    with ExitStack() as nest:
        counts = [loop.index.value if _is_fixed(loop) else walk.substitute([loop.count], rows)[0] for loop in loops]
        steps = {loop.index: nest.enter_context(serial(0, count)) for loop, count in zip(loops, counts)}
        yield rows | {index: index.value - 1 - step if backwards else step for index, step in steps.items()}


def _tiles(rule: Rule) -> list[Rule]:
    """A product's sums, several at a time: each entry of the vector is then loaded once for all of them."""
    placing = loops_in(rule.indices, rule.loops)
    if rule.direction or not placing or len(placing) == len(rule.loops) or not _is_fixed(placing[-1]):
        return [rule]
    split, others = placing[-1], tuple(loop for loop in rule.loops if loop is not placing[-1])
    width = max(min(TILE // len(rule.values), LONGEST_TILE // len(walk.nodes(rule.values))), 1)
    (whole, rest), parts = divmod(split.index.value, width), []
    for tiles, start, length in ((whole, 0, width), (1, whole * width, rest)):
        if tiles and length:
            loop = Loop.over(tiles)
            copies = [walk.substitute(rule.roots, {split.index: loop.index * width + start + k}) for k in range(length)]
            pairs = [pair for roots in copies for pair in zip(roots, roots[len(rule.indices) :])]
            parts.append(Rule((*others, loop), tuple(i for i, _ in pairs), tuple(x for _, x in pairs)))
    return parts
