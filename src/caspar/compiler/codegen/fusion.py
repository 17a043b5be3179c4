"""Passes over large finished stages, which save memory traffic and repeated work. They change nothing that is small."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from caspar.compiler.codegen.inner_sums import one_sum_first, with_inner_sums
from caspar.compiler.codegen.rows import (
    Rows,
    are_equal,
    by_stride,
    count,
    covers,
    dependence,
    fixed_count,
    one_to_one,
    placing_loops,
    position,
)
from caspar.ir.private import private_sources
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import bounds, combine, linear
from caspar.ir.scalar.node import ONE, REAL, Node, is_number
from caspar.ir.scalar.terms import products
from caspar.ir.stages import Loop, Rule, Stage, reads, rewrite, row_count, sources, stages
from caspar.linalg.dense import estimate

#: Entries of a stage, or rows of a rule.
LARGE = 20_000
#: A value is hoisted if it is computed so many times over, and costs so many operations.
REPEATED, COSTLY = 16, 8
#: More values than this, as a long template has, are no quicker to store and load than to compute again.
MOST_HOISTED = 64
CHEAP = {"add", "sub", "mul", "neg", "select", "eq", "lt", "le", "square", "abs", "opaque", "cast", "and", "or", "not"}


def fused(targets: Sequence[Stage]) -> list[Stage]:
    """Stages with the same values. A target may turn out to be one that it would only have copied."""
    if not any(_is_large(rule) for stage in stages(targets) for rule in stage.rules):
        return list(targets)
    targets = rewrite(targets, lambda read: read)
    sums: dict[Node, Node] = {}
    _change(targets, lambda rule: [with_inner_sums(rule, sums)])
    for stage in stages(targets):
        if _is_sum(stage) and estimate(stage.size) >= LARGE and stage not in targets:
            readers = [x for x in stages(targets) if any(stage in sources(rule.roots) for rule in x.rules)]
            if not _inline(stage, readers) and len(readers) == 1 and _is_plain(readers[0]):
                _push(stage, readers[0])
    _change(targets, lambda rule: [_hoisted(_summed_once(one_sum_first(part))) for part in _split(rule)])
    return [_original(target) for target in targets]


def _change(targets: Sequence[Stage], change: Callable[[Rule], list[Rule]]) -> None:
    for stage in filter(_is_plain, stages(targets)):
        stage.rules = [new for rule in stage.rules for new in (change(rule) if _is_large(rule) else [rule])]


def _is_large(rule: Rule) -> bool:
    return len(rule.loops) > 1 and count(rule.loops) * len(rule.values) >= LARGE


def _is_plain(stage: Stage) -> bool:
    return type(stage) is Stage and stage.smooth and not any(rule.direction for rule in stage.rules)


def _is_sum(stage: Stage) -> bool:
    """Whether the rules give the entries. Those of a matrix operation give only its right-hand side."""
    return _is_plain(stage) and not stage.operation


def _copied(stage: Stage) -> Rule | None:
    """The stage's one rule, if that only moves entries, and perhaps multiplies them by a number."""
    if len(stage.rules) != 1 or len((rule := stage.rules[0]).values) != 1 or len(terms := products(rule.values[0])) > 1:
        return None
    read, *numbers = sorted(terms[0].factors, key=lambda x: x.op == "const")
    if read.op != "read" or not all(x.op == "const" and math.isfinite(x.value) for x in numbers):
        return None
    if any(atom.op != "counter" for atom in linear(read.args[0])[0]) or not covers(
        rule.indices, rule.loops, stage.size
    ):
        return None
    return replace(rule, values=(math.prod(numbers, start=terms[0].sign * ONE) * read,))


def _original(target: Stage) -> Stage:
    rule = _copied(target) if _is_sum(target) and estimate(target.size) >= LARGE else None
    if (
        rule
        and rule.values[0].op == "read"
        and isinstance(source := rule.values[0].value, Stage)
        and not source.recipe
        and rule.values[0].args[0] is rule.indices[0]
    ):
        return source
    return target


def _digits(index: Node, loops: Sequence[Loop], place: Node) -> tuple[Rows, Node] | None:
    """The row at which an index comes to a place, and what is left over; if no division is needed at run time."""
    strides, offset = linear(index)
    if set(strides) != {loop.index for loop in loops} or min(strides.values(), default=1) < 0:
        return None
    row, rest = {}, place - offset
    for loop in by_stride(loops, index):
        stride = strides[loop.index]
        whole = combine((atom, c // stride) for atom, c in linear(rest)[0].items())
        low, high = bounds(rest - stride * whole)
        if not math.isfinite(high - low) or low // stride != high // stride:
            return None
        row[loop.index] = whole + int(low // stride)
        rest -= stride * row[loop.index]
    return row, rest


def _inline(stage: Stage, readers: Sequence[Stage]) -> bool:
    """Have the readers of a copy read the original."""
    if not (rule := _copied(stage)):
        return False
    wanted = [x for reader in readers for own in reader.rules for x in reads(own.roots) if x.value is stage]
    new = {}
    for read in wanted:
        if not (found := _digits(rule.indices[0], rule.loops, read.args[0])):
            return False
        new[read] = walk.substitute(rule.values, found[0])[0]
    for reader in readers:
        reader.rules = [own.with_roots(walk.substitute(own.roots, new)) for own in reader.rules]
    return True


def _push(stage: Stage, reader: Stage) -> None:
    """If the reader is linear in the stage, let the stage's rules add to it directly.

    So the Jacobians along a chain are never stored, and their zeros never visited.
    """
    filled = sum(count(rule.loops) * len(rule.values) for rule in stage.rules) / estimate(stage.size)
    if filled > 1 or reader.tiled:
        return
    rules = []
    for rule in reader.rules:
        kept, sent = [], dict[tuple[Loop, ...], list[tuple[Node, Node]]]()
        for index, term in ((i, term) for i, value in zip(rule.indices, rule.values) for term in products(value)):
            if not (own := [x for x in term.factors if stage in sources([x])]):
                kept.append((index, term.value))
                continue
            if len(own) > 1 or own[0].op != "read" or stage in sources([index, *own[0].args]):
                return
            free = [x for x in rule.loops if x.index not in linear(own[0].args[0])[0]]
            if free and filled > 0.5:
                return
            for inner, place, value in ((x, *entry) for x in stage.rules for entry in zip(x.indices, x.values)):
                row = _row_that_reads(own[0], [x for x in rule.loops if x not in free], place, inner.loops)
                if row is None or not set(free).isdisjoint(inner.loops):
                    return
                if row:
                    to, added = walk.substitute([index, term.value], row | {own[0]: value})
                    sent.setdefault((*inner.loops, *free), []).append((to, added))
        new = [Rule.of(*item) for item in sent.items()]
        if not all(one_to_one(x.indices, placing_loops(x)) for x in new if x.values):
            return
        rules += [Rule.of(rule.loops, kept, rule.apart), *new] if stage in sources(rule.roots) else [rule]
    reader.rules = [rule for rule in rules if rule.values]


def _row_that_reads(read: Node, loops: Sequence[Loop], place: Node, writers: Sequence[Loop]) -> Rows | None:
    """The one row that reads a place, for all rows of its writers. It is empty if none does; None if that varies."""
    if not loops or not one_to_one(read.args, loops) or not (found := _digits(read.args[0], loops, place)):
        return None
    (row, rest), sure = found, True
    for loop in loops:
        (low, high), end = bounds(row[loop.index]), loop.index.value
        if high < 0 or (end is not None and low >= end):
            return {}
        if end is None:
            sure &= any(x.index is row[loop.index] and are_equal(x.count, loop.count) for x in writers)
        else:
            sure &= low >= 0 and high < end
    return {} if bounds(rest)[0] > 0 else row if sure and is_number(rest, 0) else None


def _split(rule: Rule) -> list[Rule]:
    """Entries that are summed over different loops, as the gradients of a matrix's rows and of its columns are."""
    loops_of, groups = dependence(rule.indices, rule.loops), dict[frozenset[Loop], list[tuple[Node, Node]]]()
    for index, value in zip(rule.indices, rule.values):
        groups.setdefault(loops_of[index], []).append((index, value))
    parts = [Rule.of(rule.loops, entries) for entries in groups.values()]
    plain = all(one_to_one(part.indices, placing_loops(part)) for part in parts)
    return parts if len(parts) > 1 and plain and not rule.apart else [rule]


def _summed_once(rule: Rule) -> Rule:
    """With a stage of their own for sums that are the same in many places."""
    nodes, placing = set(walk.nodes(rule.values)), placing_loops(rule)
    used = {loop for loop in rule.loops if loop.index in nodes}
    if (
        len(placing) == len(rule.loops)
        or count(set(placing) - used) < REPEATED
        or not one_to_one(rule.indices, placing)
    ):
        return rule
    kept = tuple(loop for loop in placing if loop in used)
    places = tuple(position(kept) * len(rule.values) + k for k in range(len(rule.values)))
    inner = Rule(tuple(loop for loop in rule.loops if loop in kept or loop not in placing), places, rule.values, kept)
    sums = Stage(row_count(kept) * len(places), [inner])
    return Rule(tuple(placing), rule.indices, tuple(map(sums.read, places)), tuple(placing))


def _hoisted(rule: Rule) -> Rule:
    """With the costly values that some of the loops do not change in stages, one for each set of loops."""
    if private_sources(rule.values):
        return rule
    loops_of, costs = dependence(rule.values, rule.loops), dict[Node, int]()
    for x in walk.nodes(rule.values):
        own = 0 if x.type < REAL or not x.args or x.op == "read" else 1 if x.op in CHEAP else COSTLY
        if x.op == "read" and len(rule.loops) == 2 and loops_of[x] == {last := rule.loops[-1]}:
            own = 0 if linear(x.args[0])[0].get(last.index) == 1 else COSTLY  # the lanes would gather it
        costs[x] = min(own + sum(costs[arg] for arg in x.args), COSTLY)

    def repeats(x: Node) -> bool:
        return x.type >= REAL and count(set(rule.loops) - loops_of[x]) >= REPEATED

    groups: dict[frozenset[Loop], list[Node]] = {}
    for x in walk.frontier(rule.values, repeats):
        if costs[x] >= COSTLY:
            groups.setdefault(loops_of[x], []).append(x)
    new: dict[Node, Node] = {}
    for used, values in groups.items():
        if len(values) > MOST_HOISTED:
            continue
        loops = tuple(loop for loop in rule.loops if loop in used)
        places = tuple(fixed_count(loops) * k + position(loops) for k in range(len(values)))
        inner = Rule(loops, places, tuple(values), loops)
        stage = Stage(row_count(loops) * len(values), [_hoisted(inner) if _is_large(inner) else inner], tiled=True)
        new |= zip(values, map(stage.read, places))
    return replace(rule, values=tuple(walk.substitute(rule.values, new))) if new else rule
