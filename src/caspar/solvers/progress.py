"""What every method shares with the host: limits, the reason for stopping, and a trace that can be watched live."""

from __future__ import annotations

from enum import IntEnum, auto

from caspar.graph.node import BOOL, F64, INT, Node, Scalar, select
from caspar.program.language import Buffer, Var, clock, when

#: What the trace holds for each iteration. When it is full, the program pauses so that the host can empty it.
TRACED, TRACE_LENGTH = ("cost", "seconds", "optimality", "violation", "damping"), 1024
#: A problem is unbounded once its cost falls below minus this, or an unknown passes it.
UNBOUNDED = 1e20
#: Within constraints the threshold is lower, as float64 cannot hold them much further out.
FAR = 1e8
#: Places in the `control` buffer: the host's request to stop, and how many rows of the trace are filled.
CANCEL, FILLED = 0, 1


class Reason(IntEnum):
    RUNNING = 0
    STATIONARY = auto()
    ROUNDING = auto()
    MAX_ITERATIONS = auto()
    TIME_LIMIT = auto()
    CANCELLED = auto()
    STALLED = auto()
    NOT_FINITE = auto()
    INFEASIBLE = auto()
    UNBOUNDED = auto()
    SADDLE = auto()


class Progress:
    """The host sets the limits, and clears the rest for a new solve. A paused program resumes when run again."""

    def __init__(self) -> None:
        self.max_iter, self.time_limit, self.stepwise = Var(), Var(), Var(BOOL)
        #: `gradient` is the largest entry that `tol_grad` is compared with.
        self.tol, self.tol_grad, self.gradient = Var(), Var(), Var()
        self.reason, self.nit, self.started, self.began = Var(INT), Var(INT), Var(BOOL), Var()
        self.filled, self.paused, self.reached = Var(INT), Var(BOOL), Var()
        self.control = Buffer("control", F64, 2, mapped=True)
        self.trace = Buffer("trace", F64, TRACE_LENGTH * len(TRACED), mapped=True)

    def resume(self) -> None:
        with when(~self.started):
            self.began.set(clock())
        self.filled.set(0)
        self.paused.set(False)

    def running(self) -> Node:
        return self.reason.eq(Reason.RUNNING)

    def going(self) -> Node:
        return self.running() & ~self.paused

    def stop(self, condition: Scalar, reason: Reason) -> None:
        """The first reason given stands."""
        self.reason.set(select(self.running() & condition, reason, self.reason))

    def interrupted(self) -> Node:
        return (self.control[CANCEL] > 0) | (clock() - self.began >= self.time_limit)

    def count_step(self) -> None:
        """An iteration has reached its point. It is recorded once that point has been measured."""
        self.nit.set(self.nit + 1)
        self.reached.set(clock() - self.began)

    def record(self, **values: Scalar) -> None:
        """Add a row to the trace. What is not given is zero."""
        row = self.filled.node()
        for k, name in enumerate(TRACED):
            self.trace[row * len(TRACED) + k] = (values | {"seconds": self.reached}).get(name, 0.0)
        self.filled.set(row + 1)
        self.control[FILLED] = row + 1
        self.paused.set((self.stepwise & (self.nit > 0)) | (row + 1 >= TRACE_LENGTH))

    def stop_if_interrupted(self) -> None:
        self.stop(self.control[CANCEL] > 0, Reason.CANCELLED)
        self.stop(clock() - self.began >= self.time_limit, Reason.TIME_LIMIT)
