"""A model's numbers for one call, and stages evaluated over them with array operations."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.backends.exchange import placed_on
from caspar.backends.memory import pieces
from caspar.errors import ModelError, ModelIndexError
from caspar.ir.implicit import Solved
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import linear
from caspar.ir.scalar.node import INT, Node
from caspar.ir.scalar.terms import products
from caspar.ir.stages import MAX_ROWS, Input, Loop, Precomputed, Rule, Source, Stage, Stored, reads, stages

#: Rows evaluated at a time, which bounds the size of temporaries.
BATCH = 1 << 20
_INTEGER_OPS: dict[str, Any] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda a, b: b and a // b,
    "maximum": max,
    "minimum": min,
}


class Data:
    """`values` holds arrays for symbols and parameters; those left out use their own. `xp` is NumPy or CuPy.

    `values` also holds the sizes that are found during set-up, under their nodes.
    """

    def __init__(self, values: Mapping[Any, Any], xp: Any = np) -> None:
        self.values, self.xp = values, xp
        self._flat: dict[Source, Any] = {}
        self._sizes: dict[Node | int, int] = {}

    def stored(self, array: Stored) -> Any:
        """An array's value where it lies, which may be on a GPU."""
        value = self.values[array] if array in self.values else getattr(array, "value", None)
        if value is None:
            raise ModelError(f"{array.name!r} has no value. Give it one with value=..., or pass one in this call")
        return value

    def array(self, array: Stored) -> Any:
        if hasattr(array, "members"):
            return np.array([on_host(self.stored(member)) for member in array.members])
        return on_host(self.stored(array)) if self.xp is np else self.stored(array)

    def flat(self, source: Source) -> Any:
        if source not in self._flat:
            if isinstance(source, Input):
                self._flat[source] = placed_on(self.xp, self.array(source.array)).reshape(-1)
            elif isinstance(source, Precomputed):
                self._flat[source] = placed_on(self.xp, Data(self.values).flat(source.stage))
            else:
                assert isinstance(source, Stage)
                for stage in stages([source]):
                    if stage not in self._flat:
                        self._run(stage)
        return self._flat[source]

    def forget(self) -> None:
        """Drop the copies on the device."""
        self._flat.clear()

    def size(self, size: Node | int) -> int:
        """In Python's integers, which are many times quicker than NumPy's."""
        known, pending = self._sizes, [size]
        while size not in known:
            if isinstance(node := pending.pop(), int):
                return node
            if node.op not in _INTEGER_OPS:
                known[node] = self._leaf_size(node)
            elif node.args[0] in known and node.args[1] in known:
                known[node] = _INTEGER_OPS[node.op](known[node.args[0]], known[node.args[1]])
            else:
                pending += node, node.args[node.args[0] in known]
        return known[size]

    def _leaf_size(self, node: Node) -> int:
        if node.op not in ("const", "size"):
            return int(Data(self.values).evaluate([node], {})[0])
        if node.value is None:
            return self.values[node]
        if isinstance(array := node.value, (int, Node)):
            return self.size(array)
        if array not in self.values:  # a copy of it may be, as pickling makes
            array = next((x for x in self.values if array.stands_for(x)), array)
        return len(self.stored(array))

    def rows(self, loops: Sequence[Loop]) -> int:
        rows = math.prod(self.size(loop.count) for loop in loops)
        if rows > MAX_ROWS:
            raise ModelError(f"A term may have at most {MAX_ROWS:,} rows; this one has {rows:,}")
        return rows

    def counters(self, loops: Sequence[Loop], rows: Any) -> dict[Node, Any]:
        """At the given row numbers, which count through the loops in row-major order."""
        counters = {}
        for loop in loops[:0:-1]:
            rows, counters[loop.index] = self.xp.divmod(rows, max(self.size(loop.count), 1))
        return counters | {loop.index: rows for loop in loops[:1]}

    def at_rows(self, roots: Sequence[Node], loops: Sequence[Loop], rows: Any) -> list[Any]:
        """Values of expanded nodes at the given row numbers."""
        results = map(self.xp.asarray, self.evaluate(roots, self.counters(loops, rows)))
        return [x if x.shape == rows.shape else self.xp.broadcast_to(x, rows.shape) for x in results]

    def column(self, root: Node, loops: Sequence[Loop], dtype: Any) -> Any:
        """The value of an expanded node in every row. That of a plain read is a view, in the type of the data."""
        rows = self.rows(loops)
        if root.op == "read" and len(loops) == 1:
            steps, start = linear(root.args[0])
            plain = steps.keys() == {loops[0].index} and (step := steps[loops[0].index]) > 0 and start >= 0
            if plain and len(view := self.flat(root.value)[start::step][:rows]) == rows:
                return view
        column = self.xp.empty(rows, dtype)
        for span in pieces(rows, self.xp):
            (column[span],) = self.at_rows([root], loops, self.xp.arange(span.start, span.stop))
        return column

    def indices(self, roots: Sequence[Node], loops: Sequence[Loop]) -> np.ndarray:
        """A table on the host, with a row for each integer node and a column for each row of the loops."""
        table = np.empty((len(roots), rows := self.rows(loops)), np.int64)
        for k, values in enumerate(self.evaluate(roots, self.counters(loops, np.arange(rows)))):
            table[k] = values
        return table

    def evaluate(self, roots: Sequence[Node], counters: Mapping[Node, Any]) -> list[Any]:
        def outside(node: Node, args: list[Any]) -> Any:
            if node.op == "read":
                flat = self.flat(node.value)
                values = flat[args[0]] if flat.size else self.xp.zeros(np.shape(args[0]), flat.dtype)
                return values.astype(np.int64, copy=False) if node.type == INT else values
            if node.op == "size":
                return np.int64(self.size(node))
            return self.checked(node, args[0], args[1], counters) if node.op == "checked" else counters[node]

        return walk.evaluate(roots, outside)

    def checked(self, node: Node, index: Any, size: Any, counters: Mapping[Node, Any]) -> Any:
        wrong = self.xp.asarray(~((-size <= index) & (index < size) & (index == np.floor(index))))
        if wrong.any():

            def at_fault(values: Any) -> float:
                values, faults = self.xp.broadcast_arrays(self.xp.asarray(values), wrong)
                return float(values.reshape(-1)[int(faults.argmax())])

            number, places = at_fault(index), []
            for read in reads(node.args[:1]):
                if isinstance(read.value, Input):
                    table, entry = read.value.array, int(at_fault(self.evaluate(read.args, counters)[0]))
                    name = repr(table.name) if table.per_call else table.name
                    places.append(f"row {entry // math.prod(table.shape[1:])} of {name}" if table.ndim else name)
            raise ModelIndexError(
                f"Index {number:.15g}{' in ' if places else ''}{' and '.join(places[:3])} is "
                f"{'out of range' if number == np.floor(number) else 'not a whole number'} for {node.value}"
            )
        return (index + size * (index < 0)).astype(np.int64)

    def check_sizes(self, pairs: Iterable[tuple[Node, Node]]) -> None:
        for a, b in pairs:
            if self.size(a) != self.size(b):
                open_ended = [x.value for x in walk.nodes([a, b]) if x.op == "size" and hasattr(x.value, "per_call")]
                given = ", ".join(f"{x.name!r} has {len(self.array(x))} rows" for x in open_ended)
                raise ModelError(f"Row counts {self.size(a)} and {self.size(b)} must be equal; {given}")

    def _run(self, stage: Stage) -> None:
        adding = stage.combine == "add"
        out = self._flat[stage] = self.xp.full(self.size(stage.size), 0.0 if adding else -np.inf)
        combine = (np.add if adding else np.maximum).at
        for rule in stage.rules:
            if adding and self._multiplied(rule, out):
                continue
            for counters in self.grids(rule):
                shape = np.broadcast_shapes(*(np.shape(x) for x in counters.values()))
                if rule.direction:
                    self._recur(stage, rule, counters, shape)
                    continue
                results = self.evaluate(rule.roots, counters)
                for index, value in zip(results, results[len(rule.indices) :]):
                    index, value = np.broadcast_to(index, shape), np.broadcast_to(value, shape)
                    if stage.tiled:
                        out[index] = value
                    else:
                        with np.errstate(all="ignore"):
                            combine(out, index.ravel(), value.ravel())
        if isinstance(stage, Solved) and stage.operand is not None:
            operand = on_host(self.flat(stage.operand.value))
            out[:] = placed_on(self.xp, stage.equations.run(stage.order, operand, self.size))
        if stage.operation and stage.operand is not None:
            from caspar.execution import factorisations  # SciPy is slow to import

            with np.errstate(all="ignore"):
                factorisations.run(stage.operation, self.flat(stage.operand.value), out)

    def _multiplied(self, rule: Rule, out: Any) -> bool:
        """If the rule is a sum of large matrix products, add it by NumPy's."""
        counts, counters = [self.size(loop.count) for loop in rule.loops], [loop.index for loop in rule.loops]
        if rule.direction or math.prod(counts) < BATCH:
            return False
        sums = []
        for index, term in ((i, term) for i, value in zip(rule.indices, rule.values) for term in products(value)):
            roots = [*term.factors, index]
            axes = [[k for k, x in enumerate(counters) if x in used] for used in (set(walk.nodes([x])) for x in roots)]
            if len(counts) in map(len, axes) or len({k for own in axes[:-1] for k in own}) < len(counts):
                return False
            found = self.evaluate(roots, dict(zip(counters, np.ix_(*map(np.arange, counts)))))
            *factors, places = (np.reshape(x, [counts[k] for k in own]) for x, own in zip(found, axes))
            operands = [x for factor, own in zip(factors, axes) for x in (np.asarray(factor, float), own)]
            with np.errstate(all="ignore"):
                sums.append((places, term.sign * np.einsum(*operands, axes[-1], optimize=True)))
            if term.guarded and not np.isfinite(sums[-1][1]).all():
                return False
        with np.errstate(all="ignore"):
            for places, values in sums:
                np.add.at(out, places.ravel(), values.ravel())
        return True

    def _recur(self, stage: Stage, rule: Rule, counters: Mapping[Node, Any], shape: tuple[int, ...]) -> None:
        """Steps along the first axis. What does not depend on the stage itself is evaluated for all steps at once."""
        out, order = self._flat[stage], walk.nodes(rule.roots)
        own = walk.dependents(order, lambda x: x.op == "read" and x.value is stage)
        known = walk.frontier(rule.roots, lambda x: x not in own)
        tables = [np.broadcast_to(x, (shape[0], *np.shape(x)[1:])) for x in self.evaluate(known, counters)]
        steps = [x for x in order if x in own]
        with np.errstate(all="ignore"):
            for row in zip(*tables):
                values = dict(zip(known, row))
                for x in steps:
                    args = [values[arg] for arg in x.args]
                    values[x] = out[args[0]] if x.op == "read" else walk.compute(x, args)
                for index, value in zip(rule.indices, rule.values):
                    if len(shape) == 1:
                        out[values[index]] += values[value]
                    else:
                        np.add.at(out, *(np.broadcast_to(values[x], shape[1:]).ravel() for x in (index, value)))

    def grids(self, rule: Rule) -> Iterator[dict[Node, Any]]:
        """Grids of rows. The steps of a recurrence go along the first axis, in their order."""
        steps = [loop for loop in rule.loops if loop not in rule.apart][:1] if rule.direction else []
        loops = [*steps, *(loop for loop in rule.loops if loop not in steps)]
        counts = [self.size(loop.count) for loop in loops]
        if 0 in counts:
            return
        stride = max(1, BATCH // math.prod(counts[1:]))
        for start in range(0, counts[0] if loops else 1, stride):
            ranges = [np.arange(start, min(start + stride, n)) for n in counts[:1]] + [*map(np.arange, counts[1:])]
            if rule.direction < 0:
                ranges[0] = counts[0] - 1 - ranges[0]
            yield dict(zip((loop.index for loop in loops), np.ix_(*ranges)))
