"""Tables that are known when compiling, and parallel loops over them. `for ... in table` stages its body."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from caspar.execution.setup import Setup
from caspar.execution.steps import Put
from caspar.ir.program.language import Buffer, Local, parallel, serial
from caspar.ir.scalar.node import F64, Node
from caspar.ir.stages import runtime_size
from caspar.linalg.sparse.indices import changes, offsets
from caspar.linalg.sparse.tables import Table

#: A record costs this share of what its operations suggest: too little to be worth moving between cores' caches.
LIGHT = 8


class Records:
    def __init__(self, setup: Setup, *fields: np.ndarray) -> None:
        self.table, self.count = Table("records", len(fields)), runtime_size(len(fields[0]))
        setup.step(Put(self.table.buffer, np.array(fields, np.int32).T))

    def __iter__(self) -> Iterator[list[Node]]:
        with parallel(self.count, self.count // LIGHT) as k:
            yield self.table[k]


class Lists:
    """A list of records for each of `count` owners."""

    def __init__(self, setup: Setup, count: int, owners: np.ndarray, *fields: np.ndarray) -> None:
        order = np.argsort(owners, kind="stable")
        self._first = Records(setup, offsets(np.bincount(owners, minlength=count))).table
        self._records = Records(setup, *(field[order] for field in fields)).table

    def of(self, owner: Node) -> Iterator[list[Node]]:
        """Within a thread."""
        with serial(*self._first.span(owner)) as k:
            yield self._records[k]


class Sums:
    """The model's entries at some `places`, added up wherever the first of their `targets` is the same."""

    def __init__(self, setup: Setup, places: np.ndarray, *targets: np.ndarray) -> None:
        order = np.argsort(targets[0], kind="stable")
        places, table = places[order], np.array(targets)[:, order]
        begins = changes(table[0])
        alone = begins & np.append(begins[1:], True)[: len(begins)]
        self._single = Records(setup, places[alone], *table[:, alone])
        count = int((begins & ~alone).sum())
        self._several = Records(setup, np.arange(count), *table[:, begins & ~alone])
        self._terms = Lists(setup, count, begins[~alone].cumsum() - 1, places[~alone])

    def each(self, values: Buffer) -> Iterator[list[Node]]:
        """Yields the sum and its targets."""
        for place, *targets in self._single:
            yield [values[place], *targets]
        for number, *targets in self._several:
            total = Local(F64)
            for (place,) in self._terms.of(number):
                total.set(total + values[place])
            yield [total.node(), *targets]
