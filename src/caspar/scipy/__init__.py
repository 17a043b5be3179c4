"""`minimize`, `least_squares` and `curve_fit` as in SciPy. The function is traced, and then derived and compiled."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, OptimizeResult, OptimizeWarning

from caspar.api.problem import Problem
from caspar.errors import ModelError, unknown_name
from caspar.execution.outcome import Status
from caspar.model.expr import real_array
from caspar.model.symbols import Symbol
from caspar.scipy.curves import curve_fit
from caspar.scipy.fields import Fields
from caspar.scipy.methods import METHODS, OURS
from caspar.scipy.run import Run
from caspar.scipy.squares import least_squares
from caspar.scipy.tracing import limits, rows_of, traced

__all__ = [
    "Bounds",
    "LinearConstraint",
    "NonlinearConstraint",
    "OptimizeResult",
    "OptimizeWarning",
    "curve_fit",
    "least_squares",
    "minimize",
]


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str | None = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResult:
    """As `scipy.optimize.minimize`. Derivatives are exact, so `jac`, `hess` and `hessp` are not called.

    Caspar picks the algorithm, unless one of its own is named. A method of SciPy's says which options are read, how the
    callback is called, and which fields, codes and messages the result has.
    """

    def objective(x: Any) -> Any:
        return fun(x, *args)[0] if jac is True else fun(x, *args)

    start, args = np.atleast_1d(real_array(x0, "x0")), args if isinstance(args, tuple) else (args,)
    if (name := str(method or "auto").lower()) == "auto":
        name = "slsqp" if constraints else "bfgs" if bounds is None else "l-bfgs-b"
    if name not in METHODS:
        raise unknown_name("method", method, ["auto", *METHODS])
    if start.ndim > 1:
        raise ModelError(f"x0 must have one dimension; got shape {start.shape}")
    options, (lower, upper) = METHODS[name].accepted(options or {}, name == "trust-constr"), limits(bounds, len(start))
    if "initial_simplex" in options:
        if (simplex := real_array(options["initial_simplex"], "initial_simplex")).shape != (len(start) + 1, len(start)):
            raise ModelError(f"initial_simplex must have {len(start) + 1} rows of the size of x0; got {simplex.shape}")
        start = min(np.array(np.clip(simplex, lower, upper)), key=objective)
    x = Symbol("x", value=start, lower=lower, upper=upper)
    cost, rows = traced(objective, x), rows_of(constraints, x)
    if any(c.keep_feasible for c in rows):
        warnings.warn("keep_feasible has no effect: only bounds hold at every iterate", OptimizeWarning, stacklevel=2)
    problem = Problem(cost, [condition for c in rows for condition, _ in c.conditions.values()], [x])
    fields = partial(Fields, name, problem.objective, x, (lower, upper), rows)
    run = Run(name, options, callback, fields, np.clip(start, lower, upper))
    settings = METHODS[name].arguments(options, tol, x.size)
    compiled = partial(problem.compile, **{key: value for key, value in options.items() if key == "target"})
    result = run.solve(compiled(method=name if name in OURS else "auto"), None, settings)
    if not (METHODS[name].uses_derivatives or run.ending) and result.status in (Status.stalled, Status.not_finite):
        result = run.solve(compiled(method="cobyla"), result.x, settings)  # as at a kink
    return run.report(result)
