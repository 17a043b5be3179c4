"""With the kept blocks at their step's end, each eliminated block is a small problem of its own.

It takes its step, half of that, or a second Gauss-Newton step too, whichever costs least. Among a million blocks some
always overshoot, and would otherwise raise the damping for all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from caspar.compiler.codegen.layout import Sliced, VisitedRow
from caspar.compiler.structure.blocks import Blocks, LinearisedRow, Slot
from caspar.ir.scalar.node import F64, Node, cast, dot, finite, minimum, select, sqrt
from caspar.linalg.small_matrices import Ldl, Vector, lower_pairs, plus, scaled, transposed
from caspar.solvers.least_squares.systems.block_store import BlockStore, StoredRow
from caspar.solvers.least_squares.systems.pcg import damped, diagonal_of


def best_step(
    stores: Mapping[Blocks, BlockStore], store: BlockStore, i: Node, step: Vector, factor: Ldl, damping: Node
) -> tuple[Vector, Node]:
    """For block i, with the cost of its rows there."""
    x, layout, active, dof = store.x[i], store.layout, factor.active(), factor.n
    assert isinstance(layout, Sliced)

    def end(v: Vector) -> Vector:
        return store.limits.move(i, x, [cast(entry, F64) for entry in v])

    def add(place: VisitedRow) -> Sequence[Node]:
        row = StoredRow(place, {}, stores).at("trial", own=first_end)
        return [row.cost, *normal_equations(row, place.visit.slot)]

    def costs_at_ends(place: VisitedRow) -> Sequence[Node]:
        row = StoredRow(place, {}, stores)
        return [row.at("trial", own=x).cost for x in ends]

    first_end = end(step)
    least, *sums = layout.over_rows(i, [F64] * (1 + dof + len(factor.packed)), add, layout.visits)
    gradient, gram = sums[:dof], sums[dof:]
    second = damped(gram, diagonal_of(gram, dof), active, damping)[0].solve(descent(gradient, active))
    trusted = minimum(sqrt(squared_length(factor, step) / squared_length(factor, second)), 1.0)  # and no further
    real = store.direction.buffer.type
    others = [[cast(v, real) for v in plus(step, scaled(trusted, second))], [0.5 * v for v in step]]
    ends = [*map(end, others)]
    for other, cost in zip(others, layout.over_rows(i, [F64, F64], costs_at_ends, layout.visits)):
        better = (cost < least) | ~finite(least)
        step, least = [select(better, b, a) for a, b in zip(step, other)], select(better, cost, least)
    return step, least


def squared_length(factor: Ldl, v: Vector) -> Node:
    return dot(factor.diagonal(), [entry * entry for entry in v])


def normal_equations(row: LinearisedRow, slot: Slot) -> list[Node]:
    """A row's part of one block's gradient, and then of the lower triangle of its JᵀJ."""
    columns = transposed(row.jacobian(slot))
    gradient = [dot(column, row.residuals) for column in columns]
    return [*gradient, *(dot(columns[a], columns[b]) for a, b in lower_pairs(len(columns)))]


def descent(gradient: Vector, active: Vector) -> list[Node]:
    return [select(a, 0.0, -g) for a, g in zip(active, gradient)]
