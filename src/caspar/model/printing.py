"""`str(e)`: the formula. A long part that is used twice gets a name, and the depths of a large one are left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from caspar.ir.scalar.walk import postorder
from caspar.model.expr import Array, Constant, Expr

#: The most operations shown, the most items of a list, and the longest text that is repeated rather than named.
OPERATIONS, ITEMS, REPEATED = 300, 12, 60


class Precedence(IntEnum):
    """Python's order of precedence."""

    COMPARISON = 0
    OR = 1
    AND = 2
    SUM = 3
    PRODUCT = 4
    SIGN = 5
    POWER = 6
    NUMBER = 7  # needs parentheses only before a dot or a subscript
    ATOM = 8


class Form(NamedTuple):
    """How one operation is written: text, and operands with the binding below which they need parentheses."""

    binding: int
    pieces: Sequence[str | tuple[Expr, int]]


_INFIX = {
    "lt": (" < ", Precedence.COMPARISON),
    "le": (" <= ", Precedence.COMPARISON),
    "eq": (" == ", Precedence.COMPARISON),
    "ne": (" != ", Precedence.COMPARISON),
    "gt": (" > ", Precedence.COMPARISON),
    "ge": (" >= ", Precedence.COMPARISON),
    "or": (" | ", Precedence.OR),
    "and": (" & ", Precedence.AND),
    "add": (" + ", Precedence.SUM),
    "sub": (" - ", Precedence.SUM),
    "mul": ("*", Precedence.PRODUCT),
    "div": ("/", Precedence.PRODUCT),
    "floordiv": ("//", Precedence.PRODUCT),
    "mod": (" % ", Precedence.PRODUCT),
    "matmul": (" @ ", Precedence.PRODUCT),
    "pow": ("**", Precedence.POWER),
}
_NAMES = {"select": "where", "root": "sqrt"}
_MARKERS = ("opaque", "robust", "graduated", "freeze")


def show(e: Expr) -> str:
    forms = outermost(root := visible(e))
    uses = Counter(operand for form in forms.values() for operand in operands(form))
    written: dict[Expr, tuple[int, str]] = {}
    rows: list[str] = []
    definitions: list[str] = []

    def text_of(piece: str | tuple[Expr, int]) -> str:
        if isinstance(piece, str):
            return piece
        binding, text = written[visible(piece[0])]
        return text if binding >= piece[1] else f"({text})"

    for part in postorder([root], lambda x: operands(forms[x]) if x in forms else ()):
        binding, pieces = forms.get(part, (Precedence.ATOM, ["..."]))
        text = "".join(map(text_of, pieces))
        if part.op == "row":
            rows.append(text := "ijk"[len(rows)] if len(rows) < 3 else f"i{len(rows)}")
        elif uses[part] > 1 and len(text) > REPEATED and not part.free:
            definitions.append(f"t{len(definitions) + 1} = {text}")
            binding, text = Precedence.ATOM, f"t{len(definitions)}"
        elif uses[part] > 1 and len(text) > 4 * REPEATED:  # a name would stand outside the loop over its rows
            binding, text = Precedence.ATOM, "..."
        written[part] = binding, text
    return "; ".join([*definitions, written[root][1]])


def brief(e: Expr, most: int = 80) -> str:
    """For a message."""
    text = show(e).rpartition("; ")[2]
    return text if len(text) <= most else f"{text[: most - 24]} ... {text[-19:]}"


def outermost(root: Expr) -> dict[Expr, Form]:
    """The forms of the operations nearest to the root, and of the leaves that they use."""
    forms = {root: form_of(root)}
    queue = [root]
    for part in queue:
        for operand in operands(forms[part]):
            if operand not in forms and (len(queue) < OPERATIONS or not operand.args):
                forms[operand] = form_of(operand)
                queue += [operand] * bool(operand.args)
    return forms


def operands(form: Form) -> list[Expr]:
    return [visible(piece[0]) for piece in form.pieces if not isinstance(piece, str)]


def visible(e: Expr) -> Expr:
    while not e.spelling and (e.op == "buffer" or (e.op == "apply" and e.attr in _MARKERS)):
        e = e.args[0 if e.op == "buffer" else -1]
    return e


def form_of(e: Expr) -> Form:
    if e.spelling:
        name, args, options = e.spelling
        if name == "[]":
            return _suffixed(args[0], f"[{args[1]}]")
        return _operation(name, args) if name in _INFIX else _call(name, *args, **options)
    if isinstance(e, Array):
        return Form(Precedence.ATOM, [_constant(e) if isinstance(e, Constant) else e.name])
    match e.op:
        case "number":
            return Form(Precedence.SIGN if e.attr < 0 else Precedence.NUMBER, [_number(e.attr)])
        case "apply":
            return _operation(e.attr, e.args)
        case "view":
            return _view(e)
        case "take":
            return _suffixed(e.args[0], "[", *_listed(e.args[1:]), "]")
        case "reshape":
            return _suffixed(e.args[0], f".reshape({', '.join(str(-1 if n is None else n) for n in e.shape)})")
        case "map":
            rows = f" in range({e.shape[0] or 'n'})]"
            return Form(Precedence.ATOM, ["[", (e.args[0], 0), " for ", (e.attr, 0), rows])
        case "concatenate":
            return _call("concatenate", list(e.args), axis=e.attr or None)
        case "reduce":
            over, name = e.attr[0], {"add": "Sum", "mul": "Product", "maximum": "max"}[e.attr[1]]
            return _call(name, *e.args, axis=(over if len(over) > 1 else over[0]) if e.ndim else None)
        case "scan":
            name = "cumsum" if e.attr[1] == "add" else "cumprod"
            return _call(name, *e.args, axis=e.attr[0] if e.ndim > 1 else None)
        case "segment_sum":
            return _call(e.op, *e.args, e.shape[0])
        case "implicit":
            return _call(e.attr.kind, *e.args)
        case "count":
            return Form(Precedence.ATOM, [str(e.attr.value) if e.attr.op == "const" else "n"])
    return _call(e.op, *e.args)


def _operation(op: str, args: Sequence[Expr]) -> Form:
    if op == "not" and (args[0].op, args[0].attr) == ("apply", "eq"):
        op, args = "ne", args[0].args
    if op in ("lt", "le") and args[0].op == "number":  # x > 0 is stored as 0 < x
        op, args = "g" + op[1], args[::-1]
    if op in ("neg", "not"):
        return Form(Precedence.SIGN, ["-" if op == "neg" else "~", (args[0], Precedence.SIGN)])
    if op not in _INFIX:
        return _call(_NAMES.get(op, op), *args)
    sign, binding = _INFIX[op]
    left = binding + (binding in (Precedence.POWER, Precedence.COMPARISON))
    return Form(binding, [(args[0], left), sign, (args[1], Precedence.SIGN if op == "pow" else binding + 1)])


def _call(name: str, /, *args: Any, **options: Any) -> Form:
    named = [f", {key}={value}" for key, value in options.items() if value is not None and value is not False]
    return Form(Precedence.ATOM, [name, "(", *_listed(args), *named, ")"])


def _listed(items: Sequence[Any]) -> list[Any]:
    pieces: list[Any] = []
    for item in items if len(items) <= ITEMS else [*items[:3], "...", *items[-3:]]:
        if isinstance(item, list):
            pieces += [", ", "[", *_listed(item), "]"]
        else:
            pieces += [", ", (item, 0) if isinstance(item, Expr) else str(item)]
    return pieces[1:]


def _view(e: Expr) -> Form:
    (arg,), order = e.args, [k for k, _, _ in e.attr if k is not None]
    if len(set(order)) < len(order):
        return _call("diag", arg)
    if any(axis.size != 1 for k, axis in enumerate(e.axes) if k not in order):
        return _call("broadcast_to", arg, e.shape)
    if order != sorted(order):
        axes = [order.index(k) for k in range(e.ndim)]
        return _suffixed(arg, ".T" if axes == sorted(axes)[::-1] else f".transpose{(*axes,)}")
    items, done = [], 0
    for (k, start, step), axis in zip(e.attr, arg.axes):
        if k is not None:
            items += ["None"] * (k - done)
            done = k + 1
        whole = k is not None and e.axes[k].size == axis.size and step == 1
        items.append(str(start) if k is None else ":" if whole else _slice(start, step, e.shape[k], axis.length))
    items += ["None"] * (e.ndim - done)
    while items[1:] and items[-1] == ":":
        items.pop()
    return _suffixed(arg, f"[{', '.join(items)}]")


def _slice(start: Any, step: int, count: int | None, length: int | None) -> str:
    if count is None or length is None:  # the ends are formulas in the row count
        ends = ["" if start == 0 else "...", "..."]
    elif count == 0:
        return ":0"
    else:
        stop = start + count * step
        ends = ["" if start == (0 if step > 0 else length - 1) else str(start), str(stop) if 0 <= stop < length else ""]
    return ":".join(ends if step == 1 else [*ends, str(step)])


def _suffixed(e: Expr, *suffix: Any) -> Form:
    return Form(Precedence.ATOM, [(e, Precedence.ATOM), *suffix])


def _number(x: float) -> str:
    return repr(x).removesuffix(".0")


def _constant(e: Constant) -> str:
    def nested(items: Iterable[Any]) -> str:
        return f"[{', '.join(nested(x) if isinstance(x, list) else _number(x) for x in items)}]"

    return e.variable or (nested(e.value.tolist()) if 0 < e.size <= ITEMS else f"<array of shape {e.shape}>")
