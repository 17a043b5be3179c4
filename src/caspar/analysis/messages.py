"""Why a solve ended, in words: the measured value, its threshold, and what to try.

The compiler is imported only to explain a failure.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.execution.outcome import STATUS, Limits, RawResult
from caspar.execution.progress import Reason
from caspar.model.constraints import Constraint, Formulation, is_squares
from caspar.model.expr import Constant
from caspar.model.symbols import Named
from caspar.model.traversal import place_of, walk
from caspar.solvers.info import SolverInfo

#: A small move, relative to an unknown's size; and the most unknowns or constraints that a message names.
NEARBY, MOST_NAMED = 1e-3, 8
#: A constraint is named if its violation is at least this share of the worst.
CULPABLE = 1e-4
NEARLY_ZERO = 1e-3

_BROKEN = Reason.INFEASIBLE, Reason.STALLED, Reason.MAX_ITERATIONS
_CUT_SHORT = Reason.MAX_ITERATIONS, Reason.TIME_LIMIT, Reason.CANCELLED
_STUCK = *_BROKEN, Reason.TIME_LIMIT, Reason.PLATEAU, Reason.ILL_CONDITIONED


def message(info: SolverInfo, raw: RawResult, limits: Limits) -> str:
    number, nit, cost, _, optimality, violation, gradient = raw.outcome
    problem, reason = info.problem, Reason(int(number))
    values = {x: on_host(value) for x, value in (raw.parameters | raw.point).items() if STATUS[reason] != "converged"}
    if reason == Reason.NOT_FINITE:
        what = "cost" if not np.isfinite(cost) else "gradient" if np.isfinite(violation) else "constraint"
        text = _not_finite(what, int(nit), problem, values)
    elif reason in (Reason.NEGATIVE_WEIGHT, Reason.WRONG_PROX):
        text = _faulty_term(reason, problem, values)
    else:
        unknowns = _unresponsive(problem, values) if reason == Reason.PLATEAU else ""
        text = verdict(reason, limits, optimality, violation, gradient, unknowns)
        if violation > limits.tol and reason in _BROKEN:
            text += f" Broken: {_broken(problem, values)}"
    if "graduation" in raw.memory and reason in _CUT_SHORT:
        text += " Which rows the Graduated loss rejects is not settled yet; a warm_start goes on from here."
    if reason in _STUCK:
        text += _kinks(problem, info.method, rewritten=info.smooth.variables[-1] in raw.point)
    if raw.algorithm.dtype == "float32" and reason in (Reason.STALLED, Reason.ILL_CONDITIONED, Reason.NOT_FINITE):
        text += ' Also, float32 may lack the range or the digits for this data: try dtype="float64".'
    return text


def verdict(
    reason: Reason, limits: Limits, optimality: float, violation: float, gradient: float, unknowns: str = ""
) -> str:
    """`unknowns` names those of a plateau."""
    broken = f", violation {violation:.2g}" if violation else ""
    measured = f"optimality is {optimality:.2g}{broken} (tol {limits.tol:.2g})"
    if np.isfinite(limits.tol_grad):
        measured += f" and the gradient's largest entry is {gradient:.2g} (tol_grad {limits.tol_grad:.2g})"
    match reason:
        case Reason.STATIONARY:
            return f"Converged: {measured}."
        case Reason.ROUNDING:
            return f"Converged as far as float64 can tell: what is left is rounding error, and {measured}."
        case Reason.MAX_ITERATIONS:
            return f"Stopped at max_iter = {limits.max_iter}; {measured}. Raise max_iter, or start nearer."
        case Reason.TIME_LIMIT:
            return f"Stopped at time_limit = {limits.time_limit:g} s; {measured}. Raise it, or go on with warm_start."
        case Reason.INFEASIBLE:
            return (
                f"No point near here meets the constraints: the violation, here {violation:.3g}, cannot reach zero "
                f"(tol {limits.tol:.2g}). Relax those below or the bounds, or start elsewhere if they are not convex."
            )
        case Reason.UNBOUNDED:
            return (
                "The cost falls without limit along a ray from a feasible point, which no bound or constraint stops. "
                "Add bounds, or check the objective's sign."
            )
        case Reason.PLATEAU:
            return (
                f"Stopped on a plateau, which is no minimum: the model does not respond to {unknowns} here; "
                f"{measured}. Start nearer, or add bounds."
            )
        case Reason.ILL_CONDITIONED:
            return (
                "The problem is too ill-conditioned or badly scaled for this linear solver, so the cost may be far "
                f"from its least; {measured}. Centre and scale the data (such as dates), drop nearly equal columns, "
                'write very heavy weights as constraints, or fit by method="lm" with options={"linear_solver": "qr"}.'
            )
        case Reason.CROSSED:
            return "A lower bound lies above its upper bound, or an entry is fixed or set outside its bounds."
        case Reason.CANCELLED:
            return f"Cancelled; {measured}. To go on, pass this result as warm_start."
    return (
        f"No step lowers the cost, yet {measured}. The model may have a kink, a plateau or the edge of a domain here: "
        "smooth it, add bounds or start elsewhere. Or it is ill-conditioned, as with nearly dependent columns or a "
        "nearly singular matrix: drop a column, add a ridge, or use float64 if you have not."
    )


def _kinks(problem: Formulation, method: str, rewritten: bool) -> str:
    from caspar.analysis.remaining_kinks import remaining_kinks

    return "".join(f" At {place_of(left.kink)}, {left}." for left in remaining_kinks(problem, method, rewritten)[:3])


def _faulty_term(reason: Reason, problem: Formulation, values: Mapping[Any, np.ndarray]) -> str:
    from caspar.compiler.lower.values import value_of
    from caspar.solvers.admm.splitting import Splitting

    split = Splitting(problem)
    if reason == Reason.WRONG_PROX:
        places = " or ".join(dict.fromkeys(str(place_of(term)) for term in split.given))
        return (
            f"The `prox` of the Proximal term at {places} does not belong to its `value`: its z has no finite value, "
            "or another has less of step * value(z) + ½‖z - v‖². Check how it uses `step`. An indicator's value must "
            "allow for rounding, or be 0 everywhere."
        )
    place = split.place_of_term(int(np.argmin(value_of(split.weights, values) >= 0)))
    remedy = "" if split.given else ', or use method="interior-point"'
    return f"The term at {place} has a negative weight, which admm cannot take. Mend the parameter{remedy}."


def _broken(problem: Formulation, values: Mapping[Any, np.ndarray]) -> str:
    """The constraints that the point breaks, worst first."""
    from caspar.compiler.lower.values import value_of

    broken: dict[Constraint | str, float] = {}
    for constraint in problem.constraints:
        gap = value_of(constraint.gap, values)
        excess = np.ravel(abs(gap) if constraint.equality else gap)
        if isinstance(constraint.name, tuple):
            broken |= {repr(name): off for name, off in zip(constraint.name, excess.tolist()) if off > 0}
        else:
            broken[constraint] = float(excess.max(initial=0))
    worst = sorted(broken, key=broken.__getitem__, reverse=True)
    culprits = [c for c in worst if broken[c] > CULPABLE * broken[worst[0]]]
    more = f"; and {len(culprits) - MOST_NAMED} more" if len(culprits) > MOST_NAMED else ""
    text = "; ".join(f"{c} (off by {broken[c]:.3g})" for c in culprits[:MOST_NAMED]) + more + "."
    if any(isinstance(c, Constraint) and _pins_squares(c) for c in culprits):
        text += " A sum of squares that must be nearly zero has no slope left there: write its terms as equalities."
    return text


def _pins_squares(constraint: Constraint) -> bool:
    lesser, greater = constraint.condition.args
    return greater.op == "number" and 0 <= greater.attr <= NEARLY_ZERO and is_squares(lesser)


def _unresponsive(problem: Formulation, values: Mapping[Any, np.ndarray]) -> str:
    """Names the unknowns of a plateau. A small move brings back the slope of any other."""
    from caspar.compiler.bounds import fixed_mask
    from caspar.compiler.lower.values import values_of

    rng, plain = np.random.default_rng(0), [x for x in problem.variables if not x.manifold]
    sizes = {x: np.where(values[x] == 0, 1.0, abs(values[x])) for x in plain}
    moved = {**values, **{x: values[x] + NEARBY * sizes[x] * rng.uniform(-1, 1, x.shape) for x in plain}}
    formulas = [problem.objective, *(problem.objective.grad(x) for x in plain)]
    (cost, *slopes), (_, *before) = values_of(formulas, moved), values_of(formulas, values)
    slight: list[str] = []
    unchanged: list[str] = []
    for x, slope, old in zip(plain, slopes, before):
        flat = (abs(slope) * sizes[x] <= NEARBY**2 * abs(cost)) & ~fixed_mask(x, values)
        for found, mask in ((slight, flat), (unchanged, flat & (abs(slope) <= 10 * abs(old)))):
            found += [x.name + (str(index.tolist()) if x.ndim else "") for index in np.argwhere(mask)]
    names = unchanged or slight  # the slope of a small unknown comes back, yet stays slight
    if not names:
        return f"some combination of the entries of {', '.join(x.name for x in problem.variables[:MOST_NAMED])}"
    return ", ".join(names[:MOST_NAMED]) + (f" and {len(names) - MOST_NAMED:,} more" if names[MOST_NAMED:] else "")


def _not_finite(what: str, nit: int, problem: Formulation, values: Mapping[Any, np.ndarray]) -> str:
    """`what` is not finite. Names the first operation or input that is not either."""
    from caspar.analysis.not_finite import blame

    text = f"The {what} is not finite {'at the start' if nit == 0 else f'after {nit} iterations'}"
    if culprit := blame(problem, values):
        return f"{text}: {culprit}. Mend the data, move the start, or add bounds: see check() and guard_domains()."
    pinning = set(walk([bound.limit for bound in problem.bounds if not bound.side]))  # other limits may be infinite
    for array in (e for e in walk(problem.formulas) if isinstance(e, Constant | Named)):
        value = array.value if isinstance(array, Constant) else values[array]
        if (bad := ~np.isfinite(value) if array in pinning else np.isnan(value)).any():
            index = np.unravel_index(bad.argmax(), value.shape)
            name = array.name if isinstance(array, Constant) else repr(array.name)
            return f"{text}: {name} has {value[index]}{f' in row {index[0]}' if index else ''}. Mend or drop it."
    return (
        f"{text}, though each operation and its slope are. Look for a negative weight, or for squares or second "
        "derivatives that overflow; then scale the model, move the start, or add bounds."
    )
