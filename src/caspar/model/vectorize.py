"""`vmap`: a function of one row, traced once, for all rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from caspar.errors import ModelError
from caspar.model.axis import Axis, AxisKind, Size
from caspar.model.complex import pairs
from caspar.model.expr import Expr, Formula, Wrapper


def vmap(f: Callable[..., Any], in_axes: int | Sequence[int | None] | None = 0) -> Callable[..., Any]:
    """Map `f` over the leading axis of its arguments. None in `in_axes` shares an argument among all rows."""

    @wraps(f)
    def mapped(*args: Any, **shared: Any) -> Any:
        axes = list(in_axes) if isinstance(in_axes, Sequence) else [in_axes] * len(args)
        if len(axes) != len(args):
            raise ModelError(f"in_axes has {len(axes)} entries, but the function was given {len(args)} arguments")
        rows = {k: _leading(args[k], axis, k) for k, axis in enumerate(axes) if axis is not None}
        lengths = {e.shape[0] for e in rows.values()} - {None}
        if not rows or len(lengths) > 1:
            found = ", ".join(f"argument {k} has {e.shape[0]}" for k, e in rows.items()) or "none is mapped"
            raise ModelError(f"vmap needs arguments with one common number of rows, but {found}")
        size = lengths.pop() if lengths else next(iter(rows.values())).axes[0].size
        row, inputs = row_number(size), list(args)
        for k, e in rows.items():
            inputs[k] = _like(args[k], e, partial(in_row, row))
        return over_rows(row, f(*inputs, **shared))

    return mapped


def row_number(size: Size) -> Expr:
    return Formula("row", (), Axis(size, AxisKind.ROWS), ())


def in_row(row: Expr, array: Expr) -> Expr:
    return Formula("take", (array, row), (None,), array.axes[1:])


def in_all_rows(e: Expr) -> Expr:
    """A part of a mapped function, with a leading axis for each `vmap` on which it depends."""
    for row in reversed(e.free):
        e = over_rows(row, e)
    return e


def in_rows_of(e: Expr, array: Expr) -> Expr:
    """The part of an array like `in_all_rows(e)` that corresponds to e."""
    for row in e.free:
        array = in_row(row, array)
    return array


def _leading(arg: Any, axis: int, k: int) -> Any:
    e = pairs.asexpr(arg)
    rank = e.ndim - (isinstance(arg, Wrapper) and e is not arg)
    if not -rank <= axis < rank:
        raise ModelError(f"Argument {k} of vmap has no axis {axis} to map over. To share it, put None in in_axes")
    axis %= rank
    return e.transpose([axis, *(i for i in range(e.ndim) if i != axis)]) if axis else e


def _like(original: Any, e: Any, move: Callable[[Expr], Expr]) -> Any:
    """The original's expression e, moved into or out of a row, as the same kind of thing."""
    if isinstance(e, pairs.Complex):
        return e.each(move)
    return original.like(move(e)) if isinstance(original, Wrapper) else move(e)


def over_rows(row: Expr, output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(over_rows(row, part) for part in output)
    if output is None:
        raise ModelError("The function given to vmap returned None")
    return _like(output, pairs.asexpr(output), lambda body: Formula("map", (body,), row, (row.attr, *body.axes)))
