"""Conjugate gradients on block-sparse rows, after eliminating one family of blocks if there is one to eliminate.

With the eliminated blocks p and the kept blocks c, the damped normal equations are

    [U  W] [δc]     [gc]
    [Wᵀ V] [δp] = - [gp]        where V is block diagonal,

so (U - W V⁻¹ Wᵀ) δc = -(gc + W y) with y = -V⁻¹ gp, and then δp = y - V⁻¹ Wᵀ δc. Neither J nor any of U and W is
stored: each product goes over the rows again, which costs less than loading them would. Where conjugate
gradients would crawl, `reduced_matrix` preconditions them.

In mixed precision, values and gradients are float64, so every verdict is too; only curvature is float32.

Constraints are rows like any others: the penalty terms of an augmented Lagrangian. As that outer loop takes the
unknowns as one vector, each move is then copied there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

from caspar.compiler.codegen.layout import WIDE, Chunked, Finish, Sliced, Visit, VisitedRow, lay_out
from caspar.compiler.codegen.point import Point
from caspar.compiler.structure.blocks import Blocks, BlockTerm, LinearisedRow, Slot, Structure
from caspar.compiler.structure.nonlinearity import Nonlinearity
from caspar.compiler.structure.squares import LeastSquares, rows_of
from caspar.execution.progress import Progress
from caspar.execution.setup import Setup
from caspar.execution.steps import LoadOrigins
from caspar.ir.program.language import Buffer, Var, clear, current, lanes, parallel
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
    maximum,
    select,
    total,
)
from caspar.linalg.small_matrices import Ldl, Vector, lower_pairs, minus, plus, times, transposed
from caspar.solvers.least_squares.systems.block_store import BlockStore, StoredRow
from caspar.solvers.least_squares.systems.explicit_choice import Crawl, pays_beforehand, shape_of
from caspar.solvers.least_squares.systems.inner_step import best_step, descent, normal_equations, squared_length
from caspar.solvers.least_squares.systems.pcg import ConjugateGradients, Part, damped, diagonal_of, is_singular, unit_of
from caspar.solvers.least_squares.systems.reduced_cost import Shape
from caspar.solvers.least_squares.systems.system import Column, FormulaParts, RowParts, RowSample, System

#: Float32 rounds the reduced matrix by about this much of its diagonal, so less damping could leave it indefinite.
FLOAT32_DAMPING = 1e-6
#: Where elimination leaves less than this of a diagonal entry, that damping holds the block still.
CANCELLED = 1e-5
#: A chain bends so easily that the damping must get this low, and by as little as this part for each good step.
EXPLICIT_DAMPING, EXPLICIT_SHRINKING = 1e-14, 0.1
RowSum = Callable[[StoredRow], Sequence[Node]]
Visits = Sequence[Visit] | None


class Schur(System):
    direct, least_damping = False, 1e-12
    #: The rows, if the run may yet show that the reduced matrix should be explicit.
    _undecided: Shape | None = None

    def __init__(
        self,
        problem: LeastSquares,
        structure: Structure,
        eliminated: Blocks | None,
        real: Type,
        trips: tuple[int, int],
        setup: Setup,
        explicit: bool | None,
    ) -> None:
        """Whether the reduced matrix is `explicit` is by default left to a cost model."""
        families, terms = structure
        super().__init__(Nonlinearity.of(problem), total([family.count * family.dof for family in families]))
        if eliminated and len(families) > 1 and explicit is None:
            shape = shape_of(structure, eliminated)
            explicit = pays_beforehand(shape, on_gpu=current().lanes >= WIDE)
            self._undecided = None if explicit else shape
        explicit = bool(explicit and eliminated and len(families) > 1)
        if explicit:
            real, self.least_damping, self.shrinking = F64, EXPLICIT_DAMPING, EXPLICIT_SHRINKING
        self.name, self.real, self.setup = "schur" if eliminated else "pcg", real, setup
        self.coarse = self.measurement(BOOL)

        def has_many_rows(family: Blocks) -> bool:
            rows = sum(rows_of(term.loops) for term in terms for slot in term.slots if slot.family is family)
            return explicit or rows >= 16 * family.blocks or (eliminated is not None and family.blocks <= 4096)

        for term in terms:
            term.linearize([eliminated])
        layouts = [
            Chunked(f, terms, trips) if f is not eliminated and has_many_rows(f) else Sliced(f, terms) for f in families
        ]
        lay_out(layouts, setup)
        bounds = problem.model.bounds
        self.stores = {x.family: BlockStore(x, real, x.family is not eliminated, bounds, setup) for x in layouts}
        if problem.needs_point:
            self.point = Point(problem.model, setup)
        else:
            self.records = [store.placement for store in self.stores.values()]
        self.p = self.stores[eliminated] if eliminated else None
        self.kept = {s: Part(s.family.count, s.family.dof, s.publish) for s in self.stores.values() if s is not self.p}
        self.reduced = None
        if self.p:
            dof, count = self.p.family.dof, self.p.layout.capacity
            (self.v_factor,) = records("v_factor", real, count, len(lower_pairs(dof)))
            self.y = Columns("y", real, count, dof)
        if eliminated and explicit:
            from caspar.solvers.least_squares.systems.reduced_matrix import ReducedMatrix

            self.reduced = ReducedMatrix(self.stores, eliminated, self.v_factor, self.kept, setup)
        preconditioner = self.reduced.precondition if self.reduced else None
        self.cg = ConjugateGradients(list(self.kept.values()), self, preconditioner)

    def watch_for_crawl(self, progress: Progress) -> None:
        if self._undecided:
            self.crawl = Crawl(self._undecided, progress, on_gpu=current().lanes >= WIDE)

    # Rows

    def _eliminated(self, term: BlockTerm) -> Slot | None:
        return next((slot for slot in term.slots if self.stores[slot.family] is self.p), None)

    def _counts(self, slot: Slot) -> bool:
        """Each row adds to the cost in just one of its visits."""
        return slot is (self._eliminated(slot.term) or slot.term.slots[0])

    def _gather(
        self, store: BlockStore, types: Sequence[Type], add: RowSum, finish: Finish | None, visits: Visits = None
    ) -> None:
        """`Layout.sum`. Of a block's fields, only those that its rows use stay in the code."""

        def summand(i: Node) -> Callable[[VisitedRow], Sequence[Node]]:
            own = {name: field[i] for name, field in store.fields.items()}
            return lambda place: add(StoredRow(place, own, self.stores))

        store.layout.sum(types, summand, finish, visits)

    def _add_up(self, stores: Iterable[BlockStore], sums: Callable[[BlockTerm], Sequence[Var]], values: RowSum) -> None:
        """Add to each of a term's sums over the rows that count in some stores."""

        def add(row: StoredRow) -> Sequence[Node]:
            for variable, value in zip(sums(row.slot.term), values(row)):
                variable.add(value)
            return []

        for store in stores:
            if visits := [visit for visit in store.layout.visits if self._counts(visit.slot)]:
                self._gather(store, [], add, None, visits)

    def _count(self, row: LinearisedRow) -> None:
        self.cost.add(row.cost)
        self.magnitude.add(row.magnitude)

    # Linearising

    def linearize(self) -> None:
        if self.p:
            self._linearize_eliminated(self.p)
        for store, part in self.kept.items():
            self._linearize_kept(store, part)

    def _linearize_eliminated(self, store: BlockStore) -> None:
        """V's factors, and y."""
        dof = store.family.dof

        def add(row: StoredRow) -> Sequence[Node]:
            self._count(exact := row.at("exact"))
            return normal_equations(exact, row.slot)

        def finish(i: Node, sums: list[Node]) -> None:
            gradient, gram, diagonal = sums[:dof], sums[dof:], diagonal_of(sums[dof:], dof)
            active = self._measure(store, i, gradient, diagonal)
            factor, _ = damped(gram, diagonal, active, self.damping.node())
            y = factor.solve(descent(gradient, active))
            self.v_factor[i], self.y[i], store.direction[i] = factor.packed, y, y
            self.predicted.add(0.5 * dot(descent(gradient, active), y))

        self._gather(store, [F64] * (dof + len(lower_pairs(dof))), add, finish)

    def _linearize_kept(self, store: BlockStore, part: Part) -> None:
        """The right-hand side, and the diagonal blocks of the reduced matrix, which precondition it."""
        dof, pairs, width = store.family.dof, lower_pairs(store.family.dof), len(store.family.directions)

        def add(row: StoredRow) -> Sequence[Node]:
            slot, exact, chain = row.slot, row.at("exact"), store.chain(row.own["chain"], self.real)
            rounded = exact if self.real == F64 else row.at("values", F32)
            if self._counts(slot):
                self._count(exact)
            jc = both = times(rounded.jacobian(slot), chain)
            for other in row.place.visit.others:
                if other.family is slot.family:  # a row may read one block twice
                    same, extra = row.place.block(other).eq(row.place.own), times(rounded.jacobian(other), chain)
                    both = [plus(a, [select(same, x, 0.0) for x in b]) for a, b in zip(both, extra)]
            columns, reduced = transposed(jc), transposed(both)
            gradient = [dot(column, exact.residuals) for column in transposed(exact.jacobian(slot))]
            if not self.p:
                return [*gradient, *(dot(columns[a], reduced[b]) for a, b in pairs)]
            diagonal, wy = [dot(a, b) for a, b in zip(columns, reduced)], [ZERO] * dof
            if point := self._eliminated(slot.term):
                jp, j = rounded.jacobian(point), row.place.block(point)
                y, factor = self.p.direction[j], Ldl(self.v_factor[j], point.family.dof)
                wy = [dot(column, [dot(r, y) for r in jp]) for column in columns]
                reduced = transposed(_projected(both, jp, factor))
            return [*gradient, *(dot(columns[a], reduced[b]) for a, b in pairs), *diagonal, *wy]

        def finish(i: Node, sums: list[Node]) -> None:
            gradient, gram = store.pull(i, sums[:width]), sums[width : width + len(pairs)]
            own = diagonal_of(gram, dof)
            rest = sums[width + len(pairs) :] or [*own, *[ZERO] * dof]
            diagonal, wy = rest[:dof], rest[dof:]
            active = self._measure(store, i, gradient, diagonal)
            if self.real == F32 and self.p:
                for k in range(dof):
                    self.coarse.raise_to(~active[k] & (own[k] < CANCELLED * diagonal[k]))
            factor, shift = damped(gram, store.family.metric(diagonal), active, self._kept_damping())
            self.cg.begin(part, i, factor, shift, descent(plus(gradient, wy), active))

        self._gather(store, [F64] * width + [self.real] * (len(pairs) + (2 * dof if self.p else 0)), add, finish)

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

        def solve(i: Node, sums: list[Node]) -> None:
            factor = Ldl(self.v_factor[i], store.family.dof)
            finish(i, factor, factor.solve(descent(sums, factor.active())))

        joined = [visit for visit in store.layout.visits if visit.others]
        self._gather(store, [self.real] * store.family.dof, partial(self._product, own=False), solve, joined)

    def _product(self, row: StoredRow, own: bool = True) -> list[Node]:
        """A row's part of JᵀJ v, for the published v. Without the visited block's `own` part of v, that is Wᵀ v."""
        linear, slots = row.at("values", self.real), row.slot.term.slots if own else row.place.visit.others
        return linear.pull(row.slot, linear.push(row.directions(slots)))

    def _multiply(self) -> None:
        def receive(store: BlockStore, i: Node, sums: list[Node]) -> None:
            self.cg.receive(self.kept[store], i, store.pull(i, sums))

        if p := self.p:
            self._eliminate(lambda i, _, v: p.direction.__setitem__(i, v))
        for store in self.kept:
            self._gather(store, [self.real] * len(store.family.directions), self._product, partial(receive, store))

    def try_step(self, interrupted: Callable[[], Node]) -> None:
        if self.reduced:
            self.reduced.factorise(self.damping, interrupted)
        if self.kept:
            steps = self.cg.solve(self._multiply, interrupted, self._kept_damping())
            if self.crawl:
                self.crawl.count(steps)
        for store, part in self.kept.items():
            with parallel(store.family.count) as i:
                step, shift, damping = part.x[i], part.shift[i], self._kept_damping()
                self.predicted.add(0.5 * part.gain(i, step))
                self.measure_step(step, dot(shift, [x * x for x in step]) / damping, damping, part.is_singular(i))
                part.x[i] = step = self._perturbed(i, step, [unit_of(d, damping) for d in shift])
                store.fields["trial"][i] = store.hoist(store.limits.move(i, store.x[i], step))
                store.publish(i, step)
        if self.p:
            self._eliminate(self._try_eliminated)
        # These rows have no eliminated block.
        self._add_up(self.kept, lambda _: [self.trial_cost], lambda row: [row.at("trial").cost])

    def _perturbed(self, i: Node, step: Vector, units: Vector) -> list[Node]:
        return [cast(self.perturbed(i * len(step) + k, x, units[k]), x.type) for k, x in enumerate(step)]

    def _try_eliminated(self, i: Node, factor: Ldl, correction: list[Node]) -> None:
        store = self.p
        assert store is not None
        step, damping = plus(self.y[i], correction), self.damping.node()
        self.predicted.add(0.5 * damping / (1 + damping) * squared_length(factor, step))
        shift = [damping / (1 + damping) * d for d in factor.diagonal()]
        # A block on its way to infinity is always held back by the damping, and has nothing left to gain.
        singular = is_singular(factor, shift)
        square = select(singular & self.nonlinearity.recedes, 0.0, squared_length(factor, step) / (1 + damping))
        self.measure_step(step, square, damping, singular)
        step = self._perturbed(i, step, [unit_of(d, damping) for d in shift])
        store.direction[i], cost = best_step(self.stores, store, i, step, factor, damping)
        self.trial_cost.add(cost)

    def sum_over_rows(self, parts: RowParts, levels: Sequence[Node], of_formula: FormulaParts) -> list[Node]:
        count = len(parts(RowSample(ZERO, ZERO, ZERO), levels))
        terms = dict.fromkeys(visit.slot.term for store in self.stores.values() for visit in store.layout.visits)
        sums = {term: [[Var() for _ in range(count)] for _ in range(term.residual_count)] for term in terms}
        clear(*chain(*chain(*sums.values())))
        for seed, store in enumerate(self.stores.values()):
            with (lanes if store is self.p else parallel)(store.family.count) as i:
                dof = store.family.dof
                if store is self.p:
                    units = [unit_of(d, ONE) for d in Ldl(self.v_factor[i], dof).diagonal()]
                else:
                    units = [unit_of(d, self._kept_damping()) for d in self.kept[store].shift[i]]
                store.publish(i, [irregular(i * dof + k, seed) * unit for k, unit in enumerate(units)])

        def of_row(row: StoredRow) -> Sequence[Node]:
            exact = row.at("exact")
            moves = {slot: [cast(x, F64) for x in v] for slot, v in row.directions(row.slot.term.slots).items()}
            samples = map(RowSample, exact.residuals, map(abs, exact.push(moves)), exact.data_sizes())
            return [x for sample in samples for x in parts(sample, levels)]

        self._add_up(self.stores.values(), lambda term: [*chain(*sums[term])], of_row)
        return [*map(total, zip(*(of_formula([x.node() for x in own]) for own in chain(*sums.values()))))]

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
        origins, places = Buffer("origins", INT, given=True), list[tuple[Buffer, Node]]()
        self.setup.step(LoadOrigins(origins, family.count))
        for (first, *_), start, _, width in family.strips:
            segment = next(segment for segment in point.segments if first in segment.offsets)
            places += [(segment.x, segment.offsets[first] + start + origins[i] * width + k) for k in range(width)]
        agreed = [select(stepped, own, buffer[at]) for own, (buffer, at) in zip(x, places)]
        for value, (buffer, at) in zip(agreed, places):
            buffer[at] = value
        return agreed


def _projected(jc: Sequence[Vector], jp: Sequence[Vector], factor: Ldl) -> Sequence[Vector]:
    """(I - Jp V⁻¹ Jpᵀ) Jc for one row, multiplied in whichever order is cheaper."""
    solved = transposed([factor.solve(r) for r in jp])
    if len(jp) > 2 * factor.n:
        return [minus(a, b) for a, b in zip(jc, times(jp, times(solved, jc)))]
    inner = times(jp, solved)
    return times([[float(a == b) - inner[max(a, b)][min(a, b)] for b in range(len(jp))] for a in range(len(jp))], jc)
