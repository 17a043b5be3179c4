"""What a template's values are whatever the symbols and parameters: evaluation in which NaN stands for "it depends"."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from caspar.execution.data import Data
from caspar.ir.implicit import Solved
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import BOOL, OPS, Node, const
from caspar.ir.stages import Input, Loop, Rule, Source, at_zero, reread, stages
from caspar.model.expr import Constant
from caspar.model.symbols import Parameter

#: The most numbers held at once while a template is evaluated.
BUDGET = 1 << 23


class KnownValues:
    """Constants are known, and so are parameters where they are used as indices. Every value is a float64."""

    def __init__(self, data: Data, indexing: bool = False) -> None:
        self.data, self._indexing = data, indexing
        self._indices = self if indexing else KnownValues(data, indexing=True)
        self._flat: dict[Source, np.ndarray] = {}

    def rows(self, roots: Sequence[Node], loops: Sequence[Loop]) -> Iterator[list[np.ndarray]]:
        """The value of each root in each row, a batch of rows at a time."""
        roots = walk.expand(reread(roots, at_zero))
        rows, batch = self.data.rows(loops), max(BUDGET // max(len(walk.nodes(roots)), 1), 1024)
        counts = [self.data.size(loop.count) for loop in loops]
        for start in range(0, rows, batch):
            numbers = np.arange(start, min(start + batch, rows))
            counters = dict(zip((loop.index for loop in loops), np.unravel_index(numbers, counts or [1])))
            yield [np.broadcast_to(value, numbers.shape) for value in self._evaluate(roots, counters)]

    def _evaluate(self, roots: Sequence[Node], counters: dict[Node, Any]) -> list[Any]:
        values = dict(counters)
        with np.errstate(all="ignore"):
            for node in walk.postorder(roots, lambda x: () if x.op == "checked" and not self._indexing else x.args):
                if node.op == "checked" and not self._indexing:
                    (values[node],) = self._indices._evaluate([node], counters)
                elif node not in values:
                    values[node] = np.asarray(self._value(node, [values[x] for x in node.args], counters), float)
        return [values[root] for root in roots]

    def _value(self, node: Node, args: list[Any], counters: dict[Node, Any]) -> Any:
        if node.op in OPS:
            return _operate(node, args)
        if node.op in ("const", "size"):
            return node.value if node.op == "const" else self.data.size(node)
        if node.op == "cast":
            return args[0]
        unknown = np.isnan(args[0])
        index = np.where(unknown, 0, args[0])
        if node.op == "checked":
            return np.where(unknown, np.nan, self.data.checked(node, index, args[1], counters))
        flat = self._contents(node.value)
        return np.where(unknown, np.nan, flat[index.astype(np.int64)]) if flat.size else 0

    def _contents(self, source: Source) -> np.ndarray:
        if isinstance(source, Input):
            known = isinstance(source.array, (Constant, Parameter) if self._indexing else Constant)
            return self.data.flat(source) if known else np.broadcast_to(np.nan, self.data.size(source.size))
        for stage in [] if source in self._flat else stages([source]):
            if stage not in self._flat:
                out = self._flat[stage] = np.full(
                    self.data.size(stage.size), 0.0 if stage.combine == "add" else -np.inf
                )
                if isinstance(stage, Solved):
                    out[:] = np.nan
                for rule in stage.rules:
                    self._apply(rule, out, np.add if stage.combine == "add" else np.maximum)
        return self._flat[source]

    def _apply(self, rule: Rule, out: np.ndarray, combine: np.ufunc) -> None:
        if rule.direction:  # not worth running a recurrence step by step
            out[:] = np.nan
            return
        for results in self.rows(rule.roots, rule.loops):
            for index, value in zip(results, results[len(rule.indices) :]):
                if np.isnan(index).any():
                    out[:] = np.nan
                    return
                with np.errstate(all="ignore"):
                    combine.at(out, index.astype(np.int64), value)


def is_negative(x: Node) -> bool:
    """Whether the model's constants alone make x negative in some row."""
    if x.op == "const":
        return x.value < 0
    order = walk.nodes([x])
    arrays = [getattr(node.value, "array", None) for node in order if node.op == "read"]
    leaves = [node for node in order if node.op in ("counter", "size")]
    if not all(isinstance(array, Constant) for array in arrays) or not all(type(y.value) is int for y in leaves):
        return False
    loops = [Loop(node, const(node.value)) for node in leaves if node.op == "counter"]
    return any((values < 0).any() for (values,) in KnownValues(Data({})).rows([x], loops))


def _operate(node: Node, args: list[Any]) -> Any:
    """NaN spreads as usual, except where the other operands settle the result."""
    if node.op == "select":
        condition, a, b = args
        return np.where(np.isnan(condition) & (a != b), np.nan, np.where(condition, a, b))
    value = OPS[node.op].value(*args)
    if node.type == BOOL:
        value = np.where(np.isnan(args[0]) | np.isnan(args[-1]), np.nan, value)
    if node.op in ("mul", "and", "or"):
        decisive = int(node.op == "or")
        return np.where((args[0] == decisive) | (args[1] == decisive), decisive, value)
    return np.where(args[0] == 0, 0, value) if node.op == "div" else value
