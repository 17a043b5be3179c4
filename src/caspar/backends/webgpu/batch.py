"""A batch: one thread for each member, and the dispatches of one solve. Members that are ahead wait for the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.backends.batch import Arena, Batch, Ports
from caspar.backends.webgpu.code import MOST_THREADS
from caspar.backends.webgpu.layout import Layout, stored_as
from caspar.backends.webgpu.machine import Machine
from caspar.backends.workspace import Workspace
from caspar.errors import TooLarge

if TYPE_CHECKING:
    from caspar.backends.webgpu.module import Shaders

#: The members that run at one time have at most so many bytes of their own.
MOST_BYTES = 1 << 30


class Members(Batch):
    def __init__(self, module: Shaders, space: Workspace, ports: Ports) -> None:
        super().__init__(space, ports)
        self._module, self._begun, control = module, 0, module.code.control
        own = Arena(space, ports, 4).lengths | {control.counter: 1}
        self._own = {x: length for x, length in own.items() if x is not control.fault}
        self._bytes = sum(length * stored_as(x).itemsize for x, length in self._own.items())
        room = min(module.capabilities.binding_bytes // 2, MOST_BYTES)
        self._most = min(room // self._bytes, MOST_THREADS)
        if not self._most:
            raise TooLarge(f"A member needs {self._bytes:,} bytes, and this WebGPU adapter has room for {room:,}")

    def bytes_for(self, count: int) -> int:
        return min(count, self._most) * self._bytes

    def begun(self) -> int:
        return self._begun

    def run(self, count: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for first in range(0, count, self._most):
            self._begun, span = first, slice(first, first + self._most)
            self._run(min(self._most, count - first), [x[span] for x in inputs], [x[span] for x in outputs])

    def _run(self, count: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        code, arrays, ports = self._module.code, self.space.arrays, self.ports
        lengths = {x: len(array) for x, array in arrays.items()} | self._own
        layout = Layout(code, lengths, self.space.size, self._module.capabilities, self._own, count)
        machine, given = Machine(self._module, layout, self.space.memory.transfers), dict(zip(ports.inputs, inputs))
        for buffer in layout.places:
            if buffer in given:
                machine.upload([(buffer, 0, given[buffer].T)])
            elif not buffer.mapped and arrays[buffer].view(np.uint8).any():
                machine.upload([(buffer, 0, arrays[buffer].repeat(count if buffer in self._own else 1))])
        shared = (x for x in layout.places if x.mapped and x not in self._own and x not in code.control)
        requests, counters, done = [(x, 0, arrays[x]) for x in shared], np.zeros(count, np.int32), np.ones(count)
        while not counters.all():
            machine.run(counters, requests, [])
            if ports.done is not None:
                machine.download([(ports.done.state, ports.done.slot * count, done)])
            counters[done == 0] = 0
        for (buffer, length), rows in zip(ports.outputs, outputs):
            if buffer in layout.places:
                machine.download([(buffer, 0, columns := np.empty((length, count)))])
                rows[...] = columns.T
            else:
                rows[...] = given.get(buffer, arrays[buffer])[..., :length]
