"""The groups of rows in a program: what each is, its weight, and its ρ."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from caspar.compiler.autodiff.scales import variance
from caspar.compiler.codegen.point import Point
from caspar.execution.setup import Setup
from caspar.execution.steps import Put
from caspar.ir.program.language import Buffer, Local, Var, clear, lanes, parallel, serial
from caspar.ir.scalar.node import F64, FALSE, INT, TRUE, Node, maximum, select, sqrt
from caspar.ir.stages import Source, Stage, runtime_size
from caspar.solvers.admm.splitting import Prox, Splitting
from caspar.solvers.common.equilibration import Equilibration

#: An equality's ρ is so many times what it would be, as its z never has to move.
EQUALITY = 300.0


class Groups:
    """There are `count` groups of `m` rows in all, and the first so many are `constraints`."""

    def __init__(self, split: Splitting, setup: Setup) -> None:
        self.m, self.count = runtime_size(int(split.first[-1])), runtime_size(len(split.kinds))
        self.constraints = runtime_size(split.constraints)
        #: The kinds that there are; and whether each group is one row, so that the loops can be SIMD.
        self.kinds, self.single = {kind for kind, _ in split.groups}, all(a.shape[-1] == 1 for _, a in split.groups)
        self.kind, self.first = (Buffer(name, INT, given=True) for name in ("kind", "first"))
        setup.step(Put(self.kind, split.kinds))
        setup.step(Put(self.first, split.first))
        #: A group's ρ is the `factor` that all share, which has no units, times its `stiffness`.
        self.factor, self.stiffness = Buffer("rho", F64, 1), Buffer("stiffness", F64, self.count)
        self.weight = Buffer("weight", F64, self.count)

    def each(self) -> AbstractContextManager[Node]:
        return lanes(self.count) if self.single else parallel(self.count, 4 * self.m)

    def span(self, k: Node) -> tuple[Node, Node]:
        return (k, k + 1) if self.single else (self.first[k], self.first[k + 1])

    def rows(self, k: Node) -> AbstractContextManager[Node]:
        return nullcontext(k) if self.single else serial(*self.span(k))

    @contextmanager
    def each_row(self) -> Iterator[tuple[Node, Node]]:
        """Yields the group and the row."""
        with self.each() as k, self.rows(k) as i:
            yield k, i

    def is_kind(self, k: Node, *kinds: Prox) -> Node:
        found = FALSE
        for kind in sorted(self.kinds.intersection(kinds)):
            found |= self.kind[k].eq(kind)
        return TRUE if self.kinds <= set(kinds) else found

    def rho(self, k: Node) -> Node:
        return self.factor[0] * self.stiffness[k]

    def set_stiffness(self, point: Point, rows: Stage, curvature: Buffer, scales: Equilibration) -> None:
        """A constraint's is the cost's scale over the square of its own. A term's is the smooth part's curvature D
        along its rows, 1 / Σⱼ Jᵢⱼ²/Dⱼ, or as a constraint's if that is more. But the size of a row that is to become
        zero says little, so norms and hinges share one scale for weight · row.
        """
        cost, squares, count, inverse = Var(), Var(), Var(), Source(point.n)
        stage = variance(point.derivatives, point.perturbed([rows])[0], inverse.read)
        (compliance,) = point.evaluate([stage], {inverse: lambda j: 1 / maximum(curvature[j], 1e-200)})
        clear(squares, count)
        cost.set(scales.cost)
        with self.each() as k:
            square, slope = Local(F64), self.slope(k)
            with self.rows(k) as i:
                square.set(maximum(square, scales.row[i] ** 2))
            self.stiffness[k] = square
            cost.raise_to(slope * sqrt(square))
            squares.add(slope**2 * square)
            count.add(select(slope > 0, 1.0, 0.0))
        with self.each() as k:
            (first, last), slope, total = self.span(k), self.slope(k), Local(F64)
            with self.rows(k) as i:
                total.set(total + compliance[i])
            by_curvature = select((k >= self.constraints) & (total > 0), (last - first) / total, 0.0)
            by_scale = select(cost > 0, cost, 1.0) / select(slope > 0, squares / count / slope**2, self.stiffness[k])
            self.stiffness[k] = select(self.is_kind(k, Prox.ZERO), EQUALITY, 1.0) * maximum(by_scale, by_curvature)

    def slope(self, k: Node) -> Node:
        """The steepest that a norm or a hinge is. Zero for any other group."""
        return select(self.is_kind(k, Prox.GIVEN), 0.0, self.weight[k])
