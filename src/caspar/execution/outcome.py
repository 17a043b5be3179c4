"""What a solve is allowed, and what it leaves."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Any, NamedTuple

import numpy as np

from caspar.execution.progress import Reason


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


STATUS: dict[float, Status] = {
    Reason.STATIONARY: Status.converged,
    Reason.ROUNDING: Status.converged,
    Reason.MAX_ITERATIONS: Status.max_iterations,
    Reason.TIME_LIMIT: Status.time_limit,
    Reason.CANCELLED: Status.cancelled,
    Reason.STALLED: Status.stalled,
    Reason.NOT_FINITE: Status.not_finite,
    Reason.INFEASIBLE: Status.infeasible,
    Reason.UNBOUNDED: Status.unbounded,
    Reason.CROSSED: Status.infeasible,
    Reason.PLATEAU: Status.stalled,
    Reason.ILL_CONDITIONED: Status.stalled,
    Reason.NEGATIVE_WEIGHT: Status.stalled,
    Reason.WRONG_PROX: Status.stalled,
    Reason.CRAWLING: Status.stalled,
}


class Limits(NamedTuple):
    max_iter: int
    tol: float
    tol_grad: float
    time_limit: float


class Algorithm(NamedTuple):
    """What a program runs, in the words of a result."""

    method: str
    linear_solver: str
    dtype: str


class RawResult(NamedTuple):
    algorithm: Algorithm
    #: The numbers that OUTCOME names.
    outcome: list[float]
    parameters: dict[Any, Any]
    #: The values of the method's unknowns.
    point: Any
    memory: Mapping[str, Any]
    #: The numbers that TRACED names, row after row.
    trace: np.ndarray
    peak: int
    #: Of the cost, its gradient and its Hessian.
    evaluations: Any = (0, 0, 0)
