"""What the host does before a program runs: check indices, build tables, and fill the buffers that hold data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from caspar.arrays import on_host
from caspar.backends.code import Code, Module
from caspar.backends.device import Device
from caspar.backends.memory import Memory, Tally
from caspar.backends.workspace import Workspace
from caspar.errors import OutOfMemory
from caspar.execution.binding import Binding
from caspar.execution.data import Data
from caspar.execution.steps import CheckIndex, Compute, Share
from caspar.ir.program.language import Buffer
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F64, INT, Node, Type, cast, leaf, select
from caspar.ir.stages import Input, Loop, Precomputed, Source, Stored, members_of, sources, upstream


class Action(Protocol):
    def __call__(self, bound: Binding, /) -> None: ...


class SetupStep(NamedTuple):
    run: Action
    needs: set[Stored]
    structural: bool


def found_size() -> Node:
    """A size that a step of set-up will find."""
    return leaf(INT, None, "size")


def named_in(roots: Iterable[Node]) -> set[Stored]:
    """The symbols and parameters whose values some nodes depend on."""
    found: set[Stored] = set()
    pending = sources(roots)
    while pending:
        for source in upstream([pending.pop()]):
            if isinstance(source, Precomputed):
                pending.append(source.stage)
            elif isinstance(source, Input):
                found.update(x for x in members_of(source.array) if x.per_call)
    return found


class Setup:
    """Collects steps while a program is staged, then carries them out, and repeats only those that a change affects."""

    def __init__(self, equal_sizes: Iterable[tuple[Node, Node]]) -> None:
        self._equal_sizes = equal_sizes
        self.steps: list[SetupStep] = []
        self._buffers: dict[tuple[Source, Type], Buffer] = {}
        self._checked: set[Node] = set()
        self.binding: Binding | None = None
        #: The buffers that hold parameters as they are given, one after another.
        self.inputs: dict[Buffer, tuple[Stored, ...]] = {}
        #: Those that hold what follows from parameters alone, until the prologue has seen to them.
        self.derived: dict[Buffer, Precomputed] = {}
        #: The parameters that the host works on. A program takes in all others by itself.
        self.host_needs: set[Stored] = set()
        #: A step that comes after all others, as it needs their sizes.
        self.last: Action | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Without what only staging needs, and with no data."""
        return vars(self) | {"_buffers": {}, "_checked": set(), "binding": None}

    def step(self, run: Action, needs: Iterable[Stored] = (), structural: bool = False) -> None:
        """Add a step, which must be data that can be pickled: see `steps`.

        A `structural` one sets sizes, so a change in what it needs starts set-up afresh.
        """
        self.steps.append(SetupStep(run, set(needs), structural))
        self.host_needs |= self.steps[-1].needs

    def load(self, read: Node, real: Type = F64) -> Node:
        """A read of the model's data, as a load. `real` is the precision in which to keep the numbers."""
        source = read.value
        key = (source, INT if source.type == INT else real)
        if key not in self._buffers:
            buffer = self._buffers[key] = Buffer("data", key[1], source.size, given=True)
            if not named_in([read]):
                self.step((Share if isinstance(source, Input) else Compute)(buffer, source))
            elif isinstance(source, Precomputed):
                self.derived[buffer] = source
            else:
                self.inputs[buffer] = members_of(source.array)
        return self._buffers[key][read.args[0]]

    def provide(self, buffers: Mapping[Source, Buffer]) -> None:
        """Have templates read some sources from buffers that the program itself writes."""
        self._buffers |= {(source, F64): buffer for source, buffer in buffers.items()}

    def check_indices(self, roots: Sequence[Node], loops: Sequence[Loop]) -> None:
        """Have set-up check the indices that come from parameters, as generated code does not."""
        for node in walk.nodes(roots):
            if node.op == "checked" and node not in self._checked:
                self._checked.add(node)
                used = set(walk.nodes([node]))
                self.step(CheckIndex(node, [loop for loop in loops if loop.index in used]), named_in([node]))

    def bind(self, module: Module, values: Mapping[Any, Any]) -> Binding:
        """Load values, which must be arrays that never change: one that is passed again is not loaded again."""
        bound, self.binding = self.binding, None  # a failure below leaves nothing half loaded
        if bound is None or not self._update(bound, values):
            del bound
            bound = self.afresh(module, values)
        self.binding = bound
        return bound

    def _update(self, bound: Binding, values: Mapping[Any, Any]) -> bool:
        """Load what has changed, unless that changes sizes."""
        loaded: Any = bound.data.values
        memory, due = bound.space.memory, []
        if self.host_needs:
            changed = {x for x in self.host_needs if x in values and values[x] is not loaded[x]}
            due = [step for step in self.steps if not step.needs.isdisjoint(changed)] if changed else []
            if any(step.structural and _differ(step.needs & changed, values, bound) for step in due):
                return False
        with memory.active():
            for x, value in values.items():
                if value is not (old := loaded[x]):
                    if value.shape != old.shape:
                        return False
                    loaded[x] = value
                    for view in bound.views.get(x, ()):
                        memory.write(view, value.ravel())
            if due:
                _run(bound, [step for step in due if not step.structural])
        return True

    def afresh(self, module: Module, values: Mapping[Any, Any]) -> Binding:
        """A problem that will not fit is refused with all that it needs. Under a limit, that is worked out first."""
        code, backend = module.code, module.device
        if backend.memory_limit is not None:
            backend.memory().expect(self.rehearse(code, backend, values).space.memory.peak)
        try:
            bound = self._begin(code, backend, backend.memory(), values)
            with bound.space.memory.active():
                bound.space.link(module)
            return bound
        except OutOfMemory as error:
            message, bound = str(error), None
        backend.memory().expect(self.rehearse(code, backend, values).space.memory.peak)
        raise OutOfMemory(message)

    def rehearse(self, code: Code, backend: Device, values: Mapping[Any, Any]) -> Binding:
        """Set-up on the host, into a memory that only counts."""
        bound = self._begin(code, backend, Tally(backend.grain), values)
        bound.space.allocate()
        return bound

    def _begin(self, code: Code, backend: Device, memory: Memory, values: Mapping[Any, Any]) -> Binding:
        data = Data(dict(values))
        data.check_sizes(self._equal_sizes)
        bound = Binding(data, Workspace(code, memory, data.size), backend.threads)
        with memory.active():
            for buffer, members in self.inputs.items():
                for x, view in zip(members, bound.space.fill(buffer, [data.stored(x) for x in members])):
                    bound.views.setdefault(x, []).append(view)
            _run(bound, self.steps)
            if self.last:
                self.last(bound)
        return bound


def _run(bound: Binding, steps: Sequence[SetupStep]) -> None:
    for step in steps:
        step.run(bound)
    bound.data.forget()


def _differ(arrays: set[Stored], values: Mapping[Any, Any], bound: Binding) -> bool:
    return any(not np.array_equal(on_host(values[x]), on_host(bound.data.values[x])) for x in arrays)


def unchecked(node: Node) -> Node:
    """An index that set-up has checked, as generated code computes it."""
    if node.op != "checked":
        return node
    index, size = cast(node.args[0], INT), node.args[1]
    return select(index < 0, index + size, index)
