"""Where a program's buffers lie within an adapter's limits, and the WGSL through which a shader reaches them.

A *bank* is one buffer of WebGPU's. Each of the program's has its own if no shader then needs more bindings than there
are. Otherwise those of one width share a few. Offsets and sizes are arguments, so other sizes compile nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from caspar.backends.webgpu.code import GROUP, Shader, ShaderCode
from caspar.backends.writer import header
from caspar.errors import CompileError, TooLarge
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import Node

#: A dispatch's arguments are words: these, then two for each size, and then each buffer's offset in its bank.
_ARGUMENTS = """@group(0) @binding(0) var<uniform> arguments: array<vec4u, {quads}>;
var<private> thread: u32;
var<private> member: u32;
fn argument(k: u32) -> u32 {{ return arguments[k / 4u][k % 4u]; }}
fn zero() -> u32 {{ return argument(0u); }}
fn this_block() -> u32 {{ return argument(1u); }}
fn next_block(signal: bool) -> u32 {{ return select(argument(3u), argument(2u), signal); }}
fn groups() -> u32 {{ return argument(4u); }}
fn members() -> u32 {{ return argument(5u); }}
fn items() -> Int {{ return int(argument(6u), argument(7u)); }}
fn two_over_pi(k: u32) -> u32 {{ return argument(8u + k); }}
fn size(k: u32) -> Int {{ return int(argument(48u + 2u * k), argument(49u + 2u * k)); }}"""
_FIXED_WORDS = 48
#: The bits of 2/π, after 64 zeros. As a constant in a shader, this table would be copied at each use.
_TWO_OVER_PI = (
    "00000000 00000000 a2f9836e 4e441529 fc2757d1 f534ddc0 db629599 3c439041 fe5163ab debbc561 "
    "b7246e3a 424dd2e0 06492eea 09d1921c fe1deb1c b129a73e e88235f5 2ebb4484 e99c7026 b45f7e41 "
    "3991d639 835339f4 9c845f8b bdf9283b 1ff897ff de05980f ef2f118b 5a0a6d1f 6d367ecf 27cb09b7 "
    "4f463f66 9e5fea2d 7527bac7 ebe5f17b 3d0739f7 8a5292ea 6bfb5fb1 1f8d5d08 56033046 fc7b6bab "
)
#: For each type of entry: its type in a shader, its value from its bits x, and its bits from its value x.
_ENTRIES = {
    "float64": ("Real", "f64_of_bits(x)", "bits_of_f64(x)"),
    "float32": ("f32", "bitcast<f32>(x)", "bitcast<u32>(x)"),
    "bool": ("bool", "x != 0u", "u32(x)"),
    **dict.fromkeys(("int64", "uint64"), ("Int", "i64_of_bits(x)", "bits_of_i64(x)")),
    **{f"int{n}": ("Int", "widened(x)", f"u32(i32(word(x) << {32 - n}u) >> {32 - n}u)") for n in (8, 16, 32)},
    **{f"uint{n}": ("Int", "int(0u, x)", f"word(x) & {2**n - 1}u") for n in (8, 16, 32)},
}


class Capabilities(NamedTuple):
    """The defaults are what every adapter has."""

    #: Whether it has integers and floats of 64 bits, and atomic operations on so many.
    native: bool = False
    wide_atomics: bool = False
    #: How many storage buffers a shader may use, and the most bytes in each.
    bindings: int = 8
    binding_bytes: int = 1 << 27


def stored_as(buffer: Buffer) -> np.dtype:
    """A shader can store no less than a word."""
    dtype = np.dtype(buffer.dtype)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.int32)


def writes(uses: Collection[str]) -> bool:
    return any(not use.startswith("load") for use in uses)


def check_atomics(code: ShaderCode, capabilities: Capabilities) -> None:
    for shader in code.shaders:
        for buffer, uses in shader.buffers.items():
            if "swap" in uses and stored_as(buffer).itemsize == 8 and not capabilities.wide_atomics:
                dtype = np.dtype(buffer.dtype)
                raise CompileError(f"This WebGPU adapter has no atomic operations on {dtype}. Use an array of 32 bits")


def prelude(capabilities: Capabilities) -> str:
    return header("webgpu", "native.wgsl" if capabilities.native else "emulated.wgsl") + header(
        "webgpu", "prelude.wgsl"
    )


class Layout:
    """In a batch, each of some `members` has its `own` copy of some buffers. Their entries are interleaved."""

    def __init__(
        self,
        code: ShaderCode,
        lengths: Mapping[Buffer, int],
        size: Callable[[Node], int],
        capabilities: Capabilities,
        own: Collection[Buffer] = (),
        members: int = 1,
    ) -> None:
        self.code, self._size, self._capabilities, self._own, self.members = code, size, capabilities, own, members
        used = dict.fromkeys([*code.control, code.state, *(x for shader in code.shaders for x in shader.buffers)])
        self.lengths = {x: lengths[x] * (members if x in own else 1) for x in used}
        self._shared = any(len(shader.buffers) > capabilities.bindings for shader in code.shaders)
        #: Each bank's bytes, and the bytes of its entries; and each buffer's bank, with its first entry there.
        self.bytes, self._widths, self.places = list[int](), list[int](), dict[Buffer, tuple[int, int]]()
        for buffer in sorted(used, key=self.lengths.__getitem__):
            self._place(buffer)
        if (most := max((len(self.banks(shader)) for shader in code.shaders), default=0)) > capabilities.bindings:
            raise TooLarge(
                f"A kernel needs {most} buffers of up to {capabilities.binding_bytes:,} bytes, and this WebGPU adapter "
                f"can bind {capabilities.bindings}"
            )

    def _place(self, buffer: Buffer) -> None:
        width, most = stored_as(buffer).itemsize, self._capabilities.binding_bytes
        if (needed := -(-max(self.lengths[buffer], 1) // 4) * 4 * width) > most:
            raise TooLarge(f"An array needs {needed:,} bytes, and this WebGPU adapter can bind {most:,} at once")
        fitting = (k for k, n in enumerate(self.bytes) if self._widths[k] == width and n + needed <= most)
        if (bank := next(fitting, None) if self._shared else None) is None:
            bank = len(self.bytes)
            self.bytes.append(0)
            self._widths.append(width)
        self.places[buffer] = bank, self.bytes[bank] // width
        self.bytes[bank] += needed

    def span(self, buffer: Buffer, first: int = 0) -> tuple[int, int]:
        """The bank of an entry, and its offset in bytes."""
        bank, start = self.places[buffer]
        return bank, (start + first) * self._widths[bank]

    def banks(self, shader: Shader) -> dict[int, set[str]]:
        """In the order of their bindings, which follow that of the arguments; each with how it is used."""
        banks = dict[int, set[str]]()
        for buffer, uses in shader.buffers.items():
            banks.setdefault(self.places[buffer][0], set()).update(uses)
        return banks

    def _groups(self, shader: Shader) -> int:
        """Of the loop that it runs or adds up."""
        if self._own:
            return -(-self.members // GROUP)
        groups = 1 if shader.items is None else -(-self._size(shader.items) // shader.items_in_group)
        threads = shader.threads if shader.parallel else self._loop_threads(shader)
        return max(1, min(groups, shader.most_threads // threads))

    def _loop_threads(self, epilogue: Shader) -> int:
        return self.code.lanes if epilogue.items_in_group == 1 else GROUP

    def workgroups(self, shader: Shader) -> int:
        return self._groups(shader) if shader.parallel else 1

    def arguments(self, block: int, shader: Shader) -> list[int]:
        """In groups of four."""
        items = 0 if shader.items is None else self._size(shader.items)
        words = [0, block, self.code.blocks[block].taken, self.code.blocks[block].passed]
        words += [
            self._groups(shader),
            self.members,
            *divmod(items, 2**32),
            *(int(x, 16) for x in _TWO_OVER_PI.split()),
        ]
        words += [word for size in shader.sizes for word in divmod(self._size(size) % 2**64, 2**32)]
        words += [self.places[buffer][1] for buffer in shader.buffers]
        return words + [0] * (-len(words) % 4)

    def source(self, shader: Shader) -> str:
        """All but the prelude."""
        offsets, banks, kinds = _FIXED_WORDS + 2 * len(shader.sizes), self.banks(shader), dict[int, str]()
        lines = [_ARGUMENTS.format(quads=-(-(offsets + len(shader.buffers)) // 4))]
        for number, (bank, uses) in enumerate(banks.items(), 1):
            bits = "u32" if self._widths[bank] == 4 else "Bits"
            # A store to one part of a vector may write all of it.
            wide = (bits == "u32" or self._capabilities.native) and not self._own and "store" not in uses
            kinds[bank] = "atomic" if "swap" in uses else "vec4" if wide and uses - {"load"} else ""
            entry, mode = f"{kinds[bank]}<{bits}>" if kinds[bank] else bits, "read_write" if writes(uses) else "read"
            lines.append(f"@group(0) @binding({number}) var<storage, {mode}> bank{number}: array<{entry}>;")
        for k, (buffer, uses) in enumerate(shader.buffers.items()):
            bank = self.places[buffer][0]
            offset = f"argument({offsets + k}u)" if self._shared else "0u"
            place = f"{offset} + i * members() + member" if buffer in self._own else f"{offset} + i"
            lines += _accessors(k, buffer, uses, f"bank{list(banks).index(bank) + 1}", kinds[bank], place)
        return "\n".join([*lines, shader.text])


def private_array(name: str, array: Buffer) -> str:
    """One that each thread has to itself, with its accessors."""
    entries = f"array<{'u32' if stored_as(array).itemsize == 4 else 'Bits'}, {max(array.size.value, 1)}>"
    return "\n".join([f"var<private> {name}: {entries};", *_accessors(name, array, {"load", "store"}, name, "", "i")])


def _accessors(k: int | str, buffer: Buffer, uses: set[str], bank: str, kind: str, place: str) -> list[str]:
    """`place` is that of entry i in the bank."""
    type, decoded, encoded = _ENTRIES[np.dtype(buffer.dtype).name]
    bits, at, quad = (
        "u32" if stored_as(buffer).itemsize == 4 else "Bits",
        f"place_{k}(i)",
        f"{bank}[place_{k}(4u * i) / 4u]",
    )
    load = {"atomic": f"atomicLoad(&{bank}[{at}])", "vec4": f"{bank}[{at} / 4u][{at} % 4u]", "": f"{bank}[{at}]"}[kind]
    store = f"atomicStore(&{bank}[{at}], bits_{k}(x))" if kind else f"{bank}[{at}] = bits_{k}(x)"
    if kind == "vec4":
        load4 = f"let q = {quad}; return array({', '.join(f'value_{k}(q[{j}])' for j in range(4))});"
        store4 = f"{quad} = vec4({', '.join(f'bits_{k}(x{j})' for j in range(4))});"
    else:
        load4 = f"return array({', '.join(f'load_{k}(4u * i + {j}u)' for j in range(4))});"
        store4 = " ".join(f"store_{k}(4u * i + {j}u, x{j});" for j in range(4))
        uses = uses | {use.removesuffix("4") for use in uses}
    swap = f"atomicCompareExchangeWeak(&{bank}[{at}], bits_{k}(before), bits_{k}(x)).exchanged"
    functions = {
        "place": f"(i: u32) -> u32 {{ return {place}; }}",
        "value": f"(x: {bits}) -> {type} {{ return {decoded}; }}",
        "bits": f"(x: {type}) -> {bits} {{ return {encoded}; }}",
        "load": f"(i: u32) -> {type} {{ return value_{k}({load}); }}",
        "store": f"(i: u32, x: {type}) {{ {store}; }}",
        "load4": f"(i: u32) -> array<{type}, 4> {{ {load4} }}",
        "store4": f"(i: u32, {', '.join(f'x{j}: {type}' for j in range(4))}) {{ {store4} }}",
        "swap": f"(i: u32, before: {type}, x: {type}) -> bool {{ return {swap}; }}",
    }
    return [f"fn {name}_{k}{text}" for name, text in functions.items() if name in {"place", "value", "bits", *uses}]
