"""How a sparse factorisation takes the rows, and the stages that join them."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from caspar.compiler.structure.squares import rows_of
from caspar.ir.implicit import Inputs
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Rule, Source, Stage, reads, sources, stages

#: Each long sum costs a reverse sweep and a substitution in every iteration, so there may be so many.
MOST_SUMS = 32
#: From so many unknowns in a residual, and so many products in its term, tables are quicker than code.
WIDE, MANY_PRODUCTS = 13, 100_000


class Joins(NamedTuple):
    #: The smallest become columns of their own: see `long_sums`.
    sums: list[Stage]
    #: The others have sparse Jacobians, each after those that it reads: see `stored_rows`.
    chained: list[Stage]


def joins_of(rules: Sequence[Rule]) -> Joins | None:
    """None, if a large one is a recurrence or a solve: each of its entries depends on all before."""
    sums, chained, room = list[Stage](), set[Stage](), float(MOST_SUMS)
    pending = _moving_stages(x for rule in rules for x in rule.values)
    while pending:
        pending.remove(stage := min(pending, key=lambda x: (_size(x), _is_sparse(x))))
        if _size(stage) <= room:
            sums.append(stage)
            room -= _size(stage)
        elif _is_sparse(stage):
            chained.add(stage)
            under = _moving_stages(x for rule in stage.rules for x in rule.values)
            pending += [x for x in under if x not in (*sums, *chained, *pending)]
        else:
            return None
    return Joins(sums, [x for x in stages(sources(x for rule in rules for x in rule.values)) if x in chained])


def is_wide(rule: Rule, columns: Container[Source]) -> bool:
    """Not where several residuals read the same unknowns: code adds up their products before it stores them."""
    rows = [{x for x in reads([value]) if x.value in columns} for value in rule.values]
    products, width = sum(len(row) ** 2 for row in rows) // 2, len(set[Node]().union(*rows))
    return max(map(len, rows), default=0) >= WIDE and width**2 >= products > MANY_PRODUCTS / max(rows_of(rule.loops), 1)


def _moving_stages(roots: Iterable[Node]) -> list[Stage]:
    return [x for x in sources(roots) if isinstance(x, Stage) and x.smooth and not isinstance(x, Inputs)]


def _size(stage: Stage) -> float:
    return stage.size.value if isinstance(stage.size.value, int) else math.inf


def _is_sparse(stage: Stage) -> bool:
    return not stage.recipe and not any(rule.direction for rule in stage.rules)
