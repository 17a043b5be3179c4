"""A program as one C file: a function for each kernel's items, one for its epilogue, and `run` to order them."""

from __future__ import annotations

from caspar.backends.base import Launches
from caspar.backends.cpu.simd import SimdWriter
from caspar.backends.writer import IDENTITY, Writer, header, pointer
from caspar.graph.node import Node
from caspar.program import statements as st
from caspar.program.language import Program
from caspar.program.launches import Kernel, Repeat, kernels

#: What a call into the maths library costs, in simple operations.
CALL_COST = 60
SIMPLE = ("add", "sub", "mul", "neg", "square", "field", "get", "load", "cast", "select", "lt", "le", "eq", "abs")


class _ScalarWriter(Writer):
    def signal(self, s: st.Signal) -> None:
        self.line(f"signals[{s.loop}] = {self.value(s.value)};")


class Source:
    def __init__(self, program: Program, launches: Launches) -> None:
        self._lanes = program.lanes
        self._buffers = {buffer: k for k, buffer in enumerate(program.buffers)}
        self._numbers = {kernel: k for k, kernel in enumerate(kernels(launches))}
        #: What `run` expects in its second argument. Each use has its own place, even where two happen to be equal.
        self.sizes: list[Node] = []
        parts = [
            f"#define LANES {program.lanes}",
            header("cpu", "threads.h"),
            header("scalar.h"),
            header("cpu", "simd.h"),
        ]
        for kernel in self._numbers:
            parts += [self._items(kernel, kernel.loop)] if kernel.loop else []
            parts.append(self._kernel(kernel))
        out = Writer()
        with out.braces("void run(void *const *buffers, const i64 *sizes, int threads)"):
            out.line("Run run = {.buffers = buffers, .sizes = sizes, .threads = threads};")
            out.line(f"int signals[{len(self._numbers) + 1}] = {{0}};")
            self._sequence(out, launches)
            out.line("dismiss(&run);")
        self.text = "\n".join([*parts, *out.lines, ""])

    def _size(self, size: Node) -> str:
        self.sizes.append(size)
        return f"run->sizes[{len(self.sizes) - 1}]"

    def _declare(self, out: Writer, kernel: Kernel) -> None:
        for buffer in kernel.buffers:
            out.line(f"{pointer(buffer, kernel)} = run->buffers[{self._buffers[buffer]}];")
        for size in kernel.sizes:
            out.line(f"const i64 {out.new(size, 'n')} = {self._size(size)};")

    def _items(self, kernel: Kernel, loop: st.Parallel) -> str:
        out = Writer() if loop.lane is None else SimdWriter(loop.lane)
        with out.braces(f"static void items{self._numbers[kernel]}(const Run *run, i64 first, i64 last, f64 *totals)"):
            self._declare(out, kernel)
            if loop.lane is not None:
                out.line(f"const vi64 {out.new(loop.lane, 'lane')} = LIST(LANE);")
            for into in kernel.totals:
                name, start = out.new(into, "r"), IDENTITY[into.op]
                out.line(f"f64 {name} = {start};" if loop.lane is None else f"vf64 {name} = splat_f64({start});")
            i = out.new(loop.index, "i")
            with out.braces(f"for (i64 {i} = first; {i} < last; ++{i})"):
                out.block(loop.body)
            for k, into in enumerate(kernel.totals):
                name, total = out.names[into], f"totals[{k}]"
                lanes = f"{total} = {IDENTITY[into.op]}; EACH_LANE {total} = {into.op}({total}, {name}[l]);"
                out.line(f"{total} = {name};" if loop.lane is None else lanes)
        return "\n".join(out.lines)

    def _kernel(self, kernel: Kernel) -> str:
        out, number, width = _ScalarWriter(), self._numbers[kernel], len(kernel.totals)
        with out.braces(f"static __attribute__((noinline)) void kernel{number}(Run *run, int *signals)"):
            for into, total in kernel.totals.items():
                out.line(f"f64 {out.new(total, 'r')} = {IDENTITY[into.op]};")
            if loop := kernel.loop:
                out.line("const f64 *state0 = run->buffers[0];")
                with out.braces(f"if ({out.guard(kernel)})"):
                    count, operations = self._size(loop.count), f"{self._size(loop.rows)} * {_cost(loop)}"
                    out.line(f"f64 totals[MOST_TASKS * {max(width, 1)}];")
                    out.line(f"const i64 tasks = share(run, items{number}, {count}, {operations}, totals, {width});")
                    for k, (into, total) in enumerate(kernel.totals.items()):
                        name = out.names[total]
                        out.line(
                            f"for (i64 t = 0; t < tasks; ++t) {name} = {into.op}({name}, totals[t * {width} + {k}]);"
                        )
            if kernel.epilogue:
                with out.braces(""):
                    self._declare(out, kernel)
                    out.block(kernel.epilogue)
        return "\n".join(out.lines)

    def _sequence(self, out: Writer, launches: Launches) -> None:
        for launch in launches:
            if isinstance(launch, Repeat):
                with out.braces(f"while (signals[{launch.number}])"):
                    self._sequence(out, launch.body)
            else:
                out.line(f"kernel{self._numbers[launch]}(&run, signals);")


def _cost(loop: st.Parallel) -> int:
    """A rough count of operations for each row, in the time of one lane's."""
    nodes = [s.node for s in st.nested(loop.body) if isinstance(s, st.Let)]
    return 1 + sum(
        CALL_COST if node.op not in SIMPLE and node.op != "quad" else 4 if loop.lane is None else 1 for node in nodes
    )
