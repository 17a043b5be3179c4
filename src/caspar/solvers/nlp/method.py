"""A primal-dual interior-point method with exact sparse derivatives, for any smooth problem."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from caspar.backends.device import Device
from caspar.compiler.structure.dense_quadratic import DenseQuadratic
from caspar.compiler.structure.lifting import Functions, lowered_for_lifting
from caspar.execution.progress import Progress, Reason, Role
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, Procedure, Var, current, lanes, when
from caspar.ir.scalar.node import BOOL, F64, Type, finite, maximum, select
from caspar.model.constraints import Formulation
from caspar.model.epigraph import Epigraph
from caspar.solvers.common.method import Method
from caspar.solvers.nlp.algorithm import InteriorPointLoop
from caspar.solvers.nlp.cone_path import ConePath
from caspar.solvers.nlp.iterate import Iterate
from caspar.solvers.nlp.kkt.choose import kkt_system
from caspar.solvers.nlp.kkt.model import Model
from caspar.solvers.nlp.start import Mode

#: From this many unknowns on, a GPU is quicker.
GPU_UNKNOWNS = 50_000
#: A solve that stalls with a row off by more than this, in units, has no multipliers worth keeping.
BROKEN = 1e-4


class InteriorPoint(Method):
    name, defaults = "interior-point", (3000, 1e-8)
    hessian = "exact"

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.epigraph = Epigraph(problem, rewrite=not options.get("keep_kinks"))
        self.problem, self.model = self.epigraph.problem, lowered_for_lifting(self.epigraph.problem)
        on_host = options.get("factorize_on") == "cpu"
        self._asked = "ldlt" if on_host else options.get("linear_solver", "auto")
        self._threshold = options.get("sparsity_threshold")
        self._kept = {name: True for name in ("keep_kinks", "keep_lifted") if options.get(name)}
        self.fallbacks = {Reason.NOT_FINITE: self._kept | {"keep_kinks": True}} if self.epigraph.has_guesses else {}

    def _functions(self, role: Role) -> Functions:
        """AᵀA is formed only for a quadratic programme, and with a host that can fall back on the lifted form."""
        model, rows = self.model, (self.problem.objective, [c.gap for c in self.problem.constraints])
        if current().host:
            return Functions(model, *rows)
        dense = DenseQuadratic(model, squares=role is Role.ATTENDED and "keep_lifted" not in self._kept)
        functions = Functions(model, *rows, dense)
        if dense.has_squares and not functions.is_quadratic:
            return Functions(model, *rows, DenseQuadratic(model, squares=False))
        if dense.has_squares:
            self.fallbacks = {**self.fallbacks, Reason.ILL_CONDITIONED: self._kept | {"keep_lifted": True}}
        return functions

    def prefers_gpu(self) -> bool:
        """Slacks do not count: many of them on few unknowns make long columns, and a GPU gives a column one thread."""
        return sum(symbol.size for symbol in self.epigraph.original.variables) >= GPU_UNKNOWNS

    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
        self.functions = self._functions(progress.role)
        model = Model(self.functions, self.problem.constraints, setup, progress, self.hessian)
        model.structure.threshold = self._threshold
        if model.dense:
            with when(~progress.started):
                Procedure(model.eval_dense_hessian)()
        it = self.iterate = Iterate(model, ConePath(self.epigraph, model))
        first = 0 if self.epigraph.unknowns is None else model.point.segments[0].offsets[self.epigraph.unknowns]
        bounded = [range(first + own.start, first + own.stop) for own in self.epigraph.bounded]
        kkt = kkt_system(model, bounded, self._asked, alone_on_gpu=backend.gpu is not None and not backend.teams)
        self.linear_solver = kkt.name
        self.loop, self.point = InteriorPointLoop(it, kkt, progress, self.epigraph), model.point
        sizes = {"multipliers": model.m, "bounds": 2 * model.n, "units": it.size + 3}
        self.memory = {name: Buffer(name, F64, size) for name, size in sizes.items()} | {
            "slacks": self.loop.slacks.memory
        }
        self._was_warm, self.excess = Var(BOOL), Var()
        self.stage_iterations()
        with when(~progress.running() & progress.started & (self.excess > 0)):
            progress.violation.set(maximum(progress.violation, self.excess))
            progress.reason.set(select(progress.succeeded(), Reason.CROSSED, progress.reason))

    def stage_iterations(self) -> None:
        self.loop.stage()

    def prepare(self) -> None:
        """Fill w and its bounds; and y, z and the units, if the memory has them all.

        After the units of w come that of the cost, how far the cost has come, and the barrier that is carried.
        """
        it, model, warm, cold = self.iterate, self.iterate.model, self._was_warm, Var()
        y, z, units, _ = self.memory.values()
        cold.set(0)
        for earlier in self.memory.values():
            with lanes(earlier.size) as i:
                cold.raise_to(~finite(earlier[i]))
        warm.set(cold.eq(0))
        self.loop.start.mode.set(select(warm, Mode.HOT, Mode.COLD))
        it.quadratic.set(self.functions.is_quadratic)
        self.loop.start.has_kinks.set(self.functions.has_kinks)
        it.cost_unit.set(select(warm, units[it.size], 1.0))
        self.loop.convergence.earlier_change.set(select(warm, units[it.size + 1], 0.0))
        self.loop.start.carried.set(select(warm, units[it.size + 2], 0.0))
        self.loop.slacks.load(warm)
        with lanes(it.size) as j:
            it.w[j], it.lower[j], it.upper[j], it.z_lower[j], it.z_upper[j] = 0.0, -math.inf, math.inf, 0.0, 0.0
            it.unit[j] = it.initial_unit[j] = select(warm, units[j], 1.0)
            with when(warm & (j < model.n)):
                it.z_lower[j], it.z_upper[j] = z[j], z[model.n + j]
        with lanes(model.m) as i:
            it.lower[model.n + i], it.upper[model.n + i] = select(model.inequality[i] > 0, -math.inf, 0.0), 0.0
            it.y[i] = select(warm, y[i], 0.0)
        for segment in model.point.segments:
            family, limits = segment.family, segment.limits
            with lanes(family.count * family.dof) as k:
                x = 0.0 if family.manifold else segment.x[k]
                fixed = limits.fixed[k] > 0 if limits.fixed else False
                it.w[segment.start + k] = x
                for end, own, default in ((it.lower, limits.lower, -math.inf), (it.upper, limits.upper, math.inf)):
                    end[segment.start + k] = select(fixed, x, own[k] if own else default)

    def remember(self) -> None:
        """Restoration's multipliers are those of another problem, and a certificate's have no limit. So after either,
        a warm start keeps the ones that it came with, and a cold one leaves the next solve cold too."""
        it, n, (y, z, units, _) = self.iterate, self.iterate.model.n, self.memory.values()
        known, lost = self.loop.convergence, Var(BOOL)
        reason, broken = known.termination.progress.reason, known.residuals.primal > BROKEN
        lost.set(it.restoring | reason.eq(Reason.INFEASIBLE) | (reason.eq(Reason.STALLED) & broken))
        with when(~lost | ~self._was_warm):
            with lanes(it.model.m) as i:
                y[i] = select(known.is_feasibility_problem(), 0.0, it.y[i])
            with lanes(n) as j:
                z[j], z[n + j] = (select(lost, math.nan, own[j]) for own in (it.z_lower, it.z_upper))
            with lanes(it.size) as j:
                units[j] = it.unit[j]
            units[it.size], units[it.size + 1] = it.cost_unit, maximum(known.earlier_change, known.termination.scale())
        units[it.size + 2] = self.loop.start.to_carry(lost)
        self.loop.slacks.remember()
        with when(known.termination.progress.succeeded()):
            self.loop.slacks.polish()
