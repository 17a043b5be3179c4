"""A proof that a cost lies nowhere below its tangent plane at one point.

Let each operation be linear, convex or concave. If the cost's derivative by a convex one is not negative, or that by a
concave one not positive, its tangent can take its place without raising the cost. Do so from the last to the first.
The signs are found at the point, so they may depend on any data.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from caspar.compiler.autodiff.stages import Derivatives
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import ONE, Node, const, remake, select
from caspar.ir.stages import Loop, Rule, Source, Stage, Zeros, rewrite, row_count, row_number, runtime_size, stages

CONVEX = ("exp", "expm1", "logaddexp", "square", "cosh", "abs", "hypot", "maximum")
CONCAVE = ("log", "log1p", "log10", "sqrt", "log_ndtr", "minimum")
LINEAR = ("add", "sub", "neg", "opaque", "robust")


class NotComposed(Exception):
    """An operation is of none of the three kinds."""


def is_composed(cost: Stage, unknowns: Container[Source]) -> bool:
    """Whether each operation on the unknowns is linear, convex or concave."""
    try:
        for rule in (rule for stage in stages([cost]) if stage.smooth for rule in stage.rules):
            _curved(rule.values, unknowns)
    except NotComposed:
        return False
    return True


def wrong_signs(derivatives: Derivatives, cost: Stage) -> Stage | None:
    """How many operations spoil the proof; or None, if the cost's form does."""
    (cost,), nudges = rewrite([cost], lambda read: read), Zeros(const(0))
    for stage in filter(derivatives.is_active, stages([cost])):
        try:
            stage.rules = [_nudged(rule, _curved(rule.values, {derivatives.step}), nudges) for rule in stage.rules]
        except NotComposed:
            return None
    slopes, k = Derivatives(nudges, 0).vjp(cost, lambda _: ONE), Loop.over(nudges.size)
    return Stage(runtime_size(1), [Rule((k,), (const(0),), (select(slopes.read(k.index) >= 0, 0.0, ONE),))])


def _nudged(rule: Rule, curved: dict[Node, int], nudges: Zeros) -> Rule:
    """With a nudge of zero added to each convex operation, and taken from each concave one."""
    if curved and (len(rule.loops) > 1 or rule.direction):  # those would take a nudge for each entry of a matrix
        raise NotComposed
    row = row_number(rule.loops)
    new: dict[Node, Node] = {}
    for x in walk.nodes(rule.roots):
        new[x] = remake(x, [new[arg] for arg in x.args]) if x.args else x
        if x in curved:
            new[x] += curved[x] * nudges.read(nudges.size + row)
            nudges.size += row_count(rule.loops)
    return rule.with_roots([new[x] for x in rule.roots])


def _curved(values: Sequence[Node], unknowns: Container[Source]) -> dict[Node, int]:
    """The convex operations with 1, and the concave ones with -1. A frozen value may only shift others."""
    order = walk.postorder(values, _arguments)
    moving = walk.dependents(
        walk.nodes(values), lambda x: x.op == "read" and (isinstance(x.value, Stage) or x.value in unknowns)
    )
    active, curved = set[Node](), dict[Node, int]()
    for x in order:
        if x.op == "read" and x in moving and getattr(x.value, "smooth", True) and moving.isdisjoint(x.args):
            active.add(x)
        elif x.op != "freeze" and ((x.op == "read" and x.args[0] in moving) or not active.isdisjoint(_arguments(x))):
            active.add(x)
            if x.op in CONVEX + CONCAVE:
                curved[x] = 1 if x.op in CONVEX else -1
            elif not _is_linear(x, [arg in moving for arg in x.args]):
                raise NotComposed
    return curved


def _arguments(x: Node) -> Sequence[Node]:
    """The logarithms of σ(a) and of 1 - σ(a) are concave in a."""
    inner = x.args[0].args[0] if x.op == "log1p" and x.args[0].op == "neg" else x.args[0] if x.op == "log" else x
    return inner.args if inner.op == "logistic" else () if x.op == "freeze" else x.args


def _is_linear(x: Node, moves: list[bool]) -> bool:
    if x.op in ("mul", "gate"):
        return not all(moves)
    return x.op in LINEAR or (x.op == "div" and not moves[1]) or (x.op == "select" and not moves[0])
