"""The parts of the rates that depend on the time but not on the state, and where each may hide a pulse.

A function has its features at known values of its argument: exp and tanh near zero, sin at every turn, and 1/x at each
order of magnitude. So a step may pass over only so much of each argument's range. Every part is then close to a
polynomial of low degree, and samples show all that it does.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import partial, reduce
from typing import NamedTuple

from caspar.compiler.implicit.equations import Equations
from caspar.compiler.implicit.poles import factors, has_pole
from caspar.compiler.implicit.rounding import EPS
from caspar.compiler.implicit.switches import STEPS, with_kinks
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F64, FALSE, OPS, REAL, TRUE, Node, cast, make, maximum, minimum, node_of, select
from caspar.ir.stages import Stage, sources, stages

#: How much of an argument a step may pass over, near a feature; and if the result is itself such an argument.
ROOM, NESTED_ROOM = 8.0, 1.0
#: A wave's phase may move so far. An exponent up to LOW_POWER gives a polynomial of low degree.
TURN, LOW_POWER = 3.0, 4.0
#: Beyond these arguments, a function is level in float64. A power counts as zero below exp(-NEGLIGIBLE).
LEVEL = {"tanh": 20.0, "erf": 6.0, "erfc": 28.0, "ndtr": 40.0}
LEVEL |= dict.fromkeys(("exp", "expm1", "logistic", "cosh", "sinh", "logaddexp"), 750.0)
NEGLIGIBLE = 50.0

_POLYNOMIAL = ("add", "sub", "neg", "mul", "square", "select", "cast", "read", "eq", "and", "or", "not")
_WAVES, _SCALE_FREE = ("sin", "cos", "tan", "j0", "j1"), ("log", "log10", "sqrt", "root", "pow")
_MONOTONE = "exp expm1 log log10 log1p sqrt root tanh erf erfc ndtr logistic atan sinh asinh".split()  # noqa: SIM905


class Shape(IntEnum):
    """Of a formula of the time, between two switches."""

    CONSTANT = 0
    STRAIGHT = 1
    MONOTONE = 2
    CURVED = 3


class Watch(NamedTuple):
    """`is_rough` takes the least and greatest value of `argument` in a step, and then the `others` at its start."""

    argument: Node
    #: Whether the rates use it at some time.
    live: Node
    is_rough: Callable[..., Node]
    others: tuple[Node, ...] = ()
    #: Whether a zero that the samples show is left to the error's estimate. There is no scale to resolve it on.
    may_vanish: bool = False


class Forcing:
    """`modes` are constant between the switches, and `watches` say if a step is too long for what lies between."""

    def __init__(self, equations: Equations) -> None:
        nested = [x for stage in stages(sources(equations.formula)) for x in stage.roots]
        roots = walk.transform(walk.transform([*equations.formula, *nested], _expanded), with_kinks)
        order = walk.nodes(roots)
        free = walk.dependents(
            order, lambda x: x.op == "read" and (x.value is equations.state or isinstance(x.value, Stage))
        )
        self._shapes = {equations.time.read(0): Shape.STRAIGHT}
        parts = [x for x in order if x not in free and x.op not in _POLYNOMIAL and any(map(self.shape, x.args))]
        live = _liveness(roots, order, free, parts) if parts else {}
        self.modes = [select(live[x], _mode(x), 0.5) for x in parts if x.op in STEPS]
        curved = [watch.argument for x in parts for watch in self._watches(x, TRUE, ROOM)]
        inner = set(walk.nodes(x for x in curved if self.shape(x) == Shape.CURVED))
        self.watches = [w for x in parts for w in self._watches(x, live[x], NESTED_ROOM if x in inner else ROOM)]

    def shape(self, formula: Node) -> Shape:
        for x in walk.nodes([formula], self._shapes):
            if x not in self._shapes:
                self._shapes[x] = _shape(x, [self._shapes[arg] for arg in x.args])
        return self._shapes[formula]

    def _watches(self, x: Node, live: Node, room: float) -> Iterator[Watch]:
        if x.op in STEPS:
            if self.shape(x.args[0] - x.args[1] if x.args[1:] else x.args[0]) == Shape.CURVED:
                yield Watch(_switching(x) if x.args[1:] else x.args[0], live, partial(_may_switch, x.op))
            return
        for k, argument in enumerate(x.args):
            if node_of(has_pole(x, k)) is not FALSE and x.op != "tan":
                for factor in walk.postorder([argument], factors):
                    if self.shape(factor) and not factors(factor) and not self._is_exponential(factor):
                        yield _scale_free(factor, live & has_pole(x, k), room)
        first, last = x.args[0], x.args[-1]
        if x.op in _SCALE_FREE and self.shape(first) > Shape.STRAIGHT and not self._is_exponential(first):
            whole = (last % 1).eq(0) if x.op == "pow" else FALSE
            yield _scale_free(first, live & ~whole, room)
        if x.op == "pow" and self.shape(last):
            yield Watch(last * make("log", first), live, partial(_nears_feature, LEVEL["exp"], room))
        elif x.op == "pow":
            yield Watch(first, live & (abs(last) > LOW_POWER), partial(_steepens, room), (last,))
        elif x.op in ("hypot", "atan2"):
            yield _scale_free(first * first + last * last, live, room)
        elif x.op in _WAVES:
            yield Watch(first, live, lambda low, high: high - low > min(room, TURN))
        elif x.op not in ("div", "reciprocal", *_SCALE_FREE):
            for argument in [first - last] if x.op == "logaddexp" else x.args:
                yield Watch(argument, live, partial(_nears_feature, LEVEL.get(x.op, math.inf), room))

    def _is_exponential(self, x: Node) -> bool:
        """Whether it is a sum of exponentials, whose own arguments say where its features are."""
        linear = ("add", "sub", "neg", "mul")
        terms = walk.postorder([x], lambda y: y.args if y.op in linear else ())
        return all(y.op in (*linear, "exp", "expm1", "cosh", "sinh") or not self.shape(y) for y in terms)


def _shape(x: Node, shapes: list[Shape]) -> Shape:
    most, alone = max(shapes, default=Shape.CONSTANT), sum(map(bool, shapes)) == 1
    if not most or x.op in STEPS or x.type < REAL:
        return Shape.CONSTANT
    if x.op in ("neg", "cast", "select") or (alone and (x.op == "mul" or (x.op == "div" and shapes[0]))):
        return most
    if x.op in ("add", "sub") and (alone or most == Shape.STRAIGHT):
        return most
    return max(most, Shape.MONOTONE) if x.op in _MONOTONE else Shape.CURVED


def _expanded(x: Node) -> Node:
    op = OPS.get(x.op)
    return op.expand(*x.args) if op and op.expand and x.op != "pow" else x


def _liveness(roots: Sequence[Node], order: Sequence[Node], free: set[Node], parts: list[Node]) -> dict[Node, Node]:
    """When each node counts. A branch that is not taken does not, nor a wave whose envelope is zero."""
    periodic = {x for x in parts if x.op in (*_WAVES, "floor", "ceil", "round")}
    endless, needed = (walk.dependents(order, own.__contains__) for own in (periodic, set(parts)))
    uses: dict[Node, list[Node]] = defaultdict(list, {root: [TRUE] for root in roots})
    live: dict[Node, Node] = {}
    for x in filter(needed.__contains__, reversed(order)):
        live[x] = reduce(Node.__or__, dict.fromkeys(uses[x]))
        for k, argument in enumerate(x.args):
            counts, other = TRUE, x.args[0 if k else -1]
            if x.op == "select" and k and other not in free:
                counts = other if k == 1 else ~other
            elif x.op == "mul" and argument in endless and other not in endless and other not in free:
                counts = ~other.eq(0)
            uses[argument].append(live[x] & counts)
    return live


def _switching(x: Node) -> Node:
    """A comparison's function. It is shifted beyond rounding, so that sides which stay equal do not flicker."""
    a, b = x.args
    return a - b + (4 if x.op == "lt" else -4) * EPS * (abs(a) + abs(b))


def _mode(x: Node) -> Node:
    return cast(make(x.op, _switching(x), 0.0) if x.args[1:] else x, F64)


def _may_switch(op: str, low: Node, high: Node) -> Node:
    low, high = (cast(make(op, x, 0.0) if op in ("lt", "le") else make(op, x), F64) for x in (low, high))
    return abs(high - low) > 0


def _distance(low: Node, high: Node) -> Node:
    """From zero."""
    return maximum(maximum(low, -high), 0.0)


def _nears_feature(level: float, room: float, low: Node, high: Node) -> Node:
    """Away from zero, the room grows in proportion. So a narrow pulse is reached in few steps."""
    low, high = (minimum(maximum(x, -level), level) for x in (low, high))
    return high - low > room + _distance(low, high) / 2


def _scale_free(argument: Node, live: Node, room: float) -> Watch:
    return Watch(argument, live, lambda low, high: high - low > room * _distance(low, high), may_vanish=True)


def _steepens(room: float, low: Node, high: Node, exponent: Node) -> Node:
    """A high power is the exponential of this."""
    a, b = (exponent * make("log", x) for x in (_distance(low, high), maximum(-low, high)))
    return _nears_feature(NEGLIGIBLE, room, minimum(a, b), maximum(a, b))
