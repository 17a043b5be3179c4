"""`evaluate`: the value of an expression, in NumPy, with no compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caspar.graph.node import building
from caspar.model.expr import Expr, Wrapper, asexpr, is_condition
from caspar.model.symbols import Named, assign, named
from caspar.terms.data import Data
from caspar.terms.lower import Lowering
from caspar.terms.stage import finish


@building()
def evaluate(e: Any, values: Mapping[Any, Any] | None = None) -> Any:
    """The value of e. `values` maps symbols and parameters, or their names, to arrays; others use their own value."""
    e = asexpr(e)
    known = named([e])
    if isinstance(values, Mapping):  # one dictionary may serve many expressions, so extra keys are no error
        keys = [key.data if isinstance(key, Wrapper) else key for key in values]
        names = {x.name for x in known}
        known = list(dict.fromkeys([*known, *(key for key in keys if isinstance(key, Named))]))
        values = {key: value for key, value in values.items() if not isinstance(key, str) or key in names}
    return value_of(e, assign(values, known, "values"))


@building()
def value_of(e: Expr, values: Mapping[Any, np.ndarray]) -> Any:
    lowering = Lowering()
    (stage,) = finish([lowering.stage([e])])
    data = Data(values)
    data.check_sizes(lowering.equal_sizes)
    return unpack(data.flat(stage), [e], data)[0]


def unpack(flat: np.ndarray, expressions: Sequence[Expr], data: Data) -> list[Any]:
    """The entries of `Lowering.stage`, as one array for each expression; scalars and conditions as in NumPy."""
    arrays, start = [], 0
    for e in expressions:
        shape = [data.size(axis.size) for axis in e.axes]
        stop = start + int(np.prod(shape))
        array = flat[start:stop].reshape(shape)
        arrays.append((array != 0 if is_condition(e) else array)[()])
        start = stop
    return arrays
