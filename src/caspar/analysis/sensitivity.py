"""Derivatives of results. Each question is compiled once, and runs where the solve did."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from caspar.analysis.forms import Form, WithSlacks, forms, member_data
from caspar.analysis.programs import Program
from caspar.arrays import on_host
from caspar.backends.exchange import library_of
from caspar.errors import ModelError, naming_shortages, warn
from caspar.execution.batch import Rows
from caspar.execution.data import Data
from caspar.execution.inputs import Inputs
from caspar.execution.progress import Reason
from caspar.model.calculus import symbol_on_manifold
from caspar.model.constraints import Formulation
from caspar.model.expr import Expr
from caspar.model.kinks import Kinks, listed
from caspar.model.symbols import Named, find, named
from caspar.solvers.info import SolverInfo
from caspar.solvers.sensitivity.question import Question

#: So many programs are kept for one solver.
KEPT = 8
_NONE = (
    "no derivative, since it is not isolated: the cost is flat along some direction, or active constraints are "
    "redundant. Remove any free gauge with fixed=..., or add a small quadratic term"
)
_TIED = (
    "its sides differ, as the kink is on the verge of holding the solution, or several tie, or the cost is flat "
    "between them. Move the parameters off the tie, or smooth the kink"
)


def sensitivity(info: SolverInfo, solution: Inputs, x: Expr, key: Any) -> Any:
    p, data = parameter_of(info.problem, key, "sensitivity"), member_data(solution.parameters)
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


@naming_shortages
def answer(info: SolverInfo, question: Question, solution: Inputs, strict: bool, members: Any = None) -> Any:
    """Where there is no derivative it is NaN, with a warning; or, if `strict` and for one problem, an error.

    A kink that leaves none is always an error. `members` numbers the rows, if they are part of a batch.
    """
    others = {x: Data({}).stored(x) for x in named(question.outputs) if x not in solution.parameters | solution.start}
    solution, batch = replace(solution, parameters=solution.parameters | others), bool(solution.varying)
    if not (count := solution.count() if batch else 1):
        return np.zeros((0, 0))
    rows, solved, pending, where = None, np.zeros(count, bool), np.ones(count, bool), ""
    refusals: dict[int, Callable[[str], ModelError]] = {}
    for form in forms(info):
        own, has_form = form.convert(_some(solution, pending))
        if not len(chosen := np.flatnonzero(pending)[has_form]):
            continue
        found, with_slacks = _run(info, form, question, _some(own, has_form)), isinstance(form, WithSlacks)
        kinks, tied = (on_host(found.get(name, np.zeros((len(chosen), 0)))) > 0 for name in ("kinks", "tied"))
        held, tied = kinks.any(-1), tied.any(-1)
        solved[chosen] = _flags(found["outcome"][:, 0] == Reason.STATIONARY.value) & ~held & ~tied
        pending[chosen] = held if with_slacks else ~solved[chosen]
        if isinstance(form, WithSlacks):  # it has the better reasons, as it knows which kinks are no obstacle
            refusals = {k: refusal for k, refusal in refusals.items() if k not in chosen}
            refusals |= dict.fromkeys(chosen[tied].tolist(), partial(form.refusal, why=_TIED))
            where = "" if solved.all() else f". The cause may be the kink of {listed(form.epigraph.kinks)}"
        for k, crossed in zip(chosen[held].tolist(), kinks[held]):
            refusals.setdefault(k, partial(_held, form.problem, crossed))
        rows = _placed(found["answer"], chosen, rows, count, solution)
        if not pending.any():
            break
    if refused := [k for k in refusals if not solved[k]]:
        first = min(refused)
        raise refusals[first]("derivative" + f" of member {first if members is None else int(members[first])}" * batch)
    if missing := int((~solved).sum()):
        if strict and not batch:
            raise ModelError(f"This solution has {_NONE}{where}")
        warn(f"For {missing:,} of {count:,} problems the result is NaN. Such a solution has {_NONE}{where}")
    assert rows is not None
    return rows if batch else rows[0]


def _run(info: SolverInfo, form: Form, question: Question, solution: Inputs) -> Rows:
    programs, key = info.derivatives, (form.problem, question._replace(slacks=form.tested, rows=form.rows))
    program = programs[key] = programs.pop(key, None) or Program(info, *key)
    for stale in [key for key in list(programs) if isinstance(key, tuple)][:-KEPT]:
        programs.pop(stale, None)
    return program.run(solution)


def _held(problem: Formulation, crossed: np.ndarray, what: str) -> ModelError:
    return Kinks(problem).refusal(crossed, what)


def _flags(mask: Any) -> np.ndarray:
    """On the host. Usually all are set, and then none need be copied from a GPU."""
    return np.ones(len(mask), bool) if mask.all() else on_host(mask)


def _some(solution: Inputs, mask: np.ndarray) -> Inputs:
    return solution if mask.all() else solution.changed(lambda value: value, lambda rows: rows[mask])


def _placed(part: Any, chosen: np.ndarray, rows: Any, count: int, solution: Inputs) -> Any:
    """`rows`, if there are any yet, with those that were chosen replaced."""
    if len(chosen) == count:
        return part
    with library_of(solution.kind and solution.kind.gpu) as xp:
        rows = xp.full((count, part.shape[1]), math.nan) if rows is None else rows
        rows[chosen] = xp.asarray(part)
    return rows
