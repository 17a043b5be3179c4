"""A manifold's retraction, lowered: as one template for a point if it fits in one, and else as stages over all."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from caspar.compiler.lower.lowering import Lowering
from caspar.errors import ModelError
from caspar.ir.scalar.node import Node, const, leaf
from caspar.ir.stages import Source, Stage, reads, reread, rewrite
from caspar.model.axis import SHORT
from caspar.model.elementwise import where
from caspar.model.expr import Expr
from caspar.model.symbols import Manifold, Symbol, named

Reader = Callable[[Node], Node]


def template(manifold: Manifold, entries: list[Node], step: list[Node]) -> list[Node] | None:
    """One point after a step, unless the point is long or the formula needs loops or tables."""
    if manifold.size > SHORT:
        return None
    x, delta = Symbol("x", manifold.size), Symbol("step", manifold.dof)
    lowering = Lowering([delta])
    moved = _closed(manifold.move(x, delta), x, delta)
    leaves = {lowering.source(x): entries, lowering.source(delta): step}
    roots = [lowering.entry(moved, (const(k),)) for k in range(manifold.size)]
    if any(read.value not in leaves or read.args[0].op != "const" for read in reads(roots)):
        return None
    return reread(roots, lambda read: leaves[read.value][read.args[0].value])


def any_staged(symbols: Iterable[Symbol]) -> bool:
    """Whether some of the symbols move by stages."""
    manifolds = dict.fromkeys(symbol.manifold for symbol in symbols if symbol.manifold)
    return any(m.size > SHORT or template(m, [leaf()] * m.size, [leaf()] * m.dof) is None for m in manifolds)


class StagedRetraction:
    """Stages that hold some points after their steps. Each call makes new ones, which read through its arguments."""

    def __init__(self, manifold: Manifold, points: int) -> None:
        rows = () if points == 1 else (points,)
        x, step = Symbol("x", (*rows, manifold.size)), Symbol("step", (*rows, manifold.dof))
        lowering = Lowering([step])
        moved = where(abs(step).sum(-1, keepdims=True) == 0, x, manifold.move(x, step))
        self._moved, self._nudged = (lowering.stage([_closed(e, x, step)]) for e in (moved, manifold.nudge(x, step)))
        self._inputs = lowering.source(x), lowering.source(step)

    def moved(self, x: Reader, step: Reader) -> Stage:
        """For a step of any length. A point that does not move keeps its bits."""
        return self._reading(self._moved, x, step)

    def nudged(self, x: Reader, step: Reader) -> Stage:
        """For derivatives at a step of zero."""
        return self._reading(self._nudged, x, step)

    def _reading(self, stage: Stage, *readers: Reader) -> Stage:
        own: dict[Source, Reader] = dict(zip(self._inputs, readers))
        return rewrite([stage], lambda read: own[read.value](read.args[0]) if read.value in own else read)[0]


def _closed(moved: Expr, *arguments: Symbol) -> Expr:
    for other in set(named([moved])) - set(arguments):
        raise ModelError(f"A manifold's retract may use only its arguments and constants, but it uses {other.name!r}")
    return moved
