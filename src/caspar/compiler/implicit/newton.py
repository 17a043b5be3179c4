"""Newton's method, damped by the natural monotonicity test: Deuflhard, "Newton Methods for Nonlinear Problems", 3.3.

That test compares two Newton corrections, and a residual is judged against its own terms. So no units enter.
"""

from __future__ import annotations

from caspar.compiler.autodiff.scales import uncancelled
from caspar.compiler.implicit.row import Row, Slice, each
from caspar.ir.program.language import Local, as_long_as, otherwise, serial, when
from caspar.ir.scalar.node import BOOL, F64, INT, Node, finite, maximum, select
from caspar.linalg.dense import lane_lu

#: From above, Newton's method takes a step for each unit of an exponential's argument.
ITERATIONS = 1000
#: A residual is zero if it is below what these relative errors in z, and in its terms, would make of it. The last is
#: for z where the function proves less exact than its rounding.
IN_Z, IN_TERMS, ROUGH = 1e-13, 2.0**-47, 1e-9
UNDERFLOW = 1e-290
#: Towards a singular root, each step leaves at least a quarter of the correction. The last must leave less than this.
QUADRATIC = 1 / 8
#: A pivot or an entry of z is zero if it is less than this part of what cancelled to give it.
CANCELLED = 1e-14


def find_root(row: Row) -> None:
    newton, going, solved = _Newton(row), Local(BOOL, True), Local(BOOL, False)
    iterations, polished = Local(INT), Local(BOOL, False)
    with as_long_as(going):
        small, rough = newton.linearise()
        regular = newton.factorise()
        solved.set(small & polished & regular & (newton.contraction < QUADRATIC))
        going.set(~(small & polished) & (iterations < ITERATIONS) & (regular | (iterations > 0)))
        with when(going & regular & small):
            newton.polish()
        with when(going & regular & ~small):
            going.set(newton.search(rough))
        with when(going & ~regular):
            newton.retreat()
        polished.set(small & regular)
        iterations.set(iterations + 1)
    with when(solved):
        newton.differentiate()
    row.store(newton.z, solved.node())


class _Newton:
    def __init__(self, row: Row) -> None:
        self._row, self._n, self._entries = row, row.n, row.of_order(0)
        self.z, self._f = row.allocate(row.size), row.allocate(row.size)
        self._step, self._previous, self._noise, self._scales = (row.allocate(row.n) for _ in range(4))
        self._lu, self._swaps = (
            row.allocate(row.n**2).by_columns(row.n, row.n).T,
            row.allocate(row.n).by_columns(row.n, 1),
        )
        self.contraction, self._in_z = Local(F64), Local(F64, IN_Z)
        row.begin(self.z, 0)

    def linearise(self) -> tuple[Node, Node]:
        """Whether all residuals are zero, and whether roughly so. Each row of the Jacobian is scaled by its size."""
        formula, jacobian, n = self._row.equations.formula, self._lu, self._n
        values = self._row.linearise(jacobian, self.z, others=[*formula, *uncancelled(tuple(formula))])
        for k in range(n):
            self._f[k], self._noise[k] = values[k], IN_TERMS * values[n + k] + UNDERFLOW
        small, rough = Local(BOOL, True), Local(BOOL, True)
        with each(self._entries) as i:
            reach, greatest, residual = Local(F64), Local(F64), abs(self._f[i])
            with each(self._entries) as j:
                reach.set(reach + abs(jacobian[i, j] * self.z[j]))
                greatest.set(maximum(greatest, abs(jacobian[i, j])))
            self._noise[i] = noise = self._noise[i] + self._in_z * reach
            small.set(small & (residual <= noise) & finite(noise))
            rough.set(rough & (residual <= noise + ROUGH * reach))
            self._scales[i] = scale = 1 / maximum(reach + residual, 1e-100 * greatest)
            with each(self._entries) as j:
                jacobian[i, j] *= scale
        return small.node(), rough.node()

    def factorise(self) -> Node:
        """Whether the Jacobian is regular."""
        lu, regular = self._lu, Local(BOOL, True)
        lane_lu.factorise(lu, self._swaps)
        with each(self._entries) as k:
            cancelled, inverse = Local(F64), abs(lu[k, k])
            with serial(0, k) as j:
                cancelled.set(cancelled + abs(lu[k, j] * lu[j, k]))
            regular.set(regular & (inverse > 0) & (CANCELLED * cancelled * inverse < 1))
        return regular.node()

    def _correction(self, out: Slice, exact: bool = False) -> None:
        """-J⁻¹·f. Unless it is `exact`, residuals that are well within rounding count as zero."""
        with each(self._entries) as i:
            residual = self._f[i]
            out[i] = select((8 * abs(residual) <= self._noise[i]) & (not exact), 0.0, -residual * self._scales[i])
        lane_lu.solve(self._lu, self._swaps, out.by_columns(self._n, 1), False)

    def polish(self) -> None:
        """A full step, for the last digits."""
        self._correction(self._step, exact=True)
        with each(self._entries) as i:
            self._previous[i] = z = self.z[i]
            self.z[i] = select(abs(z) <= UNDERFLOW, z, z + self._step[i])

    def search(self, rough: Node) -> Node:
        """Halve the step until the correction at its end is shorter. Returns whether there is such a point."""
        self._correction(self._step)
        with each(self._entries) as i:
            self._previous[i] = self.z[i]
        damping, going, moved = Local(F64, 1.0), Local(BOOL, True), Local(BOOL, True)
        with as_long_as(going):
            moved.set(False)
            with each(self._entries) as i:
                before = self._previous[i]
                after = before + damping * self._step[i]
                self.z[i] = select(abs(after) <= CANCELLED * abs(before), 0.0, after)
                moved.set(moved | (abs(after - before) > 0))
            self._row.evaluate(range(1), self._f, self.z)
            ratio = self._remaining()
            with when(rough & (self.contraction < QUADRATIC) & (ratio >= QUADRATIC)):
                self._in_z.set(ROUGH)
                going.set(False)
            with otherwise():
                self.contraction.set(ratio)
                going.set(moved & ~(ratio <= 1 - damping / 4))
            damping.set(damping / 2)
        return moved.node()

    def _remaining(self) -> Node:
        """The length of the correction at the trial point, relative to the whole step's."""
        self._correction(self._f)
        whole, rest = Local(F64), Local(F64)
        with each(self._entries) as i:
            size = abs(self._previous[i]) + abs(self._step[i])
            for total, vector in ((whole, self._step), (rest, self._f)):
                total.set(
                    maximum(total, select(size > 0, abs(vector[i]) / size, select(finite(vector[i]), 0.0, 1e300)))
                )
        return rest / whole

    def retreat(self) -> None:
        with each(self._entries) as i:
            self.z[i] = (self.z[i] + self._previous[i]) / 2

    def differentiate(self) -> None:
        """Each derivative of f is J times that of z, plus terms in the lower ones; and is zero."""
        row, n = self._row, self._n
        for order in range(1, row.order + 1):
            entries = row.of_order(order)
            with each(entries) as k:
                self.z[k] = 0.0
            row.evaluate(range(order, order + 1), self._f, self.z)
            with each(entries) as k:
                self.z[k] = -self._f[k] * self._scales[k % n]
            lane_lu.solve(self._lu, self._swaps, self.z.after(entries.start).by_columns(n, len(entries) // n), False)
