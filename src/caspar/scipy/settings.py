"""The options that `curve_fit` and `least_squares` share, checked."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from struct import pack
from typing import Any

import numpy as np
from scipy.optimize import Bounds, OptimizeWarning

from caspar.api.settings import threshold, whole_number
from caspar.api.solver import Solver
from caspar.arrays import as_floats
from caspar.errors import ModelError, unknown_name, warn
from caspar.execution.outcome import Limits
from caspar.model.expr import Expr, apply, asexpr
from caspar.model.losses import Cauchy, Huber, Loss, SoftL1
from caspar.scipy.methods import NO_EFFECT, UNLIMITED

METHODS, UNBOUNDED = ("trf", "dogbox", "lm"), (-np.inf, np.inf)


class Arctan(Loss):
    def rho(self, s: Expr, a: Expr) -> Expr:
        return a**2 * apply("atan", s / a**2)


#: Each takes the scale.
LOSSES: dict[str, Callable[[Any], Any]] = {
    "linear": lambda scale: None,
    "soft_l1": SoftL1,
    "huber": Huber,
    "cauchy": Cauchy,
    "arctan": Arctan,
}


def bounds_of(bounds: Any, n: int) -> tuple[np.ndarray, np.ndarray] | None:
    """None, if all are infinite."""
    if bounds is UNBOUNDED:
        return None
    if not isinstance(bounds, Bounds) and len(bounds) != 2:
        raise ModelError("`bounds` must contain 2 elements: the lower bounds and the upper bounds")
    ends = [as_floats(end, "bounds") for end in ((bounds.lb, bounds.ub) if isinstance(bounds, Bounds) else bounds)]
    if any(end.shape not in ((), (1,), (n,)) for end in ends):
        raise ModelError(f"Inconsistent shapes between bounds and the start, which has {n} entries")
    lower, upper = (end if end.shape == (n,) else end.repeat(n) for end in ends)
    pairs = list(zip(lower.tolist(), upper.tolist()))
    if not all(low < high for low, high in pairs):
        raise ModelError("Each lower bound must be strictly less than each upper bound")
    return None if pairs.count(UNBOUNDED) == n else (lower, upper)


class Settings:
    """Derivatives are exact, so `jac` is not called. Caspar has one tolerance, which is the tightest given."""

    def __init__(
        self,
        method: str,
        bounds: tuple[np.ndarray, np.ndarray] | None = None,
        *,
        jac: Any = None,
        ftol: float | None = None,
        xtol: float | None = None,
        gtol: float | None = None,
        x_scale: Any = None,
        loss: Any = "linear",
        f_scale: float = 1.0,
        max_nfev: int | None = None,
        jac_sparsity: Any = None,
        verbose: int = 0,
        callback: Callable[..., Any] | None = None,
        **idle: Any,
    ) -> None:
        if method not in METHODS:
            raise unknown_name("method", method, METHODS)
        if not (jac is None or callable(jac) or jac in ("2-point", "3-point", "cs")):
            raise ModelError("`jac` must be '2-point', '3-point', 'cs' or callable")
        if not callable(loss) and loss not in LOSSES:
            raise unknown_name("loss", loss, LOSSES)
        if method == "lm" and (bounds or loss != "linear"):
            raise ModelError("Method 'lm' supports neither bounds nor a loss. Use 'trf' or 'dogbox' instead")
        if verbose not in (0, 1, 2):
            raise ModelError("`verbose` must be in [0, 1, 2]")
        if loss != "linear" and not 0 < f_scale < math.inf:
            raise ModelError(f"f_scale must be positive and finite; got {f_scale}")
        if x_scale is not None and not (isinstance(x_scale, str) and x_scale == "jac"):  # as Caspar always scales
            if isinstance(x_scale, str) or not np.all(np.isfinite(x_scale) & (np.asarray(x_scale) > 0)):
                raise ModelError("`x_scale` must be 'jac' or array_like with positive numbers")
            idle["x_scale"] = x_scale
        if given := [name for name, value in idle.items() if value is not None]:
            warn(f"{NO_EFFECT}: {', '.join(given)}", OptimizeWarning)

        self.method, self.bounds, self.verbose, self.callback = method, bounds, verbose, callback
        self.f_scale, self.sparse = f_scale, jac_sparsity is not None
        #: A name, or a function of the scale.
        self.loss = partial(_scaled, loss) if callable(loss) else loss
        #: The bytes of the scale, and of any bounds.
        self.contents = [pack("d", f_scale), *(end.tobytes() for end in bounds or ())]
        tolerances = [threshold(x, "A tolerance", 0) for x in (ftol, xtol, gtol) if x is not None]
        self._tol = min(filter(None, tolerances), default=0.0) if tolerances else None
        # The start is one evaluation, and each iteration tries one point.
        self._max_iter = None if max_nfev is None else whole_number(min(max_nfev, UNLIMITED), "max_nfev", 1) - 1
        self._latest: tuple[Any, Any] = None, None

    def limits(self, solver: Solver) -> Limits:
        if (latest := self._latest)[0] is not solver._defaults:
            latest = self._latest = solver._defaults, solver._limits(self._max_iter, self._tol, None, None, None)
        return latest[1]

    def check_start(self, start: np.ndarray) -> None:
        if self.bounds and b"\0" in ((self.bounds[0] <= start) & (start <= self.bounds[1])).tobytes():
            raise ModelError("Initial guess is outside of provided bounds")


def _scaled(loss: Callable[[Any], Any], scale: Any) -> Callable[[Any], Expr]:
    def rho(s: Any) -> Expr:
        try:
            return scale**2 * asexpr(loss(s / scale**2)[0])
        except Exception as error:  # whatever the user's code raises
            raise ModelError(
                "`loss` cannot be traced. Have it return numpy.stack([rho, first, second]), and assign to no array. "
                f"{getattr(error, 'message', error)}"
            ) from error

    return rho
