"""Scheduled statements as scalar C, which is also what one CUDA thread runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from caspar.ir.program import statements as st
from caspar.ir.program.language import Buffer
from caspar.ir.program.launches import Kernel
from caspar.ir.scalar.node import BOOL, F32, F64, INT, OPS, REAL, Node, Type
from caspar.ir.scalar.walk import nodes

TYPES = {BOOL: "int", INT: "i64", REAL: "f64", F32: "f32", F64: "f64"}
IDENTITY = {"add": "0.0", "maximum": "-INFINITY"}
_WAVES, _type_of = ("sin", "cos"), attrgetter("type")


@cache
def header(*path: str) -> str:
    """One of the hand-written files that generated code starts with, and in their places those that it includes."""
    text = Path(__file__).parent.joinpath(*path).read_text(encoding="utf-8")
    return re.sub(r'(?m)^#include "(.+)"$', lambda found: header(*path[:-1], found[1]), text)


def element_of(buffer: Buffer) -> str:
    dtype = np.dtype(buffer.dtype)
    if dtype.kind == "f":
        return TYPES[buffer.type]
    width = {1: "char", 2: "short", 4: "int", 8: "long long"}[dtype.itemsize]
    return f"unsigned {width}" if dtype.kind in "ub" else "signed char" if width == "char" else width


def definitions(kernels: Sequence[Kernel]) -> list[str]:
    """The source of the users' own operations, and of the special functions, that some kernels apply."""
    ops = dict.fromkeys(op for kernel in kernels for op in kernel.operations if op in OPS)
    sources = dict.fromkeys(OPS[op].source for op in ops if OPS[op].source)
    return [*sources, *(Writer().function(op) for op in ops if OPS[op].body)]


def function_name(op: str) -> str:
    return str(OPS[op].c).partition("(")[0]


def operand_types(node: Node) -> list[Type]:
    if node.op == "select":
        return [BOOL, node.type, node.type]
    return [max(map(_type_of, node.args))] * len(node.args)


def _literal(value: Any, type: Type) -> str:
    if type <= INT:
        value = (int(value) + 2**63) % 2**64 - 2**63
        return f"({value + 1}LL - 1)" if value == -(2**63) else f"({value}LL)" if value < 0 else f"{value}LL"
    text = repr(float(value)).replace("inf", "INFINITY").replace("nan", "NAN")
    return text if type != F32 and text[0].isdigit() else f"(({TYPES[type]}){text})"


class Writer:
    """Writes the statements of one kernel. Names are numbered in order of appearance, so equal kernels read alike."""

    #: Whether the lanes of a team are threads of their own.
    lanes_diverge = False

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}
        self._indent = ""
        self._serial = 0

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._indent += "  "
        yield
        self._indent = self._indent[2:]
        self.line("}")

    def new(self, thing: Any, prefix: str = "v") -> str:
        self._serial += 1
        name = self.names[thing] = f"{prefix}{self._serial}"
        return name

    def function(self, op: str, head: str = "USERS", kind: str = "f64", suffix: str = "") -> str:
        """The body of an operation, as a function of its own."""
        body = OPS[op].body
        assert body
        arguments, result = body()
        parameters = ", ".join(f"{kind} {self.new(x)}" for x in arguments)
        with self.braces(f"{head} {kind} {function_name(op)}{suffix}({parameters})"):
            self.block([st.Let(x) for x in nodes([result]) if x.args])
            self.line(f"return {self.value(result)};")
        return "\n".join(self.lines)

    def pointer(self, buffer: Buffer, kernel: Kernel) -> str:
        """Declare a buffer within a kernel."""
        element, name = element_of(buffer), self.new(buffer, buffer.name + "_")
        if buffer.mapped:
            return f"volatile {element} *{name}"
        if (
            buffer in kernel.written
            and self.lanes_diverge
            and any(isinstance(s, st.Barrier) for s in kernel.statements)
        ):
            return f"{element} *{name}"  # `restrict` would let a lane keep what it loaded before a barrier
        return f"{'' if buffer in kernel.written else 'const '}{element} *RESTRICT {name}"

    def local_array(self, array: Buffer) -> str:
        return f"{element_of(array)} {self.new(array, 'local')}[{array.size.value}];"

    def value(self, node: Node, type: Type | None = None) -> str:
        type = node.type if type is None else type
        if node.op == "const":
            return _literal(node.value, type)
        return self.names[node] if TYPES[node.type] == TYPES[type] else f"(({TYPES[type]}){self.names[node]})"

    def block(self, body: Sequence[st.Statement]) -> None:
        """The sine and the cosine of one angle are taken together."""
        waves = {(s.node.op, s.node.args): s.node for s in body if isinstance(s, st.Let) and s.node.op in _WAVES}
        done = set()
        for s in body:
            if not isinstance(s, st.Let):
                getattr(self, type(s).__name__.lower())(s)
            elif s.node.op not in _WAVES or any((op, s.node.args) not in waves for op in _WAVES):
                self.let(s)
            elif s.node.args not in done:
                self.sincos(waves["sin", s.node.args], waves["cos", s.node.args])
                done.add(s.node.args)

    def sincos(self, sine: Node, cosine: Node) -> None:
        kind, s, c = TYPES[sine.type], self.new(sine), self.new(cosine)
        self.line(f"{kind} {s}, {c}; sincos_{kind}({self.value(sine.args[0])}, &{s}, &{c});")

    def spell(self, node: Node, operand: Callable[[Node, Type], str]) -> str:
        types = operand_types(node)
        suffix = "f" if types[-1] == F32 else ""
        return str(OPS[node.op].c).format(*map(operand, node.args, types), f=suffix, t=TYPES[types[-1]])

    def expression(self, node: Node) -> str:
        match node.op:
            case "load":
                return f"{self.names[node.value]}[{self.value(node.args[0])}]"
            case "quad":
                return f"((const quad_{TYPES[node.type]} *){self.names[node.value]})[{self.value(node.args[0])}]"
            case "field":
                return f"{self.names[node.args[0]]}.v[{node.value}]"
            case "get":
                return self.names[node.value]
            case "cast":
                return self.value(node.args[0], node.type)
            case "lane_sum":
                return f"lane_sum({self.value(node.args[0])})"
            case "clock":
                return "seconds()"
        return self.spell(node, self.value)

    def let(self, s: st.Let) -> None:
        kind = ("quad_" if s.node.op == "quad" else "") + TYPES[s.node.type]
        expression = self.expression(s.node)
        self.line(f"const {kind} {self.new(s.node)} = {expression};")

    def assign(self, s: st.Assign) -> None:
        name = f"{TYPES[s.local.type]} {self.new(s.local, 'a')}" if s.declares else self.names[s.local]
        self.line(f"{name} = {self.value(s.value, s.local.type)};")

    def put(self, buffer: Buffer, index: str, values: Sequence[str]) -> str:
        if len(values) == 1:
            return f"{self.names[buffer]}[{index}] = {values[0]};"
        quad = f"quad_{TYPES[buffer.type]}"
        return f"{{ const {quad} q = {{{{{', '.join(values)}}}}}; (({quad} *){self.names[buffer]})[{index}] = q; }}"

    def store(self, s: st.Store) -> None:
        self.line(self.put(s.buffer, self.value(s.index), [self.value(x, s.buffer.type) for x in s.values]))

    def reduce(self, s: st.Reduce) -> None:
        name = self.names[s.into]
        self.line(f"{name} = {s.into.op}({name}, {self.value(s.value, F64)});")

    def atomic(self, s: st.Atomic) -> None:
        place = f"{self.names[s.buffer]} + {self.value(s.index)}"
        self.line(f"{self.names[s.before]} = atomic_{s.op}({place}, ({element_of(s.buffer)}){self.value(s.value)});")

    def signal(self, s: st.Signal) -> None:
        self.line(f"signal = {self.value(s.value)};")

    def aslongas(self, s: st.AsLongAs) -> None:
        with self.braces(f"while ({self.names[s.going]})"):
            self.block(s.body)

    def prefetch(self, s: st.Prefetch) -> None:
        self.line(f"PREFETCH({self.names[s.buffer]} + {self.value(s.index)});")

    def barrier(self, s: st.Barrier) -> None:
        """The lanes of a register are never apart."""

    def when(self, s: st.When) -> None:
        with self.braces(f"if ({self.value(s.condition)})"):
            self.block(s.body)

    def serial(self, s: st.Serial) -> None:
        i = self.new(s.index, "k")
        with self.braces(f"for (i64 {i} = {self.value(s.start)}; {i} < {self.value(s.stop)}; ++{i})"):
            self.block(s.body)

    def guard(self, kernel: Kernel) -> str:
        return " && ".join(f"{self.names[flag.state]}[{flag.slot}] != 0" for flag in kernel.guards) or "1"
