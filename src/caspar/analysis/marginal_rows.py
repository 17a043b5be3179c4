"""The rows that `marginals` needs: as a kept factor has them, or else from the Jacobian of the whole problem."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from caspar.analysis.kept_factor import FactorAt
from caspar.analysis.marginals import Gathered
from caspar.compiler.bounds import fixed_mask
from caspar.errors import ModelError
from caspar.linalg.sparse.incremental.gather import gather
from caspar.model.symbols import Named
from caspar.solvers.info import SolverInfo
from caspar.solvers.least_squares.incremental.layout import Task

if TYPE_CHECKING:
    from caspar.analysis.linearised import Linearised


class KeptElements:
    def __init__(self, factor: FactorAt) -> None:
        self._factor, self.values, self.starts = factor, factor.values, factor.state.starts
        self.latest = factor.info.derivatives

    def fixed(self) -> list[int]:
        bounds, found = self._factor.state.executable.bounds, list[int]()
        for x, start in self.starts.items():
            if x.fixed is not None or x in bounds:
                mask = fixed_mask(x, self.values) | np.equal(*bounds.of(x, self.values))
                found += (start + np.flatnonzero(mask)).tolist()
        return found

    def gather(self, dropped: list[int], columns: list[int], fixed: list[int], root: Named) -> Gathered:
        factor, forest = self._factor, self._factor.forest
        factor.run(Task.LINEARISE)
        own = next(span for term, span in zip(factor.layout.terms, forest.spans) if root in term.needs)
        asked = [*own, len(dropped), len(columns), len(fixed), *dropped, *columns, *fixed]
        tables = forest.held, *forest.tables[:3], factor.read(factor.layout.factor.numbers).view(np.int64)
        height, needed = 0, 2 * len(columns) + 1
        while needed > height:
            height, question = needed, np.array(asked)
            out = np.zeros((len(columns) + 1, height))
            needed = gather(question, *tables, out.view(np.int64).ravel())
        return Gathered(out.T, None, int(question[0]))


class WholeJacobian:
    """Any least-squares problem's, with constraints too."""

    def __init__(self, local: Linearised, info: SolverInfo) -> None:
        self._local, self._info, self.values = local, info, local.values
        self.latest = info.derivatives
        self.starts = dict(zip(local.columns, accumulate((own.size for own in local.columns.values()), initial=0)))

    def fixed(self) -> list[int]:
        return np.flatnonzero(self._local.fixed()).tolist()

    def gather(self, dropped: list[int], columns: list[int], fixed: list[int], root: Named) -> Gathered:
        local = self._local
        if local.curvature()[0] is None or local.residuals is None:
            raise ModelError("marginalize needs a cost that is a sum of squares")
        groups = [(local.data.rows(loops), count, bool(loops), root in needs) for loops, count, needs in self._terms()]
        parts = [_chosen(sparse.csr_array(local.residuals[1]), local.residuals[0], groups, dropped)]
        constraints = local.problem.constraints
        equal = np.flatnonzero(
            np.repeat([c.equality for c in constraints], [local.data.size(c.rows) for c in constraints] or 0)
        )
        if len(equal):
            gaps, normals = local.rows
            parts.append(_chosen(normals[1 + equal], gaps[1 + equal], [], dropped))
        read = np.concatenate([jacobian.nonzero()[1] for jacobian, _ in parts])
        outside = np.setdiff1d(read, [*columns, *fixed])
        first = np.isin(np.arange(len(columns)), np.unique(columns, return_index=True)[1])
        residuals, *equalities = (np.c_[np.where(first, own[:, columns].toarray(), 0), r] for own, r in parts)
        residuals = np.r_[residuals, np.zeros((len(columns) + 1, len(columns) + 1))]
        return Gathered(
            residuals, next((x for x in equalities if len(x)), None), int(outside[0]) if len(outside) else -1
        )

    def _terms(self) -> list[Any]:
        from caspar.solvers.sensitivity.partials import Partials
        from caspar.solvers.sensitivity.question import Question

        if WholeJacobian not in self._info.derivatives:
            question = Question((), (self._local.model.weights,), "curvature")
            self._info.derivatives[WholeJacobian] = Partials(self._local.problem, question).terms
        return self._info.derivatives[WholeJacobian]


def _chosen(jacobian: Any, values: np.ndarray, groups: list[Any], dropped: list[int]) -> tuple[Any, np.ndarray]:
    """A group has so many rows, of so many values that go `together`. It may be chosen `anyway`."""
    chosen, end = abs(jacobian[:, dropped]).sum(axis=1) != 0, 0
    for rows, count, together, anyway in groups:
        own = chosen[end : (end := end + rows * count)].reshape(rows, count)
        own |= anyway | (together & own.any(1, keepdims=True))
    return jacobian[np.flatnonzero(chosen)], values[chosen]
