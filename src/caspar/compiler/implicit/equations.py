"""What lowering hands to an iteration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from caspar.ir.scalar.node import Node, Scalar
from caspar.ir.stages import Source

#: A time that moves is taken to be this much after the first, if it equals it. So it has something to stretch.
INSTANT = 2.0**-200


class Table(NamedTuple):
    """Some inputs of a row, read as `source`. The first `moving` ones are the directions from `first` on."""

    source: Source
    start: Node
    stride: Node
    first: int
    moving: int

    def place(self, row: Scalar, index: Scalar) -> Node:
        """In the operand."""
        return self.start + self.stride * row + index


@dataclass(eq=False)
class Equations:
    kind: str
    settings: tuple[Any, ...]
    rows: Node
    #: The number of values and of inputs, over all rows.
    count: Node
    inputs: Node
    state: Source
    #: The time since the first of `times`. That table holds the first, and then how much later each other is.
    time: Source
    times: Table | None
    #: The last holds the scalars.
    tables: list[Table]
    #: The guess, the first state or the matrix; empty if it is the first table. And the residuals or the rates.
    start: list[Node]
    formula: list[Node]
    directions: int
    #: `kernel.run_on_host`, for the run time, which imports no compiler.
    on_host: Callable[..., Any]

    def run(self, order: int, operand: Any, size: Callable[[Node], int]) -> Any:
        return self.on_host(self, order, operand, size)
