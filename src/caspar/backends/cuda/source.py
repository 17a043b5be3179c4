"""Kernels as CUDA C++. Each takes its buffers, its sizes, its item count, the reduction scratch and its signals."""

from __future__ import annotations

from caspar.backends.writer import IDENTITY, TYPES, Writer, definitions, header
from caspar.ir.program import statements as st
from caspar.ir.program.launches import Kernel

WARP = 32


class CudaWriter(Writer):
    lanes_diverge = True

    def signal(self, s: st.Signal) -> None:
        self.line(f"cudaGraphSetConditional(signal{s.loop}, {self.value(s.value)});")

    def barrier(self, s: st.Barrier) -> None:
        self.line("__syncwarp();")

    def storesums(self, s: st.StoreSums) -> None:
        values = ", ".join(self.value(x, s.buffer.type) for x in s.values)
        to = f"{self.names[s.buffer]} + {self.value(s.index)}"
        self.line(f"{{ const {TYPES[s.buffer.type]} v[] = {{{values}}}; store_lane_sums(v, {to}); }}")


def source_of(kernels: list[Kernel], block: int) -> str:
    parts = [f"#define BLOCK {block}", header("cuda", "prelude.cuh"), header("scalar.h"), *definitions(kernels)]
    return "\n".join([*parts, *(_kernel(kernel, f"kernel{k}") for k, kernel in enumerate(kernels)), ""])


def _kernel(kernel: Kernel, name: str) -> str:
    out, loop = CudaWriter(), kernel.loop
    parameters = [
        *(out.pointer(buffer, kernel) for buffer in kernel.buffers),
        *(f"i64 {out.new(size, 'n')}" for size in kernel.sizes),
        "i64 count, f64 *partial, unsigned *ticket",
        *(f"unsigned long long signal{number}" for number in kernel.signals),
    ]
    with out.braces(f"KERNEL {name}({', '.join(parameters)})"):
        if loop:
            totals = sorted(kernel.totals, key=lambda into: into.op != "add")
            out.line(f"f64 totals[] = {{{', '.join([*(IDENTITY[into.op] for into in totals), '0'])}}};")
            for k, into in enumerate(totals):
                out.names[into] = out.names[kernel.totals[into]] = f"totals[{k}]"
            if loop.lane is not None:
                out.line(f"const i64 {out.new(loop.lane, 'lane')} = threadIdx.x % {WARP};")
            i, threads = out.new(loop.index, "k"), 1 if loop.lane is None else WARP
            first, stride = f"(i64)blockIdx.x * (BLOCK / {threads}) + threadIdx.x / {threads}", f"BLOCK / {threads}"
            out.line(f"if ({out.guard(kernel)})")
            out.line("#pragma unroll 1")
            with out.braces(f"for (i64 {i} = {first}; {i} < count; {i} += (i64)gridDim.x * ({stride}))"):
                out.block(loop.body)
            if kernel.epilogue:
                sums = sum(into.op == "add" for into in totals)
                out.line(f"if (!last_to_finish<{len(totals)}, {sums}>(totals, partial, ticket)) return;")
        out.block(kernel.epilogue)
    return "\n".join(out.lines)
