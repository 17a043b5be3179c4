"""What `solve_batch` returns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from caspar.analysis.multipliers import Multipliers
from caspar.api.inputs import Inputs
from caspar.api.origin import Origin
from caspar.api.result import ByName, Result
from caspar.api.verdict import STATUS, Limits
from caspar.arrays import on_host
from caspar.compiler.lower.values import value_of
from caspar.errors import ModelError
from caspar.execution.progress import OUTCOME, TRACED, Reason
from caspar.model.expr import Constant, Expr, replace
from caspar.model.symbols import named
from caspar.model.vectorize import vmap

#: What members leave, a row for each: under its number among the method's unknowns, each of those; under its name, each
#: part of the memory; and "outcome" and perhaps "trace". The keys mean the same in every process.
Rows = dict[int | str, Any]


def _column(name: str, dtype: type = float) -> Any:
    return cached_property(lambda self: self._exported(self._outcome[:, OUTCOME.index(name)].astype(dtype, copy=False)))


class BatchResult(Result):
    """A `Result` whose `x`, `result[e]`, `cost`, `nit`, `success`, `status` and so on have a row for each member."""

    nit, cost, initial_cost = _column("nit", int), _column("cost"), _column("initial_cost")
    optimality, violation = _column("optimality"), _column("violation")

    def __init__(
        self, origin: Origin, inputs: Inputs, limits: Limits, rows: Rows, seconds: ByName[float], peak: int
    ) -> None:
        self._origin, self._limits, self._kind, self._declared = origin, limits, inputs.kind, origin.declared()
        self._variables, self._outcome, self._trace = origin.problem.variables, rows["outcome"], rows.get("trace")
        self._values = inputs.parameters | {x: rows[k] for k, x in enumerate(origin.smooth.variables)}
        self._memory = {k: x for k, x in rows.items() if isinstance(k, str) and k not in ("outcome", "trace")}
        self.method, self.linear_solver = origin.method, origin.linear_solver
        self.target, self.dtype, self.seconds, self.memory_bytes = origin.target, origin.dtype, seconds, peak

    def __len__(self) -> int:
        return len(self._outcome)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Result]:
        return map(self.member, range(len(self)))

    def member(self, k: int) -> Result:
        """One member's result, as `solve` would give it."""
        k = range(len(self))[k]
        values = {x: value[k, ...] if value.ndim > x.ndim else value for x, value in self._values.items()}
        memory, outcome = {name: rows[k] for name, rows in self._memory.items()}, self._outcome[k].tolist()
        history = ByName({name: rows[k, : int(outcome[1]) + 1] for name, rows in self.history.items()})
        measured = {"history": history, "seconds": self.seconds, "memory_bytes": self.memory_bytes}
        return self._origin.result(
            outcome, values, memory, self._limits, self._kind, _declared=self._declared, **measured
        )

    def best(self) -> Result:
        """The converged member with the best cost, or the best of all if none has converged."""
        cost = self._origin.problem.sign * on_host(self._outcome[:, OUTCOME.index("cost")])
        return self.member(int(np.lexsort((cost, ~on_host(self._converged())))[0]))

    def _converged(self) -> Any:
        return (self._outcome[:, 0] == Reason.STATIONARY.value) | (self._outcome[:, 0] == Reason.ROUNDING.value)

    @cached_property
    def success(self) -> Any:
        return self._exported(self._converged())

    @cached_property
    def status(self) -> Any:  # type: ignore[override]
        """Always an array of NumPy, as no other library holds words."""
        return np.array([STATUS.get(reason) for reason in Reason], object)[on_host(self._outcome[:, 0]).astype(int)]

    @cached_property
    def message(self) -> str:  # type: ignore[override]
        counts, failed = Counter(self.status.tolist()), np.flatnonzero(~on_host(self._converged()))
        text = ", ".join(f"{count:,} {status}" for status, count in counts.most_common()) or "No members"
        return text + (f". Member {failed[0]}: {self.member(failed[0]).message}" if len(failed) else ".")

    @cached_property
    def history(self) -> ByName[np.ndarray]:  # type: ignore[override]
        """Empty unless it was asked for. A member's row is NaN past its last iteration."""
        if self._trace is None:
            return ByName()
        trace = on_host(self._trace)
        table = trace[:, 1:].reshape(len(trace), (trace.shape[1] - 1) // len(TRACED), len(TRACED))
        table = table[:, : int(trace[:, 0].max(initial=0))]
        filled = np.arange(table.shape[1]) < trace[:, :1]
        return ByName((name, np.where(filled, table[..., k], math.nan)) for k, name in enumerate(TRACED))

    def __getitem__(self, e: Any) -> Any:
        if isinstance(e, int | np.integer | slice):
            raise ModelError("result[...] takes a symbol or an expression. For one member, use result.member(k)")
        e = self._expression(e, "result[...]")
        return self._exported(self._values[e] if e in self._varying else self._of_all(e))

    @cached_property
    def _varying(self) -> Mapping[Any, Any]:
        return {x: value for x, value in self._values.items() if value.ndim > x.ndim}

    def _of_all(self, e: Expr) -> np.ndarray:
        if not (arrays := [x for x in named([e]) if x in self._varying]):
            value = value_of(e, self._values)
            return np.broadcast_to(value, (len(self), *np.shape(value)))
        rows = [Constant(on_host(self._values[x])) for x in arrays]
        return value_of(vmap(lambda *own: replace([e], dict(zip(arrays, own)))[0])(*rows), self._values)

    def multiplier(self, constraint: Any) -> Any:
        flat = self._memory.get("multipliers", np.zeros((len(self), 0)))
        found = Multipliers(self._origin.problem, self._values, flat).of_rows(constraint)
        return self._exported(np.array([on_host(r.multiplier(constraint)) for r in self]) if found is None else found)

    def covariance(self, symbol: Any) -> Any:
        """Member by member, on the host."""
        return self._exported(np.array([on_host(result.covariance(symbol)) for result in self]))

    def free_directions(self) -> Any:
        return [result.free_directions() for result in self]

    def __repr__(self) -> str:
        return f"{len(self):,} members: {self.message}\n{self._how()}"
