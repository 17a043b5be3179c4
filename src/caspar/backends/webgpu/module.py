"""Shaders that are ready to be tied to a workspace, or to a batch."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from caspar.backends.batch import Batch, Ports
from caspar.backends.code import Module
from caspar.backends.webgpu.adapter import Adapter
from caspar.backends.webgpu.batch import Members
from caspar.backends.webgpu.code import ShaderCode
from caspar.backends.webgpu.layout import Layout
from caspar.backends.webgpu.machine import Machine
from caspar.backends.webgpu.memory import MirroredMemory
from caspar.backends.workspace import Workspace

if TYPE_CHECKING:
    from caspar.backends.webgpu import WebGpu


class Shaders(Module):
    code: ShaderCode

    def __init__(self, code: ShaderCode, device: WebGpu) -> None:
        super().__init__(code, device)
        self.adapter: Adapter = device.adapter
        self.capabilities = device.capabilities
        #: The blocks at which a run has been found; and the start of the clock, which stops while shaders are built.
        self.reached, self.epoch = set[int](), perf_counter()

    def clock(self) -> float:
        return perf_counter() - self.epoch

    def bind(self, space: Workspace) -> Callable[[], None]:
        code, memory, arrays = self.code, space.memory, space.arrays
        assert isinstance(memory, MirroredMemory)
        if code.teams:  # a batch has buffers of its own
            return self.device.check
        layout = Layout(code, {x: len(array) for x, array in arrays.items()}, space.size, self.capabilities)
        machine, used = Machine(self, layout, memory.transfers), [x for x in layout.places if x not in code.control]
        machine.upload((x, 0, arrays[x]) for x in used if id(arrays[x]) not in memory.blank)
        # The host reaches these without `read` and `write`.
        direct = [x for x in used if x.mapped or x is code.state or not memory.owns(arrays[x])]
        memory.attach(machine, {x: arrays[x] for x in used if x not in direct})
        requests = [(x, 0, arrays[x]) for x in direct if x.mapped and x not in code.written]
        reports = [(x, 0, arrays[x]) for x in direct if x.mapped and x in code.written]
        results = [(x, 0, arrays[x]) for x in direct if not x.mapped and x in code.written]
        given = [(code.state, 0, arrays[code.state]), *reports]

        def run() -> None:
            machine.upload(given)
            machine.run(np.zeros(1, np.int32), requests, reports)
            machine.download(results)

        return run

    def bind_batch(self, space: Workspace, ports: Ports) -> Batch:
        return Members(self, space, ports)
