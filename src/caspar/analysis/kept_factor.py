"""The sparse factor at a result's point: the solver's own if it keeps one, or else one that its results share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.backends.choose import device_type
from caspar.compiler.lower.picks import pick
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
    """A state that has been loaded with a result's values."""

    def __init__(self, state: KeptState, raw: RawResult) -> None:
        self.state, self.layout, self._point = state, state.layout, raw.point
        point = {x: on_host(raw.point[x]) for x in state.executable.problem.variables}
        parameters = {x: on_host(value) for x, value in raw.parameters.items()}
        if state.linearised is not raw.point:
            bound = state.load(parameters, point)
            with bound.space.memory.active():
                state.executable.placements.place(bound, point)
        assert state.bound
        self.space, self.values, self.forest = state.bound.space, parameters | point, state.forest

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
        shape = tangent_shape(x, self.values[x].shape)
        return np.arange(start := self.state.starts[x], start + math.prod(shape)).reshape(shape)


def tangent_shape(x: Symbol, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[: -x.point_ndim], x.manifold.dof) if x.manifold else shape


def columns_picked(x: Symbol, e: Expr, columns: np.ndarray, values: Mapping[Any, Any]) -> np.ndarray | None:
    """Those that e picks among the `columns` of x. On a manifold, it must pick whole points."""
    if e is x or not x.manifold:
        return pick(e, columns, Data(values))
    first = np.broadcast_to(columns[(..., 0, *[None] * x.point_ndim)], (*columns.shape[:-1], *x.shape[-x.point_ndim :]))
    points = pick(e, first, Data(values))
    return None if points is None else points[(..., *[0] * x.point_ndim, None)] + np.arange(x.manifold.dof)


@contextmanager
def factor_at(info: SolverInfo, raw: RawResult) -> Iterator[FactorAt | None]:
    """None, if the problem can have no kept factor."""
    state = info.kept and info.kept()
    if not (state and state.lock.acquire(blocking=False)):  # the solver is gone, or is at work
        if (state := _shared(info)) is None:
            yield None
            return
        state.lock.acquire()
    try:
        try:
            found: FactorAt | None = FactorAt(state, raw)
        except TooLarge:
            found = info.derivatives[KeptState] = None
        yield found
    finally:
        state.lock.release()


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
