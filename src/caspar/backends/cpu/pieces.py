"""Long blocks as a sequence of short functions: a compiler's time to allocate registers grows with length squared.

Values pass between the pieces through arrays, one for each type, in which a dead value's slot is taken again.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from caspar.backends.writer import TYPES, Writer, element_of
from caspar.ir.program import statements as st
from caspar.ir.program.language import Buffer
from caspar.ir.program.launches import Kernel

#: A block with more than LONG statements is cut into pieces of at most PIECE, and at least SHORT.
LONG, PIECE, SHORT = 2000, 400, 40
_WORDS = re.compile(r"\w+")
#: The scope of what is in no piece.
_CALLER = -1


class _Run(NamedTuple):
    """Some lines of a block, each with the names of the values and buffers in it."""

    scope: int
    lines: list[tuple[str, list[str]]]


class PieceWriter(Writer):
    """`functions` must stand before the code. Their names begin with the prefix; with none, nothing is cut."""

    def __init__(self, prefix: str = "") -> None:
        super().__init__()
        self.functions: list[str] = []
        self._prefix, self._pointers = prefix, dict[str, str]()

    def pointer(self, buffer: Buffer, kernel: Kernel) -> str:
        return self.passed_as(super().pointer(buffer, kernel), buffer)

    def passed_as(self, declaration: str, buffer: Buffer) -> str:
        self._pointers[self.names[buffer]] = declaration
        return declaration

    def local_array(self, array: Buffer) -> str:
        declaration = super().local_array(array)
        self._pointers[self.names[array]] = f"{element_of(array)} *{self.names[array]}"
        return f"ALIGNED(64) {declaration}"

    def c_type(self, value: Any) -> str:
        return ("quad_" if value.op == "quad" else "") + TYPES[value.type]

    def block(self, body: Sequence[st.Statement]) -> None:
        if len(body) <= LONG or not self._prefix:
            return super().block(body)
        outer, texts = set(self.names.values()), list[tuple[int, list[str]]]()
        for movable, statements in _runs(body):
            start = len(self.lines)
            super().block(statements)
            texts.append((len(texts) if movable else _CALLER, self.lines[start:]))
            del self.lines[start:]
        things = {name: thing for thing, name in self.names.items()}
        runs = [
            _Run(scope, [(line, [x for x in _WORDS.findall(line) if x in things]) for line in lines])
            for scope, lines in texts
        ]
        self._join(runs, outer, things)

    def _join(self, runs: Sequence[_Run], outer: set[str], things: dict[str, Any]) -> None:
        """A value is stored where it is first named, and loaded where each other scope first names it."""
        homes, last = dict.fromkeys(outer, _CALLER), dict[str, int]()
        for k, run in enumerate(runs):
            for name in (name for _, names in run.lines for name in names if name not in self._pointers):
                if homes.setdefault(name, run.scope) != run.scope:
                    last[name] = k
        slots, start, held = _Slots(self), len(self.lines), {name for name in homes if homes[name] == _CALLER}
        for k, run in enumerate(runs):
            named = dict.fromkeys(name for _, names in run.lines for name in names)
            passed = {name: self.c_type(things[name]) for name in named if name in last and k <= last[name]}
            if run.scope == _CALLER:  # it may open blocks of its own, so all is loaded ahead of it
                self.lines += [slots.load(name) for name in passed if name not in held]
                self.lines += [line for line, _ in run.lines]
                held.update(passed)
            else:
                self.lines += [slots.store(x, passed[x]) for x in passed if homes[x] == _CALLER and x not in slots]
                self._piece(run, passed, slots, [name for name in named if name in self._pointers])
            slots.release([name for name in passed if last[name] == k])
        self.lines[start:start] = slots.declarations()

    def _piece(self, run: _Run, passed: dict[str, str], slots: _Slots, pointers: list[str]) -> None:
        arrays = {slots.array(kind): kind for kind in passed.values()}
        parameters = [*map(self._pointers.get, pointers), *(f"{kind} *RESTRICT {x}" for x, kind in arrays.items())]
        name, waiting = self.new(object(), f"{self._prefix}_"), dict(passed)
        self.functions.append(f"static NOINLINE void {name}({', '.join(map(str, parameters))}) {{")
        for line, names in run.lines:
            first = {x: waiting.pop(x) for x in names if x in waiting}
            self.functions += [*(slots.load(x) for x in first if x in slots), line.lstrip()]
            self.functions += [slots.store(x, kind) for x, kind in first.items() if x not in slots]
        self.functions.append("}")
        self.line(f"{name}({', '.join([*pointers, *arrays])});")


class _Slots(dict[str, tuple[str, int]]):
    """The type and the slot of each value that is being passed."""

    def __init__(self, out: Writer) -> None:
        self._prefix = out.new(object(), "passed")
        self._sizes, self._free = defaultdict[str, int](int), defaultdict[str, list[int]](list)

    def array(self, kind: str) -> str:
        return f"{self._prefix}_{kind}"

    def store(self, name: str, kind: str) -> str:
        if not self._free[kind]:
            self._free[kind].append(self._sizes[kind])
            self._sizes[kind] += 1
        self[name] = kind, self._free[kind].pop()
        return f"{self.array(kind)}[{self[name][1]}] = {name};"

    def load(self, name: str) -> str:
        kind, slot = self[name]
        return f"const {kind} {name} = {self.array(kind)}[{slot}];"

    def release(self, names: Sequence[str]) -> None:
        for kind, slot in map(self.pop, names):
            self._free[kind].append(slot)

    def declarations(self) -> list[str]:
        return [f"ALIGNED(64) {kind} {self.array(kind)}[{size}];" for kind, size in self._sizes.items()]


def _is_movable(s: st.Statement) -> bool:
    """Variables stay with the caller, and so does control flow."""
    return isinstance(s, st.Store) or (isinstance(s, st.Let) and s.node.op != "get")


def _runs(body: Sequence[st.Statement]) -> Iterator[tuple[bool, list[st.Statement]]]:
    """Consecutive statements, and whether they are to be a piece."""
    for movable, group in groupby(body, _is_movable):
        run = list(group)
        count = -(-len(run) // PIECE) if movable else 1
        for k in range(count):
            yield movable and len(run) >= SHORT, run[k * len(run) // count : (k + 1) * len(run) // count]
