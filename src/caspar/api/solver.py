"""`Solver`: the front door, from a formulation to a compiled program, and from arguments to a result."""

from __future__ import annotations

import logging
import math
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np

from caspar.analysis import observers
from caspar.api.batch_result import BatchResult
from caspar.api.batches import Batches
from caspar.api.compiled import Compiled
from caspar.api.debugging import checking
from caspar.api.derivative_free import DerivativeFree
from caspar.api.escalation import Escalating
from caspar.api.executors import spread_over
from caspar.api.explanation import Explanation, explain
from caspar.api.inputs import Inputs, on_a_gpu, read_inputs
from caspar.api.listing import Listing
from caspar.api.options import checked_options, precision, refuse_unused, threshold, whole_number
from caspar.api.origin import Origin
from caspar.api.result import Result, Step
from caspar.api.saved import save
from caspar.api.single import Single
from caspar.api.verdict import Limits
from caspar.arrays import on_host
from caspar.backends.choose import backend_for, has_gpu
from caspar.errors import ModelError, naming_shortages
from caspar.execution.progress import Role
from caspar.execution.watch import Interrupt
from caspar.ir.scalar.node import F32, building
from caspar.model.constraints import Formulation
from caspar.model.expr import asexpr
from caspar.model.symbols import Symbol
from caspar.outputs import FileName
from caspar.solvers.choose import check_method, method_for

#: From so many unknowns in all members on, `auto` takes a GPU for a batch.
GPU_BATCH = 200_000
log = logging.getLogger("caspar")


class Solver:
    """A compiled problem; see `Problem.compile`. It can be solved again and again with new starts and parameters.

    It pickles as its model and settings, and is compiled again where it is loaded.
    """

    @naming_shortages
    def __init__(
        self,
        problem: Formulation,
        target: str,
        device: int | str,
        dtype: Any,
        method: str,
        options: Mapping[str, Any] | None,
        defaults: Mapping[str, Any],
        demanded: Mapping[str, Any] | None = None,
    ) -> None:
        """The `demanded` options must act. Others are defaults, or were given for another method."""
        began, real = perf_counter(), precision(dtype)
        check_method(method)
        if not any(symbol.size for symbol in problem.variables):
            raise ModelError("The problem has no unknowns: it needs a Symbol")
        for x in problem.parameters:
            if isinstance(x, Symbol) and x.value is None:
                raise ModelError(f"{x.name!r} is not among the variables, so it acts as a parameter and needs a value")
        self.variables = Listing(problem.variables, "Compile a new Problem")
        self.parameters = Listing(problem.parameters, "Compile a new Problem")
        self.options = checked_options(options)
        with building():
            chosen = method_for(problem, method or "auto", self.options)
            backend = backend_for(target, device, self.options, chosen.prefers_gpu())
            self._compiled = Compiled(chosen, backend, real, Role.ATTENDED)
        refuse_unused(demanded or {}, chosen, backend.gpu is not None)
        self.method, self.target, self.dtype = chosen.name, backend.name, chosen.dtype
        self._precision = "float32" if real == F32 else "float64"
        settings = self.method, chosen.linear_solver, self.target, device, self.dtype, self.options
        self._origin = Origin(problem, chosen.problem, *settings, perf_counter() - began)
        self._asked, self._token, self._turn, self._interrupt = target, uuid.uuid4(), _Turn(), Interrupt()
        kind = DerivativeFree if chosen.by_host else Escalating if chosen.fallbacks else Single
        self._single = kind(self._compiled, self._origin, self._interrupt)
        self._batches = Batches(self._single, partial(method_for, problem, self.method, self.options))
        self._given, self._debug, self._wished = defaults, defaults.get("debug", False), method or "auto"
        own = Limits(*chosen.defaults, math.inf, math.inf)._asdict()
        self._defaults = Limits(*(defaults.get(name, value) for name, value in own.items()))
        observers.process.latest = weakref.ref(self)
        if profile := observers.profile.get():
            profile.compile_seconds += self._origin.compile_seconds
        log.info("Compiled %s with %s for %s in %.2f s", *settings[:3], self._origin.compile_seconds)
        self._variants: dict[tuple[str, str], Solver] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        options = {name: value for name, value in self.options.items() if name != "stream"}
        settings = self._asked, self._origin.device, self._precision, self.method, options, self._given
        return Solver, (self._origin.problem, *settings)

    @naming_shortages
    def save(self, path: FileName) -> None:
        """Write the model, with its parameters' values, and the settings. `caspar.load` compiles it again."""
        names = "target", "device", "dtype", "method", "options", "defaults"
        save(path, self._origin.problem, dict(zip(names, self.__reduce__()[1][1:])))

    @naming_shortages
    def export(self, folder: FileName, format: str = "c", *, name: str = "solver", target: str | None = None) -> None:
        """Write a project that needs no Python: for CMake, or with "onnx" for ONNX Runtime. `name` prefixes its API.

        `target` is "cpu" or "cuda", by default this solver's. Exporting for a GPU needs none.
        """
        from caspar.api.exporting import export

        export(self, folder, format, name, target)

    def explain(self, *, params: Mapping[Any, Any] | None = None) -> Explanation:
        """The terms that were found, what was chosen and why, and the memory needed. It allocates none of that."""
        problem, bound = self._origin.problem, self._compiled.setup.binding
        used = {x: np.array(on_host(bound.data.values[x])) for x in problem.parameters if bound and x.value is None}
        parameters = read_inputs(problem, None, used if params is None else params, None, None, batch=False).parameters
        return explain(self._compiled, self._origin, parameters, {"target": self._asked, "method": self._wished})

    def source(self) -> str:
        """The generated C or CUDA. For the interpreter, it is the C of the same program."""
        return self._compiled.backend.source(self._compiled.program)

    @cached_property
    def _timed(self) -> Single:
        began, origin = perf_counter(), self._origin
        with building():
            method = method_for(origin.problem, self.method, self.options)
            compiled = Compiled(method, self._compiled.backend, precision(self._precision), Role.ATTENDED, timed=True)
        observers.profile.get().compile_seconds += perf_counter() - began
        return type(self._single)(compiled, replace(origin, smooth=method.problem, derivatives={}), self._interrupt)

    def cancel(self) -> None:
        """From another thread: end the running solve or batch at the last accepted points."""
        self._interrupt.cancel()
        for variant in list(self._variants.values()):
            variant.cancel()

    @naming_shortages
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
        solver = self._variant(method, self.target, options) if method is not None or options is not None else self
        limits, backend = solver._limits(max_iter, tol, tol_grad, time_limit, callback), solver._compiled.backend
        backend.check()
        with solver._turn:
            profile, debug = observers.profile.get(), observers.process.debug or self._debug
            single, began = solver._timed if profile else solver._single, perf_counter()
            solver._interrupt.clear()
            loop = None if x0 is not None or callback or verbose or profile or debug else single.control_loop
            if loop and (result := loop.solve(params, warm_start, limits, began)):
                return result
            inputs = read_inputs(self._origin.problem, x0, params, warm_start, backend.gpu, batch=False)
            result = single.solve(inputs, limits, checking(single, callback) if debug else callback, verbose, began)
            if result.status == "not_finite" and not result.nit and self._origin.problem.guards:
                inputs.start = solver._into_domain(inputs)
                result = single.solve(inputs, limits, callback, verbose, began)
            if profile:
                profile.add_solve(single, result)
            log.debug("%s after %d iterations, at a cost of %.9g", result.status, result.nit, result.cost)
            return result

    def _into_domain(self, inputs: Inputs) -> dict[Any, Any]:
        """A point near the start at which the guards hold, so that the cost is defined. A loose solve stays inside."""
        problem = self._origin.problem
        distance = sum(((x - on_host(inputs.start[x])) ** 2).sum() for x in problem.variables)
        guards = Formulation(asexpr(distance), problem.variables, problem.guards, problem.bounds)
        params = {x: inputs.parameters[x] for x in guards.parameters}
        inside = Solver(guards, "auto", 0, "float64", "auto", None, {}).solve(inputs.start, params=params, tol=1e-2)
        return {x: inside._values[x] for x in problem.variables}

    @naming_shortages
    def solve_batch(
        self,
        x0: Any = None,
        *,
        params: Mapping[Any, Any] | None = None,
        executor: Any = None,
        history: bool = False,
        method: str | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        tol_grad: float | None = None,
        time_limit: float | None = None,
        callback: Callable[[BatchResult], Any] | None = None,
        warm_start: Result | None = None,
        verbose: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> BatchResult:
        """Solve many problems at once. A value with one more leading axis than its symbol varies; others are shared.

        `executor` is a Dask client or a `concurrent.futures.Executor`, whose workers share out the members. `history`
        keeps each one's iterations. `time_limit` is for the whole batch, and `callback` sees each chunk of members.
        """
        began, problem = perf_counter(), self._origin.problem
        backend = self._placed(method, options, on_a_gpu(x0, params, warm_start))._compiled.backend
        backend.check()
        inputs = read_inputs(problem, x0, params, warm_start, backend.gpu, batch=True)
        solver = self._for_batch(method, options, inputs) if executor is None else self._placed(method, options, False)
        limits, batches = solver._limits(max_iter, tol, tol_grad, time_limit, callback), solver._batches
        with solver._turn:
            solver._interrupt.clear()
            if not inputs.count():
                return batches.empty(inputs, limits, history)
            if executor is None:
                chunks = batches.plan(inputs, limits, history, callback is not None)
            else:
                chunks = spread_over(executor, solver, inputs, limits, history)
            result = batches.collect(chunks, inputs, limits, callback, verbose, began)
            if profile := observers.profile.get():
                profile.add_whole("a batch, as a whole", result.seconds.solve)
            return result

    def _for_batch(self, method: Any, options: Mapping[str, Any] | None, inputs: Inputs) -> Solver:
        large = inputs.count() * sum(x.size for x in self.variables) >= GPU_BATCH
        return self._placed(method, options, large or inputs.kind is not None)

    def _placed(self, method: Any, options: Mapping[str, Any] | None, wants_gpu: bool) -> Solver:
        moves = self._asked == "auto" and wants_gpu and has_gpu(self._origin.device)
        return self._variant(method, "cuda" if moves else self.target, options)

    def _limits(self, max_iter: Any, tol: Any, tol_grad: Any, time_limit: Any, callback: Any) -> Limits:
        if callback is not None and not callable(callback):
            raise ModelError(f"`callback` must be a function of one argument; got {callback!r}")
        if max_iter is tol is tol_grad is time_limit is None:
            return self._defaults
        default = self._defaults
        return Limits(
            default.max_iter if max_iter is None else whole_number(max_iter, "max_iter", 0),
            threshold(tol, "tol", default.tol),
            threshold(tol_grad, "tol_grad", default.tol_grad),
            threshold(time_limit, "time_limit", default.time_limit),
        )

    def _variant(self, method: Any, target: str, options: Mapping[str, Any] | None) -> Solver:
        """The same problem with other settings. The latest for each method and target is kept."""
        check_method(method)
        given = checked_options(options)
        key, options = (self.method if method in (None, "auto") else method, target), self.options | given
        variant = self if (key, options) == ((self.method, self.target), self.options) else self._variants.get(key)
        if variant is None or variant.options != options:
            variant = Solver(
                self._origin.problem, target, self._origin.device, self._precision, key[0], options, self._given, given
            )
            variant._asked = self._asked if target == self.target else target
            self._variants[key] = variant
        return variant


class _Turn:
    """There is one workspace, so threads take turns, and a solve cannot start inside another."""

    def __init__(self) -> None:
        self._lock, self._taken = threading.RLock(), False

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._taken:
            self._lock.release()
            raise ModelError("A callback cannot use the solver that called it. Compile a second one")
        self._taken = True

    def __exit__(self, *error: object) -> None:
        self._taken = False
        self._lock.release()
