"""A solver as a differentiable function, which PyTorch's and JAX's layers wrap."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from caspar.api.inputs import Inputs
from caspar.api.origin import Origin
from caspar.api.result import Result
from caspar.api.sensitivity import answer, failures, parameter_of
from caspar.api.solver import Solver
from caspar.arrays import imported, library_of, on_host
from caspar.errors import ModelError, unknown_name, warn
from caspar.model.expr import Expr, Wrapper, asexpr
from caspar.model.symbols import find, in_terms_of
from caspar.solvers.sensitivity import Question

_ARGUMENTS = ("x0", "max_iter", "tol", "tol_grad", "time_limit")


class Differentiable:
    def __init__(self, solver: Solver, inputs: Any, outputs: Any, arguments: Mapping[str, Any]) -> None:
        if not isinstance(solver, Solver):
            raise ModelError(f"A layer needs a compiled solver, from problem.compile(); got {type(solver).__name__}")
        for name in arguments.keys() - _ARGUMENTS:
            raise unknown_name("argument", name, _ARGUMENTS)
        problem, self.solver, self._arguments = solver._origin.problem, solver, dict(arguments)
        known = [*problem.variables, *problem.parameters]
        self.inputs = tuple(parameter_of(problem, p, "A layer's `inputs`") for p in _listed(inputs))
        self.outputs = tuple(
            find(e, known, "outputs") if isinstance(e, str) else in_terms_of(asexpr(e), set(known))
            for e in _listed(outputs)
        )
        if len(set(self.inputs)) < len(self.inputs) or not self.inputs or not self.outputs:
            raise ModelError("A layer needs some outputs and some inputs, each listed once")

    def members(self, values: Sequence[Any]) -> tuple[int, ...]:
        """The leading axis of the outputs, if any value has one more axis than its parameter."""
        if len(values) != len(self.inputs):
            names = ", ".join(repr(p.name) for p in self.inputs)
            raise ModelError(f"The layer takes one array for each of {names}, and was given {len(values)}")
        for p, value in zip(self.inputs, values):
            if not p.fits(tuple(value.shape)[value.ndim > p.ndim :]):
                raise ModelError(f"{p.name!r} has shape {p.shape}, but its value has shape {tuple(value.shape)}")
        return next((tuple(value.shape[:1]) for p, value in zip(self.inputs, values) if value.ndim > p.ndim), ())

    def forward(self, values: Sequence[Any]) -> Result:
        solve: Any = self.solver.solve_batch if self.members(values) else self.solver.solve
        result = solve(params=dict(zip(self.inputs, values)), **self._arguments)
        if failed := failures(result):
            warn(f"{failed}, so the layer's outputs and gradients are not those of a solution. {result.message}")
        return result

    def backward(self, origin: Origin, solution: Inputs, weights: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        """The gradient of Σ weights · outputs by each input that is wanted, for each member. Else None."""
        gpu = solution.kind and solution.kind.gpu
        members = weights[0].shape[: weights[0].ndim - self.outputs[0].ndim]
        parameters = tuple(p for p, want in zip(self.inputs, wanted) if want)
        with library_of(gpu) as xp:
            here = (xp.asarray(on_host(w), float) if (own := imported(w, gpu)) is None else own for w in weights)
            seed = xp.concatenate([w.reshape(*members, math.prod(w.shape[len(members) :])) for w in here], axis=-1)
        solution = replace(solution, memory={**solution.memory, "seed": seed})
        rows = answer(origin, Question(self.outputs, parameters, "pullback"), solution, strict=False)
        found, start = {}, 0
        for p in parameters:
            shape = solution.parameters[p].shape[solution.parameters[p].ndim - p.ndim :]
            found[p] = rows[..., start : (start := start + math.prod(shape))].reshape((*members, *shape))
        return [found.get(p) for p in self.inputs]


def _listed(things: Any) -> list[Any]:
    return [things] if isinstance(things, Expr | Wrapper | str) else list(things)
