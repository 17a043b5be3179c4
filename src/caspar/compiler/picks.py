"""An expression that only picks entries of one named array needs no lowering: NumPy can index that."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from caspar.execution.data import Data
from caspar.model.expr import Constant, Expr
from caspar.model.symbols import Named
from caspar.model.traversal import picked_from


def pick(e: Expr, whole: np.ndarray, data: Data) -> np.ndarray | None:
    """What e picks, from an array that stands for its named one. None, if an index is a formula or is out of range."""
    chain = []
    while e.args:
        chain.append(e)
        e = e.args[0]
    array: Any = whole
    for link in reversed(chain):
        if (array := _STEPS[link.op](link, array, data)) is None:
            break
    return array


def rows_picked(e: Expr, x: Named, count: int, values: Mapping[Any, Any]) -> list[int] | None:
    """Which rows e picks of x, if that had so many. None, unless it picks whole ones that are all there."""
    if e is x:
        return list(range(count))
    if e.args[0] is x and e.op == "take" and len(e.args) == 2 and e.args[1].op == "number":  # the commonest two
        rows = [e.args[1].attr]
    elif e.args[0] is x and e.op == "take" and len(e.args) == 2 and isinstance(e.args[1], Constant):
        rows = e.args[1]._value.ravel().tolist()
    else:
        width = math.prod(x.shape[1:])
        places = np.arange(count * width).reshape(count, *x.shape[1:])
        found = pick(e, places, Data({**values, x: places}))
        if found is None or found.size % width:
            return None
        rows = found.ravel()[::width] // width
        return rows.tolist() if (found.ravel() == places[rows].ravel()).all() else None
    return [int(row) % count for row in rows] if all(-count <= row < count and not row % 1 for row in rows) else None


def _view(e: Expr, array: np.ndarray, data: Data) -> np.ndarray | None:
    if e.attr == ((0, 0, 1),) and e.axes[0] is e.args[0].axes[0] and e.shape[1:] == (1,):  # a limit for each row
        return array[:, None]
    shape, key, stepping = [data.size(axis.size) for axis in e.axes], list[Any](), []
    for (k, start, step), n in zip(e.attr, array.shape):
        start = data.size(start)
        if (k is None or shape[k]) and not 0 <= max(start, start + step * (k is not None and shape[k] - 1)) < n:
            return None
        if k is None:
            key.append(start)
        else:
            stop = start + step * shape[k]
            key.append(slice(start, stop if stop >= 0 else None, step) if shape[k] else slice(0))
            stepping.append(k)
    if len(set(stepping)) < len(stepping) or any(n != 1 and k not in stepping for k, n in enumerate(shape)):
        return None
    return array[(*key, ...)].transpose(sorted(range(len(stepping)), key=stepping.__getitem__)).reshape(shape)


def _take(e: Expr, array: np.ndarray, data: Data) -> np.ndarray | None:
    key = []
    for table, n in zip(e.args[1:], array.shape):
        index: Any = table.attr if table.op == "number" else table._value if isinstance(table, Constant) else None
        if index is None and (source := picked_from(table)) is not None:
            index = pick(table, data.array(source), data)
        if index is None or not np.all((-n <= index) & (index < n) & (index % 1 == 0)):
            return None
        key.append(int(index) if isinstance(index, float) else np.asarray(index, np.intp))
    return array[(*key, ...)]


_STEPS: dict[str, Callable[[Expr, np.ndarray, Data], np.ndarray | None]] = {"view": _view, "take": _take}
