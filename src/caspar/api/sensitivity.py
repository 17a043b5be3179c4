"""Derivatives of results. Each question is compiled once, and runs where the solve did."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from caspar.api.batch import joined
from caspar.api.batch_result import Rows
from caspar.api.batches import Batches
from caspar.api.compiled import Compiled
from caspar.api.inputs import Inputs
from caspar.api.origin import Origin
from caspar.api.result import Result
from caspar.api.single import Single
from caspar.api.verdict import Limits
from caspar.arrays import on_host
from caspar.backends.choose import backend_for
from caspar.errors import ModelError, naming_shortages, warn
from caspar.execution.data import Data
from caspar.execution.progress import Reason, Role
from caspar.execution.watch import Interrupt
from caspar.ir.scalar.node import F64, building
from caspar.model.calculus import symbol_on_manifold
from caspar.model.constraints import Formulation
from caspar.model.expr import Expr
from caspar.model.kinks import Kinks
from caspar.model.symbols import Named, find, named
from caspar.solvers.sensitivity.method import Question, Sensitivity

#: So many programs are kept for one solver.
KEPT = 8
_UNLIMITED = Limits(1, 0.0, math.inf, math.inf)
_NONE = (
    "no derivative, since it is not isolated: the cost is flat along some direction, or active constraints are "
    "redundant. Remove any free gauge with fixed=..., or add a small quadratic term"
)


def sensitivity(result: Result, x: Expr, key: Any) -> Any:
    origin, solution = result._origin, solution_of(result)
    p, data = parameter_of(origin.problem, key, "sensitivity"), _member_data(solution.parameters)
    symbol = symbol_on_manifold(x)
    axes = x.axes if symbol not in solution.start else (*x.axes[: -symbol.point_ndim], symbol.tangent_axes[-1])
    x_shape, p_shape = ([data.size(axis.size) for axis in own] for own in (axes, p.axes))
    forward = math.prod(p_shape) <= math.prod(x_shape)
    if failed := failures(result):
        warn(f"{failed}, so the sensitivity is not that of a solution")
    rows = answer(origin, Question((x,), (p,), "forward" if forward else "reverse"), solution, strict=True)
    members = rows.shape[:-1]
    if forward:
        rows = rows.reshape(*members, math.prod(p_shape), math.prod(x_shape)).swapaxes(-1, -2)
    return rows.reshape((*members, *x_shape, *p_shape))


def parameter_of(problem: Formulation, key: Any, what: str) -> Named:
    if isinstance(key, Expr) and (not isinstance(key, Named) or key in set(problem.variables)):
        raise ModelError(f"{what} needs a whole Parameter of the problem, and {key} is none")
    return find(key, problem.parameters, what)


def failures(result: Any) -> str:
    """Says what has not converged, if anything."""
    if isinstance(result.success, bool):
        return "" if result.success else f"The solve ended as {result.status}"
    count = int((~result.success).sum())
    return f"{count:,} of {len(result):,} members have not converged" if count else ""


def solution_of(result: Result) -> Inputs:
    """The point and the multipliers. A batch's have a row for each member."""
    smooth, values = result._origin.smooth, result._values
    if smooth.constraints and "multipliers" not in result._memory:
        raise ModelError(f"{result.method} finds no multipliers, which a sensitivity needs. Use another method")
    parameters = {x: values[x] for x in smooth.parameters if x in values}
    memory = {
        name: y[..., : row_count(smooth, parameters)] for name, y in result._memory.items() if name == "multipliers"
    }
    return Inputs(parameters, {x: values[x] for x in smooth.variables}, memory, result._kind)


def _member_data(parameters: Mapping[Named, Any]) -> Data:
    """One member's sizes, but not its numbers."""
    return Data({x: np.broadcast_to(0.0, value.shape[value.ndim - x.ndim :]) for x, value in parameters.items()})


def row_count(problem: Formulation, parameters: Mapping[Named, Any]) -> int:
    data = _member_data(parameters)
    return sum(math.prod(data.size(axis.size) for axis in c.gap.axes) for c in problem.constraints)


@naming_shortages
def answer(origin: Origin, question: Question, solution: Inputs, strict: bool, members: Any = None) -> Any:
    """Where there is no derivative it is NaN, with a warning; or, if `strict` and for one problem, an error.

    A kink that holds a solution is always an error. `members` numbers the rows, if they are part of a batch.
    """
    programs = origin.derivatives
    program = programs[question] = programs.pop(question, None) or _Program(origin, question)
    for stale in list(programs)[:-KEPT]:
        programs.pop(stale, None)
    others = {x: Data({}).stored(x) for x in named(question.outputs) if x not in solution.parameters | solution.start}
    reasons, kinks, rows = program.run(replace(solution, parameters=solution.parameters | others))
    held = on_host(kinks >= 0)
    if held.any():
        first = held.argmax() if members is None else int(members[int(held.argmax())])
        what = "derivative" + f" of member {first}" * (rows.ndim > 1)
        raise Kinks(origin.smooth).refusal(int(on_host(kinks)[held][0]), what)
    if missing := int((reasons != Reason.STATIONARY.value).sum()):
        if strict and rows.ndim == 1:
            raise ModelError(f"This solution has {_NONE}")
        warn(f"For {missing:,} of {len(reasons):,} problems the result is NaN. Such a solution has {_NONE}")
    return rows


class _Program:
    def __init__(self, origin: Origin, question: Question) -> None:
        options = {name: value for name, value in origin.options.items() if name != "linear_solver"}
        origin = replace(origin, problem=origin.smooth, options=options, derivatives={})
        make, backend = (
            partial(Sensitivity, origin.smooth, question),
            backend_for(origin.target, origin.device, options, False),
        )
        with building():
            self._single = Single(Compiled(make(), backend, F64, Role.ATTENDED), origin, Interrupt())
        self._batches, self._lock = Batches(self._single, make), threading.Lock()

    def run(self, inputs: Inputs) -> tuple[Any, Any, Any]:
        """Why each member stopped, the kinks that hold it, and the answers."""
        self._single.compiled.backend.check()
        with self._lock:
            self._single.interrupt.clear()
            if not inputs.varying:
                outcome, _, memory, _ = self._single.attempt(inputs, _UNLIMITED)
                return np.array(outcome[:1]), memory["kink"], memory["answer"]
            if not inputs.count():
                return np.zeros(0), np.zeros(0), np.zeros((0, 0))
            chunks = self._batches.plan(inputs, _UNLIMITED, history=False, watched=False)(lambda begun: None)
            kept: list[Rows] = [{key: rows[key] for key in ("outcome", "kink", "answer")} for rows in chunks]
            rows = joined(kept, inputs.kind and inputs.kind.gpu)
            return rows["outcome"][:, 0], rows["kink"][:, 0], rows["answer"]
