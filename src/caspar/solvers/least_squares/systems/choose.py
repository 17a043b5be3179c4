"""The linear solver follows the structure. The sparse ones are imported only when they are needed."""

from __future__ import annotations

import math
from collections.abc import Iterable

from caspar.compiler.structure.blocks import Blocks, Structure, eliminable, find_blocks
from caspar.compiler.structure.squares import LeastSquares, rows_of
from caspar.errors import ModelError
from caspar.execution.setup import Setup
from caspar.ir.scalar.node import F64, Type
from caspar.ir.stages import reads
from caspar.model.symbols import Symbol
from caspar.solvers.least_squares.systems.direct import WIDEST, Cholesky, Qr
from caspar.solvers.least_squares.systems.system import System

DIRECT = ("qr", "cholesky", "ldlt")
#: Up to TINY unknowns are never eliminated, and up to DENSE are factorised if they cannot be.
TINY, DENSE = 32, 500
#: A retraction of stages is run once for each column of a stored Jacobian, so fewer are factorised.
DENSE_STAGED = 100
#: Entries of a stored Jacobian: QR is the first choice up to the one, and possible up to the other.
SMALL_JACOBIAN, LARGE_JACOBIAN = 100_000, 20_000_000
#: The sparse factorisation is for more unknowns than the one, and up to the other no fill can make it slow.
SPARSE, ANY_FILL = 100, 1500
#: It takes the products of two entries of J one by one: at most so many in the code, and so many over all rows.
PRODUCTS_IN_CODE, PRODUCTS_IN_ALL = 10_000, 50_000_000
#: So many constraints between blocks, such as fixed baselines, make no chain of them.
FEW_TIES = 8
#: A grid with more unknowns takes conjugate gradients, as its factor would fill in.
GRID = 20_000
#: Why `system_for` takes each.
REASONS = {
    "schur": "each row reads one block at most of the largest array, which can so be eliminated",
    "ldlt": "the rows are sparse, and so is the factor",
    "qr": "the Jacobian is small enough to store, and QR keeps the most digits",
    "cholesky": "there are few unknowns and many narrow rows",
    "pcg": "a factorisation would be too large",
}


def system_for(
    problem: LeastSquares, name: str, real: Type, trips: tuple[int, int], setup: Setup, member: bool
) -> System:
    """A `member` of a batch has data of its own, so set-up cannot sort its rows into blocks."""
    n, automatic, constrained = unknown_count(problem.variables), name == "auto", bool(problem.penalties)
    if name in ("auto", "pcg") and _is_grid(problem, GRID if automatic else 0):
        from caspar.solvers.least_squares.systems.stencil import Stencil

        return Stencil(problem, setup)
    # Penalties make the matrix ill-conditioned, which a factorisation bears better than conjugate gradients do.
    large = n > (ANY_FILL if constrained else TINY)
    structure = find_blocks(problem) if not member and name not in DIRECT and (large or not automatic) else None
    eliminated = eliminable(*structure) if structure and name != "pcg" else None
    if name == "schur" and not eliminated:
        raise ModelError(
            'linear_solver="schur" needs an array of unknowns of which each residual reads one row at most'
            + ", and each constraint too" * constrained
        )
    if automatic and _suits_ldlt(problem, n, structure, eliminated):
        name = "ldlt"
    elif automatic:
        name = "schur" if eliminated else _without_elimination(problem, n)
    if name == "ldlt":
        from caspar.solvers.least_squares.systems.ldlt import Ldlt

        return Ldlt(problem, setup)
    if name in DIRECT:
        return (Qr if name == "qr" else Cholesky)(problem, setup)
    if structure is None:
        from caspar.solvers.least_squares.systems.matrix_free import MatrixFree

        return MatrixFree(problem, setup)
    from caspar.solvers.least_squares.systems.schur import Schur

    return Schur(problem, structure, eliminated, F64 if constrained else real, trips, setup)


def affords_qr(problem: LeastSquares) -> bool:
    """Whether QR is within reach as a last resort."""
    n = unknown_count(problem.variables)
    return n <= 2 * DENSE and n * problem.residual_count <= LARGE_JACOBIAN


def unknown_count(variables: Iterable[Symbol]) -> int:
    return sum(math.prod(axis.length or 0 for axis in symbol.tangent_axes) for symbol in variables)


def _is_grid(problem: LeastSquares, least: int) -> bool:
    rank = max((len(term.loops) for term in problem.terms), default=0)
    if rank < 2 or unknown_count(problem.variables) <= least:
        return False
    from caspar.solvers.least_squares.systems.stencil import is_stencil

    return is_stencil(problem)


def _suits_ldlt(problem: LeastSquares, n: int, structure: Structure | None, eliminated: Blocks | None) -> bool:
    if n <= SPARSE or problem.staged or (structure and eliminated and not _chained(problem, structure, eliminated)):
        return False
    in_code = in_all = 0
    for term in problem.terms:
        products = sum(sum(x.value in problem.unknown for x in reads([r])) ** 2 for r in term.residuals) // 2
        in_code, in_all = in_code + products, in_all + products * rows_of(term.loops)
    if in_code > PRODUCTS_IN_CODE or in_all > (PRODUCTS_IN_ALL if n > DENSE else n**3 // 6):
        return False
    from caspar.solvers.least_squares.systems.fill import affordable

    return n <= ANY_FILL or (structure is not None and affordable(*structure))


def _chained(problem: LeastSquares, structure: Structure, eliminated: Blocks) -> bool:
    """Whether kept blocks are tied to their own kind, as poses are by odometry. Conjugate gradients then crawl."""
    terms = (term for term in structure.terms if not problem.penalties or rows_of(term.loops) > FEW_TIES)
    kinds = ([slot.family for slot in term.slots] for term in terms)
    return any(eliminated not in families and len(set(families)) < len(families) for families in kinds)


def _without_elimination(problem: LeastSquares, n: int) -> str:
    entries = n * problem.residual_count
    if n > (DENSE_STAGED if problem.moves_by_stages else DENSE):
        return "pcg"
    if entries <= SMALL_JACOBIAN:
        return "qr"
    if problem.width <= WIDEST:
        return "cholesky"
    return "qr" if entries <= LARGE_JACOBIAN else "pcg"
