"""Each term's part in the objective's gradient."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from caspar.analysis.linearised import Linearisation, Linearised
from caspar.analysis.not_finite import summands
from caspar.analysis.tables import markdown
from caspar.compiler.lower.values import values_of
from caspar.model.constraints import Formulation
from caspar.model.expr import Expr
from caspar.model.printing import brief
from caspar.model.rolling.signatures import Signatures
from caspar.model.steps import name_of
from caspar.model.traversal import place_of, walk


class TermGradient(NamedTuple):
    term: str
    location: str | None
    value: float
    gradient_norm: float
    #: The entry with the largest derivative.
    steepest: str


class TermGradients(list[TermGradient]):
    """The terms of the objective, the greatest gradient first. It prints as a table."""

    def __str__(self) -> str:
        rows = [(x.term, f"{x.gradient_norm:.3g}", f"{x.value:.3g}", x.steepest, x.location or "") for x in self]
        return markdown(("Term", "Gradient norm", "Value", "Steepest in", "Written at"), rows)

    __repr__ = _repr_markdown_ = __str__


def term_gradients(problem: Formulation, objective: Expr, values: Mapping[Any, Any]) -> TermGradients:
    """What a loop wrote again and again counts as one term."""
    groups, signatures = dict[Any, list[Expr]](), Signatures(walk([objective]), {})
    for term in summands(objective):
        if term.op != "number":
            groups.setdefault((place_of(term), signatures.of[term]), []).append(term)
    local, found = Linearised(Linearisation(problem), values), TermGradients()
    few = [part for group in groups.values() for part in ([group] if len(group) > 8 else [[x] for x in group])]
    totals = [reduce(operator.add, group) for group in few]
    for group, value, partials in zip(few, values_of(totals, values), local.jacobian(totals)) if few else ():
        gradient, place = np.where(local.fixed(), 0, partials.toarray().ravel()), place_of(group[0])
        text = brief(group[0]) + f", and {len(group) - 1:,} like it" * (len(group) > 1)
        steepest = name_of(int(abs(gradient).argmax()), local.columns) if gradient.any() else ""
        found.append(TermGradient(text, place and str(place), float(value), float(np.linalg.norm(gradient)), steepest))
    found.sort(key=lambda row: -np.nan_to_num(row.gradient_norm, nan=np.inf))
    return found
