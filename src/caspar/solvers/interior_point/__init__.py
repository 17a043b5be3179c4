"""A primal-dual interior-point method with exact sparse derivatives, for any smooth problem."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from caspar.backends.base import Backend
from caspar.graph.node import F64, Type, finite, select
from caspar.model.constraints import Formulation
from caspar.program.language import Buffer, Var, parallel, when
from caspar.solvers.interior_point.algorithm import InteriorPointLoop
from caspar.solvers.interior_point.cone_path import ConePath
from caspar.solvers.interior_point.cones import Cones
from caspar.solvers.interior_point.iterate import EASING, INF, Iterate
from caspar.solvers.interior_point.model import Model
from caspar.solvers.interior_point.newton import Newton
from caspar.solvers.interior_point.start import WARM
from caspar.solvers.method import Method
from caspar.solvers.progress import Progress
from caspar.terms.lifting import Functions
from caspar.terms.lowered import Lowered
from caspar.terms.setup import Setup

#: From this many unknowns on, a GPU is quicker.
GPU_UNKNOWNS = 50_000


class InteriorPoint(Method):
    name, linear_solver, defaults = "interior-point", "ldlt", (3000, 1e-8)

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.cones = Cones(problem)
        self.problem, self.model = self.cones.problem, Lowered(self.cones.problem)
        self.functions = Functions(self.model, problem.objective, [c.gap for c in self.problem.constraints])

    def prefers_gpu(self) -> bool:
        return sum(symbol.size for symbol in self.problem.variables) >= GPU_UNKNOWNS

    def stage(self, progress: Progress, setup: Setup, backend: Backend, real: Type) -> None:
        model = Model(self.functions, self.problem.constraints, setup)
        it = self.iterate = Iterate(model, ConePath(self.cones, model))
        self.loop, self.point = InteriorPointLoop(it, Newton(it, setup), progress), it.model.point
        self.memory = {
            "multipliers": Buffer("multipliers", F64, it.model.m),
            "bounds": Buffer("z", F64, 2 * it.model.n),
        }
        self.memory["cones"] = it.cones.memory
        self.loop.stage()

    def prepare(self) -> None:
        """Fill w and its bounds; and y and z, unscaled, if the memory has them all."""
        it, model, warm, cold = self.iterate, self.iterate.model, self.loop.warm, Var()
        y, z, _ = self.memory.values()
        cold.set(0)
        for earlier in self.memory.values():
            with parallel(earlier.size) as i:
                cold.raise_to(~finite(earlier[i]))
        warm.set(cold.eq(0))
        it.cones.start(warm, WARM[1])
        with parallel(it.size) as j:
            it.w[j], it.lower[j], it.upper[j], it.z_lower[j], it.z_upper[j] = 0.0, -INF, INF, 0.0, 0.0
            with when(warm & (j < model.n)):
                it.z_lower[j], it.z_upper[j] = z[j], z[model.n + j]
            with when(j >= model.n):
                i = j - model.n
                inequality = model.inequality[i] > 0
                eased = inequality & ~it.cones.is_curved(i)
                it.lower[j], it.upper[j] = select(inequality, -INF, 0.0), select(eased, EASING, 0.0)
                it.y[i], it.row_scale[i] = select(warm, y[i], 0.0), 1.0
        for segment in model.point.segments:
            family, limits = segment.family, segment.limits
            with parallel(family.count * family.dof) as k:
                x = 0.0 if family.manifold else segment.x[k]
                fixed = limits.fixed[k] > 0 if limits.fixed else False
                it.w[segment.start + k] = x
                for end, own, default in ((it.lower, limits.lower, -INF), (it.upper, limits.upper, INF)):
                    end[segment.start + k] = select(fixed, x, own[k] if own else default)

    def remember(self) -> None:
        it, n, (y, z, _) = self.iterate, self.iterate.model.n, self.memory.values()
        with parallel(it.model.m) as i:
            y[i] = it.y[i] * it.row_scale[i] / it.cost_scale
        with parallel(n) as j:  # in restoration they are the multipliers of another problem
            unit = select(it.restoring, math.nan, 1 / it.cost_scale)
            z[j], z[n + j] = it.z_lower[j] * unit, it.z_upper[j] * unit
        it.cones.remember(it.w)
