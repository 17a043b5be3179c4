"""Which unknowns each row reads, as a graph. It takes no derivatives, and is the same for loops and unrolled code."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from caspar.compiler.structure.condensing import inputs_of
from caspar.compiler.structure.lifting import Functions
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.ir.private import Condensed, Private
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import Node, cast, const
from caspar.ir.stages import Loop, Rule, Source, Stage, at_zero, members_of, reread, stages
from caspar.model.constraints import Formulation
from caspar.model.symbols import Symbol


class Incidence:
    """Columns are the unknowns, where a point of a manifold is one, and then intermediate values.

    Rows are the constraints, then the definitions of those values, and the terms of the cost. Each lists its columns.
    """

    def __init__(self, functions: Functions, problem: Formulation, data: Data, fine: bool, most: float) -> None:
        """If `fine`, each operation outside loops has a column. It raises if it would look at over `most` reads."""
        self._left = most
        self._data, self._fine, self._unknown = data, fine, functions.model.unknown
        #: The column of each entry of each symbol, and of each source that moves.
        self.of_symbol: dict[Symbol, np.ndarray] = {}
        self.of_source: dict[Source, np.ndarray] = {}
        self.columns = 0
        for x in problem.variables:
            width = x.manifold.size if x.manifold else 1
            self.of_symbol[x] = self._new_columns(x.size // width).repeat(width)
        self.unknowns = self.columns
        for source, array in self._unknown.items():
            self.of_source[source] = np.concatenate([self.of_symbol[x] for x in members_of(array)])
        targets = [functions.objective, functions.gaps]
        inner = [x for x in stages(targets) if x not in targets and not isinstance(x, Private)]
        self.of_source |= {stage: self._new_columns(data.size(stage.size)) for stage in inner}

        self._operations: dict[Node, int] = {}
        self._others: dict[tuple[int, ...], Hashable] = {}
        self.rows = self._entries(functions.gaps)
        self.kinds: list[Hashable] = [c.equality for c in problem.constraints for _ in range(data.size(c.rows))]
        self.constraints = len(self.kinds)
        for stage in inner:
            for own, read in zip(self.of_source[stage].tolist(), self._entries(stage)):
                self._others[own, *read] = "stage"
        for rule in functions.objective.rules:
            for table in self._tables(rule, self._terms(rule.values)):
                self._others |= dict.fromkeys((tuple(sorted(set(read))) for read in table[1:].T.tolist()), "cost")
        self.rows += self._others
        self.kinds += self._others.values()

    def _new_columns(self, count: int) -> np.ndarray:
        self.columns += count
        return np.arange(self.columns - count, self.columns)

    def _moves(self, x: Node) -> bool:
        return x.op == "read" and x.value in self.of_source

    def _terms(self, values: Sequence[Node]) -> list[tuple[Node, Node]]:
        moving = walk.dependents(walk.nodes(values), self._moves)

        def parts(x: Node) -> list[Node]:
            own = [arg for arg in x.args if arg in moving]
            return own if x.op in ("add", "sub", "neg") or (x.op in ("mul", "div") and len(own) == 1) else []

        return [(const(0), x) for x in walk.postorder(values, parts) if x in moving and not parts(x)]

    def _entries(self, stage: Stage) -> list[tuple[int, ...]]:
        """The columns that each entry reads."""
        count = self._data.size(stage.size)
        if isinstance(stage, Condensed):
            row = stage.rules[0].loops[0]
            table = self._columns(inputs_of(stage, self._unknown), [row]).T.tolist()
            return [own for read in table for own in [tuple(sorted(set(read)))] * (count // len(table))]
        links = [np.zeros(0, np.int64)]
        for rule in stage.rules:
            links += [(x[0] << 32 | x[1:]).ravel() for x in self._tables(rule, list(zip(rule.indices, rule.values)))]
        entries, columns = np.divmod(np.unique(np.concatenate(links)), 1 << 32)
        listed = columns.tolist()
        return [tuple(listed[a:b]) for a, b in pairwise(entries.searchsorted(np.arange(count + 1)).tolist())]

    def _tables(self, rule: Rule, values: Sequence[tuple[Node, Node]]) -> Iterator[np.ndarray]:
        """For each (index, value): the index, and below that the columns that the value reads, in each trip."""
        order = walk.nodes(value for _, value in values)
        reads = [x for x in order if self._moves(x)]
        indices, columns = self._indices([index for index, _ in values], rule.loops), self._columns(reads, rule.loops)
        if self._fine and not rule.loops:
            known = self._operations
            known |= zip(reads, columns[:, 0].tolist())
            for x in order:
                if x not in known and (args := [known[arg] for arg in x.args if arg in known]):
                    known[x], self.columns = self.columns, self.columns + 1
                    self._others[known[x], *args] = x.op
            yield from (np.vstack([index, [known[x]]]) for index, (_, x) in zip(indices, values) if x in known)
            return
        reached = {x: 1 << k for k, x in enumerate(reads)}  # as bits
        for x in order:
            for arg in x.args:
                reached[x] = reached.get(x, 0) | reached.get(arg, 0)
        for index, (_, x) in zip(indices, values):
            bits = np.frombuffer(f"{reached.get(x, 0):b}".encode()[::-1], np.uint8)
            yield np.vstack([index, columns[np.flatnonzero(bits == ord("1"))]])

    def _indices(self, roots: Sequence[Node], loops: Sequence[Loop]) -> np.ndarray:
        self._left -= len(roots) * self._data.rows(loops)
        if self._left < 0:
            raise ModelError("The problem is too large to search for a horizon")
        return self._data.indices(walk.expand(reread(roots, at_zero)), loops)

    def _columns(self, reads: Sequence[Node], loops: Sequence[Loop]) -> np.ndarray:
        """An index that depends on the unknowns, as a pivot's does, is taken at zero."""
        roots = reread([x.args[0] for x in reads], lambda x: cast(const(0), x.type) if self._moves(x) else x)
        table = self._indices(roots, loops)
        for read, row in zip(reads, table):
            row[:] = self.of_source[read.value].take(row, mode="clip")
        return table
