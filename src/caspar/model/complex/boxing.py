"""Refusing complex formulas in a NumPy array of objects. Its `.imag` would be zero, and NumPy would not ask us.

An operator cannot tell NumPy's loop over an array from Python's over scalars. But the garbage collector does not look
into arrays. So if an instruction of one frame runs again, and its last result lives on with no owner, an array has it.
"""

from __future__ import annotations

import dis
import gc
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

from caspar.errors import SymbolicValueError

ADVICE = (
    "A complex expression cannot go into a NumPy array: NumPy takes objects to be real, so .imag and norms would be "
    "wrong. Write caspar.asexpr(a) for numpy.array(a) or numpy.asarray(a), or join entries with caspar.stack"
)
#: Instructions that have proved to be Python's own. The proof takes a pass over all objects.
_cleared: WeakKeyDictionary[CodeType, set[int]] = WeakKeyDictionary()
_thread = threading.local()


@dataclass
class Origin:
    """A frame, and each instruction's last result. Only those results keep it, and only until another frame has one."""

    frame: FrameType | None
    results: dict[int, ref[Any]] = field(default_factory=dict)


def check(z: Any, operands: Sequence[Any], caller: FrameType) -> None:
    """z is a complex scalar that an operator has made for the caller."""
    module, code, at = caller.f_globals.get("__name__", ""), caller.f_code, caller.f_lasti
    if module.startswith("numpy.linalg") and code.co_name.endswith("norm"):
        raise SymbolicValueError(ADVICE)
    if module.startswith("caspar.") or at in _cleared.get(code, ()):
        return
    z.origin = origin = _origin(caller)
    last, origin.results[at] = origin.results[at]() if at in origin.results else None, ref(z)
    if last is None or id(last) in map(id, operands):  # as in `sum`, which owns it from C
        return
    if not (_is_local(last, caller) or _is_yielded(code, at) or gc.get_referrers(last)):
        raise SymbolicValueError(ADVICE)
    _cleared.setdefault(code, set()).add(at)


def _origin(frame: FrameType) -> Origin:
    origin = _thread.origin() if hasattr(_thread, "origin") else None
    if origin and origin.frame is frame:
        return origin
    if origin:
        origin.frame = None
    _thread.origin = ref(origin := Origin(frame))
    return origin


def _is_local(z: Any, frame: FrameType | None) -> bool:
    """The collector does not look into running frames either."""
    while frame and id(z) not in map(id, frame.f_locals.values()):
        frame = frame.f_back
    return frame is not None


def _is_yielded(code: CodeType, at: int) -> bool:
    """Whoever takes the results may then hold them out of sight, as in `a, b = (...)`."""
    return next(x.opname for x in dis.get_instructions(code) if x.offset > at).startswith(("YIELD", "JUMP"))
