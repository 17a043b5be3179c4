"""What all the results of one solver share, and how a program's outcome becomes one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from caspar.analysis.multipliers import Multipliers
from caspar.api import verdict
from caspar.api.result import Result
from caspar.arrays import Kind, on_host
from caspar.execution.progress import Reason
from caspar.model.constraints import Formulation
from caspar.model.symbols import Named, Symbol
from caspar.solvers.common.method import Method

_REASONS, _BROKEN = list(Reason), (Reason.INFEASIBLE, Reason.STALLED, Reason.MAX_ITERATIONS)


@dataclass(eq=False)
class Origin:
    """It holds no compiled solver, so a result keeps none of its memory."""

    problem: Formulation
    #: The problem as the method takes it, to which a result's values and memory belong.
    smooth: Formulation
    method: str
    linear_solver: str
    target: str
    device: int | str
    dtype: str
    options: Mapping[str, Any]
    compile_seconds: float
    #: The programs of the latest sensitivities.
    derivatives: dict[Any, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        options = {name: x for name, x in self.options.items() if name != "stream"}
        return vars(self) | {"options": options, "derivatives": {}}

    def run_by(self, method: Method) -> Origin:
        """For results that another program of the same method has finished."""
        return replace(self, linear_solver=method.linear_solver, dtype=method.dtype)

    def declared(self) -> dict[Symbol, Any]:
        """The own values of the symbols that have fixed entries, by which a warm start sees which are new."""
        return {x: x.value for x in self._with_fixed}

    @cached_property
    def _with_fixed(self) -> list[Symbol]:
        return [x for x in self.problem.variables if x.fixed is not None]

    def result(
        self,
        outcome: Sequence[float],
        values: Mapping[Named, Any],
        memory: Mapping[str, Any],
        limits: verdict.Limits,
        kind: Kind | None,
        **measured: Any,
    ) -> Result:
        number, nit, cost, initial_cost, optimality, violation, _ = outcome
        reason, multipliers = _REASONS[int(number)], Multipliers(self.problem, values, memory.get("multipliers", ()))
        return Result(
            nit=int(nit),
            cost=cost,
            initial_cost=initial_cost,
            optimality=optimality,
            violation=violation,
            status=verdict.STATUS[reason],
            message=self.message(outcome, limits, multipliers),
            method=self.method,
            linear_solver=self.linear_solver,
            target=self.target,
            dtype=self.dtype,
            _variables=self.problem.variables,
            _values=values,
            _memory=memory,
            _kind=kind,
            _multipliers=multipliers,
            _origin=self,
            **measured,
        )

    def message(self, outcome: Sequence[float], limits: verdict.Limits, multipliers: Multipliers) -> str:
        def given() -> dict[Any, Any]:
            return {x: on_host(value) for x, value in multipliers.values.items()}

        number, nit, cost, _, optimality, violation, gradient = outcome
        if (reason := _REASONS[int(number)]) == Reason.NOT_FINITE:
            what = "cost" if not math.isfinite(cost) else "gradient" if math.isfinite(violation) else "constraint"
            message = verdict.not_finite_message(what, int(nit), self.problem, given())
        else:
            unknowns = verdict.unresponsive(self.problem, given()) if reason == Reason.PLATEAU else ""
            message = verdict.message(reason, limits, optimality, violation, gradient, unknowns)
            if violation > limits.tol and reason in _BROKEN:
                message += f" Broken: {multipliers.conflict()}"
        if self.dtype == "float32" and reason in (Reason.STALLED, Reason.ILL_CONDITIONED, Reason.NOT_FINITE):
            message += ' Also, float32 may lack the range or the digits for this data: try dtype="float64".'
        return message
