"""The KKT matrix of an optimal-control problem, by the Riccati recursion.

A row with no pivot is folded into the Hessian with the weight 1/D. An equality, with D = 0, gets a large finite weight
instead, and so does a state that is frozen; refinement against the true matrix takes out what that changes.

The sparse form takes over any matrix that does not suit the recursion: one whose dynamics are elastic or singular, or
whose solution misses the residual that is needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from caspar.execution.steps import Put
from caspar.ir.program.language import Buffer, Local, Procedure, Var, break_if, clear, lanes, loop, parallel, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, F64, INT, Node, Scalar, maximum, node_of, select, sqrt
from caspar.ir.stages import runtime_size
from caspar.linalg.riccati import Riccati
from caspar.solvers.nlp.kkt.model import Model
from caspar.solvers.nlp.kkt.stage_dynamics import ExplicitDynamics, ImplicitDynamics
from caspar.solvers.nlp.kkt.stage_layout import StageLayout
from caspar.solvers.nlp.kkt.stage_tables import Lists, Records, Sums
from caspar.solvers.nlp.kkt.system import KKTSystem

#: In the equilibrated matrix: the greatest weight of a row or a frozen state, and the D of the dynamics that counts as
#: zero. A frozen control is eliminated at once, so any weight is harmless.
HEAVIEST, FIRM, FROZEN = 1e10, 1e-6, 1e100
#: Refinement takes so many rounds at most, goes down to this residual, and ends if a round leaves more than this share.
REFINEMENTS, ACCURACY, PROGRESS = 8, 1e-12, 0.5


class RiccatiSystem(KKTSystem):
    name = "riccati"

    def __init__(self, model: Model, layout: StageLayout, sparse: KKTSystem) -> None:
        super().__init__()
        self.model, self._sparse, self._size = model, sparse, model.n + model.m
        self._riccati = riccati = Riccati(layout.shape(), layout.horizon.count)
        self._dynamics = (ImplicitDynamics if layout.is_implicit else ExplicitDynamics)(model, layout, riccati)
        names = "scale", "diagonal", "weight", "rhs", "rest"
        self._scale, self._diagonal, self._weight, self._rhs, self._rest = (Vector.new(x, self._size) for x in names)
        self._x = Vector.new("solution", self._size + 1)  # the objective's row has a zero
        self._with_hessian, self._with_jacobian, self._tolerance, self._wanted, self._needed = (Var() for _ in range(5))
        #: Whether the sparse form has the factors; and whether it has the scale, and the entries.
        self._is_sparse, self._equilibrated, self._assembled = (Var(BOOL) for _ in range(3))
        self._list_hessian(layout)
        self._list_vectors(layout)
        self._assemble, self._factorise = Procedure(self._stage_entries), Procedure(self._factorise_either)
        self._solve, self._factorise_sparse = Procedure(self._solve_either), Procedure(self._stage_sparse)
        self._fold, self._substitute = Procedure(self._stage_weights), Procedure(self._stage_substitution)

    def _list_hessian(self, layout: StageLayout) -> None:
        """The entries that a weight changes are summed apart, and put in place for each factorisation."""
        setup, H, n = self.model.setup, self._riccati.hessian, len(layout.horizon.first)

        def places(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            k, i, j = layout.in_hessian(np.minimum(a, b), np.maximum(a, b))
            return H.place(k, i, j), H.place(k, j, i)

        diagonal, pairs = places(np.arange(n), np.arange(n)), layout.horizon.folded_pairs()
        rows, a, b, *factors = pairs[:, pairs[1] <= pairs[2]]
        own, mirror = np.concatenate([diagonal, places(a, b)], axis=1)
        weighted, examples, owners = np.unique(own, return_index=True, return_inverse=True)
        self._own = Vector.new("own", runtime_size(len(weighted)))
        self._weighted = Records(setup, np.arange(len(weighted)), weighted, mirror[examples], np.minimum(examples, n))
        self._folds = Lists(setup, len(weighted), owners[n:], n + rows, *factors)
        a, b, entries = layout.horizon.pattern.hessian
        own, mirror = places(a, b)
        apart = np.isin(own, weighted)
        self._entries = Sums(setup, entries[~apart], own[~apart], mirror[~apart])
        self._own_entries = Sums(setup, entries[apart], weighted.searchsorted(own[apart]))
        k, a = layout.unused(dependents=False)
        self._padding = Records(setup, H.place(k, layout.states + a, layout.states + a))

    def _list_vectors(self, layout: StageLayout) -> None:
        setup, riccati, horizon = self.model.setup, self._riccati, layout.horizon
        n, dependent, columns = len(horizon.first), horizon.is_dependent, np.arange(len(horizon.first))
        slots = np.where(dependent, layout.dependent(columns), layout.position(horizon.first, columns) - layout.states)
        stages, positions = layout.home()
        places = riccati.rhs.place(stages, 0, positions), riccati.solution.place(horizon.first + 1, ~dependent, slots)
        self._columns = Records(setup, columns, *places)
        rows, columns, places = horizon.pattern.jacobian[:, horizon.pivot[horizon.pattern.jacobian[0]] < 0]
        self._folded = Records(setup, np.flatnonzero(horizon.pivot < 0))
        reached, owners = np.unique(columns, return_inverse=True)
        self._reached = Records(setup, np.arange(len(reached)), riccati.rhs.place(stages, 0, positions)[reached])
        self._folded_entries = Lists(setup, len(reached), owners, n + rows, places)
        self._paired, self._follows = (Buffer(name, INT, given=True) for name in ("paired", "follows"))
        setup.step(Put(self._paired, np.r_[np.isin(np.arange(n), horizon.pivot), horizon.pivot >= 0]))
        setup.step(Put(self._follows, horizon.follows_states()))

    def is_paired(self, j: Node) -> Node:
        return self._paired[j] > 0

    def follows_states(self, j: Node) -> Node:
        return self._follows[j] > 0

    def needs_refinement(self) -> Node:
        return self._is_sparse.node()

    def equilibrate(self, scale: Callable[[Node], Node]) -> None:
        with lanes(self._size) as j:
            self._scale[j] = scale(j)
        clear(self._equilibrated)

    def assemble(self, hessian: Scalar = True, jacobian: Scalar = True) -> None:
        self._with_hessian.set(hessian)
        self._with_jacobian.set(jacobian)
        clear(self._assembled)
        with when(jacobian):
            self._assemble()

    def _stage_entries(self) -> None:
        model, H = self.model, self._riccati.hessian.buffer
        self._dynamics.assemble(lambda i: self._scale[model.n + i])
        for entry, place, mirror in self._entries.each(model.hessian):
            H[place] = H[mirror] = select(self._with_hessian > 0, entry, 0.0)
        for entry, number in self._own_entries.each(model.hessian):
            self._own[number] = select(self._with_hessian > 0, entry, 0.0)
        for (place,) in self._padding:
            H[place] = 1.0

    def set_diagonal(self, j: Node, value: Node) -> None:
        self._diagonal[j] = value

    def factorise(self, tolerance: Scalar = 0.0) -> None:
        self._tolerance.set(tolerance)
        self._factorise()

    def _factorise_either(self) -> None:
        self._is_sparse.set((self._tolerance > 0) | self._with_jacobian.eq(0))
        with when(~self._is_sparse):
            self._fold()
        with when(~self._is_sparse):
            self._riccati.factorise()
            self.has_inertia.set(self._riccati.indefinite.eq(0))
            self._is_sparse.set(self._riccati.not_finite > 0)
        with when(self._is_sparse):
            self._factorise_sparse()

    def _stage_weights(self) -> None:
        model, H, scale, elastic, frozen = self.model, self._riccati.hessian.buffer, self._scale, Var(), Var()
        clear(elastic, frozen)
        with lanes(model.n) as j:
            self._weight[j] = select(scale[j] > 0, self._diagonal[j], FROZEN)
            frozen.raise_to(scale[j].eq(0) & self.is_paired(j))
        with lanes(model.m) as i:
            j = model.n + i
            heaviest = HEAVIEST * scale[j] ** 2
            self._weight[j] = select(self._diagonal[j] * heaviest > 1, 1 / self._diagonal[j], heaviest)
            elastic.raise_to(self.is_paired(j) & ((self._diagonal[j] * heaviest > FIRM * HEAVIEST) | scale[j].eq(0)))
        with when(frozen > 0), parallel(model.n) as j, when(scale[j].eq(0) & self.is_paired(j)):
            size = Local(F64)  # a frozen column has no scale but that of its entries
            with model.jacobian_columns.entries(j, model.jacobian) as (i, entry), when(i < model.m):
                size.set(maximum(size, abs(entry) * scale[model.n + i]))
            self._weight[j] = HEAVIEST * size * size
        for number, place, mirror, j in self._weighted:
            total = Local(F64, self._own[number] + select(j < model.n, self._weight[j], 0.0))
            for row, a, b in self._folds.of(number):
                total.set(total + self._weight[row] * model.jacobian[a] * model.jacobian[b])
            H[place] = H[mirror] = total.node()
        self._is_sparse.set(elastic > 0)

    def _stage_sparse(self) -> None:
        sparse = self._sparse
        with when(~self._equilibrated):
            sparse.equilibrate(self._scale.__getitem__)
        with when(~self._equilibrated | ~self._assembled):
            sparse.assemble(self._with_hessian, self._with_jacobian)
        with lanes(self._size) as j:
            sparse.set_diagonal(j, self._diagonal[j])
        sparse.factorise(self._tolerance)
        self.has_inertia.set(sparse.has_inertia)
        for flag in (self._is_sparse, self._equilibrated, self._assembled):
            flag.set(True)

    def set_rhs(self, j: Node, value: Node) -> None:
        self._rhs[j] = value

    def solve(self, wanted: Scalar, needed: Scalar) -> None:
        self._wanted.set(wanted)
        self._needed.set(maximum(node_of(needed), wanted))
        self._solve()

    def solution(self, j: Node) -> Node:
        return self._x[j]

    def _solve_either(self) -> None:
        """A step that was to lead to a minimum counts as missed if the sparse form disagrees about the inertia."""
        sparse, had_inertia = self._sparse, Var(BOOL)
        had_inertia.set(self.has_inertia)
        with when(~self._is_sparse & self.has_inertia):
            self._refine()
        with when(~self._is_sparse & ~(self.has_inertia & (self.residual <= self._needed))):
            self._factorise_sparse()
        with when(self._is_sparse):
            with lanes(self._size) as j:
                sparse.set_rhs(j, self._rhs[j])
            sparse.solve(self._wanted, self._needed)
            with lanes(self._size) as j:
                self._x[j] = sparse.solution(j)
            self.has_inertia.set(sparse.has_inertia)
            self.residual.set(select(had_inertia & ~sparse.has_inertia, math.inf, sparse.residual))

    def _refine(self) -> None:
        rounds, first, left, before = Var(INT), Var(), Var(), Var()
        with lanes(self._size) as j:
            self._rest[j], self._x[j] = select(self._scale[j] > 0, self._rhs[j], 0.0), 0.0
        clear(rounds, self.residual)
        before.set(math.inf)
        with loop():
            self._substitute()
            break_if(self._wanted.eq(math.inf))
            self._measure(first, left)
            self.residual.set(select(left.eq(0), 0.0, sqrt(left / first)))
            rounds.set(rounds + 1)
            going = (self.residual > maximum(self._wanted, ACCURACY)) & (self.residual < PROGRESS * before)
            before.set(self.residual)
            break_if(~going | (rounds >= REFINEMENTS))

    def _stage_substitution(self) -> None:
        """Add to x the solution for the rest of the right-hand side."""
        model, riccati, n, rest, x = self.model, self._riccati, self.model.n, self._rest, self._x
        step = Vector.new("step", n)
        for j, place, _ in self._columns:
            riccati.rhs.buffer[place] = rest[j]
        for number, place in self._reached:
            total = Local(F64, riccati.rhs.buffer[place])
            for row, entry in self._folded_entries.of(number):
                total.set(total + self._weight[row] * rest[row] * model.jacobian[entry])
            riccati.rhs.buffer[place] = total
        self._dynamics.set_offsets(lambda i: rest[n + i])
        riccati.solve()
        for j, _, place in self._columns:
            step[j] = riccati.solution.buffer[place]
        with lanes(n) as j:
            x[j] += select(self._scale[j] > 0, step[j], 0.0)
        self._dynamics.recover(lambda i, y: x.__setitem__(n + i, x[n + i] + y))
        for (i,) in self._folded:
            total = Local(F64, -rest[n + i])
            with model.jacobian_rows.entries(i, model.jacobian) as (j, entry):
                total.set(total + entry * step[j])
            x[n + i] += self._weight[n + i] * total

    def _measure(self, first: Var, left: Var) -> None:
        """The squared norms of the right-hand side and of the rest, with each row of the matrix of order one."""
        model, n, rest, x = self.model, self.model.n, self._rest, self._x
        with parallel(n, model.jacobian_count // 2) as j:
            through, curved = Local(F64), Local(F64)
            with model.jacobian_columns.entries(j, model.jacobian) as (i, entry):
                through.set(through + entry * x[n + i])
            with model.hessian_rows.entries(j, model.hessian) as (k, entry):
                curved.set(curved + entry * x[k])
            rest[j] = through + select(self._with_hessian > 0, curved, 0.0) + self._diagonal[j] * x[j]
        with parallel(model.m, model.jacobian_count // 2) as i:
            total = Local(F64, -self._diagonal[n + i] * x[n + i])
            with model.jacobian_rows.entries(i, model.jacobian) as (k, entry):
                total.set(total + entry * x[k])
            rest[n + i] = total
        clear(first, left)
        with lanes(self._size) as j:
            square, rhs = self._scale[j] ** 2, self._rhs[j]
            rest[j] = residual = select(square > 0, rhs - rest[j], 0.0)
            weight = square / (1 + abs(self._diagonal[j]) * square)
            first.add(select(square > 0, weight * rhs * rhs, 0.0))
            left.add(select(square > 0, weight * residual * residual, 0.0))
