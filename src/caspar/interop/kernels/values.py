"""What a kernel's names stand for while it is translated: nodes, arrays, tuples of those, or plain Python objects."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from caspar.ir.program.language import Buffer, Local, when
from caspar.ir.scalar.integers import product
from caspar.ir.scalar.node import BOOL, F32, F64, INT, Node, Type, cast, const, select

#: Given a condition under which a thread must fail, the kind of error, and its text.
Fail = Callable[[Node, type[Exception], str], None]
#: The type of a number, or those of a tuple's items.
Kind = Any


class Unsupported(Exception):
    """The translator adds the line."""


def is_number(x: Any) -> bool:
    return isinstance(x, Node | bool | int | float | np.integer | np.floating | np.bool_)


def number(x: Any) -> Node:
    if not is_number(x):
        advice = ". Work entry by entry" if isinstance(x, ArrayView | tuple) else ""
        raise Unsupported(f"A number is needed here, not {describe(x)}{advice}")
    if isinstance(x, int | np.integer) and not -(2**63) <= x < 2**63:
        raise Unsupported(f"{x} does not fit in 64 bits")
    return x if isinstance(x, Node) else const(x)


def whole(x: Any, what: str) -> Node:
    if (node := number(x)).type > INT:
        raise Unsupported(f"{what} must be an integer, not a float. Use // or int()")
    return cast(node, INT)


def describe(x: Any) -> str:
    return f"the array {x.name!r}" if isinstance(x, ArrayView) else "None" if x is None else f"a {type(x).__name__}"


def type_of(dtype: np.dtype[Any]) -> Type | None:
    """None for one that a kernel cannot hold."""
    if dtype.kind in "iub" and dtype != np.uint64 and dtype.isnative:
        return BOOL if dtype.kind == "b" else INT
    return F32 if dtype == np.float32 else F64 if dtype == np.float64 else None


@dataclass(eq=False)
class ArrayView:
    """An array, or the part of it that some leading indices pick. `valid` says that those were in range."""

    name: str
    buffer: Buffer
    shape: tuple[Node, ...]
    offset: Node
    valid: Node

    def at(self, indices: tuple[Any, ...], fail: Fail, known: Callable[[Node, Node], bool]) -> ArrayView:
        """`known(index, length)` says whether an index is surely in range."""
        if len(indices) > len(self.shape):
            raise Unsupported(f"Too many indices for {self.name!r}")
        offset, valid = self.offset, self.valid
        for k, (index, length) in enumerate(zip((whole(i, "An index") for i in indices), self.shape)):
            if not known(index, length):
                index = select(index < 0, index + length, index)
                inside = (index >= 0) & (index < length)
                fail(~inside, IndexError, f"An index is out of range for {self.name!r}")
                index, valid = select(inside, index, 0), valid & inside
            offset += index * product(self.shape[k + 1 :])
        return ArrayView(self.name, self.buffer, self.shape[len(indices) :], offset, valid)

    def item(self, index: Node) -> Any:
        """For an index that is surely in range."""
        return self.at((index,), lambda *_: None, lambda *_: True).load()

    def load(self) -> Any:
        return self if self.shape else self.buffer[select(self.valid, self.offset, 0)]

    def store(self, value: Any) -> None:
        if self.shape:
            raise Unsupported(f"Assign to single entries of {self.name!r}")
        with when(self.valid):
            self.buffer[self.offset] = number(value)


def kind_of(x: Any) -> Kind:
    """None for what no variable can carry across a branch or round a loop."""
    if isinstance(x, tuple):
        return None if None in (kinds := tuple(map(kind_of, x))) else kinds
    return number(x).type if is_number(x) else None


def joined(a: Kind, b: Kind) -> Kind:
    if isinstance(a, Type) and isinstance(b, Type):
        return max(a, b)
    if not (isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b)):
        raise Unsupported("A value must be a number on every path, or a tuple of one length on every path")
    return tuple(map(joined, a, b))


class Cell:
    """A variable that differs by the path taken. Its kind is a guess in `kinds`, widened there for the next attempt."""

    def __init__(self, kinds: dict[Any, Kind], key: Any) -> None:
        self._kinds, self._key, self._kind, self._last = kinds, key, kinds.get(key), None
        self._locals = None if self._kind is None else _each(Local, self._kind)

    def set(self, value: Any) -> None:
        self._last, kind = value, kind_of(value)
        if kind is not None and (wider := kind if self._kind is None else joined(self._kind, kind)) != self._kind:
            self._kind, self._kinds[self._key], self._locals = wider, wider, None
        elif kind is not None and self._locals is not None:
            _each(lambda local, x: local.set(number(x)), self._locals, value)

    def get(self) -> Any:
        if self._locals is None:  # this attempt is lost, but it goes on, to learn all that it can
            return _each(lambda type: Local(type).node(), self._kind) if self._kind is not None else self._last
        return _each(Local.node, self._locals)


def _each(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    if isinstance(first, tuple):
        return tuple(_each(function, *items) for items in zip(first, *others))
    return function(first, *others)
