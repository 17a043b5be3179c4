"""A problem as f(x) + Σ g(a(x)): a smooth cost, and simple functions g of groups of rows, found in the formula."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate

import numpy as np

from caspar.errors import ModelError
from caspar.model.axis import Axis
from caspar.model.constraints import Constraint, Formulation
from caspar.model.expr import Expr, Formula, apply, asexpr
from caspar.model.monotone import Monotone
from caspar.model.norms import has_fixed_size, square_of_norm, squared_entries
from caspar.model.places import Place
from caspar.model.proximal import Operator, is_proximal, proximal_terms, refuse_proximal
from caspar.model.shaping import concatenate, spread
from caspar.model.symbols import Offset, named
from caspar.model.traversal import place_of, replace
from caspar.model.vectorize import in_all_rows, in_rows_of


class Prox(IntEnum):
    """What g is, for a group a with the weight w. A cone's first row is its b."""

    GIVEN = -1  # w·value(a), of a `Proximal`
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
    if e.attr == "abs" and is_proximal(e.args[0]):
        return Prox.GIVEN, e.args[0].args[1]
    if (square := square_of_norm(e)) is not None:
        rows = e.args[0][..., None] if e.attr == "abs" else squared_entries(square)
        return None if rows is None else (Prox.NORM, rows)
    if (e.op, e.attr) == ("apply", "maximum"):
        hinged = [a for a, b in (e.args, e.args[::-1]) if (b.op, b.attr) == ("number", 0)]
        return (Prox.HINGE, hinged[0][..., None]) if hinged else None
    return None


def nonsmooth_terms(problem: Formulation) -> Monotone:
    """A `Proximal` term stands among them as the argument of an `abs`, by which the search knows it for a kink."""
    found = Monotone(problem.variables, linear=True)
    given = {e: apply("abs", e) for e in proximal_terms([problem.objective]) if found.moves(e)}
    marks = set(given.values())

    def wanted(place: tuple[Expr, int]) -> tuple[()] | None:
        group = _group_of(place[0]) if place[1] > 0 else None
        return () if group and (place[0] in marks or not proximal_terms([place[0]])) else None

    found.search(replace([problem.objective], given), wanted)
    return found


class Splitting:
    """Groups are the constraints' entries, in order, and then the terms' entries, which have `weights`.

    The `given` terms come last. Their `operators` and `values` are formulas of all their `points` and `steps`.
    """

    def __init__(self, problem: Formulation) -> None:
        found = nonsmooth_terms(problem)
        groups = {e: group for e, _ in found.terms if (group := _group_of(e))}
        kinks = sorted(groups, key=lambda e: groups[e][0] == Prox.GIVEN)
        self.given = [e.args[0] for e in kinks if groups[e][0] == Prox.GIVEN]
        values, parts = _joined("terms", kinks, kinks)
        stand_ins = dict(zip(kinks, parts))
        (linear,) = found.rewritten(lambda place, _: stand_ins[place[0]])
        self.smooth = replace([linear], {values: spread(asexpr(0), values.axes)})[0]
        self.weights = Formula("derivative", [linear], values, values.axes)
        self._written = [*kinks[: len(kinks) - len(self.given)], *self.given]
        self._check_given(problem, found)
        #: The cost as written but for the given terms, and the constraints' gaps.
        self.original = replace(problem.rows, {e: spread(asexpr(0), e.axes) for e in self.given})
        self._trace_given()
        terms: list[tuple[Prox, Expr]]
        terms = [(kind, in_all_rows(rows)) for kind, rows in map(groups.__getitem__, kinks) if kind != Prox.GIVEN]
        terms += [(Prox.GIVEN, _in_rows(e, e.args[1]).reshape((in_all_rows(e).size, -1))) for e in self.given]
        self.groups = [*map(_constraint_group, problem.constraints), *terms]
        counts = [rows.size // max(rows.shape[-1], 1) for _, rows in self.groups]
        self.constraints = sum(counts[: len(problem.constraints)])
        self.kinds = np.repeat([kind for kind, _ in self.groups], counts)
        self.first = np.r_[0, np.repeat([rows.shape[-1] for _, rows in self.groups], counts).cumsum()].astype(int)

    def place_of_term(self, entry: int) -> Place | None:
        """Where the term with this entry of the `weights` was written."""
        ends = np.cumsum([in_all_rows(e).size for e in self._written])
        return place_of(self._written[np.searchsorted(ends, entry, "right")])

    def _check_given(self, problem: Formulation, found: Monotone) -> None:
        others = [self.smooth, *problem.rows[1:], *(e.args[1] for e in self.given)]
        refuse_proximal(
            filter(found.moves, proximal_terms(others)),
            "can only be added to a cost that is minimised, with a weight that is not negative and has no unknown in "
            "it. It cannot stand in a constraint, or inside another function",
        )
        for term in self.given:
            if not set(problem.variables).isdisjoint(named(term.attr)):
                refuse_proximal([term], "has functions that read an unknown. Make that a part of its argument")

    def _trace_given(self) -> None:
        operators = [Operator(*e.attr) for e in self.given]
        self.points, points = _joined("points", self.given, [x.point for x in operators])
        self.steps, steps = _joined("steps", self.given, [x.step for x in operators])
        self.operators, self.values = list[Expr](), list[Expr]()
        for term, operator, point, step in zip(self.given, operators, points, steps):
            prox, value = replace([operator.prox, operator.value], {operator.point: point, operator.step: step})
            self.operators.append(_in_rows(term, prox))
            self.values.append(_in_rows(term, value))


def _in_rows(term: Expr, e: Expr) -> Expr:
    """e, with a leading axis for each `vmap` on which the term depends. The rows of an array are that array again."""
    for row in reversed(term.free):
        whole = e.op == "take" and len(e.args) == 2 and e.args[1] is row and row not in e.args[0].free
        e = e.args[0] if whole else Formula("map", (e,), row, (row.attr, *e.axes))
    return e


def _joined(name: str, terms: Sequence[Expr], like: Sequence[Expr]) -> tuple[Offset, list[Expr]]:
    """One array; and for each term, a part of it that has some shape in each of the term's rows."""
    shapes = [(*(row.attr.length for row in term.free), *e.shape) for term, e in zip(terms, like)]
    starts = list(accumulate(map(math.prod, shapes), initial=0))
    array = Offset(name, (Axis(starts[-1]),))
    parts = (array[start:end].reshape(shape) for start, end, shape in zip(starts, starts[1:], shapes))
    return array, [in_rows_of(term, part) for term, part in zip(terms, parts)]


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
