"""Whether a solution rests on a kink, where the smooth optimality conditions do not describe it.

At a minimum, Newton's step δ on the smooth conditions promises a fall of ½·δᵀHδ that cannot be had. If kinks hold the
point, δ crosses them, and their changes of slope add at least that much to the Lagrangian. Both are in the cost's unit.
A point that is exactly on a kink may have no slope to make a step of, so that is tested apart.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from caspar.errors import ModelError
from caspar.ir.scalar.node import Node, Scalar, const, maximum, node_of, select, total
from caspar.model.axis import Axis
from caspar.model.constraints import Constraint, Formulation
from caspar.model.elementwise import where
from caspar.model.expr import Expr, Formula, apply, place_of, replace, walk
from caspar.model.norms import square_of_norm, squared_entries
from caspar.model.printing import brief
from caspar.model.reductions import Sum, greatest, norm
from caspar.model.symbols import Offset

#: Of δᵀHδ. A kink that holds the point adds a half or more, and a jump in curvature alone a quarter or less.
HOLDING = 0.4
#: A slack below this part of its constraint's two sides is none.
TIGHT = 1e-6

Moves = Mapping[Expr, Expr]


class Kinks:
    """Those that the unknowns reach, in `groups`: one for each operation in the source."""

    def __init__(self, problem: Formulation) -> None:
        self._problem, self._rows = problem, problem.rows
        self._parts, moving, unsquared = walk(self._rows), set[Expr](problem.variables), set(self._rows)
        for e in self._parts:
            moving.update([] if moving.isdisjoint(e.args) else [e])
            unsquared.update(() if _is_power(e) else e.args)
        groups: dict[Any, list[Expr]] = {}
        for e in self._parts:
            if e in moving and e in unsquared and _is_kink(e) and (e.attr != "select" or e.args[0] in moving):
                groups.setdefault((place_of(e), e.op == "apply" and e.attr), []).append(e)
        self.groups = list(groups.values())
        #: The slopes of `rows` by this are what each group's crossings add, and then each group's weight on its ties.
        self.marks = Offset("kinks", (Axis(2 * len(groups)),))

    def rows(self, newton: Moves, aside: Moves) -> list[Expr]:
        """The objective and the gaps, given the unknowns after Newton's step, and after any step of the free ones."""
        number = {e: k for k, group in enumerate(self.groups) for e in group}
        operands = {e: _operands(e) for e in number}
        roots = [*(a for own in operands.values() for a in own), *self._rows]
        after, beside = (dict(zip(roots, replace(roots, moves))) for moves in (newton, aside))
        marked: dict[Expr, Expr] = {}
        for e in self._parts:
            if any(arg in marked for arg in e.args):
                marked[e] = Formula(e.op, [marked.get(arg, arg) for arg in e.args], e.attr, e.axes)
            if e in number:
                here, k = operands[e], number[e]
                jump, tie = _jump(e, here, [after[a] for a in here]), _tie(e, beside[here[0]])
                marked[e] = marked.get(e, e) + self.marks[k] * jump + self.marks[len(self.groups) + k] * tie
        objective, *gaps = (marked.get(row, row) for row in self._rows)
        constraints = self._problem.constraints
        return [objective, *(where(_is_active(c, after[c.gap]), gap, 0) for c, gap in zip(constraints, gaps))]

    def refusal(self, group: int, what: str) -> ModelError:
        e = self.groups[group][0]
        return ModelError(
            f"There is no {what} here: the solution rests on the kink of {brief(e)}, written at {place_of(e)}. Write "
            "that with a slack unknown and constraints, such as t >= a and t >= -a for abs(a), or smooth it"
        )


def holding(slopes: Sequence[Scalar], decrement: Scalar) -> Node:
    """The number of a group that holds the point, or -1, from the Lagrangian's slopes by `marks` and from δᵀHδ."""
    count = len(slopes) // 2
    added, found = [maximum(slope, 0.0) for slope in slopes[:count]], const(-1.0)
    held = total(added) > HOLDING * abs(node_of(decrement))
    for k, (own, tied) in enumerate(zip(added, slopes[count:])):
        found = select((held & (count * own >= 0.5 * total(added))) | (abs(node_of(tied)) > 0), float(k), found)
    return found


def scattered(j: Any) -> Any:
    """Small numbers with no pattern that a model would share."""
    return 1e-3 * (0.5 + ((j + 1.0) * (j + 2.0) * 0.6180339887498949) % 1)


def _is_power(e: Expr) -> bool:
    """The square of a kink at zero has none."""
    return (e.op, e.attr) == ("apply", "pow") and e.args[1].op == "number" and e.args[1].attr >= 2


def _is_kink(e: Expr) -> bool:
    if e.op == "reduce":  # a frozen maximum only keeps exponentials in range, unless its entries are stored to compare
        return e.attr[1] == "maximum" and (e.args[0].attr != "freeze" or e.args[0].args[0].op == "buffer")
    if e.op != "apply" or e.attr == "root":
        return e.attr == "root"
    own = not e.written[2] if e.written else e.attr != "select"  # branches in our own formulas join smoothly
    return own and (e.attr in ("abs", "maximum", "minimum", "select") or square_of_norm(e) is not None)


def _operands(e: Expr) -> Sequence[Expr]:
    """For a norm, its entries along a last axis, or the norm alone if those cannot be seen."""
    if e.op == "reduce" or e.attr in ("abs", "maximum", "minimum", "select"):
        return e.args
    square = square_of_norm(e)
    return [e if square is None or (entries := squared_entries(square)) is None else entries]


def _jump(e: Expr, here: Sequence[Expr], there: Sequence[Expr]) -> Any:
    """e after the step, less what it would be had it stayed on its branch."""
    a, moved = here[0], there[0]
    if e.op == "reduce":
        return greatest(moved, e.attr[0]) + _among_winners(e, -moved)
    if e.attr == "select":
        return where(*there) - where(a, *there[1:])
    if e.attr in ("maximum", "minimum"):
        return apply(e.attr, *there) - where(a >= here[1] if e.attr == "maximum" else a <= here[1], *there)
    if e.attr == "abs":
        return abs(moved) - apply("sign", a) * moved
    return 0 if a is e else where(Sum(a * moved, -1) < 0, norm(moved, -1) - Sum(a * moved, -1) / e, 0)


def _tie(e: Expr, moved: Expr) -> Any:
    """Whether e is exactly on its kink, and free to leave it. One of two branches has a one-sided slope there."""
    if e.op == "reduce":
        return _among_winners(e, moved) != -_among_winners(e, -moved)
    if e.attr in ("maximum", "minimum", "select"):
        return 0
    return (e == 0) & ((moved if moved.ndim == e.ndim else Sum(abs(moved), -1)) != 0)


def _among_winners(e: Expr, values: Expr) -> Expr:
    """The greatest of the values at the entries that attain the maximum e."""
    (a,), over = e.args, e.attr[0]
    return greatest(where(a == greatest(a, over, keepdims=True), values, -math.inf), over)


def _is_active(constraint: Constraint, after: Expr) -> Any:
    """An interior point leaves every row some multiplier. One counts if it has no slack, or the step takes half."""
    lesser, greater = constraint.condition.args
    tight = constraint.gap >= -TIGHT * (abs(lesser) + abs(greater))
    return constraint.equality or tight | (after >= constraint.gap / 2)
