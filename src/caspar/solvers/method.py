"""What the front door asks of every method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.backends.base import Backend
from caspar.graph.node import Type
from caspar.model.constraints import Formulation
from caspar.model.symbols import Symbol
from caspar.solvers.progress import Progress
from caspar.terms.lowered import Lowered
from caspar.terms.setup import Binding, Setup


class Method(ABC):
    """Making one lowers the problem; `stage` then records its program, once the target has been chosen."""

    name: str
    model: Lowered
    #: Known after `stage`: how steps are found, and the defaults of `max_iter` and `tol`.
    linear_solver: str
    defaults: tuple[int, float]

    @abstractmethod
    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def prefers_gpu(self) -> bool:
        """Whether there is enough work in an iteration to pay for launching kernels."""

    @abstractmethod
    def stage(self, progress: Progress, setup: Setup, backend: Backend, real: Type) -> None: ...

    @abstractmethod
    def load(self, bound: Binding, start: Mapping[Any, np.ndarray], memory: Mapping[str, np.ndarray]) -> None:
        """Put in the start. `memory` is what `remember` gave for a warm start, perhaps by another method, or empty."""

    @abstractmethod
    def fetch(self, bound: Binding) -> dict[Symbol, np.ndarray]:
        """The last accepted point. Symbols that nothing reads may be missing."""

    def reconsider(self, bound: Binding) -> None:  # noqa: B027
        """After each run of the program: a chance for the host to take back a stop, and have it run on."""

    def remember(self, bound: Binding) -> dict[str, np.ndarray]:
        """Under "multipliers", λ in cost + λ·gap for all constraints' entries; and what else helps a warm start."""
        return {"multipliers": np.zeros(0)}

    def constant(self, values: Mapping[Any, np.ndarray]) -> float:
        """The part of the objective that the program leaves out of its cost."""
        return 0.0
