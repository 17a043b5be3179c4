"""Scheduled statements as WGSL. Each operation is a call, so the text is the same whether float64 is native or not."""

from __future__ import annotations

import inspect
import re
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from caspar.backends.webgpu.functions import IN_ANY_TYPE, IN_FLOAT64, PRIMITIVES
from caspar.backends.webgpu.layout import private_array
from caspar.backends.writer import TYPES, Writer, header, operand_types
from caspar.errors import CompileError
from caspar.ir.program import statements as st
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import BOOL, F32, F64, INT, OPS, REAL, Node, Type, is_number, leaf
from caspar.ir.scalar.walk import expand, nodes

WGSL = {BOOL: "bool", INT: "Int", REAL: "Real", F32: "f32", F64: "Real"}
_LOGIC = {"and": "{0} & {1}", "or": "{0} | {1}", "not": "!{0}", "select": "select({2}, {1}, {0})"}
_STATEMENTS = (st.Let, st.Assign, st.Store, st.StoreSums, st.Atomic, st.Reduce, st.Signal, st.Barrier)
_BLOCKS = (st.When, st.Serial, st.AsLongAs)


def refusal(what: str) -> CompileError:
    return CompileError(f'target="webgpu" cannot run {what}. Use another target')


@cache
def _in_preludes() -> set[str]:
    return set(re.findall(r"(?m)^fn (\w+)", header("webgpu", "native.wgsl") + header("webgpu", "prelude.wgsl")))


def literal(value: Any, type: Type) -> str:
    """By its bits. One that is not finite is hidden from the compiler, which may assume that there are none."""
    if type == BOOL:
        return "true" if value else "false"
    if type == INT:
        return "int({}u, {}u)".format(*divmod(int(value) % 2**64, 2**32))
    with np.errstate(over="ignore"):
        number = np.float32(value) if type == F32 else np.float64(value)
    words = ", ".join(f"{word:#x}u" for (word,) in [*struct.iter_unpack("=I", number.tobytes())][::-1])
    text = f"{'float' if type == F32 else 'real'}({words})"
    return text if np.isfinite(number) else f"opaque_{TYPES[type]}({text})"


def converted(text: str, have: Type, want: Type) -> str:
    if WGSL[have] == WGSL[want]:
        return text
    if have == BOOL:
        return f"select({literal(0, want)}, {literal(1, want)}, {text})"
    if want == BOOL:
        return f"!eq_{TYPES[have]}({text}, {literal(0, have)})"
    if "Real" not in (WGSL[have], WGSL[want]):
        return converted(converted(text, have, F64), F64, want)
    return f"{TYPES[want]}_of_{TYPES[have]}({text})"


class WgslWriter(Writer):
    """`lanes` is the width of a team. Where its lanes must meet, a team is a workgroup."""

    def __init__(self, lanes: int = 1, functions: dict[str, str] | None = None) -> None:
        super().__init__()
        self.lanes, self.functions = lanes, {} if functions is None else functions
        self.buffers: dict[Buffer, set[str]] = {}
        self.sizes: list[Node] = []
        self.clock: Buffer | None = None
        #: For a local array that lies in a buffer: that, and the place there of the entry `{}`.
        self.spilled: dict[Buffer, tuple[Buffer, str]] = {}
        #: The variables that stand for slots of the state; and the name of each expression that is in scope.
        self._held: dict[tuple[Buffer, Node], str] = {}
        self._known: dict[str, str] = {}

    def uniform(self, body: Sequence[st.Statement]) -> None:
        """Code of one thread. Each of the program's variables is loaded and stored once, which builds far quicker."""
        self._known = {}
        stored = dict.fromkeys((s.buffer, s.index) for s in st.nested(body) if isinstance(s, st.Store))
        loads = (s.node for s in st.nested(body) if isinstance(s, st.Let) and s.node.op == "load")
        for buffer, slot in dict.fromkeys([*((x.value, x.args[0]) for x in loads), *stored]):
            if buffer.name == "state":
                self._held[buffer, slot] = name = self.new((buffer, slot), "s")
                self.line(f"var {name} = {self.access(buffer, 'load', self.index(slot))};")
        self.block(body)
        for (buffer, slot), name in self._held.items():
            if (buffer, slot) in stored:
                self.line(f"{self.access(buffer, 'store', self.index(slot), name)};")

    def access(self, buffer: Buffer, kind: str, *arguments: str) -> str:
        dtype = np.dtype(buffer.dtype)
        if dtype.kind not in "biuf" or dtype == np.float16 or dtype.itemsize > 8:
            raise refusal(f"arrays of {dtype}")
        if buffer in self.spilled:
            buffer, place = self.spilled[buffer]
            arguments = (place.format(arguments[0]), *arguments[1:])
        if buffer.scope:
            return f"{kind}_{self._local(buffer, kind)}({', '.join(arguments)})"
        self.buffers.setdefault(buffer, set()).add(kind)
        return f"{kind}_{list(self.buffers).index(buffer)}({', '.join(arguments)})"

    def _local(self, array: Buffer, kind: str) -> str:
        if kind == "swap" or (array.scope == "team" and self.lanes > 1):
            raise refusal("an array that threads share, unless it is an argument")
        if array not in self.names:
            name = self.new(array, "local")
            self.functions[name] = private_array(name, array)
        return self.names[array]

    def index(self, node: Node) -> str:
        return f"{node.value % 2**32}u" if node.op == "const" else f"word({self.value(node, INT)})"

    def value(self, node: Node, type: Type | None = None) -> str:
        type = node.type if type is None else type
        if node.op == "const":
            return literal(node.value, type)
        if node.op == "size" and node not in self.names:
            self.names[node] = f"size({len(self.sizes)}u)"
            self.sizes.append(node)
        return converted(self.names[node], node.type, type)

    def block(self, body: Sequence[st.Statement]) -> None:
        for s in body:
            if type(s) in _STATEMENTS:
                getattr(self, type(s).__name__.lower())(s)
            elif type(s) in _BLOCKS:
                self._inner(s)
            elif not isinstance(s, st.Prefetch):
                raise refusal(f"the statement {type(s).__name__}")

    def _inner(self, s: Any) -> None:
        changed = {self._held.get((x.buffer, x.index)) for x in st.nested(s.body) if isinstance(x, st.Store)}
        after = {text: name for text, name in self._known.items() if text not in changed}
        self._known = dict(self._known if isinstance(s, st.When) else after)
        getattr(self, type(s).__name__.lower())(s)
        self._known = after

    def expression(self, node: Node) -> str:
        match node.op:
            case "load" if (node.value, node.args[0]) in self._held:
                return self._held[node.value, node.args[0]]
            case "load" | "quad":
                return self.access(node.value, "load" if node.op == "load" else "load4", self.index(node.args[0]))
            case "field":
                return f"{self.names[node.args[0]]}[{node.value}]"
            case "get":
                return self.names[node.value]
            case "cast":
                return self.value(node.args[0], node.type)
            case "lane_sum":
                return self._lane_sum(node.args[0])
            case "clock" if self.clock:
                return self.access(self.clock, "load", "0u")
            case op if op in PRIMITIVES:
                types = [x.type for x in node.args]
            case op if op in OPS:
                types = operand_types(node)
            case op:
                raise refusal(f"the operation {op!r}")
        arguments = list(map(self.value, node.args, types))
        if node.op == "eq" and WGSL[types[0]] == "Real" and any(is_number(x, 0) for x in node.args):  # as of each flag
            return f"iszero_f64({arguments[is_number(node.args[0], 0)]})"
        if node.op in _LOGIC:
            return _LOGIC[node.op].format(*arguments)
        if types[0] == F32 and (node.op in IN_FLOAT64 or (node.op in OPS and OPS[node.op].body)):
            return converted(self.call(node.op, F64, *(converted(x, F32, F64) for x in arguments)), F64, node.type)
        return self.call(node.op, types[0], *arguments)

    def call(self, op: str, type: Type, *arguments: str) -> str:
        name = re.sub(r"\W", "_prime", f"{op}_{TYPES[type]}")
        if name not in _in_preludes() and name not in self.functions:
            self.functions[name] = WgslWriter(functions=self.functions)._function(
                op, name, F64 if type == REAL else type
            )
        return f"{name}({', '.join(arguments)})"

    def _function(self, op: str, name: str, type: Type) -> str:
        if type > INT and (formula := IN_ANY_TYPE.get(op) or IN_FLOAT64.get(op)):
            arguments = [leaf(type) for _ in inspect.signature(formula).parameters]
            (result,) = expand([formula(*arguments)])
        elif body := OPS[op].body:
            arguments, result = body()
        else:
            raise refusal("a custom operation that is written in C" if OPS[op].source else f"the operation {op!r}")
        with self.braces(f"fn {name}({', '.join(f'{self.new(x)}: {WGSL[type]}' for x in arguments)}) -> {WGSL[type]}"):
            self.block([st.Let(x) for x in nodes([result]) if x.args])
            self.line(f"return {self.value(result, type)};")
        return "\n".join(self.lines)

    def let(self, s: st.Let) -> None:
        """Equal expressions share a name. A driver would find that too, but only after it has inlined both."""
        node, expression = s.node, self.expression(s.node)
        if expression in self._known:
            self.names[node] = self._known[expression]
            return
        self.line(f"let {self.new(node)} = {expression};")
        if node.op in OPS or node.op == "cast" or (node.op == "load" and (node.value, node.args[0]) in self._held):
            self._known[expression] = self.names[node]

    def assign(self, s: st.Assign) -> None:
        name = f"var {self.new(s.local, 'a')}" if s.declares else self.names[s.local]
        self.line(f"{name} = {self.value(s.value, s.local.type)};")

    def store(self, s: st.Store) -> None:
        values = [self.value(x, s.buffer.type) for x in s.values]
        if name := self._held.get((s.buffer, s.index)):
            self._known.pop(name, None)
            return self.line(f"{name} = {values[0]};")
        self.line(f"{self.access(s.buffer, 'store' if len(values) == 1 else 'store4', self.index(s.index), *values)};")

    def reduce(self, s: st.Reduce) -> None:
        name = self.names[s.into]
        self.line(f"{name} = {s.into.op}_f64({name}, {self.value(s.value, F64)});")

    def atomic(self, s: st.Atomic) -> None:
        """`swap` stores the new value if the entry still has the old one."""
        before, index, type = self.names[s.before], self.index(s.index), s.buffer.type
        with self.braces("loop"):
            self.line(f"{before} = {self.access(s.buffer, 'load', index)};")
            new = self.call(s.op, type, before, self.value(s.value, type))
            self.line(f"if {self.access(s.buffer, 'swap', index, before, new)} {{ break; }}")

    def barrier(self, s: st.Barrier) -> None:
        if self.lanes > 1:
            self.line("storageBarrier(); workgroupBarrier();")

    def serial(self, s: st.Serial) -> None:
        i, one = self.new(s.index, "k"), literal(1, INT)
        start, stop = self.value(s.start, INT), self.value(s.stop, INT)
        with self.braces(f"for (var {i} = {start}; lt_i64({i}, {stop}); {i} = add_i64({i}, {one}))"):
            self.block(s.body)

    def storesums(self, s: st.StoreSums) -> None:
        values, type = [self.value(x, s.buffer.type) for x in s.values], s.buffer.type
        if self.lanes == 1:
            for k, value in enumerate(values):
                self.line(f"{self.access(s.buffer, 'store', f'{self.index(s.index)} + {k}u', value)};")
        else:
            self.combine(values, type, "add", self.lanes, s.buffer, f"{self.index(s.index)} + {{}}")

    def _lane_sum(self, x: Node) -> str:
        if self.lanes == 1:
            return self.value(x)
        name = f"lane_sum_{TYPES[x.type]}"
        self.functions[name] = _LANE_SUM.format(name=name, t=TYPES[x.type], T=WGSL[x.type], lanes=self.lanes)
        return f"{name}({self.value(x)})"

    def combine(self, values: Sequence[str], type: Type, op: str, threads: int, into: Buffer | str, place: str) -> None:
        """Combine each value over a workgroup, in the threads' order. Result k goes to `place.format(k)` of a buffer,
        or of an array in the workgroup's memory.

        All threads write their values as a column of a table, and then each adds up a row.
        """
        table, stride = f"table_{TYPES[type]}", threads + 1  # an odd stride puts the rows in different banks
        most = min(TABLE_BYTES // (stride * (4 if type == F32 else 8)), threads)
        declared = re.search(r", (\d+)>", self.functions.get(table, ", 0>"))
        length = max(min(len(values), most) * stride, int(declared[1]) if declared else 0)
        self.functions[table] = f"var<workgroup> {table}: array<{WGSL[type]}, {length}>;"
        for first in range(0, len(values), most):
            for k, value in enumerate(part := values[first : first + most]):
                self.line(f"{table}[{k * stride}u + thread] = {value};")
            self.line("workgroupBarrier();")
            with self.braces(f"if thread < {len(part)}u"):
                self.line(f"var total = {table}[thread * {stride}u];")
                entry, at = f"{table}[thread * {stride}u + j]", place.format(f"({first}u + thread)")
                self.line(
                    f"for (var j = 1u + zero(); j < {threads}u; j++) {{ total = {op}_{TYPES[type]}(total, {entry}); }}"
                )
                self.line(
                    f"{into}[{at}] = total;" if isinstance(into, str) else f"{self.access(into, 'store', at, 'total')};"
                )
            self.line("workgroupBarrier();")


#: Of the 16,384 bytes that every adapter gives a workgroup, so many go to the table of each type.
TABLE_BYTES = 4400
_LANE_SUM = """var<workgroup> lanes_{t}: array<{T}, {lanes}>;
fn {name}(x: {T}) -> {T} {{
  lanes_{t}[thread] = x;
  workgroupBarrier();
  var total = lanes_{t}[0];
  for (var j = 1u + zero(); j < {lanes}u; j++) {{ total = add_{t}(total, lanes_{t}[j]); }}
  workgroupBarrier();
  return total;
}}"""
