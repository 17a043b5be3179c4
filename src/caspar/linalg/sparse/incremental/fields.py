"""The records of integers that the host writes and the staged code reads. Each name is a field's offset."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from caspar.ir.program.language import Buffer, Var
from caspar.ir.scalar.node import Node

#: An element: its range of slots; its rows, and its columns with that of r; where its numbers start, and its places;
#: the front into which it is assembled, or 0 for none; and whether the next one there has the same vertices.
FIRST_SLOT, END_SLOT, HEIGHT, WIDTH, NUMBERS, PLACES, HOME, JOINS, ELEMENT = range(9)
#: A slot is one vertex of one element: that element; where the slot's part of the gradient is among the numbers, with
#: its part of the diagonal one row further; and the vertex's next slot, or -1.
OWNER, GRADIENT, NEXT, SLOT = range(4)
#: A vertex goes by its first column, and the other columns' records stay empty. Its columns; the front that has them
#: as pivots; its first slot, or -1; the last update that changed its slots; and the analysis's own notes.
DOF, FRONT, HEAD, CHANGED, NOTE, VERTEX = range(6)
#: A front: as in `tables.Front`, with all its rows but that of r; its parent; the update that made it; where its
#: list starts, with so many children and elements; and the size classes of its storage and of its list.
BASE, KEPT, BANDS, INVERSES, PIVOTS, ROWS, PARENT, BORN, LIST, CHILDREN, ELEMENTS, CLASS, LIST_CLASS, RECORD = range(14)
#: The analysis's counters: the fronts in use, their panels of pivots, and their cost; the updates; the fronts, numbers
#: and integers ever handed out; and then by size class, the first free front and the first free list.
LIVE, PANELS, COST, UPDATES, MADE, STORED, LISTED, FREE = range(8)
CLASSES = 128

T = TypeVar("T")


class ForestTables(NamedTuple, Generic[T]):
    """A front's list has the column of each row; a *place* for each row of its border and for r; its children; and its
    elements. A place is two offsets within the parent: that of the row, and that of the column of the same number.
    """

    elements: T
    slots: T
    vertices: T
    fronts: T
    lists: T
    #: A place for each column of each element.
    places: T
    #: The fronts in use, each after its children.
    sequence: T


class FactorLayout(NamedTuple):
    """What the host needs of a `KeptFactor`, under the same names."""

    tables: ForestTables[Buffer]
    columns: Node
    room: Node
    storage: Node
    counters: Buffer
    numbers: Buffer
    metric: Buffer
    singular: Var


class InverseLayout(NamedTuple):
    """What the host needs of a `KeptInverse`."""

    band: int
    answers: Buffer
    question: Buffer
    fronts: Var
    columns: Var
    inflation: Var
