"""Under `auto`, the interior point takes over from an `admm` that is slow or has failed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import TypeVar

import numpy as np

from caspar.api.result import Result
from caspar.errors import OutOfMemory
from caspar.execution.outcome import Limits

R = TypeVar("R", bound=Result)
#: The most iterations that the interior point gets.
MOST_ITERATIONS = 3000


def hand_over(solve: Callable[..., R], limits: Limits, patience: int) -> R:
    """`solve` is a solver's, for one problem or a batch. Each method starts afresh, and they share the time limit.

    The result is that of one method. Its `seconds` take in the other's. If the interior point fails too, `admm` is run
    to its end.
    """
    began, tried = perf_counter(), list[R]()

    def run(method: str, max_iter: int) -> R:
        left = max(limits.time_limit - (perf_counter() - began), 0)
        tried.append(result := solve(method=method, max_iter=max_iter, time_limit=left))
        result._limits = result._limits._replace(time_limit=limits.time_limit)
        if tried[1:]:
            result._seconds = result._seconds[0], result._seconds[1] + tried[-2]._seconds[1]
        return result

    first = run("admm", min(patience, limits.max_iter))
    slow = ["max_iterations"] if limits.max_iter > patience else []
    if not _failed(first, "stalled", *slow):
        return first
    with suppress(OutOfMemory):
        second = run("interior-point", min(limits.max_iter, MOST_ITERATIONS))
        if not _failed(second, "stalled", "max_iterations", "not_finite"):
            return second
    return run("admm", limits.max_iter) if _failed(first, *slow) else first


def _failed(result: Result, *statuses: str) -> bool:
    """Whether any member ended so, and the solve was not interrupted."""
    found = set(result.status.tolist()) if isinstance(result.status, np.ndarray) else {result.status}
    return not found.isdisjoint(statuses) and found.isdisjoint(["cancelled", "time_limit"])
