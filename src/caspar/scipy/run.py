"""A solve that is watched, stopped and reported as SciPy's are."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from caspar.api.result import Result, Step
from caspar.api.solver import Solver
from caspar.scipy.fields import Fields, OnDemand
from caspar.scipy.methods import FEASIBLE, METHODS

#: The state of trust-constr's own algorithm, for which Caspar's have nothing.
_NOT_KEPT = ("tr_radius", "constr_penalty", "barrier_parameter", "barrier_tolerance", "cg_niter", "cg_stop_cond")


class Run:
    """One solve, or one and then another from where it stalled. The counts go on."""

    def __init__(
        self, method: str, options: Mapping[str, Any], callback: Any, fields: Callable[[Step], Fields], x0: np.ndarray
    ) -> None:
        self._method, self._own, self._options, self._fields = method, METHODS[method], options, fields
        self._callback, self._began = callback, perf_counter()
        self._wants_result = callback and set(inspect.signature(callback).parameters) == {"intermediate_result"}
        self._budget = options.get("maxiter" if method == "cobyla" else "maxfev", options.get("maxfun", math.inf))
        self._points = [np.array(x0)] if options.get("return_all") else None
        #: nit, nfev, njev and nhev, of the solves that have ended.
        self._earlier = np.zeros(4, int)
        #: Why it was stopped, if it was.
        self.ending = ""

    def solve(self, solver: Solver, x0: Any, arguments: Mapping[str, Any]) -> Result:
        watched = self._callback or self._points or self._budget < math.inf or "f_target" in self._options
        left = arguments["max_iter"] and arguments["max_iter"] - int(self._earlier[0])
        result = solver.solve(
            x0, **{**arguments, "max_iter": left}, callback=partial(self._watch, solver) if watched else None
        )
        self._earlier = self._counts(solver, result)
        return result

    def _counts(self, solver: Solver, step: Step) -> np.ndarray:
        evaluations = [step.nit + 1, 0, 0] if solver.method == "cobyla" else step._raw.evaluations
        return self._earlier + np.array([step.nit, *evaluations], int)

    def _watch(self, solver: Solver, step: Step) -> bool:
        counts = self._counts(solver, step)
        if self._points:
            self._points.append(step.x.copy())
        feasible = step.violation <= self._options.get("catol", self._options.get("feasibility_tol", FEASIBLE))
        stops = {
            "callback": self._callback and self._halts(step, counts),
            "f_target": feasible and step.cost <= self._options.get("f_target", -math.inf),
            "evaluations": counts[1] >= self._budget,
        }
        self.ending = self.ending or next((why for why, due in stops.items() if due), "")
        return bool(self.ending)

    def _halts(self, step: Step, counts: np.ndarray) -> bool:
        """Only trust-constr passes a state beside x, and heeds what is returned."""
        full = self._method == "trust-constr"
        state = self._state(step, counts, at_end=False)
        try:
            if self._wants_result:
                answer = self._callback(intermediate_result=state)
            else:
                answer = self._callback(step.x.copy(), *[state] * full)
        except StopIteration:
            return True
        return full and bool(answer)

    def _state(self, step: Step, counts: np.ndarray, at_end: bool) -> OptimizeResult:
        known = {"x": step.x.copy(), "fun": np.float64(step.cost), "maxcv": np.float64(step.violation)}
        known |= dict(zip(("nit", "nfev", "njev", "nhev"), counts.tolist()))
        fields, names = self._fields(step), ["jac", *self._own.fields.split()]
        if self._method == "trust-constr":
            known |= self._of_trust_constr(known, fields)
        elif not at_end:
            return OptimizeResult(known)
        else:
            known["jac"] = fields.jac
        if at_end and fields.are_cheap():
            return OptimizeResult(known | {name: getattr(fields, name) for name in names})
        (state := OnDemand(known)).defer(names, partial(getattr, fields))
        return state

    def _of_trust_constr(self, known: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
        """Constraints are evaluated along with the cost."""
        return {
            "status": None,
            "niter": known["nit"],
            "constr_violation": known["maxcv"],
            "execution_time": perf_counter() - self._began,
            "method": "tr_interior_point" if fields.has_inequalities else "equality_constrained_sqp",
            **{f"constr_{n}": [known[n] * c for c in fields.nonlinear] for n in ("nfev", "njev", "nhev")},
            **dict.fromkeys(_NOT_KEPT, math.nan),
        }

    def report(self, result: Result) -> OptimizeResult:
        ending = self.ending if self.ending == "callback" or (self.ending and not result.success) else result.status
        code, message = self._own.endings.get(ending, (self._own.failure, ""))
        found = self._state(result, self._earlier, at_end=True)
        found.update(success=ending in ("converged", "f_target"), status=code, message=message or result.message)
        found.update({"explanation": result.message} | ({"allvecs": self._points} if self._points else {}))
        return found
