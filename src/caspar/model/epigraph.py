"""A problem without the kinks that slack unknowns can stand for exactly.

Where the cost, or the left side of an inequality, rises with a convex kink, anything at least as large may replace it:

    |a|          p + q, with a = p - q and p, q >= 0; but in a constraint t >= ±a, since nothing may hold p + q there
    max(a, b)    t, with a <= t and b <= t; and so for the greatest along an axis, and for min(a, b) = -max(-a, -b)
    ‖a‖          t > 0, with v = a and ‖v‖²/t <= t

The last row is convex, and its barrier and that of t add up to the cone's own, -log(t² - ‖v‖²). v lets a method keep a
point inside each cone, whatever a does meanwhile. A constraint keeps its multiplier.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from caspar.model.constraints import Constraint, Formulation, picked_entries
from caspar.model.expr import Expr, apply
from caspar.model.monotone import Monotone, Place
from caspar.model.norms import has_fixed_size, square_of_norm, squared_entries
from caspar.model.reductions import as_greatest
from caspar.model.shaping import concatenate, expand_dims
from caspar.model.signs import direction
from caspar.model.symbols import Symbol
from caspar.model.traversal import parts_of
from caspar.model.vectorize import in_all_rows, in_rows_of

#: The order of the slacks: the t of the cones that have a v, other cones' t, each v, and those of linear rows.
CONE, HEIGHT, ENTRIES, LINEAR = range(4)


@dataclass(frozen=True, eq=False)
class Slack:
    """An array of them: its kind, its lower bound, and the formula for its value, over all the rows of any `vmap`."""

    kind: int
    lower: float
    value: Expr


class Zeros(NamedTuple):
    """Entries of a symbol that are zero wherever both of their two slacks are."""

    symbol: Symbol
    entries: np.ndarray
    slacks: tuple[np.ndarray, np.ndarray]


class Epigraph:
    """`problem` is the smooth form. Its constraints are the original's, in order, and then those of the slacks.

    Its last symbol is `unknowns`, whose entries have the `values`. Of the first `heights`, which are the cones' t, the
    first `len(widths)` have a v of so many entries, and their rows ‖v‖²/t <= t are the last of all.

    Under a weight of zero nothing holds a slack down to its kink, so the slope by that weight is wrong. With
    `but_unweighted` such a product is as written: the values are the same, and the sparsity is worse.
    """

    def __init__(self, original: Formulation, rewrite: bool = True, but_unweighted: bool = False) -> None:
        self.original = self.problem = original
        self.unknowns: Symbol | None = None
        self.values: Expr | None = None
        self.heights, self.widths, self.zeros = 0, np.zeros(0, int), list[Zeros]()
        #: The ranges of the slacks of linear rows that have a bound.
        self.bounded: list[range] = []
        #: The constraints in which a t stands for a norm.
        self.outer: set[Constraint] = set()
        inequalities = [c for c in original.constraints if not c.equality]
        roots = [original.objective, *(c.gap for c in inequalities)]
        self._search, self._entries = Monotone(original.variables), dict[Expr, Expr]()
        self._search.search(roots if rewrite else [], self._under)
        if not self._search.terms:
            return
        self._in_cost = self._search.terms_of_first_root()
        self.unknowns = self._allocate({place: self._slacks_of(*place) for place in self._search.terms})
        self._rows, self._cone_rows, self._norms = list[Expr](), list[Expr](), set[Expr]()
        objective, *gaps = self._search.rewritten(self._substitute, but_unweighted)
        smooth = {c: Constraint(gap <= 0) for c, gap in zip(inequalities, gaps) if gap is not c.gap}
        added = [Constraint(row) for row in (*self._rows, *self._cone_rows)]
        self.outer = {c for c in smooth.values() if self._norms and not self._norms.isdisjoint(parts_of([c.gap]))}
        constraints = [*(smooth.get(c, c) for c in original.constraints), *added]
        self.problem = Formulation(objective, [*original.variables, self.unknowns], constraints, original.bounds)

    @property
    def kinks(self) -> list[Expr]:
        """Those of the original that slacks stand for."""
        return [e for e, _ in self._search.terms]

    @property
    def has_guesses(self) -> bool:
        """Whether the signs of some weights are only assumed. With any other, the cost or a row is NaN."""
        return self._search.has_guesses

    @property
    def cone_size(self) -> int:
        return self.heights + int(self.widths.sum())

    def _under(self, place: Place) -> Sequence[Place] | None:
        (e, sign), rises = place, self._search.rises_in_size
        if sign != (-1 if e.attr == "minimum" else 1) or not has_fixed_size(e) or not in_all_rows(e).size:
            return None
        if e.attr == "abs":
            return None if rises(e.args[0]) else [(e.args[0], 0)]
        if (square := square_of_norm(e)) is None:
            return self._pieces(e, sign)
        if (entries := squared_entries(square)) is None:
            return [(square, 1)]
        self._entries[e] = entries
        return [(entries, rises(entries))]

    def _pieces(self, e: Expr, sign: int) -> list[Place]:
        """All that sign · e is the greatest of. A place with the sign 0 counts with both signs."""
        found, search = as_greatest(e), self._search
        pieces, seen, pending = [], set(), [(arg, sign) for arg in (found[:1] if found else e.args[::-1])]
        while pending:
            if (place := pending.pop()) in seen:
                continue
            seen.add(place)
            part, side = place
            op = part.attr if part.op == "apply" and search.has_kinks(part) else None
            if op == ("maximum" if side > 0 else "minimum"):
                pending += [(arg, side) for arg in part.args[::-1]]
            elif op == "neg":
                pending.append((part.args[0], -side))
            else:
                both = op == "abs" and side > 0 and not search.rises_in_size(part.args[0])
                pieces.append((part.args[0], 0) if both else place)
        return pieces

    def _slacks_of(self, e: Expr, sign: int) -> list[Slack]:
        if e.attr == "abs" and (e, sign) not in self._in_cost:
            return [Slack(LINEAR, 0, in_all_rows(e))]
        if e.attr == "abs":
            return [Slack(LINEAR, 0, in_all_rows(apply("maximum", side * e.args[0], 0))) for side in (1, -1)]
        if e in self._entries:
            return [Slack(CONE, 0, in_all_rows(e)), Slack(ENTRIES, -math.inf, in_all_rows(self._entries[e]))]
        if square_of_norm(e) is not None:
            return [Slack(HEIGHT, 0, in_all_rows(e))]
        floors = [side * x.attr if side else abs(x.attr) for x, side in self._search.terms[e, sign] if x.op == "number"]
        # Bounds hold at every iterate, so the slack keeps any sign that the search has relied on.
        signs = self._search.signs
        floors += [0] if e in signs and e not in signs.guessed and direction(signs[e]) == sign else []
        return [Slack(LINEAR, max(floors, default=-math.inf), in_all_rows(sign * e))]

    def _allocate(self, slacks: dict[Place, list[Slack]]) -> Symbol:
        """One symbol for all, and `_first` has where each begins in it."""
        ordered = sorted((slack for own in slacks.values() for slack in own), key=lambda slack: slack.kind)
        sizes = [slack.value.size for slack in ordered]
        self._slacks, self._first = slacks, dict(zip(ordered, accumulate(sizes, initial=0)))
        self.values = concatenate([slack.value.ravel() for slack in ordered])
        bounded = (slack for slack in ordered if slack.kind == LINEAR and slack.lower > -math.inf)
        self.bounded = [range(self._first[slack], self._first[slack] + slack.value.size) for slack in bounded]
        self.heights = sum(slack.value.size for slack in ordered if slack.kind <= HEIGHT)
        entries = [slack.value.shape for slack in ordered if slack.kind == ENTRIES]
        self.widths = np.repeat([shape[-1] for shape in entries], [math.prod(s[:-1]) for s in entries]).astype(int)
        return Symbol("slack", self.values.shape, lower=np.repeat([slack.lower for slack in ordered], sizes))

    def _unknowns_of(self, slack: Slack, e: Expr) -> Expr:
        assert self.unknowns is not None
        first = self._first[slack]
        return in_rows_of(e, self.unknowns[first : first + slack.value.size].reshape(slack.value.shape))

    def _substitute(self, place: Place, under: list[Expr]) -> Expr:
        (e, sign), slacks = place, self._slacks[place]
        t, *other = (self._unknowns_of(slack, e) for slack in slacks)
        if e.attr == "abs" and not other:
            self._rows += [in_all_rows(side * under[0] - t) <= 0 for side in (1, -1)]
            self._note_zeros(under[0], slacks[0], slacks[0])
            return t
        if e.attr == "abs":
            self._rows.append(in_all_rows(under[0] - (t - other[0])) == 0)
            self._note_zeros(under[0], *slacks)
            return t + other[0]
        if slacks[0].kind == CONE:
            self._rows.append(in_all_rows(other[0] - under[0]) == 0)
            self._cone_rows.append(in_all_rows((other[0] ** 2 / t[..., None]).sum(axis=-1) - t) <= 0)
            if place in self._in_cost:  # a limit favours no zeros
                self._note_zeros(under[0], slacks[0], slacks[0])
        elif slacks[0].kind == HEIGHT:
            self._rows.append(in_all_rows(under[0] / t - t) <= 0)
        else:
            limit = expand_dims(t, tuple(found[1])) if (found := as_greatest(e)) else t
            for piece, (_, side) in zip(under, self._search.terms[place]):
                for own in () if piece.op == "number" else (side,) if side else (1, -1):
                    self._rows.append(in_all_rows(own * piece - limit) <= 0)
            return t if sign > 0 else -t
        self._norms.add(t)
        return t

    def _note_zeros(self, a: Expr, *slacks: Slack) -> None:
        a = self._search.unscaled(a)
        if not a.free and (picked := picked_entries(a)) and not picked[0].manifold and picked[1].size:
            repeats = picked[1].size // slacks[0].value.size
            first, second = (np.repeat(self._first[s] + np.arange(s.value.size), repeats) for s in slacks)
            self.zeros.append(Zeros(picked[0], picked[1].ravel(), (first, second)))
