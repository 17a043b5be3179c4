"""`e[key]`, by NumPy's rules: integers and slices make a view, and arrays of indices a gather."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from caspar.arrays import as_numpy
from caspar.copies import copied
from caspar.errors import ModelError, ModelIndexError
from caspar.ir.scalar.node import maximum, minimum
from caspar.ir.stages import MAX_ROWS
from caspar.model.axis import SHORT, UNIT, Axis, AxisKind, Size, as_size, broadcast, entries
from caspar.model.expr import Array, Constant, Expr, Formula, asexpr, is_symbolic, spelled
from caspar.threads import on_all_cores


def subscript(e: Expr, key: Any) -> Expr:
    if type(key) is int and len(e.axes) == 1 and type(n := e.axes[0].size) is int and -n <= key < n:
        return Formula("view", (e,), ((None, key % n, 0),), ())  # by far the commonest, in a model written as a loop
    items = _spelled_out(e, key if isinstance(key, tuple) else (key,))
    gathering = any(isinstance(item, np.ndarray | Expr) for item in items)
    mapping: list[tuple[int | None, Size, int]] = []
    axes: list[Axis] = []
    gathered: dict[int, Any] = {}
    for item in items:
        if item is None:
            axes.append(UNIT)
        elif item is not Ellipsis:
            axis = e.axes[len(mapping)]
            if isinstance(item, int) and axis.length is not None and not gathering:
                if not -axis.length <= item < axis.length:
                    raise ModelIndexError(f"Index {item} is out of range for {_axis_name(e, len(mapping))}")
                mapping.append((None, item % axis.length, 0))
                continue
            start, step, new = _slice(axis, item if isinstance(item, slice) else slice(None))
            if not isinstance(item, slice):
                gathered[len(axes)] = checked_index(item, axis, _axis_name(e, len(mapping)))
            mapping.append((len(axes), start, step))
            axes.append(new)
    whole = all(step == (k, 0, 1) for k, step in enumerate(mapping)) and tuple(axes) == e.axes
    view = e if whole else Formula("view", [e], tuple(mapping), tuple(axes))
    if not gathered:  # a slice of a row count that is not known cannot be read back from the view
        return spelled(view, "[]", e, _text(items)) if None in e.shape and not whole else view
    places = [k for k, item in enumerate(items) if isinstance(item, int | np.ndarray | Expr)]
    return _gather(view, gathered, adjacent=places[-1] - places[0] < len(places))


def _spelled_out(e: Expr, key: tuple[Any, ...]) -> list[Any]:
    """One item for each axis of e, besides None and a leftover `...`; masks become indices."""
    items: list[Any] = []
    masks = {}
    for item in key:
        if item is None or item is Ellipsis or isinstance(item, slice):
            items.append(item)
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            items.append(int(item))
        elif is_symbolic(item):
            items.append(asexpr(item))
        elif (array := _as_array(item)).dtype == bool and array.ndim:
            masks.update({len(items) + k: n for k, n in enumerate(array.shape)})
            items += array.nonzero()
        else:
            items.append(array)
    used = [k for k, item in enumerate(items) if item is not None and item is not Ellipsis]
    dots = [k for k, item in enumerate(items) if item is Ellipsis]
    if len(used) > e.ndim or len(dots) > 1:
        raise ModelIndexError(f"Too many indices for an expression of shape {e.shape}")
    gap = dots[0] if dots else len(items)
    for k, n in masks.items():
        length = e.shape[used.index(k) + (e.ndim - len(used) if k > gap else 0)]
        if length not in (n, None):
            raise ModelIndexError(f"A mask of length {n} does not fit an axis of length {length}")
    return items[:gap] + [slice(None)] * (e.ndim - len(used)) + items[gap:]


def _text(items: list[Any]) -> str:
    def text(item: Any) -> str:
        if not isinstance(item, slice):
            return str(item)
        ends = [item.start, item.stop] + [item.step] * (item.step is not None)
        return ":".join("" if end is None else str(end) for end in ends)

    return ", ".join(text(item) for item in items if item is not Ellipsis)


def _as_array(item: Any) -> np.ndarray:
    try:
        return as_numpy(item, "An index")
    except ModelError as error:
        raise ModelIndexError(f"Indices must be integers or booleans. {error.message}") from None


def _slice(axis: Axis, item: slice) -> tuple[Size, int, Axis]:
    if not all(end is None or hasattr(end, "__index__") for end in (item.start, item.stop, item.step)):
        raise ModelError("A slice's ends must be plain integers. For a moving window, use e[i + numpy.arange(n)]")
    if item.step == 0:
        raise ModelError("A slice's step cannot be zero")
    if item.start is None and item.stop is None and item.step in (None, 1):
        return 0, 1, axis
    if isinstance(axis.size, int):
        chosen = range(axis.size)[item]
        sliced = axis.sliced(chosen.start, chosen.step, len(chosen))
        few = len(chosen) <= SHORT and 2 * len(chosen) < axis.size and not sliced.parts and axis.role != AxisKind.ROWS
        return chosen.start, chosen.step, entries(len(chosen)) if few else sliced
    n, step = axis.size, 1 if item.step is None else operator.index(item.step)
    back = int(step < 0)
    ends = (n - 1, n * 0 - 1) if back else (n * 0, n)
    start, stop = (
        default if end is None else maximum(n + end, -back) if end < 0 else minimum(end, n - back)
        for end, default in zip((item.start, item.stop), ends)
    )
    count = maximum(((start - stop if back else stop - start) + abs(step) - 1) // abs(step), 0)
    return as_size(start), step, axis.sliced(0, step, as_size(count))


def _axis_name(e: Expr, k: int) -> str:
    name = repr(e.name) if isinstance(e, Array) and not isinstance(e, Constant) else "an expression"
    return f"axis {k} of {name}, of shape {e.shape}"


def checked_index(item: Any, axis: Axis, where: str) -> tuple[Expr, str | None]:
    """An index as an expression, and `where` if it can only be checked once the parameters have values."""
    if isinstance(item, Expr):
        if item.boolean:
            raise ModelError("A symbolic condition cannot be a mask, as the shape would depend on it: use where")
        return item, where
    index = _as_array(item)
    if index.dtype.kind not in "iu" and index.size:
        raise ModelIndexError(f"Indices must be integers or booleans; got {index.dtype} for {where}")
    if axis.length is None:
        return asexpr(index), where
    if axis.length > MAX_ROWS:
        raise ModelError(f"An indexed axis may have at most {MAX_ROWS:,} rows")
    low, high = _extremes(index.reshape(-1)) if index.size else (0, -1)
    if low < -axis.length or high >= axis.length:
        row = np.argwhere(np.atleast_1d((index < -axis.length) | (index >= axis.length)))[0]
        raise ModelIndexError(
            f"Index {np.atleast_1d(index)[tuple(row)]} in row {row[0]} of {Constant(index, item).name} "
            f"is out of range for {where}"
        )
    table = copied(index, np.int32)
    table = table % axis.length if low < 0 else table
    return (Constant(table, item, limit=axis.length) if table.ndim else asexpr(int(table))), None


def _extremes(index: np.ndarray) -> tuple[int, int]:
    lows, highs = zip(*on_all_cores(lambda span: (index[span].min(), index[span].max()), len(index), index.nbytes))
    return min(lows), max(highs)


def _gather(e: Expr, indices: dict[int, tuple[Expr, str | None]], adjacent: bool) -> Expr:
    """As in NumPy, the indices' axes take their place if the indices stand side by side, and come first if not."""
    rest = [k for k in range(e.ndim) if k not in indices]
    first = min(indices) if adjacent else 0
    picked = broadcast(*[index.axes for index, _ in indices.values()])
    # A gather makes rows, unless it picks a few entries of one thing or is an inner axis of the table.
    of_entries = all(e.axes[k].role == AxisKind.ENTRIES for k in indices) or first > 0
    picked = tuple(
        entries(axis.length)
        if axis.length is not None and axis.length <= SHORT and (of_entries or k > 0)
        else Axis(axis.size, AxisKind.ROWS)
        for k, axis in enumerate(picked)
    )
    args = [e.transpose([*indices, *rest]), *(index for index, _ in indices.values())]
    checks = tuple(where for _, where in indices.values())
    taken = Formula("take", args, checks, (*picked, *(e.axes[k] for k in rest)))
    n = len(picked)
    return taken.transpose([*range(n, n + first), *range(n), *range(n + first, taken.ndim)])
