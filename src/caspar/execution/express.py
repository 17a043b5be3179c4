"""Small solves in a loop, with no Python that the usual case can do without."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caspar.execution.executable import Executable
from caspar.execution.outcome import Limits
from caspar.execution.progress import OUTCOME, Reason
from caspar.execution.unknowns import EndToEnd

#: The program returns to Python, for Ctrl-C, after iterations that have read so many numbers in all.
WORK = 2_000_000
_SOLVED, _COST = (float(Reason.STATIONARY), float(Reason.ROUNDING)), OUTCOME.index("cost")


class Express:
    """A workspace for parameters of some shapes. It keeps no trace, and checks nothing."""

    @staticmethod
    def suits(executable: Executable) -> bool:
        """Whether the host can write all that the program reads, and has nothing to work out from it."""
        parts = executable.placements
        plain = len(parts) == 1 and isinstance(parts[0], EndToEnd)
        return plain and executable.backend.memory().place == "host" and not executable.setup.host_needs

    def __init__(self, executable: Executable, parameters: Mapping[Any, np.ndarray]) -> None:
        bound = executable.setup.afresh(executable.module, parameters)
        self._executable, self._space, arrays = executable, bound.space, bound.space.arrays
        #: The bytes of each place that holds a parameter, with that one's number.
        places = ((k, view) for k, x in enumerate(parameters) for view in bound.views.get(x, ()))
        self._views = [(k, view.data.cast("B")) for k, view in places if view.size]
        #: The start, and then the solution; and what else a solve leaves.
        self.x = arrays[executable.placements[0].buffer]
        self.memory = {name: arrays[buffer] for name, buffer in executable.memory.items()}
        self._descended = self.memory["descended"].data
        self._rows = max(1, WORK // sum(value.size for value in parameters.values()))
        self._limits: Limits | None = None

    def run(self, contents: Sequence[bytes], start: np.ndarray, limits: Limits) -> tuple[float, int] | None:
        """The cost and the iterations, if it has converged and left no doubt. Anything else needs a `Runner`.

        `contents` has the bytes of each parameter.
        """
        for k, view in self._views:
            view[:] = contents[k]
        self.x[...] = start
        space, progress, review = self._space, self._executable.progress, self._executable.review
        if limits is not self._limits and limits != self._limits:
            self._limits, self._state = limits, self._executable.first_state(limits)
            self._state[[progress.room.slot, progress.pause_at_row.slot]] = 0, self._rows
        slots = space.slots
        slots[:] = self._state.data
        self._descended[0] = 0.0
        while not slots[0]:
            slots[progress.filled.slot] = 0.0
            space.run()
        if slots[0] not in _SOLVED or (review and review.in_doubt(space)):
            return None
        return slots[_COST], int(slots[1])
