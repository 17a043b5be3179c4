"""The inverse of a dense Hessian, from a sample of a cost's rows. It steers steps.

It can also show that no columns are nearly dependent. Unless it is cheap, it is formed only once slow
progress has cost about as much as forming it does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from caspar.compiler.codegen.point import Point
from caspar.compiler.codegen.rows import count
from caspar.compiler.structure.design import Table
from caspar.compiler.structure.sampling import sampled
from caspar.ir.program.language import (
    Buffer,
    Local,
    Procedure,
    Var,
    across,
    clear,
    lane_sum,
    lanes,
    loop,
    serial,
    teams,
    when,
)
from caspar.ir.program.matrices import Matrix
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import BOOL, F64, FALSE, INT, ONE, Node, finite, maximum, minimum, select, sqrt
from caspar.ir.stages import Source, Stage, runtime_size, stages
from caspar.linalg.dense import estimate
from caspar.linalg.dense.cholesky import potrf, potri
from caspar.linalg.dense.products import each_entry
from caspar.solvers.common.classes import Classes
from caspar.solvers.common.lagrangian import with_own_stages
from caspar.solvers.common.newton import FEW

if TYPE_CHECKING:
    from caspar.solvers.common.regression import RegressionObjective

#: Rows of the sample for each column of the data, in the order of preference. With k, a step leaves 1/√k of the error.
ROWS_PER_COLUMN, MOST_ROWS_PER_COLUMN = (12, 6, 3), 400
#: No matrix may be larger than both the data and this.
AFFORDABLE = 4_000_000
#: Multiplications of a matrix product in the time that a gradient takes for an entry of the data.
PER_ENTRY = 12
#: The Hessian may cost so many gradients.
MOST_PRICE = 300
#: Progress is slow if so many gradients shrink Σ g²/D by less than this.
WINDOW, QUICK = 5, 2e-3
#: The least shift, relative to the diagonal; and how often it may be raised.
LEAST_SHIFT, MOST_TRIES = 1e-10, 5
#: The sample has missed a direction if the true curvature there is so many times its own.
MISSED = 4.0
#: A Hessian that costs no more gradients than this is the quickest way to show that no direction is flat.
CHEAP = 4


class Hessian(NamedTuple):
    """The sample's gradient, and that stage's Jacobian. With few columns it has none, which would be long code.

    If it is too large, the classes share one block, which holds what matters most: the columns' correlations.
    """

    gradient: Stage
    jacobian: Stage | None
    #: In gradients of the whole cost.
    price: float
    classes: Classes

    @staticmethod
    def of(point: Point, cost: Stage, table: Table) -> Hessian | None:
        """If it is affordable. The sample is larger than it need be where that costs less than a gradient."""
        derivatives, n, m, room = point.derivatives, point.columns, count([table.rows]), max(table.entries, AFFORDABLE)
        cheap = min(MOST_ROWS_PER_COLUMN * table.columns, PER_ENTRY * m // (2 * n + 100))

        def sample(size: int) -> tuple[Stage, float]:
            """Its gradient, and its share of the rows."""
            part = sampled(cost, table.rows, size) if size < (table.rows.index.value or math.inf) else None
            return derivatives.vjp(part or cost, lambda _: ONE), size / m if part else 1

        for size in [max(k * table.columns, cheap) for k in ROWS_PER_COLUMN] if n * n <= room else ():
            gradient, share = sample(size)
            if table.written_out:
                return Hessian(gradient, None, n * share, Classes(1, n))
            needed = stages([jacobian := derivatives.jacobian(gradient)])
            work = sum(count(rule.loops) * len(rule.values) for x in needed for rule in x.rules)
            price = (work / 2 + n**3) / (PER_ENTRY * table.entries)
            if max(estimate(x.size) for x in needed) <= room and price <= MOST_PRICE:
                return Hessian(gradient, jacobian, price, Classes(1, n))
        if (classes := Classes.of(point, table.columns)) and classes.size**2 <= room:
            for k in ROWS_PER_COLUMN[1:]:
                gradient, share = sample(k * table.columns)
                if (price := classes.size * share) <= MOST_PRICE:
                    return Hessian(gradient, None, price, classes)
        return None

    def evaluate(self, point: Point) -> Matrix:
        """Into buffers that nothing else uses. A shared block is the Hessian along one mixture of the classes."""
        point, n = with_own_stages(point, point.stages.setup), runtime_size(self.classes.size)
        if self.jacobian:
            return Matrix.by_rows(point.evaluate([self.jacobian])[0], n, n)
        matrix, i, v = Matrix.by_rows(Buffer("hessian", F64, n * n), n, n), Var(INT), Source(point.n)
        k, place, direction = self.classes.number, self.classes.place, Buffer("direction", F64, point.n)

        def mixture(c: Node) -> Node:
            return (1 - 2 * (c % 2)) * ONE / math.sqrt(k)

        clear(i)
        with loop(lambda: i < n):
            stage = point.derivatives.jvp(self.gradient, v.read)
            with lanes(point.n) as t:
                direction[place(t // k, t % k)] = select((t // k).eq(i), mixture(t % k), 0.0)
            (product,) = point.evaluate([stage], {v: direction.__getitem__})
            with lanes(n) as j:
                total = Local(F64)
                with serial(0, k) as c:
                    total.set(total + mixture(c) * product[place(j, c)])
                matrix[i, j] = total
            i.set(i + 1)
        return matrix


class Preconditioner:
    def __init__(self, objective: RegressionObjective, hessian: Hessian) -> None:
        self._f, self._hessian, n = objective, hessian, runtime_size(hessian.classes.size)
        self.ready, self._inverse = Var(BOOL), Matrix.by_rows(Buffer("inverse", F64, n * n), n, n)
        #: After `apply`: z = M⁻¹r, and r·z.
        self.z, self.rz = objective.vector("preconditioned"), Var()
        self._r, self._unit = objective.vector("unpreconditioned"), Buffer("unit", F64, n)
        # The work and Σ g²/D where the window began; the work that slow windows took, and how much of it is borne.
        self._work, self._decrements, self._wasted, self._patience = Var(), Var(), Var(), Var()
        # At least 1/λ, for the sample's least curvature λ relative to its diagonal.
        self._flatness = Var()
        self._form, self._multiply = Procedure(self._factorise), Procedure(self._product)

    def begin(self) -> None:
        clear(self.ready, self._wasted)
        self._patience.set(self._hessian.price / 2)
        self._open_window()

    def _open_window(self) -> None:
        self._work.set(self._f.work)
        self._decrements.set(self._f.decrements)

    def review(self) -> Var:
        """After a step. Returns whether it has been formed anew."""
        f, due = self._f, Var(BOOL)
        due.set(False)
        with when(f.work - self._work >= WINDOW):
            spent = f.work - self._work
            slow = f.decrements > (QUICK * ONE) ** (spent / WINDOW) * self._decrements
            self._wasted.set(self._wasted + select(slow, spent, 0.0))
            due.set(slow & (self._wasted >= self._patience))
            with when(due):
                self._form()
                self._wasted.set(0)
                self._patience.set(2 * maximum(self._patience, self._hessian.price + WINDOW))
            self._open_window()
        return due

    def is_well_conditioned(self) -> Node:
        """Whether the sample has curvature in every direction, far above the shift. More rows only add to that."""
        if self._hessian.classes.number > 1:
            return FALSE
        if self._hessian.price <= CHEAP:
            with when(~self.ready & (self._f.n > FEW)):
                self._form()
        return self.ready & (self._flatness < 0.1 / LEAST_SHIFT)

    def apply(self, r: Callable[[Node], Node], free: Buffer) -> None:
        """To the entries for which `free`, which is 1/D, is not zero. Until it is ready, it is that diagonal."""
        f, z = self._f, self.z
        with lanes(f.n) as j:
            self._r[j] = entry = select(free[j] > 0, r(j), 0.0)
            z[j] = free[j] * entry
        with when(self.ready):
            self._multiply()
        clear(self.rz)
        with lanes(f.n) as j:
            z[j] = entry = select(free[j] > 0, z[j], 0.0)
            self.rz.add(entry * self._r[j])

    def _layout(self) -> tuple[int, Callable[[Node, Node], Node]]:
        return self._hessian.classes.number, self._hessian.classes.place

    def _product(self) -> None:
        n, unit, (k, place) = self._inverse.rows, self._unit, self._layout()
        with teams(n * k, n * n * k) as (t, lane):
            i, c, total = t // k, t % k, Local(F64)
            with across(lane, 0, n) as j:
                total.set(total + self._inverse[i, j] * (unit[j] * self._r[place(j, c)]))
            product = unit[i] * lane_sum(total)
            with when(lane.eq(0)):
                self.z[place(i, c)] = product

    def _factorise(self) -> None:
        """With a unit diagonal, and a shift that is raised until the true curvature bears the result out."""
        f, n, unit, shift, tries = self._f, self._inverse.rows, self._unit, Var(), Var()
        (k, place), missing = self._layout(), Var()
        f.sweep_here()
        hessian, factor = self._hessian.evaluate(f.point), Matrix.by_columns(Buffer("factor", F64, n * n), n, n)
        clear(missing)
        with lanes(n) as j:  # a rare column may be missing from the sample
            own, least = hessian[j, j], Local(F64)
            least.set(math.inf)
            with serial(0, k) as c:
                least.set(minimum(least, f.metric[place(j, c)]))
            seen = finite(own) & (MISSED * own > least)
            unit[j] = 1 / sqrt(select(seen, own, least))
            missing.raise_to(~seen)
        shift.set(LEAST_SHIFT)
        clear(tries, self.ready)
        with loop(lambda: ~self.ready & (tries < MOST_TRIES)):
            with each_entry(factor) as (i, j):
                coupled = select(f.is_free(i) & f.is_free(j) | (k > 1), hessian[j, i] * unit[i] * unit[j], 0.0)
                factor[i, j] = select(i.eq(j), 1 + shift, coupled)
            failed = potrf(factor)
            shift.set(select(failed, 10 * sqrt(shift), shift))
            with when(~failed):
                potri(factor, self._inverse.T)
                self._probe(shift)
            tries.set(tries + 1)
        self._flatness.set(select((tries > 1) | (missing > 0), math.inf, 0.0))
        with lanes(n) as j:
            self._flatness.add(self._inverse[j, j])

    def _probe(self, shift: Var) -> None:
        """The response to a random force lies along the directions that the sample takes for the flattest."""
        f, unit, own, true, length = self._f, self._unit, Var(), Var(), Var()
        k, place = self._layout()
        with lanes(f.n) as t:
            j = place(t // k, t % k)
            self._r[j] = select(f.is_free(j), irregular(j) / unit[t // k], 0.0)
        self._multiply()
        with lanes(f.n) as j:
            f.direction[j] = self.z[j]
        f.multiply()
        clear(own, true, length)
        with lanes(f.n) as t:
            j = place(t // k, t % k)
            own.add(self.z[j] * self._r[j])
            true.add(self.z[j] * f.product[j])
            length.add((self.z[j] / unit[t // k]) ** 2)
        self.ready.set(finite(own) & (true <= MISSED * k * own))
        shift.set(maximum(10 * shift, true / length / 2))
