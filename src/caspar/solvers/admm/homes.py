"""The step of set-up that finds which rows are merely an unknown, so that a term can set it exactly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from caspar.execution.binding import Binding
from caspar.ir.program.language import Buffer
from caspar.model.constraints import picked_entries
from caspar.model.expr import Expr
from caspar.model.symbols import Symbol


class FindHomes(NamedTuple):
    """Gives each row its unknown's column, or -1. A group is the rows of a term, or else a number of other rows.

    Of the `last` rows, which may set their unknowns to any value, only one has each.
    """

    buffer: Buffer
    groups: Sequence[Expr | int]
    offsets: Mapping[Symbol, int]
    last: int

    def __call__(self, bound: Binding) -> None:
        homes = np.concatenate([np.zeros(0, int), *map(self._homes, self.groups)])
        last = homes[len(homes) - self.last :]
        last[np.delete(np.arange(self.last), np.unique(last, return_index=True)[1])] = -1
        bound.space.put(self.buffer, homes)

    def _homes(self, rows: Expr | int) -> np.ndarray:
        if isinstance(rows, Expr) and (picked := picked_entries(rows)) and picked[0] in self.offsets:
            return self.offsets[picked[0]] + picked[1].ravel()
        return np.full(rows.size if isinstance(rows, Expr) else rows, -1)
