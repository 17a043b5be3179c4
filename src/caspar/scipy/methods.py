"""What each of SciPy's methods accepts and reports: its options, the fields of its result, its codes and messages."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from scipy.optimize import OptimizeWarning

from caspar.execution.outcome import Status

#: No solve has more iterations; and the loosest tolerance on constraints that changes nothing.
UNLIMITED, FEASIBLE = 2**31 - 2, 1e-8
NO_EFFECT = "These options tune SciPy's own algorithm, and have no effect in Caspar"


class Conventions(NamedTuple):
    #: By `Status`, or by why `minimize` stopped: "callback", "evaluations" or "f_target". With no message, Caspar's.
    endings: Mapping[str, tuple[int, str]]
    #: The code of any other failure.
    failure: int
    #: Options that are tolerances; others that act; and those that tune what Caspar does not run.
    tolerances: str = ""
    options: str = ""
    idle: str = ""
    #: What its result has besides the fields of every method.
    fields: str = ""
    uses_derivatives: bool = True

    def accepted(self, options: Mapping[str, Any], strict: bool) -> dict[str, Any]:
        """Those that act. The others get SciPy's warning, or if `strict` and unknown, its error."""
        acting = f"maxiter disp target {self.tolerances} {self.options}".split()
        if unknown := [name for name in options if name not in (*acting, *self.idle.split())]:
            message = f"Unknown solver options: {', '.join(map(str, unknown))}"
            if strict:
                raise TypeError(message)
            warnings.warn(message, OptimizeWarning, stacklevel=3)
        given = {name: value for name, value in options.items() if value is not None}
        if idle := [name for name in given if name in self.idle.split()]:
            warnings.warn(f"{NO_EFFECT}: {', '.join(idle)}", OptimizeWarning, stacklevel=3)
        return {name: value for name, value in given.items() if name in acting}

    def arguments(self, options: Mapping[str, Any], tol: float | None, n: int) -> dict[str, Any]:
        """Those of a solve. Caspar has one tolerance, the tightest given. To SciPy, zero or less turns a test off."""
        tolerances = [options[name] for name in self.tolerances.split() if options.get(name, -1) >= 0]
        tol = min(filter(None, tolerances), default=0.0) if tolerances else tol
        if (violation := options.get("catol", options.get("feasibility_tol"))) is not None:
            tol = min(FEASIBLE if tol is None else tol, violation)
        found: dict[str, Any] = {"tol": tol, "verbose": bool(options.get("disp") or options.get("verbose"))}
        found["max_iter"] = math.ceil(min(options["maxiter"], UNLIMITED)) if "maxiter" in options else None
        if self.tolerances == "gtol" and "gtol" in options:  # its only test, so success must mean that it holds
            order = options.get("norm", math.inf if "norm" in self.options else 2)
            found["tol_grad"] = options["gtol"] / n ** (1 / order)  # ‖g‖ₚ ≤ n^(1/p)·‖g‖∞
        return found


_ITERATIONS = "Maximum number of iterations has been exceeded."
_PRECISION = "Desired error not necessarily achieved due to precision loss."
_RETURN = "Return from COBYLA because the "
_DIFFERENCES = "eps finite_diff_rel_step workers"
_HALT = {"callback": (99, "`callback` raised `StopIteration`.")}
_USUAL = _HALT | {"converged": (0, "Optimization terminated successfully."), "max_iterations": (1, _ITERATIONS)}
_LINE_SEARCH = _USUAL | {"stalled": (2, _PRECISION), "not_finite": (3, "NaN result encountered.")}
_DIRECT_SEARCH = _USUAL | {
    "evaluations": (1, "Maximum number of function evaluations has been exceeded."),
    "max_iterations": (2, _ITERATIONS),
    "not_finite": _LINE_SEARCH["not_finite"],
}
_TRUST_REGION = Conventions(
    _USUAL | {"stalled": (2, "A bad approximation caused failure to predict improvement.")},
    failure=2,
    tolerances="gtol",
    options="return_all",
    idle="initial_trust_radius max_trust_radius eta inexact workers subproblem_maxiter",
    fields="hess",
)

#: Caspar's own methods count as `Status` does.
OURS = dict.fromkeys(
    ("lm", "lbfgs", "trust-region", "interior-point", "sqp", "admm"),
    Conventions(_HALT | {status: (code, "") for code, status in enumerate(Status)}, -1, options="return_all"),
)
METHODS = OURS | {
    "nelder-mead": Conventions(
        _DIRECT_SEARCH,
        failure=4,
        tolerances="xatol fatol",
        options="maxfev return_all initial_simplex",
        idle="adaptive",
        fields="final_simplex",
        uses_derivatives=False,
    ),
    "powell": Conventions(
        _DIRECT_SEARCH,
        failure=5,
        tolerances="xtol ftol",
        options="maxfev return_all",
        idle="direc",
        fields="direc",
        uses_derivatives=False,
    ),
    "cg": Conventions(_LINE_SEARCH, 2, "gtol", "norm return_all", f"c1 c2 {_DIFFERENCES}"),
    "bfgs": Conventions(
        _LINE_SEARCH, 2, "gtol", "norm return_all", f"xrtol c1 c2 hess_inv0 {_DIFFERENCES}", "hess_inv"
    ),
    "newton-cg": Conventions(
        _LINE_SEARCH | {"max_iterations": (1, f"Warning: {_ITERATIONS}"), "stalled": (2, f"Warning: {_PRECISION}")},
        failure=3,
        tolerances="xtol",
        options="return_all",
        idle="c1 c2 eps workers",
    ),
    "l-bfgs-b": Conventions(
        _HALT
        | {
            "converged": (0, "CONVERGENCE: NORM OF PROJECTED GRADIENT <= PGTOL"),
            "max_iterations": (1, "STOP: TOTAL NO. OF ITERATIONS REACHED LIMIT"),
            "evaluations": (1, "STOP: TOTAL NO. OF F,G EVALUATIONS EXCEEDS LIMIT"),
            **dict.fromkeys(("stalled", "not_finite"), (2, "ABNORMAL: ")),
        },
        failure=2,
        tolerances="ftol gtol",
        options="maxfun",
        idle=f"maxcor maxls iprint {_DIFFERENCES}",
        fields="hess_inv",
    ),
    "tnc": Conventions(
        {
            "converged": (0, "Local minimum reached (|pg| ~= 0)"),
            "max_iterations": (3, ""),
            "evaluations": (3, "Max. number of function evaluations reached"),
            **dict.fromkeys(("stalled", "not_finite"), (4, "Linear search failed")),
            "callback": (7, "User requested end of minimization"),
        },
        failure=6,
        tolerances="ftol xtol gtol",
        options="maxfun",
        idle=f"scale offset mesg_num maxCGit eta stepmx accuracy minfev rescale {_DIFFERENCES}",
    ),
    "cobyla": Conventions(
        {
            "converged": (0, f"{_RETURN}trust region radius reaches its lower bound."),
            "f_target": (1, f"{_RETURN}target function value is achieved."),
            **dict.fromkeys(
                ("max_iterations", "evaluations"), (3, f"{_RETURN}objective function has been evaluated MAXFUN times.")
            ),
            "not_finite": (-2, ""),
            "callback": (30, f"{_RETURN}callback function requested termination"),
        },
        failure=2,
        tolerances="tol",
        options="catol f_target",
        idle="rhobeg",
        uses_derivatives=False,
    ),
    "cobyqa": Conventions(
        {
            "converged": (0, "The lower bound for the trust-region radius has been reached"),
            "f_target": (1, "The target objective function value has been reached"),
            "callback": (3, "The callback requested to stop the optimization procedure"),
            "evaluations": (5, "The maximum number of function evaluations has been exceeded"),
            "max_iterations": (6, "The maximum number of iterations has been exceeded"),
            "infeasible": (-1, ""),
        },
        failure=-2,
        tolerances="final_tr_radius",
        options="maxfev feasibility_tol f_target",
        idle="initial_tr_radius scale",
        uses_derivatives=False,
    ),
    "slsqp": Conventions(
        _HALT
        | {
            "converged": (0, "Optimization terminated successfully"),
            "infeasible": (4, "Inequality constraints incompatible"),
            "stalled": (8, "Positive directional derivative for linesearch"),
            "max_iterations": (9, "Iteration limit reached"),
        },
        failure=8,
        tolerances="ftol",
        idle=f"iprint {_DIFFERENCES}",
        fields="multipliers",
    ),
    "trust-constr": Conventions(
        {
            "max_iterations": (0, "The maximum number of function evaluations is exceeded."),
            "converged": (1, "`gtol` termination condition is satisfied."),
            "callback": (3, _HALT["callback"][1]),
            "infeasible": (4, "Constraint violation exceeds 'gtol'"),
        },
        failure=0,
        tolerances="xtol gtol barrier_tol",
        options="verbose",
        idle="sparse_jacobian finite_diff_rel_step initial_constr_penalty initial_tr_radius initial_barrier_parameter "
        "initial_barrier_tolerance factorization_method workers",
        fields="grad lagrangian_grad constr v optimality",
    ),
    **dict.fromkeys(("dogleg", "trust-ncg", "trust-exact", "trust-krylov"), _TRUST_REGION),
}
