"""Derivatives of a solution by parameters, from the implicit function theorem.

The optimality conditions F(x, y, p) = (∇L, gaps) = 0 go on holding as p moves, so K·(dx, dy) = -∂F/∂p·dp. Forward, that
is solved for each entry of p. In reverse, K is symmetric and is solved for each weighting of the outputs.

It is a `Method` whose start is the solution, so it runs wherever a solve does, in batches too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

from caspar.backends.device import Device
from caspar.compiler.codegen.kernels import Loader
from caspar.compiler.structure.lifting import Functions, lowered_for_lifting
from caspar.execution.progress import Progress, Reason
from caspar.execution.setup import Setup, found_size
from caspar.execution.steps import SetSizes
from caspar.ir.program.language import Buffer, Var, loop, parallel
from caspar.ir.scalar.node import BOOL, F64, INT, Node, Type, const, maximum, select, total
from caspar.ir.stages import Source, Stage
from caspar.model.constraints import Formulation
from caspar.model.kinks import Kinks, scattered
from caspar.solvers.common.method import Method
from caspar.solvers.nlp.kkt.model import Model
from caspar.solvers.nlp.method import GPU_UNKNOWNS
from caspar.solvers.sensitivity.conditions import Conditions
from caspar.solvers.sensitivity.kink_tests import KinkTests
from caspar.solvers.sensitivity.moved import Moved
from caspar.solvers.sensitivity.question import Question, Tested
from caspar.solvers.sensitivity.ties import TieTest


class Sensitivity(Method):
    """It takes the memory's "multipliers". It leaves its rows in "answer", and any obstacles in "kinks" and "tied"."""

    name, linear_solver, defaults = "sensitivity", "ldlt", (1, 0.0)

    def __init__(self, problem: Formulation, question: Question) -> None:
        self.problem, self.model, self._question = problem, lowered_for_lifting(problem), question
        self._functions = Functions(self.model, problem.objective, [c.gap for c in problem.constraints])
        self._kinks = Kinks(problem)

    def prefers_gpu(self) -> bool:
        return sum(symbol.size for symbol in self.problem.variables) >= GPU_UNKNOWNS

    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
        outputs, parameters, mode, slacks, given_rows = self._question
        model = Model(self._functions, self.problem.constraints, setup, progress)
        self.point, self._model = model.point, model
        kkt = self._kkt = Conditions(model, not all(c.equality for c in self.problem.constraints))
        moved = self._moved = Moved(
            given_rows or self.problem.rows, model.point, outputs, parameters, mode != "pullback"
        )
        self._weights = Source(moved.rows.size)
        self._loaders = {self._weights: kkt.weight, moved.pressed: kkt.pressed.__getitem__}
        sizes = [moved.outputs.size, total(by.step.size for by in moved.by_parameters)]
        seeds, width = sizes[::-1] if mode == "forward" else sizes
        seed, rows = Buffer("seed", F64, seeds), const(1) if mode == "pullback" else seeds
        answer, row, solved, determined = Buffer("answer", F64, rows * width), Var(INT), Var(BOOL), Var(BOOL)
        self.memory = {"multipliers": kkt.multipliers, "answer": answer}
        self.memory |= {"seed": seed} if mode == "pullback" else {}

        def store(i: Node, value: Node) -> None:
            answer[row * width + i] = select(determined & kkt.is_solved(), value, float("nan"))

        def solve() -> None:
            row.set(0)
            determined.set(True)
            if mode == "forward":  # it has an answer for any gauge, which is right only if the outputs ignore that
                self._solve_adjoint(Source(moved.outputs.size), scattered)
                determined.set(kkt.is_solved())
            solved.set(determined)
            with loop(lambda: (row < rows) & ~progress.interrupted()):
                if mode != "pullback":
                    with parallel(seeds) as i:
                        seed[i] = select(i.eq(row), 1.0, 0.0)
                (self._forward if mode == "forward" else self._reverse)(seed.__getitem__, store)
                solved.set(solved & kkt.is_solved())
                row.set(row + 1)

        def differentiate() -> None:
            kkt.factorise()
            if slacks is None:
                solve()
            else:
                ties = TieTest(kkt, self._of_slack(slacks, setup))
                self.memory["tied"] = ties.tied
                ties.run(solve, answer, solved)

        progress.resume()
        if self._kinks.groups:
            tests = KinkTests(self._kinks, kkt)
            self.memory["kinks"] = tests.blamed
            tests.run(differentiate, answer)
        else:
            differentiate()
        progress.started.set(True)
        progress.record(cost=0.0)
        progress.stop_if_interrupted()
        progress.stop(True, select(solved, Reason.STATIONARY, Reason.STALLED))

    def _of_slack(self, tested: Tested, setup: Setup) -> Callable[[Node], Node]:
        model, added, first, omitted = self._model, Buffer("added", INT, given=True), found_size(), found_size()
        model.mark_rows(added, [k >= tested.first_constraint for k in range(len(self.problem.constraints))])
        column = model.point.segments[0].offsets[self.problem.variables[-1]] + tested.first_entry
        setup.step(SetSizes({first: column, omitted: tested.last_rows_omitted}))

        def of_slack(j: Node) -> Node:
            row = maximum(j - model.n, 0)
            own_row = (added[row] > 0) & (row < model.constraints - omitted)
            return select(j < model.n, (j >= first) & (j < model.plain), own_row)

        return of_slack

    def _evaluate(self, targets: Sequence[Stage], vectors: dict[Source, Loader]) -> list[Buffer]:
        return self._model.point.evaluate(targets, self._loaders | vectors)

    def _solve_adjoint(self, w: Source, seed: Loader) -> None:
        (gradient,) = self._evaluate([self._moved.by_unknowns.vjp(self._moved.outputs, w.read)], {w: seed})
        self._kkt.solve(gradient.__getitem__, lambda i: const(0.0))

    def _forward(self, seed: Loader, store: Callable[[Node, Node], None]) -> None:
        moved, kkt, by_x, (by_p,) = self._moved, self._kkt, self._moved.by_unknowns, self._moved.by_parameters
        dp, dx = Source(by_p.step.size), Source(by_x.step.size)
        drift = by_p.jvp(moved.rows, dp.read)
        gradient, rows = self._evaluate([by_x.vjp(drift, self._weights.read), drift], {dp: seed})
        kkt.solve(lambda j: -gradient[j], lambda i: -rows[1 + i])
        parts = [by_p.jvp(moved.outputs, dp.read), by_x.jvp(moved.outputs, dx.read)]
        direct, through_x = self._evaluate(parts, {dp: seed, dx: kkt.step})
        with parallel(moved.outputs.size) as i:
            store(i, direct[i] + through_x[i])

    def _reverse(self, seed: Loader, store: Callable[[Node, Node], None]) -> None:
        moved, kkt, by_x = self._moved, self._kkt, self._moved.by_unknowns
        w, u, v = Source(moved.outputs.size), Source(by_x.step.size), Source(moved.rows.size)
        self._solve_adjoint(w, seed)
        weighted = [(moved.outputs, w), (by_x.jvp(moved.rows, u.read), self._weights), (moved.rows, v)]
        parts = [by_p.vjp(stage, weight.read) for by_p in moved.by_parameters for stage, weight in weighted]
        found = self._evaluate(parts, {w: seed, u: kkt.step, v: kkt.weight_step})
        sizes = [by_p.step.size for by_p in moved.by_parameters]
        for k, (size, start) in enumerate(zip(sizes, accumulate(sizes, initial=const(0)))):
            direct, through_gradient, through_rows = found[3 * k : 3 * k + 3]
            with parallel(size) as i:
                store(start + i, direct[i] - through_gradient[i] - through_rows[i])
