"""The expressions of a kernel's source."""

from __future__ import annotations

import ast
import builtins
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from caspar.arrays import as_numpy
from caspar.interop.kernels.arithmetic import binary
from caspar.interop.kernels.intrinsics import atomic_add, intrinsics, items_of, tid
from caspar.interop.kernels.values import ArrayView, Cell, Kind, Unsupported, describe, is_number, number, whole
from caspar.ir.program.language import Local, when
from caspar.ir.scalar.integers import bounds, product
from caspar.ir.scalar.node import BOOL, INT, Node, cast, is_number as is_constant, select

#: An array of a module with up to so many entries can serve as a constant.
SMALL_TABLE = 256


@dataclass
class Thread:
    """What all the functions of one translation share."""

    index: Any
    #: The number of the thread's first error, from one on.
    fault: Local
    #: The guessed kind of each `Cell`.
    kinds: dict[Any, Kind]
    loops: bool = False
    errors: list[tuple[type[Exception], str, str, int]] = field(default_factory=list)
    #: How to read each constant from outside again, and what it was.
    constants: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)
    #: For the index of each open loop, what it stays below.
    limits: dict[Node, Node] = field(default_factory=dict)
    calls: list[Any] = field(default_factory=list)


@dataclass
class Record:
    """A dataclass that was passed in."""

    cls: type
    fields: dict[str, Any]


def frozen(value: Any) -> Any:
    """A constant as the kernel sees it."""
    if isinstance(value, np.ndarray | np.generic) and value.size <= SMALL_TABLE:
        value = as_numpy(value, "A kernel's constant").tolist()
    return tuple(map(frozen, value)) if type(value) in (list, tuple) else value


class Expressions(ABC):
    def __init__(self, thread: Thread, function: Any) -> None:
        self.thread, self.function, self.line = thread, function, function.__code__.co_firstlineno
        #: The variables that are surely set here.
        self.names: dict[str, Any] = {}

    @abstractmethod
    def inline(self, function: Any, args: list[Any], keywords: dict[str, Any], site: ast.AST) -> Any: ...

    def cell(self, *key: Any) -> Cell:
        return Cell(self.thread.kinds, (*self.thread.calls, *key))

    def fail(self, condition: Node, kind: type[Exception], text: str) -> None:
        if not is_constant(condition, 0):
            errors, fault = self.thread.errors, self.thread.fault
            errors.append((kind, text, self.function.__code__.co_filename, self.line))
            fault.set(select(condition & (before := fault.node()).eq(0), len(errors), before))

    def value(self, node: ast.expr) -> Any:
        if (method := getattr(self, f"_{type(node).__name__.lower()}", None)) is None:
            raise Unsupported(f"`{ast.unparse(node)}` is not supported in a kernel")
        return method(node)

    def truth(self, node: ast.expr) -> Any:
        """A node, or a bool if it is known."""
        return _truth(self.value(node))

    def _outside(self, read: Callable[[], Any]) -> Any:
        self.thread.constants.append((read, value := frozen(read())))
        return value

    def _constant(self, node: ast.Constant) -> Any:
        return node.value

    def _name(self, node: ast.Name) -> Any:
        name, function = node.id, self.function
        if name in self.names:
            return self.names[name]
        if name in function.__code__.co_varnames:
            raise Unsupported(f"{name!r} may be unset here. Give it a number on every path, before any `if` or loop")
        if name in function.__code__.co_freevars:
            return self._outside(lambda: function.__closure__[function.__code__.co_freevars.index(name)].cell_contents)
        if name not in function.__globals__ and not hasattr(builtins, name):
            raise Unsupported(f"{name!r} is not defined")
        return self._outside(lambda: function.__globals__.get(name, getattr(builtins, name, None)))

    def _attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.value(node.value), node.attr
        if isinstance(owner, ArrayView):
            if name not in (known := {"shape": owner.shape, "ndim": len(owner.shape), "size": product(owner.shape)}):
                raise Unsupported(f"In a kernel, an array has shape, ndim and size, but not {name}")
            return known[name]
        if isinstance(owner, Record) and name in owner.fields:
            return owner.fields[name]
        if isinstance(owner, Node) or not hasattr(source := owner.cls if isinstance(owner, Record) else owner, name):
            raise Unsupported(f"`{ast.unparse(node.value)}` has no attribute {name!r} in a kernel")
        found = self._outside(lambda: getattr(source, name))
        if isinstance(found, property):
            return self.inline(found.fget, [owner], {}, node)
        is_method = isinstance(owner, Record) and isinstance(inspect.getattr_static(source, name), FunctionType)
        return MethodType(found, owner) if is_method else found

    def _tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return tuple(map(self.value, node.elts))

    _list = _tuple

    def entry(self, array: Any, key: Any) -> ArrayView:
        def known(index: Node, length: Node) -> bool:
            low, high = bounds(index)
            return self.thread.limits.get(index) is length or (length.op == "const" and 0 <= low <= high < length.value)

        if not isinstance(array, ArrayView):
            raise Unsupported(f"Only an array that is an argument can be indexed so, not {describe(array)}")
        return array.at(key if isinstance(key, tuple) else (key,), self.fail, known)

    def _subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.value(node.value), self.value(node.slice)
        if not isinstance(owner, tuple):
            return self.entry(owner, key).load()
        for index in (whole(i, "An index") for i in (key if isinstance(key, tuple) else (key,))):
            items = items_of(owner)
            if not items or (index.op == "const" and not -len(items) <= index.value < len(items)):
                raise Unsupported(f"The index is out of range for `{ast.unparse(node.value)}`")
            self.fail((index < -len(items)) | (index >= len(items)), IndexError, "An index is out of range for a tuple")
            owner = items[index.value] if index.op == "const" else pick(index % len(items), items)
        return owner

    def _binop(self, node: ast.BinOp) -> Any:
        return binary(type(node.op), self.value(node.left), self.value(node.right), self.fail)

    def _unaryop(self, node: ast.UnaryOp) -> Any:
        x = self.value(node.operand)
        if isinstance(node.op, ast.Not):
            return ~truth if isinstance(truth := _truth(x), Node) else not truth
        if isinstance(node.op, ast.Invert):
            return -1 - whole(x, "The operand of ~")
        return x if isinstance(node.op, ast.UAdd) else -x if isinstance(x, int | float) else -number(x)

    def _either(self, key: Any, truth: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """Only the side that is taken is worked out, so a test can guard an index."""
        if not isinstance(truth, Node):
            return yes() if truth else no()
        result = self.cell(key)
        for condition, side in ((truth, yes), (~truth, no)):
            with when(condition):
                result.set(x if isinstance(x := side(), tuple) else number(x))
        return result.get()

    def _ifexp(self, node: ast.IfExp) -> Any:
        return self._either(node, self.truth(node.test), lambda: self.value(node.body), lambda: self.value(node.orelse))

    def _boolop(self, node: ast.BoolOp, k: int = 0) -> Any:
        first = self.value(node.values[k])
        if k + 1 == len(node.values):
            return first
        sides = (lambda: self._boolop(node, k + 1), lambda: first)
        return self._either((node, k), _truth(first), *(sides if isinstance(node.op, ast.And) else sides[::-1]))

    def _compare(self, node: ast.Compare, k: int = 0, left: Any = None) -> Any:
        left, right = left if k else self.value(node.left), self.value(node.comparators[k])
        holds = binary(type(node.ops[k]), left, right, self.fail)
        if k + 1 == len(node.ops):
            return holds
        return self._either((node, k), _truth(holds), lambda: self._compare(node, k + 1, right), lambda: False)

    def _call(self, node: ast.Call) -> Any:
        function, args = self.value(node.func), [self.value(arg) for arg in node.args]
        keywords = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        if isinstance(method := function, MethodType):
            function, args = method.__func__, [method.__self__, *args]
        own: dict[Any, Any] = {
            tid: lambda: self.thread.index,
            atomic_add: self._atomic_add,
            pow: lambda a, b: binary(ast.Pow, a, b, self.fail),
            divmod: lambda a, b: tuple(binary(op, a, b, self.fail) for op in (ast.FloorDiv, ast.Mod)),
        }
        if callable(function) and (known := own.get(function) or intrinsics().get(function)):
            try:
                return known(*args, **keywords)
            except TypeError:
                raise Unsupported(f"`{ast.unparse(node)}` has other arguments than a kernel supports") from None
        if hasattr(function, "on_nodes"):  # a CustomKernel
            return function.on_nodes(*map(number, args))
        function = getattr(function, "__wrapped__", function)
        if not isinstance(function, FunctionType) or function.__module__.partition(".")[0] in ("numpy", "caspar"):
            raise Unsupported(f"`{ast.unparse(node.func)}` cannot be called in a kernel")
        return self.inline(function, args, keywords, node)

    def _atomic_add(self, array: Any, *rest: Any) -> Node:
        *index, value = rest
        entry = self.entry(array, index[0] if len(index) == 1 else tuple(index))
        if entry.shape or np.dtype(entry.buffer.dtype).itemsize < 4:
            raise Unsupported("atomic_add needs one entry of an array of 32 or 64 bits, and then a value")
        if entry.buffer.type == INT:
            value = whole(value, "What is added to an array of integers")
        return entry.buffer.atomic_add(select(entry.valid, entry.offset, 0), select(entry.valid, number(value), 0))


def _truth(x: Any) -> Any:
    if isinstance(x, ArrayView):
        raise Unsupported(f"The array {x.name!r} is neither true nor false")
    if not is_number(x):
        return bool(x)
    return bool(node.value) if (node := cast(number(x), BOOL)).op == "const" else node


def pick(index: Node, items: tuple[Any, ...]) -> Any:
    if isinstance(items[0], tuple):
        return tuple(pick(index, column) for column in zip(*items))
    chosen = number(items[-1])
    for k, item in enumerate(items[:-1]):
        chosen = select(index.eq(k), number(item), chosen)
    return chosen
