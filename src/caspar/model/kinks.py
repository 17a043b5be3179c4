"""Whether a solution rests on a kink, where the smooth optimality conditions do not describe it.

Both tests begin with a step over which some piecewise operation changes its branch.

- Along Newton's step δ, the Lagrangian's slope rises evenly from -δᵀHδ to zero. If kinks hold the point, δ crosses them
  at once, and the slope jumps by that much.
- If a kink is a hair from the point, or from where δ ends, the derivatives there are those of one side or of neither.
  So they are taken at several points beside it, and stand if these agree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from caspar.errors import ModelError
from caspar.model.constraints import Formulation
from caspar.model.expr import Expr, apply
from caspar.model.printing import brief
from caspar.model.reductions import Sum
from caspar.model.shaping import expand_dims
from caspar.model.traversal import affected, parts_of, place_of, replace, walk
from caspar.model.vectorize import in_all_rows

#: The shares of Newton's step at which the slope is measured.
SHARES = (1 / 64, 1 / 2)
#: How many points beside a kink are compared.
SIDES = 3
#: Of an unknown's size; or of 1, if the unknown is itself within a hair of zero.
HAIR = 1e-13
#: A number from this on, added under a root, is there to round off its kink.
SMOOTHING = 1e-12

_BRANCHES: dict[str, Callable[..., Expr]] = {
    "abs": lambda a: apply("sign", a),
    "maximum": lambda a, b: a >= b,
    "minimum": lambda a, b: a <= b,
    "mod": lambda a, b: a // b,
}
_STEPS = ("lt", "le", "eq", "sign", "floor", "ceil", "round", "floordiv")
_ROOTS = ("root", "hypot", "sqrt", "pow", "asin", "acos")


class OnKink(ModelError):
    """A kink that no slack stands for holds the solution, or has sides that differ there."""


def listed(kinks: Iterable[Expr]) -> str:
    """The first few, with their lines."""
    found = list({(place_of(e), e.op == "apply" and e.attr): e for e in kinks}.items())
    more = f", or of {len(found) - 3:,} more" * (len(found) > 3)
    return ", or of ".join(f"{brief(e)}, written at {place}" for (place, _), e in found[:3]) + more


class Kinks:
    """The piecewise operations that the unknowns reach, in `groups`: one for each in the source."""

    def __init__(self, problem: Formulation) -> None:
        parts = walk(problem.rows)
        moving, unsquared, losses = affected(parts, problem.variables), set(problem.rows), set[Expr]()
        for e in parts:
            unsquared.update(() if _exponent(e) == 2 else e.args)
            losses.update(e.args[1:] if (e.op, e.attr) == ("apply", "robust") else ())
        groups: dict[Any, list[Expr]] = {}
        for e in parts:
            smoothed = e not in unsquared and e.op == "apply" and e.attr in ("abs", "root", "hypot")
            if e in moving and not smoothed and (_is_kink(e) or (e in losses and e.attr == "sqrt")):
                groups.setdefault((place_of(e), e.op == "apply" and e.attr), []).append(e)
        self.groups = list(groups.values())
        self._tables = [e for e in parts if e.spelling and e.spelling[0] in ("interpolate", "interp", "spline")]

    def crossings(self, start: Mapping[Expr, Expr], end: Mapping[Expr, Expr]) -> list[Any]:
        """For each group, how many entries cross a kink as the unknowns go from one place to another."""
        kinks = [e for group in self.groups for e in group]
        branches = [_branch(e) for e in kinks]
        ends = dict(zip(kinks, zip(replace(branches, start), replace(branches, end))))
        return [sum(Sum(in_all_rows(_crosses(e, *ends[e]))) for e in group) for group in self.groups]

    def refusal(self, crossed: Iterable[Any], what: str) -> OnKink:
        names = listed(self._as_written(group[0]) for group, count in zip(self.groups, crossed) if count)
        return OnKink(
            f"There is no {what} here: the solution rests on the kink of {names}. Write that so that the cost or an "
            'inequality rises with it, and solve by "interior-point"; or smooth it, as method="cubic" does a table'
        )

    def _as_written(self, e: Expr) -> Expr:
        return next((t for t in self._tables if e in parts_of([t]) - parts_of(t.spelling[1])), e)  # type: ignore[index]


# These take the numbers of a program, or NumPy's arrays.


def holds(share: Any, decrement: Any, slope_rise: Any, rise: Any, size: Any) -> Any:
    """From δᵀHδ, and how the Lagrangian's slope and value rise over a share of δ. `size` is that of the value."""
    return (slope_rise > (share + 0.5) * abs(decrement)) | (rise > abs(decrement) + 1e-10 * size)


def beside(x: Any, step: Any, bounds: Sequence[Any], j: Any, side: Any, where: Callable[..., Any]) -> Any:
    """The step of column j to a point beside x + step. Side 0 and side 1 are opposite, and all are inside the bounds.

    They are at unequal distances, so that they cannot agree by symmetry.
    """
    (lower, upper), centre = bounds, x + step
    hair = HAIR * where(abs(centre) < HAIR, 1.0, abs(centre))
    aside = where(side < 1, scattered(j), where(side < 2, -2 * scattered(j), 4 * (scattered(j + 0.5) - 1)))
    up, down = where(x < lower + hair, lower + hair - x, 0.0), where(x > upper - hair, upper - hair - x, 0.0)
    return where(centre - 3 * hair < lower, up, where(centre + 3 * hair > upper, down, step + hair * aside))


def agree(a: Any, b: Any, greatest: Any) -> Any:
    return abs(a - b) <= 1e-4 * abs(a) + 1e-6 * greatest


def scattered(j: Any) -> Any:
    """Numbers near 1, with no pattern that a model would share."""
    return 0.5 + ((j + 1.0) * (j + 2.0) * 0.6180339887498949) % 1


def _exponent(e: Expr) -> float | None:
    return e.args[1].attr if (e.op, e.attr) == ("apply", "pow") and e.args[1].op == "number" else None


def _is_kink(e: Expr) -> bool:
    if e.op == "reduce":  # a frozen maximum only keeps exponentials in range, unless its entries are stored to compare
        return e.attr[1] == "maximum" and (e.args[0].attr != "freeze" or e.args[0].args[0].op == "buffer")
    if e.op != "apply" or (e.written and e.written[2] and e.attr != "root"):  # our own formulas join smoothly
        return False
    terms = e.args[0].args if e.attr in ("sqrt", "pow") and e.args[0].op == "apply" and e.args[0].attr == "add" else ()
    if any(term.op == "number" and term.attr >= SMOOTHING for term in terms):
        return False
    return 0 < (_exponent(e) or 0) < 1 if e.attr == "pow" else e.attr in (*_BRANCHES, *_STEPS, *_ROOTS)


def _branch(e: Expr) -> Expr:
    """What is constant on each smooth piece of e. For a root, it is the distance from its singular point."""
    if e.op == "reduce":
        return e.args[0] == expand_dims(e, e.attr[0])
    if e.attr in ("asin", "acos"):
        return apply("sqrt", 1 - e.args[0] ** 2)
    return _BRANCHES[e.attr](*e.args) if e.attr in _BRANCHES else e


def _crosses(e: Expr, a: Expr, b: Expr) -> Expr:
    ratio = 1.5 if e.op == "apply" and e.attr in _ROOTS else None
    return apply("select", (a > ratio * b) | (b > ratio * a) if ratio else (a < b) | (b < a), 1.0, 0.0)
