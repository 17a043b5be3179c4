"""A short sum is written out in its template. If it is an entry of a large product, Σₜ u[i, t]·v[j, t], this gives it
its loop back, so that it can run as a matrix product."""

from __future__ import annotations

import math
from dataclasses import replace

from caspar.compiler.codegen.contractions import LEAST_TERMS
from caspar.compiler.codegen.rows import count, dependence, position
from caspar.compiler.codegen.terms import Product, products
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import ONE, REAL, Node, total
from caspar.ir.stages import Loop, Rule, Stage, row_count

#: Each side has at least so many rows.
LONG = 33


def with_inner_sums(rule: Rule, known: dict[Node, Node]) -> Rule:
    """`known` has the sums that other rules have been given, and gets this one's."""
    *first, last = rule.loops
    if min(count(first), count([last])) < LONG:
        return rule
    loops_of, new = dependence(rule.values, rule.loops), dict[Node, Node]()

    def separates(term: Product) -> bool:
        uses = dependence(term.factors, rule.loops)
        apart = all(last not in uses[x] or len(uses[x]) == 1 for x in term.factors)
        return apart and not term.guarded and len(frozenset().union(*map(uses.get, term.factors))) == len(rule.loops)  # type: ignore[arg-type]

    def below(x: Node) -> list[Node]:
        if len(loops_of.get(x, rule.loops)) < len(rule.loops) or x.type < REAL:
            return []
        if x.op not in ("add", "sub"):
            return list(x.args)
        terms = products(x)
        own = [term for term in terms if separates(term)]
        rest = [term.value for term in terms if not separates(term)]
        if len(own) >= LEAST_TERMS:
            if (whole := total(term.value for term in own)) not in known:
                known[whole] = _as_product(own, tuple(first), last)
            new[x] = total([known[whole], *rest])
            return []
        return list(x.args) if x in rest else rest

    walk.postorder(rule.values, below)
    return replace(rule, values=tuple(walk.substitute(rule.values, new))) if new else rule


def _as_product(terms: list[Product], first: tuple[Loop, ...], last: Loop) -> Node:
    """The factors are stored, with a column for each term."""
    k, sides = Loop.over(len(terms)), []
    for loops in (first, (last,)):
        length, row = row_count(loops), position(loops)
        values = []
        for term in terms:
            uses = dependence(term.factors, [last])
            own = (x for x in term.factors if bool(uses[x]) == (loops[0] is last))
            values.append(math.prod(own, start=ONE if loops[0] is last else term.sign * ONE))
        places = tuple(row * len(terms) + t for t in range(len(terms)))
        factors = Stage(length * len(terms), [Rule(loops, places, tuple(values), loops)])
        sides.append(factors.read(row * len(terms) + k.index))
    loops = (*first, last)
    return Stage(row_count(loops), [Rule((*loops, k), (position(loops),), (sides[0] * sides[1],), loops)]).read(
        position(loops)
    )
