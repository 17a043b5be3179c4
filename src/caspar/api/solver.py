"""`Solver`: the front door, from a formulation to a compiled program, and from arguments to a result."""

from __future__ import annotations

import logging
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.analysis import observers
from caspar.api.arguments import on_a_gpu, read_inputs
from caspar.api.guards import into_domain
from caspar.api.handover import hand_over
from caspar.api.result import Result, Step
from caspar.api.settings import checked_options, precision, refuse_riccati, refuse_unused, threshold, whole_number
from caspar.api.warm_start import WarmStart
from caspar.arrays import on_host
from caspar.backends.choose import backend_for, gpu_type, has_gpu
from caspar.errors import ModelError, naming_shortages, raise_if_shortage
from caspar.execution.executable import Executable
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Algorithm, Limits, RawResult
from caspar.execution.progress import Reason
from caspar.execution.runner import Runner
from caspar.execution.watch import Interrupt
from caspar.ir.scalar.node import F32
from caspar.model.constraints import Formulation
from caspar.model.listing import Listing
from caspar.model.symbols import Symbol
from caspar.solvers.build import Recipe, build
from caspar.solvers.choose import check_method, method_for, patience
from caspar.solvers.info import SolverInfo
from caspar.solvers.runners import batch_runner, runner

if TYPE_CHECKING:
    from caspar.analysis.explanation import Explanation
    from caspar.api.batch_result import BatchResult
    from caspar.execution.batch import BatchRunner
    from caspar.outputs import FileName

#: From so many unknowns in all members on, `auto` takes a GPU for a batch.
GPU_BATCH = 200_000
_CROSSED = float(Reason.CROSSED)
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
        began = perf_counter()
        check_method(method)
        check_arrays(problem)
        self.variables = Listing(problem.variables, "Compile a new Problem")
        self.parameters = Listing(problem.parameters, "Compile a new Problem")
        self.options, self._asked = checked_options(options), {"target": target, "method": method}

        recipe = Recipe(problem, method, self.options, precision(dtype))
        executable = build(
            recipe,
            partial(backend_for, target, device, self.options),
            partial(check_beforehand, recipe, demanded or {}),
        )
        refuse_unused(demanded or {}, executable.algorithm, executable.backend.gpu is not None)
        self.method, self.dtype, self.target = (
            executable.algorithm.method,
            executable.algorithm.dtype,
            executable.backend.name,
        )
        self._recipe, self._interrupt, self._turn = recipe._replace(method=self.method), Interrupt(), _Turn()
        self._executable, self._runner = executable, runner(self._recipe, executable, self._interrupt)

        self._patience = patience(problem, method, self.method)
        self._given, self._debug = defaults, defaults.get("debug", False)
        own = Limits(*executable.defaults, math.inf, math.inf)._asdict()
        self._defaults = Limits(*(defaults.get(name, value) for name, value in own.items()))
        self._latest_limits: tuple[Any, Any, Any, Any, Limits] = None, None, None, None, self._defaults
        self._variants: dict[tuple[str, str], Solver] = {}
        seconds = perf_counter() - began
        self._info = SolverInfo(problem, executable.problem, self.method, self.target, device, self.options, seconds)
        observers.process.latest = weakref.ref(self)
        if profile := observers.profile.get():
            profile.compile_seconds += seconds
        log.info("Compiled %s with %s for %s in %.2f s", *executable.algorithm[:2], self.target, seconds)

    def _running(self) -> tuple[Algorithm, bool]:
        """What runs, and whether on a GPU."""
        return self._executable.algorithm, self._executable.backend.gpu is not None

    def _settings(self) -> dict[str, Any]:
        """The arguments that make this solver again."""
        options = {name: value for name, value in self.options.items() if name != "stream"}
        place = {"target": self._asked["target"], "device": self._info.device}
        dtype = "float32" if self._recipe.real == F32 else "float64"
        method = "auto" if self._patience else self.method
        return place | {"dtype": dtype, "method": method, "options": options, "defaults": self._given}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._info.problem, *self._settings().values())

    @naming_shortages
    def save(self, path: FileName) -> None:
        """Write the model, with its parameters' values, and the settings. `caspar.load` compiles it again."""
        from caspar.model.saving.solver_file import write

        write(path, self._info.problem, self._settings())

    @naming_shortages
    def export(
        self,
        folder: FileName,
        format: str = "c",
        *,
        name: str = "solver",
        target: str | None = None,
        lanes: int | None = None,
    ) -> None:
        """Write a project that needs no Python: for CMake, "onnx" for ONNX Runtime, or "webgpu" for a browser.

        `name` prefixes its API. `target` is "cpu" or "cuda", by default this solver's. Exporting for a GPU needs none.
        `lanes` is the width of a CPU's SIMD code: 4 by default, 8 for AVX-512, or 1 for a microcontroller.
        """
        from caspar.export.project import Project

        project = Project(self._recipe, format, name, target, self.target, lanes)
        inputs = read_inputs(self._info.problem, None, project.unset, None, None, batch=False)
        project.write(folder, inputs, self._defaults, partial(self.solve, method=self.method))

    def explain(self, *, params: Mapping[Any, Any] | None = None) -> Explanation:
        """The terms that were found, what was chosen and why, and the memory needed. It allocates none of that."""
        from caspar.analysis.explanation import explain

        problem, bound = self._info.problem, self._executable.setup.binding
        used = {x: np.array(on_host(bound.data.values[x])) for x in problem.parameters if bound and x.value is None}
        parameters = read_inputs(problem, None, used if params is None else params, None, None, batch=False).parameters
        return explain(self._staged, self._info, parameters, self._asked)

    def source(self) -> str:
        """The generated C or CUDA. For the interpreter, it is the C of the same program."""
        return self._executable.backend.source(self._staged.program)

    def _staged_again(self, timed: bool) -> Executable:
        """With the same linear solver, whose choice may have rested on values that have changed since."""
        from caspar.solvers.staging import stage

        recipe, own = self._recipe._replace(timed=timed), self._executable
        again, same = stage(recipe, own.backend), {**recipe.options, "linear_solver": own.algorithm.linear_solver}
        return again if again.algorithm == own.algorithm else stage(recipe._replace(options=same), own.backend)

    @cached_property
    def _staged(self) -> Executable:
        """For reports, which need the method itself. An executable from the cache has none."""
        return self._executable if self._executable.method else self._staged_again(timed=False)

    @cached_property
    def _timed(self) -> tuple[Runner, SolverInfo]:
        began, timed = perf_counter(), self._staged_again(timed=True)
        observers.profile.get().compile_seconds += perf_counter() - began
        return runner(self._recipe, timed, self._interrupt), replace(self._info, smooth=timed.problem, derivatives={})

    @cached_property
    def _batches(self) -> BatchRunner:
        return batch_runner(self._recipe, self._runner, self._info)

    def cancel(self) -> None:
        """From another thread: end the running solve or batch at the last accepted points."""
        self._interrupt.cancel()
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
        warm_start: Result | WarmStart | None = None,
        verbose: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> Result:
        """Minimise from `x0`, a flat array or a dictionary. It and `params` hold for this call only.

        `tol` bounds the scaled optimality, and `tol_grad` also requires a small gradient. `time_limit` is in seconds.
        `callback` sees each iteration, and cancels by returning True. `warm_start` is an earlier result to start from.
        """
        solver = self if method is None and options is None else self._variant(method, self.target, options)
        limits = solver._limits(max_iter, tol, tol_grad, time_limit, callback)
        if self._patience and method in (None, "auto"):
            solve = partial(self.solve, x0, params=params, tol=tol, tol_grad=tol_grad, warm_start=warm_start)
            return hand_over(
                partial(solve, callback=callback, verbose=verbose, options=options), limits, self._patience
            )
        solver._executable.backend.check()
        with solver._turn:
            profile, debug = observers.profile.get(), observers.process.debug or solver._debug
            (run, info), began = solver._timed if profile else (solver._runner, solver._info), perf_counter()
            solver._interrupt.clear()
            inputs = solver._read(x0, params, warm_start)
            observer = solver._observer(run, inputs, callback, debug) if callback or debug else None
            raw = run.solve(inputs, limits, observer, verbose)
            if raw.outcome[0] == _CROSSED and not raw.trace.size:  # this says how
                run.executable.bounds.inside(inputs.start, inputs.parameters)
            if info.problem.guards and raw.outcome[:2] == [Reason.NOT_FINITE, 0] and not inputs.has_nan():
                inputs.start = into_domain(info.problem, inputs, Solver)
                raw = run.solve(inputs, limits, observer, verbose)
            result = Result(info, raw, inputs.kind, limits, (run.ready - began, perf_counter() - run.ready))
            if profile:
                profile.add_solve(run.executable, result)
            return result

    def _read(self, x0: Any, params: Any, warm_start: Any) -> Inputs:
        return read_inputs(self._info.problem, x0, params, warm_start, self._executable.backend.gpu, False)

    def _observer(self, run: Runner, inputs: Inputs, callback: Any, debug: bool) -> Callable[[RawResult], Any]:
        if debug:
            from caspar.analysis.debugging import checking

            callback = checking(self._info.problem, run.executable, callback)
        return lambda raw: callback(Step(self._info, raw, inputs.kind))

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
        warm_start: Result | WarmStart | None = None,
        verbose: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> BatchResult:
        """Solve many problems at once. A value with one more leading axis than its symbol varies; others are shared.

        `executor` is a Dask client or a `concurrent.futures.Executor`, whose workers share out the members. `history`
        keeps each one's iterations. `time_limit` is for the whole batch, and `callback` sees each chunk of members.
        """
        from caspar.api.batch_result import collect, no_members
        from caspar.api.executors import spread_over

        if self._patience and method in (None, "auto"):
            solve = partial(self.solve_batch, x0, params=params, tol=tol, tol_grad=tol_grad, warm_start=warm_start)
            solve = partial(solve, executor=executor, history=history, callback=callback, verbose=verbose)
            limits = self._limits(max_iter, tol, tol_grad, time_limit, callback)
            return hand_over(partial(solve, options=options), limits, self._patience)
        began = perf_counter()
        backend = self._placed(method, options, on_a_gpu(x0, params, warm_start))._executable.backend
        backend.check()
        inputs = read_inputs(self._info.problem, x0, params, warm_start, backend.gpu, batch=True)
        solver = self._for_batch(method, options, inputs) if executor is None else self._placed(method, options, False)
        limits, batches = solver._limits(max_iter, tol, tol_grad, time_limit, callback), solver._batches

        def run() -> BatchResult:
            if not inputs.count():
                chunks = no_members(solver._info, history)
            elif executor is None:
                chunks = batches.plan(inputs, limits, history, callback is not None)
            else:
                chunks = spread_over(executor, solver, inputs, limits, history)
            return collect(solver._info, batches, chunks, inputs, limits, callback, verbose, began)

        with solver._turn:
            solver._interrupt.clear()
            result = run()
            if (
                self._info.problem.guards
                and (outside := (result.status == "not_finite") & (on_host(result.nit) == 0)).any()
            ):
                inputs.start = into_domain(solver._info.problem, inputs, Solver, outside)
                result = run()
            if profile := observers.profile.get():
                profile.add_whole("a batch, as a whole", result.seconds.solve)
            return result

    def _for_batch(self, method: Any, options: Mapping[str, Any] | None, inputs: Inputs) -> Solver:
        large = inputs.count() * sum(x.size for x in self.variables) >= GPU_BATCH
        return self._placed(method, options, large or inputs.kind is not None)

    def _placed(self, method: Any, options: Mapping[str, Any] | None, wants_gpu: bool) -> Solver:
        moves = self._asked["target"] == "auto" and wants_gpu and has_gpu(self._info.device)
        return self._variant(method, gpu_type().name if moves else self.target, options)

    def _limits(self, max_iter: Any, tol: Any, tol_grad: Any, time_limit: Any, callback: Any) -> Limits:
        if callback is not None and not callable(callback):
            raise ModelError(f"`callback` must be a function of one argument; got {callback!r}")
        default, (a, b, c, d, latest) = self._defaults, self._latest_limits
        if max_iter is a and tol is b and tol_grad is c and time_limit is d:
            return latest
        limits = Limits(
            default.max_iter if max_iter is None else whole_number(max_iter, "max_iter", 0),
            threshold(tol, "tol", default.tol),
            threshold(tol_grad, "tol_grad", default.tol_grad),
            threshold(time_limit, "time_limit", default.time_limit),
        )
        self._latest_limits = max_iter, tol, tol_grad, time_limit, limits
        return limits

    def _variant(self, method: Any, target: str, options: Mapping[str, Any] | None) -> Solver:
        """The same problem with other settings. The latest for each method and target is kept."""
        check_method(method)
        given = checked_options(options)
        key, options = (self.method if method in (None, "auto") else method, target), self.options | given
        variant = self if (key, options) == ((self.method, self.target), self.options) else self._variants.get(key)
        if variant is None or variant.options != options:
            settings: Any = self._settings() | {"target": target, "method": key[0], "options": options}
            variant = type(self)(self._info.problem, **settings, demanded=given)
            variant._asked["target"] = self._asked["target"] if target == self.target else target
            self._variants[key] = variant
        return variant


def check_arrays(problem: Formulation) -> None:
    if not any(0 not in symbol.shape for symbol in problem.variables):
        raise ModelError("The problem has no unknowns: it needs a Symbol")
    for x in problem.parameters:
        if isinstance(x, Symbol) and x.value is None:
            raise ModelError(f"{x.name!r} is not among the variables, so it acts as a parameter and needs a value")


def check_beforehand(recipe: Recipe, demanded: Mapping[str, Any]) -> bool:
    """What is refused before anything is compiled."""
    from caspar.analysis.domains import Domains

    if demanded.get("linear_solver") == "riccati":
        refuse_riccati(method_for(*recipe[:3]).name if recipe.method == "auto" else recipe.method)
    return Domains(recipe.problem).refuse_impossible()


class _Turn:
    """There is one workspace, so threads take turns, and a solve cannot start inside another.

    It names shortages too, since a wrapper that passes on keywords would show in the time of a small solve.
    """

    def __init__(self) -> None:
        self._lock, self._taken = threading.RLock(), False

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._taken:
            self._lock.release()
            raise ModelError("A callback cannot use the solver that called it. Compile a second one")
        self._taken = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._taken = False
        self._lock.release()
        if error is not None and isinstance(error, (MemoryError, OSError)):
            raise_if_shortage(error)
