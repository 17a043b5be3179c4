"""The method follows the structure."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from caspar.compiler.lower.retractions import any_staged
from caspar.compiler.structure.squares import NotLeastSquares
from caspar.errors import unknown_name
from caspar.model.constraints import Formulation
from caspar.solvers.admm.method import Admm
from caspar.solvers.admm.splitting import nonsmooth_terms
from caspar.solvers.common.method import Method
from caspar.solvers.derivative_free.cobyla import Cobyla
from caspar.solvers.least_squares.method import LevenbergMarquardt
from caspar.solvers.least_squares.systems.choose import unknown_count
from caspar.solvers.nlp.method import InteriorPoint
from caspar.solvers.smooth.lbfgs import Lbfgs
from caspar.solvers.smooth.trust_region import TrustRegion

METHODS: dict[str, Callable[[Formulation, Mapping[str, Any]], Method]] = {
    method.name: method for method in (LevenbergMarquardt, Lbfgs, TrustRegion, InteriorPoint, Admm, Cobyla)
}
#: With so many unknowns, and so many operations for each, Hessian products cost more than they save.
MANY_UNKNOWNS, DENSE_COUPLING = 300, 1000
#: Why `method_for` takes each.
REASONS = {
    "lm": "the cost is a sum of squares, and there are no constraints but bounds",
    "interior-point": "there are constraints besides bounds",
    "trust-region": "the cost is no sum of squares on flat space, and Hessian products are affordable",
    "admm": "the cost has absolute values, norms or hinges",
    "lbfgs": "the cost is no sum of squares, and its many unknowns are densely coupled",
}


def check_method(name: str | None) -> None:
    if name not in (None, "auto", *METHODS):
        raise unknown_name("method", name, ["auto", *METHODS])


def method_for(problem: Formulation, name: str, options: Mapping[str, Any]) -> Method:
    if name != "auto":
        return METHODS[name](problem, options)
    if problem.constraints:
        return InteriorPoint(problem, options)
    # Gauss-Newton misses a manifold's own curvature, and its conjugate gradients would be no cheaper than Newton's.
    if not any_staged(problem.variables):
        with suppress(NotLeastSquares):
            return LevenbergMarquardt(problem, options)
    if nonsmooth_terms(problem).terms:
        return Admm(problem, options)
    newton, n = TrustRegion(problem, options), unknown_count(problem.variables)
    return Lbfgs(problem, options) if n >= MANY_UNKNOWNS and newton.operations() >= DENSE_COUPLING * n else newton
