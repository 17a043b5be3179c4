"""The expressions of a kernel's source."""

from __future__ import annotations

import ast
import builtins
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from caspar.interop.kernels import modelling, tile_operations, tiles, vectors
from caspar.interop.kernels.arithmetic import binary
from caspar.interop.kernels.cells import Cell
from caspar.interop.kernels.intrinsics import items_of
from caspar.interop.kernels.printing import Formatted
from caspar.interop.kernels.randomness import Stream
from caspar.interop.kernels.sharing import shared, sharers_of
from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.tiles import Stored, Tile
from caspar.interop.kernels.values import (
    ArrayView,
    Listed,
    Record,
    Unsupported,
    Vector,
    describe,
    frozen,
    is_number,
    like,
    number,
    pick,
    whole,
)
from caspar.ir.program.language import when
from caspar.ir.scalar.integers import bounds, product
from caspar.ir.scalar.node import BOOL, Node, cast


class Builtin(partial[Any]):
    """A method of one of the kernel's values."""


class Expressions(ABC):
    def __init__(self, thread: Thread, function: Any) -> None:
        self.thread, self.function, self.fail = thread, function, thread.fail
        self.at_line(function.__code__.co_firstlineno)
        #: The variables that are surely set here.
        self.names: dict[str, Any] = {}

    @abstractmethod
    def inline(self, function: Any, args: list[Any], keywords: dict[str, Any], site: ast.AST) -> Any: ...

    def at_line(self, line: int) -> None:
        self.thread.place = self.function.__code__.co_filename, line

    def cell(self, *key: Any) -> Cell:
        return Cell(self.thread.guesses, (*self.thread.calls, *key), partial(Stored, self.thread))

    def carried(self, value: Any) -> Any:
        """As a cell takes it."""
        return tiles.kept(vectors.as_value(self.thread, value))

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
            raise Unsupported(f"{name!r} may be unset here. Give it a number or a vector before any `if` or loop")
        if name in function.__code__.co_freevars:
            return self._outside(lambda: function.__closure__[function.__code__.co_freevars.index(name)].cell_contents)
        if name not in function.__globals__ and not hasattr(builtins, name):
            raise Unsupported(f"{name!r} is not defined")
        return self._outside(lambda: function.__globals__.get(name, getattr(builtins, name, None)))

    def _attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.value(node.value), node.attr
        if isinstance(owner, Record) and name in owner.fields:
            return loaded(owner.fields[name])
        if isinstance(owner, ArrayView | Vector | Tile | Stream) or (isinstance(owner, Record) and not owner.cls):
            return self._of_array(owner, name)
        if isinstance(owner, Node) or not hasattr(source := owner.cls if isinstance(owner, Record) else owner, name):
            raise Unsupported(f"`{ast.unparse(node.value)}` has no attribute {name!r} in a kernel")
        found = self._outside(lambda: getattr(source, name))
        if isinstance(found, property):
            return self.inline(found.fget, [owner], {}, node)
        is_method = isinstance(owner, Record) and isinstance(inspect.getattr_static(source, name), FunctionType)
        return MethodType(found, owner) if is_method else found

    def _of_array(self, owner: Any, name: str) -> Any:
        thread = self.thread
        if name in ("shape", "ndim", "size") and not isinstance(owner, Stream) and not getattr(owner, "group", None):
            shape = self.shape_of(owner)
            return {"shape": shape, "ndim": len(shape), "size": product(shape)}[name]
        if isinstance(owner, Stream) and name in Stream.METHODS:
            return Builtin(getattr(owner, name))
        if isinstance(owner, Tile) and name in ("T", "sum"):
            return owner.transposed() if name == "T" else Builtin(tile_operations.total, thread, owner)
        if not isinstance(owner, ArrayView | Vector):
            raise Unsupported(f"In a kernel, {describe(owner)} has no {name!r}")
        if name in ("copy", "astype"):
            return Builtin(vectors.copied, thread, owner)
        if name == "T" and isinstance(owner, ArrayView):
            return owner.transposed()
        if name in vectors.REDUCTIONS:
            return Builtin(vectors.REDUCTIONS[name], thread, owner)
        if not callable(found := modelling.call(thread, getattr, owner, name)):
            return found
        return Builtin(modelling.call, thread, lambda x, *args, **named: getattr(x, name)(*args, **named), owner)

    def shape_of(self, x: Any) -> tuple[Any, ...]:
        if isinstance(x, Record):
            return self.shape_of(next(iter(x.fields.values())))[: x.ndim]
        return x.shape if isinstance(x, ArrayView | Tile) else vectors.entries_of(self.thread, x).shape

    def _joinedstr(self, node: ast.JoinedStr) -> Formatted:
        def part(x: ast.expr) -> tuple[Any, str]:
            if not isinstance(x, ast.FormattedValue):
                return self.value(x), ""
            spec = [self.value(piece) for piece in getattr(x.format_spec, "values", [])]
            return self.value(x.value), "".join(spec)

        return Formatted([*map(part, node.values)])

    def _slice(self, node: ast.Slice) -> slice:
        ends = (x and self.thread.length(self.value(x), "A slice's end") for x in (node.lower, node.upper, node.step))
        if (result := slice(*ends)).step == 0:
            raise Unsupported("A slice's step cannot be zero")
        return result

    def _tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(map(self.value, node.elts))

    def _list(self, node: ast.List) -> Listed:
        return Listed(map(self.value, node.elts))

    def _is_inside(self, index: Node, length: Node) -> bool:
        low, high = bounds(index)
        return self.thread.limits.get(index) is length or (length.op == "const" and 0 <= low <= high < length.value)

    def part(self, array: Any, key: Any) -> Any:
        """What can be assigned to: a view, or a struct of views."""
        key = _indices(key)
        if isinstance(array, Record) and not array.cls:
            if isinstance(key[0], str) and key[0] in array.fields:
                return array.fields[key[0]]
            if len(key) > array.ndim or not all(map(is_number, key)):
                raise Unsupported(
                    f"The index must be a whole number for each axis, or one of {', '.join(array.fields)}"
                )
            return array.each(lambda field: self.part(field, key), array.ndim - len(key))
        view = vectors.need_array(array)
        return view.at(vectors.viewed(self.thread, view, key), self.fail, self._is_inside)

    def _subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.value(node.value), self.value(node.slice)
        if not isinstance(key, Vector | Listed | ArrayView) or not isinstance(owner, Vector | ArrayView):
            return self._item(node, owner, key)
        indices = vectors.entries_of(self.thread, key)
        if any(number(index).type == BOOL for index in indices.flat):
            raise Unsupported("A kernel cannot index by a mask, as the result has no constant shape. Use numpy.where")
        rows = tuple(self._item(node, owner, index) for index in indices.flat)
        entries = vectors.entries_of(self.thread, rows)
        return Vector.of(entries.reshape(indices.shape + entries.shape[1:]))

    def _item(self, node: ast.Subscript, owner: Any, key: Any) -> Any:
        keys = _indices(key)
        if isinstance(owner, Tile):
            return owner.subscript(keys, self._is_inside)
        if not isinstance(owner, tuple):
            return loaded(self.part(owner, key))
        if getattr(owner, "group", None):
            return modelling.call(self.thread, operator.getitem, owner, key)
        if isinstance(key, slice):
            return shared(like(owner, owner[key]), owner.sharers if isinstance(owner, Vector) else ())
        if isinstance(owner, Vector) and not all(map(is_number, keys)):
            entries = vectors.entries_of(self.thread, owner)
            return shared(Vector.of(vectors.sliced(self.thread, entries, keys)), owner.sharers)
        for index in (whole(i, "An index") for i in keys):
            items = items_of(owner)
            if not items or (index.op == "const" and not -len(items) <= index.value < len(items)):
                raise Unsupported(f"The index is out of range for `{ast.unparse(node.value)}`")
            self.fail((index < -len(items)) | (index >= len(items)), IndexError, "An index is out of range for a tuple")
            owner = shared(pick(index % len(items), items), sharers_of(items[0]))
        return owner

    def entrywise(self, function: Callable[..., Any], *args: Any) -> Any:
        """A function of numbers, on numbers, vectors or tiles."""
        if any(getattr(x, "group", None) for x in args):
            raise Unsupported("An element of a group has no entrywise arithmetic. Compose with @, or take its `data`")
        if any(isinstance(x, Tile) for x in args):
            return tiles.entrywise(self.thread, function, *args)
        if any(isinstance(x, Vector | ArrayView) for x in args):
            return vectors.entrywise(self.thread, function, *args)
        return function(*args)

    def operate(self, op: type, left: Any, right: Any) -> Any:
        in_tile = isinstance(left, Tile) or isinstance(right, Tile)
        if op is ast.MatMult and in_tile:
            return tile_operations.product(self.thread, *(tiles.as_tile(self.thread, x) for x in (left, right)))
        if op is ast.MatMult:
            return modelling.call(self.thread, operator.matmul, left, right)
        in_array = in_tile or any(isinstance(x, Vector | ArrayView) for x in (left, right))
        function = partial(binary, op, fail=partial(self.fail, in_tile=in_tile), in_array=in_array)
        return function(left, right) if op in (ast.Is, ast.IsNot) else self.entrywise(function, left, right)

    def _binop(self, node: ast.BinOp) -> Any:
        return self.operate(type(node.op), self.value(node.left), self.value(node.right))

    def _unaryop(self, node: ast.UnaryOp) -> Any:
        x = self.value(node.operand)
        if isinstance(node.op, ast.Not):
            return ~truth if isinstance(truth := _truth(x), Node) else not truth
        if isinstance(node.op, ast.Invert):  # of conditions in an array, NumPy's
            return self.entrywise(
                lambda a: ~a if a is not x and number(a).type == BOOL else -1 - whole(a, "The operand of ~"), x
            )
        return (
            x
            if isinstance(node.op, ast.UAdd)
            else self.entrywise(lambda a: -(a if isinstance(a, int | float) else number(a)), x)
        )

    def _either(self, key: Any, truth: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """Only the side that is taken is worked out, so a test can guard an index."""
        if not isinstance(truth, Node):
            return yes() if truth else no()
        result = self.cell(key)
        for condition, side in ((truth, yes), (~truth, no)):
            with when(condition):
                result.set(x if isinstance(x := self.carried(side()), tuple | Tile) else number(x))
        return result.get()

    def _ifexp(self, node: ast.IfExp) -> Any:
        return self._either(node, self.truth(node.test), lambda: self.value(node.body), lambda: self.value(node.orelse))

    def _boolop(self, node: ast.BoolOp, k: int = 0) -> Any:
        first = self.value(node.values[k])
        if k + 1 == len(node.values):
            return first
        if isinstance(first, Node) and first.type == BOOL and isinstance(_truth(first), Node):
            # From a constant, so that the whole is one if the rest is: a model's loop then sees its counter.
            (result := self.cell((node, k))).set(is_or := isinstance(node.op, ast.Or))
            with when(~first if is_or else first):
                result.set(number(self._boolop(node, k + 1)))
            return result.get()
        sides = (lambda: self._boolop(node, k + 1), lambda: first)
        return self._either((node, k), _truth(first), *(sides if isinstance(node.op, ast.And) else sides[::-1]))

    def _compare(self, node: ast.Compare, k: int = 0, left: Any = None) -> Any:
        left, right = left if k else self.value(node.left), self.value(node.comparators[k])
        holds = self.operate(type(node.ops[k]), left, right)
        if k + 1 == len(node.ops):
            return holds
        return self._either((node, k), _truth(holds), lambda: self._compare(node, k + 1, right), lambda: False)


def loaded(part: Any) -> Any:
    return part.load() if isinstance(part, ArrayView) else part


def _indices(key: Any) -> tuple[Any, ...]:
    keys = key if type(key) is tuple else (key,)
    if any(isinstance(x, tuple | ArrayView) for x in keys):
        raise Unsupported("A list or an array of indices can only be read by, and as the only index. Use a loop")
    return keys


def _truth(x: Any) -> Any:
    if isinstance(x, ArrayView | Vector | Tile):
        raise Unsupported(f"A single condition is needed here, and {describe(x)} is neither true nor false")
    if not is_number(x):
        return bool(x)
    return bool(node.value) if (node := cast(number(x), BOOL)).op == "const" else node
