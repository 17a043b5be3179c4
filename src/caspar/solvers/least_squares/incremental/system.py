"""Exact steps from a sparse factor that is kept from one solve to the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from caspar.compiler.structure.blocks import Structure
from caspar.compiler.structure.nonlinearity import Nonlinearity
from caspar.compiler.structure.squares import LeastSquares
from caspar.execution.progress import Progress
from caspar.ir.program.language import Buffer, Procedure, Var, break_if, clear, loop, when
from caspar.ir.scalar.node import BOOL, F64, INT, ZERO, Node, const, maximum, minimum, select, total
from caspar.linalg.sparse.incremental.factor import LEAST_DAMPING, KeptFactor
from caspar.linalg.sparse.incremental.inverse import KeptInverse
from caspar.solvers.least_squares.incremental.blocks import KeptBlocks, KeptColumns
from caspar.solvers.least_squares.incremental.layout import KeptLayout, Task
from caspar.solvers.least_squares.incremental.rows import KeptRows, Offsets, Sums
from caspar.solvers.least_squares.incremental.sources import Sources
from caspar.solvers.least_squares.systems.system import FormulaParts, RowParts, RowSample, System

#: A local step may leave this part of the cost that a whole one would gain. It is a bound, and seldom 1% is left.
LEFT_OVER = 0.1
#: In that cost a row counts for at most so many times the mean, or one outlier would hold everything still.
OUTLYING = 4
#: Outliers still weigh on that mean while it falls to less than this part of the last.
SETTLED = 0.8
#: The last step of a solve is cut to a quarter so many times, while it raises the cost.
CUTS = 6
#: Before that a local one is widened so many times, each with this part of what was negligible.
WIDENINGS, WIDER = 3, 0.1
#: Threads start anew for each run, so a kernel must have so many times the usual work to be shared.
SHARING = 8


class IncrementalSystem(System):
    """No step follows the last that `max_iter` allows, to make up for it. So if that one fails it is shortened. And
    it may be *local*: it leaves out what gains next to nothing, so that most rows and fronts stay as they are."""

    name, direct = "ldlt", True
    first_damping = least_damping = LEAST_DAMPING

    def __init__(self, problem: LeastSquares, structure: Structure, progress: Progress) -> None:
        self._problem, self._progress, self.sources = problem, progress, Sources()
        for term in structure.terms:
            term.linearize(structure.families)
        self.factor = KeptFactor(max(sum(slot.family.dof for slot in term.slots) + 1 for term in structure.terms))
        self._columns, self.blocks, start = KeptColumns(self.factor), {}, const(0)
        for family in structure.families:
            own = self.blocks[family] = KeptBlocks(family, start, problem.model.bounds, self.sources, self._columns)
            start += own.capacity * family.dof
        super().__init__(Nonlinearity.of(problem), total(x.count * x.family.dof for x in self.blocks.values()))
        self._rows, offsets = list[KeptRows](), Offsets(const(0), const(0), const(0))
        for term in structure.terms:
            self._rows.append(KeptRows(term, offsets, self.blocks, self.sources, self._columns))
            offsets = self._rows[-1].end
        self._wanted, self._flags = Buffer("wanted", INT, offsets.slot), Buffer("flags", F64, 2)
        self.inverse = KeptInverse(self.factor, max(family.dof for family in structure.families))
        self.task, self._fault, self._linearised, self._local = Var(INT), Var(), Var(BOOL), Var(BOOL)
        self._share, self._whole, self._busy, self._rewired = Var(), Var(BOOL), Var(), Var()
        #: The mean of the rows' limited costs, which limits them the next time; and their sum.
        self._typical, self._limited, self._settled = Buffer("typical", F64, 1), Var(), Var(BOOL)
        self._linearize, self._try = Procedure(self._stage_linearize), Procedure(self._stage_trial)

    def layout(self) -> KeptLayout:
        sources = self.sources
        return KeptLayout(
            list(sources.layouts.values()),
            [x.layout() for x in self.blocks.values()],
            [x.layout() for x in self._rows],
            list(self._problem.model.lowering.equal_sizes),
            *(sources.sizes, sources.counts, sources.changes, self.task, self._linearised, self._local),
            *(self._wanted, self._rewired, self._fault, self._flags, self.factor.layout(), self.inverse.layout()),
        )

    def stage_other_tasks(self) -> None:
        with when(self.task.eq(Task.INTAKE)):
            Procedure(self._intake)()
        with when(self.task > Task.INTAKE):
            with when(~self._linearised):
                self.linearize()
            with when(self.task > Task.LINEARISE):
                self.factor.damping.set(LEAST_DAMPING)
                self.factor.factorise()
            with when(self.task.eq(Task.PATH)):
                self.inverse.along_path()
            with when(self.task.eq(Task.DIAGONAL)):
                self.inverse.diagonal()

    def _intake(self) -> None:
        for rows in self._rows:
            rows.intake(self._wanted, self._rewired, self._fault)
        self._flags[1] += self._columns.moves

    def _note_work(self, rows: Node) -> None:
        """Threads pay only if many blocks have moved, or many `rows` are new."""
        blocks, all_rows = (total(x.capacity for x in own) for own in (self.blocks.values(), self._rows))
        self._busy.set(minimum(self._columns.moves / blocks + rows / all_rows, 1.0) / SHARING)

    def linearize(self) -> None:
        self._linearize()

    def _stage_linearize(self) -> None:
        self._columns.moves.set(0)
        for blocks in self.blocks.values():
            blocks.find_moves()
        self._note_work(self._flags[1])
        self._limited.set(0)
        (most := Var()).set(select(self._typical[0] > 0, OUTLYING * self._typical[0], math.inf))
        for rows in self._rows:
            rows.linearize(self._wanted, self._busy, Sums(self.cost, self.magnitude, self._limited), most)
        typical = self._limited / maximum(total(rows.count for rows in self._rows), 1)
        self._settled.set(OUTLYING * typical >= SETTLED * most)
        self._typical[0] = typical
        for blocks in self.blocks.values():
            blocks.add_up()
            blocks.measure(self)
        self._flags[0], self._flags[1] = self.degenerate, 0.0

    def try_step(self, interrupted: Callable[[], Node]) -> None:
        factor, progress, last, cuts = self.factor, self._progress, Var(BOOL), Var()
        last.set((progress.nit + 1 >= progress.max_iter) & ~self.tight)
        self._whole.set(~(last & self._local & self._settled))
        factor.damping.set(self.damping)
        factor.of_residuals.set(1)
        factor.negligible.set(select(self._whole, -1.0, 2 * LEFT_OVER * self._limited / maximum(factor.panels, 1)))
        factor.factorise()
        self._share.set(1)
        cuts.set(select(self._whole, 0, -WIDENINGS))
        with loop():
            with when(cuts <= 0):
                factor.substitute()
            self._try()
            worth = self.predicted > progress.tol * self._limited
            break_if(~last | (self.trial_cost < self.cost) | ~worth | (cuts >= CUTS))
            self._share.set(self._share / select(cuts < 0, 1, 4))
            factor.negligible.set(WIDER * factor.negligible)
            cuts.set(cuts + 1)

    def _stage_trial(self) -> None:
        clear(self.predicted, self.trial_cost, self.step_length, self.damping_term, self.bias, self.singular_bias)
        self._columns.moves.set(0)
        for blocks in self.blocks.values():
            blocks.try_step(self, self._share, self._whole)
        self._note_work(ZERO)
        for rows in self._rows:
            rows.add_trial_cost(self._wanted, self._busy, self.trial_cost)

    def move(self, stepped: Callable[[], Node]) -> None:
        with when(stepped()):
            Procedure(self._exchange_points)()

    def _exchange_points(self) -> None:
        for blocks in self.blocks.values():
            blocks.exchange_points()

    def sum_over_rows(self, parts: RowParts, levels: Sequence[Node], of_formula: FormulaParts) -> list[Node]:
        shared, count = [Var() for _ in levels], len(parts(RowSample(ZERO, ZERO, ZERO), levels))
        sums = {rows: [Var() for _ in range(count)] for rows in self._rows}
        for variable, level in zip(shared, levels):
            variable.set(level)

        def add_up() -> None:
            for rows, own in sums.items():
                clear(*own)
                rows.sum_over_rows(self._wanted, parts, shared, own)

        Procedure(add_up)()
        return [*map(total, zip(*(of_formula([x.node() for x in own]) for own in sums.values())))]
