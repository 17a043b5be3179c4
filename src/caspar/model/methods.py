"""The methods that NumPy and the users of other libraries look for on an expression."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from caspar.errors import SymbolicValueError
from caspar.model import from_numpy
from caspar.model.complex.pairs import Complex
from caspar.model.expr import Expr

#: NumPy applies these to an array of objects by calling the method of that name on each.
_OF_OBJECTS = """sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh exp exp2 expm1 log log2
    log10 log1p sqrt hypot fabs rint conjugate deg2rad rad2deg radians degrees"""
#: Common ones of tensors and of pandas's columns.
_OF_OTHERS = """abs add amax amin apply clamp clone contiguous cpu detach diff dim div double expand float logsumexp
    matmul mm mul neg norm numel numpy permute pow relu shift sigmoid softmax square sub t to to_numpy unsqueeze values
    where"""


class NoSuchMethod(SymbolicValueError, AttributeError):
    pass


def _ufunc(name: str) -> Callable[..., Expr]:
    return lambda *operands: from_numpy.call_as(name, from_numpy.functions()[name], operands, {})


def _missing(name: str) -> property:
    """One for each name, since a class with `__getattr__` is slower to read any attribute of."""

    def refuse(_: Expr) -> NoReturn:
        instead = f"numpy.{name}(e)" if name in from_numpy.functions() else "a function of Caspar, NumPy or PyTorch"
        raise NoSuchMethod(f"An expression has no `{name}`. Use {instead}, or caspar.evaluate(e) for its numbers")

    return property(refuse)


for _kind in (Expr, Complex):
    for _name in _OF_OBJECTS.split():
        setattr(_kind, _name, _ufunc(_name))
    for _name in [*dir(np.ndarray), *_OF_OTHERS.split()]:
        if not _name.startswith("_") and not hasattr(_kind, _name):
            setattr(_kind, _name, _missing(_name))
