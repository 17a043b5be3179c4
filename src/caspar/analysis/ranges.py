"""The range of each part of a formula, from its symbols' bounds and from conditions that are known to hold.

This works on expressions, which know their lines. A range has the expression's shape, or is one for all entries, and it
covers all rows of any enclosing `vmap`.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from caspar.ir.scalar import intervals
from caspar.ir.scalar.intervals import ANY, TINY, Interval
from caspar.ir.scalar.walk import postorder
from caspar.model.constraints import picked_entries
from caspar.model.expr import Array, Constant, Expr
from caspar.model.symbols import Symbol

#: A larger array has one range for all entries.
LARGE = 100_000
#: One side of a condition must be no deeper than this. What it says is passed down so many levels, in so many rounds.
DEEPEST, LEVELS, ROUNDS = 12, 6, 3


class Ranges:
    """With `values`, parameters and fixed entries keep those that they have. Else a later call may give any."""

    def __init__(self, variables: Iterable[Symbol], values: bool) -> None:
        self._variables, self._values = set(variables), values
        #: Formulas that were written twice have one number.
        self._numbers: dict[Any, int] = {}
        self._facts: dict[int, Interval] = {}
        self._known: dict[Expr, tuple[int, Interval]] = {}

    def __getitem__(self, e: Expr) -> Interval:
        known = self._known
        for x in postorder([e], lambda x: () if x in known else x.args):
            if x not in known:
                below = [known[arg] for arg in x.args]
                own = x.value.tobytes() if isinstance(x, Constant) and x.size <= LARGE else x.attr if x.args else x
                key = x.op, x.attr if x.op == "number" else own, x.shape, *(number for number, _ in below)
                number, found = self._numbers.setdefault(key, len(self._numbers)), self._range(x, below)
                known[x] = number, _both(found, self._facts[number]) if number in self._facts else found
        return known[e][1]

    def given(self, conditions: Iterable[tuple[Expr, bool]]) -> Ranges:
        """A copy in which each condition is known to be true, or false."""
        narrowed, conditions = copy.copy(self), list(conditions)
        narrowed._facts, narrowed._known = dict(self._facts), {}
        for _ in range(ROUNDS if conditions else 0):
            for condition, truth in conditions:
                narrowed._assume(condition, truth)
            narrowed._known = {}
        return narrowed

    def _assume(self, condition: Expr, truth: bool) -> None:
        op, args = condition.attr if condition.op == "apply" else None, condition.args
        if op == "not" or op == ("and" if truth else "or"):
            for arg in args:
                self._assume(arg, truth != (op == "not"))
        elif (op in ("le", "lt") or (op == "eq" and truth)) and min(x.depth for x in args) <= DEEPEST:
            (lesser, greater), strict = args if truth else args[::-1], (op == "lt") == truth
            below, above = self[lesser], self[greater]
            high, low = (np.nextafter(x, to) if strict else x for x, to in ((above.high, -np.inf), (below.low, np.inf)))
            self._narrow(lesser, Interval(above.low if op == "eq" else -np.inf, high))
            self._narrow(greater, Interval(low, below.high if op == "eq" else np.inf))
            for a, b, sign in ((greater, lesser, 1), (lesser, greater, -1)):  # so that log(a - b) is known, too
                least = TINY if strict else 0.0
                self._learn(a - b, Interval(*sorted([sign * least, 0.0 if op == "eq" else sign * np.inf])))

    def _learn(self, e: Expr, limits: Interval) -> Interval:
        found = _both(self[e], limits)
        number = self._known[e][0]
        self._facts[number] = _both(self._facts.get(number, ANY), found)
        self._known[e] = number, found
        return found

    def _narrow(self, e: Expr, limits: Interval, level: int = 0) -> None:
        if None in e.shape or e.size > LARGE or not e.size or e.op == "number" or isinstance(e, Constant):
            return
        whole = np.broadcast_shapes(np.shape(limits.low), np.shape(limits.high), e.shape)
        spread = tuple(k for k, n in enumerate((1,) * (len(whole) - e.ndim) + e.shape) if n == 1)
        low, high = (np.broadcast_to(end, whole) for end in limits[:2])
        own = self._learn(e, Interval(low.max(spread).reshape(e.shape), high.min(spread).reshape(e.shape)))
        if e.args and (picked := picked_entries(e)) and picked[0].size <= LARGE:
            low, high = np.full(picked[0].size, -np.inf), np.full(picked[0].size, np.inf)
            np.maximum.at(low, picked[1], np.broadcast_to(own.low, e.shape))
            np.minimum.at(high, picked[1], np.broadcast_to(own.high, e.shape))
            self._learn(picked[0], Interval(low.reshape(picked[0].shape), high.reshape(picked[0].shape)))
        for arg, inner in zip(e.args, self._inverse(e, own) if level < LEVELS else []):
            self._narrow(arg, inner, level + 1)

    def _inverse(self, e: Expr, own: Interval) -> list[Interval]:
        """What the first arguments must lie in, for e to lie in its range."""
        args = [self[arg] for arg in e.args]
        if e.op == "reduce" and e.attr[1] == "add" and None not in e.args[0].shape:
            (terms,), shape, over = args, e.args[0].shape, e.attr[0]
            low, high, *ends = (
                np.broadcast_to(x, s) for x, s in zip((*own[:2], *terms[:2]), [e.shape] * 2 + [shape] * 2)
            )
            with np.errstate(invalid="ignore"):
                least, most = (x.sum(over, keepdims=True) - x for x in ends)
                room = np.expand_dims(low, over) - most, np.expand_dims(high, over) - least
                slack = 1e-12 * np.fmin(abs(least), abs(most))
            return [Interval(np.fmax(room[0] - slack, -np.inf), np.fmin(room[1] + slack, np.inf))]
        match e.attr if e.op == "apply" else None:
            case "add":
                return [_apply("sub", own, other) for other in args[::-1]]
            case "sub":
                return [_apply("add", own, args[1]), _apply("sub", args[0], own)]
            case "mul":
                return [_where_sure(_apply("div", own, other)) for other in args[::-1]]
            case "div" | "neg":
                return [_apply("mul", own, args[1]) if e.attr == "div" else _apply("neg", own)]
            case "sqrt" | "root" | "exp":
                return [_apply("log" if e.attr == "exp" else "square", own)]
            case "abs" | "pow" if e.attr == "abs" or e.args[1].attr == 2:
                most = own.high if e.attr == "abs" else _apply("sqrt", own).high
                return [Interval(-most, most)]
        return []

    def _range(self, e: Expr, below: list[tuple[int, Interval]]) -> Interval:
        args = [x for _, x in below]
        if e.op == "number" or isinstance(e, Array):
            return self._of_array(e) if isinstance(e, Array) else Interval.at(e.attr)
        if None in e.shape or e.size > LARGE:
            args = [_hull(x) for x in args]
        if e.op == "apply":
            if e.attr in ("opaque", "freeze", "robust", "graduated", "drift"):
                return Interval.at(0) if e.attr == "drift" else args[-1]
            squared = (e.attr == "mul" and below[0][0] == below[1][0]) or (e.attr == "pow" and e.args[1].attr == 2)
            found = _apply("square", args[0]) if squared else _apply(e.attr, *args)
            found = Interval(np.maximum(found.low, TINY) if e.attr == "exp" else found.low, found.high)
            return found.map(lambda x: np.broadcast_to(x, e.shape)) if np.ndim(found.low) else found
        if e.op in ("reduce", "scan", "segment_sum"):
            return _summed(e, args[0])
        if e.op in ("view", "reshape", "take", "concatenate", "map", "buffer"):
            return _rearranged(e, args)
        return Interval(np.float64(0), np.float64(np.inf)) if e.op in ("count", "row") else ANY

    def _of_array(self, e: Any) -> Interval:
        if e not in self._variables:
            known = isinstance(e, Constant) or (self._values and getattr(e, "value", None) is not None)
            if not known or np.isnan(e.value).any():
                return ANY
            exact = Interval(e.value, e.value)
            return exact if None not in e.shape and 0 < e.size <= LARGE else _hull(exact)
        low, high = (
            default if x is None else self[x][k] for k, (x, default) in enumerate(zip((e.lower, e.upper), ANY))
        )
        if self._values and isinstance(e.fixed, np.ndarray) and e.value is not None and not e.manifold:
            low, high = (np.where(e.fixed, e.value, end) for end in (low, high))
        found = Interval(np.fmin(low, high), np.fmax(low, high))
        by_entry = np.ndim(found.low) and e.size <= LARGE
        return found.map(lambda x: np.broadcast_to(x, e.shape)) if by_entry else _hull(found)


@lru_cache(4096)
def _of_numbers(op: str, *ends: tuple[float, float]) -> Interval:
    return intervals.apply(op, [Interval(np.float64(low), np.float64(high)) for low, high in ends])


def _apply(op: str, *args: Interval) -> Interval:
    """A Python loop asks the same of single numbers again and again."""
    if any(np.ndim(x.low) or np.ndim(x.high) for x in args):
        return intervals.apply(op, args)
    return _of_numbers(op, *((float(x.low), float(x.high)) for x in args))


def _where_sure(x: Interval) -> Interval:
    return Interval(np.where(x.doubt, -np.inf, x.low), np.where(x.doubt, np.inf, x.high))


def _both(a: Interval, b: Interval) -> Interval:
    """Where they contradict each other, the problem is infeasible, which is for a solve to say."""
    low, high = np.fmax(a.low, b.low), np.fmin(a.high, b.high)
    return Interval(np.where(low <= high, low, a.low), np.where(low <= high, high, a.high))


def _hull(x: Interval, axis: Any = None) -> Interval:
    if not np.ndim(x.low):
        return x
    return Interval(np.fmin.reduce(x.low, axis), np.fmax.reduce(x.high, axis)) if np.size(x.low) else ANY


def _summed(e: Expr, terms: Interval) -> Interval:
    op = "add" if e.op == "segment_sum" else e.attr[1]
    if op != "add":
        terms = _hull(terms)
        return terms if op == "maximum" else Interval(np.float64(0 if terms.low > 0 else -np.inf) + TINY, ANY.high)
    if e.op == "reduce" and np.ndim(terms.low):
        low, high = (x.sum(e.attr[0]) for x in terms[:2])
        slack = [1e-12 * abs(x).sum(e.attr[0]) for x in terms[:2]]
        return Interval(low - slack[0], high + slack[1])
    lengths: list[Any] = [e.args[0].shape[k] for k in e.attr[0]] if e.op == "reduce" else [None]
    count = (float(e.op != "segment_sum"), np.inf) if None in lengths else (math.prod(lengths),) * 2
    return _apply("mul", _hull(terms), Interval(*count))


def _rearranged(e: Expr, args: list[Interval]) -> Interval:
    if e.op == "concatenate":
        if None in e.shape or e.size > LARGE:
            return Interval(np.fmin.reduce([x.low for x in args]), np.fmax.reduce([x.high for x in args]))
        parts = [[np.broadcast_to(x[k], arg.shape) for x, arg in zip(args, e.args)] for k in range(2)]
        return Interval(*(np.concatenate(ends, e.attr) for ends in parts))
    inner, tables = args[0], e.args[1:]
    if not np.ndim(inner.low) or e.op == "buffer":
        return inner
    if e.op == "reshape":
        return inner.map(lambda x: x.reshape(e.shape))
    if e.op == "view" and all(isinstance(start, int) for _, start, _ in e.attr):
        grid = np.indices(e.shape, sparse=True)
        inner = inner.map(lambda x: x[tuple(start + (0 if k is None else step * grid[k]) for k, start, step in e.attr)])
    elif e.op == "take" and all(isinstance(table, Constant) for table in tables):
        inner = inner.map(lambda x: x[tuple(table.value.astype(int) for table in tables)])  # type: ignore[attr-defined]
    elif e.op != "map":
        inner = _hull(inner, tuple(range(len(tables))) or None)
    return inner.map(lambda x: np.broadcast_to(x, e.shape))
