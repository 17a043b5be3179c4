"""`Solver`: the whole pipeline, from an objective to a compiled program, and from data to a result."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np

from caspar.api import verdict
from caspar.api.multipliers import Multipliers
from caspar.api.options import checked_options, precision, threshold, whole_number
from caspar.api.result import ByName, Result, Step
from caspar.api.start import start_of
from caspar.api.watch import live_display, run_watched
from caspar.backends.choose import backend_for
from caspar.errors import ModelError
from caspar.graph.node import F32, building
from caspar.model.constraints import Formulation
from caspar.model.expr import Constant, walk
from caspar.model.symbols import Named, Symbol, assign
from caspar.program.language import Program
from caspar.solvers.choose import check_method, method_for
from caspar.solvers.progress import CANCEL, FILLED, TRACED, Progress, Reason
from caspar.terms.data import Data
from caspar.terms.setup import Binding, Setup


class Solver:
    """A compiled problem; see `Problem.compile`. It can be solved again and again with new starts and parameters."""

    def __init__(
        self,
        problem: Formulation,
        target: str,
        device: int | str,
        dtype: Any,
        method: str,
        options: Mapping[str, Any] | None,
    ) -> None:
        began, real = perf_counter(), precision(dtype)
        check_method(method)
        if not any(symbol.size for symbol in problem.variables):
            raise ModelError("The problem has no unknowns: it needs a Symbol")
        for x in problem.parameters:
            if isinstance(x, Symbol) and x.value is None:
                raise ModelError(f"{x.name!r} is not among the variables, so it acts as a parameter and needs a value")
        self.variables, self.options = list(problem.variables), checked_options(options)
        self._problem, self._device = problem, device
        with building():
            self._method = method_for(problem, method or "auto", self.options)
            self._backend = backend_for(target, device, self.options, self._method.prefers_gpu())
            self._setup = Setup(self._method.model.lowering.equal_sizes)
            with Program(self._backend.lanes) as self._program:
                self._progress = Progress()
                self._method.stage(self._progress, self._setup, self._backend, real)
            self._executable = self._backend.compile(self._program)
        self.method, self.target = self._method.name, self._backend.name
        self.dtype = "float32" if real == F32 else "float64"
        self._lock, self._cancelled = threading.RLock(), threading.Event()
        self._solving = False
        self._control: np.ndarray | None = None
        self._variants: dict[str, Solver] = {}
        self._compile_seconds = perf_counter() - began

    def cancel(self) -> None:
        """From another thread: end the running solve at its last accepted point."""
        self._cancelled.set()
        if (control := self._control) is not None:
            control[CANCEL] = 1
        for variant in list(self._variants.values()):
            variant.cancel()

    def solve(
        self,
        x0: Any = None,
        *,
        params: Mapping[Any, Any] | None = None,
        method: str | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        tol_grad: float | None = None,
        time_limit: float | None = None,
        callback: Callable[[Step], Any] | None = None,
        warm_start: Result | None = None,
        verbose: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> Result:
        """Minimise from `x0`, a flat array or a dictionary. It and `params` hold for this call only.

        `tol` bounds the scaled optimality, and `tol_grad` also requires a small gradient. `time_limit` is in seconds.
        `callback` sees each iteration, and cancels by returning True. `warm_start` is an earlier result to start from.
        """
        check_method(method)
        solver = self._variant(
            self.method if method in (None, "auto") else method, self.options | checked_options(options)
        )
        default_iterations, default_tol = solver._method.defaults
        limits = verdict.Limits(
            default_iterations if max_iter is None else whole_number(max_iter, "max_iter", 0),
            threshold(tol, "tol", default_tol),
            threshold(tol_grad, "tol_grad", math.inf),
            threshold(time_limit, "time_limit", math.inf),
        )
        if callback is not None and not callable(callback):
            raise ModelError(f"`callback` must be a function of one argument; got {callback!r}")
        solver._backend.check()
        with solver._turn():
            began = perf_counter()
            solver._cancelled.clear()
            given = Data(assign(params, self._problem.parameters, "params"))
            values = {x: given.array(x) for x in self._problem.parameters}
            start = start_of(self.variables, solver._method.model.bounds, x0, warm_start, values)
            memory = warm_start._memory if isinstance(warm_start, Result) else {}
            return solver._solve(values, start, memory, limits, callback, verbose, began)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """There is one workspace, so threads take turns, and a solve cannot start inside another."""
        with self._lock:
            if self._solving:
                raise ModelError("A callback cannot use the solver that called it. Compile a second one")
            self._solving = True
            try:
                yield
            finally:
                self._solving = False

    def _variant(self, method: Any, options: dict[str, Any]) -> Solver:
        """The same problem by another method or with other options. The latest for each method is kept."""
        variant = self if (method, options) == (self.method, self.options) else self._variants.get(method)
        if variant is None or variant.options != options:
            variant = Solver(self._problem, self.target, self._device, self.dtype, method, options)
            self._variants[method] = variant
        return variant

    def _solve(
        self,
        values: dict[Named, np.ndarray],
        start: dict[Named, np.ndarray],
        memory: Mapping[str, np.ndarray],
        limits: verdict.Limits,
        callback: Callable[[Step], Any] | None,
        verbose: bool,
        began: float,
    ) -> Result:
        bound = self._setup.bind(self._program, self._executable, self._backend, values)
        space, progress, method = bound.space, self._progress, self._method
        space.clear_variables()
        space[progress.max_iter], space[progress.time_limit] = limits.max_iter, limits.time_limit
        space[progress.tol], space[progress.tol_grad] = limits.tol, limits.tol_grad
        space[progress.stepwise] = callback is not None
        with space.memory.active():
            method.load(bound, start, memory)
        constant = method.constant(values)
        ready = perf_counter()

        def point() -> dict[Named, np.ndarray]:
            with space.memory.active():
                return dict([*values.items(), *start.items(), *method.fetch(bound).items()])

        def after_step(nit: int, row: np.ndarray) -> None:
            cost, _, optimality, violation, _ = map(float, row)
            step = Step(
                nit=nit,
                cost=cost,
                optimality=optimality,
                violation=violation,
                _variables=self.variables,
                _values=point(),
            )
            if callback is not None and callback(step):
                self.cancel()

        trace = self._iterate(bound, constant, after_step if callback else None, verbose)
        history = ByName(zip(TRACED, trace.T.copy()))
        cost, nit = float(history["cost"][-1]), len(trace) - 1
        reason = Reason(int(space[progress.reason])) if math.isfinite(cost) else Reason.NOT_FINITE
        optimality = 0.0 if reason == Reason.ROUNDING else float(history["optimality"][-1])
        violation, reached = float(history["violation"][-1]), point()
        with space.memory.active():
            memory = method.remember(bound)
        multipliers = Multipliers(self._problem, reached, memory["multipliers"])
        if reason == Reason.NOT_FINITE:
            arrays = [e for e in walk(self._problem.formulas) if isinstance(e, Constant | Named)]
            what = "cost" if not math.isfinite(cost) else "gradient" if math.isfinite(violation) else "constraint"
            message = verdict.not_finite_message(what, nit, arrays, values | start)
        else:
            message = verdict.message(reason, limits, optimality, violation, space[progress.gradient])
            if reason in (Reason.INFEASIBLE, Reason.STALLED, Reason.MAX_ITERATIONS) and violation > limits.tol:
                message += f" Broken: {multipliers.conflict()}"
        if (
            self.dtype == "float32"
            and method.linear_solver in ("schur", "pcg")
            and reason in (Reason.STALLED, Reason.NOT_FINITE)
        ):
            message += ' Also, float32 may lack the range or the digits for this data: try dtype="float64".'
        return Result(
            _variables=self.variables,
            _values=reached,
            _memory=memory,
            _multipliers=multipliers,
            violation=violation,
            status=verdict.STATUS[reason],
            message=message,
            nit=nit,
            cost=cost,
            initial_cost=float(history["cost"][0]),
            optimality=optimality,
            method=self.method,
            linear_solver=method.linear_solver,
            target=self.target,
            dtype=self.dtype,
            history=history,
            seconds=ByName(compile=self._compile_seconds, setup=ready - began, solve=perf_counter() - ready),
            memory_bytes=space.memory.peak,
        )

    def _iterate(
        self, bound: Binding, constant: float, after_step: Callable[[int, np.ndarray], None] | None, verbose: bool
    ) -> np.ndarray:
        """Run to the end, and return the trace. It is one launch, unless a callback or a full trace makes it pause."""
        space, progress = bound.space, self._progress
        control = self._control = space.arrays[progress.control]
        table, is_cost = space.arrays[progress.trace].reshape(-1, len(TRACED)), np.array(TRACED) == "cost"
        control[CANCEL] = 0
        if self._cancelled.is_set():
            control[CANCEL] = 1
        rows: list[np.ndarray] = []

        def filled() -> np.ndarray:
            return (table[: int(control[FILLED])] + constant * is_cost) * np.where(is_cost, self._problem.sign, 1)

        with live_display(verbose) as show:
            while space[progress.reason] == Reason.RUNNING:
                control[FILLED] = 0
                run_watched(space.run, self.cancel, lambda: show(len(rows), filled()))
                new = filled()
                show(len(rows), new)
                rows.extend(new)
                if after_step and len(new) and len(rows) > 1:
                    after_step(len(rows) - 1, rows[-1])
                self._method.reconsider(bound)
        return np.array(rows)
