"""Covariances of sparse least squares, from the factor of JᵀJ. Whatever is in doubt is left to `covariance`, which
has more digits and can say what is wrong: so each function here may return None."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caspar.analysis.kept_factor import FactorAt
from caspar.execution.outcome import RawResult
from caspar.execution.progress import Reason
from caspar.linalg.sparse.incremental import fields
from caspar.model.calculus import symbol_on_manifold
from caspar.model.complex.pairs import Complex
from caspar.model.expr import Expr, Wrapper
from caspar.model.geometry.group import GroupManifold
from caspar.model.kinks import Kinks, scattered
from caspar.model.symbols import Symbol
from caspar.model.traversal import picked_from
from caspar.solvers.info import SolverInfo
from caspar.solvers.least_squares.incremental.layout import Task

#: Rounding changes JᵀJ by about ε D, and so a variance by ε times the `inflation` of its direction. That is a bound:
#: errors are some hundred times smaller. A free gauge gives over 1/ε.
MOST_INFLATION = 1e12
#: A covariance may be of so many entries. The others' path says so.
MOST_ENTRIES = 20_000
#: No kink may be nearer than this part of an unknown's size, or of its family's.
NEAR = 1e-8


def covariance(info: SolverInfo, raw: RawResult, asked: Sequence[Any], diagonal: bool) -> tuple[np.ndarray, Any] | None:
    """The joint covariance of some parts of unknowns, with the shape of the first; or that of each row of one."""
    parts = [_part(item, raw.point) for item in asked]
    if None in parts or info.problem.constraints or _is_near_kink(info, raw):
        return None
    with FactorAt(info, raw) as factor:
        if factor is None:
            return None
        columns: list[Any] = [factor.columns_picked(x, e) for x, e in filter(None, parts)]
        if any(own is None or not own.size for own in columns):
            return None
        flat = np.concatenate([own.ravel() for own in columns])
        if not factor.forest.vertices[flat, fields.FRONT].all():
            return None
        found = _of_rows(factor, columns[0]) if diagonal else _joint(factor, flat)
        return None if found is None or _rests_on_bound(factor) else (found, columns[0].shape)


def _part(item: Any, point: Mapping[Any, Any]) -> tuple[Symbol, Expr] | None:
    """The `data` of a group's elements are plain numbers, and so a formula of the step."""
    e = item.data if isinstance(item, Wrapper) and not isinstance(item, Complex) else item
    x: Any = picked_from(e) if isinstance(e, Expr) else None
    if isinstance(item, str):
        named = [own for own in point if own.name == item]
        return (named[0], named[0]) if len(named) == 1 else None
    if x is None or x not in point or (x.manifold and symbol_on_manifold(e) is None):
        return None
    return None if isinstance(x.manifold, GroupManifold) and e is item else (x, e)


def _is_regular(factor: FactorAt) -> bool:
    return not (factor.space[factor.layout.factor.singular] or factor.read(factor.layout.flags, 1)[0])


def _joint(factor: FactorAt, columns: np.ndarray) -> np.ndarray | None:
    inverse, path = factor.layout.inverse, factor.forest.path(columns)
    length = int(factor.forest.fronts[path, fields.PIVOTS].sum())
    most, halves = min(len(factor.space.arrays[inverse.answers]) // length, length), []
    if len(columns) > MOST_ENTRIES:
        return None
    for start in range(0, len(columns), most):
        part = columns[start : start + most]
        factor.write(inverse.question, np.concatenate([path, part]))
        factor.run(Task.PATH, {inverse.fronts: len(path), inverse.columns: len(part)})
        if not (_is_regular(factor) and factor.space[inverse.inflation] <= MOST_INFLATION):
            return None
        halves.append(factor.read(inverse.answers, len(part) * length).reshape(-1, length).copy())
    half = np.concatenate(halves) if halves[1:] else halves[0]
    return half @ half.T


def _of_rows(factor: FactorAt, columns: np.ndarray) -> np.ndarray | None:
    """The entries of a row must lie within one vertex."""
    rows, inverse = columns.reshape(len(columns) if columns.ndim else 1, -1), factor.layout.inverse
    width, vertices = rows.shape[1], factor.forest.vertices
    consecutive = (rows == rows[:, :1] + np.arange(width)).all()
    if not consecutive or vertices[rows[:, 1:], fields.DOF].any():
        return None
    factor.run(Task.DIAGONAL)
    if not (_is_regular(factor) and factor.space[inverse.inflation] <= MOST_INFLATION):
        return None
    i, j = np.indices((width, width))
    return factor.read(inverse.answers).reshape(-1, inverse.band)[rows[:, np.minimum(i, j)], abs(i - j)]


def _rests_on_bound(factor: FactorAt) -> bool:
    """Whether an entry is on one, although the gradient would take it off."""
    bounds, values = factor.state.executable.bounds, factor.values
    for x in bounds.written:
        lower, upper = bounds.of(x, values)
        moves = np.isfinite(factor.read(factor.layout.factor.metric)[factor.columns(x)])
        if (moves & ((values[x] <= lower) | (values[x] >= upper))).any():
            return True
    return False


def _is_near_kink(info: SolverInfo, raw: RawResult) -> bool:
    if Kinks not in info.derivatives:
        info.derivatives[Kinks] = _crossings(info)
    if (crossings := info.derivatives[Kinks]) is None:
        return False
    return raw.outcome[0] not in (Reason.STATIONARY, Reason.ROUNDING, Reason.MAX_ITERATIONS) or crossings(raw)


def _crossings(info: SolverInfo) -> Any:
    """A test of whether a small move, either way, crosses a kink; or None, if there are none."""
    if not (kinks := Kinks(info.problem)).groups:
        return None
    from caspar.arrays import on_host
    from caspar.compiler.lower.values import evaluator
    from caspar.model.expr import Array

    moves: dict[Expr, Array] = {x: Array("move", x.axes) for x in info.problem.variables}
    ends = ({x: x + sign * move for x, move in moves.items()} for sign in (1, -1))
    counts = evaluator([count for end in ends for count in kinks.crossings({}, end)])

    def test(raw: RawResult) -> bool:
        values = {x: on_host(value) for x, value in (raw.parameters | raw.point).items()}
        for x, move in moves.items():
            size = abs(values[x])
            size = np.where(size > 0, size, size.max(initial=0) or 1)
            values[move] = NEAR * size * scattered(np.arange(size.size)).reshape(size.shape)
        return any(counts(values))

    return test
