"""The value of an expression: lower it, and evaluate its stages with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from caspar.compiler.lower.lowering import Lowering
from caspar.execution.data import Data
from caspar.ir.scalar.node import building
from caspar.ir.stages import finish
from caspar.model.expr import Expr


def value_of(e: Expr, values: Mapping[Any, np.ndarray]) -> Any:
    return values_of([e], values)[0]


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
