"""K = L D Lᵀ in a fixed order: equilibration, static pivots, and Krylov refinement to make up for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext

from caspar.execution.binding import Binding
from caspar.execution.setup import Setup
from caspar.ir.program.language import (
    Buffer,
    Local,
    Procedure,
    Var,
    across,
    break_if,
    clear,
    current,
    lane_sum,
    lanes,
    loop,
    parallel,
    serial,
    teams,
    when,
)
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, F64, FALSE, INT, ZERO, Node, const, finite, maximum, minimum, select, sqrt
from caspar.ir.stages import Stored
from caspar.linalg.sparse import plan
from caspar.linalg.sparse.block import Block
from caspar.linalg.sparse.factor import Entry, factorise
from caspar.linalg.sparse.setup import LdlSetup, Pattern
from caspar.linalg.sparse.substitute import substitute
from caspar.linalg.sparse.tables import Jobs, Tables
from caspar.linalg.sparse.team import in_registers, is_simd

#: Refinement takes so many rounds at most, keeps so many directions, and goes down to this relative residual.
REFINEMENTS, DIRECTIONS, ACCURACY = 12, 5, 1e-12
#: It gives up after two rounds that together leave more than this share.
PROGRESS = 0.5


class SparseLdl:
    """Fill `entries` in the pattern's order and call `factor`; then fill `rhs` and call `solve`, any number of times.

    `positive` and `negative` count the pivots. `residual` is the norm of the equilibrated residual, relative to that of
    the right-hand side.

    A `definite` matrix, with a diagonal near 1, is neither equilibrated nor refined against, and sets none of those.
    Any other may have a `dense` block, which the pattern places. That must stay as it is from `factor` to `solve`.
    """

    def __init__(
        self,
        size: Node,
        count: Node,
        setup: Setup,
        pattern: Callable[[Binding], Pattern],
        needs: Iterable[Stored],
        definite: bool = False,
        dense: Block | None = None,
    ) -> None:
        self.entries = Buffer("entries", F64, count)
        self.rhs, self.solution = Buffer("rhs", F64, size), Buffer("solution", F64, size)
        # A state of their own, and sizes of their own, keep the procedures' text the same in every program.
        self._state = Buffer("state", F64, 0)
        self.positive, self.negative, self.residual = (Var(type, self._state) for type in (INT, INT, F64))
        #: A caller that can do with a larger residual than ACCURACY says so here. If it is infinite, none is measured.
        self.tolerance = Var(F64, self._state)
        #: Added to the equilibrated diagonal of the positive rows. It is in the factors alone: refinement undoes it.
        self.regularisation = Var(F64, self._state)
        #: A long factorisation is `cut_short` once this holds, if it is set before `factor` is staged. It then has no
        #: pivots, and each solution is zero, with an infinite residual.
        self.interrupted: Callable[[], Node] = lambda: FALSE
        self.cut_short = Var(BOOL, self._state)
        self.factor = Procedure(self._factor_definite if definite else self._factor)
        self.solve = Procedure(self._solve_definite if definite else self._solve)
        strip = current().lanes if is_simd() else 1
        self._tables, self._factor_jobs, self._solve_jobs = Tables(not definite, strip), Jobs(), Jobs()
        self._size, self._dense = self._tables.size, dense and dense._replace(start=self._tables.dense_start)
        self._scale = Buffer("scale", F64, self._size)
        self._matrix = Buffer("matrix", F64, 0 if definite else self._tables.entries)
        machine = plan.machine_for(current().teams, in_registers(), current().waits)
        step = LdlSetup(pattern, machine, self._tables, self._factor_jobs, self._solve_jobs)
        setup.step(step, needs, structural=True)

    def _factorise(self, entry: Entry, shift: Callable[[Node], Node], dense: Block | None = None) -> None:
        def stop_if() -> Node:
            self.cut_short.set(self.interrupted())
            return self.cut_short.node()

        self.cut_short.set(False)
        factorise(self._tables, self._factor_jobs, entry, shift, dense, stop_if)

    def _factor_definite(self) -> None:
        self._factorise(lambda _, e: self.entries[self._tables.sources.at(e)], lambda _: ZERO)

    def _solve_definite(self) -> None:
        order = self._tables.order

        def store(i: Node, x: Node) -> None:
            self.solution[order.at(i)] = select(self.cut_short, 0.0, x)

        substitute(self._tables, self._solve_jobs, lambda i: self.rhs[order.at(i)], store)

    def inverse_of_least_pivot(self) -> Node:
        greatest = Var()
        greatest.set(0)
        with lanes(self._tables.slots) as i:
            greatest.raise_to(abs(self._tables.inverses[i]))
        return greatest.node()

    def _row_sums(
        self, entry: Callable[[Node], Node], term: Callable[[Node, Node], Node], then: Callable[[Node, Node], None]
    ) -> None:
        """Add up a term of each entry and its column, over each row of the ordered matrix. Pass on the row and sum."""
        spans, columns, dense = self._tables.spans, self._tables.columns, self._dense
        add_dense = dense.row_sums(1, lambda _, k, x: [term(x, k)]) if dense else lambda i, totals: None
        if in_registers():
            with parallel(self._size, self._tables.entries) as i:
                total = Local(F64)
                with serial(spans.at(2 * i), spans.at(2 * i + 2)) as e:
                    total.set(total + term(entry(e), columns.at(e)))
                add_dense(i, [total])
                then(i, total.node())
        else:
            with teams(self._size, self._tables.entries) as (i, lane):
                total = Local(F64)
                with across(lane, spans.at(2 * i), spans.at(2 * i + 2)) as e:
                    total.set(total + term(entry(e), columns.at(e)))
                with when(lane.eq(0)) if dense else nullcontext():
                    add_dense(i, [total])
                whole = lane_sum(total)
                with when(lane.eq(0)):
                    then(i, whole)

    def _multiply(self, x: Vector, then: Callable[[Node, Node], None]) -> None:
        self._row_sums(self._matrix.__getitem__, lambda entry, k: entry * x[k], then)

    def _factor(self) -> None:
        tables, scale, dense = self._tables, self._scale, self._dense

        def copy(e: Node) -> Node:
            self._matrix[e] = entry = self.entries[tables.sources.at(e)]
            return entry

        def equilibrate(i: Node, total: Node) -> None:
            scale[i] = 1 / sqrt(select(total > 0, total, 1.0))

        self._row_sums(copy, lambda entry, _: abs(entry), equilibrate)
        self._factorise(
            lambda i, e: self._matrix[e] * scale[i] * scale[tables.columns.at(e)],
            lambda i: select(tables.signs.at(i) > 0, self.regularisation, 0.0),
            dense
            and dense._replace(entry=lambda i, k: dense.entry(i, k) * scale[dense.start + i] * scale[dense.start + k]),
        )
        self.positive.set(0)
        self.negative.set(0)
        with lanes(tables.slots) as i:
            inverse = select(self.cut_short, 0.0, tables.inverses[i])
            self.positive.add(select(inverse > 0, 1.0, 0.0))
            self.negative.add(select(inverse < 0, 1.0, 0.0))

    def _solve(self) -> None:
        """Generalised conjugate residuals (Eisenstat, Elman and Schultz, 1983), preconditioned by the factors.

        Each pivot that was replaced spoils one eigenvalue, which plain refinement would take for ever to wear down.
        """
        tables, scale, size = self._tables, self._scale, self._size
        x, r = Vector.new("x", size), Vector.new("r", size)
        steps, images = (Buffer(name, F64, DIRECTIONS * size) for name in ("steps", "images"))
        norms, rounds, slot = Buffer("norms", F64, DIRECTIONS), Var(INT), Var(INT)
        step, image = Vector.of(steps, size, slot), Vector.of(images, size, slot)
        first, left, before, earlier, alpha = (Var() for _ in range(5))

        def measure(i: Node, product: Node) -> None:
            r[i] = rest = scale[i] * (self.rhs[tables.order.at(i)] - product)
            left.add(rest * rest)

        def orthogonalise() -> None:
            other = Var(INT)
            other.set(0)
            with loop(lambda: other < minimum(rounds, DIRECTIONS)):
                with when(~other.eq(slot)):
                    alpha.set(image.dot(Vector.of(images, size, other)) / norms[other])
                    image.assign(image - Vector.of(images, size, other) * alpha)
                    step.assign(step - Vector.of(steps, size, other) * alpha)
                other.set(other + 1)

        clear(left, rounds, slot)
        with parallel(size) as i:
            x[i] = 0.0
            measure(i, const(0.0))
        first.set(left)
        before.set(math.inf)
        with loop():
            substitute(tables, self._solve_jobs, r.__getitem__, lambda i, entry: step.__setitem__(i, scale[i] * entry))
            break_if(self.tolerance.eq(math.inf) | self.cut_short)
            self._multiply(
                step,
                lambda i, product: image.__setitem__(i, scale[i] * product),
            )
            orthogonalise()
            norms[slot] = image.dot(image)
            alpha.set(image.dot(r) / norms[slot])
            break_if(~finite(alpha) & ((rounds > 0) | first.eq(0)))
            earlier.set(before)
            before.set(left)
            left.set(0)
            with lanes(size) as i:
                rest = r[i] - alpha * image[i]
                x[i], r[i] = x[i] + alpha * step[i], rest
                left.add(rest * rest)
            rounds.set(rounds + 1)
            slot.set(rounds % DIRECTIONS)
            going = (left > maximum(self.tolerance, ACCURACY) ** 2 * first) & (left < PROGRESS**2 * earlier)
            break_if(~going | (rounds >= REFINEMENTS))
        with when(rounds > 2):  # the recurrence for r does not see its own rounding
            left.set(0)
            self._multiply(x, measure)
        self.residual.set(select(self.cut_short, math.inf, select(left.eq(0), 0.0, sqrt(left / first))))
        with parallel(size) as i:
            self.solution[tables.order.at(i)] = select((rounds > 0) | self.cut_short, x[i], step[i])
