"""A kinematic bicycle changes lane in 120 steps of RK4. The argument is added to its wheelbase, which is an edit."""

import sys

import numpy as np

import caspar as cp

n, h, wheelbase, goal = 120, 0.05, 2.5 + float(sys.argv[1]), np.array([40, 3.5, 0, 8, 0])


def rate(x, u):
    return [x[3] * np.cos(x[2]), x[3] * np.sin(x[2]), x[3] * np.tan(x[4]) / wheelbase, u[0], u[1]]


x = cp.Symbol("x", value=np.linspace([0, 0, 0, 5, 0], goal, n + 1))
u = cp.Symbol("u", (n, 2), lower=[-2, -0.5], upper=[2, 0.5])
rows = [cp.FiniteDifference(rate, x, u, h), x[0] == [0, 0, 0, 5, 0], x[n] == goal]
result = cp.Problem(h * cp.Sum(u[:, 0] ** 2 + 10 * u[:, 1] ** 2), rows).solve()
assert result.success
print(result.cost)
