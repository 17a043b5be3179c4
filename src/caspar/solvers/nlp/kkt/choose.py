"""Which form of the KKT matrix a problem takes."""

from __future__ import annotations

from caspar.errors import ModelError
from caspar.solvers.nlp.kkt.augmented import AugmentedSystem
from caspar.solvers.nlp.kkt.condensed import CondensedSystem
from caspar.solvers.nlp.kkt.model import Model
from caspar.solvers.nlp.kkt.riccati import RiccatiSystem
from caspar.solvers.nlp.kkt.stage_layout import WIDEST, find_stages
from caspar.solvers.nlp.kkt.system import KKTSystem

#: The recursion keeps one warp busy. Past so many stages, a solve that has a whole GPU does better by the sparse form.
MOST_STAGES_ON_GPU = 300
REASONS = {
    "riccati": "the constraints are the dynamics of a horizon with narrow stages",
    "ldlt": "the problem has no horizon that suits the Riccati recursion",
}


def kkt_system(model: Model, bounded: list[range], asked: str, alone_on_gpu: bool) -> KKTSystem:
    """`bounded` has the columns of slacks that the sparse form may condense."""
    sparse = CondensedSystem(model, bounded) if bounded else AugmentedSystem(model)
    layout = None if asked == "ldlt" else find_stages(model)
    if layout and (asked == "riccati" or not alone_on_gpu or layout.horizon.count <= MOST_STAGES_ON_GPU):
        return RiccatiSystem(model, layout, sparse)
    if asked == "riccati":
        raise ModelError(
            'linear_solver="riccati" needs dynamics: equalities that each tie one step to the next, with at most '
            f"{WIDEST} states and controls in a step, and no constraint on the whole horizon. Leave the option out"
        )
    return sparse
