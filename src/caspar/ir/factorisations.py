"""What a stage leaves to dense linear algebra: factorising large matrices, and solving with their factors."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, NamedTuple

#: Cholesky's method takes a matrix whose entries differ from their mirror images by at most this, relative to the
#: diagonal. That is within its own backward error, and allows for the rounding of a product such as V·D·Vᵀ.
ASYMMETRY = 2.0**-49
#: It gives way to LU if a pivot is below this share of its diagonal entry, as its square roots round an exact zero.
LEAST_PIVOT = 2.0**-47


class Note(IntEnum):
    """What is known of a matrix once it is factorised."""

    CHOLESKY = 0  # whether the factors are L·Lᵀ
    LOGARITHM = 1  # log |det|
    NEGATIVE = 2  # whether det < 0
    INDEFINITE = 3  # whether elimination in the given order meets a pivot that is not positive


@dataclass(eq=False)
class Factorisation:
    """That of `count` matrices of n × n. All copies of a stage share one, and so can share its result.

    The result has the factors of each matrix: L by rows, or LAPACK's LU by columns. Then come, for each matrix,
    its notes and the row that each step of LU swaps in.
    """

    n: int
    count: int
    #: Whether only the lower triangle is read, and its Cholesky factor is wanted, with zeros above it, or else NaN.
    lower: bool
    #: If not, the matrices are many and small, and each is left to the row that it belongs to.
    blocked: bool = True
    #: Whether `Note.INDEFINITE` is wanted of a matrix that is not symmetric, which costs a second factorisation.
    checks_pivots: bool = False
    #: Whether the inverse is wanted of a matrix that is not positive definite too.
    inverts_any: bool = False

    @property
    def size(self) -> int:
        return self.notes(self.count)

    def notes(self, matrix: Any) -> Any:
        """Where a matrix's notes begin."""
        return matrix * (len(Note) + self.n) + self.count * self.n**2


class Job(Enum):
    """B is the sum of the stage's rules, with n rows for each matrix."""

    FACTORISE = "the result of the factorisation"
    FACTOR = "L"
    INVERT = "A⁻ᵀ"
    SOLVE = "A⁻¹·B, or L⁻¹·B if the factorisation is `lower`"
    PERTURB = "the lower triangular X for which X·Lᵀ + L·Xᵀ has the lower triangle of B"


class MatrixOperation(NamedTuple):
    job: Job
    of: Factorisation
    #: Whether it applies the adjoint of the job's linear map.
    transposed: bool = False
    #: Whether it is for a derivative. A B of zeros then gives zeros even if the matrix is singular, as `gate` does.
    gated: bool = False

    @property
    def is_linear(self) -> bool:
        """Any other job follows from the matrix alone."""
        return self.job in (Job.SOLVE, Job.PERTURB)

    def derivative(self, adjoint: bool) -> MatrixOperation:
        job = Job.PERTURB if self.job in (Job.FACTOR, Job.PERTURB) else Job.SOLVE
        return MatrixOperation(job, self.of, (self.transposed or self.job is Job.INVERT) != adjoint, gated=True)
