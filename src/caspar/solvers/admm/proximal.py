"""The z that minimises g(z) + ρ/2·‖z - v‖², for one group of rows."""

from __future__ import annotations

from collections.abc import Callable

from caspar.ir.program.language import Local, serial, when
from caspar.ir.scalar.node import F64, Node, make, maximum, minimum, select, sqrt
from caspar.solvers.admm.splitting import Prox

#: Each round of the search for an L1 cone's threshold drops rows for good, and few are needed.
ROUNDS = 30


def proximal(kind: Node, first: Node, last: Node, step: Node, v: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """`step` is the weight over ρ. Returns how to get z at a row of the group."""
    cone, square, head = kind >= Prox.CONE, Local(F64), v(first)
    with serial(first + select(cone, 1, 0), last) as i:
        square.set(square + v(i) ** 2)
    length, threshold = sqrt(square), Local(F64)
    with when(kind.eq(Prox.L1_CONE)), serial(0, ROUNDS):  # Newton's method on Σ max(|v| - θ, 0) = b + θ
        excess, count = Local(F64, -head), Local(F64, 1)
        with serial(first + 1, last) as i:
            above = abs(v(i)) > threshold
            excess.set(excess + select(above, abs(v(i)), 0.0))
            count.set(count + select(above, 1.0, 0.0))
        threshold.set(maximum(excess / count, threshold))
    rim, theta = maximum((head + length) / 2, 0), threshold.node()
    shrunk = select(
        kind.eq(Prox.NORM),
        select(length > step, 1 - step / length, 0.0),
        select(length <= head, 1.0, rim / maximum(length, 1e-300)),
    )

    def at(i: Node) -> Node:
        x, is_head = v(i), i.eq(first)
        choices = {
            Prox.HINGE: x - minimum(maximum(x, 0), step),
            Prox.ZERO: 0.0 * x,
            Prox.BELOW: minimum(x, 0),
            Prox.CONE: select(is_head, select(length <= head, head, rim), shrunk * x),
            Prox.L1_CONE: select(is_head, head + theta, make("sign", x) * maximum(abs(x) - theta, 0)),
        }
        z = shrunk * x
        for other, value in choices.items():
            z = select(kind.eq(other), value, z)
        return select(step < 0, float("nan"), z)

    return at
