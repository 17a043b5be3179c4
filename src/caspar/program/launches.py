"""A program as a sequence of kernels and repeats, which is what a CUDA graph can hold.

Uniform code becomes the epilogue of the kernel before it, run by whichever thread finishes last. A `when` around
kernels becomes a flag that each of them tests. So nothing ever returns to the host.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from caspar.graph.node import BOOL, F64, Node, cast, const, leaf, make
from caspar.program.language import Buffer, Program, Var
from caspar.program.schedule import schedule
from caspar.program.statements import (
    Let,
    Parallel,
    Reduce,
    Reduction,
    Signal,
    Statement,
    Store,
    StoreSums,
    When,
    While,
    nested,
)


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
    def written(self) -> set[Buffer]:
        return {s.buffer for s in self.statements if isinstance(s, Store | StoreSums)}

    @cached_property
    def buffers(self) -> list[Buffer]:
        loaded = [s.node.value for s in self.statements if isinstance(s, Let) and s.node.op in ("load", "quad")]
        stored = [s.buffer for s in self.statements if isinstance(s, Store | StoreSums)]
        return list(dict.fromkeys([*(guard.state for guard in self.guards), *loaded, *stored]))

    @cached_property
    def sizes(self) -> list[Node]:
        operands = (s.node.args if isinstance(s, Let) else s.operands for s in self.statements)
        return list(dict.fromkeys(x for group in operands for x in group if x.op == "size"))


@dataclass(eq=False)
class Repeat:
    """Runs its body for as long as its signal is on. The signal is off until a kernel sets it."""

    number: int
    body: list[Kernel | Repeat]


def kernels(launches: Sequence[Kernel | Repeat]) -> Iterator[Kernel]:
    for launch in launches:
        yield from kernels(launch.body) if isinstance(launch, Repeat) else [launch]


def launches_of(program: Program) -> list[Kernel | Repeat]:
    repeats = iter(range(1 << 30))

    def load(buffer: Buffer, index: Node) -> Node:
        return Node("load", (index,), buffer.type, buffer)

    def uniform(out: list[Kernel | Repeat], code: list[Statement], guards: tuple[Var, ...]) -> None:
        if not code:
            return
        for guard in reversed(guards):
            flag = load(guard.state, const(guard.slot))
            code = [Let(flag), When(cast(flag, BOOL), body=code)]
        if not out or isinstance(out[-1], Repeat):
            out.append(Kernel(None))
        assert isinstance(out[-1], Kernel)
        out[-1].epilogue += code

    def signal(number: int, flag: Var) -> list[Statement]:
        value = load(flag.state, const(flag.slot))
        return [Let(value), Signal(number, cast(value, BOOL))]

    def split(body: Sequence[Statement], out: list[Kernel | Repeat], guards: tuple[Var, ...]) -> None:
        code: list[Statement] = []
        for statement in body:
            if not any(isinstance(s, Parallel | While) for s in nested([statement])):
                code.append(statement)
                continue
            if isinstance(statement, When):
                flag = Var(BOOL)
                uniform(out, [*code, Store(flag.state, const(flag.slot), (cast(statement.condition, F64),))], guards)
                split(statement.body, out, (*guards, flag))
            elif isinstance(statement, While):
                repeat = Repeat(next(repeats), [])
                uniform(out, code + signal(repeat.number, statement.flag), guards)
                split(statement.body + signal(repeat.number, statement.flag), repeat.body, ())
                out.append(repeat)
            else:
                assert isinstance(statement, Parallel), "only `loop` and `when` may hold parallel loops"
                uniform(out, code, guards)
                totals = {s.into: leaf(F64) for s in nested(statement.body) if isinstance(s, Reduce)}
                out.append(Kernel(statement, guards, totals=totals))
                uniform(out, [s for into, total in totals.items() for s in arrive(into, total)], guards)
            code = []
        uniform(out, code, guards)

    def arrive(into: Reduction, total: Node) -> list[Statement]:
        before = load(into.buffer, into.index)
        return [Let(before), Store(into.buffer, into.index, (cast(make(into.op, before, total), into.buffer.type),))]

    result: list[Kernel | Repeat] = []
    with program:
        split(program.body, result, ())
    for kernel in kernels(result):
        if loop := kernel.loop:
            bound = [loop.index] if loop.lane is None else [loop.index, loop.lane]
            kernel.loop = replace(loop, body=schedule(loop.body, bound))
        kernel.epilogue = schedule(kernel.epilogue, list(kernel.totals.values()))
    return result
