"""Minimising by values alone, on the host. COBYLA's own stop proves little, so its answer is put to further searches.

A round polls along each unknown, which also measures its length; runs SLSQP on differences from a point aside, which
follows valleys and leaves saddles; makes pattern moves; and restarts COBYLA. What it gains stands for the cost's error.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from caspar.execution.progress import Reason
from caspar.solvers.common.equilibration import MOST_TIGHTENING
from caspar.solvers.common.ray import HORIZON, STRIDE
from caspar.solvers.common.termination import ROUNDING

#: COBYLA's first radius, how far aside SLSQP starts, and about the step of its differences, all in lengths.
FIRST_RADIUS, ASIDE, DIFFERENCE = 0.5, 0.1, 1e-5
#: Evaluations for each unknown in COBYLA's first run and in later ones, and SLSQP's iterations.
FIRST_RUN, LATER_RUN, ITERATIONS = 20, 100, 100
#: An unknown's length changes the merit by this share. It is looked for over so many factors of 4 either way.
SHARE, RUNGS = 0.1, 20
#: Hooke and Jeeves's pattern move: the whole step so far is lengthened by these shares.
PATTERN = 1e-4, 1e-2, 1.0
#: Rows are asked to hold no better than this. Infeasible is so many tolerances off, with this share left to gain.
FEASIBLE, FAR_OFF, LEAST_VIOLATION = 1e-8, 100, 1e-6
#: Beside a pole, rounding moves the cost by more than this share, and the first moves changed it by less.
POLE = 1e-3


class Evidence(NamedTuple):
    initial_cost: float
    cost: float
    noise: float
    gain: float


class DirectSearch:
    """`evaluate` gives the cost, the gaps and `scales.tails` after a step from `start`, between `below` and `above`.

    It must pass them to `consider`, and may end the search by raising.
    """

    def __init__(
        self, start: np.ndarray, below: np.ndarray, above: np.ndarray, equal: np.ndarray, first: np.ndarray, tol: float
    ) -> None:
        self._start, self._below, self._above, self._equal, self._tol = start, below, above, equal, tol
        self._free, self._length = np.flatnonzero(below < above), np.minimum(abs(start), above - below)
        #: The best step so far, and the values there.
        self.step, self.values, self._initial_cost = np.zeros(len(start)), first, first[0]
        self._row_scale, self._allowed = np.ones(len(equal)), np.zeros(len(equal))
        self._rng, self._mark, self._last_gain = np.random.default_rng(0), first[0], 0.0
        self._first_change = 0.0

    def violations(self, values: np.ndarray) -> np.ndarray:
        return np.where(self._equal, abs(values[1:-1]), np.maximum(values[1:-1], 0))

    def consider(self, step: np.ndarray, values: np.ndarray) -> bool:
        """Keep a point if it is the best so far: the least violation, and then the least cost."""
        if better := bool(np.isfinite(values[0]) and self._rank(values) < self._rank(self.values)):
            self.step, self.values = step, values
        return better

    def optimality(self) -> float:
        """What this round or the last has gained, against the cost's scale."""
        gain = max(abs(self._mark - self.values[0]), self._last_gain)
        return gain and gain / max(self._scale(), gain)

    def run(self, evaluate: Callable[[np.ndarray], np.ndarray], judge: Callable[[Evidence], Reason]) -> Reason:
        self._evaluate = lambda step: evaluate(np.clip(step, self._below, self._above))
        self._find_first_lengths()
        self._cobyla(FIRST_RUN)
        self._poll(SHARE * (self._change() or abs(self.values[0])) if self._feasible() else 0.0, rescale=True)
        resolution = self._tol * self._length
        while True:
            step, (infeasibility, self._mark) = self.step, self._rank(self.values)
            noise = self._noise(resolution)
            enough = max(self._tol * self._scale(), noise)
            drifts = self._poll(max(SHARE * self._scale(), 1e2 * noise / DIFFERENCE) if not infeasibility else 0.0)
            self._slsqp(enough)
            for share in PATTERN:
                self._evaluate((1 + share) * self.step)
            if infeasibility or self._mark - self.values[0] <= enough:
                self._cobyla(LATER_RUN)
            self._last_gain = gain = abs(self._mark - self.values[0])
            if infeasibility:
                if self._rank(self.values)[0] >= (1 - LEAST_VIOLATION) * infeasibility:
                    far_off = (self.violations(self.values) > FAR_OFF * self._allowed).any()
                    return Reason.INFEASIBLE if far_off else Reason.STALLED
            elif reason := judge(Evidence(self._initial_cost, self.values[0], noise, gain)):
                if self._first_change < POLE * abs(self.values[0]) < noise:
                    return Reason.STALLED
                return Reason.PLATEAU if drifts or any(self._fades(j, enough) for j in self._free) else reason
            elif self._falls(self.step - step, gain):
                return Reason.UNBOUNDED

    def _rank(self, values: np.ndarray) -> tuple[float, float]:
        return 0.0 if self._feasible(values) else self._infeasibility(values), float(values[0])

    def _feasible(self, values: np.ndarray | None = None) -> bool:
        return bool((self.violations(self.values if values is None else values) <= self._allowed).all())

    def _infeasibility(self, values: np.ndarray) -> float:
        return float(np.sum((self.violations(values) / self._row_scale) ** 2))

    def _change(self) -> float:
        return float(abs(self._initial_cost - self.values[0]))

    def _scale(self) -> float:
        return min(float(abs(self.values[0])), self._change())

    def _both_ways(self, step: np.ndarray, j: Any, length: float) -> np.ndarray:
        move = length * (np.arange(len(step)) == j)
        return np.array([self._evaluate(step + move), self._evaluate(step - move)])

    def _ladder(self, step: np.ndarray, j: Any, length: float, large: Callable[[np.ndarray], Any]) -> tuple[float, Any]:
        """The greatest length along unknown j whose effect is not yet `large`, and the values both ways there."""
        first = length, self._both_ways(step, j, length)
        kept, shrinking = first, bool(large(first[1]))
        for _ in range(RUNGS):
            if not shrinking and kept[0] >= self._above[j] - self._below[j]:
                return kept
            length = kept[0] / 4 if shrinking else kept[0] * 4
            trial = length, self._both_ways(step, j, length)
            if bool(large(trial[1])) != shrinking:
                return trial if shrinking else kept
            kept = trial
        return first  # the unknown has no effect, or a jump

    def _find_first_lengths(self) -> None:
        """An unknown's size; or if that is zero, how far it must move to change the cost or a row by its own size."""
        step, values, changes = self.step, self.values, []
        sized = np.isfinite(values) & (values != 0)
        sized[-1] = False
        for j in self._free:
            if self._length[j] or not sized.any():
                self._length[j] = self._length[j] or min(1.0, self._above[j] - self._below[j])
                seen = self._both_ways(step, j, FIRST_RADIUS * self._length[j])
            else:
                self._length[j], seen = self._ladder(
                    step, j, 1.0, lambda v: ~(abs(v - values) <= abs(values))[:, sized].all()
                )
            changes.append(seen - values)
        self._first_change = max((np.nan_to_num(abs(change[:, 0])).max() for change in changes), default=0.0)
        self._scale_rows(changes)

    def _scale_rows(self, changes: list[np.ndarray]) -> None:
        moved = np.nan_to_num(abs(np.reshape(changes, (-1, len(self.values)))[:, 1:-1]), posinf=0).max(0, initial=0)
        self._row_scale = scale = np.where(moved > 0, moved, self._row_scale)
        self._allowed = max(self._tol, FEASIBLE) * np.maximum(np.minimum(scale, 1), MOST_TIGHTENING * scale)

    def _poll(self, target: float, rescale: bool = False) -> bool:
        """Give each unknown the length that changes the cost by `target`; with none, the violation by a share of it.

        Returns whether that is a plateau: over such a length the cost still fell, or stayed level along a flat tail.
        """
        step, values, changes, drifts = self.step, self.values, [], False
        merit: Callable[[np.ndarray], float] = (lambda v: v[0]) if self._feasible() else self._infeasibility
        level = merit(values)
        target = target or SHARE * abs(level)

        def large(seen: np.ndarray) -> bool:
            return not all(abs(merit(v) - level) <= target for v in seen)

        for j in self._free if target else ():
            self._length[j], seen = self._ladder(step, j, max(self._length[j], DIFFERENCE * abs(step[j])), large)
            changes.append(seen - values)
            clear = all(self._below[j] < step[j] + sign * self._length[j] < self._above[j] for sign in (-1, 1))
            for v in (v for v in seen if clear and self._feasible(v)):
                level_on_tail = v[0] <= level and values[-1] > 0 and v[-1] != values[-1]
                drifts |= bool(level_on_tail or v[0] < level - 4 * ROUNDING * abs(level))
        if rescale and changes:
            self._scale_rows([change / SHARE for change in changes])
        return drifts

    def _fades(self, j: Any, enough: float) -> bool:
        """Whether an unknown has run out along a tail until the cost is level to rounding: it does not rise further
        out, and on the way back it begins to rise by less than matters. From a flat bottom it would rise abruptly."""
        step, level = self.step, self.values[0]
        rounding = 4 * ROUNDING * abs(level)

        def rise(share: float) -> float:
            values = self._evaluate(np.where(np.arange(len(step)) == j, share * step, step))
            return float(values[0] - level) if self._feasible(values) else math.nan

        if not (self._below[j] < 4 * step[j] < self._above[j] and rise(4) <= rounding and rise(0) > enough):
            return False
        rises = (rise(4.0**-k) for k in range(1, 5 * RUNGS))
        return next((x for x in rises if not x <= rounding), math.inf) <= enough

    def _noise(self, resolution: np.ndarray) -> float:
        """How far the cost moves with the rounding of the unknowns, or with the least move that is asked for."""
        step, cost = self.step, self.values[0]
        size = abs(self._start + step)
        least = np.minimum(resolution, self._tol * size + self._tol * resolution) + ROUNDING * (size + abs(step))
        moved = [self._evaluate(step + least * self._rng.choice([-1, 1], len(step)))[0] for _ in range(3)]
        return float(np.nan_to_num(abs(np.array(moved) - cost), posinf=0).max() + ROUNDING * abs(cost))

    def _falls(self, move: np.ndarray, fall: float) -> bool:
        """Whether the cost keeps falling along a ray of feasible points. Unknowns that have settled stay."""
        step, last, length = self.step, self.values[0], STRIDE
        move = np.where(abs(move) >= self._length, move, 0)
        while move.any() and length <= HORIZON:
            values = self._evaluate(step + length * move)
            if not (self._feasible(values) and last - values[0] > 0.5 * fall):
                return False
            if values[0] == -math.inf:
                break
            last, fall, length = values[0], last - values[0], STRIDE * length
        return bool(move.any())

    def _minimize(self, method: str, first: np.ndarray, cost_scale: float, rows: bool, **settings: Any) -> None:
        """Run SciPy from the best point, in lengths. With no `rows`, it is the violation that is minimised."""
        from scipy import optimize  # slow to import

        step, free, length, seen = self.step, self._free, self._length[self._free], dict[bytes, np.ndarray]()
        level = self.values[0]

        def values(scaled: np.ndarray) -> np.ndarray:
            if (key := scaled.tobytes()) not in seen:
                moved = step.copy()
                moved[free] += np.nan_to_num(scaled) * length
                seen[key] = self._evaluate(moved)
            return seen[key]

        def cost(scaled: np.ndarray) -> float:
            return (values(scaled)[0] - level if rows else self._infeasibility(values(scaled))) / cost_scale

        def slack(which: np.ndarray, sign: float) -> Callable[[np.ndarray], np.ndarray]:
            return lambda scaled: np.minimum(sign * values(scaled)[1:-1] / self._row_scale, 1 / ROUNDING)[which]

        equal = self._equal
        sides = [("ineq", ~equal, -1)]
        sides += [("eq", equal, 1)] if method == "SLSQP" else [("ineq", equal, 1), ("ineq", equal, -1)]
        constraints = [{"type": kind, "fun": slack(which, sign)} for kind, which, sign in sides if rows and which.any()]
        lower, upper = ((end - step)[free] / length for end in (self._below, self._above))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            if len(free):
                start, bounds = np.clip(first, lower, upper), optimize.Bounds(lower, upper)
                optimize.minimize(cost, start, method=method, bounds=bounds, constraints=constraints, **settings)

    def _cobyla(self, evaluations: int) -> None:
        n, feasible = len(self._free), np.min(self._allowed / self._row_scale, initial=FEASIBLE)
        options = {"rhobeg": FIRST_RADIUS, "tol": self._tol, "catol": feasible, "maxiter": evaluations * (n + 1)}
        self._minimize("COBYLA", np.zeros(n), self._change() or abs(self.values[0]) or 1.0, True, options=options)

    def _slsqp(self, enough: float) -> None:
        aside = ASIDE * self._rng.uniform(-1, 1, len(self._free))
        options = {"maxiter": ITERATIONS, "ftol": 1e-2 * min(self._tol, FEASIBLE)}
        scale = max(SHARE * self._scale(), enough / DIFFERENCE) or 1.0
        self._minimize("SLSQP", aside, scale, True, jac="3-point", options=options)
        if not self._feasible():
            self._minimize("SLSQP", aside, self._infeasibility(self.values), False, jac="3-point", options=options)
