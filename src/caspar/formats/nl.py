"""Problems from AMPL, Pyomo and JuMP as .nl files, and their solutions as .sol files."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from caspar.api.problem import Problem
from caspar.api.result import Result, Status
from caspar.errors import FormatError, ModelError, warn
from caspar.formats.files import FileName, write_chunks
from caspar.formats.nl_expressions import formula
from caspar.formats.nl_lines import Lines
from caspar.formats.nl_segments import Body, Segments
from caspar.model.expr import Expr
from caspar.model.symbols import Symbol

#: Linear parts with more entries than this become arrays of data, so that the code does not grow with them.
WRITTEN_OUT = 64
#: AMPL's solve_result_num. Any other status is a failure, 500.
OUTCOMES = {
    Status.converged: 0,
    Status.infeasible: 200,
    Status.unbounded: 300,
    Status.max_iterations: 400,
    Status.time_limit: 400,
    Status.cancelled: 400,
}


class Nl:
    """A general problem: its `problem`, the unknowns `x` in the file's order, and its constraints' `names`."""

    def __init__(self, path: FileName, file: Segments) -> None:
        self._path, self._options, self._tolerance = path, file.options, file.tolerance
        start = np.zeros(file.unknowns)
        start[list(file.start)] = list(file.start.values())
        lower, upper = np.transpose(file.bounds)
        crossed = lower > upper  # as constraints, these make the problem infeasible and not malformed
        self.x = Symbol("x", value=start, lower=_limit(lower, crossed, -np.inf), upper=_limit(upper, crossed, np.inf))
        self._variables: dict[int, Expr] = {}
        for number in sorted(file.defined):
            self._variables[number] = self._value(file.defined[number])

        goal = file.objectives.get(0, Body([0.0]))
        if len(file.objectives) > 1:
            warn(f"{path} has {len(file.objectives)} objectives; only the first, {goal.name}, is solved")
        self.problem = Problem(self._value(goal), variables=[self.x], maximize=goal.maximize)
        for k in np.flatnonzero(crossed):
            self.problem.add_constraint([self.x[k] >= lower[k], self.x[k] <= upper[k]], f"bounds of v{k}")

        rows = [file.constraints[k] for k in range(file.rows)]
        self.names = [row.name for row in rows]
        self._conditions: list[tuple[Any, Expr]] = []  # with the rows that each stands for
        self._constrain(rows, *np.reshape(file.ranges, (-1, 2)).T)

    def __str__(self) -> str:
        sense = ", maximised" if self.problem.maximize else ""
        return f"{len(self.x):,} variables, {len(self.names):,} constraints{sense}"

    def duals(self, result: Result) -> np.ndarray:
        """d(cost)/d(bound) of each constraint, in the file's order."""
        duals = np.zeros(len(self.names))
        for rows, condition in self._conditions:
            duals[rows] -= result.multiplier(condition)
        return duals

    def write(self, path: FileName, result: Result) -> None:
        """A text .sol file, as in "Hooking Your Solver to AMPL" (Gay, 1997): the duals, then the unknowns."""
        x, duals = result[self.x].tolist(), self.duals(result).tolist()
        tolerance = self._tolerance if self._options[1:2] == ["3"] else []
        message = f"Caspar: {result.status}. {' '.join(result.message.split())}"
        options = ["Options", len(self._options) + 2 * len(tolerance), *self._options]
        counts = [len(duals), len(duals), len(x), len(x), *tolerance]
        lines = [message, "", *options, *counts, *duals, *x, f"objno 0 {OUTCOMES.get(result.status, 500)}"]
        write_chunks(path, (f"{line}\n" for line in lines))

    def plot(self, result: Result, path: FileName | None = None) -> Any:
        return result.plot(path)

    def _constrain(self, rows: Sequence[Body], lower: np.ndarray, upper: np.ndarray) -> None:
        """Each row alone, but for the linear ones if they are large: those are one sparse product for each relation."""
        linear = np.array([row.tokens == [0.0] and isinstance(row.tokens[0], float) for row in rows], bool)
        linear &= sum(len(rows[k].linear) for k in np.flatnonzero(linear).tolist()) > WRITTEN_OUT
        equal = lower == upper
        relations = [
            (operator.eq, lower, equal),
            (operator.ge, lower, ~equal & np.isfinite(lower)),
            (operator.le, upper, ~equal & np.isfinite(upper)),
        ]
        for k in np.flatnonzero(~linear).tolist():
            value = self._value(rows[k])
            for relation, limits, holds in relations:
                if holds[k]:
                    self._add(k, relation(value, limits[k]), self.names[k])
        for relation, limits, holds in relations:
            if chosen := np.flatnonzero(linear & holds).tolist():
                value = _matrix([rows[k] for k in chosen], len(self.x)) @ self.x
                self._add(chosen, relation(value, limits[chosen]), [self.names[k] for k in chosen])

    def _add(self, rows: Any, condition: Expr, name: Any) -> None:
        self._conditions.append((rows, self.problem.add_constraint(condition, name)))

    def _variable(self, number: int) -> Expr:
        if number not in self._variables:
            self._variables[number] = self.x[number]
        return self._variables[number]

    def _value(self, body: Body) -> Expr:
        linear = {number: factor for number, factor in body.linear.items() if factor}
        try:
            if len(linear) > WRITTEN_OUT and max(linear) < len(self.x):
                terms = [np.array([*linear.values()]) @ self.x[np.array([*linear])]]
            else:
                terms = [factor * self._variable(number) for number, factor in linear.items()]
            return reduce(operator.add, terms, formula(body.tokens, self._variable))
        except ModelError as error:
            raise FormatError(self._path, body.line, error.message) from None


def write_failure(path: FileName, cause: str) -> None:
    """A .sol file with no values."""
    lines = [f"Caspar: {' '.join(cause.split())}", "", "Options", 3, 1, 1, 0, 0, 0, 0, 0, "objno 0 500"]
    write_chunks(path, (f"{line}\n" for line in lines))


def _limit(limits: np.ndarray, crossed: np.ndarray, none: float) -> np.ndarray | None:
    limits = np.where(crossed, none, limits)
    return limits if np.isfinite(limits).any() else None


def _matrix(rows: Sequence[Body], columns: int) -> Any:
    from scipy.sparse import coo_array  # slow to import

    entries = [(i, j, factor) for i, row in enumerate(rows) for j, factor in row.linear.items()]
    i, j, factors = np.reshape(entries, (-1, 3)).T
    return coo_array((factors, (i.astype(int), j.astype(int))), shape=(len(rows), columns))


def read(path: FileName, chunks: Iterable[str]) -> Nl:
    return Nl(path, Segments(Lines(path, "".join(chunks))))
