"""Where a solve starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caspar.api.result import Step
from caspar.errors import ModelError
from caspar.model.expr import real_array
from caspar.model.symbols import Named, Symbol, assign
from caspar.terms.bounds import Bounds


def start_of(
    variables: Sequence[Symbol],
    bounds: Bounds,
    x0: Any,
    warm_start: Step | None,
    parameters: Mapping[Named, np.ndarray],
) -> dict[Named, np.ndarray]:
    """Each unknown from `x0`, else from the earlier result, else its own value, else zero; moved within its bounds."""
    if not isinstance(warm_start, Step | None):
        raise ModelError("`warm_start` must be the result of an earlier solve. For plain numbers, use x0")
    given = assign(x0 if isinstance(x0, Mapping | None) else _split(x0, variables), variables, "x0")
    earlier = warm_start._values if warm_start else {}
    if warm_start and not any(symbol in earlier for symbol in variables):
        raise ModelError("`warm_start` is the result of a problem with other unknowns")
    start: dict[Named, np.ndarray] = {}
    for symbol in variables:
        value = given.get(symbol, earlier.get(symbol, symbol.value))
        value = symbol.checked(0) if value is None else value
        if symbol in bounds:
            inside = np.asarray(np.clip(value, *bounds.of(symbol, parameters)))
            if symbol.fixed is not None and (symbol.fixed & (abs(inside - value) > 0)).any():
                raise ModelError(f"An entry of {symbol.name!r} is fixed outside its bounds")
            value = inside
        start[symbol] = value
    return start


def _split(x0: Any, variables: Sequence[Symbol]) -> dict[Symbol, Any]:
    flat, sizes = real_array(x0, "x0"), [symbol.size for symbol in variables]
    if flat.size != sum(sizes) or (flat.ndim > 1 and [flat.shape] != [symbol.shape for symbol in variables]):
        listed = ", ".join(f"{symbol.size} for {symbol.name!r}" for symbol in variables[:10])
        raise ModelError(f"x0 must be a flat array of {sum(sizes)} numbers ({listed}); got shape {flat.shape}")
    parts = np.split(flat.ravel(), np.cumsum(sizes)[:-1])
    return {symbol: part.reshape(symbol.shape) for symbol, part in zip(variables, parts)}
