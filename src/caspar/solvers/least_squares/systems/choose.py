"""The linear solver follows the structure. The sparse ones are imported only when they are needed."""

from __future__ import annotations

import math
from collections.abc import Iterable

from caspar.compiler.codegen.inner_sums import with_inner_sums
from caspar.compiler.codegen.rows import dependence
from caspar.compiler.structure.blocks import Blocks, Structure, eliminable, find_blocks
from caspar.compiler.structure.squares import LeastSquares, rows_of
from caspar.errors import ModelError
from caspar.execution.progress import Role
from caspar.execution.setup import Setup
from caspar.ir.scalar.node import F64, Type
from caspar.ir.stages import Rule, reads
from caspar.model.symbols import Symbol
from caspar.solvers.least_squares.systems.condensed import pattern_of
from caspar.solvers.least_squares.systems.costs import (
    ANY_FILL,
    FEW,
    QR_COLUMNS,
    can_store_jacobian,
    dense_times,
    iteration_times,
    most_products,
    with_stored_rows,
)
from caspar.solvers.least_squares.systems.direct import WIDEST, Cholesky, Qr
from caspar.solvers.least_squares.systems.narrow_qr import NarrowQr, is_narrow
from caspar.solvers.least_squares.systems.system import System

DIRECT = ("qr", "cholesky", "ldlt")
#: Up to so many unknowns are never eliminated.
TINY = 32
#: From so many on, a chain is factorised although some could be.
SPARSE = 100
#: So many constraints between blocks, such as fixed baselines, make no chain of them.
FEW_TIES = 8
#: A grid with more unknowns takes conjugate gradients, as its factor would fill in.
GRID = 20_000
#: Why `system_for` takes each.
REASONS = {
    "schur": "each row reads one block at most of the largest array, which can so be eliminated",
    "ldlt": "the rows are sparse, and so is the factor",
    "qr": "the Jacobian is small enough to store, and QR keeps the most digits",
    "cholesky": "JᵀJ is dense, and the quickest to factorise",
    "pcg": "a factorisation would be too large or too slow",
}


def system_for(
    problem: LeastSquares,
    name: str,
    real: Type,
    trips: tuple[int, int],
    setup: Setup,
    role: Role,
    explicit: bool | None,
    threshold: float | None,
) -> System:
    """A member of a batch has data of its own, so set-up cannot sort its rows into blocks.

    `explicit` asks for a factorisation where there is the choice, as conjugate gradients have proved slow.
    A `threshold` leaves only the dense solvers for a Jacobian of a greater density, and only the others for the rest.
    """
    n, automatic, constrained = unknown_count(problem.variables), name == "auto", bool(problem.penalties)
    member, attended, only_sparse = role is Role.MEMBER, role is Role.ATTENDED, False
    if automatic and threshold is not None:
        only_sparse = density(problem) <= threshold
        if not only_sparse and (times := dense_times(problem, n, attended)):
            name, automatic = min(times, key=times.__getitem__), False
    if name in ("auto", "pcg") and _is_grid(problem, GRID if automatic else 0):
        from caspar.solvers.least_squares.systems.stencil import Stencil

        return Stencil(problem, setup)
    if name in ("auto", "pcg") and not constrained and _is_product(problem):
        from caspar.solvers.least_squares.systems.low_rank import LowRank

        return LowRank(problem, setup)
    # Penalties make the matrix ill-conditioned, which a factorisation bears better than conjugate gradients do.
    large = n > (ANY_FILL if constrained else TINY)
    structure = find_blocks(problem) if not member and name not in DIRECT and (large or not automatic) else None
    eliminated = eliminable(*structure) if structure and name != "pcg" else None
    if name == "schur" and not eliminated:
        raise ModelError(
            'linear_solver="schur" needs an array of unknowns of which each residual reads one row at most'
            + ", and each constraint too" * constrained
        )
    chained = automatic and structure and eliminated and n > SPARSE and _chained(problem, structure, eliminated)
    if chained and structure and eliminated and explicit is None and not constrained:
        from caspar.solvers.least_squares.systems.explicit_choice import beats_ldlt

        explicit = beats_ldlt(structure, eliminated) or None
    if automatic and eliminated and (explicit or not chained):
        name = "schur"
    times = iteration_times(problem, n, structure, attended, only_sparse) if name == "auto" else {}
    if name == "auto" and problem.staged and (n > FEW or only_sparse) and (pattern := pattern_of(problem)):
        sparse = iteration_times(pattern, n, find_blocks(pattern) if large and not member else None, False, only_sparse)
        if "ldlt" in sparse:
            times = {name: time for name, time in times.items() if name != "pcg"} | {"ldlt": sparse["ldlt"]}
    if name == "auto" and structure is None and "ldlt" not in times and (not member or n <= ANY_FILL):
        times = with_stored_rows(problem, n, times, attended and not constrained)
    if name == "auto" and eliminated:
        name = "ldlt" if "ldlt" in times else "schur"
    elif name == "auto":
        name = min(times, key=lambda name: (bool(explicit) and name == "pcg", times[name]))
    if name == "ldlt":
        from caspar.solvers.least_squares.systems.ldlt import Ldlt

        return Ldlt(problem, setup)
    if name == "cholesky" and problem.width > WIDEST:
        from caspar.solvers.least_squares.systems.dense import DenseCholesky

        return DenseCholesky(problem, setup, F64 if constrained else real)
    if name == "qr" and is_narrow(n):
        return NarrowQr(problem, setup)
    if name in DIRECT:
        return (Qr if name == "qr" else Cholesky)(problem, setup)
    if structure is None:
        from caspar.solvers.least_squares.systems.matrix_free import MatrixFree

        may_change = automatic and attended and not constrained
        return MatrixFree(problem, setup, most_products(times) if may_change else 0)
    from caspar.solvers.least_squares.systems.schur import Schur

    return Schur(problem, structure, eliminated, F64 if constrained else real, trips, setup, explicit)


def density(problem: LeastSquares) -> float:
    """Of the Jacobian. Rows that a product or a long sum joins count as full."""
    if not (rows := pattern_of(problem) if problem.staged else problem):
        return 1.0
    entries = sum(
        rows_of(term.loops) * sum(x.value in problem.unknown for r in term.residuals for x in reads([r]))
        for term in rows.terms
    )
    return min(entries / max(problem.residual_count * unknown_count(problem.variables), 1), 1.0)


def affords_qr(problem: LeastSquares) -> bool:
    """Whether QR is within reach as a last resort."""
    return (n := unknown_count(problem.variables)) <= QR_COLUMNS and can_store_jacobian(problem, n)


def unknown_count(variables: Iterable[Symbol]) -> int:
    return sum(math.prod(axis.length or 0 for axis in symbol.tangent_axes) for symbol in variables)


def _is_grid(problem: LeastSquares, least: int) -> bool:
    rank = max((len(term.loops) for term in problem.terms), default=0)
    if rank < 2 or unknown_count(problem.variables) <= least:
        return False
    from caspar.solvers.least_squares.systems.stencil import is_stencil

    return is_stencil(problem)


def _is_product(problem: LeastSquares) -> bool:
    """Whether most residuals are the entries of a product of two matrices of unknowns."""
    term = max(problem.terms, key=lambda term: rows_of(term.loops), default=None)
    if problem.staged or not term or len(term.loops) != 2 or any(x.manifold for x in problem.variables):
        return False
    rule = Rule(term.loops, (), term.residuals)
    loops_of = dependence(term.residuals, term.loops)
    sides = {loops_of[x] for x in reads(term.residuals) if x.value in problem.unknown}
    return sides == {frozenset([loop]) for loop in term.loops} and with_inner_sums(rule, {}) is not rule


def _chained(problem: LeastSquares, structure: Structure, eliminated: Blocks) -> bool:
    """Whether kept blocks are tied to their own kind, as poses are by odometry. Conjugate gradients then crawl."""
    terms = (term for term in structure.terms if not problem.penalties or rows_of(term.loops) > FEW_TIES)
    kinds = ([slot.family for slot in term.slots] for term in terms)
    return any(eliminated not in families and len(set(families)) < len(families) for families in kinds)
