"""Compiled derivatives against finite differences of compiled values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from caspar.compiler.bounds import fixed_mask
from caspar.model.constraints import Formulation
from caspar.model.expr import Expr
from caspar.model.shaping import stack
from caspar.model.steps import columns_of, moved_by, name_of
from caspar.model.symbols import Parameter, named
from caspar.model.traversal import replace

#: Up to so many unknowns are moved one at a time. More are moved together, in as many random directions.
DIRECTIONS = 24
#: Relative steps, of which the best counts: some are too long for the curvature, and some too short for the digits.
STEPS = (1e-3, 1e-5, 1e-7, 1e-9)
TOLERANCE = 1e-5


@dataclass(frozen=True)
class GradientCheck:
    passed: bool
    #: The worst disagreement, relative to the derivative's size.
    max_error: float
    target: str
    message: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message


def check_gradient(problem: Formulation, values: Mapping[Any, Any], function: Callable[..., Any]) -> GradientCheck:
    """`function` compiles outputs as a function of inputs."""
    columns, rng = columns_of(problem.variables), np.random.default_rng(0)
    n = sum(own.size for own in columns.values())
    step, along = Parameter("step", n), Parameter("along", n)
    weighted = (rng.uniform(1, 2, () if None in c.gap.shape else c.gap.shape) * c.gap for c in problem.constraints)
    rows: dict[str, Expr] = {"the objective": problem.objective}
    if problem.constraints:
        rows["the constraints"] = stack([row.sum() for row in weighted]).sum()
    moved = replace(list(rows.values()), moved_by(step, columns))
    gradients = [row.grad(step) for row in moved]
    outputs = [*moved, *gradients, *((gradient * along).sum().grad(step) for gradient in gradients)]
    others = [x for x in named(moved) if x is not step]
    compiled, count = function([step, along, *others], outputs), len(rows)

    def at(shift: np.ndarray, direction: np.ndarray) -> list[Any]:
        return compiled(shift, direction, *(values[x] for x in others))

    sizes = [np.ones(own.size) if x.manifold else np.maximum(abs(values[x]), 0.1).ravel() for x, own in columns.items()]
    free = [~fixed_mask(x, values).ravel() for x in columns]
    directions = np.eye(n) if n <= DIRECTIONS else rng.normal(size=(DIRECTIONS, n)) / n**0.5
    worst = (0.0, "")
    for k, direction in enumerate(directions * np.concatenate(sizes) * np.concatenate(free)):
        here = at(0 * direction, direction)
        ends = [[at(s * h * direction, direction) for s in (1, -1, 2, -2)] for h in STEPS]
        for j, (what, name) in enumerate((what, name) for what in ("slope", "curvature") for name in rows):
            exact = here[count + j] @ direction if j < count else here[count + j]
            error, estimate = _compared(exact, here[j], [[end[j] for end in four] for four in ends])
            if error > worst[0]:
                way = name_of(k, columns) if n <= DIRECTIONS else "a random direction"
                at_entry, unit = np.argmax(abs(np.nan_to_num(exact - estimate, nan=np.inf))), abs(direction).max()
                ours, theirs = (np.ravel(x)[at_entry] / (unit if n <= DIRECTIONS else 1) for x in (exact, estimate))
                worst = error, f"the {what} of {name} along {way} is {ours:.8g}, and differences give {theirs:.8g}"
    if worst[0] <= TOLERANCE:
        text = f"Passed on {compiled.target}: first and second derivatives agree with differences to {worst[0]:.0e}."
    else:
        text = (
            f"Failed on {compiled.target}: {worst[1]}. Look for a kink or a domain's edge here, or a wrong derivative."
        )
    return GradientCheck(worst[0] <= TOLERANCE, worst[0], compiled.target, text)


def _compared(exact: Any, value: Any, ends: list[list[Any]]) -> tuple[float, Any]:
    """The least relative error beyond rounding over all steps, and the estimate that has it."""
    found = []
    with np.errstate(all="ignore"):
        for h, (a, b, c, d) in zip(STEPS, ends):
            estimate = (8 * (a - b) - (c - d)) / (12 * h)
            found.append((np.max(abs(estimate - exact)), 1e-14 * np.max(abs(np.array([value, a, b]))) / h, estimate))
        size = max(np.max(abs(exact)), 1e-300)
        quiet = max(TOLERANCE * size, 100 * found[0][1])
        usable = [x for x in found if x[1] <= quiet and np.isfinite(x[0])] or found[-1:]
        errors = [max(miss - noise, 0) / max(size, np.max(abs(estimate))) for miss, noise, estimate in usable]
    best = int(np.argmin(errors := np.nan_to_num(errors, nan=np.inf, posinf=np.inf)))
    return float(errors[best]), usable[best][2]
