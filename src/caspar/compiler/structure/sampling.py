"""An estimate of a cost from a sample of its rows."""

from __future__ import annotations

from caspar.compiler.codegen.passes import row_width
from caspar.compiler.codegen.rows import are_equal
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F64, Node, cast, minimum
from caspar.ir.stages import Loop, Rule, Source, Stage, reads, rewrite, runtime_size, stages

#: Its multiples scatter the sample, which so shares no period with the data.
PRIME = 7919


def sampled(cost: Stage, rows: Loop, size: int) -> Stage | None:
    """With so many of the `rows`, one from each stretch, and sums over them scaled up. None, if rows are coupled."""
    known, m = rows.index.value is not None, rows.count
    sample = Loop.over(size if known else minimum(m, runtime_size(size)))
    i, scale = sample.index, cast(m, F64) / cast(sample.count, F64)
    picked = (i * m + (i + 1) * (i + 2) * PRIME % m) // sample.count
    #: How many entries each stage has for a row, or else 0.
    widths: dict[Source, int] = {}

    def in_sample(rule: Rule, stage: Stage) -> Rule | None:
        own = [loop for loop in rule.loops if are_equal(loop.count, m)]
        places = [(stage, x) for x in rule.indices] + [(x.value, x.args[0]) for x in reads(rule.roots)]
        for source, index in places:
            if isinstance(source, Stage):
                width = row_width([index], own[0]) if own else 0
                by_row = bool(own) and own[0].index in walk.nodes([index])
                if widths.setdefault(source, width) != width or by_row != bool(width):
                    return None
        if len(own) != 1 or rule.direction:
            return None if own else rule
        (row,) = own
        compact = {x: x.value.read(_at(x.args[0], row, i)) for x in reads(rule.values) if widths.get(x.value)}
        values = walk.substitute(rule.values, compact | {row.index: picked})
        loops, apart = (tuple(sample if x is row else x for x in some) for some in (rule.loops, rule.apart))
        indices = tuple(_at(index, row, i) for index in rule.indices)
        return Rule(loops, indices, tuple(x if widths[stage] else scale * x for x in values), apart)

    (cost,) = rewrite([cost], lambda read: read)
    for stage in stages([cost]):
        rules = [in_sample(rule, stage) for rule in stage.rules]
        stage.rules, width = [rule for rule in rules if rule], widths.get(stage)
        if None in rules or (width and not are_equal(stage.size, width * m)):
            return None
        stage.size = width * sample.count if width else stage.size
    return cost


def _at(index: Node, row: Loop, number: Node) -> Node:
    return walk.substitute([index], {row.index: number})[0]
