"""What every method shares with the host: limits, the reason for stopping, and a trace that can be watched live."""

from __future__ import annotations

from enum import Enum, IntEnum, auto

from caspar.ir.program.language import Buffer, Var, break_if, clock, pause_if, when
from caspar.ir.scalar.node import BOOL, F64, FALSE, INT, Node, Scalar, cast, finite, select

#: What the trace holds for each iteration, after the number of its rows. It pauses the program when it is full.
TRACED, TRACE_LENGTH = ("cost", "seconds", "optimality", "violation", "damping"), 1024
#: A program's first variables, which say how it ended. `gradient` is the largest entry, which `tol_grad` bounds.
OUTCOME = ("reason", "nit", "cost", "initial_cost", "optimality", "violation", "gradient")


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
    CROSSED = auto()
    PLATEAU = auto()
    ILL_CONDITIONED = auto()
    NEGATIVE_WEIGHT = auto()
    WRONG_PROX = auto()
    CRAWLING = auto()


class Role(Enum):
    """A program has a host that looks at each stop, or it is exported and has none, or it is one member of a batch."""

    ATTENDED = auto()
    EXPORTED = auto()
    MEMBER = auto()


class Progress:
    """The host sets the limits, and clears the rest for a new solve. A paused program resumes when run again."""

    def __init__(self, role: Role = Role.ATTENDED) -> None:
        self.role = role
        self.reason, self.nit = Var(INT), Var(INT)
        self.cost, self.initial_cost, self.optimality, self.violation, self.gradient = (Var() for _ in OUTCOME[2:])
        self.max_iter, self.time_limit, self.tol, self.tol_grad = Var(), Var(), Var(), Var()
        #: The user's cost is sign · (the method's + offset).
        self.sign, self.offset = Var(), Var()
        #: It pauses after each step, or once so many rows are `filled`, or after so many seconds in all.
        self.stepwise, self.pause_at_row, self.pause_at_time = Var(BOOL), Var(), Var()
        self.started, self.paused, self.began, self.reached = Var(BOOL), Var(BOOL), Var(), Var()
        self.filled, self.room = Var(INT), Var(INT)
        #: How often the cost, its gradient, and its Hessian or a product with that have been evaluated.
        self.nfev, self.njev, self.nhev = Var(), Var(), Var()
        #: Zero, or the reason for which the host asks the program to stop.
        self.request = Buffer("request", F64, 1, mapped=True)
        rows = 1 if role is Role.EXPORTED else TRACE_LENGTH
        self.trace = Buffer("trace", F64, 1 + rows * len(TRACED), mapped=True)

    def resume(self, measured: Scalar = False) -> None:
        """The host may have cancelled during a pause, which takes effect at once if the point is `measured`."""
        with when(~self.started & (self.room > 0)):
            self.began.set(clock())
        self.paused.set(False)
        if measured is not False and self.role is not Role.MEMBER:
            with when(measured):
                self.stop_if_interrupted()

    def running(self) -> Node:
        return self.reason.eq(Reason.RUNNING)

    def succeeded(self) -> Node:
        return self.reason.eq(Reason.STATIONARY) | self.reason.eq(Reason.ROUNDING)

    def going(self) -> Node:
        return self.running() & ~self.paused

    def stop(self, condition: Scalar, reason: Scalar) -> None:
        """The first reason given stands."""
        self.reason.set(select(self.running() & condition, reason, self.reason))

    def interrupted(self) -> Node:
        return (self.request[0] > 0) | self._overdue()

    def _overdue(self) -> Node:
        """A batch's time limit is the host's to keep, by a request."""
        return clock() - self.began >= self.time_limit if self.role is not Role.MEMBER else FALSE

    def checkpoint(self, recorded: Scalar = True) -> None:
        """In a method's `loop(progress.going)`, once a point is `recorded`: the place to stop, or to pause."""
        with when(recorded):
            self.stop_if_interrupted()
        break_if(~self.running())
        if self.role is Role.MEMBER:  # it ends the trip first, so that members in lockstep all make the same one
            self.paused.set(self.stepwise & recorded)
        else:
            pause_if(self.paused)

    def count(self, *counters: Var) -> None:
        """One more of some evaluations, if there is a host to read them."""
        for counter in counters if self.role is Role.ATTENDED else ():
            counter.set(counter + 1)

    def count_step(self) -> None:
        """An iteration has reached its point. It is recorded once that point has been measured."""
        self.nit.set(self.nit + 1)
        with when(self.room > 0):
            self.reached.set(clock() - self.began)

    def record(self, **values: Scalar) -> None:
        """Add a row to the trace, if it has room. What is not given is zero."""
        row = self.filled.node()
        values |= {"cost": self.sign * (self.offset + values["cost"]), "seconds": self.reached}
        for name in ("cost", "optimality", "violation"):
            getattr(self, name).set(values.get(name, 0.0))
        self.initial_cost.set(select(self.nit.eq(0), self.cost, self.initial_cost))
        with when(row < self.room):
            for k, name in enumerate(TRACED):
                self.trace[1 + row * len(TRACED) + k] = values.get(name, 0.0)
            self.trace[0] = row + 1
        self.filled.set(row + 1)
        due = self.stepwise | (self.reached >= self.pause_at_time)
        self.paused.set((due & (self.nit > 0)) | (row + 1 >= self.pause_at_row))

    def stop_if_interrupted(self) -> None:
        request = self.request[0]
        self.stop(request > 0, cast(request, INT))
        self.stop(self._overdue(), Reason.TIME_LIMIT)

    def settle(self) -> None:
        """Put the outcome as the user is to see it."""
        self.reason.set(select(finite(self.cost), self.reason, Reason.NOT_FINITE))
