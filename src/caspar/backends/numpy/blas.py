"""The matrix statements, by SciPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from caspar.ir.program.matrices import Gemm, Geqrf, Getrf, Matrix, Potrf, Potri, Trsm
from caspar.ir.program.statements import Routine
from caspar.ir.scalar.node import Node


def run(s: Routine, arrays: Mapping[Any, np.ndarray], size: Callable[[Node], int]) -> None:
    from scipy.linalg import blas, lapack

    def view(x: Matrix) -> np.ndarray:
        (start, rows, columns, *strides), array = map(size, x.numbers), arrays[x.buffer]
        return np.lib.stride_tricks.as_strided(array[start:], (rows, columns), [k * array.itemsize for k in strides])

    out = view(s.arguments[0])
    match s:
        case Gemm():
            out[...] = s.alpha * (view(s.a) @ view(s.b)) + (s.beta * out if s.beta else 0)
        case Trsm():
            out[...] = blas.dtrsm(1.0, view(s.t), out, lower=s.lower, diag=s.unit)
        case Potrf():
            out[...], arrays[s.info][0] = lapack.dpotrf(out, lower=True)
        case Potri():
            out[...] = lapack.dpotrs(view(s.factor), out, lower=True)[0]
        case Getrf():
            out[...], pivots, _ = lapack.dgetrf(out)
            arrays[s.pivots][: len(pivots)] = pivots + 1
        case Geqrf():
            out[...] = lapack.dgeqrf(out)[0]
