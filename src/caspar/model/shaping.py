"""Rearranging entries: transposing, reshaping, broadcasting and joining."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from caspar.errors import ModelError
from caspar.ir.scalar.integers import product
from caspar.model.axis import SHORT, UNIT, Axis, Size, as_size, broadcast, entries, flattened, joined, merge, shape_of
from caspar.model.complex.lifting import joining, linear
from caspar.model.expr import AxisLike, Expr, Formula, apply, asexpr, spelled


def positions(axis: AxisLike | Sequence[int], ndim: int) -> tuple[int, ...]:
    """Axis numbers counted from the front; all of them for None."""
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    given = range(ndim) if axis is None else list(axis) if isinstance(axis, Iterable) else [axis]
    if not all(hasattr(k, "__index__") and -ndim <= k < ndim for k in given) or len({k % ndim for k in given}) < len(
        given
    ):
        raise ModelError(f"axis={axis} does not suit an expression with {ndim} axes")
    return tuple(int(k) % ndim for k in given)


@linear
def transpose(e: Any, axes: Sequence[int] | None = None) -> Expr:
    """The axes reversed, or in the order given."""
    e = asexpr(e)
    order = positions(axes, e.ndim) if axes is not None else tuple(reversed(range(e.ndim)))
    if len(order) != e.ndim:
        raise ModelError(f"transpose needs all {e.ndim} axes; got {axes}")
    if order == tuple(range(e.ndim)):
        return e
    return Formula("view", [e], tuple((order.index(k), 0, 1) for k in range(e.ndim)), tuple(e.axes[k] for k in order))


@linear
def expand_dims(e: Any, axis: AxisLike) -> Expr:
    e = asexpr(e)
    ndim = e.ndim + (len(axis) if isinstance(axis, tuple) else 1)
    new = positions(axis, ndim)
    old = [k for k in range(ndim) if k not in new]
    axes = tuple(UNIT if k in new else e.axes[old.index(k)] for k in range(ndim))
    return Formula("view", [e], tuple((k, 0, 1) for k in old), axes)


def spread(e: Expr, axes: tuple[Axis, ...]) -> Expr:
    """Broadcast to the given axes."""
    axes = broadcast(axes, e.axes)
    return spelled(apply("add", e, Formula("view", [asexpr(0)], (), axes)), "broadcast_to", e, shape_of(axes))


@linear
def reshape(e: Any, shape: Any) -> Expr:
    e = asexpr(e)
    given = [-1 if n is None else n for n in (shape if isinstance(shape, Iterable) else [shape])]
    if not all(hasattr(n, "__index__") for n in given):
        raise ModelError(f"A shape must be whole numbers; got {shape}")
    sizes: list[Any] = [int(n) for n in given]
    count = as_size(product(axis.size for axis in e.axes))
    known = math.prod(n for n in sizes if n != -1)
    fits = sizes.count(-1) <= 1 and min(sizes, default=0) >= -1
    if fits and -1 in sizes and known:
        sizes[sizes.index(-1)] = count // known
    left = as_size(product(sizes) - count)  # where it depends on a row count, it is checked at run time
    if not fits or -1 in sizes or (isinstance(left, int) and left):
        raise ModelError(f"Cannot reshape {e.shape} to {shape}")
    return Formula("reshape", [e], None, _regrouped(e.axes, sizes))


def _regrouped(old: tuple[Axis, ...], sizes: list[Size]) -> tuple[Axis, ...]:
    """New axes that remember the old ones where they are made of them whole."""
    pending = [factor for axis in old for factor in axis.factors or [axis] if factor.size != 1]
    axes = []
    for k, size in enumerate(sizes):
        groups = (n for n in range(len(pending) + 1) if flattened(pending[:n]).size == size)
        taken = next(groups, None)
        if taken is None:
            pending = []
            axes.append(entries(size) if isinstance(size, int) and k else Axis(size))
        else:
            axes.append(flattened(pending[:taken]))
            pending = pending[taken:]
    return tuple(axes)


@joining
def concatenate(items: Iterable[Any], axis: int | None = 0) -> Expr:
    """Join expressions along an axis that they have."""
    parts = [asexpr(item) for item in items]
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    if not parts or any(part.ndim == 0 for part in parts):
        raise ModelError("concatenate needs at least one array, and no scalars: use stack, or [x] for a scalar x")
    (k,) = positions(axis, parts[0].ndim)
    axes: list[Any] = list(parts[0].axes)
    for part in parts[1:]:
        if part.ndim != len(axes) or any(
            i != k and None not in (a.length, b.length) and a.length != b.length
            for i, (a, b) in enumerate(zip(axes, part.axes))
        ):
            raise ModelError(f"Cannot join shapes {parts[0].shape} and {part.shape} along axis {axis}")
        axes = [a if i == k else merge(a, b) for i, (a, b) in enumerate(zip(axes, part.axes))]
    axes[k] = joined([UNIT if part.shape[k] == 1 else part.axes[k] for part in parts])
    return Formula("concatenate", parts, k, tuple(axes))


@joining
def stack(items: Iterable[Any], axis: int = 0) -> Expr:
    """Join expressions of one shape along a new axis."""
    parts = [asexpr(item) for item in items]
    if parts and axis in (0, -1) and not any(part.axes for part in parts):  # scalars need none of the checks
        units = [Formula("view", (part,), (), (UNIT,)) for part in parts]
        along = entries(len(parts)) if len(parts) <= SHORT else joined([UNIT] * len(parts))
        return spelled(Formula("concatenate", units, 0, (along,)), "stack", parts, axis=axis or None)
    lengths = zip(*{part.shape for part in parts})
    if len({part.ndim for part in parts}) != 1 or any(len(set(along) - {None}) > 1 for along in lengths):
        shapes = " and ".join(map(str, list(dict.fromkeys(part.shape for part in parts))[:2])) or "none"
        raise ModelError(f"stack needs items of one shape; got {shapes}. To join unequal ones, use concatenate")
    stacked = concatenate([expand_dims(part, axis) for part in parts], axis)
    return spelled(stacked, "stack", parts, axis=axis or None)


@linear
def diff(e: Any, n: int = 1, axis: int = -1) -> Expr:
    """Differences of neighbours along an axis, taken n times."""
    e = asexpr(e)
    if n < 0:
        raise ModelError(f"diff cannot be taken a negative number of times; got n={n}")
    before = (slice(None),) * positions(axis, e.ndim)[0]
    for _ in range(n):
        later, earlier = e[(*before, slice(1, None))], e[(*before, slice(None, -1))]
        e = later != earlier if e.boolean else later - earlier
    return e
