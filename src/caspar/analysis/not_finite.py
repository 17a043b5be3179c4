"""The first operation that makes a value, or a slope, NaN or infinite: one bad entry is followed down the formula."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from caspar.compiler.bounds import fixed_mask
from caspar.compiler.lower.values import values_of
from caspar.ir.scalar.node import building
from caspar.model.constraints import Formulation
from caspar.model.expr import Array, Constant, Expr, Formula, asexpr
from caspar.model.printing import brief
from caspar.model.symbols import Offset
from caspar.model.traversal import place_of, replace

Index = tuple[int, ...]
_CAUSES = {
    "root": ". From its guess no root was found, or the Jacobian is singular",
    "odeint": ". The solution blows up, f is NaN, the times are out of order, or it needs stiff=True or more max_steps",
}


def summands(e: Expr) -> Iterator[Expr]:
    """The terms of a sum, in the order written and without their signs."""
    pending, opened = [e], set()
    while pending:
        part = pending.pop()
        if part.op == "apply" and part.attr in ("add", "sub", "neg") and not part.spelling and part not in opened:
            opened.add(part)
            pending += part.args[::-1]
        else:
            yield part


@building()
def blame(problem: Formulation, values: Mapping[Any, Any]) -> str | None:
    """None if all values and first derivatives are finite at this point."""
    rows = [(problem.objective, None), *((c.gap, c) for c in problem.constraints)]
    for slopes in (False, True):
        trail = _Trail(problem, values, slopes)
        for (e, constraint), found in zip(rows, trail.values([e for e, _ in rows])):
            if (index := _first_bad(found)) is not None:
                return trail.report(e, index, constraint)
    return None


def _first_bad(values: Any) -> Index | None:
    bad = ~np.isfinite(values)
    return tuple(map(int, np.unravel_index(bad.argmax(), bad.shape))) if bad.any() else None


class _Trail:
    """With `slopes`, it follows the derivative along a direction that moves every unknown."""

    def __init__(self, problem: Formulation, values: Mapping[Any, Any], slopes: bool) -> None:
        self._values, self._slopes, self._step = values, slopes, Offset("step", ())
        self._moved: dict[Expr, Expr] = {}
        for k, x in enumerate(problem.variables if slopes else []):
            free = 1 if x.manifold else ~fixed_mask(x, values)
            self._moved[x] = x + self._step * (free * np.random.default_rng(k).uniform(1, 2, x.shape))
        #: The row of each `vmap` that the trail has entered, and the first row of any kind.
        self._rows: dict[Expr, Expr] = {}
        self._row: int | None = None

    def values(self, expressions: list[Expr], plain: bool = False) -> list[Any]:
        expressions = replace(expressions, self._rows | ({} if plain else self._moved))
        if self._slopes and not plain:
            expressions = [Formula("derivative", [e], self._step, e.axes) for e in expressions]
        return values_of(expressions, self._values)

    def _at(self, e: Expr, index: Index, plain: bool = False) -> float:
        own = within(e, index)
        return float(self.values([e], plain)[0][own] if None in e.shape else self.values([e[own]], plain)[0])

    def report(self, root: Expr, index: Index, constraint: Any) -> str:
        terms, term, call, e = set(summands(root)), None, None, root
        self._row = index[0] if constraint and index else None
        while True:
            term = e if term is None and e in terms else term
            if call is None and e.spelling and e.spelling[0] not in ("[]", "matmul"):
                call = e
            if (step := self._descend(e, index, terms if term is None else set())) is None:
                break
            if call is not None and call.spelling and any(step[0] is arg for arg in call.spelling[1]):
                call = None  # the fault came in with an argument
            e, index = step
        where = f"the constraint {constraint}" if constraint else f"the term {brief(root if term is None else term)}"
        where = f"{'' if self._row is None else f'row {self._row} of '}{where}"
        if isinstance(e, Array):
            name = e.name if isinstance(e, Constant) else repr(e.name)
            row = f" in row {index[0]}" if index else ""
            return f"{name} has {self._at(e, index, plain=True)}{row}, used in {where}"
        shown = call if call is not None else e
        given = [
            f"{brief(x, 40)} = {self._at(x, index, plain=True):.6g}"
            for x in e.args
            if e.op == "apply" and x.op != "number"
        ]
        return (
            f"{'the slope of ' if self._slopes else ''}{brief(shown)} at {place_of(shown)} is {self._at(e, index)}"
            f"{' for ' + ' and '.join(given) if given and shown is e else ''}, in {where}"
            f"{_CAUSES.get(e.attr.kind, '') if e.op == 'implicit' else ''}"
        )

    def _descend(self, e: Expr, index: Index, stops: set[Expr]) -> tuple[Expr, Index] | None:
        """The entry of an argument from which this one has its fault, if there is one."""
        if e.op == "apply":
            return self._through_formula(e, index, stops)
        if e.op == "map":
            self._rows[e.attr] = asexpr(index[0])
            self._row = index[0] if self._row is None else self._row
            return e.args[0], index[1:]
        if e.op in ("view", "reshape", "take", "concatenate", "buffer"):
            return self._source(e, index)
        for arg in e.args:
            (found,) = self.values([arg])
            if e.op == "reduce":  # only the entries that this one adds up
                kept = iter(index)
                own = tuple(slice(None) if k in e.attr[0] else next(kept) for k in range(arg.ndim))
                found, whole = np.zeros(found.shape), found
                found[own] = whole[own]
            if (inner := _first_bad(found)) is not None:
                self._row = inner[0] if self._row is None and inner and len(found) > 1 else self._row
                return arg, inner
        return None

    def _through_formula(self, e: Expr, index: Index, stops: set[Expr]) -> tuple[Expr, Index] | None:
        """A loop can write a path of any length. A fault stays once it has come, so bisection finds where."""
        path = [e]
        while path[-1].op == "apply" and path[-1].attr != "select" and not (path[-1].spelling or path[-1] in stops):
            path.append(max(path[-1].args, key=lambda arg: arg.depth))
        if last := bisect_left(path, True, 1, key=lambda x: bool(np.isfinite(self._at(x, index)))) - 1:
            return path[last], within(path[last], index)
        args = [e.args[1 if self._at(e.args[0], index, plain=True) else 2]] if e.attr == "select" else e.args
        return next(((arg, within(arg, index)) for arg in args if not np.isfinite(self._at(arg, index))), None)

    def _source(self, e: Expr, index: Index) -> tuple[Expr, Index]:
        """Rearranging the numbers of the entries shows which one this is."""
        sources, start = e.args if e.op == "concatenate" else e.args[:1], 0
        shapes = [x.shape if None not in x.shape else self.values([x], plain=True)[0].shape for x in sources]
        numbered = [
            Constant(np.arange(start, start := start + np.prod(s, dtype=int), dtype=float).reshape(s)) for s in shapes
        ]
        rearranged = Formula(e.op, [*numbered, *e.args[len(sources) :]], e.attr, e.axes)
        number = int(self.values([rearranged], plain=True)[0][index])
        for source, own in zip(sources, numbered):
            if number < own.size:
                return source, tuple(map(int, np.unravel_index(number, own.shape)))
            number -= own.size
        raise AssertionError("every entry comes from an argument")


def within(e: Expr, index: Index) -> Index:
    """The entry of e that broadcasts to an index."""
    return tuple(0 if n == 1 else i for n, i in zip(e.shape, index[len(index) - e.ndim :]))
