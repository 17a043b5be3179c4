"""Problems from AMPL, Pyomo and JuMP as .nl files, and their solutions as .sol files."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from caspar.api.problem import Problem
from caspar.api.result import Result
from caspar.errors import FormatError, ModelError, warn
from caspar.formats.files import FileName, read_bytes
from caspar.formats.nl.expressions import formula
from caspar.formats.nl.header import NlHeader
from caspar.formats.nl.records import BINARY_FORMS, BYTE_ORDERS, HEADER_LINES, Lines, Packed
from caspar.formats.nl.segments import Body, Segments
from caspar.formats.nl.sol import FAILURE, OUTCOMES, write_solution
from caspar.model.constraints import picked_entries
from caspar.model.expr import Expr
from caspar.model.symbols import Symbol

#: Linear parts with more entries than this become arrays of data, so that the code does not grow with them.
WRITTEN_OUT = 64
#: A start on or past a bound goes this share of its size, or of the range, inside it, as in Ipopt.
PUSH = 0.01


class Nl:
    """A general problem: its `problem`, the unknowns `x` in the file's order, and its constraints' `names`."""

    def __init__(self, path: FileName, file: Segments) -> None:
        self._path, self._header = path, file.header
        start = np.zeros(file.header.unknowns)
        start[list(file.start)] = list(file.start.values())
        lower, upper = np.transpose(file.bounds)
        crossed = lower > upper  # as constraints, these make the problem infeasible and not malformed
        self._bounds = np.where(crossed, -np.inf, lower), np.where(crossed, np.inf, upper)
        least, most = (limits if np.isfinite(limits).any() else None for limits in self._bounds)
        self.x = Symbol("x", value=_inside(start, *self._bounds), lower=least, upper=most)
        self._variables: dict[int, Expr] = {}
        for number in sorted(file.defined):
            self._variables[number] = self._value(file.defined[number])

        goal = file.objectives.get(0, Body([0.0]))
        if len(file.objectives) > 1:
            warn(f"{path} has {len(file.objectives)} objectives; only the first, {goal.name}, is solved")
        self.problem = Problem(self._value(goal), variables=[self.x], maximize=goal.maximize)
        for k in np.flatnonzero(crossed):
            self.problem.add_constraint([self.x[k] >= lower[k], self.x[k] <= upper[k]], f"bounds of v{k}")

        rows = [file.constraints[k] for k in range(file.header.rows)]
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

    def reduced_costs(self, result: Result) -> np.ndarray:
        """d(cost)/d(bound) of each variable, in the file's order."""
        costs = 0.0 - result.multiplier(self.x)
        for _, condition in self._conditions:  # a row that is one variable is solved as a bound, but has its own dual
            for picked in filter(None, map(picked_entries, condition.args)):
                costs[picked[1]] += result.multiplier(condition)
        return costs

    def write(self, path: FileName, result: Result, *, zeros: bool = False) -> None:
        """A .sol file. Reduced costs are in it if a bound is active, or with `zeros` if there is any bound."""
        x, (lower, upper), suffixes = result[self.x], self._bounds, {}
        try:
            duals = self.duals(result)
            costs = self.reduced_costs(result) if result.success and np.isfinite(self._bounds).any() else None
        except ModelError:  # the method finds no multipliers
            duals, costs = np.zeros(0), None
        if costs is not None and (zeros or (np.minimum(x - lower, upper - x) <= abs(costs)).any()):
            from_below = (costs > 0) != self.problem.maximize
            suffixes = {
                "rc": costs,
                "ipopt_zL_out": np.where(from_below, costs, 0.0),  # the only names that JuMP reads
                "ipopt_zU_out": np.where(from_below, 0.0, costs),
            }
        message, outcome = f"{result.status}. {result.message}", OUTCOMES.get(result.status, FAILURE)
        write_solution(path, self._header, message, outcome, duals, x, suffixes)

    def plot(self, result: Result, path: FileName | None = None) -> Any:
        """How the solve converged."""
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


def _inside(start: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Models count on this: log(x) with x ≥ 0 and no start is common."""
    start = np.clip(start, lower, upper)
    push = PUSH * np.minimum(np.maximum(abs(start), 1), upper - lower)
    return np.where(start == lower, start + push, np.where(start == upper, start - push, start))


def _matrix(rows: Sequence[Body], columns: int) -> Any:
    from scipy.sparse import coo_array  # slow to import

    entries = [(i, j, factor) for i, row in enumerate(rows) for j, factor in row.linear.items()]
    i, j, factors = np.reshape(entries, (-1, 3)).T
    return coo_array((factors, (i.astype(int), j.astype(int))), shape=(len(rows), columns))


def read(path: FileName, chunks: Iterable[str], max_bytes: float) -> Nl:
    """A binary file is told by the first of its chunks of text, and then read again as bytes."""
    chunks = iter(chunks)
    header = NlHeader(Lines(path, text := next(chunks, "")))
    if header.form not in BINARY_FORMS:
        lines = Lines(path, text + "".join(chunks))
        return Nl(path, Segments(NlHeader(lines), lines))
    if not os.path.isfile(path):
        raise FormatError(path, None, "a binary .nl file cannot come through a pipe. Save it first")
    data = read_bytes(path, max_bytes)
    start = len(data) - len(data.split(b"\n", HEADER_LINES)[-1])
    return Nl(path, Segments(header, Packed(path, data, start, header.form, BYTE_ORDERS[header.arithmetic])))
