"""A unit as one C file: for each kernel a function for its items and one for its epilogue, then their sequence.

All that the code needs from outside is in its *frame*, an array of addresses and sizes. So its text does not depend on
the rest of the program.
"""

from __future__ import annotations

from collections.abc import Sequence

from caspar.backends.cpu.pieces import PieceWriter
from caspar.backends.cpu.simd import ELEMENTARY, OneLaneWriter, SimdWriter, vector_function
from caspar.backends.writer import IDENTITY, Writer, definitions, header
from caspar.ir.program import statements as st
from caspar.ir.program.language import Buffer, Program, Var
from caspar.ir.program.launches import Kernel, Launch, Repeat, Unit, units_of
from caspar.ir.scalar.node import OPS, Node

#: What a call into the maths library costs, in simple operations.
CALL_COST = 60
SIMPLE = "add sub mul div reciprocal neg square abs maximum minimum select lt le eq and or not cast get load quad field"


class CSource:
    def __init__(self, unit: Unit, lanes: int, prefix: str = "") -> None:
        """`prefix` begins the names of its functions, so that several units can share a file."""
        self._numbers = {kernel: k for k, kernel in enumerate(unit.kernels)}
        self._lanes, self._prefix = lanes, prefix
        #: What it takes from outside: the addresses of buffers, of other units and of routines; and sizes.
        self.frame: list[Buffer | Node | Unit | st.Routine] = []
        headers = [f"#define LANES {lanes}", *self._headers(unit)]
        ops = dict.fromkeys(op for kernel in unit.kernels for op in kernel.operations)
        special = [vector_function(op) for op in ops if op in OPS and OPS[op].body and lanes > 1]
        if special or any(op in ops for op in ELEMENTARY):
            headers.append(header("cpu", "vector_math.h"))
        #: Users' and special functions, which other units may have too.
        self.definitions = [*definitions(unit.kernels), *special]
        self.functions = "\n".join(self._functions(unit))
        #: A whole file. An export has the headers as files of their own.
        self.text = "\n".join([*headers, *self.definitions, self.functions])

    def _headers(self, unit: Unit) -> list[str]:
        first = header("cpu", "run.h" if isinstance(unit.owner, Program) else "prelude.h")
        return [first, header("scalar.h"), header("cpu", "simd.h")]

    def _functions(self, unit: Unit) -> list[str]:
        prefix, parts = self._prefix, list[str]()
        for kernel in self._numbers:
            parts += [self._items(kernel, kernel.loop)] if kernel.loop else []
            parts.append(self._kernel(kernel))
        out = Writer()
        with out.braces(f"static void {prefix}sequence(Run *run, const i64 *frame)"):
            out.line("int signal = 0;")
            self._sequence(out, unit.launches)
        out.line(f"void {prefix}unit(Run *run, const i64 *frame) {{ {prefix}sequence(run, frame); }}\n")
        return [*parts, *out.lines]

    def _take(self, thing: Buffer | Node | Unit | st.Routine) -> str:
        self.frame.append(thing)
        return f"frame[{len(self.frame) - 1}]"

    def _variable(self, variable: Var) -> str:
        return f"((f64 *)POINTER({self._take(variable.state)}))[{variable.slot}]"

    def _declare(self, out: Writer, kernel: Kernel) -> None:
        for buffer in kernel.buffers:
            out.line(f"{out.pointer(buffer, kernel)} = POINTER({self._take(buffer)});")
        for size in kernel.sizes:
            out.line(f"const i64 {out.new(size, 'n')} = {self._take(size)};")

    def _items(self, kernel: Kernel, loop: st.Parallel) -> str:
        prefix, lane = f"{self._prefix}items{self._numbers[kernel]}", loop.lane if self._lanes > 1 else None
        out = OneLaneWriter(prefix) if lane is None else SimdWriter(lane, prefix)
        with out.braces(f"static void {prefix}(const i64 *frame, i64 first, i64 last, f64 *totals)"):
            self._declare(out, kernel)
            for array in kernel.local_arrays:
                out.line(out.local_array(array))
            if loop.lane is not None:
                name = out.new(loop.lane, "lane")
                out.line(f"const i64 {name} = 0;" if lane is None else f"const vi64 {name} = lane_numbers();")
            for into in kernel.totals:
                name, start = out.new(into, "r"), IDENTITY[into.op]
                out.line(f"f64 {name} = {start};" if lane is None else f"vf64 {name} = splat_f64({start});")
            i = out.new(loop.index, "k")
            with out.braces(f"for (i64 {i} = first; {i} < last; ++{i})"):
                out.block(loop.body)
            for k, into in enumerate(kernel.totals):
                name, total = out.names[into], f"totals[{k}]"
                lanes = f"{total} = {IDENTITY[into.op]}; EACH_LANE {total} = {into.op}({total}, LANE({name}, l));"
                out.line(f"{total} = {name};" if lane is None else lanes)
        return "\n".join([*out.functions, *out.lines])

    def _kernel(self, kernel: Kernel) -> str:
        number, width = self._numbers[kernel], len(kernel.totals)
        out = PieceWriter(f"{self._prefix}piece{number}")
        with out.braces(f"static NOINLINE int {self._prefix}kernel{number}(Run *run, const i64 *frame)"):
            out.line("int signal = 0;")
            for into, total in kernel.totals.items():
                out.line(f"f64 {out.new(total, 'r')} = {IDENTITY[into.op]};")
            if loop := kernel.loop:
                flags = [f"{self._variable(flag)} != 0" for flag in kernel.guards]
                with out.braces(f"if ({' && '.join(flags) or 1})"):
                    work = f"{self._take(loop.count)}, {self._take(loop.rows)} * {_cost(loop)}"
                    work += f" * {self._variable(loop.busy)}" if loop.busy is not None else ""
                    out.line(f"f64 totals[MOST_TASKS * {max(width, 1)}];")
                    items = f"{self._prefix}items{number}"
                    out.line(f"const i64 tasks = run->share(run, {items}, frame, {work}, totals, {width});")
                    for k, (into, total) in enumerate(kernel.totals.items()):
                        name, part = out.names[total], f"totals[t * {width} + {k}]"
                        out.line(f"for (i64 t = 0; t < tasks; ++t) {name} = {into.op}({name}, {part});")
            if kernel.epilogue:
                with out.braces(""):
                    self._declare(out, kernel)
                    out.block(kernel.epilogue)
            out.line("return signal;")
        return "\n".join([*out.functions, *out.lines])

    def _sequence(self, out: Writer, launches: Sequence[Launch]) -> None:
        for launch in launches:
            if isinstance(launch, Repeat):
                with out.braces(f"{'if' if launch.once else 'while'} (signal)"):
                    self._sequence(out, launch.body)
            elif isinstance(launch, Unit | st.Routine):
                out.line(f"call(run, POINTER({self._take(launch)}));")
            else:
                out.line(f"signal = {self._prefix}kernel{self._numbers[launch]}(run, frame);")


def source_of(program: Program) -> str:
    return "\n".join(CSource(unit, program.lanes).text for unit in units_of(program))


def _cost(loop: st.Parallel) -> int:
    """A rough count of operations for each row, in the time of one lane's."""
    names, simple = set(SIMPLE.split()), 4 if loop.lane is None else 1
    return 1 + sum(simple if s.node.op in names else CALL_COST for s in st.nested(loop.body) if isinstance(s, st.Let))
