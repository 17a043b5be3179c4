"""`minimize` with SciPy's signature and result. The function is traced once, and then derived and compiled."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from operator import eq, ge, le
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, OptimizeResult

from caspar.api.problem import Problem
from caspar.api.result import Status, Step
from caspar.errors import ModelError, is_ours, unknown_name
from caspar.model.expr import Expr, asexpr, real_array
from caspar.model.symbols import Symbol
from caspar.terms.values import value_of

__all__ = ["Bounds", "LinearConstraint", "NonlinearConstraint", "OptimizeResult", "minimize"]

_WITHOUT_DERIVATIVES = ("nelder-mead", "powell", "cobyla", "cobyqa")
_WITH_DERIVATIVES = "cg bfgs newton-cg l-bfgs-b tnc slsqp trust-constr dogleg trust-ncg trust-exact trust-krylov"
_OURS = ("lm", "lbfgs", "trust-region", "interior-point", "admm")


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

    Caspar picks the method, unless one of its own is named. Of `options`, it reads maxiter, disp and target.
    """
    start, args = np.atleast_1d(real_array(x0, "x0")), args if isinstance(args, tuple) else (args,)
    name, options = str(method or "auto").lower(), options or {}
    if name not in (known := ("auto", *_WITHOUT_DERIVATIVES, *_WITH_DERIVATIVES.split(), *_OURS)):
        raise unknown_name("method", method, known)
    if start.ndim > 1:
        raise ModelError(f"x0 must have one dimension; got shape {start.shape}")
    lower, upper = _limits(bounds, len(start))
    x = Symbol("x", value=start, lower=lower, upper=upper)
    cost = _traced(lambda x: fun(x, *args)[0] if jac is True else fun(x, *args), x)
    problem = Problem(cost, _conditions(constraints, x), [x])
    settings: dict[str, Any] = {"tol": tol, "max_iter": options.get("maxiter"), "verbose": bool(options.get("disp"))}
    settings |= {"callback": callback and _watching(callback)} | {k: v for k, v in options.items() if k == "target"}
    result = problem.solve(method=name if name in _OURS else "auto", **settings)
    if name in _WITHOUT_DERIVATIVES and result.status in (Status.stalled, Status.not_finite):  # as at a kink
        result = problem.solve(result.x, method="cobyla", **settings)
    return OptimizeResult(
        x=result.x,
        fun=result.cost,
        jac=result[problem.objective.grad(x)],
        success=result.success,
        status=99 if result.status == Status.cancelled else list(Status).index(result.status),
        message=result.message,
        maxcv=result.violation,
        nit=result.nit,
        **dict.fromkeys(("nfev", "njev"), result.nit + 1),
    )


def _limits(bounds: Any, n: int) -> tuple[Any, Any]:
    if bounds is None:
        return None, None
    if isinstance(bounds, Bounds):
        return bounds.lb, bounds.ub
    pairs = [(-np.inf if low is None else low, np.inf if high is None else high) for low, high in bounds]
    if len(pairs) not in (1, n):
        raise ModelError(f"bounds has {len(pairs)} pairs, and x0 has {n} entries")
    lower, upper = real_array(pairs, "bounds").reshape(-1, 2).T
    return lower, upper


def _conditions(constraints: Any, x: Symbol) -> Iterator[Expr]:
    for c in (
        [constraints]
        if isinstance(constraints, Mapping | LinearConstraint | NonlinearConstraint)
        else constraints or ()
    ):
        if isinstance(c, Mapping):
            if (kind := str(c.get("type")).lower()) not in ("eq", "ineq") or "fun" not in c:
                raise ModelError('A constraint that is a dictionary needs "fun", and a "type" of "eq" or "ineq"')
            value = _traced(lambda x, c=c: c["fun"](x, *c.get("args", ())), x)  # type: ignore[misc]
            yield value == 0 if kind == "eq" else value >= 0
            continue
        value = (c.A @ x if isinstance(c, LinearConstraint) else _traced(c.fun, x)).ravel()
        low, high = (np.broadcast_to(end, value.shape) for end in (c.lb, c.ub))
        equal = low == high
        for relation, limit, used in ((eq, low, equal), (ge, low, ~equal), (le, high, ~equal)):
            if (used := used & np.isfinite(limit)).any():
                yield relation(value if used.all() else value[used], limit[used])


def _watching(callback: Callable[..., Any]) -> Callable[[Step], bool]:
    wants_result = list(inspect.signature(callback).parameters) == ["intermediate_result"]

    def watch(step: Step) -> bool:
        try:
            callback(OptimizeResult(x=step.x, fun=step.cost) if wants_result else step.x)
        except StopIteration:
            return True
        return False

    return watch


def _traced(function: Callable[[Any], Any], x: Symbol) -> Expr:
    """On the symbol, or else on an array of its entries. The formula must agree with the function, on numbers."""
    failures = []
    for as_objects in (False, True):
        entries = np.empty(x.size if as_objects else 0, object)
        for k in range(len(entries)):
            entries[k] = x[k]
        try:
            e = asexpr(function(entries if as_objects else x))
            return _checked(e, function, x)
        except Exception as error:  # whatever the user's code raises
            failures.append(error)
    frames = [(frame, line) for frame, line in traceback.walk_tb(failures[0].__traceback__) if not is_ours(frame)]
    place = (frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None
    function(np.array(x.value))  # an error that has nothing to do with tracing is the user's own
    raise ModelError(
        f"The function cannot be traced. {getattr(failures[0], 'message', failures[0])}", place
    ) from failures[0]


def _checked(e: Expr, function: Callable[[Any], Any], x: Symbol) -> Expr:
    low, high = (
        default if end is None else value_of(end, {}) for end, default in ((x.lower, -np.inf), (x.upper, np.inf))
    )
    point = np.clip(x.value + 1e-3 * np.sin(np.arange(1, x.size + 1)) * (1 + abs(x.value)), low, high)
    with np.errstate(all="ignore"):
        ours, theirs = np.ravel(value_of(e, {x: point})), np.ravel(function(point.copy())).astype(float)
    finite = np.isfinite(theirs)
    if ours.shape != theirs.shape or not np.allclose(ours[finite], theirs[finite], rtol=1e-6, atol=1e-9):
        raise ModelError("Its formula gives other values than it does: it must depend on x and args alone")
    return e
