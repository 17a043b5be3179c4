"""What `numpy.asarray` makes of an expression: its entries, as objects. Libraries that need numbers are refused."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from caspar.errors import SymbolicValueError
from caspar.model import booleans, from_numpy
from caspar.model.expr import Expr

#: These go on to compiled code that takes no objects, but for the functions listed, which only move, add and multiply.
_NEED_NUMBERS = {
    "numpy.linalg": "norm vector_norm cross matmul outer vecdot multi_dot matrix_power",
    "numpy.fft": "",
    "numpy.ma": "__add__ __sub__ __mul__",
    "scipy.integrate": "trapezoid cumulative_trapezoid simpson cumulative_simpson romb",
    "scipy.linalg": "norm block_diag toeplitz hankel circulant fiedler",
    "scipy.optimize": "rosen rosen_der",
    "scipy.spatial": "minkowski_distance minkowski_distance_p",
    "scipy": "",
}
_OPERATOR_ADVICE = {
    "numpy.ma": "A masked array cannot be on the left of this operator. Leave out the masked rows, and use its `.data`",
    "scipy.sparse": "A sparse matrix can only meet an expression in `@`. For anything else, use its toarray()",
}


def entries(e: Expr, dtype: Any, caller: FrameType) -> np.ndarray:
    module, name = from_numpy.library_call(caller)
    if in_sparse_product(caller):
        return box(e)
    numeric = dtype is not None and np.dtype(dtype) != object
    if module and (numeric or not _takes(e, module, name)):
        if name.startswith("__") and module in _OPERATOR_ADVICE:
            raise SymbolicValueError(_OPERATOR_ADVICE[module])
        raise from_numpy.unsupported(f"{module}.{name}")
    if numeric:
        float(e)
    if not e.axes:
        return box(*booleans.note_in_array([e]))
    if None in e.shape:
        raise SymbolicValueError(
            f"An expression of shape {e.shape} cannot become an array. Use it as it is, or join some with caspar.stack"
        )
    items = list(e) if e.ndim == 1 else [e[k] for k in np.ndindex(e.shape)]
    return np.fromiter(booleans.note_in_array(items), object, len(items)).reshape(e.shape)


def in_sparse_product(caller: FrameType) -> bool:
    """SciPy leaves `@` only to one opaque object."""
    return caller.f_code.co_name.endswith("matmul_dispatch") and bool(from_numpy.library_call(caller)[0])


def rows(e: Expr, caller: FrameType) -> Iterator[Expr]:
    if e.ndim > 1 and (called := from_numpy.library_call(caller))[0] == "pandas":  # it would see a ragged list
        raise from_numpy.unsupported(".".join(called))
    return (e[k] for k in range(len(e)))


def check_polynomial(caller: FrameType) -> None:
    """An array meets an expression. `polyval` and its kin give the points axes of their own only in an ndarray."""
    while (module := caller.f_globals.get("__name__", "")).startswith("caspar.") and caller.f_back:
        caller = caller.f_back
    if module.startswith("numpy.polynomial.") and caller.f_locals.get("tensor"):
        points = caller.f_locals.get("x")
        if isinstance(points, Expr) and points.ndim:
            _, name = from_numpy.library_call(caller)
            raise SymbolicValueError(
                f"numpy.polynomial's {name} would pair the entries of an expression with the columns of "
                "the coefficients, or with the roots. Pass numpy.asarray(x) for the points"
            )


def _takes(e: Expr, module: str, name: str) -> bool:
    library = module.partition(".")[0]
    if e.boolean and (library == "scipy" or name in ("diff", "trapezoid")):  # booleans would have other rules there
        return False
    return name in _NEED_NUMBERS.get(module, _NEED_NUMBERS.get(library, name)).split()


def box(e: Any) -> np.ndarray:
    array = np.empty((), object)
    array[()] = e
    return array
