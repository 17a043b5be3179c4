"""Solves, inverses, Cholesky factors and log-determinants of large matrices, as stages with a `MatrixOperation`.

Such a stage X is implicit: its rules add up to zero, as B - A·X and A - X·Xᵀ do. The chain rule turns those into the
equations of X's tangent and adjoint, which the same factors solve.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from caspar.compiler.lower.indices import Index, IndexLowering, Rows, Step, as_real, count_of, sizes_of
from caspar.ir.factorisations import Factorisation, Job, MatrixOperation, Note
from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.node import ONE, Node, const, make, select
from caspar.ir.stages import Loop, Rule, Stage, runtime_size
from caspar.model import elimination, linalg
from caspar.model.axis import Axis
from caspar.model.expr import Expr
from caspar.model.factorisations import is_blocked, outer_axes, untransposed
from caspar.model.traversal import parts_of

#: With up to so many right-hand sides, A·X reads A's formula, so that no Jacobian of A is stored. But where A's inverse
#: is taken too, all read A's stage, so that one pass takes all of their adjoints through that formula.
NARROW = 4


class _Matrices(NamedTuple):
    """The entries of some matrices, and their factors."""

    entries: Stage
    factors: Stage
    of: Factorisation
    #: The solves that read the formula, each with the rule that would read the stage instead.
    narrow: list[tuple[Stage, Rule]]

    def stage(self, size: Node, job: Job, transposed: bool = False) -> Stage:
        return Stage(size, operation=MatrixOperation(job, self.of, transposed), operand=self.factors.read(0))


class FactorLowering(IndexLowering):
    """`entrywise` spells all out as elimination, for those who need each entry as a formula of earlier ones."""

    def __init__(self, unknowns: Sequence[Any], entrywise: bool) -> None:
        super().__init__(unknowns)
        self._entrywise, self._in_rows = entrywise, False
        self._solvers: dict[Expr, Callable[[Expr], Expr]] = {}
        self._stages: dict[Expr, Stage] = {}
        self._eliminations: dict[Expr, Expr] = {}
        self._looped: dict[Expr, Expr] = {}
        self._matrices: dict[tuple[Expr, bool], _Matrices] = {}
        self._whole: dict[tuple[Expr, Job], Stage] = {}

    @contextmanager
    def solving_in_rows(self) -> Iterator[None]:
        """Meanwhile a solve with a matrix of unknowns in each of several rows is implicit, however it would be else."""
        self._in_rows = True
        yield
        self._in_rows = False
        if self._matrices:  # nothing that is lowered later may read those
            for known in (self._entries, self._stages, self._matrices, self._whole):
                known.clear()

    def _is_blocked(self, a: Expr) -> bool:
        return not self._entrywise and is_blocked(a)

    def _is_in_rows(self, a: Expr) -> bool:
        counts = [axis.length or 0 for axis in outer_axes(a)]
        return self._in_rows and math.prod(counts) > 1 and not self._unknowns.isdisjoint(parts_of([a]))

    def _by_entries(self, e: Expr) -> Expr:
        return linalg.by_elimination(e, self._solvers)

    def _eliminated(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        if e not in self._eliminations:
            self._eliminations[e] = self._by_entries(e)
        return (yield self._eliminations[e], index, rows)

    def _cholesky(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        if not self._is_blocked(e.args[0]):
            return (yield from self._eliminated(e, index, rows))
        (a,) = e.args
        return (yield from self._factor_of(a)).read(_place(a, index, rows))

    def _inverse(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        if not self._is_blocked(e.args[0]):
            return (yield from self._eliminated(e, index, rows))
        a, transposed = untransposed(e.args[0])
        (yield from self._factorised(a)).of.inverts_any = True
        return (yield from self._inverse_of(a)).read(_place(a, index if transposed else _swapped(index), rows))

    def _logdet(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        if not self._is_blocked(e.args[0]):
            return (yield from self._eliminated(e, index, rows))
        a, _ = untransposed(e.args[0])
        if e not in self._stages:
            (entries, factors, of, _), inverse = (yield from self._factorised(a)), (yield from self._inverse_of(a))
            of.checks_pivots |= e.attr == "definite"
            of.inverts_any |= e.attr != "definite"
            loops, (*outer, i, j) = loops_over([*outer_axes(a), *a.axes[-2:]])
            matrix, n = flatten(outer, sizes_of(outer_axes(a))), of.n
            notes = {note: factors.read(of.notes(matrix) + int(note)) for note in Note}
            value, fault = notes[Note.LOGARITHM], {"definite": Note.INDEFINITE, "positive": Note.NEGATIVE}.get(e.attr)
            value = select((notes[fault] > 0) & (value > -math.inf), math.nan, value) if fault else value
            slope, left, right = (inverse.read((matrix * n + p) * n + q) for p, q in ((i, j), (i, i), (j, j)))
            curvature = slope**2 + notes[Note.CHOLESKY] * left * right
            change = make("integral", slope, entries.read((matrix * n + i) * n + j), curvature)
            rules = [Rule.of(loops[:-2], [(matrix, value)], loops[:-2]), Rule.of(loops, [(matrix, change)])]
            self._stages[e] = Stage(count_of(outer_axes(a)), rules)
        return self._stages[e].read(flatten([*(rows[row] for row in a.free), *index], sizes_of(outer_axes(a))))

    def _solve(self, e: Expr, index: Index, rows: Rows) -> Step[Node]:
        """The stage has a matrix X for each matrix A. Leading axes that A lacks are further columns of X."""
        if not (blocked := self._is_blocked(e.args[0])) and not self._is_in_rows(e.args[0]):
            return (yield from self._eliminated(e, index, rows))
        (a, transposed), b = untransposed(e.args[0]), e.args[1]
        axes, free, lead = [*outer_axes(e), *e.axes[-2:]], len(e.free), e.ndim - a.ndim
        shared = [*map(e.free.index, a.free), *(free + lead + k for k, size in enumerate(a.shape[:-2]) if size != 1)]
        columns = [k for k in range(len(axes)) if k not in (*shared, len(axes) - 2)]
        order = [*shared, len(axes) - 2, *columns]

        def place(full: Sequence[Node]) -> Node:
            return flatten([full[k] for k in order], [axes[k].size for k in order])

        if e not in self._stages:
            triangular = blocked and a.op == "cholesky"
            matrices = yield from self._factorised(a.args[0] if triangular else a, lower=triangular)
            stage, inner = matrices.stage(count_of(axes), Job.SOLVE, transposed), Loop.over(matrices.of.n)
            loops, full = loops_over(axes)
            own_rows, own = dict(zip(e.free, full)), tuple(full[free:])
            right = yield self._with_loops(b), self._broadcast(b, e.axes, own), own_rows
            outer = [*(own_rows[row] for row in a.free), *self._broadcast(a, (*e.axes[:-2], *a.axes[-2:]), own)[:-2]]
            pair = (inner.index, own[-2]) if transposed else (own[-2], inner.index)
            entries = [matrices.entries.read(flatten([*outer, *pair], sizes_of([*outer_axes(a), *a.axes[-2:]])))]
            narrow = blocked and math.prod(axes[k].length or math.inf for k in columns) <= NARROW
            if triangular or (narrow and (a, Job.INVERT) not in self._whole):
                entries.insert(0, (yield from self._entry(a, outer, *pair)))
            solution = stage.read(place([*full[:-2], inner.index, full[-1]]))
            product, *stored = (Rule.of((*loops, inner), [(place(full), -x * solution)], direction=1) for x in entries)
            stage.add(Rule.of(loops, [(place(full), as_real(right))], loops), product)
            if stored and product.values and not triangular:
                matrices.narrow.append((stage, stored[0]))
            if not blocked:  # if other rows read the solution, this copy is all that has to be lifted
                copy = Rule(loops, (place(full),), (stage.read(place(full)),), loops)
                stage = Stage(stage.size, [copy], tiled=True)
            self._stages[e] = stage
        return self._stages[e].read(place([*(rows[row] for row in e.free), *index]))

    def _with_loops(self, a: Expr) -> Expr:
        return self._looped.setdefault(a, elimination.looped(a))

    def _entry(self, a: Expr, outer: Sequence[Node], i: Node, j: Node) -> Step[Node]:
        return as_real((yield self._with_loops(a), (*outer[len(a.free) :], i, j), dict(zip(a.free, outer))))

    def _factorised(self, a: Expr, lower: bool = False) -> Step[_Matrices]:
        if (a, lower) not in self._matrices:
            axes = [*outer_axes(a), *a.axes[-2:]]
            loops, full = loops_over(axes)
            value = yield from self._entry(a, full[:-2], *full[-2:])
            rule = Rule(loops, (flatten(full, sizes_of(axes)),), (value,), loops)
            entries = Stage(count_of(axes), [rule], tiled=True)
            count, blocked = math.prod(axis.length or 0 for axis in axes[:-2]), self._is_blocked(a)
            of = Factorisation(a.shape[-1], count, lower, blocked)
            operation = MatrixOperation(Job.FACTORISE, of)
            factors = Stage(runtime_size(of.size), discrete=True, operation=operation, operand=entries.read(0))
            self._matrices[a, lower] = _Matrices(entries, factors, of, [])
        return self._matrices[a, lower]

    def _factor_of(self, a: Expr) -> Step[Stage]:
        """A - L·Lᵀ = 0. The operations look at the lower triangle of this only."""
        if (a, Job.FACTOR) not in self._whole:
            matrices = yield from self._factorised(a, lower=True)
            stage = self._whole[a, Job.FACTOR] = matrices.stage(matrices.entries.size, Job.FACTOR)
            loops, at, (i, j, k) = _product_loops(matrices.of)
            stage.add(
                *matrices.entries.rules,
                Rule.of(loops, [(at(i, j), -stage.read(at(i, k)) * stage.read(at(j, k)))], direction=1),
            )
        return self._whole[a, Job.FACTOR]

    def _inverse_of(self, a: Expr) -> Step[Stage]:
        """I - Aᵀ·X = 0. The slope of log det A is then X, entry for entry."""
        if (a, Job.INVERT) not in self._whole:
            matrices = yield from self._factorised(a)
            stage = self._whole[a, Job.INVERT] = matrices.stage(matrices.entries.size, Job.INVERT)
            for solve, product in matrices.narrow:
                solve.rules[-1] = product
            loops, at, (i, j, k) = _product_loops(matrices.of)
            stage.add(
                Rule.of(loops[:-2], [(at(i, i), ONE)]),
                Rule.of(loops, [(at(i, j), -matrices.entries.read(at(k, i)) * stage.read(at(k, j)))], direction=1),
            )
        return self._whole[a, Job.INVERT]


def _place(a: Expr, index: Index, rows: Rows) -> Node:
    return flatten([*(rows[row] for row in a.free), *index], sizes_of([*outer_axes(a), *a.axes[-2:]]))


def _swapped(index: Index) -> Index:
    return (*index[:-2], index[-1], index[-2])


def loops_over(axes: Sequence[Axis]) -> tuple[tuple[Loop, ...], list[Node]]:
    """A loop for each axis that needs one, and the index along every axis."""
    loops = [None if axis.size == 1 else Loop.over(axis.size) for axis in axes]
    return tuple(filter(None, loops)), [loop.index if loop else const(0) for loop in loops]


def _product_loops(of: Factorisation) -> tuple[tuple[Loop, ...], Any, list[Node]]:
    """The loops of a product of square matrices, the place of an entry (i, j), and three indices."""
    loops, (matrix, *indices) = loops_over([Axis(of.count), *[Axis(of.n)] * 3])
    return loops, lambda i, j: (matrix * of.n + i) * of.n + j, indices
