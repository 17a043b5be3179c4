"""The z that minimises g(z) + ρ/2·‖z - v‖², for one group of rows."""

from __future__ import annotations

from collections.abc import Callable

from caspar.ir.program.language import Buffer, Local, serial, when
from caspar.ir.scalar.node import F64, Node, make, maximum, minimum, select, sqrt
from caspar.solvers.admm.groups import Groups
from caspar.solvers.admm.splitting import Prox

#: Each round of the search for an L1 cone's threshold drops rows for good, and few are needed.
ROUNDS = 30


def proximal(groups: Groups, k: Node, step: Node, v: Buffer) -> Callable[[Node], Node]:
    """`step` is the weight over ρ. Returns how to get z at a row of the group."""
    operators: dict[Prox, Callable[[Node], Node]] = {
        Prox.NORM: lambda i: v[i] - minimum(maximum(v[i], -step), step),
        Prox.HINGE: lambda i: v[i] - minimum(maximum(v[i], 0), step),
        Prox.BELOW: lambda i: minimum(v[i], 0),
    }
    operators |= {} if groups.single else _of_vectors(groups, k, step, v)

    def at(i: Node) -> Node:
        z = 0.0 * v[i]
        for kind in sorted(groups.kinds.intersection(operators)):
            z = select(groups.is_kind(k, kind), operators[kind](i), z)
        return z

    return at


def _of_vectors(groups: Groups, k: Node, step: Node, v: Buffer) -> dict[Prox, Callable[[Node], Node]]:
    first, last = groups.span(k)
    square, head, threshold = Local(F64), v[first], Local(F64)
    with serial(first + select(groups.kind[k] >= Prox.CONE, 1, 0), last) as i:
        square.set(square + v[i] ** 2)
    with when(groups.kind[k].eq(Prox.L1_CONE)), serial(0, ROUNDS):  # Newton's method on Σ max(|v| - θ, 0) = b + θ
        excess, count = Local(F64, -head), Local(F64, 1)
        with serial(first + 1, last) as i:
            above = abs(v[i]) > threshold
            excess.set(excess + select(above, abs(v[i]), 0.0))
            count.set(count + select(above, 1.0, 0.0))
        threshold.set(maximum(excess / count, threshold))
    length, theta = sqrt(square), threshold.node()
    rim, inside = maximum((head + length) / 2, 0), length <= head
    return {
        Prox.NORM: lambda i: select(length > step, 1 - step / length, 0.0) * v[i],
        Prox.CONE: lambda i: select(inside, v[i], select(i.eq(first), rim, rim / maximum(length, 1e-300) * v[i])),
        Prox.L1_CONE: lambda i: select(i.eq(first), head + theta, make("sign", v[i]) * maximum(abs(v[i]) - theta, 0)),
    }
