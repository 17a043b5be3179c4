"""What watches all solves: debug mode, and the profiles that are open. With neither, a solve pays one test."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any


class _Process:
    debug = False
    #: A weak reference to the solver that was made last.
    latest: Callable[[], Any] = staticmethod(lambda: None)


process = _Process()
#: The innermost open profile of this thread.
profile: ContextVar[Any] = ContextVar("profile", default=None)
