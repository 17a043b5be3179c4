"""Expressions as a table of JSON. An entry is a list that starts with its kind, and refers only to earlier ones."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from caspar.ir.scalar.node import Node
from caspar.ir.scalar.walk import postorder
from caspar.model.axis import Axis
from caspar.model.bodies import Body
from caspar.model.expr import Array, AtLeast, Constant, Expr
from caspar.model.geometry import SE2, SE3, SO2, SO3, Sim3, Sphere, Stiefel
from caspar.model.geometry.group import GroupManifold
from caspar.model.symbols import Auxiliary, Manifold, Named, Offset, Symbol

GROUPS = {group.__name__: group for group in (SO2, SE2, SO3, SE3, Sim3)}
_TABLED = (Expr, Axis, Node, Manifold, Body)


class Encoder:
    """A value is a plain one of JSON, a list for a tuple, or an object with one key: see `value`."""

    def __init__(self) -> None:
        self.table: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self._numbers: dict[Any, int] = {}
        self._fields: dict[Any, tuple[Any, ...]] = {}

    def value(self, x: Any) -> Any:
        if isinstance(x, _TABLED):
            for part in postorder([x], self._parts) if x not in self._numbers else ():
                if part not in self._numbers:
                    entry = self.value(self._fields.pop(part))
                    self._numbers[part] = len(self.table)
                    self.table.append(entry)
            return {"ref": self._numbers[x]}
        if isinstance(x, np.ndarray):
            self.arrays.append(x)
            return {"array": len(self.arrays) - 1}
        if hasattr(x, "kernel"):
            return {"custom": self.value(x.kernel.definition)}
        if isinstance(x, tuple):
            return [self.value(item) for item in x]
        if isinstance(x, list | dict):
            return {type(x).__name__: self.value(tuple(x.items() if isinstance(x, dict) else x))}
        x = x.item() if isinstance(x, np.generic) else x
        return {"float": repr(x)} if isinstance(x, float) and not math.isfinite(x) else x

    def _parts(self, x: Any) -> Iterable[Any]:
        if x in self._numbers:
            return ()
        self._fields[x] = _fields(x)
        return _tabled_in(self._fields[x])


def _tabled_in(x: Any) -> list[Any]:
    if isinstance(x, tuple | list):
        return [part for item in x for part in _tabled_in(item)]
    return [x] if isinstance(x, _TABLED) else []


def _fields(x: Any) -> tuple[Any, ...]:
    match x:
        case Symbol() if None in x.shape:  # its first axis refers to it
            return "open_symbol", x.name, x.shape, x.serial, x.written, x.value, x.lower, x.upper, x.fixed, x.manifold
        case Symbol():
            kind = "auxiliary" if isinstance(x, Auxiliary) else "symbol"
            return kind, x.name, x.axes, x.serial, x.written, x.value, x.lower, x.upper, x.fixed, x.manifold
        case Named():
            return "parameter", x.name, tuple((a.length, int(a.role)) for a in x.axes), x.serial, x.written, x.value
        case Constant():
            return "constant", x.name, x.variable, x.value
        case Array():
            return "offset" if isinstance(x, Offset) else "label", x.name, x.axes
        case Expr():
            return (
                "at_least" if isinstance(x, AtLeast) else "formula",
                x.op,
                x.args,
                x.attr,
                x.axes,
                x.spelling,
                x.written,
            )
        case Axis():
            return "axis", x.size, int(x.role), x.parts, x.factors
        case Node():
            return "size", x.op, x.args, x.value
        case Body():
            return "body", x.kind, x.settings, x.bound, x.formals, x.result
        case GroupManifold():
            return "group", x.group.__name__
    if type(x) in (Sphere, Stiefel):
        return type(x).__name__.lower(), *x.shape
    traced = x.traced()
    return "manifold", x.size, x.dof, x.shape, traced.x, traced.step, traced.moved
