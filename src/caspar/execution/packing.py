"""Several arrays end to end along the last axis, as a buffer holds them, perhaps for each member of a batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from caspar.backends.exchange import library_of
from caspar.ir.stages import Stored


class FlatLayout:
    """Where some arrays lie in a flat one: the span and the shape of each."""

    def __init__(self, shapes: Mapping[Any, tuple[int, ...]], starts: Sequence[int] = ()) -> None:
        """The last of the `starts` is the size. With none, the arrays lie end to end."""
        starts = starts or list(accumulate(map(math.prod, shapes.values()), initial=0))
        self.parts = {x: (slice(at, at + math.prod(shape)), shape) for (x, shape), at in zip(shapes.items(), starts)}
        self.size = starts[-1]
        #: Equal for equal layouts, and quick to hash.
        self.key = repr([(getattr(x, "name", x), part) for x, part in self.parts.items()])


class FlatArrays(Mapping[Any, Any]):
    """Arrays as parts of one, so that a control loop copies or shifts them all in one call."""

    __slots__ = ("flat", "layout")

    def __init__(self, flat: Any, layout: FlatLayout) -> None:
        self.flat, self.layout = flat, layout

    @classmethod
    def of(cls, arrays: Mapping[Any, Any], rows: tuple[int, ...], gpu: int | None) -> FlatArrays:
        """In a batch, each has `rows` as its leading shape."""
        shapes = {x: array.shape[len(rows) :] for x, array in arrays.items()}
        sizes = [math.prod(shape) for shape in shapes.values()]
        with library_of(gpu) as xp:
            parts = [xp.asarray(array).reshape(*rows, size) for array, size in zip(arrays.values(), sizes) if size]
            flat = xp.concatenate(parts, axis=-1) if parts else xp.zeros((*rows, 0))
        return cls(flat, FlatLayout(shapes))

    def __getitem__(self, key: Any) -> Any:
        (span, shape), flat = self.layout.parts[key], self.flat
        return flat[span].reshape(shape) if flat.ndim == 1 else flat[:, span].reshape(len(flat), *shape)

    def __contains__(self, key: Any) -> bool:
        return key in self.layout.parts

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layout.parts)

    def __len__(self) -> int:
        return len(self.layout.parts)

    def __or__(self, other: Mapping[Any, Any]) -> dict[Any, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[Any, Any]) -> dict[Any, Any]:
        return {**other, **self}


def split(flat: Any, symbols: Sequence[Stored]) -> dict[Any, Any]:
    """Each symbol's part, in its shape."""
    parts, start, rows = {}, 0, flat.shape[:-1]
    for x in symbols:
        parts[x] = flat[..., start : (start := start + math.prod(x.shape))].reshape(rows + x.shape)
    return parts


def join(values: Sequence[Any], arrays: Sequence[Stored], gpu: int | None = None) -> Any:
    """The values of some arrays as one, on a GPU or the host. If some vary, the others are repeated for each member."""
    rows = next((value.shape[:1] for value, x in zip(values, arrays) if value.ndim > x.ndim), ())
    with library_of(gpu) as xp:
        parts = []
        for value, x in zip(values, arrays):
            own, size = value.shape[: value.ndim - x.ndim], math.prod(value.shape[value.ndim - x.ndim :])
            part = xp.asarray(value).reshape(*own, size)
            parts.append(part if own == rows else xp.broadcast_to(part, (*rows, size)))
        return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=-1)
