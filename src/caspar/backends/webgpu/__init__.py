"""WebGPU through the `wgpu` package: any GPU that has Vulkan, Metal or Direct3D 12.

Programs mean here what they mean elsewhere. WGSL's standard has no numbers of 64 bits, so those are the adapter's own
where it has them, and are otherwise emulated exactly.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from caspar.backends.device import Device
from caspar.backends.memory import Memory
from caspar.backends.webgpu.adapter import names, open_adapter
from caspar.backends.webgpu.code import ShaderCode
from caspar.backends.webgpu.layout import check_atomics, prelude
from caspar.backends.webgpu.memory import MirroredMemory
from caspar.backends.webgpu.module import Shaders
from caspar.errors import DeviceError

if TYPE_CHECKING:
    from caspar.ir.program.language import Program


class WebGpu(Device):
    name, lanes, trips, methods = "webgpu", 32, (2, 16), ("lm",)

    def __init__(self, card: int | str = 0, memory_limit: int | None = None) -> None:
        super().__init__(memory_limit)
        self.adapter = open_adapter(card)
        self.capabilities = self.adapter.capabilities
        if self.adapter.is_software:  # where a barrier in a loop takes a tenth of a second
            self.lanes = 1

    @classmethod
    def from_options(cls, card: int | str, options: Mapping[str, Any]) -> WebGpu:
        if options.get("factorize_on") == "cpu":
            raise DeviceError('target="webgpu" cannot run with factorize_on="cpu". Leave that option out')
        return cls(card, options.get("memory_limit"))

    @classmethod
    def available(cls, card: int | str = 0) -> bool:
        try:
            return bool(open_adapter(card))
        except DeviceError:
            return False

    @classmethod
    def describe(cls) -> dict[str, str]:
        try:
            return {cls.name: ", ".join(f"{k}: {name}" for k, name in enumerate(names()))}
        except DeviceError as error:
            return {cls.name: f"unavailable: {error}"}

    def memory(self) -> Memory:
        return MirroredMemory(self.memory_limit)

    def check(self) -> None:
        self.adapter.check()

    def source(self, program: Program) -> str:
        """Without the functions that reach the buffers, which depend on where set-up puts those."""
        return "\n".join([prelude(self.capabilities), *(shader.text for shader in self.compile(program).shaders)])

    def compile(self, program: Program) -> ShaderCode:
        from caspar.backends.webgpu.source import shader_code

        check_atomics(code := shader_code(program), self.capabilities)
        return code

    def load(self, code: ShaderCode) -> Shaders:
        return Shaders(code, self)

    def fingerprint(self) -> list[str] | None:
        return [self.name, *map(str, (self.lanes, self.teams, self.capabilities.wide_atomics))]

    def for_batches(self, member_bytes: int, small: bool) -> Device:
        backend = copy.copy(self)
        backend.lanes = backend.teams = 1
        return backend
