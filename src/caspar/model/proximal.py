"""`Proximal`: a user's own nonsmooth term, which is known by its value and its proximal operator."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from caspar.errors import ModelError
from caspar.model.axis import Axis
from caspar.model.expr import Expr, Formula, asexpr, spelled
from caspar.model.norms import has_fixed_size
from caspar.model.symbols import Offset, named
from caspar.model.traversal import parts_of, place_of, walk


class Proximal:
    """A term for `admm`. Calling it on any smooth argument a gives an expression with the value `value(a)`.

    `prox(v, step)` must give the z that minimises step · value(z) + ½‖z - v‖². `value` gives one number, or one for
    each entry along a's leading axes, and then there is a step for each. For the indicator of a set, `prox` is the
    projection, and `value` is 0 inside and either infinite or 0 outside.
    """

    def __init__(self, value: Callable[[Expr], Any], prox: Callable[[Expr, Expr], Any]) -> None:
        if not callable(value) or not callable(prox):
            raise ModelError("Proximal needs two functions: value(z), and prox(v, step)")
        self.value, self.prox = value, prox

    def __call__(self, a: Any) -> Expr:
        a = asexpr(a)
        if not has_fixed_size(a) or not a.size:
            raise ModelError(f"A Proximal term needs entries whose number is known when compiling; got shape {a.shape}")
        value = asexpr(_traced(self.value, "value", a))
        if value.shape != a.shape[: value.ndim]:
            raise ModelError(
                f"Proximal's `value` must give one number, or one for each entry along the leading axes of its "
                f"argument. For shape {a.shape} it gave {value.shape}"
            )
        point = Offset("v", a.axes)
        step = Offset("step", (*value.axes, *[Axis(1)] * (a.ndim - value.ndim)) if value.ndim else ())
        operator = Operator(point, step, _traced(self.value, "value", point), _traced(self.prox, "prox", point, step))
        if operator.prox.shape != a.shape:
            raise ModelError(f"Proximal's `prox` must give the shape of v, {a.shape}; it gave {operator.prox.shape}")
        reads = [*named([operator.prox]), *operator.prox.free]
        return spelled(Formula("buffer", [value, a, *reads], tuple(operator), value.axes), "Proximal", a)


class Operator(NamedTuple):
    """The two functions, as formulas of a point and a step.

    A term is a stored copy of value(a) with these as its `attr`. Its further arguments are a, and what `prox` reads.
    """

    point: Expr
    step: Expr
    value: Expr
    prox: Expr


def is_proximal(e: Expr) -> bool:
    return e.op == "buffer" and e.attr is not None


def proximal_terms(roots: Iterable[Expr]) -> list[Expr]:
    roots = list(roots)  # most models have none, and the look without an order is quicker
    return [e for e in walk(roots) if is_proximal(e)] if any(map(is_proximal, parts_of(roots))) else []


def refuse_proximal(
    roots: Iterable[Expr], why: str = "has no derivatives. Write it with abs, norm or constraints"
) -> None:
    """Raise if the formulas have such a term. `why` ends the sentence."""
    for term in proximal_terms(roots):
        raise ModelError(f"The Proximal term at {place_of(term)} {why}")


def _traced(function: Callable[..., Any], name: str, *args: Expr) -> Expr:
    if (result := function(*args)) is None:
        raise ModelError(f"Proximal's `{name}` returned None")
    return asexpr(result)
