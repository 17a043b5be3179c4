"""What set-up leaves: one set of data, loaded into a workspace."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from caspar.backends.workspace import Workspace
from caspar.execution.data import Data
from caspar.ir.scalar.node import Node


@dataclass
class Binding:
    data: Data
    space: Workspace
    #: How many threads a CPU will run the program on.
    threads: int
    #: The parts of buffers that hold each parameter as it is given.
    views: dict[Any, list[Any]] = field(default_factory=dict)
    #: The new number of each block, for the families that were renumbered. A family is known by its count.
    renumberings: dict[Node, Any] = field(default_factory=dict)
    #: The sorted rows of each `sorting.Gather`, for as long as data may have to be copied into that order.
    row_orders: dict[Any, Any] = field(default_factory=dict)
    #: The rows, entries and factor entries of the sparse matrix that is factorised, if one is.
    factorised: dict[str, int] = field(default_factory=dict)
    #: The unknowns, if they lie end to end, and the method's memory: each a `FlatArrays` view of the workspace.
    point: Any = None
    memory: Any = None
    #: Whether the iterations of the latest solve were so short that the next needs no watching.
    quick: bool = False

    def set_size(self, size: Node, value: int) -> None:
        self.data.values[size] = int(value)  # type: ignore[index]
