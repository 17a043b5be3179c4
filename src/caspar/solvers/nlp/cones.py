"""`norm(a) <= b` in a form that is smooth wherever the method goes, and that has the cone's apex on its boundary.

With new unknowns t > 0 and v it becomes t <= b, v = a and ‖v‖²/t <= t. The last is convex, and its barrier and that of
t add up to the cone's own, -log(t² - ‖v‖²). The multiplier of t <= b is that of the constraint as written. Likewise t
stands for a norm or an absolute value in any sum that is bounded from above.

v lets the method keep a point inside each cone, whatever a does meanwhile: see `cone_path`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from caspar.model.constraints import Constraint, Formulation
from caspar.model.expr import Expr, apply
from caspar.model.monotone import UpperBounded
from caspar.model.norms import has_fixed_size, square_of_norm, squared_entries
from caspar.model.shaping import concatenate
from caspar.model.symbols import Symbol
from caspar.model.vectorize import in_all_rows, in_rows_of


def _cut(symbol: Symbol, likes: Sequence[Expr]) -> Iterator[Expr]:
    """Consecutive parts of a vector, in the shapes of some arrays."""
    end = 0
    for like in likes:
        yield symbol[end : (end := end + like.size)].reshape(like.shape)


class Cones:
    """`problem` is the smooth form. Its constraints are the original's, in order, and then those of the cones.

    Its last symbol is `unknowns`, which holds each t and then each v. The first `len(widths)` of the t have a v, of so
    many entries, and their rows ‖v‖²/t <= t are the last of all. `values` is each norm and then each a.
    """

    def __init__(self, original: Formulation) -> None:
        gaps = [c.gap for c in original.constraints if not c.equality]
        bounded = UpperBounded(gaps, lambda e: has_fixed_size(e) and square_of_norm(e) is not None)
        squares = {e: square for e in bounded.terms if (square := square_of_norm(e)) is not None}
        entries = {
            e: in_all_rows(a) for e in squares if e.attr != "abs" and (a := squared_entries(squares[e])) is not None
        }
        squares = {e: in_all_rows(squares[e]) for e in dict.fromkeys([*entries, *squares])}
        self.problem, self.unknowns, self.values = original, None, None
        self.count = sum(square.size for square in squares.values())
        self.widths = np.repeat([a.shape[-1] for a in entries.values()], [squares[e].size for e in entries]).astype(int)
        #: The constraints in which a t stands for a norm.
        self.outer: set[Constraint] = set()
        if not squares:
            return
        norms = apply("root", concatenate([square.ravel() for square in squares.values()]))
        self.values = concatenate([norms, *(a.ravel() for a in entries.values())])
        lower = np.where(np.arange(self.values.size) < self.count, 0, -np.inf)
        self.unknowns = Symbol("cone", self.values.shape, lower=lower)
        parts = _cut(self.unknowns, [*squares.values(), *entries.values()])
        t, v = {e: next(parts) for e in squares}, {e: next(parts) for e in entries}
        smooth = bounded.replaced({e: in_rows_of(e, t[e]) for e in t})
        outer = {c: Constraint(smooth[c.gap] <= 0) for c in original.constraints if c.gap in smooth and not c.equality}
        inner = [v[e] == a for e, a in entries.items()]
        for e, square in squares.items():
            if e.attr == "abs":  # it needs no curvature
                inner += [in_all_rows(sign * e.args[0]) <= t[e] for sign in (1, -1)]
            elif e not in entries:
                inner.append(square / t[e] <= t[e])
        inner += [(v[e] ** 2 / t[e][..., None]).sum(axis=-1) <= t[e] for e in entries]
        constraints = [*(outer.get(c, c) for c in original.constraints), *map(Constraint, inner)]
        self.outer = set(outer.values())
        variables = [*original.variables, self.unknowns]
        self.problem = Formulation(original.objective, variables, constraints, original.bounds)
