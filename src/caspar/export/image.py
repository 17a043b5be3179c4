"""All of a program's memory as set-up leaves it, and how flat vectors of unknowns and parameters go in and out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from caspar.backends.code import Module, StagedCode
from caspar.backends.device import Device
from caspar.backends.workspace import Workspace
from caspar.errors import CasparError
from caspar.execution.binding import Binding
from caspar.ir.program.language import Buffer, Program
from caspar.ir.program.launches import Unit
from caspar.ir.scalar.node import F64
from caspar.model.symbols import Named

#: Buffers start at multiples of this, with as much to spare, since a SIMD load may reach past either end.
ALIGNMENT = 256
#: For each buffer, the places in it and the entries of a flat vector that they hold.
Moves = dict[Buffer, tuple[np.ndarray, np.ndarray]]


class Unbuilt(Device):
    """Stages a program as some target would, and sets it up on the host. Nothing is compiled."""

    name = "export"

    def __init__(self, lanes: int, teams: int | None, trips: tuple[int, int]) -> None:
        super().__init__()
        self.lanes, self.teams, self.trips = lanes, teams, trips

    def source(self, program: Program) -> str:
        raise NotImplementedError

    def compile(self, program: Program) -> StagedCode:
        return StagedCode(program)

    def load(self, code: StagedCode) -> Module:
        return _Idle(code, self)


class _Idle(Module):
    def bind(self, space: Workspace) -> Callable[[], None]:
        return lambda: None


def moves_of(
    load: Callable[[Mapping[Any, np.ndarray]], Binding], arrays: Sequence[Named], values: Mapping[Any, Any]
) -> Moves | None:
    """Where set-up puts the entries of some arrays, found by numbering them. None if it does more than copy them."""
    sizes = [values[x].size for x in arrays]

    def buffers(flat: np.ndarray) -> dict[Buffer, np.ndarray]:
        parts = np.split(flat, np.cumsum(sizes)[:-1])
        space = load({**values, **{x: part.reshape(values[x].shape) for x, part in zip(arrays, parts)}}).space
        return {buffer: array.copy() for buffer, array in space.arrays.items()}

    numbers, plain = np.arange(sum(sizes)) + 0.375, np.concatenate([[], *(values[x].ravel() for x in arrays)])
    for sign in (1, -1):  # a bound may be able to go one way only
        try:
            marked, shifted, given = (
                buffers(sign * (numbers + 2**30)),
                buffers(sign * (numbers + 2**31)),
                buffers(plain),
            )
        except CasparError:
            continue
        moves: Moves = {}
        for buffer, array in marked.items():
            if not array.shape == shifted[buffer].shape == given[buffer].shape:
                return None
            with np.errstate(invalid="ignore"):  # infinite bounds
                places = np.flatnonzero((buffer.type == F64) & (sign * (shifted[buffer] - 1.0 * array) == 2**30))
            entries = sign * array[places] - (2**30 + 0.375)
            if not np.isin(entries, numbers - 0.375).all():
                return None
            array[places] = plain[entries.astype(int)]
            if not np.array_equal(array, given[buffer], equal_nan=True):
                return None
            moves |= {buffer: (places, entries.astype(int))} if len(places) else {}
        return moves
    return None


@dataclass
class Image:
    """Buffers in one block of `bytes`. A solve writes those from `own` on, so each worker has its copy."""

    units: list[Unit]
    space: Workspace
    unknowns: Moves
    parameters: Moves

    def __post_init__(self) -> None:
        written = {self.space.code.state, *self.unknowns, *self.parameters} | self.space.code.written
        self.starts: dict[Buffer, int] = {}
        self.bytes = 0
        for own in (False, True):
            self.own, self.bytes = self.bytes, self.bytes + ALIGNMENT
            for buffer in (x for x in self.space.code.buffers if (x in written) == own):
                self.starts[buffer] = self.bytes
                self.bytes += -(-self.space.arrays[buffer].nbytes // 64) * 64
            self.bytes += ALIGNMENT + -self.bytes % ALIGNMENT

    def pairs(self, moves: Moves) -> np.ndarray:
        """(place in the own part, counted in float64; entry), by entry."""
        parts = [
            np.stack([(self.starts[x] - self.own) // 8 + places, entries], 1) for x, (places, entries) in moves.items()
        ]
        pairs = np.concatenate([np.zeros((0, 2), int), *parts])
        return pairs[np.argsort(pairs[:, 1], kind="stable")].astype(np.uint32)
