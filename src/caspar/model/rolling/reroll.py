"""Find the loops: like terms of a sum, like parts of a concatenation, and like members of a list of results."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from caspar.errors import warn
from caspar.ir.scalar.walk import postorder
from caspar.model.axis import as_rows, flattened
from caspar.model.expr import Expr, Formula, apply, asexpr
from caspar.model.reductions import UNROLLED, Sum, reduce
from caspar.model.rolling.bundles import FEWEST, Homes, bundled
from caspar.model.rolling.chains import rolled_chain
from caspar.model.rolling.ragged import ragged_sums
from caspar.model.rolling.rows import is_ragged
from caspar.model.rolling.signatures import Signatures, is_sum
from caspar.model.rolling.template import Places, Template
from caspar.model.rolling.unstacking import unstacked
from caspar.model.symbols import Named
from caspar.model.traversal import walk

#: A loop is a kernel of its own, which is as much code as about this many operations.
WORTH_A_LOOP = 128
#: The fewest terms of unlike sums that are worth sorting into their sums at set-up.
WORTH_A_SCATTER = 512
#: The most items of one signature that one trip of a loop is taken to have made.
PERIOD = 16
#: The rewrites for log Σ exp and for √Σ x² see this many terms.
STABILISED = 64
#: A factor that is at most this deep is moved inside its sum.
PLAIN_FACTOR = 3
MANY_NODES = 1_000_000


class Rolled(NamedTuple):
    """The items at some positions of a list, as one formula."""

    positions: list[int]
    template: Template
    formula: Expr


class Placed(NamedTuple):
    """Some of a list's entries: all in a run from `start`, or each row from its own start."""

    entries: Expr
    start: int | Places
    #: Whether these are only terms, to which other rows add.
    partial: bool = False


class ScaledSum(NamedTuple):
    """The sum of an array's entries, multiplied or divided by some scalars."""

    array: Expr
    scalings: list[tuple[str, Expr]]

    def factor(self, sign: int = 1) -> Expr:
        factor = asexpr(sign)
        for op, scalar in self.scalings:
            factor = apply(op, factor, scalar.reshape(()) if scalar.axes else scalar)
        return factor


class Rolling:
    """Re-rolls `roots`. The `unknowns` are bundled as `homes` says, and other arrays as they come."""

    def __init__(self, roots: Sequence[Expr], unknowns: Container[Expr], homes: Homes) -> None:
        order = walk(roots)
        if len(order) > MANY_NODES:
            warn(f"This model has over {MANY_NODES:,} nodes, so it is slow to build. Write its loops with caspar.vmap")
        others = [x for x in order if isinstance(x, Named) and x not in unknowns]
        homes = homes | bundled(sorted(others, key=lambda x: x.serial))
        self.roots = list(roots)
        while (shorter := rolled_chain(self.roots, order, homes)) is not None:
            self.roots = shorter
            order = walk(shorter)
        self._signs = Signatures(order, homes)
        self._has_ragged_stack = any(x.op == "concatenate" and is_ragged(x.args) for x in order)
        self._templates: dict[Hashable, Template] = {}
        self._settled: set[Expr] = set()
        self._stabilised: set[Expr] = set()
        #: Concatenations that were rolled, and the arrays made from them: their axes still list the parts one by one.
        self._stacks: set[Expr] = set()

    def listed(self) -> list[Placed] | None:
        """The entries of all roots, one after another, if some of them form a loop."""
        items = self.roots
        if any(None in e.shape for e in items):
            return None
        groups, rest = self._grouped(items)
        parts = {k: own for k in rest if (own := unstacked(items[k])) and self._grouped(own)[0]}
        if parts:
            items = [part for k, e in enumerate(items) for part in parts.get(k, [e])]
            groups, rest = self._grouped(items)
        starts = list(accumulate((e.size for e in items), initial=0))
        scattered, sums = self._scattered(items, starts, groups, rest)
        groups, rest = [g for g in groups if g.positions[0] not in sums], [k for k in rest if k not in sums]
        return [*_placed(items, starts, groups, rest), *scattered] if groups or scattered else None

    def _scattered(
        self, items: Sequence[Expr], starts: list[int], groups: list[Rolled], rest: list[int]
    ) -> tuple[list[Placed], set[int]]:
        """Sums that differ in length but have like terms, as the balances of a network do: their terms, and which."""

        def opened(k: int) -> list[tuple[Expr, int]]:
            return _terms(items[k], lambda x: self._signs.uses[x] <= 1)

        sums = {k: opened(k) for k in rest if is_sum(items[k]) and not items[k].axes}
        if len(sums) < FEWEST:
            return [], set()
        kinds = {self._signs.of[x] for terms in sums.values() for x, _ in terms}
        for positions, _, formula in groups:
            if not formula.axes and all(self._signs.of[x] in kinds for x, _ in opened(positions[0])):
                sums |= {k: opened(k) for k in positions}
        terms = [x if sign > 0 else -x for k in sorted(sums) for x, sign in sums[k]]
        groups, rest = self._grouped(terms) if len(terms) >= WORTH_A_SCATTER else ([], [])
        if not groups or 4 * len(rest) > len(terms):
            return [], set()
        places = [starts[k] for k in sorted(sums) for _ in sums[k]]
        return [part._replace(partial=True) for part in _placed(terms, places, groups, rest)], set(sums)

    def inside(self, roots: Sequence[Expr]) -> list[Expr]:
        """The same values, with the loops inside them rolled. Outer loops go first."""
        self._signs.add(roots)
        rolled: dict[Expr, Expr] = {}

        def arguments(e: Expr) -> Sequence[Expr]:
            rolled[e] = new = self._rolled(e) if e.args and e not in self._settled else e
            if new is not e:
                self._signs.add([new])
            return new.args

        for e in postorder(roots, arguments):
            new = rolled[e]
            if any(rolled[arg] is not arg for arg in new.args):
                rolled[e] = new = Formula(new.op, [rolled[arg] for arg in new.args], new.attr, new.axes)
            if e.axes and (e in self._stacks or not self._stacks.isdisjoint(e.args)):
                self._stacks.add(e)
                rolled[e] = Formula(new.op, new.args, new.attr, tuple(map(as_rows, new.axes)))
        return [rolled[root] for root in roots]

    def _rolled(self, e: Expr) -> Expr:
        if is_sum(e):
            # In a row, a sum of a moderate length is better written out than made a stage.
            fewest = UNROLLED if e.free else STABILISED + 1 if e in self._stabilised else FEWEST
            if self._signs.addends(e) >= FEWEST:
                self._settled.update(postorder([e], lambda x: [y for y in x.args if is_sum(y) and self._opens(y)]))
                return self._summed(e, _terms(e, self._opens), fewest)
        elif e.op == "apply" and e.attr in ("log", "sqrt"):
            self._stabilised.add(e.args[0])
        elif e.op == "reduce" and e.attr[1] == "add" and not e.free and e.attr[0][0] == 0:
            whole = not e.axes or e.args[0].op != "reshape"
            parts = unstacked(e.args[0]) if whole else []
            axes = e.attr[0] if e.axes else None
            return self._summed(e, [(reduce(part, axes, "add"), 1) for part in parts] or [(e, 1)], FEWEST)
        elif e.op == "concatenate" and len(e.args) >= FEWEST and not e.free and None not in e.shape:
            return self._joined(e)
        return e

    def _opens(self, e: Expr) -> bool:
        """Whether a sum is only a part of a longer one. A short sum that has many copies is one trip of the loop."""
        signs = self._signs
        return signs.uses[e] <= 1 and signs.copies(e) < max(FEWEST, signs.addends(e))

    def _joined(self, e: Expr) -> Expr:
        """A concatenation, if it is made of a few runs of like parts."""
        groups, rest = self._grouped(e.args)
        if len(groups) + len(rest) >= FEWEST or any(
            g.positions[-1] - g.positions[0] >= len(g.positions) for g in groups
        ):
            return e
        k, parts = e.attr, {position: e.args[position] for position in rest}
        for positions, template, formula in groups:
            rows = template.over(formula).transpose([*range(1, k + 1), 0, *range(k + 1, e.ndim + 1)])
            axes = (*formula.axes[:k], flattened(rows.axes[k : k + 2]), *formula.axes[k + 1 :])
            parts[positions[0]] = Formula("reshape", [rows], None, axes)
        self._stacks.add(e)
        return Formula(e.op, [parts[position] for position in sorted(parts)], k, e.axes)

    def _summed(self, e: Expr, terms: list[tuple[Expr, int]], fewest: int) -> Expr:
        """e, which is the sum of the terms."""
        terms, sums = self._ragged(e, terms)
        groups, rest = self._grouped([x for x, _ in terms], [sign for _, sign in terms], fewest)
        if not groups and not sums:
            return e
        rows: dict[Template, list[tuple[Expr, int]]] = {}
        for positions, template, formula in groups:
            sign = terms[positions[0]][1]
            if (inner := _as_sum(formula, long=True)) is not None:
                sums.append((Sum(template.over(inner.factor() * inner.array)), sign))
            else:
                rows.setdefault(template, []).append((formula, sign))
        for template, formulas in rows.items():
            sums.append((Sum(template.over(self._total(formulas)), 0), 1))
        self._settled.update(x for x, _ in sums)
        total = self._total([*(terms[k] for k in rest), *sums])
        return Formula(total.op, total.args, total.attr, e.axes)

    def _ragged(self, e: Expr, terms: list[tuple[Expr, int]]) -> tuple[list[tuple[Expr, int]], list[tuple[Expr, int]]]:
        """The terms that are left once sums over rows of differing number are joined, and the joined sums."""
        opened = {} if e.axes or e.free else {k: own for k, (x, _) in enumerate(terms) if (own := _as_sum(x))}
        if not (self._has_ragged_stack or is_ragged([own.array for own in opened.values()])):
            return terms, []
        scaled = {k: (own.factor(terms[k][1]), own.array) for k, own in opened.items()}
        joined, totals, left = ragged_sums(scaled, self._signs.homes)
        others = [term for k, term in enumerate(terms) if k not in joined]
        self._settled.update(left)
        return [*others, *((x, 1) for x in left)], [(x, 1) for x in totals]

    def _total(self, terms: list[tuple[Expr, int]]) -> Expr:
        total = asexpr(0)
        for x, sign in terms:
            total = total + x if sign > 0 else total - x
            self._settled.add(total)
        return total

    def _grouped(
        self, items: Sequence[Expr], labels: Sequence[int] | None = None, fewest: int = FEWEST
    ) -> tuple[list[Rolled], list[int]]:
        """Groups of items with one signature and one label, and the positions of the other items."""
        self._signs.add(items)
        kinds: dict[Hashable, list[int]] = {}
        for k, e in enumerate(items):
            kinds.setdefault((self._signs.of[e], labels and labels[k], frozenset(e.free)), []).append(k)
        groups = []
        for alike in kinds.values():
            if len(alike) >= fewest and None not in items[alike[0]].shape:
                groups += [group for places in _by_trip(alike) if (group := self._group(items, places))]
        grouped = {k for group in groups for k in group.positions}
        return groups, [k for k in range(len(items)) if k not in grouped]

    def _group(self, items: Sequence[Expr], positions: list[int]) -> Rolled | None:
        key = (len(positions), frozenset(items[positions[0]].free))
        if key not in self._templates:
            self._templates[key] = Template(len(positions), self._signs.homes)
        template = self._templates[key]
        # Items that share their work with their neighbours can make a formula as large as all of them.
        formula = template.of(tuple(items[k] for k in positions), len(self._signs.of) // 2)
        if formula is None:
            return None
        operations = postorder([formula], lambda x: [arg for arg in x.args if arg.free])
        work = len(positions) * sum(x.op != "shift" and x.op != "row" for x in operations) * max(formula.size, 1)
        return Rolled(positions, template, formula) if work >= WORTH_A_LOOP else None


def _placed(items: Sequence[Expr], starts: list[int], groups: list[Rolled], rest: list[int]) -> list[Placed]:
    loops = [Placed(g.template.over(g.formula), Places.of([starts[k] for k in g.positions])) for g in groups]
    return [*loops, *(Placed(items[k], starts[k]) for k in rest)]


def _terms(e: Expr, opens: Callable[[Expr], bool]) -> list[tuple[Expr, int]]:
    """The terms of a sum, with their signs."""
    terms, pending = [], [(e, 1)]
    while pending:
        x, sign = pending.pop()
        if is_sum(x) and (x is e or opens(x)):
            pending += [(x.args[1], sign if x.attr == "add" else -sign), (x.args[0], sign)]
        else:
            terms.append((x, sign))
    return terms


def _by_trip(positions: list[int]) -> Iterator[list[int]]:
    """If each trip of a loop made several of these items, the first of each trip, the second of each, and so on."""
    gaps, n = np.diff(positions), len(positions)
    periods = (p for p in range(1, min(PERIOD, n // FEWEST) + 1) if n % p == 0 and (gaps[p:] == gaps[:-p]).all())
    period = next(periods, 1)
    return (positions[k::period] for k in range(period))


def _as_sum(e: Expr, long: bool = False) -> ScaledSum | None:
    """If e is a multiple of a whole sum. A `long` one is over rows, not written out."""
    scalings: list[tuple[str, Expr]] = []
    while e.args and None not in e.shape and e.size == 1:
        if e.op == "apply" and e.attr in ("mul", "div"):
            inner, other = e.args if e.attr == "div" else sorted(e.args, key=lambda x: -x.depth)
            if other.depth > PLAIN_FACTOR:
                return None
            if other.op == "count" and other.attr.op == "const" and not long:  # it differs from sum to sum
                other = asexpr(other.attr.value)
            scalings.append((e.attr, other))
            e = inner
        elif e.op in ("view", "reduce") and set(e.args[0].shape) <= {1} and (e.op == "view" or e.attr[1] == "add"):
            e = e.args[0]
        else:
            known = long or None not in e.args[0].shape
            whole = e.op == "reduce" and e.attr[1] == "add" and not e.axes and not (long and e.attr[2])
            return ScaledSum(e.args[0], scalings) if whole and known else None
    return None
