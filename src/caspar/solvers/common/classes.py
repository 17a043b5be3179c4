"""The unknowns of a regression that has several classes or outputs, as a matrix with a column for each."""

from __future__ import annotations

from typing import NamedTuple

from caspar.compiler.codegen.point import Point
from caspar.ir.scalar.node import Node, select


class Classes(NamedTuple):
    """Each has `size` unknowns. Unknowns of any other shape make one class."""

    number: int
    size: int
    #: Each symbol's first row, and its strides from row to row and from class to class.
    parts: tuple[tuple[int, int, int], ...] = ((0, 1, 0),)

    @staticmethod
    def of(point: Point, columns: int) -> Classes | None:
        """If every symbol has an axis of classes, as intercepts and the weights of so many columns do."""
        offsets = point.segments[0].offsets
        number = next((x.size // columns for x in offsets if x.ndim == 2 and columns in x.shape), 1)
        if number == 1 or not all(x.ndim in (1, 2) and number in x.shape for x in offsets):
            return None
        parts = sorted(
            (start // number, number, 1) if x.shape[-1] == number else (start // number, 1, x.size // number)
            for x, start in offsets.items()
        )
        return Classes(number, point.columns // number, tuple(parts))

    def place(self, i: Node, c: Node | int) -> Node:
        """Of unknown i of class c, in a step."""
        found = i
        for first, down, across in self.parts if self.number > 1 else ():
            found = select(i >= first, first * self.number + (i - first) * down + c * across, found)
        return found
