"""`y += b` makes a new expression, where NumPy changes the array under all its names. A trace can list such updates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from typing import Any, NamedTuple


class Update(NamedTuple):
    old: Any
    #: What the update reads in place of `old`, so that a formula holds that only if something else reads it.
    twin: Any
    new: Any


_updates: ContextVar[list[Update] | None] = ContextVar("updates", default=None)


@contextmanager
def recorded() -> Iterator[list[Update]]:
    updates: list[Update] = []
    token = _updates.set(updates)
    try:
        yield updates
    finally:
        _updates.reset(token)


def in_place(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def update(old: Any, other: Any) -> Any:
        if (updates := _updates.get()) is None or not old.ndim:
            return op(old, other)
        updates.append(Update(old, twin := _twin(old), new := op(twin, other)))
        return new

    return update


def _twin(e: Any) -> Any:
    if hasattr(e, "shown"):  # it is complex
        return type(e)(_twin(e.re), _twin(e.im), e.shown)
    return copy(e) if e.args else e
