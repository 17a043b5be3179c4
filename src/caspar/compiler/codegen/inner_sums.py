"""Matrix products that lie within a rule, as stages of their own."""

from __future__ import annotations

import math
from dataclasses import replace

from caspar.compiler.codegen.contractions import LEAST_TERMS, contractions
from caspar.compiler.codegen.rows import count, dependence, placing_loops, position
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import ONE, REAL, Node, select, total
from caspar.ir.scalar.terms import Product, products
from caspar.ir.stages import Loop, Rule, Stage, row_count

#: Each side has at least so many rows.
LONG = 33
#: A longer template is a row's derivative in a loop over directions. Its sums would each repeat most of it.
LONGEST = 2000


def with_inner_sums(rule: Rule, known: dict[Node, Node]) -> Rule:
    """A short sum is written out in its template. If it is Σₜ u[i, t]·v[j, t] for many i and j, it gets its loop back.

    `known` has the sums that other rules have been given, and gets this one's.
    """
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


def one_sum_first(rule: Rule) -> Rule:
    """A double sum such as Σᵢⱼ a[k, i]·g[i, j]·a[k, j] is no matrix product, but its sum over i is one."""
    placing = placing_loops(rule)
    summed = [loop for loop in rule.loops if loop not in placing]
    if len(summed) < 2 or len(rule.values) > 1 or len(terms := products(rule.values[0])) > 1 or contractions(rule)[0]:
        return rule
    (term,), uses = terms, dependence(terms[0].factors, rule.loops)

    def multiplied(factors: list[Node]) -> Node:
        value = math.prod(factors, start=ONE)
        for x in factors if term.guarded else ():
            value = select(x.eq(0), 0.0, value)
        return value

    for loop in summed:
        own = [x for x in term.factors if loop in uses[x]]
        kept = tuple(x for x in rule.loops if x is not loop and any(x in uses[factor] for factor in own))
        inner = Rule((*kept, loop), (position(kept),), (multiplied(own),), kept)
        if count(kept) <= max(count(uses[x]) for x in term.factors) and contractions(inner)[0]:
            sums = Stage(row_count(kept), [inner]).read(position(kept))
            value = term.sign * multiplied([sums, *(x for x in term.factors if loop not in uses[x])])
            return Rule(tuple(x for x in rule.loops if x is not loop), rule.indices, (value,))
    return rule
