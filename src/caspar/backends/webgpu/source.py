"""A program's kernels as shaders, and its repeats as jumps between blocks.

Workgroups cannot wait for each other, so a kernel's epilogue is a dispatch of its own. In a batch, a thread runs the
whole kernel for one member, and each member has a program counter.
"""

from __future__ import annotations

from collections.abc import Sequence

from caspar.backends.webgpu.code import (
    GROUP,
    MOST_THREADS,
    PRIVATE_BYTES,
    SPILLED_BYTES,
    Block,
    Control,
    Shader,
    ShaderCode,
)
from caspar.backends.webgpu.layout import stored_as
from caspar.backends.webgpu.writer import WgslWriter, literal, refusal
from caspar.ir.program import statements as st
from caspar.ir.program.language import Buffer, Program
from caspar.ir.program.launches import Kernel, Launch, Repeat, Unit, kernels_of, unit_of
from caspar.ir.scalar.node import F64, INT, const

_IDENTITY = {"add": 0.0, "maximum": -float("inf")}


def shader_code(program: Program) -> ShaderCode:
    if program.timings:
        raise refusal("a profile, as shaders have no clock")
    kernels_of(program)  # which schedules them
    with Program(1):  # its own may still be open
        counter, fault = (Buffer(name, INT, 1, mapped=True) for name in ("counter", "fault"))
        control = Control(counter, Buffer("clock", F64, 1, mapped=True), fault, Buffer("partial", F64))
    program.buffers += control
    flow = _Flow(program, control)
    flow.add(unit_of(program).launches, outermost=True)
    flow.close()
    return ShaderCode(program, control, flow.shaders, flow.blocks)


class _Flow:
    """Calls are expanded, so a shader may be in many blocks."""

    def __init__(self, program: Program, control: Control) -> None:
        self._program, self._control = program, control
        self.shaders, self.blocks = list[Shader](), list[Block]()
        self._open, self._numbers, self._jump = list[int](), dict[Kernel, list[int]](), Kernel(None)

    def add(self, launches: Sequence[Launch], outermost: bool) -> None:
        for launch in launches:
            if isinstance(launch, Unit):
                self.add(launch.launches, outermost)
            elif isinstance(launch, Repeat):
                start = len(self.blocks)
                self.add(launch.body, outermost and launch.once)
                self.close()
                self.blocks[start - 1] = self.blocks[start - 1]._replace(passed=len(self.blocks))
                if not launch.once:
                    self.blocks[-1] = self.blocks[-1]._replace(taken=start, outermost=outermost)
            elif isinstance(launch, Kernel):
                self._kernel(launch)
            else:
                raise refusal(f"the library's routine {launch.name}")

    def close(self) -> None:
        """End the open block, as another is to be jumped to."""
        if self._open:
            self._kernel(self._jump)

    def _spill(self, kernel: Kernel) -> tuple[int, dict[Buffer, Buffer]]:
        """The most threads that run it; and for local arrays that they cannot keep, buffers that interleave them."""
        if (size := sum(x.size.value * stored_as(x).itemsize for x in kernel.local_arrays)) <= PRIVATE_BYTES:
            return MOST_THREADS, {}
        threads = max(SPILLED_BYTES // size // GROUP, 1) * GROUP
        with Program(1):
            buffers = {x: Buffer("spilled", x.type, threads * x.size.value, dtype=x.dtype) for x in kernel.local_arrays}
        self._program.buffers += buffers.values()
        return threads, buffers

    def _kernel(self, kernel: Kernel) -> None:
        ends = bool(kernel.epilogue) or kernel is self._jump or bool(self._program.teams)
        if kernel not in self._numbers:
            parts = (
                [_Shader.member]
                if self._program.teams
                else [_Shader.loop] * bool(kernel.loop) + [_Shader.epilogue] * ends
            )
            self._numbers[kernel] = [len(self.shaders) + k for k in range(len(parts))]
            spill = self._spill(kernel)
            self.shaders += [part(_Shader(kernel, self._program.lanes, self._control, *spill)) for part in parts]
        self._open += self._numbers[kernel]
        if ends:
            self.blocks.append(Block(self._open, len(self.blocks) + 1, len(self.blocks) + 1))
            self._open = []


class _Shader:
    def __init__(self, kernel: Kernel, lanes: int, control: Control, most: int, spilled: dict[Buffer, Buffer]) -> None:
        self._each = lanes if kernel.loop and kernel.loop.lane is not None else 1
        self._kernel, self._control, self._out = kernel, control, WgslWriter(self._each)
        self._out.clock, self._most_threads = control.clock, most
        self._out.spilled = {
            x: (buffer, f"({{}}) * {most}u + group * {GROUP}u + thread") for x, buffer in spilled.items()
        }
        meets = "lane_sum" in kernel.operations or any(
            isinstance(s, st.Barrier | st.StoreSums) for s in kernel.statements
        )
        self._threads = self._each if meets and self._each > 1 else GROUP
        #: The reductions by their operation, each with its row among the partial results.
        self._rows = {into: k for k, into in enumerate(sorted(kernel.totals, key=lambda into: into.op))}

    def loop(self) -> Shader:
        out, partial, in_group = self._out, self._control.partial, self._threads // self._each
        self._begin_totals()
        with out.braces(f"if {self._is_due()}"):
            self._items(f"group * {in_group}u + thread / {self._each}u", f"groups() * {in_group}u")
        self._combine(self._threads, partial, "{} * groups() + group")
        partial.size = const(max(partial.size.value, len(self._rows) * MOST_THREADS // self._threads))
        return self._finished(self._threads, parallel=True)

    def epilogue(self) -> Shader:
        out, rows = self._out, self._rows
        self._begin_totals()
        if rows:
            with out.braces(f"for (var j = thread; j < groups(); j += {GROUP}u)"):
                for into, k in rows.items():
                    name, part = out.names[into], out.access(self._control.partial, "load", f"{k}u * groups() + j")
                    out.line(f"{name} = {into.op}_f64({name}, {part});")
            out.functions["totals"] = f"var<workgroup> totals: array<Real, {len(rows)}>;"
            self._combine(GROUP, "totals", "{}")
        out.names |= {self._kernel.totals[into]: f"totals[{k}]" for into, k in rows.items()}
        with out.braces(f"if thread == 0u && {self._is_due()}"):
            self._uniform()
        return self._finished(GROUP if rows else 1, parallel=False)

    def member(self) -> Shader:
        out = self._out
        out.line(f"member = group * {GROUP}u + thread;")
        with out.braces(f"if member < members() && {self._is_due()}"):
            self._begin_totals()
            if self._kernel.loop:
                self._items("0u", "1u")
            out.names |= {total: out.names[into] for into, total in self._kernel.totals.items()}
            self._uniform()
        return self._finished(GROUP, parallel=True)

    def _is_due(self) -> str:
        return f"word({self._out.access(self._control.counter, 'load', '0u')}) == this_block()"

    def _begin_totals(self) -> None:
        for into in self._rows:
            self._out.line(f"var {self._out.new(into, 'total')} = {literal(_IDENTITY[into.op], F64)};")

    def _combine(self, threads: int, into: Buffer | str, place: str) -> None:
        for op in _IDENTITY:
            if rows := {self._out.names[x]: k for x, k in self._rows.items() if x.op == op}:
                self._out.combine(list(rows), F64, op, threads, into, place.format(f"({min(rows.values())}u + {{}})"))

    def _items(self, first: str, stride: str) -> None:
        out, loop = self._out, self._kernel.loop
        assert loop
        flags = (out.access(flag.state, "load", f"{flag.slot}u") for flag in self._kernel.guards)
        with out.braces(f"if {' && '.join(f'!iszero_f64({flag})' for flag in flags) or 'true'}"):
            if loop.lane is not None:
                out.line(f"let {out.new(loop.lane, 'lane')} = int(0u, thread % {self._each}u);")
            i, count = out.new(loop.index, "k"), "items()"
            with out.braces(
                f"for (var {i} = int(0u, {first}); lt_i64({i}, {count}); {i} = add_i64({i}, int(0u, {stride})))"
            ):
                out.block(loop.body)

    def _uniform(self) -> None:
        out = self._out
        out.line("var signal = false;")
        out.uniform(self._kernel.epilogue)
        out.line(f"{out.access(self._control.counter, 'store', '0u', 'int(0u, next_block(signal))')};")

    def _finished(self, threads: int, parallel: bool) -> Shader:
        """Mesa's software driver ends all loops of a thread after 65,535 trips in all, so one last loop must count."""
        out, loop = self._out, self._kernel.loop
        out.line("var trips = 0u;")
        out.line("for (var j = zero(); j < 3u + zero(); j++) { trips = 2u * trips + j; }")
        out.line(f"if trips != 4u {{ {out.access(self._control.fault, 'store', '0u', literal(1, INT))}; }}")
        head = "fn main(@builtin(local_invocation_index) local: u32, @builtin(workgroup_id) place: vec3u) {"
        lines = [f"@compute @workgroup_size({threads})", head, "  thread = local;", "  let group = place.x;"]
        text = "\n".join([*out.functions.values(), *lines, *(f"  {line}" for line in out.lines), "}", ""])
        items, in_group = loop.count if loop else None, self._threads // self._each
        return Shader(text, out.buffers, out.sizes, items, in_group, threads, parallel, self._most_threads)
