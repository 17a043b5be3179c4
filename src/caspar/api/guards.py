"""A start at which a guarded cost is not defined is moved into its domain."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.arrays import on_host
from caspar.execution.inputs import Inputs
from caspar.model.constraints import Formulation
from caspar.model.expr import asexpr
from caspar.model.symbols import Parameter

if TYPE_CHECKING:
    from caspar.api.solver import Solver


def into_domain(problem: Formulation, inputs: Inputs, compiled: type[Solver], outside: Any = True) -> dict[Any, Any]:
    """A point near the start at which the guards hold. A loose solve stays inside.

    In a batch, `outside` says which members to move.
    """
    rows = np.shape(outside)
    start = {x: np.broadcast_to(on_host(inputs.start[x]), rows + x.shape) for x in problem.variables}
    centres = {x: Parameter(f"start of {x.name}", x.shape) for x in problem.variables}
    distance = asexpr(sum(((x - centre) ** 2).sum() for x, centre in centres.items()))
    guards = [c for c in problem.constraints if c in problem.guards]
    nearest = Formulation(distance, problem.variables, guards, problem.bounds)
    given = inputs.parameters | {centres[x]: value for x, value in start.items()}
    solver = compiled(nearest, "auto", 0, "float64", "interior-point", None, {})
    params = {x: on_host(given[x]) for x in nearest.parameters}
    inside = (solver.solve_batch if rows else solver.solve)(start, params=params, tol=1e-2)
    return {x: np.where(np.reshape(outside, rows + (1,) * x.ndim), inside[x], own) for x, own in start.items()}
