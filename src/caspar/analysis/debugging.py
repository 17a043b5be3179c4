"""Debug mode: each step is checked against the formulas as NumPy evaluates them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import Any

from caspar.analysis.not_finite import blame
from caspar.arrays import on_host
from caspar.compiler.lower.values import value_of
from caspar.errors import warn
from caspar.execution.executable import Executable
from caspar.model.constraints import Formulation

log = logging.getLogger("caspar")


def checking(problem: Formulation, executable: Executable, callback: Any) -> Callable[[Any], Any]:
    """A callback that warns of the first fault of each kind, and then calls the user's."""
    said = set[str]()

    def say(kind: str, message: str) -> None:
        log.debug(message)
        if kind not in said:
            said.add(kind)
            warn(message)

    def check(step: Any) -> Any:
        log.debug("Iteration %d: cost %.9g, optimality %.2g", step.nit, step.cost, step.optimality)
        values = {x: on_host(value) for x, value in step._values.items()}
        cost, bound = problem.sign * value_of(problem.objective, values), executable.setup.binding
        if culprit := blame(problem, values):
            say("point", f"At iteration {step.nit}, {culprit}")
        elif not math.isclose(cost, step.cost, rel_tol=1e-6, abs_tol=1e-9):
            say("cost", f"At iteration {step.nit} the compiled cost is {step.cost!r}, and NumPy's is {float(cost)!r}")
        elif executable.trials and bound:
            with bound.space.memory.active():
                tried = executable.trials.fetch(bound, bound.space.memory.read)
            if culprit := blame(problem, values | tried):
                say("trial", f"A step tried at iteration {step.nit} was rejected: {culprit}")
        return callback and callback(step)

    return check
