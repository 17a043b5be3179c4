"""Variables that differ by the path taken: what a branch or a loop assigns."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any

from caspar.interop.kernels.sharing import shared, sharers_of
from caspar.interop.kernels.tiles import Tile, TileKind
from caspar.interop.kernels.values import Unsupported, Vector, is_number, like, number
from caspar.ir.program.language import Local
from caspar.ir.scalar.node import Type

#: The type of a number, a `TileKind`, or the kinds of a tuple's or a vector's items.
Kind = Any


def kind_of(x: Any) -> Kind:
    """None for what no variable can carry across a branch or round a loop."""
    if isinstance(x, tuple):
        return None if None in (kinds := like(x, map(kind_of, x))) else kinds
    return x.kind if isinstance(x, Tile) else number(x).type if is_number(x) else None


def joined(a: Kind, b: Kind) -> Kind:
    """A number stands for a vector or a tile that is full of it, so that a sum can start at 0."""
    if isinstance(a, Type):
        a, b = b, a
    if isinstance(a, Type):
        return max(a, b)
    if isinstance(a, TileKind) and (isinstance(b, Type) or (isinstance(b, TileKind) and a.shape == b.shape)):
        return TileKind(a.shape, max(a.type, b if isinstance(b, Type) else b.type))
    if isinstance(a, Vector) and isinstance(b, Type) and not a.group:
        return Vector(joined(item, b) for item in a)
    if isinstance(a, tuple) and (type(a), len(a), _group(a)) == (type(b), isinstance(b, tuple) and len(b), _group(b)):
        return like(a, map(joined, a, b))
    raise Unsupported("A value must be a number on every path, or a tuple, a vector or a tile of one shape on all")


def _group(kind: Kind) -> Any:
    return getattr(kind, "group", None)


class Cell:
    """Its kind is a guess in `kinds`, which is widened there for the next attempt.

    `tile` makes a variable for a kind of tile, given a key that is the same in each attempt.
    """

    def __init__(self, kinds: dict[Any, Kind], key: Any, tile: Callable[[TileKind, Any], Any]) -> None:
        self._kinds, self._key, self._kind, self._last, self._tile = kinds, key, kinds.get(key), None, tile
        self._variables = None if self._kind is None else self._new_variables()
        self._sharers = kinds.get((key, "sharers"), frozenset())

    def _new_variables(self) -> Any:
        k = count()
        return _each(lambda x: Local(x) if isinstance(x, Type) else self._tile(x, (self._key, next(k))), self._kind)

    def set(self, value: Any) -> None:
        self._last, kind = value, kind_of(value)
        if sharers := sharers_of(value):
            self._sharers = self._kinds[self._key, "sharers"] = self._sharers | sharers
        if kind is not None and (wider := kind if self._kind is None else joined(self._kind, kind)) != self._kind:
            self._kind, self._kinds[self._key], self._variables = wider, wider, None
        elif kind is not None and self._variables is not None:
            _each(lambda variable, x: variable.set(x if isinstance(x, Tile) else number(x)), self._variables, value)

    def get(self) -> Any:
        if self._kind is None:
            return self._last
        # With no variables this attempt is lost, but it goes on, to learn all that it can.
        variables = self._new_variables() if self._variables is None else self._variables
        return shared(_each(lambda x: x.node() if isinstance(x, Local) else x, variables), self._sharers)


def _each(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    if not isinstance(first, tuple):
        return function(first, *others)
    rows = (other if isinstance(other, tuple) else [other] * len(first) for other in others)
    return like(first, (_each(function, *items) for items in zip(first, *rows)))
