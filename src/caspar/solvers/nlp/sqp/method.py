"""`method="sqp"`. It shares the interior point's model, KKT system and warm start."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from caspar.model.constraints import Formulation
from caspar.solvers.nlp.method import InteriorPoint
from caspar.solvers.nlp.sqp.algorithm import SqpLoop


class Sqp(InteriorPoint):
    name = "sqp"

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        super().__init__(problem, options)
        self.hessian = options.get("hessian", "auto")

    def stage_iterations(self) -> None:
        self.loop.scaling.lasting = True
        SqpLoop(self.loop).stage()
