"""The matrix statements, by a copy of OpenBLAS that is ours alone, so that the user's keeps its threads."""

from __future__ import annotations

import ctypes
import functools
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from caspar.errors import CompileError
from caspar.ir.program.matrices import Matrix
from caspar.ir.program.statements import Routine
from caspar.ir.scalar.node import F64, const

#: In the order of `blas.h`.
FUNCTIONS = (
    "openblas_set_num_threads cblas_dgemm cblas_sgemm cblas_dsyrk cblas_ssyrk cblas_dtrsv cblas_dtrsm cblas_dtrmm "
    "dpotrf_ dtrtri_ dlauum_ dgetrf_ dlaswp_ dgeqrt_ dtpqrt_"
)


def frame(routine: Routine) -> list[Any]:
    """Its arguments as `blas.h` takes them."""
    words: list[Any] = []
    for x in routine.arguments:
        if isinstance(x, Matrix):
            words += [x.buffer, const(8 if x.buffer.type == F64 else 4), *x.numbers]
        else:
            words.append(const(int(x)) if isinstance(x, int) else x)
    return words


def function(drivers: ctypes.CDLL, routine: Routine) -> Any:
    drivers.use_library(_addresses())
    return drivers[f"run_{routine.name}"]


def qr_in_place(matrix: np.ndarray) -> None:
    """Leave R in the upper triangle of a matrix that is stored by columns. Threads would wait on a busy machine."""
    (rows, columns), library = matrix.shape, _library()
    block = min(32, rows, columns)
    reflectors, work = np.empty((2, block * columns))
    m, n, nb, status = (ctypes.byref(ctypes.c_int(x)) for x in (rows, columns, block, 0))
    library.scipy_openblas_set_num_threads(1)
    library.scipy_dgeqrt_(m, n, nb, matrix.ctypes, m, reflectors.ctypes, nb, work.ctypes, status)


@functools.cache
def _library() -> ctypes.CDLL:
    """The package is not imported: that would make its symbols global, and SciPy's own copy has the same ones."""
    package = find_spec("scipy_openblas32")
    if not (package and package.origin):
        raise CompileError("Large matrices need OpenBLAS. Install it with `pip install scipy-openblas32`")
    return ctypes.CDLL(str(min((Path(package.origin).parent / "lib").glob("libscipy_openblas*"))))


def location() -> tuple[str, list[str]]:
    """The library's file, and its names for the functions."""
    return str(_library()._name), [f"scipy_{name}" for name in FUNCTIONS.split()]


@functools.cache
def _addresses() -> Any:
    addresses = [ctypes.cast(_library()[name], ctypes.c_void_p) for name in location()[1]]
    return (ctypes.c_void_p * len(addresses))(*addresses)
