"""What a solve returns, and what a callback sees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from caspar.api.multipliers import Multipliers
from caspar.errors import warn
from caspar.model.expr import asexpr
from caspar.model.symbols import Named, Symbol, find
from caspar.terms.values import value_of

T = TypeVar("T")


class Status(StrEnum):
    """Why a solve ended. Only `converged` is success."""

    converged = auto()
    max_iterations = auto()
    time_limit = auto()
    cancelled = auto()
    stalled = auto()
    infeasible = auto()
    unbounded = auto()
    not_finite = auto()

    def __repr__(self) -> str:
        return repr(self.value)


class ByName(dict[str, T]):
    """A dictionary whose entries are also attributes."""

    def __getattr__(self, name: str) -> T:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass(kw_only=True, eq=False, repr=False)
class Step:
    """The point that a solve has reached. `step[e]` is the value there of any symbol or expression."""

    nit: int
    cost: float
    optimality: float
    #: The most by which any constraint is broken, in its own units.
    violation: float
    _variables: Sequence[Symbol]
    _values: Mapping[Named, np.ndarray]

    def __getitem__(self, e: Any) -> Any:
        e = self._expression(e, "result[...]")
        return np.array(self._values[e])[()] if e in self._values else value_of(e, self._values)

    def _expression(self, e: Any, what: str) -> Any:
        return find(e, list(self._values), what) if isinstance(e, str) else asexpr(e)

    @cached_property
    def x(self) -> np.ndarray:
        """All unknowns as one flat array, in the order of the problem's `variables`."""
        return np.concatenate([self._values[symbol].ravel() for symbol in self._variables])

    def __repr__(self) -> str:
        return f"Step(nit={self.nit}, cost={self.cost:.9g}, optimality={self.optimality:.2g})"


@dataclass(kw_only=True, eq=False, repr=False)
class Result(Step):
    """The last accepted point, and how the solve went. Costs are the objective as written, in float64."""

    status: Status
    message: str
    initial_cost: float
    method: str
    linear_solver: str
    target: str
    dtype: str
    #: `cost`, `seconds`, `optimality`, `violation` and `damping` at the start and after each iteration.
    history: ByName[np.ndarray]
    #: `compile`, `setup` and `solve`.
    seconds: ByName[float]
    #: The peak on the target.
    memory_bytes: int
    _memory: Mapping[str, np.ndarray]
    _multipliers: Multipliers

    @property
    def success(self) -> bool:
        return self.status is Status.converged

    def multiplier(self, constraint: Any) -> Any:
        """λ in cost + λ·(left - right), in the constraint's shape. Give the condition itself, or its name."""
        return self._multipliers.of(constraint)

    def covariance(self, symbol: Any) -> Any:
        """The block of (JᵀJ)⁻¹ for a symbol, a part of one or any expression, in its (tangent's) shape twice.

        For a cost other than least squares, it is the inverse Hessian. It is not scaled by the residuals' variance.
        What is fixed, or held by a bound or a constraint, does not vary. A rank-deficient problem raises.
        """
        if not self.success:
            warn(f"The solve ended as {self.status}, so this covariance is not that of a solution")
        return self._covariance.of(self._expression(symbol, "covariance"))

    @cached_property
    def _covariance(self) -> Any:
        from caspar.api.covariance import Covariance  # SciPy is slow to import

        return Covariance(self._multipliers.problem, self._values, self._multipliers.flat)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_covariance"}  # factors do not pickle

    def __repr__(self) -> str:
        times = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in self.seconds.items())
        return (
            f"{self.status}: cost {self.initial_cost:.9g} -> {self.cost:.9g} in {self.nit} iterations\n"
            f"{self.message}\n"
            f"{self.method} with {self.linear_solver} on {self.target} in {self.dtype}; {times}"
        )
