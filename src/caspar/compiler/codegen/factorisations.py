"""The matrix operations of stages, staged.

A solver evaluates a model several times at one point: for its gradient, its curvature and each Hessian product. So the
last matrix is kept with its factors and its inverse. A comparison in O(n²) then saves the O(n³), in any solver.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from caspar.execution.setup import Setup
from caspar.ir.factorisations import ASYMMETRY, LEAST_PIVOT, Factorisation, Job, MatrixOperation, Note
from caspar.ir.implicit import Solved
from caspar.ir.program.language import Buffer, Procedure, Var, clear, lanes, loop, otherwise, when
from caspar.ir.program.matrices import Matrix
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import BOOL, F64, INT, ONE, Node, Scalar, cast, const, make, maximum, minimum, select, sqrt
from caspar.ir.scalar.terms import products
from caspar.ir.stages import Rule, Source, Stage
from caspar.linalg.dense import estimate
from caspar.linalg.dense.cholesky import potrf, potri
from caspar.linalg.dense.cholesky_derivatives import factor_adjoint, factor_tangent
from caspar.linalg.dense.lu import getrf, getrs, has_positive_pivots
from caspar.linalg.dense.products import each_entry, gemm
from caspar.linalg.dense.triangular import trsm

#: What is kept of a matrix. Buffers begin as zeros.
NOTHING, FACTORS, INVERSE = range(3)


def reads_lower_triangle(stage: Stage) -> bool:
    """Whether the stage's rules add up to one square matrix, whose upper triangle its operation ignores."""
    operation = stage.operation
    return operation is not None and operation.job is Job.PERTURB and estimate(stage.size) == operation.of.n**2


def change_of_matrix(stage: Stage) -> Stage | None:
    """For the tangent of one inverse X, which solves Aᵀ·dX = Sᵀ·X: the stage S."""
    operation, rules = stage.operation, stage.rules
    if not operation or operation[:3] != (Job.SOLVE, operation.of, True) or len(rules) != 1:
        return None
    n, (rule,) = operation.of.n, rules
    loops = [loop for loop in rule.loops if loop.index.value != 1]
    once = {loop.index: const(0) for loop in rule.loops if loop not in loops}  # as a Jacobian of one column has
    rule = rule.with_roots(walk.substitute(rule.roots, once))
    if [loop.index.value for loop in loops] != [n] * 3 or len(rule.values) != 1 or estimate(stage.size) != n * n:
        return None
    (i, j, k), (term, *others) = (loop.index for loop in loops), products(rule.values[0])
    moving = [x for x in term.factors if j in walk.nodes([x])]
    if others or len(moving) != 1 or rule.indices[0] is not i * n + j:
        return None
    (read,), inverts = moving, MatrixOperation(Job.INVERT, operation.of)
    if read.op != "read" or getattr(read.value, "operation", None) != inverts or read.args[0] is not k * n + j:
        return None
    if read.value.operand is not stage.operand:
        return None
    loops = [loops[2], loops[0]]
    return Stage(stage.size, [Rule.of(loops, [(k * n + i, walk.substitute(rule.values, {read: ONE})[0])], loops)])


class MatrixOperations:
    """Those of all evaluations of a model."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._all: dict[tuple[Factorisation, int], Factors] = {}
        self._of: dict[Source, Factors] = {}
        self._solutions: dict[Any, Any] = {}
        self._uses = Counter[Any]()
        self._results: dict[Source, Buffer] = {}

    def begin(self) -> dict[Source, Buffer]:
        """An evaluation, and where its results will be. Copies of a stage within one may differ, so they share none."""
        self._uses, self._results = Counter(), {}
        return self._results

    def result(self, stage: Stage, buffers: Mapping[Source, Buffer]) -> Buffer:
        """The buffer of a stage that follows from its matrix alone. It is kept, and not to be written."""
        assert stage.operation and stage.operand is not None
        job, of = stage.operation[:2]
        if job is Job.FACTORISE:
            self._uses[of] += 1
            if (key := (of, self._uses[of])) not in self._all:
                self._all[key] = Factors(of)
            factors = self._of[stage] = self._all[key]
            factors.factorise(buffers[stage.operand.value])
        else:
            factors = self._factors(stage)
        self._results[stage] = factors.inverse() if job is Job.INVERT else factors.buffer
        return self._results[stage]

    def solutions(self, stage: Solved, buffers: Mapping[Source, Buffer]) -> Buffer:
        """Likewise for a stage that an iteration fills."""
        from caspar.compiler.implicit.kernel import Solutions

        assert stage.operand is not None
        self._uses[stage.recipe] += 1
        if (key := (stage.recipe, self._uses[stage.recipe])) not in self._solutions:
            self._solutions[key] = Solutions(*stage.recipe)
        self._results[stage] = self._solutions[key].update(buffers[stage.operand.value])
        return self._results[stage]

    def apply(self, stage: Stage, out: Buffer) -> None:
        """`out` holds the sum of the stage's rules."""
        assert stage.operation
        self._factors(stage).apply(stage.operation, out, stage.size)

    def sandwich(self, stage: Stage, out: Buffer, spare: Buffer) -> None:
        """`out` holds the stage's `change_of_matrix`."""
        self._factors(stage).sandwich(out, spare)

    def _factors(self, stage: Stage) -> Factors:
        assert stage.operation and stage.operand is not None
        if stage.operand.value not in self._of:  # no unknown moves the matrix, so its factors are data
            self._of[stage.operand.value] = Factors(stage.operation.of, self._setup.load(stage.operand).value)
        return self._of[stage.operand.value]


class Factors:
    """The operations on one factorisation, whose result lies in `buffer`."""

    def __init__(self, of: Factorisation, buffer: Buffer | None = None) -> None:
        self._of, self.buffer = of, buffer or Buffer("factors", F64, of.size)
        self._has = Buffer("kept", INT, of.count)
        #: The matrix at hand.
        self._member = Var(INT) if of.count > 1 else const(0)
        self._factorise, self._invert = Procedure(self._factorise_kept), Procedure(self._invert_factors)

    @cached_property
    def _kept(self) -> Buffer:
        return Buffer("matrix", F64, self._of.count * self._of.n**2)

    @cached_property
    def _inverse(self) -> Buffer:
        return Buffer("inverse", F64, self._of.count * self._of.n**2)

    def factorise(self, entries: Buffer) -> None:
        size, changed = self._of.n**2, Var()
        with self._each_member() as m:
            changed.set(self._has[m].eq(NOTHING))
            with lanes(size) as k:
                entry = entries[m * size + k]
                changed.raise_to(~entry.eq(self._kept[m * size + k]))
                self._kept[m * size + k] = entry
            with when(changed > 0):
                self._factorise()
                self._has[m] = FACTORS

    def inverse(self) -> Buffer:
        with self._each_member() as m, when(self._has[m] < INVERSE):
            self._invert()
            self._has[m] = select(self._has[m].eq(FACTORS), INVERSE, NOTHING)  # others' factors may change
        return self._inverse

    def apply(self, operation: MatrixOperation, out: Buffer, size: Node) -> None:
        """A linear operation, in place."""
        n, entries = self._of.n, size // self._of.count
        with self._each_member() as m, _unless_zero(operation.gated, out, m, entries), self._factors() as factors:
            if operation.job is Job.SOLVE:
                with self._own(out, entries // n) as b:
                    self._solve(factors, b, operation.transposed)
                return
            width = estimate(entries) // n**2  # the columns of a Jacobian lie side by side
            with _counted(Var(INT) if width > 1 else const(0), width) as column:
                places = None if self._of.count * width == 1 else lambda k: m * entries + k * width + column
                with _gathered(out, n, n, places) as b:
                    (factor_adjoint if operation.transposed else factor_tangent)(factors, b)

    def sandwich(self, out: Buffer, spare: Buffer) -> None:
        """S becomes X·Sᵀ·X, for the kept inverse X. If both are symmetric, so is that, and a triangle will do."""
        n, asymmetric, nonzero = self._of.n, Var(), Var()
        x, s, half = (Matrix.by_rows(buffer, n, n) for buffer in (self._inverse, out, spare))
        clear(nonzero)
        asymmetric.set(self._note(Note.CHOLESKY).eq(0))
        with each_entry(s) as (i, j), when(j <= i):
            below, above = s[i, j], s[j, i]
            nonzero.raise_to(~(below.eq(0) & above.eq(0)))
            asymmetric.raise_to(~(abs(below - above) <= ASYMMETRY * abs(below)))
        with when(nonzero > 0):
            gemm(half, s.T, x)
            with when(asymmetric > 0):
                gemm(s, x, half)
            with otherwise():
                gemm(s, x, half, lower=True)
                with each_entry(s) as (i, j), when(j > i):
                    s[i, j] = s[j, i]

    def _solve(self, factors: Matrix, b: Matrix, transposed: bool) -> None:
        if self._of.lower:
            return trsm(factors.T if transposed else factors, b, lower=not transposed)
        with when(self._note(Note.CHOLESKY) > 0):
            trsm(factors, b)
            trsm(factors.T, b, lower=False)
        with otherwise():
            getrs(factors.T, self._swap, b, transposed)
        return None

    def _invert_factors(self) -> None:
        with self._factors() as factors, self._own(self._inverse, self._of.n, load=False) as out:
            with when(self._note(Note.CHOLESKY) > 0):
                potri(factors, out)
            with otherwise():
                wanted = Var(BOOL)  # a line search may often leave the domain of logdet, where no slope counts
                wanted.set(self._note(Note.INDEFINITE).eq(0) | self._of.inverts_any)
                with each_entry(out) as (i, j):
                    out[i, j] = select(wanted, select(i.eq(j), 1.0, 0.0), math.nan)
                with when(wanted):
                    getrs(factors.T, self._swap, out, transposed=True)

    def _factorise_kept(self) -> None:
        with self._own(self.buffer, self._of.n, load=False) as factors:
            (self._lower_factor if self._of.lower else self._cholesky_or_lu)(factors)

    def _lower_factor(self, factors: Matrix) -> None:
        self._restore(factors)
        failed = potrf(factors)
        with each_entry(factors) as (i, j):
            factors[i, j] = select(j > i, 0.0, select(failed, math.nan, factors[i, j]))

    def _cholesky_or_lu(self, factors: Matrix) -> None:
        """If A + Aᵀ is positive definite, so are all of A's pivots positive."""
        n, roots = self._of.n, Buffer("roots", F64, self._of.n)
        asymmetric, indefinite, needs_lu, logarithm, flips = Var(), Var(BOOL), Var(), Var(), Var()
        clear(asymmetric, logarithm, flips)

        def symmetric_part(i: Node, j: Node) -> Node:
            below, above = self._entry(i, j), self._entry(j, i)
            asymmetric.raise_to(~(abs(below - above) <= ASYMMETRY * roots[i] * roots[j]))
            return below / 2 + above / 2

        with lanes(n) as i:
            roots[i] = sqrt(abs(self._entry(i, i)))
        with lanes(n) as i:  # one column tells most matrices that are not symmetric
            symmetric_part(i, const(0))
        with when(asymmetric.eq(0) | self._of.checks_pivots), each_entry(factors) as (i, j), when(j <= i):
            factors[i, j] = symmetric_part(i, j)
        indefinite.set(True)
        with when(asymmetric.eq(0) | self._of.checks_pivots):
            indefinite.set(potrf(factors))
        needs_lu.set((asymmetric > 0) | indefinite)
        with lanes(n) as i:
            needs_lu.raise_to(~(factors[i, i] ** 2 > LEAST_PIVOT * self._entry(i, i)))
        if self._of.checks_pivots:
            with when((asymmetric > 0) & indefinite):
                self._restore(factors)
                indefinite.set(~has_positive_pivots(factors.T))
        with when(needs_lu > 0):
            self._restore(factors.T)
            swaps = getrf(factors.T)
            with lanes(n) as i:
                row = minimum(maximum(swaps[i] - 1, i), n - 1)  # whatever a library makes of NaN
                self.buffer[self._of.notes(self._member) + len(Note) + i] = row
                flips.add(select(row.eq(i), 0.0, 1.0) + select(factors[i, i] < 0, 1.0, 0.0))
        with lanes(n) as i:
            logarithm.add(select(needs_lu > 0, 1.0, 2.0) * make("log", abs(factors[i, i])))
        for note, value in zip(Note, (needs_lu.eq(0), logarithm, flips % 2, indefinite)):
            self.buffer[self._of.notes(self._member) + int(note)] = value

    def _entry(self, i: Node, j: Node) -> Node:
        return self._kept[(self._member * self._of.n + i) * self._of.n + j]

    def _restore(self, a: Matrix) -> None:
        with each_entry(a) as (i, j):
            a[i, j] = self._entry(i, j)

    def _note(self, k: Scalar) -> Node:
        return self.buffer[self._of.notes(self._member) + (int(k) if isinstance(k, Note) else k)]

    def _swap(self, k: Node) -> Node:
        return cast(self._note(len(Note) + k), INT)

    def _each_member(self) -> AbstractContextManager[Var | Node]:
        return _counted(self._member, self._of.count)

    def _factors(self) -> AbstractContextManager[Matrix]:
        return self._own(self.buffer, self._of.n, store=False)

    def _own(self, buffer: Buffer, columns: Scalar, **ways: bool) -> AbstractContextManager[Matrix]:
        """The member's matrix in a buffer."""
        n = self._of.n
        places = None if self._of.count == 1 else lambda k: self._member * n * columns + k
        return _gathered(buffer, n, columns, places, **ways)


@contextmanager
def _counted(number: Var | Node, count: int) -> Iterator[Var | Node]:
    """A loop, unless the number is a constant."""
    if isinstance(number, Node):
        yield number
        return
    number.set(0)
    with loop(lambda: number < count):
        yield number
        number.set(number + 1)


@contextmanager
def _unless_zero(gated: bool, b: Buffer, member: Var | Node, entries: Node) -> Iterator[None]:
    if not gated:
        yield
        return
    clear(nonzero := Var())
    with lanes(entries) as k:
        nonzero.raise_to(~b[member * entries + k].eq(0))
    with when(nonzero > 0):
        yield


@contextmanager
def _gathered(
    buffer: Buffer,
    rows: int,
    columns: Scalar,
    place: Callable[[Node], Node] | None,
    load: bool = True,
    store: bool = True,
) -> Iterator[Matrix]:
    """A matrix by rows. A library needs a fixed address, so one whose entries have a `place` is worked on in a copy."""
    size = const(rows) * columns
    copy = Buffer("member", F64, size) if place else buffer
    if place and load:
        with lanes(size) as k:
            copy[k] = buffer[place(k)]
    yield Matrix.by_rows(copy, rows, columns)
    if place and store:
        with lanes(size) as k:
            buffer[place(k)] = copy[k]
