"""Conjugate gradients on block-sparse rows, after eliminating one family of blocks if there is one to eliminate.

With the eliminated blocks p and the kept blocks c, the damped normal equations are

    [U  W] [δc]     [gc]
    [Wᵀ V] [δp] = - [gp]        where V is block diagonal,

so (U - W V⁻¹ Wᵀ) δc = -(gc + W y) with y = -V⁻¹ gp, and then δp = y - V⁻¹ Wᵀ δc. Neither J nor any of U and W is
stored: each product goes over the rows again, which costs less than loading them would.

In mixed precision, values and gradients are float64, so every verdict is too; only curvature is float32.

Constraints are rows like any others: the penalty terms of an augmented Lagrangian. As that outer loop takes the
unknowns as one vector, each move is then copied there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from caspar.compiler.codegen.layout import Chunked, Sliced, VisitedRow, lay_out
from caspar.compiler.codegen.point import Point
from caspar.compiler.structure.blocks import Blocks, BlockTerm, LinearisedRow, Slot, Structure
from caspar.compiler.structure.nonlinearity import Nonlinearity
from caspar.compiler.structure.squares import LeastSquares, rows_of
from caspar.execution.setup import Setup
from caspar.execution.steps import LoadOrigins
from caspar.ir.program.language import Buffer, Var, clear, lanes, parallel
from caspar.ir.program.records import Columns, records
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import (
    BOOL,
    F32,
    F64,
    INT,
    ONE,
    ZERO,
    Node,
    Type,
    cast,
    dot,
    finite,
    maximum,
    minimum,
    select,
    sqrt,
    total,
)
from caspar.linalg.small_matrices import Ldl, Vector, lower_pairs, minus, plus, scaled, times, transposed
from caspar.solvers.least_squares.systems.block_store import BlockStore
from caspar.solvers.least_squares.systems.pcg import ConjugateGradients, Part, is_singular, unit_of
from caspar.solvers.least_squares.systems.system import Column, RowParts, RowSample, System

#: Float32 rounds the reduced matrix by about this much of its diagonal, so less damping could leave it indefinite.
FLOAT32_DAMPING = 1e-6
#: Where elimination leaves less than this of a diagonal entry, that damping holds the block still.
CANCELLED = 1e-5
RowSum = Callable[[VisitedRow], Sequence[Node]]


class Schur(System):
    direct, least_damping = False, 1e-12

    def __init__(
        self,
        problem: LeastSquares,
        structure: Structure,
        eliminated: Blocks | None,
        real: Type,
        trips: tuple[int, int],
        setup: Setup,
    ) -> None:
        families, terms = structure
        super().__init__(Nonlinearity.of(problem), total([family.count * family.dof for family in families]))
        self.name, self.real, self.setup, self.coarse = "schur" if eliminated else "pcg", real, setup, Var(BOOL)

        def has_many_rows(family: Blocks) -> bool:
            rows = sum(rows_of(term.loops) for term in terms for slot in term.slots if slot.family is family)
            return rows >= 16 * family.blocks or (eliminated is not None and family.blocks <= 4096)

        for term in terms:
            term.linearize(eliminated)
        layouts = [
            Chunked(f, terms, trips) if f is not eliminated and has_many_rows(f) else Sliced(f, terms) for f in families
        ]
        lay_out(layouts, setup)
        bounds = problem.model.bounds
        self.stores = {x.family: BlockStore(x, real, x.family is not eliminated, bounds, setup) for x in layouts}
        if problem.penalties:
            self.point = Point(problem.model, setup)
        else:
            self.records = [store.placement for store in self.stores.values()]
        self.p = self.stores[eliminated] if eliminated else None
        self.kept = {s: Part(s.family.count, s.family.dof, s.publish) for s in self.stores.values() if s is not self.p}
        self.cg = ConjugateGradients(list(self.kept.values()), self)
        if self.p:
            dof, count = self.p.family.dof, self.p.layout.capacity
            (self.v_factor,) = records("v_factor", real, count, len(lower_pairs(dof)))
            self.y = Columns("y", real, count, dof)

    # Rows

    def _eliminated(self, term: BlockTerm) -> Slot | None:
        return next((slot for slot in term.slots if self.stores[slot.family] is self.p), None)

    def _counts(self, slot: Slot) -> bool:
        """Each row adds to the cost in just one of its visits."""
        return slot is (self._eliminated(slot.term) or slot.term.slots[0])

    def _loader(self, own: Vector, field: str) -> Callable[[VisitedRow, Slot], Vector]:
        """Loads a field of a row's blocks, given that of the block whose rows these are."""

        @cache
        def load(place: VisitedRow, slot: Slot) -> Vector:
            return own if slot is place.visit.slot else getattr(self.stores[slot.family], field)[place.block(slot)]

        return load

    def _row(self, place: VisitedRow, values: Callable[[VisitedRow, Slot], Vector], type: Type) -> LinearisedRow:
        return LinearisedRow(place.visit.term, lambda slot: values(place, slot), place.data, type, self.setup)

    def _count(self, row: LinearisedRow) -> None:
        self.cost.add(row.cost)
        self.magnitude.add(row.magnitude)

    # Linearising

    def reset(self) -> None:
        super().reset()
        self.coarse.set(0)
        self.cg.reset()

    def linearize(self) -> None:
        if self.p:
            self._linearize_eliminated(self.p)
        for store, part in self.kept.items():
            self._linearize_kept(store, part)

    def _linearize_eliminated(self, store: BlockStore) -> None:
        """V's factors, and y."""
        dof, pairs = store.family.dof, lower_pairs(store.family.dof)

        def summand(i: Node) -> RowSum:
            exact = self._loader(store.exact[i], "exact")

            def add(place: VisitedRow) -> Sequence[Node]:
                row = self._row(place, exact, F64)
                self._count(row)
                return _normal_equations(row, place.visit.slot)

            return add

        def finish(i: Node, sums: list[Node]) -> None:
            gradient, gram, diagonal = _unpacked(sums, dof)
            active = self._measure(store, i, gradient, diagonal)
            factor, _ = _damped(gram, diagonal, active, self.damping.node())
            y = factor.solve([select(a, 0.0, -g) for a, g in zip(active, gradient)])
            self.v_factor[i], self.y[i], store.direction[i] = factor.packed, y, y
            self.predicted.add(-0.5 * dot([select(a, 0.0, g) for a, g in zip(active, gradient)], y))

        store.layout.sum([F64] * (dof + len(pairs)), summand, finish)

    def _linearize_kept(self, store: BlockStore, part: Part) -> None:
        """The right-hand side, and the diagonal blocks of the reduced matrix, which precondition it."""
        dof, pairs, width = store.family.dof, lower_pairs(store.family.dof), len(store.family.directions)

        def summand(i: Node) -> RowSum:
            exact, chain = self._loader(store.exact[i], "exact"), store.chain(i, self.real)
            rounded = exact if self.real == F64 else self._loader(store.values[i], "values")

            def add(place: VisitedRow) -> Sequence[Node]:
                slot, precise = place.visit.slot, self._row(place, exact, F64)
                row = precise if self.real == F64 else self._row(place, rounded, F32)
                if self._counts(slot):
                    self._count(precise)
                jc = both = times(row.jacobian(slot), chain)
                for other in slot.term.slots:  # a row may read one block twice
                    if other is not slot and other.family is slot.family:
                        same, extra = place.block(other).eq(i), times(row.jacobian(other), chain)
                        both = [plus(a, [select(same, x, 0.0) for x in b]) for a, b in zip(both, extra)]
                columns, reduced = transposed(jc), transposed(both)
                gradient = [dot(column, precise.residuals) for column in transposed(precise.jacobian(slot))]
                if not self.p:
                    return [*gradient, *(dot(columns[a], reduced[b]) for a, b in pairs)]
                diagonal, wy = [dot(a, b) for a, b in zip(columns, reduced)], [ZERO] * dof
                if point := self._eliminated(slot.term):
                    jp, j = row.jacobian(point), place.block(point)
                    y, factor = self.p.direction[j], Ldl(self.v_factor[j], point.family.dof)
                    wy = [dot(column, [dot(r, y) for r in jp]) for column in columns]
                    reduced = transposed(_projected(both, jp, factor))
                return [*gradient, *(dot(columns[a], reduced[b]) for a, b in pairs), *diagonal, *wy]

            return add

        def finish(i: Node, sums: list[Node]) -> None:
            gradient, gram = store.pull(i, sums[:width]), dict(zip(pairs, sums[width:]))
            rest = sums[width + len(pairs) :] or [*(gram[k, k] for k in range(dof)), *[ZERO] * dof]
            diagonal, wy = rest[:dof], rest[dof:]
            active = self._measure(store, i, gradient, diagonal)
            if self.real == F32 and self.p:
                for k in range(dof):
                    self.coarse.raise_to(~active[k] & (gram[k, k] < CANCELLED * diagonal[k]))
            factor, shift = _damped(gram, store.family.metric(diagonal), active, self._kept_damping())
            self.cg.begin(part, i, factor, shift, [select(a, 0.0, -(g + w)) for a, g, w in zip(active, gradient, wy)])

        store.layout.sum([F64] * width + [self.real] * (len(pairs) + (2 * dof if self.p else 0)), summand, finish)

    def _kept_damping(self) -> Node:
        return maximum(self.damping, FLOAT32_DAMPING if self.real == F32 else 0.0)

    def _measure(self, store: BlockStore, i: Node, gradient: Vector, diagonal: Vector) -> list[Node]:
        x = store.x[i]
        active = [a | b for a, b in zip(store.limits.active_set(i, x, gradient), store.family.zero_columns(diagonal))]
        columns = [*map(Column, gradient, diagonal, active, store.family.scales(x))]
        self.measure_columns(columns, bool(store.family.manifold))
        if self.nonlinearity.saturates and not store.family.manifold:
            self.watch_columns(store.layout.capacity, i, columns)
        return active

    # Solving

    def _eliminate(self, finish: Callable[[Node, Ldl, list[Node]], None]) -> None:
        """-V⁻¹ Wᵀ v, for the direction v that the kept blocks have published."""
        store = self.p
        assert store is not None

        def summand(i: Node) -> RowSum:
            values, directions = self._loader(store.values[i], "values"), self._loader([], "direction")

            def add(place: VisitedRow) -> Sequence[Node]:
                row, slot = self._row(place, values, self.real), place.visit.slot
                return row.pull(slot, row.push({other: directions(place, other) for other in place.visit.others}))

            return add

        def solve(i: Node, sums: list[Node]) -> None:
            factor = Ldl(self.v_factor[i], store.family.dof)
            finish(i, factor, factor.solve([select(active, 0.0, -x) for active, x in zip(factor.active(), sums)]))

        joined = [visit for visit in store.layout.visits if visit.others]
        store.layout.sum([self.real] * store.family.dof, summand, solve, joined)

    def _multiply(self) -> None:
        if p := self.p:
            self._eliminate(lambda i, _, v: p.direction.__setitem__(i, v))
        for store, part in self.kept.items():

            def summand(i: Node, store: BlockStore = store) -> RowSum:
                values, directions = (
                    self._loader(store.values[i], "values"),
                    self._loader(store.direction[i], "direction"),
                )

                def add(place: VisitedRow) -> Sequence[Node]:
                    row = self._row(place, values, self.real)
                    return row.pull(
                        place.visit.slot, row.push({s: directions(place, s) for s in place.visit.term.slots})
                    )

                return add

            def finish(i: Node, sums: list[Node], store: BlockStore = store, part: Part = part) -> None:
                self.cg.receive(part, i, store.pull(i, sums))

            store.layout.sum([self.real] * len(store.family.directions), summand, finish)

    def try_step(self, interrupted: Callable[[], Node]) -> None:
        if self.kept:
            self.cg.solve(self._multiply, interrupted, self._kept_damping())
        for store, part in self.kept.items():
            with parallel(store.family.count) as i:
                step, shift, damping = part.x[i], part.shift[i], self._kept_damping()
                self.predicted.add(0.5 * part.gain(i, step))
                self.measure_step(step, dot(shift, [x * x for x in step]) / damping, damping, part.is_singular(i))
                part.x[i] = step = self._perturbed(i, step, [unit_of(d, damping) for d in shift])
                store.trial[i] = store.hoist(store.limits.move(i, store.x[i], step))
                store.publish(i, step)
        if self.p:
            self._eliminate(self._try_eliminated)
        for store in self.kept:
            self._try_other_terms(store)

    def _perturbed(self, i: Node, step: Vector, units: Vector) -> list[Node]:
        return [cast(self.perturbed(i * len(step) + k, x, units[k]), x.type) for k, x in enumerate(step)]

    def _try_other_terms(self, store: BlockStore) -> None:
        """The trial cost of terms that read no eliminated block."""

        def summand(i: Node) -> RowSum:
            costs = self._trial_costs([store.trial[i]])

            def add(place: VisitedRow) -> Sequence[Node]:
                self.trial_cost.add(*costs(place))
                return []

            return add

        if visits := [visit for visit in store.layout.visits if self._counts(visit.slot)]:
            store.layout.sum([], summand, None, visits)

    def _try_eliminated(self, i: Node, factor: Ldl, correction: list[Node]) -> None:
        """With the kept blocks at their step's end, each of these is a small problem of its own. It takes its step,
        half of that, or a second Gauss-Newton step too, whichever costs least.

        Among a million blocks some always overshoot, and would otherwise raise the damping for all.
        """
        store = self.p
        assert store is not None and isinstance(store.layout, Sliced)
        step, damping, x, layout = plus(self.y[i], correction), self.damping.node(), store.x[i], store.layout

        def length2(v: Vector) -> Node:
            return dot(factor.diagonal(), [entry * entry for entry in v])

        def end(v: Vector) -> Vector:
            return store.limits.move(i, x, [cast(entry, F64) for entry in v])

        self.predicted.add(0.5 * damping / (1 + damping) * length2(step))
        shift = [damping / (1 + damping) * d for d in factor.diagonal()]
        # A block on its way to infinity is always held back by the damping, and has nothing left to gain.
        singular = is_singular(factor, shift)
        square = select(singular & self.nonlinearity.recedes, 0.0, length2(step) / (1 + damping))
        self.measure_step(step, square, damping, singular)
        step = self._perturbed(i, step, [unit_of(d, damping) for d in shift])
        at_trial, active = self._loader(end(step), "trial"), factor.active()

        def add(place: VisitedRow) -> Sequence[Node]:
            row = self._row(place, at_trial, F64)
            return [row.cost, *_normal_equations(row, place.visit.slot)]

        least, *sums = layout.over_rows(i, [F64] * (1 + factor.n + len(factor.packed)), add, layout.visits)
        gradient, gram, diagonal = _unpacked(sums, factor.n)
        second = _damped(gram, diagonal, active, damping)[0].solve(
            [select(a, 0.0, -g) for a, g in zip(active, gradient)]
        )
        second = scaled(minimum(sqrt(length2(step) / length2(second)), 1.0), second)  # it is trusted no further
        others = [[cast(v, self.real) for v in plus(step, second)], [0.5 * v for v in step]]
        costs = layout.over_rows(i, [F64, F64], self._trial_costs([*map(end, others)]), layout.visits)
        for other, cost in zip(others, costs):
            better = (cost < least) | ~finite(least)
            step, least = [select(better, b, a) for a, b in zip(step, other)], select(better, cost, least)
        store.direction[i] = step
        self.trial_cost.add(least)

    def _trial_costs(self, ends: Sequence[Vector]) -> RowSum:
        """A row's cost after the step, for each of some places where its own block may end."""
        others = self._loader([], "trial")

        def cost(place: VisitedRow, end: Vector) -> Node:
            return self._row(place, lambda _, slot: end if slot is place.visit.slot else others(place, slot), F64).cost

        return lambda place: [cost(place, end) for end in ends]

    def sum_over_rows(self, parts: RowParts, levels: Sequence[Node]) -> list[Node]:
        sums = [Var() for _ in parts(RowSample(ZERO, ZERO, ZERO), levels)]
        clear(*sums)
        for seed, store in enumerate(self.stores.values()):
            with (lanes if store is self.p else parallel)(store.family.count) as i:
                dof = store.family.dof
                if store is self.p:
                    units = [unit_of(d, ONE) for d in Ldl(self.v_factor[i], dof).diagonal()]
                else:
                    units = [unit_of(d, self._kept_damping()) for d in self.kept[store].shift[i]]
                move = [irregular(i * dof + k, seed) * unit for k, unit in enumerate(units)]
                if store is self.p:
                    store.direction[i] = move
                else:
                    store.publish(i, move)
        for store in self.stores.values():

            def summand(i: Node, store: BlockStore = store) -> RowSum:
                exact, directions = self._loader(store.exact[i], "exact"), self._loader(store.direction[i], "direction")

                def add(place: VisitedRow) -> Sequence[Node]:
                    row = self._row(place, exact, F64)
                    moves = {s: [cast(x, F64) for x in directions(place, s)] for s in place.visit.term.slots}
                    samples = map(RowSample, row.residuals, map(abs, row.push(moves)), row.data_sizes())
                    rows = [parts(sample, levels) for sample in samples]
                    for variable, column in zip(sums, zip(*rows)):
                        variable.add(total(column))
                    return []

                return add

            if visits := [visit for visit in store.layout.visits if self._counts(visit.slot)]:
                store.layout.sum([], summand, None, visits)
        return [x.node() for x in sums]

    def move(self, stepped: Callable[[], Node]) -> None:
        for store in self.stores.values():
            with (lanes if store is self.p else parallel)(store.family.count) as i:
                step = self.kept[store].x[i] if store in self.kept else store.direction[i]
                taken = stepped()
                x = store.limits.move(i, store.x[i], [select(taken, cast(x, F64), 0.0) for x in step])
                if self.nonlinearity.saturates:
                    previous = Columns("previous", F64, store.layout.capacity, len(x))
                    x, previous[i] = [select(self.undo, a, b) for a, b in zip(previous[i], x)], store.x[i]
                if self.point:
                    x = self._exchange(self.point, store.family, i, x, taken)
                store.set(i, x)

    def _exchange(self, point: Point, family: Blocks, i: Node, x: Vector, stepped: Node) -> list[Node]:
        """Copy block i to the outer loop's point after a step, and else from it. Returns what both then hold."""
        origins, first = Buffer("origins", INT, given=True), family.symbols[0]
        self.setup.step(LoadOrigins(origins, family.count))
        segment = next(segment for segment in point.segments if first in segment.offsets)
        start = segment.offsets[first] + origins[i] * family.size
        agreed = [select(stepped, own, segment.x[start + k]) for k, own in enumerate(x)]
        for k, value in enumerate(agreed):
            segment.x[start + k] = value
        return agreed


def _normal_equations(row: LinearisedRow, slot: Slot) -> list[Node]:
    """A row's part of one block's gradient, and then of the lower triangle of its JᵀJ."""
    columns = transposed(row.jacobian(slot))
    gradient = [dot(column, row.residuals) for column in columns]
    return [*gradient, *(dot(columns[a], columns[b]) for a, b in lower_pairs(len(columns)))]


def _unpacked(sums: Sequence[Node], dof: int) -> tuple[Vector, dict[tuple[int, int], Node], Vector]:
    """The gradient, JᵀJ and its diagonal."""
    gram = dict(zip(lower_pairs(dof), sums[dof:]))
    return sums[:dof], gram, [gram[k, k] for k in range(dof)]


def _damped(
    gram: Mapping[tuple[int, int], Node], diagonal: Vector, active: Vector, damping: Node
) -> tuple[Ldl, Vector]:
    """The factors of a block plus damping · D, and that shift. Entries that no row depends on join the active set."""
    active = [a | (d <= 0) for a, d in zip(active, diagonal)]
    shift = [select(a, 0.0, damping * d) for a, d in zip(active, diagonal)]
    return Ldl.of([x + shift[a] if a == b else x for (a, b), x in gram.items()], active, shift), shift


def _projected(jc: Sequence[Vector], jp: Sequence[Vector], factor: Ldl) -> Sequence[Vector]:
    """(I - Jp V⁻¹ Jpᵀ) Jc for one row, multiplied in whichever order is cheaper."""
    solved = transposed([factor.solve(r) for r in jp])
    if len(jp) > 2 * factor.n:
        return [minus(a, b) for a, b in zip(jc, times(jp, times(solved, jc)))]
    inner = times(jp, solved)
    return times([[float(a == b) - inner[max(a, b)][min(a, b)] for b in range(len(jp))] for a in range(len(jp))], jc)
