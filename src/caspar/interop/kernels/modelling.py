"""Calls into the model layer: a kernel's values become expressions, and the result is lowered entry by entry."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from warnings import catch_warnings

import numpy as np

from caspar.compiler.lower.inlining import Inlining
from caspar.compiler.lower.lowering import Lowering
from caspar.errors import CasparError
from caspar.interop.kernels.sharing import shared, sharers_of
from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.values import SMALL, ArrayView, Unsupported, Vector, frozen, pick
from caspar.interop.kernels.vectors import each, entries_of, is_small, shape_of
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import BOOL, DTYPES, INT, REAL, Node, cast, const, maximum, node_of
from caspar.model.axis import entries
from caspar.model.expr import Array, Expr, Wrapper
from caspar.model.symbols import Symbol

_OUR_MODULES = "caspar.model.", "caspar.interop.networks"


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
    return isinstance(function, np.ufunc) or module.startswith(_OUR_MODULES)


def call(thread: Thread, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    given = [_expression(thread, x) for x in args]
    named: Mapping[str, Any] = {name: _expression(thread, x) for name, x in keywords.items()}
    try:
        result, module = function(*given, **named), getattr(function, "__module__", None) or ""
        is_ours = module.startswith(_OUR_MODULES) or any(map(_is_ours, args))
        first, numpys = (None, None) if is_ours else _in_numpy(thread, function, args, keywords)
        value = _value(thread, result, isinstance(numpys, np.ndarray | np.generic) and numpys.dtype.kind in "iub")
        if isinstance(numpys, np.ndarray) and isinstance(first, np.ndarray) and np.may_share_memory(first, numpys):
            return shared(value, sharers_of(args[0]))
        return value
    except (CasparError, TypeError, ValueError, AttributeError) as error:
        raise Unsupported(str(getattr(error, "message", error))) from None


def _is_ours(x: Any) -> bool:
    return bool(getattr(x, "group", None)) or isinstance(x, Expr | Wrapper)


def _in_numpy(thread: Thread, function: Callable[..., Any], args: Any, keywords: Any) -> tuple[Any, Any]:
    """The first argument and the result, with arrays of ones for the kernel's values. They tell NumPy's meaning."""

    def ones(x: Any) -> Any:
        if isinstance(x, ArrayView):
            shape, dtype = [min(n, SMALL + 1) for n in shape_of(thread, x)], float if x.half else x.buffer.dtype
            return np.ones(shape, dtype) if is_small(x) else np.broadcast_to(np.ones((), dtype), shape)
        if isinstance(x, Vector) or (isinstance(x, Node) and x.op != "const"):
            entries = entries_of(thread, x)
            return np.ones(entries.shape, DTYPES[max((node_of(y).type for y in entries.flat), default=REAL)])
        return x.value if isinstance(x, Node) else tuple(map(ones, x)) if isinstance(x, tuple) else x

    given = ones(tuple(args))
    with suppress(CasparError, TypeError, ValueError, AttributeError, IndexError), catch_warnings(action="ignore"):
        return given[0], function(*given, **{name: ones(x) for name, x in keywords.items()})
    return None, None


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


def _value(thread: Thread, result: Any, in_integers: bool = False) -> Any:
    if isinstance(result, tuple):
        return tuple(_value(thread, item) for item in result)
    if isinstance(result, Wrapper):
        return Vector.of(_lowered(thread, result.data), type(result))
    if isinstance(result, Expr):
        return Vector.of(_lowered(thread, result, in_integers))
    if isinstance(result, np.ndarray) and result.dtype == object:
        return Vector.of(each(partial(_value, thread), result))
    return frozen(result)


def _lowered(thread: Thread, e: Expr, in_integers: bool = False) -> np.ndarray:
    if e.size > SMALL:
        raise Unsupported(f"The result has shape {e.shape}, and a vector at most {SMALL} entries")
    lowering, inlining = _WrittenOut(), Inlining("a kernel")
    roots = inlining.of([lowering.entry(e, tuple(map(node_of, index))) for index in np.ndindex(e.shape)])
    if inlining.operands:
        raise Unsupported("A kernel cannot call root, odeint or expm")

    def load(x: Node) -> Node:
        if x.op != "read":
            return _as_integer(x) if in_integers else x
        if isinstance(array := x.value.array, Symbol) and thread.index is not None:
            raise Unsupported(f"The unknown {array.name!r} has no value in a kernel")
        value = array.read(x.args[0]) if isinstance(array, _Held) else thread.table(array)[x.args[0]]
        if in_integers and value.type == INT:
            return value
        return cast(value, x.type) if x.type < REAL else value if value.type >= REAL else cast(value, REAL)

    # The kernel's own nodes come in last, as no rewrite may move their loads.
    roots = walk.transform(roots if thread.index is None else walk.expand(roots), load)
    if in_integers and any(x.type > INT for x in roots):
        raise Unsupported("On integers, this call would lose digits in a kernel. Use operators, or give it floats")
    (result := np.empty(e.size, object))[:] = [cast(x, BOOL) if e.boolean else x for x in roots]
    return result.reshape(e.shape)


def _as_integer(x: Node) -> Node:
    """A model has only floats, which would drop an integer's digits past 53 bits."""
    if x.op == "const" and x.type > INT and x.value.is_integer() and abs(x.value) < 2**53:
        return const(int(x.value))
    if x.op in ("cast", "square", "abs") and x.type > INT:
        (y,) = x.args[0].args if x.args[0].op == "cast" else x.args
        return x if y.type > INT else y * y if x.op == "square" else maximum(y, -y) if x.op == "abs" else cast(y, INT)
    return x
