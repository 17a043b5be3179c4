"""Rewrites that need the whole graph: like terms of sums, like factors of products, and shared divisors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from caspar.ir.scalar.node import ONE, REAL, Node, const, make, remake
from caspar.ir.scalar.walk import nodes, transform

Parts = list[tuple[Node, float]]


def _addends(x: Node) -> Parts:
    """The next level of a sum, with coefficients; empty if x is not one."""
    if x.op in ("add", "sub"):
        return [(x.args[0], 1), (x.args[1], 1 if x.op == "add" else -1)]
    if x.op == "mul" and any(arg.op == "const" for arg in x.args):
        factor, rest = x.args if x.args[0].op == "const" else x.args[::-1]
        return [(rest, factor.value)]
    return [(x.args[0], -1)] if x.op == "neg" else []


def _factors(x: Node) -> Parts:
    """The next level of a product, with exponents; empty if x is not one."""
    if x.op in ("mul", "div"):
        return [(x.args[0], 1), (x.args[1], 1 if x.op == "mul" else -1)]
    if x.op == "pow" and x.args[1].op == "const" and float(x.args[1].value).is_integer():
        return [(x.args[0], x.args[1].value)]
    return [(x.args[0], 2)] if x.op == "square" else []


def _collect_sum(parts: Parts, force: bool) -> Node | None:
    terms: dict[Node, float] = {}
    for term, coefficient in parts:
        term, coefficient = (ONE, coefficient * term.value) if term.op == "const" else (term, coefficient)
        terms[term] = terms.get(term, 0) + coefficient
    for term, coefficient in list(terms.items()):
        if term.op == "square" and term.args[0].op == "sin":
            cosine = make("cos", term.args[0].args[0]) ** 2
            if terms.get(cosine) == coefficient:
                del terms[term], terms[cosine]
                terms[ONE] = terms.get(ONE, 0) + coefficient
    if not force and len(terms) - (ONE in terms) == sum(term.op != "const" for term, _ in parts):
        return None  # nothing merged: keep the user's order of operations, and its rounding
    result = const(0.0)
    for term, coefficient in terms.items():
        result = result + coefficient * term if coefficient >= 0 else result - -coefficient * term
    return result


def _collect_product(parts: Parts, force: bool) -> Node | None:
    powers: dict[Node, float] = {}
    for factor, exponent in parts:
        powers[factor] = powers.get(factor, 0) + exponent
    if not force and sum(x.op != "const" for x in powers) == sum(x.op != "const" for x, _ in parts):
        return None
    above, below = ONE, ONE
    for factor, exponent in sorted(powers.items(), key=lambda power: power[0].op != "const"):
        above, below = (above * factor**exponent, below) if exponent >= 0 else (above, below * factor**-exponent)
    return above / below


def collect(roots: Sequence[Node], thorough: bool = False) -> list[Node]:
    """Merge like terms (x + 2x, a sin² + a cos²) and like factors (x·y·x, x·y/x).

    `thorough` is for reading, not for running: it also merges constants, and gives up sharing short parts.
    """
    return _merge(_merge(roots, _factors, _collect_product, thorough), _addends, _collect_sum, thorough)


def _merge(
    roots: Sequence[Node], split: Callable[[Node], Parts], join: Callable[[Parts, bool], Node | None], thorough: bool
) -> list[Node]:
    order = nodes(roots)
    splits = {node: parts for node in order if (parts := split(node))}
    if not splits:
        return list(roots)
    uses = Counter([*roots, *[arg for node in order for arg in node.args]])
    # A node with one user is opened into that user's chain; a shared one stays whole, unless it wraps a single node.
    inner = {part for parts in splits.values() for part, _ in parts if uses[part] == 1}
    new: dict[Node, Node] = {}
    for node in order:
        merged = None
        if node in splits and node.type >= REAL and node not in inner:
            parts = []
            pending = splits[node][::-1]
            while pending:
                part, weight = pending.pop()
                below = splits.get(part)
                if below and (
                    part in inner or ((thorough or len(below) == 1) and not any(x in splits for x, _ in below))
                ):
                    pending += [(x, weight * w) for x, w in below[::-1]]
                else:
                    parts.append((new[part], weight))
            merged = join(parts, thorough and sum(part.op == "const" for part, _ in parts) > 1)
        new[node] = remake(node, [new[arg] for arg in node.args]) if merged is None else merged
    return [new[root] for root in roots]


def share_divisors(roots: Sequence[Node]) -> list[Node]:
    """Multiply by one reciprocal in place of dividing several times by the same value."""
    return transform(roots, lambda x: x.args[0] * make("reciprocal", x.args[1]) if x.op == "div" else x)
