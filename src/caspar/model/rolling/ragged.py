"""Like sums over rows of differing number, such as one for each image, as one sum over all their rows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from caspar.ir.scalar.walk import postorder
from caspar.model.expr import Constant, Expr, Formula
from caspar.model.reductions import Sum
from caspar.model.rolling.bundles import FEWEST, Homes
from caspar.model.rolling.rows import LikeRows, by_rows, is_ragged
from caspar.model.rolling.signatures import Signatures
from caspar.model.rolling.template import Members, Template


class RaggedTemplate(Template):
    """Member k has `lengths[k]` rows. Their constants are joined end to end."""

    def __init__(self, lengths: Sequence[int], homes: Homes) -> None:
        super().__init__(sum(lengths), homes)
        owners = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        self.member = Formula("take", [Constant(owners, limit=len(lengths)), self.row], (None,), ())

    def _merged(self, alike: Members, args: list[Expr]) -> Expr:
        if alike[0].op != "rows":
            return super()._merged(alike, args)
        parts, limits = [x.attr.values() for x in alike], [x.attr.limit for x in alike]
        narrow, limit = all(x.attr.narrow for x in alike), None if None in limits else max(limits)
        return Formula("take", [Constant(np.concatenate(parts), None, narrow, limit), self.row], (None,), alike[0].axes)


def ragged_sums(terms: dict[int, tuple[Expr, Expr]], homes: Homes) -> tuple[set[int], list[Expr], list[Expr]]:
    """Each term is a factor and an array, of whose entries it is the sum.

    Returns the keys of those that have rows in a loop; the loops' totals; and the sums of those terms' other rows.
    """
    signs, kinds = Signatures([], homes), dict[Hashable, list[tuple[int, LikeRows, Expr]]]()
    for k, (factor, array) in terms.items():
        for group in by_rows(_unravelled(array)):
            signs.add([row := factor * group.row])
            kinds.setdefault(signs.of[row], []).append((k, group, row))
    ragged = (alike for alike in kinds.values() if is_ragged([group.numbers for _, group, _ in alike]))
    joined, totals, left = {k for alike in ragged for k, _, _ in alike}, list[Expr](), list[Expr]()
    for alike in ([member for member in kind if member[0] in joined] for kind in kinds.values()):
        rows, formula = tuple(row for _, _, row in alike), None
        if len(alike) >= FEWEST and not any(row.free for row in rows):
            template = RaggedTemplate([len(group.numbers) for _, group, _ in alike], homes)
            formula = template.of(rows, len(signs.of) // 2)
        if formula is None:
            left += [terms[k][0] * Sum(group.entries()) for k, group, _ in alike]
        else:
            totals.append(Sum(template.over(formula)))
    return (joined, totals, left) if totals else (set(), [], [])


def _unravelled(e: Expr) -> Expr:
    """With the same entries: an elementwise function of `x.ravel()` is that function of x."""
    chain = postorder([e], lambda x: [arg for arg in x.args if arg.axes] if x.op == "apply" else [])
    flat = [x for x in chain if x.op != "apply"]
    if e.ndim != 1 or len(flat) != 1 or flat[0].op != "reshape" or flat[0].size != e.size:
        return e
    while (inner := flat[-1].args[0]).op == "reshape":
        flat.append(inner)
    new = {flat[0]: inner}
    for x in chain[1:]:
        new[x] = Formula("apply", [new.get(arg, arg) for arg in x.args], x.attr, inner.axes)
    return new[e] if inner.axes else e
