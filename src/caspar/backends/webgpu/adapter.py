"""All use of the `wgpu` package: finding an adapter, building pipelines, and moving bytes."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from caspar import system
from caspar.backends.webgpu.layout import Capabilities
from caspar.errors import CompileError, DeviceError, OutOfMemory
from caspar.threads import side_by_side

_NATIVE, _WIDE_ATOMICS = {"shader-f64", "shader-int64"}, "shader-int64-atomic-all-ops"
_PREFERRED = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
#: Transfers go through buffers of at most so many bytes; and so many pipelines are kept for later programs.
PIECE, KEPT_PIPELINES = 1 << 26, 1024
#: Where some bytes lie: a buffer, and their offset in it.
Span = tuple[Any, int]
_opening = threading.Lock()


@functools.cache
def adapters() -> list[Any]:
    """The most capable first. OpenGL shows the same cards again, with fewer features."""
    try:
        import wgpu
    except ImportError:
        raise DeviceError('target="webgpu" needs the package wgpu, which the extra "webgpu" installs') from None
    found = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] != "OpenGL"]
    if not found:
        raise DeviceError("WebGPU has found no adapter. It needs a driver for Vulkan, Metal or Direct3D 12")
    return sorted(found, key=lambda x: _PREFERRED.index(x.info["adapter_type"]))


def names() -> list[str]:
    return [x.info["device"] + " (software)" * (x.info["adapter_type"] == "CPU") for x in adapters()]


def open_adapter(card: int | str) -> Adapter:
    """By its number, or by part of its name."""
    with _opening:
        for index, name in enumerate(names()):
            if card.lower() in name.lower() if isinstance(card, str) else card == index:
                return _opened(index)
        raise DeviceError(f"There is no WebGPU adapter {card!r}. There are: {', '.join(names())}")


@functools.cache
def _opened(index: int) -> Adapter:
    return Adapter(adapters()[index])


class Adapter:
    def __init__(self, found: Any) -> None:
        import wgpu

        self._wgpu, self._process, self._lock, limits = wgpu, os.getpid(), threading.RLock(), found.limits
        features = {*_NATIVE, _WIDE_ATOMICS} & found.features
        native = features >= _NATIVE
        most_bytes = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        bindings = limits["max-storage-buffers-per-shader-stage"]
        self.capabilities = Capabilities(native, native and _WIDE_ATOMICS in features, bindings, most_bytes)
        with self.guarded():
            self._device = found.request_device_sync(required_features=sorted(features))
        self._queue, self.is_software = self._device.queue, found.info["adapter_type"] == "CPU"
        self._cached_pipeline = functools.lru_cache(KEPT_PIPELINES)(self._pipeline)

    def check(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError('WebGPU does not survive a fork. Start processes with the method "spawn"')

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Threads take turns, and the package's errors become ours."""
        try:
            with self._lock:
                yield
        except self._wgpu.GPUError as error:
            short = isinstance(error, MemoryError) or "not enough memory" in str(error).lower()
            raise (OutOfMemory if short else DeviceError)(f"WebGPU has failed: {error}") from None

    def storage(self, size: int) -> Any:
        """Full of zeros."""
        return self._device.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")

    def uniform(self, words: Sequence[int]) -> Any:
        buffer = self._device.create_buffer(size=4 * len(words), usage="UNIFORM|COPY_DST")
        self.write((buffer, 0), np.array(words, np.uint32))
        return buffer

    def pipelines(self, wanted: Sequence[tuple[str, tuple[bool, ...]]]) -> list[tuple[Any, Any]]:
        return side_by_side(lambda each: self._cached_pipeline(*each), wanted, system.cores())

    def _pipeline(self, source: str, writes: tuple[bool, ...]) -> tuple[Any, Any]:
        """With the layout of its bindings: the arguments, and then storage that it `writes` or only reads."""
        types = ["uniform", *("storage" if written else "read-only-storage" for written in writes)]
        entries = [{"binding": k, "visibility": "COMPUTE", "buffer": {"type": type}} for k, type in enumerate(types)]
        try:
            bindings, module = (
                self._device.create_bind_group_layout(entries=entries),
                self._device.create_shader_module(code=source),
            )
            layout = self._device.create_pipeline_layout(bind_group_layouts=[bindings])
            return self._device.create_compute_pipeline(
                layout=layout, compute={"module": module, "entry_point": "main"}
            ), bindings
        except self._wgpu.GPUError as error:
            raise CompileError(f"WebGPU cannot build a shader: {error}") from None

    def bind(self, layout: Any, buffers: Sequence[Any]) -> Any:
        entries = [
            {"binding": k, "resource": {"buffer": x, "offset": 0, "size": x.size}} for k, x in enumerate(buffers)
        ]
        return self._device.create_bind_group(layout=layout, entries=entries)

    def submit(self, dispatches: Iterable[tuple[Any, Any, int]]) -> None:
        """Each is a pipeline, its bindings and its number of workgroups."""
        encoder = self._device.create_command_encoder()
        commands = encoder.begin_compute_pass()
        for pipeline, bindings, workgroups in dispatches:
            commands.set_pipeline(pipeline)
            commands.set_bind_group(0, bindings)
            commands.dispatch_workgroups(workgroups)
        commands.end()
        self._queue.submit([encoder.finish()])

    def write(self, span: Span, values: np.ndarray) -> None:
        """It arrives after what has been submitted, and before what will be."""
        (buffer, offset), raw = span, np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        for start in range(0, len(raw), PIECE):
            self._queue.write_buffer(buffer, offset + start, raw[start : start + PIECE])
            if len(raw) > PIECE:  # so that the copy on the way is let go
                self._queue.submit([])

    def read(self, parts: Sequence[tuple[Span, np.ndarray]]) -> None:
        """Wait for all that has been submitted, and fill some contiguous arrays. Small ones share one wait."""
        pieces, size = list[tuple[Any, int, int, np.ndarray]](), 0
        for (buffer, offset), array in parts:
            raw = array.reshape(-1).view(np.uint8)
            for start in range(0, len(raw), PIECE):
                if size >= PIECE:
                    self._download(pieces, size)
                    pieces, size = [], 0
                pieces.append((buffer, offset + start, size, raw[start : start + PIECE]))
                size += len(pieces[-1][-1])
        if pieces:
            self._download(pieces, size)

    def _download(self, pieces: Sequence[tuple[Any, int, int, np.ndarray]], size: int) -> None:
        staging, encoder = self._staging(1 << (size - 1).bit_length()), self._device.create_command_encoder()
        for buffer, offset, at, raw in pieces:
            encoder.copy_buffer_to_buffer(buffer, offset, staging, at, len(raw))
        self._queue.submit([encoder.finish()])
        staging.map_sync("READ_NOSYNC")
        mapped = np.frombuffer(staging.read_mapped(copy=False), np.uint8)
        for _, _, at, raw in pieces:
            raw[:] = mapped[at : at + len(raw)]
        del mapped
        staging.unmap()

    @functools.lru_cache(8)  # noqa: B019 (an adapter is never closed)
    def _staging(self, size: int) -> Any:
        return self._device.create_buffer(size=size, usage="MAP_READ|COPY_DST")
