"""All of a program's memory as set-up leaves it, and how flat vectors of unknowns and parameters go in and out."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from caspar.backends.numpy import Interpreter
from caspar.execution.executable import Executable
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Limits
from caspar.export.origins import Moves, Origins, moves
from caspar.ir.program.language import Buffer
from caspar.ir.program.launches import Unit, units_of
from caspar.ir.scalar.node import building
from caspar.solvers.build import Recipe

#: Buffers start at multiples of this, with as much to spare, since a SIMD load may reach past either end.
ALIGNMENT = 256


class Unbuilt(Interpreter):
    """Stages a program as some target would, and sets it up on the host. Nothing is compiled."""

    name, blas = "export", False

    def __init__(self, lanes: int, teams: int | None, trips: tuple[int, int], waits: bool = False) -> None:
        super().__init__()
        self.lanes, self.teams, self.trips, self.waits = lanes, teams, trips, waits


class Image:
    """Buffers in one block of `bytes`. A solve writes those from `own` on, so each worker has its copy."""

    @building()
    def __init__(
        self, recipe: Recipe, executable: Executable, inputs: Inputs, limits: Limits, wanted: Collection[Any]
    ) -> None:
        """Set the solve up. Those of the `wanted` parameters that set-up only copies stay inputs."""
        self.recipe, self.executable, self.inputs, self.limits = recipe, executable, inputs, limits
        bound = executable.load(inputs, limits)
        self.space = bound.space
        fixed = Origins(bound, {x: inputs.parameters[x] for x in wanted}).computed_with(executable.setup)
        #: The first values of the inputs.
        self.start = {x: inputs.start[x] for x in recipe.problem.variables}
        self.free = {x: inputs.parameters[x] for x in wanted if x not in fixed}
        self.unknowns = moves(Origins(bound, self.start).of_unknowns(executable.placements))
        self.parameters = moves(Origins(bound, self.free).of_parameters(executable.setup))
        self._lay_out()

    @cached_property
    def units(self) -> list[Unit]:
        return units_of(self.executable.program)

    def _lay_out(self) -> None:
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
