"""Stages that an iteration fills in each row, as Newton's method or an integrator does; and their derivatives.

The iteration finds the derivatives too, by the row's inputs that move, its *directions*. A template reads one as

    jet(read of the value, which derivative, *the inputs that move)

whose tangent is the sum of the next jets times the inputs' tangents. So the chain rule sees a formula in a few inputs,
to any order, and never the stage. Once no more derivatives are taken, a jet becomes a read of a stage of its order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from caspar.ir.scalar.node import OPS, Node, Op, is_number, make, total
from caspar.ir.stages import Precomputed, Source, Stage


class Iterated(Protocol):
    """What a stage knows of its iteration."""

    directions: int
    #: The number of values, over all rows.
    count: Node

    def run(self, order: int, operand: Any, size: Callable[[Node], int]) -> Any:
        """The stage's entries, on the host."""


class Inputs(Stage):
    """The operand of a `Solved` stage. It has no derivative."""


@dataclass(eq=False)
class Solved(Stage):
    """It has no rules, and its `operand` holds the inputs. Its values are followed by each `column` of derivatives."""

    equations: Iterated = field(kw_only=True)
    order: int = 0

    @property
    def recipe(self) -> Any:
        return self.equations, self.order

    @staticmethod
    def of(equations: Iterated, order: int, operand: Node | None) -> Solved:
        size = equations.count * columns(equations.directions, order)
        return Solved(size, discrete=True, operand=operand, equations=equations, order=order)


def columns(directions: int, order: int) -> int:
    """How many distinct derivatives there are up to an order, with the value."""
    return math.comb(directions + order, order) if order >= 0 else 0


def column(directions: int, by: Sequence[Any]) -> Any:
    """The number of the derivative by some directions, in descending order: the combinatorial number system."""
    ranks = (math.prod(a + i for i in range(k)) // math.factorial(k) for k, a in enumerate(reversed(by), 1))
    return sum(ranks, columns(directions, len(by) - 1))


def jet(read: Node, by: Sequence[int], inputs: Sequence[Node]) -> Node:
    """The directions are the digits of one number."""
    digits = sum((a + 1) * (len(inputs) + 1) ** k for k, a in enumerate(sorted(by, reverse=True)))
    return make("jet", read, float(digits), *inputs) if inputs else read


def _directions(digits: Node, count: int) -> list[int]:
    rest, found = int(digits.value), []
    while rest:
        rest, digit = divmod(rest, count + 1)
        found.append(digit - 1)
    return found


def _tangent(y: Node, *both: Node) -> Node:
    read, digits, *inputs = y.args
    by, tangents = _directions(digits, len(inputs)), both[len(y.args) + 2 :]
    return total(jet(read, [*by, a], inputs) * d for a, d in enumerate(tangents) if not is_number(d, 0)) * 1.0


def _expand(read: Node, digits: Node, *inputs: Node) -> Node:
    if not (by := _directions(digits, len(inputs))):
        return read
    count = getattr(read.value, "stage", read.value).equations.count
    return _of_order(read.value, len(by)).read(read.args[0] + count * column(len(inputs), by))


_higher: WeakKeyDictionary[Source, dict[Any, Source]] = WeakKeyDictionary()


def _of_order(source: Source, order: int) -> Source:
    stage = source.stage if isinstance(source, Precomputed) else source
    assert isinstance(stage, Solved)
    if order <= stage.order:
        return source
    known, key = _higher.setdefault(source, {}), (order, stage.operand)
    if key not in known:
        new = Solved.of(stage.equations, order, stage.operand)
        known[key] = replace(source, size=new.size, stage=new) if isinstance(source, Precomputed) else new
    return known[key]


OPS["jet"] = Op(tangent=_tangent, expand=_expand)
