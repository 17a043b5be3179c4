"""The linear solver follows the structure."""

from __future__ import annotations

import math

from caspar.errors import ModelError, unknown_name
from caspar.graph.node import Type
from caspar.linear.direct import WIDEST, Cholesky, Qr
from caspar.linear.matrix_free import MatrixFree
from caspar.linear.schur import Schur
from caspar.linear.system import System
from caspar.terms.blocks import Blocks, BlockTerm, eliminable, find_blocks
from caspar.terms.setup import Setup
from caspar.terms.squares import LeastSquares, Term

LINEAR_SOLVERS = ("auto", "qr", "cholesky", "pcg", "schur")
#: Up to TINY unknowns are never eliminated, and up to DENSE are factorised if they cannot be.
TINY, DENSE = 32, 500
#: Entries of a stored Jacobian: QR is the first choice up to the one, and possible up to the other.
SMALL_JACOBIAN, LARGE_JACOBIAN = 100_000, 20_000_000
#: Rows assumed where a parameter sets their number.
ASSUMED_ROWS = 20_000


def rows_of(term: Term | BlockTerm) -> int:
    return math.prod(ASSUMED_ROWS if loop.index.value is None else loop.index.value for loop in term.loops)


def residual_count(problem: LeastSquares) -> int:
    return sum(rows_of(term) * len(term.residuals) for term in problem.terms)


def system_for(problem: LeastSquares, name: str, real: Type, trips: tuple[int, int], setup: Setup) -> System:
    if name not in LINEAR_SOLVERS:
        raise unknown_name("linear_solver", name, LINEAR_SOLVERS)
    n = sum(math.prod(axis.length or 0 for axis in symbol.tangent_axes) for symbol in problem.variables)
    entries = n * residual_count(problem)
    structure = find_blocks(problem) if name in ("pcg", "schur") or (name == "auto" and n > TINY) else None
    eliminated = eliminable(*structure) if structure and name != "pcg" else None
    if name == "schur" and not eliminated:
        raise ModelError(
            'linear_solver="schur" needs an array of unknowns of which each residual reads one row at most'
        )
    if name == "auto":
        name = "schur" if eliminated else _without_elimination(problem, n, entries)
    if name in ("qr", "cholesky"):
        return (Qr if name == "qr" else Cholesky)(problem, setup)
    if structure is None:
        return MatrixFree(problem, setup)
    families, terms = structure

    def has_many_rows(family: Blocks) -> bool:
        rows = sum(rows_of(term) for term in terms for slot in term.slots if slot.family is family)
        return rows >= 16 * family.blocks or (eliminated is not None and family.blocks <= 4096)

    return Schur(families, terms, eliminated, has_many_rows, real, trips, problem.model.bounds, setup)


def _without_elimination(problem: LeastSquares, n: int, entries: int) -> str:
    if n > DENSE:
        return "pcg"
    if entries <= SMALL_JACOBIAN:
        return "qr"
    if problem.width <= WIDEST:
        return "cholesky"
    return "qr" if entries <= LARGE_JACOBIAN else "pcg"
