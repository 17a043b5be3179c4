"""The matrix statements, by a copy of OpenBLAS that is ours alone, so that the user's keeps its threads."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from caspar import system
from caspar.errors import CompileError
from caspar.ir.program.matrices import Matrix
from caspar.ir.program.statements import Routine
from caspar.ir.scalar.node import F64, const

#: In the order of `blas.h`.
FUNCTIONS = (
    "openblas_set_num_threads cblas_dgemm cblas_sgemm cblas_dsyrk cblas_ssyrk cblas_dtrsv cblas_dtrsm cblas_dtrmm "
    "dpotrf_ dtrtri_ dlauum_ dgetrf_ dlaswp_ dgeqrt_ dtpqrt_"
)
SHARED = os.path.join(sys.prefix, "lib", "libopenblas.so.0")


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
    (rows, columns), library = matrix.shape, _functions()
    block = min(32, rows, columns)
    reflectors, work = np.empty((2, block * columns))
    m, n, nb, status = (ctypes.byref(ctypes.c_int(x)) for x in (rows, columns, block, 0))
    library["openblas_set_num_threads"](1)
    library["dgeqrt_"](m, n, nb, matrix.ctypes, m, reflectors.ctypes, nb, work.ctypes, status)


def location() -> tuple[str, list[str]]:
    """The library's file, and its names for the functions. Conda has no such package, but has NumPy's OpenBLAS."""
    package = find_spec("scipy_openblas32")  # an import would make its symbols global, and SciPy has the same ones
    if package and package.origin:
        files = (Path(package.origin).parent / "lib").glob("*scipy_openblas*")
        file = min(file for file in files if file.suffix in (".so", ".dylib", ".dll"))
        return str(file), [f"scipy_{name}" for name in FUNCTIONS.split()]
    if os.path.exists(SHARED):
        return SHARED, FUNCTIONS.split()
    raise CompileError("Large matrices need OpenBLAS. Install it with `pip install scipy-openblas32`")


@functools.cache
def _functions() -> dict[str, Any]:
    """Each keeps its library loaded."""
    path, symbols = location()
    library = ctypes.CDLL(path)
    if path == SHARED:  # the original has brought in what the copy depends on
        library = system.load_library(Path(path).read_bytes(), apart=True)
    return {name: library[symbol] for name, symbol in zip(FUNCTIONS.split(), symbols)}


@functools.cache
def _addresses() -> Any:
    addresses = [ctypes.cast(function, ctypes.c_void_p) for function in _functions().values()]
    return (ctypes.c_void_p * len(addresses))(*addresses)
