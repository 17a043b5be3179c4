"""A primal-dual interior-point method with exact sparse derivatives, for any smooth problem."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.backends.base import Backend
from caspar.graph.node import Type
from caspar.model.constraints import Formulation
from caspar.model.symbols import Symbol
from caspar.solvers.interior_point.algorithm import InteriorPointLoop
from caspar.solvers.interior_point.cones import Cones
from caspar.solvers.interior_point.iterate import Iterate
from caspar.solvers.interior_point.model import Model
from caspar.solvers.interior_point.newton import Newton
from caspar.solvers.method import Method
from caspar.solvers.progress import Progress
from caspar.terms.lifting import Functions
from caspar.terms.lowered import Lowered
from caspar.terms.setup import Binding, Setup

#: From this many unknowns on, a GPU is quicker.
GPU_UNKNOWNS = 50_000
#: An inequality, but never a bound, is eased by this much, so that one with no interior (x² <= 0) gets one.
EASING = 1e-10


class InteriorPoint(Method):
    name, linear_solver, defaults = "interior-point", "ldlt", (3000, 1e-8)

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.cones = Cones(problem)
        self.problem, self.model = self.cones.problem, Lowered(self.cones.problem)
        self.functions = Functions(self.model, problem.objective, [c.gap for c in self.problem.constraints])

    def prefers_gpu(self) -> bool:
        return sum(symbol.size for symbol in self.problem.variables) >= GPU_UNKNOWNS

    def stage(self, progress: Progress, setup: Setup, backend: Backend, real: Type) -> None:
        self.iterate = Iterate(Model(self.functions, setup))
        self.loop = InteriorPointLoop(self.iterate, Newton(self.iterate, setup), progress)
        setup.step(self._mark_inequalities)
        self.loop.stage()

    def _mark_inequalities(self, bound: Binding) -> None:
        data = bound.data
        counts = [math.prod(data.size(axis.size) for axis in c.gap.axes) for c in self.problem.constraints]
        bound.notes[self] = np.repeat(np.array([not c.equality for c in self.problem.constraints], bool), counts)

    def load(self, bound: Binding, start: Mapping[Any, np.ndarray], memory: Mapping[str, np.ndarray]) -> None:
        it, model, space, inequality = self.iterate, self.iterate.model, bound.space, bound.notes[self]
        n, m, values = space.size(model.n), space.size(model.m), bound.data.values
        multipliers, z = memory.get("multipliers", np.zeros(0)), memory.get("bounds", np.zeros((2, 0)))
        warm = space[self.loop.warm] = len(multipliers) == m and z.shape[1] == n
        start = {**start, **self.cones.start({**values, **start}, warm)}
        model.point.load(bound, start)
        w, lower, upper = table = np.zeros((3, n + m))
        lower[:n], upper[:n] = -np.inf, np.inf
        table[:, : model.point.columns] = model.start(start, values)
        slacks = n + np.flatnonzero(inequality)
        lower[slacks], upper[slacks] = -np.inf, EASING
        z_lower, z_upper = np.pad(z, ((0, 0), (0, m))) if warm else np.zeros((2, n + m))
        loads = {it.w: w, it.lower: lower, it.upper: upper, it.z_lower: z_lower, it.z_upper: z_upper}
        for buffer, array in (loads | {it.y: multipliers if warm else np.zeros(m), it.row_scale: np.ones(m)}).items():
            space.put(buffer, array)

    def fetch(self, bound: Binding) -> dict[Symbol, np.ndarray]:
        return self.iterate.model.point.fetch(bound)

    def remember(self, bound: Binding) -> dict[str, np.ndarray]:
        it, space = self.iterate, bound.space
        unit, n = 1 / (space[it.cost_scale] or 1), space.size(it.model.n)
        memory = {"multipliers": space.get(it.y) * space.get(it.row_scale) * unit}
        if not space[it.restoring]:  # then they are the multipliers of another problem
            memory["bounds"] = np.array([space.get(z)[:n] * unit for z in (it.z_lower, it.z_upper)])
        return memory
