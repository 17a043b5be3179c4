"""What can be seen before solving."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from caspar.analysis.domains import Domains
from caspar.analysis.gauge import FreeDirections, free_directions
from caspar.analysis.linearised import Linearisation, Linearised
from caspar.analysis.not_finite import blame
from caspar.analysis.remaining_kinks import remaining_kinks
from caspar.analysis.sparsity import pattern_of
from caspar.compiler.bounds import Bounds, fixed_mask
from caspar.compiler.lower.values import value_of
from caspar.model.constraints import Formulation
from caspar.model.expr import Constant
from caspar.model.losses import graduated_in
from caspar.model.places import Place
from caspar.model.steps import columns_of, name_of
from caspar.model.symbols import named
from caspar.model.traversal import place_of, replace

#: Slopes that are this far apart, or this far from one, are badly scaled.
SPREAD = 1e6
#: How far from the start, relative to each entry, free directions are sought; and in how many unknowns at most.
DISTANCES, LARGEST = (0.1, 1e-4, 1e-8), 100_000


@dataclass(frozen=True)
class Finding:
    #: "undefined", "domain", "not_finite", "unused", "constant_constraint", "kink", "scaling" or "rank_deficient".
    kind: str
    message: str
    #: "file:line", or None where no one line is at fault.
    location: str | None = None

    @classmethod
    def at(cls, kind: str, message: str, place: Place | None) -> Finding:
        return cls(kind, message, None if place is None else str(place))

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}" + (f" ({self.location})" if self.location else "")

    __repr__ = __str__


def findings(problem: Formulation, values: Mapping[Any, Any] | None) -> list[Finding]:
    """`values` is the start and the parameters. Without them, only what needs no numbers is looked at."""
    found = [Finding.at(*fault) for fault in Domains(problem).faults()]
    unused = _unused(problem, values)
    found += [*_unused_findings(problem, unused), *_constant_constraints(problem, values)]
    found += [Finding.at("kink", str(x), place_of(x.kink)) for x in remaining_kinks(problem) if not x.may_cancel]
    if values is not None:
        if not any(x.kind == "undefined" for x in found) and (culprit := blame(problem, values)):
            found.append(Finding("not_finite", f"At the start, {culprit}"))
        local = Linearised(Linearisation(_with_all_rows(problem)), _nearby(problem, values, DISTANCES[0]))
        found += _scaling(local)
        if np.sum(~(local.fixed() | unused)) <= LARGEST and (free := _always_free(local, values, unused)):
            advice = "If the answer should be unique, hold some entries with fixed=... or add a prior"
            found.append(Finding.at("rank_deficient", f"{free}. {advice}", place_of(next(iter(free[0])))))
    return found


def _with_all_rows(problem: Formulation) -> Formulation:
    """A graduated loss hears the rows that it rejects at the start, so they count as plain squares."""
    if not (losses := graduated_in([problem.objective], problem.variables)):
        return problem
    (objective,) = replace([problem.objective], {loss: loss.args[0] for loss in losses})
    return Formulation(objective, problem.variables, problem.constraints, problem.bounds)


def _always_free(local: Linearised, values: Mapping[Any, Any], unused: np.ndarray) -> FreeDirections:
    """True freedom shows at every point. Slopes may also vanish at one that is too far off, in the model's units."""
    free = free_directions(local, unused)
    for distance in DISTANCES[1:]:
        if free:
            nearer = Linearised(local.model, _nearby(local.problem, values, distance))
            free = min(free, free_directions(nearer, unused), key=len)
    return free


def _nearby(problem: Formulation, values: Mapping[Any, Any], distance: float) -> dict[Any, Any]:
    """A start is often special, all zeros for one. A random point near it is not."""
    rng, moved, bounds = np.random.default_rng(0), dict(values), Bounds(problem)
    for x, columns in columns_of(problem.variables).items():
        step = distance * rng.uniform(0.1, 1, columns.shape) * ~fixed_mask(x, values)
        if x.manifold:
            moved[x] = value_of(x.manifold.move(x, Constant(step)), values)
        else:
            (lower, upper), current = bounds.of(x, values), values[x]
            size = np.minimum(np.where(current == 0, 1, abs(current)), upper - lower)
            moved[x] = np.asarray(np.where(current + step * size < upper, current + step * size, current - step * size))
    return moved


def _unused(problem: Formulation, values: Mapping[Any, Any] | None) -> np.ndarray:
    """For each entry of a step, whether no formula has a slope by it."""
    rows, columns = problem.rows, columns_of(problem.variables)
    if values is None:
        used = set(named(rows))
        return np.concatenate([np.full(own.size, x not in used) for x, own in columns.items()])
    return pattern_of(rows, problem.variables, values).sum(axis=0) == 0


def _unused_findings(problem: Formulation, unused: np.ndarray) -> Iterator[Finding]:
    columns = columns_of(problem.variables)
    for x, own in columns.items():
        idle = own[unused[own] & (~x.fixed if isinstance(x.fixed, np.ndarray) else True)]
        if idle.size and (idle.size == own.size or not x.manifold):
            some = ", ".join(name_of(j, columns) for j in idle[:4]) + f" and {idle.size - 4:,} more" * (idle.size > 4)
            what = repr(x.name) if idle.size == own.size else some
            yield Finding.at("unused", f"Neither the cost nor a constraint depends on {what}", place_of(x))


def _constant_constraints(problem: Formulation, values: Mapping[Any, Any] | None) -> Iterator[Finding]:
    unknown, gaps = set(problem.variables), [c.gap for c in problem.constraints]
    if values is not None and gaps:
        moves = pattern_of(gaps, problem.variables, values).sum(axis=1) > 0
    start = 0
    for c in problem.constraints:
        if values is None:
            if unknown.isdisjoint(named([c.gap])):
                yield Finding.at("constant_constraint", f"{c} depends on no unknown", place_of(c.condition))
            continue
        size = c.gap.size if None not in c.gap.shape else np.size(value_of(c.gap, values))
        if (still := ~moves[start : (start := start + size)]).any():
            gap = np.ravel(value_of(c.gap, values))[still]
            verdict = "always holds" if np.all(gap == 0 if c.equality else gap <= 0) else "can never hold"
            part = "" if still.all() else f"At entries {np.flatnonzero(still)[:4].tolist()}, "
            text = f"{part}{c} depends on no unknown, and {verdict}"
            yield Finding.at("constant_constraint", text, place_of(c.condition))


def _scaling(local: Linearised) -> Iterator[Finding]:
    """A column's size is the root of the cost's curvature, or a constraint's slope."""
    problem, jacobian, (residuals, hessian) = local.problem, abs(local.rows[1][1:]), local.curvature()
    sizes = np.sqrt(abs(hessian.diagonal()) if residuals is None else (residuals * residuals).sum(axis=0))
    if jacobian.nnz:
        sizes = np.where(sizes > 0, sizes, jacobian.max(axis=0).toarray().ravel())
    seen = np.flatnonzero((sizes > 0) & np.isfinite(sizes) & ~local.fixed())
    if len(seen) and (ratio := sizes[seen].max() / sizes[seen].min()) >= SPREAD / 2:
        most, least = (name_of(seen[k], local.columns) for k in (sizes[seen].argmax(), sizes[seen].argmin()))
        text = f"A change in {most} matters {ratio:.0e} times as much as the same change in {least}. Change their units"
        yield Finding.at("scaling", text, place_of(problem.objective))
    steepest, start = jacobian.max(axis=1).toarray().ravel() if jacobian.nnz else np.zeros(0), 0
    for c in problem.constraints:
        own = steepest[start : (start := start + local.data.size(c.rows))]
        if len(odd := own[(own >= SPREAD) | ((own > 0) & (own <= 1 / SPREAD))]):
            text = f"{c} has a slope of {odd[0]:.0e}. Multiply both of its sides by {1 / odd[0]:.0e}"
            yield Finding.at("scaling", text, place_of(c.condition))
