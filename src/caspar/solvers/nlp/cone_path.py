"""How the unknowns of the cones start and move.

The slope and the curvature of ‖v‖²/t depend on the direction u = v/t. On the way to the apex t falls a hundredfold in
one step, and along a straight line any error in u would grow as much. So the step is bent: u itself takes Newton's step
for t·u = v, and stays within the unit ball. What that leaves over goes into v = a, which is linear in v.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from caspar.execution.setup import found_size
from caspar.execution.steps import Put, SetSizes
from caspar.ir.program.language import Buffer, Local, Var, parallel, serial, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import F64, INT, Node, maximum, select, sqrt
from caspar.model.epigraph import Epigraph
from caspar.solvers.nlp.kkt.model import Model


class ConePath:
    def __init__(self, cones: Epigraph, model: Model) -> None:
        self.model = model
        #: The first column of the cones' unknowns, their number, and that of the cones with a v.
        self.column, self.size, self.count = found_size(), found_size(), found_size()
        #: The number of all t.
        self.heights = found_size()
        #: The column at which each v begins; and whether each row is one of `Epigraph.outer`.
        self.first, self.outer = Buffer("first", INT, given=True), Buffer("outer", INT, given=True)
        column = 0 if cones.unknowns is None else model.point.segments[0].offsets[cones.unknowns]
        sizes = {self.column: column, self.size: cones.cone_size, self.count: len(cones.widths)}
        model.setup.step(SetSizes(sizes | {self.heights: cones.heights}))
        model.setup.step(Put(self.first, column + cones.heights + np.r_[0, np.cumsum(cones.widths)]))
        model.mark_rows(self.outer, [c in cones.outer for c in cones.problem.constraints])

    def is_curved(self, row: Node) -> Node:
        """Whether a row is some ‖v‖²/t <= t."""
        return (row >= self.model.constraints - self.count) & (row < self.model.constraints)

    def has_column(self, j: Node) -> Node:
        return (j >= self.column) & (j < self.column + self.size)

    def enter(self, w: Vector, unit: Vector, is_warm: Callable[[], Node], least: Var) -> None:
        """Cold, go one unit inside each cone. Warm, go out along the point's ray until t is `least` units."""
        with parallel(self.count, self.size) as i:
            t, room, warm = w[self.column + i], unit[self.column + i], is_warm()
            growth = Local(F64, select(warm, maximum(least * room / t, 1), 1.0))
            w[self.column + i] = select(warm, t * growth, t + room)
            with serial(self.first[i], self.first[i + 1]) as j:
                w[j] *= growth
        with when(~is_warm()), parallel(self.heights - self.count) as i:
            w[self.column + self.count + i] += unit[self.column + self.count + i]

    def bend(self, w: Vector) -> None:
        """Correct each v of the trial point, which is on a straight line from w."""
        trial = self.model.trial
        with parallel(self.count, self.size) as i:
            t, new_t, before, after = w[self.column + i], trial[self.column + i], Local(F64), Local(F64)
            with serial(self.first[i], self.first[i + 1]) as j:
                u = w[j] / t
                # du = (dv - u·dt)/t would overshoot where t grows, and there the straight line is the better.
                trial[j] = new_u = u + (trial[j] - u * new_t) / maximum(t, new_t)
                before.set(before + u * u)
                after.set(after + new_u * new_u)
            most = maximum(before, 1)  # restoration may have left it outside
            length = Local(F64, new_t * sqrt(most / maximum(after, most)))
            with serial(self.first[i], self.first[i + 1]) as j:
                trial[j] *= length
