"""A problem in its original units, written once for NumPy's arrays and for symbols."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

#: What formulas need besides operators and NumPy's elementwise functions. Each solver has such a library.
NUMPY = SimpleNamespace(
    solve=np.linalg.solve, logdet=lambda a: np.linalg.slogdet(a)[1], norm=lambda a: np.sqrt((a**2).sum(-1))
)


class Rows(NamedTuple):
    """Constraints: `value` == 0, `value` <= 0, or with `cone` ‖cone‖ <= `value` along the last axis."""

    value: Any
    equal: bool = False
    cone: Any = None

    def gap(self, library):
        return self.value if self.cone is None else library.norm(self.cone) - self.value


@dataclass(frozen=True, eq=False)
class Model:
    """Formulas of (unknowns, data, library), which are compiled once for any data."""

    cost: Callable
    rows: Callable = lambda x, data, library: []
    #: For least squares, a function of (unknowns, data).
    residuals: Callable | None = None
    #: Whether every local minimum has the optimal cost.
    convex: bool = True
    smooth: bool = True
    #: Whether it is real and has no special functions, so that the peers can take it.
    elementary: bool = True

    @classmethod
    def least_squares(cls, residuals, **others):
        return cls(lambda x, data, _: 0.5 * (residuals(x, data) ** 2).sum(), residuals=residuals, **others)


@dataclass(eq=False)
class Instance:
    """A model with data and a known verdict. Where there is no minimum, `answer` is a point of the typical size."""

    model: Model
    data: dict
    start: np.ndarray
    answer: np.ndarray
    lower: Any = -np.inf
    upper: Any = np.inf
    status: str = "converged"
    optimum: float | None = None
    #: The typical magnitude of each unknown, and that of the cost.
    size: Any = 1.0
    scale: float | None = None
    #: For an unbounded problem, a direction in which it is so.
    ray: np.ndarray | None = field(default=None, repr=False)

    def __post_init__(self):
        self.lower, self.upper, self.size = (
            np.broadcast_to(a, self.start.shape) for a in (self.lower, self.upper, self.size)
        )
        self.optimum = self.cost(self.answer) if self.optimum is None else self.optimum
        self.scale = max(abs(self.optimum), 1) if self.scale is None else self.scale

    def cost(self, x):
        return float(self.model.cost(x, self.data, NUMPY))

    def gaps(self, x):
        return np.concatenate([[], *(np.ravel(rows.gap(NUMPY)) for rows in self.model.rows(x, self.data, NUMPY))])

    @cached_property
    def equal(self):
        blocks = self.model.rows(self.answer, self.data, NUMPY)
        return np.array([rows.equal for rows in blocks for _ in range(np.size(rows.value))], bool)

    @cached_property
    def row_size(self):
        """How much each row changes when the unknowns change by their own sizes."""
        steps = 1e-2 * self.size * np.random.default_rng(0).normal(size=(8, len(self.size)))
        changes = [self.gaps(np.clip(self.answer + step, self.lower, self.upper)) for step in steps]
        return 1e2 * abs(changes - self.gaps(self.answer)).max(0)


class Problem(NamedTuple):
    """A source of instances of one model, and the methods to try. "lm+" is `lm` with an inactive inequality added."""

    family: str
    name: str
    methods: str
    instance: Callable[[np.random.Generator], Instance]
