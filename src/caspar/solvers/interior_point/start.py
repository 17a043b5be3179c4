"""The first iterate: inside the bounds, with the objective and the rows scaled to moderate gradients."""

from __future__ import annotations

from caspar.graph.node import BOOL, F64, Node, make, maximum, minimum, select
from caspar.program.language import Local, Var, loop, parallel, serial
from caspar.solvers.interior_point.iterate import Iterate, Values
from caspar.solvers.interior_point.newton import Newton

#: Gradients are scaled down to this, but by no more than LEAST_SCALE.
GRADIENT, LEAST_SCALE = 100.0, 1e-8
#: A row whose value and slopes are all below this is scaled up.
FAINT = 1e-5
#: (μ, the share of its range by which an entry is moved off a bound), for a cold start and for a warm one.
COLD, WARM = (0.1, 1e-2), (1e-6, 1e-5)
#: Inequalities' multipliers start at this. With zero, the first Hessian would know nothing of them.
FIRST_MULTIPLIER = 0.01
NUDGE, NUDGES = 0.01, 2


def _scale_for(gradient: Node | Var | Local) -> Node:
    return maximum(select(gradient > GRADIENT, GRADIENT / gradient, 1.0), LEAST_SCALE)


def _inside(it: Iterate, j: Node, w: Node, warm: Var) -> Node:
    low, high = it.sides(j)
    share = select(warm, WARM[1], COLD[1])
    room = [share * minimum(maximum(abs(side.limit), 1), high.limit - low.limit) for side in (low, high)]
    w = select(low.exists, maximum(w, low.limit + room[0]), w)
    return select(it.free(j), select(high.exists, minimum(w, high.limit - room[1]), w), low.limit)


def start(it: Iterate, newton: Newton, warm: Var, given: Values) -> None:
    """The host has loaded w, and for a warm start y and z, unscaled. `given` receives the values at w as it was."""
    model, tries, usable = it.model, Var(), Var(BOOL)
    for variable in (tries, usable, it.alpha, it.alpha_z, it.restoring, newton.last_shift, newton.damping):
        variable.set(0)
    it.cost_scale.set(1)
    it.mu.set(select(warm, WARM[0], COLD[0]))
    it.widening.set(it.due_widening())
    it.try_step()
    given.copy(it.there)
    it.margin.set(1)
    with loop(lambda: ~usable & (tries <= NUDGES)):  # a start on a kink or a pole is nudged off it
        with parallel(model.plain) as j:
            nudge = select(tries > 0, NUDGE * maximum(abs(it.w[j]), 1) * make("sin", tries + j), 0.0)
            it.w[j] = _inside(it, j, it.w[j] + nudge, warm)
        it.try_step()
        it.here.copy(it.there)
        model.differentiate()
        it.measure()
        usable.set(it.is_finite())
        tries.set(tries + 1)
    newton.assemble()
    size = maximum(it.slope, newton.curvature)
    it.rescaling.set(select((size > 0) & (size < 1), 1 / size, _scale_for(it.slope)))
    it.rescale()
    with parallel(model.m, model.slopes) as i:
        largest, j = Local(F64), model.n + i
        with serial(model.row_first[i], model.row_first[i + 1]) as k:
            slope = abs(model.jacobian[model.slope_place[k]])
            largest.set(maximum(largest, select(it.free(model.slope_column[k]), slope, 0.0)))
        unit = maximum(largest, abs(model.gaps[i]))
        faint = (unit > 0) & (unit < FAINT)  # such a row would pass any test
        it.row_scale[i] = scale = select(faint, minimum(1 / unit, 1e20), _scale_for(largest))
        # An inequality's easing must be negligible both as a distance and in the row's own units.
        it.upper[j] *= minimum(select(unit > 0, minimum(scale * unit, 1), 1.0), 100 * scale)
        it.w[j] = _inside(it, j, scale * model.gaps[i], warm)
        it.y[i] = select(warm, it.y[i] / scale, select(it.free(j), FIRST_MULTIPLIER, 0.0))
        it.z_upper[j] = it.y[i]
    with parallel(it.size) as j:
        for side in it.sides(j):
            central = minimum(it.mu / side.gap(it.w[j]), 1)
            side.z[j] = select(side.exists, select(warm, maximum(side.z[j], central), 1.0), 0.0)
    it.try_step()
    it.accept()
