"""The probe as a program of its own, for a method that seldom needs it and should not pay for compiling it."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.backends.base import Backend
from caspar.graph.node import TRUE, building
from caspar.model.constraints import Formulation
from caspar.model.symbols import Symbol
from caspar.program.language import Program, Var, when
from caspar.solvers.objective import Objective, as_stage
from caspar.solvers.probe import Probe
from caspar.solvers.progress import Progress
from caspar.terms.intake import move_inside, take_in
from caspar.terms.lowered import Lowered
from caspar.terms.packing import split
from caspar.terms.point import Point
from caspar.terms.setup import Setup


class Escape:
    def __init__(self, problem: Formulation, backend: Backend) -> None:
        self._problem, self._backend = problem, backend
        with building():
            model = Lowered(problem)
            cost, self._setup = as_stage(model.scalar(problem.objective)), Setup(model.lowering.equal_sizes)
            with Program(backend.lanes) as self._program:
                self._progress, self._point = Progress(), Point(model, self._setup)
                f = Objective(self._point, cost)
                self._probe = Probe(f, self._progress)
                self._progress.resume()
                f.attempt(0)
                f.advance()
                self._probe(self._progress.tol * abs(f.cost))
                with when(self._probe.found):
                    f.advance()
                take_in(self._setup, lambda: TRUE, lambda: move_inside(self._point, Var()))
            self._executable = backend.compile(self._program)

    def lower_than(
        self, point: Mapping[Any, np.ndarray], values: Mapping[Any, np.ndarray], tol: float, seconds: float
    ) -> dict[Symbol, np.ndarray] | None:
        """A point whose cost is lower by more than the share `tol`, if second derivatives lead to one."""
        parameters = {
            x: values[x] if self._backend.gpu is not None else on_host(values[x]) for x in self._problem.parameters
        }
        bound = self._setup.bind(self._program, self._executable, self._backend, parameters)
        space = bound.space
        space.variables().fill(0)
        space[self._progress.tol], space[self._progress.time_limit] = tol, seconds
        with space.memory.active():
            for segment in self._point.segments:
                space.fill(segment.x, [on_host(point[x]) for x in segment.family.symbols])
            space.run()
            found = (split(space.get(segment.x), segment.family.symbols) for segment in self._point.segments)
            return dict(chain(*found)) if space[self._probe.found] else None
