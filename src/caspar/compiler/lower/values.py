"""The value of an expression: lower it, and evaluate its stages with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from caspar.compiler.lower.lowering import Lowering
from caspar.errors import naming_shortages
from caspar.execution.data import Data
from caspar.ir.scalar.node import building
from caspar.ir.stages import finish
from caspar.model.complex import pairs
from caspar.model.expr import Expr, Wrapper
from caspar.model.symbols import Named, assign, named


@naming_shortages
@building()
def evaluate(e: Any, values: Mapping[Any, Any] | None = None) -> Any:
    """The value of e. `values` maps symbols and parameters, or their names, to arrays; others use their own value."""
    e = pairs.packed(written := pairs.asexpr(e))
    known = named([e])
    if isinstance(values, Mapping):  # one dictionary may serve many expressions, so extra keys are no error
        keys = [key.data if isinstance(key, Wrapper) else key for key in values]
        names = {x.name for x in known}
        known = list(dict.fromkeys([*known, *(key for key in keys if isinstance(key, Named))]))
        values = {key: value for key, value in values.items() if not isinstance(key, str) or key in names}
    return pairs.unpacked(written, value_of(e, assign(values, known, "values")))


def value_of(e: Expr, values: Mapping[Any, np.ndarray]) -> Any:
    return values_of([e], values)[0]


@building()
def values_of(expressions: Sequence[Expr], values: Mapping[Any, np.ndarray]) -> list[Any]:
    return evaluator(expressions)(values)


@building()
def evaluator(expressions: Sequence[Expr]) -> Callable[[Mapping[Any, np.ndarray]], list[Any]]:
    """Lowered once, for any values."""
    lowering = Lowering()
    (stage,) = finish([lowering.stage(expressions)])

    def run(values: Mapping[Any, np.ndarray]) -> list[Any]:
        data = Data(values)
        data.check_sizes(lowering.equal_sizes)
        return unpack(data.flat(stage), expressions, data)

    return run


def unpack(flat: np.ndarray, expressions: Sequence[Expr], data: Data) -> list[Any]:
    """The entries of `Lowering.stage`, as one array for each expression; scalars and conditions as in NumPy."""
    arrays, start = [], 0
    for e in expressions:
        shape = [data.size(axis.size) for axis in e.axes]
        stop = start + int(np.prod(shape))
        array = flat[start:stop].reshape(shape)
        arrays.append((array != 0 if e.boolean else array)[()])
        start = stop
    return arrays
