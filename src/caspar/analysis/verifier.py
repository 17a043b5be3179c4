"""Bounds and proofs over a box, by intervals with branch and bound."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from caspar.analysis.boxes import IntervalFunction, halves, middle
from caspar.errors import ModelError
from caspar.ir.scalar.intervals import EPS, Interval
from caspar.model.expr import Expr, Wrapper, asexpr, real_array
from caspar.model.shaping import concatenate
from caspar.model.symbols import Named, keyed, named

#: The default budget: so many boxes, or fewer if they would take more operations. And the operations in one sweep.
BOXES, OPERATIONS, SWEEP = 200_000, 30_000_000, 1_000_000
#: For each box, or point, whether the claim surely holds, and whether it surely fails.
Judge = Callable[[Interval], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Proof:
    #: "proved", "refuted" or "unknown".
    verdict: str
    #: If it is refuted, values of the box's arrays at which the claim is false or undefined.
    witness: Mapping[Any, Any] | None
    boxes: int

    def __bool__(self) -> bool:
        return self.verdict == "proved"


class ValueRange(NamedTuple):
    low: Any
    high: Any


class Verifier:
    """What holds for every point of a box, given as {symbol: (low, high)}. Other arrays keep their values.

    `max_boxes` is the budget of each question.
    """

    def __init__(self, e: Any, box: Mapping[Any, Any], *, max_boxes: int | None = None) -> None:
        self.expression, self.max_boxes = asexpr(e), max_boxes
        given = [key.data if isinstance(key, Wrapper) else key for key in box] if isinstance(box, Mapping) else []
        known = [*dict.fromkeys([*named([self.expression]), *(x for x in given if isinstance(x, Named))])]
        sides = {x: _side(x, ends) for x, ends in keyed(box, known, "box")}
        self._arrays = list(sides)
        self._low, self._high = np.hstack([np.zeros((2, 0)), *sides.values()])[..., None]
        width = self._high - self._low
        self._unit = np.where(np.isfinite(width) & (width > 0), width, 1)

    def _budget(self, f: IntervalFunction) -> tuple[int, int]:
        """In all, and at a time."""
        boxes = min(max(OPERATIONS // f.work, 16), BOXES) if self.max_boxes is None else self.max_boxes
        return boxes if len(self._low) else 1, min(max(SWEEP // f.work, 1), 4096)

    def bounds(self, tol: float = 1e-4) -> ValueRange:
        """Limits on each entry, wherever it is defined: within `tol` of its range, if the budget allows."""
        f, low, high = IntervalFunction(self.expression, self._arrays), self._low, self._high
        (budget, sweep), used = self._budget(f), 0
        # Rows are the entries and then their negatives, so that only lower limits are needed.
        limit, reached, waiting = np.full(2 * f.size, np.inf), np.full(2 * f.size, np.inf), None
        while low.shape[1]:
            (values, spread), inner = f.over(low, high), f.at(np.hstack([middle(low, high), _corner(low, high, used)]))
            used += low.shape[1]
            reached = np.fmin(reached, np.fmin.reduce(np.vstack([inner.high, -inner.low]), axis=1))
            new = low, high, np.vstack([values.low, -values.high]), 0 * low if spread is None else spread
            low, high, least, spread = new if waiting is None else map(np.hstack, zip(waiting, new))
            with np.errstate(all="ignore"):
                size = np.tile(np.nan_to_num(abs(reached[: f.size] + reached[f.size :])), 2)
                allowed = tol * size + 1e-12 * abs(np.nan_to_num(reached)) + 1e-300
                excess = (reached[:, None] - least) / allowed[:, None]
            excess = np.fmax.reduce(excess, axis=0, initial=0)
            done = (excess <= 1) | (used >= budget)
            limit = np.fmin(limit, np.fmin.reduce(least[:, done], axis=1, initial=np.inf))
            order = np.flatnonzero(~done)[np.argsort(-excess[~done])]
            now, later = order[: max(min(sweep, budget // 64), 1)], order[max(min(sweep, budget // 64), 1) :]
            waiting = [x[:, later] for x in (low, high, least, spread)]
            low, high = (
                halves(low[:, now], high[:, now], spread[:, now], self._unit) if len(now) else (low[:, now],) * 2
            )
        shape = [-1 if n is None else n for n in self.expression.shape]
        return ValueRange(limit[: f.size].reshape(shape)[()], (0 - limit[f.size :]).reshape(shape)[()])

    def prove(self, condition: Any) -> Proof:
        """Whether every entry of a condition, or of a list of them, is defined and true."""
        parts, gaps, strict = list(condition) if isinstance(condition, list | tuple) else [condition], [], []
        while parts:
            if not (part := asexpr(parts.pop())).boolean:
                raise ModelError(f"prove needs a condition, such as e <= 1; got {part}")
            if (part.op, part.attr) == ("apply", "and"):
                parts += part.args
                continue
            compares = part.op == "apply" and part.attr in ("le", "lt")
            gaps.append((part.args[0] - part.args[1] if compares else 1 - part).ravel())
            strict += [part.attr == "lt"] * part.size
        is_strict = np.array(strict)[:, None]

        def judge(gap: Interval) -> tuple[np.ndarray, np.ndarray]:
            holds, possible = (np.where(is_strict, end < 0, end <= 0) for end in (gap.high, gap.low))
            return (holds & ~gap.doubt).all(0), ~possible.all(0)

        return self._search(concatenate(gaps), judge)

    def prove_positive_definite(self, matrix: Any) -> Proof:
        """Whether vᵀ·matrix·v > 0 for every v but zero. For `e.hessian(x)`, that makes e strictly convex."""
        a = asexpr(matrix)
        a = a if a.ndim else a.reshape(1, 1)
        if a.shape[: a.ndim // 2] != a.shape[a.ndim // 2 :] or None in a.shape:
            raise ModelError(f"prove_positive_definite needs a square matrix; got shape {a.shape}")
        n = round(a.size**0.5)
        return self._search(a.reshape(n, n) + a.reshape(n, n).T, lambda entries: _definite(entries, n))

    def _search(self, e: Expr, judge: Judge) -> Proof:
        f, low, high = IntervalFunction(e, self._arrays), self._low, self._high
        (budget, sweep), used = self._budget(f), 0
        while low.shape[1]:
            (now_low, low), (now_high, high) = (np.hsplit(x, [sweep]) for x in (low, high))
            (values, spread), used = f.over(now_low, now_high), used + now_low.shape[1]
            undecided = ~judge(values)[0]
            if not undecided.any():
                continue
            now_low, now_high = now_low[:, undecided], now_high[:, undecided]
            points = np.hstack([middle(now_low, now_high), _corner(now_low, now_high, used)])
            if (fails := judge(f.at(points))[1]).any():
                return Proof("refuted", f.named(points[:, fails.argmax()]), used)
            if used >= budget:
                return Proof("unknown", None, used)
            parts = halves(now_low, now_high, None if spread is None else spread[:, undecided], self._unit)
            low, high = np.hstack([low, parts[0]]), np.hstack([high, parts[1]])
        return Proof("proved", None, used)


def _side(x: Named, ends: Any) -> np.ndarray:
    try:
        low, high = (np.broadcast_to(real_array(end, "An end"), x.shape).ravel() for end in ends)
    except (TypeError, ValueError):
        raise ModelError(f"The box needs (low, high) for {x.name!r}, each of which fits the shape {x.shape}") from None
    if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
        raise ModelError(f"The box for {x.name!r} is empty: low must be at most high")
    return np.array([low, high])


def _corner(low: np.ndarray, high: np.ndarray, seed: int) -> np.ndarray:
    corner = np.where(np.random.default_rng(seed).random(low.shape) < 0.5, low, high)
    return np.where(np.isinf(corner), middle(low, high), corner)


def _definite(entries: Interval, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Scaled to a unit diagonal, no eigenvalue is further from the centre's than the radii's greatest row sum."""
    low, high, doubt = (x.T.reshape(-1, n, n) for x in entries)
    least, most, off = low.diagonal(0, 1, 2), high.diagonal(0, 1, 2), ~np.eye(n, dtype=bool)
    with np.errstate(all="ignore"):
        verdicts = []
        for diagonal in (least, most):  # a greater diagonal only helps
            scale = 1 / np.sqrt(diagonal[:, :, None] * diagonal[:, None, :])
            centre, radius = np.where(off, (low + high) / 2 * scale, 1), np.where(off, (high - low) / 2 * scale, 0)
            usable = np.isfinite(centre + radius).all((1, 2)) & (diagonal > 0).all(1)
            centre = np.where(usable[:, None, None], centre, 0)
            slack = radius.sum(2).max(1) + 64 * n * EPS * abs(centre).sum(2).max(1)
            lowest = np.linalg.eigvalsh(centre)[:, 0]
            verdicts.append(usable & (lowest > slack if diagonal is least else lowest < -slack))
    return verdicts[0] & ~doubt.any((1, 2)), verdicts[1] | (most <= 0).any(1) | np.isnan(low).any((1, 2))
