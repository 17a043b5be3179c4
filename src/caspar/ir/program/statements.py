"""What a program is made of. Values are graph nodes; statements put effects in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from caspar.ir.scalar.node import Node

if TYPE_CHECKING:
    from caspar.ir.program.language import Buffer, Local, Procedure, Var


@dataclass(eq=False)
class Statement:
    @property
    def operands(self) -> Sequence[Node]:
        """The values that the statement needs, not counting its body's."""
        return [x for value in vars(self).values() for x in (value if isinstance(value, tuple) else [value])
                if isinstance(x, Node)]  # fmt: skip


@dataclass(eq=False)
class Let(Statement):
    """Compute a node here. Loads of what can change are pinned by one; scheduling gives one to every node."""

    node: Node


@dataclass(eq=False)
class Store(Statement):
    """One value, or an aligned group of four, in which case the index counts groups."""

    buffer: Buffer
    index: Node
    values: tuple[Node, ...]


@dataclass(eq=False)
class StoreSums(Statement):
    """buffer[index + k] = the sum of values[k] over the lanes of a team."""

    buffer: Buffer
    index: Node
    values: tuple[Node, ...]


@dataclass(eq=False)
class Atomic(Statement):
    """Combine a value into an entry by "add", "minimum" or "maximum". `before` gets what the entry held.

    The order may vary, so solvers only count with these. Where teams may wait, "release" adds once the team's stores
    are done. "acquire" changes nothing, and may wait for the entry to reach the value; it sees what was released.
    """

    op: str
    buffer: Buffer
    index: Node
    value: Node
    before: Local


@dataclass(eq=False)
class Assign(Statement):
    local: Local
    value: Node
    declares: bool = False


@dataclass(eq=False, frozen=True)
class Reduction:
    """An entry into which a parallel loop combines values, by "add" or "maximum", in float64 and in a fixed order."""

    buffer: Buffer
    index: Node
    op: str


@dataclass(eq=False)
class Reduce(Statement):
    into: Reduction
    value: Node


@dataclass(eq=False)
class Signal(Statement):
    """Tell a repeated sequence of kernels whether to go round again."""

    loop: int
    value: Node


@dataclass(eq=False)
class Barrier(Statement):
    """The lanes of a team meet, and each then sees what the others have stored."""


@dataclass(eq=False)
class Prefetch(Statement):
    """On a CPU: bring an entry towards the cache. The kernel loads from this buffer anyway; the index may be any."""

    buffer: Buffer
    index: Node


@dataclass(eq=False)
class Break(Statement):
    """Leave the innermost `While`. Like `Pause`, it is lowered to flags as soon as that loop has been staged."""


@dataclass(eq=False)
class Pause(Statement):
    """Leave the loop if the condition holds. When the program runs again, that loop goes on from here."""

    condition: Node


@dataclass(eq=False)
class Call(Statement):
    procedure: Procedure


@dataclass(eq=False)
class Routine(Statement):
    """A call of a library, from uniform code: see `matrices`. It writes its first few fields."""

    outputs: ClassVar[int] = 1

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def arguments(self) -> list[Any]:
        return list(vars(self).values())

    @property
    def written(self) -> list[Buffer]:
        return [getattr(x, "buffer", x) for x in self.arguments[: self.outputs]]


@dataclass(eq=False, kw_only=True)
class Block(Statement):
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class When(Block):
    condition: Node


@dataclass(eq=False)
class Serial(Block):
    index: Node
    start: Node
    stop: Node


@dataclass(eq=False)
class AsLongAs(Block):
    """A loop within one thread."""

    going: Local


@dataclass(eq=False)
class While(Block):
    flag: Var


@dataclass(eq=False)
class Parallel(Block):
    """Independent items. With a `lane`, each item is a team in lockstep: a warp, or the lanes of a SIMD register."""

    index: Node
    count: Node
    lane: Node | None
    rows: Node  # how often the innermost statements run in all, to judge whether threads pay
    label: str = ""  # for a profile
    busy: Var | None = None  # the share of those rows that have work this time, if that varies


def nested(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Block):
            yield from nested(statement.body)
