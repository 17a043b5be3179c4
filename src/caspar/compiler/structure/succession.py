"""What a shift along the horizon needs: for each unknown and each row, the one that is a stage later."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from caspar.compiler.bounds import fixed_mask
from caspar.compiler.structure.incidence import Incidence
from caspar.compiler.structure.lifting import Functions, lowered_for_lifting
from caspar.compiler.structure.symmetry import Symmetry, SymmetrySearch
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.ir.scalar.node import building
from caspar.model.constraints import Formulation
from caspar.model.symbols import Symbol, named

#: The search is Python, and takes about a microsecond and a hundred bytes for each read of an unknown in a row.
MOST_READS = 30_000_000


class Succession:
    """Each table has the number of the successor. The last stage, and whatever belongs to no stage, has its own."""

    @building()
    def __init__(self, problem: Formulation, parameters: Mapping[Any, Any], most: float = MOST_READS) -> None:
        data, model = Data(parameters), lowered_for_lifting(problem)
        functions = Functions(model, problem.objective, [c.gap for c in problem.constraints])
        for fine in (False, True):  # a short simulation is one formula, whose states are no entries of any stage
            graph = self._graph = Incidence(functions, problem, data, fine, most)
            shapes: list[Hashable] = [(x.shape, x.manifold) for x in problem.variables for _ in self._points(x)]
            self._search = SymmetrySearch(graph.rows, graph.kinds, graph.columns, shapes)
            if (found := self._search.run(self._initial(problem))).columns:
                break
        else:
            raise ModelError(
                "This problem has no horizon to shift along: no chain of like terms or constraints leads from each "
                "stage of the unknowns to the next. Pass the result itself as `warm_start`, and any other start as x0"
            )
        for x in problem.variables:
            self._complete_array(found, x)
        self._complete_first_stages(found, shapes)
        self._complete_first_rows(found)
        columns, rows = np.arange(graph.columns), np.arange(graph.constraints)
        columns[list(found.columns)] = list(found.columns.values())
        #: Over the constraints' rows; and over the entries of the stages that the interior point lifts.
        self.rows = np.array([found.rows.get(i, i) for i in rows.tolist()], int)
        self.lifted = _within(np.concatenate([rows[:0], *(graph.of_source[x] for x in functions.lifted)]), columns)
        for x in problem.variables:
            if x.fixed is not None:  # its value is data
                held = self._points(x)[fixed_mask(x, parameters).reshape(len(self._points(x)), -1).any(1)]
                columns[held] = held
        self._columns = columns
        #: The unknowns in the order of a `Point`'s steps.
        manifolds = list(dict.fromkeys([None, *(x.manifold for x in model.variables)]))
        self.stepped = sorted(model.variables, key=lambda x: manifolds.index(x.manifold))

    def entries(self, symbols: Sequence[Symbol], tangent: bool = False) -> np.ndarray:
        """Over the entries of some symbols end to end, or over those of their steps."""
        points = np.concatenate([self._points(x) for x in symbols])
        widths = [(x.manifold.dof if tangent else x.manifold.size) if x.manifold else 1 for x in symbols]
        return spread(_within(points, self._columns), np.repeat(widths, [len(self._points(x)) for x in symbols]))

    def _points(self, x: Symbol) -> np.ndarray:
        return self._graph.of_symbol[x][:: x.manifold.size if x.manifold else 1]

    def _initial(self, problem: Formulation) -> list[int]:
        """The columns that a parameter sets; or else those that anything does."""
        graph, bounds = self._graph, [bound for bound in problem.bounds if bound.side == 0]
        measured = [bound for bound in bounds if named([bound.limit])]
        columns = [j for x in measured or bounds for j in graph.of_symbol[x.symbol][x.entries].ravel().tolist()]
        rows = (
            row for row, equality in zip(graph.rows[: graph.constraints], graph.kinds) if equality and len(row) == 1
        )
        return columns if measured else columns + [j for (j,) in rows]

    def _complete_array(self, found: Symmetry, x: Symbol) -> None:
        """If one axis of a symbol is time, it is so in the stages that are unlike the others too."""
        points = self._points(x).reshape(x.shape[: x.ndim - x.point_ndim] if x.manifold else x.shape)
        own = points.ravel().tolist()
        strides = {found.columns[j] - j for j in own if j in found.columns}
        if points.ndim == 1 and sum(map(found.is_first, own)) > 1:  # it holds several trajectories
            return
        for axis, length in enumerate(points.shape):
            if length > 1 and strides == {stride := math.prod(points.shape[axis + 1 :])}:
                for j in np.delete(points, -1, axis).ravel().tolist():
                    if self._search.readers[j + stride] and (points.ndim > 1 or found.has(j + stride)):
                        found.link(j, j + stride)

    def _complete_first_stages(self, found: Symmetry, kinds: Sequence[Hashable]) -> None:
        """Where the first state is data, the first rows are shorter than others. Their unknowns go by the stride."""
        search, firsts = self._search, [j for j in range(len(kinds)) if found.is_first(j)]
        last = found.later_columns - found.columns.keys()
        for first in firsts:
            stride = found.columns[first] - first
            for j in range(first - stride, -1, -stride):
                is_terminal = any(not last.isdisjoint(search.rows[i]) for i in search.readers[j])
                if found.has(j) or kinds[j] != kinds[first] or not search.readers[j] or is_terminal:
                    break
                found.link(j, j + stride)

    def _complete_first_rows(self, found: Symmetry) -> None:
        """Such a row is followed by the first that has the successors of all its columns."""
        graph = self._graph
        for i, row in reversed(list(enumerate(graph.rows[: graph.constraints]))):
            if len(row) > 1 and i not in found.rows and i not in found.later_rows:
                following = {found.columns.get(j, -1) for j in row}
                near = self._search.readers[max(following)] if min(following) >= 0 else []
                firsts = (k for k in near if k in found.rows and k not in found.later_rows)
                fitting = (k for k in firsts if graph.kinds[k] == graph.kinds[i] and following < set(graph.rows[k]))
                if (k := next(fitting, None)) is not None:
                    found.rows[i] = k
                    found.later_rows.add(k)


def _within(some: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """The table for some columns alone."""
    number = np.full(len(successors), -1)
    number[some] = own = np.arange(len(some))
    return np.where(number[successors[some]] < 0, own, number[successors[some]])


def spread(successors: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """From a table over groups to one over their entries."""
    starts = widths.cumsum() - widths
    moves = np.where(widths[successors] == widths, starts[successors] - starts, 0)
    return np.arange(widths.sum()) + moves.repeat(widths)
