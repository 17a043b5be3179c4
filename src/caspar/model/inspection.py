"""Which of a model's numbers the compiler has looked at. What it built holds for any values of the others."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_noted: ContextVar[dict[tuple[int, ...], tuple[Any, ...]] | None] = ContextVar("noted", default=None)


def note(*arrays: Any) -> None:
    """The value of one array has been read; or two have been found equal."""
    if (noted := _noted.get()) is not None:
        noted[tuple(map(id, arrays))] = arrays


@contextmanager
def inspected() -> Iterator[Any]:
    """Yields a view of all that is noted inside."""
    noted: dict[tuple[int, ...], tuple[Any, ...]] = {}
    token = _noted.set(noted)
    try:
        yield noted.values()
    finally:
        _noted.reset(token)
