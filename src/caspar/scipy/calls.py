"""One call of a fit's function, as a structure that names a solver and the numbers to give it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from caspar.errors import ModelError
from caspar.model.complex import pairs
from caspar.model.constraints import Formulation
from caspar.model.duplicates import EqualConstants
from caspar.model.expr import Constant, Expr
from caspar.model.key import ModelKey
from caspar.model.symbols import Named, Parameter, Symbol
from caspar.model.traversal import parts_of, replace, walk
from caspar.scipy.tape import Tape, Taped, Unknowns, replay
from caspar.scipy.tracing import traced

#: With more unknowns, a formula has loops that a tape would write out.
MOST_TAPED = 200


class Formula(NamedTuple):
    """`value` depends on `x`, the vector of `numbers` and the `arrays`. Complex parts lie along a last axis."""

    value: Expr
    parts: int
    x: Symbol
    numbers: Parameter
    arrays: Sequence[Parameter]


@dataclass(slots=True)
class Call:
    #: Equal for calls that have the same formula.
    structure: Hashable
    formula: Callable[[], Formula]
    numbers: list[float]
    #: The contents of the formula's arrays, in float64.
    arrays: list[bytes]
    rows: int
    #: Whether each array has an entry for each row, and any number of rows will do.
    elementwise: bool


def call_of(function: Callable[[Any], Any], start: np.ndarray, rows: int | None) -> Call:
    """`function` takes the vector of unknowns. A single number that it returns stands for so many `rows`."""
    if len(start) <= MOST_TAPED and (call := _taped(function, len(start), rows)):
        return call
    return call_in_full(function, start, rows)


def _taped(function: Callable[[Any], Any], n: int, rows: int | None) -> Call | None:
    tape = Tape(n)
    try:
        value = function(Unknowns([Taped(tape, k, ()) for k in range(n)]))
    except Exception:  # whatever is wrong shows again in a full trace
        return None
    if type(value) is np.ndarray and not value.ndim:  # as `numpy.asarray` leaves it
        value = value.item()
    if type(value) is not Taped or value.tape is not tape or len(value.shape) > 1:
        return None
    count, numbers, arrays = value.shape[0] if value.shape else rows, tape.numbers, tape.arrays
    if not count or count != (rows or count):
        return None
    for content in arrays:
        if len(content) != 8 * count:
            return None
    steps = tuple(tape.steps)

    def formula() -> Formula:
        x, own = Symbol("x", n), Parameter("numbers", len(numbers))
        columns = [Parameter(f"data {k}", (None,)) for k in range(len(arrays))]
        values = replay(steps, x, own, columns)
        written = values[value.step]
        updated = {values[k] for k in tape.updates if isinstance(values[k], Expr)}
        if not updated <= parts_of([pairs.packed(written)]):  # another name for the array may have missed it
            raise ModelError("An update in place does not reach the function's result")
        return Formula(pairs.packed(written), _parts(written), x, own, columns)

    return Call((n, value.step, steps), formula, numbers, arrays, count, True)


def call_in_full(
    function: Callable[[Any], Any], start: np.ndarray, rows: int | None, unit: float | None = None
) -> Call:
    """Any function that can be traced. Its sizes and its indices are part of its structure. A `unit` has it checked."""
    x = Symbol("x", value=start)
    value = traced(function, x, unit)
    if rows is not None and value.shape in ((), (1,)):
        value = value + np.zeros(rows)
    if value.ndim > 1 or value.size != (rows or value.size):
        wanted = f"as ydata has, ({rows},)" if rows else "of at most one dimension"
        raise ModelError(f"The function must return a shape {wanted}; it returned {value.shape}")
    parts = walk([packed := pairs.packed(value if value.ndim else value[None])])
    if others := [e.name for e in parts if isinstance(e, Named) and e is not x]:
        raise ModelError(f"The function reads {others[0]!r}. For a model of Symbols and Parameters, use caspar.Problem")
    numbers = dict.fromkeys(arg for e in parts if e.op == "apply" for arg in e.args if _is_data(arg, e))
    equal = EqualConstants()
    firsts = {e: equal.first_like(e) for e in parts if isinstance(e, Constant) and not e.integer}
    constants = list(dict.fromkeys(firsts.values()))

    def formula() -> Formula:
        own = Parameter("numbers", len(numbers))
        arrays = {e: Parameter(f"data {k}", e.shape) for k, e in enumerate(constants)}
        for constant, array in arrays.items():
            array.axes = constant.axes
        data: dict[Expr, Expr] = {e: arrays[first] for e, first in firsts.items()}
        return Formula(replace([packed], data | dict(zip(numbers, own)))[0], _parts(value), x, own, [*arrays.values()])

    key = ModelKey(Formulation(packed, [x], [], []), None, open_numbers=numbers)
    kept = (k for k, e in enumerate(key.objects) if isinstance(e, Constant) and e not in firsts)
    contents = [e.value.astype(float).tobytes() for e in constants]
    return Call((key.digest, key.digest_of(kept)), formula, [e.attr for e in numbers], contents, value.size, False)


def _parts(value: Any) -> int:
    return 2 if isinstance(value, pairs.Complex) else 1


def _is_data(e: Expr, user: Expr) -> bool:
    """Exponents, zeros and ones stay in the formula, which they simplify."""
    return e.op == "number" and e.attr not in (0, 1) and not (user.attr == "pow" and e is user.args[1])
