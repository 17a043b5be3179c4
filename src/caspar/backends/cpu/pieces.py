"""Long runs of arithmetic as functions of their own: compile time grows faster than a function's length."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from caspar.backends.writer import TYPES, Writer
from caspar.ir.program import statements as st
from caspar.ir.scalar.node import INT, OPS, Node

#: A block with more than LONG statements is cut into pieces of at most PIECE, and at least SHORT.
LONG, PIECE, SHORT = 4000, 400, 40


class PieceWriter(Writer):
    """`functions` must stand before the code. Values pass between pieces through an array, `passed`."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.functions: list[str] = []
        self._prefix, self._cutting = prefix, False

    def block(self, body: Sequence[st.Statement]) -> None:
        if len(body) <= LONG or self._cutting:
            return super().block(body)
        self._cutting, declaration = True, len(self.lines)
        uses = Counter(x for s in st.nested(body) for x in (s.node.args if isinstance(s, st.Let) else s.operands))
        slots: dict[Node, int] = {}
        for run in _runs(body):
            if len(run) < SHORT:
                super().block(run)
            else:
                self._piece([s for s in run if isinstance(s, st.Let)], uses, slots)
        self.lines.insert(declaration, f"f64 passed[{len(slots) + 1}];")
        self._cutting = False

    def _piece(self, run: list[st.Let], uses: Counter[Node], slots: dict[Node, int]) -> None:
        own, read = {s.node for s in run}, Counter(x for s in run for x in s.node.args)
        out, name = Writer(), f"{self._prefix}_{self._serial}"
        self._serial += 1
        for x in read:
            if x.op != "const" and x not in own:
                if x not in slots:
                    self.line(f"passed[{slots.setdefault(x, len(slots))}] = {self.names[x]};")
                out.names[x] = f"(({TYPES[x.type]})passed[{slots[x]}])"
        with out.braces(f"static __attribute__((noinline)) void {name}(f64 *passed)"):
            out.block(run)
            for x in (s.node for s in run if uses[s.node] > read[s.node]):
                out.line(f"passed[{slots.setdefault(x, len(slots))}] = {out.names[x]};")
                self.names[x] = f"(({TYPES[x.type]})passed[{slots[x]}])"
        self.functions += out.lines
        self.line(f"{name}(passed);")


def _is_arithmetic(x: Node) -> bool:
    """Integers stay out: not all of them would pass through a float64."""
    return (x.op in OPS or x.op == "cast") and all(y.type != INT for y in (x, *x.args))


def _runs(body: Sequence[st.Statement]) -> Iterator[list[st.Statement]]:
    """Runs of arithmetic, and other statements alone. A load goes ahead of a run that it does not need."""
    run: dict[Node, st.Statement] = {}
    for s in body:
        if isinstance(s, st.Let) and _is_arithmetic(s.node):
            run[s.node] = s
            if len(run) == PIECE:
                yield list(run.values())
                run = {}
            continue
        if not isinstance(s, st.Let) or not run.keys().isdisjoint(s.node.args):
            yield list(run.values())
            run = {}
        yield [s]
    yield list(run.values())
