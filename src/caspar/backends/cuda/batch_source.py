"""A whole program as the device functions that one member of a batch runs. Sizes are constants in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from caspar.backends.batch import Arena
from caspar.backends.cuda.launch_tree import WARP
from caspar.backends.cuda.source import CudaWriter
from caspar.backends.writer import definitions, element_of, header
from caspar.ir.program import statements as st
from caspar.ir.program.language import Buffer
from caspar.ir.program.launches import Kernel, Launch, Repeat, Unit
from caspar.ir.scalar.node import Node, Type

#: A kernel with more statements is not inlined: compile time grows faster than a function's length.
LONG = 400


class _MemberWriter(CudaWriter):
    def __init__(self, arena: Arena, alone: bool) -> None:
        super().__init__()
        self._arena, self._alone, self.lanes_diverge = arena, alone, not alone

    def value(self, node: Node, type: Type | None = None) -> str:
        text = super().value(node, type)
        return text.replace("LL", "") if node.op == "const" else text

    def expression(self, node: Node) -> str:
        if node.op == "load" and node.value not in self._arena.starts and not node.value.mapped:
            return f"__ldg({self.names[node.value]} + {self.value(node.args[0])})"
        return self.value(node.args[0]) if self._alone and node.op == "lane_sum" else super().expression(node)

    def signal(self, s: st.Signal) -> None:
        self.line(f"signal = {self.value(s.value)};")

    def barrier(self, s: st.Barrier) -> None:
        if not self._alone:
            super().barrier(s)

    def storesums(self, s: st.StoreSums) -> None:
        if not self._alone:
            return super().storesums(s)
        for k, x in enumerate(s.values):
            self.line(self.put(s.buffer, f"{self.value(s.index)} + {k}", [self.value(x, s.buffer.type)]))


class BatchSource:
    """`threads` run each member, in blocks of `block`."""

    def __init__(
        self, units: Sequence[Unit], arena: Arena, size: Callable[[Node], int], threads: int, block: int
    ) -> None:
        self._arena, self._size, self._threads, self.block = arena, size, threads, block
        self._names: dict[Launch, str] = {}
        #: Each of these has two numbers in the frame: its address, and the bytes from one member's row to the next.
        self.frame: list[Buffer] = []
        functions = []
        for unit in units:
            functions += [*map(self._kernel, unit.kernels), self._unit(unit, unit is units[-1])]
        constants = {"THREADS": threads, "BLOCK": block, "BYTES": arena.bytes}
        constants |= {"PORTS": 2 * len(arena.starts) + 64, "FRAME": 2 * len(self.frame) + 1}
        parts = [f"#define {name} {value}" for name, value in constants.items()]
        parts += ["#define INDEX int", header("cuda", "prelude.cuh"), header("scalar.h"), header("cuda", "batch.cuh")]
        self.text = "\n".join(
            [*parts, *definitions([kernel for unit in units for kernel in unit.kernels]), *functions, ""]
        )

    def _address(self, buffer: Buffer) -> str:
        element = element_of(buffer)
        if buffer in self._arena.starts and not buffer.mapped:
            return f"(({element} *)place(m, {self._arena.starts[buffer]}))"
        if buffer not in self.frame:
            self.frame.append(buffer)
        k = 2 * self.frame.index(buffer)
        row = f" + m.number * batch.frame[{k + 1}]" if buffer.mapped else ""
        return f"(({element} *)(batch.frame[{k}]{row}))"

    def _kernel(self, kernel: Kernel) -> str:
        """The loop and the epilogue are functions of their own, as only parameters can be `restrict`."""
        out, number, loop = _MemberWriter(self._arena, self._threads == 1), len(self._names), kernel.loop
        declaration, counts = out.name_totals(kernel)
        out.names |= {size: str(self._size(size)) for size in kernel.sizes}
        # Without `const`, nothing can take a member's buffer for one that no thread ever writes.
        pointers = [out.pointer(buffer, kernel).removeprefix("const ") for buffer in kernel.buffers]
        parameters = ", ".join(["f64 *totals", *pointers])
        arguments = ", ".join(["totals", *map(self._address, kernel.buffers)])
        if loop:
            with out.braces(f"INLINE void items{number}({parameters})"):
                self._items(out, loop)
        with out.braces(f"INLINE int epilogue{number}({parameters})"):
            out.line("int signal = 0;")
            out.block(kernel.epilogue)
            out.line("return signal;")
        self._names[kernel] = f"kernel{number}"
        with out.braces(f"{_linkage(len(kernel.statements) <= LONG)} int kernel{number}(Member m)"):
            out.line("LOCATE(m);")
            out.line(declaration)
            if loop:
                flags = (f"{self._address(flag.state)}[{flag.slot}] != 0" for flag in kernel.guards)
                with out.braces(f"if ({' && '.join(flags) or 1})"):
                    out.line(f"items{number}({arguments});")
                    out.line(f"member_totals<{counts}>(totals);")
            out.line("meet();")
            out.line(f"return BY_LEADER(epilogue{number}({arguments}));" if kernel.epilogue else "return 0;")
        return "\n".join(out.lines)

    def _items(self, out: _MemberWriter, loop: st.Parallel) -> None:
        i, each = out.new(loop.index, "k"), 1 if loop.lane is None else min(WARP, self._threads)
        if loop.lane is not None:
            out.line(f"const i64 {out.new(loop.lane, 'lane')} = THREAD % {each};")
        if self._threads > 1 or sum(1 for _ in st.nested(loop.body)) > LONG // 8:
            out.line("#pragma unroll 1")
        with out.braces(f"for (i64 {i} = THREAD / {each}; {i} < {self._size(loop.count)}; {i} += THREADS / {each})"):
            out.block(loop.body)

    def _unit(self, unit: Unit, main: bool) -> str:
        out, self._names[unit] = CudaWriter(), "program" if main else f"unit{len(self._names)}"
        with out.braces(f"{_linkage(main)} int {self._names[unit]}(Member m)"):
            out.line("int signal = 0;")
            self._sequence(out, unit.launches)
            out.line("return 0;")
        return "\n".join(out.lines)

    def _sequence(self, out: CudaWriter, launches: Sequence[Launch]) -> None:
        for launch in launches:
            if isinstance(launch, Repeat):
                with out.braces(f"{'if' if launch.once else 'while'} (signal)"):
                    self._sequence(out, launch.body)
            else:
                out.line(f"signal = {self._names[launch]}(m);")


def _linkage(inline: bool) -> str:
    return "INLINE" if inline else "static __device__ __noinline__"
