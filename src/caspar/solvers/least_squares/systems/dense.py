"""The normal equations of rows that each depend on many unknowns, by matrix products."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from caspar.compiler.codegen.rows import fixed_count, position
from caspar.compiler.structure.squares import LeastSquares
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, Procedure, Var, clear, current, lanes, otherwise, when
from caspar.ir.program.matrices import Matrix
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, F32, F64, Node, Type, const, select
from caspar.ir.stages import Loop, Rule, Stage, reads, runtime_size
from caspar.linalg.dense.cholesky import potrf
from caspar.linalg.dense.products import each_entry
from caspar.linalg.dense.triangular import trsm
from caspar.model.axis import as_size
from caspar.solvers.least_squares.systems.direct import WIDEST, Cholesky
from caspar.solvers.least_squares.systems.normal_equations import StepEntry

#: JᵀJ in float32, let alone TF32, lacks digits once a pivot is below the one, or a diagonal entry past the other.
COARSE_PIVOT, COARSE_RANGE = 1e-3, 1e25
MANY = 50
#: A step with a new JᵀJ may leave this of the gradient. For each so many columns, it takes one more step's time.
NEW_STEP, STEP_COLUMNS, GPU_STEP_COLUMNS = 0.03, 50, 1000
#: A factor serves for any lower damping, if its own has held back less than this part of its first step.
SLIGHT = 0.05


class DenseCholesky(Cholesky):
    """The gradient takes one pass over the data, and JᵀJ the work of many. So JᵀJ and its factor are kept for
    as long as they predict the cost, and may be of low precision. Success rests on a new one, in float64."""

    keeps_curvature, most_damped = True, 0.3

    def __init__(self, problem: LeastSquares, setup: Setup, real: Type) -> None:
        super().__init__(problem, setup)
        self.real, self.coarse = real, Var(BOOL)
        self.normal = Buffer("normal", F64, self.n * (self.n + 1))
        #: The gradient, and then the two `totals`: at the current point, and at the trial point.
        self._first_order = [Buffer(name, F64, self.n + 2) for name in ("gradient", "trial_gradient")]
        #: Whether JᵀJ is that of the current point, is in float64, and has a factor.
        self._current, self._exact, self._factored, self._lacks_digits = (Var(BOOL) for _ in range(4))
        #: How much less curvature the steps have met than a kept JᵀJ has (Oren and Luenberger's scaling).
        self._stretch = Var()
        #: Whether the factor is new; and whether its damping has made little difference to its first step.
        self._new_factor, self._slight = Var(BOOL), Var(BOOL)
        #: One over the factor's least pivot.
        self._weakest = Var()
        if self.columns > MANY:  # they share the misfit, and an iteration is too dear to spend on easing the damping
            self.first_caution, self.shrinking = 1 / self.columns, 0.03
        if not self.nonlinearity.any:
            self.first_damping = 1e-10

    def forget(self) -> None:
        super().forget()
        clear(self._lacks_digits)

    def measure_trial(self) -> None:
        """With its gradient, which shares a pass over the data with the cost."""
        self._slight.set(select(self._new_factor, self.damping_term < SLIGHT * self.predicted, self._slight))
        self._measure_trial()
        self.trial_cost.set(self._first_order[1][self.n])

    @cached_property
    def _measure_trial(self) -> Procedure:
        def stage() -> None:
            r, out = self.residuals, self._first_order[1]
            totals, gradient = self.point.evaluate([self.totals, self.derivatives.vjp(r, r.read)], trial=True)
            with lanes(self.n) as j:
                out[j] = gradient[j]
            out[self.n], out[self.n + 1] = totals[0], totals[1]

        return Procedure(stage)

    def move(self, stepped: Callable[[], Node]) -> None:
        with when(~stepped()):
            for segment in self.point.segments:
                with lanes(segment.x.size) as i:
                    segment.trial[i] = segment.x[i]
            self._current.set(False)
        with when(~stepped() | self.undo):
            self._measure_trial()
        super().move(stepped)
        with lanes(self.n + 2) as j:
            self._first_order[0][j] = self._first_order[1][j]
        # From where JᵀJ was taken, a step shows how it changes on the way, and not how it fits at the end.
        self._stretch.set(select(self._current, 1.0, self._stretch / (2 - self.gain_ratio)))
        self._current.set(self._current & (not self.nonlinearity.any))

    def linearize(self) -> None:
        gradient, diagonal = self._first_order[0], self._matrix(self.normal)
        exact = Var(BOOL)
        exact.set(self.tight | self._lacks_digits | (self.real == F64))
        # A kept JᵀJ leaves about |gain ratio - 1| of the gradient, in a step that takes a part of a new one's time.
        steps = 1 + self.columns / (STEP_COLUMNS if current().cheap_calls else GPU_STEP_COLUMNS)
        predicts = abs(self.gain_ratio - 1) < min(round(NEW_STEP ** (1 / steps), 1), 0.5)
        will_do = (self._current & (self._exact | ~exact)) | (predicts & ~self.tight & self._factored)
        with when(~will_do | self._afresh):
            if self.real == F32:
                with when(~exact):
                    self._multiply(F32)
                    with lanes(self.n) as j:
                        d = diagonal[j, j]
                        self._lacks_digits.raise_to(~((d < COARSE_RANGE) & (d * COARSE_RANGE > 1)))
                    exact.set(self._lacks_digits)
            with when(exact):
                self._multiply(F64)
            self._current.set(True)
            self._exact.set(exact)
            self._factored.set(False)
        self._stretch.set(select(self._current, 1.0, self._stretch))
        self.measure(
            Vector(2, lambda k: gradient[self.n + k]),
            lambda j: (gradient[j] * self._scales[j], diagonal[j, j]),
            self._keep,
        )

    def _matrix(self, buffer: Buffer) -> Matrix:
        return Matrix.by_columns(buffer, self.n + 1, self.n).block(0, 0, self.n, self.n)

    def _multiply(self, type: Type) -> None:
        def evaluate(scaled: bool) -> None:
            self.point.stages.products = type
            (normal,) = self.evaluate([self._products(scaled)])
            self.point.stages.products = F64
            with lanes(self.normal.size) as e:
                self.normal[e] = normal[e]

        if self.nonlinearity.any or type == F32:
            return evaluate(scaled=True)
        scaled = Var(BOOL)  # unless it is, J may be the model's own data, and need no copy
        scaled.set(False)
        with lanes(self.n) as j:
            scaled.raise_to(~self._scales[j].eq(1))
        with when(scaled):
            evaluate(scaled=True)
        with otherwise():
            evaluate(scaled=False)
        return None

    def _products(self, scaled: bool) -> Stage:
        """JᵀJ, term by term, so that a narrow one such as a ridge adds no rows to J."""
        n, stage = self.columns, Stage(self.normal.size)
        for rule in self.residuals.rules:
            moving = [x.value for x in reads(rule.values) if self.derivatives.is_active(x.value)]
            if len(moving) <= WIDEST and not any(isinstance(x, Stage) for x in moving):
                stage.add(self._from_row(rule, gradient=False))
                continue
            m, width = fixed_count(rule.loops) * len(rule.values), len(rule.values)
            places = tuple(position(rule.loops) * width + k for k in range(width))
            jacobian = self.derivatives.jacobian(
                Stage(runtime_size(as_size(m)), [Rule(rule.loops, places, rule.values, rule.loops)], tiled=True)
            )
            a, b, i = Loop.over(n), Loop.over(n), Loop.over(as_size(m))
            if scaled:
                at = i.index * n + a.index
                value = jacobian.read(at) * self._scale_source.read(a.index)
                jacobian = Stage(jacobian.size, [Rule.of((i, a), [(at, value)])])
            product = jacobian.read(i.index * n + a.index) * jacobian.read(i.index * n + b.index)
            stage.add(Rule.of((a, b, i), [(a.index * (n + 1) + b.index, product)]))
        return stage

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], StepEntry]:
        n, normal, kept = self.n, self._matrix(self.normal), Var(BOOL)
        factor, units = Matrix.by_columns(Buffer("factor", F64, n * n), n, n), Buffer("units", F64, n)
        changed = Var(BOOL)
        changed.set(False)
        with lanes(n) as j:
            changed.raise_to(~self.unit[j].eq(0).eq(units[j].eq(0)))
        damping, weakest = Var(), self._weakest  # of the factor
        same = self.damping.eq(damping) & (~self.tight | (not self.nonlinearity.any))  # a tight step has its own D
        eased = (self.damping < damping) & self._slight & (abs(self.gain_ratio - 1) < 0.6) & ~self.tight
        kept.set(self._factored & ~changed & (same | eased))
        self._new_factor.set(~kept)
        with when(~kept):
            with each_entry(factor) as (i, j), when(i >= j):
                shift = select(self.unit[j].eq(0), 1.0, self.damping)
                factor[i, j] = self._scaled(i, self._scaled(j, normal[i, j])) + select(i.eq(j), shift, 0.0)
            failed = potrf(factor)
            weakest.set(0)
            with lanes(n) as j:
                units[j] = self.unit[j]
                weakest.raise_to(select(self.unit[j].eq(0), 0.0, 1 / factor[j, j] ** 2))
            self._lacks_digits.set(self._lacks_digits | ~(COARSE_PIVOT * weakest < 1))
            self._factored.set(~failed & (self.damping * weakest < 2))
            damping.set(self.damping)
        with when(self._factored):
            step = Matrix.by_columns(self.step, n, const(1))
            with lanes(n) as j:
                self.unit[j] = units[j]
                self.step[j] = -self.g[j] * units[j] * self._stretch
            trsm(factor, step)
            trsm(factor.T, step, lower=False)
        with otherwise():  # rounding has swamped the damping, and elimination can raise each pivot
            super().solve(interrupted)
        return self._entry

    def is_singular(self) -> Node:
        return ~self._factored | self._is_damping(self._weakest)
