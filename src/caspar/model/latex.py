"""A formula as LaTeX, for notebooks. It follows `printing`, and differs only where mathematics has its own notation."""

from __future__ import annotations

import re

from caspar.ir.scalar.walk import postorder
from caspar.model.expr import Array, Expr
from caspar.model.printing import Form, Precedence, operands, outermost, visible

#: A longer part is left out.
LONGEST = 1500
_GREEK = "alpha beta gamma delta epsilon eta theta kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_SIGNS = {"*": r" \cdot ", "<=": r"\le", ">=": r"\ge", "==": "=", "!=": r"\ne", "&": r"\land", "|": r"\lor"}
_SIGNS |= {"~": r"\lnot ", "%": r"\bmod", "@": r"\,", "...": r"\dots ", ".T": r"^\top", "(": r"\left(", ")": r"\right)"}
_TOKENS = re.compile("|".join([*map(re.escape, _SIGNS), r"\d[\d.]*(?:e[-+]?\d+)?", r"[^\W\d]\w*"]))
_ENCLOSED = {"sqrt": r"\sqrt{%s}", "abs": r"\left|%s\right|", "norm": r"\left\|%s\right\|", "exp": "e^{%s}"}
_ENCLOSED |= {"Sum": r"\sum\left(%s\right)"}


def latex(e: Expr) -> str:
    forms, written = outermost(root := visible(e)), dict[Expr, tuple[int, str]]()

    def text_of(piece: str | tuple[Expr, int]) -> str:
        if isinstance(piece, str):
            return _TOKENS.sub(lambda found: _SIGNS.get(found[0]) or _word(found[0]), piece)
        binding, text = written[visible(piece[0])]
        return text if binding >= piece[1] else rf"\left({text}\right)"

    for part in postorder([root], lambda x: operands(forms[x]) if x in forms else ()):
        binding, pieces = form = forms.get(part, Form(Precedence.ATOM, ["..."]))
        inner, words = [written[x][1] for x in operands(form)], [x if isinstance(x, str) else None for x in pieces]
        match words:
            case [str(name)] if isinstance(part, Array) and name == part.name:
                text = _word(name)
            case [None, "/", None]:
                binding, text = Precedence.POWER, rf"\frac{{{inner[0]}}}{{{inner[1]}}}"
            case [None, "**", None]:
                text = f"{{{text_of(pieces[0])}}}^{{{inner[1]}}}"
            case [None, str(index)] if index.startswith("["):
                text = f"{{{text_of(pieces[0])}}}_{{{text_of(index[1:-1])}}}"
            case [str(name), "(", None, ")"] if name in _ENCLOSED:
                text = _ENCLOSED[name] % inner[0]
            case _:
                text = "".join(map(text_of, pieces))
        written[part] = (binding, text) if len(text) <= LONGEST or part is root else (Precedence.ATOM, r"\dots ")
    return written[root][1]


def _word(word: str) -> str:
    """A number or a name. Whatever a name holds stays text."""
    if re.fullmatch(r"\d[\d.]*(e[-+]?\d+)?", word):
        digits, _, power = word.partition("e")
        return rf"{digits} \cdot 10^{{{int(power)}}}" if power else digits
    if word in _GREEK.split() or word == "inf":
        return "\\infty " if word == "inf" else f"\\{word} "
    plain = re.sub(r"[^\w]", "?", word).replace("_", r"\_")
    return plain if len(plain) == 1 else rf"\mathrm{{{plain}}}"
