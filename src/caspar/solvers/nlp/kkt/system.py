"""What a method asks of the linear algebra of a constrained problem."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from caspar.ir.program.language import Var
from caspar.ir.scalar.node import BOOL, FALSE, TRUE, Node, Scalar


class KKTSystem(ABC):
    """Solves for n columns and then m rows, in the user's units:

        [H + D    Jᵀ]
        [J        -D]

    H and J are the model's, as last evaluated. The method gives the diagonal D, and leaves out what is frozen.
    """

    #: As `result.linear_solver` has it.
    name = "ldlt"

    def __init__(self) -> None:
        #: Set by `factorise`: whether H + D is positive definite along the rows, so that the step leads to a minimum.
        self.has_inertia = Var(BOOL)
        #: Set by `solve`: the measured residual, relative to the right-hand side.
        self.residual = Var()

    @abstractmethod
    def equilibrate(self, scale: Callable[[Node], Node]) -> None:
        """Take the factor that makes each row and column of order one. Zero leaves it out, with a solution of zero."""

    @abstractmethod
    def assemble(self, hessian: Scalar = True, jacobian: Scalar = True) -> None:
        """Take in H and J, or zero in place of either."""

    @abstractmethod
    def set_diagonal(self, j: Node, value: Node) -> None:
        """From a parallel loop."""

    @abstractmethod
    def factorise(self, tolerance: Scalar = 0.0) -> None:
        """Curvature that is negative by less than `tolerance`, relative to the entries in its row, counts as none."""

    @abstractmethod
    def set_rhs(self, j: Node, value: Node) -> None:
        """From a parallel loop."""

    @abstractmethod
    def solve(self, wanted: Scalar, needed: Scalar) -> None:
        """Refine down to the residual that is `wanted`. If not even the one that is `needed` is reached, escalate."""

    def needs_refinement(self) -> Node:
        """Whether the factors may be of another matrix, so that an `estimate` can be far off."""
        return TRUE

    def is_paired(self, j: Node) -> Node:
        """Whether a row is solved for an unknown of its own, as the dynamics are for the next state; or j is that."""
        return FALSE

    def follows_states(self, j: Node) -> Node:
        """Whether a column or a row may depend on more than controls."""
        return TRUE

    def estimate(self) -> None:
        """A quick solve whose accuracy is not measured."""
        self.solve(math.inf, math.inf)

    @abstractmethod
    def solution(self, j: Node) -> Node: ...
