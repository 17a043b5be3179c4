"""The reference back end: each statement is one array operation over all items of its parallel loop."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caspar.backends.batch import Arena, Batch, Ports
from caspar.backends.code import Module, StagedCode
from caspar.backends.device import Device
from caspar.backends.numpy import blas
from caspar.backends.workspace import Workspace
from caspar.ir.program import statements as st
from caspar.ir.program.language import Program
from caspar.ir.program.launches import Kernel, Launch, Repeat, Unit
from caspar.ir.scalar.node import DTYPES, OPS, Node
from caspar.ir.scalar.walk import compute


class Interpreter(Device):
    name, lanes, trips, blas, wide_teams, waits = "numpy", 64, (1, 1), True, True, True

    @classmethod
    def describe(cls) -> dict[str, str]:
        return {cls.name: np.__version__}

    def source(self, program: Program) -> str:
        """The C of the same program."""
        from caspar.backends.cpu.source import source_of

        return source_of(program)

    def compile(self, program: Program) -> StagedCode:
        return StagedCode(program)

    def load(self, code: StagedCode) -> Module:
        return _Interpreted(code, self)


class _Interpreted(Module):
    code: StagedCode

    def bind(self, space: Workspace) -> Callable[[], None]:
        machine = _Machine(space, [kernel for unit in self.code.units for kernel in unit.kernels])

        def run() -> None:
            with np.errstate(all="ignore"):
                machine.launch(self.code.units[-1].launches)

        return run

    def bind_batch(self, space: Workspace, ports: Ports) -> Batch:
        return _OneAfterAnother(self, space, ports)


class _OneAfterAnother(Batch):
    def __init__(self, program: _Interpreted, space: Workspace, ports: Ports) -> None:
        super().__init__(space, ports)
        self._arena, own, self._begun = Arena(space, ports, 8), copy.copy(space), 0
        self._raw = space.memory.zeros(self._arena.bytes, np.uint8)
        own.arrays = self._arrays = space.arrays | self._arena.views(self._raw)
        self._run = program.bind(own)

    def run(self, count: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        arrays, done = self._arrays, self.ports.done
        for self._begun in range(count):
            self._raw.fill(0)
            self._arena.fill(self._raw, self.space)
            for buffer, rows in zip(self.ports.inputs, inputs):
                arrays[buffer][:] = rows[self._begun]
            self._run()
            while done is not None and not arrays[done.state][done.slot]:
                self._run()
            for (buffer, length), rows in zip(self.ports.outputs, outputs):
                rows[self._begun] = arrays[buffer][:length]

    def begun(self) -> int:
        return self._begun


class _Values(dict[Any, Any]):
    def __missing__(self, constant: Node) -> Any:
        return compute(constant, ())


def _in_turn(combine: Any, array: np.ndarray, index: np.ndarray, values: np.ndarray) -> np.ndarray:
    before = np.empty(len(index), array.dtype)
    for k, (i, value) in enumerate(zip(index, values.astype(array.dtype))):
        before[k], array[i] = array[i], combine(array[i], value)
    return before


class _Machine:
    """Values have the shape (items, lanes), or broadcast to it. `active` masks the lanes that a branch has left out."""

    def __init__(self, space: Workspace, kernels: list[Kernel]) -> None:
        self.arrays, self.lanes, self.size = space.arrays, space.code.lanes, space.size
        self.sizes = {size: np.int64(space.size(size)) for kernel in kernels for size in kernel.sizes}
        self.counts = {kernel: space.size(kernel.loop.count) for kernel in kernels if kernel.loop}
        self.signal = False  # each is used by the very next launch
        self.values = _Values()

    def launch(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            if isinstance(launch, Repeat):
                while self.signal:
                    self.launch(launch.body)
                    self.signal &= not launch.once
            elif isinstance(launch, Unit):
                self.launch(launch.launches)
            elif isinstance(launch, st.Routine):
                blas.run(launch, self.arrays, self.size)
            else:
                self.kernel(launch)

    def kernel(self, kernel: Kernel) -> None:
        self.values = values = _Values(self.sizes)
        values.update({into: np.float64(0 if into.op == "add" else -np.inf) for into in kernel.totals})
        loop = kernel.loop
        if loop and self.counts[kernel] and all(self.arrays[flag.state][flag.slot] for flag in kernel.guards):
            values[loop.index], values[loop.lane] = np.arange(self.counts[kernel])[:, None], np.arange(self.lanes)
            active = np.ones((self.counts[kernel], 1 if loop.lane is None else self.lanes), bool)
            for x in kernel.local_arrays:  # those of all threads, one after another
                owners = np.arange(active.size).reshape(active.shape) if x.scope == "thread" else values[loop.index]
                values[x], self.arrays[x] = owners * x.size.value, np.zeros(owners.size * x.size.value, x.dtype)
            self.block(loop.body, active)
        values.update({total: values[into] for into, total in kernel.totals.items()})
        self.block(kernel.epilogue, np.ones((1, 1), bool))

    def block(self, body: Sequence[st.Statement], active: np.ndarray) -> None:
        values = self.values

        def taken(value: Any, where: np.ndarray = active) -> np.ndarray:
            return np.broadcast_to(value, where.shape)[where]

        for s in body:
            if isinstance(s, st.Let):
                values[s.node] = self.value(s.node, [values[arg] for arg in s.node.args], active)
            elif isinstance(s, st.Assign):
                value = DTYPES[s.local.type](values[s.value])
                values[s.local] = value if s.declares else np.where(active, value, values[s.local])
            elif isinstance(s, st.Store):
                index = taken(values[s.index] + values.get(s.buffer, 0)) * len(s.values)
                for k, node in enumerate(s.values):
                    self.arrays[s.buffer][index + k] = taken(values[node])
            elif isinstance(s, st.StoreSums):
                for k, node in enumerate(s.values):
                    sums = np.broadcast_to(values[node], active.shape).sum(axis=1, keepdims=True)
                    self.arrays[s.buffer][taken(values[s.index], active[:, :1]) + k] = taken(sums, active[:, :1])
            elif isinstance(s, st.Reduce):
                combine: Any = OPS[s.into.op].numpy
                values[s.into] = combine.reduce(taken(values[s.value]), initial=values[s.into])
            elif isinstance(s, st.Signal):
                self.signal = bool(values[s.value])
            elif isinstance(s, st.When):
                if (chosen := active & values[s.condition]).any():
                    self.block(s.body, chosen)
            elif isinstance(s, st.AsLongAs):
                while (going := active & values[s.going]).any():
                    self.block(s.body, going)
            elif isinstance(s, st.Atomic) and s.op == "acquire":
                values[s.before] = self.arrays[s.buffer].take(values[s.index], mode="clip")
            elif isinstance(s, st.Atomic):
                values[s.before] = before = np.zeros(active.shape, DTYPES[s.buffer.type])
                index, value = taken(values[s.index]), taken(values[s.value])
                combine = OPS["add" if s.op == "release" else s.op].numpy
                before[active] = _in_turn(combine, self.arrays[s.buffer], index, value)
            elif isinstance(s, st.Serial):
                values[s.index] = values[s.start]
                while (going := active & (values[s.index] < values[s.stop])).any():
                    self.block(s.body, going)
                    values[s.index] = values[s.index] + 1

    def value(self, node: Node, args: list[Any], active: np.ndarray) -> Any:
        match node.op:
            case "load":
                return self.load(node, args[0] + self.values.get(node.value, 0))
            case "quad":
                return [self.load(node, 4 * args[0] + k) for k in range(4)]
            case "field":
                return args[0][node.value]
            case "get":
                return self.values[node.value]
            case "lane_sum":
                return np.broadcast_to(args[0], active.shape).sum(axis=1, keepdims=True)
            case "clock":
                return np.float64(time.perf_counter())
        return compute(node, args)

    def load(self, node: Node, index: Any) -> Any:
        array = self.arrays[node.value]  # lanes that are not active may hold any index
        loaded = array.take(index, mode="clip") if array.size else np.zeros(np.shape(index))
        return loaded.astype(DTYPES[node.type], copy=False)
