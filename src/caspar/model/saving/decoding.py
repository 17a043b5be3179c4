"""From the table back to expressions. Generated code trusts their shapes and indices, so all are checked here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caspar.ir.scalar.node import OPS, Node, const, make
from caspar.ir.stages import MAX_ROWS
from caspar.model.axis import Axis, AxisKind, broadcast, shape_of
from caspar.model.bodies import Body
from caspar.model.elementwise import where
from caspar.model.expr import Array, AtLeast, Constant, Expr, Formula
from caspar.model.geometry import Sphere, Stiefel
from caspar.model.geometry.group import manifold_of
from caspar.model.printing import form_of, operands
from caspar.model.saving.calls import call
from caspar.model.saving.encoding import GROUPS
from caspar.model.symbols import Auxiliary, Manifold, Offset, Parameter, Retraction, Symbol
from caspar.model.traversal import walk

_SIZE_OPERATIONS = ("add", "mul", "floordiv", "mod", "minimum", "maximum")


def require(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is malformed")


class Decoder:
    """`custom` makes the operation of a user's C, or refuses to."""

    def __init__(self, table: Sequence[Any], arrays: Sequence[np.ndarray], custom: Any = None) -> None:
        self._arrays, self._custom, self._made = arrays, custom, list[Any]()
        for entry in table:
            kind, *fields = self.value(entry)
            self._made.append(_MAKERS[kind](*fields))

    def value(self, x: Any) -> Any:
        if isinstance(x, list):
            return tuple(map(self.value, x))
        if not isinstance(x, dict):
            return x
        ((key, inner),) = x.items()
        if key in ("ref", "array"):
            return (self._made if key == "ref" else self._arrays)[inner]
        return (
            self._custom(*self.value(inner))
            if key == "custom"
            else {"list": list, "dict": dict, "float": float}[key](self.value(inner))
        )


def _axis(size: Any, role: int, parts: tuple[Axis, ...], factors: tuple[Axis, ...]) -> Axis:
    require(isinstance(size, Node) or (type(size) is int and 0 <= size < 2**62), "an axis")
    for pieces, combine in ((parts, sum), (factors, math.prod)):
        sizes = [piece.size for piece in pieces]
        require(not sizes or Node in map(type, (size, *sizes)) or combine(sizes) == size, "an axis")
    return Axis(size, AxisKind(role), parts, factors)


def _size(op: str, args: tuple[Node, ...], value: Any) -> Node:
    if op == "size":
        return value.axes[0].size
    require(op in _SIZE_OPERATIONS or (op == "const" and type(value) is int), "a size")
    return const(value) if op == "const" else make(op, *args)


def _written(x: Any, written: Any) -> Any:
    x.written = written and (str(written[0]), int(written[1]), bool(written[2]))
    return x


def _symbol(kind: type[Symbol], name: str, axes: tuple[Axis, ...], serial: int, written: Any, *given: Any) -> Symbol:
    require(None not in shape_of(axes), "a symbol's size")
    x = _of_shape(kind, name, shape_of(axes), serial, written, *given)
    x.axes = axes
    return x


def _of_shape(kind: type[Symbol], name: str, shape: Any, serial: int, written: Any, *given: Any) -> Symbol:
    require(math.prod(n or 1 for n in shape) <= MAX_ROWS, "a symbol's size")
    x = kind(name, shape, **dict(zip(("value", "lower", "upper", "fixed", "manifold"), given, strict=True)))
    x.serial = int(serial)
    return _written(x, written)


def _parameter(name: str, axes: Sequence[tuple[Any, int]], serial: int, written: Any, value: Any) -> Parameter:
    x = Parameter(name, [length for length, _ in axes], value=value)
    x.axes, x.serial = tuple(Axis(axis.size, AxisKind(role)) for axis, (_, role) in zip(x.axes, axes)), int(serial)
    return _written(x, written)


def _constant(name: str, variable: str | None, value: np.ndarray) -> Constant:
    x = Constant(value)
    x.name, x.variable = str(name), variable and str(variable)
    return x


def _manifold(size: int, dof: int, shape: tuple[int, ...], x: Expr, step: Expr, moved: Expr) -> Manifold:
    require((x.shape, step.shape, math.prod(shape)) == ((size,), (dof,), size), "a manifold")
    manifold = Manifold(size, dof, Retraction(x, step, moved))
    manifold.shape = shape
    return manifold


def _body(kind: str, settings: tuple[Any, ...], bound: Any, formals: Any, result: Expr) -> Body:
    own, (state, *time) = {*bound, *formals}, bound
    require(len(own) == len(bound) + len(formals) and all(type(x) is Array for x in own), "a function")
    require(all(x in own or isinstance(x, Offset | Constant) for x in walk([result]) if x.op == "array"), "a function")
    require([t.shape for t in time] == {"root": [], "expm": [], "odeint": [()]}[kind], "a function")
    require(0 < result.size == state.size and (kind != "expm" or state.shape == state.shape[:1] * 2), "a function")
    if kind == "odeint":
        stiff, rtol, atol, max_steps = settings
        require(
            0 < rtol < 1 and 0 < max_steps < 2**31 and (atol is None or len(atol) in (1, state.size)), "a tolerance"
        )
        settings = bool(stiff), float(rtol), atol and tuple(map(float, atol)), int(max_steps)
    return Body(kind, settings, bound, formals, result)


def _formula(kind: type[Expr], op: str, args: Any, attr: Any, axes: Any, spelling: Any, written: Any) -> Expr:
    if op == "take":
        args = args[0], *map(_in_range, args[1:], args[0].axes, attr)
    e = kind(op, args, attr, axes)
    shape = _shape(e)
    require(
        len(shape) == e.ndim and all(a == b or None in (a, b) for a, b in zip(shape, e.shape)), f"an operation {op!r}"
    )
    e.spelling = spelling and (str(spelling[0]), tuple(spelling[1]), dict(spelling[2]))
    operands(form_of(e))  # raises unless it can be printed, as messages will
    return _written(e, written)


def _in_range(index: Expr, axis: Axis, checked: str | None) -> Expr:
    """An index that set-up will not check. One that is computed is clamped, which changes none that is sound."""
    if checked is not None or index.op == "row":
        return index
    require(axis.length or not index.size, "an index")
    if index.op == "number" or isinstance(index, Constant):
        value = index.value if isinstance(index, Constant) else np.array(index.attr)
        require(((value >= 0) & (value < axis.length)).all(), "an index")
        return index
    return where(index > 0, where(index < axis.size, index, axis.size - 1), 0)


def _shape(e: Expr) -> tuple[Any, ...]:
    """The shape that an operation must have."""
    first, attr = e.args[0].shape if e.args else (), e.attr
    match e.op:
        case "number" | "row" | "count":
            require(
                not e.args and isinstance(attr, {"number": float | bool, "row": Axis, "count": Node}[e.op]), "a leaf"
            )
            return ()
        case "apply":
            require(
                isinstance(attr, str) and OPS.find(attr) and (not OPS[attr].source or hasattr(attr, "kernel")),
                "an operation",
            )
            return shape_of(broadcast(e.axes, *(arg.axes for arg in e.args)))
        case "view":
            for (k, start, step), n in zip(attr, first, strict=True):
                count = 1 if k is None else e.shape[k]
                require(type(step) is int and type(start) in (int, Node), "a slice")
                ends = [] if not count or isinstance(start, Node) else [start, start + step * (count - 1)]
                require(n is None or all(0 <= end < n for end in ends), "a slice")
            return e.shape
        case "reshape":
            require(None in first or math.prod(first) == e.size, "a reshape")
            return e.shape
        case "take":
            return shape_of(broadcast(*(index.axes for index in e.args[1:]))) + first[len(attr) :]
        case "concatenate":
            lengths = [arg.shape[attr] for arg in e.args]
            require(attr >= 0 and all(arg.ndim == len(first) for arg in e.args), "a concatenation")
            return (*first[:attr], None if None in lengths else sum(lengths), *first[attr + 1 :])
        case "reduce" | "scan":
            require(attr[1] in ("add", "mul", "maximum"), "a sum")
            return tuple(n for k, n in enumerate(first) if e.op == "scan" or k not in attr[0])
        case "segment_sum":
            require(_in_range(e.args[1], e.axes[0], attr) is e.args[1], "a segment sum")
            return (e.shape[0], *first[1:])
        case "map" | "derivative":
            return (attr.attr.length, *first) if e.op == "map" else first + attr.shape
        case "eliminate" | "substitute" | "pivot_rows" | "pivot_columns":
            require(e.args[-1].shape[-2:] == (first[-2],) * 2, "an elimination")
            return first[:-1] if e.op.startswith("pivot") else first
        case "solve" | "inverse" | "cholesky" | "logdet":
            n, last = first[-1], e.args[-1].shape
            require(len(e.args) == 1 + (e.op == "solve") and n > 1 and first[-2] == last[-2] == n, "a factorisation")
            leading = shape_of(broadcast(*(arg.axes[:-2] for arg in e.args)))
            return leading if e.op == "logdet" else leading + last[-2:]
        case "implicit":
            given = 1 + (attr.kind == "odeint")
            shapes = [x.shape for x in (attr.bound[0], *attr.formals)]
            require(shapes == [first, *(arg.shape for arg in e.args[given:])], "a function's arguments")
            require(given == 1 or e.args[1].ndim == 1, "a list of times")
            return first if given == 1 else e.args[1].shape + first
    require(e.op == "buffer", "an operation")
    return first


_MAKERS: dict[str, Callable[..., Any]] = {
    "call": call,
    "formula": lambda *fields: _formula(Formula, *fields),
    "at_least": lambda *fields: _formula(AtLeast, *fields),
    "body": _body,
    "group": lambda name: manifold_of(GROUPS[name]),
    "symbol": lambda *fields: _symbol(Symbol, *fields),
    "open_symbol": lambda *fields: _of_shape(Symbol, *fields),
    "auxiliary": lambda *fields: _symbol(Auxiliary, *fields),
    **{"parameter": _parameter, "constant": _constant, "offset": Offset, "label": Array},
    **{"axis": _axis, "size": _size, "sphere": Sphere, "stiefel": Stiefel, "manifold": _manifold},
}
