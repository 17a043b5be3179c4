"""One step of collocation: a polynomial from the state x, whose slope is the dynamics' at some points of the step.

The unknowns are its increments dx over x at those points, as in Hairer and Wanner, Solving ODEs II, IV.8. So a start of
zero is a start from the user's states, wherever those come from, and the next state is linear in the step's unknowns.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.model.expr import Expr
from caspar.model.shaping import concatenate

#: The d points in (-1, 1] are the roots of P(d) + this · P(d - 1), where P are Legendre's polynomials.
POINTS = {"radau": -1, "gauss": 0}
MOST_POINTS = 9


def points_of(scheme: str, degree: int) -> np.ndarray:
    """In a step from 0 to 1, in rising order."""
    roots = np.polynomial.legendre.legroots([0] * (degree - 1) + [POINTS[scheme], 1]).real
    points = (np.sort(roots) + 1) / 2
    points[degree + POINTS[scheme] :] = 1  # with no rounding
    return points


class Collocation:
    def __init__(self, scheme: str, degree: Any) -> None:
        if not isinstance(degree, Integral) or not 1 <= int(degree) <= MOST_POINTS:
            raise ModelError(f"`degree` must be a whole number from 1 to {MOST_POINTS}; got {degree!r}")
        nodes = np.append(0, points_of(scheme, int(degree)))
        #: How many points lie before the step's end. Radau's last is the end itself.
        self.inner = int(degree) + POINTS[scheme]
        gaps = nodes[:, None] - nodes + np.eye(len(nodes))
        products = gaps.prod(axis=1)
        slopes = products[:, None] / products / gaps - np.eye(len(nodes))
        slopes -= np.diag(slopes.sum(axis=1))
        ends = [np.prod(np.delete(1 - nodes, j)) / products[j] for j in range(len(nodes))]
        #: The points; and the weights of the increments in the slope at each, and in the value at the end.
        self.points, self.slopes, self.ends = nodes[1:].tolist(), slopes[1:, 1:].tolist(), list(map(float, ends[1:]))

    def residuals(
        self, rate: Callable[..., Any], now: Expr, then: Expr, h: Expr, dx: Expr, z: Expr | None, dz: Expr | None
    ) -> Expr:
        """Of the next state, and then of each point. The algebraic states are z at the end, and z + dz before it."""
        increments = [dx[j] for j in range(len(self.points))]

        def weighted(weights: list[float]) -> Any:
            return sum(w * increment for w, increment in zip(weights, increments) if w)

        end = now + weighted(self.ends)
        parts = [then - end]
        for j, point in enumerate(self.points):
            value = rate(now + increments[j], point, z + dz[j] if dz is not None and j < self.inner else z)
            slope, *zero = (value,) if z is None else value
            parts += [weighted(self.slopes[j]) - h * slope, *zero]
        if z is not None and self.inner == len(self.points):
            parts.append(rate(end, 1, z)[1])
        return concatenate([part.ravel() for part in parts])
