"""Loops over integers that run as C where there is a compiler, and as the Python that they are written in where not.

Set-up has graph algorithms that no array operation expresses. Those of one package are built once, as one library.
`native_source` says what they may contain.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from caspar.backends.cache import cached, name_for
from caspar.backends.cpu import toolchain
from caspar.backends.memory import address
from caspar.errors import CompileError, NotCompiled, warn

log = logging.getLogger("caspar")

#: Contiguous arrays of int64, and of int32. A function's annotations say which it takes.
Indices = np.ndarray
Indices32 = np.ndarray
DTYPES = {"Indices": np.int64, "Indices32": np.int32}
#: Given fewer numbers than the first, Python is done before a library is loaded. Given the second, it takes seconds.
FEW, MANY = 2000, 2_000_000

Function = TypeVar("Function", bound=Callable[..., Any])
_libraries: dict[str, ctypes.CDLL | None] = {}


def filled(count: int, value: int) -> Indices:
    """An array that lasts until a native function returns."""
    return cast(Indices, np.full(count, value, np.int64).data)


def filled32(count: int, value: int) -> Indices32:
    return cast(Indices32, np.full(count, value, np.int32).data)


def native(function: Function) -> Function:
    """The function takes integers and arrays, and writes its results into arrays. It may return a count."""
    package, folder = function.__module__.rpartition(".")[0], Path(function.__code__.co_filename).parent
    dtypes = [DTYPES.get(kind) for name, kind in function.__annotations__.items() if name != "return"]

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        words, numbers = list[int](), 0
        for x, dtype in zip(arguments, dtypes, strict=True):
            if not dtype:
                words.append(int(x))
            elif type(x) is memoryview:  # from another native function, which is running as Python
                return function(*arguments)
            else:
                assert x.dtype == dtype and x.flags.c_contiguous
                words += address(x), len(x)
                numbers += len(x)
        if package not in _libraries and numbers >= FEW:
            _libraries[package] = _load(package, folder)
        if library := _libraries.get(package):
            entry = getattr(library, function.__name__)
            if not entry.argtypes:
                entry.restype, entry.argtypes = ctypes.c_int64, [ctypes.c_int64] * len(words)
            if (result := entry(*words)) < 0:
                raise MemoryError(f"Out of memory in {function.__name__}")
            return result
        if numbers >= MANY:
            warn(f"With no C compiler, a large sparse matrix is slow to analyse. {toolchain.ADVICE}")
        # A memoryview is quicker to index.
        return function(*(x.data if dtype else int(x) for x, dtype in zip(arguments, dtypes)))

    return cast(Function, call)


def build_ahead(function: Callable[..., Any]) -> None:
    """Have the library of a native function ready, so that no later call waits for the compiler."""
    own = inspect.unwrap(function)
    if (package := own.__module__.rpartition(".")[0]) not in _libraries:
        _libraries[package] = _load(package, Path(own.__code__.co_filename).parent)


def _load(package: str, folder: Path) -> ctypes.CDLL | None:
    if (compiler := toolchain.usable_compiler()) is None:
        return None
    files = sorted(folder.glob("*.py"))  # their functions may call those of the folder above
    others = [*sorted(folder.parent.glob("*.py")), Path(__file__).with_name("native_source.py")]
    texts = [file.read_text(encoding="utf-8") for file in files + others]

    def translate() -> bytes:
        from caspar.backends.cpu.native_source import c_source

        return c_source(f"{package}.{file.stem}" for file, text in zip(files, texts) if "\n@native" in text).encode()

    try:
        return toolchain.load(toolchain.build(compiler, cached(name_for(texts, ".c"), translate).content().decode()))
    except NotCompiled:
        raise
    except CompileError as error:
        log.warning("Set-up runs as Python: %s", error)
        return None
