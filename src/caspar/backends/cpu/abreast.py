"""Several members of a batch in one thread, each in a SIMD lane. Their program has teams of one lane.

Sizes, counters and the tables of indices are scalars. All else is a register, and every branch on it is a mask. No
operation mixes lanes, so a member's result does not depend on the members beside it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from caspar.backends.cpu.batch import is_interleaved
from caspar.backends.cpu.simd import SimdWriter
from caspar.backends.cpu.source import CSource
from caspar.backends.writer import IDENTITY, TYPES, Writer, header
from caspar.ir.program import statements as st
from caspar.ir.program.language import Buffer, Local
from caspar.ir.program.launches import Kernel, Launch, Repeat, Unit
from caspar.ir.scalar.node import BOOL, F32, F64, INT, REAL, Node, Type, leaf
from caspar.ir.scalar.walk import nodes

#: A loop with more sums keeps the adders busy as it is; and one with more stores is not worth a branch for each.
FEW_SUMS, FEW_STORES = 3, 8
#: Of the operations that go lane by lane, these are not worth a look at the mask.
ONE_INSTRUCTION = "floor", "ceil", "round", "sign"
#: An entry of a buffer at a constant index, as a `Var` is.
Slot = tuple[Buffer, int]


class MemberWriter(SimdWriter):
    """Writes one kernel."""

    mask: str

    def __init__(self, kernel: Kernel, prefix: str) -> None:
        super().__init__(leaf(INT), prefix)
        self._kernel, self.mask = kernel, self.new(object(), "m")
        #: The mask under which each variable was declared. Nothing reads its other lanes.
        self._homes: dict[str, str] = {}
        #: The one value that all active lanes have in a slot.
        self._agreed: dict[Slot | None, Node] = {}
        self._in_short_loop = False

    def _interleaved(self, buffer: Buffer) -> bool:
        return is_interleaved(buffer, self._kernel.written)

    def pointer(self, buffer: Buffer, kernel: Kernel) -> str:
        if not self._interleaved(buffer):
            return super().pointer(buffer, kernel)
        return self.passed_as(f"f64 *RESTRICT {self.new(buffer, buffer.name + '_')}", buffer)

    def c_type(self, value: Any) -> str:
        return super().c_type(value) if isinstance(value, Node) else "vi64"

    def vector(self, node: Node, type: Type | None = None) -> str:
        if node in self.varying and type == F64 and node.type <= INT:
            name = self.names[node]
            return f"to_reals({name})" if node.type == INT else f"select_f64({name}, splat_f64(1), splat_f64(0))"
        if node in self.varying and type == INT and node.type in (REAL, F64):
            return f"to_integers({self.names[node]})"
        return super().vector(node, type)

    def block(self, body: Sequence[st.Statement]) -> None:
        self.varying -= {s.node for s in body if isinstance(s, st.Let)}  # here the lanes may agree on them
        super().block(body)

    def let(self, s: st.Let) -> None:
        node = s.node
        if node.op == "lane_sum" or _slot(node) in self._agreed:
            self._copy(node, node.args[0] if node.op == "lane_sum" else self._agreed[_slot(node)])
        elif node.op in ("load", "quad") and self._interleaved(node.value):
            self.varying.add(node)
            loads = self._load(node) if node.op == "load" else f"{{{{{self._load(node, 4)}}}}}"
            self.line(f"const {self.c_type(node)} {self.new(node)} = {loads};")
        else:
            super().let(s)

    def by_lane(self, node: Node, kind: str, name: str, scalar: str) -> None:
        if node.op in ONE_INSTRUCTION:
            return super().by_lane(node, kind, name, scalar)
        self.line(f"{kind} {name} = {{0}}; EACH_LANE if ({self.mask}[l]) {name}[l] = {scalar};")

    def _copy(self, node: Node, original: Node) -> None:
        self.varying |= {node} if original in self.varying else set()
        value = self.vector(original) if original in self.varying else self.value(original)
        self.line(f"const {self.c_type(node)} {self.new(node)} = {value};")

    def _load(self, node: Node, width: int = 1) -> str:
        (index,), buffer = node.args, self.names[node.value]
        function, place = ("entries", self.masked(index)) if index in self.varying else ("entry", self.value(index))
        typed = {BOOL: "NOT(EQ(f64, {}, splat_f64(0)))", INT: "to_integers({})", F32: "CAST(f64, f32, {})"}
        loads = (f"{function}({buffer}, {width} * {place} + {k})" for k in range(width))
        return ", ".join(map(typed.get(node.type, "{}").format, loads))

    def _put(self, buffer: Buffer, index: Node, stride: int, values: Sequence[Node]) -> None:
        function, place = ("entries", self.vector(index)) if index in self.varying else ("entry", self.value(index))
        function += "_often" * (self._in_short_loop and index not in self.varying)
        for k, x in enumerate(values):
            value = self.vector(x, F64)
            self.line(f"set_{function}({self.names[buffer]}, {stride} * {place} + {k}, {value}, {self.mask});")

    def store(self, s: st.Store) -> None:
        self._put(s.buffer, s.index, len(s.values), s.values)

    def storesums(self, s: st.StoreSums) -> None:
        self._put(s.buffer, s.index, 1, s.values)

    def assign(self, s: st.Assign) -> None:
        super().assign(s)
        if s.declares:
            self._homes[self.names[s.local]] = self.mask

    def update(self, name: str, value: str, type: Type) -> None:
        if self._homes.get(name) == self.mask:
            return self.line(f"{name} = {value};")
        super().update(name, value, type)

    def prefetch(self, s: st.Prefetch) -> None:
        """Members this small are in the cache."""

    def signal(self, s: st.Signal) -> None:
        self.line(f"signal = {self.vector(s.value, BOOL)};")

    @contextmanager
    def _under(self, mask: str) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def aslongas(self, s: st.AsLongAs) -> None:
        mask = self.new(s, "m")
        head = f"for (vi64 {mask} = {self.mask}; any({mask} &= {self.names[s.going]});)"
        with self.braces(head), self._under(mask):
            self.block(s.body)

    def serial(self, s: st.Serial) -> None:
        with self._in_turn([x for x in dict.fromkeys([s.start, s.stop]) if x in self.varying]):
            self._loop(s, self.value(s.start), self.value(s.stop))

    def _loop(self, s: st.Serial | st.Parallel, start: str, stop: str) -> None:
        """A sum is kept in two halves that take turns, so that no addition waits for the one before."""
        body = list(st.nested(s.body))
        innermost = not any(isinstance(x, st.Serial | st.AsLongAs) for x in body)
        sums = _sums(body) if innermost else []
        halves = [(self.names[x], self.new(object(), "half"), x.type) for x in sums if len(sums) <= FEW_SUMS]
        self._in_short_loop = innermost and sum(isinstance(x, st.Store) for x in body) <= FEW_STORES
        for _, half, type in halves:
            self.line(f"v{TYPES[type]} {half} = splat_{TYPES[type]}(-0.0);")
        if halves:
            self.line("#pragma GCC unroll 2")
        i = self.new(s.index, "k")
        with self.braces(f"for (i64 {i} = {start}; {i} < {stop}; ++{i})"):
            self.block(s.body)
            for name, half, type in halves:
                self.line(f"{{ const v{TYPES[type]} other = {half}; {half} = {name}, {name} = other; }}")
        for name, half, _ in halves:
            self.line(f"{name} += {half};")
        self._in_short_loop = False

    @contextmanager
    def _in_turn(self, values: Sequence[Node]) -> Iterator[None]:
        """Code that takes some values as scalars. It runs once for each group of lanes that agree on their bits."""
        if not values:
            yield
            return
        vectors, waiting, mask = [self.names[x] for x in values], self.new(object(), "m"), self.new(object(), "m")
        with self.braces(f"for (vi64 {waiting} = {self.mask}, {mask}; any({waiting}); {waiting} &= ~{mask})"):
            self.line(f"const int l = first_of({mask} = {waiting});")
            self.varying.difference_update(values)
            for x, vector in zip(values, vectors):
                self.line(f"const {self.c_type(x)} {self.new(x)} = {vector}[l];")
                self.line(f"{mask} &= EQ(i64, (vi64){vector}, (vi64)splat_{self.c_type(x)}({self.names[x]}));")
            with self._under(mask):
                yield
        self.names.update(zip(values, vectors))
        self.varying.update(values)

    def items(self, loop: st.Parallel) -> None:
        """The kernel's loop. It leaves the totals for the epilogue."""
        kernel, mask = self._kernel, self.new(loop, "m")
        flags = (f"NOT(EQ(f64, entry({self.names[x.state]}, {x.slot}), splat_f64(0)))" for x in kernel.guards)
        self.line(f"const vi64 {mask} = {' & '.join([self.mask, *flags])};")
        for into in kernel.totals:
            self.line(f"vf64 {self.new(into, 'r')} = splat_f64({IDENTITY[into.op]});")
            self._homes[self.names[into]] = mask
        if loop.lane is not None:
            self.line(f"const i64 {self.new(loop.lane, 'lane')} = 0;")
        with self.braces(f"if (any({mask}))"), self._under(mask):
            steering = _steering(loop)
            self.block([st.Let(x) for x in steering.values()])
            with self._in_turn(list(steering.values())):
                self._agreed = steering
                self._loop(loop, "0", "count")
        self._agreed = {}
        for into, total in kernel.totals.items():
            self.line(f"const vf64 {self.new(total)} = {self.names[into]};")
            self.varying.add(total)


def _slot(node: Node) -> Slot | None:
    return (node.value, node.args[0].value) if node.op == "load" and node.args[0].op == "const" else None


def _sums(body: Sequence[st.Statement]) -> list[Local]:
    """The variables from outside to which some statements add once, and which they do not read otherwise."""
    uses = Counter(x for s in body for x in (s.node.args if isinstance(s, st.Let) else s.operands))
    assignments = [s for s in body if isinstance(s, st.Assign)]
    mentions = Counter([*(s.local for s in assignments), *(x.value for x in uses.elements() if x.op == "get")])
    sums = (s for s in assignments if s.value.op == "add" and s.local.type >= REAL and uses[s.value] == 1)
    return [s.local for s in sums if mentions[s.local] == 2 and _has_own_term(s, body)]


def _has_own_term(s: st.Assign, body: Sequence[st.Statement]) -> bool:
    return any(isinstance(x, st.Let) and x.node in s.value.args and x.node.value is s.local for x in body)


def _steering(loop: st.Parallel) -> dict[Slot | None, Node]:
    """A load of each integer variable that a loop's indices follow, such as the step of an elimination.

    Members mostly agree on these, and then need no gathers.
    """
    body = list(st.nested(loop.body))
    indices = [s.node.args[0] for s in body if isinstance(s, st.Let) and s.node.op in ("load", "quad")]
    indices += [s.index for s in body if isinstance(s, st.Store | st.StoreSums)]
    indices += [end for s in body if isinstance(s, st.Serial) for end in (s.start, s.stop)]
    stored = {s.buffer for s in body if isinstance(s, st.Store | st.StoreSums)}
    reals = [x.args[0] for x in nodes(indices) if x.op == "cast" and x.type == INT and x.args[0].type == F64]
    return {_slot(x): Node("load", x.args, F64, x.value) for x in reals if _slot(x) and x.value not in stored}


class AbreastSource(CSource):
    def _headers(self, unit: Unit) -> list[str]:
        return [header("cpu", "prelude.h"), header("scalar.h"), header("cpu", "simd.h"), header("cpu", "abreast.h")]

    def _functions(self, unit: Unit) -> list[str]:
        parts, out = [*map(self._kernel, unit.kernels)], Writer()
        with out.braces("static void sequence(const i64 *frame, vi64 active)"):
            out.line("vi64 signal = {0};")
            self._sequence(out, unit.launches)
        return [*parts, *out.lines, ""]

    def _kernel(self, kernel: Kernel) -> str:
        """Its buffers are parameters, as only there do compilers heed `restrict`."""
        number, loop = self._numbers[kernel], kernel.loop
        out = MemberWriter(kernel, f"piece{number}")
        given = {f"vi64 {out.mask}": "active"}
        given |= {out.pointer(x, kernel): f"POINTER({self._take(x)})" for x in kernel.buffers}
        given |= {f"i64 {out.new(x, 'n')}": self._take(x) for x in kernel.sizes}
        given |= {"i64 count": self._take(loop.count)} if loop else {}
        with out.braces(f"INLINE vi64 body{number}({', '.join(given)})"):
            out.line("vi64 signal = {0};")
            if loop:
                out.items(loop)
            out.block(kernel.epilogue)
            out.line("return signal;")
        with out.braces(f"static NOINLINE vi64 kernel{number}(const i64 *frame, vi64 active)"):
            out.line(f"return body{number}({', '.join(given.values())});")
        return "\n".join([*out.functions, *out.lines])

    def _sequence(self, out: Writer, launches: Sequence[Launch], active: str = "active") -> None:
        for launch in launches:
            if isinstance(launch, Repeat):
                mask = out.new(launch, "m")
                out.line(f"vi64 {mask} = {active};")
                with out.braces(f"{'if' if launch.once else 'while'} (any({mask} &= signal))"):
                    self._sequence(out, launch.body, mask)
            elif isinstance(launch, Kernel):
                out.line(f"signal = kernel{self._numbers[launch]}(frame, {active});")
            else:
                out.line(f"call_masked(POINTER({self._take(launch)}), {active});")
