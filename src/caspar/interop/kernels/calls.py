"""The calls in a kernel's source."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable
from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from caspar.interop.kernels import intrinsics, modelling, tile_operations, tiles, vectors
from caspar.interop.kernels.expressions import Builtin, Expressions
from caspar.interop.kernels.randomness import Stream, random_stream
from caspar.interop.kernels.values import ArrayView, Record, Unsupported, Vector, number, whole
from caspar.ir.program.language import Local, when
from caspar.ir.scalar.node import INT, Node

_LIKE = np.zeros_like, np.ones_like, np.empty_like


class Calls(Expressions):
    @cached_property
    def _own(self) -> dict[Any, Callable[..., Any]]:
        thread = self.thread

        def index() -> Any:
            thread.refuse_in_model("tid()")
            return thread.index

        def write(*args: Any, **named: Any) -> None:
            thread.refuse_in_model("print")
            thread.log.add(thread, *args, **named)

        def filled(value: int, shape: Any, dtype: Any = float) -> Any:
            return vectors.full(thread, shape, value, dtype)

        return {
            **intrinsics.OF_ITEMS,
            intrinsics.tid: index,
            intrinsics.atomic_add: partial(self._atomic, "add"),
            intrinsics.atomic_min: partial(self._atomic, "minimum"),
            intrinsics.atomic_max: partial(self._atomic, "maximum"),
            intrinsics.tile_load: partial(tile_operations.load, thread),
            intrinsics.tile_store: partial(tile_operations.store, thread),
            intrinsics.tile_sum: partial(tile_operations.total, thread),
            intrinsics.tile_matmul: partial(tile_operations.product, thread),
            random_stream: partial(Stream, thread),
            builtins.print: write,
            len: lambda x: self.shape_of(x)[0] if isinstance(x, tiles.Tile | Record) else intrinsics.OF_ITEMS[len](x),
            pow: partial(self.operate, ast.Pow),
            divmod: lambda a, b: tuple(self.operate(op, a, b) for op in (ast.FloorDiv, ast.Mod)),
            **{np.zeros: partial(filled, 0), np.empty: partial(filled, 0), np.ones: partial(filled, 1)},
            **{np.full: partial(vectors.full, thread), np.array: partial(vectors.copied, thread)},
            **{x: partial(vectors.filled_like, x is np.ones_like, thread) for x in _LIKE},
            **{getattr(np, name): partial(function, thread) for name, function in vectors.REDUCTIONS.items()},
            np.eye: lambda n: vectors.copied(thread, Vector.of(np.eye(thread.length(n, "The size of `eye`")))),
        }

    def _call(self, node: ast.Call) -> Any:
        function, args = self.value(node.func), [self.value(arg) for arg in node.args]
        keywords = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        if isinstance(method := function, MethodType):
            function, args = method.__func__, [method.__self__, *args]
        if known := self._known(function) if callable(function) else None:
            try:
                return known(*args, **keywords)
            except TypeError:
                raise Unsupported(f"`{ast.unparse(node)}` has other arguments than a kernel supports") from None
        if callable(function) and modelling.is_modelled(function):
            if any(isinstance(x, tiles.Tile) for x in args):
                return self.entrywise(
                    partial(modelling.call, self.thread, _of_numbers(function, node), **keywords), *args
                )
            return modelling.call(self.thread, function, *args, **keywords)
        function = getattr(function, "__wrapped__", function)
        if not isinstance(function, FunctionType) or function.__module__.partition(".")[0] in ("numpy", "caspar"):
            raise Unsupported(f"`{ast.unparse(node.func)}` cannot be called in a kernel")
        return self.inline(function, [*map(tiles.kept, args)], keywords, node)

    def _known(self, function: Any) -> Callable[..., Any] | None:
        if isinstance(function, Builtin):
            return function
        if hasattr(function, "on_nodes"):  # a CustomKernel
            return partial(self.entrywise, lambda *args: function.on_nodes(*map(number, args)))
        if of_numbers := intrinsics.entrywise().get(function):
            return partial(self.entrywise, of_numbers)
        return self._own.get(function)

    def _atomic(self, op: str, array: Any, *rest: Any) -> Any:
        """On a row, entry by entry."""
        thread, (*index, value) = self.thread, rest
        thread.refuse_in_model("An atomic operation")
        view = self.part(array, index[0] if len(index) == 1 else tuple(index))
        if not isinstance(view, ArrayView) or np.dtype(view.buffer.dtype).itemsize < 4 or view.buffer.scope:
            raise Unsupported(
                "An atomic operation needs an entry or a row of an argument of 32 or 64 bits, and a value"
            )

        def update(entry: ArrayView, x: Any) -> Node:
            x = whole(x, "The value for an array of integers") if entry.buffer.type == INT else number(x)
            before = Local(entry.buffer.type)
            with thread.once(), when(entry.valid):
                before.set(entry.buffer.atomic(op, entry.offset, x))
            return thread.from_first(before.node())

        places = vectors.places_of(thread, view)
        return Vector.of(vectors.each(update, places, vectors.fitted(vectors.entries_of(thread, value), places.shape)))


def _of_numbers(function: Any, node: ast.Call) -> Any:
    if not isinstance(function, np.ufunc) or function.signature:
        raise Unsupported(f"`{ast.unparse(node.func)}` does not take tiles")
    return function
