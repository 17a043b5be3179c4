"""The Schur complement S = U - W V⁻¹ Wᵀ, formed and factorised, as the preconditioner of conjugate gradients.

With V = R Rᵀ and Z = (Jp R⁻ᵀ)ᵀ Jc, it is JcᵀJc - ZᵀZ: two products of block-sparse matrices. That is how Cholesky's
method would eliminate V, and as stable. The conjugate gradients still multiply by the true system and measure its
residual, so no verdict rests on this factor.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, combinations_with_replacement

from caspar.compiler.codegen.layout import Visit, VisitedRow
from caspar.compiler.structure.blocks import Blocks, BlockTerm, LinearisedRow, Slot
from caspar.execution.setup import Setup, found_size, named_in
from caspar.ir.program.language import Buffer, Procedure, Var, parallel
from caspar.ir.program.records import Field
from caspar.ir.scalar.node import F64, ZERO, Node, const, select
from caspar.ir.stages import row_count
from caspar.linalg.small_matrices import Ldl, Vector, times
from caspar.linalg.sparse.block_products import SPARE
from caspar.linalg.sparse.ldl import SparseLdl
from caspar.solvers.least_squares.systems.block_store import BlockStore, StoredRow
from caspar.solvers.least_squares.systems.pcg import Part, unit_of
from caspar.solvers.least_squares.systems.reduced_pattern import Product, ReducedPattern, StoredJacobian


class ReducedMatrix:
    """The kept families must be `Chunked`, which numbers their rows with no gaps and leaves their blocks in order."""

    def __init__(
        self,
        stores: Mapping[Blocks, BlockStore],
        eliminated: Blocks,
        v_factor: Field,
        kept: Mapping[BlockStore, Part],
        setup: Setup,
    ) -> None:
        self._stores, self._eliminated, self._v_factor, self._kept = stores, eliminated, v_factor, kept
        visits: dict[BlockTerm, Visit] = {}
        for visit in (visit for store in kept for visit in store.layout.visits):
            if visit.term not in visits or visits[visit.term].slot.family.blocks < visit.slot.family.blocks:
                visits[visit.term] = visit
        self._jacobians, end = dict[Visit, StoredJacobian](), const(0)
        for term, visit in visits.items():
            self._jacobians[visit] = jacobian = _record_for(visit, end)
            end, visit.gather.kept = end + jacobian.stride * row_count(term.loops), True
        families = [store.family for store in kept]
        *starts, size = accumulate((family.count * family.dof for family in families), initial=const(0))
        self._starts = dict(zip(kept, starts))
        self._pattern = pattern = ReducedPattern(
            list(self._jacobians.values()),
            eliminated.count,
            {x.count: Product(x.dof, eliminated.dof) for x in families},
            {(a.count, b.count): Product(a.dof, b.dof) for a, b in combinations_with_replacement(families, 2)},
            end,
            found_size(),
            found_size(),
        )
        #: J and Z; and D^-½, by which S is scaled, or zero in the active set.
        self._blocks, self._units = Buffer("blocks", F64, pattern.stored + SPARE), Buffer("units", F64, size)
        needs = named_in(slot.index for term in visits for slot in term.slots)
        self._ldl = SparseLdl(size, pattern.entries + size, setup, pattern.load, needs, definite=True)
        self._multiply = Procedure(self._multiply_blocks)

    def factorise(self, damping: Var, interrupted: Callable[[], Node]) -> None:
        """At the current point, once V has been factorised."""
        for store, part in self._kept.items():
            with parallel(part.count) as i:
                for j, shift in zip(self._rows(store, i), part.shift[i]):
                    self._units[j] = unit = unit_of(shift, damping.node())
                    self._ldl.entries[self._pattern.entries + j] = select(unit.eq(0), 1.0, damping)
        for visit in self._jacobians:
            self._stores[visit.slot.family].layout.sum([], lambda _: self._store_row, None, [visit])
        self._multiply()
        self._ldl.interrupted = interrupted
        self._ldl.factor()

    def _store_row(self, place: VisitedRow) -> list[Node]:
        stored, linear = self._jacobians[place.visit], StoredRow(place, {}, self._stores).at("exact")
        entries = [x for slot in place.visit.term.slots for x in self._block(linear, slot, place.block(slot))]
        for k in range(0, stored.stride, 4):
            self._blocks.set_quad((stored.start + place.at * stored.stride + k) // 4, (entries + [ZERO] * 3)[k : k + 4])
        return []

    def _block(self, row: LinearisedRow, slot: Slot, i: Node) -> list[Node]:
        """Jc or Jp R⁻ᵀ, by rows."""
        store, jacobian = self._stores[slot.family], row.jacobian(slot)
        if slot.family is self._eliminated:
            factor = Ldl(self._v_factor[i], slot.family.dof)
            return [x for r in jacobian for x in factor.whiten(r)]
        return [x for r in times(jacobian, store.chain(store.fields["chain"][i])) for x in r]

    def _multiply_blocks(self) -> None:
        def store_coupling(z: Product, piece: Node, i: Node, row: list[Node]) -> None:
            for j, x in enumerate(row):
                self._blocks[z.start + (piece * len(row) + j) * z.blocks.rows + i] = x

        def store_part(s: Product, piece: Node, i: Node, row: list[Node]) -> None:
            top, left = s.corners[2 * piece], s.corners[2 * piece + 1]
            for j, x in enumerate(row):
                # A diagonal block has both its triangles, and the factorisation adds them up.
                scale = select(top.eq(left) & ~i.eq(j), 0.5, 1.0) * self._units[top + i]
                other = self._units[left + j]
                scaled = select(scale.eq(0) | other.eq(0), 0.0, x * scale * other)
                self._ldl.entries[s.start + (piece * len(row) + j) * s.blocks.rows + i] = scaled

        for z in self._pattern.couplings.values():
            z.blocks.multiply(self._blocks, partial(store_coupling, z))
        for s in self._pattern.parts.values():
            s.blocks.multiply(self._blocks, partial(store_part, s))

    def precondition(self, found: Callable[[Part, Node, Vector], None]) -> None:
        """Solve for the residuals of the kept blocks, and pass on each block of the solution."""
        for store, part in self._kept.items():
            with parallel(part.count) as i:
                for j, r in zip(self._rows(store, i), part.r[i]):
                    self._ldl.rhs[j] = r * self._units[j]
        self._ldl.solve()
        for store, part in self._kept.items():
            with parallel(part.count) as i:
                found(part, i, [self._ldl.solution[j] * self._units[j] for j in self._rows(store, i)])

    def _rows(self, store: BlockStore, i: Node) -> list[Node]:
        return [self._starts[store] + i * store.family.dof + k for k in range(store.family.dof)]


def _record_for(visit: Visit, start: Node) -> StoredJacobian:
    slots, residuals = visit.term.slots, visit.term.residual_count
    *offsets, width = accumulate((residuals * slot.family.dof for slot in slots), initial=0)
    places = [(slot.family.count, slot.index, offset) for slot, offset in zip(slots, offsets)]
    return StoredJacobian(visit.gather, residuals, start, -(-width // 4) * 4, places)
