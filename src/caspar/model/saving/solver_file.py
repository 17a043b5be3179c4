"""A problem and its settings, written as the index of a saved file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from caspar.ir.scalar.node import building
from caspar.model.constraints import Formulation
from caspar.model.saving import archive
from caspar.model.saving.encoding import Encoder
from caspar.outputs import FileName


@building()
def write(path: FileName, problem: Formulation, settings: Mapping[str, Any]) -> None:
    encoder, constraints = Encoder(), [*problem.constraints, *(bound.constraint for bound in problem.bounds)]
    index = {
        "objective": encoder.value(problem.objective),
        "sign": problem.sign,
        "variables": encoder.value(tuple(problem.variables)),
        "constraints": [encoder.value((c.condition, c.name, c in problem.guards)) for c in constraints],
    }
    archive.write(path, index | {"settings": settings, "table": encoder.table}, encoder.arrays)
