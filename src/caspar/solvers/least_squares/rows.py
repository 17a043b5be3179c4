"""A last look at the residuals, row by row. Norms over all rows, and their rounding, see only the largest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from caspar.ir.program.language import Var, when
from caspar.ir.scalar.node import BOOL, TRUE, Node, maximum, minimum, select, sqrt
from caspar.solvers.common.termination import ratio
from caspar.solvers.least_squares.convergence import Convergence
from caspar.solvers.least_squares.systems.system import RowSample

#: A row of J D^-½ that is shorter than this is drowned by heavier rows in its columns.
DROWNED = 3e-11
#: Drowned rows are a tail, as of a decay, if others lie between them and this length.
FAINT = 1e-6
#: A formula is light if all its rows together are shorter than this.
LIGHT = 1e-3
#: A residual is real if it is so many times what the rounding of all rows could explain.
REAL = 1e8
#: Drowned rows may hold this part of the real residuals' cost.
NEGLIGIBLE = 1e-4
#: A function that levels off drowns rows too. They count then only where rounding is this part of the cost.
HEAVY = 1e-14
#: Conjugate gradients stop at rounding. A gradient within this factor of that leaves them no room to find a direction.
ROOM = 1e4
#: The bound on rounding may be this part of the cost, unless the fit is exact: off by the second part of the data.
VISIBLE, EXACT = 0.5, 2e-5


def rounding_hides_misfit(tests: Convergence) -> Node:
    """Whether a point that has passed the tests has residuals that they could not see."""
    system, cost, hides = tests.system, abs(tests.cost), Var(BOOL)
    levels_off = system.recedes | system.nonlinearity.saturates
    heavy, visible = tests.noise > HEAVY * cost, tests.noise > VISIBLE * cost
    explored = (~heavy & (system.scaled_gradient > ROOM * system.rounding)) | system.direct
    in_doubt = ~(tests.clear_cut & explored) & (heavy | ~levels_off)
    singular = system.is_singular()
    in_valley = tests.promised_more & tests.bends
    may_be_free = (TRUE if singular is None else singular | tests.promised_more) & (not system.nonlinearity.saturates)
    # Backtracking has found no gain, but could have measured only a large one.
    blurred = visible | (tests.promised_more & (tests.resolution() > EXACT * cost))
    inaccurate = visible | system.uncertain_rank
    hides.set(False)
    with when((in_doubt | may_be_free | blurred | inaccurate) & ~tests.vanished(cost)):
        # Under a damping λ, a row of length σ adds σ²r²/λ to the prediction, which may be less than rounding does.
        damping = ratio(system.bias, system.damping_term)
        shortest = maximum(DROWNED, sqrt(damping * minimum(ratio(tests.noise, cost), 1.0)))
        levels = [REAL * sqrt(tests.noise), shortest]
        unseen_slope = select(in_valley, math.inf, system.unknowns * system.rounding**2)
        of_formula = partial(_with_light_rows, unseen_slope, ~system.robust & (singular is not None))
        light, real, drowned, misfit, data, inexact = system.sum_over_rows(_parts, levels, of_formula)
        unseen = (in_doubt & (drowned > NEGLIGIBLE * real)) | (may_be_free & tests.matters(light / 2))
        # The data of heavy rows swamp the sums. But an exact fit with an inexact row also has no step left to take.
        unsettled = blurred & (inexact > 0) & (system.step_length > EXACT * system.largest)
        hides.set(unseen | (inaccurate & (misfit > EXACT**2 * data)) | unsettled)
    return hides.node()


def _parts(row: RowSample, levels: Sequence[Node]) -> list[Node]:
    (explained, shortest), size, square = levels, abs(row.residual), row.residual**2
    real = select((row.length > 0) & (size > row.length * explained), square, 0.0)
    misfit = select(row.data > 0, square, 0.0)
    inexact = select(size > EXACT * row.data, misfit, 0.0)
    faint = select((row.length >= shortest) & (row.length < FAINT), 1.0, 0.0)
    return [real, select(row.length < shortest, real, 0.0), misfit, row.data**2, inexact, row.length**2, faint]


def _with_light_rows(least: Node, singly: Node, sums: Sequence[Node]) -> list[Node]:
    """First, the squares of the rows that may alone decide a direction in which the others are free.

    Those are all of a light formula's rows, if its squared gradient is at most `least`: if rounding hides it, or if the
    valley bends so that no straight step can follow it. Single rows may be short by their data, or by a loss. They
    count `singly` only where there is no loss and the matrix is known to be singular, and only if they are no tail.
    """
    real, drowned, *others, squared_length, faint = sums
    is_light = (squared_length < LIGHT**2) & (squared_length * real <= least)
    light = select(is_light, real, select(faint.eq(0) & singly, drowned, 0.0))
    return [light, real, drowned, *others]
