"""Stages evaluated in interval arithmetic, over many boxes at once."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caspar.execution.data import Data
from caspar.ir.implicit import Solved
from caspar.ir.scalar import intervals, walk
from caspar.ir.scalar.intervals import ANY, EPS, Interval
from caspar.ir.scalar.node import BOOL, INT, OPS, Node
from caspar.ir.stages import Rule, Source, Stage, stages


class IntervalEvaluator:
    """Intervals have a row for each entry and a column for each box. What `boxes` lacks is taken from `data`."""

    def __init__(self, boxes: Mapping[Source, Interval], count: int, data: Data) -> None:
        self._known, self._count, self._data = dict(boxes), count, data

    def of(self, target: Stage) -> Interval:
        with np.errstate(all="ignore"):
            for stage in stages([target]):
                if stage not in self._known:
                    self._run(stage)
        return self._known[target]

    def _run(self, stage: Stage) -> None:
        shape, start = (self._data.size(stage.size), self._count), 0.0 if stage.combine == "add" else -math.inf
        self._known[stage] = Interval(np.full(shape, start), np.full(shape, start), np.zeros(shape, bool))
        if isinstance(stage, Solved):
            self._known[stage] = Interval(np.full(shape, -math.inf), np.full(shape, math.inf), np.ones(shape, bool))
        for rule in stage.rules:
            for counters in self._data.grids(rule):
                grids = dict(zip(counters, np.broadcast_arrays(*counters.values())))
                for step in range(len(next(iter(grids.values())))) if rule.direction else [...]:
                    self._add(stage, rule, {index: grid[step].reshape(-1, 1) for index, grid in grids.items()})

    def _add(self, stage: Stage, rule: Rule, counters: Mapping[Node, Any]) -> None:
        out, found = self._known[stage], self._evaluate(rule.roots, counters)
        shape = max(map(len, counters.values()), default=1), self._count
        for index, value in zip(found, found[len(rule.indices) :]):
            if isinstance(index, Interval):  # where it goes depends on the box
                out.low[...], out.high[...], out.doubt[...] = -math.inf, math.inf, True
                continue
            index = np.broadcast_to(index, (shape[0], 1))[:, 0]
            order = np.argsort(index, kind="stable")
            places, starts, counts = np.unique(index[order], return_index=True, return_counts=True)
            value = _interval(value).map(lambda x, order=order: np.broadcast_to(x, shape)[order])  # type: ignore[misc]
            low, high = ((np.add if stage.combine == "add" else np.maximum).reduceat(x, starts) for x in value[:2])
            if stage.combine == "add":  # a sum of n terms, in any order, is off by less than (n - 1)·ε·Σ|term|
                error = [np.add.reduceat(abs(x), starts) * (2 * EPS * (counts[:, None] - 1)) for x in value[:2]]
                low, high = np.where(error[0] > 0, low - error[0], low), np.where(error[1] > 0, high + error[1], high)
            total = Interval(low, high, np.logical_or.reduceat(value.doubt, starts))
            if not stage.tiled:
                total = intervals.apply(stage.combine, [Interval(*(x[places] for x in out)), total])
            for whole, part in zip(out, total):
                whole[places] = part

    def _evaluate(self, roots: Sequence[Node], counters: Mapping[Node, Any]) -> list[Any]:
        """Indices and plain data stay arrays."""
        values: dict[Node, Any] = {}
        for node in walk.nodes(roots):
            args = [values[arg] for arg in node.args]
            vague = any(isinstance(x, Interval) for x in args)
            if node.op == "read":
                values[node] = self._read(node, args[0])
            elif not node.args:
                values[node] = self._data.evaluate([node], counters)[0]
            elif node.op == "checked":
                values[node] = ANY if vague else self._data.checked(node, args[0], args[1], counters)
            elif node.op == "cast" and vague:
                values[node] = (
                    args[0].map(lambda x: x if x.dtype == bool else np.trunc(x)) if node.type == INT else args[0]
                )
            elif not vague and (node.op not in OPS or node.type in (BOOL, INT)):
                values[node] = walk.compute(node, args)
            else:
                found = intervals.apply(node.op, [_interval(x) for x in args])
                exact = not vague and np.array_equal(found.low, found.high)
                values[node] = found.low if exact else found
        return [values[root] for root in roots]

    def _read(self, node: Node, index: Any) -> Any:
        known = self._known.get(node.value)
        if not isinstance(index, Interval):
            if known is None:
                flat = self._data.flat(node.value)
                return flat[index] if flat.size else np.zeros(np.shape(index), flat.dtype)
            return Interval(*(x[np.ravel(index)] for x in known))
        known = known or Interval.at(self._data.flat(node.value)[:, None])
        single = (index.low == index.high) & (index.low >= 0) & (index.low < len(known.low))
        at, box = np.where(single, index.low, 0).astype(int), np.arange(known.low.shape[1])
        hull = np.fmin.reduce(known.low), np.fmax.reduce(known.high), known.doubt.any(0)
        return Interval(*(np.where(single, x[at, box], anywhere) for x, anywhere in zip(known, hull)))


def _interval(x: Any) -> Interval:
    return x if isinstance(x, Interval) else Interval.at(x)
