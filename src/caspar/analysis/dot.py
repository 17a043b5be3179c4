"""A problem as a graph in Graphviz's language."""

from __future__ import annotations

from collections.abc import Sequence

from caspar.model.expr import Array, Expr
from caspar.model.printing import operands, outermost, visible
from caspar.model.symbols import Symbol

#: So many formulas are drawn, each down to the depth that `str` shows.
MOST_ROOTS = 50


def to_dot(roots: Sequence[tuple[str, Expr]]) -> str:
    lines, numbers, drawn = ["digraph problem {", "  rankdir=BT;"], dict[Expr, int](), set[Expr]()
    for k, (title, root) in enumerate(roots[:MOST_ROOTS]):
        for e, form in outermost(visible(root)).items():
            if e not in drawn:
                drawn.add(e)
                own = numbers.setdefault(e, len(numbers))
                label = "".join(x if isinstance(x, str) else "_" for x in form.pieces).strip("_ ") or "row"
                label = label.partition("(")[0] if label[:1].isalpha() and e.args else label
                style = ", shape=box" + ", style=filled" * isinstance(e, Symbol) if isinstance(e, Array) else ""
                lines.append(f"  n{own} [label={_quoted(label + (f' {e.shape}' if e.ndim else ''))}{style}];")
                lines += [f"  n{numbers.setdefault(x, len(numbers))} -> n{own};" for x in operands(form)]
        lines += [f"  r{k} [label={_quoted(title)}, shape=note];", f"  n{numbers[visible(root)]} -> r{k};"]
    lines += [f'  n{number} [label="..."];' for e, number in numbers.items() if e not in drawn]
    lines += [f'  more [label="{len(roots) - MOST_ROOTS:,} more", shape=note];'] * (len(roots) > MOST_ROOTS)
    return "\n".join([*lines, "}", ""])


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
