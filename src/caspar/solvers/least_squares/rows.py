"""A last look at the residuals, row by row. Norms over all rows, and their rounding, see only the largest."""

from __future__ import annotations

from collections.abc import Sequence

from caspar.compiler.autodiff.scales import depth_in_tail
from caspar.ir.program.language import Var, when
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import BOOL, ZERO, Node, finite, maximum, minimum, select, sqrt, total
from caspar.solvers.common.termination import ratio
from caspar.solvers.least_squares.convergence import Convergence
from caspar.solvers.least_squares.systems.system import RowSample

#: A row of J D^-½ that is shorter than this is drowned by heavier rows in its columns.
DROWNED = 3e-11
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
#: A column is plainly flat if its unknown's whole size changes the residuals by less than this part of their norm.
FLAT = 1e-12
#: The square of exp(-d) underflows from about this d on.
UNDERFLOWING = 350


def rounding_hides_misfit(tests: Convergence) -> Node:
    """Whether a point that has passed the tests has residuals that they could not see."""
    system, cost, hides = tests.system, abs(tests.cost), Var(BOOL)
    levels_off = system.recedes | system.nonlinearity.saturates
    heavy, visible = tests.noise > HEAVY * cost, tests.noise > VISIBLE * cost
    explored = (~heavy & (system.scaled_gradient > ROOM * system.rounding)) | system.direct
    in_doubt = ~(tests.clear_cut & explored) & (heavy | ~levels_off)
    # Backtracking has found no gain, but could have measured only a large one.
    blurred = visible | (tests.promised_more & (tests.resolution() > EXACT * cost))
    inaccurate = visible | system.uncertain_rank
    hides.set(False)
    with when((in_doubt | blurred | inaccurate) & ~tests.vanished(cost)):
        # Under a damping λ, a row of length σ adds σ²r²/λ to the prediction, which may be less than rounding does.
        damping = ratio(system.bias, system.damping_term)
        shortest = maximum(DROWNED, sqrt(damping * minimum(ratio(tests.noise, cost), 1.0)))
        real, drowned, misfit, data, inexact = system.sum_over_rows(_parts, [REAL * sqrt(tests.noise), shortest])
        # The data of heavy rows swamp the sums. But an exact fit with an inexact row also has no step left to take.
        unsettled = blurred & (inexact > 0) & (system.step_length > EXACT * system.largest)
        hides.set((in_doubt & (drowned > NEGLIGIBLE * real)) | (inaccurate & (misfit > EXACT**2 * data)) | unsettled)
    return hides.node()


def is_flat(tests: Convergence) -> Node:
    """Whether a column is tiny, or is zero where an exponential has underflowed. Else a zero one may be unread."""
    system, flat = tests.system, Var(BOOL)
    insensitivity = sqrt(2 * abs(tests.cost)) * system.insensitivity
    flat.set(finite(insensitivity) & (FLAT * insensitivity > 1))
    with when(~finite(insensitivity) & system.degenerate):
        flat.set(system.sum_over_rows(_underflows, [])[0] > 0)
    return flat.node()


def _underflows(row: RowSample, _: Sequence[Node]) -> list[Node]:
    depths = (depth for x in walk.nodes([row.residual]) if (depth := depth_in_tail(x)) is not None)
    return [ZERO + total(select(depth > UNDERFLOWING, abs(row.residual), 0.0) for depth in depths)]


def _parts(row: RowSample, levels: Sequence[Node]) -> list[Node]:
    (explained, shortest), size, square = levels, abs(row.residual), row.residual**2
    real = select((row.length > 0) & (size > row.length * explained), square, 0.0)
    misfit = select(row.data > 0, square, 0.0)
    inexact = select(size > EXACT * row.data, misfit, 0.0)
    return [real, select(row.length < shortest, real, 0.0), misfit, row.data**2, inexact]
