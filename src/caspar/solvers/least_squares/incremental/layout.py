"""Where an incremental program has its data. Each size here is a capacity, which the host chooses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from caspar.execution.steps import CheckIndex
from caspar.ir.program.language import Buffer, Var
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Source, Stored
from caspar.linalg.sparse.incremental.fields import FactorLayout, InverseLayout
from caspar.linalg.sparse.incremental.forest import ElementShape
from caspar.model.symbols import Symbol

#: The first changed entry of an array that has not changed.
UNCHANGED = 2**31 - 1


class Task(IntEnum):
    """What one run of the program does. Those after INTAKE linearise first, and the last two factorise."""

    SOLVE = 0
    INTAKE = auto()
    LINEARISE = auto()
    PATH = auto()
    DIAGONAL = auto()


class SourceLayout(NamedTuple):
    source: Source
    buffer: Buffer
    #: The parameter that it holds as given; or else what it is computed from, and whether from any row count too.
    parameter: Stored | None
    needs: set[Stored]
    counted: bool


class FamilyLayout(NamedTuple):
    symbols: Sequence[Symbol]
    size: int
    dof: int
    capacity: Node
    #: Its first column.
    start: Node
    #: Which entries are fixed, and the lower and the upper bounds; and the parameters that these depend on.
    limits: tuple[Buffer | None, Buffer | None, Buffer | None]
    needs: Sequence[Stored]


class TermLayout(NamedTuple):
    shape: ElementShape
    rows: Node
    capacity: Node
    #: The parameters that it reads.
    needs: set[Stored]
    checks: Sequence[CheckIndex]


@dataclass(eq=False)
class KeptLayout:
    sources: Sequence[SourceLayout]
    families: Sequence[FamilyLayout]
    terms: Sequence[TermLayout]
    equal_sizes: Sequence[tuple[Node, Node]]
    #: The host writes the values of some sizes into `counts`; and into `changes`, whether any of them has changed, and
    #: then each source's first changed entry.
    sizes: Mapping[Node, int]
    counts: Buffer
    changes: Buffer
    #: The host sets these: what to do; whether the point is linearised already; and whether a step may be local.
    task: Var
    linearised: Var
    local: Var
    #: After the intake: each slot's vertex; whether any is new; and whether an index is out of range.
    wanted: Buffer
    rewired: Var
    fault: Var
    #: Its first entry says whether a column of J is zero, or rests on a bound with no gradient.
    flags: Buffer
    factor: FactorLayout
    inverse: InverseLayout
