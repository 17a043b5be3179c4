"""Index arithmetic in one normal form, Σ coefficient · atom + constant, so that equal indices are one node."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter

from caspar.ir.scalar.node import FALSE, INT, INTEGER_RULES, TRUE, Node, Scalar, const, intern, leaf, node_of


def counter(count: int | None = None) -> Node:
    """A fresh integer that runs from zero, and stays below `count` if that is known."""
    return leaf(INT, count, "counter")


def linear(x: Node) -> tuple[dict[Node, int], int]:
    """The coefficient of each atom, and the constant."""
    return ({}, x.value) if x.op == "const" else x.linear or ({x: 1}, 0)


def combine(terms: Iterable[tuple[Node, int]], constant: int = 0) -> Node:
    """Σ coefficient · node + constant, in normal form."""
    atoms: dict[Node, int] = {}
    for node, factor in terms:
        inner, offset = linear(node)
        constant += factor * offset
        for atom, coefficient in inner.items():
            atoms[atom] = atoms.get(atom, 0) + factor * coefficient
    result, so_far = None, {}
    for atom in sorted(filter(atoms.get, atoms), key=attrgetter("serial")):
        coefficient = atoms[atom]
        so_far[atom] = coefficient
        term = atom if coefficient == 1 else _sum("mul", atom, const(coefficient), {atom: coefficient}, 0)
        result = term if result is None else _sum("add", result, term, dict(so_far), 0)
    if result is None:
        return const(constant)
    return _sum("add", result, const(constant), so_far, constant) if constant else result


def _sum(op: str, a: Node, b: Node, atoms: dict[Node, int], constant: int) -> Node:
    node = intern(op, (a, b), INT)
    node.linear = atoms, constant
    return node


def bounds(x: Node, depth: int = 2) -> tuple[float, float]:
    """The least and the greatest value that x can take. It looks into so many nested quotients and clamps."""
    atoms, constant = linear(x)
    low: float = constant
    high: float = constant
    for atom, coefficient in atoms.items():
        ends = [coefficient * end for end in _atom_bounds(atom, depth)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _atom_bounds(atom: Node, depth: int) -> tuple[float, float]:
    if atom.op == "counter":
        return 0, math.inf if atom.value is None else max(atom.value - 1, 0)
    if atom.op == "mod" and atom.args[1].op == "const" and atom.args[1].value > 0:
        return 0, atom.args[1].value - 1
    if depth and atom.op == "floordiv" and atom.args[1].op == "const" and atom.args[1].value > 0:
        low, high = (x // atom.args[1].value if math.isfinite(x) else x for x in bounds(atom.args[0], depth - 1))
        return low, high
    if depth and atom.op in ("minimum", "maximum"):
        low, high = map(min if atom.op == "minimum" else max, *(bounds(arg, depth - 1) for arg in atom.args))
        return low, high
    return (0 if atom.op == "size" else -math.inf), math.inf


def flatten(index: Sequence[Scalar], sizes: Sequence[Scalar]) -> Node:
    """The position of an entry in row-major order."""
    position = const(0)
    for i, size in zip(index, sizes, strict=True):
        position = position * size + i
    return position


def unflatten(position: Node, sizes: Sequence[Scalar]) -> tuple[Node, ...]:
    index = []
    for size in sizes[:0:-1]:
        index.append(position % size)
        position = position // size
    return (position, *index[::-1]) if sizes else ()


def product(sizes: Iterable[Scalar]) -> Node:
    result = const(1)
    for size in sizes:
        result = result * node_of(size)
    return result


def _add(a: Node, b: Node) -> Node:
    """Most sums only move an index, and leave its terms as they stand."""
    if a.op == "const":
        a, b = b, a
    if b.op != "const":
        return combine([(a, 1), (b, 1)])
    atoms, constant = linear(a)
    terms, constant = a.args[0] if constant else a, constant + b.value
    return _sum("add", terms, const(constant), atoms, constant) if constant else terms


def _multiply(a: Node, b: Node) -> Node | None:
    if a.op == "const":
        a, b = b, a
    return combine([(a, b.value)]) if b.op == "const" else None


def _divide(a: Node, b: Node) -> tuple[Node, Node] | None:
    """Quotient and remainder, with whole multiples of a constant divisor taken out."""
    if b.op != "const" or b.value <= 0:
        return None
    atoms, constant = linear(a)
    whole = combine([(x, c // b.value) for x, c in atoms.items() if c % b.value == 0], constant // b.value)
    rest = a - whole * b
    low, high = bounds(rest)
    if math.isfinite(high - low) and low // b.value == high // b.value:
        carry = int(low // b.value)
        return whole + carry, rest - carry * b.value
    return whole + intern("floordiv", (rest, b), INT), intern("mod", (rest, b), INT)


def _decide(a: Node, b: Node, true_from: float, true_to: float) -> Node | None:
    """The truth of `true_from <= a - b <= true_to`, if the bounds settle it."""
    low, high = bounds(a - b)
    return TRUE if true_from <= low and high <= true_to else FALSE if high < true_from or low > true_to else None


def _order(a: Node, b: Node) -> tuple[Node, Node] | None:
    low, high = bounds(a - b)
    return (a, b) if high <= 0 else (b, a) if low >= 0 else None


def _part(pair: tuple[Node, Node] | None, which: int) -> Node | None:
    return None if pair is None else pair[which]


INTEGER_RULES.update(
    add=_add,
    sub=lambda a, b: combine([(a, 1), (b, -1)]),
    neg=lambda a: combine([(a, -1)]),
    mul=_multiply,
    floordiv=lambda a, b: _part(_divide(a, b), 0),
    mod=lambda a, b: _part(_divide(a, b), 1),
    minimum=lambda a, b: _part(_order(a, b), 0),
    maximum=lambda a, b: _part(_order(a, b), 1),
    lt=lambda a, b: _decide(a, b, -math.inf, -1),
    le=lambda a, b: _decide(a, b, -math.inf, 0),
    eq=lambda a, b: _decide(a, b, 0, 0),
)
