"""A short sum is written out in its template. If it is an entry of a large product, Σₜ u[i, t]·v[j, t], this gives it
its loop back, so that it can run as a matrix product."""

from __future__ import annotations

import math
from dataclasses import replace

from caspar.compiler.codegen.contractions import LEAST_TERMS
from caspar.compiler.codegen.rows import count, dependence, position
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import ONE, REAL, Node, total
from caspar.ir.scalar.terms import Product, products
from caspar.ir.stages import Loop, Rule, Stage, row_count

#: Each side has at least so many rows.
LONG = 33
#: A longer template is a row's derivative in a loop over directions. Its sums would each repeat most of it.
LONGEST = 2000


def with_inner_sums(rule: Rule, known: dict[Node, Node]) -> Rule:
    """`known` has the sums that other rules have been given, and gets this one's."""
    if len(rule.loops) < 2 or min(count(rule.loops[:-1]), count(rule.loops[-1:])) < LONG:
        return rule
    *first, last = rule.loops
    loops_of, found = dependence(rule.values, rule.loops), dict[Node, list[Node]]()
    if len(loops_of) > LONGEST:
        return rule

    def separates(term: Product) -> bool:
        uses = dependence([term.value, *term.factors], rule.loops)
        apart = all(last not in uses[x] or len(uses[x]) == 1 for x in term.factors)
        return apart and not term.guarded and len(uses[term.value]) == len(rule.loops)

    def below(x: Node) -> list[Node]:
        if len(loops_of.get(x, rule.loops)) < len(rule.loops) or x.op == "read":
            return []
        terms = products(x) if x.op in ("add", "sub") and x.type >= REAL else []
        if len(own := [term for term in terms if separates(term)]) < LEAST_TERMS:
            return list(x.args)
        if (whole := total(term.value for term in own)) not in known:
            known[whole] = _as_product(own, tuple(first), last)
        found[x] = [known[whole], *(term.value for term in terms if not separates(term))]
        return found[x][1:]

    new: dict[Node, Node] = {}
    for x in walk.postorder(rule.values, below):
        if x in found:
            new[x] = total(walk.substitute(found[x], new))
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
    rule = Rule((*loops, k), (position(loops),), (sides[0] * sides[1],), loops)
    return Stage(row_count(loops), [rule]).read(position(loops))
