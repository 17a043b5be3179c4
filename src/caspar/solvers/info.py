"""What all the results of one solver share. It holds no executable of a solve, so a result keeps none of its memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from caspar.model.constraints import Formulation


@dataclass(eq=False)
class SolverInfo:
    problem: Formulation
    #: The problem as the method takes it, to which a result's values and memory belong.
    smooth: Formulation
    method: str
    target: str
    device: int | str
    options: Mapping[str, Any]
    compile_seconds: float
    #: The programs of covariances, and of the latest sensitivities.
    derivatives: dict[Any, Any] = field(default_factory=dict)
    #: A weak reference to the solver's `KeptState`, if it has one.
    kept: Any = None
    #: The gathers of `Result.shifted`.
    shifts: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.with_fixed = [x for x in self.problem.variables if x.fixed is not None]

    @property
    def has_slacks(self) -> bool:
        return len(self.smooth.variables) > len(self.problem.variables)

    def __getstate__(self) -> dict[str, Any]:
        options = {name: x for name, x in self.options.items() if name != "stream"}
        return vars(self) | {"options": options, "derivatives": {}, "shifts": {}, "kept": None}
