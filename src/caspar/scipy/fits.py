"""Least squares for the calls of a function. Solvers are kept, and found again by the structure of a call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from struct import Struct, pack
from typing import Any

import numpy as np

from caspar.analysis.linearised import Linearisation
from caspar.api.function import function
from caspar.api.problem import Problem
from caspar.api.result import Result
from caspar.api.solver import Solver
from caspar.compiler.lower.values import evaluator, value_of
from caspar.errors import CasparError
from caspar.execution.express import Express
from caspar.execution.outcome import Status
from caspar.model.complex.pairs import Complex, packed
from caspar.model.losses import least_squares
from caspar.model.symbols import Parameter, Symbol
from caspar.model.traversal import replace
from caspar.scipy.calls import Call, Formula, call_in_full, call_of
from caspar.scipy.settings import LOSSES, Settings
from caspar.scipy.tracing import agrees, probe
from caspar.solvers.choose import INVERSE

#: So many solvers are kept; and for each so many workspaces, which hold so many bytes of data in all.
MOST_FITS, MOST_WORKSPACES, MOST_BYTES = 64, 32, 1 << 24
#: Up to so many unknowns the normal equations are dense, and up to so many entries a Jacobian is.
FEW_UNKNOWNS, DENSE_ENTRIES = 32, 10_000_000


@dataclass(slots=True)
class DataSet:
    """The residuals are weights · (function - observed). Those two are the bytes of float64, and may be None."""

    function: Callable[[Any], Any]
    start: np.ndarray
    observed: bytes | None = None
    weights: bytes | None = None

    def call(self) -> Call:
        return call_of(self.function, self.start, None if self.observed is None else len(self.observed) // 8)


@dataclass(slots=True)
class Solution:
    x: np.ndarray
    cost: float
    nit: int
    #: (JᵀJ)⁻¹ at x, if the solver has left it. It is NaN if that had too few digits.
    inverse: np.ndarray | None
    #: The whole result, if the solve was watched or met with trouble.
    result: Result | None = None

    @property
    def success(self) -> bool:
        return self.result is None or self.result.success


_ONE, _ZERO = pack("d", 1), pack("d", 0)
_fits: dict[Hashable, Fit] = {}


def fit_for(data: DataSet, call: Call, settings: Settings, checked: bool = False) -> tuple[Fit, Call]:
    """The solver of a call. A new one is first checked against the function, and may need the call traced in full."""
    key = call.structure, data.observed is None, settings.loss, settings.bounds is None
    if (fit := _fits.get(key)) is None:
        if not (checked or (call.elementwise and _is_faithful(data, call, settings))):
            call = call_in_full(
                data.function, data.start, None if data.observed is None else call.rows, _unit(data, call)
            )
            return fit_for(data, call, settings, checked=True)
        fit = Fit(call, data.observed is not None, settings)
        for oldest in list(_fits)[: -MOST_FITS + 1]:
            _fits.pop(oldest, None)
        if not callable(settings.loss):  # what such a loss reads may change
            _fits[key] = fit
    return fit, call


def _unit(data: DataSet, call: Call) -> float:
    """The size of the smallest data, so that a check sees differences in picoamperes too."""
    sizes = (abs(np.frombuffer(content)).max(initial=0) for content in [data.observed or b"", *call.arrays])
    return min([1.0, *(size for size in sizes if size > 0)])


def _is_faithful(data: DataSet, call: Call, settings: Settings) -> bool:
    with suppress(CasparError, AttributeError):
        value, parts, x, numbers, arrays = call.formula()
        point = probe(data.start, *settings.bounds or (-np.inf, np.inf))
        values = {x: point, numbers: np.array(call.numbers, float)} | dict(zip(arrays, map(np.frombuffer, call.arrays)))
        return agrees(
            lambda: value_of(value, values) @ [1, 1j] if parts > 1 else value_of(value, values),
            data.function,
            point,
            _unit(data, call),
        )
    return False


def capacity(rows: int) -> int:
    """Lengths are rounded up by at most an eighth, so that a few workspaces serve them all."""
    step = 1 << max(3, rows.bit_length() - 4)
    return -(-rows // step) * step


class Fit:
    def __init__(self, call: Call, observed: bool, settings: Settings) -> None:
        formula: Formula = call.formula()
        n, self._elementwise, shape = formula.x.size, call.elementwise, (None if call.elementwise else call.rows,)
        #: How many unknowns there are, and how many real residuals in each row.
        self.n, self.parts = n, formula.parts
        ends = [Parameter(name, n) for name in ("lower", "upper") if settings.bounds]
        self.x, scale = (
            Symbol("x", n, lower=ends[0] if ends else None, upper=ends[1] if ends else None),
            Parameter("f_scale"),
        )
        weights, targets = Parameter("weights", shape), [Parameter("ydata", shape)] * observed
        value: Any = replace([formula.value], {formula.x: self.x})[0]
        value = Complex(value[..., 0], value[..., 1]) if self.parts > 1 else value
        self.residuals = packed(weights * (value - targets[0] if observed else value))
        self._loss_of = settings.loss if callable(settings.loss) else LOSSES[settings.loss]
        self.loss = self._loss_of(scale)
        self._problem = Problem(least_squares(self.residuals, self.loss), variables=[self.x])
        self._parameters = [formula.numbers, scale, *ends, weights, *targets, *formula.arrays]
        few = n <= FEW_UNKNOWNS or call.elementwise
        self.solver = self._compile({"linear_solver": "cholesky", INVERSE: self.loss is None} if few else {})
        self._has_express = few and Express.suits(self.solver._executable)
        self._pack = Struct(f"{len(call.numbers)}d").pack
        self._workspaces: dict[int, tuple[Express, np.ndarray | None]] = {}
        self._lock = threading.Lock()

    def _compile(self, options: dict[str, Any]) -> Solver:
        return self._problem.compile(dtype="float64", method="lm", options=options)

    @cached_property
    def _by_qr(self) -> Solver:
        return self._compile({"linear_solver": "qr"})

    def contents(self, data: DataSet, call: Call, settings: Settings, rows: int) -> list[bytes]:
        """The bytes of each parameter. Rows that are added repeat the last, with no weight."""
        more, weights = rows - call.rows, data.weights or _ONE * call.rows
        contents = [self._pack(*call.numbers), *settings.contents, weights + _ZERO * more]
        for column in call.arrays if data.observed is None else (data.observed, *call.arrays):
            contents.append(column + column[-8:] * more)
        return contents

    def _arrays(self, contents: Sequence[bytes]) -> dict[Any, np.ndarray]:
        return {x: np.frombuffer(own).reshape(_shape(x)) for x, own in zip(self._parameters, contents)}

    def _used(self, values: dict[Any, np.ndarray]) -> dict[Any, np.ndarray]:
        return {x: values[x] for x in self.solver.parameters}

    def solve(self, data: DataSet, call: Call, settings: Settings, watch: Any = None) -> Solution:
        rows = capacity(call.rows) if self._elementwise else call.rows
        contents = self.contents(data, call, settings, rows)
        if self._has_express and not (watch or settings.verbose > 1) and self._lock.acquire(False):
            try:
                space, inverse = self._workspaces.get(rows) or self._workspace(rows, contents)
                if outcome := space.run(contents, data.start, settings.limits(self.solver)):
                    return Solution(space.x.copy(), outcome[0], outcome[1], None if inverse is None else inverse.copy())
            finally:
                self._lock.release()
        return self._in_full(data.start, self._used(self._arrays(contents)), settings, watch)

    def _workspace(self, rows: int, contents: list[bytes]) -> tuple[Express, np.ndarray | None]:
        """With the place of its (JᵀJ)⁻¹."""
        if len(self._workspaces) >= min(MOST_WORKSPACES, MOST_BYTES // sum(map(len, contents))):
            self._workspaces.clear()
        space = Express(self.solver._executable, self._arrays(contents))
        self._workspaces[rows] = space, None if self.loss else space.memory[INVERSE].reshape(self.n, self.n)
        return self._workspaces[rows]

    def _in_full(self, start: np.ndarray, params: Any, settings: Settings, watch: Any) -> Solution:
        """Where the normal equations lack the digits, QR goes on from their last point."""
        max_iter, tol, *_ = settings.limits(self.solver)
        arguments = {"params": params, "tol": tol, "callback": watch, "verbose": settings.verbose > 1}
        result = self.solver.solve(start, max_iter=max_iter, **arguments)
        nit = result.nit
        if result.status == Status.stalled and result.linear_solver == "cholesky":
            result = self._by_qr.solve(result.x, max_iter=max_iter - nit, **arguments)
            nit += result.nit
        return Solution(result.x, result.cost, nit, None, result)

    def solve_batch(self, members: Sequence[tuple[DataSet, Call]], settings: Settings) -> list[Solution]:
        rows = max(call.rows for _, call in members)
        contents = [self.contents(data, call, settings, rows) for data, call in members]
        values, (max_iter, tol, *_) = {}, settings.limits(self.solver)
        for x, own in zip(self._parameters, zip(*contents)):
            shared = own.count(own[0]) == len(own)
            flat = np.frombuffer(own[0] if shared else b"".join(own))
            values[x] = flat.reshape(_shape(x) if shared else (len(own), *_shape(x)))
        starts = np.array([data.start for data, _ in members])
        batch = self.solver.solve_batch(starts, params=self._used(values), max_iter=max_iter, tol=tol)
        inverses = batch._raw.memory.get(INVERSE)
        inverses = [None] * len(batch) if inverses is None else inverses.reshape(-1, self.n, self.n)
        found = map(Solution, batch.x, batch.cost.tolist(), batch.nit.tolist(), inverses)
        return [own if ok else self.solve(*member, settings) for own, ok, member in zip(found, batch.success, members)]

    @cached_property
    def _dense(self) -> Callable[..., Any]:
        outputs = [self.residuals, self.residuals.jacobian(self.x)]
        return function([self.x, *self._parameters], outputs, target=self.solver.target)

    @cached_property
    def _sparse(self) -> Callable[[Any], Any]:
        return Linearisation.of(self.solver._info).of_expression(self.residuals)

    @cached_property
    def loss_slopes(self) -> Callable[[np.ndarray, float], list[np.ndarray]]:
        """The first and second derivatives of the loss, at some squares and a scale."""
        squares, scale, shift = Parameter("squares", (None,)), Parameter("f_scale"), Symbol("shift")
        first = self._loss_of(scale)(squares + shift).jacobian(shift)
        run = evaluator([first, first.jacobian(shift)])
        return lambda s, a: run({squares: s, scale: np.array(a, float), shift: np.zeros(())})

    def linearise(self, x: np.ndarray, data: DataSet, call: Call, settings: Settings) -> tuple[np.ndarray, Any]:
        """The residuals and their Jacobian, which is sparse if it is large or the caller has said so."""
        rows = capacity(call.rows) if self._elementwise else call.rows
        values = self._arrays(self.contents(data, call, settings, rows))
        if settings.sparse or (len(x) > FEW_UNKNOWNS and rows * len(x) > DENSE_ENTRIES):
            residuals, jacobian = self._sparse({self.x: x} | values)
        else:
            residuals, jacobian = self._dense(x, *values.values())
            jacobian = jacobian.reshape(-1, self.n)
        return residuals.ravel()[: self.parts * call.rows], jacobian[: self.parts * call.rows]


def _shape(x: Parameter) -> tuple[int, ...]:
    return (-1,) if None in x.shape else x.shape
