"""A step that a loop applied to its own result again and again, as a recurrence.

The deepest path through a formula runs along such a chain, and its operations repeat with the step's period.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np

from caspar.ir.scalar.walk import postorder
from caspar.model.axis import SHORT, Axis, AxisKind
from caspar.model.expr import Expr, Formula
from caspar.model.rolling.bundles import Homes
from caspar.model.rolling.signatures import Signatures, is_sum
from caspar.model.rolling.template import Template
from caspar.model.traversal import replace, walk

#: The least depth of a chain and its fewest steps; the greatest depth of a step, and the most numbers in its state.
DEPTH, STEPS, PERIOD, STATE = 256, 16, 512, 64
#: The most earlier states that a step may read.
MEMORY = 3
#: Operations that lower to no stage.
INLINE = ("apply", "view", "shift", "reshape", "take", "map", "concatenate", "reduce")

_depth = attrgetter("depth")


def rolled_chain(roots: Sequence[Expr], order: Sequence[Expr], homes: Homes) -> list[Expr] | None:
    """The roots, with the states of their deepest chain read from one recurrence; None if there is none.

    `order` lists all that is under the roots.
    """
    states = _states(max(roots, key=_depth), order) if roots else []
    if not states:
        return None
    steps, stored = _steps(states, 1)
    signs = Signatures(walk(steps), homes)
    # The first and last steps may differ from the others.
    run = max((list(run) for _, run in groupby(range(len(steps)), lambda k: signs.of[steps[k]])), key=len)
    if len(run) < STEPS:
        return None
    given = min(run[0] + 1, MEMORY)
    if len(run) < len(steps):
        states = states[run[0] + 1 - given : run[-1] + 2]
        steps, stored = _steps(states, given)
        signs = Signatures(walk(steps), homes)
    template = Template(len(steps), homes)
    formula = template.of(tuple(steps), len(signs.of)) if len({signs.of[e] for e in steps}) == 1 else None
    if formula is None or not _is_inline(formula, stored):
        return None
    chain = Formula("iterate", [*states[:given], template.over(formula)], stored, stored.axes)
    return replace(roots, {x: _row(chain, k) for k, x in enumerate(states)})


def _states(root: Expr, order: Sequence[Expr]) -> list[Expr]:
    """From each period of the deepest path, in order, the one expression through which the past is passed on."""
    path = [root]
    while root.depth >= DEPTH and path[-1].args:
        path.append(max(path[-1].args, key=_depth))
    path.reverse()
    period, start, stop = _repeat(path)
    middle, on_path = (start + stop) // 2, set(path)
    # A sum whose partial sums have no other use is a reduction, which runs in parallel.
    one = set(path[middle : middle + period])
    if not period or (all(map(is_sum, one)) and sum(not one.isdisjoint(e.args) for e in order) == period):
        return []

    def passes_all_on(k: int) -> bool:
        step = postorder([path[k + period]], lambda e: () if e in on_path and e.depth <= k else e.args)
        earlier = {k - e.depth for e in step if e in on_path and start <= e.depth <= k}
        return earlier <= set(range(0, MEMORY * period, period))

    for k in range(middle, middle + period):
        x = path[k]
        if not x.free and None not in x.shape and 0 < x.size <= STATE and passes_all_on(k):
            return path[start + (k - start) % period : stop : period]
    return []


def _repeat(path: list[Expr]) -> tuple[int, int, int]:
    """The shortest period with which most of a path repeats, and where that starts and stops."""
    kinds: dict[object, int] = {}
    codes = np.array([kinds.setdefault((e.attr if e.op == "apply" else e.op, e.axes), len(kinds)) for e in path])
    for period in range(1, min(PERIOD, len(path) // STEPS) + 1):
        breaks = np.flatnonzero(np.r_[True, codes[period:] != codes[:-period], True])
        k = np.diff(breaks).argmax()
        if 2 * (breaks[k + 1] - breaks[k]) > len(path):
            return period, int(breaks[k]), int(breaks[k + 1]) - 1 + period
    return 0, 0, 0


def _steps(states: list[Expr], given: int) -> tuple[list[Expr], Expr]:
    """Each state after the given ones as a formula in the earlier ones, and the array from which it reads those."""
    stored = Formula("states", (), object(), (Axis(len(states), AxisKind.ROWS), *states[0].axes))
    copies = [Formula(x.op, x.args, x.attr, x.axes) for x in states[given:]]
    return replace(copies, {x: _row(stored, k) for k, x in enumerate(states)}), stored


def _row(e: Expr, k: int) -> Expr:
    return Formula("view", [e], ((None, k, 0), *((axis, 0, 1) for axis in range(e.ndim - 1))), e.axes[1:])


def _is_inline(formula: Expr, stored: Expr) -> bool:
    """Whether one rule can hold all that depends on the states. A further stage could not run in step with it."""
    later = {stored}
    for e in walk([formula]):
        if not later.isdisjoint(e.args):
            later.add(e)
            staged = not e.attr[2] if e.op == "reduce" else e.op == "concatenate" and len(e.args) > SHORT
            if staged or e.op not in INLINE or (e.op == "take" and not later.isdisjoint(e.args[1:])):
                return False
    return True
