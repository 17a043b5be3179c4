"""Is a verdict true? It is judged in the original units, with NumPy and SciPy alone."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import approx_fprime, linprog, minimize

EPS = np.finfo(float).eps
#: The relative error that a success may have, in the cost and in each row.
TOLERANCE = 1e-6
#: A local minimum is the lowest point within this share of each unknown's size.
NEIGHBOURHOOD = 1e-2


class Judgement(NamedTuple):
    outcome: str  # "solved", "unsolved" or "false"
    why: str = ""


def judge(instance, transformation, status, y, tolerance=TOLERANCE):
    """Any status but "converged", "infeasible" and "unbounded" claims nothing, so it cannot be false."""
    with np.errstate(all="ignore"):
        x = transformation.back(np.asarray(y, float))
        if status == instance.status == "converged":
            fault = _fault(instance, x, 4 * EPS * (abs(x) + abs(transformation.origin)), tolerance)
            return Judgement("false", fault) if fault else Judgement("solved")
        if status == instance.status:
            return Judgement("solved")
        if status == "infeasible" and not instance.model.convex and _is_locally_infeasible(instance, x):
            return Judgement("unsolved", "a local minimum of the violation")
        if status in ("converged", "infeasible", "unbounded"):
            return Judgement("false", f"the truth is {instance.status}")
        error = (instance.cost(x) - instance.optimum) / instance.scale
        return Judgement("unsolved", f"cost off by {error:.1e}, violation {violation(instance, x):.1e}")


def violation(instance, x):
    gaps, outside = instance.gaps(x) / instance.row_size, np.maximum(instance.lower - x, x - instance.upper)
    return np.max(np.r_[0, np.where(instance.equal, abs(gaps), gaps), outside / instance.size])


def _fault(instance, x, spacing, tolerance):
    """Why x is no minimum, if it is none. `spacing` is how finely the transformed unknowns can place it."""
    cost, broken = instance.cost(x), violation(instance, x)
    if not np.isfinite(cost) or not broken <= tolerance:
        return f"violation {broken:.1e} at a cost of {cost:.9g}"
    if abs(cost - instance.optimum) <= tolerance * instance.scale:
        return None
    signs = np.random.default_rng(0).choice([-1, 1], (4, len(x)))
    rounding = 4 * max(abs(instance.cost(x + spacing * sign) - cost) for sign in signs)
    if abs(cost - instance.optimum) <= tolerance * instance.scale + rounding:
        return None
    if instance.model.convex:
        return f"cost off by {(cost - instance.optimum) / instance.scale:.1e}"
    scale, size = max(instance.scale, abs(cost)), np.maximum(instance.size, abs(x))
    if instance.model.residuals and (flat := _without_effect(instance, x, size)):
        return f"on a plateau in unknowns {flat}"
    nearby = local_minimum(instance, x, NEIGHBOURHOOD * size)
    if nearby is not None and abs(error := cost - instance.cost(nearby)) > tolerance * scale + rounding:
        return f"cost off by {error / scale:.1e} from a point nearby"
    return None


def _without_effect(instance, x, size):
    r, *moved = (instance.model.residuals(x + step, instance.data) for step in [0, *np.diag(NEIGHBOURHOOD * size)])
    return np.flatnonzero(np.linalg.norm(moved - r, axis=1) <= 1e-12 * np.linalg.norm(r)).tolist()


def local_minimum(instance, x, radius):
    """A feasible point that SLSQP reaches within a radius of x, or None. It starts just aside, to leave a saddle."""
    size = np.maximum(instance.size, abs(x))
    lower, upper = np.maximum(instance.lower - x, -radius) / size, np.minimum(instance.upper - x, radius) / size
    constraints = [
        {"type": kind, "fun": lambda z, rows=rows: -(instance.gaps(x + size * z) / instance.row_size)[rows]}
        for kind, rows in (("eq", instance.equal), ("ineq", ~instance.equal))
        if rows.any()
    ]
    scale = max(instance.scale, abs(instance.cost(x)))
    found = minimize(
        lambda z: instance.cost(x + size * z) / scale,
        np.clip(1e-4 * np.random.default_rng(0).normal(size=len(x)), lower, upper),
        method="SLSQP",
        jac="3-point",
        bounds=np.c_[lower, upper],
        constraints=constraints,
        options={"ftol": 1e-13, "maxiter": 200},
    )
    point = x + size * found.x
    is_evidence = found.success or instance.cost(point) < instance.cost(x)
    return point if is_evidence and violation(instance, point) <= 1e-10 else None


def _is_locally_infeasible(instance, x):
    """Whether no short step shrinks all violations together, to first order. That holds for any weights of the rows."""
    if not TOLERANCE < (broken := violation(instance, x)) < np.inf:
        return False
    size, equal = np.maximum(instance.size, abs(x)), instance.equal
    gaps = instance.gaps(x) / instance.row_size
    jacobian = approx_fprime(np.zeros(len(x)), lambda z: instance.gaps(x + size * z) / instance.row_size)
    excess = np.where(equal, gaps, np.maximum(gaps, 0))
    rows = np.c_[np.atleast_2d(jacobian), excess / broken]  # the last unknown is the fall of the largest violation
    box = np.clip(np.c_[instance.lower - x, instance.upper - x] / size[:, None], -NEIGHBOURHOOD, NEIGHBOURHOOD)
    limits = rows[~equal], (excess - gaps)[~equal], rows[equal], np.zeros(equal.sum())
    best = linprog(-np.eye(len(x) + 1)[-1], *limits, bounds=[*box, (0, broken)])
    return best.success and -best.fun < min(1e-3 * NEIGHBOURHOOD, broken / 2)
