"""All that a KKT system knows of the model: a few procedures, and tables of where their entries belong.

A method works on w = (step, lifted entries, slacks). The plain unknowns' part of w holds their values; a manifold's
part is a step from the current point. The procedures work at the trial point.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from caspar.compiler.autodiff.condensed_rows import CondensedRow
from caspar.compiler.autodiff.gauss_newton import GaussNewton
from caspar.compiler.autodiff.sparse_derivatives import Entries
from caspar.compiler.codegen.kernels import Stages
from caspar.compiler.codegen.point import Point
from caspar.compiler.codegen.row_kernel import takes_directions_in_turn
from caspar.compiler.structure.factorised_terms import unless_weighted
from caspar.compiler.structure.lifting import Functions, Rows
from caspar.execution.data import Data
from caspar.execution.progress import Progress
from caspar.execution.setup import Setup, found_size
from caspar.execution.steps import Put, SetSizes
from caspar.ir.program.language import Buffer, Local, Procedure, Var, lanes, otherwise, parallel, size_apart, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F64, INT, TRUE, Node, maximum, select
from caspar.ir.stages import Source, Stage, finish, runtime_size
from caspar.linalg.sparse.block import Block, RowSums, Terms
from caspar.model.constraints import Constraint
from caspar.solvers.nlp.kkt.structure import KKTStructure


class Model:
    def __init__(
        self,
        functions: Functions,
        constraints: Sequence[Constraint],
        setup: Setup,
        progress: Progress,
        hessian: str = "exact",
    ) -> None:
        """Beside the exact Hessian it may have "gauss-newton"; or with "auto", that for a sum of squares."""
        self.progress = progress
        self.functions, self.setup, self.point = functions, setup, Point(functions.model, setup)
        self._rows = Rows(functions, self.point)
        #: Columns: those before `plain` are plain unknowns, and those from `steps` to `n` are lifted. Rows: those from
        #: `constraints` to `m` are lifted.
        self.plain, self.steps, self.n, self.constraints, self.m = (found_size() for _ in range(5))
        self.trial, self.cost = Buffer("trial", F64, self.n + self.m), Var()
        #: The weight of each row in the Hessian, and last the objective's.
        self.weights, weights = Buffer("weights", F64, self.m + 1), Source(self.m + 1)
        self._loaders = self.point.loaders(trial=True) | {
            weights: self.weights.__getitem__,
            self._rows.entries: lambda i: self.trial[self.steps + i],
        }
        #: The part of the Hessian that is kept as one matrix, times the weight that it was last given.
        self.dense: Block | None = None
        tangents, dense_columns = [], range(0)
        if quadratic := functions.dense:
            tangents, dense_columns = [quadratic.tangent(self.point, self._rows.rules)], quadratic.columns(self.point)
            self._dense_row, self._dense_weight = tangents[0].indices[0], Var()
            self.dense = Block(runtime_size(dense_columns.start), runtime_size(len(dense_columns)), self._dense_entry)
        self.rules, curved = self._rows.rules, list(self._rows.rules)
        if factorised := self._rows.factorised:
            tangents += factorised.linear()
            curved.append(factorised.quadratic(weights.read))
        self._jacobian = Entries.of_jacobian([*self._rows.rules, *tangents], self.point.offset)
        self._hessian = Entries.of_hessian(curved, self.point.offset, unless_weighted(weights.read))
        #: For each condensed row, the stage with both blocks, and the buffer from which the entries are copied.
        self._condensed: dict[Stage, Buffer] = {}
        self._jacobians_alone: list[Callable[[], Stage]] = []
        for results, copies in self._rows.condensed.items():
            row = CondensedRow(results, self.point.offset)
            rows, jacobian, block = row.jacobian_and_hessian(copies, weights.read, takes_directions_in_turn())
            self._jacobians_alone.append(partial(row.jacobian_values, copies))
            buffer = self._condensed[jacobian.values] = Buffer("blocks", F64, jacobian.values.size)
            self._loaders[values := Source(buffer.size)] = buffer.__getitem__
            self._jacobian.add_block(jacobian, rows, values)
            self._hessian.add_block(block, block.columns, values)
        self.gauss_newton = None if hessian == "exact" else self._approximation(weights, hessian == "auto")
        self.needs = self._jacobian.needs | self._hessian.needs
        #: A KKT system has set-up load it, when it asks for the pattern.
        tables = self.structure = KKTStructure(
            self.n, self.m, self._jacobian.groups, self._hessian.groups, dense_columns
        )
        self.jacobian_count, self.jacobian_entries = tables.jacobian_count, tables.jacobian_entries
        self.jacobian_columns, self.jacobian_rows = tables.jacobian_columns, tables.jacobian_rows
        self.hessian_count, self.hessian_entries = tables.hessian_count, tables.hessian_entries
        self.hessian_rows, self.constant_cost = tables.hessian_rows, tables.constant_cost
        self.inequality = Buffer("inequality", INT, given=True)
        #: For each column of a manifold, the size of the numbers that it changes. Zero for the others.
        self.manifold_sizes = Buffer("sizes", F64, self.n)
        columns, gaps, lifted = self.point.columns, functions.gaps.size, self._rows.lifted_count
        plain = sum(s.family.blocks for s in self.point.segments if not s.family.manifold)
        setup.step(SetSizes({self.plain: plain, self.steps: columns, self.n: columns + lifted}))
        setup.step(SetSizes({self.constraints: gaps, self.m: gaps + lifted}))
        self._counts, self.constraint_list = [*(c.rows for c in constraints), lifted], constraints
        self.row_count = gaps + lifted
        self.mark_rows(self.inequality, [not c.equality for c in constraints])
        self.eval_values, self._eval_blocks = Procedure(self._values), Procedure(self._blocks)
        self._eval_jacobian, self._eval_hessian = Procedure(self._first), Procedure(self._second)
        self._eval_first_blocks = Procedure(partial(self._blocks, alone=True))
        self.accept = Procedure(lambda: self.point.accept(lambda: TRUE))

    def _approximation(self, weights: Source, if_suitable: bool) -> Entries | None:
        """Its entries follow the exact ones, and those that are not in use are zero. A cost with a stage of its own,
        such as a network, keeps its exact Hessian."""
        cost_row = self.functions.gaps.size + self._rows.lifted_count
        copied = {i for rules in self._rows.condensed.values() for rule in rules for i in rule.indices}
        self._cost_is_exact = bool(cost_row in copied or self.dense or self._rows.factorised)
        linearised = GaussNewton(self.rules, self.point.offset, cost_row)
        if if_suitable and (self._cost_is_exact or not linearised.is_sum_of_squares):
            return None
        rules = linearised.constraints + ([] if self._cost_is_exact else linearised.cost)
        entries, self._exact_size = Entries.of_hessian(rules, self.point.offset, weights.read), self._hessian.stage.size
        self._hessian.groups += [group._replace(start=self._exact_size + group.start) for group in entries.groups]
        self._hessian.stage.size += entries.stage.size
        self._eval_approximation = Procedure(self._approximate)
        return entries

    def eval_gauss_newton(self, y: Vector, is_cone: Callable[[Node], Node], has_cones: Node) -> None:
        """With the Jacobian. Cones keep their exact Hessian, which is convex."""
        self.eval_jacobian(alone=True)
        with when(has_cones | self._cost_is_exact):
            with lanes(self.m) as i:
                self.weights[i] = select(is_cone(i), y[i], 0.0)
            self.weights[self.m] = self._cost_is_exact
            self.eval_hessian()
        with otherwise(), lanes(size_apart(self._exact_size)) as k:
            self.hessian[k] = 0.0
        with lanes(self.m) as i:
            self.weights[i] = select((self.inequality[i] > 0) | (i >= self.constraints), maximum(y[i], 0), 0.0)
        self.weights[self.m] = 1.0
        self._eval_approximation()

    def _approximate(self) -> None:
        assert self.gauss_newton
        (values,) = self._run([self.gauss_newton.stage])
        with lanes(self.gauss_newton.stage.size) as k:
            self.hessian[self._exact_size + k] = values[k]

    def eval_jacobian(self, alone: bool = False) -> None:
        """Condensed rows get their Hessian with it, unless it is wanted `alone`, which is several times quicker."""
        if self._condensed:
            (self._eval_first_blocks if alone else self._eval_blocks)()
        self._eval_jacobian()

    def eval_hessian(self, after_jacobian: bool = False) -> None:
        """Condensed rows get theirs with their Jacobian, if that was evaluated last, at the same point and weights."""
        if self._condensed and not after_jacobian:
            self._eval_blocks()
        self._eval_hessian()

    def mark_rows(self, buffer: Buffer, flags: Sequence[bool]) -> None:
        """Have set-up give each row the flag of its constraint. Lifted rows have none."""
        self.setup.step(Put(buffer, [*flags, False], self._counts))

    def has_fixed_size(self) -> bool:
        """Whether no parameter sets the number of rows, or the trips of a loop."""
        groups = [*self._jacobian.groups, *self._hessian.groups]
        counts = [*self._counts, *(loop.count for group in groups for loop in group.loops)]
        sizes = walk.nodes([count for count in counts if isinstance(count, Node)])
        return all(isinstance(size.value, int) for size in sizes if not size.args)

    def equalities(self) -> list[np.ndarray]:
        """The rows of each, in its shape; and last the lifted rows. The size must be fixed."""
        *starts, m = accumulate(map(Data({}).size, self._counts))
        *rows, lifted = np.split(np.arange(m), starts)
        return [*(own.reshape(c.gap.shape) for own, c in zip(rows, self.constraint_list) if c.equality), lifted]

    def symbol_sizes(self) -> np.ndarray:
        """For each column, how many its symbol has. Lifted entries count as the largest."""
        families = [segment.family for segment in self.point.segments]
        sizes = [x.size * family.dof // family.size for family in families for x in family.symbols]
        return np.repeat([*sizes, sum(sizes)], [*sizes, Data({}).size(self._counts[-1])])

    def is_tangent(self, j: Node) -> Node:
        """Whether a column is a step on a manifold."""
        return (j >= self.plain) & (j < self.steps)

    def hessian_sums(self, count: int, terms: Terms) -> RowSums:
        """For `count` sums along each row of the Hessian. To be called before the loop over the rows that adds them."""
        add_dense = self.dense.row_sums(count, terms) if self.dense else None

        def add_to(j: Node, totals: Sequence[Local]) -> None:
            with self.hessian_rows.entries(j, self.hessian) as (k, entry):
                for total, term in zip(totals, terms(j, k, entry), strict=True):
                    total.set(total + term)
            if add_dense:
                add_dense(j, totals)

        return add_to

    def eval_dense_hessian(self) -> None:
        """Once for each solve."""
        assert self.functions.dense
        (self._dense_hessian,) = self._run([self.functions.dense.hessian])

    def _dense_entry(self, i: Node, k: Node) -> Node:
        assert self.dense
        return self._dense_weight * self._dense_hessian[i * self.dense.size + k]

    def _run(self, targets: list[Stage], into: Sequence[Buffer] = ()) -> list[Buffer]:
        return Stages(self.setup, operations=self.point.stages.operations).run(finish(targets), self._loaders, into)

    def _values(self) -> None:
        """The cost and the gaps. Lifted entries are set to what their stages give, so their rows always hold."""
        for segment in self.point.segments:
            with parallel(segment.count) as i:
                (segment.set_step if segment.family.manifold else segment.set_trial)(
                    i, [self.trial[j] for j in segment.columns(i)]
                )
            segment.retract()
        if quadratic := self.functions.dense:
            self._loaders[quadratic.total] = self._run([quadratic.value])[0].__getitem__
        self.gaps, *lifted = self._run([self._rows.values, *self._rows.lifted])
        self.cost.set(self.gaps[self.m])
        self.progress.count(self.progress.nfev)
        for stage, buffer, start in zip(self._rows.lifted, lifted, self._rows.starts):
            with parallel(stage.size) as i:
                self.trial[self.steps + start + i] = buffer[i]

    def _blocks(self, alone: bool = False) -> None:
        targets = [stage() for stage in self._jacobians_alone] if alone else list(self._condensed)
        self._run(targets, list(self._condensed.values()))

    def _first(self) -> None:
        (self.jacobian,) = self._run([self._jacobian.stage])
        self.progress.count(self.progress.njev)
        for segment in self.point.segments:
            if segment.family.manifold:
                scales = segment.scales()
                with parallel(segment.count) as i:
                    for j, size in zip(segment.columns(i), scales(i)):
                        self.manifold_sizes[j] = size

    def _second(self) -> None:
        (self.hessian,) = self._run([self._hessian.stage])
        if self.gauss_newton:
            with lanes(self.gauss_newton.stage.size) as k:
                self.hessian[self._exact_size + k] = 0.0
        if self.dense:
            self._dense_weight.set(self.weights[self._dense_row])
        self.progress.count(self.progress.nhev)
