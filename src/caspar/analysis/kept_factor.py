"""The sparse factor at a result's point: the solver's own if it keeps one, or else one that its results share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.backends.choose import device_type
from caspar.compiler.picks import pick, rows_picked
from caspar.errors import NotIncremental, TooLarge
from caspar.execution.data import Data
from caspar.execution.outcome import RawResult
from caspar.ir.program.language import Buffer, Var
from caspar.model.expr import Expr
from caspar.model.symbols import Symbol
from caspar.solvers.build import Recipe, build
from caspar.solvers.choose import INCREMENTAL
from caspar.solvers.info import SolverInfo
from caspar.solvers.least_squares.incremental.layout import Task
from caspar.solvers.least_squares.incremental.state import KeptState


class FactorAt:
    """A context in which a state is loaded with a result's values. It gives None if the problem can have none."""

    def __init__(self, info: SolverInfo, raw: RawResult) -> None:
        self.info, self._raw, self._point = info, raw, raw.point
        self._lock: Any = None

    def __enter__(self) -> FactorAt | None:
        state = self.info.kept and self.info.kept()
        if not (state and state.lock.acquire(blocking=False)):  # the solver is gone, or is at work
            if (state := _shared(self.info)) is None:
                return None
            state.lock.acquire()
        self._lock = state.lock
        try:
            self._load(state)
        except BaseException as error:
            self.__exit__()
            if not isinstance(error, TooLarge):
                raise
            self.info.derivatives[KeptState] = None
            return None
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    def _load(self, state: KeptState) -> None:
        self.state, self.layout, self.values = state, state.layout, {**self._raw.parameters, **self._point}
        if self.info.target != "cpu":
            self.values = {x: on_host(value) for x, value in self.values.items()}
        if state.linearised is not self._point:
            bound = state.load(self.values)
            with bound.space.memory.active():
                state.executable.placements.place(bound, self.values)
        assert state.bound
        self.space, self.forest = state.bound.space, state.forest

    def run(self, task: Task, settings: Mapping[Var, float] | None = None) -> None:
        known = self.state.linearised is self._point
        if not (known and task is Task.LINEARISE):
            self.state.run(task, {self.layout.linearised: known, **(settings or {})})
        self.state.linearised = self._point

    def read(self, buffer: Buffer, stop: int | None = None) -> np.ndarray:
        """On the host. It may be the buffer itself."""
        array, memory = self.space.arrays[buffer][:stop], self.space.memory
        if memory.xp is np:
            return array
        with memory.active():
            return memory.read(array)

    def write(self, buffer: Buffer, values: np.ndarray) -> None:
        with self.space.memory.active():
            self.space.memory.write(self.space.arrays[buffer][: len(values)], values)

    def columns(self, x: Symbol) -> np.ndarray:
        """In the shape of its tangent."""
        shape = _tangent_shape(x, self.values[x].shape)
        return np.arange(start := self.state.starts[x], start + math.prod(shape)).reshape(shape)

    def columns_picked(self, x: Symbol, e: Expr) -> np.ndarray | None:
        """Those of e, in the shape of its tangent. On a manifold, it must pick whole points of x."""
        if e.op == "take" and e.args[0] is x and e.ndim == x.ndim - 1 and e.args[1].op == "number":  # one row
            rows, shape = rows_picked(e, x, len(self.values[x]), self.values), _tangent_shape(x, x.shape)[1:]
            start = None if rows is None else self.state.starts[x] + rows[0] * math.prod(shape)
            return None if start is None else np.arange(start, start + math.prod(shape)).reshape(shape)
        columns, data = self.columns(x), Data(self.values)
        if e is x or not x.manifold:
            return pick(e, columns, data)
        first = np.broadcast_to(columns[(..., 0, *[None] * x.point_ndim)], self.values[x].shape)
        points = pick(e, first, data)
        return None if points is None else points[(..., *[0] * x.point_ndim, None)] + np.arange(x.manifold.dof)


def _tangent_shape(x: Symbol, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[: -x.point_ndim], x.manifold.dof) if x.manifold else shape


def _shared(info: SolverInfo) -> KeptState | None:
    if KeptState not in info.derivatives:
        cpu, state = device_type("cpu"), None
        if info.target != "numpy" and cpu.available():
            try:
                state = KeptState(build(Recipe(info.problem, INCREMENTAL, {}), cpu.from_options(0, info.options)))
            except NotIncremental:
                state = None
        info.derivatives[KeptState] = state
    return info.derivatives[KeptState]
