"""`xdata` that is a matrix. NumPy would multiply it by the parameters entry by entry, with a formula for each."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.model.expr import Expr, asexpr
from caspar.scipy.tape import NotElementwise, Taped

#: A matrix with fewer rows or columns is taken apart anyway.
LEAST = 9


class Design(np.ndarray):
    """A matrix that meets a tuple or an array of formulas as a whole."""

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return np.asarray(part) if isinstance(part, Design) and part.ndim < 2 else part

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(_operand, options["out"]))
        return as_design(getattr(ufunc, method)(*map(_operand, operands), **options))

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function in (np.dot, np.inner, np.einsum, np.tensordot):
            return function(*map(_operand, operands), **options)
        return super().__array_function__(function, (np.ndarray,), operands, options)

    def dot(self, other: Any, *rest: Any) -> Any:
        return np.dot(self, other, *rest)


def as_design(x: Any) -> Any:
    return x.view(Design) if type(x) is np.ndarray and x.ndim == 2 and min(x.shape) >= LEAST else x


def _operand(x: Any) -> Any:
    if isinstance(x, Design):
        return np.asarray(x)
    items = x.flat if isinstance(x, np.ndarray) and x.dtype == object else x if isinstance(x, list | tuple) else ()
    kinds = {kind for item in items for kind in (Expr, Taped) if isinstance(item, kind)}
    if Taped in kinds:
        raise NotElementwise
    return asexpr(x) if kinds else x
