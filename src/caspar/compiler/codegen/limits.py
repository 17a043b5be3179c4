"""A family's fixed entries and bounds, in a program."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from caspar.compiler.bound_steps import Directions, GroupLimits, LoadBounds, LoadConstantBounds, LoadFixed
from caspar.compiler.bounds import Bounds, Piece
from caspar.compiler.codegen.kernels import Stages
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.families import Family
from caspar.execution.setup import Setup
from caspar.execution.unknowns import Strip
from caspar.ir.program.language import Buffer, Local, Var, parallel, serial, when
from caspar.ir.scalar.node import F64, FALSE, INT, Node, maximum, minimum, select
from caspar.ir.stages import finish
from caspar.model.axis import Axis
from caspar.model.expr import Expr
from caspar.model.shaping import spread
from caspar.model.symbols import Symbol, named

#: A value that passes its bound by this share of itself is on it.
ROUNDED = 1e-12


class BoundBuffers:
    """A family with neither costs nothing. The host loads the constant bounds, and `tighten` adds the others."""

    def __init__(self, family: Family, bounds: Bounds, setup: Setup, strips: Sequence[Strip] = ()) -> None:
        self.family, self.bounds, self._setup, symbols = family, bounds, setup, family.symbols
        self._directions = Directions(symbols, family.count, strips)
        self.fixed = self.lower = self.upper = None
        if any(symbol.fixed is not None for symbol in symbols):
            self.fixed = Buffer("fixed", INT, given=True)
            setup.step(
                LoadFixed(self._directions, self.fixed), named(x.fixed for x in symbols if isinstance(x.fixed, Expr))
            )
        if any(symbol in bounds for symbol in symbols):
            self.lower, self.upper = (Buffer(name, F64, family.count, given=True) for name in ("lower", "upper"))
            self._arrange(self.lower, self.upper)

    def _arrange(self, *ends: Buffer) -> None:
        symbols, constant = self.family.symbols, dict[Symbol, list[Piece]]()
        self._moving: list[Piece] = []
        for symbol, start in zip(symbols, accumulate((symbol.size for symbol in symbols), initial=0)):
            constant[symbol] = []
            for piece in self.bounds.pieces(symbol):
                if named([piece.limit]):
                    self._moving.append(piece._replace(entries=start + piece.entries))
                else:
                    constant[symbol].append(piece)
        self._constant = [Buffer(end.name, F64, given=True) for end in ends] if self._moving else ends
        self._setup.step(LoadConstantBounds(self._directions, self._constant, constant))

    def tighten(self, model: LoweredProblem, excess: Var | None) -> None:
        """Evaluate the limits that depend on parameters. A table lists those of each entry: below, above and equal.

        With an `excess`, an equality overrules the others, and that rises to how far it lies outside them.
        """
        if not self._moving:
            return
        limits = [spread(x.limit, tuple(map(Axis, x.entries.shape))) for x in self._moving]
        (values,) = Stages(self._setup).run(finish([model.stage(limits)]), {})
        first, place = Buffer("first", INT, given=True), Buffer("place", INT, given=True)
        self._setup.step(GroupLimits(first, place, self._moving, self.family.count))
        assert self.lower and self.upper
        with parallel(self.family.count) as j:
            lower, upper = ends = [Local(F64, constant[j]) for constant in self._constant]
            for k, (end, tighter) in enumerate(zip(ends, (maximum, minimum))):
                with serial(first[3 * j + k], first[3 * j + k + 1]) as at:
                    end.set(tighter(end, values[place[at]]))
            if excess is not None:
                with serial(first[3 * j + 2], first[3 * j + 3]) as at, when(lower > upper):
                    value = values[place[at]]
                    excess.raise_to(select(lower - upper > ROUNDED * abs(value), lower - upper, 0.0))
                    lower.set(value)
                    upper.set(value)
            self.lower[j], self.upper[j] = lower, upper

    def active_set(self, i: Node, entries: Sequence[Node], gradient: Sequence[Node]) -> list[Node]:
        """Which directions of block i stay put: the fixed, and those at a bound that the gradient pushes against."""
        active = []
        for k, (x, slope) in enumerate(zip(entries, gradient)):
            at, stays = i * self.family.dof + k, FALSE
            if self.lower and self.upper:
                low, high = x <= self.lower[at], x >= self.upper[at]
                stays = (low & (slope >= 0)) | (high & (slope <= 0)) | (low & high)
            active.append(stays | ~self.fixed[at].eq(0) if self.fixed else stays)
        return active

    def move(self, i: Node, entries: Sequence[Node], step: Sequence[Node]) -> list[Node]:
        """Block i after a step, within its bounds."""
        family, moved = self.family, self.family.retract(entries, step)
        if self.lower and self.upper:
            at = i * family.dof
            return [minimum(maximum(x, self.lower[at + k]), self.upper[at + k]) for k, x in enumerate(moved)]
        return moved


class HostBoundBuffers(BoundBuffers):
    """For blocks that set-up lays out. The host loads all bounds, and moves the start within them."""

    def _arrange(self, *ends: Buffer) -> None:
        self._setup.step(LoadBounds(self._directions, ends, self.bounds), self.bounds.parameters)
