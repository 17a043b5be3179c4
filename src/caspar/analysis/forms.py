"""The two forms of a problem in which a solution can be differentiated: as written, and with slacks for its kinks.

A kink that holds a solution is an active constraint of the second. Only the interior point finds its slacks and
multipliers, so after any other method it solves again from there.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from caspar.analysis.programs import Program
from caspar.arrays import on_host
from caspar.backends.exchange import Kind, library_of
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.execution.inputs import Inputs
from caspar.execution.progress import OUTCOME, Reason
from caspar.model.constraints import Formulation
from caspar.model.epigraph import Epigraph
from caspar.model.expr import Expr
from caspar.model.kinks import listed
from caspar.model.proximal import refuse_proximal
from caspar.model.symbols import Named
from caspar.model.traversal import replace as substituted
from caspar.solvers.info import SolverInfo
from caspar.solvers.sensitivity.question import Tested

#: Two solutions are the same if each symbol differs by less than a share of its own size plus one of the greatest.
NEAR, NEGLIGIBLE = 0.02, 1e-4


def solution_of(info: SolverInfo, values: Mapping[Any, Any], memory: Mapping[str, Any], kind: Kind | None) -> Inputs:
    """The point and the multipliers of `info.smooth`, with a row for each member of a batch.

    If the solve went on with its kinks as they are, what belongs to the slacks is NaN.
    """
    smooth = info.smooth
    if smooth.constraints and "multipliers" not in memory:
        raise ModelError(f"{info.method} finds no multipliers. Go on from its result with another, by warm_start")
    parameters = {x: values[x] for x in info.problem.parameters}
    count = row_count(smooth, parameters)
    own = {name: y[..., :count] for name, y in memory.items() if name == "multipliers"}
    if (slacks := smooth.variables[-1]) not in values:
        with library_of(kind and kind.gpu) as xp:
            y, values = own["multipliers"], {**values, slacks: xp.full(slacks.shape, np.nan)}
            own["multipliers"] = xp.concatenate([xp.asarray(y), xp.full(count - len(y), np.nan)])
    return Inputs(parameters, {x: values[x] for x in smooth.variables}, own, kind)


def member_data(parameters: Mapping[Named, Any]) -> Data:
    """One member's sizes, but not its numbers."""
    return Data({x: np.broadcast_to(0.0, value.shape[value.ndim - x.ndim :]) for x, value in parameters.items()})


def row_count(problem: Formulation, parameters: Mapping[Named, Any]) -> int:
    data = member_data(parameters)
    return sum(data.size(c.rows) for c in problem.constraints)


class Written:
    tested, rows = None, ()

    def __init__(self, info: SolverInfo) -> None:
        self.problem = info.problem

    def convert(self, solution: Inputs) -> tuple[Inputs, np.ndarray]:
        """The solution in this form, and for each member whether it has one."""
        count, start = row_count(self.problem, solution.parameters), solution.start
        memory = {name: y[..., :count] if name == "multipliers" else y for name, y in solution.memory.items()}
        own = replace(solution, start={x: start[x] for x in self.problem.variables}, memory=memory)
        return own, np.ones(own.count() if own.varying else 1, bool)


class WithSlacks:
    """The slacks are the last symbol of `problem`, and their rows follow those of `original`."""

    def __init__(self, info: SolverInfo) -> None:
        self.original, self._program = info.problem, None
        if not info.has_slacks:
            self._program = Program(info, info.problem, "interior-point")
        self.problem = self._program.problem if self._program else info.smooth

    @cached_property
    def epigraph(self) -> Epigraph:
        """Equal to the one that made `problem`, but with a symbol of its own."""
        return Epigraph(self.original, but_unweighted=True)

    @cached_property
    def rows(self) -> tuple[Expr, ...]:
        """Those of `problem`, with the right slopes by weights that are zero."""
        own = self.epigraph.problem
        return tuple(substituted(own.rows, {own.variables[-1]: self.problem.variables[-1]}))

    @cached_property
    def tested(self) -> Tested | None:
        """A cone that is a constraint is treated as other constraints are, which may be on the verge of holding."""
        epigraph, first = self.epigraph, len(self.original.constraints)
        entries, rows = (epigraph.cone_size, len(epigraph.widths)) if epigraph.outer else (0, 0)
        return Tested(entries, first, rows) if entries < self.problem.variables[-1].size else None

    def convert(self, solution: Inputs) -> tuple[Inputs, np.ndarray]:
        if self._program is None:
            return solution, np.isfinite(on_host(solution.start[self.problem.variables[-1]][..., :1])).ravel()
        rows = self._program.run(replace(solution, memory={}))
        point = {x: rows[k] for k, x in enumerate(self.problem.variables)}
        memory = {"multipliers": rows["multipliers"][:, : row_count(self.problem, solution.parameters)]}
        own = Inputs(solution.parameters, point, memory, solution.kind)
        own = own if solution.varying else own[0]
        found = np.isin(on_host(rows["outcome"][:, 0]), (Reason.STATIONARY, Reason.ROUNDING))
        near = _are_near(point, solution.start, len(found))
        if (found & ~near).any():
            near |= self._is_convex_between(self._program, solution, own)
        return replace(own, memory={**solution.memory, **own.memory}), found & near

    def _is_convex_between(self, program: Program, first: Inputs, second: Inputs) -> np.ndarray:
        """Near each end of the way, where two separate minima would show. Solutions of zero have no size to go by."""
        shares, outcomes = np.array([0, NEAR, 1 - NEAR, 1]), []
        for share in shares.tolist():
            start = {x: (1 - share) * value + share * second.start[x] for x, value in first.start.items()}
            outcomes.append(on_host(program.run(replace(first, start=start, memory={}), max_iter=0)["outcome"]))
        cost, violation = (np.array(outcomes)[..., OUTCOME.index(name)] for name in ("cost", "violation"))
        rise = self.original.sign * (cost - cost[0] - shares[:, None] * (cost[-1] - cost[0]))
        return ((rise <= 1e-13 * abs(cost).max(0)) & (violation <= 10 * violation[[0, -1]].max(0))).all(0)

    def refusal(self, what: str, why: str) -> ModelError:
        return ModelError(f"There is no {what} here, at the kink of {listed(self.epigraph.kinks)}: {why}")


def _are_near(point: Mapping[Any, Any], given: Mapping[Any, Any], members: int) -> np.ndarray:
    def size(value: Any) -> np.ndarray:
        return on_host(abs(value).reshape(members, -1).max(-1)) if value.size else np.zeros(members)

    sizes = {x: size(value) for x, value in point.items()}
    least = NEGLIGIBLE * np.max(list(sizes.values()), axis=0)
    return np.all([size(point[x] - value) <= NEAR * sizes[x] + least for x, value in given.items()], axis=0)


Form = Written | WithSlacks


def forms(info: SolverInfo) -> Iterator[Form]:
    """In the order in which to try them. A method for smooth costs seldom converges on a kink."""
    refuse_proximal(info.problem.formulas)
    if smooth_method := not (info.has_slacks or info.method == "admm"):
        yield Written(info)
    if WithSlacks not in info.derivatives:
        found = None
        with suppress(ModelError):  # not every problem is one that the interior point takes
            found = WithSlacks(info) if info.has_slacks or Epigraph(info.problem).unknowns is not None else None
        info.derivatives[WithSlacks] = found
    if with_slacks := info.derivatives[WithSlacks]:
        yield with_slacks
    if not smooth_method:
        yield Written(info)
