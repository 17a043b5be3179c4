"""The one node type. Equal expressions are the same object, so common subexpressions are shared by construction."""

from __future__ import annotations

import gc
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeAlias
from weakref import ref

import numpy as np


class Type(IntEnum):
    """Mixed operands take the greater type. REAL is a float64 that gives way to float32, as Python's floats do."""

    BOOL = 0
    INT = 1
    REAL = 2
    F32 = 3
    F64 = 4


BOOL, INT, REAL, F32, F64 = Type
DTYPES: dict[Type, Any] = {BOOL: np.bool_, INT: np.int64, REAL: np.float64, F32: np.float32, F64: np.float64}


class Arithmetic:
    """Operators for whatever stands for a node. `==` stays identity, so that nodes can be keys: use `eq`."""

    __slots__ = ()

    def node(self) -> Node:
        raise NotImplementedError

    def __add__(self, other: Scalar) -> Node:
        return make("add", self, other)

    def __radd__(self, other: Scalar) -> Node:
        return make("add", other, self)

    def __sub__(self, other: Scalar) -> Node:
        return make("sub", self, other)

    def __rsub__(self, other: Scalar) -> Node:
        return make("sub", other, self)

    def __mul__(self, other: Scalar) -> Node:
        return make("mul", self, other)

    def __rmul__(self, other: Scalar) -> Node:
        return make("mul", other, self)

    def __truediv__(self, other: Scalar) -> Node:
        return make("div", self, other)

    def __rtruediv__(self, other: Scalar) -> Node:
        return make("div", other, self)

    def __floordiv__(self, other: Scalar) -> Node:
        return make("floordiv", self, other)

    def __mod__(self, other: Scalar) -> Node:
        return make("mod", self, other)

    def __pow__(self, other: Scalar) -> Node:
        return make("pow", self, other)

    def __neg__(self) -> Node:
        return make("neg", self)

    def __abs__(self) -> Node:
        return make("abs", self)

    def __lt__(self, other: Scalar) -> Node:
        return make("lt", self, other)

    def __le__(self, other: Scalar) -> Node:
        return make("le", self, other)

    def __gt__(self, other: Scalar) -> Node:
        return make("lt", other, self)

    def __ge__(self, other: Scalar) -> Node:
        return make("le", other, self)

    def __and__(self, other: Scalar) -> Node:
        return make("and", self, other)

    def __or__(self, other: Scalar) -> Node:
        return make("or", self, other)

    def __invert__(self) -> Node:
        return make("not", self)

    def eq(self, other: Scalar) -> Node:
        return make("eq", self, other)

    def __bool__(self) -> bool:
        raise TypeError("A node has no truth value while a program is being staged")


Scalar: TypeAlias = Arithmetic | float


class Node(Arithmetic):
    """An operation on other nodes. `value` is a constant's number, or whatever identifies a leaf or a load."""

    __slots__ = ("__weakref__", "args", "linear", "op", "serial", "type", "value")

    def __init__(self, op: str, args: tuple[Node, ...], type: Type, value: Any) -> None:
        self.op, self.args, self.type, self.value = op, args, type, value
        self.serial = next(_serials)
        self.linear: tuple[dict[Node, int], int] | None = None  # an integer sum's terms; see `integers`

    def node(self) -> Node:
        return self

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A node from another process needs a serial number of this one's, or interning would confuse it."""
        self.__init__(*(state[1][name] for name in ("op", "args", "type", "value")))  # type: ignore[misc]
        self.linear = state[1]["linear"]

    def __repr__(self) -> str:
        return repr(self.value) if self.op == "const" else f"<{self.op} {self.serial}>"


@dataclass(frozen=True)
class Op:
    """All that is known about one operation. It has either a NumPy value and a C spelling, or an expansion."""

    numpy: Callable[..., Any] | None = None
    c: str | None = None
    #: The tangent of the result, from (result, *arguments, *their tangents). None: piecewise constant.
    tangent: Callable[..., Node] | None = None
    #: The same value in simpler operations; applied once no more derivatives will be taken.
    expand: Callable[..., Node] | None = None
    #: The least type of the operands, the type of the result if it differs, and whether operands may swap.
    least: Type = REAL
    result: Type | None = None
    commutes: bool = False
    #: C that must stand before its spelling.
    source: str = ""
    #: In place of that: its arguments and its value in simple operations, which back ends write as a function.
    body: Callable[[], tuple[list[Node], Node]] | None = None
    #: Its interval rule, if `intervals.RULES` has none, and the limits of its last argument as in `intervals.DOMAINS`.
    interval: Callable[..., tuple[Any, ...]] | None = None
    domain: tuple[float, float, bool] | None = None
    #: Whether it is defined below its domain too, but for poles at the whole numbers.
    poles: bool = False
    #: How it levels off: the d, from its arguments, for which its slope decays as exp(-d); and whether as a power does.
    depth: Callable[..., Node] | None = None
    recedes: bool = False

    def value(self, *args: Any) -> Any:
        assert self.numpy, "A composite operation must be expanded before it is evaluated"
        return self.numpy(*args)


class Operations(dict[str, Op]):
    """Few models use the special functions, so each is entered when it is first asked for."""

    def __missing__(self, name: str) -> Op:
        return self.setdefault(name, import_module("caspar.ir.scalar.special").operation(name))

    def find(self, name: str) -> Op | None:
        try:
            return self[name]
        except KeyError:
            return None


Rule: TypeAlias = Callable[..., Node | None]
OPS = Operations()
RULES: dict[str, list[Rule]] = defaultdict(list)
INTEGER_RULES: dict[str, Rule] = {}

_serials, _serial_of = itertools.count(), attrgetter("serial")
#: Entries of dead nodes are swept out whenever the table has doubled, which costs far less than a callback for each.
_interned: dict[tuple[Any, ...], ref[Node]] = {}
_sweep_at = 0
_interning = threading.RLock()


@contextmanager
def building() -> Iterator[None]:
    """Pause the cycle collector. It would go over a growing graph again and again, and find nothing to free."""
    if enabled := gc.isenabled():  # or else another thread has paused it, and may be about to resume it
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _sweep() -> None:
    global _sweep_at
    for key in [key for key, reference in _interned.items() if reference() is None]:
        del _interned[key]
    _sweep_at = 2 * len(_interned) + 10_000


def intern(op: str, args: tuple[Node, ...], type: Type, value: Any = None) -> Node:
    """The node with these parts, as it is. Keys hold serial numbers, so that the table keeps no node alive."""
    key = (op, type, repr(value) if op == "const" else id(value), *map(_serial_of, args))
    if (known := _interned.get(key)) and (node := known()) is not None:
        return node
    with _interning:
        if (known := _interned.get(key)) and (node := known()) is not None:  # another thread was first
            return node
        _interned[key] = ref(node := Node(op, args, type, value))
        if len(_interned) > _sweep_at:
            _sweep()
    return node


def const(value: Any) -> Node:
    if type(value) is int and 0 <= value < len(_SMALL):
        return _SMALL[value]
    if isinstance(value, (bool, np.bool_)):
        return intern("const", (), BOOL, bool(value))
    if isinstance(value, (int, np.integer)):
        return intern("const", (), INT, int(value))
    return intern("const", (), REAL, float(value))


def leaf(type: Type = F64, value: Any = None, op: str = "leaf") -> Node:
    """A fresh variable, equal to no other."""
    return Node(op, (), type, value)


#: Every use of a solver's variable asks for the number of its slot.
_SMALL = [intern("const", (), INT, k) for k in range(512)]
ZERO, ONE, TRUE, FALSE = const(0.0), const(1.0), const(True), const(False)


def node_of(x: Scalar) -> Node:
    return x.node() if isinstance(x, Arithmetic) else const(x)


def cast(x: Scalar, to: Type) -> Node:
    x = x if type(x) is Node else node_of(x)
    if x.type == to:
        return x
    if x.op == "const":
        return const(bool(x.value) if to == BOOL else int(x.value) if to == INT else float(x.value))
    if to == BOOL:
        return ~x.eq(0)
    if x.op == "cast" and x.args[0].type == to and to < x.type:
        return x.args[0]
    return intern("cast", (x,), to)


def make(name: str, *operands: Scalar) -> Node:
    """Apply an operation: promote the operands, fold constants, try the rewrite rules, and intern what is left."""
    op, args = OPS[name], [x if type(x) is Node else node_of(x) for x in operands]
    head = [cast(args.pop(0), BOOL)] if name == "select" else []
    kind = args[0].type
    if kind != args[-1].type or kind < op.least or op.least == op.result or len(args) > 2:
        kind = BOOL if op.least == op.result == BOOL else max(op.least, *[x.type for x in args])
        for k, x in enumerate(args):
            if x.type < REAL or kind < REAL:  # floats of mixed widths are converted when code is written
                args[k] = cast(x, min(kind, REAL))
    parts = (*head, *args)
    if parts[0].op == parts[-1].op == "const" and all(x.op == "const" for x in parts):
        if op.numpy is None and op.expand:
            return op.expand(*parts)
        with np.errstate(all="ignore"):
            return const(np.asarray(op.value(*[DTYPES[x.type](x.value) for x in parts]))[()])
    for rule in [INTEGER_RULES[name]] if kind == INT and name in INTEGER_RULES else RULES[name]:
        simpler = rule(*parts)
        if simpler is not None:
            return simpler
    result = kind if op.result is None else op.result
    if op.commutes:
        swapped = _interned.get((name, result, id(None), parts[1].serial, parts[0].serial))
        if swapped and (node := swapped()) is not None:
            return node
    return intern(name, parts, result)


def remake(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments."""
    if tuple(args) == node.args:
        return node
    if node.op == "cast":
        return cast(args[0], node.type)
    return make(node.op, *args) if node.op in OPS else intern(node.op, tuple(args), node.type, node.value)


def select(condition: Scalar, a: Scalar, b: Scalar) -> Node:
    return make("select", condition, a, b)


def maximum(a: Scalar, b: Scalar) -> Node:
    return make("maximum", a, b)


def minimum(a: Scalar, b: Scalar) -> Node:
    return make("minimum", a, b)


def sqrt(x: Scalar) -> Node:
    return make("sqrt", x)


def finite(x: Scalar) -> Node:
    return make("abs", x) < np.inf


def total(terms: Iterable[Scalar]) -> Node:
    return node_of(sum(terms, start=const(0)))


def dot(a: Iterable[Scalar], b: Iterable[Scalar]) -> Node:
    return total(make("mul", x, y) for x, y in zip(a, b, strict=True))


def has_tangent(node: Node) -> bool:
    return node.type >= REAL and node.op in OPS and OPS[node.op].tangent is not None


def is_number(node: Node, value: float) -> bool:
    return node.op == "const" and node.value == value
