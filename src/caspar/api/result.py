"""What a solve returns, and what a callback sees. Whatever costs time or imports is worked out when it is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from caspar.api.warm_start import WarmStart
from caspar.arrays import on_host
from caspar.backends.exchange import Kind
from caspar.compiler.picks import pick
from caspar.copies import copied
from caspar.errors import ModelError, naming_shortages, warn
from caspar.execution.data import Data
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import STATUS, Limits, RawResult, Status
from caspar.execution.packing import join
from caspar.execution.progress import TRACED
from caspar.model.complex import pairs
from caspar.model.expr import Expr, Wrapper, apply, asexpr
from caspar.model.proximal import refuse_proximal
from caspar.model.symbols import Named, Parameter, find, in_terms_of
from caspar.model.traversal import picked_from
from caspar.solvers.info import SolverInfo

if TYPE_CHECKING:
    from caspar.analysis.covariance import Covariance
    from caspar.analysis.linearised import Linearised
    from caspar.analysis.multipliers import Multipliers
    from caspar.analysis.summary import Summary

T = TypeVar("T")


@cache
def _module(name: str) -> Any:
    """One of `analysis`, imported on first use. An import statement would show in the time of an online step."""
    return import_module(f"caspar.analysis.{name}")


class ByName(dict[str, T]):
    """A dictionary whose entries are also attributes."""

    def __getattr__(self, name: str) -> T:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Step:
    """The point that a solve has reached. `step[e]` is the value there of any symbol or expression."""

    nit: int
    cost: float
    optimality: float
    #: The most by which any constraint is broken, in its own units.
    violation: float

    def __init__(self, info: SolverInfo, raw: RawResult, kind: Kind | None) -> None:
        """The arrays are NumPy's, or a GPU's if they are to go back as some `kind` of array there."""
        self._info, self._raw, self._kind = info, raw, kind
        #: The own values of the symbols that have fixed entries, by which a warm start sees which are new.
        self._declared = {x: x.value for x in info.with_fixed} if info.with_fixed else None
        _, nit, self.cost, self.initial_cost, self.optimality, self.violation, _ = raw.outcome
        self.nit = int(nit)

    @cached_property
    def _values(self) -> Mapping[Named, Any]:
        return self._raw.parameters | {x: self._raw.point[x] for x in self._info.problem.variables}

    def __getitem__(self, e: Any) -> Any:
        own, point = e.data if isinstance(e, Wrapper) and not isinstance(e, pairs.Complex) else e, self._raw.point
        if isinstance(own, Expr) and (x := picked_from(own)) is not None and x in point:
            if x is own:
                return self._exported(point[x])
            if not self._kind and (part := pick(own, point[x], Data(self._values))) is not None:
                return self._exported(part)
        return self._value_of(e)

    @naming_shortages
    def _value_of(self, e: Any) -> Any:
        written = e if isinstance(e, str) else pairs.asexpr(e)
        if (e := self._expression(pairs.packed(written), "result[...]")) in self._values:
            return self._exported(self._values[e])
        from caspar.compiler.lower.values import value_of

        return self._exported(pairs.unpacked(written, value_of(e, self._values)))

    def _expression(self, e: Any, what: str) -> Any:
        if isinstance(e, str):
            return find(e, list(self._values), what)
        return in_terms_of(self._sized(asexpr(e)), self._values)

    def _sized(self, e: Any) -> Any:
        """What e is in a problem that was compiled for the sizes of this solve."""
        sized = self._info.problem.sized
        return sized(e) if sized and isinstance(e, Expr) else e

    def _exported(self, array: Any) -> Any:
        """A copy for the caller."""
        if self._kind:
            return self._kind.exported(array)
        return copied(array) if type(array) is np.ndarray and array.ndim else np.array(array)[()]

    @cached_property
    def x(self) -> Any:
        """All unknowns as one flat array, in the order of the problem's `variables`."""
        variables = self._info.problem.variables
        return self._exported(join([self._raw.point[x] for x in variables], variables, self._kind and self._kind.gpu))

    def __repr__(self) -> str:
        return f"Step(nit={self.nit}, cost={self.cost:.9g}, optimality={self.optimality:.2g})"


class Result(Step):
    """The last accepted point, and how the solve went. Costs are the objective as written, in float64."""

    status: Status
    initial_cost: float

    def __init__(
        self, info: SolverInfo, raw: RawResult, kind: Kind | None, limits: Limits, seconds: tuple[float, float]
    ) -> None:
        Step.__init__(self, info, raw, kind)
        self.status, self._limits, self._seconds = STATUS[raw.outcome[0]], limits, seconds

    @property
    def success(self) -> bool:
        """Whether the status is `converged`."""
        return self.status is Status.converged

    @cached_property
    def message(self) -> str:
        """The measured value, its threshold and what to try."""
        from caspar.analysis.messages import message

        own = self if self.success else self._at_size
        return message(own._info, own._raw, self._limits)

    method = property(lambda self: self._raw.algorithm.method, doc="The method that ran.")
    linear_solver = property(lambda self: self._raw.algorithm.linear_solver, doc="How the last steps were found.")
    dtype = property(lambda self: self._raw.algorithm.dtype, doc="The precision of the last steps.")
    target = property(lambda self: self._info.target, doc="Where the solve ran.")
    memory_bytes = property(lambda self: self._raw.peak, doc="The peak on the target.")

    @cached_property
    def history(self) -> ByName[np.ndarray]:
        """`cost`, `seconds`, `optimality`, `violation` and `damping` at the start and after each iteration."""
        return ByName(zip(TRACED, self._raw.trace.reshape(-1, len(TRACED)).T.copy()))

    @cached_property
    def seconds(self) -> ByName[float]:
        """`compile`, `setup` and `solve`."""
        return ByName(compile=self._info.compile_seconds, setup=self._seconds[0], solve=self._seconds[1])

    def shifted(self, steps: int = 1) -> WarmStart:
        """A `warm_start` for so many stages later: the point and the multipliers move along the problem's horizon.

        The last stage is repeated. Unknowns that belong to no stage stay, and so do fixed entries.
        """
        own = self._at_size if self._info.problem.growing else self
        return WarmStart(own, own._raw.point, own._raw.memory, steps)

    def multiplier(self, constraint: Any) -> Any:
        """λ in cost + λ·(left - right), in the constraint's shape. Give the condition itself, or its name.

        For a symbol or a part of one, it is λ in cost + λ·(symbol - bound), of whichever bound holds each entry.
        """
        return self._exported(self._at_size._multipliers.of(constraint))

    @naming_shortages
    def covariance(self, symbol: Any, *, diagonal: bool = False) -> Any:
        """The block of (JᵀJ)⁻¹ for a symbol, a part of one or any expression, in its (tangent's) shape twice.

        A list gives the joint covariance, as a matrix. With `diagonal`, each row along the first axis has its own.
        For a cost other than least squares, it is the inverse Hessian. It is not scaled by the residuals' variance.
        What is fixed, or held by a bound or a constraint, does not vary. A rank-deficient problem raises.
        """
        if self.status is not Status.max_iterations or not self._info.problem.growing:  # online, that is the rule
            self._warn("this covariance is not that")
        joint = isinstance(symbol, list | tuple)
        if joint and (diagonal or not symbol):
            raise ModelError("A joint covariance needs a list of some unknowns, and has no `diagonal`")
        if self._raw.algorithm[:2] == ("lm", "ldlt") and (
            found := _module("kept_covariance").covariance(
                self._info, self._raw, symbol if joint else [symbol], diagonal
            )
        ):
            matrix, shape = found
            return self._exported(matrix if joint else matrix.reshape(shape + shape[diagonal:]))
        own = self._at_size
        asked = [own._varied(e, "covariance") for e in symbol] if joint else own._varied(symbol, "covariance")
        return self._exported(own._covariance.of(_module("quadratic_model").EachRow(asked) if diagonal else asked)[0])

    @naming_shortages
    def marginalize(self, prior: Any, drop: Any, onto: Any = None) -> dict[Parameter, np.ndarray]:
        """Values for a `Prior`'s parameters, with which it also stands for each row that reads an unknown in `drop`.

        The next solve is to leave out those unknowns and rows. The Prior's own unknowns are counted as they will be
        then, with the later rows of a symbol moved up. Or `onto` names those that they are now.
        """
        marginalize, rows = _module("marginals").marginalize, _module("marginal_rows")
        if not (self._info.problem.constraints or rows.is_concatenated(self._info)):
            with _module("kept_factor").FactorAt(self._info, self._raw) as factor:
                if factor:
                    return marginalize(rows.KeptElements(factor), prior, drop, onto)
        own = self._at_size
        return marginalize(rows.WholeJacobian(own._linearised(), own._info), prior, drop, onto)

    @naming_shortages
    def summary(
        self,
        *quantities: Any,
        level: float = 0.95,
        absolute_sigma: bool = False,
        errordef: float | None = None,
        **named: Any,
    ) -> Summary:
        """A table of the unknowns, or of the symbols and expressions given, with standard errors and intervals.

        For least squares the noise is estimated from the residuals, unless `absolute_sigma` says that it is 1.
        Any other cost is taken for a negative log-likelihood. `errordef` says instead how much the cost rises at one
        standard error: 1 for χ², and 0.5 for a negative log-likelihood. A keyword names its quantity's rows.
        """
        from caspar.analysis.summary import summarise

        asked, own = [], self._at_size
        for name, e in [*(("", e) for e in quantities), *named.items()]:
            parts = {name: e}
            if isinstance(e, pairs.Complex):
                parts = {f"{name or e}.real": e.real, f"{name or e}.imag": e.imag}
            asked += [(label, own._varied(part, "summary")) for label, part in parts.items()]
        summary = summarise(own._linearised(), own._covariance, asked, level, absolute_sigma, errordef)
        if failure := self._failure():
            summary.notes.insert(0, note := f"{failure}, so these errors are not those of a solution")
            warn(note)
        return summary

    @naming_shortages
    def free_directions(self) -> Any:
        """The steps from here that change neither the cost nor any constraint. It prints them by name."""
        from caspar.analysis.gauge import free_directions

        return free_directions(self._at_size._linearised())

    def plot(self, path: Any = None) -> Any:
        """How the solve converged, as a figure of Matplotlib, saved if a path is given. `caspar.plots` has more."""
        from caspar.analysis.figures import convergence

        return convergence(self, path)

    def sensitivity(self, x: Any, p: Any) -> Any:
        """dx*/dp, of shape `x.shape + p.shape`, for a symbol or any expression x and a parameter p.

        Active constraints and bounds stay active. Points on a manifold have their tangent's shape.
        """
        from caspar.analysis.sensitivity import sensitivity

        self._warn("the sensitivity is not that")
        own = self._at_size
        return self._exported(sensitivity(own._info, own._solution(), own._varied(x, "sensitivity"), p))

    def _warn(self, what: str) -> None:
        if failure := self._failure():
            warn(f"{failure}, so {what} of a solution")

    @property
    def _at_size(self) -> Result:
        """The same, of a problem whose unknowns have the sizes of this solve."""
        return self._twin if self._info.problem.growing else self

    @cached_property
    def _twin(self) -> Result:
        from caspar.compiler.sizing import Sized, renamed

        info, point = self._info.derivatives.get(Sized), self._raw.point
        if info is None or not info.problem.sized.fits(point):
            problem = Sized(self._info.problem, point).problem
            info = replace(self._info, problem=problem, smooth=problem, derivatives={}, shifts={}, kept=None)
            self._info.derivatives[Sized] = info
        raw = self._raw._replace(point=renamed(point, info.problem.sized.twins))
        return Result(info, raw, self._kind, self._limits, self._seconds)

    def _failure(self) -> str:
        """Says what has not converged, if anything."""
        return "" if self.success else f"The solve ended as {self.status}"

    def _solution(self) -> Inputs:
        from caspar.analysis.forms import solution_of

        return solution_of(self._info, self._raw.parameters | self._raw.point, self._raw.memory, self._kind)

    def _varied(self, e: Any, what: str) -> Any:
        """What varies for e. For elements of a group that is their step δ in x @ exp(δ), however they were made.

        Their `data` is plain numbers, even where it is the symbol itself.
        """
        from caspar.model.calculus import symbol_on_manifold
        from caspar.model.geometry.group import GroupManifold

        if isinstance(e, Wrapper) and symbol_on_manifold(e.data) is None:
            e = (e.like(apply("freeze", e.data)).inverse() @ e).log()
        elif isinstance(e, Expr) and (symbol := symbol_on_manifold(e)) is not None:
            e = e + 0 if isinstance(symbol.manifold, GroupManifold) else e
        return self._expression(e, what)

    @cached_property
    def _multipliers(self) -> Multipliers:
        from caspar.analysis.multipliers import Multipliers

        return Multipliers(self._info, self._raw.parameters | self._raw.point, self._raw.memory)

    @cached_property
    def _covariance(self) -> Covariance:
        from caspar.analysis.covariance import Covariance

        return Covariance(self._info, self._solution())

    def _linearised(self) -> Linearised:
        from caspar.analysis.linearised import Linearisation, Linearised

        refuse_proximal(self._info.problem.formulas)
        return Linearised(Linearisation.of(self._info), {x: on_host(value) for x, value in self._values.items()})

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("_covariance", "_multipliers", "_twin")}

    def _how(self) -> str:
        times = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in self.seconds.items())
        return f"{self.method} with {self.linear_solver} on {self.target} in {self.dtype}; {times}"

    def __repr__(self) -> str:
        costs = f"cost {self.initial_cost:.9g} -> {self.cost:.9g} in {self.nit} iterations"
        return f"{self.status}: {costs}\n{self.message}\n{self._how()}"
