"""A program as a sequence of kernels and repeats, which is what a CUDA graph can hold.

Uniform code becomes the epilogue of the kernel before it, run by whichever thread finishes last. A `when` around
plain kernels becomes a flag that each of them tests. So nothing ever returns to the host.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from caspar.ir.program.language import Buffer, Procedure, Program, Var
from caspar.ir.program.schedule import schedule
from caspar.ir.program.statements import (
    Atomic,
    Call,
    Let,
    Parallel,
    Reduce,
    Reduction,
    Routine,
    Signal,
    Statement,
    Store,
    StoreSums,
    When,
    While,
    nested,
)
from caspar.ir.program.timing import add_timing
from caspar.ir.scalar.node import BOOL, F64, Node, cast, const, leaf, make
from caspar.ir.scalar.walk import postorder


@dataclass(eq=False)
class Kernel:
    loop: Parallel | None
    guards: tuple[Var, ...] = ()
    epilogue: list[Statement] = field(default_factory=list)
    #: The result of each of the loop's reductions, for the epilogue.
    totals: dict[Reduction, Node] = field(default_factory=dict)

    @cached_property
    def statements(self) -> list[Statement]:
        return list(nested([*(self.loop.body if self.loop else []), *self.epilogue]))

    @cached_property
    def operations(self) -> dict[str, None]:
        """In the order of their first use."""
        return dict.fromkeys([s.node.op for s in self.statements if isinstance(s, Let)])

    @cached_property
    def _stores(self) -> list[Buffer]:
        return [s.buffer for s in self.statements if isinstance(s, (Store, StoreSums, Atomic))]

    @cached_property
    def written(self) -> set[Buffer]:
        return set(self._stores)

    @cached_property
    def _arrays(self) -> list[Buffer]:
        loaded = [s.node.value for s in self.statements if isinstance(s, Let) and s.node.op in ("load", "quad")]
        return list(dict.fromkeys([*(guard.state for guard in self.guards), *loaded, *self._stores]))

    @cached_property
    def local_arrays(self) -> list[Buffer]:
        return [buffer for buffer in self._arrays if buffer.scope]

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Those that it is given."""
        return [buffer for buffer in self._arrays if not buffer.scope]

    @cached_property
    def signals(self) -> list[int]:
        """The numbers of the repeats that it steers."""
        return sorted({s.loop for s in self.statements if isinstance(s, Signal)})

    @cached_property
    def sizes(self) -> list[Node]:
        operands = (s.node.args if isinstance(s, Let) else s.operands for s in self.statements)
        return list(dict.fromkeys(x for group in operands for x in group if x.op == "size"))


@dataclass(eq=False)
class Repeat:
    """Runs its body for as long as its signal is on, or at most `once`. The kernel before it sets the signal."""

    number: int
    body: list[Launch]
    once: bool


@dataclass(eq=False)
class Unit:
    """A program's main part or one of its procedures: what is compiled in one piece. As a launch, it is a call."""

    owner: Procedure | Program

    @cached_property
    def launches(self) -> list[Launch]:
        """They are made once, as that adds to the state; and only when asked for, as the body must be complete."""
        assert self.owner.state is not None
        return _Splitter(self.owner.state).split(self.owner.body, [], ())

    @cached_property
    def parts(self) -> list[Launch]:
        return postorder(self.launches, lambda launch: launch.body if isinstance(launch, Repeat) else ())

    @cached_property
    def kernels(self) -> list[Kernel]:
        """Scheduled."""
        kernels = [part for part in self.parts if isinstance(part, Kernel)]
        for kernel in kernels:
            if loop := kernel.loop:
                bound = [loop.index] if loop.lane is None else [loop.index, loop.lane]
                kernel.loop = replace(loop, body=schedule(loop.body, bound))
            kernel.epilogue = schedule(kernel.epilogue, list(kernel.totals.values()))
        return kernels


Launch = Kernel | Repeat | Unit | Routine


def unit_of(owner: Procedure | Program) -> Unit:
    owner.unit = owner.unit or Unit(owner)
    return owner.unit


def units_of(program: Program) -> list[Unit]:
    """Each unit after those that it calls; the main one is last."""
    first = program.unit is None
    units = postorder([unit_of(program)], lambda unit: [part for part in unit.parts if isinstance(part, Unit)])
    if first and program.timings:
        add_timing([kernel for unit in units for kernel in unit.kernels], program.timings)
    return units


def kernels_of(program: Program) -> list[Kernel]:
    return [kernel for unit in units_of(program) for kernel in unit.kernels]


def routines_of(program: Program) -> list[Routine]:
    return [part for unit in units_of(program) for part in unit.parts if isinstance(part, Routine)]


def _load(buffer: Buffer, index: Node) -> Node:
    return Node("load", (index,), buffer.type, buffer)


def _holds(statement: Statement, *kinds: type) -> bool:
    return any(isinstance(s, kinds) for s in nested([statement]))


def _uniform(out: list[Launch], code: list[Statement], guards: tuple[Var, ...]) -> None:
    if not code:
        return
    for guard in reversed(guards):
        flag = _load(guard.state, const(guard.slot))
        code = [Let(flag), When(cast(flag, BOOL), body=code)]
    if not out or not isinstance(out[-1], Kernel):
        out.append(Kernel(None))
    assert isinstance(out[-1], Kernel)
    out[-1].epilogue += code


def _arrival(into: Reduction, total: Node) -> list[Statement]:
    before = _load(into.buffer, into.index)
    return [Let(before), Store(into.buffer, into.index, (cast(make(into.op, before, total), into.buffer.type),))]


class _Splitter:
    def __init__(self, state: Buffer) -> None:
        self.state, self.numbers = state, itertools.count()

    def split(self, body: Sequence[Statement], out: list[Launch], guards: tuple[Var, ...]) -> list[Launch]:
        code: list[Statement] = []
        for s in body:
            if not _holds(s, Parallel, While, Call, Routine):
                code.append(s)
                continue
            if isinstance(s, When):
                self.branch(s, code, out, guards)
                code = []
                continue
            _uniform(out, code, guards)
            code = []
            if isinstance(s, Parallel):
                totals = {x.into: leaf(F64) for x in nested(s.body) if isinstance(x, Reduce)}
                out.append(Kernel(s, guards, totals=totals))
                _uniform(out, [x for into, total in totals.items() for x in _arrival(into, total)], guards)
            elif isinstance(s, Call):
                out.append(unit_of(s.procedure))
            elif isinstance(s, Routine):
                out.append(s)
            else:
                assert isinstance(s, While), "only `loop` and `when` may hold parallel loops"
                repeat, flag = Repeat(next(self.numbers), [], once=False), (s.flag.state, const(s.flag.slot))
                first, again = ([Let(x), Signal(repeat.number, cast(x, BOOL))] for x in (_load(*flag), _load(*flag)))
                _uniform(out, first, ())
                self.split(s.body + again, repeat.body, ())
                out.append(repeat)
        _uniform(out, code, guards)
        return out

    def branch(self, s: When, before: list[Statement], out: list[Launch], guards: tuple[Var, ...]) -> None:
        if _holds(s, While, Call, Routine):
            repeat = Repeat(next(self.numbers), [], once=True)
            _uniform(out, [*before, Signal(repeat.number, s.condition)], ())
            self.split(s.body, repeat.body, ())
            out.append(repeat)
        else:
            flag = Var(BOOL, self.state)
            _uniform(out, [*before, Store(flag.state, const(flag.slot), (cast(s.condition, F64),))], guards)
            self.split(s.body, out, (*guards, flag))
