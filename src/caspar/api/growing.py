"""Solvers for unknowns whose rows are counted at each solve."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.analysis import observers
from caspar.api.arguments import Reader, read_inputs
from caspar.api.result import Result
from caspar.api.settings import checked_options
from caspar.api.solver import Solver
from caspar.backends.choose import BACK_ENDS, device_type
from caspar.compiler.sizing import Sized, renamed
from caspar.errors import ModelError, NotIncremental, TooLarge
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Algorithm
from caspar.execution.progress import Reason
from caspar.execution.snapshots import SMALL, Snapshots, first_difference
from caspar.model.constraints import Formulation
from caspar.model.listing import Listing
from caspar.model.symbols import FLOAT64, Named, Symbol
from caspar.solvers.choose import check_method
from caspar.solvers.info import SolverInfo

if TYPE_CHECKING:
    from caspar.analysis.explanation import Explanation
    from caspar.api.batch_result import BatchResult
    from caspar.outputs import FileName
    from caspar.solvers.least_squares.incremental.runner import IncrementalRunner

#: The rows of a symbol with no value, for a first compilation that has to have some.
NOMINAL_ROWS = 40
#: Up to so many unknowns, QR may take over where the normal equations lack the digits.
FEW_UNKNOWNS = 1000
_ILL_CONDITIONED, _MAX_ITERATIONS = float(Reason.ILL_CONDITIONED), float(Reason.MAX_ITERATIONS)


def solver_type(problem: Formulation) -> type[Solver]:
    return GrowingSolver if problem.growing else Solver


class GrowingSolver(Solver):
    """Sparse least squares has one program for all sizes. Anything else is compiled for the sizes of each solve."""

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
        check_method(method)
        self.variables = Listing(problem.variables, "Compile a new Problem")
        self.parameters = Listing(problem.parameters, "Compile a new Problem")
        self.options, self._problem, self._demanded = checked_options(options), problem, demanded
        self._given = {"target": target, "device": device, "dtype": dtype, "method": method, "defaults": defaults}
        self._kept: _KeptSolver | None = None
        self._sized: Solver | None = None
        #: Why no factor is kept, if none is.
        self._reason = "another method or linear solver was asked for"
        if target in BACK_ENDS and device_type(target).methods:  # the kept factor is a method of its own
            self._reason = f'target="{target}" keeps none'
        elif _keeps_factor(method, self.options):
            try:
                self._kept = _KeptSolver(problem, options=self.options, demanded=demanded, **self._given)
            except NotIncremental as error:
                self._reason = error.message
        #: The latest start, or else some that has the right shapes.
        self._start = {
            x: np.zeros((NOMINAL_ROWS, *x.shape[1:])) if x.value is None else x.value for x in problem.growing
        }
        first = self._kept or self._at(self._start)
        self.method, self.dtype, self.target = first.method, first.dtype, first.target
        self._info = SolverInfo(problem, problem, self.method, self.target, device, self.options, 0.0)
        self._first_settings = first._settings() | {"method": method}
        observers.process.latest = weakref.ref(self)

    def _running(self) -> tuple[Algorithm, bool]:
        return (self._kept or self._at(self._start))._running()

    def _settings(self) -> dict[str, Any]:
        return self._first_settings

    def _at(self, start: Mapping[Any, Any]) -> Solver:
        """The solver for these sizes. The latest is kept."""
        if self._sized is None or not self._sized._info.problem.sized.fits(start):
            self._sized = None  # its memory goes first
            problem = Sized(self._problem, start).problem
            self._sized = Solver(problem, options=self.options, demanded=self._demanded, **self._given)
        return self._sized

    def _for(self, x0: Any, params: Any, warm_start: Any, batch: bool) -> tuple[Solver, dict[Any, Any]]:
        """A call's solver at its sizes, and its start in that one's terms."""
        start = self._start = read_inputs(self._problem, x0, params, warm_start, None, batch).start
        solver = self._at(start)
        return solver, renamed(start, solver._info.problem.sized.twins)

    def solve(self, x0: Any = None, **arguments: Any) -> Result:
        get, kept = arguments.get, self._kept
        if kept and (get("method") is get("options") is None or self._still_keeps(get("method"), get("options"))):
            try:
                result = kept.solve(x0, **arguments)
            except TooLarge as error:
                self._kept, self._reason = None, str(error)
            else:
                self._start = result._raw.point
                reason = result._raw.outcome[0]
                crawled = reason == _MAX_ITERATIONS and result.nit >= kept._executable.defaults[0]
                if not ((reason == _ILL_CONDITIONED or crawled) and self._affords_qr(result)):
                    return result
        solver, start = self._for(x0, get("params"), get("warm_start"), batch=False)
        return solver.solve(start, **arguments)

    def _still_keeps(self, method: Any, options: Any) -> bool:
        return _keeps_factor(method, self.options | checked_options(options))

    def _affords_qr(self, result: Result) -> bool:
        return len(result.x) <= FEW_UNKNOWNS and result._info.options.get("linear_solver", "auto") == "auto"

    def solve_batch(self, x0: Any = None, **arguments: Any) -> BatchResult:
        solver, start = self._for(x0, arguments.get("params"), arguments.get("warm_start"), batch=True)
        return solver.solve_batch(start, **arguments)

    def cancel(self) -> None:
        for solver in (self._kept, self._sized):
            if solver:
                solver.cancel()

    def explain(self, *, params: Mapping[Any, Any] | None = None) -> Explanation:
        from caspar.analysis.explanation import explain_kept

        if self._kept:
            return explain_kept(self._kept._staged, self._kept._runner.state, self._kept._asked)
        return self._at(self._start).explain(params=params).noting(f"It is compiled for each size, as {self._reason}")

    def source(self) -> str:
        return (self._kept or self._at(self._start)).source()

    def export(self, folder: FileName, format: str = "c", **settings: Any) -> None:
        raise ModelError(f"An export has fixed sizes, and {self._problem.growing[0].name!r} grows. Give it a size")


def _keeps_factor(method: Any, options: Mapping[str, Any]) -> bool:
    sparse = options.get("linear_solver", "auto") in ("auto", "ldlt") and options.get("factorize_on") != "cpu"
    return method in (None, "auto", "lm") and sparse and not options.get("explicit_schur")


class _KeptSolver(Solver):
    """One whose program takes any sizes."""

    _runner: IncrementalRunner

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._reader, self._info.kept = _Reader(), weakref.ref(self._runner.state)

    def _read(self, x0: Any, params: Any, warm_start: Any) -> Inputs:
        latest = self._runner.latest
        self._reader.latest = latest.point if latest else {}
        inputs = read_inputs(self._info.problem, x0, params, warm_start, None, False, self._reader)
        if warm_start is None and latest:
            inputs.memory = latest.memory
        return inputs


class _Reader(Reader):
    """Of large arrays, it copies and checks only the rows that are new."""

    def __init__(self) -> None:
        super().__init__(None, batch=False)
        self._snapshots = defaultdict[Named, Snapshots](Snapshots)
        #: Where the latest solve ended.
        self.latest: Mapping[Any, np.ndarray] = {}

    def value(self, x: Named, value: Any) -> Any:
        shape = x.shape
        if not shape or shape[0] is not None:
            return x.checked(value)
        if not (type(value) is np.ndarray and value.dtype is FLOAT64 and value.shape[1:] == shape[1:] and value.ndim):
            value = Named.checked(x, value)
        if isinstance(x, Symbol):
            return self._start(x, value)
        return self._snapshots[x].of(value)

    def _start(self, x: Symbol, value: np.ndarray) -> np.ndarray:
        old, start, known = self.latest.get(x), value.copy(), 0
        if old is not None and value.size > SMALL // 8:
            known = first_difference(old.ravel(), start.ravel()) // (value.size // len(value))
        if math.isnan(np.vdot(new := start[known:], new)):
            raise ModelError(f"Row {known + np.argwhere(np.isnan(new))[0, 0]} of {x.name!r} has no start: it holds NaN")
        if x.manifold and len(new):
            try:
                projected = x.manifold.project(new, x.name)
            except ModelError:
                x.manifold.project(start, x.name)  # so that it names the right row
                raise
            if projected is not new:
                new[...] = projected
        return start
