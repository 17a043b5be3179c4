"""Where each unknown lies within its stages, and whether the stages are narrow enough for the Riccati recursion."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from caspar.linalg.riccati import StageShape
from caspar.linalg.sparse.indices import offsets, ranges
from caspar.model.inspection import inspected, note
from caspar.solvers.nlp.kkt.horizon import Horizon, ranks
from caspar.solvers.nlp.kkt.model import Model
from caspar.solvers.nlp.kkt.pattern import Pattern

#: The most states and controls in a stage, and the most dependents. The recursion is written out for its sizes, and
#: the sparse form's fronts do as well on wider stages.
WIDEST = 64
#: Padding may make so many times as many controls and dependents as there are unknowns.
MOST_PADDING = 3


def find_stages(model: Model) -> StageLayout | None:
    if model.needs or model.dense or not model.has_fixed_size():
        return None
    with inspected() as indices:
        pattern = Pattern(model)
        layouts = (StageLayout(Horizon(pattern, tracks)) for tracks in pattern.candidates())
        best = min(filter(StageLayout.is_narrow, layouts), key=StageLayout.rank, default=None)
    for arrays in indices if best else ():  # the sparse form holds for any
        note(*arrays)
    return best


class StageLayout:
    """A stage's vector is (states, controls, next states, inner unknowns), as the recursion has it."""

    def __init__(self, horizon: Horizon) -> None:
        self.horizon, first, dependent = horizon, horizon.first, horizon.is_dependent
        rows = horizon.pattern.jacobian[0]
        self._lives, self._slots = horizon.last - first, np.zeros(len(first), np.int64)
        #: The Jacobian's entries in rows with a pivot.
        self.dynamics = horizon.pattern.jacobian[:, horizon.pivot[rows] >= 0]
        drives = np.bincount(self.dynamics[1], minlength=len(first)) > 0
        controls = np.r_[np.flatnonzero(~dependent & ~drives), np.flatnonzero(~dependent & drives)]  # slacks first
        inner = np.flatnonzero(dependent & (self._lives == 0))
        self._slots[controls], self._slots[inner] = ranks(first[controls]), ranks(first[inner])
        size = horizon.count + 1
        alive = (np.bincount(first + 1, minlength=size) - np.bincount(horizon.last + 1, minlength=size)).cumsum()
        self.states, self.controls = int(alive.max()), int(self._slots[controls].max(initial=0)) + 1
        self.inner = int(self._slots[inner].max(initial=-1)) + 1
        self.width, self.dependents = self.states + self.controls, self.states + self.inner

    def is_narrow(self) -> bool:
        padded = self.horizon.count * (self.controls + self.dependents)
        return max(self.width, self.dependents) <= WIDEST and padded <= MOST_PADDING * len(self._lives)

    def rank(self) -> tuple[int, int]:
        """A field could be marched through in space as well as in time, but with worse pivots."""
        return self.horizon.misfit, self.horizon.count * (self.width + self.dependents) ** 3

    @cached_property
    def _state_slots(self) -> np.ndarray:
        """Of each column, for each stage of which it is a state."""
        return ranks(ranges(self.horizon.first + 1, self._lives))

    def state(self, stages: np.ndarray, columns: np.ndarray) -> np.ndarray:
        later = stages - self.horizon.first[columns] - 1
        return self._state_slots.take(offsets(self._lives)[columns] + later, mode="clip")

    def dependent(self, columns: np.ndarray) -> np.ndarray:
        """The slot of each among its first stage's dependents."""
        as_state = self.state(self.horizon.first[columns] + 1, columns)
        return np.where(self._lives[columns] > 0, as_state, self.states + self._slots[columns])

    def position(self, stages: np.ndarray, columns: np.ndarray) -> np.ndarray:
        free = ~self.horizon.is_dependent[columns]
        new = np.where(free, self.states + self._slots[columns], self.width + self.dependent(columns))
        return np.where(stages > self.horizon.first[columns], self.state(stages, columns), new)

    def home(self) -> tuple[np.ndarray, np.ndarray]:
        """The stage and the position of each column's diagonal entry and right-hand side."""
        horizon, columns = self.horizon, np.arange(len(self._lives))
        stages = horizon.first + (horizon.is_dependent & (self._lives > 0))
        return stages, self.position(stages, columns)

    def in_hessian(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The stage, the row and the column of some entries. The first two unknowns of a pair may be the same."""
        stages = np.where(a == b, self.home()[0][a], self.horizon.stage_of(a, b))
        return np.array([stages, self.position(stages, a), self.position(stages, b)])

    def in_dynamics(self) -> np.ndarray:
        """The same for `dynamics`, whose rows are the dependents."""
        pivots = self.horizon.pivot[self.dynamics[0]]
        stages = self.horizon.first[pivots]
        return np.array([stages, self.dependent(pivots), self.position(stages, self.dynamics[1])])

    def copies(self) -> np.ndarray:
        """The same for the ones that pass on a state or a control as it is."""
        begin = self.horizon.first + self.horizon.is_dependent
        counts = np.maximum(self.horizon.last - begin, 0)
        stages, columns = ranges(begin, counts), np.arange(len(counts)).repeat(counts)
        return np.array([stages, self.state(stages + 1, columns), self.position(stages, columns)])

    def unused(self, dependents: bool) -> np.ndarray:
        """The stage and the slot of each control that is only padding; or of each dependent that is no pivot."""
        pivots = self.horizon.pivot[self.horizon.pivot >= 0]
        columns = pivots if dependents else np.flatnonzero(~self.horizon.is_dependent)
        used = np.zeros((self.horizon.count, self.dependents if dependents else self.controls), bool)
        used[self.horizon.first[columns], self.dependent(columns) if dependents else self._slots[columns]] = True
        return np.array(np.nonzero(~used))

    @cached_property
    def is_implicit(self) -> bool:
        """Whether some row reads a dependent of its own stage besides its pivot."""
        _, slots, positions = self.in_dynamics()
        return bool(((positions >= self.width) & (positions != self.width + slots)).any())

    def shape(self) -> StageShape:
        nw, nd = self.width, self.dependents
        hessian, rows = np.zeros((nw + nd, nw + nd), bool), np.eye(nd, nw + nd, nw, bool)
        pairs = np.concatenate([self.horizon.pattern.hessian[:2], self.horizon.folded_pairs()[1:3]], axis=1)
        _, a, b = self.in_hessian(*pairs)
        diagonal = np.r_[self.home()[1], self.states : nw]
        hessian[a, b] = hessian[b, a] = hessian[diagonal, diagonal] = True
        _, a, b = np.concatenate([self.in_dynamics(), self.copies()], axis=1)
        rows[a, b] = True
        for _ in range(nd.bit_length()):  # the fill of E⁻¹ F
            rows = rows[:, nw:] @ rows
        side = nw + nd if hessian[nw:].any() else nw
        return StageShape(self.states, self.controls, self.inner, hessian[:side, :side], rows[:, :nw])
