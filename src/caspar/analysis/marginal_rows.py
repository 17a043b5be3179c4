"""The rows that `marginals` needs: as a kept factor has them, or else from the Jacobian of the whole problem."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.analysis.kept_factor import FactorAt
from caspar.analysis.marginals import Gathered
from caspar.compiler.bounds import fixed_mask
from caspar.errors import ModelError
from caspar.execution.setup import named_in
from caspar.ir.scalar.node import building
from caspar.linalg.sparse.incremental.gather import gather
from caspar.model.axis import SHORT, AxisKind
from caspar.model.losses import with_whole_rows
from caspar.model.symbols import Named
from caspar.model.traversal import affected, walk
from caspar.solvers.info import SolverInfo
from caspar.solvers.least_squares.incremental.layout import Task

if TYPE_CHECKING:
    from caspar.analysis.linearised import Linearisation, Linearised


def is_concatenated(info: SolverInfo) -> bool:
    """Whether rows choose among parts that move. Each then reads all parts, and only its slopes tell which counts."""
    if is_concatenated not in info.derivatives:
        moving = affected(walk([info.problem.objective]), info.problem.variables)
        axes = [(not e.attr and not e.free, e.axes[e.attr]) for e in moving if e.op == "concatenate"]
        info.derivatives[is_concatenated] = any(
            axis.length is None or axis.length > SHORT or (leads and axis.role != AxisKind.ENTRIES)
            for leads, axis in axes
        )
    return info.derivatives[is_concatenated]


class KeptElements:
    def __init__(self, factor: FactorAt) -> None:
        self._factor, self.values, self.starts = factor, factor.values, factor.state.starts
        self.latest, self.objective = factor.info.derivatives, factor.info.problem.objective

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
        self.latest, self.objective = info.derivatives, info.problem.objective
        self.starts = dict(zip(local.columns, accumulate((own.size for own in local.columns.values()), initial=0)))

    def fixed(self) -> list[int]:
        return np.flatnonzero(self._local.fixed()).tolist()

    def gather(self, dropped: list[int], columns: list[int], fixed: list[int], root: Named) -> Gathered:
        local, parts = self._local, [self._residuals(dropped, root)]
        constraints = local.problem.constraints
        equal = np.flatnonzero(
            np.repeat([c.equality for c in constraints], [local.data.size(c.rows) for c in constraints] or 0)
        )
        if len(equal):
            gaps, normals = local.rows
            chosen = 1 + equal[_reads(normals[1 + equal], dropped)]
            parts.append((normals[chosen], gaps[chosen]))
        read = np.concatenate([jacobian.nonzero()[1] for jacobian, _ in parts])
        outside = np.setdiff1d(read, [*columns, *fixed])
        first = np.isin(np.arange(len(columns)), np.unique(columns, return_index=True)[1])
        residuals, *equalities = (np.c_[np.where(first, own[:, columns].toarray(), 0), r] for own, r in parts)
        residuals = np.r_[residuals, np.zeros((len(columns) + 1, len(columns) + 1))]
        return Gathered(
            residuals, next((x for x in equalities if len(x)), None), int(outside[0]) if len(outside) else -1
        )

    def _residuals(self, dropped: list[int], root: Named) -> tuple[Any, np.ndarray]:
        """J and r of the prior, and of each row that reads a dropped column, even with a slope of zero."""
        from caspar.analysis.chain_rule import chain_rule

        if WholeJacobian not in self.latest:
            self.latest[WholeJacobian] = _terms(self._info)
        model, terms = self.latest[WholeJacobian]
        parts = model.curvature(self.values)
        jacobian, ones = chain_rule(parts).sparse(), {"first": np.ones_like(parts["first"])}
        pattern = jacobian if is_concatenated(self._info) else chain_rule(parts | ones).sparse()
        chosen, end = _reads(pattern, dropped), 0
        for loops, count, needs in terms:
            own = chosen[end : (end := end + self._local.data.rows(loops) * count)].reshape(-1, count)
            own |= (root in needs) | own.any(1, keepdims=True)
        return jacobian[np.flatnonzero(chosen)], parts["values"][chosen]


def _terms(info: SolverInfo) -> tuple[Linearisation, list[Any]]:
    """The residuals' model; and for each of its terms the loops, the residuals of a row, and the parameters."""
    from caspar.analysis.linearised import Linearisation
    from caspar.solvers.sensitivity.partials import Partials
    from caspar.solvers.sensitivity.question import Question

    model = Linearisation.of(info, info.problem.with_objective(with_whole_rows(info.problem.objective)))
    if not (squares := Partials(model.problem, Question((), (model.weights,), "curvature")).squares):
        raise ModelError("marginalize needs a cost that is a sum of squares")
    with building():
        terms = [
            x for term in squares.terms for x in ([term] if term.loops else squares.split(term, lambda _: object()))
        ]
    return model, [(term.loops, len(term.residuals), named_in(term.residuals)) for term in terms]


def _reads(jacobian: Any, columns: list[int]) -> np.ndarray:
    return abs(jacobian[:, columns]).sum(axis=1) != 0
