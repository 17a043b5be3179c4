"""The rows that `marginals` needs: as a kept factor has them, or else from the Jacobian of the whole problem."""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.analysis.kept_factor import FactorAt
from caspar.compiler.bounds import fixed_mask
from caspar.errors import ModelError
from caspar.linalg.sparse.incremental import fields
from caspar.model.symbols import Named, Symbol
from caspar.solvers.info import SolverInfo
from caspar.solvers.least_squares.incremental.layout import Task

if TYPE_CHECKING:
    from caspar.analysis.linearised import Linearised


class KeptElements:
    def __init__(self, factor: FactorAt) -> None:
        self._factor, self.values, self.columns = factor, factor.values, factor.columns

    def fixed(self, x: Symbol) -> np.ndarray:
        bounds = self._factor.state.executable.bounds
        return fixed_mask(x, self.values) | (x in bounds and np.equal(*bounds.of(x, self.values)))

    def reading(self, dropped: np.ndarray, root: Named) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        factor, forest = self._factor, self._factor.forest
        factor.run(Task.LINEARISE)
        marked = np.zeros(len(forest.vertices) + 1, bool)  # the last stands for no vertex
        marked[dropped] = True
        if forest.vertices[dropped, fields.DOF].sum() != len(dropped):
            raise ModelError("`drop` must be whole rows of its symbols")
        numbers, blocks = factor.read(factor.layout.factor.numbers), []
        for term, (slots, entries) in zip(factor.layout.terms, forest.spans):
            (height, dofs), width = term.shape, term.shape.width
            vertices = forest.held[slots].reshape(-1, len(dofs))
            rows = np.flatnonzero(vertices[:, 0] >= 0 if root in term.needs else marked[vertices].any(1))
            own = numbers[entries].reshape(-1, term.shape.numbers)[rows, : height * width].reshape(-1, width)
            slot, within = _slots_of_columns(dofs)
            blocks.append(((vertices[rows][:, slot] + within).repeat(height, 0), own))
        columns = np.unique(np.concatenate([own.ravel() for own, _ in blocks]))
        matrix, end = np.zeros((sum(len(own) for _, own in blocks), len(columns) + 1)), 0
        for places, own in blocks:
            part = matrix[end : (end := end + len(own))]
            # Backwards, as a vertex that a row has twice has its slopes in the first slot.
            part[np.arange(len(own))[:, None], columns.searchsorted(places[:, ::-1])] = own[:, -2::-1]
            part[:, -1] = own[:, -1]
        return columns, matrix, matrix[:0]


@cache
def _slots_of_columns(dofs: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """For each column of an element: its slot, and its place in that."""
    return np.repeat(np.arange(len(dofs)), dofs), np.concatenate([np.arange(dof) for dof in dofs])


class WholeJacobian:
    """Any least-squares problem's, with constraints too."""

    def __init__(self, local: Linearised, info: SolverInfo) -> None:
        self._local, self._info, self.values, self.columns = local, info, local.values, local.columns.__getitem__

    def fixed(self, x: Symbol) -> np.ndarray:
        return self._local.fixed()[self.columns(x)]

    def reading(self, dropped: np.ndarray, root: Named) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        from scipy import sparse

        local = self._local
        if local.curvature()[0] is None or local.residuals is None:
            raise ModelError("marginalize needs a cost that is a sum of squares")
        groups = [(local.data.rows(loops), count, bool(loops), root in needs) for loops, count, needs in self._terms()]
        parts = [_chosen(sparse.csr_array(local.residuals[1]), local.residuals[0], groups, dropped)]
        shapes = [([local.data.size(x.size) for x in c.gap.axes], c.equality) for c in local.problem.constraints]
        equal = np.flatnonzero(np.repeat([own for _, own in shapes], [math.prod(shape) for shape, _ in shapes] or 0))
        gaps, normals = local.rows if len(equal) else (np.zeros(1), sparse.csr_array((1, local.n)))
        groups = [(math.prod(shape), 1, False, False) for shape, own in shapes if own]
        parts.append(_chosen(normals[1 + equal], gaps[1 + equal], groups, dropped))
        columns = np.unique(np.concatenate([jacobian.indices for jacobian, _ in parts]))
        residuals, equalities = (np.c_[jacobian[:, columns].toarray(), values] for jacobian, values in parts)
        return columns, residuals, equalities

    def _terms(self) -> list[Any]:
        from caspar.solvers.sensitivity.partials import Partials
        from caspar.solvers.sensitivity.question import Question

        if WholeJacobian not in self._info.derivatives:
            question = Question((), (self._local.model.weights,), "curvature")
            self._info.derivatives[WholeJacobian] = Partials(self._local.problem, question).terms
        return self._info.derivatives[WholeJacobian]


def _chosen(jacobian: Any, values: np.ndarray, groups: list[Any], dropped: np.ndarray) -> tuple[Any, np.ndarray]:
    """A group has so many rows, of so many values that go `together`. It may be chosen `anyway`."""
    chosen, end = abs(jacobian[:, dropped]).sum(axis=1) != 0, 0
    for rows, count, together, anyway in groups:
        own = chosen[end : (end := end + rows * count)].reshape(rows, count)
        own |= anyway | (together & own.any(1, keepdims=True))
    return jacobian[np.flatnonzero(chosen)], values[chosen]
