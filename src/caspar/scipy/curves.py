"""`curve_fit`, with SciPy's signature and results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import OptimizeWarning

from caspar.analysis.dense_inverse import DenseCholesky
from caspar.analysis.sparse_inverse import NotDefinite
from caspar.errors import FitError, ModelError, warn
from caspar.scipy.calls import Call
from caspar.scipy.design import as_design
from caspar.scipy.fits import FEW_UNKNOWNS, DataSet, Fit, Solution, fit_for
from caspar.scipy.observations import (
    NoRows,
    Observations,
    all_finite,
    numbers,
    predictors,
    stacked_predictors,
    stacked_sigmas,
    start_of,
    usable,
    whitening,
)
from caspar.scipy.settings import UNBOUNDED, Settings, bounds_of
from caspar.scipy.squares import curvature, ending, watcher

_EPS, _NO_COVARIANCE = np.finfo(float).eps, "Covariance of the parameters could not be estimated"
#: The default tolerance of `leastsq`, and that of `least_squares`.
_TOL_OF_LM, _TOL = 1.49012e-8, 1e-8
_PLAIN = Settings("lm", ftol=_TOL_OF_LM)
#: The options that SciPy passes on: to `leastsq` for "lm", and to `least_squares` for the others.
_OF_ALL = {"ftol", "xtol", "gtol", "maxfev", "max_nfev"}
_OF_LM = _OF_ALL | {"col_deriv", "epsfcn", "factor", "diag"}
_OF_OTHERS = _OF_ALL | {"x_scale", "loss", "f_scale", "jac_sparsity", "verbose", "callback"}
_OF_OTHERS |= {"diff_step", "tr_solver", "tr_options", "workers"}


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = UNBOUNDED,
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """As `scipy.optimize.curve_fit`. Derivatives are exact, and a later call with other data compiles nothing.

    Masked rows are left out. If `ydata` has a row for each of several data sets, they are one batch, and the results
    are stacked; `xdata`, `p0` and `sigma` may then have such an axis too. A member that fails gives NaN and a warning.
    """
    start = None if p0 is None else start_of(p0, "p0")
    n = _parameter_count(f) if start is None else start.shape[-1] if start.ndim else 1
    ends = bounds_of(bounds, n)
    plain = not (ends or kwargs or method) and jac is None
    settings = _PLAIN if plain else _settings(method, ends, jac, kwargs)
    start = _inside(n, ends) if start is None else start if start.ndim else start[None]
    settings.check_start(start)
    if nan_policy not in (None, "raise", "omit"):
        raise ModelError(f"nan_policy must be None, 'raise' or 'omit'; got {nan_policy!r}")
    policy = (True, None) if check_finite or (check_finite is None and not nan_policy) else (False, nan_policy)
    x, y, sigma = predictors(xdata), numbers(ydata, "ydata"), None if sigma is None else numbers(sigma, "sigma")
    if y.ndim > 2 or start.ndim > max(y.ndim, 1) or not n:
        raise ModelError(
            f"ydata and p0 must be vectors, or have a row for each data set; got shapes {y.shape} and {start.shape}"
        )
    if y.ndim == 2:
        return _batch(f, x, isinstance(xdata, tuple), y, start, sigma, policy, settings, absolute_sigma, full_output)

    data = _data_set(f, usable(x, y if y.ndim else y[None], sigma, *policy), start)
    fit, call = fit_for(data, data.call(), settings)
    if fit.parts * call.rows < n and settings.method == "lm":
        raise TypeError(f"The number of func parameters={n} must not exceed the number of data points={call.rows}")
    solution = fit.solve(data, call, settings, settings.callback and watcher(fit, data, call, settings))
    if not solution.success:
        raise FitError(f"Optimal parameters not found: {ending(solution)[1]}")
    if (covariance := _covariance(fit, solution, data, call, settings, absolute_sigma)) is None:
        warn(_NO_COVARIANCE, OptimizeWarning)
        covariance = np.full((n, n), np.inf)
    if not full_output:
        return solution.x, covariance
    return solution.x, covariance, _information(fit, solution, data, call, settings), *ending(solution)[::-1]


def _parameter_count(f: Callable[..., Any]) -> int:
    if type(f) is FunctionType and not f.__dict__:  # its signature is that of its code
        count = f.__code__.co_argcount
    else:
        kinds = [x.kind for x in inspect.signature(f).parameters.values()]
        count = kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) + kinds.count(inspect.Parameter.POSITIONAL_ONLY)
    if count < 2:
        raise ModelError("Unable to determine number of fit parameters. Pass p0")
    return count - 1


def _inside(n: int, bounds: Any) -> np.ndarray:
    """Midway between two bounds, one away from a single bound, or else one."""
    if bounds is None:
        return np.array([1.0] * n)
    lower, upper = (end.tolist() for end in bounds)
    return np.array(
        [
            (1.0 if b == np.inf else b - 1) if a == -np.inf else a + 1 if b == np.inf else (a + b) / 2
            for a, b in zip(lower, upper)
        ]
    )


def _settings(method: str | None, bounds: Any, jac: Any, options: dict[str, Any]) -> Settings:
    method = method or ("trf" if bounds else "lm")
    if "args" in options:
        raise ModelError("'args' is not a supported keyword argument. Let the function be a closure over them")
    if unknown := options.keys() - (_OF_LM if method == "lm" else _OF_OTHERS):
        advice = '. It is for method="trf"' if min(unknown) in _OF_OTHERS else ""
        raise TypeError(f"curve_fit with method {method!r} got an unexpected keyword argument {min(unknown)!r}{advice}")
    if not options.keys() & {"ftol", "xtol", "gtol"}:
        options["ftol"] = _TOL_OF_LM if method == "lm" else _TOL
    options.pop("col_deriv", None)  # it describes `jac`
    options.setdefault("max_nfev", options.pop("maxfev", None) or None)
    return Settings(method, bounds, jac=jac, **options)


def _data_set(f: Callable[..., Any], observations: Observations, start: np.ndarray) -> DataSet:
    x, y, sigma = observations
    x = as_design(x)
    if sigma is not None and sigma.ndim == 2:
        matrix = whitening(sigma)
        return DataSet(lambda p: matrix @ (f(x, *p) - y), start)
    weights = None
    if sigma is not None:
        if sigma.dtype.kind == "c" or b"\0" in (abs(sigma) > 0).tobytes():
            raise ModelError("`sigma` must be real, and must not hold zeros or NaNs")
        weights = (1 / sigma).tobytes() * (1 if sigma.ndim else len(y))
    if y.dtype.kind == "c":
        return DataSet(lambda p: f(x, *p) - y, start, bytes(8 * len(y)), weights)
    return DataSet(lambda p: f(x, *p), start, y.tobytes(), weights)


def _covariance(
    fit: Fit, solution: Solution, data: DataSet, call: Call, settings: Settings, absolute: bool
) -> np.ndarray | None:
    """As in SciPy it ignores bounds, and methods other than "lm" take the pseudoinverse of a singular J."""
    freedom = fit.parts * call.rows - fit.n
    if not absolute and freedom <= 0:
        return None
    variance = 1.0 if absolute else 2 * solution.cost / freedom
    if (inverse := solution.inverse) is not None and inverse.item(0) > 0:
        return inverse * variance
    jacobian = curvature(fit, solution.x, data, call, settings)[1]
    if not all_finite(jacobian := jacobian.toarray() if sparse.issparse(jacobian) else jacobian):
        return None
    units = np.maximum(jacobian.max(0), -jacobian.min(0))  # so that the rank does not depend on them
    if fit.n > FEW_UNKNOWNS and units.all():
        with suppress(NotDefinite), np.errstate(all="ignore"):
            return variance * DenseCholesky(jacobian, None, 1 / units).solve(np.eye(fit.n))
    _, values, vectors = np.linalg.svd(jacobian / np.where(units > 0, units, 1), full_matrices=False)
    if (rank := np.sum(values > _EPS * max(jacobian.shape) * values[0])) == fit.n:
        root = vectors / values[:, None] / units
    elif settings.method == "lm":
        return None
    else:
        _, values, vectors = np.linalg.svd(jacobian, full_matrices=False)
        root = vectors[:rank] / values[:rank, None]
    return variance * (root.T @ root)


def _information(fit: Fit, solution: Solution, data: DataSet, call: Call, settings: Settings) -> dict[str, Any]:
    """For "lm", J[:, ipvt] = Q R, and R is the upper triangle of `fjac` transposed."""
    residuals, jacobian = fit.linearise(solution.x, data, call, settings)
    found = {"nfev": solution.nit + 1, "fvec": residuals}
    if settings.method == "lm" and solution.success:
        q, r, order = linalg.qr(jacobian, mode="economic", pivoting=True)
        found |= {"fjac": np.pad(r.T, ((0, 0), (0, len(residuals) - fit.n))), "ipvt": order, "qtf": residuals @ q}
    return found


def _batch(
    f: Callable[..., Any],
    x: Any,
    tupled: bool,
    y: np.ndarray,
    start: np.ndarray,
    sigma: np.ndarray | None,
    policy: tuple[bool, str | None],
    settings: Settings,
    absolute: bool,
    full_output: bool,
) -> tuple[Any, ...]:
    count, n = len(y), start.shape[-1]
    if not y.size or start.shape[:-1] not in ((), (count,)):
        raise ModelError(f"ydata must not be empty, and p0 needs one row or one for each; got {y.shape}, {start.shape}")
    if settings.callback or settings.verbose:
        raise ModelError("`callback` and `verbose` are for one data set, and ydata has a row for each of several")
    starts = np.broadcast_to(start, (count, n))
    xs = stacked_predictors(x, tupled, y, lambda x: f(x, *starts[0]))
    fits: dict[Hashable, Fit] = {}
    groups: dict[Fit, dict[int, tuple[DataSet, Call]]] = {}
    failures, shared = dict[int, str](), None
    for k, own in enumerate(zip([x] * count if xs is None else xs, y, stacked_sigmas(sigma, y))):
        try:
            observations = usable(*own, *policy)
        except NoRows as error:
            failures[k] = error.message
            continue
        data = _data_set(f, observations, starts[k])
        alike = observations[0] is x and data.observed is not None and y.dtype.kind != "c"  # the function is the same
        call = shared if alike and shared else data.call()
        if (fit := fits.get(call.structure)) is None:
            fit, call = fit_for(data, call, settings)
            fits[call.structure] = fit
        shared = call if alike else shared
        if fit.parts * call.rows < n and settings.method == "lm":
            failures[k] = f"It has {call.rows} rows, for {n} parameters"
        else:
            groups.setdefault(fit, {})[k] = data, call

    popt, pcov, vague = np.full((count, n), np.nan), np.full((count, n, n), np.nan), list[int]()
    information, messages, codes = (
        [dict[str, Any]()] * count,
        [failures.get(k, "") for k in range(count)],
        np.full(count, -1),
    )
    for fit, members in groups.items():
        for (k, member), solution in zip(members.items(), fit.solve_batch([*members.values()], settings)):
            if full_output:
                information[k] = _information(fit, solution, *member, settings)
                codes[k], messages[k] = ending(solution)
            if not solution.success:
                failures[k] = ending(solution)[1]
            elif (covariance := _covariance(fit, solution, *member, settings, absolute)) is None:
                popt[k], pcov[k] = solution.x, np.inf
                vague.append(k)
            else:
                popt[k], pcov[k] = solution.x, covariance
    if failures:
        text = f"Optimal parameters not found for {len(failures):,} of {count:,} data sets"
        first = f"Data set {min(failures)}: {failures[min(failures)]}"
        if len(failures) == count:
            raise FitError(f"{text}. {first}")
        warn(f"{text}, whose results are NaN. {first}", OptimizeWarning)
    if vague:
        warn(f"{_NO_COVARIANCE} for {len(vague):,} of {count:,} data sets, such as {min(vague)}", OptimizeWarning)
    return (popt, pcov, information, messages, codes) if full_output else (popt, pcov)
