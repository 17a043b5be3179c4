"""`evaluate`: the value of an expression, in NumPy, with no compiler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from caspar.compiler.lower.values import value_of
from caspar.errors import naming_shortages
from caspar.ir.scalar.node import building
from caspar.model.expr import Wrapper, asexpr
from caspar.model.symbols import Named, assign, named


@naming_shortages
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
