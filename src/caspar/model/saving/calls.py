"""The `call` entries of a saved model. Each names a function here, so a writer needs no axes and no formulas."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np

from caspar.model import elementwise, linalg, losses, products, reductions, shaping, vectorize
from caspar.model.axis import Axis
from caspar.model.constraints import Constraint, comparisons
from caspar.model.expr import Expr, Wrapper, asexpr
from caspar.model.geometry.group import Group, manifold_of
from caspar.model.saving.encoding import GROUPS
from caspar.model.symbols import Parameter, Symbol


def call(name: str, arguments: tuple[Any, ...], written: tuple[str, int]) -> Any:
    if name.partition(".")[0] not in GROUPS:  # an element stays one, as an inverse remembers what it inverts
        arguments = tuple(x.data if isinstance(x, Wrapper) else x for x in arguments)
    return caller_at(*written)(CALLS[name], arguments)


@cache
def caller_at(file: str, line: int) -> Callable[[Callable[..., Any], tuple[Any, ...]], Any]:
    """A function that calls from a frame with that file and line, so that errors and warnings point there."""
    code = (lambda function, arguments: function(*arguments)).__code__
    return FunctionType(code.replace(co_filename=file, co_firstlineno=line), {})


def _variable(lower: Any, upper: Any, name: str, start: Any, fixed: Any, group: str | None) -> Symbol:
    manifold = manifold_of(GROUPS[group]) if group else None
    return Symbol(name, value=start, lower=lower, upper=upper, fixed=fixed, manifold=manifold)


def _data(name: str, value: Any) -> Parameter:
    """With a constant's axes, so that it makes the same loops."""
    x = Parameter(name, value=value)
    x.axes = tuple(map(Axis, x.shape))
    return x


def _index(e: Any, *items: Any) -> Expr:
    return asexpr(e)[tuple(slice(*item) if isinstance(item, tuple) else item for item in items)]


def _row(count: int) -> Expr:
    return vectorize.row_number(len(range(count)))


def _in_row(row: Expr, array: Expr) -> Expr:
    if row.op != "row" or array.shape[0] != row.attr.size:  # generated code trusts it
        raise ValueError("a row is malformed")
    return vectorize.in_row(row, array)


def _map(row: Expr, body: Any) -> Expr:
    if row.op != "row":
        raise ValueError("a row is malformed")
    return vectorize.over_rows(row, body)


def _least_squares(r: Any, scale: Any = None, loss: str | None = None) -> Expr:
    return losses.least_squares(r, _LOSSES[loss](scale) if loss else None)


def _penalty(condition: Expr, weight: Any) -> Expr:
    return asexpr(sum(Constraint(part).penalty(weight) for part in comparisons(condition)))


def _operator(name: str) -> Callable[..., Expr]:
    return lambda *operands: getattr(operator, name)(*map(asexpr, operands))


def _of_group(group: Any) -> dict[str, Callable[..., Any]]:
    def element(x: Any) -> Group:
        return x if isinstance(x, group) else group(x)

    def part(name: str, x: Any) -> Any:
        return getattr(element(x), name)

    calls: dict[str, Callable[..., Any]] = {
        "compose": lambda a, b: element(a) @ element(b),
        "act": lambda a, point: element(a) @ asexpr(point),
        **{name: lambda x, name=name: part(name, x)() for name in ("log", "inverse", "matrix")},
        **{name: partial(part, name) for name in ("rotation", "translation", "scale") if hasattr(group, name)},
        **{name: getattr(group, name) for name in ("exp", "from_matrix", "from_parts") if hasattr(group, name)},
    }
    return {f"{group.__name__}.{name}": function for name, function in calls.items()}


def _listed(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


_LOSSES = _listed(losses, "Huber Cauchy SoftL1 Tukey Graduated")
CALLS: dict[str, Callable[..., Any]] = {
    "variable": _variable,
    "parameter": lambda name, value: Parameter(name, value=value),
    "data": _data,
    "constant": lambda _, value: asexpr(value),
    "indices": lambda _, value: np.asarray(value),
    "index": _index,
    **{name: _operator(name) for name in ("add", "sub", "mul", "neg", "pow", "lt", "le", "gt", "ge", "eq", "ne")},
    **{"div": _operator("truediv"), "and": _operator("and_"), "or": _operator("or_"), "not": _operator("invert")},
    **_listed(elementwise, "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp expm1 log log1p log10"),
    **_listed(elementwise, "sqrt erf abs sign floor ceil atan2 hypot minimum maximum where"),
    **{"sum": reductions.Sum, "max": reductions.amax, "min": reductions.amin},
    **_listed(reductions, "mean norm logsumexp"),
    **_listed(products, "matmul cross outer diag trace"),
    **_listed(linalg, "linsolve inv det logdet"),
    **_listed(shaping, "transpose reshape"),
    "stack": lambda *items: shaping.stack(items[:-1], items[-1]),
    "concatenate": lambda *items: shaping.concatenate(items[:-1], items[-1]),
    **{"row": _row, "in_row": _in_row, "map": _map},
    **{"least_squares": _least_squares, "penalty": _penalty},
    **{name: function for group in GROUPS.values() for name, function in _of_group(group).items()},
}
