"""A short vector for each of many items, laid out for the way it is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import Node, Scalar, Type


@dataclass(frozen=True)
class Field:
    """Part of each item's record. Records suit gathers: a few wide loads from one or two cache lines."""

    buffer: Buffer
    stride: int
    offset: int
    width: int

    def __getitem__(self, i: Node) -> list[Node]:
        start = i * self.stride + self.offset
        if self.stride % 4 or self.width < 3:
            return [self.buffer[start + k] for k in range(self.width)]
        return [x for k in range(0, self.width, 4) for x in self.buffer.quad((start + k) // 4)][: self.width]

    def __setitem__(self, i: Node, values: Sequence[Scalar]) -> None:
        start = i * self.stride + self.offset
        if self.stride % 4 or self.width < 3:
            for k, value in enumerate(values):
                self.buffer[start + k] = value
        else:
            for k in range(0, self.width, 4):
                self.buffer.set_quad((start + k) // 4, [*values, 0, 0, 0][k : k + 4])


def records(name: str, type: Type, count: Node, *widths: int) -> list[Field]:
    """Fields that share one record for each item. Unless all are narrow, each is padded to groups of four."""
    padded = [-(-width // 4) * 4 if max(widths) >= 3 else width for width in widths]
    buffer = Buffer(name, type, count * sum(padded))
    return [Field(buffer, sum(padded), sum(padded[:k]), width) for k, width in enumerate(widths)]


class Columns:
    """One column for each entry. Columns suit loops that take the items in order."""

    def __init__(self, name: str, type: Type, count: Node, width: int, given: bool = False) -> None:
        self.buffer, self.count, self.width = Buffer(name, type, count * width, given=given), count, width

    def __getitem__(self, i: Node) -> list[Node]:
        return [self.buffer[self.count * k + i] for k in range(self.width)]

    def __setitem__(self, i: Node, values: Sequence[Scalar]) -> None:
        for k, value in enumerate(values):
            self.buffer[self.count * k + i] = value
