"""`least_squares`, with SciPy's signature and result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import OptimizeResult

from caspar.api.result import Step
from caspar.arrays import as_floats
from caspar.errors import ModelError
from caspar.execution.outcome import Status
from caspar.scipy.calls import Call
from caspar.scipy.fits import DataSet, Fit, Solution, fit_for
from caspar.scipy.observations import without_masked
from caspar.scipy.settings import UNBOUNDED, Settings, bounds_of

#: SciPy has no code for a stall, since it counts a short step as success. Such a failure is -1, with Caspar's message.
_ENDINGS = {
    Status.converged: (1, "`gtol` termination condition is satisfied."),
    Status.max_iterations: (0, "The maximum number of function evaluations is exceeded."),
    Status.cancelled: (-2, "Stopped because `callback` function raised `StopIteration` or returned `True`"),
}


def least_squares(
    fun: Callable[..., Any],
    x0: Any,
    jac: Any = "2-point",
    bounds: Any = UNBOUNDED,
    method: str = "trf",
    ftol: float | None = 1e-8,
    xtol: float | None = 1e-8,
    gtol: float | None = 1e-8,
    x_scale: Any = None,
    loss: Any = "linear",
    f_scale: float = 1.0,
    diff_step: Any = None,
    tr_solver: str | None = None,
    tr_options: Mapping[str, Any] | None = None,
    jac_sparsity: Any = None,
    max_nfev: int | None = None,
    verbose: int = 0,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    callback: Callable[..., Any] | None = None,
    workers: Any = None,
) -> OptimizeResult:
    """As `scipy.optimize.least_squares`. Derivatives are exact, so `jac` is not called.

    Every method runs Caspar's `lm`, and a later call with other data compiles nothing. Rows that are masked in one of
    `args` or `kwargs` are left out of all of them.
    """
    if (start := np.atleast_1d(as_floats(x0, "x0"))).ndim > 1 or not start.size:
        raise ModelError(f"`x0` must have at most 1 dimension, and some entries; got shape {start.shape}")
    acting: dict[str, Any] = {"jac": jac, "ftol": ftol, "xtol": xtol, "gtol": gtol, "x_scale": x_scale, "loss": loss}
    acting |= {"f_scale": f_scale, "jac_sparsity": jac_sparsity, "max_nfev": max_nfev, "verbose": verbose}
    idle = {"diff_step": diff_step, "tr_solver": tr_solver, "tr_options": tr_options or None, "workers": workers}
    settings = Settings(method, bounds_of(bounds, len(start)), callback=callback, **acting, **idle)
    settings.check_start(start)
    args, kwargs = tuple(args), kwargs or {}
    given = without_masked([*args, *kwargs.values()])
    args, kwargs = given[: len(args)], dict(zip(kwargs, given[len(args) :]))

    data = DataSet(lambda x: fun(x, *args, **kwargs), start)
    fit, call = fit_for(data, data.call(), settings)
    if method == "lm" and fit.parts * call.rows < len(start):
        raise ModelError("Method 'lm' doesn't work when the number of residuals is less than the number of variables")
    solution = fit.solve(data, call, settings, callback and watcher(fit, data, call, settings))
    if solution.result and solution.result.status == Status.not_finite and not solution.nit:
        raise ModelError(f"Residuals are not finite in the initial point. {solution.result.message}")
    residuals, jacobian, gradient = curvature(fit, solution.x, data, call, settings)
    found = OptimizeResult(x=solution.x, cost=np.float64(solution.cost), fun=residuals, jac=jacobian, grad=gradient)
    found.update(_at_bounds(solution.x, gradient, settings), nfev=solution.nit + 1, njev=solution.nit + 1)
    found.status, found.message = ending(solution)
    found.success = solution.success
    if verbose:
        print(f"{found.message}\nFunction evaluations {found.nfev}, final cost {found.cost:.4e}, ", end="")
        print(f"first-order optimality {found.optimality:.2e}.")
    return found


def watcher(fit: Fit, data: DataSet, call: Call, settings: Settings) -> Callable[[Step], bool]:
    """SciPy's callback as Caspar's."""
    callback: Any = settings.callback
    wants_result = set(inspect.signature(callback).parameters) == {"intermediate_result"}

    def watch(step: Step) -> bool:
        try:
            if not wants_result:
                return bool(callback(step.x.copy()))
            residuals = fit.linearise(step.x, data, call, settings)[0]
            state = OptimizeResult(x=step.x.copy(), fun=residuals, cost=step.cost, nit=step.nit, nfev=step.nit + 1)
            return bool(callback(intermediate_result=state))
        except StopIteration:
            return True

    return watch


def ending(solution: Solution) -> tuple[int, str]:
    if solution.result is None:
        return _ENDINGS[Status.converged]
    return _ENDINGS.get(solution.result.status) or (-1, solution.result.message)


def curvature(fit: Fit, x: np.ndarray, data: DataSet, call: Call, settings: Settings) -> tuple[Any, Any, Any]:
    """The residuals, a matrix J for which JᵀJ is the Gauss-Newton Hessian of the cost, and the cost's gradient."""
    residuals, jacobian = fit.linearise(x, data, call, settings)
    if fit.loss is None:
        return residuals, jacobian, residuals @ jacobian
    first, second = fit.loss_slopes((residuals**2).reshape(-1, fit.parts).sum(1).repeat(fit.parts), settings.f_scale)
    factors = np.sqrt(np.maximum(first + 2 * second * residuals**2, np.finfo(float).eps))
    scaled = sparse.diags_array(factors) @ jacobian if sparse.issparse(jacobian) else factors[:, None] * jacobian
    return residuals, scaled, (first * residuals) @ jacobian


def _at_bounds(x: np.ndarray, gradient: np.ndarray, settings: Settings) -> dict[str, Any]:
    """To "trf", optimality weighs each slope by the distance to the bound that it leads to."""
    lower, upper = settings.bounds or UNBOUNDED
    room = np.where(gradient > 0, x - lower, upper - x)
    weights = np.where(np.isfinite(room), room, 1) if settings.method == "trf" else room > 0
    return {"optimality": abs(gradient * weights).max(), "active_mask": (x >= upper).astype(int) - (x <= lower)}
