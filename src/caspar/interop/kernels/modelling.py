"""Calls into the model layer: a kernel's values become expressions, and the result is lowered entry by entry."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from caspar.compiler.lower.inlining import Inlining
from caspar.compiler.lower.lowering import Lowering
from caspar.errors import CasparError
from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.values import SMALL, ArrayView, Unsupported, Vector, frozen, pick
from caspar.interop.kernels.vectors import each, entries_of, shape_of
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import BOOL, REAL, Node, cast, node_of
from caspar.model.axis import entries
from caspar.model.expr import Array, Expr, Wrapper
from caspar.model.symbols import Symbol


class _Held(Array):
    """Stands for numbers of the kernel. `read` gives the one at a position."""

    __slots__ = ("read",)

    def __init__(self, shape: tuple[int, ...], read: Callable[[Node], Any]) -> None:
        super().__init__("a value of the kernel", tuple(map(entries, shape)))
        self.read = read


class _WrittenOut(Lowering):
    def __init__(self) -> None:
        super().__init__(entrywise=True)
        self._written_out = True


def is_modelled(function: Any) -> bool:
    """Whether it is a function of Caspar's models, or one of NumPy or SciPy that may take expressions."""
    module = getattr(function, "__module__", None) or ""
    if module.startswith("numpy"):
        return not module.startswith("numpy.random")
    return isinstance(function, np.ufunc) or module.startswith(("caspar.model.", "caspar.interop.networks"))


def call(thread: Thread, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    given = [_expression(thread, x) for x in args]
    named: Mapping[str, Any] = {name: _expression(thread, x) for name, x in keywords.items()}
    try:
        return _value(thread, function(*given, **named))
    except (CasparError, TypeError, ValueError, AttributeError) as error:
        raise Unsupported(str(getattr(error, "message", error))) from None


def _expression(thread: Thread, x: Any) -> Any:
    if isinstance(x, ArrayView):
        return _Held(shape_of(thread, x), lambda k: x.flat(k).load())
    if isinstance(x, Node) and x.op == "const":
        return x.value
    if isinstance(x, Node | Vector):
        values = each(node_of, entries_of(thread, x))
        held: Any = _Held(values.shape, partial(pick, items=tuple(values.flat)))
        if getattr(x, "group", None):
            return x.group(held)  # type: ignore[union-attr]
        return held != 0 if all(node.type == BOOL for node in values.flat) else held
    return tuple(_expression(thread, item) for item in x) if isinstance(x, tuple) else x


def _value(thread: Thread, result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(_value(thread, item) for item in result)
    if isinstance(result, Wrapper):
        return Vector.of(_lowered(thread, result.data), type(result))
    if isinstance(result, Expr):
        return Vector.of(_lowered(thread, result))
    if isinstance(result, np.ndarray) and result.dtype == object:
        return Vector.of(each(partial(_value, thread), result))
    return frozen(result)


def _lowered(thread: Thread, e: Expr) -> np.ndarray:
    if e.size > SMALL:
        raise Unsupported(f"The result has shape {e.shape}, and a vector at most {SMALL} entries")
    lowering, inlining = _WrittenOut(), Inlining("a kernel")
    roots = inlining.of([lowering.entry(e, tuple(map(node_of, index))) for index in np.ndindex(e.shape)])
    if inlining.operands:
        raise Unsupported("A kernel cannot call root, odeint or expm")

    def load(x: Node) -> Node:
        if x.op != "read":
            return x
        if isinstance(array := x.value.array, Symbol) and thread.index is not None:
            raise Unsupported(f"The unknown {array.name!r} has no value in a kernel")
        value = array.read(x.args[0]) if isinstance(array, _Held) else thread.table(array)[x.args[0]]
        return cast(value, x.type) if x.type < REAL else value if value.type >= REAL else cast(value, REAL)

    # The kernel's own nodes come in last, as no rewrite may move their loads.
    roots = walk.transform(roots if thread.index is None else walk.expand(roots), load)
    (result := np.empty(e.size, object))[:] = [cast(x, BOOL) if e.boolean else x for x in roots]
    return result.reshape(e.shape)
