"""A problem as f(x) + Σ g(a(x)): a smooth cost, and simple functions g of groups of rows, found in the formula."""

from __future__ import annotations

from enum import IntEnum
from itertools import accumulate

import numpy as np

from caspar.errors import ModelError
from caspar.model.axis import Axis
from caspar.model.constraints import Constraint, Formulation
from caspar.model.expr import Expr, Formula, asexpr, replace
from caspar.model.monotone import Monotone
from caspar.model.norms import has_fixed_size, square_of_norm, squared_entries
from caspar.model.shaping import concatenate, spread
from caspar.model.symbols import Offset
from caspar.model.vectorize import in_all_rows, in_rows_of


class Prox(IntEnum):
    """What g is, for a group a with the weight w. A cone's first row is its b."""

    NORM = 0  # w·‖a‖, and so w·|a|
    HINGE = 1  # w·max(a, 0)
    ZERO = 2  # a = 0
    BELOW = 3  # a <= 0
    CONE = 4  # ‖a‖ <= b
    L1_CONE = 5  # Σ|a| <= b


def _group_of(e: Expr) -> tuple[Prox, Expr] | None:
    """For each entry of a nonsmooth term, its rows, along a new last axis."""
    if not has_fixed_size(e):
        return None
    if (square := square_of_norm(e)) is not None:
        rows = e.args[0][..., None] if e.attr == "abs" else squared_entries(square)
        return None if rows is None else (Prox.NORM, rows)
    if (e.op, e.attr) == ("apply", "maximum"):
        hinged = [a for a, b in (e.args, e.args[::-1]) if (b.op, b.attr) == ("number", 0)]
        return (Prox.HINGE, hinged[0][..., None]) if hinged else None
    return None


def nonsmooth_terms(problem: Formulation) -> Monotone:
    found = Monotone(problem.variables, linear=True)
    found.search([problem.objective], lambda place: () if place[1] > 0 and _group_of(place[0]) else None)
    return found


class Splitting:
    """Groups are the constraints' entries, in order, and then the terms' entries, which have `weights`."""

    def __init__(self, problem: Formulation) -> None:
        found = nonsmooth_terms(problem)
        kinks = [e for e, _ in found.terms]
        sizes = [in_all_rows(e).size for e in kinks]
        values, starts = Offset("terms", (Axis(sum(sizes)),)), accumulate(sizes, initial=0)
        stand_ins = {
            e: in_rows_of(e, values[start : start + size].reshape(in_all_rows(e).shape))
            for e, start, size in zip(kinks, starts, sizes)
        }
        (linear,) = found.rewritten(lambda place, _: stand_ins[place[0]])
        self.smooth = replace([linear], {values: spread(asexpr(0), values.axes)})[0]
        self.weights = Formula("derivative", [linear], values, values.axes)
        terms = [(group[0], in_all_rows(group[1])) for e in kinks if (group := _group_of(e))]
        self.groups = [*map(_constraint_group, problem.constraints), *terms]
        counts = [rows.size // max(rows.shape[-1], 1) for _, rows in self.groups]
        self.constraints = sum(counts[: len(problem.constraints)])
        self.kinds = np.repeat([kind for kind, _ in self.groups], counts)
        self.first = np.r_[0, np.repeat([rows.shape[-1] for _, rows in self.groups], counts).cumsum()].astype(int)


def _constraint_group(constraint: Constraint) -> tuple[Prox, Expr]:
    lesser, greater = constraint.condition.args
    if None in constraint.gap.shape:
        raise ModelError('method="admm" needs constraints whose row counts are known when compiling')
    if not constraint.equality and lesser.shape == constraint.gap.shape:
        group = _group_of(lesser)
        inner = lesser.args[0] if lesser.op == "reduce" and lesser.attr[1] == "add" else lesser
        limit = spread(greater, lesser.axes)[..., None]
        if group and group[0] == Prox.NORM:
            return Prox.CONE, concatenate([limit, group[1]], -1)
        if inner is not lesser and (inner.op, inner.attr) == ("apply", "abs"):
            order = [*(k for k in range(inner.ndim) if k not in lesser.attr[0]), *lesser.attr[0]]
            return Prox.L1_CONE, concatenate([limit, inner.args[0].transpose(order).reshape((*lesser.shape, -1))], -1)
    return Prox.ZERO if constraint.equality else Prox.BELOW, constraint.gap[..., None]
