"""The data of a fit: which rows count, how much each weighs, and whether there are several data sets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from scipy import linalg

from caspar.arrays import as_floats
from caspar.errors import ModelError

_FLOAT64, _PLAIN = np.dtype(float), frozenset([float, int, np.float64])


class NoRows(ModelError):
    """Nothing is left of a data set."""


#: xdata, ydata and sigma.
Observations = tuple[Any, np.ndarray, Any]


def numbers(given: Any, what: str) -> np.ndarray:
    """In float64 or complex128, perhaps not a copy. A mask is kept, and pandas's NA becomes NaN."""
    if type(given) is np.ndarray and given.dtype is _FLOAT64:
        return given
    if isinstance(given, np.ma.MaskedArray):
        plain = numbers(given.data, what)
        return np.ma.array(plain, mask=given.mask) if given.mask.any() else plain
    if isinstance(given, list | tuple) and len(given) and not isinstance(given[0], int | float | complex | np.generic):
        parts = [numbers(part, what) for part in given]
        if len({part.shape for part in parts}) > 1:
            raise ModelError(f"The parts of {what} must have one shape; got {[part.shape for part in parts]}")
        return (np.ma.stack if any(map(np.ma.isMaskedArray, parts)) else np.array)(parts)
    if hasattr(type(given), "isna") and given.ndim == 1 and given.dtype.kind in "fiub":
        return given.to_numpy(float) if isinstance(given.dtype, np.dtype) else given.to_numpy(float, na_value=np.nan)
    return np.asarray(given, complex) if np.iscomplexobj(given) else as_floats(given, what)


def start_of(given: Any, what: str) -> np.ndarray:
    """Perhaps not a copy. Unlike data, a start may be rounded."""
    if type(given) is np.ndarray and given.dtype is _FLOAT64:
        return given
    plain = type(given) in (list, tuple) and _PLAIN.issuperset(map(type, given))
    return np.array(given, _FLOAT64) if plain else as_floats(given, what)


def predictors(xdata: Any) -> Any:
    """As in SciPy, anything but a list, a tuple or an array reaches the function as it is. So does a table's column."""
    if type(xdata) is np.ndarray and xdata.dtype is _FLOAT64:
        return xdata
    if isinstance(xdata, (np.ndarray, list, tuple)):
        return numbers(xdata, "xdata")
    return xdata.astype(float) if _is_table(xdata) and xdata.ndim == 1 and xdata.dtype.kind in "iu" else xdata


def _is_table(x: Any) -> bool:
    return hasattr(type(x), "iloc")


def all_finite(x: np.ndarray) -> bool:
    return b"\0" not in np.isfinite(x).tobytes()  # several times quicker than all()


def usable(x: Any, y: np.ndarray, sigma: Any, check_finite: bool, nan_policy: str | None) -> Observations:
    """One data set, without its masked rows; and under "omit", without those that hold NaN."""
    if sigma is not None:
        sigma = sigma.reshape(()) if sigma.size == 1 else sigma
        if sigma.shape not in ((), y.shape, y.shape * 2):
            raise ModelError(f"`sigma` has incorrect shape {sigma.shape}, for ydata of shape {y.shape}")
    if type(x) is not np.ndarray or type(y) is not np.ndarray or (sigma is not None and type(sigma) is not np.ndarray):
        masks = [a.mask for a in (x, y, sigma) if np.ma.isMaskedArray(a)]
        x, y, sigma = _without(masks, x, y, sigma)
    if nan_policy:
        holes = [np.isnan(y), np.isnan(x)] if type(x) is np.ndarray else [np.isnan(y)]
        holes += [x.isna().to_numpy().T] if _is_table(x) else []
        if nan_policy == "raise" and any(hole.any() for hole in holes):
            raise ModelError("The input contains nan values")
        x, y, sigma = _without(holes, x, y, sigma)
    if check_finite:
        column = numbers(x, "xdata") if type(x) is not np.ndarray and _is_table(x) and x.ndim == 1 else x
        if not all_finite(y) or (type(column) is np.ndarray and not all_finite(column)):
            name = "xdata" if all_finite(y) else "ydata"
            raise ModelError(f'{name} must not contain infs or NaNs. To leave out NaNs, pass nan_policy="omit"')
    if not y.size:
        raise NoRows("`ydata` must not be empty!")
    return x, y, sigma


def _without(marks: Sequence[Any], x: Any, y: np.ndarray, sigma: Any) -> Observations:
    """Leave out the rows in which any entry is marked. Rows are along the last axis of an array, and down a table."""
    x, y, sigma = (a.data if np.ma.isMaskedArray(a) else a for a in (x, y, sigma))
    if not any(mark.any() for mark in marks):
        return x, y, sigma
    if (len(x) if _is_table(x) else x.shape[-1] if isinstance(x, np.ndarray) and x.ndim else None) != len(y):
        raise ModelError(f"To leave out rows, xdata must be a table or an array whose last axis has ydata's {len(y)}")
    keep = ~reduce(np.logical_or, (mark.reshape(-1, mark.shape[-1] if mark.ndim else 1).any(0) for mark in marks))
    if sigma is not None and sigma.ndim:
        sigma = sigma[np.ix_(*[keep] * sigma.ndim)]
    return (x[keep] if _is_table(x) else x[..., keep], y[keep], sigma)


def without_masked(arguments: list[Any]) -> list[Any]:
    """A function's arguments. Those that have as many rows as a masked one lose the rows that any of them masks."""
    masks = [np.ma.getmaskarray(a) for a in arguments if np.ma.isMaskedArray(a) and a.mask.any()]
    arguments = [a.data if np.ma.isMaskedArray(a) else a for a in arguments]
    if not masks:
        return arguments
    if any(mask.ndim != 1 or len(mask) != len(masks[0]) for mask in masks):
        raise ModelError("Masked arguments must be vectors of one length. Leave out the masked entries yourself")
    keep = ~reduce(np.logical_or, masks)

    def kept(a: Any) -> Any:
        shape = a.shape if isinstance(a, np.ndarray) or _is_table(a) else ()
        if shape.count(len(keep)) > 1:
            raise ModelError(f"An argument of shape {shape} has no one axis of rows. Leave out masked rows yourself")
        if len(keep) not in shape:
            return a
        return a[keep] if _is_table(a) else a.compress(keep, shape.index(len(keep)))

    return [*map(kept, arguments)]


def whitening(sigma: np.ndarray) -> np.ndarray:
    """L⁻¹, for the covariance L Lᵀ."""
    try:
        return linalg.solve_triangular(linalg.cholesky(sigma, lower=True), np.eye(len(sigma)), lower=True)
    except (linalg.LinAlgError, ValueError):
        raise ModelError("`sigma` must be positive definite") from None


def stacked_predictors(x: Any, tupled: bool, y: np.ndarray, model: Callable[[Any], Any]) -> Any:
    """Each data set's xdata; or None if all share it, which they do if the model gives one data set's shape for it."""
    if not isinstance(x, np.ndarray):
        return None
    try:
        with np.errstate(all="ignore"):
            if np.shape(model(x)) in ((), y.shape[1:]):
                return None
    except Exception:  # whatever the user's code raises; if stacking is not the cause, it is raised again
        pass
    if tupled and x.shape[1:] == y.shape:
        return x.swapaxes(0, 1)
    return x if x.ndim > 1 and len(x) == len(y) else None


def stacked_sigmas(sigma: np.ndarray | None, y: np.ndarray) -> Any:
    count, rows = y.shape
    if sigma is None or sigma.shape not in ((count, rows), (count, 1), (count, rows, rows)):
        return [sigma] * count
    if sigma.shape == (rows, rows) and rows > 1 and (sigma == sigma.T).all() and (np.linalg.eigvalsh(sigma) > 0).all():
        raise ModelError(
            f"With {count} data sets of {rows} rows, `sigma` could be one covariance or a row for each data set. "
            f"Repeat a covariance to shape {(count, rows, rows)}, or give each row as a diagonal matrix of variances"
        )
    return sigma
