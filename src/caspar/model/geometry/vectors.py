"""Short vectors along the last axis. They are rebuilt entry by entry, so that this axis never becomes a loop."""

from __future__ import annotations

from typing import Any

from caspar.errors import ModelError
from caspar.model.axis import broadcast
from caspar.model.expr import Expr, Wrapper, asexpr
from caspar.model.shaping import spread, stack


def unpack(v: Expr) -> list[Expr]:
    return [v[..., k] for k in range(v.shape[-1])]


def pack(*entries: Any) -> Expr:
    """A vector of the given entries, which broadcast together."""
    parts = [asexpr(entry) for entry in entries]
    axes = broadcast(*[part.axes for part in parts])
    return stack([part if part.axes == axes else spread(part, axes) for part in parts], -1)


def unrolled(v: Expr) -> Expr:
    return pack(*unpack(v))


def vector(x: Any, size: int, what: str) -> Expr:
    """A user's vectors of `size` entries, or an error. A scalar will do for a vector of one."""
    if isinstance(x, Wrapper):
        raise ModelError(f"{what} must have shape (..., {size}); got an element of {type(x).__name__}")
    return sized(asexpr(x), size, what)


def sized(e: Expr, size: int, what: str) -> Expr:
    if size == 1 and not e.ndim:
        return e[None]
    if e.shape[-1:] != (size,):
        raise ModelError(f"{what} must have shape (..., {size}); got {e.shape}")
    return e


def scaled(factor: Expr, v: Expr) -> Expr:
    return factor[..., None] * v


def squared_norm(v: Expr) -> Expr:
    return (v * v).sum(-1)


def perpendicular(v: Expr) -> Expr:
    """A vector in the plane, turned by a right angle."""
    return pack(-v[..., 1], v[..., 0])
