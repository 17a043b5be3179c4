"""A solver as a differentiable function of arrays, which PyTorch's and JAX's layers wrap.

All arrays of a call have the same number of leading axes: one for each `vmap`, and then one for the members. These
broadcast, so an array that is shared has ones there.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from caspar.analysis.forms import row_count
from caspar.analysis.sensitivity import answer, parameter_of
from caspar.api.arguments import on_a_gpu, read_inputs
from caspar.api.batch_result import BatchResult
from caspar.api.result import Result
from caspar.api.solver import Solver
from caspar.arrays import as_floats, on_host
from caspar.backends.exchange import imported, library_of
from caspar.errors import CasparError, ModelError, unknown_name, warn
from caspar.execution.data import Data
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import STATUS, Status
from caspar.execution.packing import join, split
from caspar.execution.progress import Reason
from caspar.model.expr import Expr, Wrapper, asexpr
from caspar.model.symbols import Named, find, in_terms_of, named
from caspar.solvers.sensitivity.question import Question

Shape = tuple[int, ...]

#: A start is for the unknown at some place among the solver's `variables`, or for all of them end to end.
ALL = -1
#: The values of the parameters that are no inputs are kept through so many changes.
REMEMBERED = 16
_ARGUMENTS = ("x0", "max_iter", "tol", "tol_grad", "time_limit")
_CODES = {status: code for code, status in enumerate(Status)}


def no_such_derivative() -> CasparError:
    return CasparError(
        "A layer has first derivatives in reverse mode only, so no second derivatives and no forward mode. Use grad, "
        "vjp or jacrev, and for a Hessian take finite differences of the gradient"
    )


@dataclass(eq=False)
class Snapshot:
    """The values that the parameters which are no inputs had in a forward pass."""

    number: int
    values: dict[Named, Any]


class Differentiable:
    """`forward` leaves `backward` a *state*: each member's status, snapshot, point and multipliers."""

    def __init__(self, solver: Solver, inputs: Any, outputs: Any, arguments: Mapping[str, Any]) -> None:
        if not isinstance(solver, Solver):
            raise ModelError(f"A layer needs a compiled solver, from problem.compile(); got {type(solver).__name__}")
        for x in solver._info.problem.growing:
            raise ModelError(f"A layer's outputs have fixed shapes, and {x.name!r} grows. Give it a size")
        for name in arguments.keys() - _ARGUMENTS:
            raise unknown_name("argument", name, _ARGUMENTS)
        problem, self.solver, self._arguments = solver._info.problem, solver, dict(arguments)
        known = [*problem.variables, *problem.parameters]
        self.inputs = tuple(parameter_of(problem, p, "A layer's `inputs`") for p in _listed(inputs))
        self.outputs = tuple(
            find(e, known, "outputs") if isinstance(e, str) else in_terms_of(asexpr(e), set(known))
            for e in _listed(outputs)
        )
        if len(set(self.inputs)) < len(self.inputs) or not self.inputs or not self.outputs:
            raise ModelError("A layer needs some outputs and some inputs, each listed once")
        self._others = {*problem.parameters, *named(self.outputs)} - {*self.inputs, *problem.variables}
        #: Whoever holds one of these keeps it for `backward`.
        self.recent: deque[Snapshot] = deque(maxlen=REMEMBERED)
        self._snapshots: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()
        self._numbers = count()

    def __reduce__(self) -> tuple[Any, ...]:
        return Differentiable, (self.solver, self.inputs, self.outputs, self._arguments)

    def starts(self, x0: Any) -> tuple[list[int], list[Any]]:
        """The places and the values of a call's `x0`."""
        variables, places, values = self.solver.variables, [], []
        for key, value in x0.items() if isinstance(x0, Mapping) else [] if x0 is None else [(None, x0)]:
            x = None if key is None else find(key, variables, "x0")
            places.append(ALL if x is None else next(k for k, own in enumerate(variables) if own is x))
            values.append(value.numbers() if isinstance(value, Wrapper) else value)
        return places, values

    def varying(self, shapes: Sequence[Shape], places: Sequence[int]) -> list[bool]:
        """Which of the user's inputs, and then starts, have an axis of members."""
        if (given := len(shapes) - len(places)) != len(self.inputs):
            names = ", ".join(repr(p.name) for p in self.inputs)
            raise ModelError(f"The layer takes one array for each of {names}, and was given {given}")
        for p, shape in zip(self.inputs, shapes):
            if not p.fits(tuple(shape)[len(shape) > p.ndim :]):
                raise ModelError(f"{p.name!r} has shape {p.shape}, but its value has shape {tuple(shape)}")
        ranks = [p.ndim for p in self.inputs] + [self._rank(k, tuple(s)) for k, s in zip(places, shapes[given:])]
        varying = [len(shape) > rank for shape, rank in zip(shapes, ranks)]
        rows = [shape[0] for shape, varies in zip(shapes, varying) if varies and shape[0] != 1]
        if any(n != rows[0] for n in rows):
            raise ModelError(f"All that varies in a batch must have the same number of rows, but they have {rows}")
        return varying

    def _rank(self, place: int, shape: Shape) -> int:
        variables = self.solver.variables
        if place != ALL:
            return variables[place].ndim
        shaped = len(variables) == 1 and shape != (1,) and variables[0].shape in (shape, shape[1:])
        return variables[0].ndim if shaped else 1

    def leading(self, shapes: Sequence[Any]) -> Shape:
        """The leading axes, broadcast, of arrays of which the first is the first input."""
        depth = len(shapes[0]) - self.inputs[0].ndim
        return tuple(next((shape[k] for shape in shapes if shape[k] != 1), 1) for k in range(depth))

    def result_shapes(self, shapes: Sequence[Any]) -> list[Shape]:
        """Of what `forward` returns for arrays of these shapes."""
        leading, smooth = self.leading(shapes), self.solver._info.smooth
        own = {p: np.broadcast_to(0.0, tuple(map(int, s[len(leading) :]))) for p, s in zip(self.inputs, shapes)}
        outputs = [(*leading, *(Data(own).size(axis.size) for axis in e.axes)) for e in self.outputs]
        return [*outputs, leading, (*leading, 2 + sum(x.size for x in smooth.variables) + row_count(smooth, own))]

    def gradient_shapes(self, shapes: Sequence[Any]) -> list[Shape]:
        """Of each input's gradient, from the shapes of all that `backward` takes. None is summed over a vmap."""
        mapped = self.leading(shapes)[:-1]
        return [(*mapped, *shape[len(mapped) :]) for shape in shapes[: len(self.inputs)]]

    def forward(self, arrays: Sequence[Any], places: Sequence[int], warns: bool) -> list[Any]:
        """From the inputs and the starts: the outputs, the status and the state, as new arrays of NumPy or CuPy."""
        leading, snapshot = self.leading([x.shape for x in arrays]), self._snapshot()
        gpu = self._solver(arrays, leading)._executable.backend.gpu
        values = [_shared_or_rows(_read(x, gpu), leading, gpu) for x in arrays]
        starts = dict(zip(places, values[len(self.inputs) :]))
        x0 = starts[ALL] if ALL in starts else {self.solver.variables[k]: x for k, x in starts.items()}
        solve: Any = self.solver.solve if math.prod(leading) == 1 else self.solver.solve_batch
        arguments = self._arguments | ({"x0": x0} if starts else {})
        # The state's shape is that of one method, so `auto` may not turn to another.
        result = solve(params=dict(zip(self.inputs, values)), method=self.solver.method, **arguments)
        if warns and (failed := result._failure()):
            warn(f"{failed}, so the layer's outputs and gradients are not those of a solution. {result.message}")
        solution, batch = result._solution(), isinstance(result, BatchResult)
        gpu = solution.kind and solution.kind.gpu
        with library_of(gpu) as xp:
            status = _status(result, xp)
            point = join(list(solution.start.values()), list(solution.start), gpu)
            parts = [status[..., None], xp.full((*status.shape, 1), snapshot.number), point, *solution.memory.values()]
            state = xp.concatenate([on(xp, x) for x in parts], -1)
            found = [*(result[e] for e in self.outputs), *map(result._exported, (status, state))]
            return [x.reshape((*leading, *x.shape[batch:])) for x in found]

    def backward(self, values: Sequence[Any], weights: Sequence[Any], state: Any, wanted: Sequence[bool]) -> list[Any]:
        """The gradient of Σ weights · outputs by each input that is wanted.

        A member whose weights are all zero is not in the loss, and adds zero whatever became of it.
        """
        shapes = [x.shape for x in (*values, *weights, state)]
        leading = self.leading(shapes)
        solver = self._solver([*values, state], state.shape[:-1])
        gpu, parameters = solver._executable.backend.gpu, tuple(p for p, want in zip(self.inputs, wanted) if want)
        params = {p: _shared_or_rows(_read(x, gpu), leading, gpu) for p, x in zip(self.inputs, values)}
        given = read_inputs(solver._info.problem, None, params, None, gpu, batch=True)
        gpu, members = given.kind and given.kind.gpu, math.prod(leading)
        sizes = [math.prod(shape[len(leading) :]) for shape in shapes]
        widths = [size for size, want in zip(sizes, wanted) if want]
        with library_of(gpu) as xp:
            state, *seeds = (_rows(on(xp, _read(x, gpu)), leading, gpu) for x in (state, *weights))
            seed = xp.concatenate([w.reshape(members, n) for w, n in zip(seeds, sizes[len(values) :])], -1)
            counted, status = (seed != 0).any(-1), state[:, 0]
            if failed := int((counted & (status != 0)).sum()):
                warn(
                    f"The loss depends on {failed:,} of {members:,} solves that have not converged, so its gradient is "
                    "wrong or NaN. Leave them out by their status, which return_status=True gives"
                )
            unsolvable = counted & (status >= _CODES[Status.infeasible])  # or unbounded, or not finite
            rows = xp.zeros((members, sum(widths)))
            rows[unsolvable] = math.nan
            if (counted := counted & ~unsolvable).any():
                solution = _chosen(self._solution(solver, given, state, seed), counted)
                question = Question(self.outputs, parameters, "pullback")
                rows[counted] = on(xp, answer(solver._info, question, solution, False, xp.flatnonzero(counted)))
            gradients, start = [], 0
            for shape, size, want in zip(self.gradient_shapes(shapes), sizes, wanted):
                if want:
                    own = rows[:, start : (start := start + size)].reshape((*leading, *shape[len(leading) :]))
                    own = own if own.shape == shape else own.sum(len(leading) - 1, keepdims=True)
                    gradients.append(given.kind.exported(own) if given.kind else own.copy())
            return gradients

    def _solver(self, arrays: Sequence[Any], leading: Shape) -> Solver:
        """A batch goes where its arrays are, if the target is open."""
        return self.solver._placed(None, None, math.prod(leading) != 1 and on_a_gpu(*arrays))

    def _snapshot(self) -> Snapshot:
        values = {x: x.value for x in self._others}
        if not self.recent or any(self.recent[-1].values[x] is not value for x, value in values.items()):
            self.recent.append(snapshot := Snapshot(next(self._numbers), values))
            self._snapshots[snapshot.number] = snapshot
        return self.recent[-1]

    def _solution(self, solver: Solver, given: Inputs, state: Any, seed: Any) -> Inputs:
        if (snapshot := self._snapshots.get(int(state[0, 1]))) is None:
            raise ModelError(
                f"Parameters that are not among the layer's inputs have changed over {REMEMBERED} times since the "
                "forward pass. List them in `inputs`"
            )
        variables = solver._info.smooth.variables
        start = split(state[:, 2:], variables)
        memory = {"multipliers": state[:, 2 + sum(x.size for x in variables) :], "seed": seed}
        return Inputs(given.parameters | snapshot.values, start, memory, given.kind)


def _chosen(solution: Inputs, mask: Any) -> Inputs:
    if mask.all():
        return solution[0] if len(mask) == 1 else solution
    return solution.changed(lambda x: x, lambda rows: rows[on_host(mask) if isinstance(rows, np.ndarray) else mask])


def on(xp: Any, x: Any) -> Any:
    """x as an array of NumPy or of CuPy."""
    return xp.asarray(on_host(x) if xp is np else x)


def _listed(things: Any) -> list[Any]:
    return [things] if isinstance(things, Expr | Wrapper | str) else list(things)


def _read(x: Any, gpu: int | None) -> Any:
    return as_floats(x, "A layer's input") if (own := imported(x, gpu)) is None else own


def _rows(x: Any, leading: Shape, gpu: int | None) -> Any:
    own = x.shape[len(leading) :]
    with library_of(None if isinstance(x, np.ndarray) else gpu) as xp:
        return xp.ascontiguousarray(xp.broadcast_to(x, (*leading, *own))).reshape(math.prod(leading), *own)


def _shared_or_rows(x: Any, leading: Shape, gpu: int | None) -> Any:
    return x.reshape(x.shape[len(leading) :]) if math.prod(x.shape[: len(leading)]) == 1 else _rows(x, leading, gpu)


def _status(result: Result, xp: Any) -> Any:
    """As places in `Status`. A batch's stay on its GPU."""
    if not isinstance(result, BatchResult):
        return xp.asarray(_CODES[result.status])
    codes = xp.asarray([_CODES[STATUS[reason]] if reason in STATUS else -1 for reason in Reason])
    return codes[on(xp, result._outcome[:, 0]).astype(int)]
