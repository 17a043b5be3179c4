"""The body of a team loop as SIMD code. Values that are the same in all lanes stay scalar; branches become masks."""

from __future__ import annotations

import math
from typing import Any

from caspar.backends.cpu.pieces import PieceWriter
from caspar.backends.writer import TYPES, function_name, operand_types
from caspar.ir.program import statements as st
from caspar.ir.scalar.integers import bounds, linear
from caspar.ir.scalar.node import BOOL, F64, INT, OPS, Node, Type, leaf

#: Operations that have a vector form, for operands of the type `t`. The others are applied lane by lane.
VECTOR_FORMS = {
    **{op: op.upper() + "({t}, {0}, {1})" for op in ("add", "sub", "mul", "div", "maximum", "minimum")},
    **{op: op.upper() + "({t}, {0}, {1})" for op in ("lt", "le", "eq")},
    "neg": "NEG({t}, {0})",
    "square": "MUL({t}, {0}, {0})",
    "reciprocal": "DIV({t}, splat_{t}(1), {0})",
    "abs": "abs_{t}({0})",
    **dict.fromkeys(("sqrt", "root"), "sqrt_{t}({0})"),
    "and": "AND({0}, {1})",
    "or": "OR({0}, {1})",
    "not": "NOT({0})",
    "select": "select_{t}({0}, {1}, {2})",
}
#: Those that `vector_math.h` has, in float64.
ELEMENTARY = ("exp", "log", "tanh", "sin", "cos", "tan", "logistic", "logaddexp", "hypot")
#: A whole store is quicker than a masked one, but a branch for each of hundreds takes seconds to compile.
BRANCHED_STORES = 4
#: What each lane holds. A condition is an integer.
_ELEMENT = TYPES | {BOOL: TYPES[INT]}


class SimdWriter(PieceWriter):
    def __init__(self, lane: Node, prefix: str = "") -> None:
        super().__init__(prefix)
        self.lane, self.varying = lane, {lane}
        self.mask: str | None = None
        self._stores = 0

    def c_type(self, value: Any) -> str:
        if isinstance(value, st.When):  # its mask
            return "vi64"
        if value not in self.varying:
            return super().c_type(value)
        return ("vquad_" if value.op == "quad" else "v") + _ELEMENT[value.type]

    def vector(self, node: Node, type: Type | None = None) -> str:
        type = node.type if type is None else type
        if node not in self.varying:
            return f"splat_{_ELEMENT[type]}({'-' if type == BOOL else ''}{self.value(node, type)})"
        name = f"NEG(i64, {self.names[node]})" if node.type == BOOL != type else self.names[node]
        return _converted(name, node.type, type)

    def in_lane(self, node: Node, type: Type) -> str:
        return f"(({TYPES[type]}){_lane(self.names[node])})" if node in self.varying else self.value(node, type)

    def consecutive(self, index: Node) -> bool:
        atoms, _ = linear(index)
        return atoms.get(self.lane) == 1 and self.varying.intersection(atoms) == {self.lane}

    def masked(self, index: Node) -> str:
        """Lanes that are switched off read entry zero."""
        return self.vector(index) if self.mask is None else f"AND({self.vector(index)}, {self.mask})"

    def field(self, index: Node) -> tuple[Node, int] | None:
        """A record's start and an offset into it. The loads of one record can then share their lanes' addresses."""
        if index.op != "add" or index.args[1].op != "const" or (offset := index.args[1].value) < 0:
            return None
        start = index.args[0]  # it must not be negative, as a lane that is switched off reads from zero
        return (start, offset) if offset < math.gcd(*linear(start)[0].values()) or bounds(start)[0] >= 0 else None

    def let(self, s: st.Let) -> None:
        node, kind = s.node, _ELEMENT[s.node.type]
        if node.op == "lane_sum":
            self.line(f"const {kind} {self.new(node)} = sum_{kind}({self.vector(node.args[0])});")
        elif node.op != "get" and self.varying.isdisjoint(node.args):
            super().let(s)
        elif (expression := self.vector_expression(node)) is not None:
            self.line(f"const {'vquad_' if node.op == 'quad' else 'v'}{kind} {self.new(node)} = {expression};")
            self.varying.add(node)
        else:
            scalar = self.spell(node, self.in_lane)
            self.by_lane(node, f"v{kind}", self.new(node), scalar)
            self.varying.add(node)

    def by_lane(self, node: Node, kind: str, name: str, scalar: str) -> None:
        self.line(f"{kind} {name}; EACH_LANE {_lane(name)} = {scalar};")

    def vector_expression(self, node: Node) -> str | None:
        kind = _ELEMENT[node.type]
        match node.op:
            case "load" if self.consecutive(node.args[0]):
                return f"load_{kind}({self.names[node.value]} + {self.first(node.args[0])})"
            case "load" | "quad":
                start, offset = self.field(node.args[0]) or (node.args[0], 0)
                function, width = ("gather", 1) if node.op == "load" else ("quads", 4)
                return f"{function}_{kind}({self.names[node.value]} + {width * offset}, {self.masked(start)})"
            case "field" | "get":
                return self.expression(node)
            case "cast":
                return self.vector(node.args[0], node.type)
        if node.op in ELEMENTARY or (node.op in OPS and OPS[node.op].body):
            function = node.op if node.op in ELEMENTARY else function_name(node.op)
            operands = ", ".join(self.vector(x, F64) for x in node.args)
            return _converted(f"{function}_lanes({operands})", F64, node.type)
        if node.op not in VECTOR_FORMS:
            return None
        types = operand_types(node)
        return VECTOR_FORMS[node.op].format(*map(self.vector, node.args, types), t=_ELEMENT[types[-1]])

    def first(self, index: Node) -> str:
        """Lane zero of a consecutive index, in scalar arithmetic."""
        atoms, constant = linear(index)
        return " + ".join(
            [*(f"{c} * {self.value(atom)}" for atom, c in atoms.items() if atom is not self.lane), f"{constant}"]
        )

    def sincos(self, sine: Node, cosine: Node) -> None:
        if sine.args[0] not in self.varying:
            return super().sincos(sine, cosine)
        kind, s, c = TYPES[sine.type], self.new(sine), self.new(cosine)
        self.line(f"vf64 {s}_, {c}_; sincos_lanes({self.vector(sine.args[0], F64)}, &{s}_, &{c}_);")
        for name in (s, c):
            self.line(f"const v{kind} {name} = {_converted(f'{name}_', F64, sine.type)};")
        self.varying |= {sine, cosine}

    def update(self, name: str, value: str, type: Type) -> None:
        self.line(
            f"{name} = {value if self.mask is None else f'select_{_ELEMENT[type]}({self.mask}, {value}, {name})'};"
        )

    def assign(self, s: st.Assign) -> None:
        value = self.vector(s.value, s.local.type)
        if s.declares:
            self.line(f"v{_ELEMENT[s.local.type]} {self.new(s.local, 'a')} = {value};")
        else:
            self.update(self.names[s.local], value, s.local.type)

    def reduce(self, s: st.Reduce) -> None:
        name = self.names[s.into]
        self.update(name, f"{s.into.op}_lanes({name}, {self.vector(s.value, F64)})", F64)

    def store(self, s: st.Store) -> None:
        if self.varying.isdisjoint(s.operands):
            return super().store(s)
        put = self.put(s.buffer, self.in_lane(s.index, INT), [self.in_lane(x, s.buffer.type) for x in s.values])
        by_lane = f"EACH_LANE {put}" if self.mask is None else f"EACH_LANE if ({_lane(self.mask)}) {put}"
        if len(s.values) > 1 or s.buffer.type == INT or not self.consecutive(s.index):
            return self.line(by_lane)
        kind, to = TYPES[s.buffer.type], f"{self.names[s.buffer]} + {self.first(s.index)}"
        value = self.vector(s.values[0], s.buffer.type)
        whole, masked = f"*(v{kind} *)({to}) = {value};", f"store_{kind}({to}, {value}, {self.mask});"
        self._stores += 1
        if self.mask and self._stores <= BRANCHED_STORES:
            masked = f"if (all({self.mask})) {whole} else {masked}"
        self.line(masked if self.mask else whole)

    def storesums(self, s: st.StoreSums) -> None:
        for k, x in enumerate(s.values):
            total = f"sum_{TYPES[s.buffer.type]}({self.vector(x, s.buffer.type)})"
            self.line(self.put(s.buffer, f"{self.value(s.index)} + {k}", [total]))

    def when(self, s: st.When) -> None:
        if s.condition not in self.varying:
            return super().when(s)
        outer, condition, self.mask = self.mask, self.masked(s.condition), self.new(s, "m")
        self.line(f"const vi64 {self.mask} = {condition};")
        with self.braces(f"if (any({self.mask}))"):
            self.block(s.body)
        self.mask = outer


class OneLaneWriter(PieceWriter):
    """A team of one is scalar code."""

    def expression(self, node: Node) -> str:
        return self.value(node.args[0]) if node.op == "lane_sum" else super().expression(node)

    def storesums(self, s: st.StoreSums) -> None:
        for k, x in enumerate(s.values):
            self.line(self.put(s.buffer, f"{self.value(s.index)} + {k}", [self.value(x, s.buffer.type)]))


def _lane(name: str) -> str:
    return f"LANE({name}, l)"


def _converted(vector: str, old: Type, new: Type) -> str:
    return vector if _ELEMENT[old] == _ELEMENT[new] else f"CAST({_ELEMENT[old]}, {_ELEMENT[new]}, {vector})"


def vector_function(op: str) -> str:
    """The body of an operation, for all lanes at once."""
    out, body = SimdWriter(leaf(INT)), OPS[op].body
    assert body
    out.varying.update(body()[0])
    return out.function(op, "static NOINLINE", "vf64", "_lanes")
