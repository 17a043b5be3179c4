"""A finished template as a sum of products."""

from __future__ import annotations

from typing import NamedTuple

from caspar.ir.scalar import walk
from caspar.ir.scalar.node import ONE, Node, is_number, select

#: Shared parts could make the sum exponentially long.
MOST_PARTS = 256


class Product(NamedTuple):
    """`value` is sign · Π factors. If it is `guarded`, that holds only where the product is finite."""

    value: Node
    sign: int
    factors: list[Node]
    guarded: bool


def products(value: Node) -> list[Product]:
    found, pending = list[Product](), [(value, 1)]
    for _ in range(MOST_PARTS):
        if not pending:
            break
        x, sign = pending.pop()
        if x.op in ("add", "sub"):
            pending += (x.args[1], sign if x.op == "add" else -sign), (x.args[0], sign)
        else:
            found.append(_factored(sign * x))
    return found + [_factored(sign * x) for x, sign in pending]


def distributed(term: Product) -> list[Product]:
    """Multiplied out, if one factor is a sum of products, as the product rule leaves it."""
    sums = [x for x in term.factors if x.op in ("add", "sub") and all(len(y.factors) > 1 for y in products(x))]
    if len(sums) != 1 or sums[0] in walk.nodes(x for x in term.factors if x is not sums[0]):
        return [term]
    return [_factored(walk.substitute([term.value], {sums[0]: part.value})[0]) for part in products(sums[0])]


def _factored(value: Node) -> Product:
    factors, zeros, conditions, sign, pending = list[Node](), list[Node](), list[Node](), 1, [value]
    while pending:
        x = pending.pop()
        if len(factors) + len(pending) > MOST_PARTS:
            factors.append(x)
        elif x.op in ("mul", "neg"):
            pending += x.args[::-1]
            sign = -sign if x.op == "neg" else sign
        elif x.op == "div" and not is_number(x.args[0], 1):
            pending += 1 / x.args[1], x.args[0]
        elif x.op == "select" and any(is_number(branch, 0) for branch in x.args[1:]):
            condition, passes = x.args[0], is_number(x.args[2], 0)
            pending.append(x.args[1 if passes else 2])
            tested = [a for a in condition.args if not is_number(a, 0)]
            if not passes and condition.op == "eq" and len(tested) == 1:
                zeros += tested
            else:
                conditions.append(select(condition, ONE, 0.0) if passes else select(condition, 0.0, ONE))
        else:
            factors.append(x)
    # A gate adds nothing where its weight is a factor anyway.
    conditions += [select(x.eq(0), 0.0, ONE) for x in zeros if not set(_factored(x).factors) <= {*factors, *conditions}]
    return Product(value, sign, factors + conditions, bool(zeros or conditions))
