"""A program with its buffers on an adapter, and the host's part in running it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.backends.webgpu.code import expected_path
from caspar.backends.webgpu.layout import Layout, prelude, stored_as, writes
from caspar.errors import DeviceError

if TYPE_CHECKING:
    from caspar.backends.webgpu.module import Shaders
    from caspar.ir.program.language import Buffer

#: Blocks go to the adapter so many at a time, so that it works while the host records more.
SUBMITTED = 12
#: The first read-back follows so many submissions. They double, up to the second number, while they take less than
#: the third in seconds, which bounds how late a time limit or Ctrl-C is seen.
FEWEST, MOST, PATIENCE = 2, 16, 0.05
#: Some entries of a buffer: the first one's number, and their values on the host.
Part = tuple["Buffer", int, np.ndarray]


class Machine:
    def __init__(self, module: Shaders, layout: Layout, transfers: list[int]) -> None:
        self._module, self._adapter, self.layout, self._transfers = module, module.adapter, layout, transfers
        with self._adapter.guarded():
            self._banks = [self._adapter.storage(size) for size in layout.bytes]
        self._dispatches: dict[int, list[tuple[Any, Any, int]]] = {}

    def _span(self, buffer: Buffer, first: int) -> tuple[Any, int]:
        bank, offset = self.layout.span(buffer, first)
        return self._banks[bank], offset

    def _count(self, field: int, values: np.ndarray) -> None:
        self._transfers[field] += 1
        self._transfers[field + 1] += values.nbytes

    def upload(self, parts: Iterable[Part]) -> None:
        with self._adapter.guarded():
            for buffer, first, values in parts:
                self._adapter.write(self._span(buffer, first), values.astype(stored_as(buffer), copy=False))
                self._count(0, values)

    def download(self, parts: Sequence[Part]) -> None:
        arrays = [x if x.dtype == stored_as(buffer) else np.empty(x.shape, stored_as(buffer)) for buffer, _, x in parts]
        with self._adapter.guarded():
            self._adapter.read([(self._span(buffer, first), x) for (buffer, first, _), x in zip(parts, arrays)])
        for (_, _, values), stored in zip(parts, arrays):
            self._count(2, values)
            if stored is not values:
                values[...] = stored

    def _prepare(self, blocks: Sequence[int]) -> None:
        """A block's shaders are built when it is first expected to run, as most solves leave some out."""
        layout, adapter, began = self.layout, self._adapter, perf_counter()
        if not (missing := {k: layout.code.blocks[k].shaders for k in blocks if k not in self._dispatches}):
            return
        shaders = {k: layout.code.shaders[k] for numbers in missing.values() for k in numbers}
        banks, head = {k: layout.banks(shader) for k, shader in shaders.items()}, prelude(self._module.capabilities)
        wanted = [(head + layout.source(x), tuple(map(writes, banks[k].values()))) for k, x in shaders.items()]
        pipelines = dict(zip(shaders, adapter.pipelines(wanted)))

        def dispatch(block: int, k: int) -> tuple[Any, Any, int]:
            buffers = [adapter.uniform(layout.arguments(block, shaders[k])), *(self._banks[x] for x in banks[k])]
            return pipelines[k][0], adapter.bind(pipelines[k][1], buffers), layout.workgroups(shaders[k])

        self._dispatches |= {block: [dispatch(block, k) for k in numbers] for block, numbers in missing.items()}
        self._module.epoch += perf_counter() - began

    def run(self, counters: np.ndarray, requests: Sequence[Part], reports: Sequence[Part]) -> None:
        """Run each member from its counter to the end. The host's `requests` go up before each round of submissions,
        and the program's `reports` come down after it."""
        control, blocks, reached = self.layout.code.control, self.layout.code.blocks, self._module.reached
        fault, submissions = np.zeros(1, np.int32), FEWEST
        self.upload([(control.counter, 0, counters), (control.fault, 0, fault)])
        while (at := int(counters.min())) < len(blocks):
            reached.add(at)
            began, path = self._module.clock(), [*islice(expected_path(blocks, at, reached), submissions * SUBMITTED)]
            self.upload([(control.clock, 0, np.array([began])), *requests])
            with self._adapter.guarded():
                self._prepare(path)
                for first in range(0, len(path), SUBMITTED):
                    self._adapter.submit(x for k in path[first : first + SUBMITTED] for x in self._dispatches[k])
            self.download([(control.counter, 0, counters), (control.fault, 0, fault), *reports])
            if fault[0]:
                raise DeviceError(
                    "The WebGPU driver has cut a long loop short, as Mesa's software one does after 65,535 trips in "
                    'one thread. Use a GPU, or target="cpu"'
                )
            quick = self._module.clock() - began < PATIENCE
            submissions = min(2 * submissions, MOST) if quick else max(submissions // 2, 1)
