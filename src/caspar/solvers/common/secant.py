"""An objective of few unknowns whose Hessian products each cost several gradients, as when it factorises a matrix."""

from __future__ import annotations

from caspar.compiler.codegen.point import Point
from caspar.execution.progress import Progress
from caspar.ir.program.language import Buffer, Local, Procedure, Var, clear, lanes, loop, otherwise, serial, when
from caspar.ir.scalar.node import BOOL, F64, INT, Node, finite, minimum, select, sqrt
from caspar.ir.stages import Stage
from caspar.solvers.common.objective import Objective

#: BFGS is applied to so many of the latest steps.
HISTORY = 40
#: For the diagonal that it starts from, each step counts so much less than the next.
MEMORY = 0.7
#: A trial tells nothing of the curvature here if the cost rose by so many times the fall that its slope promised.
OVERSHOOT, DAMPING = 4.0, 0.1
#: After so many steps, and so many for each unknown, BFGS has had its chance, and each step is Newton's.
PATIENCE, PATIENCE_PER_UNKNOWN = 25, 4
#: The cost's rounding error is estimated afresh once a step gains less than so many times the last estimate.
NEAR_NOISE = 1e7


class SecantObjective(Objective):
    """`multiply` is by a dense matrix B. After `calibrate` that is the Hessian, so no verdict rests on anything else.

    At other points, B is a diagonal matrix after BFGS updates, and B's diagonal serves as D. The sweep's D is too high
    by a different factor for each unknown, so it serves only until an unknown has moved.
    """

    first_review, costly = 64, True

    def __init__(self, point: Point, cost: Stage, progress: Progress, smooth: bool) -> None:
        super().__init__(point, cost, progress)
        self.smooth = smooth
        self._matrix, self._base = Buffer("hessian", F64, self.n * self.n), self.vector("base")
        self._s, self._y = (Buffer(name, F64, HISTORY * self.n) for name in "sy")
        self._direct, self._inverse = self.vector("direct"), self.vector("inverse")
        self._pairs, self._steps, self._exact, self._swept_at = Var(INT), Var(INT), Var(BOOL), Var()
        self._exact_product, self._plain_advance, self._plain_calibrate = self.multiply, self.advance, self.calibrate
        self.multiply, self.advance = Procedure(self._multiply_by_matrix), Procedure(self._move)
        self.calibrate, self._rebuild = Procedure(self._form_hessian), Procedure(self._apply_updates)

    def begin(self) -> None:
        """The first steps need no true curvature."""

    def learn(self) -> None:
        """Where the step shows no positive curvature, B's is lowered along it, as in Powell's damping."""
        clear(sy := Var())
        with lanes(self.n) as j:
            s, y = self._last_pair(j)
            self.direction[j] = s
            sy.add(s * y)
        with when(finite(sy) & (self.slope < 0) & (self.trial_cost - self.cost <= -OVERSHOOT * self.slope)):
            self.multiply()
            with lanes(self.n) as j:
                at, (s, y) = self._pairs % HISTORY * self.n + j, self._last_pair(j)
                self._s[at], self._y[at] = s, select(sy > 0, y, DAMPING * self.product[j])
            clear(sy)
            with lanes(self.n) as j:
                at = self._pairs % HISTORY * self.n + j
                sy.add(self._s[at] * self._y[at])
            with when(sy > 0):
                with lanes(self.n) as j:
                    at = self._pairs % HISTORY * self.n + j
                    for sums, x in ((self._direct, self._y[at]), (self._inverse, self._s[at])):
                        sums[j] = select(self._pairs > 0, MEMORY * sums[j], 0.0) + x / sy * x
                self._pairs.set(self._pairs + 1)
                with when(~self._exact):
                    self._rebuild()

    def _last_pair(self, j: Node) -> tuple[Node, Node]:
        """An unknown that did not move may have any slope, and tells nothing of the others' curvature."""
        s = self.clipped(j, self.length * self.step[j])
        return s, select(s.eq(0) & ~self.is_free(j), 0.0, self.trial_gradient[j] - self.gradient[j])

    def _move(self) -> None:
        fresh, near = Var(BOOL), NEAR_NOISE * self.noise()
        fresh.set(self.length.eq(0))
        self.keeps_curvature.set(~fresh & ((abs(self.slope) > near) | (self._swept_at - self.trial_cost <= near)))
        with when(fresh):
            clear(self._pairs, self._steps)
            with lanes(self.n) as j:
                self._measured[j] = 0.0
        self._advance_and_note()
        with when(fresh):
            self._take_base()
        with when(fresh | self._exact):
            self._rebuild()
        self._exact.set(False)
        with lanes(self.n) as j:
            self._measured[j] = self._matrix[j * (self.n + 1)]
        self._remeasure()
        self._steps.set(self._steps + 1)
        with when(self._steps > PATIENCE + PATIENCE_PER_UNKNOWN * self.n):
            self.calibrate()

    def _advance_and_note(self) -> None:
        self._plain_advance()
        self._swept_at.set(select(self.keeps_curvature, self._swept_at, self.cost))

    def _take_base(self) -> None:
        with lanes(self.n) as j:
            self._base[j] = self.metric[j]

    def _apply_updates(self) -> None:
        n, b, s, y, bs = self.n, self._matrix, self._s, self._y, self.vector("secant")
        pair, sy, sbs = Var(INT), Var(), Var()
        diagonal = self._first_diagonal()
        with lanes(n * n) as k:
            b[k] = select((k % (n + 1)).eq(0), diagonal[k // n], 0.0)
        pair.set(self._pairs - minimum(self._pairs, HISTORY - 1))  # `learn` writes in the last place
        with loop(lambda: pair < self._pairs):
            clear(sy, sbs)
            with lanes(n, n * n) as j:
                first = pair % HISTORY * n
                bs[j] = product = self._row_times(j, s, first)
                sy.add(s[first + j] * y[first + j])
                sbs.add(s[first + j] * product)
            with lanes(n * n) as k:
                i, j, first = k // n, k % n, pair % HISTORY * n
                change = y[first + i] / sy * y[first + j] - bs[i] / sbs * bs[j]
                b[k] += select((sbs > 0) & finite(change), change, 0.0)
            pair.set(pair + 1)

    def _first_diagonal(self) -> Buffer:
        """For a step s that changes the gradient by y: yⱼ²/sᵀy ≤ Hⱼⱼ, and sⱼ²/sᵀy ≤ (H⁻¹)ⱼⱼ. So a geometric mean of
        the first and the second's inverse has the units of Hⱼⱼ, and about its size. It is scaled to fit the last step.
        """
        diagonal, sy, sds, sbs = self.vector("diagonal"), Var(), Var(), Var()
        clear(sy, sds, sbs)
        with lanes(self.n) as j:
            last = (self._pairs + HISTORY - 1) % HISTORY * self.n + j
            s, direct = self._s[last], self._direct[j]
            mean = sqrt(direct) * sqrt(sqrt(direct) / sqrt(self._inverse[j]))
            diagonal[j] = d = select((mean > 0) & finite(mean), mean, 0.0)
            sy.add(s * self._y[last])
            sds.add(d * s * s)
            sbs.add(self._base[j] * s * s)
        with lanes(self.n) as j:
            fitted = select(diagonal[j] > 0, sy / sds * diagonal[j], sy / sbs * self._base[j])
            diagonal[j] = select((self._pairs > 0) & (fitted > 0) & finite(fitted), fitted, self._base[j])
        return diagonal

    def _row_times(self, j: Node, vectors: Buffer, first: Node | int = 0) -> Node:
        total = Local(F64)
        with serial(0, self.n) as k:
            total.set(total + self._matrix[k * self.n + j] * vectors[first + k])
        return total.node()

    def _multiply_by_matrix(self) -> None:
        with lanes(self.n, self.n * self.n) as j:
            self.product[j] = self._row_times(j, self.direction)

    def _form_hessian(self) -> None:
        with when(~self._exact):
            self._sweep_here()
            clear(column := Var(INT))
            with loop(lambda: (column < self.n) & ~self._progress.interrupted()):
                with lanes(self.n) as j:
                    self.direction[j] = select(j.eq(column), 1.0, 0.0)
                self._exact_product()
                with lanes(self.n) as j:
                    self._matrix[column * self.n + j] = self.product[j]
                column.set(column + 1)
            with when(column.eq(self.n)):
                self._exact.set(True)
                self._plain_calibrate()
                self._take_base()
            with otherwise():
                self._rebuild()

    def _sweep_here(self) -> None:
        """Advance to where it is, with a sweep."""
        self._stay()
        self.keeps_curvature.set(False)
        self._advance_and_note()
