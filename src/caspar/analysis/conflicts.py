"""Which constraints and bounds cannot hold together.

One compiled problem minimises the violation of any subset of the rows. What is still broken at its minimum conflicts;
dropping rows from that, one at a time, leaves a set from which no row can be spared.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from caspar.analysis.convexity import AFFINE, CONVEX, curvature
from caspar.analysis.linearised import Linearisation, Linearised
from caspar.analysis.not_finite import within
from caspar.analysis.ranges import Ranges
from caspar.analysis.verifier import Verifier
from caspar.compiler.bounds import fixed_mask
from caspar.compiler.lower.values import evaluator, values_of
from caspar.model.constraints import Constraint, Formulation
from caspar.model.elementwise import maximum, where
from caspar.model.expr import Expr, asexpr
from caspar.model.losses import least_squares
from caspar.model.shaping import concatenate
from caspar.model.symbols import Parameter, Symbol, named
from caspar.model.traversal import place_of, replace

#: A row holds if it is within this distance of doing so.
HOLDS = 1e-7
#: The search for a smaller conflict ends after so many solves. One that is not convex is tried from so many starts.
SEARCHED, STARTS = 400, 8
Rows = frozenset[int]


class Conflict(list[Expr]):
    """The conditions, as they were given; a Symbol's own bound appears as a condition on the entry.

    `entries` has the flat positions that take part in each, and `names` their names or formulas. If it is not `proved`,
    it is only known that no point was found.
    """

    def __init__(self, parts: Sequence[tuple[Constraint, list[int]]], proof: str | None) -> None:
        super().__init__(c.condition for c, _ in parts)
        self.entries, self.proved = [entries for _, entries in parts], proof is not None
        self.names = [
            ", ".join(c.name[k] for k in entries) if isinstance(c.name, tuple) else c.name or str(c)
            for c, entries in parts
        ]
        self.verdict = "proved" if self.proved else "local"
        lines = [
            f"  {name}{f', entries {entries}' if c.condition.ndim else ''} ({place_of(c.condition)})"
            for name, (c, entries) in zip(self.names, parts)
        ]
        how = f"proved, {proof}" if proof else f"only local: no point was found from {STARTS} starts"
        self.message = "\n".join([f"These cannot hold together ({how}):", *lines])

    def __contains__(self, item: object) -> bool:
        return item in self.names if isinstance(item, str) else any(item is condition for condition in self)

    def __repr__(self) -> str:
        return self.message


class ConflictSearch:
    def __init__(self, problem: Formulation, constraints: Sequence[Constraint], values: Mapping[Any, Any]) -> None:
        """`constraints` are as they were given, the bounds among them."""
        self._problem, self._values, self._given = problem, values, len(constraints)
        self._constraints = [*constraints, *_own_bounds(problem.variables)]
        self._x0: dict[Any, Any] = {}
        self._known: dict[Rows, list[int]] = {}

    def run(self, solver_for: Callable[[Expr, list[Symbol]], Any]) -> list[Conflict]:
        """`solver_for` compiles a cost of some variables."""
        if not self._constraints:
            return []
        self._prepare(solver_for)
        found, rows, restarts = [], frozenset(range(len(self._scales))), 0
        while conflict := self._smallest(rows):
            proof = self._proof(conflict)
            if proof is None and restarts < STARTS and (x0 := self._meeting(conflict)):
                self._x0, self._known, restarts = x0, {}, restarts + 1  # it can hold after all: go on from there
                continue
            found.append(Conflict(self._parts(conflict), proof))
            rows -= conflict
        return found

    def _prepare(self, solver_for: Callable[[Expr, list[Symbol]], Any]) -> None:
        values, variables = self._values, self._problem.variables
        self._free = {
            x: Symbol(x.name, x.shape, value=values[x], fixed=fixed_mask(x, values), manifold=x.manifold)
            for x in variables
        }
        gaps = [c.gap for c in self._constraints]
        at_start = values_of(gaps, values)
        self._starts = [*accumulate(map(np.size, at_start), initial=0)]
        slopes = Linearised(Linearisation(self._problem), values).jacobian(gaps)
        with np.errstate(all="ignore"):
            size = np.sqrt((slopes * slopes).sum(axis=1))
            size = np.where(np.isfinite(size) & (size > 0), size, 1)
            self._scales = 1 / np.maximum(size, np.fmin(abs(np.concatenate([*map(np.ravel, at_start)])) / 1e6, 1))
        self._gaps = replace(gaps, dict(self._free.items()))
        weights = self._weights = Parameter("weights", len(self._scales))
        excess = concatenate(
            [(g if c.equality else maximum(g, 0)).ravel() for c, g in zip(self._constraints, self._gaps)]
        )
        excess = where(weights > 0, weights * excess, 0)
        self._solver, self._excess = solver_for(least_squares(excess), list(self._free.values())), evaluator([excess])
        self._params = {x: value for x, value in values.items() if x in set(named(gaps)) and x not in self._free}

    def _least(self, rows: Rows, x0: dict[Any, Any]) -> tuple[Any, list[int]]:
        """Where the violation of some rows is least, and those that are broken there, the worst last."""
        weights = np.zeros(len(self._scales))
        weights[list(rows)] = self._scales[list(rows)]
        result = self._solver.solve(x0, params=self._params | {self._weights: weights}, max_iter=300)
        excess = np.nan_to_num(abs(self._excess(result._values)[0]), nan=1e300)
        worst = np.argsort(excess)
        return result, worst[excess[worst] > 1e-6 * excess.max()].tolist() if excess.max() > HOLDS else []

    def _broken(self, rows: Rows) -> list[int]:
        if rows not in self._known:
            self._known[rows] = self._least(rows, self._x0)[1]
        return self._known[rows]

    def _meeting(self, rows: Rows) -> dict[Any, Any] | None:
        """A point at which the rows hold, from starts ever further off."""
        rng, plain = np.random.default_rng(0), [x for x in self._free.values() if not x.manifold]
        for k in range(STARTS):
            spread = {x: 2.0 ** (k - 1) * (1 + abs(x.value)) * ~fixed_mask(x, {}) for x in plain}
            result, broken = self._least(rows, {x: rng.normal(x.value, size) for x, size in spread.items()})
            if not broken:
                return {x: result[x] for x in self._free.values()}
        return None

    def _irreducible(self, rows: Rows) -> Rows:
        if not (broken := self._broken(rows)):
            return frozenset()
        kept = frozenset(broken) if self._broken(frozenset(broken)) else rows
        for row in [*(kept - set(broken)), *broken]:
            if row in kept and (rest := self._broken(kept - {row})):
                kept = frozenset(rest) if self._broken(frozenset(rest)) else kept - {row}
        return kept

    def _smallest(self, rows: Rows) -> Rows:
        """Another conflict must lack some row of each one that is known, so leaving rows out in turn finds them all."""
        best, pending, budget = self._irreducible(rows), deque([rows]), len(self._known) + SEARCHED
        while pending and len(best) > 1 and len(self._known) < budget:
            if conflict := self._irreducible(some := pending.popleft()):
                best = min(best, conflict, key=len)
                pending += [some - {row} for row in sorted(conflict) if some - {row} not in self._known]
        return best

    def _located(self, rows: Rows) -> dict[int, list[int]]:
        """For each constraint's number, its entries among the rows."""
        found: dict[int, list[int]] = {}
        for row in sorted(rows):
            k = int(np.searchsorted(self._starts, row, "right")) - 1
            found.setdefault(k, []).append(row - self._starts[k])
        return found

    def _parts(self, rows: Rows) -> list[tuple[Constraint, list[int]]]:
        parts = []
        for k, entries in self._located(rows).items():
            c = self._constraints[k]
            own = k >= self._given and c.condition.ndim
            parts += [(_one_entry(c, entry), [0]) for entry in entries] if own else [(c, entries)]
        return parts

    def _proof(self, rows: Rows) -> str | None:
        located, unknown = self._located(rows), set(self._free.values())
        used: list[Any]
        given: dict[Expr, Expr] = {x: asexpr(value) for x, value in self._params.items() if None not in x.shape}
        gaps = replace([self._gaps[k].ravel()[np.array(entries)] for k, entries in located.items()], given)
        equal, used = [self._constraints[k].equality for k in located], [x for x in named(gaps) if x in unknown]
        if any(x.manifold for x in used) or len(given) < len(self._params):
            return None
        needs, ranges = [AFFINE if own else CONVEX for own in equal], Ranges(unknown, values=True)
        convex = all(curvature(gap, unknown, ranges) & need == need for gap, need in zip(gaps, needs))
        if convex and self._least(rows, self._x0)[0].success:
            return "as they are convex"
        fails = sum((~(abs(gap) <= 0 if own else gap <= 0)).sum() for gap, own in zip(gaps, equal)) > 0
        box = {x: [np.where(x.fixed, x.value, end) for end in (-np.inf, np.inf)] for x in used}
        return "by intervals" if Verifier(fails, box, max_boxes=20_000).prove(fails) else None


def _own_bounds(variables: Sequence[Symbol]) -> Iterator[Constraint]:
    for x in variables:
        for condition in [x >= x.lower if x.lower is not None else None, x <= x.upper if x.upper is not None else None]:
            if condition is not None:
                condition.written = x.written
                yield Constraint(condition)


def _one_entry(bound: Constraint, entry: int) -> Constraint:
    index = tuple(map(int, np.unravel_index(entry, bound.condition.shape)))

    def picked(e: Expr) -> Expr:
        own = e[within(e, index)] if e.ndim else e
        return own if named([own]) else asexpr(values_of([own], {})[0])

    lesser, greater = map(picked, bound.condition.args)
    condition = greater >= lesser if bound.sign < 0 else lesser <= greater
    condition.written = bound.condition.written
    return Constraint(condition)
