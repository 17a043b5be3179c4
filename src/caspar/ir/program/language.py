"""Staging: Python runs once and records a program.

    with Program(lanes) as program:
        total = Var()
        with parallel(n) as i:
            y[i] = 2 * x[i]
            total.add(x[i])
        with when(total > 0):
            ...

Code outside a parallel loop is uniform: one thread runs it. Values pass between the two levels through buffers and
`Var`s only.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from caspar.ir.program import statements as st
from caspar.ir.scalar.integers import counter
from caspar.ir.scalar.node import (
    BOOL,
    DTYPES,
    F64,
    INT,
    Arithmetic,
    Node,
    Scalar,
    Type,
    cast,
    const,
    intern,
    is_number,
    leaf,
    node_of,
)

_current: ContextVar[Program] = ContextVar("program")
#: A profile names a loop after the nearest caller that is in one of the owners, and is no helper.
_HELPERS = ("each_job", "Schur.eliminate", "Schur.gather", "Schur.add_up", "Records.", "Sums.")
_OWNERS = ("caspar.solvers.", "caspar.linalg.sparse.", "caspar.linalg.riccati", "caspar.compiler.codegen.prologue")


class Program:
    """A program for a machine whose teams have `lanes` lanes. It has so many `teams` to itself, or a whole device."""

    def __init__(self, lanes: int, teams: int | None = None) -> None:
        self.lanes, self.teams = lanes, teams
        self.body: list[st.Statement] = []
        self.buffers: list[Buffer] = []
        #: The back end on which sparse matrices are factorised, if it is not the program's own.
        self.host: Any = None
        #: Whether a call costs next to nothing. Where it costs a launch, `Apart` leaves its code in place.
        self.cheap_calls = False
        #: Whether it may hand large matrices to a library.
        self.blas = False
        #: Whether a team may wait for another that runs in the same launch: see `Atomic`.
        self.waits = False
        #: If it is set, the program times its own kernels: see `timing`.
        self.timings: Buffer | None = None
        #: What `launches` has made of it; and a call for each procedure that is complete, while staging goes on.
        self.unit: Any = None
        self.on_staged: Callable[[Procedure], object] = lambda procedure: None
        self._open, self._shared = [self.body], list[st.Statement]()
        self._reductions: dict[tuple[Any, ...], st.Reduction] = {}
        with self:
            self.state = Buffer("state", F64, 0)  # every `Var` that is not a procedure's own

    def __enter__(self) -> Program:
        self._token = _current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)


def current() -> Program:
    return _current.get()


def _emit(statement: st.Statement) -> None:
    current()._open[-1].append(statement)


def _pinned(op: str, args: tuple[Node, ...], type: Type, value: Any = None) -> Node:
    """A value that depends on when it is taken, so it is shared with no other."""
    node = Node(op, args, type, value)
    _emit(st.Let(node))
    return node


@contextmanager
def _block(block: st.Block) -> Iterator[None]:
    _emit(block)
    current()._open.append(block.body)
    yield
    current()._open.pop()


@contextmanager
def at_start() -> Iterator[None]:
    """Code that runs before all that the open block has so far: for what that has turned out to need."""
    blocks = current()._open
    blocks.append([])
    yield
    first = blocks.pop()
    blocks[-1][:0] = first


@contextmanager
def tentatively() -> Iterator[None]:
    """Code that is staged only to be looked at, and never runs."""
    current()._open.append([])
    yield
    current()._open.pop()


class Procedure:
    """Uniform code and parallel loops that are staged at their first call, and compiled apart from their callers.

    So a solver that keeps the model in procedures is compiled once for all models. `Var`s that are made inside are
    private: the host cannot see them, and they are not cleared between runs.
    """

    def __init__(self, stage: Callable[[], None]) -> None:
        self._stage = stage
        self.body: list[st.Statement] = []
        self.state: Buffer | None = None
        self.unit: Any = None

    def __call__(self) -> None:
        if self.state is None:
            with self.extended():
                self._stage()
            current().on_staged(self)
        _emit(st.Call(self))

    @contextmanager
    def extended(self) -> Iterator[None]:
        """Stage code at the end of the body."""
        program = current()
        outer = program.state
        program.state = self.state = self.state or Buffer("state", F64, 0)
        program._open.append(self.body)
        yield
        program._open.pop()
        program.state = outer


class Apart:
    """Pieces of code, each `with apart():`, that run where they stand but are compiled apart from what is around them.

    They are the branches of one `Procedure`, as each run of a compiler has a fixed cost. Unless calls are cheap, they
    stay in place.
    """

    def __init__(self) -> None:
        self._procedure, self._pieces = Procedure(lambda: None), 0
        self._piece = Var(INT) if current().cheap_calls else None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if self._piece is None:
            yield
            return
        self._pieces += 1
        self._piece.set(self._pieces)
        with self._procedure.extended(), when(self._piece.eq(self._pieces)):
            yield
        self._procedure()


def size_apart(size: Node) -> Node:
    """A formula of sizes as one run-time argument, wherever `Apart` takes effect and for the same reason."""
    return leaf(INT, size, "size") if current().cheap_calls else size


class Buffer:
    """An array whose size is a run-time argument. Integers are stored in 32 bits, unless it has a `dtype`.

    A `given` buffer is filled by the host and never written, so its loads can be shared and moved. A `mapped` one can
    be read and written by the host while the program runs.
    """

    #: For a `local_array`: "thread" or "team".
    scope: str | None = None

    def __init__(
        self, name: str, type: Type, size: Scalar = 0, *, given: bool = False, mapped: bool = False, dtype: Any = None
    ) -> None:
        self.name, self.dtype = name, dtype or (np.int32 if type == INT else DTYPES[type])
        self.type, self.size, self.given, self.mapped = type, node_of(size), given, mapped
        current().buffers.append(self)

    def __getitem__(self, index: Scalar) -> Node:
        return (intern if self.given else _pinned)("load", (node_of(index),), self.type, self)

    def __setitem__(self, index: Scalar, value: Scalar) -> None:
        _emit(st.Store(self, node_of(index), (cast(value, self.type),)))

    def prefetch(self, index: Node) -> None:
        _emit(st.Prefetch(self, index))

    def quad(self, index: Node) -> list[Node]:
        """Entries 4·index to 4·index + 3, in one wide load."""
        loaded = _pinned("quad", (index,), self.type, self)
        return [intern("field", (loaded,), self.type, k) for k in range(4)]

    def set_quad(self, index: Node, values: Sequence[Scalar]) -> None:
        _emit(st.Store(self, index, tuple(cast(value, self.type) for value in values)))

    def set_lane_sums(self, index: Node, values: Sequence[Node]) -> None:
        _emit(st.StoreSums(self, index, tuple(cast(value, self.type) for value in values)))

    def atomic(self, op: str, index: Scalar, value: Scalar) -> Node:
        before = Local(self.type)
        _emit(st.Atomic(op, self, node_of(index), cast(value, self.type), before))
        return before.node()

    def reduce(self, index: Scalar, op: str, value: Scalar) -> None:
        """Combine a value into an entry that is the same for the whole parallel loop. It arrives when the loop ends."""
        key = (self, node_of(index), op)
        _emit(st.Reduce(current()._reductions.setdefault(key, st.Reduction(*key)), cast(value, F64)))


def local_array(type: Type, size: int, dtype: Any, shared: bool = False) -> Buffer:
    """One for each thread of a parallel loop, or for each team if it is `shared`. It starts with any values."""
    buffer = Buffer("local", type, size, dtype=dtype)
    buffer.scope = "team" if shared else "thread"
    return current().buffers.pop()


class Var(Arithmetic):
    """A uniform variable. The host can set it before a run and read it afterwards."""

    def __init__(self, type: Type = F64, state: Buffer | None = None) -> None:
        self.type, self.state = type, state or current().state
        self.slot: int = self.state.size.value
        self.state.size = const(self.slot + 1)

    def node(self) -> Node:
        return cast(self.state[self.slot], self.type)

    def set(self, value: Scalar) -> None:
        self.state[self.slot] = value

    def add(self, value: Scalar) -> None:
        """From inside a parallel loop: add the value of each active lane."""
        self.state.reduce(self.slot, "add", value)

    def raise_to(self, value: Scalar) -> None:
        """From inside a parallel loop: keep the greatest value, or NaN if there is one."""
        self.state.reduce(self.slot, "maximum", value)


def clear(*variables: Var) -> None:
    for variable in variables:
        variable.set(0)


class Local(Arithmetic):
    """A variable of one thread or lane."""

    def __init__(self, type: Type, value: Scalar = 0) -> None:
        self.type = type
        _emit(st.Assign(self, cast(value, type), declares=True))

    def node(self) -> Node:
        return _pinned("get", (), self.type, self)

    def set(self, value: Scalar) -> None:
        _emit(st.Assign(self, cast(value, self.type)))


def add_each(sums: Sequence[Local], terms: Sequence[Node]) -> None:
    for total, term in zip(sums, terms, strict=True):
        if not is_number(term, 0):
            total.set(total + term)


def call(routine: st.Routine) -> None:
    _emit(routine)
    if current().timings:  # an empty loop, to be charged with its time
        _emit(st.Parallel(counter(), const(0), None, const(0), routine.name))


def clock() -> Node:
    """Seconds since some fixed moment."""
    return _pinned("clock", (), F64)


def lane_sum(value: Scalar) -> Node:
    """The sum over a team, all of whose lanes must be active."""
    value = node_of(value)
    return _pinned("lane_sum", (value,), value.type)


def barrier() -> None:
    """Let each lane of a team see what the others have stored. All of them must be active."""
    _emit(st.Barrier())


@contextmanager
def sharing() -> Iterator[None]:
    """Copies from a thread's arrays to its team's, between two barriers.

    If threads have kept to themselves since the last such copies, those move here. Their loads then overlap.
    """
    program, copies = current(), list[st.Statement]()
    body, last = program._open[-1], program._shared
    if last and last[0] in body and all(map(_is_own, st.nested(body[(at := body.index(last[0])) + len(last) :]))):
        copies, body[at : at + len(last)] = last[1:-1], []
    program._open.append(copies)
    yield
    program._shared = [st.Barrier(), *program._open.pop(), st.Barrier()]
    body += program._shared


def _is_own(s: st.Statement) -> bool:
    if isinstance(s, st.Let) and s.node.op == "load":
        return s.node.value.scope != "team"
    return s.buffer.scope == "thread" if isinstance(s, st.Store) else not isinstance(s, st.Barrier | st.Atomic)


@contextmanager
def when(condition: Scalar) -> Iterator[None]:
    with _block(st.When(cast(condition, BOOL))):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    """The `else` of the `when` just before it."""
    body = current()._open[-1]
    branch = body.pop()
    assert isinstance(branch, st.When), "`otherwise` must follow a `when`"
    condition: Arithmetic = branch.condition
    if any(isinstance(s, st.Parallel | st.While | st.Call | st.Routine | st.Break) for s in st.nested(branch.body)):
        condition = Var(BOOL)  # a node does not outlive its kernel
        condition.set(branch.condition)
    body.append(branch)
    with when(~condition):
        yield


@contextmanager
def loop(condition: Callable[[], Scalar] = lambda: True) -> Iterator[None]:
    """Uniform code and parallel loops, repeated while the condition holds, or until a `break_if`."""
    flag, staged = Var(BOOL), list[st.Statement]()
    flag.set(condition())
    current()._open.append(staged)
    yield
    flag.set(condition())
    current()._open.pop()
    with _block(st.While(flag)):
        _lower_jumps(_lower_pause(staged), flag)


def break_if(condition: Scalar = True) -> None:
    """Leave the innermost `loop`. It may stand within `when`s, but not in a parallel loop or another procedure."""
    with when(condition):
        _emit(st.Break())


def pause_if(condition: Scalar) -> None:
    """Leave the `loop` in whose own body this stands, so that the next run of the program goes on from here."""
    _emit(st.Pause(cast(condition, BOOL)))


def _lower_pause(body: list[st.Statement]) -> list[st.Statement]:
    at = next((k for k, s in enumerate(body) if isinstance(s, st.Pause)), None)
    if at is None:
        return body
    resuming, lowered = Var(BOOL), list[st.Statement]()
    current()._open.append(lowered)
    resumed = resuming.node()
    resuming.set(False)
    with when(~resumed):
        current()._open[-1] += body[:at]
        resuming.set(body[at].operands[0])
        break_if(resuming)
    return current()._open.pop() + body[at + 1 :]


def _lower_jumps(body: list[st.Statement], going: Var) -> None:
    """Emit statements with each break as a cleared flag, on which all that follows it depends."""
    for k, statement in enumerate(body):
        if isinstance(statement, st.Break):
            return going.set(False)
        if isinstance(statement, st.When) and any(isinstance(s, st.Break) for s in st.nested(statement.body)):
            with when(statement.condition):
                _lower_jumps(statement.body, going)
            if body[k + 1 :]:
                with when(going):
                    _lower_jumps(body[k + 1 :], going)
            return None
        _emit(statement)
    return None


@contextmanager
def as_long_as(going: Local) -> Iterator[None]:
    """A loop within one thread of `parallel`."""
    with _block(st.AsLongAs(going)):
        yield


@contextmanager
def serial(start: Scalar, stop: Scalar) -> Iterator[Node]:
    """A counted loop within one thread. In a team, all lanes must have the same ends."""
    index = Node("step", (), INT, None)
    with _block(st.Serial(index, node_of(start), node_of(stop))):
        yield index


def _label() -> str:
    """For a profile: the method, or the linear solver's function, that is staging a loop."""
    frame = sys._getframe(1)
    while current().timings and frame.f_back:
        name = frame.f_code.co_qualname.partition(".<")[0].replace("._", ".").lstrip("_")
        if frame.f_globals["__name__"].startswith(_OWNERS) and not name.startswith(_HELPERS):
            return name
        frame = frame.f_back
    return "model"


@contextmanager
def parallel(count: Scalar, rows: Scalar | None = None) -> Iterator[Node]:
    """One thread for each item. `count` is made of sizes; `rows` counts the trips of inner loops, if there are any."""
    index = counter()
    with _block(st.Parallel(index, node_of(count), None, node_of(count if rows is None else rows), _label())):
        yield index


@contextmanager
def teams(count: Scalar, rows: Scalar, busy: Var | None = None) -> Iterator[tuple[Node, Node]]:
    """One team for each item. Yields the item and the lane. `busy` is the share of the rows that have work."""
    index, lane = counter(), counter(current().lanes)
    with _block(st.Parallel(index, node_of(count), lane, node_of(rows), _label(), busy)):
        yield index, lane


def team_count(items: Scalar) -> Node:
    """How many teams have one lane for each item."""
    return (node_of(items) + current().lanes - 1) // current().lanes


@contextmanager
def lanes(count: Scalar, rows: Scalar | None = None) -> Iterator[Node]:
    """One lane for each item: `parallel`, with SIMD on a CPU."""
    with teams(team_count(count), count if rows is None else rows) as (team, lane):
        index = team * current().lanes + lane
        with when(index < count):
            yield index


@contextmanager
def across(lane: Node, start: Scalar, stop: Scalar) -> Iterator[Node]:
    """A range shared among the lanes of one team."""
    start, stop = node_of(start), node_of(stop)
    with serial(0, team_count(stop - start)) as trip:
        index = start + trip * current().lanes + lane
        with when(index < stop):
            yield index
