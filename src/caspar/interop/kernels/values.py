"""What a kernel's names stand for while it is translated: nodes, arrays, tuples of those, or plain Python objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from caspar.arrays import as_numpy
from caspar.interop.kernels import halves
from caspar.ir.program.language import Buffer, when
from caspar.ir.scalar.integers import product, unflatten
from caspar.ir.scalar.node import BOOL, F32, F64, INT, Node, Type, cast, const, select

#: Given a condition under which a thread must fail, the kind of error, and its text.
Fail = Callable[[Node, type[Exception], str], None]
#: The most entries of an array that is written out entry by entry.
SMALL = 256
#: Among an array's `sharers`, it stands for the caller.
CALLER = (), "the caller"


class Unsupported(Exception):
    """The translator adds the line."""


class Vector(tuple[Any, ...]):
    """A small array as a value: its rows are numbers, or vectors again. With a `group`, it is an element of that."""

    group: Any = None
    #: The variables, and perhaps CALLER, that would share these numbers in NumPy.
    sharers: frozenset[Any] = frozenset()

    @classmethod
    def of(cls, entries: np.ndarray, group: Any = None) -> Any:
        if not entries.ndim:
            return entries.item()
        vector = cls(cls.of(entries[k, ...]) for k in range(len(entries)))
        vector.group = group
        return vector


class Listed(tuple[Any, ...]):
    """A list. It differs from a tuple only as an index."""


def is_sequence(x: Any) -> bool:
    return type(x) in (tuple, Listed)


def like(original: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple, or a vector if the original is one."""
    if not isinstance(original, Vector):
        return tuple(items)
    (vector := Vector(items)).group = original.group
    return vector


@dataclass
class Record:
    """A dataclass that was passed in. With no class, it is one or many entries of a structured array."""

    cls: type | None
    fields: dict[str, Any]
    #: How many leading axes the fields of a structured array share.
    ndim: int = 0

    def each(self, function: Callable[[Any], Any], ndim: int) -> Record:
        """With a function of each array in it."""
        changed = (
            x.each(function, x.ndim - self.ndim + ndim) if isinstance(x, Record) else function(x)
            for x in self.fields.values()
        )
        return Record(None, dict(zip(self.fields, changed)), ndim)

    def pairs(self, other: Any) -> Iterable[tuple[Any, Any]]:
        """Each array in it, with that of the same name in another."""
        if not isinstance(other, Record) or [*other.fields] != [*self.fields]:
            raise Unsupported(f"A struct with the fields {', '.join(self.fields)}, in that order, is needed here")
        for name, x in self.fields.items():
            yield from x.pairs(other.fields[name]) if isinstance(x, Record) else [(x, other.fields[name])]


def frozen(value: Any) -> Any:
    """A constant as the kernel sees it."""
    if isinstance(value, np.ndarray | np.generic) and value.size <= SMALL:
        return Vector.of(as_numpy(value, "A kernel's constant"))
    if type(value) is list:
        return Listed(map(frozen, value))
    return tuple(map(frozen, value)) if type(value) is tuple else value


def is_number(x: Any) -> bool:
    return isinstance(x, Node | bool | int | float | np.integer | np.floating | np.bool_)


def number(x: Any) -> Node:
    if not is_number(x):
        advice = ". Work entry by entry, or make it a vector with numpy.array" * is_sequence(x)
        raise Unsupported(f"A number is needed here, not {describe(x)}{advice}")
    if isinstance(x, int | np.integer) and not -(2**63) <= x < 2**63:
        raise Unsupported(f"{x} does not fit in 64 bits")
    return x if isinstance(x, Node) else const(x)


def whole(x: Any, what: str) -> Node:
    if (node := number(x)).type > INT:
        raise Unsupported(f"{what} must be an integer, not a float. Use // or int()")
    return cast(node, INT)


def describe(x: Any) -> str:
    kind = {"Listed": "list", "Stored": "Tile"}.get(type(x).__name__, type(x).__name__)
    return f"the array {x.name!r}" if isinstance(x, ArrayView) else "None" if x is None else f"a {kind}"


def pick(index: Node, items: tuple[Any, ...]) -> Any:
    """For an index that is in range."""
    if index.op == "const":
        return items[index.value]
    if isinstance(items[0], tuple):
        return like(items[0], (pick(index, column) for column in zip(*items)))
    chosen = number(items[-1])
    for k, item in enumerate(items[:-1]):
        chosen = select(index.eq(k), number(item), chosen)
    return chosen


def type_of(dtype: np.dtype[Any]) -> Type | None:
    """None for one that a kernel cannot hold."""
    if dtype.kind in "iub" and dtype != np.uint64 and dtype.isnative:
        return BOOL if dtype.kind == "b" else INT
    return F32 if dtype in (np.float16, np.float32) else F64 if dtype == np.float64 else None


@dataclass(eq=False)
class ArrayView:
    """An array, or the part of it that some indices and slices pick. `valid` says that those were in range."""

    name: str
    buffer: Buffer
    shape: tuple[Node, ...]
    offset: Node
    valid: Node
    #: Whether the buffer has the bits of float16.
    half: bool = False
    #: The step along each axis, if it is not row-major.
    strides: tuple[Node, ...] | None = None
    #: As for a `Vector`.
    sharers: frozenset[Any] = frozenset([CALLER])

    @property
    def steps(self) -> tuple[Node, ...]:
        return self.strides or tuple(product(self.shape[k + 1 :]) for k in range(len(self.shape)))

    def at(self, indices: tuple[Any, ...], fail: Fail, known: Callable[[Node, Node], bool]) -> ArrayView:
        """An index is a number, a range, None for a new axis, or ... for the whole of one axis.

        `known(index, length)` says whether an index is surely in range.
        """
        if sum(index is not None for index in indices) > len(self.shape):
            raise Unsupported(f"Too many indices for {self.name!r}")
        offset, valid, axes, kept = self.offset, self.valid, zip(self.shape, self.steps), list[tuple[Node, Node]]()
        for index in indices:
            length, step = (const(1), const(0)) if index is None else next(axes)
            if index is None or index is ...:
                kept.append((length, step))
            elif isinstance(index, range):
                offset += index.start * step
                kept.append((const(len(index)), index.step * step))
            else:
                if not known(index := whole(index, "An index"), length):
                    index = select(index < 0, index + length, index)
                    inside = (index >= 0) & (index < length)
                    fail(~inside, IndexError, f"An index is out of range for {self.name!r}")
                    index, valid = select(inside, index, 0), valid & inside
                offset += index * step
        is_strided, kept = self.strides or kept, [*kept, *axes]
        strides = tuple(step for _, step in kept) if is_strided else None
        return replace(self, shape=tuple(n for n, _ in kept), offset=offset, valid=valid, strides=strides)

    def transposed(self) -> ArrayView:
        return replace(self, shape=self.shape[::-1], strides=self.steps[::-1])

    def inside(self, *indices: Any) -> ArrayView:
        """For indices that are surely in range."""
        return self.at(indices, lambda *_: None, lambda *_: True)

    def item(self, index: Node) -> Any:
        return self.inside(index).load()

    def flat(self, position: Node) -> ArrayView:
        if self.strides:
            return self.inside(*unflatten(position, self.shape))
        return replace(self, shape=(), offset=self.offset + position)

    def load(self) -> Any:
        if self.shape:
            return self
        loaded = self.buffer[select(self.valid, self.offset, 0)]
        return halves.widened(loaded) if self.half else loaded

    def store(self, value: Any) -> None:
        with when(self.valid):
            self.buffer[self.offset] = halves.narrowed(number(value)) if self.half else number(value)
