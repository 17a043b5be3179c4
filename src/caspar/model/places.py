"""Where in the user's code an expression was written."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from caspar.errors import is_ours

_MODEL = os.path.dirname(__file__) + os.sep
#: Their formulas guard their own domains, or are checked as a whole.
_OWN_FORMULAS = "geometry losses linalg reductions elimin unrolled complex/elementary bsplines series"
_LIBRARIES = tuple(_MODEL + os.path.normpath(name) for name in _OWN_FORMULAS.split())
_USER, _PASSING, _LIBRARY = range(3)
_kinds: dict[str, int] = {}


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def here() -> tuple[str, int, bool]:
    """The user's file and line, and whether one of our own formulas lies between. Loops call this millions of times."""
    frame, inner = sys._getframe(2), False
    while True:
        file = frame.f_code.co_filename
        if (kind := _kinds.get(file)) is None:
            kind = _kinds[file] = _LIBRARY if file.startswith(_LIBRARIES) else _PASSING if is_ours(frame) else _USER
        if kind == _USER or frame.f_back is None:
            return file, frame.f_lineno, inner
        frame, inner = frame.f_back, inner or kind == _LIBRARY
