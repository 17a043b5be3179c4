"""What `solve_batch` returns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

from caspar.api.result import ByName, Result
from caspar.arrays import on_host
from caspar.errors import ModelError
from caspar.execution.batch import BatchRunner, Chunks, Rows, joined
from caspar.execution.display import progress_bar
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import STATUS, Limits, RawResult
from caspar.execution.progress import OUTCOME, TRACED, Reason
from caspar.model.complex import pairs
from caspar.model.expr import Constant, Expr
from caspar.model.symbols import named
from caspar.model.traversal import replace
from caspar.model.vectorize import vmap
from caspar.solvers.info import SolverInfo


def _column(name: str, dtype: type = float) -> Any:
    return cached_property(lambda self: self._exported(self._outcome[:, OUTCOME.index(name)].astype(dtype, copy=False)))


class BatchResult(Result):
    """A `Result` whose `x`, `result[e]`, `cost`, `nit`, `success`, `status` and so on have a row for each member."""

    nit, cost, initial_cost = _column("nit", int), _column("cost"), _column("initial_cost")
    optimality, violation = _column("optimality"), _column("violation")

    def __init__(
        self, info: SolverInfo, batches: BatchRunner, inputs: Inputs, limits: Limits, rows: Rows, seconds: Any
    ) -> None:
        self._info, self._limits, self._kind, self._seconds = info, limits, inputs.kind, seconds
        self._outcome, self._trace = rows["outcome"], rows.get("trace")
        point = {x: rows[k] for k, x in enumerate(info.smooth.variables)}
        memory = {k: x for k, x in rows.items() if isinstance(k, str) and k not in ("outcome", "trace")}
        self._declared = {x: x.value for x in info.with_fixed}
        self._raw = RawResult(batches.algorithm, [], inputs.parameters, point, memory, np.zeros(0), batches.peak)

    def __len__(self) -> int:
        return len(self._outcome)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Result]:
        return map(self.member, range(len(self)))

    def member(self, k: int) -> Result:
        """One member's result, as `solve` would give it."""
        k = range(len(self))[k]
        parameters = {x: value[k, ...] if value.ndim > x.ndim else value for x, value in self._raw.parameters.items()}
        point = {x: rows[k, ...] for x, rows in self._raw.point.items()}
        memory, outcome = {name: rows[k] for name, rows in self._raw.memory.items()}, self._outcome[k].tolist()
        trace = np.transpose([rows[k, : int(outcome[1]) + 1] for rows in self.history.values()]).ravel()
        raw = RawResult(self._raw.algorithm, outcome, parameters, point, memory, trace, self._raw.peak)
        member = Result(self._info, raw, self._kind, self._limits, self._seconds)
        member._declared = self._declared
        if not self.history:
            member.history = ByName()
        return member

    def best(self) -> Result:
        """The converged member with the best cost, or the best of all if none has converged."""
        cost = self._info.problem.sign * on_host(self._outcome[:, OUTCOME.index("cost")])
        return self.member(int(np.lexsort((cost, ~on_host(self._converged())))[0]))

    def _converged(self) -> Any:
        return (self._outcome[:, 0] == Reason.STATIONARY.value) | (self._outcome[:, 0] == Reason.ROUNDING.value)

    @cached_property
    def success(self) -> Any:
        return self._exported(self._converged())

    @cached_property
    def status(self) -> Any:  # type: ignore[override]
        """Always an array of NumPy, as the other libraries hold no strings."""
        return np.array([STATUS.get(reason) for reason in Reason], object)[on_host(self._outcome[:, 0]).astype(int)]

    @cached_property
    def message(self) -> str:
        counts, failed = Counter(self.status.tolist()), np.flatnonzero(~on_host(self._converged()))
        text = ", ".join(f"{count:,} {status}" for status, count in counts.most_common()) or "No members"
        return text + (f". Member {failed[0]}: {self.member(failed[0]).message}" if len(failed) else ".")

    @cached_property
    def history(self) -> ByName[np.ndarray]:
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
        written = e if isinstance(e, str) else pairs.asexpr(e)
        e = self._expression(pairs.packed(written), "result[...]")
        return self._exported(self._values[e] if e in self._varying else pairs.unpacked(written, self._of_all(e)))

    @cached_property
    def _varying(self) -> Mapping[Any, Any]:
        return {x: value for x, value in self._values.items() if value.ndim > x.ndim}

    def _of_all(self, e: Expr) -> np.ndarray:
        from caspar.compiler.lower.values import value_of

        if not (arrays := [x for x in named([e]) if x in self._varying]):
            value = value_of(e, self._values)
            return np.broadcast_to(value, (len(self), *np.shape(value)))
        rows = [Constant(on_host(self._values[x])) for x in arrays]
        return value_of(vmap(lambda *own: replace([e], dict(zip(arrays, own)))[0])(*rows), self._values)

    def multiplier(self, constraint: Any) -> Any:
        found = self._multipliers.of_rows(constraint)
        return self._exported(np.array([on_host(r.multiplier(constraint)) for r in self]) if found is None else found)

    def covariance(self, symbol: Any, *, diagonal: bool = False) -> Any:
        """Member by member, on the host."""
        return self._exported(np.array([on_host(result.covariance(symbol, diagonal=diagonal)) for result in self]))

    def marginalize(self, prior: Any, drop: Any, onto: Any = None) -> dict[Any, np.ndarray]:
        """Member by member, with a row for each."""
        found = [result.marginalize(prior, drop, onto) for result in self]
        return {x: np.array([own[x] for own in found]) for own in found[:1] for x in own}

    def summary(self, *quantities: Any, **options: Any) -> Any:
        """A list, with each member's."""
        return [result.summary(*quantities, **options) for result in self]

    def free_directions(self) -> Any:
        return [result.free_directions() for result in self]

    def _failure(self) -> str:
        count = int((~self._converged()).sum())
        return f"{count:,} of {len(self):,} members have not converged" if count else ""

    def __repr__(self) -> str:
        return f"{len(self):,} members: {self.message}\n{self._how()}"


def no_members(info: SolverInfo, history: bool) -> Chunks:
    rows: Rows = {k: np.zeros((0, *x.shape)) for k, x in enumerate(info.smooth.variables)}
    rows["outcome"] = np.zeros((0, len(OUTCOME)))
    if history:
        rows["trace"] = np.zeros((0, 1))
    return lambda poll: iter([rows])


def collect(
    info: SolverInfo,
    batches: BatchRunner,
    chunks: Chunks,
    inputs: Inputs,
    limits: Limits,
    callback: Any,
    verbose: bool,
    began: float,
) -> BatchResult:
    """The time limit is for the whole batch. Members that a stop finds waiting are measured at their starts."""
    interrupt, ready, done, parts = batches.runner.interrupt, perf_counter(), 0, list[Rows]()

    def result(inputs: Inputs, rows: Rows) -> BatchResult:
        return BatchResult(info, batches, inputs, limits, rows, (ready - began, perf_counter() - ready))

    def poll(begun: int) -> None:
        show(min(begun, count))
        if perf_counter() - ready >= limits.time_limit:
            interrupt.cancel(Reason.TIME_LIMIT)

    with progress_bar(verbose, count := inputs.count()) as show:
        poll(0)
        for rows in chunks(poll):
            parts.append(rows)
            first, done = done, done + len(rows["outcome"])
            poll(done)
            if callback and count and not interrupt.reason and callback(result(inputs[first:done], rows)):
                interrupt.cancel()
    return result(inputs, joined(parts, inputs.kind and inputs.kind.gpu))
