"""Derivatives of results. Each question is compiled once, and runs where the solve did."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.backends.choose import backend_for
from caspar.backends.exchange import Kind
from caspar.errors import ModelError, naming_shortages, warn
from caspar.execution.data import Data
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Limits
from caspar.execution.progress import Reason
from caspar.execution.runner import Runner
from caspar.execution.watch import Interrupt
from caspar.model.calculus import symbol_on_manifold
from caspar.model.constraints import Formulation
from caspar.model.expr import Expr
from caspar.model.kinks import Kinks
from caspar.model.symbols import Named, find, named
from caspar.solvers.build import Recipe, build
from caspar.solvers.info import SolverInfo
from caspar.solvers.runners import batch_runner
from caspar.solvers.sensitivity.question import Question

#: So many programs are kept for one solver.
KEPT = 8
_UNLIMITED = Limits(1, 0.0, math.inf, math.inf)
_NONE = (
    "no derivative, since it is not isolated: the cost is flat along some direction, or active constraints are "
    "redundant. Remove any free gauge with fixed=..., or add a small quadratic term"
)


def sensitivity(info: SolverInfo, solution: Inputs, x: Expr, key: Any) -> Any:
    p, data = parameter_of(info.problem, key, "sensitivity"), _member_data(solution.parameters)
    symbol = symbol_on_manifold(x)
    axes = (
        x.axes
        if symbol is None or symbol not in solution.start
        else (*x.axes[: -symbol.point_ndim], symbol.tangent_axes[-1])
    )
    x_shape, p_shape = ([data.size(axis.size) for axis in own] for own in (axes, p.axes))
    forward = math.prod(p_shape) <= math.prod(x_shape)
    rows = answer(info, Question((x,), (p,), "forward" if forward else "reverse"), solution, strict=True)
    members = rows.shape[:-1]
    if forward:
        rows = rows.reshape(*members, math.prod(p_shape), math.prod(x_shape)).swapaxes(-1, -2)
    return rows.reshape((*members, *x_shape, *p_shape))


def parameter_of(problem: Formulation, key: Any, what: str) -> Named:
    if isinstance(key, Expr) and (not isinstance(key, Named) or key in set(problem.variables)):
        raise ModelError(f"{what} needs a whole Parameter of the problem, and {key} is none")
    return find(key, problem.parameters, what)


def solution_of(info: SolverInfo, values: Mapping[Any, Any], memory: Mapping[str, Any], kind: Kind | None) -> Inputs:
    """The point and the multipliers. A batch's have a row for each member."""
    smooth = info.smooth
    if smooth.constraints and "multipliers" not in memory:
        raise ModelError(f"{info.method} finds no multipliers, which a sensitivity needs. Use another method")
    parameters = {x: values[x] for x in smooth.parameters if x in values}
    own = {name: y[..., : row_count(smooth, parameters)] for name, y in memory.items() if name == "multipliers"}
    return Inputs(parameters, {x: values[x] for x in smooth.variables}, own, kind)


def _member_data(parameters: Mapping[Named, Any]) -> Data:
    """One member's sizes, but not its numbers."""
    return Data({x: np.broadcast_to(0.0, value.shape[value.ndim - x.ndim :]) for x, value in parameters.items()})


def row_count(problem: Formulation, parameters: Mapping[Named, Any]) -> int:
    data = _member_data(parameters)
    return sum(data.size(c.rows) for c in problem.constraints)


@naming_shortages
def answer(info: SolverInfo, question: Question, solution: Inputs, strict: bool, members: Any = None) -> Any:
    """Where there is no derivative it is NaN, with a warning; or, if `strict` and for one problem, an error.

    A kink that holds a solution is always an error. `members` numbers the rows, if they are part of a batch.
    """
    programs = info.derivatives
    program = programs[question] = programs.pop(question, None) or _Program(info, question)
    for stale in list(programs)[:-KEPT]:
        programs.pop(stale, None)
    others = {x: Data({}).stored(x) for x in named(question.outputs) if x not in solution.parameters | solution.start}
    reasons, kinks, rows = program.run(replace(solution, parameters=solution.parameters | others))
    held = on_host((kinks > 0).any(-1))
    if held.any():
        first = held.argmax() if members is None else int(members[int(held.argmax())])
        what = "derivative" + f" of member {first}" * (rows.ndim > 1)
        raise Kinks(info.smooth).refusal(on_host(kinks)[held][0], what)
    if missing := int((reasons != Reason.STATIONARY.value).sum()):
        if strict and rows.ndim == 1:
            raise ModelError(f"This solution has {_NONE}")
        warn(f"For {missing:,} of {len(reasons):,} problems the result is NaN. Such a solution has {_NONE}")
    return rows


class _Program:
    def __init__(self, info: SolverInfo, question: Question) -> None:
        options = {name: value for name, value in info.options.items() if name != "linear_solver"}
        recipe, backend = Recipe(info.smooth, question, options), backend_for(info.target, info.device, options, False)
        self._runner, self._lock = Runner(build(recipe, backend), Interrupt()), threading.Lock()
        self._batches = batch_runner(recipe, self._runner, replace(info, derivatives={}))

    def run(self, inputs: Inputs) -> tuple[Any, Any, Any]:
        """Why each member stopped, the kinks that hold it, and the answers."""
        self._runner.executable.backend.check()
        with self._lock:
            self._runner.interrupt.clear()
            if not inputs.varying:
                raw = self._runner.solve(inputs, _UNLIMITED)
                return np.array(raw.outcome[:1]), raw.memory.get("kinks", np.zeros(0))[None], raw.memory["answer"]
            if not inputs.count():
                return np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0))
            rows = self._batches.solve(inputs, _UNLIMITED)
            return rows["outcome"][:, 0], rows["kinks"] if "kinks" in rows else np.zeros((0, 0)), rows["answer"]
