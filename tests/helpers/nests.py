"""Seeded random nests of kinks, each also written out as a linear programme."""

import numpy as np
from scipy.optimize import linprog

import caspar as cp

WIDTH = 2000


class Nest:
    """A convex cost of x, and a constraint. Every leaf is shifted by the entry of `shift` that it draws.

    Each array is a pair: Caspar's expression, and rows over (1, shift, x, slacks) that bound it from above.
    """

    def __init__(self, seed, n=4, rows=5):
        self.rng, self.n, self.rows = np.random.default_rng(seed), n, rows
        self.x, self.shift = cp.Symbol("x", n, lower=-3, upper=3), cp.Parameter("shift", value=np.zeros(2))
        self.weight = cp.Parameter("weight", value=1.5)
        self.below, self.used = [], 3 + n
        self.cost, self.cost_row = self.scalar(3)
        side, row = self.scalar(2)
        limit = float(cp.evaluate(side, {self.x: np.zeros(n)})) + 0.1
        self.condition = side <= limit if seed % 2 else -side >= -limit
        self.below.append(row - limit * np.eye(1, WIDTH))

    def leaf(self):
        a, b, k = self.rng.normal(size=(self.rows, self.n)), self.rng.normal(size=self.rows), self.rng.integers(2)
        by_shift = self.rng.normal(size=self.rows)
        rows = np.zeros((self.rows, WIDTH))
        rows[:, 0], rows[:, 1 + k], rows[:, 3 : 3 + self.n] = b, by_shift, a
        return a @ self.x + b + by_shift * self.shift[k], rows

    def above(self, count, *pieces):
        t = np.eye(count, WIDTH, self.used)
        self.used += count
        self.below += [piece - t for piece in pieces]
        return t

    def vector(self, depth):
        kind = self.rng.integers(7) if depth else self.rng.integers(2)
        if kind == 0:
            e, rows = self.leaf()
            return abs(e), self.above(self.rows, rows, -rows)
        if kind == 1:
            return self.leaf()
        (a, first), (b, second) = self.vector(depth - 1), self.vector(depth - 1)
        if kind == 2:
            return cp.maximum(a, b), self.above(self.rows, first, second)
        if kind == 3:
            return -cp.minimum(-a, -2 * b), self.above(self.rows, first, 2 * second)
        if kind == 4:
            return cp.vmap(lambda u, v: cp.maximum(u, 0) + v)(a, b), self.above(self.rows, first, 0 * first) + second
        if kind == 5:
            return self.weight * a + b[::-1] / 2, 1.5 * first + second[::-1] / 2
        return a.max() + b, self.above(1, first) + second

    def scalar(self, depth):
        (a, first), (b, second), (c, third) = self.vector(depth), self.vector(depth - 1), self.leaf()
        sizes = self.above(self.rows, third, -third)
        if self.rng.integers(2):
            return a.sum() - (-b).min() + np.linalg.norm(c, 1), (first + sizes).sum(0) + self.above(1, second)
        return a.max() + b.mean() + np.linalg.norm(c, np.inf), self.above(1, first) + second.mean(0) + self.above(
            1, sizes
        )

    def solution(self, shift=(0, 0)):
        """The least cost, x, and the constraint's multiplier."""
        below, given = np.vstack(self.below), np.r_[1, shift]
        bounds = [(-3, 3)] * self.n + [(None, None)] * (self.used - 3 - self.n)
        cost = self.cost_row[0]
        found = linprog(cost[3 : self.used], below[:, 3 : self.used], -below[:, :3] @ given, bounds=bounds)
        return found.fun + cost[:3] @ given, found.x[: self.n], -found.ineqlin.marginals[-1]
