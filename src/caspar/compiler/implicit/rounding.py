"""How far rounding may move the rates. No step is asked to be more exact than that.

Near an equilibrium, a state can be far smaller than the terms whose difference drives it, as a speed is beside thrust
and weight. Its relative tolerance is then out of reach.
"""

from __future__ import annotations

from collections.abc import Callable

from caspar.compiler.implicit.equations import Equations
from caspar.compiler.implicit.poles import has_pole
from caspar.compiler.implicit.row import Row, Slice, each
from caspar.ir.program.language import serial
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import OPS, REAL, ZERO, Node, finite, minimum, select
from caspar.ir.stages import Source

EPS = 2.0**-52
#: Noise is followed through so many states, as from an acceleration to a speed and to a position.
LINKS = 3
#: A pole magnifies rounding without limit. Only this much counts as noise, or a step could pass through the pole.
NEAR_POLE = 1e-12


class Rounding:
    def __init__(self, row: Row) -> None:
        self._row, self._states = row, row.of_order(0)
        self._in_rates, (self._source, self.in_states) = row.allocate(row.n), row.stored(row.n)

    def forget(self) -> None:
        with each(self._states) as i:
            self._in_rates[i] = 0.0

    def spread(self, response: Callable[[Node], Node]) -> None:
        """Set `in_states`, for a step that moves state i by `response(i)` for each unit of error in its rate."""
        with each(self._states) as i:
            noise = self._in_rates[i] * response(i)
            self.in_states[i] = select(finite(noise), noise, 0.0)

    def measure(self, y: Slice, time: Node, response: Callable[[Node], Node]) -> None:
        equations = self._row.equations
        self.forget()
        with serial(0, LINKS):
            self.spread(response)
            for i, x in enumerate(self._row.values(_bounds(equations, self._source), y, time)):
                self._in_rates[i] = x


def _bounds(equations: Equations, noise: Source) -> list[Node]:
    """Wilkinson's running error bound. What is the same at every step is no noise, however it was rounded."""
    errors: dict[Node, Node] = {}
    for x in walk.nodes(equations.formula):
        if x.op == "read" and x.value in (equations.state, equations.time):
            errors[x] = EPS * abs(x) + (noise.read(x.args[0]) if x.value is equations.state else 0)
        elif x.op == "select" and not errors.keys().isdisjoint(x.args):
            errors[x] = select(x.args[0], *(errors.get(arg, ZERO) for arg in x.args[1:]))
        elif x.type >= REAL and x.op in OPS and (rule := OPS[x.op].tangent) and not errors.keys().isdisjoint(x.args):
            errors[x] = EPS * abs(x)
            for k, arg in enumerate(x.args):
                if arg in errors:
                    passed = abs(rule(x, *x.args, *(errors[arg] if j == k else ZERO for j in range(len(x.args)))))
                    errors[x] += select(has_pole(x, k), minimum(passed, NEAR_POLE * abs(x)), passed)
    return [errors.get(root, ZERO) for root in equations.formula]
