"""A problem whose unknowns grow, at the sizes of one solve. All that needs fixed sizes works on that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.compiler.bounds import formulate
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import Node, building, const
from caspar.model.axis import Axis, as_size
from caspar.model.constraints import Constraint, Formulation
from caspar.model.expr import Array, AtLeast, Constant, Expr, Formula
from caspar.model.indexing import checked_index
from caspar.model.symbols import Symbol


def renamed(values: Mapping[Any, Any], twins: Mapping[Any, Any]) -> dict[Any, Any]:
    return {twins.get(x, x): value for x, value in values.items()}


class Sized:
    """Each growing symbol has a *twin* with as many rows as its value, which stands for it."""

    def __init__(self, problem: Formulation, values: Mapping[Any, Any]) -> None:
        self.twins = {x: _twin(x, values[x].shape[-x.ndim]) for x in problem.growing}
        self._counts: dict[Any, Node] = {x.axes[0].size: const(twin.shape[0]) for x, twin in self.twins.items()}
        self._copies: dict[Any, Expr] = dict(self.twins)
        written = [*problem.constraints, *(bound.constraint for bound in problem.bounds)]
        constraints = {c: Constraint(self(c.condition), c.name) for c in written}
        variables = [self.twins.get(x, x) for x in problem.variables]
        self.problem = formulate(self(problem.objective), variables, [*constraints.values()])
        self.problem.sign, self.problem.guards = problem.sign, [constraints[c] for c in problem.guards]
        self.problem.sized = self

    def fits(self, values: Mapping[Any, Any]) -> bool:
        return all(values[x].shape[-x.ndim] == twin.shape[0] for x, twin in self.twins.items())

    @building()
    def __call__(self, root: Expr) -> Expr:
        """An expression in terms of the twins. It is the same object each time."""
        copies = self._copies
        for e in walk.postorder([root], lambda e: () if e in copies else e.args):
            if e not in copies:
                copies[e] = e if isinstance(e, Array) else self._copy(e)
        return copies[root]

    def _copy(self, e: Expr) -> Expr:
        args, attr, axes = map(self._part, (e.args, e.attr, e.axes))
        if args is e.args and attr is e.attr and axes is e.axes:
            return e
        if e.op == "take":
            tables, attr = zip(*map(_checked, args[1:], args[0].axes, attr))
            args = args[0], *tables
        copy = (AtLeast if isinstance(e, AtLeast) else Formula)(
            e.op, args, const(attr) if e.op == "count" and isinstance(attr, int) else attr, axes
        )
        copy.spelling, copy.written, copy.labels = self._part(e.spelling), e.written, e.labels
        return copy

    def _part(self, x: Any) -> Any:
        """x itself, unless a count or a growing symbol is in it."""
        if isinstance(x, Expr):
            return self(x)
        if isinstance(x, Node):
            return x if (size := walk.substitute([x], self._counts)[0]) is x else as_size(size)
        if isinstance(x, Axis):
            own = x.size, x.parts, x.factors
            return x if (new := self._part(own)) is own else Axis(new[0], x.role, *new[1:])
        if type(x) is tuple:
            new = tuple(map(self._part, x))
            return x if all(a is b for a, b in zip(new, x)) else new
        return x


def _checked(index: Expr, axis: Axis, unchecked: str | None) -> tuple[Expr, str | None]:
    """Constant indices can now be checked, and counted from the start."""
    if unchecked and (index.op == "number" or isinstance(index, Constant)):
        numbers = np.asarray(index.value if isinstance(index, Constant) else index.attr)
        if axis.length is not None and (numbers % 1 == 0).all():
            return checked_index(numbers.astype(int), axis, unchecked)
    return index, unchecked


def _twin(x: Symbol, rows: int) -> Symbol:
    value = x.value if x.value is not None and len(x.value) == rows else None
    own = {name: getattr(x, name) for name in ("lower", "upper", "fixed", "manifold")}
    twin = Symbol(x.name, (rows, *x.shape[1:]), value=value, **own)
    twin.serial, twin.written = x.serial, x.written
    return twin
