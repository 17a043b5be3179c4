"""Which terms pull hardest on the unknowns."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from caspar.analysis.culprit import summands
from caspar.analysis.linearised import Linearised, name_of
from caspar.analysis.tables import markdown
from caspar.compiler.lower.values import values_of
from caspar.model.constraints import Formulation
from caspar.model.expr import Expr, place_of, walk
from caspar.model.printing import brief
from caspar.model.rolling.signatures import Signatures


class Pull(NamedTuple):
    term: str
    location: str | None
    value: float
    gradient_norm: float
    #: The entry with the steepest slope.
    steepest: str


class Pulls(list[Pull]):
    """The terms of the objective, the greatest gradient first. It prints as a table."""

    def __str__(self) -> str:
        rows = [(x.term, f"{x.gradient_norm:.3g}", f"{x.value:.3g}", x.steepest, x.location or "") for x in self]
        return markdown(("Term", "Gradient norm", "Value", "Steepest in", "Written at"), rows)

    __repr__ = _repr_markdown_ = __str__


def pulls(problem: Formulation, objective: Expr, values: Mapping[Any, Any]) -> Pulls:
    """What a loop wrote again and again counts as one term."""
    groups, signatures = dict[Any, list[Expr]](), Signatures(walk([objective]), {})
    for term in summands(objective):
        if term.op != "number":
            groups.setdefault((place_of(term), signatures.of[term]), []).append(term)
    local, found = Linearised(problem, values), Pulls()
    few = [
        group if len(group) > 8 else [term] for group in groups.values() for term in group[: 1 if len(group) > 8 else 8]
    ]
    totals = [reduce(operator.add, group) for group in few]
    for group, value, slopes in zip(few, values_of(totals, values), local.slopes(totals)) if few else ():
        gradient, place = np.where(local.fixed(), 0, slopes.toarray().ravel()), place_of(group[0])
        text = brief(group[0]) + f", and {len(group) - 1:,} like it" * (len(group) > 1)
        steepest = name_of(int(abs(gradient).argmax()), local.columns) if gradient.any() else ""
        found.append(Pull(text, place and str(place), float(value), float(np.linalg.norm(gradient)), steepest))
    found.sort(key=lambda pull: -np.nan_to_num(pull.gradient_norm, nan=np.inf))
    return found
