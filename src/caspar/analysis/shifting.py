"""A warm start a few stages later: where each number of a point and of a method's memory comes from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.backends.exchange import library_of
from caspar.compiler.structure.succession import MOST_READS, Succession, spread
from caspar.execution.packing import FlatLayout
from caspar.model.constraints import Constraint, Formulation
from caspar.solvers.info import SolverInfo


class Shift:
    """It is of the problem as the method takes it, and of parameters of certain shapes."""

    def __init__(
        self, problem: Formulation, method: str, parameters: Mapping[Any, Any], most: float = MOST_READS
    ) -> None:
        self.problem = problem
        if method == "admm":
            from caspar.solvers.admm.splitting import Splitting

            split = Splitting(problem)
            groups = [Constraint(rows.sum(-1) <= 0) for _, rows in split.groups]
            problem = Formulation(split.smooth, problem.variables, groups, problem.bounds)
            self._widths = np.diff(split.first)
        self._horizon = Succession(problem, parameters, most)

    def of_point(self, layout: FlatLayout) -> np.ndarray:
        sources = np.arange(layout.size)
        symbols = [x for x in self.problem.variables if x in layout.parts]
        places = np.concatenate([sources[layout.parts[x][0]] for x in symbols])
        sources[places] = places[self._horizon.entries(symbols)]
        return sources

    def of_memory(self, layout: FlatLayout) -> np.ndarray:
        """What belongs to no stage stays, and so does the memory of a fallback that has solved another form."""
        sources, horizon = np.arange(layout.size), self._horizon
        spans = {name: sources[span] for name, (span, _) in layout.parts.items()}
        rows, steps = horizon.rows, horizon.entries(horizon.stepped, tangent=True)
        tables = {"multipliers": [rows]}
        if "duals" in spans:
            count = len(spans["multipliers"])
            constraints = np.where(rows[:count] < count, rows[:count], np.arange(count))
            tables = {"multipliers": [constraints], "duals": [spread(rows, self._widths)]}
        elif "bounds" in spans:
            count = len(spans["multipliers"]) - len(rows)
            if count < 0 or len(spans["bounds"]) != 2 * (len(steps) + count):
                return sources
            lifted = horizon.lifted if len(horizon.lifted) == count else np.arange(count)
            tables = {
                "multipliers": [rows, lifted],
                "bounds": [steps, lifted] * 2,
                "units": [steps, lifted, rows, lifted],
            }
            tables["slacks"] = [horizon.entries(self.problem.variables[-1:])]
        for name, own in spans.items():
            for table in tables.get(name, ()):
                if len(table) <= len(own):
                    own[: len(table)], own = own[table], own[len(table) :]
        return sources


def gathers(
    info: SolverInfo, parameters: Mapping[Any, Any], point: FlatLayout, memory: FlatLayout, steps: int, gpu: Any
) -> Any:
    """For the point and for the memory, on the host or on a GPU. A batch has the horizon of its first member."""
    if (key := (point.key, memory.key)) not in info.shifts:
        own = {x: on_host(value[0] if value.ndim > x.ndim else value) for x, value in parameters.items()}
        shift = Shift(info.smooth, info.method, own)
        info.shifts[key] = shift.of_point(point), shift.of_memory(memory)
    with library_of(gpu) as xp:
        return [xp.asarray(repeated(sources, steps)) for sources in info.shifts[key]]


def repeated(sources: np.ndarray, times: int) -> np.ndarray:
    """By repeated squaring."""
    total = np.arange(len(sources))
    while times:
        total, sources, times = sources[total] if times % 2 else total, sources[sources], times // 2
    return total
