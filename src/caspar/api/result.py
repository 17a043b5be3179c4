"""What a solve returns, and what a callback sees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from caspar.analysis.bound_multipliers import BoundMultipliers
from caspar.analysis.multipliers import Multipliers
from caspar.arrays import Kind, on_host
from caspar.compiler.lower.values import value_of
from caspar.errors import naming_shortages, warn
from caspar.execution.packing import join
from caspar.model.calculus import symbol_on_manifold
from caspar.model.expr import apply, asexpr
from caspar.model.geometry.group import Group
from caspar.model.symbols import Named, Symbol, find, in_terms_of

if TYPE_CHECKING:
    from caspar.api.origin import Origin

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
    #: Arrays of NumPy, or of CuPy if they are to go back as some `_kind` of array on a GPU.
    _values: Mapping[Named, Any]
    _kind: Kind | None = None
    _memory: Mapping[str, Any] = field(default_factory=dict)
    _declared: Mapping[Symbol, Any] = field(default_factory=dict)

    @naming_shortages
    def __getitem__(self, e: Any) -> Any:
        e = self._expression(e, "result[...]")
        return self._exported(self._values[e] if e in self._values else value_of(e, self._values))

    def _expression(self, e: Any, what: str) -> Any:
        return find(e, list(self._values), what) if isinstance(e, str) else in_terms_of(asexpr(e), self._values)

    def _exported(self, array: Any) -> Any:
        """A copy for the caller."""
        return self._kind.exported(array) if self._kind else np.array(array)[()]

    @cached_property
    def x(self) -> Any:
        """All unknowns as one flat array, in the order of the problem's `variables`."""
        parts = [self._values[x] for x in self._variables]
        return self._exported(join(parts, self._variables, self._kind and self._kind.gpu))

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
    _multipliers: Multipliers
    _origin: Origin

    @property
    def success(self) -> bool:
        return self.status is Status.converged

    def multiplier(self, constraint: Any) -> Any:
        """λ in cost + λ·(left - right), in the constraint's shape. Give the condition itself, or its name.

        For a symbol or a part of one, it is λ in cost + λ·(symbol - bound), of whichever bound holds each entry.
        """
        if picked := self._multipliers.entries(constraint):
            return self._exported(self._bound_multipliers.of_symbol(picked[0])[picked[1]])
        if bound := self._multipliers.bound(constraint):
            return self._exported(self._bound_multipliers.of(bound))
        return self._exported(self._multipliers.of_rows(constraint))

    @naming_shortages
    def covariance(self, symbol: Any) -> Any:
        """The block of (JᵀJ)⁻¹ for a symbol, a part of one or any expression, in its (tangent's) shape twice.

        For a cost other than least squares, it is the inverse Hessian. It is not scaled by the residuals' variance.
        What is fixed, or held by a bound or a constraint, does not vary. A rank-deficient problem raises.
        """
        if not self.success:
            warn(f"The solve ended as {self.status}, so this covariance is not that of a solution")
        return self._exported(self._covariance.of(self._varied(symbol, "covariance")))

    @naming_shortages
    def free_directions(self) -> Any:
        """The steps from here that change neither the cost nor any constraint. It prints them by name."""
        from caspar.analysis.gauge import free_directions
        from caspar.analysis.linearised import Linearised

        return free_directions(Linearised(self._origin.problem, {x: on_host(v) for x, v in self._values.items()}))

    def plot(self, path: Any = None) -> Any:
        """How the solve converged, as a figure of Matplotlib, saved if a path is given. `caspar.plots` has more."""
        from caspar.analysis.figures import convergence

        return convergence(self, path)

    def sensitivity(self, x: Any, p: Any) -> Any:
        """dx*/dp, of shape `x.shape + p.shape`, for a symbol or any expression x and a parameter p.

        Active constraints and bounds stay active. Points on a manifold have their tangent's shape.
        """
        from caspar.api.sensitivity import sensitivity  # which needs this module

        return self._exported(sensitivity(self, self._varied(x, "sensitivity"), p))

    @cached_property
    def _bound_multipliers(self) -> BoundMultipliers:
        return BoundMultipliers(self._origin, self._values, self._memory)

    def _varied(self, e: Any, what: str) -> Any:
        """What varies for e. For elements of a group that is their step δ in x @ exp(δ), however they were made."""
        if isinstance(e, Group) and symbol_on_manifold(e.data) is None:
            e = (e.like(apply("freeze", e.data)).inverse() @ e).log()
        return self._expression(e, what)

    @cached_property
    def _covariance(self) -> Any:
        from caspar.analysis.covariance import Covariance  # SciPy is slow to import

        values = {x: on_host(value) for x, value in self._values.items()}
        return Covariance(self._multipliers.problem, values, self._multipliers.of_constraints())

    def __getstate__(self) -> dict[str, Any]:
        remade = ("_covariance", "_bound_multipliers")  # factors and deep formulas do not pickle
        return {name: value for name, value in vars(self).items() if name not in remade}

    def _how(self) -> str:
        times = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in self.seconds.items())
        return f"{self.method} with {self.linear_solver} on {self.target} in {self.dtype}; {times}"

    def __repr__(self) -> str:
        costs = f"cost {self.initial_cost:.9g} -> {self.cost:.9g} in {self.nit} iterations"
        return f"{self.status}: {costs}\n{self.message}\n{self._how()}"
