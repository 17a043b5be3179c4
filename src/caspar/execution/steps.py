"""The general steps of set-up. A step is plain data that is called with a `Binding`, so it can be stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from caspar.arrays import on_host
from caspar.execution.binding import Binding
from caspar.execution.data import Data
from caspar.execution.sorting import stable_order
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Loop, Size, Source


class CountThreads(NamedTuple):
    size: Node

    def __call__(self, bound: Binding) -> None:
        bound.set_size(self.size, bound.threads)


class SetSizes(NamedTuple):
    sizes: Mapping[Node, Size]

    def __call__(self, bound: Binding) -> None:
        for node, size in self.sizes.items():
            bound.set_size(node, bound.data.size(size))


class Put(NamedTuple):
    """Fill a buffer with values. With `repeats`, each stands so many times."""

    buffer: Buffer
    values: Any
    repeats: Sequence[Size] | None = None

    def __call__(self, bound: Binding) -> None:
        repeats = 1 if self.repeats is None else [*map(bound.data.size, self.repeats)]
        bound.space.put(self.buffer, np.asarray(self.values).repeat(repeats))


class Compute(NamedTuple):
    """Fill a buffer with a source that depends on no unknown."""

    buffer: Buffer
    source: Source

    def __call__(self, bound: Binding) -> None:
        bound.space.put(self.buffer, Data(bound.data.values).flat(self.source))


class Share(NamedTuple):
    """Give a buffer one of the model's constant arrays."""

    buffer: Buffer
    source: Source

    def __call__(self, bound: Binding) -> None:
        values = Data(bound.data.values).flat(self.source)
        bound.space.arrays[self.buffer] = bound.space.memory.share(values, self.buffer.dtype)


class LoadOrigins(NamedTuple):
    """Fill a buffer with the number that each block of a family had before any renumbering."""

    buffer: Buffer
    family: Node

    def __call__(self, bound: Binding) -> None:
        number = bound.renumberings.get(self.family, np.arange(bound.data.size(self.family)))
        bound.space.put(self.buffer, np.argsort(on_host(number)))


class CheckIndex(NamedTuple):
    node: Node
    loops: Sequence[Loop]

    def __call__(self, bound: Binding) -> None:
        Data(bound.data.values).indices([self.node], self.loops)


class InvertScatter(NamedTuple):
    """Turn a scatter into a gather: entry i of `size` takes the values `order[first[i] : first[i + 1]]`."""

    first: Buffer
    order: Buffer
    indices: Sequence[Node]
    loops: Sequence[Loop]
    size: Node

    def __call__(self, bound: Binding) -> None:
        data = Data(bound.data.values)
        targets = data.indices(self.indices, self.loops).ravel()
        put_groups(bound, self.first, self.order, targets, np.arange(len(targets)), data.size(self.size))


def put_groups(bound: Binding, first: Buffer, grouped: Buffer, keys: Any, items: Any, count: int) -> None:
    """Load items in the order of their keys, which are below `count`, and where each key's items start."""
    bound.space.put(grouped, items[stable_order(keys.astype(np.int64), count, np)])
    bound.space.put(first, np.bincount(keys + 1, minlength=count + 1).cumsum())
