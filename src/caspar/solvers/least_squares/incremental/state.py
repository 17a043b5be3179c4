"""What the host keeps between solves: a workspace with room to grow, the data in it, and the forest of fronts."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.backends.cpu.native import build_ahead
from caspar.backends.memory import Memory
from caspar.backends.workspace import Workspace
from caspar.compiler.bounds import fixed_mask
from caspar.errors import TooLarge
from caspar.execution.binding import Binding
from caspar.execution.data import Data
from caspar.execution.executable import Executable
from caspar.execution.snapshots import first_difference
from caspar.execution.unknowns import Adjoin
from caspar.ir.program.language import Var
from caspar.linalg.sparse.incremental import fields
from caspar.linalg.sparse.incremental.forest import Forest
from caspar.linalg.sparse.incremental.update import update
from caspar.solvers.least_squares.incremental.layout import UNCHANGED, FamilyLayout, KeptLayout, SourceLayout, Task

#: Each capacity is twice its count, in whole multiples of this.
GRAIN = 64
#: So few rows are evaluated again sooner than their data is compared.
FEW_ROWS = 200
#: The most numbers that the fronts may hold, a gigabyte; and those of the elements, as offsets have 32 bits.
MOST_STORED, MOST_NUMBERS = 2**27, 2**31 - 1


class KeptState:
    """Any count that outgrows its capacity doubles them all, and all is then loaded, ordered and evaluated afresh.

    So growth costs amortised constant time, and a problem that does not grow allocates nothing.
    """

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.layout: KeptLayout = executable.kept
        self.lock = threading.Lock()
        build_ahead(update)
        self.bound: Binding | None = None
        #: The point at which the rows were last evaluated, if that is known.
        self.linearised: Any = None
        #: Whether the latest `load` changed anything, and kept the rest.
        self.edited = False
        self._room = [0, 0, 0]
        self._sizes: dict[Any, int] = {}
        #: The first column of each symbol.
        self.starts: dict[Any, int] = {}
        self._open = [x for x in (*executable.problem.variables, *executable.problem.parameters) if None in x.shape]
        self._limited = [family for family in self.layout.families if any(family.limits)]

    def load(self, values: dict[Any, np.ndarray]) -> Binding:
        """Take in the parameters, which must never change, and the unknowns' shapes. The caller places the point."""
        bound, self.bound, self.linearised = self.bound, None, None  # a failure leaves nothing half loaded
        edited = self._update(bound, values) if bound else None
        bound, self.edited = None if edited is None else bound, bool(edited)
        try:
            while not bound:
                bound = self._afresh(values)
        except BaseException:
            self._room = [0, 0, 0]  # a smaller problem must not ask for what this one was refused
            raise
        self.bound = self.executable.setup.binding = bound
        return bound

    def run(self, task: Task, settings: Mapping[Var, float]) -> None:
        assert self.bound
        _run(self.bound.space, {self.layout.task: task, **settings})

    def _update(self, bound: Binding, values: dict[Any, Any]) -> bool | None:
        """Whether anything has changed; or None, if there is no room for that."""
        layout, space, flats = self.layout, bound.space, self._flat
        loaded: Any = bound.data.values
        changed = {x for x, value in values.items() if value is not loaded[x]}
        if (recounted := [values[x].shape for x in self._open] != self._shapes) and not self._fits(values):
            return None
        loaded.update(values)
        changes, write = [recounted] + [UNCHANGED] * len(flats), space.memory.write
        with space.memory.active():
            for k, own in enumerate(layout.sources):
                if not changed.isdisjoint(own.needs) or (recounted and own.counted):
                    old, array = flats[k], space.arrays[own.buffer]
                    flats[k] = new = _flat(own, values)
                    if len(new) > len(array):
                        return None
                    if (first := 0 if self._few else first_difference(old, new)) < len(new) or len(new) < len(old):
                        write(array[first : len(new)], new[first:])
                        changes[1 + k] = first
            for family in self._limited:
                if recounted or not changed.isdisjoint(family.needs):
                    self._load_limits(space, family, values)
            edited = recounted or changes.count(UNCHANGED) < len(flats)
            return edited and (self._take_in(bound, changes) or None)

    def _fits(self, values: Mapping[Any, Any]) -> bool:
        """Count the rows."""
        data, layout = Data(values), self.layout
        data.check_sizes(layout.equal_sizes)
        self._shapes, self._counts = [values[x].shape for x in self._open], [data.size(size) for size in layout.sizes]
        self._needed = {term.capacity: self._counts[layout.sizes[term.rows]] for term in layout.terms}
        self._few = sum(self._needed.values()) <= FEW_ROWS
        self._needed |= {x.capacity: sum(values[own].size for own in x.symbols) // x.size for x in layout.families}
        return all(count <= self._sizes.get(size, -1) for size, count in self._needed.items())

    def _afresh(self, values: dict[Any, Any]) -> Binding | None:
        """None, if the forest turns out to need more room."""
        layout, executable, factor = self.layout, self.executable, self.layout.factor
        self.executable.setup.binding = None
        self._fits(values)
        self._flat = [_flat(own, values) for own in layout.sources]
        needed = self._needed | {own.buffer.size: len(flat) for own, flat in zip(layout.sources, self._flat)}
        sizes = self._sizes = {size: (2 * count // GRAIN + 1) * GRAIN for size, count in needed.items()}
        families = [(family.dof, sizes[family.capacity]) for family in layout.families]
        terms = [(term.shape, sizes[term.capacity]) for term in layout.terms]
        columns, numbers = sum(dof * n for dof, n in families), sum(shape.numbers * n for shape, n in terms)
        if numbers > MOST_NUMBERS:
            raise TooLarge("its rows are too many to keep")
        guess = sum(n for _, n in families), 8 * columns + 2 * sum(n for _, n in terms), 64 * columns
        room, listed, stored = self._room = [max(pair) for pair in zip(self._room, guess)]
        sizes |= {
            factor.columns: columns,
            factor.room: room,
            factor.storage: stored,
            factor.numbers.size: numbers + GRAIN,
        }

        data, memory = Data(values | sizes), executable.backend.memory()
        bound = Binding(data, Workspace(executable.code, memory, data.size), executable.backend.threads)
        for family in layout.families:
            symbols, first = family.symbols, data.size(family.start)
            self.starts |= {x: first + k * values[x].size // family.size * family.dof for k, x in enumerate(symbols)}
        host, space = memory if memory.xp is np else Memory(), bound.space
        self.forest = Forest(families, terms, (room, listed), lambda count: host.zeros(count, np.int32))
        with memory.active():
            for buffer, table in zip(factor.tables, self.forest.tables):
                space.arrays[buffer] = table if host is memory else memory.adopt(table, np.int32)
            Adjoin(executable.placements, executable.memory)(bound)
            space.link(executable.module)
            memory.write(space.arrays[layout.wanted], -1)
            for own, flat in zip(layout.sources, self._flat):
                memory.write(space.arrays[own.buffer][: len(flat)], flat)
            for family in self._limited:
                self._load_limits(space, family, values)
            return bound if self._take_in(bound, [1] + [0] * len(layout.sources)) else None

    def _load_limits(self, space: Workspace, family: FamilyLayout, values: Mapping[Any, Any]) -> None:
        (fixed, *ends), start = family.limits, 0
        for x in family.symbols:
            span = slice(start, start := start + values[x].size // family.size * family.dof)
            if fixed:
                space.memory.write(space.arrays[fixed][span], fixed_mask(x, values).ravel())
            for buffer, end in zip(filter(None, ends), self.executable.bounds.of(x, values)):
                space.memory.write(space.arrays[buffer][span], np.ravel(end) if np.ndim(end) else end)

    def _take_in(self, bound: Binding, changes: list[int]) -> bool:
        """Have the program find each row's vertices, and update the forest. Returns False if that has no room."""
        layout, space, forest = self.layout, bound.space, self.forest
        memory, arrays, on_host = space.memory, space.arrays, space.memory.xp is np
        if changes[0]:
            memory.write(arrays[layout.counts], np.array(self._counts))
        memory.write(arrays[layout.changes], np.array(changes))
        _run(space, {layout.task: Task.INTAKE})
        if space[layout.fault]:
            for check in (check for term in layout.terms for check in term.checks):
                check(bound)
        if not space[layout.rewired]:
            return True
        fits, counters = forest.update(arrays[layout.wanted] if on_host else space.get(layout.wanted)), forest.counters
        if not fits or counters[fields.STORED] > self._room[2]:
            return self._make_room(fits)
        memory.write(arrays[layout.factor.counters], counters[: fields.PANELS + 1])
        for buffer, table in () if on_host else zip(layout.factor.tables, forest.tables):
            memory.write(arrays[buffer], table)
        return True

    def _make_room(self, fits: bool) -> bool:
        used = self.forest.counters[[fields.MADE, fields.LISTED, fields.STORED]].tolist()
        if used[2] > MOST_STORED and self.forest.is_fresh:
            raise TooLarge("its factor is too large to keep")
        self._room = [max(room, (2 if fits else 4) * count) for room, count in zip(self._room, used)]
        self._room[2] = min(self._room[2], 4 * MOST_STORED)
        return False


def _run(space: Workspace, settings: Mapping[Var, float]) -> None:
    space.state.fill(0)
    for variable, value in settings.items():
        space.slots[variable.slot] = value
    space.run()


def _flat(own: SourceLayout, values: Mapping[Any, Any]) -> np.ndarray:
    return values[own.parameter].reshape(-1) if own.parameter is not None else Data(values).flat(own.source)
