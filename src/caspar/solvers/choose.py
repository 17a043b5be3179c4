"""The method follows the structure."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from caspar.errors import ModelError, unknown_name
from caspar.model.constraints import Formulation
from caspar.model.factorisations import Factorised
from caspar.model.losses import graduated_in
from caspar.model.proximal import proximal_terms, refuse_proximal
from caspar.solvers.sensitivity.question import Question

if TYPE_CHECKING:
    from caspar.solvers.common.method import Method

#: The module and the class of each. One is imported only to be compiled.
METHODS = {
    "lm": ("least_squares.method", "LevenbergMarquardt"),
    "lbfgs": ("smooth.lbfgs", "Lbfgs"),
    "trust-region": ("smooth.trust_region", "TrustRegion"),
    "interior-point": ("nlp.method", "InteriorPoint"),
    "sqp": ("nlp.sqp.method", "Sqp"),
    "admm": ("admm.method", "Admm"),
    "cobyla": ("derivative_free.cobyla", "Cobyla"),
}
#: An option for our own use: `lm` with "cholesky" is to leave (JᵀJ)⁻¹ in its memory.
INVERSE = "inverse"
#: A method for our own use: `lm` with a kept factor, which also gives covariances and marginals.
INCREMENTAL = "incremental"
LINEAR_SOLVERS = ("auto", "qr", "cholesky", "ldlt", "pcg", "schur", "riccati")
HESSIANS = ("gauss-newton", "exact")
#: With so many unknowns, and so many operations for each, Hessian products cost more than they save. So do they
#: wherever each is a pass over a large matrix.
MANY_UNKNOWNS, DENSE_COUPLING = 300, 1000
#: The interior point costs as much as an iteration of `admm` for each so many unknowns, within these limits.
UNKNOWNS_PER_ITERATION, PATIENCE = 3, (200, 2000)
#: From so many rows on, a matrix whose elimination it would have to lift rules out the interior point.
TOO_LARGE_TO_LIFT = 40
#: Why `method_for` takes each.
REASONS = {
    "lm": "the cost is a sum of squares, and there are no constraints but bounds",
    "interior-point": "there are constraints besides bounds, or kinks that it rewrites exactly",
    "trust-region": "the cost is no sum of squares on flat space, and Hessian products are affordable",
    "admm": "the only kinks are norms of the unknowns' own entries, a term is Proximal, or a factorisation is large",
    "lbfgs": "the cost is no sum of squares, and its unknowns are many and densely coupled, or multiply a large matrix",
}


def check_method(name: str | None) -> None:
    if name not in (None, "auto", *METHODS):
        raise unknown_name("method", name, ["auto", *METHODS])


def patience(problem: Formulation, asked: str, chosen: str) -> int:
    """The iterations after which `auto` turns from `admm` to the interior point; or 0, if there is no such turn.

    `admm` takes most lassos in half the time or less, but a nearly singular one in over ten times as long.
    """
    if (asked, chosen) != ("auto", "admm") or proximal_terms(problem.formulas) or _is_too_large_to_lift(problem):
        return 0
    return min(max(sum(x.size for x in problem.variables) // UNKNOWNS_PER_ITERATION, PATIENCE[0]), PATIENCE[1])


def _is_too_large_to_lift(problem: Formulation) -> bool:
    factorised = Factorised.of(problem.rows, problem.variables)
    return factorised.rows >= TOO_LARGE_TO_LIFT and not factorised.has_dense_derivatives


def method_for(problem: Formulation, name: str | Question, options: Mapping[str, Any]) -> Method:
    def make(name: str) -> Any:
        module, kind = METHODS[name]
        return getattr(import_module(f"caspar.solvers.{module}"), kind)(problem, options)

    if isinstance(name, Question):
        from caspar.solvers.sensitivity.method import Sensitivity
        from caspar.solvers.sensitivity.partials import Partials

        return (Partials if name.mode in ("jacobian", "curvature") else Sensitivity)(problem, name)
    if problem.growing or name == INCREMENTAL:
        from caspar.solvers.least_squares.incremental.method import IncrementalLm

        return IncrementalLm(problem, options)
    if graduated_in(problem.rows, problem.variables):
        return _graduating(problem, name, make)
    if given := proximal_terms(problem.formulas):
        if name not in ("auto", "admm"):
            refuse_proximal(given, f'needs method="admm". "{name}" cannot use its `prox`')
        return make("admm")
    if name != "auto":
        return make(name)
    if problem.constraints and not _is_too_large_to_lift(problem):
        return make("interior-point")
    from caspar.compiler.lower.retractions import any_staged
    from caspar.compiler.structure.squares import NotLeastSquares
    from caspar.model.epigraph import Epigraph

    if (epigraph := Epigraph(problem)).unknowns is not None:
        from caspar.solvers.admm.splitting import nonsmooth_terms

        separable = len(epigraph.zeros) == len(epigraph.kinks) == len(nonsmooth_terms(problem).terms)
        admits_admm = not problem.constraints and (separable or _is_too_large_to_lift(problem))
        return make("admm" if admits_admm else "interior-point")
    # Gauss-Newton misses a manifold's own curvature, and its conjugate gradients would be no cheaper than Newton's.
    if not problem.constraints and not any_staged(problem.variables):
        with suppress(NotLeastSquares):
            return make("lm")
    newton = make("trust-region")
    n = sum(math.prod(axis.length or 0 for axis in x.tangent_axes) for x in problem.variables)
    dense = n >= MANY_UNKNOWNS and newton.operations() >= DENSE_COUPLING * n
    return make("lbfgs") if dense or newton.table else newton


def _graduating(problem: Formulation, name: str, make: Callable[[str], Method]) -> Method:
    """Only `lm` graduates a loss. Any other method would reject whatever the start does."""
    from caspar.compiler.structure.squares import NotLeastSquares

    if name not in ("auto", "lm"):
        raise ModelError(f'A Graduated loss needs method="lm". "{name}" cannot graduate it, but takes Cauchy or Huber')
    if problem.constraints:
        raise ModelError(
            f"A Graduated loss allows bounds, but not the constraint {problem.constraints[0]}. Give that a `weight`; "
            "or find the outliers without it, and solve again without them"
        )
    refuse_proximal(problem.formulas, "cannot be in one problem with a Graduated loss")
    try:
        return make("lm")
    except NotLeastSquares:
        raise ModelError(
            "A Graduated loss needs a scale that holds no unknown, and a cost that is a sum of squares and of "
            "least_squares terms, with weights that are not negative"
        ) from None
