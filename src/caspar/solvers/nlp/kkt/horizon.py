"""Find the stages of an optimal-control problem in the pattern of its derivatives.

The *dynamics* are the rows of some tracks. Their steps number the stages,
and all else is placed by the unknowns that it reads. A matching then gives equalities an unknown to solve for, their
*pivot*. Unknowns that are no pivot are controls; and whatever a later stage reads is a state until then, as a free
final time is throughout.

Any placing gives the same Newton step. A poor one only makes the stages wide.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caspar.linalg.sparse.indices import changes, offsets, ranges
from caspar.solvers.nlp.kkt.pattern import MOST_FACTORS, Pattern, Track

#: An unknown that is read over more stages than this, such as a final time, does not say where a row belongs.
LOCAL = 2
#: An unknown may be so many rows away from the dynamics.
FARTHEST = 8
_UNPLACED = 1 << 30


class Horizon:
    """Each column is new in its `first` stage, and a state of those after it, up to its `last`.

    Each row has a `pivot`, or -1. A row with none is *folded*: it enters the Hessian as weight · JᵢᵀJᵢ.
    """

    def __init__(self, pattern: Pattern, tracks: Sequence[Track]) -> None:
        self.pattern, n, m = pattern, len(pattern.sizes), len(pattern.equality)
        self.first, self.last = np.full(n, _UNPLACED), np.full(n, -_UNPLACED)
        self._stage, self._is_state = np.full(m, _UNPLACED), np.zeros(n, bool)
        self._place_dynamics(tracks)
        self.pivot = self._match()
        self._place_the_rest()
        self._drop_pivots_out_of_order()
        #: The pivots; and the first states that are given, whose step is zero.
        self.is_dependent = pattern.given() & (self.first == self.first.min())
        self.is_dependent[self.pivot[self.pivot >= 0]] = True
        self._keep_alive()
        self._spread_the_start()
        self.count = int(self.last.max()) + 1

    def _place_dynamics(self, tracks: Sequence[Track]) -> None:
        """Loops that run side by side begin together. Others, as the phases of a flight do, follow each other."""
        starts: list[int] = []
        for track in tracks:
            trips, earlier, later = np.arange(len(track.rows)), track.is_read(-1), track.is_read(1)
            first, last = trips - earlier[:, None], trips + later[:, None]
            known = self.last[track.columns] > -_UNPLACED
            start = int(np.median((self.last[track.columns] - last)[known])) if known.any() else 0
            starts.append(start := next((other for other in starts if abs(other - start) <= 1), start))
            self._stage[track.rows] = start + trips
            np.minimum.at(self.first, track.columns, start + first)
            np.maximum.at(self.last, track.columns, start + last)
            self._is_state[track.columns[earlier | later]] = True
        rows, columns, _ = self.pattern.jacobian[:, self._stage[self.pattern.jacobian[0]] < _UNPLACED]
        np.minimum.at(self.first, columns, self._stage[rows])
        np.maximum.at(self.last, columns, self._stage[rows])

    def _match(self) -> np.ndarray:
        """At the least cost. The dynamics come first and want states; then a row wants a plain summand, as x in
        x = f(u); and then an entry of a large symbol, as inner states outnumber controls."""
        pattern, n, m = self.pattern, len(self.first), len(self._stage)
        keys = np.unique(pattern.jacobian[0].astype(np.int64) * n + pattern.jacobian[1])
        rows, columns = np.divmod(keys := keys[pattern.equality[keys // n]], n)
        summands, factors = pattern.summands[0] * n + pattern.summands[1], np.full(len(keys), MOST_FACTORS + 1)
        listed = np.isin(summands, keys)
        np.minimum.at(factors, keys.searchsorted(summands[listed]), pattern.summands[2, listed])
        first, latest, dynamic = self.first[columns], np.full(m, -_UNPLACED), self._stage < _UNPLACED
        np.maximum.at(latest, rows, np.where(first < _UNPLACED, first, -_UNPLACED))
        is_new = (first == _UNPLACED) | (first == np.where(dynamic, self._stage, latest)[rows])
        is_local = self.last[columns] - first <= LOCAL
        usable = is_new & np.where(dynamic[rows], is_local, (factors <= MOST_FACTORS) & ~pattern.given()[columns])
        size_rank = np.minimum(np.unique(-pattern.sizes, return_inverse=True)[1], 9)
        cost = 1 + size_rank[columns] + 10 * factors + np.where(dynamic[rows], 1000, 10) * ~self._is_state[columns]
        entries = np.r_[cost[usable], np.where(dynamic, 100_000, 100)]  # the last m columns stand for no pivot
        places = np.r_[rows[usable], np.arange(m)], np.r_[columns[usable], n + np.arange(m)]
        matched = _cheapest_matching(entries, *places)
        #: How far the equalities are from x = f(...): the factors of their pivots, with the most for none.
        self.misfit = int((factors[matched[rows] == columns] - MOST_FACTORS - 2).sum())
        return np.where(matched < n, matched, -1).astype(np.int64)

    def _place_the_rest(self) -> None:
        """An unknown begins with the earliest row, or entry of the Hessian, that reads it beside one with a place."""
        jacobian, hessian, m = self.pattern.jacobian, self.pattern.hessian, len(self._stage)
        pairs = m + np.arange(hessian.shape[1])
        terms, columns = np.r_[jacobian[0], pairs, pairs], np.r_[jacobian[1], hessian[0], hessian[1]]
        pivots = np.r_[self.pivot, np.full(len(pairs), -1)]
        for _ in range(FARTHEST):
            if not (new := self.first[columns] == _UNPLACED).any():
                break
            known = ~new & (self.last[columns] - self.first[columns] <= LOCAL)
            latest, soonest = np.full(len(pivots), -_UNPLACED), np.full(len(pivots), _UNPLACED)
            np.maximum.at(latest, terms[known], self.first[columns[known]])
            np.minimum.at(soonest, terms[known], self.last[columns[known]])
            stage = latest + ((soonest > latest) & ((pivots < 0) | (self.first[pivots] == _UNPLACED)))
            new &= latest[terms] > -_UNPLACED
            np.minimum.at(self.first, columns[new], stage[terms[new]])
            np.maximum.at(self.last, columns[new], stage[terms[new]])
        alone = self.first == _UNPLACED
        self.first[alone] = self.last[alone] = self.last.max()
        self.last = self.first + (self._is_state & (self.last > self.first))

    def _drop_pivots_out_of_order(self) -> None:
        rows, columns, _ = self.pattern.jacobian
        self.pivot[rows[self.first[columns] > self.first[self.pivot[rows]]]] = -1

    def folded_pairs(self) -> np.ndarray:
        """Each pair of entries of a folded row, in both orders: the row, two columns, and their two places."""
        entries = self.pattern.jacobian[:, self.pivot[self.pattern.jacobian[0]] < 0]
        rows, columns, places = entries[:, np.argsort(entries[0], kind="stable")]
        widths = np.bincount(rows, minlength=len(self.pivot))
        a, b = np.arange(len(rows)).repeat(widths[rows]), ranges(offsets(widths)[rows], widths[rows])
        return np.array([rows[a], columns[a], columns[b], places[a], places[b]])

    def _keep_alive(self) -> None:
        """Until the last stage that reads it. The last stage has room for its dependents among the next states."""
        (rows, columns, _), (a, b, _) = self.pattern.jacobian, self.pattern.hessian
        latest = np.full(len(self.pivot), -_UNPLACED)
        np.maximum.at(latest, rows, self.first[columns])
        np.maximum.at(self.last, np.r_[columns, a, b], np.r_[latest[rows], self.first[b], self.first[a]])
        self.last[self.is_dependent & (self.first == self.last.max())] += 1

    def _spread_the_start(self) -> None:
        """A free initial state and the global unknowns enter a few at a time, so that they make no stage wider."""
        start = self.first.min()
        early = (self.first == start) | ((self.first == start + 1) & (self.last - self.first > LOCAL))
        controls = np.bincount(self.first[~early & ~self.is_dependent] - start, minlength=1).max()
        moved = np.flatnonzero(early & ~self.is_dependent)
        self.first[moved] = start - np.arange(len(moved))[::-1] // max(controls, 1)
        self.first, self.last = self.first - self.first.min(), self.last - self.first.min()

    def follows_states(self) -> np.ndarray:
        """Whether the dynamics' states have a say in each column, and then in each row."""
        (rows, columns, _), follows, solved = self.pattern.jacobian, self._is_state & self.is_dependent, self.pivot >= 0
        for _ in range(FARTHEST):
            reads = np.bincount(rows, follows[columns], len(self.pivot)) > 0
            follows[self.pivot[reads & solved]] = True
        return np.r_[follows, reads]

    def stage_of(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """For entries of the Hessian. If both unknowns are states of the next stage, they go there."""
        latest = np.maximum(self.first[a], self.first[b])
        return latest + (np.minimum(self.last[a], self.last[b]) > latest)


def _cheapest_matching(costs: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A column for each row. Mostly each can have its first choice, and SciPy is slow to import."""
    order = np.lexsort((costs, rows))
    choices = columns[order[changes(rows[order])]]
    if np.bincount(choices).max() == 1:
        return choices
    from scipy.sparse import csgraph, csr_array

    return csgraph.min_weight_full_bipartite_matching(csr_array((costs, (rows, columns))))[1]


def ranks(stages: np.ndarray) -> np.ndarray:
    """The number of each item within its stage, in the order given."""
    order, result = np.argsort(stages, kind="stable"), np.empty(len(stages), np.int64)
    counter = np.arange(len(stages))
    result[order] = counter - np.maximum.accumulate(counter * changes(stages[order]))
    return result
