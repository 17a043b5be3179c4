"""QR for a member of a batch that has one lane and few unknowns. A row of J fits in registers, so loops go by rows."""

from __future__ import annotations

from caspar.ir.program.language import Buffer, Local, Var, add_each, current, parallel, serial
from caspar.ir.scalar.node import F64, ZERO, Node, const, dot, select
from caspar.linalg.small_matrices import minus, scaled
from caspar.solvers.least_squares.systems.direct import DEPENDENT, Qr

#: The most unknowns: the code grows as their cube.
NARROW = 8


def is_narrow(unknowns: int) -> bool:
    return 0 < unknowns <= NARROW and current().lanes == current().teams == 1


class NarrowQr(Qr):
    def _row(self, i: Node) -> list[Node]:
        """Of J, times its scales."""
        return [self.jacobian[i * self.columns + j] * self._scales[j] for j in range(self.columns)]

    def _sum_columns(self, sums: Buffer) -> None:
        with self._of_unknowns(), parallel(1):
            totals = [Local(F64) for _ in range(2 * self.columns)]
            with serial(0, self.m) as i:
                r = self.r[i]
                add_each(totals, [product for x in self._row(i) for product in (x * r, x * x)])
            for k, total in enumerate(totals):
                sums[k] = total

    def _factorise(self) -> Var:
        """Modified Gram-Schmidt, in one pass for each column: it takes out the last, and sums for its own."""
        n, upper, below = self.columns, list[list[Node]](), list[list[Node]]()
        a, weakest = Buffer("augmented", F64, self.m * (n + 1)), Var()
        weakest.set(0)
        with self._of_unknowns(), parallel(1):
            for k in range(n):
                # The rows of the damping stay in registers, and each joins at its own column.
                below = [minus(rest, scaled(first, upper[-1])) for first, *rest in below]
                below.append([self._damped(const(k)), *[ZERO] * (n - k)])
                sums = [Local(F64, dot([row[0] for row in below], column)) for column in zip(*below)]
                with serial(0, self.m) as i:
                    if upper:
                        first, *rest = (a[i * (n + 1) + j] for j in range(k - 1, n + 1))
                        row = minus(rest, scaled(first, upper[-1]))
                    else:
                        row = [*(self._scaled(const(j), x) for j, x in enumerate(self._row(i))), -self.r[i]]
                    add_each(sums, scaled(row[0], row))
                    for j, entry in enumerate(row if k < n - 1 else (), k):
                        a[i * (n + 1) + j] = entry
                square, *products = (total.node() for total in sums)
                self.dependent.add(square <= DEPENDENT**2)
                weakest.raise_to(inverse := select(square > DEPENDENT**2, 1 / square, 0.0))
                upper.append(scaled(inverse, products))
            known: list[Node] = []
            for k in reversed(range(n)):
                known.insert(0, upper[k][-1] - dot(upper[k][:-1], known))
                self.step[k] = known[0]
        return weakest
