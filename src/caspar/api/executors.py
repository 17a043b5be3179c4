"""A batch over the workers of a Dask client or of any `concurrent.futures` executor.

Each task carries all that it needs, so it can be run again anywhere. A worker compiles a solver once, and keeps it.
"""

from __future__ import annotations

import math
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Future, wait
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from caspar.arrays import on_host
from caspar.backends.choose import card_for_worker
from caspar.errors import ModelError, warn
from caspar.execution.batch import Chunks, Rows
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Algorithm, Limits
from caspar.execution.watch import POLL_SECONDS

if TYPE_CHECKING:
    from caspar.api.solver import Solver

#: Enough tasks for each worker that a slow or lost one costs little; and the most bytes that one should carry.
TASKS_PER_WORKER, LEAST_TASKS, TASK_BYTES = 4, 32, 1 << 28

_worker = threading.local()
#: By these a worker knows the solver that it has.
_tokens: WeakKeyDictionary[Solver, uuid.UUID] = WeakKeyDictionary()


def spread_over(executor: Any, solver: Solver, inputs: Inputs, limits: Limits, history: bool) -> Chunks:
    if not hasattr(executor, "submit"):
        raise ModelError(f"`executor` must be a Dask client or a concurrent.futures.Executor; got {executor!r}")
    count, tasks = inputs.count(), max(LEAST_TASKS, sum(x.nbytes for x in inputs.varying.values()) / TASK_BYTES)
    if hasattr(executor, "get_executor"):
        tasks = max(tasks, TASKS_PER_WORKER * sum(executor.nthreads().values()))
        executor = executor.get_executor(pure=False)
    token = _tokens.setdefault(solver, uuid.uuid4())
    size, recipe = math.ceil(count / tasks), pickle.dumps(solver.__reduce__()[1])

    def submit(first: int) -> Future[tuple[Rows, Algorithm, int]]:
        part = inputs[first : first + size].changed(on_host, on_host)
        arrays = {x.serial: value for x, value in (part.parameters | part.start).items()}
        try:
            return executor.submit(_work, type(solver), token, recipe, arrays, part.memory, limits, history)
        except RuntimeError:  # it is broken, or has been shut down
            (future := Future[Any]()).cancel()
            return future

    def chunks(poll: Callable[[int], None]) -> Iterator[Rows]:
        futures, batches, warned = {first: submit(first) for first in range(0, count, size)}, solver._batches, False
        try:
            for first, future in futures.items():
                # `wait` never counts a future as done that was cancelled before a worker saw it.
                while not (solver._interrupt.reason or future.done() or wait([future], POLL_SECONDS).done):
                    poll(size * sum(other.done() for other in futures.values()))
                if future.done() and not _lost(future):
                    rows, batches.algorithm, batches.peak = future.result()
                    yield rows
                    continue
                if not (solver._interrupt.reason or warned):
                    warn("The executor has lost a worker, or was shut down, so this process solves the rest")
                future.cancel()
                warned = True
                here = batches.plan(inputs[first : first + size], limits, history)
                yield from here(lambda begun: poll(first + begun))  # noqa: B023
        finally:
            for future in futures.values():
                future.cancel()

    return chunks


def _lost(future: Future[Any]) -> bool:
    """Dask sends a lost task elsewhere by itself, but gives up on one that has seen too many workers die."""
    error = CancelledError() if future.cancelled() else future.exception()
    return isinstance(error, BrokenExecutor | CancelledError) or type(error).__name__ == "KilledWorker"


def _work(
    make: type[Solver],
    token: uuid.UUID,
    recipe: bytes,
    arrays: dict[int, Any],
    memory: Any,
    limits: Limits,
    history: bool,
) -> tuple[Rows, Algorithm, int]:
    if getattr(_worker, "token", None) != token:
        _worker.token = _worker.solver = None  # its memory goes first
        problem, target, device, *settings = pickle.loads(recipe)
        _worker.solver, _worker.token = make(problem, target, card_for_worker(target, device), *settings), token
    problem = _worker.solver._info.problem
    parameters, start = ({x: arrays[x.serial] for x in own} for own in (problem.parameters, problem.variables))
    inputs = Inputs(parameters, start, memory)
    batches = _worker.solver._for_batch(None, None, inputs)._batches
    return batches.solve(inputs, limits, history), batches.algorithm, batches.peak
