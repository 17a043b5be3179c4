"""Rows that are sparse but for a few long sums, such as a mean that is removed, or a total that fixes a gauge.

Each sum z = h(x) becomes an unknown, which keeps the rows sparse, and the step must obey h'·δx - δz = 0. With the
sparse matrix K and those constraints C, it is the range-space step

    δ = -(K⁻¹ - K⁻¹ Cᵀ (C K⁻¹ Cᵀ)⁻¹ C K⁻¹) g.

Where the sums fix a gauge, K is singular but for its damping, and C K⁻¹ Cᵀ would lose every digit. So Gram-Schmidt
makes the rows of C orthonormal in K⁻¹, and takes their share out of each vector before that is solved for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate

from caspar.compiler.codegen.kernels import Loader
from caspar.compiler.codegen.point import Point
from caspar.ir.program.language import Buffer, Local, Var, add_each, lanes, loop, parallel, serial
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import F64, INT, Node, Scalar, cast, const, select, sqrt
from caspar.ir.stages import Loop, Rule, Source, Stage, runtime_size
from caspar.linalg.sparse.ldl import SparseLdl
from caspar.linalg.sparse.placement import HostLdl

Evaluate = Callable[[Sequence[Stage], Mapping[Source, Loader]], list[Buffer]]


class LongSums:
    """They take the columns after the unknowns'. Each stage has its `starts` among them."""

    def __init__(self, point: Point, stages: Sequence[Stage]) -> None:
        *starts, count = accumulate((stage.size.value for stage in stages), initial=0)
        self._n, self._derivatives, self._sums = point.n, point.derivatives, runtime_size(count)
        self.starts: dict[Source, Node] = {x: point.n + start for x, start in zip(stages, starts)}
        #: The number of all columns, when compiling and at run time.
        self.columns, self.size = point.columns + count, point.n + self._sums
        self._all = Stage(self._sums)
        for stage, start in zip(stages, starts):
            entry = Loop.over(stage.size.value)
            self._all.add(Rule((entry,), (start + entry.index,), (stage.read(entry.index),), (entry,)))
        self._slopes = Buffer("slopes", F64, self._sums * self._n)
        #: The orthonormal rows of C, and K⁻¹ times each.
        self._rows, self._solved = (Buffer(name, F64, self._sums * self.size) for name in ("rows", "solved"))

    def linearize(
        self, evaluate: Evaluate, scales: Buffer, units: Buffer, gradient: Buffer, diagonal: Buffer
    ) -> Loader:
        """Find h' in the columns' scales, the sums' units, and the whole gradient. Returns about the true diagonal."""
        n, chosen, whole = self._n, Source(const(1)), Buffer("diagonal", F64, self._n)
        with _counting(self._sums) as i:
            pulled = self._derivatives.vjp(self._all, lambda k: cast(chosen.read(0).eq(k), F64))
            (slopes,) = evaluate([pulled], {chosen: lambda _: cast(i, F64)})
            with lanes(n) as j:
                self._slopes[i * n + j] = slopes[j] * scales[j]
        with parallel(n) as j:
            sums = Local(F64, gradient[j]), Local(F64, diagonal[j])
            with serial(0, self._sums) as k:
                slope = self._slope(k, j, diagonal)
                add_each(sums, [slope * gradient[n + k], slope * slope * diagonal[n + k]])
            gradient[j], whole[j] = sums
        with lanes(self._sums) as k:
            units[n + k] = select(diagonal[n + k].eq(0), 0.0, 1 / sqrt(diagonal[n + k]))
        return whole.__getitem__

    def _slope(self, i: Scalar, j: Node, diagonal: Buffer) -> Node:
        """A sum on which no residual depends may have any, even NaN."""
        return select(diagonal[self._n + i].eq(0), 0.0, self._slopes[self._n * i + j])

    def factorise(self, ldl: SparseLdl | HostLdl, units: Buffer, diagonal: Buffer) -> None:
        """K has been scaled by `units`, so that the sums' own diagonal is 1."""
        n, row, solution = self._n, Vector.of(ldl.rhs, self.size), Vector.of(ldl.solution, self.size)
        scale = Var()
        with _counting(self._sums) as i:
            with lanes(n) as j:
                row[j] = select(units[j].eq(0), 0.0, sqrt(diagonal[n + i]) * self._slope(i, j, diagonal) * units[j])
            with lanes(self._sums) as k:
                row[n + k] = select(k.eq(i), -1.0, 0.0)
            self._project(row, self._rows, self._solved, i)
            ldl.solve()
            scale.set(1 / sqrt(row.dot(solution)))
            for buffer, vector in ((self._rows, row), (self._solved, solution)):
                Vector.of(buffer, self.size, i).assign(vector * scale)

    def solve(self, ldl: SparseLdl | HostLdl) -> None:
        """For the right-hand side in the unknowns' columns."""
        with lanes(self._sums) as k:
            ldl.rhs[self._n + k] = 0.0
        self._project(Vector.of(ldl.rhs, self.size), self._rows, self._solved, self._sums)
        ldl.solve()
        self._project(Vector.of(ldl.solution, self.size), self._solved, self._rows, self._sums)  # this is rounding

    def _project(self, vector: Vector, along: Buffer, duals: Buffer, count: Scalar) -> None:
        with _counting(count) as i:
            share = vector.dot(Vector.of(duals, self.size, i))
            vector.assign(vector - Vector.of(along, self.size, i) * share)


@contextmanager
def _counting(count: Scalar) -> Iterator[Var]:
    i = Var(INT)
    i.set(0)
    with loop(lambda: i < count):
        yield i
        i.set(i + 1)
