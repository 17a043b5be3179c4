"""Small arrays in a kernel: rows as vectors, entrywise arithmetic, slices, and local arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import and_, gt, lt, or_
from typing import Any

import numpy as np

from caspar.interop.kernels.sharing import shared
from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.values import SMALL, ArrayView, Unsupported, Vector, describe, is_sequence, number, type_of
from caspar.ir.program.language import serial
from caspar.ir.scalar.node import BOOL, DTYPES, INT, TRUE, Node, cast, const, select


def shape_of(thread: Thread, view: ArrayView) -> tuple[int, ...]:
    return tuple(thread.length(n, "A length") for n in view.shape)


def places_of(thread: Thread, view: ArrayView) -> np.ndarray:
    """A view of each entry."""
    if math.prod(shape := shape_of(thread, view)) > SMALL:
        raise Unsupported(f"{view.name!r} has shape {shape}, and a vector at most {SMALL} entries. Index it in a loop")
    return each(lambda k: view.flat(const(k)), np.arange(math.prod(shape)).reshape(shape))


def entries_of(thread: Thread, x: Any) -> np.ndarray:
    """The numbers of a vector, a row, a tuple of those or a number, as an array of objects."""
    if isinstance(x, ArrayView):
        return each(ArrayView.load, places_of(thread, x))
    if not isinstance(x, tuple):
        (single := np.empty((), object))[()] = x
        number(x)
        return single
    rows = [entries_of(thread, item) for item in x]
    if len({row.shape for row in rows}) > 1:
        raise Unsupported("The rows of an array must have one length")
    return np.stack(rows) if rows else np.empty(0, object)


def each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    result = np.empty(broadcast(*(x.shape for x in arrays)), object)
    for k, items in enumerate(np.broadcast(*arrays)):
        result.flat[k] = function(*items)
    return result


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Unsupported(f"Shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def fitted(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if broadcast(values.shape, shape) != shape:
        raise Unsupported(f"A value of shape {values.shape} does not fit into the shape {shape}")
    return values


def entrywise(thread: Thread, function: Callable[..., Any], *args: Any) -> Any:
    return Vector.of(each(function, *(entries_of(thread, x) for x in args)))


def viewed(thread: Thread, view: ArrayView, key: tuple[Any, ...]) -> tuple[Any, ...]:
    """NumPy's index as `ArrayView.at` takes it."""
    spare = len(view.shape) - sum(x is not None and x is not ... for x in key)
    if sum(x is ... for x in key) > 1 or spare < 0:
        raise Unsupported(f"Too many indices for {view.name!r}")
    lengths = iter(view.shape)

    def plain(x: Any, length: Any) -> Any:
        if isinstance(x, slice):
            return ... if x == slice(None) else range(thread.length(length, "A length"))[x]
        return x

    items = (item for x in key for item in ([...] * spare if x is ... else [x]))
    return tuple(x if x is None else plain(x, next(lengths)) for x in items)


def sliced(thread: Thread, entries: np.ndarray, key: tuple[Any, ...]) -> np.ndarray:
    """By constant indices and slices."""
    plain = [
        x if x is None or x is ... or isinstance(x, slice) else thread.length(x, "Beside a slice, an index")
        for x in key
    ]
    try:
        return entries[(*plain, *([] if ... in plain else [...]))]
    except IndexError as error:
        raise Unsupported(f"This index does not fit: {error}") from None


def full(thread: Thread, shape: Any, fill_value: Any, dtype: Any = None) -> ArrayView:
    """A local array, which a thread can change and index as it likes."""
    view = _local(thread, shape, DTYPES[number(fill_value).type] if dtype is None else dtype)
    with serial(0, math.prod(shape_of(thread, view))) as k:
        view.flat(k).store(fill_value)
    return view


def copied(thread: Thread, values: Any, dtype: Any = None) -> ArrayView:
    """Likewise."""
    entries = entries_of(thread, values)
    view = _local(thread, entries.shape, _dtype_of(entries) if dtype is None else dtype)
    for k, x in enumerate(entries.flat):
        view.flat(const(k)).store(x)
    return view


def _local(thread: Thread, shape: Any, dtype: Any) -> ArrayView:
    lengths = [thread.length(n, "The shape of a local array") for n in (shape if isinstance(shape, tuple) else [shape])]
    if (type := type_of(dtype := np.dtype(dtype))) is None or dtype == np.float16 or min(lengths, default=0) < 1:
        raise Unsupported(f"A local array cannot have the shape {tuple(lengths)} and the dtype {dtype}")
    buffer = thread.array(type or BOOL, math.prod(lengths), dtype)
    return ArrayView("a local array", buffer, tuple(map(const, lengths)), const(0), TRUE, sharers=frozenset())


def filled_like(value: int, thread: Thread, x: Any, dtype: Any = None) -> ArrayView:
    entries = entries_of(thread, x)
    return full(thread, entries.shape, value, _dtype_of(entries) if dtype is None else dtype)


def _dtype_of(entries: np.ndarray) -> Any:
    return DTYPES[max((number(x).type for x in entries.flat), default=INT)]


def is_small(x: Any) -> bool:
    """Whether it is a row or a local array that can be a vector."""
    is_known = isinstance(x, ArrayView) and all(n.op == "const" for n in x.shape)
    return is_known and math.prod(n.value for n in x.shape) <= SMALL


def as_value(thread: Thread, x: Any) -> Any:
    """What a variable carries for x: a small array goes as a vector."""
    if is_small(x):
        return shared(Vector.of(entries_of(thread, x)), x.sharers)
    return type(x)(as_value(thread, item) for item in x) if is_sequence(x) else x


def need_array(x: Any) -> ArrayView:
    if isinstance(x, Vector):
        raise Unsupported(
            "This is a vector, which cannot be changed in place. So is an array whose name a branch or a loop has "
            "assigned to. Copy it with numpy.array, or fill the array with `a[:] = ...`"
        )
    if not isinstance(x, ArrayView):
        raise Unsupported(f"Only an array can be indexed so, not {describe(x)}")
    return x


def _truths(join: Callable[[Node, Node], Node], thread: Thread, x: Any) -> Node:
    return reduce(join, (cast(number(entry), BOOL) for entry in entries_of(thread, x).flat), const(join is and_))


def _place_of_extreme(beats: Callable[[Node, Node], Node], thread: Thread, x: Any) -> Node:
    """The first one's, and a NaN wins."""
    best, *others = map(number, entries_of(thread, x).flat)
    place = const(0)
    for k, entry in enumerate(others, 1):
        wins = best.eq(best) & (beats(entry, best) | ~entry.eq(entry))
        best, place = select(wins, entry, best), select(wins, k, place)
    return place


#: Over all entries. Models have none of them.
REDUCTIONS: dict[str, Callable[[Thread, Any], Node]] = {
    "all": partial(_truths, and_),
    "any": partial(_truths, or_),
    "argmin": partial(_place_of_extreme, lt),
    "argmax": partial(_place_of_extreme, gt),
}
