"""SciPy's options as the arguments of a solve. Each acts, or gets SciPy's warning."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

from scipy.optimize import OptimizeWarning

from caspar.scipy.methods import METHODS

#: No solve has more iterations; and the loosest tolerance on constraints that changes nothing.
UNLIMITED, FEASIBLE = 2**31 - 2, 1e-8


def accepted(method: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that act."""
    own = METHODS[method]
    acting = f"maxiter disp target {own.tolerances} {own.options}".split()
    if unknown := [name for name in options if name not in (*acting, *own.idle.split())]:
        message = f"Unknown solver options: {', '.join(map(str, unknown))}"
        if method == "trust-constr":
            raise TypeError(message)
        warnings.warn(message, OptimizeWarning, stacklevel=3)
    given = {name: value for name, value in options.items() if value is not None}
    if idle := [name for name in given if name in own.idle.split()]:
        message = f"These options tune SciPy's own algorithm, and have no effect in Caspar: {', '.join(idle)}"
        warnings.warn(message, OptimizeWarning, stacklevel=3)
    return {name: value for name, value in given.items() if name in acting}


def arguments(method: str, options: Mapping[str, Any], tol: float | None, n: int) -> dict[str, Any]:
    """Caspar has one tolerance, which is the tightest of those given. To SciPy, zero or less turns a test off."""
    own, found = METHODS[method], {"verbose": bool(options.get("disp") or options.get("verbose"))}
    tolerances = [options[name] for name in own.tolerances.split() if options.get(name, -1) >= 0]
    tol = min(filter(None, tolerances), default=0.0) if tolerances else tol
    if (violation := options.get("catol", options.get("feasibility_tol"))) is not None:
        tol = min(FEASIBLE if tol is None else tol, violation)
    limits: dict[str, Any] = {"tol": tol, "max_iter": None}
    if own.tolerances == "gtol" and "gtol" in options:  # its only test, so success must mean that it holds
        order = options.get("norm", math.inf if "norm" in own.options else 2)
        limits["tol_grad"] = options["gtol"] / n ** (1 / order)  # ‖g‖ₚ ≤ n^(1/p)·‖g‖∞
    if "maxiter" in options:
        limits["max_iter"] = math.ceil(min(options["maxiter"], UNLIMITED))
    return found | limits
