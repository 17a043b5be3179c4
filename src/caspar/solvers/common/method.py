"""What the front door asks of every method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from caspar.backends.device import Device
from caspar.compiler.codegen.point import Point
from caspar.compiler.problem import LoweredProblem
from caspar.execution.progress import Progress, Reason
from caspar.execution.setup import Setup
from caspar.execution.unknowns import EndToEnd, Placements
from caspar.ir.program.language import Buffer, Var
from caspar.ir.scalar.node import Type
from caspar.model.constraints import Formulation

if TYPE_CHECKING:
    from caspar.solvers.least_squares.incremental.layout import KeptLayout
    from caspar.solvers.least_squares.review import Review


class Method(ABC):
    """Making one lowers the problem; `stage` then records its program, once the target has been chosen."""

    name: str
    #: Otherwise it only evaluates, and its memory is buffers that have other uses.
    is_solve = True
    #: Known after `stage`: the reasons for stopping after which float64 may get further, with which other options.
    fallbacks: Mapping[Reason, Mapping[str, Any]] = {}
    #: The problem as the method takes it, which may have more unknowns and constraints than it was given.
    problem: Formulation
    model: LoweredProblem
    #: Known after `stage`: how steps are found, and the defaults of `max_iter` and `tol`.
    linear_solver: str
    defaults: tuple[int, float]
    #: Known after `stage`: "float32" if it works in mixed precision.
    dtype = "float64"
    #: The unknowns, unless set-up lays them out. Then the method has its own `placements`.
    point: Point | None
    #: What one solve leaves for the next; NaN where it left nothing. "multipliers" is λ in cost + λ·gap.
    memory: dict[str, Buffer]
    #: Known after `stage`: if it has one, it goes on where a parameter sets an entry outside its bounds, by so much.
    excess: Var | None = None
    #: Known after `stage`: the host's part of a solve, if it has one.
    review: Review | None = None
    #: Known after `stage`: where it keeps its state between solves, if it does.
    kept: KeptLayout | None = None

    @abstractmethod
    def prefers_gpu(self) -> bool:
        """Whether there is enough work in an iteration to pay for launching kernels."""

    @abstractmethod
    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None: ...

    def prepare(self) -> None:  # noqa: B027
        """Stage what comes before the first iteration, given the start within its bounds, and the memory."""

    def remember(self) -> None:  # noqa: B027
        """Stage the filling of the memory, after the last iteration."""

    @cached_property
    def placements(self) -> Placements:
        """Known after `stage`: where the unknowns lie."""
        segments = self.point.segments if self.point else []
        return Placements(EndToEnd(segment.x, segment.family.symbols) for segment in segments)
