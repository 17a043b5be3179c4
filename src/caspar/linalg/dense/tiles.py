"""The register tile, in which our own kernels do all of their arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from caspar.ir.program.language import Local, serial
from caspar.ir.scalar.node import Node, Scalar, Type

Entries = Callable[[Node], Sequence[Node]]


def tile(type: Type, shape: tuple[int, int], start: Scalar, stop: Scalar, a: Entries, b: Entries) -> list[list[Node]]:
    """Σₖ a(k) b(k)ᵀ. Each number that is loaded serves a whole row or column of sums, which stay in registers."""
    sums = [[Local(type) for _ in range(shape[1])] for _ in range(shape[0])]
    accumulate(sums, start, stop, a, b)
    return [[total.node() for total in row] for row in sums]


def accumulate(sums: Sequence[Sequence[Local]], start: Scalar, stop: Scalar, a: Entries, b: Entries) -> None:
    """Add to a tile that is open. The terms come in order, so the bits do not depend on how a range is cut."""
    with serial(start, stop) as k:
        right = b(k)
        for row, x in zip(sums, a(k)):
            for total, y in zip(row, right):
                total.set(total + x * y)
