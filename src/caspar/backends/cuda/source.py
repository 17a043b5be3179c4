"""Kernels as CUDA C++. Each takes its buffers, its sizes, its item count, the reduction scratch and its signals."""

from __future__ import annotations

from collections.abc import Sequence

from caspar.backends.cuda.launch_tree import WARP, ConditionalNode, GraphNode, KernelNode, KernelSignature, LaunchTree
from caspar.backends.writer import IDENTITY, TYPES, Writer, definitions, header
from caspar.ir.program import statements as st
from caspar.ir.program.language import Program
from caspar.ir.program.launches import Kernel, Launch, Repeat, Unit, units_of


class CudaWriter(Writer):
    lanes_diverge = True
    #: Whether a team is a whole block.
    wide = False
    #: Whether a loop has been unrolled so that several of its trips are under way at once.
    overlaps = False

    def name_totals(self, kernel: Kernel) -> tuple[str, str]:
        """They are one array, with the sums first. Returns its declaration, and the template arguments N and Sums."""
        totals = sorted(kernel.totals, key=lambda into: into.op != "add")
        for k, into in enumerate(totals):
            self.names[into] = self.names[kernel.totals[into]] = f"totals[{k}]"
        identities, sums = (IDENTITY[into.op] for into in totals), sum(into.op == "add" for into in totals)
        return f"f64 totals[] = {{{', '.join([*identities, '0'])}}};", f"{len(totals)}, {sums}"

    def signal(self, s: st.Signal) -> None:
        self.line(f"cudaGraphSetConditional(signal{s.loop}, {self.value(s.value)});")

    def atomic(self, s: st.Atomic) -> None:
        self.overlaps |= s.op == "acquire"  # teams wait for one another, so more of them would gain nothing
        super().atomic(s)

    def barrier(self, s: st.Barrier) -> None:
        self.line("__syncthreads();" if self.wide else "__syncwarp();")

    def serial(self, s: st.Serial) -> None:
        if not (self.wide and s.start.op == s.stop.op == "const" and 0 <= s.start.value <= s.stop.value < 2**31):
            return super().serial(s)
        i = self.new(s.index, "k")  # a tile's loops are tight enough for a counter of 64 bits to show
        if s.stop.value - s.start.value >= 64 and sum(1 for _ in st.nested(s.body)) < 256:
            self.line("#pragma unroll 8")
            self.overlaps = True
        with self.braces(f"for (int {i}_ = {s.start.value}; {i}_ < {s.stop.value}; ++{i}_)"):
            self.line(f"const i64 {i} = {i}_;")
            self.block(s.body)

    def storesums(self, s: st.StoreSums) -> None:
        values = ", ".join(self.value(x, s.buffer.type) for x in s.values)
        to = f"{self.names[s.buffer]} + {self.value(s.index)}"
        self.line(f"{{ const {TYPES[s.buffer.type]} v[] = {{{values}}}; store_lane_sums(v, {to}); }}")


def source_of(kernels: list[Kernel], block: int) -> str:
    parts = [f"#define BLOCK {block}", header("cuda", "prelude.cuh"), header("scalar.h"), *definitions(kernels)]
    return "\n".join([*parts, *(_kernel(kernel, f"kernel{k}") for k, kernel in enumerate(kernels)), ""])


def sources_of(program: Program, block: int) -> list[str]:
    return [source_of(unit.kernels, block) for unit in units_of(program)]


def launch_tree(units: Sequence[Unit]) -> LaunchTree:
    signatures = {x: _signature(x, u, k) for u, unit in enumerate(units) for k, x in enumerate(unit.kernels)}
    numbers, repeats = {kernel: k for k, kernel in enumerate(signatures)}, list[Repeat]()

    def call(unit: Unit) -> list[GraphNode]:
        """Each call has handles of its own."""
        own = [part for part in unit.parts if isinstance(part, Repeat)]
        handles = {repeat.number: k for k, repeat in enumerate(own, len(repeats))}
        repeats.extend(own)
        return nodes_of(unit.launches, handles)

    def nodes_of(launches: Sequence[Launch], handles: dict[int, int]) -> list[GraphNode]:
        nodes: list[GraphNode] = []
        for launch in launches:
            if isinstance(launch, Unit):
                nodes += call(launch)
            elif isinstance(launch, Repeat):
                nodes.append(ConditionalNode(handles[launch.number], launch.once, nodes_of(launch.body, handles)))
            elif isinstance(launch, st.Routine):
                nodes.append(launch)
            else:
                nodes.append(KernelNode(numbers[launch], [handles[number] for number in launch.signals]))
        return nodes

    nodes = call(units[-1])
    return LaunchTree(list(signatures.values()), nodes, len(repeats))


def _signature(kernel: Kernel, unit: int, number: int) -> KernelSignature:
    loop = kernel.loop
    items, threads = (loop.count, 1 if loop.lane is None else loop.lane.value) if loop else (None, 1)
    return KernelSignature(
        unit, number, kernel.buffers, kernel.sizes, items, threads, bool(kernel.epilogue), len(kernel.totals)
    )


def _kernel(kernel: Kernel, name: str) -> str:
    out, loop = CudaWriter(), kernel.loop
    parameters = [
        *(out.pointer(buffer, kernel) for buffer in kernel.buffers),
        *(f"i64 {out.new(size, 'n')}" for size in kernel.sizes),
        "i64 count, f64 *partial, unsigned *ticket",
        *(f"unsigned long long signal{number}" for number in kernel.signals),
    ]
    with out.braces(f"{name}({', '.join(parameters)})"):
        if loop:
            declaration, counts = out.name_totals(kernel)
            out.line(declaration)
            threads = 1 if loop.lane is None else loop.lane.value
            for array in kernel.local_arrays:
                out.line("__shared__ __align__(16) " * (array.scope == "team") + out.local_array(array))
            if loop.lane is not None:
                out.line(f"const i64 {out.new(loop.lane, 'lane')} = threadIdx.x % {threads};")
            i, out.wide = out.new(loop.index, "k"), threads > WARP
            first, stride = f"(i64)blockIdx.x * (BLOCK / {threads}) + threadIdx.x / {threads}", f"BLOCK / {threads}"
            out.line(f"if ({out.guard(kernel)})")
            out.line("#pragma unroll 1")
            with out.braces(f"for (i64 {i} = {first}; {i} < count; {i} += (i64)gridDim.x * ({stride}))"):
                out.block(loop.body)
            if kernel.epilogue:
                out.line(f"if (!last_to_finish<{counts}>(totals, partial, ticket)) return;")
        out.block(kernel.epilogue)
    return ("OVERLAPPING_KERNEL " if out.overlaps else "KERNEL ") + "\n".join(out.lines)
