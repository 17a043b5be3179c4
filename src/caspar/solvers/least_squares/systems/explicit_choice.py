"""When the reduced matrix is made explicit: when compiling if the indices show a chain, or else during a solve.

The second is for what cannot be judged beforehand: indices that are parameters, ill-conditioning that lies in the
numbers, and problems so large that the factor's memory is not taken on trust. The solve then goes on in another
program, so that one which needs no factor pays nothing for it.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import TYPE_CHECKING

from caspar.errors import ModelError, OutOfMemory
from caspar.execution.binding import Binding
from caspar.execution.data import Data
from caspar.execution.progress import Progress, Reason
from caspar.execution.setup import named_in
from caspar.ir.program.language import Var, when
from caspar.ir.scalar.node import BOOL, F64, Node, cast, maximum, select, total
from caspar.ir.stages import row_count
from caspar.solvers.least_squares.systems.reduced_cost import Kind, ReducedCost, Rows, Shape

if TYPE_CHECKING:
    from caspar.compiler.structure.blocks import Blocks, Structure

#: Changing over is worth so many products, and for compiling, as many more as go over so many rows.
PATIENCE, COMPILING = 1500, 1e8
#: Indices that are parameters are looked at after so many.
FIRST_LOOK = 200
#: Beside the host's set-up, a GPU is this much quicker at products; but none takes it less than one of so many rows.
GPU_SPEED, GPU_ROWS = 10, 100_000
#: The blocks of J and Z, and their pairs, are addressed by 32 bits.
MOST_BYTES = 2**33


def shape_of(structure: Structure, eliminated: Blocks) -> Shape:
    families = sorted(structure.families, key=lambda family: family is eliminated)
    slots = ([(families.index(slot.family), slot.index) for slot in term.slots] for term in structure.terms)
    terms = [Rows(term.loops, term.residual_count, own) for term, own in zip(structure.terms, slots)]
    return Shape([Kind(family.blocks, family.dof) for family in families], terms)


def pays_beforehand(shape: Shape, on_gpu: bool) -> bool:
    """Reading the indices makes them guards of the executable."""
    with suppress(ModelError):  # set-up will report an index that is out of range
        return _is_constant(shape) and ReducedCost(shape, Data({})).pays(on_gpu)
    return False


def beats_ldlt(structure: Structure, eliminated: Blocks) -> bool:
    """For a chain, which must be factorised one way or the other."""
    with suppress(ModelError):
        return _is_constant(shape := shape_of(structure, eliminated)) and ReducedCost(shape, Data({})).beats_ldlt()
    return False


def _is_constant(shape: Shape) -> bool:
    return not named_in(index for term in shape.terms if len(term.slots) > 1 for _, index in term.slots)


class Crawl:
    """The program pauses once it has taken many products. The host stops it, or lets it take as many again."""

    def __init__(self, shape: Shape, progress: Progress, on_gpu: bool) -> None:
        self._shape, self._progress, self._on_gpu, self._judged = shape, progress, on_gpu, _is_constant(shape)
        self._speed = GPU_SPEED if on_gpu else 1
        self.due, self._products, self._patience, self._seen = Var(BOOL), Var(), Var(), Var()

    def count(self, products: Node) -> None:
        rows = cast(total(row_count(term.loops) for term in self._shape.terms), F64) + GPU_ROWS * self._on_gpu
        self._patience.set(self._speed * (PATIENCE + COMPILING / rows))
        self._products.set(self._products + products)
        look = maximum(2 * self._seen, self._patience)
        with when(self._products > select(self._seen.eq(0) & (not self._judged), self._speed * FIRST_LOOK, look)):
            self.due.set(True)
            self._progress.pause_at_time.set(0)

    def reconsider(self, bound: Binding) -> None:
        space, progress = bound.space, self._progress
        space[self.due], space[self._seen], space[progress.pause_at_time] = False, space[self._products], math.inf
        with suppress(OutOfMemory):
            if space[progress.reason] == Reason.RUNNING and self._pays(bound):
                space[progress.reason] = Reason.CRAWLING

    def _pays(self, bound: Binding) -> bool:
        space, cost = bound.space, ReducedCost(self._shape, Data(bound.data.values))
        if (products := space[self._products]) > space[self._patience]:
            pays = cost.is_within(products / max(space[self._progress.nit], 1) / self._speed / 2)
        else:
            pays = cost.pays(self._on_gpu)
        if pays := pays and cost.bytes <= MOST_BYTES:
            space.memory.expect(2 * int(cost.bytes))
        return pays
