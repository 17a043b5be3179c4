"""The exceptions and the warning that Caspar raises."""

from __future__ import annotations

import errno
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_PACKAGE = os.path.dirname(__file__) + os.sep
_GO_BETWEENS = ("numpy", "scipy", "pandas", "torch", "contextlib", "functools")


def is_ours(frame: FrameType) -> bool:
    """Whether a frame is Caspar's, or that of an array library that dispatches to it."""
    module = frame.f_globals.get("__name__", "").partition(".")[0]
    return frame.f_code.co_filename.startswith(_PACKAGE) or module in _GO_BETWEENS


def user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and is_ours(frame):
        frame = frame.f_back
    return frame


class CasparError(Exception):
    """The base of every error that Caspar raises."""


class CasparWarning(UserWarning):
    """Something works, but not as well as it should."""


def warn(message: str, kind: type[Warning] = CasparWarning) -> None:
    """A warning that points at the user's code."""
    frame = user_frame()
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, kind, frame.f_code.co_filename, frame.f_lineno, registry=registry)


class ModelError(CasparError, ValueError):
    """A model, or a value given to it, is wrong. `file` and `line` point at the user's code."""

    def __init__(self, message: str, place: tuple[str, int] | None = None) -> None:
        super().__init__(message)
        frame = user_frame()
        self.message, (self.file, self.line) = message, place or (frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        return f"{self.message} ({self.file}:{self.line})"


class ModelIndexError(ModelError, IndexError):
    """An index is out of range."""


class NotReal(ModelError):
    """Something complex stands where only real numbers can."""


class SymbolicValueError(CasparError, TypeError):
    """Python asked for the number or the truth of an expression that has none yet."""


class FitError(CasparError, RuntimeError):
    """`caspar.scipy.curve_fit` has found no solution."""


class CompileError(CasparError):
    """Generated code could not be built."""


class NotCompiled(CompileError):
    """Code is not in the cache, and compiling is forbidden."""


class DeviceError(CasparError):
    """The requested device is missing or failed."""


class NotIncremental(ModelError):
    """A problem for which no factor can be kept. Its message is a clause that says why."""


class OutOfMemory(DeviceError, MemoryError):
    """The host, the GPU or `memory_limit` has too little memory."""


class TooLarge(OutOfMemory):
    """For a factor that keeps all its fronts."""


class OutOfDisk(DeviceError, OSError):
    """A disk is full, or its quota is used up."""


def naming_shortages(function: Callable[P, T]) -> Callable[P, T]:
    """The function, with a lack of memory or of disk raised as an error of ours."""

    @functools.wraps(function)
    def guarded(*args: P.args, **options: P.kwargs) -> T:
        try:
            return function(*args, **options)
        except (MemoryError, OSError) as error:
            raise_if_shortage(error)
            raise

    return guarded


def raise_if_shortage(error: Exception) -> None:
    code = getattr(error, "errno", None)
    if isinstance(error, CasparError):
        return
    if isinstance(error, MemoryError) or code == errno.ENOMEM:
        raise OutOfMemory(
            f"The host is out of memory. {str(error) or 'Free some, or take a smaller problem'}"
        ) from error
    if code in (errno.ENOSPC, errno.EDQUOT):
        advice = f"{os.strerror(code)}. Free some disk space; for temporary files, TMPDIR names another folder"
        raise OutOfDisk(code, advice, getattr(error, "filename", None)) from error


class FormatError(CasparError):
    """A file cannot be read. `line` is None where no one line is at fault."""

    def __init__(self, file: str | os.PathLike[str], line: int | None, cause: str) -> None:
        super().__init__(file, line, cause)
        self.file, self.line, self.cause = os.fspath(file), line, cause

    def __str__(self) -> str:
        return f"{self.file}{'' if self.line is None else f':{self.line}'}: {self.cause}"


def unknown_name(kind: str, name: Any, known: Iterable[str]) -> ModelError:
    """The error for a misspelt name, with the nearest right one."""
    from difflib import get_close_matches

    names = list(known)
    nearest = get_close_matches(str(name), names, n=1)
    advice = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return ModelError(f"Unknown {kind} {name!r}. {advice}Choose from: {', '.join(names[:25]) or '(none)'}")
